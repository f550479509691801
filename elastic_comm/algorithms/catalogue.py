"""The algorithms of each collective: a name, a route, a walk along it, and the walk's cost."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from elastic_comm.algorithms import collectives, patterns
from elastic_comm.algorithms.cost import Estimate, Phase
from elastic_comm.algorithms.plan import Plan
from elastic_comm.algorithms.routes import (
    Direct,
    Flat,
    Hierarchical,
    HierarchicalBlocks,
    Relayed,
    Route,
    Tier,
)
from elastic_comm.algorithms.topology import Topology
from elastic_comm.core.calls import Collective

CHANNELS_MAX = 8  # More hubs than that on a host add transfers, but no bandwidth.

Walk = Callable[[Route, int, Topology, int], Plan]
Phases = Callable[[list[Tier]], Iterator[Phase]]


@dataclass(frozen=True, eq=False)
class Algorithm:
    """Several may share a name, as variants for different sizes."""

    name: str
    route: Route
    walk: Walk
    phases: Phases

    @property
    def is_chain(self) -> bool:
        """Whether a part passes through all ranks, or all hosts, one after the other."""
        return self.name == "ring" or self.route == Hierarchical(patterns.CHAIN)

    def plan(self, rank: int, topology: Topology, root: int = 0) -> Plan:
        """For two ranks or more."""
        return self.walk(self.route, rank, topology, root)

    def estimate(self, topology: Topology) -> Estimate:
        return Estimate(self.phases(self.route.tiers(topology)), topology.network)


def _phase(
    tier: Tier, sends: int, sent: int, received: int, reductions: int, scratch: int
) -> Phase:
    load = tier.load
    counts = (sends, sent, received, reductions, tier.network_chunks, scratch)
    return Phase(tier.link, load.levels, load.serial, load.peers, *counts, load.paced)


def _reducing(tiers: list[Tier]) -> Iterator[Phase]:
    for tier in tiers:
        load = tier.load
        sends = load.fans if load.exchange else load.up
        yield _phase(tier, sends, load.up, load.down, load.fans, load.scratch)


def _spreading(tiers: list[Tier]) -> Iterator[Phase]:
    for tier in tiers:
        if not tier.load.exchange:
            yield _phase(tier, tier.load.fans, tier.load.down, tier.load.up, 0, 0)


def _reducing_and_spreading(tiers: list[Tier]) -> Iterator[Phase]:
    yield from (phase._replace(scratch=0) for phase in _reducing(tiers))  # The output has room.
    yield from _spreading(tiers)


def _gathering(tiers: list[Tier]) -> Iterator[Phase]:
    for tier in tiers:
        yield _phase(tier, tier.load.up, tier.load.up, tier.load.down, 0, tier.load.scratch)


def _scattering(tiers: list[Tier]) -> Iterator[Phase]:
    for tier in tiers:
        yield _phase(tier, tier.load.down, tier.load.down, tier.load.up, 0, tier.load.scratch)


def _reducing_and_gathering(tiers: list[Tier]) -> Iterator[Phase]:
    yield from _reducing(tiers)
    yield from (_phase(tier, 1, 1, tier.load.down, 0, 0) for tier in tiers)


def _shifting(tiers: list[Tier]) -> Iterator[Phase]:
    for tier in tiers:
        yield _phase(tier, tier.load.down, tier.load.down, tier.load.down, 0, 0)


def _disseminating(tiers: list[Tier]) -> Iterator[Phase]:
    for tier in tiers:
        yield _phase(tier, tier.load.levels, tier.load.levels, tier.load.levels, 0, 0)


def _along(walk: Walk, phases: Phases, *routes: tuple[str, Route]) -> tuple[Algorithm, ...]:
    return tuple(Algorithm(name, route, walk, phases) for name, route in routes)


_BARRIER_ROUTES = (
    ("one_shot", Flat(patterns.ALL_PAIRS)),
    ("two_shot", Flat(patterns.STAR)),
    ("tree", Flat(patterns.TREE)),
    ("hierarchical", Hierarchical(patterns.DOUBLING)),
)
_ALL_REDUCE_ROUTES = (
    ("one_shot", Flat(patterns.ALL_PAIRS)),
    ("two_shot", Flat(patterns.STARS)),
    ("two_shot", Flat(patterns.STAR)),
    ("ring", Flat(patterns.RING)),
    ("tree", Flat(patterns.DOUBLE_TREE)),
    ("halving_doubling", Flat(patterns.HALVING)),
    ("halving_doubling", Flat(patterns.DOUBLING)),
    ("hierarchical", Hierarchical(patterns.DOUBLING)),
    ("hierarchical", Hierarchical(patterns.STARS, CHANNELS_MAX)),
    ("hierarchical", Hierarchical(patterns.DOUBLE_TREE, CHANNELS_MAX)),
)
_ROOTED_ROUTES = (
    ("one_shot", Flat(patterns.STAR)),
    ("ring", Flat(patterns.CHAIN)),
    ("tree", Flat(patterns.ROOTED_DOUBLE_TREE)),
    ("halving_doubling", Flat(patterns.BINOMIAL)),
    ("hierarchical", Hierarchical(patterns.BINOMIAL)),
    ("hierarchical", Hierarchical(patterns.CHAIN)),
    ("hierarchical", Hierarchical(patterns.ROOTED_DOUBLE_TREE)),
)
_BLOCK_STARS = Flat(patterns.STARS, blocks=True)
_BLOCK_ROUTES = (
    ("one_shot", _BLOCK_STARS),
    ("ring", Flat(patterns.RING, blocks=True)),
    ("halving_doubling", Flat(patterns.HALVING, blocks=True)),
    ("hierarchical", HierarchicalBlocks()),
)
_ROOTED_BLOCK_ROUTES = (
    ("one_shot", Direct()),
    ("ring", Direct(paced=True)),
    ("hierarchical", Relayed()),
)
_SHIFT_ROUTES = _ROOTED_BLOCK_ROUTES[:2]

# Of those that cost about the same, the first is chosen.
ALGORITHMS: dict[Collective, tuple[Algorithm, ...]] = {
    Collective.BARRIER: (
        *_along(collectives.barrier, _reducing_and_spreading, *_BARRIER_ROUTES),
        Algorithm(
            "halving_doubling",
            Flat(patterns.HALVING),
            collectives.dissemination_barrier,
            _disseminating,
        ),
    ),
    Collective.ALL_REDUCE: _along(
        collectives.all_reduce, _reducing_and_spreading, *_ALL_REDUCE_ROUTES
    ),
    Collective.BROADCAST: _along(
        collectives.broadcast,
        _spreading,
        *_ROOTED_ROUTES,
        ("two_shot", Flat(patterns.ROOTED_STARS)),
    ),
    Collective.REDUCE: (
        *_along(collectives.reduce, _reducing, *_ROOTED_ROUTES),
        Algorithm(
            "two_shot",
            _BLOCK_STARS,
            collectives.reduce_scatter_then_gather,
            _reducing_and_gathering,
        ),
    ),
    Collective.ALL_GATHER: _along(collectives.all_gather, _spreading, *_BLOCK_ROUTES),
    Collective.REDUCE_SCATTER: _along(collectives.reduce_scatter, _reducing, *_BLOCK_ROUTES),
    Collective.ALL_TO_ALL: _along(collectives.all_to_all, _shifting, *_SHIFT_ROUTES),
    Collective.GATHER: _along(collectives.gather, _gathering, *_ROOTED_BLOCK_ROUTES),
    Collective.SCATTER: _along(collectives.scatter, _scattering, *_ROOTED_BLOCK_ROUTES),
}
UNEVEN_ALL_TO_ALL = _along(collectives.uneven_all_to_all, _shifting, *_SHIFT_ROUTES)
