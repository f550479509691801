"""A loop whose members hold different shards of the training state."""

import functools
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any

from elastic_comm.backend.group import Group
from elastic_comm.membership import launcher_note
from elastic_comm.membership.lifecycle import End
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.checksum import Checksum
from elastic_comm.state.entries import State
from elastic_comm.state.seeds import Seeds
from elastic_comm.training.comparison import compare
from elastic_comm.training.loop import Loop
from elastic_comm.training.shard_snapshots import ShardSnapshots
from elastic_comm.training.sigterm import deferring_sigterm
from elastic_comm.training.unfinished import Unfinished

# A spare does not know the number of steps, so the members end the loop with `stop`.
ENDLESS = 1 << 62
_WITH_TIME_TO_SAVE = (pb.Departure.LEFT, pb.Departure.ABORTED)


class ShardedLoop(Loop):
    """It keeps only `state` alike on all members, and runs until a step stops it.

    Its caller decides who holds which shard, and when to compare, transfer, snapshot and resume
    the shards. Shards are numbered, and those with one `part` number must be equal.
    """

    _SHARDED = True

    def __init__(self, worker: Worker, state: Mapping[str, Any], start: int, seeds: Seeds) -> None:
        super().__init__(worker, ENDLESS, state, start, seeds=seeds)
        self._shard: Unfinished | None = None
        self.shard_snapshots = ShardSnapshots(worker, self)
        # A stop only sets `stop_at`, since a shard may yet be lost in the update that follows it.
        self.stop_at = ENDLESS
        self.may_end = False  # Whether a stop in the next vote ends the loop.
        self.ignores_stops = False  # While the script decides on values that are not the job's.

    def hold_shard(self, shard: State, part: int, layout: dict[str, str]) -> None:
        """Keeps it beyond this worker's life. Set `checkpoint`, `roles` and `save` first."""
        worker, seeds = self._worker, self._state.seeds
        self._agent.activity.follow(worker)  # Another thread may have begun the loop.
        self._snapshots.claim(sharded=True)
        self._snapshots.follow(shard, seeds, layout, checkpoint=self.checkpoint, roles=self.roles)
        self._shard = worker.unfinished = Unfinished(worker, shard, seeds, None, part)
        if self.save is not None:
            self._shard.save = functools.partial(_save_shard, worker, self.save)

    def set_shard_steps(self, steps: int | None) -> None:
        """How many steps the shard has behind it. None while it must not be saved."""
        if self._shard is not None:
            self._shard.whole_at = None if steps is None else self.position._replace(steps=steps)

    def release_shard(self) -> None:
        """After the loop, once the last update is applied."""
        self._worker.unfinished = None

    def _stays_unfinished(self, *, exhausted: bool) -> bool:
        """An evaluation may exhaust the loop before the script has finished its last update."""
        return self._shard is not None and (exhausted or self._shard.save is not None)

    @property
    def step_seconds(self) -> float:
        """The longest that a member has computed in the last step. All have the same number."""
        return self._worker.usable_group().piggyback[0]

    def compare_shards(
        self, shard: State | None, part: int, checksum: Checksum, tried: Iterable[int]
    ) -> list[int]:
        """Collective. Returns the ranks whose shard differs from the majority's.

        `tried` are the ranks whose shard has made a step. If none differs, their probation ends.
        """
        group = self._worker.usable_group()
        difference = compare(self._worker, group, shard, checksum, part)
        if difference is None:
            self._state.end_probation(group, tried)
            return []
        if group.rank in difference.odd:
            self._snapshots.withdraw()
        return difference.odd

    def vote(self, group: Group, flags: int, load: float) -> bool:
        committed = super().vote(group, flags, load)
        if self._state.stopped and not self.may_end:
            self.reopen()
        return committed

    def halt(self) -> None:
        if not self.ignores_stops:
            self.stop_at = min(self.stop_at, self.position.steps)

    def reopen(self) -> None:
        """Takes back the vote that has stopped the loop. Only `stop_at` remains of it."""
        self._state.stopped = self._state.synchroniser.halting = False
        self.stop_at = min(self.stop_at, self.position.steps)

    def count_as_ended(self) -> None:
        """For a script that leaves the loop. After its last step nothing is left undone."""
        self._state.stopped |= self.position.steps >= self.stop_at

    def save_beside_step(self, shard: State | None, part: int) -> None:
        """For all members, in place of `take_snapshot`. One whose shard has a twin passes it."""
        self.saving.begin(self._worker.usable_group(), shard, part)

    def deferring_sigterm(self) -> AbstractContextManager[None]:
        """For the main thread, where another thread has begun the loop."""
        return deferring_sigterm(self._worker)

    @property
    def wants_to_leave(self) -> bool:
        return self._voting.leaving or self._agent.leave_in == self._worker.generation

    @property
    def joiners_wait(self) -> bool:
        """They come in after the next vote."""
        return self._voting.joiners_wait()

    def ask_for_replacement(self) -> None:
        launcher_note.ask_for_replacement()

    def note_workers_needed(self, count: int) -> None:
        """So that a launcher which has too few left does not let the job wait in vain."""
        launcher_note.note_workers_needed(count)

    def pause(self, seconds: float) -> None:
        """Before the open step has begun. The time counts as lost, and not as that step's."""
        time.sleep(seconds)
        self._metrics.meter.lost["regroup"] += seconds
        self._agent.engine.recorder.begin_step()
        self._metrics.meter.restart(self._worker.usable_group())

    def save_for_lost_peers(self, since: int, detail: str) -> None:
        """One that was killed in that generation or later has saved no shard to go with this."""
        departures = self._worker.lifecycle.view.record.departures
        have_saved = (d.generation >= since and d.reason in _WITH_TIME_TO_SAVE for d in departures)
        if self._shard is not None and any(have_saved):
            self._worker.pass_state_on(End.ABORTED, detail)


def _save_shard(worker: Worker, save: Callable[[Snapshot], None], snapshot: Snapshot) -> None:
    """A peer that was cut off in its update has only the last snapshot, so that is saved too."""
    try:
        if snapshot.checkpoint is None and not worker.voting.leaving:
            last = next(worker.snapshots.sound(snapshot.part), None)
            if last is not None and last.position < snapshot.position:
                save(last)
        save(snapshot)
    finally:
        worker.snapshots.end_reading()
