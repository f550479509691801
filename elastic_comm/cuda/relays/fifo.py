"""The cells and relays of a FIFO between hosts. Each set of cells has a relay at either end.

The small cells come with the FIFO. The sender offers a further set when it first needs it, and the
receiver accepts that with the size that it can afford. Only a card can move the bytes of cells on a
GPU, so a receiver whose own cells no card reaches declines those. The spare cells are never there
at the sender.
"""

import bisect
import contextlib
import mmap
import os
from typing import NamedTuple, Self

from elastic_comm.backend.generation import Generation
from elastic_comm.backend.group import Group
from elastic_comm.backend.members import may_use, same_domain
from elastic_comm.backend.services import Services
from elastic_comm.backend.streams import streams_wanted
from elastic_comm.core import _engine
from elastic_comm.cuda.relays import links
from elastic_comm.cuda.relays.counters import (
    CELL_SETS,
    MAIN_CELLS,
    SMALL_CELL_BYTES,
    SMALL_CELLS,
    SPARE_CELLS,
    Cell,
    Counters,
    cells_at,
)
from elastic_comm.cuda.relays.memory import Buffer, Buffers

FORWARD = "cuda-forward"  # The request that forwarding.py serves.
# So that many peers do not take much memory, only a rank's first FIFOs get these numbers of
# small cells, and these sizes of large ones. The last entry is for all the rest.
SMALL_CELL_COUNTS = (len(SMALL_CELLS),) * 16 + (4,)
LARGE_CELL_BYTES = (4 << 20,) * 6 + (256 << 10,) * 32 + (32 << 10,)
_SMALL = CELL_SETS.index(SMALL_CELLS)
_DECLINED = 1  # In place of the accepted bytes.


class Offer(NamedTuple):
    """A set of cells on the sender's host. It fits a word, so that it is written at once."""

    rank: int  # The sender, or its forwarder.
    lane: int
    cell_bytes: int  # A power of two.
    on_gpu: bool
    is_refused: bool  # They are pinned, and a card could not register them.

    def packed(self) -> int:
        flags = self.on_gpu << 7 | self.is_refused << 6
        return self.lane << 32 | self.rank << 8 | flags | self.cell_bytes.bit_length() - 1

    @classmethod
    def of(cls, word: int) -> Self:
        flags = bool(word & 128), bool(word & 64)
        return cls(word >> 8 & (1 << 24) - 1, word >> 32, 1 << word % 64, *flags)


def take_cell_bytes(generation: Generation, buffers: Buffers) -> int:
    return _take(LARGE_CELL_BYTES, generation, buffers)


def _take(sizes: tuple[int, ...], generation: Generation, buffers: Buffers) -> int:
    """The largest that is left. It is given back along with the buffers."""
    left = generation.allowances.setdefault(sizes, sorted(sizes[:-1]))
    try:
        size = left.pop()
    except IndexError:
        return sizes[-1]
    buffers.on_close(lambda: bisect.insort(left, size))
    return size


def start_relay(
    services: Services,
    generation: Generation,
    counters: _engine.Mapping,
    peer: int,
    lane: int,
    cells: range,
    buffer: Buffer,
    registered: _engine.RegisteredMemory,
    *,
    is_sender: bool,
) -> _engine.Relay:
    is_small = cells.start == SMALL_CELLS.start
    if not generation.is_full_mesh:
        services.connect(generation, [peer])
    if not is_small and buffer.nbytes == len(cells) * LARGE_CELL_BYTES[0]:
        links.add_stripes(services, generation, [peer])
    route = services.engine, generation.native, lane, streams_wanted(generation, services.config)
    memory = cells.start, len(cells), registered, buffer.mapping
    return _engine.relay_fifo(*route, peer, is_sender, counters, *memory, is_small)


class _Relays:
    """`group` is a whole group. `close` frees the buffers."""

    def __init__(self, group: Group, peer: int, buffers: Buffers) -> None:
        self._group, self._generation = group, group.generation
        self._peer, self._buffers = peer, buffers
        self.relays: list[_engine.Relay] = []
        self.cells: dict[int, Cell] = {}  # Those that may be used.
        self._has_news = False
        self._undo = contextlib.ExitStack()
        self._undo.callback(buffers.close)

    def _open(self, lane: int, *, is_sender: bool) -> int:
        """Returns a descriptor of the counters."""
        count = _take(SMALL_CELL_COUNTS, self._generation, self._buffers)
        self.page, descriptor = self._buffers.shared(mmap.PAGESIZE + count * SMALL_CELL_BYTES)
        self.counters = Counters.from_address(self.page.host_address)
        self._small = SMALL_CELLS[:count]
        registered = self._buffers.register(self.page, mmap.PAGESIZE)
        self._start(self._peer, lane, self._small, self.page, registered, is_sender)
        return descriptor

    def _use_small(self, count: int) -> None:
        first = self.page.address + mmap.PAGESIZE, self.page.host_address + mmap.PAGESIZE
        self.cells |= cells_at(
            self._small[:count], Cell(*first, SMALL_CELL_BYTES), SMALL_CELL_BYTES
        )

    def _add_large(
        self, peer: int, lane: int, cells: range, size: int, *, is_sender: bool, pinned: bool
    ) -> tuple[Buffer, bool]:
        """`size` is a cell's. It also says whether a card has refused them."""
        nbytes = len(cells) * size
        may_be_direct = not pinned and links.has_rails(self._generation, peer)
        direct = self._buffers.direct(nbytes) if may_be_direct else None
        buffer = direct[0] if direct else self._buffers.pinned(nbytes)
        registered = direct[1] if direct else self._buffers.register(buffer)
        self._start(peer, lane, cells, buffer, registered, is_sender)
        return buffer, not direct and self._buffers.is_refused(registered)

    def _start(
        self,
        peer: int,
        lane: int,
        cells: range,
        buffer: Buffer,
        registered: _engine.RegisteredMemory,
        is_sender: bool,
    ) -> None:
        assert self.page.mapping is not None
        place = self._group.services, self._generation, self.page.mapping, peer, lane
        self.relays.append(start_relay(*place, cells, buffer, registered, is_sender=is_sender))

    def note_queued(self, cell: int, use: int) -> None:
        """A stream will fill or read that use of the cell."""
        self.counters.queued[cell] = use
        self._has_news = True

    def flush(self) -> None:
        """Has the relays look at the counters, if this host has written any since the last time."""
        if self._has_news:
            self._has_news = False
            self._wake()

    def _wake(self) -> None:
        self.relays[0].wake()

    def close(self) -> None:
        """No stream may use the cells any more, and no large piece may be under way."""
        self._undo.close()
        self.relays.clear()


class SendingRelays(_Relays):
    def __init__(self, group: Group, peer: int, buffers: Buffers) -> None:
        super().__init__(group, peer, buffers)
        self.lane = links.sending_lane(self._generation, peer)  # The receiver must be told.
        self._descriptor = self._open(self.lane, is_sender=True)
        self._undo.callback(os.close, self._descriptor)
        self._offered: dict[range, Buffer] = {}
        self._large = MAIN_CELLS
        self._forwarders_doorbell: int | None = None

    def small_cells(self) -> range:
        """None of them until the receiver has made its end."""
        count = min(self.counters.accepted[_SMALL] // SMALL_CELL_BYTES, len(self._small))
        if count and SMALL_CELLS.start not in self.cells:
            self._use_small(count)
        return self._small[:count]

    def large_cells(self) -> range:
        """Those for the next piece, or none until the receiver has accepted them.

        There must be a link to the receiver by now.
        """
        if self._large not in self._offered:
            self._offer()
        cells = self._large
        if cells.start not in self.cells:
            if not (accepted := self.counters.accepted[CELL_SETS.index(cells)]):
                return range(0)
            if accepted == _DECLINED:
                self._large = SPARE_CELLS
                return self.large_cells()
            buffer = self._offered[cells]
            first = Cell(buffer.address, buffer.host_address, accepted // len(cells))
            self.cells |= cells_at(cells, first, buffer.nbytes // len(cells))
        return cells

    def reserve(self, cell: int) -> bool:
        """Call it before a fill is queued. If it is false, ask for the cells again."""
        self.note_queued(cell, self.counters.queued[cell] + 1)
        if self._forwarders_doorbell is None or cell not in MAIN_CELLS:
            return True
        # A forwarder that leaves does the reverse, so one of the two sees the other's write.
        _engine.fence()
        if self.counters.forwarding:
            return True
        self.counters.queued[cell] -= 1
        self._large = SPARE_CELLS
        return False

    def _offer(self) -> None:
        found = self._ask_a_forwarder() if self._large == MAIN_CELLS else None
        if found is None:
            lane = links.sending_lane(self._generation, self._peer)
            cell_bytes = take_cell_bytes(self._generation, self._buffers)
            cells, rank = self._large, self._generation.rank
            buffer, is_refused = self._add_large(
                self._peer, lane, cells, cell_bytes, is_sender=True, pinned=cells == SPARE_CELLS
            )
            found = Offer(rank, lane, cell_bytes, not buffer.host_address, is_refused), buffer
        offer, self._offered[self._large] = found
        self.counters.offers[CELL_SETS.index(self._large)] = offer.packed()
        self._wake()

    def _ask_a_forwarder(self) -> tuple[Offer, Buffer] | None:
        if (rank := forwarder_for(self._generation, self._peer)) is None:
            return None
        services = self._group.services
        asking = services.ask(self._generation, rank, FORWARD, self._peer, self._descriptor)
        descriptors = self._group.await_answer(rank, asking)
        if descriptors == []:
            return None
        # Its relay may be watching the main cells, so no other relay may.
        self._large = SPARE_CELLS
        if descriptors is None:
            return None
        cells, self._forwarders_doorbell = descriptors
        self._undo.callback(os.close, self._forwarders_doorbell)
        if not (word := self.counters.forwarding):
            os.close(cells)
            return None
        offer = Offer.of(word)
        nbytes = len(MAIN_CELLS) * offer.cell_bytes
        try:
            buffer = self._buffers.map(cells, nbytes, on_gpu=offer.on_gpu)
        except RuntimeError:  # The GPUs have no peer access.
            return None
        self._large = MAIN_CELLS
        return offer, buffer

    def close(self) -> None:
        self.counters.closed = 1
        self._wake()
        super().close()

    def _wake(self) -> None:
        super()._wake()
        if self._forwarders_doorbell is not None:
            os.eventfd_write(self._forwarders_doorbell, 1)


class ReceivingRelays(_Relays):
    def __init__(self, group: Group, peer: int, buffers: Buffers, lane: int) -> None:
        super().__init__(group, peer, buffers)
        os.close(self._open(lane, is_sender=False))
        self._use_small(len(self._small))
        self.counters.accepted[_SMALL] = len(self._small) * SMALL_CELL_BYTES
        self._wake()

    def accept_offers(self) -> None:
        for index, cells in enumerate(CELL_SETS):
            if (word := self.counters.offers[index]) and not self.counters.accepted[index]:
                offer = Offer.of(word)
                cell_bytes = min(offer.cell_bytes, take_cell_bytes(self._generation, self._buffers))
                route = offer.rank, offer.lane, cells, cell_bytes
                buffer, is_refused = self._add_large(
                    *route, is_sender=False, pinned=offer.is_refused
                )
                first = Cell(buffer.address, buffer.host_address, cell_bytes)
                self.cells |= cells_at(cells, first, cell_bytes)
                # Its relay runs all the same, so that the sender's can close.
                is_declined = offer.on_gpu and is_refused
                self.counters.accepted[index] = _DECLINED if is_declined else buffer.nbytes
                self._wake()


def forwarder_for(generation: Generation, peer: int) -> int | None:
    """The neighbour on the peer's rail, if the peer has RDMA and this rank's cards miss it."""
    own, other = generation.members[generation.rank], generation.members[peer]
    if links.has_rails(generation, peer) or not may_use("rdma", own, other):
        return None
    for rank, member in enumerate(generation.members):
        is_neighbour = rank != generation.rank and same_domain(own, member)
        if is_neighbour and member.local_rank == other.local_rank:
            return rank
    return None
