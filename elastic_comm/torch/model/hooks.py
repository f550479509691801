"""Refuses hooks that a loop adds or removes, since no joiner and no checkpoint could follow."""

import functools
import operator
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.nn.modules import module as all_modules
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from elastic_comm.torch.model.state import plain_name

_OF_A_MODULE = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_OF_AN_OPTIMIZER = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_OF_A_PARAMETER = ("_backward_hooks", "_post_accumulate_grad_hooks")
_GETTERS = [operator.attrgetter(name) for name in _OF_A_PARAMETER]
# Each process installs these when it needs them, or they only observe.
_EXEMPT = (
    "elastic_comm.",
    "torch.distributed.",
    "torch.utils.",
    "transformers.modeling_utils",  # TRL turns gradient checkpointing off and on in each step.
    "transformers.utils.output_capturing",
    "lightning.pytorch.profilers.",
    "pytorch_lightning.profilers.",
)


class Hooks:
    """Those with which a loop began. `check` runs after every step, so it mostly just counts."""

    def __init__(
        self, models: Mapping[str, Any], optimizers: Mapping[str, Any], known: Mapping[str, Any]
    ) -> None:
        """`known` has the parameters by name."""
        self._tables, self._known = list(_tables(models, optimizers)), known
        self.accept()
        _watching.add(self)

    def accept(self) -> None:
        self._first = self._survey()

    def _survey(self) -> dict[int, str]:
        """Describes each hook that is not exempt by its id, and notes what `check` compares."""
        tables = self._tables + [
            (f"the parameter {name}", table)
            for name, parameter in self._known.items()
            for get in _GETTERS
            if (table := get(parameter)) is not None
        ]
        # A parameter has no table until its first hook.
        self._bare = [
            (get, [p for p in self._known.values() if get(p) is None]) for get in _GETTERS
        ]
        self._empty = [table for _, table in tables if not table]
        self._used = [table for _, table in tables if table]
        self._sizes = list(map(len, self._used))
        found = {
            key: f"the hook {name} on {place}"
            for place, table in tables
            for key, hook in table.items()
            if (name := _name_of(hook))
        }
        self._holders = [table for table in self._used for key in table if key in found]
        self._keys = [key for table in self._used for key in table if key in found]
        return found

    def _is_unchanged(self) -> bool:
        return (
            not any(self._empty)
            and not any(any(map(get, parameters)) for get, parameters in self._bare)
            and list(map(len, self._used)) == self._sizes
            and all(map(operator.contains, self._holders, self._keys))
        )

    def check(self) -> None:
        now = self._first if self._is_unchanged() else self._survey()
        if now is not self._first and (changed := now.keys() ^ self._first.keys()):
            key = max(changed)
            change = f"added {now[key]}" if key in now else f"removed {self._first[key]}"
            raise RuntimeError(
                f"the loop has {change}. A joiner or a resumed run would not have that change; "
                "register the hook before the loop and have it go by step.index, or remove it in "
                "the iteration that adds it"
            )


_watching: weakref.WeakSet[Hooks] = weakref.WeakSet()


def accept_hooks() -> None:
    """After callbacks that follow a worker's rank. They run again wherever they are needed."""
    for hooks in _watching:
        hooks.accept()


def _tables(
    models: Mapping[str, Any], optimizers: Mapping[str, Any]
) -> Iterator[tuple[str, dict[int, Any]]]:
    for label, model in models.items():
        for path, module in model.named_modules():
            place = f"{label}'s {plain_name(path)}" if plain_name(path) else label
            yield from _tables_of(module, _OF_A_MODULE, place)
    for label, optimizer in optimizers.items():
        yield from _tables_of(optimizer, _OF_AN_OPTIMIZER, label)
    yield from _tables_of(all_modules, (f"_global{name}" for name in _OF_A_MODULE), "all modules")
    for table in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks):
        yield "all optimizers", table


def _tables_of(owner: Any, names: Iterable[str], place: str) -> list[tuple[str, dict[int, Any]]]:
    """A wrapper that never set itself up as an optimizer has none."""
    return [(place, vars(owner)[name]) for name in names if name in vars(owner)]


def _name_of(hook: Any) -> str:
    """Empty for one that is exempt."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    if str(getattr(hook, "__module__", "")).startswith(_EXEMPT):
        return ""
    return str(getattr(hook, "__name__", type(hook).__name__))
