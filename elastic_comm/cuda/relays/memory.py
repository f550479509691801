"""Memory that both a GPU and a relay reach: pinned memory, or with GPUDirect the GPU's own."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple, Protocol

from elastic_comm.core import _engine
from elastic_comm.cuda.device.pinned_file import PinnedFile, Pinner, new_file
from elastic_comm.host.rdma import gpudirect
from elastic_comm.host.rdma.gpudirect import GpuDirect

_PROBE_BYTES = 2 << 20


class OnGpu(gpudirect.Memory, Protocol):
    def share(self) -> int:
        """A new descriptor for `Gpu.map`."""

    def clear(self) -> None: ...

    def close(self) -> None: ...


class Gpu(Pinner, Protocol):
    """Any thread may call it. A failure is a `RuntimeError`."""

    def allocate(self, nbytes: int) -> OnGpu:
        """At least that much, of a kind that RDMA devices may register."""

    def map(self, descriptor: int, nbytes: int) -> OnGpu:
        """Maps another process's for writing, and closes the descriptor."""


class Buffer(NamedTuple):
    address: int  # As the GPU sees it.
    host_address: int  # 0 for a GPU's memory.
    nbytes: int
    mapping: _engine.Mapping | None = None  # It keeps host memory valid, also for a relay.
    on_gpu: OnGpu | None = None


class Buffers:
    """Makes buffers, and frees them all at once. No stream may use them by then."""

    def __init__(self, gpu: Gpu, direct: GpuDirect) -> None:
        self._gpu, self._direct = gpu, direct
        self._undo = contextlib.ExitStack()

    def pinned(self, nbytes: int) -> Buffer:
        buffer, descriptor = self.shared(nbytes)
        os.close(descriptor)
        return buffer

    def shared(self, nbytes: int) -> tuple[Buffer, int]:
        """Zeroed pinned memory, and a descriptor of it that the caller must close."""
        with contextlib.ExitStack() as on_failure:
            with self._direct.near_the_cards():
                descriptor = new_file("elastic-comm-relay", nbytes)
            on_failure.callback(os.close, descriptor)
            buffer = self.map(os.dup(descriptor), nbytes, on_gpu=False)
            on_failure.pop_all()
        return buffer, descriptor

    def map(self, descriptor: int, nbytes: int, *, on_gpu: bool) -> Buffer:
        """It closes the descriptor."""
        if on_gpu:
            memory = self._gpu.map(descriptor, nbytes)
            self._undo.callback(memory.close)
            return Buffer(memory.address, 0, nbytes, on_gpu=memory)
        file = PinnedFile(self._gpu, descriptor, nbytes)
        self._undo.callback(file.close)
        return Buffer(file.address, file.host_address, nbytes, file.mapping)

    def register(self, buffer: Buffer, offset: int = 0) -> _engine.RegisteredMemory:
        """Lets puts use pinned memory from that offset on."""
        address, nbytes = buffer.host_address + offset, buffer.nbytes - offset
        registered = self._direct.register_pinned(address, nbytes)
        self._undo.callback(self._direct.forget, registered)
        return registered

    def is_refused(self, registered: _engine.RegisteredMemory) -> bool:
        """For what `register` has returned. If so, its puts must not involve a GPU's memory."""
        return self._direct.is_refused(registered)

    def probe(self) -> bool:
        """Whether GPUDirect works. The worker's first probe waits for a stream."""
        if self._direct.is_untried:
            try:
                memory = self._gpu.allocate(_PROBE_BYTES)
            except RuntimeError:
                return False
            self._undo.callback(memory.close)
            if registered := self._direct.probe(memory):
                self._direct.forget(registered)
                registered.deregister()
        return self._direct.is_proven

    def direct(self, nbytes: int) -> tuple[Buffer, _engine.RegisteredMemory] | None:
        """On the GPU, if a probe has passed and there is room. Its relay must end first."""
        if not self._direct.is_proven:
            return None
        with contextlib.suppress(OSError, RuntimeError):
            memory = self._gpu.allocate(nbytes)
            self._undo.callback(memory.close)
            registered = self._direct.register_on_gpu(memory, nbytes)
            self._undo.callback(self._direct.forget, registered)
            self._undo.callback(registered.deregister)
            return Buffer(memory.address, 0, nbytes, on_gpu=memory), registered
        return None

    def on_close(self, callback: Callable[[], None]) -> None:
        self._undo.callback(callback)

    def close(self) -> None:
        self._undo.close()
