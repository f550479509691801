"""The training loop: steps that commit everywhere or nowhere, and recovery between them."""

import contextlib
import logging
import math
import operator
import time
from collections.abc import Callable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self

from elastic_comm.errors import CommError, Evicted
from elastic_comm.host.group import Group
from elastic_comm.membership.lifecycle import End, Position
from elastic_comm.membership.protocol import Flag
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.seeds import Seeds, Use, key_for, seed_generators, torch_gpu
from elastic_comm.training.checksum import Checksum, Slices
from elastic_comm.training.comparison import Difference, compare
from elastic_comm.training.rebinding import Bindings
from elastic_comm.training.state import State
from elastic_comm.training.transfer import Outcome, Synchroniser
from elastic_comm.worker import Worker

log = logging.getLogger("elastic_comm")

QUICK_RETRIES = 2

# As plain integers, which cost a step less than enum arithmetic would.
_JOIN, _LEAVE, _STOP, _NO = int(Flag.JOIN), int(Flag.LEAVE), int(Flag.STOP), int(Flag.NO)
_COMPARE = int(Flag.COMPARE)
_ODD = 0x9E3779B97F4A7C15  # A multiplier that spreads small numbers over all bits.
_SWAPPED = "this worker is a straggler, and makes room for a spare"


class Step:
    """One attempt at a step. Compute inside `with step`; apply the result if `step.committed`."""

    def __init__(self, loop: "Loop", group: Group, index: int) -> None:
        self.index = index
        self._loop, self._group = loop, group
        self._flags = 0
        self._load: float | None = None
        self._shared = 1
        self._entered = self._ended = self._read = self._committed = False

    def __repr__(self) -> str:
        return f"<Step {self.index} in generation {self._group.generation.number}>"

    def share(self, count: int) -> slice:
        """This rank's slice of `range(count)`. The shares cover it exactly; one may be empty."""
        if operator.index(count) < 0:
            raise ValueError(f"count must be 0 or more, not {count}")
        rank, size = self._group.place
        start, stop = count * rank // size, count * (rank + 1) // size
        self._shared = stop - start
        return slice(start, stop)

    @property
    def load(self) -> float:
        """How much this rank computes, in any unit. A larger share makes no rank a straggler.

        Unless it is set, it is the length of the last `share`, or 1.
        """
        return self._shared if self._load is None else self._load

    @load.setter
    def load(self, amount: float) -> None:
        if not 0 <= amount < math.inf:
            raise ValueError(f"step.load must be 0 or more, not {amount}")
        self._load = float(amount)

    @property
    def committed(self) -> bool:
        """The same answer on every member that goes on."""
        if not self._ended:
            raise RuntimeError("step.committed is known only after the `with step` block")
        self._read = True
        return self._committed

    def discard(self) -> None:
        """Has every member do this step again. This rank may skip the rest of the block."""
        self._raise_flag(_NO, "discard")
        self._group.generation.native.set_discarding(True)

    def stop(self) -> None:
        """Ends the loop on every member once this step has committed."""
        self._raise_flag(_STOP, "stop")

    def _raise_flag(self, flag: int, name: str) -> None:
        if self._ended:
            raise RuntimeError(f"step.{name}() must come before the end of the `with step` block")
        self._flags |= flag

    def __enter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a step can be entered only once")
        self._entered = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        self._ended = True
        try:
            if error is None:
                self._committed = self._loop.vote(self._group, self._flags, self.load)
                self._loop.worker.step_open = not self._committed
                return False
        finally:
            if self._flags & _NO:
                self._group.generation.native.set_discarding(False)
        if not isinstance(error, CommError):
            # This rank is probably on its way out, and should not be counted into the next group.
            self._loop.worker.protocol.stop_recovering(withdraw=False)
        # A CommError need not have come from this generation: a wait that timed out is one too.
        self._group.generation.revoke_because(f"raised {type(error).__name__} in step {self.index}")
        self._loop.last_error = error
        return isinstance(error, CommError)


class Loop:
    """Given `seeds`, it only keeps them alike on all members, and its caller sets generators."""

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
            self._count = operator.index(count)
        except TypeError:
            raise TypeError(f"count must be an integer, not {type(count).__name__}") from None
        if self._count < 0:
            raise ValueError(f"count must be 0 or more, not {count}")
        self.worker, self._agent, self._protocol = worker, worker.agent, worker.protocol
        self._state, self.bindings = State(state), Bindings({})
        self._seeds, self._sets_generators = seeds or worker.seeds, seeds is None
        self._synchroniser = Synchroniser(worker, self._state, self._count, self._seeds)
        self._checksum = Checksum()
        self._slices = Slices(self._state, self._checksum)
        self.in_doubt = False  # States may differ, and have not been compared since.
        # Asked at each vote: should the whole state be compared once this step is applied?
        self.wants_comparison: Callable[[], bool] = bool
        # Called on all members between two steps, when their whole states have proved equal.
        self.on_equal: Callable[[], None] = lambda: None
        self._metrics = self._agent.metrics
        self._position = Position(0, start)
        self._synchronised: Group | None = None
        self._flags = 0  # Of the last vote that passed.
        self._failures, self._failing_members = 0, tuple[str, ...]()
        self._said_leave = self._swapped = False
        self._step: Step | None = None  # While the user has it.
        self.last_error: BaseException | None = None

    def __iter__(self) -> Iterator[Step]:
        worker, lifecycle = self.worker, self._agent.lifecycle
        worker.ready.wait()
        if lifecycle.in_steps:
            raise RuntimeError("steps() cannot be called inside another steps() loop")
        self._position = Position(worker.loops_begun, self._position.steps)
        worker.loops_begun += 1
        lifecycle.in_steps, exhausted, complete = True, False, False
        if lifecycle.holder:
            lifecycle.position = self._position
            self._agent.publish()
        try:
            yield from self._steps()
            exhausted = complete = True
            worker.skipped_loops = not lifecycle.holder
        except GeneratorExit:
            # After the last step, as with `zip`, nothing is left undone.
            is_last = bool(self._flags & _STOP) or self._position.steps == self._count
            complete = is_last and bool(self._step and self._step._committed and self._step._read)
            raise
        finally:
            worker.end_loop(self._position, complete=complete)
            lifecycle.in_steps = worker.step_open = False
            # After a discarded step, others may be waiting for the verdict on their vote.
            step = self._step
            quiet = step._committed or not step._entered if step else exhausted
            self._protocol.stop_recovering(withdraw=quiet)
            self._step = self.last_error = None  # Each refers to this loop, and so to its state.

    def forget_callbacks(self) -> None:
        """They refer to the loop, and the cycle would keep the state's memory."""
        self.wants_comparison, self.on_equal = bool, lambda: None

    @property
    def stopped(self) -> bool:
        """Whether a member has called `stop` in the last step, and that step has committed."""
        return self._flags & (_STOP | _NO) == _STOP

    def _steps(self) -> Iterator[Step]:
        metrics, meter, recorder = self._metrics, self._metrics.meter, self._agent.engine.recorder
        committed_in, attempts = None, 0
        if self._sets_generators:
            self._seeds.read_each()
        if self.worker.place.size > 1:
            self._checksum.prepare(self._state)
        while (group := self._regroup()) is not None and self._position.steps < self._count:
            recorder.begin_step()
            if group is not committed_in:
                meter.restart(group)
            step = Step(self, group, self._position.steps)
            if group.size > 1:
                self._slices.begin(group.riders[0])
            # Anew for each attempt, since its very numbers may have been why the last one failed.
            self.seed(Use.BEFORE, step.index, attempts << 32 | group.rank)
            self._step, self.worker.step_open = step, True
            yield step
            self._step, self.worker.step_open = None, False
            seconds = recorder.end_step(group.generation.number, step.index, step._committed)
            committed_in, attempts = (group, 0) if step._committed else (None, attempts + 1)
            self._check_use(step)
            if not step._committed:
                metrics.discarded_steps.inc()
                meter.lost["discarded"] += seconds
                self._count_failure(group)
                continue
            metrics.step_seconds.observe(seconds)
            meter.committed += seconds
            self._failures = 0
            self.bindings.after_commit()
            if self._flags & _STOP or self._position.steps == self._count:
                self._compare(group, is_last=True)
                break
            if (self._flags & _COMPARE or group.checksums_differ) and self._compare(group):
                self.on_equal()
        if self._sets_generators:
            # The script's own, so that ranks which it seeded differently differ again.
            key = key_for(0, self._position.loop, Use.END, 0)
            seed_generators(self._seeds.own, key, torch_gpu())

    def seed(self, use: Use, step: int, number: int = 0) -> None:
        if self._sets_generators:
            # With cold caches `key_for` would add a third to this call.
            key = (((self._position.loop << 8 | use) * _ODD + step) * _ODD + number) * _ODD
            seed_generators(self._seeds.shared, (key ^ key >> 64) % (1 << 64), torch_gpu())

    def _compare(self, group: Group, *, is_last: bool = False) -> bool:
        """Whether all members have the same state now. After a fault that is not known."""
        self.bindings.check()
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
        except CommError as error:
            group.generation.revoke_because(f"raised {type(error).__name__} between steps")
            if is_last and (difference is not None or self.in_doubt):
                raise (difference or Difference.unnamed(error)).error() from error
            return False
        if difference is not None or group.checksums_differ:
            self._slices.restart()
        return True

    def vote(self, group: Group, flags: int, load: float) -> bool:
        protocol, position = self._protocol, Position(self._position.loop, self._position.steps + 1)
        try:
            self.worker.dispatcher.drain(group)
        except CommError as error:
            self.last_error = error
            return False
        leaving, generation = protocol.leaving, group.generation
        swapping = self._metrics.reporter.leave_in == generation.number and not leaving
        self._metrics.meter.before_vote(group)
        flags |= _LEAVE * (leaving or swapping) | _JOIN * protocol.joiners_wait()
        if self.wants_comparison() or self.in_doubt or self._synchroniser.received:
            flags |= _COMPARE
        group.checksum = self._slices.take()
        try:
            combined = protocol.commit(group, flags, self._position if flags & _NO else position)
        except Evicted:
            return False
        if combined is None:
            self.last_error = group.error(may_block=False)
            return False
        # After a fault the spare may be needed for another rank's place.
        if swapping and generation.fault() is None:
            log.warning("%s: %s", generation.context(), _SWAPPED)
            leaving = protocol.leaving = self._swapped = True
        self._flags, self._said_leave = combined, leaving
        self.in_doubt |= group.checksums_differ
        if combined & _NO:
            self.last_error = None
            return False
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
        members = group.generation.member_ids
        self._failures = self._failures + 1 if members == self._failing_members else 1
        self._failing_members = members
        if self._failures >= self._agent.config.max_discards:
            raise RuntimeError(
                f"{group.generation.context()}: step {self._position.steps} was discarded "
                f"{self._failures} times in a row with the same members; the last cause: "
                f"{self.last_error or 'step.discard()'}"
            ) from self.last_error
        if self.last_error is not None and self._failures > QUICK_RETRIES:
            # Gives the controller time to tell a lasting fault from a passing one.
            share = min(2.0 ** (self._failures - QUICK_RETRIES) / 32, 0.5)
            with self._losing_time("regroup"):
                time.sleep(share * group.generation.link_timeout)

    def _regroup(self) -> Group | None:
        """Returns a sound group that has one state, or None if the job is past this loop."""
        worker, lifecycle = self.worker, self._agent.lifecycle
        while True:
            group = worker.group
            sound = group is not None and not group.generation.native.stopped
            if sound and group is self._synchronised and not self._flags & (_JOIN | _LEAVE):
                return group
            if self._protocol.leaving and (self._said_leave or not self._synchroniser.settled):
                if self._swapped:
                    worker.close(End.LEFT, _SWAPPED)
                raise worker.depart()
            if not lifecycle.holder and self._position.loop < self._furthest_loop():
                return None
            try:
                if intent := self._change_needed(group):
                    self._flags = 0
                    with self._losing_time("regroup"):
                        worker.advance(intent)
                    continue
            except Evicted:
                if not worker.rejoin_if_removed():
                    raise
                self._synchroniser.settled = False
                continue
            assert group is not None
            with self._losing_time("state"):
                if not self._synchronise(group):
                    return None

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
        if error := self._agent.fate_error():
            raise error
        if group is None:
            return pb.Report.GROW
        if self._protocol.open_vote is not None and group.generation.native.stopped:
            self._resolve_open_vote(group)
        generation = group.generation
        if generation.native.stopped:
            fault = generation.fault()
            if fault and fault.kind == pb.Fault.MISMATCH and not generation.mismatch_raised:
                raise generation.error()
            log.warning("%s; recovering", generation.error(may_block=False))
            return pb.Report.SHRINK
        if self._flags & (_JOIN | _LEAVE) or generation.size < generation.min_size:
            return pb.Report.GROW
        return pb.Report.NONE

    def _resolve_open_vote(self, group: Group) -> None:
        """An exception cut a vote short. If that step committed, this rank has missed it."""
        self._protocol.advance(group.generation, pb.Report.SHRINK)
        assert self._protocol.open_vote is not None
        was_step = self._protocol.open_vote.vote.position > self._position
        combined = self._protocol.verdict()
        if was_step and combined is not None and not combined & _NO:
            self._synchroniser.settled = False
            self.worker.set_holder(False)

    def _synchronise(self, group: Group) -> bool:
        """False if the job is past this loop."""
        self._protocol.recover_by_itself(group.generation)
        self.bindings.check()
        self._slices.restart()
        try:
            outcome, position = self._synchroniser.run(group, self._position)
            self._agent.lifecycle.position = position
            if outcome is Outcome.BEHIND:
                return False
            self._position, self.worker.skipped_loops = position, False
            self.worker.announce()
        except CommError as error:
            group.generation.revoke_because(f"raised {type(error).__name__} between steps")
            self.last_error = error
            self._count_failure(group)
        else:
            self._synchronised = group
        return True
