"""Finds libnccl, and calls it. CuPy's binding has no non-blocking mode, and no shrink or grow."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Iterator
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any

from elastic_comm.errors import ConfigError

SONAME = "libnccl.so.2"
OLDEST = 21400  # The first version with non-blocking communicators.
ID_BYTES = 128

_REMEDY = "install nvidia-nccl-cu13 or nvidia-nccl-cu12, or set ELASTIC_COMM_NCCL_LIBRARY"


class Result(IntEnum):
    """The values of ncclResult_t that this package tells apart."""

    SUCCESS = 0
    INVALID_ARGUMENT = 4
    INVALID_USAGE = 5
    IN_PROGRESS = 7


class NcclError(RuntimeError):
    def __init__(self, message: str, result: int) -> None:
        super().__init__(message)
        self.result = result


class UniqueId(Structure):
    _fields_ = (("internal", ctypes.c_uint8 * ID_BYTES),)


class _Options(Structure):
    """The first version of ncclConfig_t. NCCL uses defaults for the fields of later ones."""

    _fields_ = (("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int))


NON_BLOCKING = _Options(ctypes.sizeof(_Options), 0xCAFEBEEF, OLDEST, 0)

_COMM, _NEW_COMM, _ID, _OPTIONS = c_void_p, POINTER(c_void_p), POINTER(UniqueId), POINTER(_Options)
_BUFFER, _ARRAYS = (c_void_p, c_size_t, c_int), (c_void_p, c_void_p, c_size_t, c_int)
_WHERE = (_COMM, c_void_p)
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "GetUniqueId": (_ID,),
    "CommInitRankConfig": (_NEW_COMM, c_int, UniqueId, c_int, _OPTIONS),
    "CommGetAsyncError": (_COMM, POINTER(c_int)),
    "CommAbort": (_COMM,),
    "CommShrink": (_COMM, POINTER(c_int), c_int, _NEW_COMM, _OPTIONS, c_int),
    "CommRevoke": (_COMM, c_int),
    "CommGetUniqueId": (_COMM, _ID),
    "CommGrow": (_COMM, c_int, _ID, c_int, _NEW_COMM, _OPTIONS),
    "CommRegister": (_COMM, c_void_p, c_size_t, POINTER(c_void_p)),
    "CommDeregister": (_COMM, c_void_p),
    "AllReduce": (*_ARRAYS, c_int, *_WHERE),
    "Reduce": (*_ARRAYS, c_int, c_int, *_WHERE),
    "Broadcast": (*_ARRAYS, c_int, *_WHERE),
    "AllGather": (*_ARRAYS, *_WHERE),
    "ReduceScatter": (*_ARRAYS, c_int, *_WHERE),
    "Send": (*_BUFFER, c_int, *_WHERE),
    "Recv": (*_BUFFER, c_int, *_WHERE),
}


def version_name(code: int) -> str:
    major, rest = divmod(code, 10000 if code >= 10000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


class Library:
    """Calls release the GIL. Functions are named without their `nccl` prefix."""

    def __init__(self, native: ctypes.CDLL, place: str) -> None:
        self._native, self.place = native, place
        if not self.has("GetVersion"):
            raise ConfigError(f"{place} is not NCCL: it has no ncclGetVersion")
        code = c_int()
        native.ncclGetVersion(byref(code))
        self.version = code.value
        if self.version < OLDEST:
            raise ConfigError(
                f"{self} is too old: a call can be given up only from {version_name(OLDEST)} on; "
                f"{_REMEDY}"
            )
        for name, parameters in _PARAMETERS.items():
            if self.has(name):
                getattr(native, f"nccl{name}").argtypes = parameters
        native.ncclGetErrorString.restype = native.ncclGetLastError.restype = c_char_p

    def __str__(self) -> str:
        return f"NCCL {version_name(self.version)} ({self.place})"

    def has(self, name: str) -> bool:
        return hasattr(self._native, f"nccl{name}")

    def call(self, name: str, *arguments: Any) -> None:
        """Raises `NcclError`, unless the call has succeeded or continues in the background."""
        self.check(f"nccl{name}", getattr(self._native, f"nccl{name}")(*arguments))

    def check(self, what: str, result: int) -> None:
        if result not in (Result.SUCCESS, Result.IN_PROGRESS):
            meaning = self._native.ncclGetErrorString(result).decode().partition(" (")[0]
            warning = (self._native.ncclGetLastError(None) or b"").decode(errors="replace").strip()
            detail = f" (its last warning: {warning[:200]})" if warning else ""
            raise NcclError(f"{what}: {meaning}{detail}", result)


@functools.cache
def load(path: str | None = None) -> Library:
    """Loads `path`, or else the copy that is loaded already, the pip package's or the system's."""
    loaded = _open_if_loaded()
    if path is None and loaded is not None:
        return Library(loaded, "loaded before")
    # Without RTLD_DEEPBIND, the library's internal calls would go to the copy that is loaded
    # already.
    mode = os.RTLD_LOCAL | (os.RTLD_DEEPBIND if loaded else 0)
    place = path or next(_in_packages(), SONAME)
    try:
        return Library(ctypes.CDLL(place, mode), place)
    except OSError as problem:
        remedy = "" if path else f"; {_REMEDY}"
        raise ConfigError(f"NCCL cannot be loaded: {problem}{remedy}") from None


def _open_if_loaded() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(SONAME, os.RTLD_NOLOAD)
    except OSError:
        return None


def _in_packages() -> Iterator[str]:
    """Looks where PyTorch does, so that a later import of it finds the version that it needs."""
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        if (file := Path(folder, "nccl", "lib", SONAME)).exists():
            yield str(file)


def require(path: str | None) -> Library:
    """Returns the library, or raises a `ConfigError` that says why it cannot be used."""
    if os.environ.get("NCCL_COMM_BLOCKING", "").strip() == "1":
        raise ConfigError("NCCL_COMM_BLOCKING=1 would let a dead peer block this worker; unset it")
    if os.environ.get("NCCL_COMM_ID"):
        raise ConfigError("NCCL_COMM_ID would give all generations one address; unset it")
    return load(path)
