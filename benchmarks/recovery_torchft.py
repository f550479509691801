"""Measures torchft by the method of recovery.py.

torchft needs an environment of its own, and listens on all interfaces, so this script moves itself
into a network namespace that has only loopback.

    python3 -m venv .venv-torchft
    .venv-torchft/bin/pip install torch==2.13.0 torchft==0.2.0 opentelemetry-sdk==1.39.1 numpy
    .venv/bin/python benchmarks/recovery_torchft.py .venv-torchft --timeout 0.1
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import uvloop
from recovery import HEADING, WORKERS, Job, row

LIGHTHOUSE = "127.0.0.1:29510"
DEFAULT_TIMEOUT_SECONDS = 60
WORKER_SCRIPT = Path(__file__).with_name("recovery_torchft_worker.py")


async def measure(options):
    timeout = options.timeout or DEFAULT_TIMEOUT_SECONDS
    script = [str(options.venv / "bin/python"), str(WORKER_SCRIPT), str(timeout)]
    print(HEADING)
    for name, number in (("kill", signal.SIGKILL), ("freeze", signal.SIGSTOP)):
        if name not in options.only:
            continue
        job = Job(None, "train", 2 * options.trials, script)
        async with job.running() as running:
            await job.settle(WORKERS, since=0)
            gaps = [await job.lose_and_regain(number) for _ in range(options.trials)]
            running.cancel()
        row(f"Gap after {number.name}", [gap for gap, _ in gaps], "ms", 1e3)
        if name == "kill":
            row("Gap at a join", [gap for _, gap in gaps], "ms", 1e3)
    if "commit" in options.only:
        job = await Job(None, "commit", options.trials, script).run()
        row("Commit against a plain loop", job.values("cost"), "%", 100)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    measurements = ("kill", "freeze", "commit")
    parser.add_argument("venv", type=Path, help="the environment that has torchft")
    parser.add_argument("--timeout", type=float, help="for heartbeats, joins and Gloo, in seconds")
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--only", nargs="+", choices=measurements, default=measurements)
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    program = options.venv / "bin/torchft_lighthouse"
    if not program.exists():
        parser.error(f"torchft is not installed in {options.venv}")
    if not options.in_namespace:
        unshare = ["unshare", "--map-root-user", "--net", "--uts"]
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv, "--in-namespace"])
    if socket.if_nameindex() != [(1, "lo")]:
        parser.error("--in-namespace is not for use by hand")
    socket.sethostname("localhost")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)

    command = [program, "--bind", LIGHTHOUSE, "--min_replicas", "1"]
    if options.timeout:
        limit = str(round(options.timeout * 1e3))
        command += ["--heartbeat_timeout_ms", limit, "--join_timeout_ms", limit]
        command += ["--quorum_tick_ms", "10"]
    os.environ.update(TORCHFT_LIGHTHOUSE=f"http://{LIGHTHOUSE}")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as lighthouse:
        try:
            uvloop.run(measure(options))
        finally:
            lighthouse.kill()


if __name__ == "__main__":
    main()
