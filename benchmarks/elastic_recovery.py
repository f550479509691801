"""What a kill costs a loop under `Elastic`: the gap beside torchft's, and the goodput.

gap: Three workers. A step waits 20 ms, as for a GPU, and has 1 MB of gradients. A random worker is
killed at a random moment, and no launcher reports it. The gap is the longest time between two
committed steps on a survivor. The libraries take turns, torchft once for each of --timeouts.

goodput: Three workers under the launcher, one of which is killed every 5 s and replaced by a new
process. One that is never killed measures. `wait` has twelve micro-batches that each wait 10 ms;
`gpt` computes the example's model.

torchft listens on all interfaces, so this script moves itself into a network namespace that has
only loopback. recovery_torchft.py says how to make the environment for --torchft.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import select
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import uvloop
from recovery import HEADING, SETTLE_STEPS, WORKERS, ControllerProcess, Etcd, Job, row

WORKER_SCRIPT = str(Path(__file__).with_name("elastic_recovery_worker.py"))
LIGHTHOUSE = "127.0.0.1:29510"
KILL_SECONDS = 5
SETTLE_SECONDS_MAX = 20


class Forks:
    """Workers that fork from one process, which saves each replacement the import of torch."""

    def __init__(self, python, role):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._parent = subprocess.Popen([python, WORKER_SCRIPT, role], **pipes)
        self._unread = b""
        self.records = defaultdict(list)
        self.pids = []
        self._parent.stdout.readline()

    def read(self, seconds):
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.05))  # Waking for each line would take a core from the workers.
            if select.select([self._parent.stdout], [], [], 0)[0]:
                *lines, self._unread = (self._unread + self._parent.stdout.read(1 << 16)).split(
                    b"\n"
                )
                for record in map(json.loads, lines):
                    if "time" in record:
                        self.records[record["pid"]].append(record)
                    else:
                        self.pids.append(record["pid"])

    def start(self, settings):
        count = len(self.pids)
        self._parent.stdin.write(json.dumps(settings).encode() + b"\n")
        while len(self.pids) == count:
            self.read(0.01)

    def kill(self, pid):
        self.pids.remove(pid)
        os.kill(pid, signal.SIGKILL)

    def settle(self):
        """Waits until all have done a few steps together."""
        since = time.monotonic()

        def has_settled(pid):
            latest = self.records[pid][-SETTLE_STEPS:]
            together = [r["time"] > since and r["size"] == len(self.pids) for r in latest]
            return sum(together) == SETTLE_STEPS

        while not all(map(has_settled, self.pids)):
            if time.monotonic() > since + SETTLE_SECONDS_MAX:
                raise TimeoutError
            self.read(0.05)

    def gaps(self, trials, settings):
        try:
            for _ in range(trials):
                while len(self.pids) < WORKERS:
                    self.start(settings)
                self.settle()
                self.read(random.uniform(0, 0.1))
                start = time.monotonic()
                self.kill(random.choice(self.pids))
                self.settle()
                yield max(
                    later["time"] - earlier["time"]
                    for pid in self.pids
                    for earlier, later in itertools.pairwise(self.records[pid])
                    if later["time"] > start
                )
        finally:
            for pid in list(self.pids):
                with contextlib.suppress(ProcessLookupError):
                    self.kill(pid)

    def close(self):
        self._parent.stdin.close()
        self._parent.wait()


@contextlib.contextmanager
def lighthouse(venv, timeout):
    limit = str(round(timeout * 1e3))
    command = [venv / "bin/torchft_lighthouse", "--bind", LIGHTHOUSE, "--min_replicas", "1"]
    command += ["--heartbeat_timeout_ms", limit, "--join_timeout_ms", limit]
    with subprocess.Popen(
        [*command, "--quorum_tick_ms", "5"], stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield
        finally:
            process.kill()


def gap(controller, options):
    os.environ["TORCHFT_LIGHTHOUSE"] = f"http://{LIGHTHOUSE}"
    ours, theirs, stalled = [], defaultdict(list), set()
    with contextlib.ExitStack() as stack:
        elastic = stack.enter_context(contextlib.closing(Forks(sys.executable, "elastic")))
        if venv := options.torchft:
            torchft = stack.enter_context(contextlib.closing(Forks(venv / "bin/python", "torchft")))
        for number in range(options.rounds):
            settings = {"controller": controller, "job": f"gap-{number}", "size": WORKERS}
            ours += elastic.gaps(options.trials, settings)
            for timeout in sorted(set(options.timeouts) - stalled) if venv else ():
                with lighthouse(venv, timeout):
                    try:
                        theirs[timeout] += torchft.gaps(options.trials, {"timeout": timeout})
                    except TimeoutError:
                        stalled.add(timeout)
    for timeout, gaps in sorted(theirs.items()):
        if timeout in stalled:
            print(f"torchft, {timeout} s timeouts: no steady group in {SETTLE_SECONDS_MAX} s")
        else:
            row(f"torchft, {timeout} s timeouts", gaps, "ms", 1e3)
    medians = [statistics.median(gaps) for key, gaps in theirs.items() if key not in stalled]
    row("Elastic", ours, "ms", 1e3, min(medians) * 1e3 / 2 if medians else None)


async def goodput(controller, work, seconds):
    job = Job(controller, "train", 10**6, (sys.executable, WORKER_SCRIPT, work))
    async with job.running():
        await job.settle(WORKERS, since=0)
        witness, marks, kills = job.workers[-1], [time.monotonic()], 0
        await asyncio.sleep(seconds / 4)
        marks.append(time.monotonic())
        for _ in range(round(seconds / KILL_SECONDS)):
            # The oldest, so that each kill hits a member, and often rank 0.
            members = [w for w in job.workers if w is not witness and job.records[w]]
            if members:
                victim = min(members, key=lambda worker: job.records[worker][0]["time"])
                os.kill(victim.pid, signal.SIGKILL)
                kills += 1
            await asyncio.sleep(KILL_SECONDS)
        marks.append(time.monotonic())
        await job.settle(WORKERS, since=marks[-1])
        marks.append(time.monotonic())
        await asyncio.sleep(seconds / 4)
        marks.append(time.monotonic())
        witness.send_signal(signal.SIGUSR1)

    def steps_in(start, end):
        return [record for record in job.records[witness] if start < record["time"] <= end]

    before, during, _, after = (steps_in(*window) for window in itertools.pairwise(marks))
    rate, *calm = (
        (len(steps) - 1) / (steps[-1]["time"] - steps[0]["time"])
        for steps in (during, before, after)
    )
    wall = during[-1]["time"] - during[0]["time"]
    share = sum(record["seconds"] for record in during[1:]) / wall
    print(
        f"Goodput, {work}: {kills} kills in {wall:.0f} s; {share:.1%} of the time in steps that "
        f"commit, >= 95%: {'met' if share >= 0.95 else 'MISSED'}; {rate:.1f} steps/s on "
        f"{statistics.mean(record['size'] for record in during):.2f} workers, against "
        f"{calm[0]:.1f} before and {calm[1]:.1f} after on {WORKERS}"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = ("gap", "wait", "gpt")
    parser.add_argument("--torchft", type=Path, help="the environment that has torchft")
    parser.add_argument("--timeouts", type=float, nargs="+", default=[0.03, 0.05, 0.1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=7, help="kills in each turn")
    parser.add_argument("--seconds", type=float, default=60, help="of kills, for the goodput")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    if options.torchft and not (options.torchft / "bin/torchft_lighthouse").exists():
        parser.error(f"torchft is not installed in {options.torchft}")
    if options.torchft and socket.if_nameindex() != [(1, "lo")]:
        script = 'hostname localhost && ip link set lo up && exec "$@"'
        unshare = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c", script, "sh"]
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv])
    for part in options.only:
        with (
            tempfile.TemporaryDirectory() as folder,
            Etcd(folder) as etcd,
            ControllerProcess("--etcd", etcd.url) as controller,
        ):
            if part == "gap":
                print(f"{HEADING}  target")
                gap(controller.address, options)
            else:
                uvloop.run(goodput(controller.address, part, options.seconds))


if __name__ == "__main__":
    main()
