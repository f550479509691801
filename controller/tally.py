"""What the members have reported about one generation: votes, intents and exclusions."""

import functools
import operator
from collections import Counter
from collections.abc import Iterable

from elastic_comm.proto import control_pb2 as pb


class Tally:
    """Counting a report costs the same at any group size; only a verdict reads them all."""

    def __init__(self, members: Iterable[str], decided: pb.Vote) -> None:
        self.survivors = dict.fromkeys(members)  # Neither departed nor excluded, in rank order.
        self.excluded: dict[str, str] = {}  # By whom.
        self._decided = decided
        self._reports: dict[str, pb.Report] = {}  # The last word of the departed stays.
        # These three count survivors only.
        self._intents: Counter[int] = Counter()
        self._casts: Counter[int] = Counter()
        self._awaited: Counter[int] = Counter()

    def count(self, member: str, report: pb.Report) -> None:
        self._weigh(member, -1)
        self._reports[member] = report
        self._weigh(member, +1)
        if report.decided.number > self._decided.number:
            self._decided = report.decided
        for target in report.exclude:
            if target in self.survivors:
                self.excluded[target] = member
                self.drop(target)

    def drop(self, member: str) -> None:
        self._weigh(member, -1)
        self.survivors.pop(member, None)

    def stored(self, decided: pb.Vote) -> None:
        """A stored verdict is final, whatever is reported about that vote later."""
        if decided.number >= self._decided.number:
            self._decided = decided

    def _weigh(self, member: str, weight: int) -> None:
        report = self._reports.get(member)
        if report is None or member not in self.survivors:
            return
        if report.intent:
            _add(self._intents, report.intent, weight)
        if report.HasField("cast"):
            _add(self._casts, report.cast.number, weight)
            if not report.intent and report.cast.number > report.decided.number:
                _add(self._awaited, report.cast.number, weight)

    @property
    def any_intent(self) -> bool:
        return bool(self._intents)

    @property
    def all_intend(self) -> bool:
        return self._intents.total() == len(self.survivors)

    @property
    def all_grow(self) -> bool:
        return self._intents[pb.Report.GROW] == len(self.survivors)

    @property
    def passed(self) -> int:
        """The number of the last vote that has passed."""
        everybody_cast = self._casts.total() == len(self.survivors)
        return max(self._decided.number, min(self._casts, default=0) if everybody_cast else 0)

    def verdict(self) -> pb.Vote:
        number = self.passed
        # Who saw the vote pass also saw the flags of members that have died since.
        if number == self._decided.number:
            return self._decided
        casts = [each.cast for each in self._reports.values() if each.cast.number == number]
        return pb.Vote(
            number=number,
            flags=functools.reduce(operator.or_, (cast.flags for cast in casts)),
            position=max((cast.position for cast in casts), key=lambda at: (at.loop, at.steps)),
        )

    def owes_verdict_after(self, stored: int) -> bool:
        """Whether somebody waits to hear of a vote that has passed."""
        return any(stored < number <= self.passed for number in self._awaited)

    @property
    def demand(self) -> int | None:
        """What some survivors wait for from the others: 0 for intents, else a vote's number."""
        if self.any_intent:
            return None if self.all_intend else 0
        passed = self.passed
        return min((number for number in self._awaited if number > passed), default=None)

    def laggards(self) -> list[str]:
        demand = self.demand
        reports = ((each, self._reports.get(each, pb.Report())) for each in self.survivors)
        if demand:
            return [member for member, report in reports if report.cast.number < demand]
        return [member for member, report in reports if not report.intent]


def _add(counter: Counter[int], key: int, weight: int) -> None:
    counter[key] += weight
    if not counter[key]:
        del counter[key]
