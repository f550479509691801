"""Data links that stay broken although both ends are alive."""

from collections import Counter
from collections.abc import Mapping, Set
from typing import NamedTuple

GENERATIONS_MIN = 3
HEARTBEAT_TIMEOUTS_MAX = 20

Link = tuple[str, str]


class _Streak(NamedTuple):
    since: float
    generations: int


class BrokenLinks:
    def __init__(self, heartbeat_timeout: float) -> None:
        self._heartbeat_timeout = heartbeat_timeout
        self._seen: dict[Link, float] = {}  # In this generation, and when first.
        self._streaks: dict[Link, _Streak] = {}  # Up to the last one.
        self._passed = 0

    def saw(self, one: str, other: str, now: float) -> None:
        if one != other:
            self._seen.setdefault((min(one, other), max(one, other)), now)

    def new_generation(self) -> None:
        self._seen = {}

    def close_generation(self, passed: int, now: float) -> list[Link]:
        """Returns the links to give up on. `passed` is the last vote: progress forgives all."""
        earlier = self._streaks if passed == self._passed else {}
        self._streaks, self._passed = {}, passed
        for link, seen_at in self._seen.items():
            streak = earlier.get(link)
            if not streak or now - streak.since > HEARTBEAT_TIMEOUTS_MAX * self._heartbeat_timeout:
                streak = _Streak(seen_at, 0)
            self._streaks[link] = _Streak(streak.since, streak.generations + 1)
        return [
            link
            for link, (since, generations) in self._streaks.items()
            if generations >= GENERATIONS_MIN and now - since >= self._heartbeat_timeout
        ]


def ends_to_remove(
    links: list[Link], ranks: Mapping[str, int], holders: Set[str]
) -> dict[str, str]:
    """Members without which none of `links` is needed, each with a peer that it cannot reach."""
    removed = {}
    holders = set(holders)
    while links:
        broken = Counter(end for link in links for end in link)
        candidates = (end for end in broken if holders != {end})
        end = max(candidates, key=lambda end: (broken[end], end not in holders, ranks[end]))
        removed[end] = next(peer for link in links if end in link for peer in link if peer != end)
        holders.discard(end)
        links = [link for link in links if end not in link]
    return removed
