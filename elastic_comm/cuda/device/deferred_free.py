"""Frees device memory whose last reference the collector has dropped.

Freeing waits for the whole GPU, which would spoil a capture, and the collector runs at any moment
and in any thread. So memory that is dropped at a doubtful moment waits for a better one.
"""

import contextlib
import os
import sys
import threading
from collections import deque
from collections.abc import Callable

from elastic_comm.cuda.device import arrays
from elastic_comm.cuda.device.driver import Device, DriverError, cu

_waiting: deque[tuple[Device, Callable[[], None]]] = deque()
os.register_at_fork(after_in_child=_waiting.clear)


def free_soon(device: Device, free: Callable[[], None]) -> None:
    _waiting.append((device, free))
    if threading.current_thread() is threading.main_thread():
        sweep()


def sweep() -> None:
    """Does nothing while this thread captures."""
    for _ in range(len(_waiting)):
        with contextlib.suppress(IndexError, DriverError):
            device, free = _waiting.popleft()
            with device.setting_up():
                if _may_be_capturing(device):
                    _waiting.append((device, free))
                    continue
                cu.cuCtxSynchronize()  # As cudaFree does. Every wait in a kernel has a deadline.
                free()


def _may_be_capturing(device: Device) -> bool:
    torch = sys.modules.get("torch")
    libraries = ("cupy", "torch") if torch and torch.cuda.is_initialized() else ("cupy",)
    streams = (arrays.stream_of(library, device.ordinal) for library in libraries)
    return any(any(cu.cuStreamIsCapturing(stream)) for stream in streams)
