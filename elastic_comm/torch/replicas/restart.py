"""After a restart of all workers: the newest snapshot whose shards are all on some host."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from elastic_comm.api.communicator import Communicator
from elastic_comm.errors import MismatchError
from elastic_comm.membership.lifecycle import Position
from elastic_comm.snapshots.slots import PARTS_MAX
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.entries import State, differences
from elastic_comm.state.seeds import Seeds
from elastic_comm.torch.replicas.world import ReplicaWorld
from elastic_comm.training.transfer import donate, receive

log = logging.getLogger("elastic_comm")

OFFERS_MAX = 2 * PARTS_MAX + 2


class Restart:
    """All members make it at once. `steps` is None unless there is a snapshot beyond `start`."""

    def __init__(
        self, comm: Communicator, layout: dict[str, str], size: int, start: Position
    ) -> None:
        self._comm, self._loop = comm, start.loop
        offers = list(self._own_offers(layout, start))[:OFFERS_MAX]
        self._own = {(each.position.steps, each.part): each for each in offers}
        table = np.zeros((1, OFFERS_MAX, 5), np.uint64)
        for row, each in zip(table[0], offers, strict=False):
            row[:] = np.array([each.position.steps, each.part, *each.seeds], np.uint64)
        self._ranks: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._seeds = {}
        for rank, rows in enumerate(comm.all_gather(table).tolist()):
            for steps, part, *seeds in rows:
                if steps:
                    self._ranks[steps, part].append(rank)
                    self._seeds[steps] = tuple(seeds)
        whole = (s for s in self._seeds if all((s, part) in self._ranks for part in range(size)))
        self.steps = max(whole, default=None)
        if self.steps is None:
            log.warning("no whole snapshot is newer than step %d, so that comes next", start.steps)

    def _own_offers(self, layout: dict[str, str], start: Position) -> list[Snapshot]:
        worker = self._comm._worker
        found = () if worker.joined_late else worker.snapshots.to_resume(None)
        offers = [
            each for each in found if each.position.loop == start.loop and each.position > start
        ]
        if offers and (detail := differences(layout, offers[0].layout)):
            worker.distrust_state("the script no longer fits its snapshot")
            raise MismatchError(f"this script differs from the one before the restart: {detail}")
        return offers

    def fill(
        self,
        world: ReplicaWorld,
        state: State | None,
        seeds: Seeds,
        columns: Sequence[Sequence[int]],
        hold: Callable[[int | None], None],
    ) -> None:
        """`columns` has the ranks that could take each position. At least one of each is filled."""
        assert self.steps is not None
        worker, rank = self._comm._worker, self._comm.rank
        position, seeds.shared = Position(self._loop, self.steps), self._seeds[self.steps]
        for part, column in enumerate(columns):
            sources, snapshot = self._ranks[self.steps, part], self._own.get((self.steps, part))
            is_sent = bool(column) and not set(column) & set(sources)
            parties = (sources[0], column[0]) if is_sent else ()
            if snapshot is not None and rank in parties:
                donate(worker, world.child("refill", parties)._group, snapshot, position)
            elif state is not None and rank in column and (snapshot or rank in parties):
                hold(None)
                if snapshot is None:
                    receive(worker, world.child("refill", parties)._group, state, position)
                else:
                    snapshot.fill(state, worker.dispatcher)
                hold(self.steps)
                log.warning(
                    "resuming from the snapshot of position %d after %d steps", part, self.steps
                )
