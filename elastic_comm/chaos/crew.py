"""This host's workers: those in the job, and spares that have warmed up to join it."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

from elastic_comm.chaos.audit import Account, Audit
from elastic_comm.chaos.options import Options
from elastic_comm.chaos.processes import Event, Process, Processes
from elastic_comm.chaos.resources import Resources


@dataclass(eq=False)
class Hand:
    process: Process
    account: Account
    gpu: int | None
    place: int = -1  # Its local rank.

    def __str__(self) -> str:
        return str(self.process)


class Crew:
    def __init__(
        self, options: Options, gpus: int, processes: Processes, audit: Audit, resources: Resources
    ) -> None:
        self.working: list[Hand] = []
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
        process = self._processes.start(title, "elastic_comm.chaos.trainee:main", options, gpu)
        account = self._audit.accounts[process.name] = Account(title)

        def on_event(event: Event) -> None:
            if process.status is not None:
                self._audit.exited(account, process.status)
            elif event["kind"] == "usage":
                self._resources.add("worker", len(account.members), event["gauges"])
            else:
                self._audit.hear(account, event)

        process.on_event = on_event
        return Hand(process, account, gpu)

    def send_in(self, hand: Hand, settings: dict[str, Any]) -> None:
        own = {"launch_id": hand.process.name, "local_rank": hand.place}
        hand.process.order("join", settings=settings | own)

    def train_without(self, absent: list[Hand], steps: int) -> bool:
        """Whether all others have committed `steps` in one group, which has none of `absent`."""
        accounts = [hand.account for hand in self.working if hand not in absent]
        first = accounts[0]
        return all(
            account.streak >= steps and account.generation == first.generation
            for account in accounts
        ) and not any(hand.process.name in first.members for hand in absent)

    def clear_streaks(self) -> None:
        for hand in self.working:
            hand.account.streak = 0
