"""Lets the callbacks of a new rank 0 take over from those of a lost one.

A progress bar or a tracker is opened in `on_train_begin`, and only on rank 0. So a worker notes
which callbacks have asked for its rank, and calls just those again when it becomes rank 0.
"""

import copy
from typing import Any, NamedTuple

from transformers.trainer_callback import CallbackHandler

from elastic_comm.torch.model.hooks import accept_hooks

_FLAGS = ("is_world_process_zero", "is_local_process_zero")
_REPEATED = ("on_train_begin", "on_log", "on_save", "on_train_end")


class _NotZero(int):
    """False, and notes that it was tested."""

    was_tested = False

    def __bool__(self) -> bool:
        self.was_tested = True
        return False


class _Missed(NamedTuple):
    callback: Any
    event: str
    flags: list[str]  # Those that it has tested.
    options: dict[str, Any]


class Handler(CallbackHandler):  # type: ignore[misc]
    """Takes the place of a trainer's handler."""

    def __init__(self, handler: Any) -> None:
        self.__dict__.update(vars(handler))
        self._missed: list[_Missed] = []

    def call_event(self, event: str, args: Any, state: Any, control: Any, **options: Any) -> Any:
        if event not in _REPEATED or state.is_world_process_zero:
            return super().call_event(event, args, state, control, **options)
        if event == "on_train_begin":
            self._missed = []
        for callback in list(self.callbacks):
            flags = {name: _NotZero() for name in _FLAGS if not getattr(state, name)}
            vars(state).update(flags)
            try:
                control = self._call(callback, event, args, state, control, options)
            finally:
                vars(state).update(dict.fromkeys(flags, False))
            if tested := [name for name, flag in flags.items() if flag.was_tested]:
                self._missed.append(_Missed(callback, event, tested, options))
        return control

    def _call(
        self, callback: Any, event: str, args: Any, state: Any, control: Any, options: Any
    ) -> Any:
        single = copy.copy(self)
        single.callbacks = [callback]
        return CallbackHandler.call_event(single, event, args, state, control, **options)

    def take_over(self, args: Any, state: Any, control: Any) -> None:
        """Repeats what the callbacks have skipped because of a rank that has changed since."""
        missed, self._missed = self._missed, []
        for each in missed:
            if not any(getattr(state, name) for name in each.flags):
                self._missed.append(each)
                continue
            if each.event == "on_train_begin" and hasattr(each.callback, "_initialized"):
                each.callback._initialized = False  # Trackers set it on every rank.
            # What they decide has been decided on all workers already.
            self._call(each.callback, each.event, args, state, copy.copy(control), each.options)
            accept_hooks()  # Such as a tracker's, which watch the gradients.

    def forget_records(self) -> None:
        """Rank 0 has handled them."""
        has_ended = any(each.event == "on_train_end" for each in self._missed)
        self._missed = [
            each for each in self._missed if each.event == "on_train_begin" and not has_ended
        ]

    @property
    def has_others(self) -> bool:
        """Whether any callback is not one of Transformers', and so may decide by its rank."""
        return any(not type(each).__module__.startswith("transformers.") for each in self.callbacks)
