"""One generation as a worker sees it: who is in it, and why it stopped."""

import itertools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from elastic_comm.backend.group_ids import AgreedIds
from elastic_comm.backend.members import DIALS_MAX, peer_id, same_domain
from elastic_comm.core import _engine
from elastic_comm.core.calls import Signature
from elastic_comm.errors import CommError, MismatchError, PeerLost, Revoked, Timeout
from elastic_comm.proto import control_pb2 as pb

log = logging.getLogger("elastic_comm")

# The controller removes a frozen member first, so that its links never take the blame.
LINK_TIMEOUT_FACTOR = 1.5
# Up to this size all pairs are linked at once; beyond it, as plans need them.
FULL_MESH_SIZE_MAX = 64
MISMATCH_GATHER_SECONDS = 0.5
CHILDREN_KEPT = 256

_FAULTS: dict[_engine.FaultKind, tuple[pb.Fault.Kind, str]] = {
    _engine.FaultKind.DIED: (pb.Fault.PEER_LOST, "{culprit} died"),
    _engine.FaultKind.CLOSED: (
        pb.Fault.LINK_BROKEN,
        "{culprit} died, or its link to {witness} broke",
    ),
    _engine.FaultKind.SILENT: (
        pb.Fault.LINK_BROKEN,
        "{culprit} is silent on its link to {witness}",
    ),
    _engine.FaultKind.LEFT: (pb.Fault.PEER_LOST, "{culprit} has left"),
    _engine.FaultKind.ABORTED: (pb.Fault.PEER_LOST, "{culprit} aborted"),
    _engine.FaultKind.MOVED_ON: (pb.Fault.REVOKED, "{culprit} has gone on to shrink or grow"),
    _engine.FaultKind.REVOKED: (pb.Fault.REVOKED, "{culprit} revoked this generation"),
    _engine.FaultKind.OUT_OF_MEMORY: (pb.Fault.REVOKED, "{culprit} ran out of memory"),
    _engine.FaultKind.SKIPPED: (
        pb.Fault.REVOKED,
        "{culprit} has discarded its step or ended its loop, without a call that a peer has made",
    ),
    _engine.FaultKind.INTERRUPTED: (pb.Fault.REVOKED, "{culprit} was interrupted in {call}"),
    _engine.FaultKind.NO_RAIL: (
        pb.Fault.REVOKED,
        "{culprit} has no RDMA rail left for data in a GPU's memory",
    ),
    _engine.FaultKind.STRAY_REQUEST: (
        pb.Fault.REVOKED,
        "{culprit} found a request in a window's queue that does not fit the window",
    ),
    _engine.FaultKind.TIMEOUT: (
        pb.Fault.TIMEOUT,
        "{witness} timed out waiting for {culprit} in {call}",
    ),
    _engine.FaultKind.MISMATCH: (
        pb.Fault.MISMATCH,
        "{witness} called {call}, but {culprit} did not",
    ),
}
_ERRORS: dict[pb.Fault.Kind, type[CommError]] = {
    pb.Fault.PEER_LOST: PeerLost,
    pb.Fault.LINK_BROKEN: PeerLost,
    pb.Fault.TIMEOUT: Timeout,
}


class Generation:
    def __init__(
        self,
        engine: _engine.Engine,
        job: str,
        record: pb.Record,
        member_id: str,
        on_revoked: Callable[[], None],
    ) -> None:
        self.job, self.run_id, self.number = job, record.run_id, record.generation
        self.members = tuple(record.members)
        self.member_ids = tuple(member.id for member in self.members)
        self.rank, self.size = self.member_ids.index(member_id), len(self.members)
        self.is_full_mesh = self.size <= FULL_MESH_SIZE_MAX
        self.formed_in_steps = record.in_steps
        self.min_size = record.spec.min_size
        self.link_timeout = LINK_TIMEOUT_FACTOR * record.spec.heartbeat_timeout
        batches = max(-(-len(self.standing_links()) // DIALS_MAX), 1)
        self.links_due = time.monotonic() + 2 * batches * self.link_timeout
        self._links_checked = False
        self.departed: set[str] = set()
        self.group_ids = AgreedIds()
        # Counts that all of the worker's backends share, and any thread may advance.
        self.tallies: dict[Hashable, Iterator[int]] = defaultdict(itertools.count)
        self.allowances: dict[Hashable, list[int]] = {}  # Likewise, sizes that are yet to be taken.
        self.told: pb.Fault | None = None  # The cause, where the engine's would say less.
        self.mismatch_raised = False
        self.has_raised = False  # A call has failed, and not one that is done again.
        # Ranks that answer for any disagreement with the others, and that go for it.
        self.newcomers: frozenset[int] = frozenset()
        self.change_is_due = False  # By a vote: somebody waits to join, or is about to leave.
        self.children: dict[int, Sequence[int]] = {}  # The members of the latest, by group id.
        self.stall = ""  # Who holds this rank up, as the controller sees it.
        self._absentees: str | None = None
        self._on_revoked = on_revoked
        neighbours = sum(member.host == self.members[self.rank].host for member in self.members)
        self.native = engine.begin(
            self.number,
            self.rank,
            [peer_id(member_id) for member_id in self.member_ids],
            neighbours > len(os.sched_getaffinity(0)),
            self.link_timeout,
        )

    def standing_links(self) -> list[int]:
        """The ranks that this one always has a link to, so that faults and mismatches spread."""
        own = self.members[self.rank]
        return [
            rank
            for rank, member in enumerate(self.members)
            if rank != self.rank
            and (
                self.is_full_mesh
                or same_domain(own, member)
                or (rank - self.rank) % self.size in (1, self.size - 1)
            )
        ]

    def is_linked(self) -> bool:
        """Whether every standing link is up, or no longer worth waiting for."""
        if self.native.stopped or time.monotonic() >= self.links_due:
            return True
        return not self._unlinked()

    def take_overdue_peers(self) -> list[str]:
        """Once, when the standing links are due: the members that have none to this rank."""
        if self._links_checked or self.native.stopped or time.monotonic() < self.links_due:
            return []
        self._links_checked = True
        return self._unlinked()

    def awaited_diallers(self) -> list[pb.Member]:
        """Higher ranks whose link is not up or due yet, and whose port can tell if they live."""
        if time.monotonic() >= self.links_due:
            return []
        unlinked = set(self._unlinked())
        higher = (self.members[rank] for rank in self.standing_links() if rank > self.rank)
        return [member for member in higher if member.id in unlinked and self.can_probe(member)]

    def can_probe(self, member: pb.Member) -> bool:
        """Of several addresses the first may be another host's here, and refuse for that."""
        return same_domain(self.members[self.rank], member) or not member.other_tcp_addresses

    def _unlinked(self) -> list[str]:
        linked = self.native.linked()
        peers = (self.member_ids[rank] for rank in self.standing_links() if rank not in linked)
        return [peer for peer in peers if peer not in self.departed]

    def note_child(self, group_id: int, members: Sequence[int]) -> None:
        self.children[group_id] = members
        if len(self.children) > CHILDREN_KEPT:
            del self.children[next(iter(self.children))]

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self.members[rank].host}" if 0 <= rank < self.size else "a peer"

    def revoke(
        self,
        kind: _engine.FaultKind = _engine.FaultKind.REVOKED,
        culprit: int | None = None,
        call_number: int = 0,
    ) -> None:
        """Stops all work of this generation, here at once and soon on every member."""
        self.native.revoke(kind, self.rank if culprit is None else culprit, call_number)
        self._on_revoked()

    def revoke_because(self, reason: str) -> None:
        detail = f"{self.name(self.rank)} {reason}"
        # It may have stopped without a fault.
        if is_first := self.native.fault.kind is _engine.FaultKind.NONE:
            self.told = pb.Fault(
                kind=pb.Fault.REVOKED, culprit=self.member_ids[self.rank], detail=detail
            )
        self.revoke()
        if is_first:  # Peers may never hear why, and this rank may make no call that would raise.
            log.warning("%s: %s; revoking", self.context(), detail)

    def fault(self) -> pb.Fault | None:
        """None while it runs, and after it has stopped without one."""
        fault = self.native.fault
        if fault.kind is _engine.FaultKind.NONE:
            return None
        kind, wording = _FAULTS.get(fault.kind, _FAULTS[_engine.FaultKind.REVOKED])
        detail = wording.format(
            culprit=self.name(fault.culprit),
            witness=self.name(fault.witness),
            call=Signature(*fault.signature),
        )
        if fault.kind is _engine.FaultKind.TIMEOUT:
            # Kept as first seen, since they may yet enter the call and fail there.
            if self._absentees is None:
                self._absentees = self._name_absentees(fault)
            detail += self._absentees
        culprit = self.member_ids[fault.culprit] if 0 <= fault.culprit < self.size else ""
        # A notice has no room for words, so a rank's own reason comes through the controller.
        explained = self.told and (self.told.kind, self.told.culprit) == (pb.Fault.REVOKED, culprit)
        if self.told and (
            fault.kind is _engine.FaultKind.TOLD or (explained and kind == pb.Fault.REVOKED)
        ):
            return self.told
        return pb.Fault(kind=kind, culprit=culprit, detail=detail)

    def _name_absentees(self, fault: _engine.Fault) -> str:
        if not (self.is_full_mesh and fault.in_whole_group and fault.call_number):
            return f"; {self.stall}" if self.stall else ""
        ranks = set(self.native.yet_to_enter(fault.call_number)) - {fault.witness}
        if self.native.entered_by_lane().get(0, 0) < fault.call_number:
            ranks.add(self.rank)
        if fault.culprit not in ranks:
            return ""
        verb = "has" if len(ranks) == 1 else "have"
        return f"; {self._name_all(sorted(ranks))} {verb} not entered it (call {fault.call_number})"

    @property
    def outlasts_mismatch(self) -> bool:
        return bool(self.newcomers) and self.rank not in self.newcomers

    def context(self, operation: object = None) -> str:
        place = f"job {self.job!r}, generation {self.number}"
        return f"{place}, {operation}" if operation else place

    def error(self, operation: object = None, *, may_block: bool = True) -> Exception:
        """What a call raises once the generation has stopped."""
        fault = self.fault()
        self.has_raised |= may_block
        if fault is None:
            return Revoked(f"{self.context(operation)}: this generation is over")
        if fault.kind == pb.Fault.MISMATCH:
            self.mismatch_raised |= may_block
            calls = self._gather_calls(MISMATCH_GATHER_SECONDS if may_block else 0)
            if self.outlasts_mismatch:
                names = self._name_all(sorted(self.newcomers))
                return PeerLost(
                    f"{self.context()}: {names}, new here, must go: {calls or fault.detail}"
                )
            return MismatchError(f"{self.context()}: {calls or fault.detail}")
        return _ERRORS.get(fault.kind, Revoked)(f"{self.context(operation)}: {fault.detail}")

    def _gather_calls(self, seconds: float) -> str | None:
        deadline = time.monotonic() + seconds
        while True:
            calls, fault = self.native.share_mismatch(), self.native.fault
            wanted = self.native.linked() if fault.in_whole_group else (fault.culprit,)
            if (calls and calls.keys() >= set(wanted)) or time.monotonic() >= deadline:
                break
            time.sleep(0.002)
        callers = defaultdict(list)
        for rank, signature in sorted(calls.items()):
            callers[str(Signature(*signature))].append(rank)
        if not callers:
            return None
        if len(callers) == 1 and fault.culprit in calls:
            return (
                f"{self.name(fault.witness)} and {self.name(fault.culprit)} differ in the counts "
                f"that they gave to {next(iter(callers))}"
            )
        parts = [f"{self._name_all(ranks)} called {call}" for call, ranks in callers.items()]
        if fault.culprit not in calls:
            parts.append(f"{self.name(fault.culprit)} made another call")
        return f"ranks made different calls: {'; '.join(parts)}"

    def _name_all(self, ranks: list[int], shown: int = 8) -> str:
        more = f" and {len(ranks) - shown} more" if len(ranks) > shown else ""
        return ", ".join(self.name(rank) for rank in ranks[:shown]) + more
