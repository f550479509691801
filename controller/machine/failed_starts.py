"""Workers that failed before they could join, and when founders stop waiting for them.

A wrong refusal costs a start, and a missed one only time. So every doubt counts for waiting.
"""

import math
from collections import deque
from dataclasses import dataclass

from elastic_comm.controller.machine.actions import Code, Moment, Refusal
from elastic_comm.controller.machine.checks import one_line
from elastic_comm.controller.machine.run import Run
from elastic_comm.proto import control_pb2 as pb

GRACE_S = 3.0  # For a second try, such as on the CPU, or for a spare.
MEMORY_S = 60.0  # While no founder waits.
DROPOUTS_MAX = 1024


@dataclass(frozen=True, slots=True)
class _Dropout:
    host: str
    pid: int
    size: int
    cause: str
    at: float


class Dropouts:
    def __init__(self) -> None:
        self._dropouts: list[_Dropout] = []  # The oldest first.
        self._stand_ins: deque[str] = deque(maxlen=DROPOUTS_MAX)  # Member ids.
        self._hopeless_since = math.inf

    def __bool__(self) -> bool:
        return bool(self._dropouts)

    def add(self, request: pb.WithdrawRequest, now: float) -> None:
        member, cause = request.member, one_line(request.detail)
        self._take_seat(member, request.process_age, now)
        if len(self._dropouts) < DROPOUTS_MAX:
            host = one_line(member.host)
            self._dropouts.append(_Dropout(host, member.pid, request.size, cause, now))
        if len(self._of_size(request.size)) >= request.size:  # Nobody is left to be told.
            self._dropouts = [each for each in self._dropouts if each.size != request.size]

    def arrived(self, member: pb.Member, process_age: float, now: float) -> None:
        """A member fills one seat, however often it connects."""
        if member.id not in self._stand_ins and self._take_seat(member, process_age, now):
            self._stand_ins.append(member.id)

    def _take_seat(self, member: pb.Member, process_age: float, now: float) -> bool:
        """A process stands in for its own earlier try, or for one that failed before it began."""
        if not self._dropouts:
            return False
        process = one_line(member.host), member.pid
        own = [each for each in self._dropouts if (each.host, each.pid) == process]
        if stands_in := bool(own) or self._dropouts[0].at <= now - process_age:
            self._dropouts.remove(own[0] if own else self._dropouts[0])
        return stands_in

    def watch(self, run: Run | None, moment: Moment) -> None:
        """Turns the founders away once all who are missing have dropped out."""
        since, self._hopeless_since = self._hopeless_since, math.inf
        if not self._dropouts:
            self._stand_ins.clear()
        elif run is not None and run.under_way:
            self._dropouts.clear()
        elif run is None or run.abandoned or not run.free_seats:
            while self._dropouts and moment.reached(self._dropouts[0].at + MEMORY_S):
                del self._dropouts[0]
        elif len(missing := self._of_size(run.record.spec.size)) >= run.free_seats:
            self._hopeless_since = min(since, moment.now)
            if moment.reached(self._hopeless_since + GRACE_S):
                run.refuse_founders(_refusal(missing), moment.now)
                self._dropouts, self._hopeless_since = [], math.inf

    def _of_size(self, size: int) -> list[_Dropout]:
        return [each for each in self._dropouts if each.size == size]


def _refusal(missing: list[_Dropout]) -> Refusal:
    first, others = missing[0], len(missing) - 1
    sentence = f"it cannot start: process {first.pid} on {first.host} failed in init: {first.cause}"
    more = f" ({others} more failed too)" if others else ""
    return Refusal(Code.FAILED_PRECONDITION, sentence + more)
