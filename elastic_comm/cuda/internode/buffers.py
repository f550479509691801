"""The memory that internode calls pass through. The device's context must be current throughout."""

import contextlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from elastic_comm.backend.group import Group
from elastic_comm.core import _engine
from elastic_comm.cuda.device.driver import Device, DriverError, check, cu, may_access
from elastic_comm.cuda.device.memory import DeviceMemory, GpuMemory, PinnedMemory, pin
from elastic_comm.cuda.internode import sizes
from elastic_comm.cuda.internode.huge_pages import HugeFile
from elastic_comm.host.rdma.gpudirect import GpuDirect

_OFFERS = {True: "cuda-work", False: "cuda-pinned-work"}


class NetworkArea(NamedTuple):
    """Outboxes and inboxes."""

    registered: _engine.RegisteredMemory
    address: int  # As the GPU sees it.


class Buffers:
    def __init__(self, device: Device, direct: GpuDirect, ranks: int) -> None:
        self._device, self.gpu, self.capacity = device, device.uuid, sizes.capacity_for(ranks)
        self.multiprocessors = device.multiprocessors
        self._work: dict[bool, DeviceMemory | PinnedMemory] = {}  # By whether it is on the GPU.
        self._offered: set[bool] = set()
        self._mapped: dict[tuple[str, bool], DeviceMemory | PinnedMemory] = {}  # By member.
        with contextlib.ExitStack() as undo:
            try:
                self.pinned = self._pin(direct, undo)
                self.is_refused = direct.is_refused(self.pinned.registered)
                self.direct = self._probe(direct, undo) if direct.is_wanted else None
                self._work[True] = DeviceMemory.allocate(device, self.capacity.work)
                undo.callback(self._work[True].close)
            except (DriverError, OSError) as problem:
                network, work = (each >> 20 for each in self.capacity)
                wanted = f"{network} MiB of pinned and {work} MiB of device memory"
                raise DriverError(f"cannot allocate {wanted}: {problem}") from None
            self._undo = undo.pop_all()

    def _pin(self, direct: GpuDirect, undo: contextlib.ExitStack) -> NetworkArea:
        with direct.near_the_cards():
            file = HugeFile("elastic-comm-network", self.capacity.network)
        undo.callback(file.close)
        on_gpu = pin(file.address, self.capacity.network)
        undo.callback(cu.cuMemHostUnregister, file.address)
        registered = direct.register_pinned(file.address, self.capacity.network)
        undo.callback(registered.deregister)
        registered.note_file(file.descriptor)
        return NetworkArea(registered, on_gpu)

    def _probe(self, direct: GpuDirect, undo: contextlib.ExitStack) -> NetworkArea | None:
        with contextlib.ExitStack() as unless_taken:
            # Unlike mapped memory, this needs no flag that a GPU without GPUDirect would refuse.
            address = int(check(cu.cuMemAlloc(self.capacity.network)))
            unless_taken.callback(cu.cuMemFree, address)
            registered = direct.probe(GpuMemory(self._device, address, self.capacity.network))
            if registered is None:
                return None
            unless_taken.callback(registered.deregister)
            undo.enter_context(unless_taken.pop_all())
        return NetworkArea(registered, address)

    def offer(self, group: Group, on_gpu: bool) -> None:
        if on_gpu not in self._work:
            self._work[on_gpu] = PinnedMemory.allocate(self._device, self.capacity.work)
            self._undo.callback(self._work[on_gpu].close)
        if on_gpu not in self._offered:
            self._offered.add(on_gpu)
            descriptor = self._work[on_gpu].export()
            self._undo.callback(os.close, descriptor)
            group.services.offer(_OFFERS[on_gpu], descriptor)
            self._undo.callback(group.services.withdraw, _OFFERS[on_gpu])

    def map(self, group: Group, rank: int, gpu: bytes, nbytes: int, on_gpu: bool) -> int | str:
        key = group.member_ids[rank], on_gpu
        if rank == group.rank:
            return self._work[on_gpu].address
        if on_gpu and not group.services.config.cuda_peer_access:
            return "cuda_peer_access is off"
        if on_gpu and not may_access(self._device, gpu):
            return f"its GPU has no peer access to that of rank {rank}"
        try:
            if key not in self._mapped:
                kind = DeviceMemory if on_gpu else PinnedMemory
                descriptor = group.fetch(rank, _OFFERS[on_gpu])
                self._mapped[key] = kind.of_peer(self._device, descriptor, nbytes)
        except DriverError as problem:
            return str(problem)
        return self._mapped[key].address

    def keep_only(self, members: Sequence[str]) -> None:
        """No call may be pending."""
        for key in [key for key in self._mapped if key[0] not in members]:
            self._mapped.pop(key).close()

    def close(self) -> None:
        self.keep_only(())
        self._undo.close()
