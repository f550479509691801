"""Refuses the changes to a model that no joiner and no checkpoint could follow."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from elastic_comm.state.entries import require_sendable
from elastic_comm.torch.model.state import form_of, plain_name

_FORM = operator.attrgetter("shape", "dtype", "is_cuda")


class Structure:
    """The modules, parameters and buffers with which a loop began.

    `check` runs after every step, so it only compares identities until one of them has changed.
    """

    def __init__(self, models: Mapping[str, Any], optimizers: Mapping[str, Any]) -> None:
        self._models, self._optimizers = models, optimizers
        self._modules = [module for model in models.values() for module in model.modules()]
        self._tables = [each for m in self._modules for each in (m._modules, m._parameters)]
        self._buffer_tables = [module._buffers for module in self._modules]
        self._functions = [
            (vars(module), name)
            for module in self._modules
            for name, value in vars(module).items()
            if name[0] != "_" and callable(value)
        ]
        self._with_buffers = [module for module in self._modules if module._buffers]
        self._parameters = [p for model in models.values() for p in model.parameters()]
        self._parts, self._forms = self._present_parts(), self._present_forms()
        self._described = self._describe()
        self._option_types: list[type] = []
        self._group_sizes: list[int] = []

    def _present_parts(self) -> list[Any]:
        parts = list(itertools.chain.from_iterable(map(dict.values, filter(None, self._tables))))
        return parts + [table.get(name) for table, name in self._functions]

    def _present_forms(self) -> list[Any]:
        buffers = (each for module in self._with_buffers for each in _buffers(module).values())
        counts = list(map(len, self._buffer_tables))
        return [counts, *map(_FORM, self._parameters), *map(_FORM, buffers)]

    def _describe(self) -> dict[str, tuple[str, int]]:
        """For each part, what it is and which object."""
        found = {}
        for label, model in self._models.items():
            for path, module in model.named_modules(remove_duplicate=False):
                parts = {"": module} | module._parameters | _buffers(module)
                parts |= {k: v for k, v in vars(module).items() if k[0] != "_" and callable(v)}
                for name, part in parts.items():
                    place = plain_name(f"{path}.{name}".strip(".")) or "top module"
                    identity = 0 if name in module._buffers else id(part)
                    found[f"{label}'s {place}"] = _kind(part), identity
        return found

    def check(self) -> None:
        parts, forms = self._present_parts(), self._present_forms()
        same = len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))
        if not same or forms != self._forms:
            self._refuse_changes()
            self._forms = forms
        groups = [group for each in self._optimizers.values() for group in each.param_groups]
        if (sizes := [len(group["params"]) for group in groups]) != self._group_sizes:
            self._refuse_stray_state()
            self._group_sizes = sizes
        types = [type(value) for group in groups for value in group.values()]
        if types != self._option_types:
            for name, optimizer in self._optimizers.items():
                options = [{**group, "params": None} for group in optimizer.param_groups]
                require_sendable(options, f"{name}'s param_groups")
            self._option_types = types

    def _refuse_stray_state(self) -> None:
        """PyTorch's `state_dict` fails on it."""
        for label, optimizer in self._optimizers.items():
            held = {id(each) for group in optimizer.param_groups for each in group["params"]}
            if any(hasattr(key, "is_cuda") and id(key) not in held for key in optimizer.state):
                raise RuntimeError(
                    f"{label} has state for a parameter that is no longer in its groups, so no "
                    "checkpoint or joiner could get it; freeze with requires_grad_(False) instead"
                )

    def _refuse_changes(self) -> None:
        before, now = self._described, self._describe()
        for name in before | now:
            old, new = (each.get(name, ("missing", 0)) for each in (before, now))
            if old != new:
                change = f"another {new[0]}" if old[0] == new[0] else f"{new[0]}, not {old[0]}"
                raise RuntimeError(
                    f"{name} is now {change}. A joiner or a resumed run would not have that "
                    "change; make it before the loop or between two calls to steps(), or change "
                    "values in place"
                )


def _buffers(module: Any) -> dict[str, Any]:
    return {
        name: buffer
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def _kind(part: Any) -> str:
    if hasattr(part, "is_cuda"):
        return f"{form_of(part)} on {part.device.type}"
    return str(getattr(part, "__name__", type(part).__name__))
