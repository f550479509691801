"""One worker's way through a job of replicas: as a spare, while it builds, and in a replica.

All workers are members of one communicator and vote on every step. The controller knows only the
job's terms as their common state. Who holds which shards is settled here, before each step.
"""

import logging
import threading
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from elastic_comm.communicator import Communicator
from elastic_comm.errors import CommError, ConfigError, JobEnded, MismatchError, Released
from elastic_comm.membership.lifecycle import Position
from elastic_comm.seeds import Seeds
from elastic_comm.torch.replicas_plan import NOWHERE, Arrangement, Standing, arrange
from elastic_comm.torch.replicas_shards import Shards
from elastic_comm.torch.replicas_world import ReplicaWorld
from elastic_comm.training.checksum import Checksum, Slices
from elastic_comm.training.comparison import Difference, compare
from elastic_comm.training.state import differences
from elastic_comm.training.step import Step
from elastic_comm.training.steps import Loop
from elastic_comm.training.transfer import donate, receive

log = logging.getLogger("elastic_comm")

# A spare does not know the number of steps, so the replicas end the loop with `stop`.
ENDLESS = 1 << 62


class Seat(NamedTuple):
    replica: int
    replicas: tuple[tuple[int, ...], ...]


class _Terms:
    """What the founders train. Every joiner receives it, and compares itself with it."""

    def __init__(self, layout: dict[str, str]) -> None:
        self.layout, self.start = layout, 0

    def state_dict(self) -> dict[str, Any]:
        return {"layout": self.layout, "start": self.start}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.layout, self.start = state["layout"], state["start"]


class Roster:
    def __init__(self, comm: Communicator, size: int, layout: dict[str, str]) -> None:
        self._comm, self._size, self._layout = comm, size, layout
        self._terms, self._checked = _Terms(layout), False
        self._loop: Generator[Step, None, None] | None = None
        self._shards: Shards | None = None
        self._holds = NOWHERE  # The step that this worker's shards are good for.
        self._arranged_for: tuple[int, bytes] | None = None
        self._seat: Seat | None = None
        self.seeds, self._checksum = Seeds(), Checksum()
        self._slices: Slices | None = None  # While it is in a replica that has a twin.
        self._refilled_at = NOWHERE  # The step, unless the states have been compared since.
        self._in_doubt = False  # Slices have differed.
        self._last_step = NOWHERE
        self._voter: threading.Thread | None = None
        self._built = threading.Event()
        self._voters_error: BaseException | None = None
        self.position, self._last_replica, members = NOWHERE, NOWHERE, None
        if not comm.joined_late:
            if comm.size < size:
                raise ConfigError(f"a replica takes {size} workers, but the job has {comm.size}")
            first = comm.rank - comm.rank % size
            if first + size <= comm.size:
                self.position, members = comm.rank - first, tuple(range(first, first + size))
                self._last_replica = first // size
        self.is_founder = members is not None
        self.world = ReplicaWorld(comm, members)

    def await_position(self) -> None:
        """Returns once this worker is needed. A thread then votes for it while it builds."""
        if self.is_founder:
            return
        self._begin_loop(0)
        while self.position == NOWHERE:
            self._sit_out()
        log.info("job %r: building the model for position %d", self._comm.job, self.position)
        self._voter = threading.Thread(target=self._vote_until_built, name="ec-voter", daemon=True)
        self._voter.start()

    def _vote_until_built(self) -> None:
        try:
            while not self._built.is_set():
                self._sit_out()
        except BaseException as error:
            self._voters_error = error

    def _sit_out(self) -> None:
        if (turn := self._next_turn()) is None:
            self._release()
        _vote_idly(turn[0])

    def _release(self) -> NoReturn:
        """So that a worker never goes on to save weights that are not the trained ones."""
        self._comm.close()
        raise Released(f"job {self._comm.job!r} has finished with this worker in no replica")

    def enlist(self, shards: Shards, layout: dict[str, str], start: int) -> None:
        """From here on, this worker may be put in a replica."""
        self._checksum.prepare(shards.state)
        self._built.set()
        if self._voter is not None:
            self._voter.join()  # For the step that it is in, whose waits have deadlines.
        if self._voters_error is not None:
            raise self._voters_error
        self._shards, self._layout, self._checked = shards, self._layout | layout, False
        if self.is_founder:
            self._terms.layout, self._terms.start, self._holds = self._layout, start, start
            self._begin_loop(start)

    def _begin_loop(self, start: int) -> None:
        state = {"replicas": self._terms}
        loop = Loop(self._comm._worker, ENDLESS, state, start, seeds=self.seeds, sharded=True)
        self._loop = cast(Generator[Step, None, None], iter(loop))

    def seated_steps(self) -> Iterator[tuple[Step, Seat]]:
        """The steps in which this worker has a seat. It sits the others out."""
        while (turn := self._next_turn()) is not None:
            step, seat = turn
            if seat is None:
                _vote_idly(step)
                continue
            yield step, seat
            if step._committed:
                self._holds = step.index + 1
        if self._seat is None:
            self._release()

    def close(self) -> None:
        self._built.set()
        if self._loop is not None and not (self._voter and self._voter.is_alive()):
            self._loop.close()

    def _next_turn(self) -> tuple[Step, Seat | None] | None:
        assert self._loop is not None
        for step in self._loop:
            self._check_terms()
            self._last_step = step.index
            try:
                return step, self._take_seat(step.index)
            except CommError:
                self._comm.revoke()
        if self._last_step != NOWHERE:
            index, self._last_step = self._last_step + 1, NOWHERE
            self._compare_at_the_end(index)
        return None

    def _compare_at_the_end(self, index: int) -> None:
        """After a fault nothing is known, and nobody waits for a recovery to find out."""
        difference = None
        try:
            if difference := self._compare(index):
                self._take_seat(index)
        except CommError as error:
            self._comm.revoke()
            if difference or self._in_doubt:
                raise (difference or Difference.unnamed(error)).error() from error

    def _compare(self, index: int) -> Difference | None:
        """Among the workers that hold the same shards. An odd one's are no longer current."""
        comm, shards = self._comm, self._shards
        state = shards.state if shards is not None and self._holds == index else None
        difference = compare(
            comm._worker, comm._usable_group(), state, self._checksum, self.position
        )
        self._refilled_at, self._in_doubt = NOWHERE, False
        if difference is not None and comm.rank in difference.odd:
            self._holds = NOWHERE
        if self._slices is not None:
            self._slices.restart()
        return difference

    def _check_terms(self) -> None:
        if self._checked:
            return
        self._checked, expected = True, self._terms.layout
        if self._shards is None:
            expected = {name: expected[name] for name in self._layout}
        if detail := differences(self._layout, expected):
            self._give_up(MismatchError, f"this worker differs from the others: {detail}")

    def _take_seat(self, index: int) -> Seat | None:
        comm = self._comm
        rows = self._gather_rows(index)
        if self._must_compare(rows) and self._compare(index):
            rows = self._gather_rows(index)
        situation = comm.generation, rows[:, :3].tobytes()
        if situation != self._arranged_for:
            self._arranged_for = self._seat = self._slices = None
            members = comm._usable_group().generation.members
            roster = [
                Standing(member.host, *row)
                for member, row in zip(members, rows[:, :4].tolist(), strict=True)
            ]
            plan = arrange(roster, self._size, first_step=index == self._terms.start)
            self._follow(plan, index)
            self._arranged_for = situation
            if self._shards is not None and self._seat is not None and len(plan.replicas) > 1:
                self._slices = Slices(self._shards.state, self._checksum)
        if self._slices is not None:
            self._slices.begin(comm._usable_group().riders[0])
        return self._seat

    def _gather_rows(self, index: int) -> NDArray[np.int64]:
        """Each worker's standing, its wish for a comparison, and its last slice's checksum."""
        standing = self.position, self._shards is not None, self._holds == index, self._last_replica
        asks = self._in_doubt or NOWHERE < self._refilled_at < index
        checksum = 0 if self._slices is None else self._slices.take() >> 1
        return np.asarray(self._comm.all_gather(np.array([[*standing, asks, checksum]], np.int64)))

    def _must_compare(self, rows: NDArray[np.int64]) -> bool:
        # After a fault, some may have gone a slice further than others.
        if self._arranged_for is not None and self._arranged_for[0] == self._comm.generation:
            found = {(row[0], row[5]) for row in rows.tolist() if row[5]}
            self._in_doubt |= len(found) > len(dict(found))
        return self._in_doubt or bool(rows[:, 4].any())

    def _follow(self, plan: Arrangement, index: int) -> None:
        comm, worker = self._comm, self._comm._worker
        if plan.lost:
            if worker.protocol.leaving:
                raise worker.depart()
            places = ", ".join(map(str, plan.lost))
            self._give_up(
                JobEnded, f"the model is lost: no worker holds position {places} any more"
            )
        self.position = plan.positions[comm.rank]
        if self._shards is None:
            return
        self.world.move(None)
        self._shards.undo_forward()
        for donor, receivers in plan.refills:
            if comm.rank == donor or comm.rank in receivers:
                group = self.world.child("refill", (donor, *receivers))._group
                if comm.rank == donor:
                    donate(worker, group, self._shards.state, Position(0, index))
                    continue
                self._holds = NOWHERE
                receive(worker, group, self._shards.state, Position(0, index))
                self._holds = self._refilled_at = index
        self._last_replica = NOWHERE
        for number, members in enumerate(plan.replicas):
            if comm.rank in members:
                self.world.move(members)
                self._seat, self._last_replica = Seat(number, plan.replicas), number

    def _give_up(self, kind: type[Exception], detail: str) -> NoReturn:
        comm = self._comm
        message = f"job {comm.job!r}, generation {comm.generation}: {detail}"
        comm._worker.abort(detail)
        raise kind(message)


def _vote_idly(step: Step) -> bool:
    with step:
        step.load = 0
    return step.committed
