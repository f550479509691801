"""What the controller needs of a store: one value for each job, changed by compare-and-swap."""

from typing import NamedTuple, Protocol

ABSENT = 0  # The revision of a job that is not stored.


class StoreError(OSError):
    """The store did not answer, or refused. A write may have landed all the same."""


class StoreEntry(NamedTuple):
    value: bytes | None
    revision: int  # Never repeats for a job, even after a deletion; ABSENT where value is None.


class Store(Protocol):
    async def load(self) -> dict[str, StoreEntry]:
        """Every job."""

    async def swap(self, job: str, revision: int, value: bytes | None) -> StoreEntry:
        """Writes `value`, or deletes for None, if the job is still at `revision`.

        Either way it returns what is stored now, so repeating a swap of unknown outcome is safe and
        tells what became of it.
        """

    async def close(self) -> None: ...
