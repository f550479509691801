"""Some or all of a generation's ranks. It is all that a backend knows of its worker."""

import concurrent.futures
import dataclasses
import functools
import struct
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from elastic_comm.algorithms.topology import Network, Topology
from elastic_comm.backend import group_ids
from elastic_comm.backend.executor import SIGNAL_CHECK_SECONDS, Executor, span_of
from elastic_comm.backend.generation import Generation
from elastic_comm.backend.services import Services
from elastic_comm.backend.tuned import shape_of
from elastic_comm.config import tuning
from elastic_comm.core import _engine
from elastic_comm.core.call_record import LANE_KINDS
from elastic_comm.core.calls import Collective, Purpose, Reduction, Signature, code_of
from elastic_comm.core.validate import Place
from elastic_comm.membership.control_thread import on_control_thread

VOTE_BITS = 9
Answer = TypeVar("Answer")

_UINT8, _FLOAT32 = code_of(np.dtype(np.uint8)), code_of(np.dtype(np.float32))
_BALLOT = struct.Struct(f"<{4 * VOTE_BITS}s7f")
_CHECKSUM_BITS = 24  # In each of two floats, which hold that many exactly.
_CALL_NUMBER = (1 << 32) - 1  # The bits above it hold the lane.


class Group:
    """Its blocking methods have deadlines, and raise the generation's error. Ranks are its own."""

    def __init__(
        self,
        services: Services,
        generation: Generation,
        group_id: int = group_ids.WHOLE,
        members: Sequence[int] | None = None,
        *,
        whole: "Group | None" = None,
        ordered: bool = False,
    ) -> None:
        self.services, self.generation, self.id = services, generation, group_id
        self.lane = group_id * LANE_KINDS  # That of its collectives.
        self._whole, self.is_whole = whole, whole is None
        self.members = range(generation.size) if members is None else members
        self.rank, self.size = self.members.index(generation.rank), len(self.members)
        self.place = Place(self.rank, self.size)
        # Whether its calls on the GPU have the same place among other groups' on all its ranks.
        self.is_ordered = ordered or self.is_whole
        people = [generation.members[rank] for rank in self.members]
        domains = _numbered(member.memory_domain or member.id for member in people)
        self.shares_memory = not any(domains)
        oversubscribed = self.shares_memory and self.size > max(member.cores for member in people)
        hosts = _numbered(member.host for member in people)
        network = Network.among(people)
        self.topology = Topology(domains, hosts, oversubscribed, network, self.is_whole)
        self.use_tuning(services.config.tuning)
        # Whose sequence numbers its kernels take: a generation, a lane, no peer, and the size.
        self.numbering = generation.native, self.lane, -1, self.size
        # Three numbers that the next vote carries. It leaves each one's maximum in their place.
        self.piggyback: Sequence[float] = (0, 0, 0)
        # The next vote carries it too, and says whether all ranks had the same.
        self.checksum, self.checksums_differ = 0, False
        self._ballot = np.zeros(_BALLOT.size, np.uint8)
        self._ballot_span = span_of(self._ballot)

    def use_tuning(self, tables: Sequence[tuning.Table]) -> None:
        """Takes those of its shape, and forgets its plans. All its ranks must pass the same."""
        self._host_table, self.gpu_table = (
            tuning.find(tables, shape_of(self.topology, device)) if tables else None
            for device in tuning.DEVICES
        )
        if not self.is_whole:
            self.gpu_table = None  # A child's calls may come in an order that NCCL cannot take.
        self.executor = self.new_executor(self.id)

    @property
    def whole(self) -> "Group":
        """The group of all ranks of the generation."""
        return self._whole or self

    @functools.cached_property
    def member_ids(self) -> Sequence[str]:
        """In rank order. An id names the same process in every generation."""
        return [self.generation.member_ids[rank] for rank in self.members]

    @functools.cached_property
    def has_own_processes(self) -> bool:
        """Whether no two ranks are threads of one process, as with `init_all`."""
        people = (self.generation.members[rank] for rank in self.members)
        # Two containers on one host may have the same pids.
        return len({(each.host, each.memory_domain, each.pid) for each in people}) == self.size

    def is_near(self, rank: int) -> bool:
        """Whether that rank shares memory with this one."""
        return self.topology.domains[rank] == self.topology.domains[self.rank]

    def child(self, group_id: int, members: Sequence[int], *, ordered: bool = False) -> "Group":
        """`members` are ranks of the generation, and the id comes from `group_ids`."""
        services, generation = self.services, self.generation
        return Group(services, generation, group_id, members, whole=self.whole, ordered=ordered)

    def new_executor(self, group_id: int, planned_as: Signature | None = None) -> Executor:
        """For the same ranks. It does not keep this group alive."""
        topology = self.topology
        if group_id != self.id:  # The mailboxes serve only one lane.
            topology = dataclasses.replace(topology, is_whole=False)
        ranks = self.members, topology, self._host_table
        return Executor(self.services, self.generation, group_id, *ranks, planned_as)

    # The library's own collectives, on the host.

    def vote(self, purpose: Purpose, flags: int) -> int:
        """The OR of everybody's flags."""
        ballot = self._ballot.data
        high, low = divmod(self.checksum >> 64 - 2 * _CHECKSUM_BITS, 1 << _CHECKSUM_BITS)
        _BALLOT.pack_into(ballot, 0, _BALLOTS[flags], high, -high, low, -low, *self.piggyback)
        self.executor.run_spans(_VOTES[purpose], self._ballot_span, self._ballot_span)
        combined, high, minus_high, low, minus_low, *self.piggyback = _BALLOT.unpack(ballot)
        self.checksums_differ = high != -minus_high or low != -minus_low
        return _FLAGS[combined]

    def exchange(self, purpose: Purpose, row: bytes) -> list[bytes]:
        """Everybody's row. They must be equally long."""
        own, rows = np.frombuffer(row, np.uint8), np.empty((self.size, len(row)), np.uint8)
        signature = Signature(Collective.ALL_GATHER, _UINT8, 0, purpose, 0, len(row))
        self.executor.run_spans(signature, span_of(own), span_of(rows))
        return [row.tobytes() for row in rows]

    def exchange_for(self, call: Signature, row: bytes) -> list[bytes]:
        """The same, to set up a user's call on the GPU. A mismatch then names that call."""
        self.note_call(call)
        return self.exchange(Purpose.CUDA_SETUP, row)

    def spread(self, purpose: Purpose, data: NDArray[np.uint8], root: int) -> None:
        """Broadcasts contiguous bytes in place."""
        signature = Signature(Collective.BROADCAST, _UINT8, 0, purpose, root, data.nbytes)
        self.executor.run_spans(signature, span_of(data), span_of(data))

    # File descriptors that a rank on this host has passed to `services.offer`.

    def fetch(self, rank: int, name: str) -> int:
        descriptor = self.try_fetch(rank, name)
        if descriptor is None:
            self.generation.revoke(_engine.FaultKind.CLOSED, self.members[rank])
            raise self.error()
        return descriptor

    def try_fetch(self, rank: int, name: str) -> int | None:
        """For where it is no fault if the offer or its rank has gone."""
        return self.await_answer(
            rank, self.services.fetch(self.generation, self.members[rank], name)
        )

    def await_answer(self, rank: int, answer: concurrent.futures.Future[Answer]) -> Answer | None:
        """None if that neighbour refuses or has gone."""
        deadline = time.monotonic() + self.services.config.timeout
        try:
            while not concurrent.futures.wait([answer], SIGNAL_CHECK_SECONDS / 4).done:
                if time.monotonic() >= deadline:
                    self.generation.revoke(_engine.FaultKind.SILENT, self.members[rank])
                if error := self.poll_error():
                    raise error
            return answer.result()
        except ConnectionError:
            return None
        finally:
            answer.cancel()

    # Failures. Each `report_` revokes the generation.

    def note_call(self, signature: Signature) -> int:
        """Numbers a call that the engine does not run, in one sequence with those that it does."""
        return self.generation.native.enter(signature, False, self.lane)

    def report_mismatch(self, call_number: int, rank: int) -> None:
        self.generation.revoke(_engine.FaultKind.MISMATCH, self.members[rank], call_number)

    def report_timeout(self, call_number: int, rank: int) -> None:
        """A lane with the number 0 stands for its latest call."""
        if not call_number & _CALL_NUMBER:
            call_number |= self.generation.native.entered_by_lane().get(call_number >> 32, 0)
        self.generation.revoke(_engine.FaultKind.TIMEOUT, self.members[rank], call_number)

    def report_failure(self, detail: str) -> None:
        self.generation.revoke_because(f"failed: {detail}")

    def is_stopped(self) -> bool:
        return self.generation.native.stopped

    def error(self, operation: object = None, *, may_block: bool = True) -> BaseException:
        """What a call raises once the generation has stopped."""
        return self.executor.error(operation, may_block=may_block)

    def poll_error(self) -> BaseException | None:
        """None while the generation runs. It stops it if a member has left without its calls."""
        self.generation.native.check_for_departed_peers()
        return self.error(may_block=not on_control_thread()) if self.is_stopped() else None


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
