"""The ends of a FIFO between hosts. Each has its own counters and cells, and relays join them."""

import mmap

from elastic_comm.cuda.device import abi
from elastic_comm.cuda.device.driver import Device
from elastic_comm.cuda.p2p.error_propagation import ErrorPropagator
from elastic_comm.cuda.p2p.fifo import FifoReceiver, FifoSender
from elastic_comm.cuda.relays.counters import Cell, Piece
from elastic_comm.cuda.relays.fifo import ReceivingRelays, SendingRelays


class RemoteSender(FifoSender):
    def __init__(self, device: Device, errors: ErrorPropagator, relays: SendingRelays) -> None:
        page = Cell(relays.page.address, relays.page.host_address, mmap.PAGESIZE)
        super().__init__(device, errors, page, relays.cells)
        self._relays, self.lane = relays, relays.lane
        self.cleanup.callback(relays.close)

    def flush(self) -> None:
        self._relays.flush()

    def small_cell(self) -> int | None:
        cell = next(filter(self.is_read, self._relays.small_cells()), None)
        return cell if cell is not None and self._relays.reserve(cell) else None

    def large_cell(self) -> int | None:
        cells = self._relays.large_cells()
        cell = self.oldest_claimed(list(cells)) if cells else None
        return cell if cell is not None and self._relays.reserve(cell) else None

    def has_delivered(self, uses: dict[int, int]) -> bool:
        return all(self.counters.arrived[cell] >= use for cell, use in uses.items())


class RemoteReceiver(FifoReceiver):
    def __init__(self, device: Device, errors: ErrorPropagator, relays: ReceivingRelays) -> None:
        page = Cell(relays.page.address, relays.page.host_address, mmap.PAGESIZE)
        super().__init__(device, errors, page, relays.cells)
        self._relays = relays
        self.cleanup.callback(relays.close)

    def flush(self) -> None:
        self._relays.flush()

    def next_piece(self) -> Piece | None:
        self._relays.accept_offers()
        return super().next_piece()

    def read(self, piece: Piece, array: abi.Array, part: abi.Part, stream: int) -> None:
        super().read(piece, array, part, stream)
        self._relays.note_queued(piece.cell, piece.use)
