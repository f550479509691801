"""Growing pauses before a worker that keeps being removed is admitted again."""

from collections import OrderedDict
from typing import NamedTuple

FREE_REMOVALS = 2
# In heartbeat timeouts, since one of those is what each removal costs the others.
FIRST_PAUSE, LONGEST_PAUSE, CALM = 5, 150, 300
WORKERS_REMEMBERED_MAX = 4096


class _Removals(NamedTuple):
    member: str  # Its latest incarnation.
    removals: int
    admissible_at: float


class Backoff:
    def __init__(self, heartbeat_timeout: float) -> None:
        self._unit = heartbeat_timeout
        self._histories: OrderedDict[str, _Removals] = OrderedDict()

    def admissible_at(self, member: str, now: float) -> float:
        """A worker that rejoins adds its incarnation to its id, and each new one is counted."""
        worker, _, incarnation = member.partition(".")
        if not incarnation:
            return now
        history = self._histories.get(worker)
        if history is None or history.member != member:
            removals = 1
            if history is not None and now < history.admissible_at + CALM * self._unit:
                removals += history.removals
            history = _Removals(member, removals, now + _pause(removals) * self._unit)
            self._histories[worker] = history
            self._histories.move_to_end(worker)
            if len(self._histories) > WORKERS_REMEMBERED_MAX:
                self._histories.popitem(last=False)
        return history.admissible_at


def _pause(removals: int) -> int:
    doublings = removals - FREE_REMOVALS - 1
    return 0 if doublings < 0 else min(FIRST_PAUSE << doublings, LONGEST_PAUSE)
