"""When a worker takes snapshots, and which of them it offers after a restart.

Of the members that share a pool and hold the same part of the state, the first one writes. Each
writer votes to defer the next snapshot until its time allows one, so all hosts pause together.
"""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from elastic_comm.config import Config
from elastic_comm.dispatch.dispatcher import Dispatcher
from elastic_comm.membership import launcher_note
from elastic_comm.membership.lifecycle import Lifecycle, Position
from elastic_comm.snapshots import snapshot
from elastic_comm.snapshots.pacing import Pacer
from elastic_comm.snapshots.slot_writer import SlotWriter
from elastic_comm.snapshots.slots import Pool, Slot, Slots
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.entries import State
from elastic_comm.state.seeds import Seeds

log = logging.getLogger("elastic_comm")


class Snapshots:
    """No failure here reaches the loop. It is logged once, and the next generation tries again."""

    def __init__(
        self,
        config: Config,
        lifecycle: Lifecycle,
        dispatcher: Dispatcher,
        end_restart: Callable[[], None],
    ) -> None:
        self._config, self._lifecycle, self._dispatcher = config, lifecycle, dispatcher
        self._end_restart = end_restart  # Clears `lifecycle.restarted`.
        self.wanted = False  # By the last vote.
        self.pools: Sequence[int] = ()  # Each rank's `pool`.
        self._launchers: Slots | None = None
        self._own: Pool | None = None
        self._has_begun = self._is_off = False
        self._state: State | None = None
        self._earlier: list[Callable[[], Any]] = []  # The entries of the loops before.
        self._writer: SlotWriter | None = None
        self._held: list[Slot] = []  # For reading.
        self._pacer = Pacer()
        self._said = ""

    @property
    def pool(self) -> int:
        """Names the launcher's pool; 0 without one."""
        return self._launchers.pool if self._launchers else 0

    @property
    def _slots(self) -> Slots | None:
        return self._own.slots if self._own else self._launchers

    def claim(self) -> None:
        """For the start of each loop."""
        if not self._has_begun:
            self._has_begun = True
            is_first = self._lifecycle.member.supervised and launcher_note.claim_snapshots()
            if not is_first:
                self._end_restart()
            self._launchers = Slots.of_launcher() if is_first and self._config.snapshots else None

    def follow(
        self,
        state: State,
        seeds: Seeds,
        layout: dict[str, str],
        *,
        checkpoint: Any = None,
        changing: Callable[[], frozenset[int]] = frozenset,
    ) -> None:
        """`changing` gives the addresses of arrays that a step itself writes, such as buffers."""
        self._state, self._seeds, self._layout = state, seeds, layout
        self._checkpoint, self._changing = checkpoint, changing
        self._described: tuple[object, bytes] = None, b""
        if checkpoint is not None:
            launcher_note.note_checkpoint_dir()
        present = set(map(id, state.values()))
        if any(id(entry()) not in present for entry in self._earlier):
            self.turn_off("a restart would skip an earlier loop, whose state this one lacks")
        elif checkpoint is not None and self._slots is None and self._config.snapshots:
            with self._surviving():
                self._own = Pool(1)

    def end_loop(self) -> None:
        self.finish()
        if self._state is not None and not self._is_off:
            self._earlier = [_weakly(entry) for entry in self._state.values()]
        self._state, self._changing = None, frozenset

    def turn_off(self, reason: str) -> None:
        """Those taken so far stay."""
        if not self._is_off and self._launchers:
            log.warning("no more snapshots are taken: %s", reason)
        self._is_off = True
        self.release()

    def assign(self, rank: int, holders: Sequence[int], part: int = 0, parts: int = 1) -> None:
        """For each new arrangement. `holders` have the same part as `rank`, of `parts` here."""
        sharing = (each for each in holders if self._own or self.pools[each] == self.pool)
        # With no entries, a restart would go on from the middle with a model that lacks training.
        is_possible = self._state is not None and self._state.names and not self._is_off
        writes = is_possible and next(sharing, None) == rank
        if self._writer and not (writes and self._writer.part == part):
            self.release()
        if writes and self._writer is None and self._slots is not None:
            self._writer = SlotWriter(self._slots, part, parts - 1, self._dispatcher)
            self.wanted = False  # Its slots are set up after a commit, and not within a recovery.

    def defers(self) -> bool:
        """For each vote."""
        writer = self._writer
        return writer is not None and (not self._pacer.note_vote() or writer.is_busy)

    def take(self, position: Position, check: Callable[[], None] = lambda: None) -> None:
        """The state must be whole, and stay so until `finish`. `check` may refuse that."""
        self.wanted = False
        if self._writer is not None:
            self._pacer.begin_attempt()
            check()
            with self._surviving():
                self._begin(position)

    def _begin(self, position: Position, wait: float = 0.0) -> bool:
        writer, state = self._writer, self._state
        assert writer is not None and state is not None
        flat = state.flatten()
        offsets = snapshot.offsets_of(view.nbytes for view in flat.arrays)
        arrays = snapshot.describe_arrays(flat)
        description = snapshot.description_of(self._describe_loop(), arrays, flat.manifest)
        self._pacer.charge_attempt()
        nbytes, savable = offsets[-1] + len(description), self._checkpoint is not None
        writer.prepare(flat, nbytes, wait=wait)
        if not writer.is_ready(flat, nbytes):
            return False
        with self._pacer.copying():
            writer.begin(
                position, flat, offsets, description, changing=self._changing, savable=savable
            )
        if not writer.is_copying:
            self._pacer.plan_next()
        return True

    def _describe_loop(self) -> bytes:
        seeds = self._seeds.shared
        if self._described[0] != seeds:
            self._described = seeds, snapshot.describe_loop(seeds, self._layout, self._checkpoint)
        return self._described[1]

    def finish(self) -> None:
        if (writer := self._writer) is not None and writer.is_copying:
            with self._surviving():
                with self._pacer.waiting():
                    writer.finish()
                self._pacer.charge_gpu_copy(writer.gpu_seconds)
                self._pacer.plan_next()

    def withdraw(self, position: Position | None = None) -> None:
        """So that no restart resumes the snapshot of that position, or any of this worker's."""
        if self._writer is not None:
            with self._surviving():
                self._writer.withdraw(position)

    def reserve(self, position: Position) -> "ReservedSnapshot | None":
        """Takes one now, for a checkpoint. None unless this worker writes snapshots and can."""
        self.finish()
        if (writer := self._writer) is not None and writer.reserved is None:
            with self._surviving():
                self._pacer.begin_attempt()
                if self._begin(position, wait=self._config.timeout):
                    self.finish()
                    return ReservedSnapshot(writer) if self._writer is writer else None
        return None

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as problem:
            if (said := type(problem).__name__) != self._said:
                log.warning("no snapshots are taken for now: %s", str(problem) or said)
            self._said = said
            self.release()

    def to_resume(self, part: int | None = 0) -> Iterator[Snapshot]:
        """What an initial member offers after a restart, the newest first."""
        return self.sound(part) if self._lifecycle.restarted and self._launchers else iter(())

    def end_restart(self) -> None:
        """The members have agreed on where training goes on."""
        self._end_restart()
        self.end_reading()

    def sound(self, part: int | None = 0) -> Iterator[Snapshot]:
        """The newest first, of those that no other worker may write. Valid until `end_reading`."""
        self.release()
        if self._slots is not None:
            try:
                yield from snapshot.sound_snapshots(self._slots, self._held, part)
            except (OSError, MemoryError) as problem:
                log.warning("the snapshots cannot be read: %s", problem)

    @property
    def are_private(self) -> bool:
        return self._own is not None

    def end_reading(self) -> None:
        while self._held:
            self._held.pop().close()

    def release(self) -> None:
        """Leaves the slots to whoever writes or reads them next."""
        self.end_reading()
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(Exception):
                writer.finish()
            writer.close(self._config.timeout)

    def close(self) -> None:
        self.release()
        if self._own is not None:
            self._own.close()
        self._own = self._state = None


class ReservedSnapshot:
    """Keeps a snapshot unchanged until the end of `with reserved as snapshot`, on any thread."""

    def __init__(self, writer: SlotWriter) -> None:
        self._writer = writer
        self._slot = writer.reserved = writer.newest
        self._header = self._slot.header  # A stop may yet withdraw it from restarts.

    def __enter__(self) -> Snapshot:
        try:
            assert self._header is not None
            return snapshot.read(self._slot, self._header)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._writer.end_reservation()


def _weakly(entry: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(entry)
    except TypeError:
        return lambda: entry
