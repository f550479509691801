"""All-reduce between hosts whose links carry 1 Gbit/s. Needs root, for network namespaces.

python benchmarks/shaped_links.py
"""

import contextlib
import statistics
import sys
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.hosts import SWITCH_IPV4, Cluster, on
from support.services import ControllerProcess
from support.workers import Job, results

MEGABITS, BYTES, ROUNDS = 1000, 64 << 20, 5
SHARE_MIN = 0.9
RANKS_ON_HOSTS = [(1, 1), (1, 1, 1, 1), (2, 2)]


def time_sums(comm):
    x, times = np.empty(BYTES // 4, np.float32), []
    for _ in range(ROUNDS):
        x[:] = comm.rank
        comm.barrier()
        began = time.perf_counter()
        comm.all_reduce(x)
        times.append(time.perf_counter() - began)
        assert (x == sum(range(comm.size))).all()
    return comm.all_reduce(np.array(times), op="max")


def measure(cluster, controller, ranks):
    hosts = [cluster.add_host(megabits=MEGABITS) for _ in ranks]
    with Job(controller.address, size=sum(ranks)) as job:
        workers = [
            job.start(on, host.path, time_sums, init=False, host=host.name)
            for host, count in zip(hosts, ranks, strict=True)
            for _ in range(count)
        ]
        times = results(workers)[0]
    # Bus bandwidth with hosts for ranks, since only what passes between them is limited.
    least = 2 * (len(hosts) - 1) / len(hosts) * BYTES
    shares = least * 8 / times / (MEGABITS * 1e6)
    sent = max(host.sent_bytes() for host in hosts) / ROUNDS / least
    median = statistics.median(shares)
    print(
        f"{' + '.join(map(str, ranks)):14} {statistics.median(times) * 1e3:4.0f} ms, "
        f"{median:.1%} of the link ({min(shares):.1%} to {max(shares):.1%}; at least "
        f"{SHARE_MIN:.0%}: {'met' if median >= SHARE_MIN else 'MISSED'}), "
        f"{sent:.3f} times the least bytes"
    )


if __name__ == "__main__":
    with Cluster() as cluster, contextlib.ExitStack() as stack:
        controller = ControllerProcess("--insecure")
        controller.address = f"{SWITCH_IPV4}:0"
        with cluster.switch.entered():
            stack.enter_context(controller)
        for ranks in RANKS_ON_HOSTS:
            measure(cluster, controller, ranks)
