"""One worker's way through a job of replicas: as a spare, while it builds, and in a replica.

All workers are members of one communicator and vote on every step. The controller knows only the
job's terms as their common state. Who holds which shards is settled here, before each step.
"""

import logging
import math
import threading
from collections.abc import Callable, Generator, Iterator
from enum import IntEnum
from typing import Any, NamedTuple, NoReturn, cast

import numpy as np
from numpy.typing import NDArray

from elastic_comm.api.collectives import Collectives
from elastic_comm.api.communicator import Communicator
from elastic_comm.errors import CommError, ConfigError, JobEnded, MismatchError, Released
from elastic_comm.state.checksum import Checksum, Slices
from elastic_comm.state.entries import differences
from elastic_comm.state.seeds import Seeds, Use, draw_seeds, key_for, seed_generators, torch_gpu
from elastic_comm.torch.checkpoint.writer import Readiness
from elastic_comm.torch.loop.progress import Ending, Progress
from elastic_comm.torch.replicas.persistence import Keeper
from elastic_comm.torch.replicas.plan import NOWHERE, Arrangement, Standing, arrange
from elastic_comm.torch.replicas.restart import Restart
from elastic_comm.torch.replicas.shards import Shards
from elastic_comm.torch.replicas.world import ReplicaWorld
from elastic_comm.training.attempt import Attempt
from elastic_comm.training.comparison import compare
from elastic_comm.training.loop import Loop
from elastic_comm.training.rebinding import Bindings
from elastic_comm.training.step import Step
from elastic_comm.training.transfer import donate, receive

log = logging.getLogger("elastic_comm")

# A spare does not know the number of steps, so the replicas end the loop with `stop`.
ENDLESS = 1 << 62
_DUE = int(Readiness.DUE)
_NO_RETRY = (
    "comm.retry() needs every member, and until the loop of Replicas has ended some may be spares; "
    "use replicas.evaluate()"
)

Rows = NDArray[np.int64]


class _Column(IntEnum):
    """What each member tells the others before a step. The first four make a `Standing`."""

    POSITION = 0
    READY = 1
    CURRENT = 2
    REPLICA = 3
    COMPARES = 4  # It asks for a comparison.
    CHECKSUM = 5  # Of its last slice.
    READINESS = 6  # For a checkpoint.
    EVALUATES = 7
    RESTARTED = 8


class Seat(NamedTuple):
    replica: int
    replicas: tuple[tuple[int, ...], ...]


# It gets the workers that have called `evaluate`, of which those with a seat compute.
Work = Callable[[Attempt, Seat | None, Collectives], Any]


class _Terms:
    """What the founders train. Every joiner receives it, and compares itself with it."""

    def __init__(self, layout: dict[str, str]) -> None:
        self.layout, self.start = layout, 0
        self.is_done = False  # The checkpoint that they have resumed from leaves no step to do.

    def state_dict(self) -> dict[str, Any]:
        return {"layout": self.layout, "start": self.start, "is_done": self.is_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.layout, self.start, self.is_done = state["layout"], state["start"], state["is_done"]


class Roster:
    def __init__(self, comm: Communicator, size: int, layout: dict[str, str]) -> None:
        self._comm, self._size, self._layout = comm, size, layout
        self._terms, self._checked = _Terms(layout), False
        self._loop: Loop
        self._steps: Generator[Step, None, None] | None = None
        self._shards: Shards | None = None
        self._progress: Progress | None = None
        self._keeper: Keeper | None = None
        self._holds: int | None = None  # The step that this worker's shards are good for.
        self._is_updating = False  # For that step, so they are not whole yet.
        self._evaluates = self._is_over = False
        self._callers: list[int] = []  # The ranks that evaluate in this turn.
        self._arranged_for: tuple[int, bytes] | None = None
        self._arranged_in = 0  # The last generation in which every position was held.
        self.seat: Seat | None = None
        self.seeds, self._checksum = Seeds(), Checksum()
        self._slices: Slices | None = None  # While it is in a replica that has a twin.
        self._refilled_at = NOWHERE  # The step, unless the states have been compared since.
        self._in_doubt = False  # Slices have differed.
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
        comm._worker.why_no_retry = _NO_RETRY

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
        if (step := self._next_turn()) is None:
            self._release()
        _vote_idly(step)

    def _release(self) -> NoReturn:
        """So that a worker never goes on to save weights that are not the trained ones."""
        self._comm.close()
        raise Released(f"job {self._comm.job!r} has finished with this worker in no replica")

    def enlist(
        self, shards: Shards, progress: Progress, bindings: Bindings, layout: dict[str, str]
    ) -> None:
        """From here on, this worker may be put in a replica."""
        self._checksum.prepare(shards.state)
        self._built.set()
        if self._voter is not None:
            self._voter.join()  # For the step that it is in, whose waits have deadlines.
        if self._voters_error is not None:
            raise self._voters_error
        self._shards, self._layout, self._checked = shards, self._layout | layout, False
        self._progress = progress
        self._keeper = Keeper(progress, self.seeds, self._layout, self.position)
        if self.is_founder:
            terms = self._terms
            terms.layout, terms.start = self._layout, progress.start
            terms.is_done = progress.start >= progress.schedule.count
            self._begin_loop(progress.start)
            self._hold(progress.start)
            progress.begin_interval(progress.start)
        self._loop.bindings = bindings

    @property
    def is_enlisted(self) -> bool:
        return self._shards is not None

    def _begin_loop(self, start: int) -> None:
        worker, state = self._comm._worker, {"replicas": self._terms}
        self._loop = Loop(worker, ENDLESS, state, start, seeds=self.seeds, sharded=True)
        self._loop.on_closing = self._close_loop
        self._steps = cast(Generator[Step, None, None], iter(self._loop))

    def _hold(self, steps: int | None) -> None:
        self._holds = steps
        if self._keeper is not None:
            whole_at = None if steps is None else self._loop.position._replace(steps=steps)
            is_whole = not (self._is_updating or self._in_doubt)
            self._keeper.unfinished.whole_at = whole_at if is_whole else None

    def begin_update(self) -> None:
        self._is_updating = True
        self._hold(self._loop.position.steps)

    def ending(self) -> Ending:
        """The first replica saves. The last step of all ends the loop with `stop` too."""
        assert self._progress is not None and self.seat is not None
        steps = self._loop.position.steps
        return Ending(steps, self.seat.replica == 0, steps < self._progress.schedule.count)

    def seated_steps(self) -> Iterator[tuple[Step, Seat]]:
        """The steps in which this worker has a seat. It sits the others out."""
        while (step := self._next_turn()) is not None:
            if self.seat is None or not self._loop.stride:
                _vote_idly(step)
                continue
            yield step, self.seat
            self._is_updating = False
            self._hold(self._holds)
        self._comm._worker.unfinished = None
        if self.seat is None:
            self._release()

    def evaluate(self, work: Work) -> Any:
        """Within the loop it is a turn that stands for no step, on which idle workers vote too."""
        seeds, self._evaluates = draw_seeds(), True
        try:
            while (step := self._next_turn()) is not None:
                if self._comm.rank not in self._callers:
                    _vote_idly(step)  # It was removed meanwhile, and the job has gone on.
                    return math.nan
                with step:
                    result = self._work(work, step)
                if step.committed:
                    return result
            if self._is_updating and self._keeper is not None:
                self._comm._worker.unfinished = self._keeper.unfinished  # Nothing is saved yet.
            return self._comm.retry(lambda attempt: self._work_after_the_loop(work, attempt))
        finally:
            self._evaluates = False
            # So that no later number depends on how many the attempts have drawn.
            seed_generators(seeds, key_for(0, 0, Use.END, 0), torch_gpu())

    def _work(self, work: Work, attempt: Attempt) -> Any:
        return work(attempt, self.seat, self.world.child("evaluation", self._callers))

    def _work_after_the_loop(self, work: Work, attempt: Attempt) -> Any:
        self._arrange(self._gather_rows())
        return self._work(work, attempt)

    def close(self) -> None:
        self._built.set()
        self._comm._worker.why_no_retry = ""
        if self._steps is not None and not (self._voter and self._voter.is_alive()):
            self._steps.close()
            self._loop.forget_callbacks()

    def _next_turn(self) -> Step | None:
        """It has found this worker's seat for that step, and has set what a commit stands for."""
        assert self._steps is not None
        for step in self._steps:
            try:
                if self._prepare(step):
                    return step
            except CommError:
                self._comm.revoke()
        self._is_over, self._comm._worker.why_no_retry = True, ""
        return None

    def _prepare(self, step: Step) -> bool:
        """False where a restart has used the step up."""
        self._check_terms()
        rows = self._gather_rows()
        if rows[:, _Column.RESTARTED].any() and self._resume(step, rows):
            return False
        must_compare = self._must_compare(rows)
        if rows[:, _Column.EVALUATES].any():  # The script may have more of its update to make.
            self._arrange(rows)
            self._loop.stride = 0
            return True
        saves = np.bitwise_or.reduce(rows[:, _Column.READINESS]) == _DUE
        self._arrange(self._compare(rows) if must_compare or saves else rows)
        self._loop.stride = 0 if self._terms.is_done else 1
        if self._terms.is_done:
            step.stop()
        elif self._progress is not None and self._keeper is not None:
            if saves:
                self._progress.begin_interval(step.index)
            if saves and self.seat is not None:
                self._progress.save_between_steps(self._loop.position, writes=not self.seat.replica)
            elif self.seat is not None:
                self._keeper.take_snapshot(self._loop.position)
        if self._slices is not None:
            self._slices.begin(self._comm._usable_group().piggyback[0])
        return True

    def _resume(self, step: Step, rows: Rows) -> bool:
        """A commit then takes every member to the snapshot's step at once."""
        restart = Restart(self._comm, self._terms.layout, self._size, self._loop.position)
        if restart.steps is not None:
            ready = np.where(rows[:, _Column.READY], rows[:, _Column.POSITION], NOWHERE)
            columns = [np.flatnonzero(ready == part).tolist() for part in range(self._size)]
            state = None if self._shards is None else self._shards.state
            self._loop.stride = restart.steps - step.index
            self.world.forget()
            with step:
                restart.fill(self.world, state, self.seeds, columns, self._hold)
        if restart.steps is None or step.committed:
            self._comm._worker.snapshots.end_restart()
        return restart.steps is not None

    def _close_loop(self) -> None:
        self._check_terms()
        self._arrange(self._compare(self._gather_rows()))

    def _compare(self, rows: Rows) -> Rows:
        """Among the workers that hold the same shards. An odd one's are no longer current."""
        comm, shards, group = self._comm, self._shards, self._comm._usable_group()
        state = shards.state if shards is not None and rows[comm.rank, _Column.CURRENT] else None
        difference = compare(comm._worker, group, state, self._checksum, self.position)
        self._refilled_at, self._in_doubt = NOWHERE, False
        if self._slices is not None:
            self._slices.restart()
        is_odd = difference is not None and comm.rank in difference.odd
        self._hold(None if is_odd else self._holds)
        if is_odd:
            comm._worker.snapshots.withdraw()
        if difference is not None:
            return self._gather_rows()
        self._loop.end_probation(group, np.flatnonzero(rows[:, _Column.CURRENT]).tolist())
        return rows

    def _check_terms(self) -> None:
        if self._checked:
            return
        self._checked, expected = True, self._terms.layout
        if self._shards is None:
            expected = {name: expected[name] for name in self._layout}
        if detail := differences(self._layout, expected):
            self._give_up(MismatchError, f"this worker differs from the others: {detail}")

    def _gather_rows(self) -> Rows:
        worker, index = self._comm._worker, self._loop.position.steps
        is_current = self._holds == index
        # A refill would come in the midst of the script's update.
        is_ready = self._shards is not None and (is_current or not self._evaluates)
        row = (
            *(self.position, is_ready, is_current, self._last_replica),
            self._in_doubt or NOWHERE < self._refilled_at < index,
            0 if self._slices is None else self._slices.take() >> 1,
            self._progress.readiness(index) if self._progress and is_current else 0,
            self._evaluates and is_current,
            worker.lifecycle.restarted and not worker.joined_late,
        )
        return np.asarray(self._comm.all_gather(np.array([row], np.int64)))

    def _must_compare(self, rows: Rows) -> bool:
        # After a fault, some may have gone a slice further than others.
        if self._arranged_for is not None and self._arranged_for[0] == self._comm.generation:
            pairs = zip(
                *(rows[:, c].tolist() for c in (_Column.POSITION, _Column.CHECKSUM)), strict=True
            )
            found = {pair for pair in pairs if pair[1]}
            if len(found) > len(dict(found)):
                self._in_doubt = True
                self._hold(self._holds)
        return self._in_doubt or bool(rows[:, _Column.COMPARES].any())

    def _arrange(self, rows: Rows) -> None:
        """In an evaluation only its callers take seats, since no other worker has the metric."""
        comm, standings = self._comm, rows[:, : _Column.COMPARES].copy()
        self._callers = np.flatnonzero(rows[:, _Column.EVALUATES]).tolist()
        if self._callers:
            standings[:, _Column.READY] = rows[:, _Column.EVALUATES]
        situation = comm.generation, standings[:, : _Column.REPLICA].tobytes()
        if situation == self._arranged_for:
            return
        self._arranged_for = self.seat = self._slices = None
        plan = self._plan(standings)
        if plan.lost and self._callers and not self._plan(rows[:, : _Column.COMPARES]).lost:
            if comm.rank in self._callers:
                comm.revoke()
                raise RuntimeError("every worker must call evaluate(), after the same step")
        elif plan.lost:
            self._end_without(plan.lost)
        self._follow(plan)
        self._arranged_for, self._arranged_in = situation, comm.generation
        if self._shards is not None and self.seat is not None and len(plan.replicas) > 1:
            self._slices = Slices(self._shards.state, self._checksum)
        if self._keeper is not None and not self._is_over:
            self._keeper.assign(comm.rank, plan.replicas)

    def _plan(self, standings: Rows) -> Arrangement:
        members = self._comm._usable_group().generation.members
        rows = zip(members, standings.tolist(), strict=True)
        is_first = self._loop.position.steps == self._terms.start and not self._callers
        return arrange([Standing(m.host, *row) for m, row in rows], self._size, first_step=is_first)

    def _end_without(self, lost: tuple[int, ...]) -> NoReturn:
        worker = self._comm._worker
        if worker.voting.leaving:
            raise worker.depart()
        detail = f"the model is lost: no worker holds position {', '.join(map(str, lost))} any more"
        if self._keeper is not None:
            self._keeper.save_for_lost_peers(self._arranged_in, detail)
        self._give_up(JobEnded, detail)

    def _follow(self, plan: Arrangement) -> None:
        rank = self._comm.rank
        self.position = plan.positions[rank]
        if self._shards is None:
            return
        self.world.move(None)
        self._shards.undo_forward()
        for donor, receivers in plan.refills:
            if rank == donor or rank in receivers:
                self._refill(self._shards, donor, receivers)
        self._last_replica = NOWHERE
        for number, members in enumerate(plan.replicas):
            if rank in members:
                self.world.move(members)
                self.seat, self._last_replica = Seat(number, plan.replicas), number

    def _refill(self, shards: Shards, donor: int, receivers: tuple[int, ...]) -> None:
        worker, position = self._comm._worker, self._loop.position
        group = self.world.child("refill", (donor, *receivers))._group
        if self._comm.rank != donor:
            self._hold(None)
            receive(worker, group, shards.state, position)
            self._hold(position.steps)
            self._refilled_at = position.steps
            return
        try:
            donate(worker, group, shards.state, position)
        except CommError:
            raise
        except Exception as problem:
            if not group.generation.newcomers.issuperset(receivers):
                raise
            worker.dismiss_newcomers(f"cannot send its state: {problem!r}")
            raise group.error("steps()") from problem

    def _give_up(self, kind: type[Exception], detail: str) -> NoReturn:
        comm = self._comm
        message = f"job {comm.job!r}, generation {comm.generation}: {detail}"
        comm._worker.abort(detail)
        raise kind(message)


def _vote_idly(step: Step) -> bool:
    with step:
        step.load = 0
    return step.committed
