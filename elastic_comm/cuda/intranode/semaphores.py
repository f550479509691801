"""Stream semaphores, on which streams wait for each other without a kernel.

Processes that share a GPU are time-sliced, so a spinning kernel only keeps the peer that it waits
for from running. Instead the stream waits between two phases until each peer has posted. The
semaphores are in host memory, where a plain store releases them, and belong to one generation.
"""

import ctypes
from typing import Any

from elastic_comm.core import _engine
from elastic_comm.cuda.device import abi
from elastic_comm.cuda.device.driver import check, cu
from elastic_comm.cuda.device.memory import HostPage
from elastic_comm.cuda.intranode.control_block import cell_offset

_ANY_BIT = int(cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_AND)
_RELEASED = 1 << 8 * abi.StreamSemaphore.released.offset
# Above the four bits for counts. It says that the call of the last post has ended.
_CLOSED = 1 << 4
_Row = abi.StreamSemaphore * abi.RANKS_MAX


def _bit(count: int) -> int:
    return 1 << count % 4


class StreamSemaphores:
    """A peer is never more than one post ahead or behind, so posts are counted modulo 4."""

    def __init__(self, descriptor: int, rank: int, size: int, with_cells: bool) -> None:
        # The cells follow the semaphores, so that one registration serves both.
        self.cells = _engine.HostMemory(descriptor) if with_cells else None
        self._page = HostPage(descriptor, cell_offset(2 * size if with_cells else 0))
        self.address = self._page.address
        self.host_address = ctypes.addressof(ctypes.c_char.from_buffer(self._page.buffer))
        self._rank = rank
        self._count = 0
        self._closes = False
        row_offset = rank * ctypes.sizeof(_Row)
        self._by_sender = _Row.from_buffer(self._page.buffer, row_offset)[:size]
        self._awaited = [
            self.address + row_offset + sender * ctypes.sizeof(abi.StreamSemaphore)
            for sender in range(size)
            if sender != rank
        ]
        column = self.address + rank * ctypes.sizeof(abi.StreamSemaphore)
        self._posted = [column + receiver * ctypes.sizeof(_Row) for receiver in range(size)]

    def next_bits(self) -> int:
        """The bits that a kernel writes to post. They keep the previous post, for a slow peer."""
        self._count, self._closes = self._count + 1, False
        return _bit(self._count) | _bit(self._count - 1)

    def closing_bits(self) -> int:
        """The bits that a call's last kernel writes. It is no post, since few ranks wait for it."""
        self._closes = True
        return _bit(self._count) | _bit(self._count - 1) | _CLOSED

    def post(self, stream: Any) -> None:
        """Posts from the stream itself, after all the work that is queued on it."""
        bits = self.next_bits()
        for address in self._posted:
            check(cu.cuStreamWriteValue32(stream, address, bits, 0))

    def wait(self, stream: Any) -> None:
        """Makes the stream wait until all peers have made this rank's latest post too."""
        self._wait(stream, _bit(self._count))

    def wait_until_closed(self, stream: Any) -> None:
        """Makes the stream wait until all peers have ended the last call, if that call closes."""
        if self._closes:
            self._closes = False
            self._wait(stream, _CLOSED | _bit(self._count + 1))

    def _wait(self, stream: Any, bits: int) -> None:
        for address in self._awaited:
            check(cu.cuStreamWaitValue64(stream, address, bits | _RELEASED, _ANY_BIT))

    def release(self) -> None:
        """Ends all waits of this rank's streams, now and later."""
        for semaphore in self._by_sender:
            semaphore.released = 1

    def late_rank(self) -> int | None:
        """Returns a rank that has not yet made this rank's latest post."""
        own = self._by_sender[self._rank].posted & ~_CLOSED
        latest = own & ~(own >> 1 | own << 3)
        behind = (
            rank for rank, semaphore in enumerate(self._by_sender) if latest & ~semaphore.posted
        )
        return next(behind, None)

    def close(self) -> None:
        self._page.close()
