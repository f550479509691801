"""Cuts a call across hosts into rounds, and says what the stream and the engine do in each.

all_reduce, reduce and broadcast: each rank of an island takes a share of the round along its rail.
all_gather and reduce_scatter: each block crosses once between its owner and each other island.
The others, and all calls where no two ranks share an island, run the host's plan.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from elastic_comm.algorithms.plan import TICK_BYTES_MAX, Plan
from elastic_comm.algorithms.selection import Choice, Topology, choose
from elastic_comm.backend.executor import UNEVEN_BYTES_GUESS
from elastic_comm.core.calls import Collective, Signature, dtype_of, is_narrow_float
from elastic_comm.core.validate import Call
from elastic_comm.cuda.internode import phases
from elastic_comm.cuda.internode.phases import Islands
from elastic_comm.cuda.internode.sizes import ROUNDS_WANTED, SHARE_BYTES_MIN
from elastic_comm.cuda.internode.stream_ops import (
    Area,
    At,
    Copy,
    Local,
    Move,
    Step,
    merged,
    pipelined,
)
from elastic_comm.util.integers import ceil_div

# Kernels are fastest on pieces that start on whole accesses of a warp.
_GRAIN_BYTES = 512
_LINE_BYTES = 64
_SLICE_BYTES_MIN, _SLICE_BYTES_MAX = 4 << 10, 256 << 10
# A thread is not worth waking for less in a round.
_STRIPE_BYTES_MIN = 256 << 10
# From here on, two ranks gain more by adding up half each than they lose by a second stage.
_HALVED_BYTES_MIN = 2 << 20
_WHOLE = frozenset({Collective.ALL_REDUCE, Collective.REDUCE, Collective.BROADCAST})
_NO_PLAN = Plan(0, (), (), ())
_INPUT, _OUTPUT, _WORK, _SPILL = map(At, (Area.INPUT, Area.OUTPUT, Area.WORK, Area.SPILL))

_Round = tuple[list[Move], list[Move]]  # Before and after the engine's part.


class Setting(NamedTuple):
    """What a group has agreed on, and this rank's place in it."""

    rank: int
    islands: Islands
    topology: Topology
    box_bytes: int
    work_bytes: int
    spill_bytes: int
    stripes_max: int = 1
    algo: str = "auto"


class Wish(NamedTuple):
    """A call without its addresses. Ranks may differ in all but the first two."""

    signature: Signature
    lengths: tuple[int, ...]
    dense_input: bool
    dense_output: bool
    in_place: bool
    direct_to: frozenset[int] = frozenset()  # The ranks to which device memory can be sent.

    @classmethod
    def of(cls, call: Call) -> "Wish":
        source, target = (view is None or view.contiguous for view in (call.input, call.output))
        return cls(call.signature, call.lengths, source, target, call.input is call.output)


class Leg(NamedTuple):
    """The engine's part. Each round takes the next piece of each part."""

    plan: Plan
    slice_bytes: int
    part_bytes: Sequence[int]
    piece_bytes: Sequence[int]
    from_device: frozenset[int]  # The parts that the network card reads from device memory.

    @property
    def in_place(self) -> bool:
        """Whether the outbox serves as the inbox too, which saves the processor's cache."""
        return self.plan.input == self.plan.output

    def piece(self, part: int, turn: int) -> int:
        return _piece(self.part_bytes[part], self.piece_bytes[part], turn)


class Schedule(NamedTuple):
    leg: Leg
    meeting: Plan
    rounds: int
    stripes: int  # See engine/core/stripe_pool.h.
    steps: tuple[Step, ...]
    weight: int  # How many ranks' inputs a reduction has combined when they reach the engine.


def schedule(setting: Setting, wish: Wish) -> Schedule:
    writer, islands = _Writer(setting, wish), setting.islands
    collective, island = wish.signature.collective, islands.around(setting.rank)
    transfers = max(islands.held_max, len(islands.ranks))
    if collective in _WHOLE:
        leg, rounds = writer.along_rails()
    elif (
        collective in (Collective.ALL_GATHER, Collective.REDUCE_SCATTER)
        and len(islands.ranks) < setting.topology.size
        and transfers * _SLICE_BYTES_MIN <= TICK_BYTES_MAX
    ):
        leg, rounds = writer.through_holders(transfers)
    else:
        leg, rounds = writer.flat()
        island = (setting.rank,)
    meeting, stripes = (
        phases.meeting(setting.rank, island),
        writer.stripes if leg.plan.stages else 1,
    )
    return Schedule(leg, meeting, len(rounds), stripes, tuple(pipelined(rounds)), len(island))


class _Writer:
    def __init__(self, setting: Setting, wish: Wish) -> None:
        self._setting, self._wish = setting, wish
        self._rank, self._islands = setting.rank, setting.islands
        self._island = self._islands.around(self._rank)
        self._place, self._is_alone = self._island.index(self._rank), len(self._island) == 1
        self._collective, self._root = Collective(wish.signature.collective), wish.signature.root
        self._dtype = dtype_of(wish.signature.dtype)
        self._nbytes = wish.signature.elements * self._dtype.itemsize
        self.stripes = 1

    def _use_stripes(self, nbytes: int) -> None:
        """`nbytes` is about what a rank has in a round, and the same on all that it talks to."""
        self.stripes = min(max(nbytes // _STRIPE_BYTES_MIN, 1), self._setting.stripes_max)

    def along_rails(self) -> tuple[Leg, list[_Round]]:
        setting, rails = self._setting, self._islands.rails
        wanted = max(ceil_div(self._nbytes, rails * ROUNDS_WANTED) + _GRAIN_BYTES, SHARE_BYTES_MIN)
        room = min(setting.box_bytes, setting.work_bytes, setting.spill_bytes // rails)
        round_bytes = rails * _whole_grains(min(wanted, room))
        starts = range(0, max(self._nbytes, 1), round_bytes)
        shares = [self._shares(min(self._nbytes - start, round_bytes)) for start in starts]
        leg = self._rail_leg(len(shares), shares[0], shares[-1])
        rounds = [
            (self._share_out(leg, turn, start, each), self._share_in(start, each))
            for turn, (start, each) in enumerate(zip(starts, shares, strict=True))
        ]
        return leg, rounds

    def _shares(self, nbytes: int) -> tuple[int, ...]:
        share = ceil_div(nbytes, self._islands.rails * _GRAIN_BYTES) * _GRAIN_BYTES
        return tuple(_piece(nbytes, share, place) for place in range(len(self._island)))

    def _rail_leg(self, rounds: int, usual: Sequence[int], last: Sequence[int]) -> Leg:
        if self._place >= self._islands.rails:
            return self._leg(_NO_PLAN, _SLICE_BYTES_MIN, (), ())
        rail = [island[self._place] for island in self._islands.ranks]
        whole, index_of = self._setting.topology, self._islands.index_of
        domains, hosts = (tuple(of[rank] for rank in rail) for of in (whole.domains, whole.hosts))
        topology = Topology(domains, hosts, network=whole.network)
        self._use_stripes(usual[0])
        choice = self._choose(topology, index_of[self._rank], index_of[self._root], usual[0])
        plan, _ = phases.without_own_copies(phases.among(choice.plan, rail))
        pieces, ends = _parts(usual[self._place], plan.parts), _parts(last[self._place], plan.parts)
        totals = [piece * (rounds - 1) + end for piece, end in zip(pieces, ends, strict=True)]
        return self._leg(plan, choice.slice_bytes, totals, pieces)

    def _share_out(self, leg: Leg, turn: int, start: int, shares: tuple[int, ...]) -> list[Move]:
        moves: list[Move] = []
        source = _INPUT.plus(start)
        if self._collective is Collective.BROADCAST:
            if self._root in self._island:
                whole = self._broadcast_at_home(moves, start, sum(shares))
                source = whole.plus(sum(shares[: self._place]))
        elif not self._is_alone:
            whole = self._contiguous_input(moves, start, sum(shares))
            moves.append(Local(Collective.REDUCE_SCATTER, whole, _WORK, shares))
            source = _WORK
        places = _packed(source, leg, range(leg.plan.parts), turn)
        return moves + _to_outbox(leg, turn, places)

    def _contiguous_input(self, moves: list[Move], start: int, nbytes: int) -> At:
        if self._wish.dense_input:
            return _INPUT.plus(start)
        moves += merged([Copy(_INPUT.plus(start), _SPILL, nbytes)])
        return _SPILL

    def _broadcast_at_home(self, moves: list[Move], start: int, nbytes: int) -> At:
        """Returns where the round's bytes are afterwards."""
        is_root, result = self._rank == self._root, _OUTPUT.plus(start)
        if self._is_alone:
            here = _INPUT.plus(start)
        else:
            landing = result if self._wish.dense_output else _SPILL
            here = self._contiguous_input(moves, start, nbytes) if is_root else landing
            root = self._island.index(self._root)
            moves.append(Local(Collective.BROADCAST, here, here, (nbytes,), root))
        if here != result and not (is_root and self._wish.in_place):
            moves += merged([Copy(here, result, nbytes)])
        return here

    def _share_in(self, start: int, shares: tuple[int, ...]) -> list[Move]:
        is_home, is_reduce = self._root in self._island, self._collective is Collective.REDUCE
        if (is_reduce and not is_home) or (self._collective is Collective.BROADCAST and is_home):
            return []
        result = _OUTPUT.plus(start)
        own = result if self._is_alone else _WORK
        moves: list[Move] = [*merged([Copy(At(Area.INBOX), own, shares[self._place])])]
        if self._is_alone:
            return moves
        landing = result if self._wish.dense_output else _SPILL
        target = None if is_reduce and self._rank != self._root else landing
        if is_reduce:
            root = self._island.index(self._root)
            moves.append(Local(Collective.GATHER, own, target, shares, root))
        else:
            moves.append(Local(Collective.ALL_GATHER, own, target, shares))
        return moves + merged([Copy(_SPILL, result, sum(shares))] if target == _SPILL else [])

    def through_holders(self, transfers: int) -> tuple[Leg, list[_Round]]:
        setting, blocks = self._setting, self._blocks(self._setting.topology.size)
        room = min(setting.work_bytes // len(blocks), setting.box_bytes // self._islands.held_max)
        cell, held = _whole_grains(room), self._islands.held(self._island)
        self._use_stripes(min(self._nbytes, cell) * (len(self._islands.ranks) - 1))
        is_gather = self._collective is Collective.ALL_GATHER
        pattern = phases.spreading if is_gather else phases.collecting
        plan = pattern(self._rank, self._islands, held[self._rank])
        slice_bytes = min(_whole_grains(TICK_BYTES_MAX // transfers), _SLICE_BYTES_MAX)
        leg = self._leg(plan, slice_bytes, blocks, [cell] * len(blocks))
        write = self._gathering_round if is_gather else self._scattering_round
        return leg, [write(leg, turn, held) for turn in _turns(blocks, cell)]

    def _gathering_round(self, leg: Leg, turn: int, held: dict[int, list[int]]) -> _Round:
        rank, source = self._rank, _INPUT.plus(turn * leg.piece_bytes[0])
        results = _in_array(_OUTPUT, leg, range(leg.plan.parts), turn)
        places, own, blocks = self._in_work(leg, turn, held, results)
        after = _from_inbox(leg, turn, places)
        after += merged([Copy(source, places[rank], leg.piece(rank, turn))])
        if not self._is_alone:
            after.append(Local(Collective.ALL_GATHER, own, _WORK, blocks))
            after += merged(Copy(at, results[b], leg.piece(b, turn)) for b, at in places.items())
        return _to_outbox(leg, turn, {rank: source}), after

    def _scattering_round(self, leg: Leg, turn: int, held: dict[int, list[int]]) -> _Round:
        sources = _in_array(_INPUT, leg, range(leg.plan.parts), turn)
        places, own, blocks = self._in_work(leg, turn, held, sources)
        before: list[Move] = []
        if not self._is_alone:
            before += merged(Copy(sources[b], at, leg.piece(b, turn)) for b, at in places.items())
            before.append(Local(Collective.REDUCE_SCATTER, _WORK, own, blocks))
        result = {self._rank: _OUTPUT.plus(turn * leg.piece_bytes[0])}
        return before + _to_outbox(leg, turn, places), _from_inbox(leg, turn, result)

    def _in_work(
        self, leg: Leg, turn: int, held: dict[int, list[int]], in_array: dict[int, At]
    ) -> tuple[dict[int, At], At, tuple[int, ...]]:
        """The pieces by holder: where each is, where this rank's begin, and each holder's bytes."""
        places = _packed(_WORK, leg, itertools.chain(*held.values()), turn)
        blocks = tuple(sum(leg.piece(block, turn) for block in each) for each in held.values())
        return in_array if self._is_alone else places, places[held[self._rank][0]], blocks

    def flat(self) -> tuple[Leg, list[_Round]]:
        topology = self._setting.topology
        cell = _whole_grains(self._setting.box_bytes // topology.size)
        uneven = self._wish.signature.counts_digest != 0
        is_pairwise = uneven and self._collective is Collective.ALL_TO_ALL
        nbytes = min(UNEVEN_BYTES_GUESS if is_pairwise else self._nbytes, cell)
        if len(self._islands.ranks) == topology.size:
            self._use_stripes(nbytes * (topology.size - 1))
        choice = self._choose(topology, self._rank, self._root, nbytes)
        plan, kept = phases.without_own_copies(choice.plan)
        blocks = self._blocks(plan.parts)
        leg = self._leg(plan, choice.slice_bytes, blocks, [cell] * len(blocks))
        rounds = []
        for turn in _turns(blocks, cell):
            sources = _in_array(_INPUT, leg, choice.plan.input, turn)
            results = _in_array(_OUTPUT, leg, choice.plan.output, turn)
            own = merged(Copy(sources[a], results[b], leg.piece(a, turn)) for a, b in kept)
            rounds.append(
                (_to_outbox(leg, turn, sources), [*own, *_from_inbox(leg, turn, results)])
            )
        return leg, rounds

    def _blocks(self, count: int) -> list[int]:
        return [n * self._dtype.itemsize for n in self._wish.lengths] or [self._nbytes] * count

    def _choose(self, topology: Topology, rank: int, root: int, nbytes: int) -> Choice:
        forced, is_sum = self._setting.algo, self._collective is Collective.ALL_REDUCE
        if forced == "auto" and is_sum and topology.size == 2 and nbytes >= _HALVED_BYTES_MIN:
            forced = "two_shot"
        choice = choose(
            self._collective,
            topology,
            rank,
            root=root,
            nbytes=nbytes // self.stripes,
            narrow=is_narrow_float(self._dtype),
            shallow=self._wish.signature.averages_subnormals,
            forced=forced,
            uneven=self._wish.signature.counts_digest != 0,
        )
        return choice._replace(slice_bytes=min(choice.slice_bytes, _SLICE_BYTES_MAX))

    def _leg(
        self, plan: Plan, slice_bytes: int, part_bytes: Sequence[int], piece_bytes: Sequence[int]
    ) -> Leg:
        from_device = phases.only_sent(plan, self._wish.direct_to)
        return Leg(plan, slice_bytes, part_bytes, piece_bytes, from_device)


def _to_outbox(leg: Leg, turn: int, places: dict[int, At]) -> list[Move]:
    def copies() -> Iterator[Copy]:
        for part, at in _packed(At(Area.OUTBOX), leg, leg.plan.input, turn).items():
            area = Area.DEVICE_OUTBOX if part in leg.from_device else Area.OUTBOX
            yield Copy(places[part], At(area, at.offset), leg.piece(part, turn))

    return [*merged(copies())]


def _from_inbox(leg: Leg, turn: int, places: dict[int, At]) -> list[Move]:
    arrived = _packed(At(Area.INBOX), leg, leg.plan.output, turn)
    return [*merged(Copy(at, places[part], leg.piece(part, turn)) for part, at in arrived.items())]


def _packed(start: At, leg: Leg, parts: Iterable[int], turn: int) -> dict[int, At]:
    """Where a round's pieces of these parts are, if they follow each other."""
    places = {}
    for part in parts:
        places[part], start = start, start.plus(leg.piece(part, turn))
    return places


def _in_array(start: At, leg: Leg, parts: Iterable[int], turn: int) -> dict[int, At]:
    """The same in an array that is a row of the whole parts."""
    places = {}
    for part in parts:
        places[part] = start.plus(turn * leg.piece_bytes[part])
        start = start.plus(leg.part_bytes[part])
    return places


def _parts(nbytes: int, count: int) -> list[int]:
    """Near-equal, and none is longer than it would be with more bytes."""
    lines, rest = divmod(nbytes, _LINE_BYTES)
    each, longer = divmod(lines, count)
    return [(each + (i < longer)) * _LINE_BYTES + rest * (i == longer) for i in range(count)]


def _turns(blocks: Sequence[int], cell: int) -> range:
    return range(max(ceil_div(max(blocks), cell), 1))


def _piece(nbytes: int, piece_bytes: int, index: int) -> int:
    return max(min(nbytes - index * piece_bytes, piece_bytes), 0)


def _whole_grains(nbytes: int) -> int:
    grain = _GRAIN_BYTES if nbytes >= _GRAIN_BYTES else _LINE_BYTES
    return nbytes // grain * grain
