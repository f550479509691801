"""Some or all of a generation's ranks, and the plans that they run on the host."""

import struct
import sys
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from elastic_comm.algorithms.selection import Choice, Topology, choose, point_to_point
from elastic_comm.algorithms.topology import Network
from elastic_comm.backend.generation import Generation
from elastic_comm.core import _engine
from elastic_comm.core.arrays import View
from elastic_comm.core.calls import (
    REDUCTIONS,
    Collective,
    Purpose,
    Reduction,
    Signature,
    code_of,
    dtype_of,
    is_narrow_float,
)
from elastic_comm.core.validate import Call, Place
from elastic_comm.runtime.agent import Agent

# How long a wait goes without letting Python run its signal handlers.
SIGNAL_CHECK_SECONDS = 0.02
# No rank knows the largest block of an uneven all_to_all, and all must choose alike.
UNEVEN_BYTES_GUESS = 1 << 20
VOTE_BITS = 8
LANE_KINDS = 3  # As in engine/wire.h.

Span = tuple[int, int]
_NOTHING = (0, 0)
_UINT8, _FLOAT32 = code_of(np.dtype(np.uint8)), code_of(np.dtype(np.float32))
_BALLOT = struct.Struct(f"<{4 * VOTE_BITS}s7f")
_CHECKSUM_BITS = 24  # In each of two floats, which hold that many exactly.

_engine.learn_numpy(np.ndarray, [sys.intern(n) for n in REDUCTIONS])


class Group:
    def __init__(
        self,
        agent: Agent,
        generation: Generation,
        group_id: int = 0,
        members: Sequence[int] | None = None,
        *,
        ordered: bool = False,
    ) -> None:
        self.agent, self.generation, self.id = agent, generation, group_id
        self.lane = group_id * LANE_KINDS  # That of its collectives.
        self.is_whole = members is None
        self.members = range(generation.size) if members is None else members
        self.rank, self.size = self.members.index(generation.rank), len(self.members)
        # Whether its calls on the GPU have the same place among other groups' on all its ranks.
        self.is_ordered = ordered or self.is_whole
        self.place = Place(self.rank, self.size)
        people = [generation.members[rank] for rank in self.members]
        domains = _numbered(member.memory_domain or member.id for member in people)
        crowded = not any(domains) and self.size > max(member.cores for member in people)
        hosts = _numbered(member.host for member in people)
        self.topology = Topology(domains, hosts, crowded, Network.among(people))
        self._timeout = agent.config.timeout
        self._caller = _engine.Caller(
            agent.engine, generation.native, group_id, self.rank, self.members, self._timeout
        )
        self.fast_call = self._caller.fast_call
        if members is not None:
            generation.note_child(group_id, members)
        # Three numbers that ride on the next vote. It leaves each one's maximum in their place.
        self.piggyback: Sequence[float] = (0, 0, 0)
        # It rides on the next vote too, which says whether all ranks had the same.
        self.checksum, self.checksums_differ = 0, False
        self._ballot = np.zeros(_BALLOT.size, np.uint8)
        self._ballot_span = span_of(self._ballot)

    def error(self, operation: object = None, *, may_block: bool = True) -> BaseException:
        return self.agent.exit_error() or self.generation.error(operation, may_block=may_block)

    def submit(self, call: Call, timeout: float | None) -> _engine.Operation:
        """Queues a call on contiguous host arrays. They must live until it has ended."""
        self._learn(call.signature, call.peer)
        spans = _span(call.input), _span(call.output)
        return self._caller.submit(
            call.signature, call.peer, *spans, call.lengths, timeout or self._timeout
        )

    def run(self, call: Call, timeout: float | None) -> None:
        spans = _span(call.input), _span(call.output)
        self._run(call.signature, *spans, call.lengths, call.peer, timeout)

    def _run(
        self,
        signature: Signature,
        source: Span,
        target: Span,
        lengths: Sequence[int] = (),
        peer: int = 0,
        timeout: float | None = None,
    ) -> None:
        self._learn(signature, peer)
        if not self._caller.run(signature, peer, source, target, lengths, timeout or self._timeout):
            raise self.error(signature)

    def _learn(self, signature: Signature, peer: int) -> None:
        if not self._caller.knows(signature, peer):
            _engine.learn_dtype(dtype_of(signature.dtype).num, signature.dtype)
            choice = self._choose(signature, peer)
            peers = self._caller.learn(signature, peer, choice.plan, choice.slice_bytes)
            if not self.generation.is_full_mesh:
                self.agent.connect(self.generation, [self.members[rank] for rank in peers])

    def _choose(self, signature: Signature, peer: int) -> Choice:
        collective, dtype = Collective(signature.collective), dtype_of(signature.dtype)
        nbytes = signature.elements * dtype.itemsize
        if collective in (Collective.SEND, Collective.RECV):
            return point_to_point(collective is Collective.SEND, peer, nbytes)
        uneven = signature.counts_digest != 0
        return choose(
            collective,
            self.topology,
            self.rank,
            root=signature.root,
            nbytes=UNEVEN_BYTES_GUESS if uneven and collective is Collective.ALL_TO_ALL else nbytes,
            narrow=is_narrow_float(dtype),
            shallow=signature.averages_subnormals,
            forced=self.agent.config.algo,
            uneven=uneven,
        )

    def finish(self, operation: _engine.Operation, description: object) -> None:
        """Waits for an operation, and raises if it failed."""
        try:
            while not operation.wait(SIGNAL_CHECK_SECONDS):
                pass
        except BaseException:
            # A half-done call cannot be taken back, and must let go of its arrays.
            self.generation.revoke_because("was interrupted")
            while not operation.wait(SIGNAL_CHECK_SECONDS):
                pass
            raise
        if operation.failed:
            raise self.error(description)

    def vote(self, purpose: Purpose, flags: int) -> int:
        """The OR of everybody's flags."""
        ballot = self._ballot.data
        high, low = divmod(self.checksum >> 64 - 2 * _CHECKSUM_BITS, 1 << _CHECKSUM_BITS)
        _BALLOT.pack_into(ballot, 0, _BALLOTS[flags], high, -high, low, -low, *self.piggyback)
        self._run(_VOTES[purpose], self._ballot_span, self._ballot_span)
        combined, high, minus_high, low, minus_low, *self.piggyback = _BALLOT.unpack(ballot)
        self.checksums_differ = high != -minus_high or low != -minus_low
        return _FLAGS[combined]

    def exchange(self, purpose: Purpose, row: bytes) -> list[bytes]:
        """Everybody's row. They must be equally long."""
        own, rows = np.frombuffer(row, np.uint8), np.empty((self.size, len(row)), np.uint8)
        signature = Signature(Collective.ALL_GATHER, _UINT8, 0, purpose, 0, len(row))
        self._run(signature, span_of(own), span_of(rows))
        return [row.tobytes() for row in rows]

    def spread(self, purpose: Purpose, data: NDArray[np.uint8], root: int) -> None:
        """Broadcasts contiguous bytes in place."""
        signature = Signature(Collective.BROADCAST, _UINT8, 0, purpose, root, data.nbytes)
        self._run(signature, span_of(data), span_of(data))


def span_of(array: NDArray[np.uint8]) -> Span:
    return array.ctypes.data, array.nbytes


def _span(view: View | None) -> Span:
    return _NOTHING if view is None else (view.address, view.nbytes)


def _numbered(keys: Iterable[Hashable]) -> tuple[int, ...]:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(key, len(numbers)) for key in keys)


_VOTES = {
    purpose: Signature(
        Collective.ALL_REDUCE, _FLOAT32, Reduction.MAX, purpose, 0, _BALLOT.size // 4
    )
    for purpose in (Purpose.COMMIT, Purpose.AGREE)
}
# A number for each flag, so that the largest is the OR.
_BALLOTS = [
    struct.pack(f"<{VOTE_BITS}f", *(flags >> bit & 1 for bit in range(VOTE_BITS)))
    for flags in range(1 << VOTE_BITS)
]
_FLAGS = {ballot: flags for flags, ballot in enumerate(_BALLOTS)}
