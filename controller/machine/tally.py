"""What the members have reported about one generation: votes, intents and exclusions."""

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from elastic_comm.controller.machine.workers import NO_BALLOT, Ballot, WorkerInfo
from elastic_comm.proto import control_pb2 as pb

Key = TypeVar("Key")


class Tally:
    """Counting a report costs the same at any group size."""

    def __init__(self, generation: int, members: dict[str, WorkerInfo], decided: pb.Vote) -> None:
        self.survivors = members.copy()  # Neither departed nor excluded, in rank order.
        self.excluded: dict[str, str] = {}  # By whom.
        self._generation, self._decided = generation, decided
        self._has_excluded = False
        self._ballots: Counter[Ballot] = Counter()  # The last word of the departed stays.
        # These four count survivors only.
        self._intents: Counter[int] = Counter()
        self._casts: Counter[int] = Counter()
        self._awaited: Counter[int] = Counter()
        self._in_steps = 0

    def count(self, members: Sequence[WorkerInfo], report: pb.Report) -> None:
        """Each of them, and there is at least one, has sent this report."""
        cast, number = report.cast if report.HasField("cast") else None, report.cast.number
        decided = report.decided
        awaits = not report.intent and number > decided.number
        ballot = Ballot(self._generation, report.intent, cast, number, awaits, report.in_steps)
        for earlier, times in Counter([each.ballot for each in members]).items():
            if earlier.generation == self._generation:
                _add(self._ballots, earlier, -times)
                self._weigh(earlier, -times)
        self._ballots[ballot] = len(members)
        self._weigh(ballot, len(members))
        for each in members if self._has_excluded else ():
            if each.id not in self.survivors:  # It had no weight, and gets none.
                self._weigh(self._ballot_of(each), +1)
                self._weigh(ballot, -1)
        for each in members:
            each.ballot = ballot
        if decided.number > self._decided.number:
            self._decided = decided
        for target in report.exclude:
            if target in self.survivors:
                self.excluded[target], self._has_excluded = members[0].id, True
                self.drop(target)

    def drop(self, member: str) -> None:
        if worker := self.survivors.pop(member, None):
            self._weigh(self._ballot_of(worker), -1)

    def _ballot_of(self, worker: WorkerInfo) -> Ballot:
        return worker.ballot if worker.ballot.generation == self._generation else NO_BALLOT

    def stored(self, decided: pb.Vote) -> None:
        """A stored verdict is final, whatever is reported about that vote later."""
        if decided.number >= self._decided.number:
            self._decided = decided

    def _weigh(self, ballot: Ballot, weight: int) -> None:
        self._in_steps += weight * ballot.in_steps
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
        return self._in_steps > 0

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
        casts = [b.cast for b in self._ballots if b.cast is not None and b.number == number]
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
        ballots = ((member, self._ballot_of(each)) for member, each in self.survivors.items())
        if demand := self.demand:
            return [member for member, ballot in ballots if ballot.number < demand]
        return [member for member, ballot in ballots if not ballot.intent]


def _add(counter: Counter[Key], key: Key, weight: int) -> None:
    counter[key] += weight
    if not counter[key]:
        del counter[key]
