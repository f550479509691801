"""When a worker takes snapshots, and which of them it offers after a restart.

The members that share a pool and hold the same part of the state each write a stripe of it. Each
writer votes to defer the next snapshot until its time allows one, so all hosts pause together.

A loop that lacks some of the state of the loop before begins a new stage, and so does a new run.
Each stage keeps its snapshots. A restart resumes one stage after the other, so that the script
has the result of each.
"""

import contextlib
import functools
import logging
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xxhash

from elastic_comm.backend.generation import Generation
from elastic_comm.config import Config
from elastic_comm.dispatch.dispatcher import Dispatcher
from elastic_comm.membership import launcher_note
from elastic_comm.membership.lifecycle import Lifecycle, Position
from elastic_comm.snapshots import snapshot
from elastic_comm.snapshots.copying import ChangedInStep
from elastic_comm.snapshots.pacing import Pacer, without_collections
from elastic_comm.snapshots.part_writer import PartWriter, ReservedStripes
from elastic_comm.snapshots.reader import Reader
from elastic_comm.snapshots.slot_writer import Request
from elastic_comm.snapshots.slots import PARTS_OF_A_STAGE, Pool, Slot, Slots
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.snapshots.stripes import Roles, Team
from elastic_comm.state.entries import State
from elastic_comm.state.seeds import Seeds
from elastic_comm.util.save_log import save_log

log = logging.getLogger("elastic_comm")

POLL_SECONDS = 0.005
# A worker without a stripe sits so many snapshots out, and then looks whether the state has grown.
IDLE_SNAPSHOTS = 7


class Snapshots(Reader):
    """No failure here reaches the loop. It is logged once, and the next generation tries again."""

    def __init__(
        self,
        config: Config,
        lifecycle: Lifecycle,
        dispatcher: Dispatcher,
        end_restart: Callable[[], None],
        generation: Callable[[], Generation],
    ) -> None:
        super().__init__(dispatcher)
        self._config, self._lifecycle, self._generation = config, lifecycle, generation
        self._end_restart = end_restart  # Clears `lifecycle.restarted`.
        self.wanted = False  # By the last vote.
        self.is_overdue = False  # The next is due, whatever the last has cost.
        self.keep: Position | None = None  # That of the snapshot which stays, if not the newest.
        self.pools: Sequence[int] = ()  # Each rank's `pool`.
        self.writes_checkpoints = False  # It is on the host of its part's first holder.
        self._launchers: Slots | None = None
        self._own: Pool | None = None
        self._has_begun = self._is_off = self._changes_in_step = False
        self.stage: int | None = None  # None where it is not known.
        self._was_restarted = self._resumes_stage = self._has_shards = False
        self._state: State | None = None
        self._roles: Roles | None = None
        self._earlier: list[Callable[[], Any]] = []  # The entries of the loops before.
        self._writer: PartWriter | None = None
        self._offer: Snapshot | None = None  # It has been read already, for a restart.
        self._pacer, self._log = Pacer(), save_log(config.job, "snapshot")
        self._said, self._idle, self._taking, self._is_paced = "", 0, Position(), True

    @property
    def pool(self) -> int:
        """Names the launcher's pool; 0 without one."""
        return self._launchers.pool if self._launchers else 0

    def claim(self, *, sharded: bool = False) -> None:
        """For the start of each loop."""
        self._has_shards |= sharded
        if not self._has_begun:
            self._has_begun, self._was_restarted = True, self._lifecycle.restarted
            if not self._lifecycle.member.supervised:
                return self._end_restart()
            self.stage = launcher_note.claim_snapshots()
            if self.stage is None:
                return self._give_up_slots()
            self.slots = self._launchers = Slots.of_launcher() if self._config.snapshots else None
        if sharded and self.stage:  # Shards are found by their parts, which are a first stage's.
            self._give_up_slots()

    def _give_up_slots(self) -> None:
        launcher_note.forbid_restart("the script had trained another run before")
        self.release()
        self.slots = self._launchers = self.stage = None
        self._end_restart()

    def pass_over_stage(self) -> None:
        """For one that the script has no loop for this time, as when a checkpoint has its end."""
        self.claim()
        self._begin_stage_if(bool(self._earlier))
        self._earlier = [object]  # No state has that.

    def _begin_stage_if(self, is_new: bool) -> None:
        if is_new and (self.stage is None or self._has_shards):
            self.turn_off("a restart would skip an earlier loop, whose state this one lacks")
        elif is_new and self.stage is not None:
            self.release()
            self.stage, self._resumes_stage = self.stage + 1, self._was_restarted

    def note_finish(self) -> None:
        """The script's next run may have the slots."""
        if self.stage is not None and not (self._has_shards or self._is_off):
            launcher_note.pass_snapshots_on(self.stage + 1)

    @property
    def _first_part(self) -> int:
        return (self.stage or 0) * PARTS_OF_A_STAGE

    @property
    def _is_resuming(self) -> bool:
        return self._lifecycle.restarted or self._resumes_stage

    def follow(
        self,
        state: State,
        seeds: Seeds,
        layout: dict[str, str],
        *,
        checkpoint: Any = None,
        roles: Roles | None = None,
    ) -> None:
        """Without `roles` the step may write any of the host's arrays, so they are copied first."""
        self._state, self._seeds, self._layout = state, seeds, layout
        self._checkpoint, self._roles = checkpoint, roles
        self._described: tuple[object, bytes] = None, b""
        self._idle = 0
        if checkpoint is not None:
            launcher_note.note_checkpoint_dir()
        present = set(map(id, state.values()))
        self._begin_stage_if(any(id(entry()) not in present for entry in self._earlier))
        if self.stage and not state.names:
            self.turn_off("a restart would skip a loop that has no state")
        wants_own = checkpoint is not None and self._config.snapshots and not self._is_off
        if wants_own and self.slots is None:
            with self._surviving():
                self._own = Pool(1)
                self.slots = self._own.slots

    def end_loop(self) -> None:
        self.finish()
        if self._state is not None and not self._is_off:
            self._earlier = [_weakly(entry) for entry in self._state.values()]
        self._state = self._roles = None

    def turn_off(self, reason: str) -> None:
        """Those taken so far stay."""
        if not self._is_off and self._launchers:
            log.warning("no more snapshots are taken: %s", reason)
        self._is_off = True
        self.release()

    def assign(self, rank: int, holders: Sequence[int], part: int = 0, parts: int = 1) -> None:
        """For each new arrangement. `holders` have the same part as `rank`, of `parts` here."""
        self._pacer.note_new_members()
        part += self._first_part
        most = max(self._launchers.workers // parts, 1) if self._launchers else 1
        sharing = [each for each in holders if self._own or self.pools[each] == self.pool]
        sharing = sharing if most > 1 else sharing[:1]
        self.writes_checkpoints = rank in sharing and sharing[0] == holders[0]
        # With no entries, a restart would go on from the middle with a model that lacks training.
        is_possible = self._state is not None and self._state.names and not self._is_off
        writes = is_possible and rank in sharing
        if self._writer and not (writes and self._writer.part == part):
            self.release()
        if not writes or self.slots is None:
            return
        generation = self._generation()
        places = tuple(generation.members[each].local_rank // parts % most for each in sharing)
        token = xxhash.xxh3_64_intdigest(f"{generation.run_id} {generation.number}".encode())
        team, self._idle = Team(places, sharing.index(rank), most, parts, token), 0
        if self._writer is None:
            self._writer = PartWriter(self.slots, part, team, self._config.timeout)
            self.wanted = False  # Its slots are set up after a commit, and not within a recovery.
        elif team != self._writer.team:
            self.finish()
            with self._surviving():
                if self._writer is not None and self._writer.join(team):
                    self.wanted = False

    def prepare_to_join(self) -> None:
        """Pins the slots of the stripe that this worker is likely to take over, on a thread."""
        place = self._lifecycle.member.local_rank % (self.slots.workers if self.slots else 1)

        def of_stripe(found: list[Slot]) -> list[Slot]:
            headers = ((slot, slot.header) for slot in found if slot.header)
            return [slot for slot, each in headers if each.stripe == place and each.stripes != 1]

        self._pin_soon(self._dispatcher.device, of_stripe)

    def defers(self) -> bool:
        """For each vote."""
        if (writer := self._writer) is None:
            return False
        is_due = self._pacer.note_vote() or self.is_overdue
        return (not is_due and writer.has_stripes) or writer.is_busy

    def take(self, position: Position, check: Callable[[], None] = lambda: None) -> None:
        """The state must be whole, and stay so until `finish`. `check` may refuse that."""
        self.wanted = False
        if self._idle:
            self._idle -= 1
        elif self._writer is not None:
            self._pacer.begin_attempt()
            check()
            with self._surviving(), without_collections():
                self._begin(position)

    def take_soon(self, position: Position) -> None:
        """As `take`, whatever the pacing says."""
        self._idle = 0
        self.take(position)

    def take_now(self, position: Position) -> bool:
        """Waits for the slots and for the copy. Says whether its stripes, if any, are sealed."""
        self.finish()
        self.wanted = False
        for _ in range(2):  # The first may find that frozen arrays have changed.
            if self._writer is not None:
                with self._surviving(), without_collections():
                    self._pacer.begin_attempt()
                    self._begin(position, wait=self._config.timeout)
                self.finish()
                if self.has_taken(position):
                    return True
        return False

    def _begin(self, position: Position, wait: float = 0.0) -> None:
        writer, state, roles = self._writer, self._state, self._roles or Roles()
        assert writer is not None and state is not None
        flat = state.flatten()
        cut = writer.cut_of(flat, roles.frozen(), state.compared_addresses)
        if not writer.has_stripes:
            self._idle = IDLE_SNAPSHOTS
            return
        on_thread = self._roles is not None and cut.is_large and not self._changes_in_step
        request = Request(
            *(position, flat, cut, writer.team.token, self._describe_loop()),
            *(
                self._checkpoint is not None,
                functools.partial(roles.changing_in, flat),
                self.keep,
                on_thread,
            ),
        )
        self._pacer.charge_attempt()
        deadline = time.monotonic() + wait
        while not writer.prepare(request, is_awaited=wait > 0):
            if time.monotonic() >= deadline:
                return None if writer.is_busy else self._pacer.postpone()
            time.sleep(POLL_SECONDS)
        self._taking, self._is_paced = position, not wait
        self._log.began(position)
        with self._pacer.copying():
            writer.begin(request)
        if writer.is_done:
            self.finish()

    def _describe_loop(self) -> bytes:
        seeds = self._seeds.shared
        if self._described[0] != seeds:
            self._described = seeds, snapshot.describe_loop(seeds, self._layout, self._checkpoint)
        return self._described[1]

    def finish(self) -> None:
        """Waits for the copy. From then on the state may change."""
        if (writer := self._writer) is None or not writer.is_copying:
            return
        with self._surviving():
            copies, is_sealed = writer.copies, False
            try:
                with self._pacer.waiting():
                    is_sealed = writer.finish()
            except ChangedInStep:
                self._changes_in_step = True
                log.warning("a step has changed the state, so snapshots make it wait from now on")
            if not is_sealed:
                return self._log.dropped()
            self._log.saved(self._taking)
            if not self._is_paced:  # Waiting for the whole copy is no part of a usual one's cost.
                return
            self._pacer.charge_thread(sum(copy.host_seconds for copy in copies))
            if gpu_bytes := sum(copy.gpu_bytes for copy in copies):
                self._pacer.charge_gpu_copy(gpu_bytes)
            self._pacer.plan_next()

    @property
    def newest(self) -> Position | None:
        """Of the last snapshot to which this worker has given its stripes."""
        return self._writer.newest if self._writer else None

    def has_taken(self, position: Position) -> bool:
        writer = self._writer
        return writer is not None and (not writer.has_stripes or writer.newest == position)

    def withdraw(self, position: Position | None = None) -> None:
        """So that no restart resumes the snapshot of that position, or any of this worker's."""
        self._withdraw(lambda each: position in (None, each))

    def withdraw_after(self, position: Position) -> None:
        """Every later snapshot of this host, whoever has written it."""
        self._withdraw(position.__lt__)
        self._clear_after(position)

    def _withdraw(self, matches: Callable[[Position], bool]) -> None:
        self.finish()
        if self._writer is not None:
            with self._surviving():
                self._writer.withdraw(matches)

    # For checkpoints.

    def changing(self) -> frozenset[int]:
        return (self._roles or Roles()).changing()

    def can_save(self) -> bool:
        """Whether it has slots, for a state that is too large to be saved between two steps."""
        if self._writer is not None and self._state is not None:
            with self._surviving():
                self._writer.check()
                if self._writer.cut is None:
                    state, frozen = self._state, (self._roles or Roles()).frozen()
                    self._writer.cut_of(state.flatten(), frozen, state.compared_addresses)
        return bool(self._writer and self._writer.cut and self._writer.cut.is_large)

    @property
    def is_busy(self) -> bool:
        return self._writer is not None and (self._writer.is_busy or self._writer.is_reserved)

    def reserve(self) -> ReservedStripes | None:
        """Its stripes of the newest snapshot, if it has any."""
        return self._writer.reserve() if self._writer and self._writer.has_stripes else None

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as problem:
            if (said := type(problem).__name__) != self._said:
                log.warning("no snapshots are taken for now: %s", str(problem) or said)
            self._said = said
            self._log.failed(self._lifecycle.position, str(problem) or said)
            self.release()

    # For restarts and for the last holder.

    def to_resume(self, part: int | None = 0) -> Iterator[Snapshot]:
        """What an initial member offers after a restart, the newest first."""
        return self.sound(part) if self._is_resuming and self._launchers else iter(())

    def offer(self) -> Snapshot | None:
        """The first of `to_resume`, which is read only once until `end_reading`."""
        if self._offer is None and self._is_resuming:
            # While its checksum is taken.
            self.prepare_restore(self._dispatcher.device, self._first_part)
            self._offer = next(self.to_resume(), None)
        return self._offer

    def end_restart(self) -> None:
        """The members have agreed on where training goes on."""
        self._pace.is_awaited = self._resumes_stage = False
        self._end_restart()
        self.end_reading()

    def sound(self, part: int | None = 0) -> Iterator[Snapshot]:
        """The newest first, of those that no other worker may write. Valid until `end_reading`."""
        self.release()
        yield from self._sound(None if part is None else self._first_part + part)

    @property
    def are_private(self) -> bool:
        return self._own is not None

    def end_reading(self) -> None:
        self._offer = None
        super().end_reading()

    def release(self) -> None:
        """Leaves the slots to whoever writes or reads them next."""
        self.end_reading()
        writer, self._writer = self._writer, None
        if writer is not None:
            with contextlib.suppress(Exception):
                writer.close()
            self._log.dropped()

    def close(self) -> None:
        self.release()
        self._unpin()
        if self._own is not None:
            self._own.close()
        self._own = self._state = self._roles = None
        self.slots = self._launchers


def _weakly(entry: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(entry)
    except TypeError:
        return lambda: entry
