"""Keeps one host's places in a job filled with workers until the run is over."""

import asyncio
import dataclasses
import functools
import logging
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, closing, suppress
from typing import Any, Self

from elastic_comm.config import Config
from elastic_comm.errors import ConfigError, JobEnded
from elastic_comm.launcher import client, policy, torchrun
from elastic_comm.launcher.embedded import start_controller
from elastic_comm.launcher.environment import common_environment
from elastic_comm.launcher.fixed_group import FixedGroup
from elastic_comm.launcher.gpus import Gpus
from elastic_comm.launcher.jobs import Jobs
from elastic_comm.launcher.outcome import Outcome
from elastic_comm.launcher.restarts import Restarts
from elastic_comm.launcher.standby import Standbys
from elastic_comm.launcher.waits import all_done, is_set_within, track
from elastic_comm.launcher.worker import OutputHandler, WorkerProcess, describe_status
from elastic_comm.membership.launcher_note import FINISHED, Note
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.security import scripts

logger = logging.getLogger(__name__)

# The controller is asked often after something happened, and ever more rarely after that.
POLL_FIRST_SECONDS = 0.1
POLL_MAX_SECONDS = 15.0  # Well within the controller's timeout for a silent launcher.
FINISHING_POLL_SECONDS = 2.0
REGROUP_POLL_SECONDS = 0.01
# A survivor whose Python does not run holds up no replacement for longer.
REGROUP_SECONDS_MAX = 2.0
REPORT_RETRY_SECONDS = 1.0
FAILURES_KEPT_MAX = 1024
LAUNCH_IDS_KEPT_MAX = 4096
# A short grace period must not cost the last lines of workers that have ended.
DRAIN_SECONDS_MIN = 2.0


class Launcher:
    """Runs `command` in `workers` places, with an embedded controller unless `config` names one.

        async with Launcher(command, config, workers=4, on_output=show) as launcher:
            await launcher.run()

    Leaving the block kills whatever still runs. `config.size` is the whole job's: by default
    `workers` on each of the `nodes`, or that of the running job. With `standby`, the command must
    be this Python's.
    """

    def __init__(
        self,
        command: Sequence[str],
        config: Config,
        *,
        workers: int,
        on_output: OutputHandler,
        max_restarts: int = 3,
        backoff: Callable[[int], float] = policy.backoff,
        grace: float = 30.0,
        metrics_port: int | None = None,
        nodes: torchrun.Nodes | None = None,
        once: bool = False,
        standby: bool = False,
    ) -> None:
        self.config = config
        self.embedded = config.controller is None
        self.metrics_address: str | None = None
        self.workers: dict[int, WorkerProcess] = {}  # The newest of each local rank.
        self.failure_count = 0
        self.had_finished = False  # The job's last run before this launch.
        self._command = command
        self._once = once  # Whether `had_finished` must wait for a run that is finishing.
        self._count = workers
        self._on_output = on_output
        self._max_restarts = max_restarts
        self._backoff = backoff
        self._grace = grace
        self._metrics_port = metrics_port
        self._nodes = nodes or torchrun.Nodes()
        self._jobs = Jobs(config.job, workers, self.workers, self._follow)
        self._gpus = Gpus()
        self._stop_reason: str | None = None
        self._open_places = workers
        self._started: deque[str] = deque(maxlen=LAUNCH_IDS_KEPT_MAX)
        self._failures: deque[policy.Exit] = deque(maxlen=FAILURES_KEPT_MAX)
        self._cleanups: set[asyncio.Future[Any]] = set()
        self._outputs: set[asyncio.Future[Any]] = set()
        self._news = asyncio.Event()
        self._no_more_workers = asyncio.Event()
        self._stopped = asyncio.Event()
        self._killed = asyncio.Event()
        self._stack = AsyncExitStack()
        self._standbys = Standbys(self._spawn) if standby else None
        if self._standbys:
            self._stack.push_async_callback(self._standbys.close)

    async def __aenter__(self) -> Self:
        if self.embedded:
            self.config = dataclasses.replace(self.config, size=self.config.size or self._count)
            address, self.metrics_address = await start_controller(
                self.config, self._count, self._metrics_port, self._stack
            )
            self.config = dataclasses.replace(self.config, controller=address, tls=False)
        else:
            await self._look_for_job()
        self._is_only_launcher = self.embedded or self.config.size == self._count
        limits = self._count, self._max_restarts, self._backoff
        self._group = FixedGroup(self._nodes, *limits, self._no_more_workers)
        self._stack.callback(self._group.close)
        self._restarts = Restarts(*limits)
        self._stack.callback(self._restarts.close)
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._stack:
            self.kill()
            await all_done(self._cleanups)

    async def run(self) -> None:
        """Returns once all workers have gone. Raises `JobEnded` unless the run finished well."""
        outcomes = await self._run_once()
        while len(outcomes) == 1 and await self._start_over(outcomes[0].job, outcomes[0].exits):
            outcomes = await self._run_once()
        await self._drain_output()
        failure = next(filter(None, (each.why_failed(self._failures) for each in outcomes)), None)
        runs = [self._jobs.run(each.job) for each in outcomes]
        if self._stop_reason and any(run.outcome != pb.FINISHED for run in runs):
            failure = self._stop_reason
        if failure:
            exits = (exit for each in outcomes for exit in each.exits)
            wanted = self._restarts.needs_rescue(runs, exits, self._started)
            if wanted and not self._killed.is_set():
                await self._restarts.rescue(self._environment(0), self.config.timeout)
            kept = "" if self._killed.is_set() else await self._restarts.save_kept_weights()
            raise JobEnded(f"{failure}; {kept}" if kept else failure)

    async def _run_once(self) -> list[Outcome]:
        """Of each job that a place was last in."""
        last_exits, group = await self._fill_places(), self._group
        while group.failure and not self._stopped.is_set():
            if not await group.wait_to_restart(map(self._gpus.defect_at, range(self._count))):
                break
            last_exits = await self._fill_places()
        last_exits, outcomes = [group.failure] if group.failure else last_exits, []
        for job in dict.fromkeys(exit.job for exit in last_exits):
            exits = [exit for exit in last_exits if exit.job == job]
            is_shared = functools.partial(self._shares_job, job)
            outcomes.append(
                Outcome(self._config_of(job), self._jobs.own_run(job), exits, is_shared)
            )
        await asyncio.gather(*(each.wait(self._refresh, self._stopped) for each in outcomes))
        return outcomes

    async def _start_over(self, job: str, last_exits: list[policy.Exit]) -> bool:
        """Prepares the job's next run, if the last one is to be restarted."""
        run = self._jobs.run(job)
        if not self._usable_places or not await self._restarts.wait_to_restart(
            self._config_of(job),
            run,
            last_exits,
            own_launch_ids=self._started,
            is_alone=not self._shares_job(job),
            stopped=self._stopped,
        ):
            return False
        if job == self.config.job:
            self.config = dataclasses.replace(
                self.config,
                run_id=None,
                size=self.config.size or run.spec.size or None,
                min_size=self.config.min_size or run.spec.min_size or None,
                max_size=self.config.max_size or run.spec.max_size or None,
            )
        self._jobs.await_run(job, after=run.run_id)
        self._failures.clear()
        self._no_more_workers.clear()
        return True

    @property
    def _usable_places(self) -> list[int]:
        return [place for place in range(self._count) if not self._gpus.defect_at(place)]

    async def _fill_places(self) -> list[policy.Exit]:
        self.workers.clear()  # That of a place which stays empty would tie it to the last run.
        places = [asyncio.create_task(self._keep_filled(rank)) for rank in self._usable_places]
        self._open_places = len(places)
        watching = asyncio.create_task(self._watch_job())
        try:
            last_exits = await asyncio.gather(*places)
        finally:
            for task in (*places, watching):
                task.cancel()
        await all_done(self._cleanups)
        return last_exits

    def stop(self, reason: str) -> None:
        """Asks the workers to leave, and kills those that outlast the grace period."""
        self._stop_reason = self._stop_reason or reason
        self._stopped.set()
        self._no_more_workers.set()
        for worker in self.workers.values():
            worker.terminate(self._grace)

    def kill(self) -> None:
        self._no_more_workers.set()
        self._stopped.set()
        self._killed.set()
        for worker in self.workers.values():
            worker.send_signal(signal.SIGKILL)

    def _config_of(self, job: str) -> Config:
        return dataclasses.replace(self.config, job=job)

    def _shares_job(self, job: str) -> bool:
        """Whether the outcome also depends on workers whose exits this launcher does not see."""
        others = {member.launch_id for member in self._jobs.run(job).members}.difference(
            self._started
        )
        return bool(others) or not self._is_only_launcher

    async def _look_for_job(self) -> None:
        if self._metrics_port is not None:
            raise ConfigError(
                f"--metrics-port is for an embedded controller, not {self.config.controller}"
            )
        job = await client.job_status(self.config)
        if self._once and policy.is_finishing(job):
            logger.info("job %s has trained; waiting for its workers to end", self.config.job)
        while self._once and policy.is_finishing(job):
            await asyncio.sleep(FINISHING_POLL_SECONDS)
            job = await client.job_status(self.config)
        if policy.is_live(job):
            self._jobs.own_run(self.config.job).record = job.record
        else:
            self._jobs.await_run(self.config.job, after=job.record.run_id)
            # A record without a script id, as an earlier release made them, may be any script's.
            theirs = job.record.spec.shared_settings.items()
            is_own = all(each in theirs for each in scripts.shared_settings(self.config).items())
            self.had_finished = is_own and job.record.outcome == pb.FINISHED
            size = self.config.size or self._count * self._nodes.count
            self.config = dataclasses.replace(self.config, size=size)

    def _environment(self, local_rank: int) -> dict[str, str]:
        config, nodes = self.config, self._nodes.count
        if (run := self._jobs.run(self._jobs.of_place[local_rank])).generation:
            config = dataclasses.replace(config, run_id=run.run_id)
        environment = common_environment(config, self._count, nodes, embedded=self.embedded)
        is_only = self._is_only_launcher
        return environment | self._group.environment(
            local_rank, config.job, is_only_launcher=is_only
        )

    def _spawn(self, environment: Mapping[str, str], local_rank: int) -> WorkerProcess:
        return WorkerProcess(
            self._command, environment, local_rank, self._on_output, self._news.set
        )

    def _start_worker(self, local_rank: int, note: Note, restarts: int) -> WorkerProcess:
        environment = self._environment(local_rank) | note.environment
        environment |= self._restarts.environment() | self._gpus.environment(local_rank)
        if self._standbys:
            worker = self._standbys.start_worker(
                environment, local_rank, self._replaceable_in(restarts)
            )
        else:
            worker = self._spawn(environment, local_rank)
        worker.rank = functools.partial(note.rank, environment.get("RANK"))
        self.workers[local_rank] = worker
        self._started.append(worker.launch_id)
        track(self._cleanups, worker.gone)
        track(self._outputs, worker.drained)
        if self._no_more_workers.is_set():  # Stopped before it began.
            worker.terminate(self._grace)
        return worker

    def _replaceable_in(self, restarts: int) -> float | None:
        """A place earns its restarts back, unless it has none at all or is in a fixed group."""
        if not self._group.has_restarts_left:
            return None
        return 0.0 if restarts < self._max_restarts else policy.STEADY_SECONDS

    async def _keep_filled(self, local_rank: int) -> policy.Exit:
        """Returns how the last worker of this place ended."""
        restarts = 0
        while True:
            with closing(Note()) as note:
                worker = self._start_worker(local_rank, note, restarts)
                started = time.monotonic()
                with self._jobs.reading(local_rank, note):
                    status = await worker.wait(self._count)
                has_dir, objection = note.has_checkpoint_dir(), note.why_no_restart()
                self._restarts.note(has_checkpoint_dir=has_dir, objection=objection)
                needs_replacement = bool(status) or note.wants_replacement()
                exit = await self._report(worker, status, note.ending())
                await self._gpus.note_exit(local_rank, note, has_failed=needs_replacement)
            if exit.reason and time.monotonic() - started >= policy.STEADY_SECONDS:
                restarts = 0
            if exit.status and await self._was_in_fixed_group(worker, exit):
                self._group.end(exit, self.workers.values(), self._grace)
                break
            if not exit.finished and (defect := self._gpus.defect_at(local_rank)):
                logger.error("%s and is not replaced: %s", exit.sentence, defect)
                break
            if not needs_replacement or not await self._prepare_replacement(worker, exit, restarts):
                break
            restarts += 1
        self._open_places -= 1
        self._news.set()
        return exit

    async def _report(self, worker: WorkerProcess, status: int, note: str) -> policy.Exit:
        job, detail = self._jobs.of_place[worker.local_rank], describe_status(status)
        finished, shortfall = note == FINISHED, "" if note == FINISHED else note
        config, reply = self._config_of(job), pb.ExitReply()
        deadline = time.monotonic() + self.config.timeout
        # A replacement would fail without a controller, so it waits for one while others train.
        while time.monotonic() < deadline:
            if self._killed.is_set():  # One try, or the job would count as running for a day.
                config = dataclasses.replace(config, connect_timeout=REPORT_RETRY_SECONDS)
            with suppress(ConnectionError):
                reply = await client.report_exit(
                    config, worker.launch_id, detail, failed=bool(status), finished=finished
                )
                break
            others_run = any(each.status is None for each in self.workers.values())
            if not others_run or await is_set_within(self._no_more_workers, REPORT_RETRY_SECONDS):
                break
        self._jobs.note_reply(job, reply)
        sentence = f"{worker} {detail}"
        exit = policy.Exit(
            job, worker.launch_id, status, sentence, reply.reason, finished, shortfall
        )
        if status:
            self.failure_count += not worker.terminating
            self._failures.append(exit)
        self._news.set()
        return exit

    async def _prepare_replacement(
        self, worker: WorkerProcess, exit: policy.Exit, restarts: int
    ) -> bool:
        """Waits until it is time to replace a failed worker. False if that time never comes."""
        if not worker.terminating:
            await self._await_regrouping(exit)
        if worker.terminating or self._no_more_workers.is_set():
            logger.info("%s", exit.sentence)
            return False
        run = self._jobs.run(exit.job)
        host = self.config.host or socket.gethostname()
        if refusal := policy.why_not_replaced(exit, run, host, self._max_restarts - restarts):
            logger.warning("%s and is not replaced: %s", exit.sentence, refusal)
            return False
        delay = self._backoff(restarts)
        restart = policy.describe_restart(restarts + 1, self._max_restarts, delay)
        logger.warning("%s; %s", exit.sentence, restart)
        # A GPU seldom has room for two workers, and the first keeps its memory until it has gone.
        has_gpu = self._gpus.is_used_at(worker.local_rank)
        room = all_done([worker.gone]) if has_gpu else worker.out_of_the_way()
        await asyncio.gather(is_set_within(self._no_more_workers, delay), room)
        return not self._no_more_workers.is_set() and self._jobs.run(exit.job).outcome == pb.RUNNING

    async def _await_regrouping(self, exit: policy.Exit) -> None:
        """Until the job goes on without that worker, which shows that the others are not dying too.

        Otherwise a replacement would use up the standby that the restart of all workers needs.
        """
        pause, deadline = REGROUP_POLL_SECONDS, time.monotonic() + REGROUP_SECONDS_MAX
        while exit.was_member and time.monotonic() < deadline:
            job = await self._refresh(exit.job)
            if job is None or not policy.is_regrouping(job.record, exit.launch_id):
                return
            if await is_set_within(self._no_more_workers, pause):
                return
            pause = min(1.5 * pause, POLL_FIRST_SECONDS)

    async def _was_in_fixed_group(self, worker: WorkerProcess, exit: policy.Exit) -> bool:
        """Whether it had no part in an elastic job, but needs all other ranks to start again."""
        is_elastic = exit.reason or self._jobs.run(exit.job).generation
        if is_elastic or worker.terminating or self._killed.is_set():
            return False
        return await self._group.had(exit, self.config)

    def _follow(self, run: pb.Record) -> None:
        if run.outcome != pb.RUNNING:
            self._no_more_workers.set()
        elif not (self._stop_reason or self._killed.is_set()):
            self._no_more_workers.clear()  # A script may do one run after another.

    async def _refresh(self, name: str) -> pb.JobStatus | None:
        if self._killed.is_set():
            return None
        has_restarted = self._restarts.has_restarted
        return await self._jobs.refresh(self._config_of(name), has_restarted=has_restarted)

    async def _watch_job(self) -> None:
        """Ends waits that would otherwise last until some long timeout."""
        interval = POLL_FIRST_SECONDS
        while True:
            pause = min([interval, *(each.poll_seconds for each in self._jobs.hung.values())])
            if await is_set_within(self._news, pause):
                self._news.clear()
                await asyncio.sleep(POLL_FIRST_SECONDS)  # One question for a burst of exits.
                interval = POLL_FIRST_SECONDS
            else:
                interval = min(2 * interval, POLL_MAX_SECONDS)
            self._jobs.read_notes()
            for name in dict.fromkeys(self._jobs.of_place):
                if (job := await self._refresh(name)) is not None:
                    self._stop_if_stuck(job)
                    is_short = self._jobs.workers_needed > 0
                    await self._jobs.hung[name].review(
                        job, self.workers.values(), is_short=is_short
                    )
                for worker in self._jobs.leftovers(name):
                    state = "is still frozen" if worker.frozen else "has no part in the run"
                    logger.warning("training is over and %s %s; ending it", worker, state)
                    worker.terminate(self._grace)

    def _stop_if_stuck(self, job: pb.JobStatus) -> None:
        if job.record.job != self.config.job and self._open_places == self._count:
            return  # The script has chosen that job's size, and may expect workers from elsewhere.
        ours = self._jobs.launch_ids
        others = sum(each.member.launch_id not in ours for each in job.members)
        stuck = policy.why_stuck(
            job,
            workers=self._count,
            open_places=self._open_places,
            others=others if self.embedded else None,
            is_restart=self._restarts.has_restarted,
            needed=self._jobs.workers_needed,
        )
        if stuck:
            cause = f", after {self._failures[-1].sentence}" if self._failures else ""
            self.stop(f"job {job.record.job} cannot go on: {stuck}{cause}")

    async def _drain_output(self) -> None:
        drained = all_done(self._outputs)
        killed = asyncio.ensure_future(self._killed.wait())
        seconds = max(self._grace, DRAIN_SECONDS_MIN)
        await asyncio.wait((drained, killed), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        killed.cancel()
