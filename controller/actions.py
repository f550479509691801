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
    ABORTED = enum.auto()  # Worth another try.


class Refusal(Exception):
    """A request that was not carried out, with a sentence for the user."""

    def __init__(self, code: Code, sentence: str) -> None:
        super().__init__(sentence)
        self.code = code


@dataclass(frozen=True, slots=True)
class View:
    """A pb.View whose parts are shared with other workers' views until it is sent."""

    record: pb.Record
    fault: pb.Fault | None = None
    local_rank: int | None = None
    others: tuple[pb.Member, ...] = ()
    loop: int = 0

    def message(self) -> pb.View:
        return pb.View(
            record=self.record,
            fault=self.fault,
            local_rank=self.local_rank,
            others=self.others,
            loop=self.loop,
        )


@dataclass(frozen=True, slots=True)
class Send:
    """Send this view, in place of any that is still unsent."""

    stream: int
    view: View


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


Action = Send | Close | Write | Recovered


class Moment:
    """The present. It notes the earliest future time asked about, so no deadline is forgotten."""

    def __init__(self, now: float) -> None:
        self.now = now
        self.next_deadline = math.inf

    def reached(self, deadline: float) -> bool:
        if deadline > self.now:
            self.next_deadline = min(self.next_deadline, deadline)
        return deadline <= self.now
