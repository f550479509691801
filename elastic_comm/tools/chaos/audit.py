"""Judges what this host's workers say. It does no I/O, and reads no clock."""

import statistics
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic_comm.launcher.worker import describe_status

STEPS_REMEMBERED = 1 << 16
GAPS_KEPT = 4096
FINDINGS_MAX = 20


class Violation(NamedTuple):
    check: str
    detail: str


class Resumption(NamedTuple):
    """Of training, after the loss of every member."""

    steps_redone: int
    seconds: float  # From the last commit before it to the first one after.


@dataclass(eq=False)
class Account:
    """What is known of one worker."""

    title: str
    excused: bool = False  # A fault gives the job reason to remove it.
    disturbed: bool = False  # Its own times say nothing about the job's.
    last_status: int | None = None  # The exit status that a fault should bring.
    last_errors: tuple[str, ...] = ()  # The types of exception with which a fault may end it.
    error: str = ""  # The type of the one that has.
    member: str = ""
    generation: int = 0
    members: tuple[str, ...] = ()
    next_step: int = 0
    in_sequence: bool = False  # It has had a step under its present member id.
    committed_at: float = 0.0
    streak: int = 0  # Steps committed in this generation, since the director last cleared it.
    longest_gap: float = 0.0
    finished: bool = False

    @property
    def removals(self) -> int:
        """A member that joins again counts that in its id."""
        return int(self.member.partition(".")[2] or 0)


class Auditor:
    def __init__(self) -> None:
        self.findings: list[Violation] = []
        self.accounts: dict[str, Account] = {}  # By launch id.
        self.gaps: deque[float] = deque(maxlen=GAPS_KEPT)
        self.steps = self.discarded = 0
        self.position = 0  # Less than `steps` while steps are done again after a loss.
        self.resumptions: list[Resumption] = []
        self.accused: set[str] = set()
        self.transports: set[str] = set()
        self._committed_in: dict[int, tuple[int, tuple[str, ...]]] = {}
        self._last_discard = (0, 0)
        self._generation = self._earlier_generations = 0
        self._committed_at = 0.0
        self._safe_steps: int | None = None  # From a loss until training goes on.
        self._redone: int | None = None  # From then until a commit.

    @property
    def generations(self) -> int:
        return self._earlier_generations + self._generation

    @property
    def usual_step(self) -> float:
        return statistics.median(self.gaps) if self.gaps else 0.0

    def expect_resumption(self, safe_steps: int) -> None:
        """No member trains any more. The next ones must have the state of that many steps."""
        self._safe_steps = safe_steps

    def begin_run(self) -> None:
        self._earlier_generations, self._generation = self.generations, 0
        self._last_discard = (0, 0)

    def find(self, check: str, detail: str) -> None:
        if len(self.findings) < FINDINGS_MAX:
            self.findings.append(Violation(check, detail))

    def hear(self, account: Account, event: dict[str, Any]) -> None:
        match event["kind"]:
            case "generation":
                self._on_generation(account, event)
            case "committed":
                self._on_commit(account, event["index"], event["time"])
            case "discarded":
                self._check_order(account, event["index"])
                if (attempt := (account.generation, event["index"])) > self._last_discard:
                    self._last_discard, self.discarded = attempt, self.discarded + 1
            case "wrong":
                self.find("divergence", f"{account.title}: {event['detail']}")
            case "accused" if not account.excused:
                self._on_accusation(account, event["culprits"], event["detail"])
            case "finished":
                account.finished = True
                if not account.disturbed:
                    account.longest_gap = event["time"] - account.committed_at
            case "failed":
                account.error = event["error"]

    def exited(self, account: Account, status: int) -> None:
        if account.error in account.last_errors:
            is_expected = status in (1, account.last_status)
        else:
            expected = 0 if account.finished else account.last_status
            is_expected = status == expected and not account.error
        if not is_expected:
            cause = f", after {account.error}" * bool(account.error)
            self.find("crash", f"{account.title} {describe_status(status)}{cause}")

    def _on_generation(self, account: Account, event: dict[str, Any]) -> None:
        if event["member"] != account.member:
            # A member that joins again has a dot in its id, even if it never had a step before.
            if "." in event["member"] and not account.excused:
                self.find("healthy rank removed", f"{account.title} had to join again")
            account.member, account.in_sequence = event["member"], False
        account.generation, account.members = event["number"], tuple(event["members"])
        account.streak = 0
        self._generation = max(self._generation, account.generation)
        self.transports.update(event["links"])
        if self._safe_steps is not None:
            self._on_resumption(account, event["steps"], self._safe_steps)

    def _on_resumption(self, account: Account, steps: int, safe_steps: int) -> None:
        """The worker itself checks that its state is the one of that many steps."""
        if steps < safe_steps:
            detail = f"{account.title} went on after {steps} steps, though {safe_steps} were safe"
            self.find("lost state", detail)
        for index in range(steps, self.steps):
            self._committed_in.pop(index, None)
        self._redone = max(self.position - steps, 0)
        self._safe_steps, self.position = None, steps

    def _on_accusation(self, witness: Account, culprits: list[str], detail: str) -> None:
        for name in culprits:
            self.accused.add(name)
            if (culprit := self.accounts.get(name)) and not culprit.excused:
                claim = f"{witness.title} blames {culprit.title}, which was well"
                self.find("healthy rank blamed", f"{claim}: {detail}")

    def _check_order(self, account: Account, index: int) -> None:
        skipped = account.in_sequence and index > account.next_step
        if skipped or index < account.next_step:
            detail = f"{account.title} ran step {index} where step {account.next_step} was due"
            self.find("lost step" if skipped else "repeated step", detail)

    def _on_commit(self, account: Account, index: int, when: float) -> None:
        self._check_order(account, index)
        group = account.generation, account.members
        if (other := self._committed_in.setdefault(index, group)) != group:
            detail = f"step {index} committed in generation {other[0]}, and for {account.title}"
            self.find("divergence", f"{detail} in another group, of generation {group[0]}")
        self._committed_in.pop(index - STEPS_REMEMBERED, None)
        if account.in_sequence and not account.disturbed:
            self.gaps.append(when - account.committed_at)
            account.longest_gap = max(account.longest_gap, self.gaps[-1])
        account.next_step, account.committed_at, account.in_sequence = index + 1, when, True
        account.streak += 1
        self.steps, self.position = max(self.steps, index + 1), max(self.position, index + 1)
        if self._redone is not None:
            self.resumptions.append(Resumption(self._redone, when - self._committed_at))
        self._redone, self._committed_at = None, max(self._committed_at, when)
