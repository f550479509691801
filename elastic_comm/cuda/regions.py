"""Symmetric memory: device memory that peers map, so that they can read arrays in it in place.

Making it needs no peer. The owner posts a region on the board, and each peer maps it when it gets
to it and posts the address. Until all have, arrays in it are staged like any other.
"""

import contextlib
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from elastic_comm.cuda.board import REGIONS_MAX, Board
from elastic_comm.cuda.driver import Device, DriverError, cu
from elastic_comm.cuda.fabric import Fabric
from elastic_comm.cuda.memory import GRANULE_BYTES, DeviceMemory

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
    fabric: Fabric
    board: Board


class Regions:
    """This rank's regions, and its mappings of the peers'."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._own: dict[int, Region] = {}  # By slot.
        self._serials = itertools.count(1)
        self._session: _Session | None = None
        self._offered_in: Fabric | None = None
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
            with contextlib.suppress(DriverError), self._device.setting_up():
                cu.cuCtxSynchronize()
                self.release([region])

    def release(self, regions: Sequence[Region]) -> None:
        """No kernel of any rank may still use them."""
        for region in regions:
            if self._own.pop(region.slot, None) is None:
                continue
            if session := self._session:
                session.board.offered[session.fabric.rank][region.slot] = 0
            if self._offered_in:
                self._offered_in.withdraw(_name(region.serial))
            os.close(region.descriptor)
            region.memory.close()
        self._announce()

    def _post(self, region: Region) -> None:
        if session := self._session:
            session.fabric.offer(_name(region.serial), region.descriptor)
            word = region.memory.nbytes | region.serial
            session.board.offered[session.fabric.rank][region.slot] = word

    def _announce(self) -> None:
        if not (session := self._session):
            return
        members = session.fabric.member_ids
        session.board.news[: len(members)] = [1] * len(members)
        # Later, a mapping might wait for a kernel that waits for this very thread's next call.
        for other in list(_in_process):
            if (theirs := other._session) and theirs.fabric.member_ids == members:
                other.catch_up()

    def join(self, fabric: Fabric, board: Board) -> None:
        self._session, self._offered_in = _Session(fabric, board), fabric
        for region in self._own.values():
            self._post(region)

    def leave(self, staying: Sequence[str]) -> None:
        """Ends a generation, whose kernels must have ended. Those that stay keep their mappings."""
        self._session = None
        with self._mapping:
            for key in [key for key in self._borrowed if key[0] not in staying]:
                self._borrowed.pop(key)[1].close()

    def find(self, address: int, nbytes: int) -> Region | None:
        for region in self._own.values():
            if 0 <= address - region.memory.address <= region.memory.nbytes - nbytes:
                return region
        return None

    def addresses(self, region: Region) -> list[int] | None:
        """Where each rank has it, once all do."""
        if not (session := self._session):
            return None
        rank, size = session.fabric.rank, len(session.fabric.member_ids)
        words = [session.board.mapped[reader][rank][region.slot] for reader in range(size)]
        words[rank] = region.memory.address | region.serial
        if not all(word and word & _SERIAL == region.serial for word in words):
            return None
        return [word & ~_SERIAL for word in words]

    def poll(self) -> None:
        """Any thread; never blocks."""
        session = self._session
        if session and session.board.news[session.fabric.rank] and not self._mapping.locked():
            threading.Thread(target=self.catch_up, name="elastic-comm-mapper", daemon=True).start()

    def catch_up(self) -> None:
        """Maps what the peers have posted, and unmaps what they have taken back."""
        with self._mapping:
            if not (session := self._session):
                return
            fabric = session.fabric
            session.board.news[fabric.rank] = 0
            try:
                with self._device.setting_up():
                    for owner in set(range(len(fabric.member_ids))) - {fabric.rank}:
                        self._follow(session, owner)
            except Exception as problem:
                if not fabric.is_stopped():
                    logger.warning("a peer's symmetric memory will be staged: %s", problem)

    def _follow(self, session: _Session, owner: int) -> None:
        fabric, board = session
        member, mapped = fabric.member_ids[owner], board.mapped[fabric.rank][owner]
        for slot, word in enumerate(board.offered[owner][:]):
            held = self._borrowed.get((member, slot))
            if held and held[0] != word:
                mapped[slot], held = 0, None
                self._borrowed.pop((member, slot))[1].close()
            if word and not held:
                descriptor = fabric.try_fetch(owner, _name(word & _SERIAL))
                if descriptor is not None:
                    memory = DeviceMemory.of_peer(self._device, descriptor, word & ~_SERIAL)
                    held = self._borrowed[member, slot] = word, memory
            if held:
                mapped[slot] = held[1].address | word & _SERIAL

    def close(self, await_idle: Callable[[], bool]) -> None:
        """Regions that arrays still use go with those arrays."""
        self.leave(())
        self._closed = True
        if (idle := self.idle()) and await_idle():
            self.release(idle)


def _name(serial: int) -> str:
    return f"cuda-region-{serial}"
