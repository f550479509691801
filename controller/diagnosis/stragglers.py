"""Finds slow ranks and slow links in the members' intervals. It reads no clock, and compares none.

A rank is judged by the time that it computes, which waiting for others does not lengthen. A link is
judged by how long a frame takes to arrive once it has begun to, which a late sender does not.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median_low
from typing import NamedTuple

from elastic_comm.proto import telemetry_pb2 as tpb

# Intervals in a row that change a verdict. One slow step moves a mean, so means need more.
INTERVALS, INTERVALS_OF_MEANS = 4, 32
SCORE_WEIGHT = 0.4  # Of the newest interval.
# A rank that delays the step by less than this is not worth a name.
DELAY_SECONDS_MIN, DELAY_SHARE_MIN = 0.0005, 0.02
LINK_FACTOR = 4.0  # How many times slower than the others a slow link is.
LINK_STEP_SHARE_MIN, LINK_TRANSFER_SHARE_MIN = 0.1, 0.25
LINKS_MAX = 64

Intervals = Mapping[str, tpb.Window]  # By member.


class Expectation(NamedTuple):
    seconds: float
    seconds_per_load: float

    @classmethod
    def of(cls, times_and_loads: list[tuple[float, float]]) -> "Expectation":
        working = [each for each in times_and_loads if each[1] > 0] or [
            (seconds, 1.0) for seconds, _ in times_and_loads
        ]
        return cls(
            median_low(seconds for seconds, _ in working),
            median_low(seconds / load for seconds, load in working),
        )

    def ratio(self, seconds: float, load: float, step_seconds: float) -> float:
        """A larger share excuses a longer time; a smaller one does not demand a shorter."""
        expected = max(self.seconds, self.seconds_per_load * load)
        # So that no ratio is large where the delay is small.
        floor = max(DELAY_SECONDS_MIN, DELAY_SHARE_MIN * step_seconds) * 10
        return max(1 + (seconds - expected) / max(expected, floor), 0.0)


@dataclass
class Verdict:
    """Changes only after several intervals in a row that speak against it."""

    slow: bool = False
    _contrary: int = 0

    def weigh(self, slow: bool, intervals: int = INTERVALS) -> None:
        self._contrary = self._contrary + 1 if slow != self.slow else 0
        if self._contrary >= (INTERVALS if self.slow else intervals):
            self.slow, self._contrary = slow, 0

    @property
    def is_quiet(self) -> bool:
        return not (self.slow or self._contrary)


class RankVerdict:
    def __init__(self) -> None:
        self.score = 1.0
        self._steady, self._fitful = Verdict(), Verdict()

    @property
    def slow(self) -> bool:
        return self._steady.slow or self._fitful.slow

    def weigh(self, of_quartiles: float, of_means: float, threshold: float) -> None:
        # A straggler is cleared only well below the threshold, so that it does not flap.
        limit = (1 + threshold) / 2 if self.slow else threshold
        self._steady.weigh(of_quartiles > limit)
        self._fitful.weigh(of_means > limit, INTERVALS_OF_MEANS)
        ratio = max(of_quartiles, of_means) if self._fitful.slow else of_quartiles
        self.score += SCORE_WEIGHT * (ratio - self.score)


def weigh_ranks(
    intervals: Intervals, verdicts: dict[str, RankVerdict], thresholds: Mapping[str, float]
) -> None:
    quartiles = Expectation.of([(each.compute_seconds, each.load) for each in intervals.values()])
    means = Expectation.of([(each.mean_compute_seconds, each.load) for each in intervals.values()])
    for member, interval in intervals.items():
        if member not in verdicts:
            verdicts[member] = RankVerdict()
        verdicts[member].weigh(
            quartiles.ratio(interval.compute_seconds, interval.load, interval.step_seconds),
            means.ratio(interval.mean_compute_seconds, interval.load, interval.step_seconds),
            thresholds[member],
        )


class LinkVerdicts:
    """Verdicts on links, each named by its source's and its target's member."""

    def __init__(self) -> None:
        self.verdicts: dict[tuple[str, str], Verdict] = {}
        self.samples: dict[tuple[str, str], tpb.LinkSample] = {}
        self._best_pace = float("inf")

    def weigh(self, intervals: Intervals, members: Mapping[int, str], has_one_path: bool) -> None:
        """`members` is by rank. A lone path is compared with its own best time."""
        paces = sorted(_pace(w.usual_link) for w in intervals.values() if w.usual_link.bytes)
        usual = paces[(len(paces) - 1) // 4] if paces else float("inf")
        self._best_pace = min(self._best_pace, usual) if has_one_path else usual
        found = {
            (members[link.rank], target): link
            for target, interval in intervals.items()
            for link in interval.slowest_links
            if link.rank in members and _holds_up(link, interval, self._best_pace)
        }
        for key in sorted(found, key=lambda key: -found[key].seconds):
            if key in self.verdicts or len(self.verdicts) < LINKS_MAX:
                self.verdicts.setdefault(key, Verdict())
                self.samples[key] = found[key]
        for key, verdict in list(self.verdicts.items()):
            verdict.weigh(key in found)
            if verdict.is_quiet:
                del self.verdicts[key], self.samples[key]

    def keep_only(self, members: Mapping[str, object]) -> None:
        self._best_pace = float("inf")
        for key in [key for key in self.verdicts if not all(end in members for end in key)]:
            del self.verdicts[key], self.samples[key]

    def slow(self) -> dict[tuple[str, str], tpb.LinkSample]:
        return {key: self.samples[key] for key, each in self.verdicts.items() if each.slow}


def _pace(link: tpb.LinkSample) -> float:
    return link.seconds / link.bytes


def _holds_up(link: tpb.LinkSample, interval: tpb.Window, usual_pace: float) -> bool:
    """A link whose time is hidden under compute holds nothing up."""
    floor = max(LINK_STEP_SHARE_MIN * interval.step_seconds, DELAY_SECONDS_MIN)
    return (
        min(link.seconds, interval.transfer_seconds) >= floor
        and link.seconds >= LINK_TRANSFER_SHARE_MIN * interval.transfer_seconds
        and _pace(link) > LINK_FACTOR * usual_pace
    )
