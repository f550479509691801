"""Copies of whole GPU arrays to and from the host. Each has ended when it returns."""

import threading
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from elastic_comm.core.arrays import View
from elastic_comm.cuda.device import arrays
from elastic_comm.cuda.device.driver import check, cu, device_at


def require_on(device: int, view: View) -> None:
    if view.device != device:
        raise ValueError(
            f"the array is on GPU {view.device}, but this communicator uses GPU {device}"
        )


class Staging:
    def __init__(self, device: int) -> None:
        self._device = device
        # Device memory for non-contiguous arrays. The intranode backend owns it.
        self.bounce: int | None = None
        self._lock = threading.RLock()

    def stage(self, view: View) -> NDArray[Any]:
        """Returns a contiguous copy on the host. Like `unstage`, it uses the current stream."""
        array = np.empty(view.shape, view.dtype)
        self._copy(view, array, to_host=True)
        return array

    def unstage(self, array: NDArray[Any], view: View) -> None:
        self._copy(view, np.ascontiguousarray(array), to_host=False)

    def deliver(self, array: NDArray[Any], view: View) -> None:
        """For any thread, once the earlier work on the view has ended. It waits for no other."""
        device = device_at(self._device)
        with device.setting_up():
            self._copy(view, array, int(device.side_stream), to_host=False)

    def delivery(self, array: NDArray[Any], view: View) -> Callable[[], None]:
        """Returns a `deliver` that first waits for the work that is now on the current stream."""
        device = device_at(self._device)
        with device:
            earlier_work = cupy.cuda.Event(disable_timing=True)
            check(cu.cuEventRecord(earlier_work.ptr, arrays.current_stream(view)))

        def deliver() -> None:
            with device.setting_up():
                check(cu.cuEventSynchronize(earlier_work.ptr))
            self.deliver(array, view)

        return deliver

    def _copy(
        self, view: View, array: NDArray[Any], stream: int | None = None, *, to_host: bool
    ) -> None:
        require_on(self._device, view)
        host = array.reshape(-1).view(np.uint8)
        if not view.contiguous:
            with self._lock:
                if self.bounce is None:
                    raise RuntimeError("the communicator is closed")
                arrays.copy_strided(view, host, self.bounce, stream, to_host=to_host)
        elif to_host:
            arrays.read_bytes(view, 0, host)
        else:
            arrays.write_bytes(host, view, 0, stream)

    def close(self) -> None:
        with self._lock:
            self.bounce = None
