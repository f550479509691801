"""What the GPU data path needs from the rest of a communicator."""

from collections.abc import Sequence
from typing import Any, Protocol

from elastic_comm.core.calls import Signature
from elastic_comm.errors import Timeout

# How long the work of a failed call gets to end. It may be queued behind the user's own.
GRACE_SECONDS = 2.0
STUCK = "work that was queued on its GPU did not end in time"


class Fabric(Protocol):
    """Ranks of one generation. Blocking methods have deadlines, and raise its error."""

    @property
    def number(self) -> int:
        """The generation."""

    @property
    def rank(self) -> int: ...

    @property
    def member_ids(self) -> Sequence[str]:
        """In rank order. An id names the same process in every generation."""

    @property
    def whole(self) -> "Fabric":
        """That of all ranks of the generation."""

    @property
    def is_whole(self) -> bool: ...

    @property
    def numbering(self) -> tuple[Any, int, int, int]:
        """The engine's generation, the lane and the peer or -1 that number its calls; its size."""

    def shares_memory(self) -> bool:
        """Whether `fetch` can reach every rank. The same answer on all of them."""

    def exchange(self, signature: Signature, row: bytes) -> list[bytes]:
        """Gathers equally long rows from all ranks, on behalf of the call with that signature."""

    def offer(self, name: str, descriptor: int) -> None:
        """Lets members fetch a copy of a file descriptor, until it is withdrawn."""

    def withdraw(self, name: str) -> None: ...

    def fetch(self, rank: int, name: str) -> int:
        """A new descriptor for what `rank` has offered under `name`."""

    def try_fetch(self, rank: int, name: str) -> int | None:
        """The same, where it is no fault if the offer or its rank has gone."""

    def note_call(self, signature: Signature) -> int:
        """Numbers a call that runs on the GPU, in one sequence with those on the host."""

    def is_stopped(self) -> bool: ...

    def report_mismatch(self, call_number: int, rank: int) -> None:
        """Revokes the generation, because `rank` made another call under that number."""

    def report_timeout(self, call_number: int, rank: int) -> None:
        """Revokes the generation, because `rank` did not do its part of that call in time.

        A lane with the number 0 stands for its latest call.
        """

    def report_failure(self, detail: str) -> None:
        """Revokes the generation for a reason of this rank's own."""

    def check_for_deserters(self) -> None:
        """Revokes the generation if a member has left without one of its calls. Never blocks."""

    def error(self) -> BaseException | None:
        """What to raise, once the generation is revoked or a member has stopped taking part."""


def give_up(fabric: Fabric) -> BaseException:
    """Revokes the generation because its GPU work does not end, and returns what to raise."""
    fabric.report_failure(STUCK)
    return fabric.error() or Timeout(STUCK)
