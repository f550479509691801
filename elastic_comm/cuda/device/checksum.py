"""Computes the checksum of `_engine.checksum` on the GPU, without copying the arrays."""

from ctypes import c_uint64
from typing import Any

import cupy

from elastic_comm.core.arrays import View
from elastic_comm.cuda.device import abi, arrays, variants
from elastic_comm.cuda.device.driver import Arguments, check, cu, device_at

BLOCK_BYTES = 64 << 10
BLOCKS_PER_MULTIPROCESSOR = 4


class DeviceChecksum:
    """`add` and `flush` only queue work. It all goes on the stream of the first array."""

    def __init__(self, ordinal: int) -> None:
        self._device = device_at(ordinal)
        with self._device, cupy.cuda.Device(ordinal):
            self._function = variants.load(ordinal, variants.CHECKSUM)["add"]
            self._total = cupy.cuda.alloc(8)
            self._result = cupy.cuda.alloc_pinned_memory(8)
            self._flushed = cupy.cuda.Event(disable_timing=True)
        self._packed: Any = None  # For arrays that are not contiguous.
        self._stream: int | None = None
        self._is_pending = False

    def wait_for_all_streams(self) -> None:
        with self._device:
            check(cu.cuCtxSynchronize())

    def add(self, view: View, offset: int, nbytes: int, first_index: int) -> None:
        with self._device:
            if self._stream is None:
                self._stream = arrays.current_stream(view)
                check(cu.cuMemsetD8Async(self._total.ptr, 0, 8, self._stream))
            if view.contiguous:
                self._launch(view.address + offset, nbytes, first_index)
            else:
                self._add_packed(view, offset, nbytes, first_index)

    def _add_packed(self, view: View, offset: int, nbytes: int, first_index: int) -> None:
        ordinal, array = self._device.ordinal, abi.Array()
        if self._packed is None:
            with cupy.cuda.Device(ordinal):
                self._packed = cupy.cuda.alloc(arrays.BOUNCE_BYTES)
        arrays.describe(view, array)
        for done in range(0, nbytes, arrays.BOUNCE_BYTES):
            part = abi.Part(offset + done, min(arrays.BOUNCE_BYTES, nbytes - done))
            arrays.copy_part(ordinal, array, part, self._packed.ptr, self._stream, packing=True)
            self._launch(self._packed.ptr, part.bytes, first_index + done // 8)

    def _launch(self, address: int, nbytes: int, first_index: int) -> None:
        assert self._stream is not None
        most = BLOCKS_PER_MULTIPROCESSOR * self._device.multiprocessors
        arguments = Arguments(*map(c_uint64, (address, nbytes, first_index, self._total.ptr)))
        arguments.launch(self._function, min(-(-nbytes // BLOCK_BYTES), most), self._stream)

    def flush(self) -> None:
        if self._stream is not None:
            with self._device:
                check(cu.cuMemcpyDtoHAsync(self._result.ptr, self._total.ptr, 8, self._stream))
                check(cu.cuEventRecord(self._flushed.ptr, self._stream))
            self._stream, self._is_pending = None, True

    def take(self) -> int:
        """Returns the checksum of everything that was added since the last call."""
        self.flush()
        if not self._is_pending:
            return 0
        self._is_pending = False
        check(cu.cuEventSynchronize(self._flushed.ptr))
        return c_uint64.from_address(self._result.ptr).value
