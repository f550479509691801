"""CUDA arrays: their streams, their layouts, and copies to and from the host."""

import functools
import math
import sys
from collections.abc import Callable
from ctypes import c_uint64
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from elastic_comm.core.arrays import View
from elastic_comm.cuda.device import abi, variants
from elastic_comm.cuda.device.driver import Arguments, Device, check, cu, device_at

BOUNCE_BYTES = 4 << 20


def current_stream(view: View) -> int:
    """PyTorch's current stream for its tensors, and CuPy's for any other array."""
    kind: type = type(view.source)
    return stream_finder(kind)(view.device)


def stream_of(library: str, device: int) -> int:
    return stream_finder(sys.modules["torch"].Tensor if library == "torch" else object)(device)


@functools.cache
def stream_finder(kind: type) -> Callable[[Any], int]:
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(kind, torch.Tensor):
        return lambda device: cupy.cuda.get_current_stream(device).ptr
    # The private function, which Triton uses too, saves making a Stream object for each call.
    get_raw_stream: Callable[[Any], int] | None = getattr(
        torch._C, "_cuda_getCurrentRawStream", None
    )
    return get_raw_stream or (lambda device: torch.cuda.current_stream(device).cuda_stream)


def describe(view: View, array: abi.Array) -> None:
    """Fills in how a kernel finds the bytes of `view`, in C order."""
    array.base = view.address
    axes = [] if view.contiguous else _merged_axes(view)
    if len(axes) > abi.AXES_MAX:
        raise ValueError(
            f"a non-contiguous GPU array may have at most {abi.AXES_MAX - 1} strided axes; "
            "pass a contiguous copy"
        )
    multiples = view.address | view.dtype.itemsize | 8
    array.axes = len(axes)
    for axis, (length, stride) in enumerate(axes):
        array.shape[axis], array.strides[axis] = length, stride
        multiples |= stride if axis else 0
    array.item_bytes = multiples & -multiples


def _merged_axes(view: View) -> list[tuple[int, int]]:
    """Lengths and strides from the innermost axis outwards. The first axis is a run of bytes."""
    axes = [(view.dtype.itemsize, 1)]
    for length, stride in zip(reversed(view.shape), reversed(view.strides), strict=True):
        inner_length, inner_stride = axes[-1]
        if stride == inner_length * inner_stride:
            axes[-1] = (inner_length * length, inner_stride)
        elif length > 1:
            axes.append((length, stride))
    return axes


def over(
    owner: object,
    address: int,
    device: int,
    library: str,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
) -> Any:
    """A PyTorch tensor, or else a CuPy array, that keeps its memory's owner alive."""
    nbytes = math.prod(shape) * dtype.itemsize
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, owner, device), 0)
    with cupy.cuda.Device(device):
        if library != "torch":
            return cupy.ndarray(shape, dtype, memory)
        import torch

        raw = torch.from_dlpack(cupy.ndarray((nbytes,), np.uint8, memory))
    return raw.view(getattr(torch, dtype.name)).view(shape)


def read_bytes(view: View, offset: int, host: NDArray[np.uint8]) -> None:
    """Fills `host` from a contiguous view, after what is queued on the view's stream."""
    with _device_of(view, offset, host):
        stream = current_stream(view)
        if host.nbytes:
            check(
                cu.cuMemcpyDtoHAsync(host.ctypes.data, view.address + offset, host.nbytes, stream)
            )
        check(cu.cuStreamSynchronize(stream))


def write_bytes(
    host: NDArray[np.uint8], view: View, offset: int, stream: int | None = None
) -> None:
    """Copies `host` into a contiguous view, after what is queued on that stream or the view's."""
    with _device_of(view, offset, host):
        stream = stream or current_stream(view)
        if host.nbytes:
            check(
                cu.cuMemcpyHtoDAsync(view.address + offset, host.ctypes.data, host.nbytes, stream)
            )
        check(cu.cuStreamSynchronize(stream))


def copy_bytes(view: View, offset: int, host: NDArray[np.uint8], *, to_host: bool) -> None:
    """As `read_bytes` and `write_bytes`, for any view. `offset` is a multiple of 16."""
    assert view.device is not None
    if view.contiguous:
        return read_bytes(view, offset, host) if to_host else write_bytes(host, view, offset)
    array, part = abi.Array(), abi.Part(offset, host.nbytes)
    describe(view, array)
    with device_at(view.device), cupy.cuda.Device(view.device):
        bounce, stream = cupy.cuda.alloc(host.nbytes + abi.PACK_BYTES), current_stream(view)
        if not to_host:
            check(cu.cuMemcpyHtoDAsync(bounce.ptr, host.ctypes.data, host.nbytes, stream))
        copy_part(view.device, array, part, bounce.ptr, stream, packing=to_host)
        if to_host:
            check(cu.cuMemcpyDtoHAsync(host.ctypes.data, bounce.ptr, host.nbytes, stream))
        check(cu.cuStreamSynchronize(stream))


def _device_of(view: View, offset: int, host: NDArray[np.uint8]) -> Device:
    assert view.device is not None and view.contiguous and host.flags.c_contiguous
    assert 0 <= offset <= view.nbytes - host.nbytes
    return device_at(view.device)


def copy_strided(
    view: View, host: NDArray[np.uint8], bounce: int, stream: int | None, *, to_host: bool
) -> None:
    """Copies between any view and the host, through BOUNCE_BYTES of device memory at `bounce`."""
    assert view.device is not None and host.nbytes == view.nbytes
    array = abi.Array()
    describe(view, array)
    with device_at(view.device):
        stream = stream or current_stream(view)
        for offset in range(0, view.nbytes, BOUNCE_BYTES):
            piece = host[offset : offset + BOUNCE_BYTES]
            part = abi.Part(offset, piece.nbytes)
            if to_host:
                copy_part(view.device, array, part, bounce, stream, packing=True)
                check(cu.cuMemcpyDtoHAsync(piece.ctypes.data, bounce, piece.nbytes, stream))
            else:
                check(cu.cuMemcpyHtoDAsync(bounce, piece.ctypes.data, piece.nbytes, stream))
                copy_part(view.device, array, part, bounce, stream, packing=False)
        check(cu.cuStreamSynchronize(stream))


def copy_part(
    device: int, array: abi.Array, part: abi.Part, packed: int, stream: Any, *, packing: bool
) -> None:
    """Queues a copy to or from aligned memory. Only a non-contiguous array needs a kernel."""
    if not part.bytes:
        return
    if array.axes:
        function = variants.load(device, variants.MOVE)["pack" if packing else "unpack"]
        blocks = -(-part.bytes // (abi.THREADS * abi.PACK_BYTES))
        Arguments(array, part, c_uint64(packed)).launch(function, blocks, stream)
    else:
        ends = packed, array.base + part.offset
        check(cu.cuMemcpyDtoDAsync(*(ends if packing else ends[::-1]), part.bytes, stream))
