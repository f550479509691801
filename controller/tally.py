"""What the members have reported about one generation: votes, intents and exclusions."""

import functools
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from elastic_comm.proto import control_pb2 as pb


@dataclass(eq=False, slots=True)
class _Ballot:
    """What counts of a report. Members whose reports are alike share one."""

    intent: int = pb.Report.NONE
    cast: pb.Vote | None = None
    number: int = 0  # Of `cast`.
    awaits_verdict: bool = False
    in_steps: bool = False


_BLANK = _Ballot()


class Tally:
    """Counting a report costs the same at any group size; only a verdict reads them all."""

    def __init__(self, members: Iterable[str], decided: pb.Vote) -> None:
        # Neither departed nor excluded, in rank order.
        self.survivors = dict.fromkeys(members, _BLANK)
        self.excluded: dict[str, str] = {}  # By whom.
        self._decided = decided
        self._last_words: dict[str, _Ballot] = {}  # Of the others.
        # These three count survivors only.
        self._intents: Counter[int] = Counter()
        self._casts: Counter[int] = Counter()
        self._awaited: Counter[int] = Counter()

    def count(self, members: list[str], report: pb.Report) -> None:
        """Each of them, and there is at least one, has sent this report."""
        cast, number = report.cast if report.HasField("cast") else None, report.cast.number
        decided = report.decided
        awaits_verdict = not report.intent and number > decided.number
        ballot = _Ballot(report.intent, cast, number, awaits_verdict, report.in_steps)
        survivors, reporter = self.survivors, members[0]
        replaced = Counter(map(survivors.get, members))
        if None in replaced:
            self._last_words.update((each, ballot) for each in members if each not in survivors)
            members = [each for each in members if each in survivors]
        for earlier, times in replaced.items():
            self._weigh(earlier or _BLANK, -times)
        for member in members:
            survivors[member] = ballot
        self._weigh(ballot, len(members))
        if decided.number > self._decided.number:
            self._decided = decided
        for target in report.exclude:
            if target in survivors:
                self.excluded[target] = reporter
                self.drop(target)

    def drop(self, member: str) -> None:
        if ballot := self.survivors.pop(member, None):
            self._weigh(ballot, -1)
            self._last_words[member] = ballot

    def stored(self, decided: pb.Vote) -> None:
        """A stored verdict is final, whatever is reported about that vote later."""
        if decided.number >= self._decided.number:
            self._decided = decided

    def _weigh(self, ballot: _Ballot, weight: int) -> None:
        if ballot.intent:
            _add(self._intents, ballot.intent, weight)
        if ballot.cast is not None:
            _add(self._casts, ballot.number, weight)
            if ballot.awaits_verdict:
                _add(self._awaited, ballot.number, weight)

    @property
    def any_intent(self) -> bool:
        return bool(self._intents)

    @property
    def any_in_steps(self) -> bool:
        return any(ballot.in_steps for ballot in self.survivors.values())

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
        ballots = {*self.survivors.values(), *self._last_words.values()}
        casts = [each.cast for each in ballots if each.cast is not None and each.number == number]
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
        if demand := self.demand:
            return [member for member, ballot in self.survivors.items() if ballot.number < demand]
        return [member for member, ballot in self.survivors.items() if not ballot.intent]


def _add(counter: Counter[int], key: int, weight: int) -> None:
    counter[key] += weight
    if not counter[key]:
        del counter[key]
