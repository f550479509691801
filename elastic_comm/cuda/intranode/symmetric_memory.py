"""Symmetric memory: device memory that peers map, so that they can read arrays in it in place.

Making it needs no peer. The owner posts a region on the board of each of its groups, and each peer
maps it when it gets to it and posts the address. Until all have, arrays in it are staged.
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
from elastic_comm.cuda.intranode.control_block import REGIONS_MAX, Board

logger = logging.getLogger(__name__)

# A word on the board has a size or an address, and in its free low bits the region's serial number.
_SERIAL = GRANULE_BYTES - 1
_in_process: "weakref.WeakSet[Regions]" = weakref.WeakSet()


@dataclass(eq=False)
class Region:
    memory: DeviceMemory
    descriptor: int
    slot: int
    serial: int
    stream: int  # As in CuPy's and PyTorch's allocators, it is used again only on this one.
    is_idle: bool = False


class Lease:
    """Whatever holds this holds the memory."""

    def __init__(self, address: int) -> None:
        self.address = address


class _Session(NamedTuple):
    group: Group
    board: Board

    def mapped_from(self, member: str) -> Any:
        """This rank's addresses for that member's regions."""
        return self.board.mapped[self.group.rank][self.group.member_ids.index(member)]


class Regions:
    """This rank's regions, and its mappings of the peers'."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._own: dict[int, Region] = {}  # By slot.
        self._serials = itertools.count(1)
        self._sessions: dict[int, _Session] = {}  # By seat. It is replaced, never changed.
        self._offered_in: Group | None = None
        self._borrowed: dict[tuple[str, int], tuple[int, DeviceMemory]] = {}  # By member and slot.
        self._mapping = threading.Lock()
        self._closed = False
        _in_process.add(self)

    def __len__(self) -> int:
        return len(self._own)

    def reuse(self, nbytes: int, stream: int) -> Lease | None:
        fitting = [
            region
            for region in self._own.values()
            if region.is_idle
            and region.stream == stream
            and nbytes <= region.memory.nbytes <= max(2 * nbytes, GRANULE_BYTES)
        ]
        return self._lease(min(fitting, key=lambda r: r.memory.nbytes)) if fitting else None

    def idle(self) -> list[Region]:
        return [region for region in self._own.values() if region.is_idle]

    def allocate(self, nbytes: int, stream: int) -> Lease | None:
        """None if there are too many."""
        slot = next((slot for slot in range(REGIONS_MAX) if slot not in self._own), None)
        if slot is None:
            return None
        with contextlib.ExitStack() as undo:
            memory = DeviceMemory.allocate(self._device, nbytes)
            undo.callback(memory.close)
            region = Region(memory, memory.export(), slot, next(self._serials) & _SERIAL, stream)
            undo.pop_all()
        self._own[slot] = region
        lease = self._lease(region)
        self._post(region)
        self._announce()
        return lease

    def _lease(self, region: Region) -> Lease:
        region.is_idle = False
        lease = Lease(region.memory.address)
        weakref.finalize(lease, self._on_dropped, region, os.getpid()).atexit = False
        return lease

    def _on_dropped(self, region: Region, pid: int) -> None:
        """This runs wherever the collector does, so it waits only if nobody else is left to."""
        region.is_idle = True
        if self._closed and pid == os.getpid():
            deferred_free.free_soon(self._device, lambda: self.release([region]))

    def release(self, regions: Sequence[Region]) -> None:
        """No kernel of any rank may still use them."""
        for region in regions:
            if self._own.pop(region.slot, None) is None:
                continue
            for session in self._sessions.values():
                session.board.offered[session.group.rank][region.slot] = 0
            if self._offered_in:
                self._offered_in.services.withdraw(_name(region.serial))
            os.close(region.descriptor)
            region.memory.close()
        self._announce()

    def _post(self, region: Region) -> None:
        for group, board in self._sessions.values():
            group.services.offer(_name(region.serial), region.descriptor)
            board.offered[group.rank][region.slot] = region.memory.nbytes | region.serial

    def _announce(self) -> None:
        members: set[str] = set()
        for group, board in self._sessions.values():
            members.update(group.member_ids)
            board.news[: len(group.member_ids)] = [1] * len(group.member_ids)
        # Later, a mapping might wait for a kernel that waits for this very thread's next call.
        for other in list(_in_process):
            if any(group.member_ids[group.rank] in members for group, _ in other._joined()):
                other.catch_up()

    def _joined(self) -> list[_Session]:
        return list(self._sessions.values())

    def join(self, seat: int, group: Group, board: Board) -> None:
        self._sessions, self._offered_in = self._sessions | {seat: _Session(group, board)}, group
        for region in self._own.values():
            self._post(region)

    def drop(self, seat: int) -> None:
        """For a group in which nothing will be lent."""
        self._sessions = {key: kept for key, kept in self._sessions.items() if key != seat}

    def leave(self, staying: Sequence[str]) -> None:
        """Ends a generation, whose kernels must have ended. Those that stay keep their mappings."""
        self._sessions = {}
        with self._mapping:
            for key in [key for key in self._borrowed if key[0] not in staying]:
                self._borrowed.pop(key)[1].close()

    def find(self, address: int, nbytes: int) -> Region | None:
        for region in self._own.values():
            if 0 <= address - region.memory.address <= region.memory.nbytes - nbytes:
                return region
        return None

    def addresses(self, region: Region, seat: int = 0) -> list[int] | None:
        """Where each rank of a group has it, once all do."""
        if not (session := self._sessions.get(seat)):
            return None
        rank, size = session.group.rank, len(session.group.member_ids)
        words = [session.board.mapped[reader][rank][region.slot] for reader in range(size)]
        words[rank] = region.memory.address | region.serial
        if not all(word and word & _SERIAL == region.serial for word in words):
            return None
        return [word & ~_SERIAL for word in words]

    def poll(self) -> None:
        """Any thread; never blocks."""
        has_news = any(board.news[group.rank] for group, board in self._joined())
        if has_news and not self._mapping.locked():
            threading.Thread(target=self.catch_up, name="elastic-comm-mapper", daemon=True).start()

    def catch_up(self) -> None:
        """Maps what the peers have posted, and unmaps what they have taken back."""
        with self._mapping:
            sessions = self._joined()
            by_owner = defaultdict(list)
            for session in sessions:
                group = session.group
                session.board.news[group.rank] = 0
                for member in set(group.member_ids) - {group.member_ids[group.rank]}:
                    by_owner[member].append(session)
            try:
                with self._device.setting_up():
                    for member, shared in by_owner.items():
                        self._follow(member, shared)
            except Exception as problem:
                if sessions and not sessions[0].group.is_stopped():
                    logger.warning("a peer's symmetric memory will be staged: %s", problem)

    def _follow(self, member: str, sessions: list[_Session]) -> None:
        """One board is read, since the owner does not write them all at once."""
        group, board = sessions[0]
        owner = group.member_ids.index(member)
        rows = [session.mapped_from(member) for session in sessions]
        for slot, word in enumerate(board.offered[owner][:]):
            held = self._borrowed.get((member, slot))
            if held and held[0] != word:
                for mapped in rows:
                    mapped[slot] = 0
                self._borrowed.pop((member, slot))[1].close()
                held = None
            if word and not held:
                descriptor = group.try_fetch(owner, _name(word & _SERIAL))
                if descriptor is not None:
                    memory = DeviceMemory.of_peer(self._device, descriptor, word & ~_SERIAL)
                    held = self._borrowed[member, slot] = word, memory
            if held:
                for mapped in rows:
                    mapped[slot] = held[1].address | word & _SERIAL

    def close(self, await_idle: Callable[[], bool]) -> None:
        """Regions that arrays still use go with those arrays."""
        self.leave(())
        self._closed = True
        if (idle := self.idle()) and await_idle():
            self.release(idle)


def _name(serial: int) -> str:
    return f"cuda-region-{serial}"
