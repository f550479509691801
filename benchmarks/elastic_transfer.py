"""How long a join and a checkpoint pause the members, with a model and Adam's moments on the host.

    python benchmarks/elastic_transfer.py [--only join checkpoint tensors]

Two members train in steps of about 0.5 s, and every process's first forward pass takes 3 s longer.
A pause is what the steps around the event take beyond usual steps of the same group. Beside a join
stands a broadcast of as many bytes, which does not hash them. `tensors` lets the state grow by
tensors of one size; its extra memory is the peak between two steps beyond what stays allocated.
It exits with status 1 if it misses a target.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from elastic_comm.torch import Elastic

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support.services import ControllerProcess
from support.workers import Job, tell, torch_preloaded

JOIN_SECONDS, CHECKPOINT_SECONDS, GROWTH = 0.25, 0.1, 1.5
# The state travels beside the first step, and is compared after that and after the second.
AFFECTED_STEPS, USUAL_STEPS = 3, 3
CHECKPOINT_STEPS = 6
TENSORS_TO_A_PARAMETER = 4  # With its two moments and Adam's count.


class Load(NamedTuple):
    parameters: int = 48
    elements: int = 1 << 20
    sleep: float = 0.25  # The gradients and the update take the rest of a step.
    cold: float = 3.0

    @property
    def nbytes(self):
        return 12 * self.parameters * self.elements


class Commit(NamedTuple):
    time: float
    index: int
    size: int
    extra_bytes: int


def resident(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def broadcast_seconds(comm, nbytes):
    data, times = torch.ones(nbytes, dtype=torch.uint8), []
    for _ in range(3):
        comm.barrier()
        start = time.perf_counter()
        comm.broadcast(data)
        comm.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def work(comm, load, saving, is_heard=True):
    """The comparison after a join raises unless the joiner has the members' bits."""
    torch.set_num_threads(2)
    model = torch.nn.ParameterList(torch.ones(load.elements) for _ in range(load.parameters))
    parameters, cold = list(model), load.cold
    optimizer = torch.optim.Adam(parameters, fused=True)
    elastic = Elastic(model, optimizer, comm=comm, **saving)
    Path("/proc/self/clear_refs").write_text("5")
    for step in elastic.steps(torch.ones(3), 3, max_steps=10**9):
        extra = resident("VmHWM") - resident("VmRSS")
        with step:
            for _ in step.batches():
                time.sleep(load.sleep + cold)
                step.backward(torch.stack([each.sum() for each in parameters]).mean())
                cold = 0
        if step.committed:
            optimizer.step()
            if is_heard:
                tell(Commit(time.monotonic(), step.index, comm.size, extra))
        Path("/proc/self/clear_refs").write_text("5")


def commits_from(worker, condition, count):
    """That many, from the one before the first for which `condition` holds."""
    commits = [worker.hear()]
    while not condition(commit := worker.hear()):
        commits = [commit]
    return [*commits, commit, *(worker.hear() for _ in range(count - 2))]


def gaps_of(commits):
    return [later.time - earlier.time for earlier, later in itertools.pairwise(commits)]


def joins(controller, load, trials, **settings):
    """For each trial the pause, a usual step and the extra memory."""
    rows = []
    with Job(controller, heartbeat_timeout=20, **settings) as job:
        witness, _ = (job.start(work, load, {}, each, size=2) for each in (True, False))
        commits_from(witness, lambda commit: commit.index >= 1, 2)
        for _ in range(trials):
            joiner = job.start(work, load, {})
            commits = commits_from(witness, lambda c: c.size == 3, 1 + AFFECTED_STEPS + USUAL_STEPS)
            gaps = gaps_of(commits)
            usual = statistics.median(gaps[AFFECTED_STEPS:])
            around = [*commits[1:3], joiner.hear(), joiner.hear()]
            pause = sum(gaps[:AFFECTED_STEPS]) - AFFECTED_STEPS * usual
            rows.append((pause, usual, max(each.extra_bytes for each in around)))
            joiner.kill()
            commits_from(witness, lambda commit: commit.size == 2, 2)
    return zip(*rows, strict=True)


def spread(values, unit, scale=1):
    low, middle, high = (scale * f(values) for f in (min, statistics.median, max))
    return f"{middle:.3g} {unit} ({low:.3g} to {high:.3g})"


def verdict(value, target):
    print(f"; <= {target}: {'met' if value <= target else 'MISSED'}", flush=True)
    return value <= target


def join(controller, options):
    load, met = Load(), True
    for transport in options.transports:
        pauses, steps, _ = joins(controller, load, options.trials, transports=transport)
        with Job(controller, transports=transport) as job:
            broadcast = max(job.run(2, broadcast_seconds, load.nbytes))
        print(
            f"{load.nbytes / 1e6:.0f} MB over {transport}: a step {spread(steps, 's')}, "
            f"a broadcast {broadcast:.3g} s, the pause at a join {spread(pauses, 's')}",
            end="",
        )
        met &= verdict(max(pauses), JOIN_SECONDS)
    return met


def checkpoint(controller, options):
    """A save is written beside the steps that follow it, so the longest of those counts."""
    with tempfile.TemporaryDirectory() as directory, Job(controller, heartbeat_timeout=20) as job:
        saving = {"checkpoint_dir": directory, "checkpoint_steps": CHECKPOINT_STEPS}
        saving["keep_checkpoints"] = 1
        witness, _ = (job.start(work, Load(), saving, each, size=2) for each in (True, False))
        count = CHECKPOINT_STEPS * (options.trials + 1)
        gaps = gaps_of([witness.hear() for _ in range(count)])
        if not list(Path(directory).glob("*.safetensors")):
            sys.exit("No checkpoint was saved.")
    usual, firsts = (
        statistics.median(gaps),
        range(CHECKPOINT_STEPS - 1, count - 1, CHECKPOINT_STEPS),
    )
    pauses = [max(gaps[first : first + CHECKPOINT_STEPS]) - usual for first in firsts]
    print(f"A step {usual:.3g} s, the pause for a checkpoint {spread(pauses, 's')}", end="")
    return verdict(max(pauses), CHECKPOINT_SECONDS)


def tensors(controller, options):
    costs = []
    for count in (1_000, 10_000, 100_000):
        load = Load(count // TENSORS_TO_A_PARAMETER, 2000, sleep=0, cold=0)
        pauses, steps, extras = joins(controller, load, options.trials)
        costs.append((statistics.median(pauses) / count, max(*extras, 1 << 20) / count))
        print(
            f"{count} tensors, {load.nbytes / 1e6:.0f} MB: a step {spread(steps, 's')}, the pause "
            f"at a join {spread(pauses, 's')}, extra memory {spread(extras, 'MB', 1e-6)}"
        )
    met = True
    for name, (*smaller, largest) in zip(("Time", "Memory"), zip(*costs, strict=True), strict=True):
        ratio = largest / max(smaller)
        print(f"{name} for a tensor, in the largest state over the smaller: {ratio:.2f}", end="")
        met &= verdict(ratio, GROWTH)
    return met


def main():
    parts = {part.__name__: part for part in (join, checkpoint, tensors)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--trials", type=int, default=3)
    parser.add_argument("--transports", nargs="+", default=["shm", "tcp"])
    options = parser.parse_args()
    # Idle threads that spin would make steps vary by more than the pauses, where cores are few.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    with ControllerProcess("--heartbeat-timeout", 20) as controller, torch_preloaded():
        met = [parts[name](controller.address, options) for name in options.only]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
