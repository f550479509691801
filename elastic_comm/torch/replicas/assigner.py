"""Which shards this worker holds, whether they are current, and in which replica it computes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from elastic_comm.api.communicator import Communicator
from elastic_comm.api.integration import Integration, ShardedLoop
from elastic_comm.errors import ConfigError, JobEnded
from elastic_comm.state.checksum import Checksum, Slices
from elastic_comm.torch.replicas.plan import NOWHERE, Arrangement, ShardStatus, arrange
from elastic_comm.torch.replicas.rows import Column, Rows, ranks_with
from elastic_comm.torch.replicas.shards import Shards
from elastic_comm.torch.replicas.world import ReplicaWorld


class Assignment(NamedTuple):
    replica: int
    replicas: tuple[tuple[int, ...], ...]


class Assigner:
    """All members come to the same arrangement, from the rows that they gather before a step."""

    loop: ShardedLoop  # Set before the first step.

    def __init__(self, comm: Communicator, size: int) -> None:
        self._comm, self._integration, self.size = comm, Integration(comm), size
        self.shards: Shards | None = None  # Once this worker has built its model.
        self._holds: int | None = None  # The step that this worker's shards are good for.
        self._is_updating = False  # For that step, so they are not whole yet.
        self.callers: list[int] = []  # The ranks that evaluate in this turn.
        self._arranged_for: tuple[int, bytes] | None = None
        self._arranged_in = 0  # The last generation in which every position was held.
        self.assignment: Assignment | None = None
        self.positions: tuple[int, ...] = ()  # Of all members. Empty until they have met.
        self.on_positions: Callable[[], None] = lambda: None
        self.furthest = 0  # The most steps that the job has had behind it.
        self.checksum = Checksum()
        self._slices: Slices | None = None  # While it is in a replica that has a twin.
        self._refilled_at = NOWHERE  # The step, until a later one's states have been compared.
        self._may_differ = False  # Slices have differed.
        self.position, self._last_replica, members = NOWHERE, NOWHERE, None
        if not comm.joined_late:
            if comm.size < size:
                raise ConfigError(f"a replica takes {size} workers, but the job has {comm.size}")
            first = comm.rank - comm.rank % size
            if first + size <= comm.size:
                self.position, members = comm.rank - first, tuple(range(first, first + size))
                self._last_replica = first // size
        self.is_initial_member = members is not None
        self.world = ReplicaWorld(comm, size, members)

    @property
    def is_current(self) -> bool:
        """Whether this worker's shards are those of the coming step."""
        return self._holds == self.loop.position.steps

    def hold(self, steps: int | None) -> None:
        self._holds = steps
        self.loop.set_shard_steps(None if self._is_updating or self._may_differ else steps)

    def note_filled(self, steps: int) -> None:
        self.hold(steps)
        self._refilled_at = steps

    def begin_update(self) -> None:
        self._is_updating = True
        self.hold(self.loop.position.steps)

    def end_update(self) -> None:
        self._is_updating = False
        self.hold(self._holds)

    def begin_slice(self) -> None:
        """Of the checksum that the next row carries."""
        if self._slices is not None:
            self._slices.begin(self.loop.step_seconds)

    def gather_rows(self, save_status: int, *, evaluates: bool, wants_vote: bool) -> Rows:
        """Collective. `save_status` is for a checkpoint."""
        loop, index, is_current = self.loop, self.loop.position.steps, self.is_current
        # A refill would come in the midst of the script's update.
        is_ready = self.shards is not None and (is_current or not evaluates)
        row = (
            *(self.position, is_ready, is_current, self._last_replica),
            self._may_differ or NOWHERE < self._refilled_at < index,
            0 if self._slices is None else self._slices.take() >> 1,
            save_status,
            evaluates and is_current,
            wants_vote or loop.joiners_wait,
            loop.shard_snapshots.is_restarted,
            loop.wants_to_leave,
            loop.stop_at,
            max(self.furthest, index),
            self._refilled_at >= index,
            *loop.shard_snapshots.status(),
        )
        rows = np.asarray(self._comm.all_gather(np.array([row], np.int64)))
        loop.stop_at = int(rows[:, Column.STOP_AT].min())
        self.furthest = int(rows[:, Column.FURTHEST].max())
        return rows

    def lost(self, rows: Rows) -> list[int]:
        """The positions whose current shards none of these members holds."""
        held = set(rows[rows[:, Column.CURRENT] > 0, Column.POSITION].tolist())
        return [position for position in range(self.size) if position not in held]

    def stand_by(self, rows: Rows) -> None:
        """While no replica can form. Spares take the vacant positions."""
        self._take_positions(self._plan(rows[:, : Column.COMPARES], NOWHERE))
        if self.assignment is not None and self.shards is not None:
            self.shards.undo_forward()
        if self.shards is not None:
            self.world.break_up()
        self._arranged_for = self.assignment = self._slices = None
        self.callers = []

    def compare(self, rows: Rows) -> bool:
        """Whether all that hold the same shards agree. An odd one's are no longer current."""
        rank, shards, current = self._comm.rank, self.shards, rows[:, Column.CURRENT]
        state = shards.state if shards is not None and current[rank] else None
        tried = np.flatnonzero(current > rows[:, Column.UNTRIED]).tolist()
        odd = self.loop.compare_shards(state, self.position, self.checksum, tried)
        self._may_differ = False
        if not rows[rank, Column.UNTRIED]:
            self._refilled_at = NOWHERE
        if self._slices is not None:
            self._slices.restart()
        self.hold(None if rank in odd else self._holds)
        return not odd

    def must_compare(self, rows: Rows) -> bool:
        # After a fault, some may have gone a slice further than others.
        if self._arranged_for is not None and self._arranged_for[0] == self._comm.generation:
            pairs = zip(
                *(rows[:, c].tolist() for c in (Column.POSITION, Column.CHECKSUM)), strict=True
            )
            found = {pair for pair in pairs if pair[1]}
            if len(found) > len(dict(found)):
                self._may_differ = True
                self.hold(self._holds)
        return self._may_differ or bool(rows[:, Column.COMPARES].any())

    def arrange(self, rows: Rows, first_step: int, *, takes_snapshots: bool) -> None:
        """In an evaluation only its callers form replicas, since no other has the metric."""
        comm, statuses = self._comm, rows[:, : Column.COMPARES].copy()
        self.callers = ranks_with(rows, Column.EVALUATES)
        if self.callers:
            statuses[:, Column.READY] = rows[:, Column.EVALUATES]
        situation = comm.generation, statuses[:, : Column.REPLICA].tobytes()
        if situation == self._arranged_for:
            return
        self._arranged_for = self.assignment = self._slices = None
        plan = self._plan(statuses, first_step)
        everybody = rows[:, : Column.COMPARES]
        if plan.lost and self.callers and not self._plan(everybody, first_step).lost:
            if comm.rank in self.callers:
                comm.revoke()
                raise RuntimeError("every worker must call evaluate(), after the same step")
        elif plan.lost:
            self.end_without(plan.lost)
        self._follow(plan)
        self._arranged_for, self._arranged_in = situation, comm.generation
        if self.shards is not None and self.assignment is not None and len(plan.replicas) > 1:
            self._slices = Slices(self.shards.state, self.checksum)
        if takes_snapshots and plan.replicas:
            has_shard = self.shards is not None
            self.loop.shard_snapshots.arrange(plan.replicas, first_step, has_shard=has_shard)

    def _plan(self, statuses: Rows, first_step: int) -> Arrangement:
        rows = zip(self._integration.hosts, statuses.tolist(), strict=True)
        is_first = self.loop.position.steps == first_step and not self.callers
        return arrange(
            [ShardStatus(host, *row) for host, row in rows], self.size, first_step=is_first
        )

    def end_without(self, lost: Sequence[int], clause: str = "") -> NoReturn:
        self._integration.leave_if_asked()
        detail = f"the model is lost: no worker holds position {', '.join(map(str, lost))} any more"
        self.loop.save_for_lost_peers(self._arranged_in, detail + clause)
        give_up(self._comm, JobEnded, detail + clause)

    def _take_positions(self, plan: Arrangement) -> None:
        self.position, self.positions = plan.positions[self._comm.rank], plan.positions
        self.on_positions()

    def _follow(self, plan: Arrangement) -> None:
        rank = self._comm.rank
        self._take_positions(plan)
        if self.shards is None:
            return
        self.world.move(None)
        self.shards.undo_forward()
        for donors, receivers in plan.refills:
            if rank in donors or rank in receivers:
                self._refill(self.shards, donors, receivers)
        self._last_replica = NOWHERE
        for number, members in enumerate(plan.replicas):
            if rank in members:
                self.world.move(members)
                self.assignment, self._last_replica = Assignment(number, plan.replicas), number

    def _refill(self, shards: Shards, donors: tuple[int, ...], receivers: tuple[int, ...]) -> None:
        position, child = self.loop.position, self.world.child("refill", (*donors, *receivers))
        if self._comm.rank in donors:
            self._integration.send_state(child, shards.state, position, len(donors))
            return
        self.hold(None)
        self._integration.receive_state(child, shards.state, position, len(donors))
        self.note_filled(position.steps)


def give_up(comm: Communicator, kind: type[Exception], detail: str) -> NoReturn:
    message = f"job {comm.job!r}, generation {comm.generation}: {detail}"
    Integration(comm).abort(detail)
    raise kind(message)
