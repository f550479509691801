"""The FIFO through which one rank's messages reach another. It belongs to one generation.

A message moves in pieces, each through a cell that the sender fills and the receiver reads. Both
count a cell's uses in host memory, where streams write the counts and wait for them.
"""

import contextlib
import ctypes
import mmap
import os
from ctypes import Structure, c_uint8, c_uint64
from enum import IntEnum
from typing import Any, NamedTuple

from elastic_comm.algorithms.selection import EAGER_BYTES_MAX
from elastic_comm.cuda.device import abi, arrays
from elastic_comm.cuda.device.driver import Device, check, cu
from elastic_comm.cuda.device.memory import DeviceMemory, HostPage
from elastic_comm.cuda.intranode import copy_engine, host_copies
from elastic_comm.cuda.p2p.error_propagation import ErrorPropagator

# Cells have consecutive numbers: first those in the sender's scratch, then two kinds in the FIFO's
# pinned memory.
DEVICE_CELLS, SPARE_CELLS, SMALL_CELLS = range(8), range(8, 10), range(10, 74)
_DEVICE_CELL_BYTES = copy_engine.AREA_BYTES // len(DEVICE_CELLS)
_SPARE_CELL_BYTES = 1 << 20
_SMALL_CELL_BYTES = EAGER_BYTES_MAX + 1
# A cell is filled again only once its last piece is claimed.
_PIECES_KEPT = SPARE_CELLS.stop
_RELEASED = 1 << 62
_AT_LEAST = int(cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ)


class Mapped(IntEnum):
    """Which of the sender's memory the receiver has mapped."""

    NOTHING = 0
    FIFO = 1
    FIFO_ONLY = 2  # The receiver has failed to map the scratch.
    SCRATCH = 3


class Piece(NamedTuple):
    message: int
    cell: int
    use: int


class Counters(Structure):
    _fields_ = (
        # The sender writes these. `invalid` says that its streams may have gone on without waiting.
        ("gpu", c_uint8 * 16),
        ("scratch_bytes", c_uint64),
        ("invalid", c_uint64),
        ("posted", c_uint64),
        ("pieces", c_uint64 * len(Piece._fields) * _PIECES_KEPT),
        # By cell, since streams write in any order.
        ("sender_failed", c_uint64 * SMALL_CELLS.stop),
        ("filled", c_uint64 * SMALL_CELLS.stop),
        # The receiver writes these. It has claimed a piece once its read is queued.
        ("mapped", c_uint64),
        ("claimed", c_uint64),
        ("read", c_uint64 * SMALL_CELLS.stop),
    )


_SMALL_OFFSET = mmap.PAGESIZE + len(SPARE_CELLS) * _SPARE_CELL_BYTES
_FIFO_BYTES = _SMALL_OFFSET + len(SMALL_CELLS) * _SMALL_CELL_BYTES


def cell_bytes(cell: int) -> int:
    if cell in DEVICE_CELLS:
        return int(_DEVICE_CELL_BYTES)
    return _SPARE_CELL_BYTES if cell in SPARE_CELLS else _SMALL_CELL_BYTES


class _End:
    def __init__(
        self, device: Device, descriptor: int, scratch: int, errors: ErrorPropagator
    ) -> None:
        self._device, self._errors = device, errors
        self._memory = HostPage(descriptor, _FIFO_BYTES)
        self.counters = Counters.from_buffer(self._memory.buffer)
        self.scratch = scratch  # This rank's address of the sender's scratch.
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(self._memory.close)

    def _cell_address(self, cell: int) -> int:
        if cell in DEVICE_CELLS:
            return int(self.scratch + copy_engine.AREA_OFFSET + cell * _DEVICE_CELL_BYTES)
        if cell in SPARE_CELLS:
            offset = mmap.PAGESIZE + SPARE_CELLS.index(cell) * _SPARE_CELL_BYTES
        else:
            offset = _SMALL_OFFSET + SMALL_CELLS.index(cell) * _SMALL_CELL_BYTES
        return self._memory.address + offset

    def _count_address(self, field: Any, cell: int) -> int:
        return int(self._memory.address + field.offset + cell * ctypes.sizeof(c_uint64))

    def _copy(
        self, piece: Piece, array: abi.Array, part: abi.Part, stream: int, *, packing: bool
    ) -> None:
        cell, address = self._cell_address(piece.cell), array.base + part.offset
        if piece.cell in DEVICE_CELLS or array.axes:
            arrays.copy_part(self._device.ordinal, array, part, cell, stream, packing=packing)
            return
        # Unlike a copy between device addresses, these need no time slice on a shared GPU.
        host = cell - self._memory.address + self._memory.host_address
        if packing:
            check(cu.cuMemcpyDtoHAsync(host, address, part.bytes, stream))
        else:
            for stream_call in host_copies.to_device(address, host, part.bytes):
                stream_call(stream)


class FifoSender(_End):
    """The sender's end."""

    def __init__(self, device: Device, scratch: DeviceMemory, errors: ErrorPropagator) -> None:
        with contextlib.ExitStack() as undo:
            self.descriptor = os.memfd_create("cuda-pipe")
            undo.callback(os.close, self.descriptor)
            os.ftruncate(self.descriptor, _FIFO_BYTES)
            super().__init__(device, self.descriptor, scratch.address, errors)
            self.cleanup.push(undo.pop_all())
        self.counters.gpu[:], self.counters.scratch_bytes = list(device.uuid), scratch.nbytes
        self._uses = [0] * SMALL_CELLS.stop
        self._posted_as = [0] * SPARE_CELLS.stop

    def is_read(self, cell: int) -> bool:
        return bool(self.counters.read[cell] >= self._uses[cell])

    def oldest_claimed(self, cells: list[int]) -> int | None:
        cell = min(cells, key=self._posted_as.__getitem__)
        return cell if self._posted_as[cell] <= self.counters.claimed else None

    def fill(self, message: int, cell: int, array: abi.Array, part: abi.Part, stream: int) -> Piece:
        piece = Piece(message, cell, self._uses[cell] + 1)
        if not self.is_read(cell):
            read = self._count_address(Counters.read, cell)
            check(cu.cuStreamWaitValue64(stream, read, piece.use - 1, _AT_LEAST))
        self._uses[cell] = piece.use
        self._copy(piece, array, part, stream, packing=True)
        if not part.offset:
            word = Counters.sender_failed.offset + cell * ctypes.sizeof(c_uint64)
            self._errors.export_failure(self._memory.host_address + word, stream)
        # A stream's write comes after a fence, so whoever sees the count can read the cell.
        filled = self._count_address(Counters.filled, cell)
        check(cu.cuStreamWriteValue64(stream, filled, piece.use, 0))
        return piece

    def post(self, piece: Piece) -> None:
        counters = self.counters
        counters.pieces[counters.posted % _PIECES_KEPT][:] = piece
        self._posted_as[piece.cell] = counters.posted = counters.posted + 1

    def release(self) -> None:
        self.counters.read[:] = [_RELEASED] * SMALL_CELLS.stop


class FifoReceiver(_End):
    """The receiver's end."""

    def __init__(self, device: Device, descriptor: int, errors: ErrorPropagator) -> None:
        """Closes the descriptor."""
        try:
            super().__init__(device, descriptor, 0, errors)
        finally:
            os.close(descriptor)
        self.counters.mapped = Mapped.FIFO

    def next_piece(self) -> Piece | None:
        counters = self.counters
        if counters.claimed == counters.posted:
            return None
        return Piece(*counters.pieces[counters.claimed % _PIECES_KEPT])

    def read(self, piece: Piece, array: abi.Array, part: abi.Part, stream: int) -> None:
        # The stream waits even if the host has seen the count, since that orders nothing on the
        # GPU.
        filled = self._count_address(Counters.filled, piece.cell)
        check(cu.cuStreamWaitValue64(stream, filled, piece.use, _AT_LEAST))
        self._copy(piece, array, part, stream, packing=False)
        read = self._count_address(Counters.read, piece.cell)
        check(cu.cuStreamWriteValue64(stream, read, piece.use, 0))

    def end_message(self, stream: int) -> None:
        self._errors.import_failure(stream)

    def is_invalid(self) -> bool:
        return bool(self.counters.invalid or any(self.counters.sender_failed[:]))

    def release(self) -> None:
        self.counters.filled[:] = [_RELEASED] * SMALL_CELLS.stop


class ScratchCells:
    """The cells in a rank's scratch, which all its FIFOs share.

    A FIFO never waits for another's cell, because that receiver's stream may be waiting for this
    receiver's stream.
    """

    def __init__(self) -> None:
        self.is_open = True
        self._owners: dict[int, FifoSender] = {}

    def is_empty(self) -> bool:
        return all(sender.is_read(cell) for cell, sender in list(self._owners.items()))

    def cell_for(self, sender: FifoSender) -> int | None:
        """Returns None if the sender must first wait for the receiver to claim a piece."""
        self._owners = {c: held for c, held in self._owners.items() if not held.is_read(c)}
        own = [cell for cell, owner in self._owners.items() if owner is sender]
        free = [cell for cell in DEVICE_CELLS if cell not in self._owners]
        if not (self.is_open and sender.counters.mapped == Mapped.SCRATCH and (own or free)):
            return sender.oldest_claimed(list(SPARE_CELLS))
        # Each FIFO takes at most half of what the others have left.
        if len(own) >= len(free):
            return sender.oldest_claimed(own)
        self._owners[free[0]] = sender
        return free[0]
