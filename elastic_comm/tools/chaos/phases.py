"""The phases of a worker's life at which a fault can strike, each by the function that marks it.

The library has no hook for this. A worker of a chaos run wraps the function while it is armed.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple


class When(Enum):
    BEFORE = auto()
    INSIDE = auto()  # Once data has moved, as a thread sees it, but before the end.
    AFTER = auto()


class Cause(Enum):
    """What has to happen for a worker to reach the phase."""

    STEP = auto()
    LOSS = auto()  # Of another member.
    JOIN = auto()
    RESTART = auto()  # Of all workers.
    HAND_OVER = auto()  # By the last holder, to a spare.
    END = auto()  # Of the loop.
    TOO_LATE = auto()  # The same, but the others end it without this worker, and the run fails.


class Role(Enum):
    MEMBER = auto()
    DONOR = auto()
    WRITER = auto()  # Of a stripe of this host's snapshots.
    JOINER = auto()


class Point(NamedTuple):
    when: When
    function: str  # As `module:name`, within the package.
    # Gets the function's arguments, and after them its result if there is one yet.
    condition: Callable[..., Any] = lambda *_: True
    after: "Point | None" = None  # It counts only once the worker has passed that one.


class Phase(NamedTuple):
    name: str
    cause: Cause
    role: Role
    point: Point

    @property
    def stage(self) -> str:
        return self.name.partition(".")[0]


BEFORE, INSIDE, AFTER = When
_ADOPT, _VIEW = "runtime.agent:Agent._adopt", "runtime.agent:Agent.on_view"
_ALL_REDUCE = "tools.chaos.workload:Workload.all_reduce"
_VOTE = "backend.group:Group.vote"
_DONATE, _RECEIVE = "training.synchroniser:donate", "training.synchroniser:receive"
_MIDWAY = Point(AFTER, "training.transfer.pieces:Checksums.add")
_FAULT_NOTICED = Point(BEFORE, "membership.lifecycle:Lifecycle.on_fault")
_SCORED = Point(AFTER, "tools.chaos.workload:Workload.score")
_CLEARED = Point(AFTER, "snapshots.slots:Slot.clear")
_SEAL = "snapshots.slots:Slot.seal"
_HOLDS = Point(AFTER, "runtime.worker:Worker.set_holder", lambda *call: call[1])
_RESUME = "training.synchroniser:Synchroniser._resume"
_CLOSING = Point(BEFORE, "training.loop:Loop._close")


def _once_noticed(when: When, function: str, *condition: Any) -> Point:
    return Point(when, function, *condition)._replace(after=_FAULT_NOTICED)


_TABLE: dict[tuple[Cause, Role], dict[str, Point]] = {
    (Cause.STEP, Role.MEMBER): {
        "collective.before": Point(BEFORE, _ALL_REDUCE),
        "collective.inside": Point(INSIDE, _ALL_REDUCE),
        "collective.after": Point(AFTER, _ALL_REDUCE),
        "vote.before": Point(BEFORE, "runtime.voting:Voting.commit"),
        "vote.cast": Point(BEFORE, _VOTE),
        "vote.inside": Point(INSIDE, _VOTE),
        "vote.seen": Point(AFTER, _VOTE),
        "vote.committed": Point(AFTER, "training.loop:Loop.vote", lambda *call: call[-1]),
        "retry.before": Point(BEFORE, "api.communicator:Communicator.retry"),
        "retry.cast": Point(BEFORE, _VOTE, after=_SCORED),
        "retry.seen": Point(AFTER, _VOTE, after=_SCORED),
        "retry.passed": Point(AFTER, "api.communicator:Communicator.retry"),
    },
    (Cause.STEP, Role.WRITER): {
        "snapshot.cleared": _CLEARED,
        "snapshot.midway": Point(AFTER, "snapshots.snapshot:checksum_at", after=_CLEARED),
        "snapshot.copied": Point(BEFORE, _SEAL),
        "snapshot.sealed": Point(AFTER, _SEAL),
    },
    (Cause.LOSS, Role.MEMBER): {
        "recovery.noticed": _FAULT_NOTICED,
        "recovery.reported": _once_noticed(BEFORE, _VIEW, lambda agent, _: agent.lifecycle.intent),
        "recovery.stored": _once_noticed(BEFORE, _ADOPT),
        "recovery.adopted": _once_noticed(AFTER, _ADOPT),
        "recovery.entered": _once_noticed(AFTER, "runtime.worker:Worker._enter"),
        "recovery.resumed": _once_noticed(AFTER, "runtime.worker:Worker.announce"),
    },
    (Cause.JOIN, Role.JOINER): {
        "init.listening": Point(BEFORE, "membership.session:Session.run"),
        "init.registered": Point(BEFORE, _VIEW),
        "init.announced": Point(BEFORE, _VIEW, lambda _, view: view.record.joiners),
        "init.admitted": Point(BEFORE, _ADOPT),
        "init.linking": Point(BEFORE, "host.handshake:Connection.receive"),
        "init.linked": Point(
            AFTER, "backend.generation:Generation.is_linked", lambda _, linked: linked
        ),
        "transfer.receiver_ready": Point(BEFORE, _RECEIVE),
        "transfer.gpu_fetched": Point(AFTER, "backend.group:Group.fetch"),
        "transfer.receiver_midway": _MIDWAY,
        "transfer.receiver_filled": Point(AFTER, _RECEIVE),
        "transfer.receiver_holds": _HOLDS,
    },
    (Cause.JOIN, Role.MEMBER): {
        "transfer.growing": Point(BEFORE, "runtime.worker:Worker.advance"),
        "transfer.comparing": Point(BEFORE, "training.synchroniser:Synchroniser.run"),
        "collective.gpu_setup": Point(AFTER, "backend.group:Group.exchange_for"),
    },
    (Cause.JOIN, Role.DONOR): {
        "transfer.donor_ready": Point(BEFORE, _DONATE),
        "transfer.donor_midway": _MIDWAY,
        "transfer.donor_done": Point(AFTER, _DONATE),
    },
    (Cause.RESTART, Role.MEMBER): {
        "restart.reading": Point(AFTER, "snapshots.snapshot:read"),
        "restart.chosen": Point(BEFORE, _RESUME),
        "restart.filling": Point(AFTER, "dispatch.dispatcher:Dispatcher.copy_from_host"),
        "restart.resumed": Point(AFTER, _RESUME),
    },
    (Cause.HAND_OVER, Role.MEMBER): {
        "handover.parting": Point(BEFORE, "runtime.voting:Voting.request_exit"),
        "handover.entered": Point(BEFORE, "training.unfinished:hand_over"),
        "handover.holder_midway": _MIDWAY,
        "handover.holder_done": Point(AFTER, _DONATE),
    },
    (Cause.HAND_OVER, Role.JOINER): {
        "handover.spare_midway": _MIDWAY,
        "handover.spare_holds": _HOLDS,
    },
    (Cause.END, Role.MEMBER): {
        "closing.halting": Point(BEFORE, "training.loop:Loop._vote_to_halt"),
        "closing.comparing": _CLOSING,
    },
    (Cause.TOO_LATE, Role.MEMBER): {
        "closing.seen": Point(AFTER, _VOTE, after=_CLOSING),
    },
}
PHASES = {
    name: Phase(name, cause, role, point)
    for (cause, role), points in _TABLE.items()
    for name, point in points.items()
}


def phases_on(device: str) -> list[Phase]:
    return [phase for phase in PHASES.values() if device == "cuda" or "gpu" not in phase.name]
