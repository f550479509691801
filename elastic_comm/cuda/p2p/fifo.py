"""The FIFO through which one rank's messages reach another. It belongs to one generation.

A message moves in pieces, each through a cell that the sender fills and the receiver reads. Both
count a cell's uses in host memory, where streams write the counts and wait for them.
"""

import contextlib
import ctypes
import mmap
import os
from abc import ABC, abstractmethod
from ctypes import c_uint64
from enum import IntEnum
from typing import Any

from elastic_comm.cuda.device import abi, arrays
from elastic_comm.cuda.device.driver import Device, check, cu
from elastic_comm.cuda.device.memory import DeviceMemory, HostPage
from elastic_comm.cuda.intranode import copy_engine, host_copies
from elastic_comm.cuda.p2p.error_propagation import ErrorPropagator
from elastic_comm.cuda.relays.counters import (
    LENGTH_BITS,
    MAIN_CELLS,
    PIECES_KEPT,
    SMALL_CELL_BYTES,
    SMALL_CELLS,
    SPARE_CELLS,
    Cell,
    Counters,
    Piece,
    cells_at,
)

# Within a host, the main cells are in the sender's scratch, and the others in the FIFO's file.
_MAIN_CELL_BYTES = copy_engine.AREA_BYTES // len(MAIN_CELLS)
_SPARE_CELL_BYTES = 1 << 20
_SMALL_OFFSET = mmap.PAGESIZE + len(SPARE_CELLS) * _SPARE_CELL_BYTES
_FIFO_BYTES = _SMALL_OFFSET + len(SMALL_CELLS) * SMALL_CELL_BYTES
_RELEASED = 1 << 62
_AT_LEAST = int(cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ)


class Mapped(IntEnum):
    """Which of the sender's memory the receiver has mapped."""

    NOTHING = 0
    FIFO = 1
    FIFO_ONLY = 2  # The receiver has failed to map the scratch.
    SCRATCH = 3


class _End:
    def __init__(
        self, device: Device, errors: ErrorPropagator, page: Cell, cells: dict[int, Cell]
    ) -> None:
        """The page has the counters, and must stay mapped for as long as this object lives."""
        self._device, self._errors, self._page, self.cells = device, errors, page, cells
        self.counters = Counters.from_address(page.host_address)
        self.cleanup = contextlib.ExitStack()

    def flush(self) -> None:
        """Call it after pieces have been filled, posted or claimed."""

    def _count_address(self, field: Any, cell: int) -> int:
        return int(self._page.address + field.offset + cell * ctypes.sizeof(c_uint64))

    def _copy(
        self, piece: Piece, array: abi.Array, part: abi.Part, stream: int, *, packing: bool
    ) -> None:
        cell, host, _ = self.cells[piece.cell]
        address = array.base + part.offset
        if not host or array.axes:
            arrays.copy_part(self._device.ordinal, array, part, cell, stream, packing=packing)
        # Unlike a copy between device addresses, these need no time slice on a shared GPU.
        elif packing:
            check(cu.cuMemcpyDtoHAsync(host, address, part.bytes, stream))
        else:
            for stream_call in host_copies.to_device(address, host, part.bytes):
                stream_call(stream)


class FifoSender(_End, ABC):
    """The sender's end."""

    lane = 0  # What a receiver on another host needs to make its end.

    def __init__(
        self, device: Device, errors: ErrorPropagator, page: Cell, cells: dict[int, Cell]
    ) -> None:
        super().__init__(device, errors, page, cells)
        self._uses = [0] * SMALL_CELLS.stop
        self._posted_as = [0] * SPARE_CELLS.stop

    @abstractmethod
    def small_cell(self) -> int | None:
        """A free one, which must then be filled."""

    @abstractmethod
    def large_cell(self) -> int | None:
        """One that must then be filled, or None if the sender must first wait for the receiver."""

    def has_delivered(self, uses: dict[int, int]) -> bool:
        """Whether those uses of cells, once filled, need nothing more of this process."""
        return True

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
            self._errors.export_failure(self._page.host_address + word, stream)
        # A stream's write comes after a fence, so whoever sees the count can read the cell.
        filled = self._count_address(Counters.filled, cell)
        check(cu.cuStreamWriteValue64(stream, filled, piece.use << LENGTH_BITS | part.bytes, 0))
        return piece

    def post(self, piece: Piece) -> None:
        counters = self.counters
        counters.pieces[counters.posted % PIECES_KEPT][:] = piece
        self._posted_as[piece.cell] = counters.posted = counters.posted + 1

    def release(self) -> None:
        self.counters.read[:] = [_RELEASED] * SMALL_CELLS.stop


class FifoReceiver(_End):
    """The receiver's end."""

    def next_piece(self) -> Piece | None:
        counters = self.counters
        if counters.claimed == counters.posted:
            return None
        return Piece(*counters.pieces[counters.claimed % PIECES_KEPT])

    def read(self, piece: Piece, array: abi.Array, part: abi.Part, stream: int) -> None:
        # The stream waits even if the host has seen the count, since that orders nothing on the
        # GPU.
        filled = self._count_address(Counters.filled, piece.cell)
        check(cu.cuStreamWaitValue64(stream, filled, piece.use << LENGTH_BITS, _AT_LEAST))
        self._copy(piece, array, part, stream, packing=False)
        read = self._count_address(Counters.read, piece.cell)
        check(cu.cuStreamWriteValue64(stream, read, piece.use, 0))

    def end_message(self, stream: int) -> None:
        self._errors.import_failure(stream)

    def is_invalid(self) -> bool:
        return bool(self.counters.invalid or any(self.counters.sender_failed[:]))

    def release(self) -> None:
        self.counters.filled[:] = [_RELEASED] * SMALL_CELLS.stop


def _lay_out(file: HostPage) -> tuple[Cell, dict[int, Cell]]:
    def at(offset: int, nbytes: int) -> Cell:
        return Cell(file.address + offset, file.host_address + offset, nbytes)

    spare = cells_at(SPARE_CELLS, at(mmap.PAGESIZE, _SPARE_CELL_BYTES), _SPARE_CELL_BYTES)
    small = cells_at(SMALL_CELLS, at(_SMALL_OFFSET, SMALL_CELL_BYTES), SMALL_CELL_BYTES)
    return at(0, mmap.PAGESIZE), spare | small


def _cells_in(scratch: DeviceMemory) -> dict[int, Cell]:
    first = Cell(scratch.address + copy_engine.AREA_OFFSET, 0, _MAIN_CELL_BYTES)
    return cells_at(MAIN_CELLS, first, _MAIN_CELL_BYTES)


class LocalSender(FifoSender):
    """To a rank that shares its memory."""

    def __init__(
        self,
        device: Device,
        errors: ErrorPropagator,
        scratch: DeviceMemory,
        scratch_cells: "ScratchCells",
    ) -> None:
        with contextlib.ExitStack() as undo:
            self.descriptor = os.memfd_create("cuda-pipe")
            undo.callback(os.close, self.descriptor)
            os.ftruncate(self.descriptor, _FIFO_BYTES)
            self._file = HostPage(self.descriptor, _FIFO_BYTES)
            undo.callback(self._file.close)
            super().__init__(device, errors, *_lay_out(self._file))
            self.cleanup.push(undo.pop_all())
        self.cells |= _cells_in(scratch)
        self.counters.gpu[:], self.counters.scratch_bytes = list(device.uuid), scratch.nbytes
        self._scratch_cells = scratch_cells
        self.cleanup.callback(scratch_cells.forget, self)

    def small_cell(self) -> int | None:
        # Until the receiver has mapped the FIFO, it could not get it from a sender that has left.
        return next(filter(self.is_read, SMALL_CELLS), None) if self.counters.mapped else None

    def large_cell(self) -> int | None:
        return self._scratch_cells.cell_for(self) if self.counters.mapped > Mapped.FIFO else None


class LocalReceiver(FifoReceiver):
    def __init__(self, device: Device, errors: ErrorPropagator, descriptor: int) -> None:
        """Closes the descriptor."""
        try:
            self._file = HostPage(descriptor, _FIFO_BYTES)
        finally:
            os.close(descriptor)
        super().__init__(device, errors, *_lay_out(self._file))
        self.cleanup.callback(self._file.close)
        self.counters.mapped = Mapped.FIFO

    def use_scratch(self, scratch: DeviceMemory | None) -> None:
        """Takes over the mapping of the sender's, if there is one."""
        if scratch is not None:
            self.cells |= _cells_in(scratch)
            self.cleanup.callback(scratch.close)
        self.counters.mapped = Mapped.FIFO_ONLY if scratch is None else Mapped.SCRATCH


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

    def forget(self, sender: FifoSender) -> None:
        self._owners = {c: owner for c, owner in self._owners.items() if owner is not sender}

    def cell_for(self, sender: FifoSender) -> int | None:
        """Returns None if the sender must first wait for the receiver to claim a piece."""
        self._owners = {c: held for c, held in self._owners.items() if not held.is_read(c)}
        own = [cell for cell, owner in self._owners.items() if owner is sender]
        free = [cell for cell in MAIN_CELLS if cell not in self._owners]
        if not (self.is_open and sender.counters.mapped == Mapped.SCRATCH and (own or free)):
            return sender.oldest_claimed(list(SPARE_CELLS))
        # Each FIFO takes at most half of what the others have left.
        if len(own) >= len(free):
            return sender.oldest_claimed(own)
        self._owners[free[0]] = sender
        return free[0]
