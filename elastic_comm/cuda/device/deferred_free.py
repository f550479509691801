"""Frees device memory whose last reference the garbage collector has dropped.

Freeing synchronizes the whole GPU, which would invalidate a graph capture, and the collector runs
at any moment and in any thread. So the free is deferred if this is not the main thread, or if it
may be capturing.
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
    """Frees the deferred memory, unless this thread is capturing a graph."""
    for _ in range(len(_waiting)):
        with contextlib.suppress(IndexError, DriverError):
            device, free = _waiting.popleft()
            with device.setting_up():
                if _may_be_capturing(device):
                    _waiting.append((device, free))
                    continue
                # cudaFree does this too. Every wait in a kernel has a deadline.
                cu.cuCtxSynchronize()
                free()


def _may_be_capturing(device: Device) -> bool:
    torch = sys.modules.get("torch")
    libraries = ("cupy", "torch") if torch and torch.cuda.is_initialized() else ("cupy",)
    streams = (arrays.stream_of(library, device.ordinal) for library in libraries)
    return any(any(cu.cuStreamIsCapturing(stream)) for stream in streams)
