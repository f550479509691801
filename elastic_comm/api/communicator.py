"""The handle that a worker holds for its whole life in a job."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import StrEnum
from numbers import Integral
from types import TracebackType
from typing import Any, Self, TypeVar

from elastic_comm.api.collectives import Collectives
from elastic_comm.backend.group import Group
from elastic_comm.backend.work import Work
from elastic_comm.membership.lifecycle import End
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.runtime.worker import Change, Worker
from elastic_comm.training.attempt import Attempt
from elastic_comm.training.loop import Loop
from elastic_comm.training.rebinding import Bindings, CallerFrame
from elastic_comm.training.retry import retry
from elastic_comm.training.step import Step

Result = TypeVar("Result")

_GOOD_ENDS = (End.CLOSED, End.LEFT, End.FINISHED)


class Status(StrEnum):
    INITIALIZING = "initializing"
    JOINING = "joining"  # The job runs, and this worker has yet to be admitted.
    READY = "ready"
    REVOKED = "revoked"  # Calls fail until `shrink`, `grow` or the next step.
    CLOSED = "closed"  # It closed or left, or the job finished without it.
    ABORTED = "aborted"  # It aborted or was put out, init failed, or the job ended.


class Communicator(Collectives):
    """Made by `init`. What is not known before a non-blocking init has ended waits for that."""

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker.dispatcher)
        self._worker = worker
        worker.on_invalidate = self._take_slow_path

    def __repr__(self) -> str:
        rank, size = self._worker.place
        place = f"generation {self.generation}, rank {rank} of {size}"
        return f"<Communicator of job {self.job!r}, {place}, {self.status}>"

    def _initialised(self) -> Worker:
        if self._worker.group is None:
            self._worker.ready.wait()
        return self._worker

    @property
    def rank(self) -> int:
        """Until a joiner is admitted, this is where it would stand, and `size` counts it."""
        return self._initialised().place.rank

    @property
    def size(self) -> int:
        return self._initialised().place.size

    @property
    def generation(self) -> int:
        """From 1; 0 until this worker is admitted."""
        return self._worker.generation

    @property
    def member_id(self) -> str:
        return self._worker.agent.member_id

    @property
    def local_rank(self) -> int:
        return self._initialised().lifecycle.member.local_rank

    @property
    def joined_late(self) -> bool:
        return self._initialised().joined_late

    @property
    def job(self) -> str:
        return self._worker.lifecycle.job

    @property
    def run_id(self) -> str:
        return self._initialised().lifecycle.run_id

    @property
    def ready(self) -> Work:
        """The end of a non-blocking `init`."""
        return self._worker.ready

    @property
    def status(self) -> Status:
        worker = self._worker
        exit_reason, group = worker.lifecycle.exit_reason, worker.group
        if worker.skipped_loops and exit_reason is not None and exit_reason.end is End.FINISHED:
            return Status.JOINING  # Scripts ask so whether their state has been filled.
        if exit_reason is not None and exit_reason.end is not End.REMOVED:
            return Status.CLOSED if exit_reason.end in _GOOD_ENDS else Status.ABORTED
        if not worker.ready.done():
            return Status.INITIALIZING
        if group is None or worker.is_joining:
            return Status.JOINING
        # A fault shows in `async_error` a moment before it stops the generation.
        revoked = group.generation.native.stopped or group.generation.fault() is not None
        return Status.REVOKED if revoked else Status.READY

    def async_error(self) -> BaseException | None:
        """None, or the first error of this generation. Never blocks."""
        return self._worker.first_error()

    def on_change(self, callback: Callable[[Change], object]) -> Callable[[Change], object]:
        """Calls `callback` after each change, inside `shrink`, `grow` or the `steps` iterator.

        The new group is usable by then, so the callback may `split` again.
        """
        if not callable(callback):
            raise TypeError(f"callback must be callable, not {type(callback).__name__}")
        self._worker.listen(callback)
        return callback

    def steps(
        self,
        count: int,
        state: Mapping[str, Any] | None = None,
        *,
        start: int = 0,
        rehearse: bool = False,
    ) -> Iterator[Step]:
        """Yields steps until `count` have committed, through any faults and changes.

        `state` maps names to arrays, which are filled in place, or to objects with `state_dict` and
        `load_state_dict`. All members start from one state, and must change it only after a commit.
        `start` says how many steps this worker's state has behind it, as after loading it.
        With `rehearse`, a joiner first makes one attempt alone, on the state that its script made.
        """
        if not isinstance(start, Integral):
            raise TypeError(f"start must be an integer, not {type(start).__name__}")
        if not 0 <= start < 1 << 63:
            raise ValueError(f"start must be 0 or more, not {start}")
        state = {} if state is None else state
        loop = Loop(self._worker, count, state, int(start))
        loop.rehearses = bool(rehearse)
        loop.watch(Bindings(state).watch(CallerFrame.of_this_function()))
        return iter(loop)

    def retry(self, work: Callable[[Attempt], Result]) -> Result | None:
        """Calls `work` on every member, and after a fault again on the survivors.

        It returns the result on all of them or on none. A worker that is still joining has no
        state to work on, and gets None at once.
        """
        if not callable(work):
            raise TypeError(f"work must be callable, not {type(work).__name__}")
        worker = self._initialised()
        return (
            None
            if self.status is Status.JOINING and not worker.lifecycle.in_steps
            else retry(worker, work)
        )

    def agree(self, flag: bool) -> bool:
        """A logical AND with the same answer on all survivors, also in a revoked generation.

        In a step that has not committed, a fault that leaves it undecided raises instead.
        """
        worker = self._worker
        return worker.voting.agree(worker.usable_group(), bool(flag), in_step=worker.step_open)

    def shrink(self, exclude: Iterable[int] = (), *, timeout: float | None = None) -> None:
        """Moves on to the next generation, without the lost ranks and anybody's excluded ones.

        Every other member must call it too. An excluded rank need not, and gets `Evicted`.
        """
        worker = self._outside_loop("shrink")
        group = worker.usable_group()
        ids = {group.generation.member_ids[group.place.other(r, "exclude")] for r in exclude}
        # A generation that had formed before this call knew nothing of its exclusions.
        while ids := ids.intersection(worker.advance(pb.Report.SHRINK, ids, timeout).member_ids):
            pass
        worker.announce()

    def grow(self, *, timeout: float | None = None) -> None:
        """Called by all members and by joiners; admits the joiners that wait, and drops the lost.

        Below `min_size` it waits for enough of them. It transfers no state.
        """
        worker = self._outside_loop("grow")
        worker.rejoin_if_removed()
        if worker.voting.leaving:
            raise worker.depart()
        generation = worker.advance(pb.Report.GROW, (), timeout)
        # Members inside a loop have a state that only `steps` can give this worker.
        if not (worker.lifecycle.holder or generation.formed_in_steps or worker.loops_begun):
            worker.set_holder(True)
            worker.end_probation()
        if worker.lifecycle.holder:
            worker.announce()

    def revoke(self) -> None:
        """Fails this generation's work on all members, and keeps them in the job."""
        if (group := self._worker.group) is not None and self._worker.lifecycle.exit_reason is None:
            group.generation.revoke()

    def leave(self) -> None:
        """Asks to leave after the step in progress; `Released` follows. Safe in a signal handler.

        A worker that has not used `steps` leaves at its next call instead.
        """
        self._worker.voting.leaving = True
        self._take_slow_path()

    def abort(self) -> None:
        """Fails local work and leaves at once, with no peer's help."""
        self._worker.abort("this communicator was aborted")
        self._worker.free_soon()

    def close(self) -> None:
        """Finishes local work and leaves. That fails only the calls that still need this rank.

        It raises if the last checkpoint that this worker was to save is missing.
        """
        worker = self._worker
        if worker.unsaved is not None and worker.unfinished is None:
            worker.abort(str(worker.unsaved))
        worker.close(End.CLOSED)  # It saves an unfinished loop, which may fail too.
        unsaved, worker.unsaved = worker.unsaved, None
        if unsaved is not None:
            raise unsaved

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        worker = self._worker
        ran_past_job = (
            worker.skipped_loops and worker.lifecycle.exit_reason is None and error is None
        )
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            failure = worker.lifecycle.failure if worker.lifecycle.has_failed else None
            detail = failure.detail if failure else f"it raised {type(error).__name__}"
            try:
                worker.pass_state_on(End.ABORTED, detail)
            finally:
                worker.abort(detail)
            worker.unsaved = None  # It has been logged, and must not hide this error.
        self.close()
        if ran_past_job:
            raise RuntimeError(
                f"job {self.job!r} is in a later loop than this worker's last, so its state was "
                "never filled; every worker must make the same calls to steps()"
            )

    def _usable_group(self) -> Group:
        group = self._worker.usable_group()
        self._allow_fast_path(group)
        # A signal handler or another thread may have come in between.
        if self._worker.voting.leaving or self._worker.lifecycle.exit_reason:
            self._take_slow_path()
        return group

    def _outside_loop(self, name: str) -> Worker:
        if self._worker.lifecycle.in_steps:
            raise RuntimeError(f"{name}() cannot be called inside steps(), which does so by itself")
        return self._initialised()
