"""Which faults come, drawn from a seed."""

import random
import signal
from dataclasses import dataclass, replace
from enum import StrEnum

from elastic_comm.chaos.phases import PHASES, Cause, Phase, phases_on


class Fault(StrEnum):
    KILL = "kill"
    LEAVE = "leave"
    PAUSE = "short freeze"  # It must stay a member.
    BRINK = "borderline freeze"  # It wakes about when it is removed. Either outcome is right.
    FREEZE = "long freeze"  # It must be removed, and join again when it wakes.

    @property
    def is_final(self) -> bool:
        return self in (Fault.KILL, Fault.LEAVE)

    @property
    def signal(self) -> int:
        return {Fault.KILL: signal.SIGKILL, Fault.LEAVE: signal.SIGTERM}.get(self, signal.SIGSTOP)


# The least and the most time for which a worker is frozen, in heartbeat timeouts.
LENGTHS = {Fault.PAUSE: (0.02, 0.55), Fault.BRINK: (0.7, 1.2), Fault.FREEZE: (1.0, 1.1)}
_ODDS = {Fault.KILL: 50, Fault.LEAVE: 20, Fault.PAUSE: 13, Fault.BRINK: 5, Fault.FREEZE: 12}
# Members hear of a joiner after 0.1 s, so a fault up to this much later may meet its admission.
JOINER_LEAD_SECONDS_MAX = 0.16


@dataclass(frozen=True)
class Episode:
    """Faults that overlap. The job settles between two episodes."""

    fault: Fault | None = None
    phase: str | None = None  # Of the victim. Without one, the fault strikes from outside.
    first: Fault | None = None  # Strikes another member just before.
    joiner: bool = False
    joiner_lead: float = 0.0  # Seconds from its asking for admission to a fault from outside.
    chance: float = 0.5  # From 0 to 1. It picks the victims, the moment and a freeze's length.

    @classmethod
    def at(cls, phase: Phase, fault: Fault) -> "Episode":
        """With whatever it takes to reach the phase."""
        first = Fault.KILL if phase.cause is Cause.LOSS else None
        return cls(fault, phase.name, first, joiner=phase.cause is Cause.JOIN)

    @property
    def kind(self) -> str:
        """The row of the report that it counts in."""
        if self.fault is None:
            return "join"
        if self.first:
            return f"{self.fault} in a recovery"
        if self.phase and PHASES[self.phase].stage == "transfer":
            return f"{self.fault} in a transfer"
        return f"{self.fault} in a join" if self.joiner else str(self.fault)

    def __str__(self) -> str:
        fault = f"{self.fault} at {self.phase}" if self.phase else self.fault
        return ", ".join(filter(None, ["join" * self.joiner, self.first, fault]))


class Schedule:
    """Keeps this host's workers between two fewer and one more than `workers`, and at least one."""

    def __init__(self, seed: int, workers: int, device: str) -> None:
        self._random, self._workers = random.Random(seed), workers
        self._phases = {c: [p for p in phases_on(device) if p.cause is c] for c in Cause}

    def next(self, size: int) -> Episode:
        draw = self._random
        spare = size - max(self._workers - 2, 1)  # How many may go.
        odds_of_join = 0.8 if size < self._workers else 0.15 * (size == self._workers)
        if draw.random() < odds_of_join or not spare:
            episode = self._join(may_lose=size > 1)
        elif spare > 1 and draw.random() < 0.25:
            joiner = size <= self._workers and draw.random() < 0.5
            episode = replace(self._fault(Cause.LOSS, 0.8), first=Fault.KILL, joiner=joiner)
        else:
            episode = self._fault(Cause.STEP, 0.5)
        lead = draw.uniform(0, JOINER_LEAD_SECONDS_MAX) * (draw.random() < 0.7)
        return replace(episode, joiner_lead=lead, chance=draw.random())

    def _join(self, may_lose: bool) -> Episode:
        if may_lose and self._random.random() < 0.45:
            return replace(self._fault(Cause.JOIN, 0.8), joiner=True)
        return Episode(joiner=True)

    def _fault(self, cause: Cause, odds_of_phase: float) -> Episode:
        (fault,) = self._random.choices(list(_ODDS), list(_ODDS.values()))
        at_phase = self._random.random() < odds_of_phase
        return Episode(fault, self._random.choice(self._phases[cause]).name if at_phase else None)
