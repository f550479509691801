"""Follows one loop of `Elastic` or `Replicas` between its steps, and saves checkpoints of it."""

import logging
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from elastic_comm.communicator import Communicator
from elastic_comm.errors import JobEnded, Released, Timeout
from elastic_comm.seeds import Use
from elastic_comm.torch.checkpoint_file import Description, Place
from elastic_comm.torch.checkpoints import Checkpoints, Readiness
from elastic_comm.torch.hyperparameters import hyperparameters, report_overridden
from elastic_comm.torch.loader import Loader
from elastic_comm.torch.schedule import Schedule
from elastic_comm.torch.training_state import TrainingState

if TYPE_CHECKING:
    from elastic_comm.torch.batch_step import BatchStep

log = logging.getLogger("elastic_comm")

# They end a loop, but leave its state whole.
ENDINGS = (Released, JobEnded, Timeout)
_IDLE = Readiness(0)

AnyStep = TypeVar("AnyStep", bound="BatchStep")


class Holding(NamedTuple):
    """What a worker knows of its whole and current state."""

    steps: int
    is_writer: bool  # Of all that hold the same, it is the one that saves.
    in_doubt: bool  # It may differ from theirs.
    stopped: bool


class Progress:
    """A checkpoint is saved only once the members' states have proved equal, and finite.

    After a fault that ends the loop there is nobody to compare with, and a survivor's state counts.
    """

    def __init__(
        self,
        comm: Communicator,
        state: TrainingState,
        schedule: Schedule,
        loader: Loader,
        device: Any,
        checkpoints: Checkpoints | None,
        description: Description,
        start: int | None,
    ) -> None:
        self.comm, self.state, self.schedule, self.loader = comm, state, schedule, loader
        self.start = start  # If it has resumed.
        self._worker, self._device = comm._worker, device
        self._checkpoints, self._description = checkpoints, description
        self._holding: Callable[[], Holding | None] = lambda: None
        self._began = False
        self._step_is_open = False  # If the loop ends so, the writer may be the reason.

    def seed(self, use: Use, step: int = 0, number: int = 0) -> None:
        self.schedule.seed_generators(self._device, use, step, number)

    def follow(
        self, steps: Generator[AnyStep, None, None], holding: Callable[[], Holding | None]
    ) -> Iterator[AnyStep]:
        self._holding = holding
        try:
            yield from self._checked(steps)
            self.end()
        except ENDINGS:
            self.end()
            raise
        except GeneratorExit:
            steps.close()
            if self._checkpoints:
                self._worker.fall_short("it left its loop before the last checkpoint")
            raise
        except Exception as error:  # Also after the last step, and also if it is caught.
            self._worker.fall_short(f"its loop raised {type(error).__name__}")
            raise
        finally:
            steps.close()
            self._holding = lambda: None  # It would keep the state's memory, through a cycle.

    def _checked(self, steps: Iterator[AnyStep]) -> Iterator[AnyStep]:
        state, own = self.state, hyperparameters(self.state.objects)
        state.note_structure()
        for step in steps:
            if not self._began:
                report_overridden(own, state.objects, "the job")
                self._refuse_unlisted_scheduler()
            self._began = self._step_is_open = True
            self.seed(Use.BEFORE, step.index)
            yield step
            if step._step._committed and step._step._read:
                state.check_update()
                self._refuse_unlisted_scheduler()
                self._step_is_open = False

    def _refuse_unlisted_scheduler(self) -> None:
        if self._checkpoints:
            self.state.refuse_unlisted_scheduler()

    def readiness(self, steps: int) -> Readiness:
        """For a checkpoint after that many steps."""
        if self._checkpoints is None:
            return _IDLE
        return self._checkpoints.readiness(Place(self.schedule.loop, steps))

    def begin_interval(self, steps: int) -> None:
        if self._checkpoints is not None:
            self._checkpoints.begin_interval(Place(self.schedule.loop, steps))

    def save_between_steps(self, steps: int, *, writes: bool) -> None:
        """For all members, once their states have proved equal."""
        if self._checkpoints is None or (held := self._holding()) is None:
            return
        self.state.finite.require(steps)
        if writes:
            self._save(self._checkpoints, held)

    def end(self) -> None:
        """A leaver cannot know that it is the last, but each group that ends has a writer."""
        worker, checkpoints, held = self._worker, self._checkpoints, self._holding()
        if not (self._began and held and held.steps > 0):
            return
        self.state.finite.require(held.steps)
        if checkpoints is None:
            return
        patience = worker.agent.config.timeout
        faulted = worker.group is not None and worker.group.generation.fault() is not None
        if not (held.is_writer or self._step_is_open or faulted):
            checkpoints.wait(patience)
            worker.unsaved = None
        elif held.in_doubt:
            worker.unsaved = RuntimeError("no checkpoint was saved, since members' states differed")
        else:
            if checkpoints.wait(patience):
                self._save(checkpoints, held)
            worker.unsaved = checkpoints.problem_after(patience)
        if worker.unsaved is not None:
            log.error("%s", worker.unsaved)

    def _save(self, checkpoints: Checkpoints, held: Holding) -> None:
        # The writer may have died in this very save, so the others choose one among themselves.
        group = f"{self.comm.generation} {held.is_writer}"
        description = self._description.copy()
        description["steps"], description["stopped"] = held.steps, held.stopped
        description["seeds"] = list(self.schedule.seeds.shared)
        checkpoints.save(self.state.state.flatten, description, group)
