"""Queues a call's plan, with the copies that non-contiguous and unaligned arrays need.

Temporary memory comes from the allocator of the array's own library, which may hold all the rest.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from ctypes import Structure, c_uint64
from typing import Any

import cupy
import numpy as np

from elastic_comm.core.arrays import View, allocate, library_of
from elastic_comm.core.calls import Collective
from elastic_comm.core.validate import Call, Place
from elastic_comm.cuda.device import abi, arrays, variants
from elastic_comm.cuda.device.driver import Arguments, device_at
from elastic_comm.cuda.nccl.plans import (
    Conversion,
    Decode,
    Divide,
    Encode,
    Halves,
    NcclPlan,
    Operation,
)

_BYTE = np.dtype(np.uint8)
_ENTRIES: dict[type, str] = {Encode: "encode", Decode: "decode", Divide: "divide"}
_CONVERT = variants.Variant("elastic_comm_convert", "convert.cu", tuple(_ENTRIES.values()))
_BLOCKS_MAX = 4096
_ALIGNMENT = 256

Launch = Callable[[Sequence[Operation]], None]

_plan_of = functools.lru_cache(maxsize=256)(NcclPlan)


class _ConversionArguments(Structure):
    _fields_ = tuple((name, c_uint64) for name in Conversion._fields)


def load_kernels(device: int) -> None:
    """Loads them early, since loading synchronizes the GPU and compiling would delay a recovery."""
    for variant in (_CONVERT, variants.MOVE):
        variants.load(device, variant)


class Temporary:
    """Memory for work on the current stream. It may be dropped as soon as that is queued."""

    def __init__(self, beside: View, nbytes: int) -> None:
        library = library_of(beside.source)
        try:
            self._array = allocate(library, (nbytes,), _BYTE, beside.device)
        except (MemoryError, RuntimeError) as problem:  # CuPy and PyTorch raise these.
            raise MemoryError(
                f"cannot allocate {nbytes} bytes to stage a call: {problem}"
            ) from None
        self.address: int = self._array.data_ptr() if library == "torch" else self._array.data.ptr

    @classmethod
    def for_any_stream(cls, beside: View, nbytes: int) -> "Temporary":
        """No queued work still uses it. In turn, it may be dropped only once its own has ended."""
        with _on_idle_stream(beside):
            return cls(beside, nbytes)


def _on_idle_stream(view: View) -> Any:
    """Both libraries hand memory out again only on the stream for which it was allocated."""
    library = library_of(view.source)
    stream = _idle_stream(library, view.device)
    return sys.modules["torch"].cuda.stream(stream) if library == "torch" else stream


@functools.cache
def _idle_stream(library: str, device: int) -> Any:
    if library == "torch":  # Its own streams come from a pool that the user's share.
        return sys.modules["torch"].cuda.ExternalStream(int(device_at(device).side_stream), device)
    with cupy.cuda.Device(device):
        return cupy.cuda.Stream(non_blocking=True)


class StagedCall:
    """Anything that can be refused raises when this is made, before any peer waits for the call."""

    def __init__(self, call: Call, place: Place, halves: Halves) -> None:
        self._call, self._place = call, place
        self.plan = _plan_of(call.signature, tuple(call.lengths), place, halves)
        self._source, self._target = layout_of(call.input), layout_of(call.output)
        self.is_copied = bool(self._source or self._target)
        is_in_place = call.input is call.output
        source_bytes = aligned_bytes(call.input) if self._source else 0
        target_bytes = aligned_bytes(call.output) if self._target and not is_in_place else 0
        view, nbytes = (
            call.input or call.output,
            source_bytes + target_bytes + self.plan.spare_bytes,
        )
        self._memory = Temporary(view, nbytes) if view and nbytes else None
        base = self._memory.address if self._memory else 0
        self._reads = base if self._source else call.input.address if call.input else 0
        self._writes = call.output.address if call.output else 0
        if self._target:
            self._writes = self._reads if is_in_place else base + source_bytes
        self._spare = base + source_bytes + target_bytes

    def queue(self, launch: Launch, device: int, stream: int) -> None:
        call, signature = self._call, self._call.signature
        if self._source and call.input:
            copy(call.input, self._reads, stream, packing=True)
        for action in self.plan.actions(self._reads, self._writes, self._spare):
            if isinstance(action, list):
                launch(action)
            else:
                _queue_kernel(action, device, stream)
        is_root = (
            signature.collective == Collective.BROADCAST and signature.root == self._place.rank
        )
        if self._target and call.output and not (is_root and call.input is call.output):
            copy(call.output, self._writes, stream, packing=False)


def layout_of(view: View | None) -> abi.Array | None:
    """Returns None if NCCL can use the view as it is."""
    if view is None or (view.contiguous and view.address % view.dtype.itemsize == 0):
        return None
    layout = abi.Array()
    arrays.describe(view, layout)
    return layout


def copy(view: View, packed: int, stream: int, *, packing: bool) -> None:
    """Queues a copy of the view to that address, or from there."""
    assert view.device is not None
    layout = abi.Array()
    arrays.describe(view, layout)
    arrays.copy_part(view.device, layout, abi.Part(0, view.nbytes), packed, stream, packing=packing)


def aligned_bytes(view: View | None) -> int:
    return -(-view.nbytes // _ALIGNMENT) * _ALIGNMENT if view else 0


def _queue_kernel(action: Conversion, device: int, stream: int) -> None:
    blocks = min(-(-action.elements // abi.THREADS), _BLOCKS_MAX)
    kernel = variants.load(device, _CONVERT)[_ENTRIES[type(action)]]
    Arguments(_ConversionArguments(*action)).launch(kernel, blocks, stream)
