"""Keeps one worker's shards beyond its life: in snapshots, and in a checkpoint as it goes."""

import functools
from collections.abc import Callable, Sequence

from elastic_comm.membership.lifecycle import End, Position
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.seeds import Seeds
from elastic_comm.torch.loop.progress import Progress
from elastic_comm.training.unfinished import Unfinished

_WITH_TIME_TO_SAVE = (pb.Departure.LEFT, pb.Departure.ABORTED)


class Keeper:
    def __init__(self, progress: Progress, seeds: Seeds, layout: dict[str, str], part: int) -> None:
        worker = self._worker = progress.comm._worker
        self._part, state = part, progress.state
        worker.snapshots.claim()
        worker.snapshots.follow(
            state.state, seeds, layout, checkpoint=progress.checkpoint, changing=state.changing
        )
        self.unfinished = worker.unfinished = Unfinished(worker, state.state, seeds, None, part)
        if progress.save_unfinished is not None:
            self.unfinished.save = functools.partial(_save_shard, worker, progress.save_unfinished)

    def assign(self, rank: int, replicas: Sequence[Sequence[int]]) -> None:
        """On each host, the first replica that has a position writes its snapshots."""
        snapshots = self._worker.snapshots
        here = {
            part
            for members in replicas
            for part, member in enumerate(members)
            if snapshots.pools[member] == snapshots.pool
        }
        column = [members[self._part] for members in replicas]
        snapshots.assign(rank, column if rank in column else (), self._part, max(len(here), 1))

    def take_snapshot(self, position: Position) -> None:
        if self._worker.snapshots.wanted:
            self._worker.snapshots.take(position)

    def save_for_lost_peers(self, since: int, detail: str) -> None:
        """One that was killed in that generation or later has saved no shard to go with this."""
        departures = self._worker.lifecycle.view.record.departures
        if any(d.generation >= since and d.reason in _WITH_TIME_TO_SAVE for d in departures):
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
        worker.snapshots.let_go()
