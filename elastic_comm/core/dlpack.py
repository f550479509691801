"""Reads a DLPack capsule. NumPy's own reader takes neither GPU memory nor bf16 and fp8."""

import ctypes
import math
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

from elastic_comm.core.gpu_probe import require_gpu

_LEGACY_DEFAULT_STREAM = 1
_CPU, _CUDA, _PINNED = 1, 2, 3
_READ_ONLY = 1
_SIZED_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_KINDS = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}


class _Tensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(Structure):
    _fields_ = (
        ("version", c_int32 * 2),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed(NamedTuple):
    capsule: Any  # Left unconsumed, so that it frees the tensor when it goes.
    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    device: int | None
    writable: bool


def _stream_for(x: Any) -> dict[str, int]:
    """Asks a GPU array's owner to order its work before CuPy's current stream, where ours goes."""
    kind, device = x.__dlpack_device__() if hasattr(x, "__dlpack_device__") else (_CPU, 0)
    if kind != _CUDA:
        return {}
    require_gpu()
    import cupy

    return {"stream": cupy.cuda.get_current_stream(device).ptr or _LEGACY_DEFAULT_STREAM}


def borrow(x: Any, name: str) -> Borrowed:
    order = _stream_for(x)
    try:
        try:
            capsule = x.__dlpack__(max_version=(1, 0), copy=False, **order)
        except TypeError:
            capsule = x.__dlpack__(**order)
    except BufferError as problem:
        raise TypeError(f"{name} cannot share its memory: {problem}") from None
    form = _capsule_name(capsule)
    if form == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(_capsule_pointer(capsule, form))
        tensor, writable = versioned.tensor, not versioned.flags & _READ_ONLY
    else:
        # The old form cannot say, and immutable arrays such as JAX's use it. NumPy does the same.
        tensor, writable = _Tensor.from_address(_capsule_pointer(capsule, form)), False
    if tensor.device_type not in (_CPU, _CUDA, _PINNED):
        raise TypeError(f"{name} is neither on the CPU nor on a CUDA device")

    shape = tuple(tensor.shape[: tensor.ndim])
    packed = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = tuple(tensor.strides[: tensor.ndim] if tensor.strides else packed)
    dtype = _NAMED_KINDS.get(tensor.kind) or f"{_SIZED_KINDS.get(tensor.kind, '?')}{tensor.bits}"
    if tensor.lanes != 1:
        dtype += f"x{tensor.lanes}"
    device = tensor.device_id if tensor.device_type == _CUDA else None
    address = (tensor.data or 0) + tensor.byte_offset
    return Borrowed(capsule, address, dtype, shape, strides, device, writable)
