"""Which faults come, drawn from a seed."""

import random
import signal
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from elastic_comm.tools.chaos.body import PARTS, Line, lines_of
from elastic_comm.tools.chaos.phases import PHASES, Cause, Phase, Role, phases_on


class InjectedError(Exception):
    """What the fault `exception` raises."""


class Fault(StrEnum):
    KILL = "kill"
    LEAVE = "leave"
    PAUSE = "short freeze"  # It must stay a member.
    BORDERLINE_FREEZE = (
        "borderline freeze"  # It wakes about when it is removed. Either outcome is right.
    )
    FREEZE = "long freeze"  # It must be removed, and join again when it wakes.
    RAISE = "exception"
    HANG = "hang"  # Its loop stands still, and its other threads go on.

    @property
    def is_final(self) -> bool:
        return self not in LENGTHS

    @property
    def signal(self) -> int:
        return SIGNALS[self]


class Target(StrEnum):
    MEMBER = "a member"
    JOINER = "the joiner"
    ALL = "all"
    LAST_HOLDER = "the last holder"  # The others are killed, and a spare waits.


# The least and the most time for which a worker is frozen, in heartbeat timeouts.
LENGTHS = {Fault.PAUSE: (0.02, 0.55), Fault.BORDERLINE_FREEZE: (0.7, 1.2), Fault.FREEZE: (1.0, 1.1)}
# The other faults strike only at a line of the loop's body.
SIGNALS: dict[Fault, int] = {
    Fault.KILL: signal.SIGKILL,
    Fault.LEAVE: signal.SIGTERM,
    **dict.fromkeys(LENGTHS, signal.SIGSTOP),
}
# Freezes and hangs are rare, since each costs a timeout.
_ODDS = {
    Fault.KILL: 63,
    Fault.LEAVE: 20,
    Fault.PAUSE: 8,
    Fault.BORDERLINE_FREEZE: 3,
    Fault.FREEZE: 6,
}
_ODDS_AT_A_LINE = {Fault.KILL: 38, Fault.RAISE: 44, Fault.HANG: 11, Fault.LEAVE: 5, Fault.FREEZE: 2}
_ODDS_OF_A_LINE, _ODDS_OF_A_LOSS = 0.45, 0.2
# Members hear of a joiner after 0.1 s, so a fault up to this much later may meet its admission.
JOINER_LEAD_SECONDS_MAX = 0.16


@dataclass(frozen=True)
class Episode:
    """Faults that overlap. The job settles between two episodes."""

    fault: Fault | None = None
    phase: str | None = (
        None  # Of the victim. With neither this nor a line, it strikes from outside.
    )
    first: Fault | None = None  # Strikes another member just before.
    joiner: bool = False
    joiner_lead: float = 0.0  # Seconds from its asking for admission to a fault from outside.
    chance: float = 0.5  # From 0 to 1. It picks the victims, the moment and a freeze's length.
    line: Line | None = None
    target: Target = Target.MEMBER
    # After a loss: the phase of the restart or hand-over at which a kill follows.
    then: str | None = None
    # That kill is of all initial members, or of the only spare and not one of two.
    then_all: bool = False

    @classmethod
    def at(cls, phase: Phase, fault: Fault) -> "Episode":
        """With whatever it takes to reach the phase."""
        if phase.cause is Cause.RESTART:
            return cls(Fault.KILL, target=Target.ALL, then=phase.name)
        if phase.cause is Cause.HAND_OVER:
            line = lines_of("the update")[-1]
            return cls(Fault.RAISE, line=line, target=Target.LAST_HOLDER, then=phase.name)
        first = Fault.KILL if phase.cause is Cause.LOSS else None
        return cls(fault, phase.name, first, joiner=phase.cause is Cause.JOIN)

    @property
    def is_loss(self) -> bool:
        """Whether no member is left."""
        is_too_late = self.phase is not None and PHASES[self.phase].cause is Cause.TOO_LATE
        return is_too_late or self.target in (Target.ALL, Target.LAST_HOLDER)

    @property
    def place(self) -> str | None:
        return str(self.line) if self.line else self.phase

    @property
    def role(self) -> Role:
        if self.phase:
            return PHASES[self.phase].role
        return Role.JOINER if self.target is Target.JOINER else Role.MEMBER

    @property
    def kind(self) -> str:
        """The row of the report that it counts in."""
        if self.fault is None:
            return "join"
        if self.target in (Target.ALL, Target.LAST_HOLDER):
            return f"{self.fault} for {self.target}" + ", and a kill" * bool(self.then)
        if self.first:
            return f"{self.fault} in a recovery"
        if self.phase and (place := _STAGES.get(PHASES[self.phase].stage)):
            return f"{self.fault} in {place}"
        if self.joiner:
            return f"{self.fault} in a join"
        is_after_commit = self.line and self.line.part in ("the update", "a validation")
        return f"{self.fault} in {self.line.part}" if self.line and is_after_commit else self.fault

    def __str__(self) -> str:
        fault = self.fault or ""
        fault += f" for {self.target}" * (self.target is not Target.MEMBER)
        fault += f" at {self.place}" * bool(self.place)
        then = self.then and f"then kill{' for all' * self.then_all} at {self.then}"
        return ", ".join(filter(None, ["join" * self.joiner, self.first, fault, then]))


class Played(NamedTuple):
    episode: Episode
    faults: int  # A join is one, and so is a fault that strikes all workers.
    fired: bool  # False if the victim never came by the phase.
    recovery: float  # The longest time between two commits on a worker that no fault struck.
    named: bool = False  # A survivor's error named the victim.
    excused: bool = False  # The job had reason to remove the victim.
    discarded: int = 0
    restarts: int = 0
    steps_redone: int = 0  # Of those that had committed.


_STAGES = {
    "transfer": "a transfer",
    "retry": "a validation",
    "snapshot": "a snapshot",
    "closing": "the loop's end",
}


class FaultSchedule:
    """Keeps this host's workers between two fewer and one more than `workers`, and at least one."""

    def __init__(self, seed: int, workers: int, device: str, *, snapshots: bool = True) -> None:
        self._random, self._workers, self._snapshots = random.Random(seed), workers, snapshots
        phases = [each for each in phases_on(device) if snapshots or each.role is not Role.WRITER]
        self._phases = {cause: [each for each in phases if each.cause is cause] for cause in Cause}

    def next(self, size: int, *, with_losses: bool = False) -> Episode:
        draw = self._random
        spare = size - max(self._workers - 2, 1)  # How many may go.
        odds_of_join = 0.8 if size < self._workers else 0.15 * (size == self._workers)
        if with_losses and self._snapshots and draw.random() < _ODDS_OF_A_LOSS:
            episode = self._loss()
        elif draw.random() < odds_of_join or spare <= 0:
            episode = self._join(may_lose=size > 1)
        elif spare > 1 and draw.random() < 0.25:
            joiner = size <= self._workers and draw.random() < 0.5
            episode = replace(self._fault(Cause.LOSS, 0.8), first=Fault.KILL, joiner=joiner)
        else:
            episode = self._fault(Cause.STEP, 0.7)
        lead = draw.uniform(0, JOINER_LEAD_SECONDS_MAX) * (draw.random() < 0.7)
        return replace(episode, joiner_lead=lead, chance=draw.random())

    def losses_of_all_hosts(self) -> list[Episode]:
        """The same for each host that has the same seed."""
        if not self._snapshots:
            return []
        update = self._random.choice(lines_of("the update")[1:])
        return [
            Episode(Fault.KILL, line=update, target=Target.ALL),
            Episode(Fault.RAISE, line=self._line(), target=Target.ALL),
            Episode(Fault.KILL, self._snapshot_phase(), target=Target.ALL),
        ]

    def last(self, *, with_losses: bool) -> Episode:
        may_restart = with_losses and self._snapshots and self._random.random() < 0.5
        phase = self._phase(Cause.TOO_LATE if may_restart else Cause.END)
        return Episode(Fault.KILL, phase, chance=self._random.random())

    def _join(self, may_lose: bool) -> Episode:
        if not (may_lose and self._random.random() < 0.45):
            return Episode(joiner=True)
        episode = replace(self._fault(Cause.JOIN, 0.8), joiner=True)
        at_joiner = episode.line and self._random.random() < 0.5
        return replace(episode, target=Target.JOINER) if at_joiner else episode

    def _fault(self, cause: Cause, odds_of_phase: float) -> Episode:
        draw = self._random
        at_line = draw.random() < _ODDS_OF_A_LINE * (1 if cause is Cause.STEP else 0.6)
        odds = _ODDS_AT_A_LINE if at_line else _ODDS
        (fault,) = draw.choices(list(odds), list(odds.values()))
        if at_line:
            return Episode(fault, line=self._line())
        return Episode(fault, self._phase(cause) if draw.random() < odds_of_phase else None)

    def _loss(self) -> Episode:
        draw, chance = self._random, self._random.random()
        if chance < 0.35:
            then = self._phase(Cause.HAND_OVER) if draw.random() < 0.4 else None
            of_all = bool(then and PHASES[then].role is Role.JOINER) and draw.random() < 0.3
            episode = Episode(Fault.RAISE, line=self._line(), target=Target.LAST_HOLDER)
            return replace(episode, then=then, then_all=of_all)
        if chance < 0.55:
            episode = Episode(Fault.RAISE, line=self._line())
        elif chance < 0.8:
            episode = Episode(Fault.KILL, line=self._line())
        else:
            episode = Episode(Fault.KILL, self._snapshot_phase() if chance < 0.93 else None)
        then = self._phase(Cause.RESTART) if draw.random() < 0.3 else None
        then_all = bool(then) and draw.random() < 0.6
        return replace(episode, target=Target.ALL, then=then, then_all=then_all)

    def _line(self) -> Line:
        """Each part as often as any other, however few its lines."""
        return self._random.choice(lines_of(self._random.choice(PARTS)))

    def _phase(self, cause: Cause) -> str:
        return self._random.choice(self._phases[cause]).name

    def _snapshot_phase(self) -> str:
        phases = [each for each in self._phases[Cause.STEP] if each.role is Role.WRITER]
        return self._random.choice(phases).name
