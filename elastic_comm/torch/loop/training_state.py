"""All that a loop trains, as the entries of its state."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from elastic_comm.api.integration import Roles
from elastic_comm.state.checksum import leaves_of
from elastic_comm.state.entries import State
from elastic_comm.torch.checkpoint.file import Shard, as_tensor
from elastic_comm.torch.checkpoint.finite import Finite, not_finite
from elastic_comm.torch.checkpoint.placement import PLACEMENTS
from elastic_comm.torch.checkpoint.reader import Checkpoint
from elastic_comm.torch.data.schedule import DataState
from elastic_comm.torch.model.attributes import AttributeState
from elastic_comm.torch.model.buffers import Buffers
from elastic_comm.torch.model.hooks import Hooks
from elastic_comm.torch.model.probe import probe_scaler
from elastic_comm.torch.model.state import (
    ModelState,
    OptimizerState,
    ParameterState,
    kind_of,
    plain_name,
)
from elastic_comm.torch.model.structure import Structure

ATTRIBUTES, DATA = "elastic_comm.attributes", "elastic_comm.data"
OWN_NAMES = ("", "model", "optimizer", "parameters", ATTRIBUTES, DATA, PLACEMENTS)


def labelled(model: Any, optimizer: Any, others: Mapping[str, Any]) -> dict[str, Any]:
    """The user's objects, by what messages call them."""
    found = {f"state[{name!r}]": value for name, value in others.items()}
    return {"the model": model, "the optimizer": optimizer, **found}


def of_kind(objects: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {label: value for label, value in objects.items() if isinstance(value, kind)}


class TrainingState:
    shard: Shard | None = None  # Which part of a replica this worker holds.

    def __init__(self, model: Any, optimizer: Any, others: Mapping[str, Any]) -> None:
        if not isinstance(others, Mapping) or not all(isinstance(name, str) for name in others):
            raise TypeError("state must be a mapping from names to arrays or objects")
        if taken := [name for name in others if name in OWN_NAMES]:
            raise ValueError(f"the name {taken[0]!r} is taken; choose another in state")
        self.model, self.optimizer = model, optimizer
        self.others, self.objects = dict(others), labelled(model, optimizer, others)
        self.models = of_kind(self.objects, torch.nn.Module)
        self.optimizers = of_kind(self.objects, torch.optim.Optimizer)
        self.scalers = list(of_kind(self.objects, torch.amp.GradScaler).values())
        self._schedulers = of_kind(self.objects, torch.optim.lr_scheduler.LRScheduler)
        self.parameters = ParameterState(model, list(self.optimizers.values()), self.others)
        self._attributes = AttributeState(self.models)
        names = ["model", "optimizer", *others]
        self.entries = dict(zip(names, map(self._entry, self.objects), strict=True))
        # After the optimizers, whose groups say which parameters there are.
        self.entries |= {"parameters": self.parameters, ATTRIBUTES: self._attributes}
        self.data = self.entries[DATA] = DataState()
        self.state = State(self._plain_entries())
        self.state.flatten()  # Raises now what would otherwise wait for the first joiner.
        # As the script has made them: what a loop changes of these travels with the state.
        self._first_groups = self._described(OptimizerState)
        self._first_rates: dict[str, float] = {}
        self._first_frozen = {
            f"{plain_name(name)}.requires_grad": str(parameter.requires_grad)
            for name, parameter in model.named_parameters()
        }

    def _entry(self, label: str) -> Any:
        if label in self.models:
            return ModelState(self.models[label], label)
        if label in self.optimizers:
            return OptimizerState(self.optimizers[label], self.parameters.known, label)
        return self.objects[label]

    def _plain_entries(self) -> dict[str, Any]:
        """As `State` takes them."""
        return self.entries

    def begin_loop(self, device: Any) -> None:
        """A script may change its model between two loops."""
        self.parameters.refresh()
        self._attributes.refresh()
        for scaler in self.scalers:
            # It sets itself up at its first loss, which an idle rank never has.
            scaler.scale(torch.zeros((), device=device))
        self.finite, self.buffers = Finite(self.models, self.optimizers), Buffers(self.models)

    def note_structure(self) -> None:
        self._structure = Structure(self.models, self.optimizers)
        self.hooks = Hooks(self.models, self.optimizers, self.parameters.known)

    def clear_gradients(self) -> None:
        for parameter in self.parameters.all():
            parameter.grad = None

    @contextlib.contextmanager
    def refusing_updates(self) -> Iterator[None]:
        """For a step's block. A wrapper that never set itself up as an optimizer has no hooks."""
        handles = [
            optimizer.register_step_pre_hook(_refuse_update)
            for optimizer in self.optimizers.values()
            if hasattr(optimizer, "_optimizer_step_pre_hooks")
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()

    def scheduler_steps(self) -> dict[str, Any]:
        return {name: getattr(each, "last_epoch", None) for name, each in self._schedulers.items()}

    def check_discarded(self, scheduler_steps: dict[str, Any]) -> None:
        """Raises if a scheduler has moved since an attempt began that did not commit."""
        for label, steps in self.scheduler_steps().items():
            if steps != scheduler_steps[label]:
                raise RuntimeError(
                    f"{label} has made a step in an attempt that was discarded, so it is ahead of "
                    "the training; call its step() under `if step.committed`"
                )

    def undo_step(self) -> None:
        self.buffers.restore()
        self.clear_gradients()

    def check_update(self) -> None:
        """Raises if it has changed what no joiner and no checkpoint could follow."""
        self._structure.check()
        self.parameters.all()

    def load(self, checkpoint: Checkpoint) -> None:
        checkpoint.load(self.state)

    def _described(self, kind: type[ModelState | OptimizerState]) -> dict[str, str]:
        found: dict[str, str] = {}
        for entry in of_kind(self.entries, kind).values():
            found |= entry.fingerprint()
        return found

    def fingerprint(self, *, present_groups: bool = False) -> dict[str, str]:
        """What a checkpoint must have alike."""
        found = {f"the type of state[{k!r}]": kind_of(value) for k, value in self.others.items()}
        groups = self._described(OptimizerState) if present_groups else self._first_groups
        return found | self._described(ModelState) | groups

    def modules(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for entry in of_kind(self.entries, ModelState).values():
            found |= entry.modules
        return found

    def layout(self) -> dict[str, str]:
        """What a joiner must have alike."""
        return self.fingerprint() | self.modules() | self._first_frozen

    def make_room(self) -> None:
        for entry in of_kind(self.entries, OptimizerState).values():
            entry.make_room()
        if any(scaler.is_enabled() for scaler in self.scalers):
            probe_scaler(self.parameters.all()[0].device)

    def _scheduled(self) -> list[str]:
        found = self.optimizers.items()
        return [label for label, each in found if hasattr(each.step, "_wrapped_by_lr_sched")]

    def has_unlisted_scheduler(self) -> bool:
        """Whether a scheduler is at work, and none is in the state."""
        return bool(self._scheduled()) and not self._has_scheduler

    def refuse_moved_rates(self) -> None:
        for label in self._scheduled():
            rate = float(self.optimizers[label].param_groups[0]["lr"])
            if self._first_rates.setdefault(label, rate) != rate:
                raise RuntimeError(
                    f"a scheduler has changed the lr of {label}, but is not in `state`, so a run "
                    "that resumed from a checkpoint would begin its schedule again; pass "
                    'state={"scheduler": scheduler}'
                )

    @functools.cached_property
    def _has_scheduler(self) -> bool:
        entries = self._plain_entries()
        others = State({name: entries[name] for name in self.others})
        return any(path.endswith("['last_epoch']") for path, _ in leaves_of(others))

    def paths_not_finite(self) -> list[str]:
        flat = self.state.flatten()
        return list(not_finite(zip(flat.paths, map(as_tensor, flat.arrays), strict=True)))

    def paths_of_weights(self) -> list[str]:
        return [
            f"state[{name!r}][{key!r}]"
            for name, entry in of_kind(self.entries, ModelState).items()
            for key, value in entry.compared_state().items()
            if isinstance(value, torch.nn.Parameter)
        ]

    def paths_of_frozen(self) -> list[str]:
        return [
            f"state[{name!r}][{key!r}]"
            for name, entry in of_kind(self.entries, ModelState).items()
            for key, value in entry.compared_state().items()
            if isinstance(value, torch.nn.Parameter) and not value.requires_grad
        ]

    def paths_of_trained(self) -> list[str]:
        """Of the models and the optimizers."""
        entries = self.entries.items()
        return [f"state[{k!r}]" for k, v in entries if isinstance(v, ModelState | OptimizerState)]

    def roles(self) -> Roles:
        """A loop may change no module, so it need not look for them again."""
        modules = [each for model in self.models.values() for each in model.modules()]
        parameters = [each for model in self.models.values() for each in model.parameters()]

        def buffers() -> frozenset[int]:
            found = (each for module in modules for each in module._buffers.values())
            return _addresses(each for each in found if each is not None)

        def frozen() -> frozenset[int]:
            return _addresses(each for each in parameters if not each.requires_grad)

        return Roles(buffers, frozen, (f"state[{ATTRIBUTES!r}]",))


def _refuse_update(*_: object) -> None:
    raise RuntimeError(
        "optimizer.step() was called inside `with step`, which runs again after a fault and would "
        "then update twice; call it after the block, under `if step.committed`"
    )


def _addresses(tensors: Iterable[Any]) -> frozenset[int]:
    return frozenset(getattr(each, "_local_tensor", each).data_ptr() for each in tensors)
