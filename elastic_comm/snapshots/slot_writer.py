"""Copies one part of a state into two slots in turn, so that one of them is always whole."""

import ctypes
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from elastic_comm.core.arrays import View, as_numpy, wrap
from elastic_comm.dispatch.dispatcher import Dispatcher
from elastic_comm.membership.lifecycle import Position
from elastic_comm.snapshots import snapshot
from elastic_comm.snapshots.free_memory import free_bytes
from elastic_comm.snapshots.slots import PAYLOAD_OFFSET, Slot, Slots
from elastic_comm.state.entries import Flat

if TYPE_CHECKING:
    from elastic_comm.cuda.device.snapshot_copy import SnapshotCopy

PIECE_BYTES = 256 << 10  # Still in the cache when its checksum is taken.
SLACK_BYTES = 64 << 10  # For a description that grows, as numbers get longer.
PREPARED_AT_ONCE_BYTES = 8 << 20  # More is prepared on a thread.
FREE_SHARE = 0.5  # Of the free memory, at most. Training may yet need more than it has.
PREDECESSOR_SECONDS = 5.0  # For the last writer to die, before others take its slots' place.


class NoRoom(Exception):
    pass


class SlotWriter:
    """`neighbours` counts the writers of other parts, which need as much of the same memory."""

    def __init__(self, slots: Slots, part: int, neighbours: int, dispatcher: Dispatcher) -> None:
        self.part, self._slots, self._dispatcher = part, slots, dispatcher
        self._writers = 1 + neighbours
        self._pair: list[Slot] = []  # The next to be written comes first.
        self._capacity = self._written = 0
        self._made_at = time.monotonic()
        self._preparing: threading.Thread | None = None
        self._problem: Exception | None = None
        self._gpu: SnapshotCopy | None = None
        self._open: tuple[Position, tuple[int, int], int, bool] | None = None
        self.lent: Slot | None = None  # It is being read, and must stay as it is.
        self._lending, self._is_closed = threading.Lock(), False

    @property
    def is_busy(self) -> bool:
        preparing = self._preparing is not None and self._preparing.is_alive()
        return preparing or (self.lent is not None and self.lent is self._pair[0])

    @property
    def newest(self) -> Slot:
        return self._pair[1]

    @property
    def gpu_seconds(self) -> float:
        """What the last copy has cost the GPU's other work, which no clock here can see."""
        return self._gpu.hidden_seconds if self._gpu else 0.0

    def is_ready(self, flat: Flat, nbytes: int, *, wait: float = 0.0) -> bool:
        """Whether a copy that ends at `nbytes` can begin. If not, it sees to that."""
        gpu = next((view.device for view in flat.arrays if view.device is not None), None)
        if self.is_busy and not wait:
            return False
        if self._preparing is None and (
            nbytes > self._capacity or (gpu is None) is bool(self._gpu)
        ):
            if self.lent is not None or not (self._pair or self._take_pair()):
                return False
            size = nbytes + SLACK_BYTES + nbytes // 1024
            self._require_room(size)
            if size <= PREPARED_AT_ONCE_BYTES and gpu is None:
                self._prepare(size, gpu)
            else:
                thread = threading.Thread(target=self._prepare, args=(size, gpu), name="ec-slots")
                thread.start()
                self._preparing = thread
        if self._preparing is not None:
            self._preparing.join(wait)
        if self.is_busy:
            return False
        self._preparing = None
        if self._problem is not None:
            raise self._problem
        return nbytes <= self._capacity

    def _take_pair(self) -> bool:
        """Those with this part's snapshots if it can, since their memory is there already."""
        found: list[Slot] = []
        try:
            found.extend(self._slots.opened())
            own = [slot for slot in found if slot.header and slot.header.part == self.part]
            own.sort(key=lambda slot: slot.header or (), reverse=True)
            pair = [slot for slot in own[:2] if slot.lock(to_write=True)]
            if len(pair) < len(own[:2]) and time.monotonic() < self._made_at + PREDECESSOR_SECONDS:
                return False
            for slot in sorted(found, key=lambda slot: -slot.size):
                unused = len(pair) < 2 and slot.header is None and slot not in pair
                if unused and slot.lock(to_write=True) and slot.header is None:
                    pair.append(slot)
            if len(pair) < 2:
                raise NoRoom("all slots are in use")
            self._pair = pair[::-1]
        finally:
            for slot in found:
                if slot not in self._pair:
                    slot.close()
        return True

    def _require_room(self, size: int) -> None:
        needed = self._writers * sum(max(size - slot.size, 0) for slot in self._pair)
        if needed and needed > FREE_SHARE * (free := free_bytes()):
            raise NoRoom(
                f"they need {needed / 1e6:,.0f} MB, and may take only half of the "
                f"{free / 1e6:,.0f} MB that are free"
            )

    def _prepare(self, size: int, gpu: int | None) -> None:
        self._capacity = 0
        try:
            self._unpin()
            memories = [snapshot.bytes_of(slot.map(size)) for slot in self._pair]
            if gpu is not None:
                from elastic_comm.cuda.device.snapshot_copy import SnapshotCopy

                self._gpu = SnapshotCopy(gpu, memories)
            self._capacity = size
        except Exception as problem:
            self._problem = problem

    def begin(
        self,
        position: Position,
        flat: Flat,
        offsets: list[int],
        description: bytes,
        *,
        changing: Callable[[], frozenset[int]],
        savable: bool,
    ) -> None:
        """Copies what is on the host, and queues the rest. The step writes to `changing` only."""
        slot = self._pair[0]
        assert slot.memory is not None
        slot.clear()
        address = ctypes.addressof(ctypes.c_char.from_buffer(slot.memory))
        checksum, on_gpu = 0, []
        for view, offset in zip(flat.arrays, offsets, strict=False):
            if view.device is not None and view.contiguous and self._gpu:
                on_gpu.append((view, offset))
            elif view.nbytes:
                checksum += self._copy(view, address, offset)
        end = offsets[-1]
        slot.memory[end : end + len(description)] = description
        checksum += snapshot.checksum_at(address, end, len(description))
        if self._gpu:
            self._gpu.begin(address, on_gpu, changing())
        self._open = position, (end - PAYLOAD_OFFSET, len(description)), checksum, savable
        if not self._gpu:
            self.finish()

    def _copy(self, view: View, address: int, offset: int) -> int:
        """Returns the checksum."""
        if view.device is not None or not view.contiguous:
            source = as_numpy(view) if view.device is None else self._dispatcher.copy_to_host(view)
            target = wrap(None, address + offset, view.dtype, view.shape)
            np.copyto(target, source.reshape(view.shape))
            return snapshot.checksum_at(address, offset, view.nbytes)
        checksum = 0
        for done in range(0, view.nbytes, PIECE_BYTES):
            nbytes = min(PIECE_BYTES, view.nbytes - done)
            ctypes.memmove(address + offset + done, view.address + done, nbytes)
            checksum += snapshot.checksum_at(address, offset + done, nbytes)
        return checksum

    @property
    def is_copying(self) -> bool:
        return self._open is not None

    def finish(self) -> None:
        """Waits for the copy. From then on the state may change."""
        if self._open is None:
            return
        (position, sizes, checksum, savable), self._open = self._open, None
        checksum += self._gpu.finish() if self._gpu else 0
        self._pair[0].seal(position, self.part, sizes, checksum % snapshot.WORDS, savable)
        self._pair.reverse()
        self._written += 1
        if self._written > 1 and self._written.bit_count() == 1:
            self._free_leftovers()

    def _free_leftovers(self) -> None:
        """Of a writer that was frozen when this one took over."""
        for slot in self._slots.opened():
            try:
                if self._is_leftover(slot) and slot.lock(to_write=True) and self._is_leftover(slot):
                    slot.free()
            finally:
                slot.close()

    def _is_leftover(self, slot: Slot) -> bool:
        return bool(slot.size) and (slot.header is None or slot.header.part == self.part)

    def withdraw(self, position: Position | None) -> None:
        """Empties the slot with that position's snapshot, or both."""
        self.finish()
        for slot in self._pair[::-1]:
            if slot.header and position in (None, slot.header.position):
                slot.clear()
        self._pair.sort(key=lambda slot: slot.header or ())

    def _unpin(self) -> None:
        gpu, self._gpu = self._gpu, None
        if gpu is not None:
            gpu.close()

    def close(self, seconds: float) -> None:
        if self._preparing is not None:
            self._preparing.join(seconds)
        try:
            self._unpin()
        finally:
            with self._lending:
                self._is_closed = True
                for slot in self._pair:
                    if slot is not self.lent:
                        slot.close()

    def take_back(self) -> None:
        with self._lending:
            slot, self.lent = self.lent, None
            if slot is not None and self._is_closed:
                slot.close()
