"""Episodes in which a job loses every member, and goes on from a snapshot or with a spare."""

import signal
from collections.abc import Callable
from dataclasses import replace

from elastic_comm.errors import JobEnded
from elastic_comm.launcher.policy import Exit
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.tools.chaos.harness import Harness
from elastic_comm.tools.chaos.phases import PHASES, Role
from elastic_comm.tools.chaos.schedule import Episode, Fault, Played, Target
from elastic_comm.tools.chaos.worker_pool import Hand

STRAGGLER_SECONDS = 0.05  # Beyond a step, for the others to reach the line at which one stands.


class Loss:
    """A worker that is to be killed with all the others hangs at its line or phase until then."""

    def __init__(self, harness: Harness, episode: Episode) -> None:
        self._harness, self._episode = harness, episode
        self._crew, self._audit, self._stand_in = harness.crew, harness.audit, harness.stand_in
        self._exits: list[Exit] = []
        self._fired, self._restarts, self._second_kills = True, 0, 0
        self._snapshot_steps = 0

    async def play(self) -> Played:
        harness, episode = self._harness, self._episode
        harness.elder = None
        await harness.await_end_of_hung()
        await self._await_snapshot()
        harness.processes.note(f"-- {episode}")
        known = len(self._audit.resumptions)
        if episode.target is Target.LAST_HOLDER:
            await self._fail_last_holder()
        elif episode.target is Target.ALL:
            await self._strike_all()
            await self._restart(episode.then)
        else:
            await self._kill_in_the_closing_vote()
            await self._restart()
        # Or the next loss could come at the same step, after which a launcher gives up.
        steps = self._audit.steps
        await harness.until_hosts(self._passes(steps + 1), f"step {steps} after: {episode}")
        if missing := harness.options.workers - len(self._crew.working):
            harness.send_in(await harness.recruit(missing))
        await harness.settle([], f"the job to settle after: {episode}")
        resumptions = self._audit.resumptions[known:]
        return Played(
            episode,
            faults=1 + self._second_kills,
            fired=self._fired,
            recovery=sum(each.seconds for each in resumptions),
            restarts=self._restarts,
            steps_redone=sum(each.steps_redone for each in resumptions),
        )

    def _passes(self, steps: float) -> Callable[[], bool]:
        return lambda: self._audit.position >= steps

    async def _await_snapshot(self) -> None:
        await self._harness.until(
            lambda: self._stand_in.snapshot_steps is not None, "the first snapshot"
        )
        self._note_snapshot()

    def _note_snapshot(self) -> int:
        """Returns the most steps that any snapshot was seen to have."""
        self._snapshot_steps = max(self._snapshot_steps, self._stand_in.snapshot_steps or 0)
        return self._snapshot_steps

    async def _strike_all(self) -> None:
        harness, episode, hands = self._harness, self._episode, list(self._crew.working)
        if not episode.place:
            await self._pause(lambda: False, episode.chance * harness.options.step_seconds)
            return await self._kill(hands)
        raises = episode.fault is Fault.RAISE
        for hand in hands:
            await harness.arm(hand, episode if raises else _hanging(episode), "all are armed")
            # Once two have failed in turn, the rest stop without trying.
            hand.account.last_errors += (JobEnded.__name__,) * raises
        await harness.until_hosts(lambda: any("set" in h.process.said for h in hands), "all hosts")
        if raises:
            return await self._bury(hands)
        passed = self._passes(self._audit.position + harness.steps_to_a_snapshot)
        await harness.until(
            lambda: any(hand.has_fired for hand in hands) or bool(episode.phase and passed()),
            f"a worker to reach {episode.place}",
        )
        self._fired = any(hand.has_fired for hand in hands)
        if episode.line:
            await self._await_stragglers(hands)
        return await self._kill(hands)

    async def _kill_in_the_closing_vote(self) -> None:
        """It may have been the one to save the model, so a launcher ends the job once more."""
        hands = list(self._crew.working)
        await self._harness.arm(victim := self._pick(hands), self._episode)
        for hand in hands:
            hand.process.order("finish")
        await self._bury(hands)
        self._fired, self._snapshot_steps = victim.has_fired, 0  # A stop withdraws the last one.

    async def _await_stragglers(self, hands: list[Hand]) -> None:
        seconds = self._harness.options.step_seconds + STRAGGLER_SECONDS
        await self._pause(lambda: all(hand.has_fired for hand in hands), seconds)

    async def _pause(self, is_over: Callable[[], bool], seconds: float) -> None:
        await self._harness.processes.until(is_over, seconds)

    async def _kill(self, hands: list[Hand]) -> None:
        for hand in hands:
            hand.expect(Fault.KILL)
            hand.process.signal(signal.SIGKILL)
        await self._bury(hands)

    async def _bury(self, hands: list[Hand]) -> None:
        """As a launcher does, it reports each exit when it comes."""
        left = list(hands)
        while left:
            names = ", ".join(map(str, left))
            await self._harness.until(lambda: any(h.has_ended for h in left), f"{names} to end")
            for hand in [hand for hand in left if hand.has_ended]:
                self._exits.append(await self._stand_in.report(hand.process))
                left.remove(hand)
        self._harness.dismiss(hands)

    async def _restart(self, phase: str | None = None) -> None:
        """With a phase, one founder or all are killed there."""
        harness = self._harness
        await harness.await_outcome()
        if not self._stand_in.restart(self._exits):
            detail = self._stand_in.run.outcome_detail
            self._audit.find("no restart", f"the launcher would give up after: {detail}")
            await harness.stop_at_findings()
        self._exits, self._restarts = [], self._restarts + 1
        self._audit.begin_run()
        self._audit.expect_resumption(self._note_snapshot())
        harness.follow_run(None)
        founders = await harness.recruit(harness.options.workers)
        kills_all = self._episode.then_all
        victims = founders if kills_all else [self._pick(founders)]
        for hand in victims if phase else ():
            await harness.arm(hand, Episode(Fault.HANG if kills_all else Fault.KILL, phase))
        harness.send_in(founders)
        seconds = harness.config.timeout if harness.options.hosts > 1 else None
        await harness.until_all_said("initialised", founders[:1], seconds)
        harness.follow_run(founders[0].process.said["initialised"]["run_id"])
        if phase:
            await harness.until(lambda: any(h.has_fired for h in victims), f"a founder at {phase}")
            await self._await_stragglers(victims)
            await self._kill(victims)
            self._second_kills += 1
        if phase and kills_all:
            await self._restart()

    def _pick(self, hands: list[Hand]) -> Hand:
        return hands[int(self._episode.chance * len(hands))]

    async def _fail_last_holder(self) -> None:
        """It stands at its line while the others die and a spare arrives, and then it raises."""
        harness, episode = self._harness, self._episode
        holder = self._pick(self._crew.working)
        others = [hand for hand in self._crew.working if hand is not holder]
        kills_spare = episode.then is not None and PHASES[episode.then].role is Role.JOINER
        spares = await harness.recruit(2 if kills_spare and not episode.then_all else 1)
        await harness.arm(holder, _hanging(episode))
        await harness.until_all_said("fired", [holder])
        whole_at = holder.process.said["fired"].get("steps", 0)
        await self._kill(others)
        holder.expect(Fault.RAISE)
        heir, victim = spares[-1], spares[0] if kills_spare else holder
        if episode.then:
            await harness.arm(victim, Episode(Fault.KILL, episode.then))
            heir.account.last_errors = (JobEnded.__name__,) * (victim is holder)
        harness.send_in(spares)
        await harness.until_controller(
            lambda job: all(_waits(job, spare) for spare in spares), "the spares to be ready"
        )
        self._audit.expect_resumption(max(self._note_snapshot(), whole_at))
        holder.process.order("raise")
        await self._bury([holder, *spares[:-1]])
        await harness.until(
            lambda: heir.has_ended or heir.account.streak, f"{heir} to take the state over"
        )
        self._second_kills += bool(episode.then and victim.has_fired)
        heir.account.last_errors = ()
        if heir.has_ended and not self._second_kills:
            self._audit.find("lost state", f"{holder} did not pass it on to {heir}")
        if heir.has_ended:
            await self._bury([heir])
            await self._restart()


def _hanging(episode: Episode) -> Episode:
    return replace(episode, fault=Fault.HANG)


def _waits(job: pb.JobStatus, spare: Hand) -> bool:
    waiting = (each for each in job.members if each.state == pb.MemberStatus.WAITING)
    return any(each.member.launch_id == spare.process.name for each in waiting)
