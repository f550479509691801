"""The handle that a worker holds for its whole life in a job."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from types import TracebackType
from typing import Any, Self

from elastic_comm.collectives import Collectives
from elastic_comm.config import Config, check_timeout
from elastic_comm.dispatch import Dispatcher
from elastic_comm.errors import CommError, MismatchError, Released
from elastic_comm.generation import Generation
from elastic_comm.host.group import Group
from elastic_comm.membership.agent import Agent
from elastic_comm.membership.lifecycle import End, Fate
from elastic_comm.membership.protocol import Protocol
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.training.steps import Loop, Step
from elastic_comm.work import Readiness, Work


class Status(StrEnum):
    INITIALIZING = "initializing"
    JOINING = "joining"  # The job runs, and this worker has yet to be admitted.
    READY = "ready"
    REVOKED = "revoked"  # Calls fail until `shrink`, `grow` or the next step.
    CLOSED = "closed"  # It closed or left, or the job finished without it.
    ABORTED = "aborted"  # It aborted or was put out, init failed, or the job ended.


@dataclass(frozen=True)
class Change:
    """What `on_change` callbacks are told. `lost` and `joined` hold member ids."""

    generation: int
    rank: int
    size: int
    lost: tuple[str, ...]
    joined: tuple[str, ...]


class Communicator(Collectives):
    """Made by `init`."""

    def __init__(self, config: Config, device: int | None) -> None:
        agent = self._agent = Agent(config)
        super().__init__(Dispatcher(agent.engine, config, device))
        self._lifecycle, self._protocol = agent.lifecycle, Protocol(agent)
        self._ready = Readiness(config.job)
        self._group: Group | None = None
        self._size = self._generation = 0
        self._joined_late = self._disowned = False
        self._callbacks: list[Callable[[Change], object]] = []
        self._announced: Generation | None = None
        self._first_error: BaseException | None = None
        self._loop: Loop | None = None
        self._loops_begun = 0
        if device is not None:
            self._dispatcher.use_gpu(device)
        self._init_deadline = time.monotonic() + config.timeout
        agent.on_event, agent.on_stop = self._on_event, self._dispatcher.stop

    def __repr__(self) -> str:
        place = f"generation {self._generation}, rank {self._rank} of {self._size}"
        return f"<Communicator of job {self.job!r}, {place}, {self.status}>"

    @property
    def rank(self) -> int:
        """Until a joiner is admitted, this is where it would stand, and `size` counts it."""
        if self._group is None:
            self._ready.wait()
        return self._rank

    @property
    def size(self) -> int:
        if self._group is None:
            self._ready.wait()
        return self._size

    @property
    def generation(self) -> int:
        """From 1; 0 until this worker is admitted."""
        return self._generation

    @property
    def member_id(self) -> str:
        return self._agent.member_id

    @property
    def local_rank(self) -> int:
        self._ready.wait()
        return self._lifecycle.member.local_rank

    @property
    def joined_late(self) -> bool:
        self._ready.wait()
        return self._joined_late

    @property
    def job(self) -> str:
        return self._agent.config.job

    @property
    def run_id(self) -> str:
        self._ready.wait()
        return self._lifecycle.run_id

    @property
    def ready(self) -> Work:
        """The end of a non-blocking `init`."""
        return self._ready

    @property
    def status(self) -> Status:
        fate = self._lifecycle.fate
        if fate is not None and fate.end is not End.REMOVED:
            return Status.CLOSED if fate.end in _GOOD_ENDS else Status.ABORTED
        if not self._ready.done():
            return Status.INITIALIZING
        if self._group is None or not self._lifecycle.holder:
            return Status.JOINING
        return Status.REVOKED if self._group.generation.native.stopped else Status.READY

    def async_error(self) -> BaseException | None:
        """None, or the first error of this generation. Never blocks."""
        self._dispatcher.poll()
        group, fate = self._group, self._lifecycle.fate
        if self._first_error is None:
            if fate is not None and fate.end not in (End.CLOSED, End.LEFT):
                self._first_error = self._agent.fate_error()
            elif group is not None and group.generation.fault() is not None:
                error = group.generation.error(may_block=False)
                if group is not self._group:
                    return None
                self._first_error = error
        return self._first_error

    def on_change(self, callback: Callable[[Change], object]) -> Callable[[Change], object]:
        """Calls `callback` after each change, inside `shrink`, `grow` or the `steps` iterator.

        The new group is usable by then, so the callback may `split` again.
        """
        if not callable(callback):
            raise TypeError(f"callback must be callable, not {type(callback).__name__}")
        self._callbacks.append(callback)
        return callback

    def steps(self, count: int, state: Mapping[str, Any] | None = None) -> Iterator[Step]:
        """Yields steps until `count` have committed, through any faults and changes.

        `state` maps names to arrays, which are filled in place, or to objects with `state_dict` and
        `load_state_dict`. All members start from one state, and must change it only after a commit.
        """
        return iter(Loop(self, count, {} if state is None else state))

    def agree(self, flag: bool) -> bool:
        """A logical AND with the same answer on all survivors, also in a revoked generation.

        Inside `with step`, a fault that leaves it undecided raises on all of them instead.
        """
        vote, group = bool(flag), self._usable_group()
        return self._protocol.agree(group, vote, in_step=bool(self._loop and self._loop.in_step))

    def shrink(self, exclude: Iterable[int] = (), *, timeout: float | None = None) -> None:
        """Moves on to the next generation, without the lost ranks and anybody's excluded ones.

        Every other member must call it too. An excluded rank need not, and gets `Evicted`.
        """
        self._require_no_loop("shrink")
        group = self._usable_group()
        ids = {group.generation.member_ids[group.place.other(r, "exclude")] for r in exclude}
        self._advance(pb.Report.SHRINK, ids, timeout)
        # A generation that had formed before this call knew nothing of its exclusions.
        while self._group and (left := ids.intersection(self._group.generation.member_ids)):
            self._advance(pb.Report.SHRINK, left, timeout)
        self._announce()

    def grow(self, *, timeout: float | None = None) -> None:
        """Called by all members and by joiners; admits the joiners that wait, and drops the lost.

        Below `min_size` it waits for enough of them. It transfers no state.
        """
        self._require_no_loop("grow")
        self._ready.wait()
        self._rejoin_if_removed()
        self._advance(pb.Report.GROW, (), timeout)
        self._set_holder(True)
        self._announce()

    def revoke(self) -> None:
        """Fails this generation's work on all members, and keeps them in the job."""
        if (group := self._group) is not None and self._lifecycle.fate is None:
            group.generation.revoke()

    def leave(self) -> None:
        """Asks to leave after the step in progress; `Released` follows. Safe in a signal handler.

        A worker that has not used `steps` leaves at its next call instead.
        """
        self._protocol.leaving = True
        self._take_long_way()

    def abort(self) -> None:
        """Fails local work and leaves at once, with no peer's help."""
        self._end(End.ABORTED, "this communicator was aborted")

    def close(self) -> None:
        """Finishes local work and leaves. That fails only the calls that still need this rank."""
        if self._group is not None and self._lifecycle.fate is None:
            with contextlib.suppress(CommError, MismatchError):
                self._dispatcher.drain(self._group)
        self._end(End.CLOSED, "this communicator is closed")
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._end(End.ABORTED, f"it raised {type(error).__name__}")
        self.close()

    def _end(self, end: End, detail: str) -> None:
        if self._disowned:
            return
        self._take_long_way()
        self._agent.end(end, detail)
        if end is End.ABORTED:
            self._dispatcher.let_go()
        self._check_init()

    def _release(self) -> None:
        if self._disowned:
            return
        self._agent.wait_closed()
        self._dispatcher.settle()
        self._dispatcher.close()

    def _disown(self) -> None:
        self._take_long_way()
        self._disowned = True
        self._lifecycle.fate = Fate(
            End.CLOSED, "a forked child cannot use its parent's communicator"
        )

    def _depart(self) -> Released:
        self._end(End.LEFT, "this worker has left")
        self._release()
        return Released(f"job {self.job!r}: this worker has left")

    def _usable_group(self) -> Group:
        group = self._group
        if group is None:
            self._ready.wait()
            group = self._group
        if error := self._agent.fate_error():
            raise error
        if self._protocol.leaving and not self._loops_begun:
            raise self._depart()
        if group is None or not self._lifecycle.holder:
            raise RuntimeError(
                f"job {self.job!r} was already running, and this worker has not been admitted yet: "
                "call steps() or grow() first, or skip this call where comm.status is 'joining'"
            )
        self._allow_short_way(group)
        if self._protocol.leaving or self._lifecycle.fate:
            self._take_long_way()  # Either may have been set since it was checked above.
        return group

    def _require_no_loop(self, name: str) -> None:
        if self._loop is not None:
            raise RuntimeError(f"{name}() cannot be called inside steps(), which does so by itself")

    def _rejoin_if_removed(self) -> bool:
        if (fate := self._lifecycle.fate) is None or fate.end is not End.REMOVED:
            return False
        self._take_long_way()
        self._agent.rejoin()
        self._group = self._protocol.open_vote = self._first_error = None
        return True

    def _advance(
        self, intent: pb.Report.Intent, exclude: Iterable[str] = (), timeout: float | None = None
    ) -> None:
        timeout = None if timeout is None else check_timeout(timeout)
        group = self._group
        if group is not None:
            with contextlib.suppress(CommError, MismatchError):
                self._dispatcher.drain(group)
        generation = self._protocol.advance(group and group.generation, intent, exclude, timeout)
        self._enter(generation)
        self._protocol.await_links(generation)

    def _enter(self, generation: Generation) -> None:
        self._take_long_way()
        self._group = group = Group(self._agent, generation)
        self._rank, self._size, self._generation = group.rank, group.size, generation.number
        self._first_error = None
        self._dispatcher.enter(group)

    def _set_holder(self, holder: bool) -> None:
        with self._agent.changed:
            changed, self._lifecycle.holder = self._lifecycle.holder != holder, holder
        if changed:
            self._take_long_way()
            self._agent.publish()

    def _announce(self) -> None:
        assert self._group is not None
        new, old = self._group.generation, self._announced
        if new is old:
            return
        before = dict.fromkeys(old.member_ids) if old else dict.fromkeys(new.member_ids)
        if old is None:
            del before[new.member_ids[new.rank]]
        after = dict.fromkeys(new.member_ids)
        lost = tuple(_worker_of(member) for member in before if member not in after)
        joined = tuple(_worker_of(member) for member in after if member not in before)
        self._announced = new
        for callback in self._callbacks:
            callback(Change(new.number, new.rank, new.size, lost, joined))

    def _on_event(self) -> None:
        self._check_init()
        self._dispatcher.poll()

    def _check_init(self) -> None:
        agent, lifecycle = self._agent, self._lifecycle
        with agent.changed:
            if self._ready.done():
                return
            generation = agent.generation
            if self._protocol.leaving:
                agent.end(End.LEFT, "this worker has left")
            elif not lifecycle.welcomed and time.monotonic() >= self._init_deadline:
                agent.end(End.TIMED_OUT, _why_init_waits(agent))
            if lifecycle.fate is not None:
                self._ready.future.set_result(agent.fate_error())
                if lifecycle.fate.end is End.REMOVED:
                    agent.end(End.ABORTED, lifecycle.fate.detail)
            elif generation is not None:
                if generation.is_linked():
                    self._enter(generation)
                    self._announced = generation
                    self._ready.future.set_result(None)
            elif lifecycle.welcomed:
                self._joined_late = True
                self._rank = len(lifecycle.view.record.members)
                self._size = self._rank + 1
                self._ready.future.set_result(None)


_GOOD_ENDS = (End.CLOSED, End.LEFT, End.FINISHED)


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
        cause = f"{len(view.others)} of {size} members have arrived ({arrived})"
    return f"init timed out after {config.timeout:g} s: {cause}"
