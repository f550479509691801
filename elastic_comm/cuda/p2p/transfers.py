"""One send or recv of a GPU array, from its header to its last copy."""

import logging
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from elastic_comm.algorithms.selection import EAGER_BYTES_MAX
from elastic_comm.backend.group import Group
from elastic_comm.core import _engine
from elastic_comm.core.arrays import View, allocate, describe, library_of
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device import abi, arrays
from elastic_comm.cuda.device.driver import check, cu, is_ready
from elastic_comm.cuda.p2p.fifo import FifoReceiver, FifoSender
from elastic_comm.cuda.relays.counters import Piece

logger = logging.getLogger(__name__)

_BYTE = np.dtype(np.uint8)
# A header starts with a piece: a small message's only one, or just a large message's number. Then
# comes how many calls the sender has made on the whole group, and the lane of its FIFO.
_HEADER = struct.Struct("<3Q2I")
_NO_PIECE = Piece(0, 0, 0)


class Transfer:
    """The engine carries its header like a host array, and so pairs it with the peer's call."""

    def __init__(self, group: Group, call: Call, view: View, stream: int, timeout: float) -> None:
        self.is_send = call.input is not None
        self.view: View | None = view  # Kept until the stream has finished with it.
        self.peer = group.members[call.peer]  # The peer's rank in the generation.
        self.deadline = time.monotonic() + timeout
        self.array = abi.Array()
        arrays.describe(view, self.array)
        self.is_small = view.nbytes <= EAGER_BYTES_MAX
        self.stream = stream
        # The only thread that may use `stream`, if that is the caller's.
        self.thread: int | None = None
        self.begins_after: Any = None  # An event, for a transfer that runs on its own stream.
        self.end: FifoSender | FifoReceiver | None = None  # Set once its pieces may move.
        self.piece, self.lane = _NO_PIECE, 0
        self.uses: dict[int, int] = {}  # For a send: its last use of each cell.
        self.header: _engine.Operation
        self.is_queued = self.is_done = self.failed = False
        self.nbytes, self._item_bytes = view.nbytes, view.dtype.itemsize
        self._group, self._timeout = group, timeout
        self._call = Call(call.signature, peer=call.peer)
        self._copy: Any = None
        self._entered = group.generation.native.entered
        # Where the pieces of an early receive go, and on which stream.
        self._early_buffer: tuple[abi.Array, int] | None = None
        # A small message that finds no free cell is sent inline, after its header.
        self._bytes = np.empty(_HEADER.size + self.is_small * view.nbytes, np.uint8)
        self.inline = self._bytes[_HEADER.size :]
        self._offset = 0
        self._ended: Any = None

    @property
    def is_inline(self) -> bool:
        return self.is_small and not self.piece.use

    @property
    def is_on_stream(self) -> bool:
        return self._offset > 0

    def send_a_copy(self, view: View) -> None:
        """Copies the array in stream order. Without memory for a copy, it is read in place."""
        assert view.device is not None
        nbytes = _whole_packs(self.nbytes)
        try:
            self._copy = allocate(library_of(view.source), (nbytes,), _BYTE, view.device)
        except (MemoryError, RuntimeError) as problem:  # CuPy and PyTorch raise these.
            logger.warning(
                "a send reads its array until it is done, for want of memory: %s", problem
            )
            return
        copy, whole = describe(self._copy, "x"), abi.Part(0, self.nbytes)
        arrays.copy_part(view.device, self.array, whole, copy.address, self.stream, packing=True)
        arrays.describe(copy, self.array)

    def submit_header(self) -> None:
        _HEADER.pack_into(self._bytes.data, 0, *self.piece, self._entered, self.lane)
        view, elements = describe(self._bytes, "x"), self._bytes.size // self._item_bytes
        source, target = (view, None) if self.is_send else (None, view)
        call = self._call._replace(input=source, output=target, lengths=(elements,))
        self.header = self._group.executor.submit(call, self._timeout)

    def read_header(self) -> bool:
        """Whether the recv may be queued behind a collective that the sender makes later."""
        *piece, entered, self.lane = _HEADER.unpack_from(self._bytes.data)
        self.piece = Piece(*piece)
        return not self.is_small and bool(0 < (self._entered - entered) % (1 << 32) < 1 << 31)

    def receive_early(self, stream: int) -> None:
        """Receives on that stream into temporary memory, and fills the array in stream order."""
        status, address = cu.cuMemAllocAsync(_whole_packs(self.nbytes), stream)
        if status:
            logger.warning("a recv has no memory to get ahead of a collective: %s", status.name)
        else:
            self._early_buffer = abi.Array(base=int(address)), stream

    def move(self, cell: int, copy: Callable[[abi.Array, abi.Part, int], object]) -> None:
        """Queues the copy of its next piece."""
        if not self._offset and self.begins_after is not None:
            check(cu.cuStreamWaitEvent(self.stream, self.begins_after, 0))
        assert self.end is not None
        part = abi.Part(self._offset, min(self.nbytes - self._offset, self.end.cells[cell].nbytes))
        self._offset += part.bytes
        array, stream = self._early_buffer or (self.array, self.stream)
        copy(array, part, stream)
        if self._offset == self.nbytes:
            self.seal()

    def seal(self) -> None:
        """Marks the transfer as completely queued."""
        if self._early_buffer is not None:
            self._copy_from_early_buffer(*self._early_buffer)
        if self.is_on_stream:
            if isinstance(self.end, FifoReceiver):
                self.end.end_message(self.stream)
            self._ended = event_on(self.stream)
        self.is_queued = True

    def seal_inline_recv(self) -> None:
        """The host writes the array once it is done, so it ends with the caller's earlier work."""
        earlier_work, self.begins_after = self.begins_after, None
        self._ended = event_on(self.stream) if earlier_work is None else earlier_work
        self.is_queued = True

    def _copy_from_early_buffer(self, received: abi.Array, stream: int) -> None:
        assert self.view is not None and self.view.device is not None
        arrived, part = event_on(stream), abi.Part(0, self._offset)
        check(cu.cuStreamWaitEvent(self.stream, arrived, 0))
        cu.cuEventDestroy(arrived)
        device = self.view.device
        arrays.copy_part(device, self.array, part, received.base, self.stream, packing=False)
        check(cu.cuMemFreeAsync(received.base, self.stream))

    def has_left_stream(self) -> bool:
        return self.is_queued and (self._ended is None or is_ready(cu.cuEventQuery(self._ended)))

    def is_delivered(self) -> bool:
        return not isinstance(self.end, FifoSender) or self.end.has_delivered(self.uses)

    def hold(self, stream: int) -> None:
        """Makes another stream wait for the whole transfer."""
        if self._ended is not None:
            check(cu.cuStreamWaitEvent(stream, self._ended, 0))

    def finish(self, *, failed: bool) -> None:
        for event in (self.begins_after, self._ended):
            if event is not None:
                cu.cuEventDestroy(event)
        self.begins_after = self._ended = None
        if not failed and not self.is_inline:
            self.view = self._copy = None
        self.failed, self.is_queued, self.is_done = failed, True, True


def event_on(stream: int) -> Any:
    event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
    check(cu.cuEventRecord(event, stream))
    return event


def _whole_packs(nbytes: int) -> int:
    return -(-nbytes // abi.PACK_BYTES) * abi.PACK_BYTES
