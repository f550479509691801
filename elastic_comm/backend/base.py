"""The interface of a backend: one way to run calls, such as the host's engine or NCCL."""

# The hooks are optional.
# ruff: noqa: B027

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from elastic_comm.backend.group import Group
from elastic_comm.backend.work import CallWork, Operation
from elastic_comm.core.calls import Signature
from elastic_comm.core.validate import Call

# Both take a collective, `x`, `out`, `op` and a root or peer; the second takes a timeout too,
# and may be given a stream in place of the current one.
FastCall = Callable[[int, Any, Any, Any, Any], bool | None]
FastStart = Callable[..., CallWork | None]
Takes = Callable[[Signature], bool]  # Whether routing gives such a GPU call to this backend.


def decline(*call: object) -> None:
    """The fast path that knows no call."""


class Request(NamedTuple):
    call: Call
    timeout: float
    blocking: bool = True
    in_batch: bool = False
    may_change: bool = False  # Later work in the stream may overwrite what this send reads.

    def overlaps(self, stream: int) -> bool:
        """Whether the call runs beside the step's compute, so that its time is no wait."""
        return not self.blocking and stream != 0


class Backend(ABC):
    """One serves all groups and generations of a communicator. Only `submit` is required.

    `enter`, `drain`, `poll`, `revoke` and `close` reach the backend that was made last first, so a
    backend stops before those that it builds on.
    """

    # Whether a call is on the caller's GPU stream when `submit` returns. The backend then follows
    # it, and must `drain`. Other calls are followed, bounded and drained by the dispatcher.
    is_stream_ordered: ClassVar[bool] = False

    @abstractmethod
    def submit(self, work: CallWork, request: Request) -> Operation | None:
        """Starts a call in `work.group`. None declines it, which all its ranks must do alike.

        A failure must revoke the generation, and every wait must end by `request.timeout`.
        """

    def run(self, group: Group, call: Call, timeout: float) -> bool:
        """A shortcut for a whole blocking call. False if it takes `submit` and `finish`."""
        return False

    def finish(self, work: CallWork) -> Any:
        """Ends a blocking call, and returns its result."""
        return work.result if self.is_stream_ordered else work.wait()

    def fast_path(self, group: Group, takes: Takes) -> tuple[FastCall, FastStart]:
        """What blocking and other calls try before they are checked. False means the slow path.

        It must leave alone the GPU's collectives for which `takes` is false.
        """
        return group.executor.fast_call, decline

    def batching(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds neighbours in a batch. It may hold them back, to start them together."""
        return contextlib.nullcontext()

    def adopt(self, child: Group) -> None:
        """Collective, for the ranks of a child that `split` has just made."""

    def enter(self, whole: Group) -> None:
        """The user's threads move to a new generation."""

    def forget_plans(self) -> None:
        """A group's tuning has changed. No call is in flight."""

    def drain(self, whole: Group) -> None:
        """Waits for every call that it follows. A failure shows in the generation, or is raised."""

    def leave(self) -> None:
        """After the last `drain`, before an orderly close: ends what it does for other ranks."""

    def is_busy(self) -> bool:
        """Whether a call that can `run_ahead` is on the GPU. Any thread may ask."""
        return False

    def poll(self) -> None:
        """Notices ends, failures and deadlines. Any thread may call it, and it never blocks."""

    def revoke(self, generation: int) -> None:
        """Ends that generation's waits. Any thread may call it, and it never blocks."""

    def close(self) -> None:
        """Frees what it holds. It may be called twice."""
