"""Measures what faults and fault tolerance cost, and prints each figure beside its target.

Three workers with default settings, and a controller on a real etcd. A step waits 20 ms and then
all-reduces 1 MB, the size of the state. A gap is the time between two committed steps, so it
includes a step; each trial counts the longest on any survivor.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import logging
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict, deque
from pathlib import Path

import uvloop

from elastic_comm.config import Config
from elastic_comm.launcher.output import STDOUT
from elastic_comm.launcher.supervisor import Launcher

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support.services import ControllerProcess, Etcd

WORKERS = 3
WORKER_SCRIPT = (sys.executable, str(Path(__file__).with_name("recovery_worker.py")))
SETTLE_STEPS = 5
PHASE_SECONDS_MAX = 0.1  # Several steps, so that a fault is as likely in one phase as in another.
REPLACE_AFTER_SECONDS = 0.4
WAIT_SECONDS_MAX = 300
ERROR_LINES_MAX = 100
HEADING = f"{'':<33}{'n':>3}{'median':>9}{'min':>9}{'max':>9}"

logging.getLogger("elastic_comm.launcher").setLevel(logging.ERROR)  # The deaths are no news.


class Job:
    """Workers in one role, and all that they have printed."""

    def __init__(self, controller, role, trials=0, script=WORKER_SCRIPT):
        self.records = defaultdict(list)
        self._errors = deque(maxlen=ERROR_LINES_MAX)
        self.launcher = Launcher(
            [*script, role, str(trials)],
            Config(controller=controller, job=role),
            workers=WORKERS,
            on_output=self._on_output,
            max_restarts=trials if role == "train" else 0,
            backoff=lambda _: REPLACE_AFTER_SECONDS,
        )

    def _on_output(self, worker, stream, lines):
        if stream == STDOUT:
            self.records[worker] += map(json.loads, lines)
        else:
            self._errors += lines

    @property
    def workers(self):
        return list(self.launcher.workers.values())

    def values(self, field):
        records = itertools.chain(*self.records.values())
        return [record[field] for record in records if field in record]

    @contextlib.asynccontextmanager
    async def running(self):
        """The end of the block waits for the workers. Their stderr is shown only on a failure."""
        try:
            async with self.launcher, asyncio.TaskGroup() as tasks:
                yield tasks.create_task(self.launcher.run())
        except Exception:
            sys.stderr.buffer.writelines(self._errors)
            raise

    async def run(self):
        async with self.running():
            return self

    @contextlib.asynccontextmanager
    async def training(self):
        async with self.running():
            await self.settle(WORKERS, since=0)
            yield self
            self.workers[0].send_signal(signal.SIGUSR1)
        if self.values("exact") != [True] * WORKERS:
            sys.exit("The final state is not that of a serial run.")

    async def settle(self, size, since):
        """Waits until `size` workers have each done a few steps at that size."""

        def has_settled(worker):
            latest = self.records[worker][-SETTLE_STEPS:]
            return sum(r["time"] > since and r["size"] == size for r in latest) == SETTLE_STEPS

        async with asyncio.timeout(WAIT_SECONDS_MAX):
            while sum(map(has_settled, self.workers)) < size:
                await asyncio.sleep(0.02)
        return time.monotonic()

    def longest_gap(self, workers, since):
        return max(
            later["time"] - earlier["time"]
            for worker in workers
            for earlier, later in itertools.pairwise(self.records[worker])
            if later["time"] > since
        )

    async def lose_and_regain(self, number):
        """The gaps after a random worker gets a signal, and while its place is filled again."""
        victim, *survivors = random.sample(self.workers, WORKERS)
        await asyncio.sleep(random.uniform(0, PHASE_SECONDS_MAX))
        start = time.monotonic()
        os.kill(victim.pid, number)
        recovered = await self.settle(WORKERS - 1, since=start)
        fault_gap = self.longest_gap(survivors, since=start)
        # A worker that woke and came back again and again would be kept out for ever longer.
        victim.send_signal(signal.SIGKILL)
        await self.settle(WORKERS, since=recovered)
        return fault_gap, self.longest_gap(survivors, since=recovered)


def row(name, values, unit, scale, target=None, judged=statistics.median):
    values = [value * scale for value in values]
    figures = "".join(f"{f(values):>9.2f}" for f in (statistics.median, min, max))
    verdict = ""
    if target is not None:
        met = "met" if judged(values) <= target else "MISSED"
        verdict = f"  {judged.__name__} <= {target:g}: {met}"
    print(f"{f'{name}, {unit}':<33}{len(values):>3}{figures}{verdict}", flush=True)


async def kill(controller, trials):
    async with Job(controller, "train", trials).training() as job:
        gaps = [await job.lose_and_regain(signal.SIGKILL) for _ in range(trials)]
    row("Gap after SIGKILL", [gap for gap, _ in gaps], "ms", 1e3, 55)
    row("Gap at a join", [gap for _, gap in gaps], "ms", 1e3, 45)
    row("Peak resident memory", job.values("resident"), "MB", 1e-6, 100, max)


async def freeze(controller, trials):
    async with Job(controller, "train", trials).training() as job:
        gaps = [(await job.lose_and_regain(signal.SIGSTOP))[0] for _ in range(trials)]
    row("Gap after SIGSTOP", gaps, "ms", 1e3, (Config.load().heartbeat_timeout + 0.3) * 1e3)


async def commit(controller, trials):
    job = await Job(controller, "commit", trials).run()
    if not all(job.values("exact")):
        sys.exit("A loop's state is not that of a serial run.")
    row("Commit against a plain loop", job.values("cost"), "%", 100, 2)


async def abort(controller, trials):
    job = await Job(controller, "abort", trials).run()
    row("abort() in a collective", job.values("seconds"), "ms", 1e3, 10, max)


async def idle(controller, _trials):
    job = await Job(controller, "idle").run()
    row("Idle worker", job.values("share"), "% of a core", 100, 1, max)


async def scratch(controller, _trials):
    job = await Job(controller, "scratch").run()
    added = defaultdict(list)
    for mebibytes, amount in zip(job.values("mebibytes"), job.values("added"), strict=True):
        added[mebibytes].append(amount)
    for mebibytes, amounts in added.items():
        row(f"Scratch for {mebibytes} MiB", amounts, "MiB", 2**-20)
    *_, large, largest = added
    growth = [b - a for a, b in zip(added[large], added[largest], strict=True)]
    row(f"Growth from {large} to {largest} MiB", growth, "MiB", 2**-20, 1, max)


MEASUREMENTS = {each.__name__: each for each in (kill, freeze, commit, abort, idle, scratch)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=MEASUREMENTS)
    options = parser.parse_args()
    if options.trials < 1:
        parser.error("--trials must be at least 1")
    if not shutil.which("etcd"):
        sys.exit("etcd is not installed: apt-get install etcd-server")
    with (
        tempfile.TemporaryDirectory() as folder,
        Etcd(folder) as etcd,
        ControllerProcess("--etcd", etcd.url) as controller,
    ):
        print(f"{HEADING}  target")
        for name in options.only:
            uvloop.run(MEASUREMENTS[name](controller.address, options.trials))


if __name__ == "__main__":
    main()
