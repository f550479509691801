"""Where the ranks of a group are."""

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Topology:
    """Each rank's memory domain and physical host, as numbers of which only equality matters.

    Ranks of one domain share memory, and all others use TCP. By default each domain is a host.
    """

    domains: tuple[int, ...]
    hosts: tuple[int, ...] = ()
    crowded: bool = False  # All ranks share memory, and they outnumber the cores.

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
