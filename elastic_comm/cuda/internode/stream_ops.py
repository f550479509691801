"""What a stream does in an internode call. Ops contain no addresses, so they serve any arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from elastic_comm.core.arrays import View
from elastic_comm.core.calls import Collective, Purpose, Reduction
from elastic_comm.core.validate import Call

# The stream fills one buffer while the engine works on the previous one. A third buffer evens out
# their speeds.
DEPTH = 3
_PITCH_MAX = (1 << 31) - 1


class Area(IntEnum):
    INPUT = 0
    OUTPUT = 1
    WORK = 2  # In device memory. It keeps nothing while the engine works.
    SEND = 3  # In pinned memory, as is the receive buffer.
    RECV = 4
    DEVICE_SEND = 5  # For data that the network card reads itself. Offsets are as in SEND.
    SPILL = 6  # Also pinned. Kernels find a whole round of a non-contiguous array here.


class Location(NamedTuple):
    """In an array, the offset counts the bytes of its elements in C order."""

    area: Area
    offset: int = 0

    def plus(self, nbytes: int) -> "Location":
        return Location(self.area, self.offset + nbytes)


class Copy(NamedTuple):
    source: Location
    target: Location
    nbytes: int  # The bytes of each row.
    rows: int = 1
    source_pitch: int = 0
    target_pitch: int = 0


class DomainCollective(NamedTuple):
    """A collective that the kernels run within a P2P domain, on contiguous memory."""

    collective: Collective
    source: Location
    target: Location | None
    blocks: tuple[int, ...]  # Bytes by local rank. A broadcast has one block.
    root: int = 0

    def as_call(self, outer: Call, local_rank: int, address_of: Callable[[Location], int]) -> Call:
        """The call of that local rank, which runs on the stream of the outer call's arrays."""
        like = outer.input or outer.output
        assert like is not None
        item_bytes = like.dtype.itemsize

        def view(at: Location, nbytes: int) -> View:
            layout = like.dtype, (nbytes // item_bytes,), (item_bytes,)
            return View(like.source, address_of(at), *layout, like.device, True, True, nbytes)

        lengths = tuple(nbytes // item_bytes for nbytes in self.blocks)
        reduces, is_even = self.collective is Collective.REDUCE_SCATTER, len(set(lengths)) == 1
        # An average divides where the engine has the sum of all ranks. Until then it is a sum, or
        # in narrow floats a partial average.
        is_partial = reduces and outer.signature.is_narrow_average
        keeps_reduction = is_partial or (reduces and outer.signature.reduction != Reduction.AVG)
        signature = outer.signature._replace(
            collective=self.collective,
            reduction=outer.signature.reduction if keeps_reduction else Reduction.SUM,
            purpose=Purpose.PARTIAL if is_partial else outer.signature.purpose,
            root=self.root,
            elements=max(lengths),
            counts_digest=int(not is_even),
        )
        if self.collective is Collective.BROADCAST:
            array = view(self.source, self.blocks[0])
            return Call(signature, array, array)
        own, whole = self.blocks[local_rank], sum(self.blocks)
        source = view(self.source, whole if reduces else own)
        target = self.target and view(self.target, own if reduces else whole)
        return Call(signature, source, target, () if is_even else lengths)


class BeginRound(NamedTuple):
    """Selects this round's send buffer for the ops that follow."""

    round: int


class PostRound(NamedTuple):
    """Posts a round to the engine. Posting the round after the last one ends the call."""

    round: int


class AwaitRound(NamedTuple):
    """Waits until the engine has finished a round, and selects that round's receive buffer."""

    round: int


DataOp = Copy | DomainCollective
StreamOp = DataOp | BeginRound | PostRound | AwaitRound


def pipelined(rounds: Sequence[tuple[Sequence[DataOp], Sequence[DataOp]]]) -> Iterator[StreamOp]:
    """Interleaves the rounds. Each has its ops before and after the engine's part."""
    for round_index in range(len(rounds) + DEPTH - 1):
        if round_index < len(rounds):
            yield from (BeginRound(round_index), *rounds[round_index][0], PostRound(round_index))
        if (due := round_index - DEPTH + 1) >= 0:
            yield from (AwaitRound(due), *rounds[due][1])
    yield PostRound(len(rounds))


def merged(copies: Iterable[Copy]) -> list[Copy]:
    """Merges copies into as few as possible, since one copy for each of many ranks is slow."""
    runs: list[Copy] = []
    for copy in copies:
        last = runs[-1] if runs else None
        if last and _pitches(last, copy) == (last.nbytes, last.nbytes):
            runs[-1] = last._replace(nbytes=last.nbytes + copy.nbytes)
        elif copy.nbytes:
            runs.append(copy)
    tables: list[Copy] = []
    for run in runs:
        if tables and (longer := _with_row(tables[-1], run)):
            tables[-1] = longer
        else:
            tables.append(run)
    return tables


def _pitches(first: Copy, second: Copy) -> tuple[int, int] | None:
    if (first.source.area, first.target.area) != (second.source.area, second.target.area):
        return None
    return second.source.offset - first.source.offset, second.target.offset - first.target.offset


def _with_row(table: Copy, row: Copy) -> Copy | None:
    apart = _pitches(table, row)
    if apart is None or row.nbytes != table.nbytes:
        return None
    source, target = apart if table.rows == 1 else (table.source_pitch, table.target_pitch)
    if apart != (source * table.rows, target * table.rows):
        return None
    if not row.nbytes <= min(source, target) <= max(source, target) <= _PITCH_MAX:
        return None
    return table._replace(rows=table.rows + 1, source_pitch=source, target_pitch=target)
