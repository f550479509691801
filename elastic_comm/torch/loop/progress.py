"""Follows one loop of `Elastic` or `Replicas` between its steps, and saves checkpoints of it."""

import functools
import logging
import os
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import xxhash

from elastic_comm.api.communicator import Communicator
from elastic_comm.api.integration import (
    Bindings,
    Integration,
    Loop,
    Position,
    ReservedStripes,
    SaveHooks,
    SaveStatus,
    Step,
    has_committed,
    was_applied,
)
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.seeds import Use
from elastic_comm.torch.checkpoint.file import CheckpointStep, Description
from elastic_comm.torch.checkpoint.saver import Saver
from elastic_comm.torch.data.loader import BaseLoader
from elastic_comm.torch.data.schedule import Schedule
from elastic_comm.torch.guard.guard import Guard
from elastic_comm.torch.loop.even import EvenShares
from elastic_comm.torch.loop.training_state import TrainingState
from elastic_comm.torch.loop.unlisted import Unlisted
from elastic_comm.torch.model.hyperparameters import hyperparameters, report_overridden

log = logging.getLogger("elastic_comm")


class _WrappedStep(Protocol):
    index: int
    _step: Step


AnyStep = TypeVar("AnyStep", bound=_WrappedStep)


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
        loader: BaseLoader,
        device: Any,
        saver: Saver | None,
        start: int,
        bindings: Bindings,
    ) -> None:
        self.comm, self.state, self.schedule, self.loader = comm, state, schedule, loader
        self.start, self.device, self._saver = start, device, saver
        self._integration, self._bindings = Integration(comm), bindings
        self._can_restart, self.unlisted = True, Unlisted(state, bindings)
        self.guard, self.even = Guard(comm, device), EvenShares(comm, schedule, loader)

    def attach(self, loop: Loop, is_writer: Callable[[], bool]) -> None:
        """Tells the loop how to watch, snapshot and save the state.

        `is_writer` says whether it is the first of all that hold the same.
        """
        loop.watch(self._bindings)
        loop.roles = self.state.roles()
        if self._saver:
            loop.checkpoint = self._saver.spec
            loop.save = functools.partial(_save_unfinished, self.comm, self._saver)
            directory = xxhash.xxh3_64_intdigest(os.fsencode(self._saver.checkpoints.directory))
            loop.saving.hooks = SaveHooks(
                functools.partial(self._save_status, is_writer),
                self._save_stripes,
                functools.partial(self._save_at_once, is_writer),
                directory,
            )

    def seed(self, use: Use, step: int = 0, number: int = 0) -> None:
        self.schedule.seed_generators(self.device, use, step, number)

    def prepare(self, step: Step, group: Callable[[], Any], rank: int, size: int) -> bool:
        """Finds an attempt's batches with the ranks of `group()`. False if that has used it up."""
        if self.schedule.has_run_out:
            with step:
                step.discard()
            step.stop()
            return False
        try:
            self.schedule.prepare(step.index, group(), rank, size)
        except Exception:
            with step:  # It counts as the step's error, and a fault has the step redone.
                raise
            return False
        return True

    def follow(
        self, steps: Generator[AnyStep, None, None], ending: Callable[[], Ending | None]
    ) -> Iterator[AnyStep]:
        try:
            yield from self._checked(steps)
            self.end(ending())
        except GeneratorExit:
            steps.close()
            if self._saver:
                self._integration.mark_incomplete("it left its loop before the last checkpoint")
            raise
        except Exception as error:  # Also after the last step, and also if it is caught.
            self._integration.mark_incomplete(f"its loop raised {type(error).__name__}")
            raise
        finally:
            steps.close()

    def _checked(self, steps: Iterator[AnyStep]) -> Iterator[AnyStep]:
        state, own, is_first = self.state, hyperparameters(self.state.objects), True
        state.note_structure()
        generation = self.comm.generation
        for step in steps:
            generation = self._accept_hooks_of_change(generation)
            if is_first and not step._step.rehearsal:
                report_overridden(own, state.objects, "the job")
                self._check_schedulers()
                is_first = False
            self.seed(Use.BEFORE, step.index)
            scheduler_steps = state.scheduler_steps()
            yield step
            is_applied = was_applied(step._step)
            generation = self._accept_hooks_of_change(generation)
            try:
                if is_applied:
                    state.check_update()
                    self.unlisted.refuse_trained_strangers()
                    self._check_schedulers()
                elif not (has_committed(step._step) or step._step.rehearsal):
                    state.check_discarded(scheduler_steps)
                state.hooks.check()
            except Exception:
                self._integration.invalidate_state("its loop changed what no snapshot holds")
                raise
            if is_applied and self._can_restart and (name := self.unlisted.find()):
                self._rule_out_restart(f"`{name}` is not in `state`, and would begin anew")

    def _accept_hooks_of_change(self, last: int) -> int:
        """Those that `on_change` callbacks have set, if the generation is no longer `last`."""
        if (generation := self.comm.generation) != last:
            self.state.hooks.accept()
        return generation

    def _check_schedulers(self) -> None:
        if not self.state.has_unlisted_scheduler():
            return
        if self._saver:
            self.state.refuse_moved_rates()
        if self._can_restart:
            self._rule_out_restart("a scheduler is not in `state`, and would begin anew")

    def _rule_out_restart(self, reason: str) -> None:
        self._can_restart = False
        self._integration.forbid_restart(reason)

    def _require_finite(self, steps: int) -> None:
        try:
            self.state.finite.require(steps)
        except FloatingPointError:
            self._integration.invalidate_state("training has diverged")
            raise

    def _save_status(self, is_writer: Callable[[], bool], steps: int) -> SaveStatus:
        assert self._saver is not None
        place, generation = CheckpointStep(self.schedule.loop, steps), self.comm.generation
        return self._saver.checkpoints.save_status(place, generation, leads=is_writer())

    def begin_interval(self, steps: int, generation: int | None = None) -> None:
        if self._saver is not None:
            place = CheckpointStep(self.schedule.loop, steps)
            self._saver.checkpoints.begin_interval(place, generation)

    def go_back(self, steps: int) -> None:
        """Training goes on from an earlier step."""
        if self._saver is not None:
            self._saver.checkpoints.go_back(CheckpointStep(self.schedule.loop, steps))

    def _save_stripes(self, position: Position, stripes: ReservedStripes | None) -> None:
        assert self._saver is not None
        steps, generation = position.steps, self.comm.generation
        self.begin_interval(steps, generation)
        if stripes is not None:
            self._saver.spec["frozen"] = self.state.paths_of_frozen()
            self._saver.save_stripes(steps, self.schedule.seeds.shared, generation, stripes)

    def _save_at_once(
        self, is_writer: Callable[[], bool], position: Position, has_state: bool
    ) -> None:
        assert self._saver is not None
        self.begin_interval(position.steps, self.comm.generation)
        if has_state:
            self._require_finite(position.steps)
        if is_writer():
            self._save(
                self._saver.describe(position.steps, self.schedule.seeds.shared), copies=True
            )

    def _save(self, description: Description, *, copies: bool = False) -> None:
        assert self._saver is not None
        frozen = self._saver.spec["frozen"] = self.state.paths_of_frozen()
        group, flatten = str(self.comm.generation), self.state.state.flatten
        self._saver.checkpoints.save(description, group, flatten, frozen, copies=copies)

    def end(self, ending: Ending | None) -> None:
        if ending is None or ending.steps <= self.start:
            return
        self._require_finite(ending.steps)
        if self._saver is None:
            return
        checkpoints = self._saver.checkpoints
        timeout, seeds = self._integration.config.timeout, self.schedule.seeds.shared
        if checkpoints.wait(timeout) and ending.is_writer:
            stopped = ending.stopped and not self.schedule.has_run_out
            self._save(self._saver.describe(ending.steps, seeds, stopped=stopped))
        _note(self._integration, checkpoints.problem_after(timeout) if ending.is_writer else None)


def _save_unfinished(comm: Communicator, saver: Saver, snapshot: Snapshot) -> None:
    # Rank 0 may have died in this very save, so the others choose a writer among themselves.
    integration, group = Integration(comm), f"{comm.generation} {comm.rank == 0} unfinished"
    _note(integration, saver.save(snapshot, group, integration.config.timeout))


def _note(integration: Integration, problem: Exception | None) -> None:
    integration.set_checkpoint_error(problem)
    if problem is not None:
        log.error("%s", problem)
