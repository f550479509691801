"""Reads the snapshots of a pool, whoever has written them."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator

from elastic_comm.dispatch.dispatcher import Dispatcher
from elastic_comm.membership.lifecycle import Position
from elastic_comm.snapshots import pinning, snapshot
from elastic_comm.snapshots.copying import Job
from elastic_comm.snapshots.slots import Damaged, Slot, Slots, Whole, wholes
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.entries import State

log = logging.getLogger("elastic_comm")


class Reader:
    """Its public methods take no locks, which a writer that hangs would keep."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self.slots: Slots | None = None
        self._held: list[Slot] = []
        self._pinning: Job | None = None
        self._pace = pinning.Pace()

    def held(self, part: int | None = None) -> list[tuple[Position, int]]:
        """The positions and parts of the whole ones, the newest first."""
        with self._in_use() as found:
            return [each[:2] for each in wholes(found) if part in (None, each.part)]

    def layout_of(self, part: int, position: Position) -> dict[str, str]:
        with self._in_use() as found:
            return snapshot.layout_of(_find(found, part, position))

    def read(self, part: int, position: Position) -> Snapshot:
        """Valid until `end_reading`, unless it is overwritten. One that is `Damaged` is emptied."""
        with self._in_use() as found:
            paths = [slot.path for slot in _find(found, part, position).slots]
        self._held += (own := list(map(Slot, paths)))
        with _emptying_if_damaged(whole := _find(own, part, position)):
            return snapshot.read(whole)

    def restore(self, part: int, position: Position, state: State) -> Snapshot:
        """Fills `state`. One that is `Damaged` is emptied, and may leave the state half filled."""
        self._pace.is_awaited = True
        try:
            with (
                self._in_use() as found,
                _emptying_if_damaged(whole := _find(found, part, position)),
            ):
                return snapshot.restore(whole, state, self._dispatcher)
        finally:
            self._pace.is_awaited = False

    def prepare_restore(self, gpu: int | None, part: int | None = None) -> None:
        """Pins all slots, or that part's newest, on a thread. Then `restore` has only to copy."""

        def newest(found: list[Slot]) -> list[Slot]:
            return next((each.slots for each in wholes(found) if each.part == part), [])

        self._pace.is_awaited = True  # This process runs no step that pauses would spare.
        self._pin_soon(gpu, list if part is None else newest)

    def _pin_soon(self, gpu: int | None, choose: Callable[[list[Slot]], list[Slot]]) -> None:
        def pin(gpu: int) -> None:
            pinning.unpin_freed(self.slots.paths if self.slots else ())
            with self._in_use() as found:
                for slot in choose(found):
                    pinning.pinned(slot, gpu, self._pace)

        if gpu is not None and self.slots and not (self._pinning and self._pinning.is_running):
            self._pinning = Job(lambda: pin(gpu), math.inf)

    def _unpin(self) -> None:
        self._pace.is_cancelled = True
        if self._pinning is not None:
            with contextlib.suppress(Exception):
                self._pinning.wait(pinning.SLOT_SECONDS)
        pinning.unpin(self.slots.paths if self.slots else ())

    def _clear_after(self, position: Position) -> None:
        with self._in_use() as found:
            for slot in found:
                if slot.header and not slot.header.is_frozen and slot.header.position > position:
                    slot.clear()

    def _sound(self, part: int | None) -> Iterator[Snapshot]:
        if self.slots is not None:
            try:
                yield from snapshot.sound_snapshots(self.slots, self._held, part)
            except (OSError, MemoryError) as problem:
                log.warning("the snapshots cannot be read: %s", problem)

    def _in_use(self) -> contextlib.AbstractContextManager[list[Slot]]:
        return self.slots.in_use() if self.slots else contextlib.nullcontext([])

    def end_reading(self) -> None:
        while self._held:
            self._held.pop().close()


def _find(slots: list[Slot], part: int, position: Position) -> Whole:
    for each in wholes(slots):
        if (each.position, each.part) == (position, part):
            return each
    raise Damaged("it is no longer there")


@contextlib.contextmanager
def _emptying_if_damaged(whole: Whole) -> Iterator[None]:
    try:
        yield
    except Damaged:
        for slot, _ in whole.stripes:
            read = slot.header
            slot.refresh()
            if slot.header == read:  # Or its writer has put a newer one there.
                slot.clear()
        raise
