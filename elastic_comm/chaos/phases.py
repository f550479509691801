"""The phases of a worker's life at which a fault can strike, each by the function that marks it.

The library has no hook for this. A worker of a chaos run wraps the function while it is armed.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple


class When(Enum):
    BEFORE = auto()
    INSIDE = auto()  # Once data has gone out and come in, as a thread sees it, but before the end.
    AFTER = auto()


class Cause(Enum):
    """What has to happen for a worker to reach the phase."""

    STEP = auto()
    LOSS = auto()  # Of another member.
    JOIN = auto()


class Role(Enum):
    MEMBER = auto()
    DONOR = auto()
    JOINER = auto()


class Point(NamedTuple):
    when: When
    function: str  # As `module:name`, within the package.
    # Gets the function's arguments, and after them its result if there is one yet.
    condition: Callable[..., Any] = lambda *_: True


class Phase(NamedTuple):
    name: str
    cause: Cause
    role: Role
    point: Point

    @property
    def stage(self) -> str:
        return self.name.partition(".")[0]


BEFORE, INSIDE, AFTER = When
_ADOPT, _VIEW = "membership.agent:Agent._adopt", "membership.agent:Agent.on_view"
_ALL_REDUCE = "chaos.workload:Workload.all_reduce"
_VOTE = "host.group:Group.vote"
_DONATE, _RECEIVE = "training.transfer:donate", "training.transfer:receive"
# The largest piece of a state's description is far smaller than any piece of its arrays.
_MIDWAY = Point(AFTER, "host.group:Group.spread", lambda _, __, data, *___: data.nbytes > 1024)
FAULT_NOTICED = Point(BEFORE, "membership.lifecycle:Lifecycle.on_fault")

_TABLE: dict[tuple[Cause, Role], dict[str, Point]] = {
    (Cause.STEP, Role.MEMBER): {
        "collective.before": Point(BEFORE, _ALL_REDUCE),
        "collective.inside": Point(INSIDE, _ALL_REDUCE),
        "collective.after": Point(AFTER, _ALL_REDUCE),
        "vote.before": Point(BEFORE, "membership.protocol:Protocol.commit"),
        "vote.cast": Point(BEFORE, _VOTE),
        "vote.inside": Point(INSIDE, _VOTE),
        "vote.seen": Point(AFTER, _VOTE),
        "vote.committed": Point(AFTER, "training.steps:Loop.vote", lambda *call: call[-1]),
    },
    # These count only once the worker has noticed a fault.
    (Cause.LOSS, Role.MEMBER): {
        "recovery.noticed": FAULT_NOTICED,
        "recovery.reported": Point(BEFORE, _VIEW, lambda agent, _: agent.lifecycle.intent),
        "recovery.stored": Point(BEFORE, _ADOPT),
        "recovery.adopted": Point(AFTER, _ADOPT),
        "recovery.entered": Point(AFTER, "worker:Worker._enter"),
        "recovery.resumed": Point(AFTER, "worker:Worker.announce"),
    },
    (Cause.JOIN, Role.JOINER): {
        "init.listening": Point(BEFORE, "membership.session:Session.run"),
        "init.registered": Point(BEFORE, _VIEW),
        "init.announced": Point(BEFORE, _VIEW, lambda _, view: view.record.joiners),
        "init.admitted": Point(BEFORE, _ADOPT),
        "init.linking": Point(BEFORE, "host.handshake:Connection.receive"),
        "init.linked": Point(AFTER, "generation:Generation.is_linked", lambda _, linked: linked),
        "transfer.receiver_ready": Point(BEFORE, _RECEIVE),
        "transfer.receiver_midway": _MIDWAY,
        "transfer.receiver_filled": Point(AFTER, _RECEIVE),
        "transfer.receiver_holds": Point(AFTER, "worker:Worker.set_holder", lambda *call: call[1]),
    },
    (Cause.JOIN, Role.MEMBER): {
        "transfer.growing": Point(BEFORE, "worker:Worker.advance"),
        "transfer.comparing": Point(BEFORE, "training.synchroniser:Synchroniser.run"),
        "collective.gpu_setup": Point(AFTER, "host.fabric:GroupFabric.exchange"),
    },
    (Cause.JOIN, Role.DONOR): {
        "transfer.donor_ready": Point(BEFORE, _DONATE),
        "transfer.donor_midway": _MIDWAY,
        "transfer.donor_done": Point(AFTER, _DONATE),
    },
}
PHASES = {
    name: Phase(name, cause, role, point)
    for (cause, role), points in _TABLE.items()
    for name, point in points.items()
}


def phases_on(device: str) -> list[Phase]:
    return [phase for phase in PHASES.values() if device == "cuda" or "gpu" not in phase.name]
