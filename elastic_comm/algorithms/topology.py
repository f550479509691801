"""Where the ranks of a group are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol, Self

UNKNOWN_GBITS = 20.0


class Linked(Protocol):
    """What a member's record says of its links. A rate of 0 is unknown."""

    host: str
    tcp_mbits: int
    rdma_mbits: int
    host_rdma_mbits: int


class Network(NamedTuple):
    """What joins the hosts, at the rates of the slowest host and of the slowest rank."""

    rdma: bool = False
    host_gbits: float = UNKNOWN_GBITS
    rank_gbits: float = UNKNOWN_GBITS

    @classmethod
    def among(cls, members: Sequence[Linked]) -> Self:
        """A host's ranks share one interface, or have RDMA ports that they may share."""
        if not all(member.rdma_mbits for member in members):
            gbits = min(member.tcp_mbits / 1000 or UNKNOWN_GBITS for member in members)
            return cls(False, gbits, gbits)
        in_use: Counter[str] = Counter()
        for member in members:
            in_use[member.host] += member.rdma_mbits
        host = min(min(in_use[m.host], max(m.host_rdma_mbits, m.rdma_mbits)) for m in members)
        return cls(True, host / 1000, min(member.rdma_mbits for member in members) / 1000)


_UNKNOWN_NETWORK = Network()


@dataclass(frozen=True)
class Topology:
    """Each rank's memory domain and physical host, as numbers of which only equality matters.

    Ranks of one domain share memory, and all others use `network`. By default each is a host.
    """

    domains: tuple[int, ...]
    hosts: tuple[int, ...] = ()
    oversubscribed: bool = False  # All ranks share memory, and they outnumber the cores.
    network: Network = _UNKNOWN_NETWORK
    is_whole: bool = False  # It has all ranks of a generation, and so may use their mailboxes.

    def __post_init__(self) -> None:
        if not self.hosts:
            object.__setattr__(self, "hosts", self.domains)
        if not self.domains or len(self.hosts) != len(self.domains):
            raise ValueError("a topology needs a domain and a host for each of one or more ranks")

    @property
    def size(self) -> int:
        return len(self.domains)

    @cached_property
    def by_host(self) -> tuple[tuple[int, ...], ...]:
        """The ranks of each host, in ascending order."""
        ranks: dict[int, list[int]] = {}
        for rank, host in enumerate(self.hosts):
            ranks.setdefault(host, []).append(rank)
        return tuple(map(tuple, ranks.values()))

    @cached_property
    def host_sizes(self) -> frozenset[int]:
        return frozenset(map(len, self.by_host))

    @cached_property
    def hosts_share_memory(self) -> bool:
        """Whether no host has several memory domains."""
        return len(set(zip(self.hosts, self.domains, strict=True))) == len(self.by_host)

    def by_host_from(self, root: int) -> tuple[tuple[int, ...], ...]:
        """Like `by_host`, but the root's host comes first, and the root first on it."""
        home = next(ranks for ranks in self.by_host if self.hosts[ranks[0]] == self.hosts[root])
        others = (ranks for ranks in self.by_host if ranks is not home)
        return ((root, *(rank for rank in home if rank != root)), *others)
