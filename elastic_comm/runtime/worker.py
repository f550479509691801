"""A worker's place in its job, as the user's threads see it.

The control thread adopts each generation as soon as it exists, so that its links are made while
the user still computes. The user's threads move on only here.
"""

import contextlib
import logging
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from elastic_comm.backend.generation import Generation
from elastic_comm.backend.group import Group
from elastic_comm.backend.work import Readiness
from elastic_comm.config import Config, check_timeout
from elastic_comm.core.validate import Place
from elastic_comm.dispatch.dispatcher import Dispatcher
from elastic_comm.errors import CommError, MismatchError, Released, Revoked
from elastic_comm.membership import launcher_note
from elastic_comm.membership.lifecycle import End, Position
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.runtime.agent import Agent
from elastic_comm.runtime.services import AgentServices
from elastic_comm.runtime.voting import Voting
from elastic_comm.snapshots.taker import Snapshots
from elastic_comm.state.seeds import Seeds

log = logging.getLogger("elastic_comm")


@dataclass(frozen=True)
class Change:
    """What `on_change` callbacks are told. `lost` and `joined` hold member ids."""

    generation: int
    rank: int
    size: int
    lost: tuple[str, ...]
    joined: tuple[str, ...]


@dataclass
class _Listener:
    callback: Callable[[Change], object]
    heard_of: Generation | None


class UnfinishedLoop(Protocol):
    """The state of a loop that is not complete, which must outlast this worker."""

    def leave_loop(self) -> None: ...

    def save_now(self) -> None: ...

    def pass_on(self, end: End, detail: str) -> None: ...


class Worker:
    def __init__(self, config: Config, device: int | None) -> None:
        agent = self.agent = Agent(config)
        agent.links.gpu, self._services = device, AgentServices(agent)
        self.lifecycle, self.voting = agent.lifecycle, Voting(agent)
        try:
            self.dispatcher = Dispatcher(self._services, device)
        except BaseException:
            agent.release()
            raise
        self.snapshots = Snapshots(
            config, self.lifecycle, self.dispatcher, self._end_restart, self._own_generation
        )
        self.ready = Readiness(config.job)
        self.group: Group | None = None
        self.place, self.generation = Place(0, 0), 0
        self.joined_late = False
        self.loops_begun = 0
        self.seeds = Seeds()
        # What `close` raises: mostly why the last checkpoint is missing, since a later one may do.
        self.unsaved: Exception | None = None
        self.was_refilled = False  # Because its state differed from the majority's.
        # From when a step is yielded until it commits: code there runs more often on some ranks.
        self.step_open = False
        self.in_retry = False
        self.is_rehearsing = self.has_rehearsed = False
        self.why_no_retry = ""  # While some members do not run the script's code.
        self.missed_work = False  # The script has caught a failed call after a commit.
        self.skipped_loops = False
        self.is_behind = False  # It is on its way to the loop of a snapshot, as a joiner would be.
        self.loop_ahead = 0  # It skips the loops before this one, where its peers have said to go.
        self.unfinished: UnfinishedLoop | None = None  # The latest loop, until that is complete.
        self.hands_over = True  # To a spare, if it goes as the last holder.
        self.terminated = False  # By a SIGTERM that has yet to take effect.
        self._to_exclude: set[str] = set()
        self._listeners: list[_Listener] = []
        # Called on any thread when `usable_group` may have another answer than before.
        self.on_invalidate: Callable[[], None] = lambda: None
        # Called once, if this worker closes as one that has finished.
        self.on_finish: Callable[[], None] = lambda: None
        self._announced: Generation | None = None
        self._first_error: tuple[Group | None, BaseException] | None = None
        self._in_forked_child = False
        self._freeing = threading.RLock()
        self._init_deadline = time.monotonic() + config.timeout
        agent.on_event, agent.on_stop = self._on_event, self.dispatcher.stop

    def usable_group(self) -> Group:
        if self.group is None:
            self.ready.wait()
        if error := self.agent.exit_error():
            raise error
        if self.voting.leaving and not self.loops_begun:
            raise self.depart()
        if self.is_rehearsing:
            raise Revoked(
                f"job {self.lifecycle.job!r}: this worker rehearses a step before it is admitted, "
                "and has no peers yet; make collectives inside `with step` or after a commit"
            )
        if self.group is None or self.is_joining:
            remedy = "steps()" if self.group or self.loops_begun else "steps() or grow()"
            raise RuntimeError(
                f"job {self.lifecycle.job!r} was already running, and this worker has not been "
                f"admitted yet: call {remedy} first, or skip this call while "
                "comm.status is 'joining'"
            )
        return self.group

    @property
    def is_joining(self) -> bool:
        return self.is_behind or not self.lifecycle.holder

    def first_error(self) -> BaseException | None:
        self.dispatcher.poll()
        group, exit_reason = self.group, self.lifecycle.exit_reason
        if self._first_error is None or self._first_error[0] is not group:
            error = None
            if exit_reason is not None and exit_reason.end not in (End.CLOSED, End.LEFT):
                error = self.agent.exit_error()
            elif group is not None and group.generation.fault() is not None:
                error = group.generation.error(may_block=False)
            self._first_error = None if error is None else (group, error)
        return None if self._first_error is None else self._first_error[1]

    def advance(
        self, intent: pb.Report.Intent, exclude: Iterable[str] = (), timeout: float | None = None
    ) -> Generation:
        timeout = None if timeout is None else check_timeout(timeout)
        self._finish_work()
        current = self.group.generation if self.group else None
        exclude = {*exclude, *self._to_exclude.intersection(current.member_ids if current else ())}
        return self.enter(self.voting.advance(current, intent, sorted(exclude), timeout)).generation

    def enter(self, generation: Generation) -> Group:
        if self.group is not None and (last := self.group.generation).newcomers:
            ids = {last.member_ids[rank] for rank in last.newcomers}
            ranks = [rank for rank, member in enumerate(generation.member_ids) if member in ids]
            self.note_newcomers(generation, ranks if len(ranks) < generation.size else ())
        group = self._enter(generation)
        self.voting.await_links(generation)
        return group

    def must_shrink(self, generation: Generation) -> bool:
        """Raises instead for a mismatch that would only happen again."""
        if not generation.native.stopped:
            return not self._to_exclude.isdisjoint(generation.member_ids)
        fault = generation.fault()
        is_final = not (generation.mismatch_raised or generation.outlasts_mismatch)
        if fault and fault.kind == pb.Fault.MISMATCH and is_final:
            raise generation.error()
        log.warning("%s; recovering", generation.error(may_block=False))
        return True

    def require_no_open_step(self, call: str) -> None:
        if self.step_open:
            raise RuntimeError(
                f"{call} cannot be part of a step, which one rank may attempt more often than "
                "another; call it under `if step.committed`, or outside the loop"
            )

    def note_caught_errors(self) -> None:
        """For where the script's own code after a commit gives way to the library's."""
        if self.lifecycle.in_steps and self.group is not None:
            self.missed_work |= self.group.generation.has_raised

    def note_newcomers(self, generation: Generation, ranks: Iterable[int]) -> None:
        generation.newcomers = frozenset(ranks)
        with self.agent.changed:
            self.lifecycle.set_outlasts_mismatch(generation.number, generation.outlasts_mismatch)

    def dismiss_newcomers(self, reason: str) -> None:
        """Excludes them from the next generation that this worker asks for."""
        assert self.group is not None
        generation = self.group.generation
        self._to_exclude = {generation.member_ids[rank] for rank in generation.newcomers}
        names = ", ".join(map(generation.name, sorted(generation.newcomers)))
        log.error("%s: this worker %s; going on without %s", generation.context(), reason, names)
        generation.revoke_because(reason)

    def stand_behind(self, group: Group) -> None:
        """No rank is 0 meanwhile, since rank 0 is where scripts save what they have."""
        self.is_behind, self.place = True, Place(group.size, group.size + 1)
        self.on_invalidate()

    def catch_up(self, group: Group) -> None:
        self.skipped_loops = self.is_behind = False
        self.place = group.place

    def invalidate_state(self, reason: str) -> None:
        """A check has failed. No spare, checkpoint or restart may go on from this state."""
        self.unfinished = None
        if not self.lifecycle.on_probation:
            self.snapshots.withdraw()
            launcher_note.forbid_restart(reason)

    def rejoin_if_removed(self) -> bool:
        if (
            exit_reason := self.lifecycle.exit_reason
        ) is None or exit_reason.end is not End.REMOVED:
            return False
        self.agent.rejoin()
        self.group = self.voting.open_vote = None
        self._stand_as_joiner()
        self.on_invalidate()
        return True

    def set_holder(self, holder: bool) -> None:
        with self.agent.changed:
            changed = self.lifecycle.holder != holder
            self.lifecycle.set_holder(holder)
        if changed:
            self.on_invalidate()
            self.agent.publish()

    def give_state_up(self, group: Group) -> None:
        """Before a transfer overwrites it. Raises after a fault, since it may then be the last."""
        with self.agent.changed:
            if not group.generation.native.stopped:
                return self.set_holder(False)
        raise group.error("steps()")

    def end_probation(self) -> None:
        with self.agent.changed:
            self.lifecycle.end_probation()

    def set_position(self, position: Position) -> None:
        with self.agent.changed:
            self.lifecycle.set_position(position)

    def note_failure(self, detail: str, *, is_a_newcomers: bool = False) -> None:
        with self.agent.changed:
            self.lifecycle.note_failure(detail, is_a_newcomers=is_a_newcomers)

    def _own_generation(self) -> Generation:
        assert self.group is not None
        return self.group.generation

    def _end_restart(self) -> None:
        with self.agent.changed:
            self.lifecycle.end_restart()

    def listen(self, callback: Callable[[Change], object]) -> None:
        self._listeners.append(_Listener(callback, self._announced))

    @property
    def has_listeners(self) -> bool:
        return bool(self._listeners)

    def announce(self) -> None:
        """Tells each callback what has changed since it last returned."""
        assert self.group is not None
        new = self._announced = self.group.generation
        for listener in self._listeners:
            if listener.heard_of is not new:
                listener.callback(_change(listener.heard_of, new))
                listener.heard_of = new

    def enter_loop(self, position: Position) -> None:
        """A joiner has no position until it has the state."""
        with self.agent.changed:
            self.lifecycle.enter_loop()
            if not self.is_joining:
                self.lifecycle.set_position(position)
                self.agent.publish()

    def leave_loop(self, position: Position, *, complete: bool) -> None:
        self._end_loop(position, complete=complete)
        with self.agent.changed:
            self.lifecycle.leave_loop()
        self.step_open = False

    def note_loop_end(self) -> None:
        """The script has got past its last loop with this generation's members."""
        with self.agent.changed:
            self.lifecycle.note_loop_end(self.generation)

    def _end_loop(self, position: Position, *, complete: bool) -> None:
        self.note_loop_end()
        if not complete:
            self.mark_incomplete(
                f"loop {position.loop} was cut short after {position.steps} steps; "
                "to end a loop early, call step.stop() in place of break"
            )

    def mark_incomplete(self, reason: str) -> None:
        """From now on, closing this worker does not say that the run has finished."""
        with self.agent.changed:
            is_first = not self._in_forked_child and self.lifecycle.mark_incomplete(reason)
        if is_first:
            launcher_note.write(reason)

    def abort(self, detail: str) -> None:
        if not self._in_forked_child:
            self._end(End.ABORTED, detail)
            self.dispatcher.let_go()

    def leave_as_faulty(self, defect: str) -> BaseException:
        """For a worker that computes wrongly. Nothing of its state is passed on or saved."""
        self.agent.note_defect(defect)
        self.unfinished = None
        if not self.agent.activity.holds_only_copy:  # Or its replacement would have no shard.
            self.snapshots.withdraw()
        self.abort(defect)
        error = self.agent.exit_error()
        assert error is not None
        return error

    def free_soon(self) -> None:
        """After `abort`, whose caller may be a signal handler or a watchdog and must not wait.

        The control thread frees what is on the host by itself.
        """
        if not self._in_forked_child and self.dispatcher.has_gpu:
            with contextlib.suppress(RuntimeError):  # No thread starts once the interpreter exits.
                threading.Thread(target=self._free, name="ec-abort").start()

    def _free(self) -> None:
        self.agent.wait_closed()
        with self._freeing:
            self.dispatcher.close()

    def close(self, end: End, detail: str = "this communicator is closed") -> None:
        if self._in_forked_child:
            return
        lifecycle = self.lifecycle
        if was_open := lifecycle.exit_reason is None:
            if end is End.CLOSED and lifecycle.in_steps:
                self._end_loop(lifecycle.position, complete=False)
            if end is End.CLOSED and lifecycle.why_incomplete and self.agent.config.controller:
                log.warning("job %r: not finishing: %s", lifecycle.job, lifecycle.why_incomplete)
            self._finish_work()
        try:
            self.pass_state_on(end, detail)
            if was_open:
                self.dispatcher.leave()
        finally:
            self._end(end, detail)
            self.snapshots.close()
            self._free()
        if was_open and lifecycle.has_finished:
            if self.loops_begun:
                launcher_note.write(launcher_note.FINISHED)
                self.snapshots.note_finish()
            self.on_finish()
        if self.terminated and not lifecycle.has_finished:
            signal.raise_signal(signal.SIGTERM)

    def pass_state_on(self, end: End, detail: str) -> None:
        unfinished, self.unfinished = self.unfinished, None
        if unfinished is not None and not self._in_forked_child:
            unfinished.pass_on(end, detail)

    def depart(self) -> Released:
        self.close(End.LEFT, "this worker has left")
        return Released(f"job {self.lifecycle.job!r}: this worker has left")

    def detach_after_fork(self) -> None:
        """In a forked child, which has none of the threads and must not speak for its parent."""
        self._in_forked_child, self.unsaved = True, None
        self.agent.end_in_forked_child()
        self.on_invalidate()

    def _finish_work(self) -> None:
        if self.group is not None:
            has_raised = self.group.generation.has_raised
            try:
                self.dispatcher.drain(self.group)
            except (CommError, MismatchError) as error:
                # A host that runs ahead of its GPU may get here without having heard of it.
                if self.dispatcher.has_halted() and not has_raised:
                    self.unsaved = error

    def _end(self, end: End, detail: str) -> None:
        self.agent.end(end, detail)
        self.on_invalidate()
        self._check_init()

    def _stand_as_joiner(self) -> None:
        members = len(self.lifecycle.view.record.members)
        self.joined_late, self.place, self.generation = True, Place(members, members + 1), 0

    def _enter(self, generation: Generation) -> Group:
        self.group = group = Group(self._services, generation)
        self.place, self.generation = group.place, generation.number
        self.on_invalidate()
        self.dispatcher.enter(group)
        return group

    def _on_event(self) -> None:
        if self.lifecycle.defect and not self.voting.leaving:
            self._leave_failing_gpu()
        self._check_init()
        self.dispatcher.poll()

    def _leave_failing_gpu(self) -> None:
        """As on SIGTERM. A member waits for the controller's word, so that not all go at once."""
        has_no_state = self.joined_late and not self.lifecycle.holder
        if has_no_state or (self.agent.may_retire and self.lifecycle.in_steps):
            self.voting.leaving = True
            self.on_invalidate()

    def _check_init(self) -> None:
        agent, lifecycle = self.agent, self.lifecycle
        with agent.changed:
            if self.ready.done():
                return
            if self.voting.leaving:
                agent.end(End.LEFT, "this worker has left")
            elif not lifecycle.welcomed and time.monotonic() >= self._init_deadline:
                agent.end(End.TIMED_OUT, _why_init_waits(agent))
            if agent.start_rejoining():
                return  # An initial member that fell silent comes back as a joiner.
            if lifecycle.exit_reason is not None:
                self.ready.future.set_result(agent.exit_error())
                agent.end(End.ABORTED, lifecycle.exit_reason.detail)
            elif agent.generation is not None:
                if agent.generation.is_linked():
                    self._enter(agent.generation)
                    self._announced = agent.generation
                    for listener in self._listeners:
                        listener.heard_of = agent.generation
                    self._end_init()
            elif lifecycle.welcomed:
                self._stand_as_joiner()
                self._end_init()

    def _end_init(self) -> None:
        launcher_note.write_run(self.agent.config, self.lifecycle.run_id)
        self.ready.future.set_result(None)


def _change(old: Generation | None, new: Generation) -> Change:
    after, own_id = dict.fromkeys(new.member_ids), new.member_ids[new.rank]
    before = dict.fromkeys(old.member_ids if old else (m for m in after if m != own_id))
    lost = tuple(_worker_of(member) for member in before if member not in after)
    joined = tuple(_worker_of(member) for member in after if member not in before)
    return Change(new.number, new.rank, new.size, lost, joined)


def _worker_of(member_id: str) -> str:
    """Drops the incarnation that a rejoining worker adds to its id."""
    return member_id.partition(".")[0]


def _why_init_waits(agent: Agent) -> str:
    view, config = agent.lifecycle.view, agent.config
    if agent.session.away_since is not None:
        cause = f"cannot reach the controller at {config.controller}"
    elif view.record.generation:
        cause = "a run of this name exists, but none of its members answers"
    else:
        hosts = Counter(member.host for member in view.others)
        size = view.record.spec.size or config.size
        arrived = ", ".join(f"{count} on {host}" for host, count in hosts.most_common(8))
        cause = f"{view.arrived or len(view.others)} of {size} members have arrived ({arrived})"
        if host_size := view.record.spec.host_size:
            cause += f", and only hosts with {host_size} count"
    return f"init timed out after {config.timeout:g} s: {cause}"
