"""Judges what this host's workers say. It does no I/O, and reads no clock."""

from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic_comm.launcher.worker import describe_status

STEPS_REMEMBERED = 1 << 16
GAPS_KEPT = 4096
FINDINGS_MAX = 20


class Finding(NamedTuple):
    check: str
    detail: str


@dataclass(eq=False)
class Account:
    """What is known of one worker."""

    title: str
    excused: bool = False  # A fault gives the job reason to remove it.
    disturbed: bool = False  # Its own times say nothing about the job's.
    last_status: int | None = None  # The exit status that a fault should bring.
    member: str = ""
    generation: int = 0
    members: tuple[str, ...] = ()
    next_step: int = 0
    in_sequence: bool = False  # It has had a step under its present member id.
    committed_at: float = 0.0
    streak: int = 0  # Steps committed in this generation, since the director last cleared it.
    longest_gap: float = 0.0
    finished: bool = False


class Audit:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.accounts: dict[str, Account] = {}  # By launch id.
        self.gaps: deque[float] = deque(maxlen=GAPS_KEPT)
        self.steps = self.generation = self.discarded = 0
        self.accused: set[str] = set()
        self.transports: set[str] = set()
        self._committed_in: dict[int, tuple[int, tuple[str, ...]]] = {}
        self._last_discard = (0, 0)

    def find(self, check: str, detail: str) -> None:
        if len(self.findings) < FINDINGS_MAX:
            self.findings.append(Finding(check, detail))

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

    def exited(self, account: Account, status: int) -> None:
        if status != (0 if account.finished else account.last_status):
            self.find("crash", f"{account.title} {describe_status(status)}")

    def _on_generation(self, account: Account, event: dict[str, Any]) -> None:
        if event["member"] != account.member:
            # A member that joins again has a dot in its id, even if it never had a step before.
            if "." in event["member"] and not account.excused:
                self.find("healthy rank removed", f"{account.title} had to join again")
            account.member, account.in_sequence = event["member"], False
        account.generation, account.members = event["number"], tuple(event["members"])
        account.streak = 0
        self.generation = max(self.generation, account.generation)
        self.transports.update(event["links"])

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
        self.steps = max(self.steps, index + 1)
