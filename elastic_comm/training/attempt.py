"""What a step and a `retry` have in common: one attempt at work that all members do or redo."""

import operator
import time
from collections.abc import Callable

from elastic_comm.backend.group import Group
from elastic_comm.errors import CommError, JobEnded, MismatchError
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.runtime.worker import Worker

QUICK_RETRIES = 2
ERROR_LENGTH_MAX = 120  # The controller keeps 300 characters of a goodbye.


class Attempt:
    """One attempt at the work of `comm.retry`."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._share: tuple[int, int, int] | None = None
        self._name_samples: Callable[[], str] | None = None  # For an error, in place of the share.

    def share(self, count: int) -> slice:
        """This rank's slice of `range(count)`. The shares cover it exactly; one may be empty."""
        if operator.index(count) < 0:
            raise ValueError(f"count must be 0 or more, not {count}")
        rank, size = self._group.place
        start, stop = count * rank // size, count * (rank + 1) // size
        self._share = start, stop, count
        return slice(start, stop)

    def _samples(self) -> str:
        if self._name_samples is not None:
            return self._name_samples()
        return "share {}:{} of {}".format(*self._share) if self._share else ""

    def _fail(self, worker: Worker, what: str, error: BaseException) -> None:
        """Has the others redo the work."""
        generation = self._group.generation
        if not isinstance(error, CommError):
            # This rank is probably on its way out, and should not be counted into the next group.
            worker.voting.stop_recovering(withdraw=False)
        # A CommError need not have come from this generation: a wait that timed out is one too.
        generation.revoke_because(f"raised {type(error).__name__} in {what}")
        if isinstance(error, CommError | MismatchError | JobEnded):
            return
        if isinstance(error, Exception):
            said = _in_a_line(error)
            samples = f", with {samples}" if (samples := self._samples()) else ""
            again = " on one worker after another" * bool(_earlier_failures(worker))
            detail = f"{what} failed{again}, by {said}{samples}"
            is_new = worker.lifecycle.on_probation and generation.rank in generation.newcomers
            worker.note_failure(detail, is_a_newcomers=is_new)
            error.add_note(
                f"{what} failed{again}, here on {generation.name(generation.rank)}{samples}"
            )


def _in_a_line(error: Exception) -> str:
    """A data loader's error has the first one's traceback for its text."""
    lines, kind = str(error).strip().splitlines() or [""], type(error).__name__
    line = next(
        (each for each in lines[::-1] if each.startswith(f"{kind}: ")), f"{kind}: {lines[0]}"
    )
    return line.removesuffix(": ")[:ERROR_LENGTH_MAX]


def _earlier_failures(worker: Worker) -> dict[int, pb.Departure]:
    """By generation: a member whose own code failed where this one is now."""
    lifecycle = worker.lifecycle
    place = pb.Position(loop=lifecycle.position.loop, steps=lifecycle.position.steps)
    return {
        each.generation: each
        for each in lifecycle.view.record.departures
        if each.reason != pb.Departure.DIED
        and each.generation < worker.generation
        and each.progress.step_failed
        and each.progress.position == place
    }


def refuse_to_fail_in_turn(worker: Worker) -> None:
    """One failure may be the worker's. After a second, the rest would only follow."""
    if len(failures := _earlier_failures(worker)) > 1:
        latest, lifecycle = failures[max(failures)].detail, worker.lifecycle
        cause = latest.partition(" (")[2].removesuffix(")") or latest
        worker.note_failure(cause)
        worker.hands_over = False
        listed = "; ".join(each.detail for each in failures.values())
        raise JobEnded(
            f"job {lifecycle.job!r} stops, since every worker would fail alike: {listed}"
        )


class Discards:
    """Counts the attempts in a row that have failed with the same members."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.count, self._members = 0, tuple[str, ...]()

    def add(self, group: Group, what: str, error: BaseException | None) -> float:
        """Raises at the limit. Returns the seconds for which it has paused."""
        generation = group.generation
        self.count = self.count + 1 if generation.member_ids == self._members else 1
        self._members = generation.member_ids
        is_at_limit = self.count >= self._worker.agent.config.max_discards
        if is_at_limit and not generation.outlasts_mismatch:
            raise RuntimeError(
                f"{generation.context()}: {what} was discarded {self.count} times in a row with "
                f"the same members; the last cause: {error or 'step.discard()'}"
            ) from error
        _drop_frames(error)
        if is_at_limit:
            self._worker.dismiss_newcomers(f"has seen {what} fail {self.count} times since a join")
            self.count = 0
        if error is None or self.count <= QUICK_RETRIES:
            return 0.0
        # Gives the controller time to tell a lasting fault from a passing one.
        seconds = min(2.0 ** (self.count - QUICK_RETRIES) / 32, 0.5) * generation.link_timeout
        time.sleep(seconds)
        return seconds


def _drop_frames(error: BaseException | None) -> None:
    """They hold the failed attempt's locals, such as activations. The next needs that memory."""
    if error is not None:
        causes = error.__cause__, error.__context__
        error.__traceback__ = error.__cause__ = error.__context__ = None
        for cause in causes:
            _drop_frames(cause)
