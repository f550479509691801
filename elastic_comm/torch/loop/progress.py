"""Follows one loop of `Elastic` or `Replicas` between its steps, and saves checkpoints of it."""

import functools
import logging
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from elastic_comm.api.communicator import Communicator
from elastic_comm.membership import launcher_note
from elastic_comm.membership.lifecycle import Position
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.seeds import Use
from elastic_comm.torch.checkpoint.file import Place
from elastic_comm.torch.checkpoint.saver import Saver
from elastic_comm.torch.checkpoint.writer import Readiness
from elastic_comm.torch.data.loader import Loader
from elastic_comm.torch.data.schedule import Schedule
from elastic_comm.torch.loop.training_state import TrainingState
from elastic_comm.torch.loop.unlisted import Unlisted
from elastic_comm.torch.model.hyperparameters import hyperparameters, report_overridden
from elastic_comm.training.rebinding import Bindings

if TYPE_CHECKING:
    from elastic_comm.torch.loop.batch_step import BatchStep

log = logging.getLogger("elastic_comm")

_IDLE = Readiness(0)

AnyStep = TypeVar("AnyStep", bound="BatchStep")


class Ending(NamedTuple):
    """Of a loop that is complete, for a worker that has its state."""

    steps: int
    is_writer: bool  # Of all that hold the same, it is the one that saves.
    stopped: bool


class Progress:
    """Within a loop and at its end, it saves only states that have proved equal, and finite."""

    def __init__(
        self,
        comm: Communicator,
        state: TrainingState,
        schedule: Schedule,
        loader: Loader,
        device: Any,
        saver: Saver | None,
        start: int,
        bindings: Bindings,
    ) -> None:
        self.comm, self.state, self.schedule, self.loader = comm, state, schedule, loader
        self.start, self._worker, self._device, self._saver = start, comm._worker, device, saver
        self._can_restart, self._unlisted = True, Unlisted(state, bindings)
        # These two are as a `Loop` takes them.
        self.checkpoint = saver.terms if saver else None
        self.save_unfinished = (
            functools.partial(_save_unfinished, comm._worker, saver) if saver else None
        )

    def seed(self, use: Use, step: int = 0, number: int = 0) -> None:
        self.schedule.seed_generators(self._device, use, step, number)

    def follow(
        self, steps: Generator[AnyStep, None, None], ending: Callable[[], Ending | None]
    ) -> Iterator[AnyStep]:
        worker = self._worker
        try:
            yield from self._checked(steps)
            self.end(ending())
        except GeneratorExit:
            unfinished = worker.unfinished
            steps.close()
            if self._saver:
                worker.unfinished = unfinished  # The last step's body may have raised, too.
                worker.fall_short("it left its loop before the last checkpoint")
            raise
        except Exception as error:  # Also after the last step, and also if it is caught.
            worker.fall_short(f"its loop raised {type(error).__name__}")
            raise
        finally:
            steps.close()

    def _checked(self, steps: Iterator[AnyStep]) -> Iterator[AnyStep]:
        state, own, is_first = self.state, hyperparameters(self.state.objects), True
        state.note_structure()
        for step in steps:
            if is_first:
                report_overridden(own, state.objects, "the job")
                self._check_schedulers()
            is_first = False
            self.seed(Use.BEFORE, step.index)
            yield step
            if step._step._committed and step._step._read:
                try:
                    state.check_update()
                    self._check_schedulers()
                except Exception:
                    self._worker.distrust_state("its loop changed what no snapshot holds")
                    raise
                if self._can_restart and (name := self._unlisted.find()):
                    self._rule_out_restart(f"`{name}` is not in `state`, and would begin anew")

    def _check_schedulers(self) -> None:
        if not self.state.has_unlisted_scheduler():
            return
        if self._saver:
            self.state.refuse_moved_rates()
        if self._can_restart:
            self._rule_out_restart("a scheduler is not in `state`, and would begin anew")

    def _rule_out_restart(self, reason: str) -> None:
        self._can_restart = False
        self._worker.snapshots.withdraw()
        self._worker.snapshots.turn_off(reason)
        launcher_note.forbid_restart(reason)

    def _require_finite(self, steps: int) -> None:
        try:
            self.state.finite.require(steps)
        except FloatingPointError:
            self._worker.distrust_state("training has diverged")
            raise

    def readiness(self, steps: int) -> Readiness:
        """For a checkpoint after that many steps."""
        if self._saver is None:
            return _IDLE
        return self._saver.checkpoints.readiness(Place(self.schedule.loop, steps))

    def begin_interval(self, steps: int) -> None:
        if self._saver is not None:
            self._saver.checkpoints.begin_interval(Place(self.schedule.loop, steps))

    def save_between_steps(self, position: Position, *, writes: bool) -> None:
        """For all members, once their states have proved equal."""
        if self._saver is None:
            return
        self._require_finite(position.steps)
        if writes:
            description = self._saver.describe(position.steps, self.schedule.seeds.shared)
            borrow = functools.partial(self._worker.snapshots.borrow, position)
            group = str(self.comm.generation)
            self._saver.checkpoints.save(description, group, self.state.state.flatten, borrow)

    def end(self, ending: Ending | None) -> None:
        if ending is None or ending.steps <= self.start:
            return
        self._require_finite(ending.steps)
        if self._saver is None:
            return
        worker, checkpoints = self._worker, self._saver.checkpoints
        patience, seeds = worker.agent.config.timeout, self.schedule.seeds.shared
        if checkpoints.wait(patience) and ending.is_writer:
            description = self._saver.describe(ending.steps, seeds, stopped=ending.stopped)
            checkpoints.save(description, str(self.comm.generation), self.state.state.flatten)
        _note(worker, checkpoints.problem_after(patience) if ending.is_writer else None)


def _save_unfinished(worker: Worker, saver: Saver, snapshot: Snapshot) -> None:
    # Rank 0 may have died in this very save, so the others choose a writer among themselves.
    group = f"{worker.generation} {worker.place.rank == 0} unfinished"
    _note(worker, saver.save(snapshot, group, worker.agent.config.timeout))


def _note(worker: Worker, problem: Exception | None) -> None:
    worker.unsaved = problem
    if problem is not None:
        log.error("%s", problem)
