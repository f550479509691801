"""What the state machine asks its surroundings to do."""

import enum
import math
from dataclasses import dataclass

from elastic_comm.proto import control_pb2 as pb


class Code(enum.Enum):
    """Named after gRPC's status codes."""

    INVALID_ARGUMENT = enum.auto()
    FAILED_PRECONDITION = enum.auto()
    NOT_FOUND = enum.auto()
    # These are worth another try.
    ABORTED = enum.auto()
    RESOURCE_EXHAUSTED = enum.auto()
    UNAVAILABLE = enum.auto()


class Refusal(Exception):
    """A request that was not carried out, with a sentence for the user."""

    def __init__(self, code: Code, sentence: str) -> None:
        super().__init__(sentence)
        self.code = code


class NotLeading(Refusal):
    """`leader` is where to ask instead, if that is known."""

    def __init__(self, sentence: str, leader: str = "") -> None:
        super().__init__(Code.UNAVAILABLE, sentence)
        self.leader = leader


@dataclass(frozen=True, slots=True)
class PendingView:
    """A pb.View whose parts are shared with other workers' views until it is sent."""

    record: pb.Record
    fault: pb.Fault | None = None
    local_rank: int | None = None
    others: tuple[pb.Member, ...] = ()
    loop: int = 0
    arrived: int = 0
    report_seconds: float = 1.0


@dataclass(frozen=True, slots=True)
class SendView:
    """Send this view, in place of any that is still unsent."""

    stream: int
    view: PendingView


@dataclass(frozen=True, slots=True)
class Announce:
    """Send this view to all these members, each with the local rank that it was last sent."""

    streams: list[int]
    view: PendingView


@dataclass(frozen=True, slots=True)
class Close:
    """End the stream after its last view: with OK, or with the refusal."""

    stream: int
    refusal: Refusal | None = None


@dataclass(frozen=True, slots=True)
class Write:
    """Swap this for the stored record, or delete that for None, then call `Job.written`."""

    record: pb.Record | None


@dataclass(frozen=True, slots=True)
class Recovered:
    """A generation was stored this long after the first news of a fault in the one before."""

    seconds: float


Action = SendView | Announce | Close | Write | Recovered


class Moment:
    """The present. It notes the earliest future time asked about, so no deadline is forgotten."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.next_deadline = math.inf

    def reached(self, deadline: float) -> bool:
        if deadline > self.now:
            self.next_deadline = min(self.next_deadline, deadline)
        return deadline <= self.now
