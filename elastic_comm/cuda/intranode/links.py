"""The memory through which a rank's kernels reach their peers: inboxes, and the peers' staging.

A rank has an inbox for each peer, and hands it to that peer alone. Both keep it for as long as they
are members together, so a recovery allocates nothing. A peer that returns gets a new one.
"""

import contextlib
import ctypes
import itertools
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from elastic_comm.backend.group import Group
from elastic_comm.cuda.device import abi
from elastic_comm.cuda.device.driver import Device, check, cu
from elastic_comm.cuda.device.memory import DeviceMemory, PinnedMemory
from elastic_comm.cuda.intranode.plans import CHANNELS_ACROSS_GPUS

Memory = DeviceMemory | PinnedMemory

_serials = itertools.count(1)


class _Offer(NamedTuple):
    serial: int
    memory: Memory
    descriptor: int


class Links:
    """In device memory. The device's context must be current."""

    _kind: type[DeviceMemory] | type[PinnedMemory] = DeviceMemory
    _inbox_bytes = abi.inbox_bytes(abi.LL_CHANNELS_MAX)
    _staging_offset = abi.STAGING_OFFSET

    def __init__(self, device: Device, scratch: DeviceMemory) -> None:
        self._device, self._scratch = device, scratch
        self._staging: Memory = scratch
        self._withdraw: Callable[[str], None] = lambda name: None
        # All three are by member.
        self._inboxes: dict[str, _Offer] = {}
        self._outboxes: dict[str, tuple[int, Memory]] = {}
        self.stagings: dict[str, Memory] = {}

    def offer(self, group: Group) -> list[int]:
        """Returns the serial number of the inbox for each rank."""
        serials = [0] * group.size
        for rank, member in enumerate(group.member_ids):
            if rank != group.rank:
                if member not in self._inboxes:
                    self._inboxes[member] = self._allocate(self._inbox_bytes)
                serials[rank] = self._announce(group, self._inboxes[member])
        return serials

    def _allocate(self, nbytes: int) -> _Offer:
        with contextlib.ExitStack() as undo:
            memory = self._kind.allocate(self._device, nbytes)
            undo.callback(memory.close)
            memory.clear(self._device)  # Otherwise what it last held might look valid.
            offer = _Offer(next(_serials), memory, memory.export())
            undo.pop_all()
        return offer

    def _announce(self, group: Group, offer: _Offer) -> int:
        group.services.offer(_name(offer.serial), offer.descriptor)
        self._withdraw = group.services.withdraw
        return offer.serial

    def _release(self, offer: _Offer) -> None:
        self._withdraw(_name(offer.serial))
        os.close(offer.descriptor)
        offer.memory.close()

    def map(self, group: Group, rank: int, inbox: int, map_staging: Callable[[], Memory]) -> None:
        """`inbox` is the serial number of that rank's inbox for this one."""
        member = group.member_ids[rank]
        if member not in self.stagings:
            self.stagings[member] = map_staging()
        if member in self._outboxes and self._outboxes[member][0] != inbox:
            self._outboxes.pop(member)[1].close()
        if member not in self._outboxes:
            descriptor = group.fetch(rank, _name(inbox))
            outbox = self._kind.of_peer(self._device, descriptor, self._inbox_bytes, writable=True)
            self._outboxes[member] = inbox, outbox

    def addresses_for(self, member: str) -> tuple[int, int, int]:
        """Its staging, the inbox for it and the outbox to it.

        This rank, and any member that is not mapped, gets the rank's own memory.
        """
        if member not in self._outboxes:
            inbox = self._scratch.address + abi.STAGING_OFFSET
            return self._staging.address + self._staging_offset, inbox, inbox
        inbox, outbox = self._inboxes[member].memory.address, self._outboxes[member][1].address
        return self.stagings[member].address + self._staging_offset, inbox, outbox

    def retire(self, first_epoch: int) -> None:
        """Fails the peers' reads from earlier epochs, once the device's side stream has run."""
        progress = (abi.Progress * abi.CHANNELS_MAX)()
        for channel in progress:
            channel.first_epoch = first_epoch
        source, nbytes = ctypes.addressof(progress), ctypes.sizeof(progress)
        for _, outbox in self._outboxes.values():
            if isinstance(outbox, PinnedMemory):
                ctypes.memmove(outbox.host_address, source, nbytes)
            else:
                stream = self._device.side_stream
                check(cu.cuMemcpyHtoDAsync(outbox.address, source, nbytes, stream))

    def keep_only(self, members: Sequence[str]) -> None:
        for member in self._inboxes.keys() - set(members):
            self._release(self._inboxes.pop(member))
        for member in self._outboxes.keys() - set(members):
            self._outboxes.pop(member)[1].close()
        for member in self.stagings.keys() - set(members):
            self.stagings.pop(member).close()

    def close(self) -> None:
        self.keep_only(())


class PinnedLinks(Links):
    """In pinned host memory, for GPUs without peer access. The rank's own staging is there too."""

    _kind = PinnedMemory
    _inbox_bytes = abi.inbox_bytes(CHANNELS_ACROSS_GPUS)
    _staging_offset = 0
    _staging_bytes = abi.staging_bytes(CHANNELS_ACROSS_GPUS)

    def __init__(self, device: Device, scratch: DeviceMemory) -> None:
        super().__init__(device, scratch)
        self._offered_staging: _Offer | None = None

    def offer_staging(self, group: Group) -> int:
        """Returns its serial number."""
        self._offered_staging = self._offered_staging or self._allocate(self._staging_bytes)
        self._staging = self._offered_staging.memory
        return self._announce(group, self._offered_staging)

    def map_staging(self, group: Group, rank: int, serial: int) -> Memory:
        descriptor = group.fetch(rank, _name(serial))
        return PinnedMemory.of_peer(self._device, descriptor, self._staging_bytes)

    def close(self) -> None:
        super().close()
        if self._offered_staging:
            self._release(self._offered_staging)


def _name(serial: int) -> str:
    return f"cuda-link-{serial}"
