"""How all-reduce's time and memory grow with the message, and with many ranks on few cores.

python benchmarks/scaling.py
"""

import os
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil

import elastic_comm as ec

MIB = 1 << 20
ROUNDS = 7
SCRATCH_MIB_MAX = 64
# Ranks, transport, and the sizes in bytes.
RUNS = [
    (2, "shm", [128 * MIB, 416 * MIB, 1331 * MIB]),
    (2, "tcp", [128 * MIB, 416 * MIB, 1331 * MIB]),
    (32, "shm", [8, 64 << 10, 16 * MIB]),
]


def own_share_of_memory():
    """Counts a page that several ranks map once among them."""
    return psutil.Process().memory_full_info().pss


def measure(comm, sizes):
    """Yields, for each size in each round, the slowest rank's seconds and the mean scratch."""
    memory = np.ones(max(sizes) // 4, np.float32)
    comm.barrier()
    before = own_share_of_memory()
    for _ in range(ROUNDS):
        for size in sizes:
            x = memory[: size // 4]
            x[:] = comm.rank
            comm.barrier()
            began = time.perf_counter()
            comm.all_reduce(x)
            seconds = np.array([time.perf_counter() - began])
            comm.all_reduce(seconds, op="max")
            if not x.min() == x.max() == sum(range(comm.size)):
                raise SystemExit(f"wrong sum at {size} bytes")
            scratch = comm.all_reduce(np.array([float(own_share_of_memory() - before)]), op="avg")
            yield size, seconds[0], scratch[0]


def work(sizes):
    with ec.init(config={"connect_timeout": 60}) as comm:
        samples = list(measure(comm, sizes))
        for size in sizes if comm.rank == 0 else ():
            times = [seconds * 1e3 for each, seconds, _ in samples if each == size]
            # The first round meets the sizes in rising order, and so shows what each adds.
            first = next(scratch for each, _, scratch in samples if each == size) / MIB
            most = max(scratch for *_, scratch in samples) / MIB
            median = statistics.median(times)
            print(
                f"{size / MIB:10.4g} MiB {median:9.2f} ms ({min(times):.2f} to {max(times):.2f})"
                f"{size / median / 1e6:8.2f} GB/s; scratch {first:.1f} MiB a rank, "
                f"at most {most:.1f} (target {SCRATCH_MIB_MAX})"
            )


def main():
    for ranks, transport, sizes in RUNS:
        print(f"{ranks} ranks, {transport}", flush=True)
        command = [sys.executable, "-P", "-m", "elastic_comm", "run", "-n", str(ranks)]
        command += ["--max-restarts", "0", __file__, *map(str, sizes)]
        # Starting many ranks on few cores starves the controller's pings.
        settings = {"ELASTIC_COMM_TRANSPORTS": transport, "ELASTIC_COMM_HEARTBEAT_TIMEOUT": "20"}
        ended = subprocess.run(
            command, env=os.environ | settings, stderr=subprocess.PIPE, text=True
        )
        if ended.returncode:
            raise SystemExit(ended.stderr)


if __name__ == "__main__":
    work([int(size) for size in sys.argv[1:]]) if sys.argv[1:] else main()
