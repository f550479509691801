"""Which of a pool's slots the writer of a stripe takes, and which it frees."""

import time
from collections.abc import Collection

from elastic_comm.membership.lifecycle import Position
from elastic_comm.snapshots.slots import PARTS_OF_A_STAGE, Header, Slot, Slots, wholes
from elastic_comm.snapshots.stripes import Cut
from elastic_comm.util.free_memory import FREE_SHARE, free_bytes

PREDECESSOR_SECONDS = 5.0  # For the last writer to die, before others take its slots' place.


class NoRoom(Exception):
    pass


class Claims:
    """`parts` counts the parts of the state on this host, which need as much memory each."""

    def __init__(self, slots: Slots, part: int, stripe: int, parts: int) -> None:
        self.slots, self.part, self.stripe, self._parts = slots, part, stripe, parts
        self._made_at = time.monotonic()

    def _is_own(self, header: Header | None) -> bool:
        if header is None or header.is_frozen:
            return False
        return (header.part, header.stripe) == (self.part, self.stripe)

    def newest_whole(self) -> tuple[int, ...] | None:
        """The `snapshot` of its headers."""
        with self.slots.in_use() as found:
            own = (each for each in wholes(found) if each.part == self.part)
            header = next((each.stripes[0][0].header for each in own), None)
        return header and header.snapshot

    def take_pair(self, keep: Position | None) -> list[Slot]:
        """Those with this stripe's snapshots if it can, since their memory is there already."""
        whole, pair = self.newest_whole(), list[Slot]()
        with self.slots.in_use() as found:
            own = sorted(
                (header.position == keep, header.snapshot == whole, header, slot.path)
                for slot in found
                if (header := slot.header) and self._is_own(header)
            )[-2:]
        try:
            for *_, path in own:
                pair.append(slot := Slot(path))
                if not slot.lock(to_write=True) or not (self._is_own(slot.header)):
                    pair.pop().close()
            if len(pair) == len(own) or time.monotonic() >= self._made_at + PREDECESSOR_SECONDS:
                taken, pair = pair + self.take_empty(2 - len(pair), pair, required=True), []
                return taken
            return []
        finally:
            for slot in pair:
                slot.close()

    def take_empty(
        self, count: int, own: Collection[Slot], *, required: bool = False, smallest: bool = False
    ) -> list[Slot]:
        """The largest first, since a writer that has died in mid-copy has left their memory."""
        found, taken, paths = list[Slot](), list[Slot](), {slot.path for slot in own}
        try:
            found.extend(self.slots.opened() if count else ())
            for slot in sorted(found, key=lambda slot: slot.size, reverse=not smallest):
                is_empty = len(taken) < count and slot.header is None and slot.path not in paths
                if is_empty and slot.lock(to_write=True) and slot.header is None:
                    taken.append(slot)
            if required and len(taken) < count:
                taken.clear()
                raise NoRoom("all slots are in use")
            return taken
        finally:
            for slot in found:
                if slot not in taken:
                    slot.close()

    def _needed(self, cut: Cut | None, growth: int, copies: int) -> int:
        """By all writers of this host, so that those of one snapshot come to the same answer."""
        if cut is None or not growth:
            return growth
        total = self._parts * (copies * (cut.nbytes - cut.frozen_bytes) + cut.frozen_bytes)
        return max(total - self.slots.allocated_bytes() + self._of_other_stages(), growth)

    def _of_other_stages(self) -> int:
        """The bytes of their snapshots, which stay."""
        stage = self.part // PARTS_OF_A_STAGE
        with self.slots.in_use() as found:
            used = ((slot.size, slot.header.part) for slot in found if slot.header)
            return sum(size for size, part in used if part // PARTS_OF_A_STAGE != stage)

    def _free(self) -> float:
        """Less so much that all stages together take no more than one may."""
        return max(free_bytes() - self._of_other_stages() * (1 / FREE_SHARE - 1), 0)

    def has_room(self, cut: Cut, growth: int, copies: int) -> bool:
        return self._needed(cut, growth, copies) <= FREE_SHARE * self._free()

    def require_room(self, cut: Cut | None, growth: int) -> None:
        if (needed := self._needed(cut, growth, 2)) and needed > FREE_SHARE * (
            free := self._free()
        ):
            raise NoRoom(
                f"they need {needed / 1e6:,.0f} MB, and may take only half of the "
                f"{free / 1e6:,.0f} MB that are free"
            )

    def free_leftovers(self, stripes: int, keep: Position | None) -> None:
        """Of a writer that hung when this one took over, or of a state that was cut otherwise."""
        whole = self.newest_whole()
        with self.slots.in_use() as found:
            needed = {slot.header.frozen for slot in found if slot.header}

            def is_leftover(header: Header | None) -> bool:
                if header is None or header.part != self.part:
                    return header is None
                if header.is_frozen:
                    return header.checksum not in needed
                is_superseded = header.snapshot != whole and header.position != keep
                return is_superseded and (header.stripe == self.stripe or header.stripe >= stripes)

            for slot in found:
                if (
                    is_leftover(slot.header)
                    and slot.lock(to_write=True)
                    and is_leftover(slot.header)
                ):
                    slot.free()
