"""Workers that failed before they could join, and when founders stop waiting for them."""

import math

from elastic_comm.controller.actions import Code, Moment, Refusal
from elastic_comm.controller.checks import ADDRESS_LENGTH_MAX, one_line
from elastic_comm.controller.run import Run
from elastic_comm.proto import control_pb2 as pb

GRACE_S = 3.0  # For a second try, such as on the CPU, or for a spare.
MEMORY_S = 60.0  # While no founder waits. Longer, and a new start would meet more stale news.
DROPOUTS_MAX = 4096

Seat = tuple[str, int | None, int | None]


class Dropouts:
    def __init__(self) -> None:
        self._causes: dict[Seat, str] = {}
        self._forget_at = self._hopeless_since = math.inf

    def __bool__(self) -> bool:
        return bool(self._causes)

    def add(self, request: pb.WithdrawRequest, now: float) -> None:
        member = request.member
        if len(self._causes) < DROPOUTS_MAX:
            where = f"process {member.pid} on {one_line(member.host)}"
            self._causes[_seat(member)] = f"{where} failed in init: {one_line(request.detail)}"
        nobody_is_left_to_tell = 0 < request.size <= len(self._causes)
        self._forget_at = now if nobody_is_left_to_tell else now + MEMORY_S

    def arrived(self, member: pb.Member) -> None:
        if self._causes:
            self._causes.pop(_seat(member), None)

    def forget(self) -> None:
        self._causes.clear()
        self._hopeless_since = math.inf

    def watch(self, run: Run | None, moment: Moment) -> None:
        """Turns the founders away once all who are missing have dropped out."""
        if not self._causes or (run is not None and run.under_way):
            self.forget()
        elif run is None or not run.free_seats:
            if moment.reached(self._forget_at):
                self.forget()
        elif run.free_seats > len(self._causes):
            self._hopeless_since = math.inf
        else:
            self._hopeless_since = min(self._hopeless_since, moment.now)
            if moment.reached(self._hopeless_since + GRACE_S):
                run.refuse_founders(Refusal(Code.FAILED_PRECONDITION, self._sentence()), moment.now)
                self.forget()

    def _sentence(self) -> str:
        first, *others = self._causes.values()
        more = f" ({len(others)} more failed too)" if others else ""
        return f"the job cannot start, because {first}{more}"


def _seat(member: pb.Member) -> Seat:
    """What a worker has in common with its own next try."""
    host = member.host[:ADDRESS_LENGTH_MAX]
    if member.HasField("local_rank"):
        return host, member.local_rank, None
    return host, None, member.pid
