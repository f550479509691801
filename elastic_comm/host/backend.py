"""Runs calls in the engine. Arrays that are strided or on a GPU go through contiguous copies."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from elastic_comm.backend.base import Backend, Request
from elastic_comm.backend.group import Group
from elastic_comm.backend.in_flight import InFlight
from elastic_comm.backend.work import CallWork
from elastic_comm.core import _engine
from elastic_comm.core.arrays import View, as_numpy, describe
from elastic_comm.core.validate import Call


class GpuCopies(Protocol):
    """The copies wait for the array's stream."""

    def require_uncaptured(self, call: Call, because: str) -> int: ...

    def stage(self, view: View) -> NDArray[Any]: ...

    def unstage(self, array: NDArray[Any], view: View) -> None: ...

    def delivery(self, array: NDArray[Any], view: View) -> Callable[[], None]: ...


class HostBackend(Backend):
    """It takes every call."""

    def __init__(self, in_flight: InFlight, gpu_at: Callable[[int], GpuCopies]) -> None:
        self._in_flight, self._gpu_at = in_flight, gpu_at

    def run(self, group: Group, call: Call, timeout: float) -> bool:
        if is_direct := _is_plain(call.input) and _is_plain(call.output):
            group.executor.run(call, timeout)
        return is_direct

    def submit(self, work: CallWork, request: Request) -> _engine.Operation:
        call = staged = request.call
        group, is_direct = work.group, _is_plain(call.input) and _is_plain(call.output)
        # In a stopped generation the engine only notes the call, and fails it without a touch.
        if not (is_direct or group.generation.native.stopped):
            staged = self._stage(call, work)
        work.arrays = call, staged, work.arrays
        operation = group.executor.submit(staged, request.timeout)
        work.watch = functools.partial(self._in_flight.watch, operation)
        return operation

    def finish(self, work: CallWork) -> Any:
        assert isinstance(work.operation, _engine.Operation)
        work.group.executor.finish(work.operation, work.description)
        work.done()
        return work.result

    def _stage(self, call: Call, work: CallWork) -> Call:
        """The same call on contiguous host arrays."""
        source, target = call.input, call.output
        if (view := source or target) is not None and view.device is not None:
            self._gpu_at(view.device).require_uncaptured(call, "goes through the host")
        if source is not None and not _is_plain(source):
            source = describe(self.copy_to_host(source), "x")
        if target is not None and not _is_plain(target):
            in_place = target is call.input
            staged = source if in_place else describe(np.empty(target.shape, target.dtype), "out")
            assert staged is not None
            if target.writable and target.device is not None:
                work.deliver = self._gpu_at(target.device).delivery(staged.source, target)
            elif target.writable:
                work.deliver = functools.partial(self.copy_from_host, target, staged.source)
            target = staged
        return call._replace(input=source, output=target)

    def copy_to_host(self, view: View) -> Any:
        if view.device is None:
            return as_numpy(view).copy()
        return self._gpu_at(view.device).stage(view)

    def copy_from_host(self, view: View, array: Any) -> None:
        if view.device is None:
            np.copyto(as_numpy(view), array)
        else:
            self._gpu_at(view.device).unstage(array, view)


def _is_plain(view: View | None) -> bool:
    return view is None or (view.contiguous and view.device is None and not view.negated)
