"""Writes a schedule, and works out from its buffers what must wait for what.

All ranks of a call make the same calls of a builder in the same order, with nothing in those that
do not concern them. That gives their transfers the same tags and their steps the same levels. A
round of a step then waits only for what every rank has queued earlier, so no order of streams can
deadlock.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from elastic_comm.cuda.internode.schedule import (
    RESIDENT_BLOCKS_MAX,
    After,
    Area,
    Extent,
    Kind,
    Move,
    Place,
    Schedule,
    Step,
    Transfer,
    copy,
    merged,
)
from elastic_comm.cuda.internode.sizes import COPY_ENGINE_BYTES_MIN, Capacity
from elastic_comm.util.integers import ceil_div

# A buffer's slots: between neighbouring steps, at either end of a put, and across a whole exchange.
SHORT, NETWORK, LONG = 3, 4, 6
BLOCKS_MAX = 32
STREAMS_MAX = 8  # CUDA has as many hardware queues by default.

_TAGS_PER_PUT = 4  # As in engine/proxy/puts.h.
_BLOCK_BYTES = 64 << 10  # What a block of the kernel loads at once.
_NOWHERE = Place(Area.NETWORK, 0, 0)


class Mode(NamedTuple):
    """How one rank's GPU runs a call. The ranks may differ in all of it."""

    # Copy engines carry the data between the GPU and pinned memory. Kernels would be slower.
    is_staged: bool = False
    is_resident: bool = False  # One kernel runs all the steps.
    has_one_stream: bool = False
    blocks_max: int = BLOCKS_MAX
    is_time_sliced: bool = False  # Another process uses the GPU.


@dataclass(eq=False)
class _Node:
    after: dict["_Node", int] = field(default_factory=dict)  # With the lag.
    moves: tuple[Move, ...] = ()
    level: int = -1  # Of a step.
    transfer: Transfer | None = None

    def follows(self, other: "_Node", lag: int = 0) -> None:
        if other is not self:
            self.after[other] = min(lag, self.after.get(other, lag))


@dataclass
class _Buffer:
    depth: int
    writers: list[_Node] = field(default_factory=list)
    readers: list[_Node] = field(default_factory=list)


class Builder:
    def __init__(
        self, rank: int, neighbours: Sequence[int], capacity: Capacity, mode: Mode
    ) -> None:
        """`neighbours` are the ranks of this one's P2P domain, itself included."""
        self._rank, self._neighbours, self._mode = rank, neighbours, mode
        self._capacity = {Area.NETWORK: capacity.network, Area.WORK: capacity.work}
        self._used = {Area.NETWORK: 0, Area.WORK: 0}
        self._buffers: list[_Buffer] = []
        self._steps: list[_Node] = []
        self._transfers: list[_Node] = []
        self._input_readers: list[_Node] = []
        self._level, self._tag = 0, 1

    def buffer(self, area: Area, nbytes: int, depth: int) -> Place:
        """Those that are shared must come first, so that they are at the same place everywhere."""
        offset = self._used[area]
        self._used[area] += nbytes * depth
        assert self._used[area] <= self._capacity[area], "the round does not fit the buffers"
        self._buffers.append(_Buffer(depth))
        return Place(area, offset, nbytes, depth, buffer=len(self._buffers) - 1)

    def buffer_to_send(self, nbytes: int) -> Place:
        """For a kernel's result that is then sent, and is also read after the exchange."""
        return self.buffer(Area.WORK if self._mode.is_staged else Area.NETWORK, nbytes, LONG)

    def step(self, moves: Sequence[Move]) -> None:
        """Its moves run side by side. Empty ones still pass on that their sources have come."""
        self._level += 1
        if not moves:
            return
        node = _Node(moves=tuple(moves), level=self._level - 1)
        for move in moves:
            for source in move.sources:
                self._read(node, source)
            self._write(node, move.target)
        self._steps.append(node)

    def share(
        self,
        place: Place,
        extent: Extent,
        readers: Mapping[int, Extent] | None = None,
        owners: Mapping[int, Extent] | None = None,
    ) -> dict[int, Place]:
        """Lets the neighbours read a buffer that is filled by now. Returns theirs and this one.

        `readers` and `owners` limit that to some ranks, and give an extent for each pair.
        """
        others = dict.fromkeys((rank for rank in self._neighbours if rank != self._rank), extent)
        ready, read = self._tag, self._tag + 1
        self._tag += 2
        for peer, each in (others if readers is None else readers).items():
            signal = self._transfer(Kind.SIGNAL, peer, ready, each)
            released = self._transfer(Kind.AWAIT, peer, read, each)
            for writer in self._buffers[place.buffer].writers:
                signal.follows(writer)
            signal.follows(released, place.depth)
            self._buffers[place.buffer].readers.append(released)
        places = {self._rank: place}
        for peer, each in (others if owners is None else owners).items():
            arrival = self._transfer(Kind.AWAIT, peer, ready, each)
            release = self._transfer(Kind.RELEASE, peer, read, each)
            release.follows(arrival)
            self._buffers.append(_Buffer(0, [arrival, release]))
            area = Area.NEIGHBOURS + self._neighbours.index(peer)
            places[peer] = place._replace(area=area, buffer=len(self._buffers) - 1)
        return places

    def exchange(
        self, sends: Mapping[int, tuple[Place, Extent]], receives: Mapping[int, Extent]
    ) -> dict[int, Place]:
        """Puts to some peers and receives from some. Returns the inboxes, which lie in a row."""
        far = [each for each in dict.fromkeys(sends.values()) if each[0].area != Area.NETWORK]
        outboxes = dict(zip(far, self._cells([extent for _, extent in far]), strict=True))
        self.step([copy(place, outbox, extent) for (place, extent), outbox in outboxes.items()])
        # Starting after this rank spreads the first puts over all receivers.
        for peer in sorted(sends, key=lambda peer: (peer < self._rank, peer)):
            place = outboxes.get(sends[peer], sends[peer][0])
            self._read(self._transfer(Kind.PUT, peer, self._tag, sends[peer][1], place), place)
        inboxes = dict(zip(receives, self._cells(list(receives.values())), strict=True))
        for peer, inbox in inboxes.items():
            self._write(self._transfer(Kind.RECEIVE, peer, self._tag, receives[peer], inbox), inbox)
        self._tag += _TAGS_PER_PUT
        self._level += 1  # On one stream, that keeps a further round on the wire.
        return inboxes

    def near(self, inboxes: Mapping[int, Place], extent: Extent) -> Mapping[int, Place]:
        """Where a kernel should read the inboxes of an exchange, which all have that extent."""
        if not (self._mode.is_staged and inboxes):
            self.step(())
            return inboxes
        first = next(iter(inboxes.values()))
        target = self.buffer(Area.WORK, first.stride, SHORT)
        self.step([copy(first, target, cells(extent, len(inboxes)))])
        return {peer: target.plus(at.offset - first.offset) for peer, at in inboxes.items()}

    def _cells(self, extents: Sequence[Extent]) -> list[Place]:
        place = self.buffer(Area.NETWORK, sum(extent.piece for extent in extents), NETWORK)
        places = []
        for extent in extents:
            places.append(place)
            place = place.plus(extent.piece)
        return places

    def _transfer(
        self, kind: Kind, peer: int, tag: int, extent: Extent, place: Place = _NOWHERE
    ) -> _Node:
        node = _Node(transfer=Transfer(extent.rounds, (), kind, peer, tag, place, extent))
        self._transfers.append(node)
        return node

    def _read(self, node: _Node, place: Place) -> None:
        if place.area == Area.INPUT and node not in self._input_readers:
            self._input_readers.append(node)
        if place.buffer < 0:
            return
        buffer = self._buffers[place.buffer]
        if place.area >= Area.NEIGHBOURS:
            arrival, release = buffer.writers
            node.follows(arrival)
            release.follows(node)
        elif node not in buffer.readers[-1:]:
            buffer.readers.append(node)
            for writer in buffer.writers:
                node.follows(writer)

    def _write(self, node: _Node, place: Place) -> None:
        if place.area == Area.OUTPUT:  # It may be the input's memory.
            for reader in self._input_readers:
                node.follows(reader)
        elif node not in (writers := self._buffers[place.buffer].writers)[-1:]:
            writers.append(node)

    def finish(self) -> Schedule:
        for buffer in self._buffers:
            for writer in buffer.writers:
                for reader in buffer.readers:
                    assert writer.transfer or reader.level - writer.level < buffer.depth
                    writer.follows(reader, buffer.depth)
        numbers = {node: number for number, node in enumerate(self._steps + self._transfers)}

        def after(node: _Node, rounds: int) -> tuple[After, ...]:
            found = (After(numbers[other], lag) for other, lag in node.after.items())
            return tuple(each for each in found if each.lag < rounds)

        transfers = tuple(
            each._replace(after=after(node, each.rounds))
            for node in self._transfers
            if (each := node.transfer)
        )
        steps = []
        for node in self._steps:
            rounds = max(move.extent.rounds for move in node.moves)
            step = Step(
                rounds, after(node, rounds), merged(node.moves), node.level, 0, 1, True, False
            )
            steps.append(step)
        return Schedule(_placed(steps, self._mode), transfers, self._mode.is_resident)


def cells(extent: Extent, count: int) -> Extent:
    """The extent of several such cells in a row. It takes in the gaps between their bytes."""
    return extent if count == 1 else Extent.always(count * extent.piece, extent.rounds)


def _placed(steps: Sequence[Step], mode: Mode) -> tuple[Step, ...]:
    """Gives each step its stream, and its blocks or the copy engines."""
    wanted = [max(ceil_div(_loaded_bytes(step), _BLOCK_BYTES), 1) for step in steps]
    if mode.is_resident:
        # Steps that move more get more blocks, and each gets one.
        spare = max(min(mode.blocks_max, sum(wanted)) - len(steps), 0)
        blocks = (1 + spare * each // sum(wanted) for each in wanted)
        return tuple(
            step._replace(blocks=min(count, RESIDENT_BLOCKS_MAX))
            for step, count in zip(steps, blocks, strict=True)
        )
    has_streams = not mode.has_one_stream and any(step.rounds > 1 for step in steps)
    placed, numbers = [], itertools.count()
    # Each switch to this process then serves all of its kernels.
    kernel_stream = next(numbers) if mode.is_time_sliced and any(map(_sums, steps)) else None
    for step, count in zip(steps, wanted, strict=True):
        is_copied = mode.is_staged and _suits_copy_engine(step)
        stream = next(numbers) if is_copied or kernel_stream is None else kernel_stream
        placed.append(
            step._replace(
                stream=stream % STREAMS_MAX * has_streams,
                blocks=min(count, mode.blocks_max),
                is_gated=any(has_streams or each.node >= len(steps) for each in step.after),
                uses_copy_engine=is_copied,
            )
        )
    return tuple(placed)


def _sums(step: Step) -> bool:
    return any(move.divisor for move in step.moves)


def _loaded_bytes(step: Step) -> int:
    return sum(
        min(move.extent.piece, move.extent.left) * move.rows * source.summands
        for move in step.moves
        for source in move.sources
    )


def _suits_copy_engine(step: Step) -> bool:
    if _sums(step):
        return False
    copies = sum(move.rows for move in step.moves)
    return copies <= 2 or _loaded_bytes(step) >= copies * COPY_ENGINE_BYTES_MIN
