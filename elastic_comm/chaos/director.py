"""Runs a job, injects episodes of faults into it, and waits for it to settle after each."""

import asyncio
import dataclasses
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple, Self

import grpc

from elastic_comm.chaos.audit import Audit
from elastic_comm.chaos.crew import Crew, Hand
from elastic_comm.chaos.options import Options
from elastic_comm.chaos.phases import PHASES, Cause, Role
from elastic_comm.chaos.processes import Processes
from elastic_comm.chaos.resources import Resources, usage_of
from elastic_comm.chaos.schedule import LENGTHS, Episode, Fault
from elastic_comm.config import Config
from elastic_comm.errors import ConfigError
from elastic_comm.launcher import client, policy
from elastic_comm.launcher.worker import describe_status, module_command
from elastic_comm.membership.finder import ask
from elastic_comm.proto import control_pb2 as pb

SETTLE_STEPS = 2
# In heartbeat timeouts: a freeze that was shorter must cost nobody's place, and by the end of the
# longer time after a freeze began, the controller has made up its mind.
HARMLESS_FREEZE, VERDICT_IS_IN = 0.65, 1.3
TIMEOUTS_IN_A_WAIT = 4
LAST_WORDS_SECONDS = 0.5
ABORT_SECONDS = 2.0


class Stopped(Exception):
    """There is a finding, so the run ends."""


class Played(NamedTuple):
    episode: Episode
    faults: int  # A join is one.
    fired: bool  # False if the victim never came by the phase.
    named: bool  # A survivor's error named the victim.
    excused: bool  # The job had reason to remove the victim.
    discarded: int
    recovery: float  # The longest time between two commits on a worker that no fault struck.


class Director:
    """`config` names the job, and the controller unless the run is to have its own."""

    def __init__(
        self, config: Config, options: Options, gpus: int = 0, nursery: Sequence[str] = ()
    ) -> None:
        self.config, self.options = config, options
        self.audit, self.resources = Audit(), Resources()
        self.played: list[Played] = []
        modules = ["elastic_comm.chaos.trainee", "numpy.random"]
        modules += ["elastic_comm.chaos.own_controller"] * (config.controller is None)
        modules += ["elastic_comm.chaos.gpu", "elastic_comm.cuda.path"] * (gpus > 0)
        command = nursery or module_command("elastic_comm.chaos.nursery")
        self.processes = Processes([*command, *modules])
        self.crew = Crew(options, gpus, self.processes, self.audit, self.resources)
        self._controller_pid = options.controller_pid
        self.patience = options.patience + TIMEOUTS_IN_A_WAIT * config.heartbeat_timeout
        self.patience += SETTLE_STEPS * options.step_seconds
        self._settings: dict[str, Any] = {
            "job": config.job,
            "controller": config.controller,
            "size": options.workers * options.hosts,
            "heartbeat_timeout": config.heartbeat_timeout,
            "connect_timeout": max(config.connect_timeout, self.patience),
            "transports": config.transports,
            "leave_on_sigterm": True,
            **dict.fromkeys(["min_size", "max_size", "run_id", "swap_stragglers_after"]),
        }
        self.elder: Hand | None = None  # Never killed, so that its growth shows.
        self._owes_abort = False
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self.processes)
            if self.config.controller is None:
                await self._start_controller()
            elif policy.is_live(job := await client.job_status(self.config)):
                if job.record.generation or self.options.hosts == 1:
                    raise ConfigError(f"job {self.config.job} is running; give another --name")
            else:
                self._owes_abort = self.options.hosts == 1
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        await self._stack.aclose()
        if self._owes_abort:  # Or the user's controller would list it as running.
            request = pb.AbortRequest(job=self.config.job, detail="the chaos run was cut short")
            with suppress(OSError, grpc.aio.AioRpcError):
                await asyncio.wait_for(ask(self.config, "Abort", request), ABORT_SECONDS)
        return kind is Stopped

    async def _start_controller(self) -> None:
        function = "elastic_comm.chaos.own_controller:main"
        process = self.processes.start("controller", function, self.config.heartbeat_timeout)

        def on_event(_: object) -> None:
            if process.status is not None:
                self.audit.find("crash", f"the controller {describe_status(process.status)}")

        process.on_event = on_event
        await self.processes.until(
            lambda: process.status is not None or (process.said and process.pid),
            self.config.timeout,
        )
        if not process.said:
            raise ConnectionError(f"no controller started: {' '.join(self.processes.log)[-300:]}")
        self._controller_pid = process.pid
        self._settings |= {"controller": process.said["listening"]["address"], "tls": False}
        self.config = dataclasses.replace(
            self.config, controller=self._settings["controller"], tls=False
        )

    async def found(self, episode: Episode | None = None) -> None:
        """Starts the job. An episode strikes a founder, at a phase of init."""
        founders = [self.crew.recruit() for _ in range(self.options.workers)]
        self.elder = founders[-1]
        await self._until_all_said("ready", founders, self.config.timeout)
        if episode:
            await self._arm(founders[-2], episode)
        for hand in founders:
            self.crew.send_in(hand, self._settings)
            hand.process.order("go")
        if episode and episode.fault:
            await self._until_all_said("fired", [founders[-2]])
            # The job may not start without it, so there is no waiting for its removal.
            await self._follow(founders[-2], episode.fault, episode.chance, until_removed=False)
            if episode.fault.is_final:
                self.crew.working.remove(founders[-2])
                (await self._admit(self.crew.recruit())).process.order("go")
        seconds = self.config.timeout if self.options.hosts > 1 else None
        await self._settle([], "the job to start", seconds)
        self._settings["run_id"] = self.elder.process.said["initialised"]["run_id"]
        self._forgive()

    async def play(self, episode: Episode) -> Played | None:
        """None if this host has no victim for it."""
        if (cast := await self._cast(episode)) is None:
            return None
        victim, first, joiner = cast
        self.processes.note(f"-- {episode}; victim {victim}, first {first}, joiner {joiner}")
        discarded = self.audit.discarded
        if victim and episode.phase:
            await self._arm(victim, episode)
        if joiner:
            await self._admit(joiner)
        await self._open(episode, victim, first, joiner)
        gone = [first] if first else []
        fired = victim is not None and (
            not episode.phase or await self._fires(victim, episode, gone)
        )
        if victim and episode.fault and fired:
            await self._follow(victim, episode.fault, episode.chance, gone=gone)
            gone += [victim] * episode.fault.is_final
        await self._settle(gone, f"the job to settle after: {episode}")
        played = Played(
            episode,
            faults=fired + bool(first) + bool(joiner),
            fired=fired,
            named=victim is not None and victim.process.name in self.audit.accused,
            excused=victim is not None and victim.account.excused,
            discarded=self.audit.discarded - discarded,
            recovery=max(hand.account.longest_gap for hand in self.crew.working),
        )
        self.played.append(played)
        for hand in gone:
            self.crew.working.remove(hand)
            del self.audit.accounts[hand.process.name]
        self._forgive()
        self._measure()
        return played

    async def finish(self) -> None:
        """Trains on until every host is done, and judges what has grown."""
        working = self.crew.working
        for hand in working:
            hand.process.order("finish")
        while any(hand.process.status is None for hand in working):
            steps = self.audit.steps
            await self._until(
                lambda steps=steps: (  # type: ignore[misc]
                    (self.options.hosts > 1 and self.audit.steps > steps)
                    or all(hand.process.status is not None for hand in working)
                ),
                "the job to finish",
            )
        self._owes_abort = False
        for trend in self.resources.trends():
            if trend.grew:
                change = f"from {trend.show(trend.early)} to {trend.show(trend.late)}"
                self.audit.find("growth", f"{trend.gauge} of the {trend.process} went {change}")

    async def _cast(self, episode: Episode) -> tuple[Hand | None, Hand | None, Hand | None] | None:
        """The victim, the first victim and the joiner. Some member is always left alone."""
        role = PHASES[episode.phase].role if episode.phase else Role.MEMBER
        final = episode.fault is not None and episode.fault.is_final
        members = sorted(self.crew.working, key=_rank)
        if role is Role.DONOR and final and members[0] is self.elder and not _rank(members[0]):
            await self.play(Episode(Fault.FREEZE, chance=0))  # It comes back as the last rank.
            members.sort(key=_rank)
        if role is Role.DONOR and _rank(members[0]):
            return None

        def pick(may_be_elder: bool) -> Hand:
            choice = [hand for hand in members if may_be_elder or hand is not self.elder]
            hand = choice[0 if role is Role.DONOR else int(episode.chance * len(choice))]
            members.remove(hand)
            return hand

        first = pick(may_be_elder=False) if episode.first else None
        victim = pick(not final) if episode.fault and role is not Role.JOINER else None
        joiner = self.crew.recruit() if episode.joiner else None
        if joiner:
            await self._until_all_said("ready", [joiner], self.config.timeout)
            joiner.account.disturbed = True
        for hand in self.crew.working:
            hand.account.longest_gap = 0.0
        return joiner if role is Role.JOINER else victim, first, joiner

    async def _admit(self, hand: Hand) -> Hand:
        """Has it call `init`. It asks for admission only when it is told to go."""
        self.crew.send_in(hand, self._settings)
        said = hand.process.said
        await self._until(lambda: "initialised" in said or "fired" in said, f"init of {hand}")
        return hand

    async def _open(
        self, episode: Episode, victim: Hand | None, first: Hand | None, joiner: Hand | None
    ) -> None:
        """Does all that comes from outside."""
        blows = [(first, episode.first), (None if episode.phase else victim, episode.fault)]
        if joiner and episode.joiner_lead:
            joiner.process.order("go")
        if any(hand for hand, _ in blows):
            moment = episode.chance * 100 % 1 * self.options.step_seconds
            await asyncio.sleep(episode.joiner_lead * bool(joiner) or moment)
        for hand, fault in blows:
            if hand and fault:
                _expect(hand, fault)
                hand.process.signal(fault.signal)
        if joiner and not episode.joiner_lead:
            joiner.process.order("go")
        self.crew.clear_streaks()

    async def _arm(self, victim: Hand, episode: Episode) -> None:
        assert episode.fault
        for kind in ("armed", "disarmed", "fired"):
            victim.process.said.pop(kind, None)
        _expect(victim, episode.fault)
        victim.process.order("arm", phase=episode.phase, signal=episode.fault.signal)
        await self._until_all_said("armed", [victim])

    async def _fires(self, victim: Hand, episode: Episode, gone: list[Hand]) -> bool:
        """A recovery or a join may pass a phase by, if other faults change its course."""
        assert episode.phase
        said, comes_anyway = victim.process.said, PHASES[episode.phase].cause is Cause.STEP
        await self._until(
            lambda: "fired" in said or (not comes_anyway and self.crew.train_without(gone, 3)),
            f"{victim} to reach {episode.phase}",
        )
        if "fired" not in said:
            victim.process.order("disarm")
            await self._until(lambda: "fired" in said or "disarmed" in said, f"a step of {victim}")
        if "fired" not in said:
            victim.account.last_status = None
        return "fired" in said

    async def _follow(
        self,
        victim: Hand,
        fault: Fault,
        chance: float,
        gone: Sequence[Hand] = (),
        until_removed: bool = True,
    ) -> None:
        """Waits until the victim has gone, or has been frozen and thawed."""
        process, timeout = victim.process, self.config.heartbeat_timeout
        if fault.is_final:
            return await self._until(lambda: process.status is not None, f"{victim} to end")
        await self._until(lambda: process.frozen, f"{victim} to freeze")
        least, most = LENGTHS[fault]
        await self._sleep_until(process.frozen_at + (least + chance * (most - least)) * timeout)
        if fault is Fault.FREEZE and until_removed:
            absent = [victim, *gone]
            await self._until(lambda: self.crew.train_without(absent, 1), f"{victim} to be removed")
        # By the clock, since on a busy host the thaw may come later than it was meant to.
        victim.account.excused = time.monotonic() - process.frozen_at > HARMLESS_FREEZE * timeout
        process.signal(signal.SIGCONT)
        await self._until(lambda: not process.frozen, f"{victim} to wake")
        victim.account.excused |= process.thawed_at - process.frozen_at > HARMLESS_FREEZE * timeout
        if victim.account.excused and not (fault is Fault.FREEZE and until_removed):
            await self._sleep_until(process.frozen_at + VERDICT_IS_IN * timeout)

    async def _settle(self, gone: list[Hand], what: str, seconds: float | None = None) -> None:
        self.crew.clear_streaks()
        await self._until(
            lambda: (
                all(hand.process.status is not None for hand in gone)
                and self.crew.train_without(gone, SETTLE_STEPS)
            ),
            what,
            seconds,
        )

    def _forgive(self) -> None:
        self.audit.accused.clear()
        for hand in self.crew.working:
            hand.account.excused = hand.account.disturbed = False

    def _measure(self) -> None:
        assert self.elder
        size = len(self.elder.account.members)
        self.resources.add("worker", size, usage_of(self.elder.process.pid))
        if self.elder.gpu is not None:
            self.elder.process.order("measure")
        if self._controller_pid:
            self.resources.add("controller", size, usage_of(self._controller_pid))

    async def _sleep_until(self, moment: float) -> None:
        await self.processes.until(lambda: self.audit.findings, moment - time.monotonic())

    async def _until_all_said(
        self, kind: str, hands: list[Hand], seconds: float | None = None
    ) -> None:
        what = f"{', '.join(map(str, hands))} to say '{kind}'"
        await self._until(lambda: all(kind in hand.process.said for hand in hands), what, seconds)

    async def _until(
        self, condition: Callable[[], object], what: str, seconds: float | None = None
    ) -> None:
        seconds, findings = seconds or self.patience, self.audit.findings
        if not await self.processes.until(lambda: findings or condition(), seconds):
            self.audit.find("hang", f"waited {seconds:.0f} s for {what}")
            for hand in self.crew.working:
                hand.process.signal(signal.SIGQUIT)  # It logs its stacks.
        if findings:
            await asyncio.sleep(LAST_WORDS_SECONDS)  # The cause may show later than its effect.
            raise Stopped


def _expect(hand: Hand, fault: Fault) -> None:
    hand.account.disturbed = hand.account.excused = True
    hand.account.last_status = {Fault.KILL: -signal.SIGKILL, Fault.LEAVE: 0}.get(fault)


def _rank(hand: Hand) -> int:
    return hand.account.members.index(hand.process.name)
