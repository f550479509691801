"""CUDA's driver API, with failures as exceptions."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from ctypes import Structure, addressof, c_uint64
from typing import Any

from cuda.bindings import driver as cu

from elastic_comm.core import _engine
from elastic_comm.cuda.device.abi import BULK_SHARED_BYTES, THREADS

__all__ = [
    "Arguments",
    "Device",
    "DriverError",
    "check",
    "cu",
    "device_at",
    "is_ready",
    "may_access",
    "visible_devices",
]

# The version of the driver API whose functions the engine declares.
_API_VERSION = 12000
_HAS_CONTEXT_EVENTS = 12050  # The first version with cuCtxRecordEvent.


class DriverError(RuntimeError):
    """A CUDA call failed. This is not a `CommError`, since a broken context stays broken."""


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, which returns its status first."""
    if result[0]:
        text = cu.cuGetErrorString(result[0])[1] or b"unknown error"
        raise DriverError(f"CUDA failed: {text.decode()} ({result[0].name})")
    return result[-1]


def _address_of(name: str) -> int:
    status, address, _ = cu.cuGetProcAddress(name.encode(), _API_VERSION, 0)
    check((status,))
    if not int(address):
        raise DriverError(f"this CUDA driver has no {name}; it must be of CUDA 12.4 or newer")
    return int(address)


@functools.cache
def _start() -> None:
    check(cu.cuInit(0))
    _engine.use_cuda_driver(_address_of, lambda status: check((cu.CUresult(status),)))


class Device:
    """A GPU. Inside `with device:`, the context that CuPy and PyTorch use for it is current."""

    def __init__(self, ordinal: int) -> None:
        _start()
        self.ordinal = ordinal
        self.handle = check(cu.cuDeviceGet(ordinal))
        self.uuid = _uuid_of(self.handle)
        self.context = check(cu.cuDevicePrimaryCtxRetain(self.handle))
        self._context_address = int(self.context)
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        major = self._attribute("COMPUTE_CAPABILITY_MAJOR")
        self.is_hopper_or_later = major >= 9
        # For TMA's buffers. GPUs of compute capability 12 have too little.
        self.bulk_shared_bytes = BULK_SHARED_BYTES if 9 <= major < 12 else 0
        # Whether a kernel of ours has ended the context. CUDA's queries may not say so at once.
        self.has_halted: Callable[[], bool] = lambda: False
        with self.setting_up():
            self.side_stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(attribute, self.handle)))

    def can_pin_read_only(self) -> bool:
        return bool(self._attribute("READ_ONLY_HOST_REGISTER_SUPPORTED"))

    def __enter__(self) -> None:
        check(cu.cuCtxPushCurrent(self.context))

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Like `with device:`, and it allows calls that a graph capture would otherwise forbid."""
        with self:
            relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            previous = check(cu.cuThreadExchangeStreamCaptureMode(relaxed))
            try:
                yield
            finally:
                cu.cuThreadExchangeStreamCaptureMode(previous)

    def is_current(self) -> bool:
        return int(cu.cuCtxGetCurrent()[1]) == self._context_address

    def check_health(self) -> None:
        """Raises if a fault in some kernel has broken the context."""
        with self.setting_up():
            self._is_ready(cu.cuStreamQuery(self.side_stream))

    def _is_ready(self, result: tuple[Any, ...]) -> bool:
        if self.has_halted():
            raise DriverError("a call has failed on the GPU, which runs nothing more")
        return is_ready(result)

    @contextlib.contextmanager
    def all_work(self) -> Iterator[Callable[[], bool]]:
        """Yields a test of whether all work that is now queued, on any stream, has ended."""
        with self:
            if check(cu.cuDriverGetVersion()) < _HAS_CONTEXT_EVENTS:
                yield self._synchronize_in_thread()
                return
            event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                check(cu.cuCtxRecordEvent(self.context, event))
                yield lambda: self._is_ready(cu.cuEventQuery(event))
            finally:
                cu.cuEventDestroy(event)

    def _synchronize_in_thread(self) -> Callable[[], bool]:
        """The caller can then give up at its deadline."""
        results = [(cu.CUresult.CUDA_ERROR_NOT_READY,)]

        def synchronize() -> None:
            cu.cuCtxSetCurrent(self.context)
            results.append(cu.cuCtxSynchronize())

        threading.Thread(target=synchronize, name="ec-synchronize", daemon=True).start()
        return lambda: self._is_ready(results[-1])


def is_ready(result: tuple[Any, ...]) -> bool:
    if result[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
        return False
    check(result)
    return True


@functools.cache
def device_at(ordinal: int) -> Device:
    return Device(ordinal)


@functools.cache
def visible_devices() -> dict[bytes, Any]:
    """Device handles by UUID, since ordinals depend on each process's CUDA_VISIBLE_DEVICES."""
    handles = [check(cu.cuDeviceGet(ordinal)) for ordinal in range(check(cu.cuDeviceGetCount()))]
    return {_uuid_of(handle): handle for handle in handles}


def may_access(device: Device, uuid: bytes) -> bool:
    """A GPU that this process cannot see has no handle. Without peer access, mapping then fails."""
    peer = visible_devices().get(uuid) if uuid != device.uuid else None
    return peer is None or bool(check(cu.cuDeviceCanAccessPeer(device.handle, peer)))


def _uuid_of(handle: Any) -> bytes:
    return bytes(check(cu.cuDeviceGetUuid(handle)).bytes)


class Arguments:
    """A kernel's parameters. A launch copies them, so they may be changed for the next."""

    def __init__(self, *values: Structure | c_uint64) -> None:
        self._values = values
        self._pointers = (c_uint64 * len(values))(*map(addressof, values))
        self._address = addressof(self._pointers)

    def kernel(
        self, function: Any, blocks: int, threads: int = THREADS, shared_bytes: int = 0
    ) -> _engine.Kernel:
        """Binds a function to these arguments. The result is valid for as long as they live."""
        return _engine.Kernel(int(function), blocks, threads, shared_bytes, self._address)

    def launch(self, function: Any, blocks: int, stream: int, threads: int = THREADS) -> None:
        self.kernel(function, blocks, threads).launch(int(stream))
