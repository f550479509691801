"""How a run has ended, as a launcher finds it out once all its own workers have gone."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress

from elastic_comm.config import Config
from elastic_comm.controller.machine.presence import missing_member_timeout
from elastic_comm.launcher import client, policy
from elastic_comm.launcher.own_run import OwnRun
from elastic_comm.launcher.waits import is_set_within
from elastic_comm.launcher.worker import describe_status
from elastic_comm.proto import control_pb2 as pb

logger = logging.getLogger(__name__)

POLL_FIRST_SECONDS = 0.1
POLL_MAX_SECONDS = 2.0


class Outcome:
    """Of one job, with the last exit of each place. `is_shared` says if others have workers too."""

    def __init__(
        self, config: Config, run: OwnRun, exits: list[policy.Exit], is_shared: Callable[[], bool]
    ) -> None:
        self.job, self.exits = config.job, exits
        self._config, self._run, self._is_shared = config, run, is_shared
        self._is_answered = self._met_outage = False

    async def wait(
        self, refresh: Callable[[str], Awaitable[pb.JobStatus | None]], stopped: asyncio.Event
    ) -> None:
        """For other launchers' workers, which may be saving. `refresh` updates the run."""
        pause, heard_at, is_away = POLL_FIRST_SECONDS, time.monotonic(), False
        is_forgotten = False
        for attempt in itertools.count():
            job, run = await refresh(self.job), self._run.record
            timeout, is_over = self._config.connect_timeout, run.outcome in (pb.FINISHED, pb.ENDED)
            is_other = job is not None and run.generation and job.record.run_id != run.run_id
            self._is_answered = is_over or (job is not None and not is_other)
            if is_over:
                return
            if job is not None and self._may_be_restored(job):
                # If the record came back once this launcher had gone, a good run would fail.
                beat = run.spec.heartbeat_timeout or self._config.heartbeat_timeout
                timeout = missing_member_timeout(beat)
                if is_away or not is_forgotten:
                    logger.warning(
                        "the controller has forgotten how this launcher's workers ended; "
                        "waiting up to %g s for others to bring the run's record back",
                        timeout,
                    )
                    heard_at, is_away, is_forgotten = time.monotonic(), False, True
            elif is_other:
                return
            elif job is not None:
                if not await self._report_again(job) and not policy.is_over(run):
                    return
                if policy.is_finishing(job) or is_away:
                    heard_at, is_away = time.monotonic(), False
                if attempt == 2:
                    logger.info("training is over; waiting for the job's other workers to end")
            elif run.generation and self._has_good_exit:
                # Without this launcher's word of their exits, a good run would count as failed.
                timeout = self._config.timeout
                if not (is_away or stopped.is_set()):
                    logger.warning(
                        "the controller is away; waiting up to %g s to settle the run's outcome",
                        timeout,
                    )
                is_away = self._met_outage = True
            elif not self._is_shared():
                return
            if time.monotonic() >= heard_at + timeout or await is_set_within(stopped, pause):
                return
            pause = min(2 * pause, POLL_MAX_SECONDS)

    @property
    def _has_good_exit(self) -> bool:
        return any(exit.finished or not exit.status for exit in self.exits)

    def _may_be_restored(self, job: pb.JobStatus) -> bool:
        """Whether the store has lost what others' workers may yet bring back."""
        run, stored = self._run.record, job.record
        if not (run.generation and self._is_shared()):
            return False
        if stored.run_id != run.run_id:
            return self._has_good_exit and not (stored.generation and policy.is_live(job))
        members = [*stored.members, *(each.member for each in stored.departures)]
        listed = {member.launch_id for member in members}
        return any(exit.finished and exit.launch_id not in listed for exit in self.exits)

    async def _report_again(self, job: pb.JobStatus) -> bool:
        """Says whether the controller lacks any exit, as after an outage or a restart."""
        unknown = {*job.awaited, *(each.member.launch_id for each in job.members)}
        exits = [exit for exit in self.exits if exit.launch_id in unknown]
        for exit in exits:
            with suppress(ConnectionError):
                await client.report_exit(
                    self._config,
                    exit.launch_id,
                    describe_status(exit.status),
                    failed=bool(exit.status),
                    finished=exit.finished,
                )
        return bool(exits)

    def why_failed(self, failures: Collection[policy.Exit]) -> str | None:
        run = self._run.record
        if not self._is_shared() and run.outcome != pb.FINISHED:
            # The controller may have taken workers that closed while it was away for dead.
            missed = self._met_outage and all(exit.finished for exit in self.exits)
            if missed or not (self._is_answered or run.outcome == pb.ENDED):
                logger.warning("the run's outcome is unknown; going by the workers' exit statuses")
                return policy.why_failed_alone(self.exits)
        own = [exit for exit in failures if exit.job == self.job]
        return policy.why_failed(run, own, self.exits)
