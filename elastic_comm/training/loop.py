"""The training loop: steps that commit everywhere or nowhere."""

import logging
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from elastic_comm.backend.group import Group
from elastic_comm.errors import CommError, Evicted
from elastic_comm.membership.lifecycle import Position
from elastic_comm.runtime.voting import Flag
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.snapshots.stripes import Roles
from elastic_comm.state.seeds import Seeds, Use, key_for, seed_generators, torch_gpu
from elastic_comm.training import rehearsal
from elastic_comm.training.loop_state import LoopState
from elastic_comm.training.rebinding import Bindings
from elastic_comm.training.regrouping import SWAPPED, Regrouper
from elastic_comm.training.saving import Saving
from elastic_comm.training.sigterm import deferring_sigterm
from elastic_comm.training.step import Step

log = logging.getLogger("elastic_comm")

# As plain integers, which cost a step less than enum arithmetic would.
_JOIN, _LEAVE, _STOP, _NO = int(Flag.JOIN), int(Flag.LEAVE), int(Flag.STOP), int(Flag.NO)
_COMPARE, _HALT, _DEFER = int(Flag.COMPARE), int(Flag.HALT), int(Flag.DEFER)
_STAY, _SAVE = int(Flag.STAY), int(Flag.SAVE)
_ODD = 0x9E3779B97F4A7C15  # A multiplier that spreads small numbers over all bits.


class Loop:
    """Iterate over it once. Its public attributes are hooks, to be set before that.

    Given `seeds`, it only keeps them alike on all members. Its caller then sets the generators,
    undoes a discarded step, and checks that the weights are finite.
    """

    _SHARDED = False

    def __init__(
        self,
        worker: Worker,
        count: int,
        state: Mapping[str, Any],
        start: int = 0,
        *,
        seeds: Seeds | None = None,
    ) -> None:
        try:
            count = operator.index(count)
        except TypeError:
            raise TypeError(f"count must be an integer, not {type(count).__name__}") from None
        if count < 0:
            raise ValueError(f"count must be 0 or more, not {count}")
        self._worker, self._agent, self._voting = worker, worker.agent, worker.voting
        self._sets_generators = seeds is None
        self._state = LoopState(
            worker, count, state, start, seeds or worker.seeds, sharded=self._SHARDED
        )
        self._regrouper = Regrouper(worker, self._state)
        # Asked at each vote: should the whole state be compared once this step is applied?
        self.wants_comparison: Callable[[], bool] = bool
        # Its `hooks` have the loop save checkpoints between its steps.
        self.saving = Saving(worker, self._state)
        # Called on all members before the loop's last vote, and again after a fault.
        self.on_closing: Callable[[], None] = lambda: None
        # Writes a checkpoint and waits for it, when no other worker may have the state.
        self.save: Callable[[Snapshot], None] | None = None
        # Plain JSON that each snapshot carries, so that a process with no script can save it.
        self.checkpoint: Any = None
        self.roles: Roles | None = None  # Which of the state's arrays change when.
        self.rehearses = False  # Whether a joiner first gets an attempt that it makes alone.
        # Whether its steps can leave joiners without a share, and have the state sent beside them.
        self.spares_joiners = False
        self.stride = 1  # The steps that a commit stands for. All members must set the same.
        self.may_leave = True  # Whether a wish to leave counts at the next vote.
        self._metrics, self._snapshots = self._agent.metrics, worker.snapshots
        self._transfer = self._state.synchroniser.beside_step
        self._step: Step | None = None  # While the user has it.

    @property
    def position(self) -> Position:
        return self._state.position

    @property
    def stopped(self) -> bool:
        """Whether `step.stop()` has ended the loop, on any member."""
        return self._state.stopped

    def watch(self, bindings: Bindings) -> None:
        """Has the loop notice when the script binds a variable of the state anew."""
        self._state.bindings = bindings

    def __iter__(self) -> Iterator[Step]:
        worker, lifecycle = self._worker, self._agent.lifecycle
        worker.ready.wait()
        if lifecycle.in_steps or worker.in_retry:
            raise RuntimeError("steps() cannot be called inside another steps() loop or a retry()")
        self._begin()
        worker.enter_loop(self._state.position)
        exhausted = complete = False
        try:
            with deferring_sigterm(worker):
                yield from self._steps()
            exhausted = complete = True
            worker.skipped_loops = worker.is_joining
        except GeneratorExit:
            # After the last step, as with `zip`, nothing is left undone.
            complete = self._state.is_over and bool(
                self._step and self._step._committed and self._step._read
            )
            raise
        finally:
            self._transfer.finish()
            worker.leave_loop(self._state.position, complete=complete)
            # After a discarded step, others may be waiting for the verdict on their vote.
            step = self._step
            quiet = step._committed or not step._entered if step else exhausted
            self._voting.stop_recovering(withdraw=quiet)
            # Each refers to this loop, and so to its state.
            self._step = self._state.last_error = None
            self.saving.drop()
            self._snapshots.end_loop()
            if complete and not self._stays_unfinished(exhausted=exhausted):
                worker.unfinished = None
            elif not complete and worker.unfinished is not None:
                worker.unfinished.leave_loop()

    def _stays_unfinished(self, *, exhausted: bool) -> bool:
        """Closed in its last step, which may have raised, it has had no last checkpoint."""
        return not exhausted and self._state.unfinished.save is not None

    def _begin(self) -> None:
        worker, state = self._worker, self._state
        state.position = Position(worker.loops_begun, state.position.steps)
        worker.loops_begun += 1
        self._agent.activity.follow(worker)
        self._snapshots.claim(sharded=state.sharded)
        self._transfer.roles = self.roles if self.spares_joiners else None
        if not state.sharded:
            worker.unfinished, state.unfinished.save = state.unfinished, self.save
            layout, checkpoint = state.layout, self.checkpoint
            self._snapshots.follow(
                state.entries, state.seeds, layout, checkpoint=checkpoint, roles=self.roles
            )

    def forget_callbacks(self) -> None:
        """They refer to the loop, and the cycle would keep the state's memory."""
        self.wants_comparison, self.save, self.saving.hooks = bool, None, None
        self.on_closing = lambda: None

    def halt(self) -> None:
        """No further step commits."""
        self._state.synchroniser.halting = True

    def note_error(self, error: BaseException) -> None:
        self._state.last_error = error

    def _steps(self) -> Iterator[Step]:
        metrics, meter, recorder = self._metrics, self._metrics.meter, self._agent.engine.recorder
        state, saving, committed_in, attempts = self._state, self.saving, None, 0
        if self._sets_generators:
            state.seeds.read_each()
            state.note_finite()
        if self._agent.config.controller:
            state.prepare()
        if self.rehearses and state.has_steps_left:
            yield from rehearsal.before_admission(self._worker, *state.position)
        while (group := self._regrouper.regroup()) is not None:
            if state.is_over:
                if self._close(group):
                    break
                continue
            if state.synchroniser.halting:
                self._vote_to_halt(group)
                continue
            recorder.begin_step()
            if group is not committed_in:
                meter.restart(group)
            step = Step(self, self._worker, group, state.position.steps)
            step._idle = self._transfer.idle
            if saving.planned_in is group:
                state.check_bindings()
                saving.begin(group, state.entries if group.size > 1 else None)
            elif self._snapshots.wanted and not (state.sharded or state.may_differ):
                self._snapshots.take(state.position, state.check_bindings)
            if group.size > 1:
                state.slices.begin(group.piggyback[0])
            # Anew for each attempt, since its very numbers may have been why the last one failed.
            self.seed(Use.BEFORE, step.index, attempts << 32 | group.rank)
            self._step, self._worker.step_open = step, True
            yield step
            self._step, self._worker.step_open = None, False
            seconds = recorder.end_step(group.generation.number, step.index, step._committed)
            committed_in, attempts = (group, 0) if step._committed else (None, attempts + 1)
            self._check_use(step)
            if not step._committed:
                saving.drop()
                self._snapshots.finish()
                if self._sets_generators and group.size > 1:
                    state.check_discarded()
                if not state.stopped:
                    meter.lost["discarded"] += seconds
                    if not step._is_trial or group.is_stopped():
                        metrics.discarded_steps.inc()
                        state.count_failure(group)
                continue
            metrics.step_seconds.observe(seconds)
            meter.committed += seconds
            state.discards.count = 0
            self._worker.note_caught_errors()
            if state.bindings.is_due():
                state.check_bindings()
            is_due, saves = state.flags & _COMPARE or group.checksums_differ, False
            if (state.flags & _SAVE or saving.open) and not state.is_over:
                saves = saving.after_step(group, is_wanted=bool(state.flags & _SAVE))
            if (is_due or saves) and not state.is_over and state.compare(group) and saves:
                saving.save_at_once()
        if self._sets_generators:
            # The script's own, so that ranks which it seeded differently differ again.
            key = key_for(0, state.position.loop, Use.END, 0)
            seed_generators(state.seeds.own, key, torch_gpu())

    def _vote_to_halt(self, group: Group) -> None:
        """Others may be in the next step. If this costs a generation, they hear of it there."""
        native = group.generation.native
        native.set_discarding(True)
        try:
            if self._vote_between_steps(group, _NO | _HALT):
                self._state.stop_before_step()
        finally:
            native.set_discarding(False)

    def _close(self, group: Group) -> bool:
        """So the members end the loop as one group, whose rank 0 is alive and has the state."""
        if self._state.compare(group, is_last=True):
            if self._sets_generators:
                self._state.require_finite()
            try:
                self.on_closing()
            except CommError as error:
                self._state.note_fault(group, error)
            else:
                return self._vote_between_steps(group, 0)
        self._state.count_failure(group)
        return False

    def _vote_between_steps(self, group: Group, flags: int) -> bool:
        group.checksum = 0
        try:
            self._worker.dispatcher.drain(group)
            if self._voting.commit(group, flags, self._state.position) is not None:
                return True
        except Evicted:
            return False
        except CommError as error:
            if not group.generation.native.stopped:
                raise
            self._state.last_error = error
        self._state.count_failure(group)
        return False

    def seed(self, use: Use, step: int, number: int = 0) -> None:
        if self._sets_generators:
            # With cold caches `key_for` would add a third to this call.
            key = (((self._state.position.loop << 8 | use) * _ODD + step) * _ODD + number) * _ODD
            seed_generators(self._state.seeds.shared, (key ^ key >> 64) % (1 << 64), torch_gpu())

    def vote(self, group: Group, flags: int, load: float) -> bool:
        state, voting = self._state, self._voting
        position = Position(state.position.loop, state.position.steps + self.stride)
        self._transfer.finish()
        try:
            self._worker.dispatcher.drain(group)
        except CommError as error:
            state.last_error = error
            return False
        self._snapshots.finish()
        self.saving.finish()
        leaving, generation = voting.leaving and self.may_leave, group.generation
        swapping = self._agent.leave_in == generation.number and self.may_leave and not leaving
        self._metrics.meter.before_vote(group)
        flags |= (_LEAVE if leaving or swapping else _STAY) | _JOIN * voting.joiners_wait()
        if self.wants_comparison() or state.is_unproven:
            flags |= _COMPARE
        flags |= _DEFER * self._snapshots.defers() | _SAVE * self.saving.is_wanted(position.steps)
        group.checksum = state.slices.take()
        try:
            combined = voting.commit(group, flags, state.position if flags & _NO else position)
        except Evicted:
            return False
        if combined is None:
            state.last_error = group.error(may_block=False)
            return False
        # After a fault the spare may be needed for another rank's place.
        if swapping and generation.fault() is None:
            log.warning("%s: %s", generation.context(), SWAPPED)
            leaving = voting.leaving = self._regrouper.swapped = True
        state.flags, self._regrouper.said_leave = combined, leaving
        generation.change_is_due |= bool(combined & (_JOIN | _LEAVE))
        if combined & _HALT:
            state.stop_before_step()
            return False
        state.may_differ |= group.checksums_differ
        if combined & _NO:
            state.last_error = None
            return False
        state.unfinished.whole_at, self._snapshots.wanted = None, not combined & _DEFER
        if combined & _STOP:
            state.stopped = state.synchroniser.halting = True
        self._worker.set_position(position)
        # A joiner that has had no share has yet to show what its script computes.
        state.position, state.stepped_in = position, None if self._transfer.idle else group
        self._transfer.note_commit()
        self._metrics.meter.after_commit(group, load)
        self.seed(Use.AFTER, position.steps - 1)
        return True

    def _check_use(self, step: Step) -> None:
        generation = step._group.generation
        if step._committed and not step._read:
            problem = (
                f"step {step.index} committed, but the loop went on without reading "
                "step.committed, so this rank may not have applied it"
            )
            self._worker.set_holder(False)
        elif not step._ended and not generation.native.stopped:
            problem = f"the loop went on without running step {step.index} in `with step`"
        else:
            return
        generation.revoke_because("skipped a part of its step")
        raise RuntimeError(problem)
