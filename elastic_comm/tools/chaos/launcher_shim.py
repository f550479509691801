"""Stands in for the launcher, whose workers would take a second each to start.

It only carries news and answers. Who hangs, whether a run starts again and from what is decided by
the launcher's own code, and the snapshots are in its own pool.
"""

import asyncio
import logging
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress

from elastic_comm.config import PREFIX, Config
from elastic_comm.launcher import client, policy
from elastic_comm.launcher.hangs import POLL_SECONDS, HungWorkers
from elastic_comm.launcher.own_run import OwnRun
from elastic_comm.launcher.restarts import Restarts
from elastic_comm.launcher.worker import WorkerProcess, describe_status
from elastic_comm.membership.launcher_note import FINISHED, Note
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.tools.chaos.options import Options
from elastic_comm.tools.chaos.processes import Process

ASK_AGAIN_SECONDS = 0.02
_LOGGER = logging.getLogger("elastic_comm.launcher")


class _Fork(WorkerProcess):
    """A worker whose parent is the fork server, and not a reaper."""

    def __init__(self, process: Process, local_rank: int) -> None:
        self.process, self.note = process, Note()
        self.local_rank, self.launch_id = local_rank, process.name
        self.terminating = self.hung = False
        self.refresh()

    def refresh(self) -> None:
        process = self.process
        self.pid, self.frozen, self.status = process.pid, process.frozen, process.status

    def send_signal(self, number: int) -> None:
        self.process.signal(number)


class _Handler(logging.Handler):
    def __init__(self, log: Callable[[str], None]) -> None:
        super().__init__()
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        self._log(f"launcher: {record.getMessage()}")


class LauncherShim:
    def __init__(self, options: Options, log: Callable[[str], None]) -> None:
        self._options, self._log, self._handler = options, log, _Handler(log)
        self._forks: dict[Process, _Fork] = {}

    def open(self, config: Config) -> None:
        self._config, self._run = config, OwnRun(config.job)
        self._restarts = Restarts(self._options.workers, limit=sys.maxsize)
        self._watching = asyncio.create_task(self._watch())
        _LOGGER.addHandler(self._handler)

    async def close(self) -> None:
        _LOGGER.removeHandler(self._handler)
        self._watching.cancel()
        self.forget(self._forks)
        self._restarts.close()
        with suppress(asyncio.CancelledError):
            await self._watching

    def adopt(self, process: Process, local_rank: int) -> dict[str, str]:
        """Returns what a launcher would add to its environment."""
        fork = self._forks[process] = _Fork(process, local_rank)
        place = {"CONTROLLER": str(self._config.controller), "JOB": self._config.job}
        environment = {PREFIX + name: value for name, value in place.items()}
        return environment | fork.note.environment | self._restarts.environment()

    def forget(self, processes: Iterable[Process]) -> None:
        for process in list(processes):
            self._forks.pop(process).note.close()

    def follow(self, run_id: str) -> None:
        self._run.note_joined(run_id)

    @property
    def run(self) -> pb.Record:
        return self._run.record

    @property
    def snapshot_steps(self) -> int | None:
        header = self._restarts._pool.newest()
        return header.steps if header else None

    async def status(self) -> pb.JobStatus:
        """Empty while the controller does not answer."""
        with suppress(ConnectionError):
            running = [each.name for each in self._forks if each.status is None]
            job = await client.job_status(self._config, running)
            self._run.note(job.record, has_our_worker=False)
            return job
        return pb.JobStatus()

    async def until(self, condition: Callable[[pb.JobStatus], object]) -> None:
        while not condition(await self.status()):
            await asyncio.sleep(ASK_AGAIN_SECONDS)

    async def _watch(self) -> None:
        hung = HungWorkers()
        while True:
            await asyncio.sleep(POLL_SECONDS)
            job = await self.status()
            for fork in self._forks.values():
                fork.refresh()
            await hung.review(job, list(self._forks.values()))

    async def report(self, process: Process) -> policy.Exit:
        """Tells the controller of an exit."""
        assert process.status is not None
        note, detail = self._forks[process].note, describe_status(process.status)
        ending = note.ending()
        self._restarts.note(
            has_checkpoint_dir=note.has_checkpoint_dir(), objection=note.why_no_restart()
        )
        failed, finished = bool(process.status), ending == FINISHED
        reply = await client.report_exit(
            self._config, process.name, detail, failed=failed, finished=finished
        )
        self._run.note_reply(reply)
        words = f"{process} {detail}", reply.reason, finished, "" if finished else ending
        return policy.Exit(self._config.job, process.name, process.status, *words)

    def restart(self, exits: list[policy.Exit]) -> bool:
        """For a run that has ended: whether all workers are to start again."""
        restarts, is_alone = self._restarts, self._options.hosts == 1
        if not (restarts.is_wanted(self.run, exits, is_alone=is_alone) and restarts.source):
            return False
        self._log(f"-- {self.run.outcome_detail}; all workers start from {restarts.source}")
        restarts.begin()
        self._run = OwnRun(self._config.job)
        return True
