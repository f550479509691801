"""How fast a model and its Adam moments reach a joiner, and at what cost in memory.

The time is the holder's whole pause between two steps, so it includes the admission and the hash.
Each joiner is a new process, and the same two then broadcast one tensor of that size, which both
have in memory already. Extra memory is the peak beyond what a process holds after the transfer.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch

from elastic_comm.torch import Elastic

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support.services import ControllerProcess
from support.workers import Job, hear, tell, until

WIDTH = 2048
BROADCASTS = 3
TARGET = 0.7


def resident(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def broadcast_seconds(comm, nbytes):
    data, times = torch.ones(nbytes, dtype=torch.uint8), []
    for _ in range(BROADCASTS):
        comm.barrier()
        start = time.perf_counter()
        comm.broadcast(data)
        comm.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def work(comm, layers):
    torch.set_num_threads(1)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    nbytes = 3 * sum(parameter.nbytes for parameter in model.parameters())
    reset_peak()
    paused = time.perf_counter()
    for step in Elastic(model, optimizer, comm=comm).steps(torch.ones(1, WIDTH), 1, epochs=10**9):
        seconds, extra = time.perf_counter() - paused, resident("VmHWM") - resident("VmRSS")
        with step:
            if comm.size == 2:
                moments = sum(state["exp_avg"].sum() for state in optimizer.state.values())
                tell((nbytes, seconds, broadcast_seconds(comm, nbytes), extra, moments.item()))
                hear()
            for x in step.batches():
                model(x).sum().backward()
            if step.index and comm.size == 1:
                until(comm._worker.voting.joiners_wait, "a joiner")
        if step.committed and not step.index:
            optimizer.step()
            tell()
        model.zero_grad()
        reset_peak()
        paused = time.perf_counter()


def spread(values, scale=1):
    low, middle, high = (scale * f(values) for f in (min, statistics.median, max))
    return f"{middle:.2f} ({low:.2f} to {high:.2f})"


def measure(controller, transport, options):
    layers, trials = max(round(options.gigabytes * 1e9 / (12 * WIDTH**2)), 1), []
    with Job(controller, transports=transport, heartbeat_timeout=20) as job:
        holder = job.start(work, layers, size=1)
        holder.hear()
        for _ in range(options.trials):
            joiner = job.start(work, layers, local_rank=1)
            nbytes, seconds, broadcast, extra, moments = holder.hear()
            *_, joiners_extra, joiners_moments = joiner.hear()
            if not moments or moments != joiners_moments:
                sys.exit("The joiner's state is not the holder's.")
            trials.append((nbytes / seconds, nbytes / broadcast, max(extra, joiners_extra)))
            joiner.kill()
            holder.tell()
    ours, broadcasts, extras = zip(*trials, strict=True)
    ratios = [a / b for a, b in zip(ours, broadcasts, strict=True)]
    verdict = "met" if statistics.median(ratios) >= TARGET else "MISSED"
    print(
        f"| {transport}, {nbytes / 1e9:.2f} GB | {spread(ours, 1e-9)} | {spread(broadcasts, 1e-9)} "
        f"| {spread(ratios)} | {max(extras) / 1e6:.0f} | {verdict} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--transports", nargs="+", default=["shm", "tcp"])
    options = parser.parse_args()
    torch.multiprocessing.set_forkserver_preload(
        ["torch._dynamo", "elastic_comm.torch.elastic.trainer"]
    )
    print(f"| State | Join, GB/s | Broadcast, GB/s | Ratio | Extra memory, MB | >= {TARGET} |")
    with ControllerProcess() as controller:
        for transport in options.transports:
            measure(controller.address, transport, options)


if __name__ == "__main__":
    main()
