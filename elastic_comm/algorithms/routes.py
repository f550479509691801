"""Routes: patterns mapped onto the ranks of a topology."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple, Protocol

from elastic_comm.algorithms.patterns import Hop, Load, Pattern
from elastic_comm.algorithms.topology import Topology


class LinkKind(Enum):
    SHARED_MEMORY = auto()
    LOOPBACK = auto()  # TCP within a host.
    NETWORK = auto()


class Tier(NamedTuple):
    """Consecutive levels of a route that use one kind of link."""

    load: Load
    link: LinkKind
    network_chunks: int = 0  # Chunks that enter, or leave, the busiest host.


class Route(Protocol):
    """Each method is for two ranks or more. Position 0 of a pattern is the root."""

    def parts(self, topology: Topology) -> int: ...

    def hops(self, rank: int, topology: Topology, root: int) -> Iterable[Hop]: ...

    def tiers(self, topology: Topology) -> list[Tier]:
        """All levels, from 0 up, in closed form."""


def local_link(topology: Topology) -> LinkKind:
    return LinkKind.SHARED_MEMORY if topology.hosts_share_memory else LinkKind.LOOPBACK


def flat_tier(load: Load, topology: Topology) -> Tier:
    """Levels that take no notice of hosts are as slow as their slowest link."""
    if len(topology.by_host) == 1:
        return Tier(load, local_link(topology))
    senders = 1 if load.neighbourly else max(topology.host_sizes)
    return Tier(load, LinkKind.NETWORK, max(senders * load.up, load.down))


def _among(ranks: Sequence[int], hop: Hop, part: int, first_level: int = 0) -> Hop:
    parents = tuple([ranks[position] for position in hop.parents])
    children = tuple([ranks[position] for position in hop.children])
    return Hop(first_level + hop.level, part, parents, children)


def _local_star(rank: int, ranks: Sequence[int], hub: int, part: int) -> Iterator[Hop]:
    if rank != hub:
        yield Hop(0, part, parents=(hub,))
    elif len(ranks) > 1:
        yield Hop(0, part, children=tuple([other for other in ranks if other != hub]))


def _home(rank: int, hosts: Sequence[Sequence[int]]) -> int:
    return next(index for index, ranks in enumerate(hosts) if rank in ranks)


@dataclass(frozen=True)
class Flat:
    """One pattern over all ranks, with those of a host next to each other.

    With `blocks`, the part that position `p` owns is named after the rank there. Exchanges keep the
    order of ranks: sources are reduced in that order, which must put the same half first in each
    pair that exchanges the same two values.
    """

    pattern: Pattern
    blocks: bool = False

    def parts(self, topology: Topology) -> int:
        return self.pattern.parts(topology.size)

    def hops(self, rank: int, topology: Topology, root: int) -> Iterator[Hop]:
        ranks = list(chain.from_iterable(topology.by_host_from(root)))
        if self.pattern.loads(len(ranks))[-1].exchange:
            ranks.sort()
        for hop in self.pattern.hops(ranks.index(rank), len(ranks)):
            yield _among(ranks, hop, ranks[hop.part] if self.blocks else hop.part)

    def tiers(self, topology: Topology) -> list[Tier]:
        return [flat_tier(load, topology) for load in self.pattern.loads(topology.size)]


@dataclass(frozen=True)
class Hierarchical:
    """A star within each host, and the pattern `inter_host` among the stars' hubs.

    The message is cut into channels, which have different hubs where a host has the ranks for it.
    """

    inter_host: Pattern
    channels_max: int = 1

    def _channels(self, topology: Topology) -> int:
        return min(self.channels_max, max(topology.host_sizes))

    def _parts_per_channel(self, topology: Topology) -> int:
        return self.inter_host.parts(len(topology.by_host)) if len(topology.by_host) > 1 else 1

    def parts(self, topology: Topology) -> int:
        return self._channels(topology) * self._parts_per_channel(topology)

    def hops(self, rank: int, topology: Topology, root: int) -> Iterator[Hop]:
        hosts = topology.by_host_from(root)
        home, per_channel = _home(rank, hosts), self._parts_per_channel(topology)
        local_levels = int(len(hosts) < topology.size)
        for channel in range(self._channels(topology)):
            hubs = [ranks[channel % len(ranks)] for ranks in hosts]
            for part in range(per_channel):
                yield from _local_star(rank, hosts[home], hubs[home], channel * per_channel + part)
            if rank == hubs[home] and len(hosts) > 1:
                for hop in self.inter_host.hops(home, len(hosts)):
                    yield _among(hubs, hop, channel * per_channel + hop.part, local_levels)

    def tiers(self, topology: Topology) -> list[Tier]:
        hosts, channels = len(topology.by_host), self._channels(topology)
        inter_host = self.inter_host.loads(hosts) if hosts > 1 else ()
        most = -(-channels // min(topology.host_sizes))  # Channels of one hub.
        tiers = [
            Tier(_times(load, most), LinkKind.NETWORK, channels * max(load.up, load.down))
            for load in inter_host
        ]
        return _local_tiers(topology, channels, self._parts_per_channel(topology), tiers) + tiers


@dataclass(frozen=True)
class HierarchicalBlocks:
    """Rank `r` owns part `r`, for which each other host has a hub that deals with `r` directly."""

    def parts(self, topology: Topology) -> int:
        return topology.size

    def hops(self, rank: int, topology: Topology, root: int) -> Iterator[Hop]:
        hosts = topology.by_host
        home, local_levels = hosts[_home(rank, hosts)], int(len(hosts) < topology.size)
        for turn, owner in enumerate(chain.from_iterable(hosts)):
            hub = owner if topology.hosts[owner] == topology.hosts[rank] else home[turn % len(home)]
            yield from _local_star(rank, home, hub, owner)
            if rank == owner and len(hosts) > 1:
                hubs = tuple(ranks[turn % len(ranks)] for ranks in hosts if ranks is not home)
                yield Hop(local_levels, owner, children=hubs)
            elif rank == hub != owner:
                yield Hop(local_levels, owner, parents=(owner,))

    def tiers(self, topology: Topology) -> list[Tier]:
        size, hosts, smallest = topology.size, len(topology.by_host), min(topology.host_sizes)
        foreign = -(-size // smallest) - 1  # Parts of other hosts for which one rank is the hub.
        load = Load(1, foreign, hosts - 1, 1, max(foreign, hosts - 1))
        network_chunks = max(size - smallest, max(topology.host_sizes) * (hosts - 1))
        tiers = [Tier(load, LinkKind.NETWORK, network_chunks)] if hosts > 1 else []
        return _local_tiers(topology, size, 1, tiers) + tiers


def _times(load: Load, count: int) -> Load:
    scaled = {
        name: getattr(load, name) * count for name in ("up", "down", "fans", "peers", "scratch")
    }
    return load._replace(**scaled, paced=False)


def _local_tiers(topology: Topology, stars: int, parts_each: int, later: list[Tier]) -> list[Tier]:
    """Each host's ranks take turns as the hub of `stars` stars."""
    sizes = [size for size in topology.host_sizes if size > 1]
    if not sizes:
        return []
    up = (stars - stars // max(sizes)) * parts_each
    down = max(-(-stars // size) * (size - 1) for size in sizes) * parts_each
    fans = -(-stars // min(sizes)) * parts_each
    scratch = fans * (1 + sum(tier.load.levels for tier in later))
    return [Tier(Load(1, up, down, fans, max(sizes) - 1, scratch=scratch), local_link(topology))]


@dataclass(frozen=True)
class Direct:
    """Part `r` goes between rank `r` and the root: all at once, or `paced`, one on each level."""

    paced: bool = False

    def parts(self, topology: Topology) -> int:
        return topology.size

    def hops(self, rank: int, topology: Topology, root: int) -> Iterator[Hop]:
        for part in range(topology.size) if rank == root else (rank,):
            level = (part - root - 1) % topology.size if self.paced else 0
            if rank != root:
                yield Hop(level, part, parents=(root,))
            elif part != root:
                yield Hop(level, part, children=(part,))

    def tiers(self, topology: Topology) -> list[Tier]:
        others = topology.size - 1
        load = Load(others if self.paced else 1, 1, others, others, others, paced=self.paced)
        return [flat_tier(load, topology)]


@dataclass(frozen=True)
class Relayed:
    """Like `Direct`, but the root deals with one rank of each other host, which relays."""

    def parts(self, topology: Topology) -> int:
        return topology.size

    def hops(self, rank: int, topology: Topology, root: int) -> Iterator[Hop]:
        for ranks in topology.by_host_from(root):
            relay = ranks[0]
            for part in ranks if rank in (relay, root) else {rank}.intersection(ranks):
                if part != relay and rank in (part, relay):
                    yield Hop(0, part, (relay,), ()) if rank == part else Hop(0, part, (), (part,))
                if relay != root and rank in (relay, root):
                    yield Hop(1, part, (root,), ()) if rank == relay else Hop(1, part, (), (relay,))

    def tiers(self, topology: Topology) -> list[Tier]:
        largest, foreign = max(topology.host_sizes), topology.size - min(topology.host_sizes)
        local = Load(1, 1, largest - 1, largest - 1, largest - 1, scratch=2 * largest)
        inter_host = Load(1, largest, foreign, foreign, len(topology.by_host) - 1)
        return [Tier(local, local_link(topology)), Tier(inter_host, LinkKind.NETWORK, foreign)]
