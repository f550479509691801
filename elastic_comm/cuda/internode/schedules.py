"""Cuts an internode call into rounds, and says what the stream and the engine do in each.

In all_reduce, reduce and broadcast, each rank of a P2P domain exchanges a share of the round with
the ranks that have the same local rank in the other domains. In all_gather and reduce_scatter, each
block travels once between its owner and each other domain. The other collectives run the host's
plan, and so do all calls if no two ranks share a domain.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from elastic_comm.algorithms.plan import TICK_BYTES_MAX, Plan
from elastic_comm.algorithms.selection import Choice, Topology, choose
from elastic_comm.backend.executor import UNEVEN_BYTES_GUESS
from elastic_comm.core.calls import Collective, Signature, dtype_of, is_narrow_float
from elastic_comm.core.validate import Call
from elastic_comm.cuda.internode import proxy_plans
from elastic_comm.cuda.internode.proxy_plans import P2PDomains
from elastic_comm.cuda.internode.sizes import ROUNDS_WANTED, SHARE_BYTES_MIN
from elastic_comm.cuda.internode.stream_ops import (
    Area,
    Copy,
    DataOp,
    DomainCollective,
    Location,
    StreamOp,
    merged,
    pipelined,
)
from elastic_comm.util.integers import ceil_div

# Kernels are fastest on pieces that start on whole accesses of a warp.
_GRAIN_BYTES = 512
_LINE_BYTES = 64
_SLICE_BYTES_MIN, _SLICE_BYTES_MAX = 4 << 10, 256 << 10
# It is not worth waking a thread for fewer bytes in a round.
_STRIPE_BYTES_MIN = 256 << 10
# From this size on, two ranks gain more by reducing half each than they lose by a second stage.
_HALVED_BYTES_MIN = 2 << 20
_WHOLE = frozenset({Collective.ALL_REDUCE, Collective.REDUCE, Collective.BROADCAST})
_NO_PLAN = Plan(0, (), (), ())
_INPUT, _OUTPUT, _WORK, _SPILL = map(Location, (Area.INPUT, Area.OUTPUT, Area.WORK, Area.SPILL))

_Round = tuple[list[DataOp], list[DataOp]]  # The ops before and after the engine's part.


class ScheduleParams(NamedTuple):
    """What a group has agreed on, and this rank's place in it."""

    rank: int
    p2p_domains: P2PDomains
    topology: Topology
    staging_bytes: int
    work_bytes: int
    spill_bytes: int
    stripes_max: int = 1
    algo: str = "auto"


class PlanKey(NamedTuple):
    """A call without its addresses. Ranks may differ in all fields but the first two."""

    signature: Signature
    lengths: tuple[int, ...]
    is_input_contiguous: bool
    is_output_contiguous: bool
    in_place: bool
    direct_to: frozenset[int] = frozenset()  # The ranks to which device memory can be sent.

    @classmethod
    def of(cls, call: Call) -> "PlanKey":
        source, target = (view is None or view.contiguous for view in (call.input, call.output))
        return cls(call.signature, call.lengths, source, target, call.input is call.output)


class ProxyOp(NamedTuple):
    """The engine's part of a call. Each round takes the next piece of each part."""

    plan: Plan
    slice_bytes: int
    part_bytes: Sequence[int]
    piece_bytes: Sequence[int]
    from_device: frozenset[int]  # The parts that the network card reads from device memory.

    @property
    def in_place(self) -> bool:
        """Whether the send buffer is also the receive buffer, which saves CPU cache."""
        return self.plan.input == self.plan.output

    def piece(self, part: int, round_index: int) -> int:
        return _piece(self.part_bytes[part], self.piece_bytes[part], round_index)


class InternodeSchedule(NamedTuple):
    proxy_op: ProxyOp
    domain_barrier: Plan
    rounds: int
    stripes: int  # How many TCP connections to each peer carry a round.
    ops: tuple[StreamOp, ...]
    weight: int  # How many ranks' inputs a reduction has combined when they reach the engine.


def schedule(params: ScheduleParams, key: PlanKey) -> InternodeSchedule:
    builder, p2p_domains = _ScheduleBuilder(params, key), params.p2p_domains
    collective, p2p_domain = key.signature.collective, p2p_domains.around(params.rank)
    transfers = max(p2p_domains.relayed_max, len(p2p_domains.ranks))
    if collective in _WHOLE:
        proxy_op, rounds = builder.by_local_rank()
    elif (
        collective in (Collective.ALL_GATHER, Collective.REDUCE_SCATTER)
        and len(p2p_domains.ranks) < params.topology.size
        and transfers * _SLICE_BYTES_MIN <= TICK_BYTES_MAX
    ):
        proxy_op, rounds = builder.through_relays(transfers)
    else:
        proxy_op, rounds = builder.flat()
        p2p_domain = (params.rank,)
    domain_barrier = proxy_plans.domain_barrier(params.rank, p2p_domain)
    stripes = builder.stripes if proxy_op.plan.stages else 1
    return InternodeSchedule(
        proxy_op, domain_barrier, len(rounds), stripes, tuple(pipelined(rounds)), len(p2p_domain)
    )


class _ScheduleBuilder:
    def __init__(self, params: ScheduleParams, key: PlanKey) -> None:
        self._params, self._key = params, key
        self._rank, self._p2p_domains = params.rank, params.p2p_domains
        self._p2p_domain = self._p2p_domains.around(self._rank)
        self._local_rank = self._p2p_domain.index(self._rank)
        self._is_alone = len(self._p2p_domain) == 1
        self._collective, self._root = Collective(key.signature.collective), key.signature.root
        self._dtype = dtype_of(key.signature.dtype)
        self._nbytes = key.signature.elements * self._dtype.itemsize
        self.stripes = 1

    def _use_stripes(self, nbytes: int) -> None:
        """`nbytes` is roughly a rank's bytes in a round. Ranks that talk must pass the same."""
        self.stripes = min(max(nbytes // _STRIPE_BYTES_MIN, 1), self._params.stripes_max)

    def by_local_rank(self) -> tuple[ProxyOp, list[_Round]]:
        params, min_size = self._params, self._p2p_domains.min_size
        wanted = max(
            ceil_div(self._nbytes, min_size * ROUNDS_WANTED) + _GRAIN_BYTES, SHARE_BYTES_MIN
        )
        limit = min(params.staging_bytes, params.work_bytes, params.spill_bytes // min_size)
        round_bytes = min_size * _whole_grains(min(wanted, limit))
        starts = range(0, max(self._nbytes, 1), round_bytes)
        shares = [self._shares(min(self._nbytes - start, round_bytes)) for start in starts]
        proxy_op = self._proxy_op_for_share(len(shares), shares[0], shares[-1])
        rounds = [
            (self._share_out(proxy_op, round_index, start, each), self._share_in(start, each))
            for round_index, (start, each) in enumerate(zip(starts, shares, strict=True))
        ]
        return proxy_op, rounds

    def _shares(self, nbytes: int) -> tuple[int, ...]:
        share = ceil_div(nbytes, self._p2p_domains.min_size * _GRAIN_BYTES) * _GRAIN_BYTES
        return tuple(
            _piece(nbytes, share, local_rank) for local_rank in range(len(self._p2p_domain))
        )

    def _proxy_op_for_share(
        self, rounds: int, usual: Sequence[int], last: Sequence[int]
    ) -> ProxyOp:
        if self._local_rank >= self._p2p_domains.min_size:
            return self._proxy_op(_NO_PLAN, _SLICE_BYTES_MIN, (), ())
        peers = [p2p_domain[self._local_rank] for p2p_domain in self._p2p_domains.ranks]
        whole, index_of = self._params.topology, self._p2p_domains.index_of
        domains, hosts = (tuple(of[rank] for rank in peers) for of in (whole.domains, whole.hosts))
        topology = Topology(domains, hosts, network=whole.network)
        self._use_stripes(usual[0])
        choice = self._choose(topology, index_of[self._rank], index_of[self._root], usual[0])
        plan, _ = proxy_plans.without_own_copies(proxy_plans.among(choice.plan, peers))
        pieces = _parts(usual[self._local_rank], plan.parts)
        ends = _parts(last[self._local_rank], plan.parts)
        totals = [piece * (rounds - 1) + end for piece, end in zip(pieces, ends, strict=True)]
        return self._proxy_op(plan, choice.slice_bytes, totals, pieces)

    def _share_out(
        self, proxy_op: ProxyOp, round_index: int, start: int, shares: tuple[int, ...]
    ) -> list[DataOp]:
        ops: list[DataOp] = []
        source = _INPUT.plus(start)
        if self._collective is Collective.BROADCAST:
            if self._root in self._p2p_domain:
                whole = self._broadcast_in_root_domain(ops, start, sum(shares))
                source = whole.plus(sum(shares[: self._local_rank]))
        elif not self._is_alone:
            whole = self._contiguous_input(ops, start, sum(shares))
            ops.append(DomainCollective(Collective.REDUCE_SCATTER, whole, _WORK, shares))
            source = _WORK
        places = _packed(source, proxy_op, range(proxy_op.plan.parts), round_index)
        return ops + _to_send_buffer(proxy_op, round_index, places)

    def _contiguous_input(self, ops: list[DataOp], start: int, nbytes: int) -> Location:
        if self._key.is_input_contiguous:
            return _INPUT.plus(start)
        ops += merged([Copy(_INPUT.plus(start), _SPILL, nbytes)])
        return _SPILL

    def _broadcast_in_root_domain(self, ops: list[DataOp], start: int, nbytes: int) -> Location:
        """Returns where the round's bytes are afterwards."""
        is_root, result = self._rank == self._root, _OUTPUT.plus(start)
        if self._is_alone:
            here = _INPUT.plus(start)
        else:
            destination = result if self._key.is_output_contiguous else _SPILL
            here = self._contiguous_input(ops, start, nbytes) if is_root else destination
            root = self._p2p_domain.index(self._root)
            ops.append(DomainCollective(Collective.BROADCAST, here, here, (nbytes,), root))
        if here != result and not (is_root and self._key.in_place):
            ops += merged([Copy(here, result, nbytes)])
        return here

    def _share_in(self, start: int, shares: tuple[int, ...]) -> list[DataOp]:
        has_root, is_reduce = self._root in self._p2p_domain, self._collective is Collective.REDUCE
        if (is_reduce and not has_root) or (self._collective is Collective.BROADCAST and has_root):
            return []
        result = _OUTPUT.plus(start)
        own = result if self._is_alone else _WORK
        ops: list[DataOp] = [*merged([Copy(Location(Area.RECV), own, shares[self._local_rank])])]
        if self._is_alone:
            return ops
        destination = result if self._key.is_output_contiguous else _SPILL
        target = None if is_reduce and self._rank != self._root else destination
        if is_reduce:
            root = self._p2p_domain.index(self._root)
            ops.append(DomainCollective(Collective.GATHER, own, target, shares, root))
        else:
            ops.append(DomainCollective(Collective.ALL_GATHER, own, target, shares))
        return ops + merged([Copy(_SPILL, result, sum(shares))] if target == _SPILL else [])

    def through_relays(self, transfers: int) -> tuple[ProxyOp, list[_Round]]:
        params, blocks = self._params, self._blocks(self._params.topology.size)
        limit = min(
            params.work_bytes // len(blocks), params.staging_bytes // self._p2p_domains.relayed_max
        )
        cell, relayed = _whole_grains(limit), self._p2p_domains.relayed(self._p2p_domain)
        self._use_stripes(min(self._nbytes, cell) * (len(self._p2p_domains.ranks) - 1))
        is_gather = self._collective is Collective.ALL_GATHER
        pattern = proxy_plans.all_gather_plan if is_gather else proxy_plans.reduce_scatter_plan
        plan = pattern(self._rank, self._p2p_domains, relayed[self._rank])
        slice_bytes = min(_whole_grains(TICK_BYTES_MAX // transfers), _SLICE_BYTES_MAX)
        proxy_op = self._proxy_op(plan, slice_bytes, blocks, [cell] * len(blocks))
        write = self._gathering_round if is_gather else self._scattering_round
        return proxy_op, [
            write(proxy_op, round_index, relayed) for round_index in _round_indices(blocks, cell)
        ]

    def _gathering_round(
        self, proxy_op: ProxyOp, round_index: int, relayed: dict[int, list[int]]
    ) -> _Round:
        rank, source = self._rank, _INPUT.plus(round_index * proxy_op.piece_bytes[0])
        results = _in_array(_OUTPUT, proxy_op, range(proxy_op.plan.parts), round_index)
        places, own, blocks = self._in_work(proxy_op, round_index, relayed, results)
        after = _from_recv_buffer(proxy_op, round_index, places)
        after += merged([Copy(source, places[rank], proxy_op.piece(rank, round_index))])
        if not self._is_alone:
            after.append(DomainCollective(Collective.ALL_GATHER, own, _WORK, blocks))
            after += merged(
                Copy(at, results[b], proxy_op.piece(b, round_index)) for b, at in places.items()
            )
        return _to_send_buffer(proxy_op, round_index, {rank: source}), after

    def _scattering_round(
        self, proxy_op: ProxyOp, round_index: int, relayed: dict[int, list[int]]
    ) -> _Round:
        sources = _in_array(_INPUT, proxy_op, range(proxy_op.plan.parts), round_index)
        places, own, blocks = self._in_work(proxy_op, round_index, relayed, sources)
        before: list[DataOp] = []
        if not self._is_alone:
            before += merged(
                Copy(sources[b], at, proxy_op.piece(b, round_index)) for b, at in places.items()
            )
            before.append(DomainCollective(Collective.REDUCE_SCATTER, _WORK, own, blocks))
        result = {self._rank: _OUTPUT.plus(round_index * proxy_op.piece_bytes[0])}
        return before + _to_send_buffer(proxy_op, round_index, places), _from_recv_buffer(
            proxy_op, round_index, result
        )

    def _in_work(
        self,
        proxy_op: ProxyOp,
        round_index: int,
        relayed: dict[int, list[int]],
        in_array: dict[int, Location],
    ) -> tuple[dict[int, Location], Location, tuple[int, ...]]:
        """Returns where each piece is, where this rank's pieces begin, and each relay's bytes."""
        places = _packed(_WORK, proxy_op, itertools.chain(*relayed.values()), round_index)
        blocks = tuple(
            sum(proxy_op.piece(block, round_index) for block in each) for each in relayed.values()
        )
        return in_array if self._is_alone else places, places[relayed[self._rank][0]], blocks

    def flat(self) -> tuple[ProxyOp, list[_Round]]:
        topology = self._params.topology
        cell = _whole_grains(self._params.staging_bytes // topology.size)
        uneven = self._key.signature.counts_digest != 0
        is_pairwise = uneven and self._collective is Collective.ALL_TO_ALL
        nbytes = min(UNEVEN_BYTES_GUESS if is_pairwise else self._nbytes, cell)
        if len(self._p2p_domains.ranks) == topology.size:
            self._use_stripes(nbytes * (topology.size - 1))
        choice = self._choose(topology, self._rank, self._root, nbytes)
        plan, kept = proxy_plans.without_own_copies(choice.plan)
        blocks = self._blocks(plan.parts)
        proxy_op = self._proxy_op(plan, choice.slice_bytes, blocks, [cell] * len(blocks))
        rounds = []
        for round_index in _round_indices(blocks, cell):
            sources = _in_array(_INPUT, proxy_op, choice.plan.input, round_index)
            results = _in_array(_OUTPUT, proxy_op, choice.plan.output, round_index)
            own = merged(
                Copy(sources[a], results[b], proxy_op.piece(a, round_index)) for a, b in kept
            )
            rounds.append(
                (
                    _to_send_buffer(proxy_op, round_index, sources),
                    [*own, *_from_recv_buffer(proxy_op, round_index, results)],
                )
            )
        return proxy_op, rounds

    def _blocks(self, count: int) -> list[int]:
        return [n * self._dtype.itemsize for n in self._key.lengths] or [self._nbytes] * count

    def _choose(self, topology: Topology, rank: int, root: int, nbytes: int) -> Choice:
        forced, is_sum = self._params.algo, self._collective is Collective.ALL_REDUCE
        if forced == "auto" and is_sum and topology.size == 2 and nbytes >= _HALVED_BYTES_MIN:
            forced = "two_shot"
        choice = choose(
            self._collective,
            topology,
            rank,
            root=root,
            nbytes=nbytes // self.stripes,
            narrow=is_narrow_float(self._dtype),
            shallow=self._key.signature.averages_subnormals,
            forced=forced,
            uneven=self._key.signature.counts_digest != 0,
        )
        return choice._replace(slice_bytes=min(choice.slice_bytes, _SLICE_BYTES_MAX))

    def _proxy_op(
        self, plan: Plan, slice_bytes: int, part_bytes: Sequence[int], piece_bytes: Sequence[int]
    ) -> ProxyOp:
        from_device = proxy_plans.only_sent(plan, self._key.direct_to)
        return ProxyOp(plan, slice_bytes, part_bytes, piece_bytes, from_device)


def _to_send_buffer(
    proxy_op: ProxyOp, round_index: int, places: dict[int, Location]
) -> list[DataOp]:
    def copies() -> Iterator[Copy]:
        for part, at in _packed(
            Location(Area.SEND), proxy_op, proxy_op.plan.input, round_index
        ).items():
            area = Area.DEVICE_SEND if part in proxy_op.from_device else Area.SEND
            yield Copy(places[part], Location(area, at.offset), proxy_op.piece(part, round_index))

    return [*merged(copies())]


def _from_recv_buffer(
    proxy_op: ProxyOp, round_index: int, places: dict[int, Location]
) -> list[DataOp]:
    arrived = _packed(Location(Area.RECV), proxy_op, proxy_op.plan.output, round_index)
    return [
        *merged(
            Copy(at, places[part], proxy_op.piece(part, round_index))
            for part, at in arrived.items()
        )
    ]


def _packed(
    start: Location, proxy_op: ProxyOp, parts: Iterable[int], round_index: int
) -> dict[int, Location]:
    """Where a round's pieces of these parts are, if they are packed one after the other."""
    places = {}
    for part in parts:
        places[part], start = start, start.plus(proxy_op.piece(part, round_index))
    return places


def _in_array(
    start: Location, proxy_op: ProxyOp, parts: Iterable[int], round_index: int
) -> dict[int, Location]:
    """Where a round's pieces of these parts are, in an array that holds the whole parts."""
    places = {}
    for part in parts:
        places[part] = start.plus(round_index * proxy_op.piece_bytes[part])
        start = start.plus(proxy_op.part_bytes[part])
    return places


def _parts(nbytes: int, count: int) -> list[int]:
    """Splits `nbytes` into near-equal parts. No part shrinks when `nbytes` grows."""
    lines, rest = divmod(nbytes, _LINE_BYTES)
    each, longer = divmod(lines, count)
    return [(each + (i < longer)) * _LINE_BYTES + rest * (i == longer) for i in range(count)]


def _round_indices(blocks: Sequence[int], cell: int) -> range:
    return range(max(ceil_div(max(blocks), cell), 1))


def _piece(nbytes: int, piece_bytes: int, index: int) -> int:
    return max(min(nbytes - index * piece_bytes, piece_bytes), 0)


def _whole_grains(nbytes: int) -> int:
    grain = _GRAIN_BYTES if nbytes >= _GRAIN_BYTES else _LINE_BYTES
    return nbytes // grain * grain
