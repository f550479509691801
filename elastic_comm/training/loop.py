"""The training loop: steps that commit everywhere or nowhere, and recovery between them."""

import contextlib
import itertools
import logging
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

from elastic_comm.backend.group import Group
from elastic_comm.errors import CommError, Evicted, Timeout
from elastic_comm.membership.lifecycle import End, Position
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.runtime.voting import Flag
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.checksum import Checksum, Slices
from elastic_comm.state.entries import State
from elastic_comm.state.seeds import Seeds, Use, key_for, seed_generators, torch_gpu
from elastic_comm.training.attempt import Discards, refuse_to_fail_in_turn
from elastic_comm.training.comparison import Difference, NewcomerDiffers, compare
from elastic_comm.training.rebinding import Bindings
from elastic_comm.training.sigterm import deferring_sigterm
from elastic_comm.training.step import Step
from elastic_comm.training.synchroniser import Outcome, Synchroniser
from elastic_comm.training.unfinished import Unfinished

log = logging.getLogger("elastic_comm")

# As plain integers, which cost a step less than enum arithmetic would.
_JOIN, _LEAVE, _STOP, _NO = int(Flag.JOIN), int(Flag.LEAVE), int(Flag.STOP), int(Flag.NO)
_COMPARE, _HALT, _DEFER = int(Flag.COMPARE), int(Flag.HALT), int(Flag.DEFER)
_STAY = int(Flag.STAY)
_ODD = 0x9E3779B97F4A7C15  # A multiplier that spreads small numbers over all bits.
_SWAPPED = "this worker is a straggler, and makes room for a spare"


class Loop:
    """Given `seeds`, it only keeps them alike on all members, and its caller sets generators.

    If `sharded`, most of the training state lies outside `state`. The caller then takes and resumes
    snapshots, sets `worker.unfinished`, and ends a joiner's probation.
    """

    def __init__(
        self,
        worker: Worker,
        count: int,
        state: Mapping[str, Any],
        start: int = 0,
        *,
        seeds: Seeds | None = None,
        sharded: bool = False,
    ) -> None:
        try:
            self._count = operator.index(count)
        except TypeError:
            raise TypeError(f"count must be an integer, not {type(count).__name__}") from None
        if self._count < 0:
            raise ValueError(f"count must be 0 or more, not {count}")
        self.worker, self._agent, self._voting = worker, worker.agent, worker.voting
        self._state, self.bindings = State(state), Bindings({})
        self._seeds, self._sets_generators = seeds or worker.seeds, seeds is None
        self._synchroniser = Synchroniser(worker, self._state, self._count, self._seeds)
        self._sharded, self._synchroniser.resumes = sharded, not sharded
        self._checksum = Checksum()
        self._slices = Slices(self._state, self._checksum)
        self.in_doubt = False  # States may differ, and have not been compared since.
        # Asked at each vote: should the whole state be compared once this step is applied?
        self.wants_comparison: Callable[[], bool] = bool
        # Called on all members between two steps, when their whole states have proved equal.
        self.on_equal: Callable[[], None] = lambda: None
        # Called on all members before the loop's last vote, and again after a fault.
        self.on_closing: Callable[[], None] = lambda: None
        # Writes a checkpoint and waits for it, when no other worker may have the state.
        self.save: Callable[[Snapshot], None] | None = None
        self.checkpoint: Any = None  # These two are as `Snapshots.follow` takes them.
        self.changing: Callable[[], frozenset[int]] = frozenset
        self.stride = 1  # The steps that a commit stands for. All members must set the same.
        self.stopped = False  # All members know, or hear it in the next generation.
        self._metrics, self._snapshots = self._agent.metrics, worker.snapshots
        self._position = Position(0, start)
        self._synchronised: Group | None = None
        self._flags = 0  # Of the last vote that passed.
        self._discards, self._layout = Discards(worker), self._synchroniser.layout()
        self._unfinished = Unfinished(worker, self._state, self._seeds, self._layout)
        self._said_leave = self._swapped = False
        self._step: Step | None = None  # While the user has it.
        self.last_error: BaseException | None = None

    @property
    def position(self) -> Position:
        return self._position

    def __iter__(self) -> Iterator[Step]:
        worker, lifecycle = self.worker, self._agent.lifecycle
        worker.ready.wait()
        if lifecycle.in_steps or worker.in_retry:
            raise RuntimeError("steps() cannot be called inside another steps() loop or a retry()")
        self._begin()
        lifecycle.in_steps, exhausted, complete = True, False, False
        if not worker.is_joining:
            lifecycle.position = self._position
            self._agent.publish()
        try:
            with deferring_sigterm(worker):
                yield from self._steps()
            exhausted = complete = True
            worker.skipped_loops = worker.is_joining
        except GeneratorExit:
            # After the last step, as with `zip`, nothing is left undone.
            complete = self._is_over and bool(
                self._step and self._step._committed and self._step._read
            )
            raise
        finally:
            worker.end_loop(self._position, complete=complete)
            lifecycle.in_steps = worker.step_open = False
            # After a discarded step, others may be waiting for the verdict on their vote.
            step = self._step
            quiet = step._committed or not step._entered if step else exhausted
            self._voting.stop_recovering(withdraw=quiet)
            self._step = self.last_error = None  # Each refers to this loop, and so to its state.
            self._snapshots.end_loop()
            if complete:
                worker.unfinished = None
            elif worker.unfinished is not None:
                worker.unfinished.leave_loop()

    def _begin(self) -> None:
        worker = self.worker
        self._position = Position(worker.loops_begun, self._position.steps)
        worker.loops_begun += 1
        self._agent.activity.follow(worker)
        self._snapshots.claim()
        if not self._sharded:
            worker.unfinished, self._unfinished.save = self._unfinished, self.save
            layout, checkpoint = self._layout, self.checkpoint
            self._snapshots.follow(
                self._state, self._seeds, layout, checkpoint=checkpoint, changing=self.changing
            )

    def forget_callbacks(self) -> None:
        """They refer to the loop, and the cycle would keep the state's memory."""
        self.wants_comparison, self.save = bool, None
        self.on_equal = self.on_closing = lambda: None

    def halt(self) -> None:
        """No further step commits."""
        self._synchroniser.halting = True

    @property
    def _is_over(self) -> bool:
        return self._synchroniser.settled and (self.stopped or self._position.steps >= self._count)

    def _steps(self) -> Iterator[Step]:
        metrics, meter, recorder = self._metrics, self._metrics.meter, self._agent.engine.recorder
        committed_in, attempts = None, 0
        if self._sets_generators:
            self._seeds.read_each()
        if self.worker.place.size > 1:
            self._checksum.prepare(self._state)
        while (group := self._regroup()) is not None:
            if self._is_over:
                if self._close(group):
                    break
                continue
            if self._synchroniser.halting:
                self._vote_to_halt(group)
                continue
            recorder.begin_step()
            if group is not committed_in:
                meter.restart(group)
            step = Step(self, group, self._position.steps)
            if self._snapshots.wanted and not (self._sharded or self.in_doubt):
                self._snapshots.take(self._position, self._check_bindings)
            if group.size > 1:
                self._slices.begin(group.piggyback[0])
            # Anew for each attempt, since its very numbers may have been why the last one failed.
            self.seed(Use.BEFORE, step.index, attempts << 32 | group.rank)
            self._step, self.worker.step_open = step, True
            yield step
            self._step, self.worker.step_open = None, False
            seconds = recorder.end_step(group.generation.number, step.index, step._committed)
            committed_in, attempts = (group, 0) if step._committed else (None, attempts + 1)
            self._check_use(step)
            if not step._committed:
                self._snapshots.finish()
                if not self.stopped:
                    metrics.discarded_steps.inc()
                    meter.lost["discarded"] += seconds
                    self._count_failure(group)
                continue
            metrics.step_seconds.observe(seconds)
            meter.committed += seconds
            self._discards.count = 0
            self.worker.note_caught_errors()
            if self.bindings.is_due():
                self._check_bindings()
            is_due = self._flags & _COMPARE or group.checksums_differ
            if is_due and not self._is_over and self._compare(group):
                self.on_equal()
        if self._sets_generators:
            # The script's own, so that ranks which it seeded differently differ again.
            key = key_for(0, self._position.loop, Use.END, 0)
            seed_generators(self._seeds.own, key, torch_gpu())

    def _vote_to_halt(self, group: Group) -> None:
        """Others may be in the next step. If this costs a generation, they hear of it there."""
        native = group.generation.native
        native.set_discarding(True)
        try:
            if self._vote_between_steps(group, _NO | _HALT):
                self._stop_before_step()
        finally:
            native.set_discarding(False)

    def _stop_before_step(self) -> None:
        self.stopped = self._synchroniser.halting = True
        self._snapshots.withdraw(self._position)  # A restart from there would miss the stop.

    def _close(self, group: Group) -> bool:
        """So the members end the loop as one group, whose rank 0 is alive and has the state."""
        if self._compare(group, is_last=True):
            try:
                self.on_closing()
            except CommError as error:
                group.generation.revoke_because(f"raised {type(error).__name__} between steps")
                self.last_error = error
            else:
                return self._vote_between_steps(group, 0)
        self._count_failure(group)
        return False

    def _vote_between_steps(self, group: Group, flags: int) -> bool:
        group.checksum = 0
        try:
            self.worker.dispatcher.drain(group)
            if self._voting.commit(group, flags, self._position) is not None:
                return True
        except Evicted:
            return False
        except CommError as error:
            if not group.generation.native.stopped:
                raise
            self.last_error = error
        self._count_failure(group)
        return False

    def _check_bindings(self) -> None:
        try:
            self.bindings.check()
        except RuntimeError:
            self.worker.distrust_state("its state was out of date")
            raise

    def seed(self, use: Use, step: int, number: int = 0) -> None:
        if self._sets_generators:
            # With cold caches `key_for` would add a third to this call.
            key = (((self._position.loop << 8 | use) * _ODD + step) * _ODD + number) * _ODD
            seed_generators(self._seeds.shared, (key ^ key >> 64) % (1 << 64), torch_gpu())

    def _compare(self, group: Group, *, is_last: bool = False) -> bool:
        """Whether all members have the same state now. After a fault that is not known."""
        self._check_bindings()
        difference = None
        try:
            if group.size > 1:
                difference = compare(self.worker, group, self._state, self._checksum)
            self.in_doubt = self._synchroniser.received = False
            if difference is not None:
                self.in_doubt = group.rank in difference.odd
                self._synchroniser.settled = not self.in_doubt
                self._synchroniser.run(group, self._position)
                self.in_doubt = False
            if not self._sharded:
                self.end_probation(group)
        except CommError as error:
            group.generation.revoke_because(f"raised {type(error).__name__} between steps")
            self.last_error = error
            self.in_doubt &= not isinstance(error, NewcomerDiffers)
            if is_last and (difference is not None or self.in_doubt):
                self.worker.distrust_state("the members' states differed")
                raise (difference or Difference.unnamed(error)).error() from error
            return False
        if difference is not None or group.checksums_differ:
            self._slices.restart()
        return True

    def end_probation(self, group: Group, of_ranks: Iterable[int] | None = None) -> None:
        """For all members at once, when the states of these ranks or of all have proved equal."""
        proven = set(range(group.size) if of_ranks is None else of_ranks)
        self._agent.lifecycle.on_probation &= group.rank not in proven
        if newcomers := group.generation.newcomers:
            others = self._synchroniser.other_scripts if group is self._synchronised else newcomers
            self.worker.note_newcomers(group.generation, [*(newcomers - proven), *others])

    def vote(self, group: Group, flags: int, load: float) -> bool:
        voting = self._voting
        position = Position(self._position.loop, self._position.steps + self.stride)
        try:
            self.worker.dispatcher.drain(group)
        except CommError as error:
            self.last_error = error
            return False
        self._snapshots.finish()
        leaving, generation = voting.leaving, group.generation
        swapping = self._metrics.reporter.leave_in == generation.number and not leaving
        self._metrics.meter.before_vote(group)
        flags |= (_LEAVE if leaving or swapping else _STAY) | _JOIN * voting.joiners_wait()
        if self.wants_comparison() or self.in_doubt or self._synchroniser.received:
            flags |= _COMPARE
        flags |= _DEFER * self._snapshots.defers()
        group.checksum = self._slices.take()
        try:
            combined = voting.commit(group, flags, self._position if flags & _NO else position)
        except Evicted:
            return False
        if combined is None:
            self.last_error = group.error(may_block=False)
            return False
        # After a fault the spare may be needed for another rank's place.
        if swapping and generation.fault() is None:
            log.warning("%s: %s", generation.context(), _SWAPPED)
            leaving = voting.leaving = self._swapped = True
        self._flags, self._said_leave = combined, leaving
        generation.change_is_due |= bool(combined & (_JOIN | _LEAVE))
        if combined & _HALT:
            self._stop_before_step()
            return False
        self.in_doubt |= group.checksums_differ
        if combined & _NO:
            self.last_error = None
            return False
        self._unfinished.whole_at, self._snapshots.wanted = None, not combined & _DEFER
        if combined & _STOP:
            self.stopped = self._synchroniser.halting = True
        self._position = self._agent.lifecycle.position = position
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
            self.worker.set_holder(False)
        elif not step._ended and not generation.native.stopped:
            problem = f"the loop went on without running step {step.index} in `with step`"
        else:
            return
        generation.revoke_because("skipped a part of its step")
        raise RuntimeError(problem)

    def _count_failure(self, group: Group) -> None:
        paused = self._discards.add(group, f"step {self._position.steps}", self.last_error)
        self._metrics.meter.lost["regroup"] += paused * (self._synchronised is not None)

    def _regroup(self) -> Group | None:
        """Returns a sound group that has one state, or None if the job is past this loop."""
        worker = self.worker
        while True:
            settled = self._synchroniser.settled
            has_state = settled or (self._position.loop and not worker.is_joining)
            is_sound = has_state and not (self.in_doubt or worker.missed_work)
            self._unfinished.whole_at = self._position if is_sound else None
            group = worker.group
            sound = group is not None and not group.generation.native.stopped
            if sound and group is self._synchronised:
                assert group is not None
                if not group.generation.change_is_due or self._is_over:
                    return group
            # One that has stopped the loop stays to tell the others.
            may_leave = (self._said_leave and not self._synchroniser.halting) or not settled
            if self._voting.leaving and may_leave and not self._is_over:
                self._depart(after_vote=sound and group is self._synchronised)
            if worker.is_joining and self._position.loop < self._furthest_loop():
                return None
            try:
                if intent := self._change_needed(group):
                    with self._losing_time("regroup"):
                        self._advance(intent)
                    continue
            except Evicted:
                if not worker.rejoin_if_removed():
                    raise
                self._synchroniser.settled = self._synchroniser.halting = self.stopped = False
                self._snapshots.release()
                continue
            assert group is not None
            with self._losing_time("state"):
                if not self._synchronise(group):
                    return None

    def _depart(self, *, after_vote: bool) -> NoReturn:
        if after_vote and self._flags & _STAY and not self._sharded:
            # There is no need to ask who else has the state. During that wait the others would
            # drop their links to this worker, which would take that for their deaths and say so.
            self.worker.unfinished = None
        if self._swapped:
            self.worker.close(End.LEFT, _SWAPPED)
        raise self.worker.depart()

    def _advance(self, intent: pb.Report.Intent) -> None:
        """Below `min_size` it waits as a spare does: while the controller has the job running."""
        for turn in itertools.count():
            try:
                self.worker.advance(intent)
                return
            except Timeout as waited:
                if not self._voting.awaits_replacements():
                    raise
                log.warning("%s; keeping the state, and waiting on", waited)
            if not turn and self.worker.unfinished is not None:
                self.worker.unfinished.save_now()

    @contextlib.contextmanager
    def _losing_time(self, phase: str) -> Iterator[None]:
        """A spare's wait for its first step is no loss to the job."""
        began, has_trained = time.monotonic(), self._synchronised is not None
        try:
            yield
        finally:
            self._metrics.meter.lost[phase] += has_trained * (time.monotonic() - began)

    def _furthest_loop(self) -> int:
        return max(self._agent.lifecycle.view.loop, self._agent.lifecycle.position.loop)

    def _change_needed(self, group: Group | None) -> pb.Report.Intent:
        if error := self._agent.exit_error():
            raise error
        if group is None:
            return pb.Report.GROW
        if self._voting.open_vote is not None and group.generation.native.stopped:
            self._resolve_open_vote(group)
        generation = group.generation
        if self.worker.must_shrink(generation):
            return pb.Report.SHRINK
        if not self._is_over and (
            generation.change_is_due or generation.size < generation.min_size
        ):
            return pb.Report.GROW
        return pb.Report.NONE

    def _resolve_open_vote(self, group: Group) -> None:
        """An exception cut a vote short. If that step committed, this rank has missed it."""
        self._voting.advance(group.generation, pb.Report.SHRINK)
        assert self._voting.open_vote is not None
        was_step = self._voting.open_vote.vote.position > self._position
        combined = self._voting.verdict()
        if was_step and combined is not None and not combined & _NO:
            self._synchroniser.settled = False
            self.worker.set_holder(False)

    def _synchronise(self, group: Group) -> bool:
        """False if the job is past this loop."""
        self._voting.recover_by_itself(group.generation)
        self._check_bindings()
        self._slices.restart()
        try:
            outcome, position = self._synchroniser.run(group, self._position)
            self._agent.lifecycle.position = position
            if outcome is Outcome.BEHIND:
                return False
            self._stand_at(position)
            if self._synchroniser.halting:
                self._stop_before_step()  # Some members may have seen the vote, and others not.
            self.worker.catch_up(group)
            refuse_to_fail_in_turn(self.worker)
            if not self._sharded:
                self._snapshots.assign(group.rank, range(group.size))
            if not group.generation.change_is_due:
                self.worker.announce()
        except CommError as error:
            if (filled_at := self._synchroniser.filled_at) is not None:
                self._stand_at(filled_at)
            group.generation.revoke_because(f"raised {type(error).__name__} between steps")
            self.last_error = error
            self._count_failure(group)
        else:
            self._synchronised = group
        return True

    def _stand_at(self, position: Position) -> None:
        self._position = self._agent.lifecycle.position = position
        self._unfinished.whole_at = None if self.in_doubt else position
