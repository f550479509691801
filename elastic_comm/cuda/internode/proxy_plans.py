"""The plans that the engine runs in each round of an internode call."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from elastic_comm.algorithms.builder import Builder
from elastic_comm.algorithms.plan import Buffer, Chunk, Combine, Plan, Send, Stage


@dataclass(frozen=True)
class P2PDomains:
    """A group's ranks, grouped by which share device memory. A P2P domain is usually a host."""

    ranks: tuple[tuple[int, ...], ...]

    @cached_property
    def min_size(self) -> int:
        """How many ranks of each domain use the network. More would not help the smallest."""
        return min(map(len, self.ranks))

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
        for owner in range(len(self.index_of)):
            blocks[self.relay(p2p_domain, owner)].append(owner)
        return blocks

    @cached_property
    def relayed_max(self) -> int:
        return -(-len(self.index_of) // self.min_size)


def domain_barrier(rank: int, p2p_domain: Sequence[int]) -> Plan:
    builder = Builder(rank, len(p2p_domain), 0, (), ())
    others = [r for r in p2p_domain if r != rank]
    builder.signal(0, others, others)
    return builder.plan()


def all_gather_plan(rank: int, p2p_domains: P2PDomains, relayed: Sequence[int]) -> Plan:
    """Each block goes from its owner to its relay in every other P2P domain."""
    foreign = [owner for owner in relayed if owner != rank]
    builder = Builder(rank, len(p2p_domains.index_of), len(p2p_domains.index_of), (rank,), foreign)
    relays = (p2p_domains.relay(p2p_domain, rank) for p2p_domain in p2p_domains.ranks)
    builder.send(0, rank, tuple(relay for relay in relays if relay != rank))
    for owner in foreign:
        builder.receive(0, owner, owner)
    return builder.plan()


def reduce_scatter_plan(rank: int, p2p_domains: P2PDomains, relayed: Sequence[int]) -> Plan:
    """Each P2P domain's sum of a block goes from its relay to the block's owner."""
    sends = tuple(Send(Chunk(Buffer.INPUT, owner), (owner,)) for owner in relayed if owner != rank)
    relays = (p2p_domains.relay(p2p_domain, rank) for p2p_domain in p2p_domains.ranks)
    sources = tuple(Chunk(Buffer.INPUT, rank) if each == rank else each for each in relays)
    total = Combine(Chunk(Buffer.OUTPUT, rank), sources, final=True)
    return Plan(len(p2p_domains.index_of), tuple(relayed), (rank,), (Stage(sends, (total,)),))


def among(plan: Plan, ranks: Sequence[int]) -> Plan:
    """Rewrites a plan for ranks 0, 1, ... so that the given ranks run it instead."""

    def renamed(stage: Stage) -> Stage:
        sends = (send._replace(ranks=tuple(ranks[r] for r in send.ranks)) for send in stage.sends)
        combines = (
            combine._replace(
                sources=tuple(s if isinstance(s, Chunk) else ranks[s] for s in combine.sources)
            )
            for combine in stage.combines
        )
        return Stage(tuple(sends), tuple(combines))

    return plan._replace(stages=tuple(map(renamed, plan.stages)))


def without_own_copies(plan: Plan) -> tuple[Plan, list[tuple[int, int]]]:
    """Removes the copies from input to output, which stay on the GPU, and returns their parts."""
    kept, stages = [], []
    for stage in plan.stages:
        combines = []
        for combine in stage.combines:
            source, *others = combine.sources
            if isinstance(source, Chunk) and source.buffer is Buffer.INPUT and not others:
                assert combine.target is not None
                kept.append((source.part, combine.target.part))
            else:
                combines.append(combine)
        stages.append(stage._replace(combines=tuple(combines)))
    plan = plan._replace(stages=tuple(stages))
    read, copied = _sent(plan) | _combined(plan), {target for _, target in kept}
    input_parts = tuple(part for part in plan.input if part in read)
    output_parts = tuple(part for part in plan.output if part not in copied)
    return plan._replace(input=input_parts, output=output_parts), kept


def only_sent(plan: Plan, ranks: frozenset[int]) -> frozenset[int]:
    """The input parts that the plan only sends, and only to some of these ranks."""
    return frozenset(_sent(plan) - _sent(plan, but_to=ranks) - _combined(plan))


def _sent(plan: Plan, but_to: frozenset[int] = frozenset()) -> set[int]:
    sends = (send for stage in plan.stages for send in stage.sends)
    chunks = (send.chunk for send in sends if not but_to.issuperset(send.ranks))
    return {chunk.part for chunk in chunks if chunk and chunk.buffer is Buffer.INPUT}


def _combined(plan: Plan) -> set[int]:
    sources = (s for stage in plan.stages for combine in stage.combines for s in combine.sources)
    return {s.part for s in sources if isinstance(s, Chunk) and s.buffer is Buffer.INPUT}
