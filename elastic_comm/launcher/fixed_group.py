"""Starts all workers again when one fails in a process group, which can take in no replacement."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

from elastic_comm.config import Config
from elastic_comm.launcher import client, policy, torchrun
from elastic_comm.launcher.waits import is_set_within
from elastic_comm.launcher.worker import WorkerProcess

logger = logging.getLogger(__name__)

# For the other ranks of a broken process group to raise, and say which peer they lost.
FINAL_OUTPUT_SECONDS = 2.0


class FixedGroup:
    """`no_more_workers` is the launcher's. It is set from a failure until the restart."""

    def __init__(
        self,
        nodes: torchrun.Nodes,
        workers: int,
        limit: int,
        backoff: Callable[[int], float],
        no_more_workers: asyncio.Event,
    ) -> None:
        self._nodes, self._limit, self._backoff = nodes, limit, backoff
        self._rendezvous = torchrun.Rendezvous(nodes, workers)
        self._no_more_workers = no_more_workers
        self._restarts = 0
        self.failure: policy.Exit | None = None  # What broke it.

    @property
    def has_restarts_left(self) -> bool:
        return self._restarts < self._limit

    def environment(self, local_rank: int, job: str, *, is_only_launcher: bool) -> dict[str, str]:
        own = self._rendezvous.local_variables(local_rank, job, self._restarts, self._limit)
        if is_only_launcher or self._nodes.count > 1:
            return self._rendezvous.global_variables(local_rank) | own
        return own

    async def had(self, exit: policy.Exit, config: Config) -> bool:
        """Whether a worker that had no part in an elastic job was in such a group."""
        if self.failure or self._nodes.count > 1 or self._rendezvous.is_served():
            return True
        # The store has gone with rank 0, but the controller knows of PyTorch's backend.
        config = dataclasses.replace(config, job=torchrun.backend_job(config.job))
        with suppress(ConnectionError):
            reply = await client.report_exit(config, exit.launch_id, exit.sentence, failed=True)
            return bool(reply.reason)
        return False

    def end(self, exit: policy.Exit, workers: Iterable[WorkerProcess], grace: float) -> None:
        if self.failure is None:
            self.failure = exit
            logger.warning("%s, which breaks its process group", exit.sentence)
            self._no_more_workers.set()
            loop = asyncio.get_running_loop()
            for worker in workers:
                loop.call_later(FINAL_OUTPUT_SECONDS, worker.terminate, grace)

    async def wait_to_restart(self, defects: Iterable[str]) -> bool:
        """False if that time never comes. `defects` has that of each place's GPU."""
        if not self.has_restarts_left:
            return False
        if defect := next(filter(None, defects), None):
            logger.error("the workers do not start again: %s", defect)
            return False
        delay = self._backoff(self._restarts)
        self._restarts += 1
        restart = policy.describe_restart(self._restarts, self._limit, delay)
        logger.warning("all workers start again: %s", restart)
        self._no_more_workers.clear()
        if await is_set_within(self._no_more_workers, delay):
            return False
        self.failure = None
        return True

    def close(self) -> None:
        self._rendezvous.close()
