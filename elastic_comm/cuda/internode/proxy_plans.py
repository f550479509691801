"""The engine's part of a call across hosts: which plan it runs in each round, and among whom."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from elastic_comm.algorithms.builder import Builder
from elastic_comm.algorithms.plan import Buffer, Chunk, Combine, Plan, Send, Stage


@dataclass(frozen=True)
class P2PDomains:
    """A group's ranks, by which of them share device memory. An island is usually a host."""

    ranks: tuple[tuple[int, ...], ...]

    @cached_property
    def min_size(self) -> int:
        """Rail `r` links rank `r` of each island. More would not help the smallest island."""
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
        """Through whom `owner`'s block enters or leaves an island. Its ranks take turns.

        So between islands of one size, a block stays on its rail.
        """
        if owner in p2p_domain:
            return owner
        position, own_start = self._position_of[owner], self._position_of[p2p_domain[0]]
        return p2p_domain[(position - len(p2p_domain) * (position > own_start)) % len(p2p_domain)]

    def relayed(self, p2p_domain: Sequence[int]) -> dict[int, list[int]]:
        """The blocks that each rank of an island holds, its own among them."""
        blocks: dict[int, list[int]] = {rank: [] for rank in p2p_domain}
        for owner in range(len(self.index_of)):
            blocks[self.relay(p2p_domain, owner)].append(owner)
        return blocks

    @cached_property
    def relayed_max(self) -> int:
        return -(-len(self.index_of) // self.min_size)


def domain_barrier(rank: int, p2p_domain: Sequence[int]) -> Plan:
    builder, others = (
        Builder(rank, len(p2p_domain), 0, (), ()),
        [r for r in p2p_domain if r != rank],
    )
    builder.signal(0, others, others)
    return builder.plan()


def all_gather_plan(rank: int, p2p_domains: P2PDomains, relayed: Sequence[int]) -> Plan:
    """Of an all_gather: each block goes from its owner to its holder on each other island."""
    foreign = [owner for owner in relayed if owner != rank]
    builder = Builder(rank, len(p2p_domains.index_of), len(p2p_domains.index_of), (rank,), foreign)
    relays = (p2p_domains.relay(p2p_domain, rank) for p2p_domain in p2p_domains.ranks)
    builder.send(0, rank, tuple(relay for relay in relays if relay != rank))
    for owner in foreign:
        builder.receive(0, owner, owner)
    return builder.plan()


def reduce_scatter_plan(rank: int, p2p_domains: P2PDomains, relayed: Sequence[int]) -> Plan:
    """Of a reduce_scatter: the same backwards, with each island's sum of the block."""
    sends = tuple(Send(Chunk(Buffer.INPUT, owner), (owner,)) for owner in relayed if owner != rank)
    relays = (p2p_domains.relay(p2p_domain, rank) for p2p_domain in p2p_domains.ranks)
    sources = tuple(Chunk(Buffer.INPUT, rank) if each == rank else each for each in relays)
    total = Combine(Chunk(Buffer.OUTPUT, rank), sources, final=True)
    return Plan(len(p2p_domains.index_of), tuple(relayed), (rank,), (Stage(sends, (total,)),))


def among(plan: Plan, ranks: Sequence[int]) -> Plan:
    """A plan for ranks 0, 1, ..., run by these instead."""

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
    """Also returns which input parts it copied to which output parts. Those stay on the GPU."""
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
    """The parts of the input with which nothing is done but to send them to some of these ranks."""
    return frozenset(_sent(plan) - _sent(plan, but_to=ranks) - _combined(plan))


def _sent(plan: Plan, but_to: frozenset[int] = frozenset()) -> set[int]:
    sends = (send for stage in plan.stages for send in stage.sends)
    chunks = (send.chunk for send in sends if not but_to.issuperset(send.ranks))
    return {chunk.part for chunk in chunks if chunk and chunk.buffer is Buffer.INPUT}


def _combined(plan: Plan) -> set[int]:
    sources = (s for stage in plan.stages for combine in stage.combines for s in combine.sources)
    return {s.part for s in sources if isinstance(s, Chunk) and s.buffer is Buffer.INPUT}
