"""This host's workers: those in the job, and spares that have warmed up to join it."""

import dataclasses
import itertools
import math
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from elastic_comm.membership.hung_exit import DUMP_AND_DIE
from elastic_comm.tools.chaos.audit import Account, Audit
from elastic_comm.tools.chaos.options import Options
from elastic_comm.tools.chaos.processes import Event, Process, Processes
from elastic_comm.tools.chaos.resources import Resources
from elastic_comm.tools.chaos.schedule import Fault, InjectedError
from elastic_comm.tools.chaos.stand_in import StandIn

_STATUSES = {Fault.KILL: -signal.SIGKILL, Fault.LEAVE: 0, Fault.HANG: -DUMP_AND_DIE}


@dataclass(eq=False)
class Hand:
    process: Process
    account: Account
    gpu: int | None
    place: int = -1  # Its local rank.

    def __str__(self) -> str:
        return str(self.process)

    @property
    def has_ended(self) -> bool:
        return self.process.status is not None

    @property
    def has_fired(self) -> bool:
        return "fired" in self.process.said

    def expect(self, fault: Fault) -> None:
        account = self.account
        account.disturbed = account.excused = True
        account.last_status = _STATUSES.get(fault)
        account.last_errors += (InjectedError.__name__,) * (fault is Fault.RAISE)


class Crew:
    def __init__(
        self,
        options: Options,
        gpus: int,
        processes: Processes,
        audit: Audit,
        resources: Resources,
        stand_in: StandIn,
    ) -> None:
        self.working: list[Hand] = []
        self._stand_in = stand_in
        self._options, self._gpus = options, gpus
        self._processes, self._audit, self._resources = processes, audit, resources
        self._spares: list[Hand] = []
        self._numbers = itertools.count()

    def recruit(self) -> Hand:
        """A spare for the lowest free place. It may not be ready yet."""
        taken = {hand.place for hand in self.working}
        place = next(number for number in itertools.count() if number not in taken)
        gpu = place % self._gpus if self._gpus else None
        wanted = 1 + (math.ceil(self._options.spares / self._gpus) if self._gpus else 1)
        while len(spares := [hand for hand in self._spares if hand.gpu == gpu]) < wanted:
            self._spares.append(self._start(gpu))
        hand, hand.place = spares[0], place
        self._spares.remove(hand)
        self.working.append(hand)
        return hand

    def _start(self, gpu: int | None) -> Hand:
        title, options = f"worker {next(self._numbers)}", dataclasses.asdict(self._options)
        process = self._processes.start(
            title, "elastic_comm.tools.chaos.trainee:main", options, gpu
        )
        account = self._audit.accounts[process.name] = Account(title)

        hand = Hand(process, account, gpu)

        def on_event(event: Event) -> None:
            if process.status is not None:
                self._audit.exited(account, process.status)
            elif event["kind"] == "usage":
                self._resources.add("worker", self.situation_of(hand), event["gauges"])
            else:
                self._audit.hear(account, event)

        process.on_event = on_event
        return hand

    def send_in(self, hand: Hand, settings: dict[str, Any]) -> None:
        own = {"launch_id": hand.process.name, "local_rank": hand.place}
        environment = self._stand_in.take_on(hand.process, hand.place)
        hand.process.order("join", settings=settings | own, environment=environment)

    def dismiss(self, hands: Iterable[Hand]) -> None:
        for hand in list(hands):
            self.working.remove(hand)
            del self._audit.accounts[hand.process.name]

    def situation_of(self, hand: Hand) -> tuple[int, bool]:
        """The size of its group, and whether it writes this host's snapshots."""
        members = hand.account.members
        writer = next((name for name in members if name in self._audit.accounts), None)
        return len(members), writer == hand.process.name

    def train_without(self, absent: list[Hand], steps: float) -> bool:
        """Whether all others have committed `steps` in one group, which has none of `absent`."""
        accounts = [hand.account for hand in self.working if hand not in absent]
        if not accounts:
            return False
        first = accounts[0]
        return all(
            account.streak >= steps and account.generation == first.generation
            for account in accounts
        ) and not any(hand.process.name in first.members for hand in absent)

    def clear_streaks(self) -> None:
        for hand in self.working:
            hand.account.streak = 0
