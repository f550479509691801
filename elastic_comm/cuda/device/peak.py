"""Finds an array's largest magnitude, in the same pass that multiplies it by a factor."""

import threading
from ctypes import Structure, c_double, c_uint64

import cupy

from elastic_comm.cuda.device import variants
from elastic_comm.cuda.device.driver import Arguments, device_at

_THREADS, _BLOCKS_PER_MULTIPROCESSOR = 256, 4


class _PeakCall(Structure):
    _fields_ = (("array", c_uint64), ("length", c_uint64), ("factor", c_double), ("peak", c_uint64))


class PeakKernel:
    def __init__(self, ordinal: int) -> None:
        self._device = device_at(ordinal)
        with self._device.setting_up(), cupy.cuda.Device(ordinal):
            self._functions = variants.load(ordinal, variants.PEAK)
        self._call, self._lock = _PeakCall(), threading.Lock()
        self._arguments = Arguments(self._call)

    def launch(
        self, address: int, length: int, dtype: str, factor: float, peak: int, stream: int
    ) -> None:
        """Raises the double at `peak` to the largest magnitude of the products, or to NaN."""
        most = _BLOCKS_PER_MULTIPROCESSOR * self._device.multiprocessors
        blocks, call = min(-(-length // _THREADS), most), self._call
        with self._lock, self._device:
            call.array, call.length, call.factor, call.peak = address, length, factor, peak
            self._arguments.launch(self._functions[dtype], blocks, stream, _THREADS)
