"""Workers that failed before they could join, and when initial members stop waiting for them.

A wrong refusal fails the job's start, and a missed one only costs time. So in every unclear case
the members keep waiting.
"""

import math
from collections import deque
from dataclasses import dataclass

from elastic_comm.controller.machine.actions import Code, Moment, Refusal
from elastic_comm.controller.machine.checks import one_line
from elastic_comm.controller.machine.run import Run
from elastic_comm.proto import control_pb2 as pb

GRACE_SECONDS = 3.0  # For a second try, such as on the CPU, or for a spare.
MEMORY_SECONDS = 60.0  # While no initial member waits.
FAILED_STARTS_MAX = 1024


@dataclass(frozen=True, slots=True)
class _FailedStart:
    host: str
    pid: int
    size: int
    cause: str
    at: float


class FailedStarts:
    def __init__(self) -> None:
        self._failures: list[_FailedStart] = []  # The oldest first.
        self._replacements: deque[str] = deque(maxlen=FAILED_STARTS_MAX)  # Member ids.
        self._all_failed_since = math.inf

    def __bool__(self) -> bool:
        return bool(self._failures)

    def add(self, request: pb.WithdrawRequest, now: float) -> None:
        member, cause = request.member, one_line(request.detail)
        self._replace_one(member, request.process_age, now)
        if len(self._failures) < FAILED_STARTS_MAX:
            host = one_line(member.host)
            self._failures.append(_FailedStart(host, member.pid, request.size, cause, now))
        if len(self._of_size(request.size)) >= request.size:  # Nobody is left to be told.
            self._failures = [each for each in self._failures if each.size != request.size]

    def arrived(self, member: pb.Member, process_age: float, now: float) -> None:
        """A member replaces at most one failed start, however often it connects."""
        if member.id not in self._replacements and self._replace_one(member, process_age, now):
            self._replacements.append(member.id)

    def _replace_one(self, member: pb.Member, process_age: float, now: float) -> bool:
        """A process replaces its own earlier try, or one that failed before it began."""
        if not self._failures:
            return False
        process = one_line(member.host), member.pid
        own = [each for each in self._failures if (each.host, each.pid) == process]
        if replaces := bool(own) or self._failures[0].at <= now - process_age:
            self._failures.remove(own[0] if own else self._failures[0])
        return replaces

    def watch(self, run: Run | None, moment: Moment) -> None:
        """Refuses the waiting workers once all who are missing have failed to start."""
        since, self._all_failed_since = self._all_failed_since, math.inf
        if not self._failures:
            self._replacements.clear()
        elif run is not None and run.under_way:
            self._failures.clear()
        elif run is None or run.abandoned or not run.members_missing:
            while self._failures and moment.reached(self._failures[0].at + MEMORY_SECONDS):
                del self._failures[0]
        elif len(missing := self._of_size(run.record.spec.size)) >= run.members_missing:
            self._all_failed_since = min(since, moment.now)
            if moment.reached(self._all_failed_since + GRACE_SECONDS):
                run.refuse_initial_members(_refusal(missing), moment.now)
                self._failures, self._all_failed_since = [], math.inf

    def _of_size(self, size: int) -> list[_FailedStart]:
        return [each for each in self._failures if each.size == size]


def _refusal(missing: list[_FailedStart]) -> Refusal:
    first, others = missing[0], len(missing) - 1
    sentence = f"it cannot start: process {first.pid} on {first.host} failed in init: {first.cause}"
    more = f" ({others} more failed too)" if others else ""
    return Refusal(Code.FAILED_PRECONDITION, sentence + more)
