"""Stands in for a GPU in messages and windows between hosts, with the real relays.

The calling thread does at once what a stream or a kernel would do, on host memory.
tests/gpu/test_gpu_relays.py has the real thing.
"""

import ctypes
import itertools
import mmap
import os
import time

import numpy as np
from support.workers import WAIT_SECONDS

from elastic_comm.core.calls import Purpose
from elastic_comm.cuda.device.window_abi import WINDOW_REQUESTS, WindowQueue
from elastic_comm.cuda.relays.counters import LENGTH_BITS, PIECES_KEPT, SMALL_CELL_BYTES, Piece
from elastic_comm.cuda.relays.fifo import ReceivingRelays, SendingRelays
from elastic_comm.cuda.relays.forwarding import Forwarder
from elastic_comm.cuda.relays.memory import Buffers
from elastic_comm.cuda.relays.window import RelayedWindow

PROCESS = ctypes.CDLL(None)
_OWN_VIEWS = {}  # Pretended GPU memory by its address. This keeps it mapped until it is closed.


class Word:
    """One that the engine shares. The thread sanitizer sees order only in its own atomics."""

    ACQUIRE, RELEASE = 2, 3

    def __init__(self, address):
        self._word = ctypes.c_uint64.from_address(address)

    def load(self):
        if not (load := getattr(PROCESS, "__tsan_atomic64_load", None)):
            return self._word.value
        load.restype = ctypes.c_uint64
        return load(ctypes.byref(self._word), self.ACQUIRE)

    def store(self, value):
        if store := getattr(PROCESS, "__tsan_atomic64_store", None):
            store(ctypes.byref(self._word), ctypes.c_uint64(value), self.RELEASE)
        else:
            self._word.value = value


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def reach(address):
    for start, memory in _OWN_VIEWS.items():
        if start <= address < start + memory.nbytes:
            return memory.own_address + address - start
    return address


def bytes_at(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(reach(address)))


def pattern(nbytes, seed):
    return np.random.PCG64(seed).random_raw(nbytes // 8 + 1).view(np.uint8)[:nbytes]


class _PretendedMemory:
    def __init__(self, descriptor, nbytes):
        self._file, self.nbytes = descriptor, nbytes
        self._shown, self._own = mmap.mmap(descriptor, nbytes), mmap.mmap(descriptor, nbytes)
        self.address, self.own_address = address_of(self._shown), address_of(self._own)
        _OWN_VIEWS[self.address] = self

    def export(self):
        return os.dup(self._file)

    share = export

    def read(self, offset, nbytes):
        return self._own[offset : offset + nbytes]

    def clear(self):
        self._own[:] = bytes(self.nbytes)

    def close(self):
        del _OWN_VIEWS[self.address]
        os.close(self._file)


class PretendedGpu:
    def __init__(self):
        self.pinned = {}

    def pin(self, address, nbytes):
        self.pinned[address] = nbytes
        return address

    def unpin(self, address):
        del self.pinned[address]

    def allocate(self, nbytes):
        descriptor = os.memfd_create("pretended-gpu")
        os.ftruncate(descriptor, nbytes)
        return _PretendedMemory(descriptor, nbytes)

    def map(self, descriptor, nbytes):
        return _PretendedMemory(descriptor, nbytes)

    def hide(self):
        """From now on the processor faults where it touches what the devices know as the GPU's."""
        for address, memory in _OWN_VIEWS.items():
            span = ctypes.c_void_p(address), ctypes.c_size_t(memory.nbytes)
            assert PROCESS.mprotect(*span, 0) == 0


def word(array, index):
    return Word(ctypes.addressof(array) + index * ctypes.sizeof(ctypes.c_uint64))


class Relays:
    """One rank's, in the present generation."""

    def __init__(self, comm):
        self.comm, self.group, self.gpu = comm, comm._usable_group(), PretendedGpu()
        self.direct = self.group.services.gpudirect

    def buffers(self):
        return Buffers(self.gpu, self.direct)

    def forwarder(self):
        return Forwarder(self.group.services, self.buffers)

    def wait(self, condition):
        """Returns the condition's value, or raises the generation's error."""
        deadline = time.monotonic() + WAIT_SECONDS
        while not (value := condition()):
            if self.group.is_stopped():
                raise self.group.error()
            assert time.monotonic() < deadline, "a relay stands still"
            time.sleep(2e-4)
        return value


class Sender:
    def __init__(self, own, peer):
        self.relays = SendingRelays(own.group, peer, own.buffers())
        self._wait, self.counters, self._turns = own.wait, self.relays.counters, itertools.count()
        own.comm.send(np.array([self.relays.lane]), peer)

    def send_small(self, data, index):
        cell = self._wait(self.relays.small_cells)[index]
        assert self.relays.reserve(cell)
        self._fill(cell, data)

    def send(self, data, on_piece=lambda: None):
        while data.size:
            cells = self._wait(self.relays.large_cells)
            if not self.relays.reserve(cell := cells[next(self._turns) % len(cells)]):
                continue
            nbytes, counters = self.relays.cells[cell].nbytes, self.counters
            self._fill(cell, data[:nbytes])
            counters.pieces[counters.posted % PIECES_KEPT][:] = 1, cell, counters.queued[cell]
            counters.posted += 1
            self.relays.note_queued(cell, counters.queued[cell])
            self.relays.flush()
            data = data[nbytes:]
            on_piece()

    def _fill(self, cell, data):
        use = self.counters.queued[cell]
        self.relays.flush()
        self._wait(lambda: word(self.counters.read, cell).load() >= use - 1)
        bytes_at(self.relays.cells[cell].address, data.size)[:] = data
        word(self.counters.filled, cell).store(use << LENGTH_BITS | data.size)

    def await_delivery(self):
        queued, arrived = self.counters.queued, self.counters.arrived
        self._wait(lambda: all(a >= q for a, q in zip(arrived, queued, strict=True)))


class Receiver:
    def __init__(self, own, peer):
        lane = int(own.comm.recv(np.zeros(1, np.int64), peer)[0])
        self.relays = ReceivingRelays(own.group, peer, own.buffers(), lane)
        self._wait, self.counters = own.wait, self.relays.counters

    def receive_small(self, nbytes, index, use=1):
        cell = [c for c, found in self.relays.cells.items() if found.nbytes == SMALL_CELL_BYTES]
        return self._read(Piece(0, cell[index], use), nbytes)

    def receive(self, nbytes, on_piece=lambda: None):
        pieces, counters = [], self.counters
        while nbytes:
            self._wait(lambda: self.relays.accept_offers() or counters.claimed < counters.posted)
            piece = Piece(*counters.pieces[counters.claimed % PIECES_KEPT])
            counters.claimed += 1
            pieces.append(self._read(piece, min(nbytes, self.relays.cells[piece.cell].nbytes)))
            nbytes -= pieces[-1].size
            on_piece()
        return np.concatenate(pieces)

    def _read(self, piece, nbytes):
        self.relays.note_queued(piece.cell, piece.use)
        self.relays.flush()
        filled = word(self.counters.filled, piece.cell)
        self._wait(lambda: filled.load() >= piece.use << LENGTH_BITS)
        data = bytes_at(self.relays.cells[piece.cell].address, nbytes).copy()
        word(self.counters.read, piece.cell).store(piece.use)
        return data


class Window:
    def __init__(self, own, nbytes):
        def first_problem(problem):
            rows = own.group.exchange(Purpose.WINDOW, problem.encode().ljust(200))
            return next(filter(None, (row.decode().strip() for row in rows)), "")

        self.relayed = relayed = RelayedWindow(own.group, nbytes, own.buffers(), first_problem)
        self._own, self._nbytes, self._tickets = own, nbytes, itertools.count(1)
        self._queue = WindowQueue.from_address(relayed.queue_buffer.host_address)
        self.array = bytes_at(relayed.arrays[own.group.rank], nbytes)
        self._taken = {}

    def put(self, data, rank, offset=0):
        if address := self.relayed.arrays[rank]:
            bytes_at(address, self._nbytes)[offset : offset + data.size] = data
            return
        slot_bytes = self.relayed.slot_bytes
        for start in range(0, data.size, slot_bytes):
            self.post(rank, offset + start, data[start : start + slot_bytes])

    def signal(self, rank, channel=0):
        self.post(rank, channel, np.zeros(0, np.uint8))

    def post(self, rank, offset, data):
        ticket, finished = next(self._tickets), Word(ctypes.addressof(self._queue))
        self._own.wait(lambda: ticket <= finished.load() + WINDOW_REQUESTS)
        index = ticket % WINDOW_REQUESTS
        bytes_at(self.relayed.slots + index * self.relayed.slot_bytes, data.size)[:] = data
        request = self._queue.requests[index]
        request.rank, request.offset, request.bytes = rank, offset, data.size
        Word(ctypes.addressof(request) + type(request).ticket.offset).store(ticket)

    def signals_of(self, rank, channel=0):
        index = channel * self._own.group.size + rank
        return (
            Word(self.relayed.own.host_address + index // 2 * 8).load() >> index % 2 * 32
            & 0xFFFFFFFF
        )

    def wait_signal(self, rank, channel=0):
        taken = self._taken[rank, channel] = self._taken.get((rank, channel), 0) + 1
        self._own.wait(lambda: self.signals_of(rank, channel) >= taken)

    def drain(self):
        self._own.wait(lambda: self.relayed.awaited() is None)
