"""The order in which GPUs should pass data round."""

import itertools
from collections.abc import Callable
from typing import Any

# The first item says that the two cannot reach each other. The rest is lower for a better link.
Slowness = tuple[bool, *tuple[Any, ...]]
EXACT_SIZE_MAX = 16


def ring_order(size: int, slowness: Callable[[int, int], Slowness]) -> list[int]:
    """From 0 on, crossing the slowest kinds of link least often. Equal links keep the order.

    Up to EXACT_SIZE_MAX, all neighbours reach each other if they do in any order.
    """
    kinds = {pair: slowness(*pair) for pair in itertools.product(range(size), repeat=2)}
    # One link of a slower kind weighs more than a whole ring of the next faster.
    weights = {kind: (size + 1) ** at for at, kind in enumerate(sorted(set(kinds.values())))}

    def cost(one: int, other: int) -> int:
        return int(weights[kinds[one, other]])

    tour = _untangled(_nearest_first(size, cost), cost)
    if size <= EXACT_SIZE_MAX and any(kinds[pair][0] for pair in neighbours(tour)):
        reachable = [
            [other for other in range(size) if other != one and not kinds[one, other][0]]
            for one in range(size)
        ]
        tour = _untangled(_closed_tour(reachable) or tour, cost)
    return tour


def neighbours(order: list[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise([*order, *order[:1]]))


def _nearest_first(size: int, cost: Callable[[int, int], int]) -> list[int]:
    tour, left = [0][:size], list(range(1, size))
    while left:
        tour.append(min(left, key=lambda other: cost(tour[-1], other)))
        left.remove(tour[-1])
    return tour


def _untangled(tour: list[int], cost: Callable[[int, int], int]) -> list[int]:
    """Turns stretches round for as long as that helps."""
    size, improved = len(tour), True
    while improved:
        improved = False
        for first, last in itertools.combinations(range(1, size), 2):
            before, start, end, after = (
                tour[at % size] for at in (first - 1, first, last, last + 1)
            )
            if cost(before, end) + cost(start, after) < cost(before, start) + cost(end, after):
                tour[first : last + 1] = reversed(tour[first : last + 1])
                improved = True
    return tour


def _closed_tour(reachable: list[list[int]]) -> list[int] | None:
    dead_ends: set[tuple[int, int]] = set()

    def extend(tour: list[int], visited: int) -> list[int] | None:
        if len(tour) == len(reachable):
            return tour if 0 in reachable[tour[-1]] else None
        if (tour[-1], visited) not in dead_ends:
            for other in reachable[tour[-1]]:
                if not visited >> other & 1 and (
                    found := extend([*tour, other], visited | 1 << other)
                ):
                    return found
            dead_ends.add((tour[-1], visited))
        return None

    return extend([0], 1) if min(map(len, reachable)) >= 2 else None
