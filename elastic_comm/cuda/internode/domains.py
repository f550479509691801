"""A group's ranks, by which of them read each other's buffers."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from elastic_comm.cuda.device.abi import RANKS_MAX


@dataclass(frozen=True)
class P2PDomains:
    """A P2P domain is usually a host. They are in the order in which their sums are added."""

    ranks: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, memory_domains: Sequence[int]) -> Self:
        """Cuts each memory domain into near-equal P2P domains of at most RANKS_MAX ranks."""
        ranks_of = defaultdict(list)
        for rank, domain in enumerate(memory_domains):
            ranks_of[domain].append(rank)
        found = []
        for ranks in ranks_of.values():
            count = -(-len(ranks) // RANKS_MAX)
            cuts = [len(ranks) * index // count for index in range(count + 1)]
            found += [tuple(ranks[start:end]) for start, end in itertools.pairwise(cuts)]
        # By size, so that a sum has few runs of summands with equal weights.
        return cls(tuple(sorted(found, key=len)))

    @property
    def size(self) -> int:
        return len(self.index_of)

    @property
    def min_size(self) -> int:
        """How many ranks of each domain carry a sum. More would not help the smallest."""
        return len(self.ranks[0])

    @property
    def max_size(self) -> int:
        return len(self.ranks[-1])

    @cached_property
    def index_of(self) -> dict[int, int]:
        return {rank: index for index, p2p_domain in enumerate(self.ranks) for rank in p2p_domain}

    @cached_property
    def _position_of(self) -> dict[int, int]:
        return {rank: at for at, rank in enumerate(itertools.chain(*self.ranks))}

    def around(self, rank: int) -> tuple[int, ...]:
        return self.ranks[self.index_of[rank]]

    def relay(self, p2p_domain: Sequence[int], owner: int) -> int:
        """The rank through which `owner`'s block enters or leaves a P2P domain.

        Blocks are dealt to the domain's ranks round-robin. So between domains of equal size, a
        block stays with the same local rank.
        """
        if owner in p2p_domain:
            return owner
        position, own_start = self._position_of[owner], self._position_of[p2p_domain[0]]
        return p2p_domain[(position - len(p2p_domain) * (position > own_start)) % len(p2p_domain)]

    def relayed(self, p2p_domain: Sequence[int]) -> dict[int, list[int]]:
        """The blocks that each rank of a P2P domain relays, including its own."""
        blocks: dict[int, list[int]] = {rank: [] for rank in p2p_domain}
        for owner in range(self.size):
            blocks[self.relay(p2p_domain, owner)].append(owner)
        return blocks

    @property
    def relayed_max(self) -> int:
        return -(-self.size // self.min_size)
