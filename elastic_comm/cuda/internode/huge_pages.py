"""A file in memory, on huge pages where the kernel allows. TCP moves those with less work."""

import ctypes
import mmap
import os

_HUGE_BYTES = 2 << 20
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p


class HugeFile:
    """Its pages lie on the NUMA node of the thread that makes it."""

    def __init__(self, name: str, nbytes: int) -> None:
        # Python's mmap cannot choose an address, so the file replaces an aligned part of this.
        self._range = mmap.mmap(-1, nbytes + _HUGE_BYTES, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._range))
        self.address, self.descriptor = start + -start % _HUGE_BYTES, os.memfd_create(name)
        span = ctypes.c_void_p(self.address), ctypes.c_size_t(nbytes)
        access = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
        try:
            os.posix_fallocate(self.descriptor, 0, nbytes)
            if _libc.mmap(*span, *access, self.descriptor, ctypes.c_long(0)) != self.address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        except OSError:
            self.close()
            raise
        ctypes.memset(self.address, 0, nbytes)
        _libc.madvise(*span, _MADV_COLLAPSE)  # Before Linux 6.1 it fails, and small pages stay.

    def close(self) -> None:
        self._range.close()
        os.close(self.descriptor)
