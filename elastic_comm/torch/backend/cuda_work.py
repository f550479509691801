"""PyTorch's `Work` for an operation on CUDA tensors, and the streams that it runs on."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elastic_comm.api.integration import CallWork
from elastic_comm.torch.backend.calls import Calls, Started, Tensor
from elastic_comm.torch.backend.work import FAILURES, Finisher, Work, for_torch
from elastic_comm.torch.backend.world import World

Stream = Any

_SPIN_SECONDS, _SLEEP_SECONDS_MAX = 200e-6, 1e-3


# PyTorch's public ways to find and change the current stream would take a third of a call's time.
def current_stream(gpu: int) -> Stream:
    return _stream_with(*torch._C._cuda_getCurrentStream(gpu))


@functools.lru_cache(256)
def _stream_with(stream_id: int, device_index: int, device_type: int) -> Stream:
    return torch.cuda.Stream(
        stream_id=stream_id, device_index=device_index, device_type=device_type
    )


class _On:
    """As `torch.cuda.stream`. In a new thread, which is on GPU 0, it makes no context there."""

    __slots__ = ("_gpu_before", "_stream", "_stream_before")

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        gpu = self._stream.device_index
        self._gpu_before = torch.cuda._exchange_device(gpu)
        self._stream_before = current_stream(gpu)
        torch.cuda.set_stream(self._stream)

    def __exit__(self, *_: object) -> None:
        torch.cuda.set_stream(self._stream_before)
        torch.cuda._maybe_exchange_device(self._gpu_before)


class SideStream:
    """Where one lane's operations run if they are asynchronous."""

    def __init__(self, gpu: int) -> None:
        self.stream, self._event = torch.cuda.Stream(gpu, priority=-1), torch.cuda.Event()
        self.gpu = gpu
        self.handle: int = self.stream.cuda_stream
        self.spare_events: list[Any] = []

    def follow(self, stream: Stream) -> None:
        self._event.record(stream)
        self._event.wait(self.stream)

    def record(self) -> Any:
        """Returns an event behind its work so far."""
        try:
            event = self.spare_events.pop()
        except IndexError:
            event = torch.cuda.Event()
        event.record(self.stream)
        return event


def with_cause(error: Exception, world: World) -> Exception:
    """Once a failed call has halted the GPU, CUDA fails everything and does not say why."""
    cause = None if isinstance(error, FAILURES) else world.why_gpu_halted()
    return for_torch(cause if isinstance(cause, Exception) else error)


def synchronize(stream: Stream, world: World) -> None:
    """As `stream.synchronize()`, but it does not rely on CUDA to end once the GPU has halted."""
    began = time.monotonic()
    try:
        while not stream.query():
            if world.halting.has_halted:
                raise RuntimeError("a call has failed on the GPU, which runs nothing more")
            if (waited := time.monotonic() - began) > _SPIN_SECONDS:
                time.sleep(min(waited / 16, _SLEEP_SECONDS_MAX))
    except RuntimeError as error:
        raise with_cause(error, world) from None


class CudaWork(Work):
    """As with NCCL, it runs after what the caller has queued, on the side stream if it has one, and
    `wait` orders the caller's stream behind it.

    The host waits too, and so learns of a failure, unless that failure would halt the GPU.
    """

    _PLAIN = torch.Tensor, torch.nn.Parameter  # Here, since `__del__` may outlive the globals.
    _is_queued = False  # All of it is on the stream, and nothing is left to the host.
    _runs_ahead = False
    _end: Any = None  # An event behind it on the side stream.
    _unjoined: Sequence[Tensor] = ()  # What the side stream uses, until the caller's follows it.

    def __init__(
        self,
        outputs: Sequence[Tensor],
        tensors: Sequence[Tensor],
        finisher: Finisher,
        world: World,
        side: SideStream | None,
    ) -> None:
        super().__init__(outputs, finisher)
        assert world.gpu is not None
        self._world, self._gpu, self._side = world, world.gpu, side
        self._origin = self._stream = current_stream(world.gpu)
        if side is not None:
            self._stream, self._unjoined = side.stream, tensors

    def __del__(self) -> None:
        """`record_stream` delays the reuse of memory, so it is only for work that nobody joined."""
        if self._end is not None and self._side is not None:
            self._side.spare_events.append(self._end)
        for tensor in self._unjoined:
            if tensor.is_cuda and type(tensor) in self._PLAIN:
                tensor.record_stream(self._stream)

    def start(self, make_calls: Callable[[], Calls], *, is_async: bool) -> None:
        try:
            if self._side is None:
                self._queue(make_calls())
            else:
                self._side.follow(self._origin)
                with _On(self._stream):
                    self._queue(make_calls())
                self._end = self._side.record()
        except Exception as error:
            if not isinstance(cause := with_cause(error, self._world), FAILURES):
                raise
            return self._fail(cause)  # Raising it here would wedge DDP's reducer.
        if is_async and not self._is_queued:
            self._finisher.add(self._finish)  # Somebody has to copy the result to the GPU.

    def _queue(self, calls: Calls) -> None:
        self._calls = calls
        runs_ahead = self._world.halting.is_on
        for work in calls.works:
            if work.is_off_stream:
                return
            runs_ahead = runs_ahead and work.run_ahead()
        Work._deliver(self, calls)
        self._is_queued, self._runs_ahead = True, runs_ahead

    def _fail(self, error: Exception) -> None:
        self._error, self._calls = with_cause(error, self._world), None

    def _finish(self, seconds: float | None = None) -> None:
        if self._is_queued:
            return super()._finish(seconds)
        # The copy from the host must follow the caller's earlier use of the output.
        with _On(self._origin):
            super()._finish(seconds)

    def _deliver(self, calls: Started) -> None:
        if calls.afterwards:
            super()._deliver(calls)
            synchronize(self._origin, self._world)

    def is_completed(self) -> bool:
        if self._error is not None:
            return True
        if self._world.why_gpu_halted() is not None:
            self._finish()
            return True
        with _On(self._origin):
            return super().is_completed() and (self._end is None or self._end.query())

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout or not self._runs_ahead or self._error is not None:
            super().wait(timeout)
        stream = current_stream(self._gpu)
        try:
            if self._end is not None:
                self._end.wait(stream)
                if stream is self._origin:
                    self._unjoined = ()
            elif stream is not self._origin:
                stream.wait_stream(self._origin)
        except RuntimeError as error:
            raise with_cause(error, self._world) from None
        return True

    def _need_not_wait(self) -> bool:
        return self._runs_ahead or self._calls is None

    def _new_future(self) -> Any:
        return torch.futures.Future(devices=[self._stream.device])

    def _complete(self, future: Any) -> None:
        # The future notes the current stream, and has its consumers wait for that.
        with _On(self._stream if self._is_queued else self._origin):
            super()._complete(future)


class QueuedWork(CudaWork):
    """For one call that is on the side stream already. It is made as quickly as can be."""

    _is_queued = True
    _lock = threading.Lock()  # Nothing is left to deliver under it.

    def __init__(
        self,
        call: CallWork,
        tensors: list[Tensor],
        finisher: Finisher,
        world: World,
        side: SideStream,
        origin: Stream,
    ) -> None:
        """The last of `tensors` is the output."""
        dist.Work.__init__(self)
        self._result, self._unjoined, self._finisher = tensors[-1:], tensors, finisher
        self._world, self._side, self._stream, self._origin = world, side, side.stream, origin
        self._gpu, self._calls = side.gpu, Started([call])
        self._end, self._runs_ahead = side.record(), world.halting.is_on and call.run_ahead()
