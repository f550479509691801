"""The cost model: how long an algorithm takes, and how large its slices should be."""

from collections.abc import Iterable
from typing import NamedTuple

from elastic_comm.algorithms.plan import SLICE_BYTES_MAX, TICK_BYTES_MAX
from elastic_comm.algorithms.routes import LinkKind
from elastic_comm.algorithms.topology import Network

KIB = 1 << 10


class Prices(NamedTuple):
    """Times are in nanoseconds."""

    stage: float  # From handing a transfer over until its receiver acts on it.
    peer: float  # For each rank that a tick sends to or receives from.
    transfer: float
    byte_sent: float
    byte_received: float
    byte_landed: float  # On top of that, where the transfer is only copied into its target.
    byte_reduced: float  # For each byte that a reduction writes.
    slice_bytes: int  # Slices and ticks that are larger than this fall out of the cache.
    tick_bytes: int


# fmt: off
_TABLE = {  #        shared memory    loopback         TCP        RDMA
    "stage":         (       1000,       2000,      25000,       5000),
    "peer":          (         50,       8000,       4000,         50),
    "transfer":      (        100,        200,        200,        500),
    "byte_sent":     (       0.05,       0.20,       0.20,       0.05),
    "byte_received": (       0.05,       0.15,       0.15,       0.05),
    "byte_landed":   (       0.02,       0.00,       0.00,       0.04),
    "byte_reduced":  (       0.07,       0.08,       0.08,       0.04),
    "slice_bytes":   (  256 * KIB,  512 * KIB,  512 * KIB,  512 * KIB),
    "tick_bytes":    ( 1024 * KIB, 2048 * KIB, 4096 * KIB, 4096 * KIB),
}
# fmt: on
# RDMA's have never been measured. Both of its ends copy, as they do in shared memory.
_SHARED_MEMORY, _LOOPBACK, _TCP, _RDMA = (
    Prices._make(_TABLE[name][column] for name in Prices._fields) for column in range(4)
)
_LOCAL = {LinkKind.SHARED_MEMORY: _SHARED_MEMORY, LinkKind.LOOPBACK: _LOOPBACK}

PAGE_BYTES = 4 * KIB  # The engine counts a transfer in whole pages.
SLICE_BYTES_MIN = 64
WORTHWHILE_SLICE_BYTES = 16 * KIB  # Only a limit of the engine makes slices smaller.
SCRATCH_BYTES_MAX = 15 << 20
SIGNALS_MAX = 32  # That a tick has besides its data, in each direction.


class Phase(NamedTuple):
    """What the busiest rank does for each slice in some consecutive stages, counted in chunks."""

    link: LinkKind
    stages: int
    serial: int  # How many ranks do that much one after the other for a single slice.
    peers: int
    sends: int  # A send to several ranks counts once here,
    sent: int  # and here once for each.
    received: int
    reductions: int  # With none, what is received is copied.
    network_chunks: int
    scratch: int
    paced: bool  # A stage has at most one transfer in each direction.


class Quote(NamedTuple):
    nanoseconds: float
    slice_bytes: int


def _on_the_wire(phase: Phase, network: Network) -> float:
    """For each byte of a chunk. A rank cannot use the NICs of its neighbours, even idle ones."""
    own = min(max(phase.sent, phase.received), phase.network_chunks)
    return 8 * max(phase.network_chunks / network.host_gbits, own / network.rank_gbits)


class Estimate:
    """A pipeline: the first slice takes the critical path, each further one the busiest rank."""

    def __init__(self, phases: Iterable[Phase], network: Network) -> None:
        self._path = self._path_per_byte = self._tick = self._tick_per_byte = 0.0
        self.sends = self.received = self.scratch = 0
        self._paced, self._slice_bytes, self._tick_bytes = True, SLICE_BYTES_MAX, TICK_BYTES_MAX
        for phase in phases:
            prices = _LOCAL.get(phase.link, _RDMA if network.rdma else _TCP)
            copies = phase.sends if phase.link is LinkKind.SHARED_MEMORY else phase.sent
            fixed = phase.peers * prices.peer + (phase.sent + phase.received) * prices.transfer
            work = copies * prices.byte_sent + phase.received * prices.byte_received
            work += phase.reductions * prices.byte_reduced or phase.received * prices.byte_landed
            work += _on_the_wire(phase, network)
            self._path += phase.stages * prices.stage + phase.serial * fixed
            self._path_per_byte += phase.serial * work
            self._tick += fixed
            self._tick_per_byte += work
            self.sends += phase.sends
            self.received += phase.received
            self.scratch += phase.scratch
            self._paced = phase.paced and self._paced
            self._slice_bytes = min(self._slice_bytes, prices.slice_bytes)
            self._tick_bytes = min(self._tick_bytes, prices.tick_bytes)

    def nanoseconds(self, chunk_bytes: int, slice_bytes: int) -> float:
        first, further = min(chunk_bytes, slice_bytes), max(chunk_bytes - 1, 0) // slice_bytes
        filling = self._path + first * self._path_per_byte
        return filling + further * self._tick + (chunk_bytes - first) * self._tick_per_byte

    def _fits(self, chunk_bytes_max: int, slice_bytes: int) -> bool:
        transfers, room = max(self.sends, self.received), TICK_BYTES_MAX - SIGNALS_MAX * PAGE_BYTES
        if self._paced and transfers * PAGE_BYTES > room:
            # Too many stages to be busy at once, but no more are than a chunk has slices.
            transfers = min(transfers, -(-chunk_bytes_max // slice_bytes))
        return (
            transfers * max(slice_bytes, PAGE_BYTES) <= room
            and self.scratch * slice_bytes <= SCRATCH_BYTES_MAX
        )

    def quote(self, chunk_bytes: int, chunk_bytes_max: int) -> Quote | None:
        """The time for a typical chunk, with the best slice that is safe for the largest."""
        cached = min(self._slice_bytes, self._tick_bytes // max(self.sends, self.received, 1))
        largest = min(
            max(cached, WORTHWHILE_SLICE_BYTES), 2 * max(chunk_bytes_max, SLICE_BYTES_MIN)
        )
        slice_bytes = 1 << largest.bit_length() - 1
        while not self._fits(chunk_bytes_max, slice_bytes):
            if slice_bytes == SLICE_BYTES_MIN:
                return None
            slice_bytes //= 2
        best = Quote(self.nanoseconds(chunk_bytes, slice_bytes), slice_bytes)
        while (slice_bytes := slice_bytes // 2) >= WORTHWHILE_SLICE_BYTES:
            nanoseconds = self.nanoseconds(chunk_bytes, slice_bytes)
            if nanoseconds < best.nanoseconds and self._fits(chunk_bytes_max, slice_bytes):
                best = Quote(nanoseconds, slice_bytes)
        return best
