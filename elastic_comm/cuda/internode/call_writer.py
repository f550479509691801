"""What the schedules of all collectives share: their pieces, their blocks and their sums."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from elastic_comm.core.calls import Reduction, Signature, dtype_of
from elastic_comm.cuda.internode import sizes
from elastic_comm.cuda.internode.builder import SHORT, Builder, Mode
from elastic_comm.cuda.internode.domains import P2PDomains
from elastic_comm.cuda.internode.schedule import Area, Extent, Place, copy, total
from elastic_comm.cuda.internode.sizes import Capacity
from elastic_comm.util.integers import ceil_div

GRAIN_BYTES = 256  # Pieces begin on whole packets of PCIe.

Block = tuple[Place, Extent]


class Layout(NamedTuple):
    """What a group has agreed on, and this rank's place in it."""

    rank: int
    domains: P2PDomains
    capacity: Capacity


class CallWriter:
    def __init__(
        self, layout: Layout, signature: Signature, lengths: Sequence[int], mode: Mode
    ) -> None:
        self.rank, self.domains, self._capacity = layout
        self.signature, self.root = signature, signature.root
        self.neighbours = self.domains.around(self.rank)
        self.is_alone = len(self.neighbours) == 1
        self.builder = Builder(self.rank, self.neighbours, layout.capacity, mode)
        item_bytes = dtype_of(signature.dtype).itemsize
        self.nbytes = signature.elements * item_bytes
        self.block_bytes = [n * item_bytes for n in lengths] or [self.nbytes] * self.domains.size

    def piece(self, nbytes: int | None, network: int, work: int, grain: int = GRAIN_BYTES) -> int:
        """How much of `nbytes` goes in a round, if the buffers must hold so many such pieces."""
        most = min(self._capacity.network // max(network, 1), self._capacity.work // max(work, 1))
        most -= most % grain
        if not most:
            raise ValueError(
                f"{self.signature} among {self.domains.size} ranks needs more buffers than a rank "
                "has; split the group"
            )
        if nbytes is None:
            return most
        wanted = max(ceil_div(nbytes, sizes.ROUNDS_WANTED), sizes.PIECE_BYTES_MIN)
        rounds = max(ceil_div(nbytes, min(most, wanted)), 1)
        return max(ceil_div(nbytes, rounds * grain), 1) * grain

    def if_shared(self, pieces: int) -> int:
        return pieces if self.domains.max_size > 1 else 0

    def shared_buffer(self, nbytes: int, depth: int = SHORT) -> Place:
        return self.builder.buffer(Area.WORK, 0 if self.is_alone else nbytes, depth)

    def blocks(self, area: Area, piece: int, nbytes: Sequence[int]) -> list[Block]:
        """Those of an array that has them one after the other."""
        offsets = itertools.accumulate(nbytes, initial=0)
        return [
            (Place(area, offset, piece), Extent(each, piece, piece))
            for offset, each in zip(offsets, nbytes, strict=False)
        ]

    def _shift(self, ranks: int) -> int:
        """An average of narrow floats divides each partial sum, as engine/reduce/reduce.h says."""
        return (ranks - 1).bit_length() if self.signature.is_narrow_average else 0

    def sum_in_domain(self, sources: Mapping[int, Place], extent: Extent) -> Place:
        target = self.builder.buffer_to_send(extent.piece)
        summands = (sources[rank] for rank in self.neighbours)
        self.builder.step([total(summands, target, extent, 1 << self._shift(len(self.neighbours)))])
        return target

    def sum_of_inboxes(
        self,
        weights: Mapping[int, int],
        own: Place,
        inboxes: Mapping[int, Place],
        target: Place | None,
        extent: Extent,
    ) -> None:
        """`weights` has the senders in order, with how many ranks' inputs each one's sum holds.

        Without a target, this rank has no part in it.
        """
        places, ranks = (
            {self.rank: own, **self.builder.near(inboxes, extent)},
            sum(weights.values()),
        )
        summands = (places[rank]._replace(shift=self._shift(n)) for rank, n in weights.items())
        is_final = ranks == self.domains.size and self.signature.reduction == Reduction.AVG
        divisor = ranks if is_final else 1 << self._shift(ranks)
        self.builder.step([total(summands, target, extent, divisor)] if target else ())


class Shares:
    """Cuts each round of a whole message into a share for each local rank, and those into cells."""

    def __init__(self, call: CallWriter, owners: int, network: int, work: int) -> None:
        self._call, domains = call, call.domains
        count, self.local_rank = domains.min_size, call.neighbours.index(call.rank)
        self.nbytes = call.piece(ceil_div(call.nbytes, count), network, work, owners * GRAIN_BYTES)
        self._cell_bytes = self.nbytes // owners
        self.round = Extent(call.nbytes, count * self.nbytes, count * self.nbytes)
        self.input, self.output = (
            Place(a, 0, self.round.stride) for a in (Area.INPUT, Area.OUTPUT)
        )
        self.holders = call.neighbours[:count]
        self.has_share = self.local_rank < count
        self.offset = self.local_rank * self.nbytes
        self.own = self.round.part(self.offset, self.nbytes)
        # The ranks that have this share, by domain.
        self.rail = [ranks[self.local_rank] for ranks in domains.ranks] if self.has_share else []

    def cell(self, share: Place, index: int) -> Block:
        offset = index * self._cell_bytes
        return share.plus(offset), self.own.part(offset, self._cell_bytes)

    def gather(self, result: Place, is_wanted: bool) -> None:
        """Copies all the neighbours' results to the output."""
        places = self._call.builder.share(result, self.round)
        moves = [
            copy(places[rank], self.output.plus(at), self.round.part(at, self.nbytes))
            for rank, at in zip(self.holders, itertools.count(0, self.nbytes))
        ]
        self._call.builder.step(moves if is_wanted and not self._call.is_alone else ())
