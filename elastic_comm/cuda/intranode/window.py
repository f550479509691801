"""One-sided access: arrays that every rank may write, with signals to say when it has."""

import ctypes
import math
import operator
from ctypes import c_uint64
from typing import Any

import numpy as np

from elastic_comm.core.arrays import View, describe
from elastic_comm.core.validate import Place
from elastic_comm.cuda.device import arrays
from elastic_comm.cuda.device.driver import Arguments, check, cu
from elastic_comm.cuda.device.window_abi import SIGNAL_CHANNELS, WindowHandle
from elastic_comm.cuda.intranode.window_memory import WindowMemory
from elastic_comm.errors import Revoked
from elastic_comm.util.integers import ceil_div

# CuPy passes a NumPy array of one element by value.
_HANDLE = np.dtype([("words", np.uint64, ctypes.sizeof(WindowHandle) // 8)])
# So many fill PCIe.
_PUT_BLOCKS_MAX = 4


class Window:
    """What `comm.window` returns. `array` is this rank's part.

    Its calls are queued on the current stream. Offsets count elements of the flattened array.
    """

    def __init__(
        self,
        shared: WindowMemory,
        kernels: dict[str, Any],
        library: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self._shared, self._kernels, self._library, self._dtype = shared, kernels, library, dtype
        self._place = Place(shared.handle.rank, shared.handle.size)
        self._elements = math.prod(shape)
        address = shared.arrays[self._place.rank]
        self.array = arrays.over(shared, address, shared.device.ordinal, library, shape, dtype)

    @property
    def handle(self) -> Any:
        """The argument for a kernel's `elastic::Window`. Keep the window while that kernel runs."""
        self._require_current()
        return np.frombuffer(bytes(self._shared.handle), _HANDLE)

    def put(self, x: Any, dst: int, offset: int = 0) -> None:
        """Copies `x` into that rank's array. A `signal` after it tells that it has arrived."""
        view = describe(x, "x")
        dst, start = self._locate(view, dst, "dst", offset)
        if array := self._shared.arrays[dst]:
            return self._copy(array + start, view.address, view)
        self._require_current()
        handle = self._shared.handle
        if blocks := min(ceil_div(view.nbytes, handle.slot_bytes), _PUT_BLOCKS_MAX):
            words = map(c_uint64, (dst, start, view.address, view.nbytes, handle.slot_bytes))
            with self._shared.device:
                stream = arrays.current_stream(view)
                Arguments(handle, *words).launch(self._kernels["put"], blocks, stream)

    def get(self, x: Any, src: int, offset: int = 0) -> Any:
        """Fills `x` from the array of that rank on this host, and returns it."""
        view = describe(x, "x", writable=True)
        src, start = self._locate(view, src, "src", offset)
        if not (array := self._shared.arrays[src]):
            raise ValueError(f"src={src} is on another host, so it must put its data instead")
        self._copy(view.address, array + start, view)
        return x

    def signal(self, dst: int, channel: int = 0) -> None:
        """Sends a signal, once all that is ahead of it in the stream has ended."""
        self._launch("signal", self._place.other(dst, "dst"), channel)

    def wait_signal(self, src: int, channel: int = 0) -> None:
        """Holds the stream until it can take one signal of that rank."""
        self._launch("wait", self._place.other(src, "src"), channel)

    def _require_current(self) -> None:
        group = self._shared.group
        if group.is_stopped():
            raise group.poll_error() or Revoked("the window's generation is over")

    def _locate(self, view: View, rank: int, name: str, offset: int) -> tuple[int, int]:
        """Returns the rank, and the offset in bytes."""
        rank, offset = self._place.other(rank, name), operator.index(offset)
        if view.device != self._shared.device.ordinal or not view.contiguous:
            raise ValueError(f"x must be a contiguous array on GPU {self._shared.device.ordinal}")
        if view.dtype != self._dtype:
            raise TypeError(f"x has type {view.dtype}, but the window has {self._dtype}")
        if not 0 <= offset <= self._elements - view.elements:
            raise ValueError(
                f"{view.elements} elements at offset {offset} do not fit "
                f"a window of {self._elements}"
            )
        return rank, offset * self._dtype.itemsize

    def _copy(self, target: int, source: int, view: View) -> None:
        self._require_current()
        if view.nbytes:
            with self._shared.device:
                stream = arrays.current_stream(view)
                check(cu.cuMemcpyDtoDAsync(target, source, view.nbytes, stream))

    def _launch(self, entry: str, rank: int, channel: int) -> None:
        if not 0 <= operator.index(channel) < SIGNAL_CHANNELS:
            raise ValueError(f"channel={channel} is not from 0 to {SIGNAL_CHANNELS - 1}")
        self._require_current()
        shared = self._shared
        arguments = Arguments(shared.handle, c_uint64(rank), c_uint64(channel))
        with shared.device:
            stream = arrays.stream_of(self._library, shared.device.ordinal)
            arguments.launch(self._kernels[entry], 1, stream, 1)
