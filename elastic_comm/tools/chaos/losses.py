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
from elastic_comm.tools.chaos.worker_pool import PoolWorker

STRAGGLER_SECONDS = 0.05  # Beyond a step, for the others to reach the line at which one stands.


class LossEpisode:
    """A worker that is to be killed with all the others hangs at its line or phase until then."""

    def __init__(self, harness: Harness, episode: Episode) -> None:
        self._harness, self._episode = harness, episode
        self._pool, self._audit, self._launcher = harness.pool, harness.audit, harness.launcher
        self._exits: list[Exit] = []
        self._fired, self._restarts, self._second_kills = True, 0, 0
        self._snapshot_steps = 0

    async def play(self) -> Played:
        harness, episode = self._harness, self._episode
        harness.long_lived = None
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
        if missing := harness.options.workers - len(self._pool.working):
            harness.join(await harness.acquire(missing))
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
            lambda: self._launcher.snapshot_steps is not None, "the first snapshot"
        )
        self._note_snapshot()

    def _note_snapshot(self) -> int:
        """Returns the most steps that any snapshot was seen to have."""
        self._snapshot_steps = max(self._snapshot_steps, self._launcher.snapshot_steps or 0)
        return self._snapshot_steps

    async def _strike_all(self) -> None:
        harness, episode, workers = self._harness, self._episode, list(self._pool.working)
        if not episode.place:
            await self._pause(lambda: False, episode.chance * harness.options.step_seconds)
            return await self._kill(workers)
        raises = episode.fault is Fault.RAISE
        for worker in workers:
            await harness.arm(worker, episode if raises else _hanging(episode), "all are armed")
            # Once two have failed in turn, the rest stop without trying.
            worker.account.last_errors += (JobEnded.__name__,) * raises
        await harness.until_hosts(
            lambda: any("set" in w.process.said for w in workers), "all hosts"
        )
        if raises:
            return await self._reap(workers)
        passed = self._passes(self._audit.position + harness.steps_to_a_snapshot)
        await harness.until(
            lambda: any(worker.has_fired for worker in workers) or bool(episode.phase and passed()),
            f"a worker to reach {episode.place}",
        )
        self._fired = any(worker.has_fired for worker in workers)
        if episode.line:
            await self._await_stragglers(workers)
        return await self._kill(workers)

    async def _kill_in_the_closing_vote(self) -> None:
        """It may have been the one to save the model, so a launcher ends the job once more."""
        workers = list(self._pool.working)
        await self._harness.arm(victim := self._pick(workers), self._episode)
        for worker in workers:
            worker.process.order("finish")
        await self._reap(workers)
        self._fired, self._snapshot_steps = victim.has_fired, 0  # A stop withdraws the last one.

    async def _await_stragglers(self, workers: list[PoolWorker]) -> None:
        seconds = self._harness.options.step_seconds + STRAGGLER_SECONDS
        await self._pause(lambda: all(worker.has_fired for worker in workers), seconds)

    async def _pause(self, is_over: Callable[[], bool], seconds: float) -> None:
        await self._harness.processes.until(is_over, seconds)

    async def _kill(self, workers: list[PoolWorker]) -> None:
        for worker in workers:
            worker.expect(Fault.KILL)
            worker.process.signal(signal.SIGKILL)
        await self._reap(workers)

    async def _reap(self, workers: list[PoolWorker]) -> None:
        """As a launcher does, it reports each exit when it comes."""
        left = list(workers)
        while left:
            names = ", ".join(map(str, left))
            await self._harness.until(lambda: any(w.has_ended for w in left), f"{names} to end")
            for worker in [worker for worker in left if worker.has_ended]:
                self._exits.append(await self._launcher.report(worker.process))
                left.remove(worker)
        self._harness.release(workers)

    async def _restart(self, phase: str | None = None) -> None:
        """With a phase, one initial member or all are killed there."""
        harness = self._harness
        await harness.await_outcome()
        if not self._launcher.restart(self._exits):
            detail = self._launcher.run.outcome_detail
            self._audit.find("no restart", f"the launcher would give up after: {detail}")
            await harness.stop_at_findings()
        self._exits, self._restarts = [], self._restarts + 1
        self._audit.begin_run()
        self._audit.expect_resumption(self._note_snapshot())
        harness.follow_run(None)
        initial_members = await harness.acquire(harness.options.workers)
        kills_all = self._episode.then_all
        victims = initial_members if kills_all else [self._pick(initial_members)]
        for worker in victims if phase else ():
            await harness.arm(worker, Episode(Fault.HANG if kills_all else Fault.KILL, phase))
        harness.join(initial_members)
        seconds = harness.config.timeout if harness.options.hosts > 1 else None
        await harness.until_all_said("initialised", initial_members[:1], seconds)
        harness.follow_run(initial_members[0].process.said["initialised"]["run_id"])
        if phase:
            await harness.until(
                lambda: any(w.has_fired for w in victims), f"an initial member at {phase}"
            )
            await self._await_stragglers(victims)
            await self._kill(victims)
            self._second_kills += 1
        if phase and kills_all:
            await self._restart()

    def _pick(self, workers: list[PoolWorker]) -> PoolWorker:
        return workers[int(self._episode.chance * len(workers))]

    async def _fail_last_holder(self) -> None:
        """It stands at its line while the others die and a spare arrives, and then it raises."""
        harness, episode = self._harness, self._episode
        holder = self._pick(self._pool.working)
        others = [worker for worker in self._pool.working if worker is not holder]
        kills_spare = episode.then is not None and PHASES[episode.then].role is Role.JOINER
        spares = await harness.acquire(2 if kills_spare and not episode.then_all else 1)
        await harness.arm(holder, _hanging(episode))
        await harness.until_all_said("fired", [holder])
        whole_at = holder.process.said["fired"].get("steps", 0)
        await self._kill(others)
        holder.expect(Fault.RAISE)
        successor, victim = spares[-1], spares[0] if kills_spare else holder
        if episode.then:
            await harness.arm(victim, Episode(Fault.KILL, episode.then))
            successor.account.last_errors = (JobEnded.__name__,) * (victim is holder)
        harness.join(spares)
        await harness.until_controller(
            lambda job: all(_waits(job, spare) for spare in spares), "the spares to be ready"
        )
        self._audit.expect_resumption(max(self._note_snapshot(), whole_at))
        holder.process.order("raise")
        await self._reap([holder, *spares[:-1]])
        await harness.until(
            lambda: successor.has_ended or successor.account.streak,
            f"{successor} to take the state over",
        )
        self._second_kills += bool(episode.then and victim.has_fired)
        successor.account.last_errors = ()
        if successor.has_ended and not self._second_kills:
            self._audit.find("lost state", f"{holder} did not pass it on to {successor}")
        if successor.has_ended:
            await self._reap([successor])
            await self._restart()


def _hanging(episode: Episode) -> Episode:
    return replace(episode, fault=Fault.HANG)


def _waits(job: pb.JobStatus, spare: PoolWorker) -> bool:
    waiting = (each for each in job.members if each.state == pb.MemberStatus.WAITING)
    return any(each.member.launch_id == spare.process.name for each in waiting)
