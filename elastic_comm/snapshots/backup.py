"""Copies snapshots from this host's slots into another's, on threads and beside the steps.

A backup is an ordinary snapshot in the keeper's pool, so whatever reads slots finds it.
"""

import contextlib
import json
import logging
import os
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from elastic_comm.backend import group_ids
from elastic_comm.backend.group import Group
from elastic_comm.core.calls import Purpose
from elastic_comm.errors import CommError
from elastic_comm.membership.lifecycle import Position
from elastic_comm.snapshots.backup_plan import Backup
from elastic_comm.snapshots.pacing import COSTS_KEPT, TIME_SHARE
from elastic_comm.snapshots.slots import PAYLOAD_OFFSET, Header, Slot, Slots, read_header, wholes
from elastic_comm.util.free_memory import FREE_SHARE, free_bytes

log = logging.getLogger("elastic_comm")

PIECE_BYTES = 4 << 20  # A step's own traffic waits for no more than this.


class BackupPacer:
    """Backups share the links with the steps. They cost as much as the steps are slower."""

    def __init__(self) -> None:
        self._usual: deque[float] = deque(maxlen=COSTS_KEPT)  # Of steps with no backup beside them.
        self._costs: deque[float] = deque(maxlen=COSTS_KEPT)
        self._noted_at: float | None = None
        self._delay = self._due_at = 0.0

    def note_step(self, *, is_sending: bool) -> None:
        before, now = self._noted_at, time.monotonic()
        self._noted_at = now
        if before is not None and not is_sending:
            self._usual.append(now - before)
        elif before is not None and self._usual:
            self._delay += now - before - statistics.median(self._usual)

    def plan_next(self, seconds: float) -> None:
        """The last backup has taken that long, and so has cost no more."""
        self._costs.append(min(self._delay, seconds))
        self._due_at = time.monotonic() + statistics.median_low(self._costs) / TIME_SHARE
        self._delay = 0.0

    def restart(self) -> None:
        """For after a pause that is no step's."""
        self._noted_at, self._delay = None, 0.0

    @property
    def is_pausing(self) -> bool:
        return time.monotonic() < self._due_at


class Backups:
    """One worker's share of sending and keeping. No failure of a backup fails a step."""

    def __init__(self) -> None:
        self.has_failed = False  # Since the last `start`, as is `seconds`.
        self.seconds = 0.0
        self._threads: list[threading.Thread] = []
        self._is_cancelled, self._said = False, ""

    @property
    def is_running(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def start(
        self,
        group: Group,
        plan: Sequence[Backup],
        slots: Slots,
        position: Position,
        *,
        keep: Position | None,
        kept_here: int,
    ) -> None:
        """For senders and keepers at once. `kept_here` is how many backups this host gets."""
        self._threads, self.has_failed, self._is_cancelled, self.seconds = [], False, False, 0.0
        for part, *pair in plan:
            if group.rank in pair:
                child = group.child(group_ids.named("a backup", pair), pair)
                transfer = _Transfer(child, slots, part, lambda: self._is_cancelled)
                work = (transfer.keep, keep, kept_here) if child.rank else (transfer.send, position)
                self._threads.append(
                    threading.Thread(target=self._run, args=work, name="ec-backup", daemon=True)
                )
                self._threads[-1].start()

    def _run(self, work: Callable[..., bool], *arguments: object) -> None:
        began, is_whole = time.monotonic(), False
        try:
            is_whole = work(*arguments)
        except CommError:
            pass  # The loop hears of it from its own calls.
        except Exception as problem:
            if (said := type(problem).__name__) != self._said:
                log.warning("a shard has no backup on another host for now: %s", problem)
            self._said = said
        if not is_whole:
            self.has_failed = True
        self.seconds = max(self.seconds, time.monotonic() - began)

    def wait(self) -> None:
        """Each call of theirs has a deadline."""
        for thread in self._threads:
            thread.join()

    def cancel(self) -> None:
        """The other end stops too, before its next piece."""
        self._is_cancelled = True
        self.wait()


class _Refused(Exception):
    """By the other end, which knows why."""


class _Transfer:
    """Rank 0 of `pair` sends. The ends agree before each piece, so either may stop at any time."""

    def __init__(
        self, pair: Group, slots: Slots, part: int, is_cancelled: Callable[[], bool]
    ) -> None:
        self._pair, self._slots, self._part, self._is_cancelled = pair, slots, part, is_cancelled

    def _agree(self, number: int = 0) -> int:
        """Returns the other end's number."""
        own = -1 if self._is_cancelled() else number
        rows = self._pair.exchange(Purpose.STATE, own.to_bytes(8, "little", signed=True))
        theirs = int.from_bytes(rows[1 - self._pair.rank], "little", signed=True)
        if min(own, theirs) < 0:
            raise _Refused
        return theirs

    @contextlib.contextmanager
    def _telling_the_peer(self) -> Iterator[None]:
        """Whatever else may raise comes just before an `_agree`."""
        try:
            yield
        except _Refused:
            pass
        except CommError:
            raise
        except Exception:
            with contextlib.suppress(_Refused):
                self._agree(-1)
            raise

    def send(self, position: Position) -> bool:
        with self._telling_the_peer(), self._slots.in_use() as found:
            own = [w.slots for w in wholes(found) if (w.position, w.part) == (position, self._part)]
            if not own:
                raise LookupError("its snapshot is gone")
            text = json.dumps([slot.header for slot in own[0]]).encode()
            buffer = np.empty(PIECE_BYTES, np.uint8)
            self._agree(len(text))
            self._pair.spread(Purpose.STATE, np.frombuffer(text, np.uint8), 0)
            for slot in own[0]:
                assert slot.header is not None
                if self._agree():
                    for offset, nbytes in _pieces(slot.header):
                        os.preadv(slot.descriptor, [buffer[:nbytes].data], offset)
                        self._agree()
                        self._pair.spread(Purpose.STATE, buffer[:nbytes], 0)
                    # It is read without a lock, and a checkpoint may have needed the slot.
                    if read_header(slot.descriptor) != slot.header:
                        self._agree(-1)
                    self._agree()
            self._agree()
            return True
        return False

    def keep(self, keep: Position | None, kept_here: int) -> bool:
        with self._telling_the_peer(), contextlib.ExitStack() as stack:
            found = [stack.enter_context(contextlib.closing(each)) for each in self._slots.opened()]
            buffer = np.empty(PIECE_BYTES, np.uint8)
            text = np.empty(self._agree(), np.uint8)
            self._pair.spread(Purpose.STATE, text, 0)
            headers = [Header(*each) for each in json.loads(text.tobytes())]
            present = {_undated(slot.header): slot for slot in found if slot.header}
            needed = [slot for w in wholes(found) if w.position == keep for slot in w.slots]
            needed += [present[each] for each in map(_undated, headers) if each in present]
            for header in headers:
                if _undated(header) in present:
                    self._agree(0)
                    continue
                needed.append(slot := self._room_for(header, found, needed, kept_here))
                self._agree(1)
                for offset, nbytes in _pieces(header):
                    self._agree()
                    self._pair.spread(Purpose.STATE, buffer[:nbytes], 0)
                    os.pwrite(slot.descriptor, buffer[:nbytes].data, offset)
                self._agree()
                slot.map()
                slot.seal(header._replace(written_at=time.monotonic_ns()))
            self._agree()
            return True
        return False

    def _room_for(self, header: Header, found: list[Slot], needed: list[Slot], crowd: int) -> Slot:
        """An older backup's slot if there is one, since its memory is there already."""

        def is_free(slot: Slot) -> bool:
            old = slot.header
            is_alike = old is None or (old.part, old.is_frozen) == (header.part, header.is_frozen)
            return is_alike and slot not in needed

        for slot in sorted(found, key=lambda slot: (slot.header is None, -slot.size)):
            if is_free(slot) and slot.lock(to_write=True) and is_free(slot):
                growth = crowd * (header.nbytes - slot.size)
                if growth > 0 and growth > FREE_SHARE * (free := free_bytes()):
                    raise MemoryError(
                        f"this host would need {growth / 1e6:,.0f} MB more, and may give only half "
                        f"of the {free / 1e6:,.0f} MB that are free"
                    )
                slot.clear()
                slot.grow(header.nbytes)
                return slot
        raise LookupError("all slots of this host are in use")


def _pieces(header: Header) -> Iterator[tuple[int, int]]:
    for offset in range(PAYLOAD_OFFSET, header.nbytes, PIECE_BYTES):
        yield offset, min(PIECE_BYTES, header.nbytes - offset)


def _undated(header: Header) -> Header:
    return header._replace(written_at=0)


def free_other_parts(slots: Slots, used: Collection[int], keep: Position) -> None:
    """Those that this host no longer holds or keeps, once a later step is safe without them."""
    with slots.in_use() as found:
        needed = [slot for each in wholes(found) if each.position >= keep for slot in each.slots]
        for slot in found:
            header = slot.header
            is_other = header is not None and header.part not in used and slot not in needed
            if is_other and slot.lock(to_write=True) and slot.header == header:
                slot.free()
