"""Pinned host memory that processes share by file descriptor. It makes no CUDA call of its own."""

import os
from typing import Protocol

from elastic_comm.core import _engine


class Pinner(Protocol):
    def pin(self, address: int, nbytes: int) -> int:
        """Returns the address at which the GPU finds that host memory."""

    def unpin(self, address: int) -> None: ...


def new_file(name: str, nbytes: int) -> int:
    """A descriptor of zeroed pages, which lie on the NUMA node of this thread."""
    descriptor = os.memfd_create(name)
    try:
        os.posix_fallocate(descriptor, 0, nbytes)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


class PinnedFile:
    """Its pages stay mapped for as long as Python or the engine holds `mapping`."""

    def __init__(self, gpu: Pinner, descriptor: int, nbytes: int) -> None:
        """It closes the descriptor."""
        try:
            self.mapping = _engine.Mapping(descriptor, nbytes)
        finally:
            os.close(descriptor)
        self._gpu, self.nbytes, self.host_address = gpu, nbytes, self.mapping.address
        self.address = gpu.pin(self.host_address, nbytes)

    def close(self) -> None:
        """No kernel or stream may use it any more."""
        self._gpu.unpin(self.host_address)
