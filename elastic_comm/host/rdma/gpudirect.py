"""Registers the memory of puts with a worker's RDMA devices: pinned memory, and a GPU's.

A registration of a GPU's proves little: PCIe switches, an IOMMU or a hypervisor may yet drop the
accesses. So each port also writes into it and sends from it, over a connection to itself.
"""

import contextlib
import logging
import os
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
        self.fallbacks = 0

    @property
    def is_wanted(self) -> bool:
        if self._config.gpudirect != "auto":
            return bool(self._endpoints) and self._config.gpudirect == "require"
        # Through a CPU, a card reads the GPU's memory more slowly than the host's.
        near = Distance.PIX, Distance.PXB, Distance.UNKNOWN
        return bool(self._endpoints) and all(each.distance in near for each in self._near())

    @property
    def bytes_sent(self) -> int:
        return sum(each.bytes_sent for each in self._registered[True])

    def bytes_received(self, on_gpu: bool) -> int:
        """What peers' devices have written straight into inboxes there."""
        return sum(each.bytes_received for each in self._registered[on_gpu])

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
                log.warning(message, name, problem.strerror)
        self._registered[False].append(memory)
        return memory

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
            if standby := [each for each in self._endpoints if each.is_standby]:
                try:
                    self._register(region, memory, standby, by_dma_buf)
                except OSError as problem:
                    log.info("the standby cannot reach the GPU's memory: %s", problem)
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
