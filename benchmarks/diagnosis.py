"""Measures how soon slow ranks and links are named, whether healthy ones ever are, and the cost.

`link` makes network namespaces, so it needs root or `unshare -r`.
"""

import argparse
import contextlib
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from elastic_comm.proto import telemetry_pb2 as tpb

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support.hosts import SWITCH_IPV4, Cluster, on
from support.services import ControllerProcess, http_get
from support.watched import compute, make_dials, scrape, seen, spin, train, values
from support.workers import Job, results, tell, until

STEP_SECONDS = 0.02
POLL_SECONDS = 0.02
STEPS_MAX = 300
ALARMS = ("straggler", "slow_link", "stall")
HEALTHY = {
    "shm": (2, spin, 256 << 10, "shm"),
    "oversubscribed": (4, spin, 256 << 10, "shm"),
    "tcp": (4, time.sleep, 1 << 20, "tcp"),
    "arithmetic": (2, compute, 256 << 10, "shm"),
}


def spread(figures, form):
    low, middle, high = min(figures), statistics.median(figures), max(figures)
    return f"median {middle:{form}}, from {low:{form}} to {high:{form}} (n = {len(figures)})"


@contextlib.contextmanager
def watched_job(*arguments, address=None):
    controller = ControllerProcess("--metrics-port", 0, *arguments)
    controller.address = address or controller.address
    with controller, Job(controller.address) as job, tempfile.NamedTemporaryFile() as file:
        dials = make_dials(file.name)
        yield controller, job, dials
        if dials["steps"].any() and not dials["stop"].any():
            dials["stop"] = True
            results(job.workers)


def pass_steps(dials, count):
    goal = dials["steps"][0] + count
    until(lambda: dials["steps"][0] >= goal, f"{count} steps", seconds=600)


def steps_until(condition, dials):
    """None if it takes too many. The count includes the time that asking takes."""
    first = dials["steps"][0]
    while not condition():
        if dials["steps"][0] - first > STEPS_MAX:
            return None
        time.sleep(POLL_SECONDS)
    return int(dials["steps"][0] - first)


def stragglers(controller):
    flags = values(scrape(controller.metrics_address), "straggler", "rank")
    return {int(rank) for rank, flag in flags.items() if flag}


def straggler(options):
    for size, work, what in ((4, time.sleep, "sleep"), (2, spin, "spin")):
        with watched_job() as (controller, job, dials):
            job.start_all(size, train, dials.filename, STEP_SECONDS, 256 << 10, work)
            counts, wrong = [], 0
            for trial in range(options.trials):
                pass_steps(dials, random.randrange(10, 20))
                dials["factor"][trial % size] = 1.2
                counts.append(steps_until(lambda: stragglers(controller), dials) or STEPS_MAX)
                wrong += stragglers(controller) != {trial % size}
                dials["factor"] = 1
                steps_until(lambda: not stragglers(controller), dials)
        print(f"{size} ranks that {what}, one 20% slower: steps until it is named (target 50):")
        print(f"  {spread(counts, '.0f')}; {wrong} with a wrong name or none")


def link(options):
    def slow_links():
        samples = scrape(controller.metrics_address)
        links = (each.labels for each in samples if "slow_link" in each.name)
        return {(each["source_host"], each["host"]) for each in links}

    with (
        Cluster() as cluster,
        cluster.switch.entered(),
        watched_job("--insecure", address=f"{SWITCH_IPV4}:0") as (controller, job, dials),
    ):
        for host in [cluster.add_host() for _ in range(4)]:
            work = train, dials.filename, STEP_SECONDS, 1 << 20
            job.start(on, host.path, *work, init=False, size=4, transports="tcp", host=host.name)
        counts, wrong = [], 0
        for trial in range(options.trials):
            pass_steps(dials, random.randrange(10, 20))
            host, inwards = cluster.hosts[trial // 2 % 4], trial % 2
            owner, device = (cluster.switch, host.name) if inwards else (host, "eth0")
            owner.run(f"tc qdisc add dev {device} root tbf rate 500mbit burst 64kb latency 50ms")
            counts.append(steps_until(slow_links, dials) or STEPS_MAX)
            ends = {ends[inwards] for ends in slow_links()}
            wrong += ends != {host.name} or bool(stragglers(controller))
            owner.run(f"tc qdisc del dev {device} root")
            steps_until(lambda: not slow_links(), dials)
    print("4 hosts, one port held to 500 Mbit/s, out or in: steps until a link is named:")
    print(f"  {spread(counts, '.0f')}; {wrong} with a wrong link, none, or a straggler")


def healthy(options):
    for size, work, nbytes, transport in (HEALTHY[name] for name in options.cases):
        with watched_job() as (controller, job, dials):
            arguments = dials.filename, options.step_ms / 1e3, nbytes, work
            workers = job.start_all(size, train, *arguments, transports=transport)
            pass_steps(dials, options.steps)
            summary = seen(controller, job.name)
            dials["stop"] = True
            times = np.array([each[1] for each in results(workers)])
        alarms = [each["detail"] for each in summary["events"] if each["kind"] in ALARMS]
        step_ms = 1e3 * summary["members"][0]["step_seconds"]
        print(f"{size} ranks that {work.__name__}, {transport}, steps of {step_ms:.1f} ms:")
        print(f"  {len(alarms)} alarms in {options.steps} steps (target 0)", *alarms, sep="\n  ")
        # A virtual core may really be slower than its neighbour for a while.
        stretches = np.median(times[:, : times.shape[1] // 50 * 50].reshape(size, -1, 50), axis=2)
        worst = (stretches.max(axis=0) / np.quantile(stretches, 0.5, axis=0, method="lower")).max()
        print(f"  by its own stopwatch, a rank was up to {worst - 1:.0%} slower over 50 steps")


def time_calls(comm, rounds):
    recorder, x, pairs = comm._worker.agent.engine.recorder, np.zeros(2, np.float32), []
    for _ in range(rounds):
        times = {}
        for recorder.enabled in (False, True):
            comm.barrier()
            began = time.perf_counter()
            for _ in range(2000):
                comm.all_reduce(x)
            times[recorder.enabled] = (time.perf_counter() - began) / 2000
        pairs.append((times[False], times[True]))
    return pairs


class Nothing:
    def __getattr__(self, name):
        return lambda *_: None


def time_steps(comm, rounds, block=50):
    """Blocks of steps with all measuring and reporting, and a scrape, between blocks without."""
    agent, gradient, marks = comm._worker.agent, np.zeros(1 << 16, np.float32), []
    metrics, address = agent.metrics, agent.lifecycle.member.metrics_address
    meter, histogram, reporter = metrics.meter, metrics.step_seconds, metrics.reporter
    for step in comm.steps((2 * rounds + 1) * block):
        if step.index % block == 0:
            marks.append((time.perf_counter(), time.process_time()))
            on = agent.engine.recorder.enabled = step.index // block % 2 == 1
            metrics.meter, metrics.step_seconds = (
                (meter, histogram) if on else (Nothing(), Nothing())
            )
            vars(reporter).pop("_sample", None)
            if on:
                meter.restart(comm._worker.group)
                if comm.rank == 0:
                    tell(address)
            else:
                reporter._sample = lambda *_: tpb.Sample()
        with step:
            time.sleep(STEP_SECONDS)
            comm.all_reduce(gradient)
        assert step.committed
    blocks = np.diff(marks, axis=0) / block
    return (blocks[1::2] - blocks[0::2]).tolist()


def cost(options):
    with watched_job() as (controller, job, _):
        for size in (1, 2):
            with Job(controller.address) as calls:
                pairs = calls.run(size, time_calls, 200)[0]
            off, extra = [a * 1e6 for a, _ in pairs], sorted((b - a) * 1e6 for a, b in pairs)
            low, middle, high = statistics.quantiles(extra)
            print(f"8-byte all-reduce on {size} ranks, {statistics.median(off):.2f} us unrecorded:")
            print(
                f"  recording adds {middle:.3f} us, quartiles {low:.3f} and {high:.3f} (target 0.3)"
            )
        workers = job.start_all(1, time_steps, 2 * options.trials)  # Waits would add noise.
        for _ in range(2 * options.trials):
            http_get(f"http://{workers[0].hear()}/metrics")
        wall, cpu = zip(*results(workers)[0], strict=True)
    print("20 ms step, with a scrape every second; extra cost in % of the step (target 1):")
    print(f"  wall time: {spread([100 * each / STEP_SECONDS for each in wall], '.2f')}")
    print(
        f"  CPU time of all threads: {spread([100 * each / STEP_SECONDS for each in cpu], '.2f')}"
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (straggler, link, healthy, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="default: all")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10_000, help="of healthy")
    parser.add_argument("--step-ms", type=float, default=5, help="of healthy")
    parser.add_argument("--cases", nargs="+", choices=HEALTHY, default=HEALTHY, help="of healthy")
    chosen = parser.parse_args()
    for name in [chosen.part] if chosen.part else parts:
        parts[name](chosen)
