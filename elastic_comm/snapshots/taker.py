"""When a worker takes snapshots, and which of them it offers after a restart.

Of the members that share a pool and hold the same part of the state, the first one writes. Each
writer votes to defer the next snapshot until its time allows one, so all hosts pause together.
"""

import contextlib
import logging
import os
import statistics
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from elastic_comm.config import Config
from elastic_comm.dispatch.dispatcher import Dispatcher
from elastic_comm.membership import launcher_note
from elastic_comm.membership.lifecycle import Lifecycle, Position
from elastic_comm.snapshots import snapshot
from elastic_comm.snapshots.slot_writer import SlotWriter
from elastic_comm.snapshots.slots import RESTART_VARIABLE, Pool, Slot, Slots
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.entries import State
from elastic_comm.state.seeds import Seeds

log = logging.getLogger("elastic_comm")

TIME_SHARE = 0.009  # Less than 1%, since a copy also leaves the step colder caches.
COSTS_KEPT = 5


class Snapshots:
    """No failure here reaches the loop. It is logged once, and the next generation tries again."""

    def __init__(self, config: Config, lifecycle: Lifecycle, dispatcher: Dispatcher) -> None:
        self._config, self._lifecycle, self._dispatcher = config, lifecycle, dispatcher
        lifecycle.restarted = bool(os.environ.get(RESTART_VARIABLE))
        self.wanted = False  # By the last vote.
        self.pools: Sequence[int] = ()  # Each rank's `pool`.
        self._launchers: Slots | None = None
        self._own: Pool | None = None
        self._has_begun = self._is_off = False
        self._state: State | None = None
        self._earlier: list[Callable[[], Any]] = []  # The entries of the loops before.
        self._writer: SlotWriter | None = None
        self._held: list[Slot] = []  # For reading.
        self._costs: deque[float] = deque(maxlen=COSTS_KEPT)
        self._intervals: deque[float] = deque(maxlen=COSTS_KEPT)  # Of steps without a snapshot.
        self._due_at = self._spent = self._begun_at = self._voted_at = 0.0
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
            self._lifecycle.restarted &= is_first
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
        if (writer := self._writer) is None:
            return False
        now = time.monotonic()
        if self._begun_at < self._voted_at:
            self._intervals.append(now - self._voted_at)
        self._voted_at = now
        return now < self._due_at or writer.is_busy

    def take(self, position: Position, check: Callable[[], None] = lambda: None) -> None:
        """The state must be whole, and stay so until `finish`. `check` may refuse that."""
        self.wanted = False
        if self._writer is not None:
            began = time.thread_time()
            check()
            with self._surviving():
                self._begin(position, began)

    def _begin(self, position: Position, began: float, wait: float = 0.0) -> bool:
        writer, state = self._writer, self._state
        assert writer is not None and state is not None
        flat = state.flatten()
        offsets = snapshot.offsets_of(view.nbytes for view in flat.arrays)
        arrays = snapshot.describe_arrays(flat)
        description = snapshot.description_of(self._describe_loop(), arrays, flat.manifest)
        # Not by the clock, or a copy that had to wait for a core would hold up the next for long.
        self._spent = time.thread_time() - began
        self._due_at = time.monotonic() + self._spent / TIME_SHARE
        if not writer.is_ready(flat, offsets[-1] + len(description), wait=wait):
            return False
        began, savable = time.thread_time(), self._checkpoint is not None
        self._begun_at = time.monotonic()
        writer.begin(position, flat, offsets, description, changing=self._changing, savable=savable)
        self._spent += time.thread_time() - began
        if not writer.is_copying:
            self._plan_next()
        return True

    def _describe_loop(self) -> bytes:
        seeds = self._seeds.shared
        if self._described[0] != seeds:
            self._described = seeds, snapshot.describe_loop(seeds, self._layout, self._checkpoint)
        return self._described[1]

    def finish(self) -> None:
        if (writer := self._writer) is not None and writer.is_copying:
            with self._surviving():
                began = time.monotonic()
                writer.finish()
                self._spent += time.monotonic() - began + writer.gpu_seconds
                self._spent = max(self._spent, self._delay())
                self._plan_next()

    def _delay(self) -> float:
        """How much longer than usual this step is. It may have waited for the GPU's copy unseen."""
        now, usual = time.monotonic(), statistics.median_low(self._intervals or [0.0])
        return min(now - self._voted_at - usual, now - self._begun_at)

    def _plan_next(self) -> None:
        self._costs.append(self._spent)
        self._due_at = time.monotonic() + statistics.median_low(self._costs) / TIME_SHARE

    def withdraw(self, position: Position | None = None) -> None:
        """So that no restart resumes the snapshot of that position, or any of this worker's."""
        if self._writer is not None:
            with self._surviving():
                self._writer.withdraw(position)

    def borrow(self, position: Position) -> "Loan | None":
        """Takes one now, for a checkpoint. None unless this worker writes snapshots and can."""
        self.finish()
        if (writer := self._writer) is not None and writer.lent is None:
            with self._surviving():
                if self._begin(position, time.thread_time(), wait=self._config.timeout):
                    self.finish()
                    return Loan(writer) if self._writer is writer else None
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
        """What a founder offers after a restart, the newest first."""
        return self.sound(part) if self._lifecycle.restarted and self._launchers else iter(())

    def end_restart(self) -> None:
        """The members have agreed on where training goes on."""
        self._lifecycle.restarted = False
        self.let_go()

    def sound(self, part: int | None = 0) -> Iterator[Snapshot]:
        """The newest first, of those that no other worker may write. They last until `let_go`."""
        self.release()
        if self._slots is not None:
            try:
                yield from snapshot.sound_snapshots(self._slots, self._held, part)
            except (OSError, MemoryError) as problem:
                log.warning("the snapshots cannot be read: %s", problem)

    @property
    def are_private(self) -> bool:
        return self._own is not None

    def let_go(self) -> None:
        while self._held:
            self._held.pop().close()

    def release(self) -> None:
        """Leaves the slots to whoever writes or reads them next."""
        self.let_go()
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


class Loan:
    """Keeps a snapshot unchanged until the end of `with loan as snapshot`, on any thread."""

    def __init__(self, writer: SlotWriter) -> None:
        self._writer = writer
        self._slot = writer.lent = writer.newest
        self._header = self._slot.header  # A stop may yet withdraw it from restarts.

    def __enter__(self) -> Snapshot:
        try:
            assert self._header is not None
            return snapshot.read(self._slot, self._header)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self._writer.take_back()


def _weakly(entry: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(entry)
    except TypeError:
        return lambda: entry
