"""Copies of whole GPU arrays to and from the host. They wait for the array's stream."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elastic_comm.core.arrays import View
from elastic_comm.cuda.device import arrays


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
        """Returns a contiguous copy on the host."""
        array = np.empty(view.shape, view.dtype)
        self._copy(view, array, to_host=True)
        return array

    def unstage(self, array: NDArray[Any], view: View) -> None:
        self._copy(view, np.ascontiguousarray(array), to_host=False)

    def _copy(self, view: View, array: NDArray[Any], *, to_host: bool) -> None:
        require_on(self._device, view)
        host = array.reshape(-1).view(np.uint8)
        if not view.contiguous:
            with self._lock:
                if self.bounce is None:
                    raise RuntimeError("the communicator is closed")
                arrays.copy_strided(view, host, self.bounce, to_host=to_host)
        elif to_host:
            arrays.read_bytes(view, 0, host)
        else:
            arrays.write_bytes(host, view, 0)

    def close(self) -> None:
        with self._lock:
            self.bounce = None
