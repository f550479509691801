"""Keeps a standby for each worker: a process that has made its imports, and runs no script yet.

startup/sitecustomize/ is the other side.
"""

import asyncio
import io
import logging
import marshal
import os
import signal
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from elastic_comm.config import PREFIX
from elastic_comm.launcher.waits import all_done, track
from elastic_comm.launcher.worker import WorkerProcess
from elastic_comm.util.free_memory import free_bytes

logger = logging.getLogger(__name__)

STARTUP = Path(__file__).with_name("startup")
LOG, STANDBY = "_ELASTIC_COMM_IMPORTS", "_ELASTIC_COMM_STANDBY"
READY = ("ready",)
# A worker's own start comes first, and a short script needs no standby.
QUIET_SECONDS = 5.0
POLL_SECONDS = 0.25
IMPORT_SECONDS_MAX = 600.0  # Then the next standby gets its turn all the same.
CORES_PER_IMPORT = 4
FREE_BYTES_MIN = 4 << 30
# These change from one worker of a place to the next, and no import reads them.
LATE_VARIABLES = (PREFIX, f"_{PREFIX}", "TORCHELASTIC_RESTART_COUNT")

Spawn = Callable[[Mapping[str, str], int], WorkerProcess]


def _path(file: io.FileIO) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


class _Process:
    """With the log of its imports. It is a standby if it has another one's log to follow."""

    def __init__(
        self,
        spawn: Spawn,
        environment: Mapping[str, str],
        place: int,
        follows: "_Process | None" = None,
    ) -> None:
        self.environment = environment
        self.log = io.FileIO(os.memfd_create("elastic-comm-imports"))
        self._files = [self.log]
        given = [environment["PYTHONPATH"]] if "PYTHONPATH" in environment else []
        added = {LOG: _path(self.log), "PYTHONPATH": os.pathsep.join([str(STARTUP), *given])}
        if follows:
            readable, writable = os.pipe()
            self._orders = io.FileIO(writable, "w")
            theirs = io.FileIO(readable), io.FileIO(os.dup(follows.log.fileno()))
            added[STANDBY] = " ".join(map(_path, theirs))
            self._files += [self._orders, *theirs]
        self.worker = spawn({**environment, **added}, place)
        self.worker.gone.add_done_callback(self._close)

    def _close(self, _: object) -> None:
        for file in self._files:
            file.close()

    @property
    def is_alive(self) -> bool:
        return self.worker.status is None

    @property
    def is_ready(self) -> bool:
        with suppress(EOFError), open(_path(self.log), "rb") as log:
            while marshal.load(log) != READY:
                pass
            return True
        return False

    def promote(self, environment: Mapping[str, str]) -> bool:
        """Lets it run the script, if it would do so as a new process with `environment` would."""
        names = {name for name, _ in self.environment.items() ^ environment.items()}
        fits = all(name.startswith(LATE_VARIABLES) for name in names)
        if not fits or not self.is_alive or self.worker.frozen:
            return False
        self._orders.write(marshal.dumps({name: environment.get(name) for name in names}))
        self.environment = environment
        return True


class Standbys:
    def __init__(self, spawn: Spawn) -> None:
        self._spawn = spawn
        self._standbys: dict[int, _Process] = {}
        self._tasks: set[asyncio.Future[None]] = set()
        self._ending: set[asyncio.Future[None]] = set()
        cores = len(os.sched_getaffinity(0))
        self._turns = asyncio.Semaphore(max(1, cores // CORES_PER_IMPORT))

    def start_worker(
        self, environment: Mapping[str, str], place: int, replaceable_in: float | None
    ) -> WorkerProcess:
        """`replaceable_in` is the time until its place has a restart left, if it ever will."""
        process = self._standbys.get(place)
        if process and process.promote(environment):
            del self._standbys[place]
        else:
            self._dismiss(place)
            process = _Process(self._spawn, environment, place)
        if replaceable_in is not None:
            track(self._tasks, asyncio.create_task(self._prepare(process, place, replaceable_in)))
        return process.worker

    def _dismiss(self, place: int) -> None:
        if standby := self._standbys.pop(place, None):
            standby.worker.send_signal(signal.SIGKILL)
            track(self._ending, standby.worker.gone)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for place in list(self._standbys):
            self._dismiss(place)
        await all_done(self._ending)

    async def _prepare(self, process: _Process, place: int, delay: float) -> None:
        await asyncio.wait([process.worker.gone], timeout=max(delay, QUIET_SECONDS))
        async with self._turns:
            if not process.is_alive or process.worker.terminating:
                return
            if free_bytes() < FREE_BYTES_MIN:
                logger.info("worker %d gets no standby, since memory is short", place)
                return
            standby = _Process(self._spawn, process.environment, place, follows=process)
            self._standbys[place] = standby
            for _ in range(int(IMPORT_SECONDS_MAX / POLL_SECONDS)):
                await asyncio.sleep(POLL_SECONDS)
                if not standby.is_alive or self._standbys.get(place) is not standby:
                    return
                if standby.is_ready:
                    logger.info("worker %d has a standby (pid %s)", place, standby.worker.pid)
                    return
