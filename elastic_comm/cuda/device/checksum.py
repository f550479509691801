"""Computes the checksum of `_engine.checksum` on the GPU, in place or in the course of a copy."""

from collections.abc import Sequence
from ctypes import Structure, c_uint64
from typing import Any

import cupy

from elastic_comm.core.arrays import View
from elastic_comm.cuda.device import abi, arrays, variants
from elastic_comm.cuda.device.driver import Arguments, check, cu, device_at

# As in kernels/checksum.cu. That many spans fit in a kernel's 4 KiB of parameters.
SPANS_MAX, TILE_BYTES = 120, 64 << 10
BLOCKS_PER_MULTIPROCESSOR = 4
_SPAN_WORDS = 4  # The source, the target or 0, the bytes and the first index.


class _Spans(Structure):
    _fields_ = (
        ("total", c_uint64),
        ("count", c_uint64),
        ("words", c_uint64 * (_SPAN_WORDS * SPANS_MAX)),
    )


class DeviceChecksum:
    """Only `take` waits. Many arrays share a launch, which `launch` and `flush` force.

    Without a `stream`, it all goes on that of the first array. Offsets count bytes in C order.
    """

    def __init__(self, ordinal: int, stream: int | None = None) -> None:
        self._device, self._given_stream = device_at(ordinal), stream
        with self._device, cupy.cuda.Device(ordinal):
            self._function = variants.load(ordinal, variants.CHECKSUM)["add"]
            self._total = cupy.cuda.alloc(8)
            self._result = cupy.cuda.alloc_pinned_memory(8)
            self._flushed = cupy.cuda.Event(disable_timing=True)
        self._spans = _Spans(self._total.ptr)
        self._arguments = Arguments(self._spans)
        self._words: list[int] = []  # Of the spans that are not launched yet.
        self._views: list[View] = []  # They must stay alive until then.
        self._packed: Any = None  # For arrays that are not contiguous.
        self._stream: int | None = None
        self._is_pending = False

    def wait_for_all_streams(self) -> None:
        with self._device:
            check(cu.cuCtxSynchronize())

    def add(self, view: View, offset: int, nbytes: int, first_index: int) -> None:
        if view.contiguous:
            self._add_span(view, view.address + offset, 0, nbytes, first_index)
            return
        if self._packed is None:
            with cupy.cuda.Device(self._device.ordinal):
                self._packed = cupy.cuda.alloc(arrays.BOUNCE_BYTES)
        for done in range(0, nbytes, arrays.BOUNCE_BYTES):
            length = min(arrays.BOUNCE_BYTES, nbytes - done)
            self.pack(view, offset + done, length, first_index + done // 8, self._packed.ptr)
            self.launch()

    def add_whole(self, numbered: Sequence[tuple[View, int]]) -> None:
        """As `add` for each, with its first index. A call for each would take most of the time."""
        dense = [each for each in numbered if each[0].contiguous]
        for first in range(0, len(dense), SPANS_MAX):
            self.launch()
            self._views = [view for view, _ in dense[first : first + SPANS_MAX]]
            for view, index in dense[first : first + SPANS_MAX]:
                self._words += view.address, 0, view.nbytes, index
            self._begin(self._views[0])
        self.launch()
        for view, index in numbered:
            if not view.contiguous:
                self.add(view, 0, view.nbytes, index)

    def pack(self, view: View, offset: int, nbytes: int, first_index: int, target: int) -> None:
        """As `add`, and copies those bytes to an aligned address."""
        if view.contiguous:
            self._add_span(view, view.address + offset, target, nbytes, first_index)
        else:
            self._copy_strided(view, abi.Part(offset, nbytes), target, packing=True)
            self._add_span(view, target, 0, nbytes, first_index)

    def unpack(self, view: View, offset: int, nbytes: int, first_index: int, source: int) -> None:
        """As `add`, for bytes that it copies into the array from an aligned address."""
        if view.contiguous:
            self._add_span(view, source, view.address + offset, nbytes, first_index)
        else:
            self._copy_strided(view, abi.Part(offset, nbytes), source, packing=False)
            self._add_span(view, source, 0, nbytes, first_index)

    def _copy_strided(self, view: View, part: abi.Part, packed: int, *, packing: bool) -> None:
        stream, array = self._begin(view), abi.Array()
        arrays.describe(view, array)
        with self._device:
            arrays.copy_part(self._device.ordinal, array, part, packed, stream, packing=packing)

    def _begin(self, view: View) -> int:
        if self._stream is None:
            given = self._given_stream
            self._stream = arrays.current_stream(view) if given is None else given
            with self._device:
                check(cu.cuMemsetD8Async(self._total.ptr, 0, 8, self._stream))
        return self._stream

    def _add_span(self, view: View, *span: int) -> None:
        self._begin(view)
        self._words += span
        self._views.append(view)
        if len(self._views) == SPANS_MAX:
            self.launch()

    def launch(self) -> None:
        """Queues what has been added."""
        words, self._spans.count = self._words, len(self._views)
        if tiles := sum(-(-nbytes // TILE_BYTES) for nbytes in words[2::_SPAN_WORDS]):
            assert self._stream is not None
            self._spans.words[: len(words)] = words
            most = BLOCKS_PER_MULTIPROCESSOR * self._device.multiprocessors
            with self._device:
                self._arguments.launch(self._function, min(tiles, most), self._stream)
        self._words, self._views = [], []

    def flush(self) -> None:
        if self._stream is not None:
            self.launch()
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
