"""What a worker notes about its gradient in one attempt at a step, and tells the others."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from elastic_comm.torch.guard.summary import LANES, Summariser, Summary, arithmetic_of
from elastic_comm.torch.guard.verdict import WILD, Result, exceeds, outliers

Tensor = Any
Rows = NDArray[np.void]

_FIELDS: list[tuple[Any, ...]] = [
    *(("samples", "i8"), ("discards", "i8"), ("peak", "f8", 2)),
    # What the guard knows from earlier steps, for a worker that was not there.
    *(("usual", "f8", 2), ("blame", "i8", 2), ("depends_on_rank", "i8")),
]
_DETAILS: list[tuple[Any, ...]] = [
    *(("arithmetic", "i8"), ("norm", "f8", 2)),
    *(("sums", "f8", (2, LANES)), ("checksums", "i8", (2, LANES))),
]
_SHORT, _LONG = np.dtype(_FIELDS), np.dtype(_FIELDS + _DETAILS)


class Team(NamedTuple):
    """The workers of a step, replica by replica. Within this package, ranks are the team's."""

    group: Any
    ranks: Sequence[int]  # The communicator's.
    rank: int
    replica_size: int = 1
    tp: int = 1  # So many neighbours have the same samples.
    idle: tuple[int, ...] = ()  # Joiners that take no samples. Only `Elastic` has any.

    @property
    def shares(self) -> int:
        """Into how many a step's samples are dealt."""
        return self.size // self.tp - len(self.idle)

    def share_of(self, rank: int) -> int | None:
        return None if rank in self.idle else (rank - bisect.bisect(self.idle, rank)) // self.tp

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def fsdp(self) -> int:
        return self.replica_size // self.tp

    @property
    def stride(self) -> int:
        """So many neighbours pass their work on together: a replica, if there is another."""
        return self.replica_size if self.size > self.replica_size else self.tp

    @property
    def units(self) -> int:
        return self.size // self.stride

    def replicas(self) -> list[range]:
        firsts = range(0, self.size, self.replica_size)
        return [range(first, first + self.replica_size) for first in firsts]


class Inspection:
    """Its two stages are the worker's `own` gradient, and the `shard` that FSDP2 sums it into."""

    def __init__(
        self, team: Team, shift: int, discards: Sequence[int], device: Any, *, detailed: bool
    ) -> None:
        self.team, self.shift, self.is_detailed, self._device = team, shift, detailed, device
        self.source = self._source_of(team.rank)  # The rank whose work this one does.
        self.discards = discards[self.source] if discards else 0  # Its random numbers follow it.
        self.own = Summariser(device, detailed=detailed)
        self.shard = Summariser(device if team.fsdp > 1 else None, detailed=detailed)
        self._trace: list[Tensor] = []

    def _source_of(self, rank: int) -> int:
        return (rank + self.shift * self.team.stride) % self.team.size

    def note_input(self, tensor: Tensor) -> None:
        """Of a collective within the replica."""
        if self.is_detailed:
            peak = tensor.detach().abs().max() if tensor.numel() else torch.zeros(())
            self._trace.append(peak)

    def exchange(
        self,
        samples: int,
        discards: int,
        usual: NDArray[np.float64],
        blame: tuple[int, int],
        depends_on_rank: bool,
    ) -> Rows:
        """Collective. Returns a row for each rank."""
        peak, *details = zip(self.own.result(), self.shard.result(), strict=True)
        values = samples, discards, peak, usual, blame, depends_on_rank
        if self.is_detailed:
            row = np.array([(*values, arithmetic_of(self._device), *details)], _LONG)
        else:
            row = np.array([values], _SHORT)
        rows: Rows = self.team.group.all_gather(row.view(np.uint8)).view(row.dtype)
        return rows

    def exchange_traces(self) -> list[list[float]]:
        """Collective. For each rank, the peak of each input to a collective."""
        group, own = self.team.group, np.array([float(each) for each in self._trace])
        lengths = group.all_gather(np.array([len(own)])).tolist()
        rows = group.all_gather(np.pad(own, (0, max(lengths) + 1 - len(own)))[None])
        return [row[:length].tolist() for row, length in zip(rows, lengths, strict=True)]

    def results(self, rows: Rows, *, compares_bits: bool) -> list[list[Result]]:
        """For each stage, those of the ranks that have computed something."""
        team, found = self.team, []
        largest_term = float(rows["peak"][:, 0].max())
        for stage, peaks in enumerate(rows["peak"].T.tolist()):
            results = []
            for rank, is_outlier in enumerate(outliers_in(rows)[stage]):
                row, summary, arithmetic = rows[rank], Summary(peaks[rank]), 0
                if not row["samples"] and not peaks[rank]:
                    continue
                if self.is_detailed:
                    details = (row[name][stage] for name in ("norm", "sums", "checksums"))
                    summary = Summary(peaks[rank], *details)
                    arithmetic = int(row["arithmetic"]) * compares_bits
                work: object = self._source_of(rank), int(row["discards"])
                if stage and team.stride < team.replica_size:
                    work = object()  # No other worker holds that shard.
                is_impossible = stage and exceeds(peaks[rank], largest_term, WILD)
                results.append(
                    Result(rank, work, summary, arithmetic, is_outlier, bool(is_impossible))
                )
            found.append(results if team.fsdp > 1 or not stage else [])
        return found


def outliers_in(rows: Rows) -> list[list[bool]]:
    """For each stage and rank. Shards differ by nature, so one counts only beside its terms."""
    (own, shards), usual = rows["peak"].T.tolist(), rows["usual"].max(axis=0).tolist()
    largest_term = max(filter(math.isfinite, own), default=0.0)
    return [outliers(own, usual[0]), outliers(shards, max(usual[1], largest_term))]
