"""Holds a host's snapshots, and decides whether a run that has lost its state starts again."""

import asyncio
import logging
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from elastic_comm.controller.machine.outcomes import STATE_LOST, TOO_LATE
from elastic_comm.launcher import policy
from elastic_comm.launcher.worker import module_command
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.snapshots.slots import Pool

logger = logging.getLogger(__name__)


class Restarts:
    def __init__(self, workers: int, limit: int) -> None:
        self.count, self._limit = 0, limit
        self._pool = Pool(workers)
        self._began, self.has_restarted = time.monotonic(), False
        self._last_failure: frozenset[tuple[int, str]] | None = None
        self._has_checkpoint_dir = False
        self._objection = ""

    def environment(self) -> dict[str, str]:
        return self._pool.environment(restarted=self.has_restarted)

    def note(self, *, has_checkpoint_dir: bool, objection: str) -> None:
        """What a worker has said."""
        self._has_checkpoint_dir |= has_checkpoint_dir
        self._objection = self._objection or objection

    @property
    def source(self) -> str | None:
        """What this host could resume from, in words."""
        if header := self._pool.newest():
            return f"the snapshot after {header.steps} steps"
        return "the newest checkpoint" if self._has_checkpoint_dir else None

    def is_wanted(self, run: pb.Record, exits: Sequence[policy.Exit], *, is_alone: bool) -> bool:
        """Says why not, where there would have been something to resume."""
        # Rank 0 may have been saving the model, which a second try would do.
        was_killed = is_alone and any(exit.status == -signal.SIGKILL for exit in exits)
        causes = (STATE_LOST, TOO_LATE) if was_killed else STATE_LOST
        if run.outcome != pb.ENDED or not run.outcome_detail.startswith(causes):
            return False
        if time.monotonic() - self._began >= policy.STEADY_SECONDS:
            self.count = 0
        failure = frozenset((exit.status, exit.shortfall) for exit in exits if exit.was_member)
        is_own_fault = bool(failure) and all(status > 0 for status, _ in failure)
        refusal = self._objection
        if is_own_fault and failure == self._last_failure:
            refusal = refusal or "it has failed in the same place again"
        if self.count >= self._limit:
            refusal = refusal or "no restarts are left"
        self._last_failure = failure
        if refusal and self.source:
            logger.warning("job %s does not start again: %s", run.job, refusal)
        return not refusal

    def begin(self) -> None:
        self.count += 1
        self._began, self.has_restarted = time.monotonic(), True

    async def rescue(self, environment: Mapping[str, str], seconds: float) -> None:
        """Writes the newest snapshot into its checkpoint_dir, for workers that could not."""
        header = self._pool.newest()
        if header is None or self._objection:
            return
        if not header.has_checkpoint_dir:
            logger.warning("%s is given up, since its loop has no checkpoint_dir", self.source)
            return
        logger.warning("saving %s as a checkpoint", self.source)
        command = module_command("elastic_comm.torch.checkpoint.rescue")
        process = await asyncio.create_subprocess_exec(
            *command, env={**environment, **self.environment()}
        )
        try:
            await asyncio.wait_for(process.wait(), seconds)
        except TimeoutError:
            logger.error("the checkpoint is unfinished after %g s", seconds)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    def close(self) -> None:
        self._pool.close()
