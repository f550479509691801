"""Registers the memory of puts with a worker's RDMA devices: pinned memory, and a GPU's.

A registration of a GPU's proves little: PCIe switches, an IOMMU or a hypervisor may yet drop the
accesses. So each port also writes into it and sends from it, over a connection to itself.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from elastic_comm.config import Config
from elastic_comm.core import _engine
from elastic_comm.errors import ConfigError
from elastic_comm.hardware.pci import Distance
from elastic_comm.hardware.rdma_choice import RdmaEndpoint
from elastic_comm.host.rdma.loopback import Loopback
from elastic_comm.host.rdma.ports import Ports, running_on

log = logging.getLogger("elastic_comm")

_PEER_MEMORY = -1


class Memory(Protocol):
    """On a GPU, in whole pages of the host's."""

    @property
    def address(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    def export(self) -> int:
        """A new dma-buf descriptor of all of it, or `OSError`."""

    def read(self, offset: int, nbytes: int) -> bytes: ...


class GpuDirect:
    def __init__(self, config: Config, ports: Ports) -> None:
        self._config, self._ports = config, ports
        self._endpoints, self._devices = ports.endpoints, ports.devices
        self._registered: dict[bool, list[_engine.RegisteredMemory]] = {False: [], True: []}
        self._forgotten_sent, self._forgotten_received = 0, {False: 0, True: 0}
        self._lock = threading.Lock()
        # From the last probe: whether it took a dma-buf, and the devices that passed.
        self._proven: tuple[bool, list[_engine.RdmaDevice]] | None = None
        self._refusals: set[str] = set()
        self.fallbacks = 0

    @property
    def is_wanted(self) -> bool:
        if self._config.gpudirect != "auto":
            return bool(self._endpoints) and self._config.gpudirect == "require"
        # Through a CPU, a card reads the GPU's memory more slowly than the host's.
        near = Distance.PIX, Distance.PXB, Distance.UNKNOWN
        return bool(self._endpoints) and all(each.distance in near for each in self._near())

    @property
    def is_untried(self) -> bool:
        return self.is_wanted and not (self._proven or self.fallbacks)

    @property
    def is_proven(self) -> bool:
        return self._proven is not None

    @property
    def bytes_sent(self) -> int:
        with self._lock:
            return self._forgotten_sent + sum(each.bytes_sent for each in self._registered[True])

    def bytes_received(self, on_gpu: bool) -> int:
        """What peers' devices have written straight into inboxes there."""
        with self._lock:
            present = sum(each.bytes_received for each in self._registered[on_gpu])
            return self._forgotten_received[on_gpu] + present

    def forget(self, memory: _engine.RegisteredMemory) -> None:
        """Keeps only its counts. It stays registered for as long as the engine holds it."""
        with self._lock:
            on_gpu = memory in self._registered[True]
            self._registered[on_gpu].remove(memory)
            self._forgotten_sent += memory.bytes_sent * on_gpu
            self._forgotten_received[on_gpu] += memory.bytes_received

    def near_the_cards(self) -> contextlib.AbstractContextManager[None]:
        """Memory that is first touched in the block lies on the cards' NUMA node."""
        return running_on(self._ports.near_cores)

    def register_pinned(self, address: int, nbytes: int) -> _engine.RegisteredMemory:
        """With every device that takes it. Puts that no rail can carry go by the link's rings."""
        memory = _engine.RegisteredMemory(address, nbytes, False)
        for name, device in self._devices.items():
            try:
                memory.register(device, _PEER_MEMORY)
            except OSError as problem:
                message = "the CPU will copy the GPU data that %s carries: %s"
                if name not in self._refusals:
                    self._refusals.add(name)
                    log.warning(message, name, problem.strerror)
        self._registered[False].append(memory)
        return memory

    def is_refused(self, memory: _engine.RegisteredMemory) -> bool:
        """For pinned memory. The CPU must then copy its puts, so their other end is no GPU's."""
        return memory.device_count < len(self._devices)

    def register_on_gpu(self, memory: Memory, nbytes: int) -> _engine.RegisteredMemory:
        """Its first bytes, as a probe has proved and without touching them, or `OSError`."""
        assert self._proven is not None
        by_dma_buf, devices = self._proven
        region = _engine.RegisteredMemory(memory.address, nbytes, True)
        descriptor = memory.export() if by_dma_buf else _PEER_MEMORY
        try:
            for device in devices:
                region.register(device, descriptor)
        finally:
            if by_dma_buf:
                os.close(descriptor)
        self._registered[True].append(region)
        return region

    def probe(self, memory: Memory) -> _engine.RegisteredMemory | None:
        """The memory, registered with the devices. None where that was only preferred."""
        causes = []
        for name, by_dma_buf in (("dma-buf", True), ("peer memory", False)):
            region = _engine.RegisteredMemory(memory.address, memory.nbytes, True)
            try:
                self._register(region, memory, self._near(), by_dma_buf)
            except OSError as problem:
                causes.append(f"as {name}, {problem.strerror or problem}")
                continue
            log.info("GPUDirect works, with %s", name)
            # It only finishes the calls that are under way when the other rails fail.
            passed = self._near()
            if standby := [each for each in self._endpoints if each.is_standby]:
                try:
                    self._register(region, memory, standby, by_dma_buf)
                    passed += standby
                except OSError as problem:
                    log.info("the standby cannot reach the GPU's memory: %s", problem)
            names = {each.port.device for each in passed}
            self._proven = by_dma_buf, [self._devices[each] for each in names]
            self._registered[True].append(region)
            return region
        reason = f"the RDMA devices cannot reach the GPU's memory: {'; '.join(causes)}"
        if self._config.gpudirect == "require":
            raise ConfigError(f"GPUDirect is required, but {reason}")
        self.fallbacks += 1
        log.warning("going through pinned memory, without GPUDirect, because %s", reason)
        return None

    def _near(self) -> list[RdmaEndpoint]:
        return [each for each in self._endpoints if not each.is_standby]

    def _register(
        self,
        region: _engine.RegisteredMemory,
        memory: Memory,
        endpoints: Sequence[RdmaEndpoint],
        by_dma_buf: bool,
    ) -> None:
        """With the devices of all those ports, or with none."""
        devices = {each.port.device: self._devices[each.port.device] for each in endpoints}
        descriptor = memory.export() if by_dma_buf else _PEER_MEMORY
        try:
            for name, device in devices.items():
                try:
                    region.register(device, descriptor)
                except OSError as problem:
                    raise OSError(f"{name} refuses it ({problem.strerror})") from None
            for endpoint in endpoints:
                loopback = Loopback(self._config, endpoint, devices[endpoint.port.device])
                for offset in (0, memory.nbytes - loopback.nbytes):
                    begin = partial(loopback.sender.begin_trial, region, offset)
                    if loopback.try_out(begin) != memory.read(offset, loopback.nbytes):
                        raise OSError(
                            f"a trial write on {endpoint.port.name} did not reach the GPU"
                        )
        except OSError:
            for device in devices.values():
                region.deregister_from(device)
            raise
        finally:
            if by_dma_buf:
                os.close(descriptor)  # A registration has a reference of its own.
