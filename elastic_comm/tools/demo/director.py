"""Runs the demo: training with a kill and a join, the same steps undisturbed, and a comparison."""

import asyncio
import dataclasses
import json
import os
import signal
import statistics
import sys
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from elastic_comm.config import Config
from elastic_comm.errors import ConfigError, JobEnded
from elastic_comm.launcher.output import STDOUT
from elastic_comm.launcher.supervisor import Launcher
from elastic_comm.launcher.worker import WorkerProcess, module_command
from elastic_comm.tools.demo import model
from elastic_comm.tools.demo.display import Display, printable
from elastic_comm.tools.demo.worker import STEPS

WORKERS = 3
KILL_AT_STEP = 150
TEXT_BYTES_MIN = 64
TEXT_BYTES_MAX = 16 << 20
RUN_SECONDS_MAX = 300
RECENT_STEPS = 20
ERROR_LINES_MAX = 40
SAMPLE_BYTES = 66
# A matrix product's bits can depend on the number of threads and, in MKL, on alignment.
REPRODUCIBLE_BLAS = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MKL_CBWR": "AUTO,STRICT",
}


class StepReport(NamedTuple):
    """A committed step, as one worker reports it."""

    number: int  # From 1.
    loss: float
    generation: int
    rank: int
    size: int
    time: float


def read_text(path: Path | None) -> bytes:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        with path.open("rb") as file:
            text = file.read(TEXT_BYTES_MAX)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if len(text) < TEXT_BYTES_MIN:
        problem = f"has only {len(text)} bytes" if text else "is empty"
        raise ConfigError(f"{path} {problem}, and training needs at least {TEXT_BYTES_MIN} bytes")
    return text


def worker_command() -> list[str]:
    return module_command("elastic_comm.tools.demo.worker")


class Demo:
    def __init__(self, device: str, folder: Path, display: Display) -> None:
        self._command = [*worker_command(), device, str(folder)]
        self._folder = folder
        self._display = display
        # The demo kills workers, so it keeps clear of any job that the environment names.
        self._config = dataclasses.replace(
            Config.load(),
            job="demo",
            controller=None,
            size=None,
            min_size=None,
            max_size=None,
            run_id=None,
        )
        self._latest: dict[WorkerProcess, StepReport] = {}
        self._victim: WorkerProcess | None = None
        self.steps = 0
        self.losses: list[float] = []
        self.gaps: list[float] = []

    async def train_disturbed(self) -> list[model.Array]:
        """Returns each worker's final weights."""
        with self._display.bar("elastic run", STEPS):
            return await self._launch(self._command, WORKERS, self._on_elastic_step)

    async def train_undisturbed(self) -> model.Array:
        def on_step(_: WorkerProcess, step: StepReport) -> None:
            self._display.advance(step.number, f"loss {step.loss:.2f}, 1 process")

        with self._display.bar("undisturbed run", self.steps):
            return (await self._launch([*self._command, str(self.steps)], 1, on_step))[0]

    async def _launch(
        self, command: list[str], workers: int, on_step: Callable[[WorkerProcess, StepReport], None]
    ) -> list[model.Array]:
        loop = asyncio.get_running_loop()
        errors: deque[bytes] = deque(maxlen=ERROR_LINES_MAX)

        def on_output(worker: WorkerProcess, stream: int, lines: list[bytes]) -> None:
            for line in lines:
                if stream == STDOUT and line.startswith(b"{"):
                    loop.call_soon_threadsafe(on_step, worker, _parse_step(line))
                else:
                    errors.append(b"[%d] %s" % (worker.local_rank, line))

        launcher = Launcher(command, self._config, workers=workers, on_output=on_output, grace=5)
        try:
            async with launcher:
                guard = asyncio.create_task(self._guard(launcher))
                try:
                    await launcher.run()
                finally:
                    guard.cancel()
            if launcher.failure_count > (workers > 1):
                raise JobEnded("a worker failed that the demo had not killed")
        except JobEnded:
            sys.stderr.write(b"".join(errors).decode(errors="replace"))
            raise
        return [np.load(self._folder / f"{each.pid}.npy") for each in launcher.workers.values()]

    async def _guard(self, launcher: Launcher) -> None:
        """Only the replacement ends the run, so without one the demo has to."""
        for _ in range(RUN_SECONDS_MAX):
            await asyncio.sleep(1)
            if launcher.failure_count > (self._victim is not None):
                launcher.stop("a worker failed that the demo had not killed")
        launcher.stop(f"the demo did not finish in {RUN_SECONDS_MAX} s")

    def _on_elastic_step(self, worker: WorkerProcess, step: StepReport) -> None:
        previous, self._latest[worker] = self._latest.get(worker), step
        if previous and step.number > self.steps:
            gap = step.time - previous.time
            self.gaps.append(gap)
            if step.generation != previous.generation:
                self._announce_change(previous, step, gap)
        if step.number > self.steps and (previous or not self.steps):
            self.steps = step.number
            self.losses.append(step.loss)
            self._display.advance(step.number, f"loss {step.loss:.2f}, {step.size} workers")
        if self._victim is None and step.rank == 0 and step.number >= KILL_AT_STEP:
            self._victim = worker
            worker.send_signal(signal.SIGKILL)
            self._display.event(self.steps, f"killed rank 0 (pid {worker.pid}) with SIGKILL", "red")

    def _announce_change(self, previous: StepReport, step: StepReport, gap: float) -> None:
        what = "a new worker joined" if step.size > previous.size else "recovered"
        text = f"{what}: {step.size} workers, {gap * 1e3:.0f} ms from one step to the next"
        self._display.event(step.number, text, "green")


def _parse_step(line: bytes) -> StepReport:
    fields = json.loads(line)
    return StepReport(number=fields.pop("index") + 1, **fields)


async def run_demo(device: str, text: bytes) -> None:
    """Raises `JobEnded` unless every worker ends with the weights of the undisturbed run."""
    os.environ.update(REPRODUCIBLE_BLAS)
    display = Display()
    with tempfile.TemporaryDirectory(prefix="elastic-comm-demo-") as folder:
        Path(folder, "text").write_bytes(text)
        demo = Demo(device, Path(folder), display)
        display.say(
            f"Training {model.PARAMETERS:,} parameters on {len(text):,} bytes of text, "
            f"{WORKERS} workers on {device}",
            "bold",
        )
        results = await demo.train_disturbed()
        display.say(f"Repeating the {demo.steps} steps in one undisturbed process", "bold")
        reference = await demo.train_undisturbed()

    distance = np.abs(np.stack(results).astype(np.float64) - reference).max()
    final_loss = statistics.fmean(demo.losses[-RECENT_STEPS:])
    sample = printable(model.sample(results[0], text[: model.CONTEXT], 4 * SAMPLE_BYTES))
    display.say()
    display.say(f"loss        {demo.losses[0]:.2f} -> {final_loss:.2f} bits per byte")
    display.say(f"sample      {sample[:SAMPLE_BYTES]}")
    display.say(f"usual step  {statistics.median(demo.gaps) * 1e3:.0f} ms")
    display.say(f"distance    {distance:g} (largest difference from the undisturbed run's weights)")
    if distance != 0:
        raise JobEnded(f"the weights differ from those of the undisturbed run by {distance:g}")
    display.say("The weights are those of the undisturbed run, bit for bit.", "bold green")
