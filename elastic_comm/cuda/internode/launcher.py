"""Queues the GPU's half of internode calls. The device's context must be current throughout."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

from elastic_comm.core import _engine
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device import abi, arrays
from elastic_comm.cuda.device.driver import Arguments, Device, check, cu
from elastic_comm.cuda.device.memory import pin
from elastic_comm.cuda.internode.group_state import Prepared

# These two follow kernels/pipeline.cu.
_STRIDED = (1 << 62, 3 << 61)
_Layouts = abi.Array * 2
_AT_LEAST = int(cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ)


class Arrays:
    """A call's two arrays. It raises `ValueError` for a layout that the kernel cannot take."""

    def __init__(self, call: Call) -> None:
        self.layouts, self.bases = _Layouts(), [0, 0]
        for index, view in enumerate((call.input, call.output)):
            if view and view.contiguous:
                self.bases[index] = view.address
            elif view:
                arrays.describe(view, self.layouts[index])
                self.bases[index] = _STRIDED[index]
        if call.input is call.output:
            self.bases[1] = self.bases[0]


class Counters:
    """The page of engine/proxy/counters.h, which serves one generation."""

    def __init__(self, engine: _engine.Engine, status: abi.Status, rank_state: int) -> None:
        self._status = int(check(cu.cuMemHostGetDevicePointer(ctypes.addressof(status), 0)))
        self.native = _engine.Counters(engine, ctypes.addressof(status) + abi.Status.fault.offset)
        self.native.report_to(rank_state, self._status)
        self.address = pin(self.native.address, _engine.Counters.BYTES)
        self.is_captured = False
        self.ticket = 0  # Of the last call that was queued.

    def await_last_call(self, stream: int) -> None:
        left = self.address + _engine.Counters.LEFT_OFFSET
        check(cu.cuStreamWaitValue64(stream, left, self.ticket, _AT_LEAST))

    def queue_halt_check(self, function: Any, token: int, stream: int) -> None:
        """Holds the stream until the call with that token is known to be right, or else halts."""
        verified = self.address + _engine.Counters.VERIFIED_OFFSET
        if token:
            check(cu.cuStreamWaitValue64(stream, verified, token, _AT_LEAST))
        Arguments(*map(ctypes.c_uint64, (verified, self._status))).launch(function, 1, stream, 1)

    def leave_last_call(self, stream: int) -> None:
        check(
            cu.cuStreamWriteValue64(
                stream, self.address + _engine.Counters.LEFT_OFFSET, self.ticket, 0
            )
        )

    def close(self) -> None:
        cu.cuMemHostUnregister(self.native.address)


class Launcher:
    def __init__(self, device: Device) -> None:
        self._device, self._undo = device, contextlib.ExitStack()
        self._streams: list[int] = []
        self._events: list[int] = []

    def _add_streams(self, count: int) -> None:
        """Only as many as are used, since each takes its turn of the few hardware queues."""
        # So that a step's kernel takes the first multiprocessors that the user's kernels leave.
        _, _, highest = cu.cuCtxGetStreamPriorityRange()
        while len(self._events) < count:
            event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            self._undo.callback(cu.cuEventDestroy, event)
            self._events.append(int(event))
        while len(self._streams) < count - 1:
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            stream = check(cu.cuStreamCreateWithPriority(flags, highest))
            self._undo.callback(cu.cuStreamDestroy, stream)
            self._streams.append(int(stream))

    def close(self) -> None:
        self._undo.close()

    def queue(
        self,
        prepared: Prepared,
        call_arrays: Arrays,
        areas: Sequence[int],
        counters: Counters,
        function: Any,
        stream: int,
        token: int,
        ticket: int,
        timeout: float,
    ) -> None:
        """Queues all rounds. `areas` are the network's and the work areas."""
        if prepared.streams > len(self._streams) + 1:
            with self._device.setting_up():
                self._add_streams(prepared.streams)
        kernel = int(function), ctypes.addressof(call_arrays.layouts)
        streams = [stream, *self._streams], self._events
        bases = [*call_arrays.bases, *areas]
        prepared.native.queue(bases, counters.address, *kernel, *streams, token, ticket, timeout)
