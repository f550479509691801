"""The page in host memory through which the two ends of a FIFO pass its cells to each other.

Within a host they share one. Between hosts each has its own, in which a relay acts for the other
end. engine/relay/fifo_relay.h has the same layout.
"""

from ctypes import Structure, c_uint8, c_uint64
from typing import NamedTuple

from elastic_comm.algorithms.selection import EAGER_BYTES_MAX

# A FIFO's sets of cells. Large messages take the spare cells while they cannot have the main ones.
CELL_SETS = MAIN_CELLS, SPARE_CELLS, SMALL_CELLS = range(8), range(8, 10), range(10, 74)
SMALL_CELL_BYTES = EAGER_BYTES_MAX + 1
# A cell is filled again only once its last piece is claimed.
PIECES_KEPT = SPARE_CELLS.stop
LENGTH_BITS = 24


class Piece(NamedTuple):
    message: int
    cell: int
    use: int


class Cell(NamedTuple):
    address: int  # As the GPU sees it.
    host_address: int  # 0 if it is in a GPU's memory.
    nbytes: int


def cells_at(numbers: range, first: Cell, stride: int) -> dict[int, Cell]:
    return {
        number: Cell(
            first.address + at, first.host_address and first.host_address + at, first.nbytes
        )
        for number, at in zip(numbers, range(0, len(numbers) * stride, stride), strict=True)
    }


_ByCell = c_uint64 * SMALL_CELLS.stop


class Counters(Structure):
    _fields_ = (
        # The sender writes these. `invalid` says that its streams may have gone on without waiting.
        ("gpu", c_uint8 * 16),
        ("scratch_bytes", c_uint64),
        ("invalid", c_uint64),
        ("posted", c_uint64),
        ("pieces", c_uint64 * len(Piece._fields) * PIECES_KEPT),
        ("offers", c_uint64 * len(CELL_SETS)),  # Between hosts: where each set's pieces come from.
        # By cell, since streams write in any order.
        ("sender_failed", _ByCell),
        ("filled", _ByCell),  # The use, and in the lowest LENGTH_BITS the bytes of its piece.
        # The receiver writes these. It has claimed a piece once its read is queued.
        ("mapped", c_uint64),
        ("claimed", c_uint64),
        ("accepted", c_uint64 * len(CELL_SETS)),  # Between hosts: the bytes of each set, once made.
        ("read", _ByCell),
        # The rest is only for between hosts. Each end's host says which use it has queued on a
        # stream, and its relay which has reached the receiver's memory.
        ("queued", _ByCell),
        ("arrived", _ByCell),
        ("forwarding", c_uint64),  # A forwarder's offer, for as long as it takes new pieces.
        ("closed", c_uint64),  # The sender has no more pieces, and its relays may end.
    )
