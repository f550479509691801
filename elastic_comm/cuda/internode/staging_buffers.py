"""The memory that internode calls pass through, and the copies that a stream makes in it."""

import contextlib
import ctypes
from typing import NamedTuple

import cupy

from elastic_comm.core import _engine
from elastic_comm.core.arrays import View
from elastic_comm.cuda.device import abi, arrays
from elastic_comm.cuda.device.driver import Device, DriverError, check, cu
from elastic_comm.cuda.device.memory import DeviceMemory
from elastic_comm.cuda.internode.group_state import BufferSizes
from elastic_comm.cuda.internode.sizes import (
    BOUNCE_BYTES,
    DEVICE_BYTES,
    DEVICE_STAGING_BYTES,
    SPILL_BYTES,
    STAGING_BYTES,
)
from elastic_comm.cuda.internode.stream_ops import DEPTH, Area, Copy, Location
from elastic_comm.host.rdma.gpudirect import GpuDirect

# The engine's StagingBuffers has the same layout.
READY_OFFSET, DONE_OFFSET, FIRST_OFFSET = 0, 128, 4096
_AT_LEAST = int(cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ)


class GpuMemory(NamedTuple):
    """Device memory, with the interface that host/rdma/gpudirect.py needs."""

    gpu: Device
    address: int
    nbytes: int

    def export(self) -> int:
        kind = cu.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        try:
            return int(check(cu.cuMemGetHandleForAddressRange(self.address, self.nbytes, kind, 0)))
        except DriverError as problem:
            raise OSError(f"the GPU's driver gives none: {problem}") from None

    def write(self, offset: int, data: bytes) -> None:
        check(cu.cuMemcpyHtoDAsync(self.address + offset, data, len(data), self.gpu.side_stream))
        check(cu.cuStreamSynchronize(self.gpu.side_stream))


class StagingBuffers:
    """All methods need the device's context to be current."""

    def __init__(self, gpu: Device, engine: _engine.Engine, direct: GpuDirect) -> None:
        self.device = gpu.ordinal
        self.native = _engine.StagingBuffers(engine, DEPTH, STAGING_BYTES)
        self._pinned, pinned_bytes = self.native.address, FIRST_OFFSET + 2 * DEPTH * STAGING_BYTES
        self._ready = ctypes.c_uint64.from_address(self._pinned + READY_OFFSET)
        with contextlib.ExitStack() as undo:
            try:
                flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP
                check(cu.cuMemHostRegister(self._pinned, pinned_bytes, flags))
                undo.callback(cu.cuMemHostUnregister, self._pinned)
                self._words = int(check(cu.cuMemHostGetDevicePointer(self._pinned, 0)))
                self._on_device = self._offer(gpu, direct, undo) if direct.is_wanted else 0
                work_bytes = DEVICE_BYTES - DEPTH * DEVICE_STAGING_BYTES * self.is_direct
                memory = DeviceMemory.allocate(gpu, work_bytes)
                undo.callback(memory.close)
            except DriverError as problem:
                wanted = (
                    f"{pinned_bytes >> 20} MiB of pinned and {DEVICE_BYTES >> 20} MiB of device"
                )
                raise DriverError(f"cannot allocate {wanted} memory: {problem}") from None
            self._undo = undo.pop_all()
        self._gpu, self._spill = gpu, 0
        self.bounce, self.work = memory.address, memory.address + BOUNCE_BYTES
        staging_bytes = (
            min(STAGING_BYTES, DEVICE_STAGING_BYTES) if self.is_direct else STAGING_BYTES
        )
        self.buffer_sizes = BufferSizes(staging_bytes, work_bytes - BOUNCE_BYTES, SPILL_BYTES)

    def _offer(self, gpu: Device, direct: GpuDirect, undo: contextlib.ExitStack) -> int:
        """The address of the device send buffers, or 0 if the network cards cannot read them."""
        nbytes = DEPTH * DEVICE_STAGING_BYTES
        with contextlib.ExitStack() as unless_taken:
            # Unlike mapped memory, this needs no flag that a GPU without GPUDirect would refuse.
            address = int(check(cu.cuMemAlloc(nbytes)))
            unless_taken.callback(cu.cuMemFree, address)
            region = direct.probe(GpuMemory(gpu, address, nbytes))
            if region is None:
                return 0
            unless_taken.callback(region.deregister)
            self.native.add_device_send_buffers(region)
            undo.enter_context(unless_taken.pop_all())
        return address

    @property
    def is_direct(self) -> bool:
        return self._on_device != 0

    @property
    def posted_ticket(self) -> int:
        """The last ticket that a stream has posted."""
        return self._ready.value

    def send_buffer(self, round_index: int) -> int:
        return self._pinned + FIRST_OFFSET + round_index % DEPTH * STAGING_BYTES

    def device_send_buffer(self, round_index: int) -> int:
        return self._on_device + round_index % DEPTH * DEVICE_STAGING_BYTES

    def recv_buffer(self, round_index: int) -> int:
        return self.send_buffer(round_index) + DEPTH * STAGING_BYTES

    def spill(self) -> int:
        if not self._spill:
            with self._gpu.setting_up():
                # Unlike registered memory, this has one address on the host and on the device.
                self._spill = int(
                    check(cu.cuMemHostAlloc(SPILL_BYTES, cu.CU_MEMHOSTALLOC_DEVICEMAP))
                )
            self._undo.callback(cu.cuMemFreeHost, self._spill)
        return self._spill

    def close(self) -> None:
        """No stream may use it any more."""
        self._undo.close()

    def post_round(self, stream: int, ticket: int) -> None:
        # The driver puts a fence before the write, so whoever sees the ticket sees the copies.
        check(cu.cuStreamWriteValue64(stream, self._words + READY_OFFSET, ticket, 0))

    def await_engine(self, stream: int, ticket: int) -> None:
        check(cu.cuStreamWaitValue64(stream, self._words + DONE_OFFSET, ticket, _AT_LEAST))

    def await_stream(self, stream: int, ticket: int) -> None:
        check(cu.cuStreamWaitValue64(stream, self._words + READY_OFFSET, ticket, _AT_LEAST))


class Copier:
    """Queues one call's copies. It raises `ValueError` for a layout that no kernel supports."""

    def __init__(
        self, buffers: StagingBuffers, source: View | None, target: View | None, stream: int
    ) -> None:
        self._buffers, self.stream = buffers, stream
        self._starts = {Area.WORK: buffers.work}
        self._strided: dict[Area, abi.Array] = {}
        for area, view in ((Area.INPUT, source), (Area.OUTPUT, target)):
            if view and view.contiguous:
                self._starts[area] = view.address
            elif view:
                arrays.describe(view, self._strided.setdefault(area, abi.Array()))
                self._starts[Area.SPILL] = buffers.spill()

    def begin_round(self, round_index: int) -> None:
        self._starts[Area.SEND] = self._buffers.send_buffer(round_index)
        self._starts[Area.DEVICE_SEND] = self._buffers.device_send_buffer(round_index)

    def use_received_round(self, round_index: int, in_place: bool) -> None:
        buffer_of = self._buffers.send_buffer if in_place else self._buffers.recv_buffer
        self._starts[Area.RECV] = buffer_of(round_index)

    def address(self, at: Location) -> int:
        return self._starts[at.area] + at.offset

    def copy(self, copy: Copy) -> None:
        source, target, nbytes, rows, source_pitch, target_pitch = copy
        if source.area in self._strided or target.area in self._strided:
            for row in range(rows):
                for start in range(0, nbytes, BOUNCE_BYTES):
                    self._bounce(
                        source.plus(row * source_pitch + start),
                        target.plus(row * target_pitch + start),
                        min(nbytes - start, BOUNCE_BYTES),
                    )
        elif rows > 1:
            # The driver's own function may refuse a pitch that it has not chosen.
            ends = self.address(target), target_pitch, self.address(source), source_pitch
            runtime = cupy.cuda.runtime
            runtime.memcpy2DAsync(*ends, nbytes, rows, runtime.memcpyDefault, self.stream)
        else:
            self._copy_run(self.address(source), self.address(target), nbytes)

    def _copy_run(self, source: int, target: int, nbytes: int) -> None:
        if source != target:
            check(cu.cuMemcpyAsync(target, source, nbytes, self.stream))

    def _bounce(self, source: Location, target: Location, nbytes: int) -> None:
        device, bounce = self._buffers.device, self._buffers.bounce
        for at, packing in ((source, True), (target, False)):
            if array := self._strided.get(at.area):
                part = abi.Part(at.offset, nbytes)
                arrays.copy_part(device, array, part, bounce, self.stream, packing=packing)
            elif packing:
                self._copy_run(self.address(at), bounce, nbytes)
            else:
                self._copy_run(bounce, self.address(at), nbytes)
