"""One attempt at a step of a training loop."""

import math
from types import TracebackType
from typing import Protocol, Self

from elastic_comm.backend.group import Group
from elastic_comm.errors import CommError
from elastic_comm.runtime.voting import Flag
from elastic_comm.runtime.worker import Worker
from elastic_comm.training.attempt import Attempt

# As plain integers, which cost a step less than enum arithmetic would.
_STOP, _NO = int(Flag.STOP), int(Flag.NO)


class StepOwner(Protocol):
    """What a step needs from its loop."""

    def vote(self, group: Group, flags: int, load: float) -> bool: ...

    def halt(self) -> None: ...

    def note_error(self, error: BaseException) -> None: ...


class Step(Attempt):
    """One attempt at a step. Compute inside `with step`; apply the result if `step.committed`."""

    rehearsal = False  # Whether a joiner makes this attempt alone, before it has the state.
    _flags = 0
    _idle: tuple[int, ...] = ()  # The joiners that begin it late, since they receive the state.
    _is_trial = False  # All members have meant to discard it, so it is no failure.
    _load: float | None = None
    _entered = _ended = _read = _committed = False

    def __init__(self, loop: StepOwner, worker: Worker, group: Group, index: int) -> None:
        super().__init__(group)
        self.index, self._loop, self._worker = index, loop, worker

    def __repr__(self) -> str:
        return f"<Step {self.index} in generation {self._group.generation.number}>"

    @property
    def load(self) -> float:
        """How much this rank computes, in any unit. A larger share makes no rank a straggler.

        Unless it is set, it is the length of the last `share`, or 1.
        """
        if self._load is not None:
            return self._load
        return self._share[1] - self._share[0] if self._share else 1

    @load.setter
    def load(self, amount: float) -> None:
        if not 0 <= amount < math.inf:
            raise ValueError(f"step.load must be 0 or more, not {amount}")
        self._load = float(amount)

    @property
    def committed(self) -> bool:
        """The same answer on every member that goes on."""
        if not self._ended:
            raise RuntimeError("step.committed is known only after the `with step` block")
        self._read = True
        return self._committed

    def discard(self) -> None:
        """Has every member do this step again. This rank may skip the rest of the block."""
        if self._ended:
            raise RuntimeError("step.discard() must come before the end of the `with step` block")
        self._flags |= _NO
        self._group.generation.native.set_discarding(True)

    def _discard_with_all(self) -> None:
        """No rank skips a call that another makes, so one that waits for this rank is no fault."""
        self._flags |= _NO
        self._is_trial = True

    def stop(self) -> None:
        """Ends the loop on every member. After the block, no further step commits."""
        if self._ended:
            self._loop.halt()
        self._flags |= _STOP

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a step can be entered only once")
        self._entered = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        self._ended = True
        try:
            if error is None:
                self._committed = self._loop.vote(self._group, self._flags, self.load)
                self._worker.step_open = not self._committed
                return False
        finally:
            if self._flags & _NO:
                self._group.generation.native.set_discarding(False)
        self._fail(self._worker, f"step {self.index}", error)
        self._loop.note_error(error)
        return isinstance(error, CommError)
