"""A state with DTensors as one of plain tensors, which refills and checkpoints can carry."""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from elastic_comm.state.entries import State
from elastic_comm.torch.checkpoint.placement import PLACEMENTS, Placement, placements_from
from elastic_comm.torch.checkpoint.reader import Checkpoint
from elastic_comm.torch.model.state import OptimizerState

Tensor = Any

# The path of an optimizer, and the number of the parameter to which a tensor of its state belongs.
_MOMENT = re.compile(r"(state\[.*?\])\['state'\]\[(\d+)\]")


def local(tensor: Any) -> Any:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor


class Sharding:
    """Its `entries` have this worker's shards under the paths that the whole tensors would have.

    It is one of them itself, and says where each shard lies.
    """

    def __init__(self, entries: Mapping[str, Any], parameters: Mapping[str, Tensor]) -> None:
        self._whole, self._parameters = entries, parameters
        sharded = [each for each in parameters.values() if isinstance(each, DTensor)]
        self._meshes = {p.device_mesh.mesh_dim_names: p.device_mesh for p in sharded}
        kinds = [Replicate(), *map(Shard, range(8)), *(x for p in sharded for x in p.placements)]
        self._kinds = {repr(kind): kind for kind in kinds}
        self._incoming: dict[str, Placement] = {}  # Of the state that is being loaded.
        self.entries: dict[str, Any] = {PLACEMENTS: self}  # First, since the others' loads use it.
        for name, value in entries.items():
            is_object = hasattr(value, "state_dict")
            self.entries[name] = (
                _Local(value, name, self._put_together) if is_object else local(value)
            )

    def _tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for name, value in self._whole.items():
            tree = value.state_dict() if hasattr(value, "state_dict") else value
            _map(tree, f"state[{name!r}]", found.setdefault)
        return found

    def _placements(self, tensors: Mapping[str, Tensor]) -> dict[str, Placement]:
        return {path: self._of(x, path) for path, x in tensors.items() if isinstance(x, DTensor)}

    def _of(self, tensor: Tensor, path: str) -> Placement:
        found = Placement.on(tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride())
        if found.axes not in self._meshes or not self._kinds.keys() >= set(found.kinds):
            raise TypeError(
                f"{path} is a DTensor placed as {tensor.placements} on {found.axes}, which is "
                "unlike any parameter's and cannot be sent"
            )
        return found

    def require_chunks(self) -> None:
        """A checkpoint could not be put together from shards of other sizes."""
        tensors = self._tensors()
        for path, placement in self._placements(tensors).items():
            if (size := local(tensors[path]).shape) != placement.size:
                raise ValueError(
                    f"a checkpoint needs shards as distribute_tensor cuts them, but that of {path} "
                    f"has the shape {list(size)}, not {list(placement.size)}"
                )

    def compared_state(self) -> None:
        pass

    def state_dict(self) -> str:
        return json.dumps(self._placements(self._tensors()))

    def load_state_dict(self, text: str) -> None:
        self._incoming = placements_from(text)

    def _put_together(self, path: str, shard: Tensor) -> Tensor:
        if (placement := self._incoming.get(path)) is None:
            return shard
        mesh, kinds = self._meshes[placement.axes], [self._kinds[k] for k in placement.kinds]
        shape = torch.Size(placement.shape)
        return DTensor.from_local(shard, mesh, kinds, shape=shape, stride=placement.stride)

    def load(self, checkpoint: Checkpoint, state: State) -> None:
        """A tensor that this state does not have yet, such as a moment, follows its parameter."""
        own, shapes = self._tensors(), checkpoint.shapes()
        shapes |= {path: each.shape for path, each in checkpoint.placements.items()}
        self._incoming = self._placements(own)
        names = {
            f"state[{name!r}]": checkpoint.parameter_names(name) or entry.parameter_names()
            for name, entry in self._whole.items()
            if isinstance(entry, OptimizerState)
        }
        for path in shapes.keys() - own.keys():
            if (match := _MOMENT.match(path)) and match[1] in names:
                name = names[match[1]][int(match[2])] if shapes[path] else None
            else:
                name = self._parameter_like(path, checkpoint.placements)
            if isinstance(parameter := self._parameters.get(name or ""), DTensor):
                self._incoming[path] = self._following(parameter, shapes[path])
        checkpoint.load(state, self._incoming)

    def _parameter_like(self, path: str, saved: Mapping[str, Placement]) -> str | None:
        """One that was cut as that tensor was, and if it can be, one after which that is named."""
        alike = [
            n for n in self._parameters if saved.get(f"state['model'][{n!r}]") == saved.get(path)
        ]
        names = [name for name in alike if path.endswith(f"[{name!r}]")]
        if path in saved:
            names += [*alike, *self._parameters]
        return names[0] if names else None

    def _following(self, parameter: Tensor, shape: tuple[int, ...]) -> Placement:
        """As the parameter is placed, or whole on its mesh where it has another shape."""
        is_real_view = parameter.is_complex() and shape == (*parameter.shape, 2)
        if shape == parameter.shape or is_real_view:
            return self._of(parameter, "a parameter")
        mesh, stride = parameter.device_mesh, [math.prod(shape[n + 1 :]) for n in range(len(shape))]
        return Placement.on(mesh, [Replicate()] * mesh.ndim, shape, stride)


class _Local:
    """An object whose state has this worker's shards in place of DTensors."""

    def __init__(self, holder: Any, name: str, put_together: Callable[[str, Tensor], Any]) -> None:
        self._holder, self._path, self._put_together = holder, f"state[{name!r}]", put_together

    def state_dict(self) -> Any:
        return _map(self._holder.state_dict(), self._path, lambda _, tensor: local(tensor))

    def compared_state(self) -> Any:
        tree = getattr(self._holder, "compared_state", self._holder.state_dict)()
        return _map(tree, self._path, lambda _, tensor: local(tensor))

    def load_state_dict(self, state: Any) -> None:
        self._holder.load_state_dict(_map(state, self._path, self._put_together))


def _map(tree: Any, path: str, change: Callable[[str, Tensor], Any]) -> Any:
    """Over its tensors, with the paths that `State.flatten` gives them."""
    if isinstance(tree, torch.Tensor):
        return change(path, tree)
    if isinstance(tree, dict):
        mapped = tree.copy()
        for key, value in tree.items():
            mapped[key] = _map(value, f"{path}[{key!r}]", change)
        return mapped
    if type(tree) in (list, tuple):
        return type(tree)(_map(item, f"{path}[{n}]", change) for n, item in enumerate(tree))
    return tree
