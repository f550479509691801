"""What a call costs its caller: 8 bytes on the host, and the time to queue one on the GPU.

    python benchmarks/call_overhead.py [--device cuda] [--against OTHER_SITE_PACKAGES]

Two workers time batches of calls. With `--against`, jobs of this installation and of the one in
that folder take turns, which shows whether a change has slowed the path of a call.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict

BATCHES = 60
CALLS = {"cpu": 500, "cuda": 100}  # In a batch. On the GPU, too few to fill a stream's queue.


def work(device):
    import numpy as np

    import elastic_comm as ec

    library = np
    if device == "cuda":
        import cupy as library

    with ec.init(device=0 if device == "cuda" else None) as comm:
        x = library.zeros(2, np.float32)
        cases = {
            "fast path": lambda: comm.all_reduce(x),
            "slow path": lambda: comm.all_reduce(x, timeout=60),
            "not blocking": lambda: comm.all_reduce(x, blocking=False),
        }
        times = defaultdict(list)
        for _ in range(BATCHES):
            for name, call in cases.items():
                comm.barrier()
                began = time.perf_counter()
                for _ in range(CALLS[device]):
                    last = call()
                times[name].append(1e6 * (time.perf_counter() - began) / CALLS[device])
                if isinstance(last, ec.Work):
                    last.wait()
                float(x[0])  # Waits for the stream.
        if comm.rank == 0:
            print("TIMES", json.dumps({k: statistics.median(v) for k, v in times.items()}))


def run_job(device, site):
    command = [sys.executable, "-P", "-m", "elastic_comm", "run", "-n", "2", __file__]
    paths = os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))
    output = subprocess.check_output(
        [*command, "--work", "--device", device],
        env={**os.environ, "PYTHONPATH": paths},
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )
    return json.loads(output.partition("TIMES ")[2].partition("\n")[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=CALLS, default="cpu")
    parser.add_argument("--against", metavar="FOLDER")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--work", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.device)
    sides = {"this": None} | ({"other": options.against} if options.against else {})
    times = defaultdict(list)
    for turn in range(options.rounds):
        for side in list(sides)[:: -1 if turn % 2 else 1]:
            for case, microseconds in run_job(options.device, sides[side]).items():
                times[case, side].append(microseconds)
    for (case, side), each in sorted(times.items()):
        print(
            f"{case}, {side}: {statistics.median(each):.2f} us ({min(each):.2f} to {max(each):.2f})"
        )


if __name__ == "__main__":
    main()
