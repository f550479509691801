"""One worker's part of a sharded model: its state, its gradients, and undoing a step."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard

from elastic_comm.collectives import Collectives
from elastic_comm.torch.attributes import AttributeState
from elastic_comm.torch.buffers import Buffers
from elastic_comm.torch.finite import Finite
from elastic_comm.torch.state import (
    ModelState,
    OptimizerState,
    ParameterState,
    plain_name,
    refuse_writing_forward,
)
from elastic_comm.torch.structure import Structure
from elastic_comm.torch.training_state import ATTRIBUTES, labelled, of_kind
from elastic_comm.training.state import State

# Gradients below this size travel together.
BUCKET_BYTES = 8 << 20
_SHARD = "shard of a DTensor"


def local(tensor: Any) -> Any:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor


class Shards:
    def __init__(self, model: Any, optimizer: Any, extra: Mapping[str, Any], mesh: Any) -> None:
        if taken := {"model", "optimizer", "", ATTRIBUTES}.intersection(extra):
            raise ValueError(f"state cannot have an entry named {taken.pop()!r}")
        self.model, self._extra = model, extra
        self._fsdp_modules = [each for each in model.modules() if isinstance(each, FSDPModule)]
        self.undo_forward()
        # FSDP2 swaps other parameters in and out of the modules, but these stay.
        self._parameters = dict(model.named_parameters())
        _check_parameters(self._parameters, optimizer, mesh)
        refuse_writing_forward(model)
        self.objects = labelled(model, optimizer, extra)
        optimizers = of_kind(self.objects, torch.optim.Optimizer)
        self._trained = ParameterState(model, [optimizer], {})
        self._described = ModelState(model), OptimizerState(optimizer, self._trained.known)
        attributes = AttributeState({"the model": model})
        attributes.refresh()
        entries: dict[str, Any] = dict(zip(("model", "optimizer"), self._described, strict=True))
        entries = {**entries, **extra, "": self._trained, ATTRIBUTES: attributes}
        self._structure = Structure({"the model": model}, optimizers)
        self.finite = Finite({"the model": model}, optimizers)
        self._scalers = [each for each in extra.values() if isinstance(each, torch.amp.GradScaler)]
        for scaler in self._scalers:
            # It sets itself up at its first loss, which a replica with no samples never has.
            scaler.scale(torch.zeros((), device=mesh.device_type))
        self.state = State(
            {
                name: _Local(value, self._parameters)
                if hasattr(value, "state_dict")
                else local(value)
                for name, value in entries.items()
            }
        )
        self._buffers = Buffers(of_kind(self.objects, torch.nn.Module))

    def layout(self) -> dict[str, str]:
        """What must be the same on all workers, whatever their position."""
        layout = self._described[0].layout() | self._described[1].layout()
        for name, parameter in self._parameters.items():
            placements = getattr(parameter, "placements", "none")
            layout[f"the sharding of {plain_name(name)}"] = str(placements)
        for name, value in self._extra.items():
            is_array = hasattr(value, "dtype")
            layout[f"state[{name!r}]"] = _describe(value) if is_array else type(value).__name__
        return layout

    def begin_step(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None
        self._buffers.remember()

    def check_update(self) -> None:
        """Raises if it has changed what a refill would not carry."""
        self._reshard()
        self._structure.check()
        self._trained.all()

    def _reshard(self) -> None:
        """FSDP2 keeps the root's whole parameters in the model after a forward pass alone."""
        for module in self._fsdp_modules:
            module.reshard()

    def undo_step(self) -> None:
        self.undo_forward()
        self._buffers.restore()
        for scaler in self._scalers:
            if scaler.is_enabled():
                scaler._per_optimizer_states.clear()  # Or it would refuse to unscale again.

    def end_step(self, column: Callable[[bool], Collectives], factor: float) -> None:
        """`column(on_gpu)` has the workers that hold the same shards. All get the same bits."""
        parameters = [p for p in self._parameters.values() if p.requires_grad]
        used = column(False).all_reduce(np.array([p.grad is not None for p in parameters], bool))
        gradients = [_local_gradient(p) for p in itertools.compress(parameters, used)]
        for bucket in _buckets(gradients):
            _add_up(column(bucket[0].is_cuda), bucket)
        if gradients and factor != 1:
            torch._foreach_mul_(gradients, factor)
        self._buffers.keep()
        self._buffers.spread(column(False))

    def undo_forward(self) -> None:
        """Makes FSDP2 forget a forward or backward pass that an error cut short."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # So none of its events and buffers is needed any more.
        for module in self._fsdp_modules:
            _reset_fsdp(module._get_fsdp_state())


def _check_parameters(parameters: Mapping[str, Any], optimizer: Any, mesh: Any) -> None:
    own = set(map(id, parameters.values()))
    if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
        raise ValueError(
            "the optimizer has parameters that the model has not: make it after fully_shard and "
            "parallelize_module, which replace them"
        )
    if "fsdp" not in mesh.mesh_dim_names or mesh["fsdp"].size() == 1:
        return
    for name, parameter in parameters.items():
        axes = parameter.device_mesh.mesh_dim_names if isinstance(parameter, DTensor) else None
        if parameter.requires_grad and "fsdp" not in (axes or ()):
            raise ValueError(
                f"nothing would add up the gradients of {name} within a replica: "
                "call fully_shard(model, mesh=replicas.mesh['fsdp']) on the whole model"
            )


def _describe(array: Any) -> str:
    text = f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"
    text += f" as {array.placements}" if isinstance(array, DTensor) else ""
    return text


def _local_gradient(parameter: Any) -> Any:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        raise TypeError("replicas need dense gradients: make embeddings with sparse=False")
    elif isinstance(parameter, DTensor) and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    if parameter.grad.is_conj() or parameter.grad.is_neg():
        parameter.grad = parameter.grad.resolve_conj().resolve_neg()
    gradient = local(parameter.grad)
    return gradient.wait() if hasattr(gradient, "trigger_wait") else gradient


def _add_up(column: Any, bucket: list[Any]) -> None:
    if column.size == 1:
        return
    if len(bucket) == 1:
        column.all_reduce(_real(bucket[0]))
        return
    flat = torch.cat([gradient.reshape(-1) for gradient in bucket])
    column.all_reduce(_real(flat))
    for gradient, total in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
        gradient.copy_(total.view(gradient.shape))


def _real(tensor: Any) -> Any:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _buckets(tensors: list[Any]) -> Iterator[list[Any]]:
    open_buckets: dict[object, list[Any]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for tensor in tensors:
        kind = tensor.dtype, tensor.device.type
        if tensor.nbytes >= BUCKET_BYTES:
            yield [tensor]
            continue
        open_buckets[kind].append(tensor)
        sizes[kind] += tensor.nbytes
        if sizes[kind] >= BUCKET_BYTES:
            del sizes[kind]
            yield open_buckets.pop(kind)
    yield from open_buckets.values()


def _reset_fsdp(state: Any) -> None:
    """As `reset_iter_state`, which torch 2.11 lacks, and which keeps unsharded gradients."""
    idle, shared, context = type(state._training_state).IDLE, state._state_ctx, state._comm_ctx
    state._training_state = idle
    state._modules_to_run_forward.clear()
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
    context.all_gather_state = context.reduce_scatter_state = None
    for name in ("post_forward_order", "reduce_scatter_states", "_last_post_reduce_events"):
        getattr(context, name, []).clear()
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        group._training_state = idle
        group._all_gather_result = group._all_reduce_state = group._partial_reduce_output = None
        group._post_reduce_event = group._reshard_after_forward_event = None
        group._post_forward_indices.clear()
        group._to_sharded()
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


class _Local:
    """An object whose state has this worker's shards in place of DTensors."""

    def __init__(self, holder: Any, parameters: Mapping[str, Any]) -> None:
        self._holder = holder
        sharded = [p for p in parameters.values() if isinstance(p, DTensor)]
        self._meshes = {p.device_mesh.mesh_dim_names: p.device_mesh for p in sharded}
        placements = [
            Replicate(),
            *map(Shard, range(8)),
            *(x for p in sharded for x in p.placements),
        ]
        self._placements = {repr(placement): placement for placement in placements}

    def state_dict(self) -> Any:
        return _map(self._holder.state_dict(), self._take_apart)

    def compared_state(self) -> Any:
        return _map(getattr(self._holder, "compared_state", self._holder.state_dict)(), local)

    def load_state_dict(self, state: Any) -> None:
        self._holder.load_state_dict(_map(state, self._put_together))

    def _take_apart(self, value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        axes, placements = value.device_mesh.mesh_dim_names, list(map(repr, value.placements))
        if axes not in self._meshes or not self._placements.keys() >= set(placements):
            raise TypeError(
                f"the state of {type(self._holder).__name__} has a DTensor placed as "
                f"{value.placements} on {axes}, which is unlike any parameter's and cannot be sent"
            )
        return {_SHARD: (local(value), axes, placements, tuple(value.shape), value.stride())}

    def _put_together(self, value: Any) -> Any:
        if not (isinstance(value, dict) and _SHARD in value):
            return value
        shard, axes, names, shape, stride = value[_SHARD]
        placements = [self._placements[name] for name in names]
        return DTensor.from_local(
            shard, self._meshes[axes], placements, shape=torch.Size(shape), stride=stride
        )


def _map(tree: Any, change: Callable[[Any], Any]) -> Any:
    if (changed := change(tree)) is not tree:
        return changed
    if isinstance(tree, dict):
        mapped = tree.copy()
        for key, value in tree.items():
            mapped[key] = _map(value, change)
        return mapped
    if type(tree) in (list, tuple):
        return type(tree)(_map(item, change) for item in tree)
    return tree
