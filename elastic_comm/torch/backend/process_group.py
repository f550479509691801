"""The `"elastic"` backend of `torch.distributed`: a process group over a communicator."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist

from elastic_comm.api.integration import MessageProbe
from elastic_comm.torch.backend import BACKEND
from elastic_comm.torch.backend.any_source import AnySourceWork
from elastic_comm.torch.backend.calls import Calls, Tensor, awaited, require_defined
from elastic_comm.torch.backend.cuda_work import CudaWork, SideStream, current_stream, synchronize
from elastic_comm.torch.backend.modes import NO_TENSOR, Operator, is_watched, run_watched
from elastic_comm.torch.backend.repeats import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER, Repeats
from elastic_comm.torch.backend.work import (
    FAILURES,
    Finisher,
    JointWork,
    Timeout,
    Work,
    for_torch,
    seconds_of,
)
from elastic_comm.torch.backend.world import World

Tensors = Sequence[Tensor]

_DEFAULTS = SimpleNamespace(reduceOp=dist.ReduceOp(dist.ReduceOp.SUM), rootRank=0, asyncOp=True)


class _Backend:
    """What PyTorch finds where it looks for a group's backend in C++."""

    supports_splitting = supports_coalescing = False

    def __init__(self, group: "ElasticGroup") -> None:
        self.name, self._set_default_timeout = group.getBackendName, group.set_timeout

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`_set_pg_timeout` skips any backend that does not pass for Gloo or NCCL."""
        return dist.ProcessGroupGloo


class ElasticGroup(dist.ProcessGroup):  # type: ignore[misc]
    """PyTorch fixes the names of these methods, and has had two for some."""

    def __init__(
        self,
        world: World,
        name: str,
        ranks: tuple[int, ...] | None,
        rank: int,
        size: int,
        timeout: float,
    ) -> None:
        super().__init__(rank, size)
        self.world = world
        self._name, self._description, self._ranks = name, "", ranks
        self._rank, self._size, self._timeout = rank, size, timeout
        # Collectives share a lane. So do the messages to one peer, and those from it.
        self._finishers: dict[object, Finisher] = defaultdict(Finisher)
        self._streams: dict[object, SideStream] = {}
        self._repeats: Repeats | None = None
        self._coalesced: list[Work] | None = None
        self._receiving = threading.RLock()  # From finding a message to asking for it.
        self._last_sender = rank

    def __repr__(self) -> str:
        return f"<ElasticGroup {self._name!r}, rank {self._rank} of {self._size}>"

    def _run(
        self,
        operator: Operator,
        start: Callable[[Calls], object],
        outputs: Tensors,
        inputs: Tensors,
        opts: Any,
        lane: tuple[str, int] | None = None,
        tag: int = 0,
    ) -> Work:
        if is_watched():
            again = functools.partial(self._run, operator, start, outputs, inputs, opts, lane, tag)
            return cast(Work, run_watched(operator, opts.asyncOp, again))
        is_async = opts.asyncOp or self._coalesced is not None
        tensors = [*outputs, *inputs]
        on_gpu = bool(tensors) and tensors[0].is_cuda
        timeout = seconds_of(getattr(opts, "timeout", None)) or self._timeout
        finisher = self._finishers[lane]

        def make_calls() -> Calls:
            if lane is None:
                self._await_callbacks(timeout)
                group = self.world.group(self._name, self._ranks, on_gpu=on_gpu)
                if on_gpu and self._repeats is None and not self.world.blocking_wait:
                    self._repeats = Repeats(self.world, group, finisher, self._side_stream(None))
            else:
                group = self.world.for_messages(self._name, self._ranks, tag)
            blocking = not (is_async or on_gpu)
            calls = Calls(group, self._rank, self._size, blocking=blocking, timeout=timeout)
            if (watcher := self.world.watcher) is not None:
                calls.watcher = functools.partial(watcher, self._ranks)
            start(calls)
            return calls

        if on_gpu:
            if (gpu := tensors[0].get_device()) != self.world.gpu:
                self.world.use_gpu(gpu)
            # Not on the side stream, since a functional collective is waited for only once.
            tensors = [awaited(tensor) for tensor in tensors]
            side = self._side_stream(lane) if is_async and not tensors[0].is_sparse else None
            work: Work = CudaWork(outputs, tensors, finisher, self.world, side)
        else:
            work = Work(outputs, finisher)
        work.start(make_calls, is_async=is_async)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _await_callbacks(self, timeout: float) -> None:
        """NCCL runs a future's callbacks at once, so hooks such as PowerSGD make calls in them.

        Here they run on a thread, and ranks would order those calls and this one differently.
        """
        if not self._finishers[None].await_callbacks(timeout):
            self.world.comm.revoke()
            raise Timeout(f"an earlier call's future has not run its callbacks in {timeout:g} s")

    def _side_stream(self, lane: object) -> SideStream:
        assert self.world.gpu is not None
        return self._streams.get(lane) or self._streams.setdefault(lane, SideStream(self.world.gpu))

    def _repeat(self, collective: int, x: Tensor, out: Tensor | None, opts: Any) -> Work | None:
        if self._repeats is None or self._coalesced is not None:
            return None
        if not self._finishers[None].await_callbacks(0):
            return None
        return self._repeats.start(collective, x, out, opts, self._timeout)

    def barrier(self, opts: Any = _DEFAULTS) -> Work:
        if self.world.gpu is not None and not opts.asyncOp:  # As NCCL's barrier does.
            synchronize(current_stream(self.world.gpu), self.world)
            if side := self._streams.get(None):
                synchronize(side.stream, self.world)
        return self._run(("barrier", NO_TENSOR, self, []), Calls.barrier, [], [], opts)

    def broadcast(self, tensors: Tensors | Tensor, opts: Any = _DEFAULTS, root: int = 0) -> Work:
        if isinstance(opts, int):
            opts, root = _DEFAULTS, opts
        tensors, root = _listed(tensors), root or opts.rootRank
        operator = "broadcast_", tensors, self, root, 0
        return self._run(operator, _each(Calls.broadcast, zip(tensors), root), tensors, [], opts)

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = _DEFAULTS, op: Any = None) -> Work:
        is_plain = op is None and type(tensors) is list and len(tensors) == 1
        if is_plain and (work := self._repeat(ALL_REDUCE, tensors[0], None, opts)):
            return work
        tensors, (opts, op) = _listed(tensors), _reduction(opts, op)
        require_defined(op, *tensors)
        operator = "allreduce_", tensors, self, op, None
        return self._run(operator, _each(Calls.all_reduce, zip(tensors), op), tensors, [], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        opts, op = _reduction(opts, None)
        require_defined(op, *tensors)
        operator = "allreduce_coalesced_", tensors, self, op
        return self._run(operator, _each(Calls.all_reduce, zip(tensors), op), tensors, [], opts)

    def reduce(self, tensors: Tensors, opts: Any = _DEFAULTS) -> Work:
        [tensor], op, root = tensors, opts.reduceOp, opts.rootRank
        require_defined(op, tensor)
        operator = "reduce_", tensors, self, op, root, 0
        return self._run(operator, lambda c: c.reduce(tensor, op, root), tensors, [], opts)

    def allgather(self, outputs: Any, inputs: Tensors | Tensor, opts: Any = _DEFAULTS) -> Work:
        if isinstance(inputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        return self._gather_lists(("allgather_", outputs, inputs, self), outputs, inputs, opts)

    def allgather_coalesced(self, outputs: Any, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        operator = "allgather_coalesced_", outputs, inputs, self
        return self._gather_lists(operator, list(zip(*outputs, strict=True)), inputs, opts)

    def _gather_lists(self, operator: Operator, outputs: Any, inputs: Tensors, opts: Any) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        flat = [tensor for tensors in outputs for tensor in tensors]
        return self._run(operator, _each(Calls.all_gather, pairs), flat, inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        if work := self._repeat(ALL_GATHER, input, output, opts):
            return work
        operator = "_allgather_base_", output, input, self
        start = _each(Calls.all_gather_single, [(output, input)])
        return self._run(operator, start, [output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        if len(pairs) == 1 and (work := self._repeat(ALL_GATHER, inputs[0], outputs[0], opts)):
            return work
        operator = "allgather_into_tensor_coalesced_", outputs, inputs, self
        return self._run(operator, _each(Calls.all_gather_single, pairs), outputs, inputs, opts)

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def gather(self, outputs: Any, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        [tensor], parts, root = inputs, outputs[0] if outputs else [], opts.rootRank
        operator = "gather_", outputs, inputs, self, root
        return self._run(operator, lambda c: c.gather(parts, tensor, root), parts, inputs, opts)

    def scatter(self, outputs: Tensors, inputs: Any, opts: Any = _DEFAULTS) -> Work:
        [tensor], parts, root = outputs, inputs[0] if inputs else [], opts.rootRank
        operator = "scatter_", outputs, inputs, self, root
        return self._run(operator, lambda c: c.scatter(tensor, parts, root), outputs, parts, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Any, opts: Any = _DEFAULTS) -> Work:
        [tensor], [parts], op = outputs, inputs, opts.reduceOp
        require_defined(op, tensor, *parts)
        operator = "reduce_scatter_", outputs, inputs, self, op
        return self._run(
            operator, lambda c: c.reduce_scatter(tensor, parts, op), outputs, parts, opts
        )

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _DEFAULTS) -> Work:
        if work := self._repeat(REDUCE_SCATTER, input, output, opts):
            return work
        require_defined(opts.reduceOp, output, input)
        operator = "_reduce_scatter_base_", output, input, self, opts.reduceOp
        start = _each(Calls.reduce_scatter_single, [(output, input)], opts.reduceOp)
        return self._run(operator, start, [output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        if len(pairs) == 1 and (work := self._repeat(REDUCE_SCATTER, inputs[0], outputs[0], opts)):
            return work
        start = _each(Calls.reduce_scatter_single, pairs, opts.reduceOp)
        # The functional reduce_scatter comes here, and has made its input real without a check.
        require_defined(opts.reduceOp, *outputs, *inputs, unview=True)
        operator = "reduce_scatter_tensor_coalesced_", outputs, inputs, self, opts.reduceOp
        return self._run(operator, start, outputs, inputs, opts)

    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = _DEFAULTS) -> Work:
        operator = "alltoall_", outputs, inputs, self
        return self._run(operator, lambda c: c.all_to_all(outputs, inputs), outputs, inputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = _DEFAULTS,
    ) -> Work:
        def start(calls: Calls) -> None:
            calls.all_to_all_single(output, input, output_rows, input_rows)

        operator = "alltoall_base_", output, input, self, output_rows or [], input_rows or []
        return self._run(operator, start, [output], [input], opts)

    alltoall_base = all_to_all_single

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        [tensor], operator, lane = tensors, ("send", tensors, self, peer, tag), ("to", peer)
        return self._run(
            operator, lambda c: c.send(tensor, peer), tensors, [], _DEFAULTS, lane, tag
        )

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        [tensor], operator, lane = tensors, ("recv_", tensors, self, peer, tag), ("from", peer)
        with self._receiving:
            return self._run(
                operator, lambda c: c.recv(tensor, peer), tensors, [], _DEFAULTS, lane, tag
            )

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        if is_watched():
            again = functools.partial(self.recv_anysource, tensors, tag)
            return cast(Work, run_watched(("recv_any_source_", tensors, self, tag), True, again))
        probe = MessageProbe(self.world.for_messages(self._name, self._ranks, tag))
        stream = torch.cuda.current_stream(tensors[0].device) if tensors[0].is_cuda else None

        def claim() -> tuple[int, Work] | None:
            if stream is not None:
                torch.cuda.set_device(stream.device)
            on_stream = contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)
            with self._receiving, on_stream:
                senders = probe.senders()
                if not senders:
                    return None
                # In turn, so that no sender starves.
                self._last_sender = peer = min(senders, key=lambda r: (r <= self._last_sender, r))
                return peer, self.recv(tensors, peer, tag)

        return AnySourceWork(tensors, self._finishers["any", tag], probe, claim, self._timeout)

    def _start_coalescing(self, device: Any = None) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: Any = None) -> Work:
        parts, self._coalesced = self._coalesced or [], None
        return JointWork(parts, self._finishers[None])

    def shutdown(self) -> None:
        self._repeats = None
        if self._ranks is not None:
            return self.world.forget(self._name)
        try:
            self.world.close()
        except FAILURES as error:
            raise for_torch(error) from None

    def abort(self) -> None:
        """Groups share a generation, so this fails the work of all, here and on every peer."""
        if self._ranks is None:
            self.world.comm.abort()
        else:
            self.world.comm.revoke()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()

    # PyTorch's own versions of the rest would ask a C++ backend.

    def _get_backend(self, device: Any) -> Any:
        return _Backend(self)

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu"), *[torch.device("cuda")] * torch.cuda.is_initialized()]

    def getBackendName(self) -> str:
        return BACKEND

    _get_backend_name = name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


def _each(
    method: Callable[..., None], rows: Iterable[tuple[Any, ...]], *common: Any
) -> Callable[[Calls], None]:
    def start(calls: Calls) -> None:
        for row in rows:
            method(calls, *row, *common)

    return start


def _listed(tensors: Tensors | Tensor) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _reduction(opts: Any, op: Any) -> tuple[Any, Any]:
    """A group's own `allreduce` takes a reduction in place of the options."""
    if not hasattr(opts, "reduceOp"):
        opts, op = _DEFAULTS, opts
    if op is None:
        return opts, opts.reduceOp
    return opts, op if type(op) is dist.ReduceOp else dist.ReduceOp(op)
