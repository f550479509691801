"""Patterns: the trees along which parts travel, among positions 0 to size - 1.

Each part has a tree, whose top is the part's *owner*. Reducing walks the trees inward, level by
level from 0, and spreading walks them outward. Nearly every collective is one walk or both.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple


class Hop(NamedTuple):
    """What one position does with one part on one level.

    Walking inward it sends to its parents, and reduces what its children send. Where the parents
    are the children, they exchange, and all hold the result without a walk outward.
    """

    level: int
    part: int
    parents: tuple[int, ...] = ()
    children: tuple[int, ...] = ()


class Load(NamedTuple):
    """Some consecutive levels in closed form: upper bounds for one position, counted in chunks."""

    levels: int
    up: int  # Transfers to parents.
    down: int  # Transfers from children.
    fans: int  # Hops that have children.
    peers: int  # Partners in one direction, summed over the levels.
    serial: int = 1  # How many positions do that much one after the other for a single slice.
    scratch: int = 0  # Slices kept by a position that has no output for them.
    exchange: bool = False
    paced: bool = False  # A level has at most one transfer in each direction.
    neighbourly: bool = False  # A run of adjacent positions needs the outside as much as one does.


class Pattern(NamedTuple):
    hops: Callable[[int, int], Iterable[Hop]]  # Of (position, size).
    loads: Callable[[int], tuple[Load, ...]]  # Of a size above 1.
    parts: Callable[[int], int] = lambda size: 1


def ceil_log2(size: int) -> int:
    return (size - 1).bit_length()


def star(me: int, size: int) -> Iterator[Hop]:
    yield Hop(0, 0, parents=(0,)) if me else Hop(0, 0, children=tuple(range(1, size)))


def chain(me: int, size: int) -> Iterator[Hop]:
    if me < size - 1:
        yield Hop(size - 2 - me, 0, children=(me + 1,))
    if me:
        yield Hop(size - 1 - me, 0, parents=(me - 1,))


def binomial(me: int, size: int) -> Iterator[Hop]:
    """On each level the upper half of the remaining positions hands over to the lower."""
    levels = ceil_log2(size)
    for level in range(levels):
        stride = 1 << (levels - 1 - level)
        if me >= stride:
            yield Hop(level, 0, parents=(me - stride,))
            return
        if me + stride < size:
            yield Hop(level, 0, children=(me + stride,))


def binary_tree(me: int, size: int) -> Iterator[Hop]:
    """Numbered in order from 1, a node is as high as its number has trailing zeros."""
    node = me + 1
    height = (node & -node).bit_length() - 1
    if height:
        strides = (1 << below for below in reversed(range(height)))
        right = [me + stride for stride in strides if me + stride < size][:1]
        yield Hop(height - 1, 0, children=(me - (1 << (height - 1)), *right))
    for above in range(height + 1, size.bit_length()):
        ancestor = (node >> above | 1) << above
        if ancestor <= size:
            yield Hop(above - 1, 0, parents=(ancestor - 1,))
            return


def all_pairs(me: int, size: int) -> Iterator[Hop]:
    others = (*range(me), *range(me + 1, size))
    yield Hop(0, 0, others, others)


def recursive_doubling(me: int, size: int) -> Iterator[Hop]:
    """Exchanges among a power of two of positions, to which the rest first hand over."""
    rounds = size.bit_length() - 1
    core = 1 << rounds
    if me >= core:
        yield Hop(0, 0, parents=(me - core,))
        return
    if me + core < size:
        yield Hop(0, 0, children=(me + core,))
    for round_ in range(rounds):
        partner = (me ^ 1 << round_,)
        yield Hop(round_ + (core < size), 0, partner, partner)


def _recursive_doubling_loads(size: int) -> tuple[Load, ...]:
    rounds = size.bit_length() - 1
    exchanges = Load(rounds, rounds, rounds, rounds, rounds, exchange=True)
    return (exchanges,) if size == 1 << rounds else (Load(1, 1, 1, 1, 1), exchanges)


def rotated(
    tree: Callable[[int, int], Iterable[Hop]],
    load: Callable[[int], Load],
    parts: Callable[[int], int] = lambda size: size,
) -> Pattern:
    """Part `p` travels along `tree` turned by `p` positions, which evens out the work."""

    def hops(me: int, size: int) -> Iterator[Hop]:
        for part in range(parts(size)):
            for level, _, parents, children in tree((me - part) % size, size):
                parents = tuple([(position + part) % size for position in parents])
                children = tuple([(position + part) % size for position in children])
                yield Hop(level, part, parents, children)

    return Pattern(hops, lambda size: (load(size),), parts)


def below_root(pattern: Pattern, owner: Callable[[int, int], int]) -> Pattern:
    """Position 0 owns every part, and deals with each part's owner in a `pattern` of the others.

    `owner` maps (part, size) to that position, a different one for each part.
    """

    def lower_loads(size: int) -> tuple[Load, ...]:
        return pattern.loads(size - 1) if size > 2 else ()

    def parts(size: int) -> int:
        return pattern.parts(size - 1)

    def hops(me: int, size: int) -> Iterator[Hop]:
        if me and size > 2:
            for level, part, parents, children in pattern.hops(me - 1, size - 1):
                yield Hop(
                    level, part, tuple(p + 1 for p in parents), tuple(c + 1 for c in children)
                )
        top = sum(load.levels for load in lower_loads(size))
        for part in range(parts(size)):
            if me == 0:
                yield Hop(top, part, children=(owner(part, size - 1) + 1,))
            elif me == owner(part, size - 1) + 1:
                yield Hop(top, part, parents=(0,))

    def loads(size: int) -> tuple[Load, ...]:
        count = parts(size)
        return (*lower_loads(size), Load(1, 1, count, count, count))

    return Pattern(hops, loads, parts)


def _binary_tree_load(size: int, trees: int) -> Load:
    levels = size.bit_length() - 1
    children = min(2, size - 1)
    return Load(levels, trees, children, 1, children, levels, levels + 1, neighbourly=True)


def _halving_load(size: int) -> Load:
    others = size - 1
    return Load(ceil_log2(size), others, others, others, ceil_log2(size), scratch=2 * others)


# One part, owned by position 0.
STAR = Pattern(star, lambda n: (Load(1, 1, n - 1, 1, n - 1),))
CHAIN = Pattern(chain, lambda n: (Load(n - 1, 1, 1, 1, 1, n - 1, 2, neighbourly=True),))
BINOMIAL = Pattern(binomial, lambda n: (Load(k := ceil_log2(n), 1, k, k, k, scratch=k + 1),))

# Part p is owned by position p.
STARS = rotated(star, lambda n: Load(1, n - 1, n - 1, 1, n - 1, scratch=2))
RING = rotated(
    chain, lambda n: Load(k := n - 1, k, k, k, k, scratch=2 * k, paced=True, neighbourly=True)
)
HALVING = rotated(binomial, _halving_load)

# For all_reduce and barrier, where the owners do not matter. Every other position of a binary tree
# is a leaf, so no position has children in both of the double tree's.
TREE = Pattern(binary_tree, lambda n: (_binary_tree_load(n, 1),))
DOUBLE_TREE = rotated(binary_tree, lambda n: _binary_tree_load(n, 2), lambda n: min(n, 2))
ALL_PAIRS = Pattern(all_pairs, lambda n: (Load(1, n - 1, n - 1, 1, n - 1, exchange=True),))
DOUBLING = Pattern(recursive_doubling, _recursive_doubling_loads)

# Several parts, all owned by position 0.
ROOTED_STARS = below_root(STARS, lambda part, n: part)
ROOTED_DOUBLE_TREE = below_root(
    DOUBLE_TREE, lambda part, n: ((1 << n.bit_length() - 1) - 1 + part) % n
)
