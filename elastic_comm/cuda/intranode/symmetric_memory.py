"""Symmetric memory: device memory that peers map, so that they can read arrays in it in place.

Allocating it needs no peer. The owner posts a region in the control block of each of its groups.
Each peer maps it in the background and posts the address. Until all have, its arrays are staged.
"""

import contextlib
import itertools
import logging
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic_comm.backend.group import Group
from elastic_comm.cuda.device import deferred_free
from elastic_comm.cuda.device.driver import Device
from elastic_comm.cuda.device.memory import GRANULE_BYTES, DeviceMemory
from elastic_comm.cuda.intranode.control_block import REGIONS_MAX, ControlBlock

logger = logging.getLogger(__name__)

# A word in the control block has a size or an address, and the region's serial number in its free
# low bits.
_SERIAL = GRANULE_BYTES - 1
_in_process: "weakref.WeakSet[Regions]" = weakref.WeakSet()


@dataclass(eq=False)
class Region:
    memory: DeviceMemory
    descriptor: int
    slot: int
    serial: int
    stream: int  # As in CuPy's and PyTorch's allocators, the region is reused only on this stream.
    is_idle: bool = False
    is_exposed: bool = False  # A call in which NCCL's peers wrote to it has failed.


class RegionHandle:
    """The region is in use for as long as this object lives."""

    def __init__(self, address: int) -> None:
        self.address = address


class _JoinedGroup(NamedTuple):
    group: Group
    control_block: ControlBlock

    def mapped_from(self, member: str) -> Any:
        """This rank's addresses for that member's regions."""
        return self.control_block.mapped[self.group.rank][self.group.member_ids.index(member)]


class Regions:
    """This rank's regions, and its mappings of the peers'."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._own: dict[int, Region] = {}  # By slot.
        self._serials = itertools.count(1)
        # By context slot. The dict is replaced, never changed, so readers need no lock.
        self._joined_groups: dict[int, _JoinedGroup] = {}
        self._offered_in: Group | None = None
        # By member and slot.
        self._peer_mappings: dict[tuple[str, int], tuple[int, DeviceMemory]] = {}
        self._mapping = threading.Lock()
        self._closed = False
        # Has all else in this process let go of these regions' pages.
        self.before_release: Callable[[Sequence[Region]], None] = lambda regions: None
        _in_process.add(self)

    def __len__(self) -> int:
        return len(self._own)

    def reuse(self, nbytes: int, stream: int) -> RegionHandle | None:
        fitting = [
            region
            for region in self._own.values()
            if region.is_idle
            and not region.is_exposed
            and region.stream == stream
            and nbytes <= region.memory.nbytes <= max(2 * nbytes, GRANULE_BYTES)
        ]
        return self._new_handle(min(fitting, key=lambda r: r.memory.nbytes)) if fitting else None

    def idle(self) -> list[Region]:
        return [region for region in self._own.values() if region.is_idle]

    def allocate(self, nbytes: int, stream: int) -> RegionHandle | None:
        """Returns None if this rank has too many regions."""
        slot = next((slot for slot in range(REGIONS_MAX) if slot not in self._own), None)
        if slot is None:
            return None
        with contextlib.ExitStack() as undo:
            memory = DeviceMemory.allocate(self._device, nbytes)
            undo.callback(memory.close)
            region = Region(memory, memory.export(), slot, next(self._serials) & _SERIAL, stream)
            undo.pop_all()
        self._own[slot] = region
        handle = self._new_handle(region)
        self._post(region)
        self._announce()
        return handle

    def _new_handle(self, region: Region) -> RegionHandle:
        region.is_idle = False
        handle = RegionHandle(region.memory.address)
        weakref.finalize(handle, self._on_dropped, region, os.getpid()).atexit = False
        return handle

    def _on_dropped(self, region: Region, pid: int) -> None:
        """Runs in the garbage collector, so it frees the region only if the backend has closed."""
        region.is_idle = True
        if self._closed and pid == os.getpid():
            deferred_free.free_soon(self._device, lambda: self.release([region]))

    def release(self, regions: Sequence[Region]) -> None:
        """No kernel of any rank may still use them."""
        self.before_release(regions)
        for region in regions:
            if self._own.pop(region.slot, None) is None:
                continue
            for joined in self._joined_groups.values():
                joined.control_block.offered[joined.group.rank][region.slot] = 0
            if self._offered_in:
                self._offered_in.services.withdraw(_name(region.slot, region.serial))
            os.close(region.descriptor)
            region.memory.close()
        self._announce()

    def exposed(self) -> list[Region]:
        return [region for region in list(self._own.values()) if region.is_exposed]

    def replace_pages(self, region: Region) -> None:
        """Between generations, with the GPU idle. Peers map it anew when a group next joins."""
        self.before_release([region])
        region.memory.replace_pages(self._device)
        if self._offered_in:
            self._offered_in.services.withdraw(_name(region.slot, region.serial))
        descriptor, region.descriptor = region.descriptor, region.memory.export()
        os.close(descriptor)
        region.serial, region.is_exposed = next(self._serials) & _SERIAL, False

    def _post(self, region: Region) -> None:
        for group, control_block in self._joined_groups.values():
            group.services.offer(_name(region.slot, region.serial), region.descriptor)
            control_block.offered[group.rank][region.slot] = region.memory.nbytes | region.serial

    def _announce(self) -> None:
        members: set[str] = set()
        for group, control_block in self._joined_groups.values():
            members.update(group.member_ids)
            control_block.dirty[: len(group.member_ids)] = [1] * len(group.member_ids)
        # Ranks in this process map it now. Later, a mapping might wait for a kernel that waits for
        # this thread's next call.
        for other in list(_in_process):
            if any(group.member_ids[group.rank] in members for group, _ in other._joined()):
                other.catch_up()

    def _joined(self) -> list[_JoinedGroup]:
        return list(self._joined_groups.values())

    def join(self, context_slot: int, group: Group, control_block: ControlBlock) -> None:
        self._joined_groups = self._joined_groups | {
            context_slot: _JoinedGroup(group, control_block)
        }
        self._offered_in = group
        for region in self._own.values():
            self._post(region)

    def drop(self, context_slot: int) -> None:
        """Forgets a group that will make no zero-copy calls."""
        self._joined_groups = {
            key: kept for key, kept in self._joined_groups.items() if key != context_slot
        }

    def leave(self, staying: Sequence[str]) -> None:
        """Ends a generation, whose kernels must have ended. Staying members remain mapped."""
        self._joined_groups = {}
        with self._mapping:
            for key in [key for key in self._peer_mappings if key[0] not in staying]:
                self._peer_mappings.pop(key)[1].close()

    def maps_others(self, members: Sequence[str]) -> bool:
        return any(member not in members for member, _ in self._peer_mappings.copy())

    def find(self, address: int, nbytes: int) -> Region | None:
        for region in list(self._own.values()):
            if 0 <= address - region.memory.address <= region.memory.nbytes - nbytes:
                return region
        return None

    def addresses(self, region: Region, context_slot: int = 0) -> list[int] | None:
        """Each rank's address of the region, or None until all ranks of the group have one."""
        if not (joined := self._joined_groups.get(context_slot)):
            return None
        rank, size = joined.group.rank, len(joined.group.member_ids)
        words = [joined.control_block.mapped[reader][rank][region.slot] for reader in range(size)]
        words[rank] = region.memory.address | region.serial
        if not all(word and word & _SERIAL == region.serial for word in words):
            return None
        return [word & ~_SERIAL for word in words]

    def poll(self) -> None:
        """Any thread may call it; it never blocks."""
        is_dirty = any(control_block.dirty[group.rank] for group, control_block in self._joined())
        if is_dirty and not self._mapping.locked():
            threading.Thread(target=self.catch_up, name="elastic-comm-mapper", daemon=True).start()

    def catch_up(self) -> None:
        """Maps the regions that peers have posted, and unmaps those that they have withdrawn."""
        with self._mapping:
            joined_groups = self._joined()
            by_owner = defaultdict(list)
            for joined in joined_groups:
                group = joined.group
                joined.control_block.dirty[group.rank] = 0
                for member in set(group.member_ids) - {group.member_ids[group.rank]}:
                    by_owner[member].append(joined)
            try:
                with self._device.setting_up():
                    for member, shared in by_owner.items():
                        self._follow(member, shared)
            except Exception as problem:
                if joined_groups and not joined_groups[0].group.is_stopped():
                    logger.warning("a peer's symmetric memory will be staged: %s", problem)

    def _follow(self, member: str, joined_groups: list[_JoinedGroup]) -> None:
        """Reads only one control block, since the owner does not write them all at once."""
        group, control_block = joined_groups[0]
        owner = group.member_ids.index(member)
        rows = [joined.mapped_from(member) for joined in joined_groups]
        for slot, word in enumerate(control_block.offered[owner][:]):
            held = self._peer_mappings.get((member, slot))
            if held and held[0] != word:
                for mapped in rows:
                    mapped[slot] = 0
                self._peer_mappings.pop((member, slot))[1].close()
                held = None
            if word and not held:
                descriptor = group.try_fetch(owner, _name(slot, word & _SERIAL))
                if descriptor is not None:
                    memory = DeviceMemory.of_peer(self._device, descriptor, word & ~_SERIAL)
                    held = self._peer_mappings[member, slot] = word, memory
            if held:
                for mapped in rows:
                    mapped[slot] = held[1].address | word & _SERIAL

    def close(self, await_idle: Callable[[], bool]) -> None:
        """A region that an array still uses is freed when that array is dropped."""
        self.leave(())
        self._closed = True
        if (idle := self.idle()) and await_idle():
            self.release(idle)


def _name(slot: int, serial: int) -> str:
    """Serial numbers wrap, so two regions may have the same."""
    return f"cuda-region-{slot}-{serial}"
