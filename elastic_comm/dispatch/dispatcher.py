"""Sends each call down its data path, and keeps track of those in flight.

A communicator and its children share one dispatcher, so that a vote covers the work of them all.
"""

import contextlib
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from elastic_comm.backend.fabric import GroupFabric
from elastic_comm.backend.group import Group
from elastic_comm.backend.in_flight import IN_FLIGHT_MAX, InFlight
from elastic_comm.backend.work import CallWork
from elastic_comm.config import Config
from elastic_comm.core import _engine, arrays
from elastic_comm.core.arrays import View, as_numpy, describe
from elastic_comm.core.calls import Collective
from elastic_comm.core.validate import Call
from elastic_comm.cuda.internode.group_state import may_be_islands, spans_islands
from elastic_comm.cuda.intranode.launch_order import Turns
from elastic_comm.cuda.p2p.message import Message
from elastic_comm.dispatch import negative_views

if TYPE_CHECKING:
    from elastic_comm.cuda.internode.backend import Across, AcrossOperation
    from elastic_comm.cuda.intranode.backend import CudaOperation, CudaPath
    from elastic_comm.cuda.intranode.fast_path import FastPath
    from elastic_comm.cuda.intranode.window import Window
    from elastic_comm.cuda.nccl.backend import NcclPath

__all__ = ["IN_FLIGHT_MAX", "Dispatcher", "FastCall", "FastStart", "Held", "decline"]

FAST_PATHS_KEPT = 256

FastCall = Callable[[int, Any, Any, Any, Any], bool | None]
FastStart = Callable[[int, Any, Any, Any, Any, float | None], CallWork | None]
Held = tuple[CallWork, Call, float | None, bool]  # With its timeout, and whether it blocks.


def decline(*call: object) -> None:
    """The fast path that knows no call."""


class Dispatcher:
    def __init__(self, engine: _engine.Engine, config: Config, device: int | None) -> None:
        self._engine, self._config, self.device = engine, config, device
        self._in_flight = InFlight()
        self._fabric: GroupFabric | None = None
        self._fast_paths: dict[Group, FastPath] = {}
        self._turns: weakref.WeakKeyDictionary[Group, Turns] = weakref.WeakKeyDictionary()
        self.cuda: CudaPath | None = None
        # Whether later work in the stream may overwrite what a send that does not block reads.
        self.sends_may_change = True
        self._across: Across | None = None
        self.nccl: NcclPath | None = None
        if "nccl" in config.transports:
            from elastic_comm.cuda.nccl import require_nccl

            require_nccl(config)

    def use_gpu(self, device: int) -> "CudaPath":
        if self.cuda is None:
            from elastic_comm.core.gpu_probe import require_gpu

            require_gpu()
            from elastic_comm.cuda.intranode.backend import CudaPath

            cuda = CudaPath(device, self._config)
            if "nccl" in self._config.transports:
                from elastic_comm.cuda.nccl.backend import NcclPath

                self.nccl = NcclPath(device, self._config)
            self.cuda = cuda
        return self.cuda

    def _queue(
        self, cuda: "CudaPath", group: Group, call: Call, seconds: float, blocking: bool
    ) -> "CudaOperation | AcrossOperation | None":
        """None, on all ranks alike, if the collective has to wait for the stream and be copied."""
        fabric = self._fabric_of(group)
        if not spans_islands(group):
            operation = cuda.submit(fabric, call, seconds, blocking)
            if operation is not None or not may_be_islands(group):
                return operation
            if not isinstance(cuda.connect(fabric, call.signature), str):
                return None  # The group has kernels, though not for this call.
        if self._across is None:
            from elastic_comm.cuda.internode.backend import Across

            self._across = Across(cuda, group.agent)
        return self._across.submit(fabric, call, seconds, blocking)

    def fast_path(self, group: Group) -> tuple[FastCall, FastStart]:
        """What blocking and other calls try first. A false answer means the slow path."""
        if self.nccl is not None and self.nccl.serves(group):
            return group.fast_call, decline
        is_direct = group.is_ordered and self._is_current(group) and not spans_islands(group)
        if self.cuda is None or not is_direct:
            return group.fast_call, decline
        if (way := self._fast_paths.get(group)) is None:
            from elastic_comm.cuda.intranode.fast_path import FastPath

            if len(self._fast_paths) >= FAST_PATHS_KEPT:
                self._fast_paths.clear()
            way = FastPath(self.cuda, group, self._fabric_of(group), self._config.timeout)
            self._fast_paths[group] = way
        return way.run, way.start

    def _is_current(self, group: Group) -> bool:
        return self._fabric is not None and self._fabric.group.generation is group.generation

    def _fabric_of(self, group: Group) -> GroupFabric:
        assert self._fabric is not None
        return self._fabric if group.is_whole else GroupFabric(group, self._fabric)

    def adopt(self, child: Group) -> None:
        """Collective, for the ranks of a child that `split` has just made."""
        if self.cuda is not None and child.is_ordered and self._is_current(child):
            self.cuda.adopt(self._fabric_of(child))

    def window(self, group: Group, shape: int | Sequence[int], dtype: Any) -> "Window":
        library, lengths, element = _describe_wish(shape, dtype)
        if not math.prod(lengths):
            raise ValueError(f"a window of shape {lengths} would be empty")
        if self.cuda is None or self._fabric is None or not group.is_whole:
            raise ValueError("a window needs a communicator from init(device=) with a GPU")
        if group.generation.native.stopped:
            raise group.error()
        return self.cuda.window(self._fabric, library, lengths, element)

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Any:
        library, lengths, element = _describe_wish(shape, dtype)
        if self.device is not None:
            return self.use_gpu(self.device).empty(library, lengths, element)
        if not math.prod(lengths):
            return arrays.allocate(library, lengths, element, None)
        memory = self._engine.share(math.prod(lengths) * element.itemsize)
        array = arrays.wrap(memory, memory.address, element, lengths)
        return array if library == "numpy" else arrays.as_torch(array)

    def enter(self, group: Group) -> None:
        """For when the user's threads move to a new generation."""
        self._fabric = GroupFabric(group)
        self._fast_paths.clear()
        if self.cuda is not None:
            self.cuda.enter(self._fabric)

    def run(self, group: Group, call: Call, timeout: float | None) -> Any:
        """A blocking call. On the GPU, it returns once it is queued."""
        if _is_plain(call.input) and _is_plain(call.output):
            group.run(call, timeout)
            return call.result
        work = CallWork(group, call.signature, call.result)
        self.start(work, call, timeout)
        return self.finish(work)

    def start_all(self, batch: Sequence[Held]) -> None:
        """Neighbours on the GPU share launches."""
        sent = (call for _, call, _, _ in batch if _is_sent_from_gpu(call))
        if any(_is_overwritten(call, batch) for call in sent):
            # Such a send takes its copy first.
            batch = sorted(batch, key=lambda held: held[1].signature.collective == Collective.RECV)
        for on_gpu, calls in itertools.groupby(batch, self._shares_launches):
            cuda = self.cuda if on_gpu else None
            with cuda.sharing_launches() if cuda else contextlib.nullcontext():
                for work, call, timeout, blocking in calls:
                    self.start(work, call, timeout, blocking, batch)

    def _shares_launches(self, held: Held) -> bool:
        group = held[0].group
        is_elsewhere = spans_islands(group) or (self.nccl and self.nccl.serves(group))
        may_wait = group.is_ordered and not negative_views.are_in(held[1])
        return _is_for_kernels(held) and may_wait and not is_elsewhere

    def start(
        self,
        work: CallWork,
        call: Call,
        timeout: float | None,
        blocking: bool = True,
        batch: Sequence[Held] = (),
    ) -> None:
        """Queues a call. On the host it runs once somebody waits, or the engine is started."""
        if negative_views.are_in(call):
            return self._start_on_copies(work, call, timeout, blocking, batch)
        view, stopped = call.input or call.output, work.group.generation.native.stopped
        if view is not None and view.device is not None and not stopped:
            cuda, seconds = self.use_gpu(view.device), timeout or self._config.timeout
            if self.nccl is not None and self.nccl.takes(work.group, call):
                work.operation = self.nccl.submit(work.group, call, seconds, blocking)
            elif not self._is_current(work.group):
                pass
            elif _is_message(call):
                self._start_message(cuda, work, call, seconds, blocking, batch)
            else:
                self._start_collective(cuda, work, call, seconds, blocking, bool(batch))
            if work.operation is not None:
                return
        self._in_flight.make_room()
        # In a stopped generation the engine only notes the call, and fails it without a touch.
        staged = call if stopped else self._stage(call, work)
        work.arrays = call, staged, work.arrays
        work.operation = operation = work.group.submit(staged, timeout)
        self._in_flight.add(work)
        work.watch = functools.partial(self._in_flight.watch, operation)

    def _start_on_copies(
        self,
        work: CallWork,
        call: Call,
        timeout: float | None,
        blocking: bool,
        batch: Sequence[Held],
    ) -> None:
        copies = negative_views.Copies(call, work.group.rank)
        work.put_back = copies.put_back_and_wait
        self.start(work, copies.call, timeout, blocking, batch)
        if not isinstance(work.operation, _engine.Operation | Message):
            work.put_back = None  # The call is on the stream, so the copy can follow it there.
            copies.put_back()

    def _start_collective(
        self,
        cuda: "CudaPath",
        work: CallWork,
        call: Call,
        seconds: float,
        blocking: bool,
        in_batch: bool,
    ) -> None:
        group = work.group
        turn: contextlib.AbstractContextManager[bool] = contextlib.nullcontext(True)
        if not (group.is_ordered or cuda.is_captured(call)):
            turns = self._turns.get(group) or self._turns.setdefault(group, Turns(group))
            # Nobody knows where a graph's replay comes in the order.
            if blocking and not (in_batch or cuda.has_graphs()):
                turn = turns.take(call, cuda.order, seconds)
            else:
                work.arrays, turn = turns.decline(call, seconds), contextlib.nullcontext(False)
        with turn as has_turn:
            if has_turn:
                work.operation = self._queue(cuda, group, call, seconds, blocking)
            else:
                cuda.tell_once(
                    "a child's call may come in another order on other ranks; "
                    "if none does, pass ordered=True to split(), or in PyTorch's pg_options"
                )

    def _start_message(
        self,
        cuda: "CudaPath",
        work: CallWork,
        call: Call,
        seconds: float,
        blocking: bool,
        batch: Sequence[Held],
    ) -> None:
        assert self._fabric is not None
        self._in_flight.make_room()
        may_change = _is_overwritten(call, batch) if blocking else self.sends_may_change
        message = None
        if self.nccl is not None:
            message = self.nccl.message(work.group, call, seconds, may_change=may_change)
        if message is None:
            beside = bool(batch) or not blocking
            cuda.catch_up(self._fabric)
            message = cuda.post.start(
                self._fabric, work.group, call, seconds, beside=beside, may_change=may_change
            )
        if message is not None:
            work.operation, work.deliver = message, message.deliver
            self._in_flight.add(work)

    def finish(self, work: CallWork) -> Any:
        if isinstance(work.operation, Message):
            work.operation.finish(work)
            if work.put_back is not None:
                work.wait()
            # It stays in flight until the next sweep, and must not keep its array that long.
            result, work.result = work.result, None
            return result
        if not isinstance(work.operation, _engine.Operation):
            return work.result
        work.group.finish(work.operation, work.description)
        work.done()
        return work.result

    def _stage(self, call: Call, work: CallWork) -> Call:
        """The same call on contiguous host arrays."""
        source, target = call.input, call.output
        if source is not None and not _is_plain(source):
            source = describe(self.copy_to_host(source), "x")
        if target is not None and not _is_plain(target):
            in_place = target is call.input
            staged = source if in_place else describe(np.empty(target.shape, target.dtype), "out")
            assert staged is not None
            if target.writable:
                work.deliver = functools.partial(self.copy_from_host, target, staged.source)
            target = staged
        return call._replace(input=source, output=target)

    def copy_to_host(self, view: View) -> Any:
        if view.device is None:
            return as_numpy(view).copy()
        return self.use_gpu(view.device).stage(view)

    def copy_from_host(self, view: View, array: Any) -> None:
        if view.device is None:
            np.copyto(as_numpy(view), array)
        else:
            self.use_gpu(view.device).unstage(array, view)

    def let_go(self) -> None:
        self._in_flight.let_go()

    def drain(self, group: Group) -> None:
        """Waits for all work, on every stream too, and raises unless all of it succeeded."""
        self._in_flight.settle()
        if self.nccl is not None:
            self.nccl.drain(group)
        if self._across is not None and self._fabric is not None:
            self._across.drain(self._fabric)
        if self.cuda is not None and self._fabric is not None:
            self.cuda.drain(self._fabric)
        if group.generation.native.stopped:
            raise group.error()

    def poll(self) -> None:
        """Any thread; never blocks."""
        self._in_flight.wake_awaiters()
        if self.cuda is not None:
            self.cuda.poll()
        if self._across is not None:
            self._across.poll()
        if self.nccl is not None:
            self.nccl.poll()

    def stop(self, generation: int) -> None:
        """Any thread. The engine stops by itself, but kernels have to be told."""
        if self.cuda is not None:
            self.cuda.revoke(generation)
        if self.nccl is not None:
            self.nccl.revoke(generation)

    def close(self) -> None:
        self._in_flight.settle()
        if self.nccl is not None:
            self.nccl.close()
        if self._across is not None:
            self._across.close()
        if self.cuda is not None:
            self.cuda.close()


def _is_plain(view: View | None) -> bool:
    return view is None or (view.contiguous and view.device is None and not view.negated)


def _is_for_kernels(held: Held) -> bool:
    call = held[1]
    view = call.input or call.output
    return view is not None and view.device is not None and not _is_message(call)


def _is_message(call: Call) -> bool:
    return call.signature.collective >= Collective.SEND


def _is_sent_from_gpu(call: Call) -> bool:
    return _is_message(call) and call.input is not None and call.input.device is not None


def _is_overwritten(call: Call, batch: Sequence[Held]) -> bool:
    outputs = (other.output for _, other, _, _ in batch)
    return any(call.input and out and arrays.overlap(call.input, out) for out in outputs)


def _describe_wish(
    shape: int | Sequence[int], dtype: Any
) -> tuple[str, tuple[int, ...], np.dtype[Any]]:
    element = arrays.supported_dtype(dtype, "the array")
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape {lengths} has a negative length")
    return "torch" if str(dtype).startswith("torch.") else "numpy", lengths, element
