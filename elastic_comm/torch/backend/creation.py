"""Makes the process groups that PyTorch asks the backend for."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from elastic_comm.api.integration import Integration
from elastic_comm.errors import ConfigError
from elastic_comm.torch.backend.process_group import ElasticGroup
from elastic_comm.torch.backend.reconfigure import ReconfigurableGroup
from elastic_comm.torch.backend.rendezvous import connect
from elastic_comm.torch.backend.work import FAILURES, for_torch
from elastic_comm.torch.backend.world import World

# With these, PyTorch lets a process outlive a failure of NCCL. It reads them without `TORCH_` too.
_TO_SURVIVE_NCCL_ERRORS = {
    "TORCH_NCCL_BLOCKING_WAIT": ("1", "y", "yes", "t", "true"),
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": ("0", "2"),
}


def create_group(description: Any, options: Any) -> ElasticGroup:
    """What PyTorch calls on each member of a new group."""
    rank, size = description.group_rank, description.group_size
    ranks, timeout = tuple(description.global_ranks_in_group), description.timeout.total_seconds()
    default = dist.group.WORLD
    if getattr(description, "enable_reconfigure", False):  # From PyTorch 2.14 on.
        _blocking_wait(options)  # It checks them. Such a group always keeps its GPU.
        return ReconfigurableGroup(description, _bound_gpu())
    if isinstance(default, ReconfigurableGroup):
        raise ConfigError(
            "a subgroup could not follow a group that is reconfigured; make a group of its own "
            "with enable_reconfigure=True"
        )
    if isinstance(default, ElasticGroup):
        world, own_ranks = default.world, ranks
    elif isinstance(options, World):
        world, own_ranks = options, None
    else:
        # The default group, or a subgroup of another backend's.
        blocking_wait, gpu, store = _blocking_wait(options), _bound_gpu(), description.store
        try:
            comm = connect(store, rank, size, timeout, gpu, is_default=default is None)
        except FAILURES as error:
            raise for_torch(error) from None
        Integration(comm).promise_unchanged_sends()  # As `isend` demands.
        world, own_ranks = World(comm, blocking_wait=blocking_wait), None
        if gpu is not None:
            world.use_gpu(gpu)
    return ElasticGroup(world, description.group_id, own_ranks, rank, size, timeout)


def _blocking_wait(options: Any) -> bool:
    if options is None:
        options = {}
    if not isinstance(options, Mapping) or not set(options) <= {"blocking_wait"}:
        raise ConfigError(f"pg_options={options!r} is not a dict with only the key 'blocking_wait'")
    expects_errors = any(
        os.environ.get(name, os.environ.get(name.removeprefix("TORCH_"), "")).lower() in values
        for name, values in _TO_SURVIVE_NCCL_ERRORS.items()
    )
    return bool(options.get("blocking_wait", expects_errors))


def _bound_gpu() -> int | None:
    """The script's `device_id`, which PyTorch passes to no backend that is written in Python."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    device = frame and frame.f_locals.get("device_id")
    return device.index if isinstance(device, torch.device) and device.type == "cuda" else None
