"""Each collective as a walk along a route: a pure function of (route, rank, topology, root)."""

from elastic_comm.algorithms.builder import Builder
from elastic_comm.algorithms.cost import SIGNALS_MAX
from elastic_comm.algorithms.patterns import Hop
from elastic_comm.algorithms.plan import Plan
from elastic_comm.algorithms.routes import Direct, Route
from elastic_comm.algorithms.topology import Topology

TCP_SIGNAL_RADIX = 4  # There each signal costs a system call; in shared memory only a cache line.


def _radix(topology: Topology) -> int:
    in_shared_memory = len(topology.by_host) == 1 and topology.hosts_share_memory
    return SIGNALS_MAX if in_shared_memory else TCP_SIGNAL_RADIX


def _hops(route: Route, rank: int, topology: Topology, root: int) -> list[Hop]:
    return sorted(route.hops(rank, topology, root))


def _levels(route: Route, topology: Topology) -> int:
    return sum(tier.load.levels for tier in route.tiers(topology))


def _levels_in_and_out(route: Route, topology: Topology) -> int:
    return sum(
        tier.load.levels * (1 if tier.load.exchange else 2) for tier in route.tiers(topology)
    )


def barrier(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    builder = Builder(rank, topology.size, 1, (), ())
    last_stage = _levels_in_and_out(route, topology) - 1
    for level, _, parents, children in route.hops(rank, topology, root):
        builder.signal(level, parents, children)
        if parents != children:
            builder.signal(last_stage - level, children, parents)
    return builder.plan()


def dissemination_barrier(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    """The signals of recursive halving, whose inward walk already reaches every rank."""
    builder = Builder(rank, topology.size, 1, (), ())
    builder.hear_from_all(radix=2)
    return builder.plan()


def all_reduce(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    parts, hops = range(route.parts(topology)), _hops(route, rank, topology, root)
    builder = Builder(rank, topology.size, len(parts), parts, parts)
    builder.reduce_inward(hops, _levels(route, topology))
    builder.copy_outward(hops, _levels_in_and_out(route, topology) - 1)
    return builder.plan()


def reduce(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    parts = range(route.parts(topology))
    builder = Builder(rank, topology.size, len(parts), parts, parts if rank == root else ())
    builder.reduce_inward(_hops(route, rank, topology, root), _levels(route, topology))
    builder.hear_from_all(_radix(topology))
    return builder.plan()


def reduce_scatter_then_gather(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    parts, levels = range(topology.size), _levels(route, topology)
    builder = Builder(rank, topology.size, len(parts), parts, parts if rank == root else ())
    builder.reduce_inward(_hops(route, rank, topology, root), levels)
    builder.copy_inward(_hops(Direct(), rank, topology, root), first_stage=levels)
    return builder.plan()


def broadcast(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    parts = range(route.parts(topology))
    given = parts if rank == root else ()
    builder = Builder(rank, topology.size, len(parts), given, parts)
    for part in given:
        builder.keep(part, part)
    builder.copy_outward(_hops(route, rank, topology, root), _levels(route, topology) - 1)
    builder.hear_from_all(_radix(topology))
    return builder.plan()


def reduce_scatter(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    size = topology.size
    builder = Builder(rank, size, size, range(size), (rank,))
    builder.reduce_inward(_hops(route, rank, topology, root), _levels(route, topology))
    return builder.plan()


def all_gather(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    size = topology.size
    builder = Builder(rank, size, size, (rank,), range(size))
    builder.keep(rank, rank)
    builder.copy_outward(_hops(route, rank, topology, root), _levels(route, topology) - 1)
    return builder.plan()


def gather(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    size = topology.size
    builder = Builder(rank, size, size, (rank,), range(size) if rank == root else ())
    if rank == root:
        builder.keep(rank, rank)
    builder.copy_inward(_hops(route, rank, topology, root))
    builder.hear_from_all(_radix(topology))
    return builder.plan()


def scatter(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    size = topology.size
    builder = Builder(rank, size, size, range(size) if rank == root else (), (rank,))
    if rank == root:
        builder.keep(rank, rank)
    builder.copy_outward(_hops(route, rank, topology, root), _levels(route, topology) - 1)
    builder.hear_from_all(_radix(topology))
    return builder.plan()


def _shifts(route: Route, rank: int, topology: Topology) -> Builder:
    """Every rank scatters, at the pace of `route`. Nothing is relayed, so blocks may differ."""
    size, levels = topology.size, _levels(route, topology)
    builder = Builder(rank, size, 2 * size, range(size), range(size, 2 * size))
    builder.keep(rank, size + rank)
    for distance in range(1, size):
        target, source = (rank + distance) % size, (rank - distance) % size
        builder.send((distance - 1) % levels, target, (target,))
        builder.receive((distance - 1) % levels, size + source, source)
    return builder


def all_to_all(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    return _shifts(route, rank, topology).plan()


def uneven_all_to_all(route: Route, rank: int, topology: Topology, root: int) -> Plan:
    """Only a block's two ends can see that their counts differ, so the rest wait to hear of it."""
    builder = _shifts(route, rank, topology)
    builder.hear_from_all(_radix(topology), first_stage=_levels(route, topology))
    return builder.plan()
