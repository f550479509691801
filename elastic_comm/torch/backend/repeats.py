"""The short way for a collective on CUDA tensors that the kernels take as they are.

A model's layers repeat such calls, for which the general way would double the host's time.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elastic_comm.api.collectives import Collectives
from elastic_comm.api.integration import Collective, start_again
from elastic_comm.torch.backend.calls import REDUCTIONS, Tensor
from elastic_comm.torch.backend.cuda_work import QueuedWork, SideStream, current_stream, with_cause
from elastic_comm.torch.backend.modes import is_watched
from elastic_comm.torch.backend.work import Finisher, Work
from elastic_comm.torch.backend.world import World

ALL_REDUCE = int(Collective.ALL_REDUCE)
ALL_GATHER = int(Collective.ALL_GATHER)
REDUCE_SCATTER = int(Collective.REDUCE_SCATTER)

_OPS = {getattr(dist.ReduceOp, name).value: op for name, op in REDUCTIONS.items()}
_NO_TIMEOUT = dist.AllreduceOptions().timeout


class _Queued(Work):
    """For a synchronous call, which needs no work. NCCL returns none."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True


class Repeats:
    """For one group that has made a call on the GPU."""

    def __init__(
        self, world: World, group: Collectives, finisher: Finisher, side: SideStream
    ) -> None:
        self._world, self._group, self._finisher, self._side = world, group, finisher, side
        self._queued = _Queued([], finisher)

    def start(
        self, collective: int, x: Tensor, out: Tensor | None, opts: Any, timeout: float
    ) -> Work | None:
        """Returns None if the call has to take the general way."""
        try:
            op = "sum" if collective == ALL_GATHER else _OPS[opts.reduceOp.op.value]
            is_async, has_timeout = opts.asyncOp, opts.timeout != _NO_TIMEOUT
        except (AttributeError, KeyError):  # Other forms of arguments, and other reductions.
            return None
        if has_timeout or type(x) is not torch.Tensor or not x.is_cuda or is_watched():
            return None
        if collective == REDUCE_SCATTER and op not in ("sum", "avg"):
            return None  # The general way looks for a complex tensor behind a view.
        if is_async:
            return self._start_beside(collective, x, out, op, timeout)
        call = start_again(self._group, collective, x, out, op, timeout, None)
        if call is None:
            return None
        if not (self._world.halting.is_on and call.run_ahead()):
            try:
                call.wait()
            except Exception as error:
                raise with_cause(error, self._world) from None
        return self._queued

    def _start_beside(
        self, collective: int, x: Tensor, out: Tensor | None, op: str, timeout: float
    ) -> Work | None:
        side, origin = self._side, current_stream(self._side.gpu)
        try:
            side.follow(origin)
            call = start_again(self._group, collective, x, out, op, timeout, side.handle)
        except RuntimeError:
            return None  # The general way names the cause.
        if call is None:
            return None
        tensors = [x] if out is None else [x, out]
        try:
            return QueuedWork(call, tensors, self._finisher, self._world, side, origin)
        except RuntimeError as error:
            raise with_cause(error, self._world) from None
