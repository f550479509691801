"""Measures what faults of the control plane cost a running job.

    python benchmarks/controller_failover.py [--trials 5]

Three workers, two controllers and three etcd members, all with default settings. A step waits 20 ms
and makes one all-reduce. Each trial counts the longest time between two committed steps on any
survivor, which includes a step, and the steps that were discarded.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from controller_machine import spread

from elastic_comm.proto import control_pb2 as pb

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support.control_plane import ControlPlane
from support.workers import Job, hear, heard, results, tell, until

STEP_SECONDS = 0.02


def train(comm):
    commits, discarded, awaited = [], 0, None
    for step in comm.steps(10**9):
        awaited = hear() if heard() else awaited
        with step:
            time.sleep(STEP_SECONDS)
            assert comm.all_reduce(np.ones(1000))[0] == comm.size
            if awaited == "stop":
                step.stop()
        if not step.committed:
            discarded += 1
            continue
        commits.append(time.monotonic())
        if awaited == comm.size:
            awaited = tell()
    return max(later - earlier for earlier, later in itertools.pairwise(commits)), discarded


def nothing(plane, workers, settle):
    time.sleep(2)


def kill_leader(plane, workers, settle):
    plane.roles()[0].kill()


def kill_leader_and_worker(plane, workers, settle):
    plane.roles()[0].process.kill()
    workers.pop().kill()


def freeze_leader_and_kill_worker(plane, workers, settle):
    plane.roles()[0].freeze()
    workers.pop().kill()


def kill_leader_and_freeze_worker(plane, workers, settle):
    plane.roles()[0].process.kill()
    workers.pop().freeze()


def rolling_restart(plane, workers, settle):
    for service in (*plane.etcd, *plane.roles()):
        service.stop()
        service.start()
        settle()


FAULTS = {
    "None": (nothing, "shm"),
    "Leader killed": (kill_leader, "shm"),
    "Rolling restart of both tiers": (rolling_restart, "shm"),
    "Leader and a worker killed, shared memory": (kill_leader_and_worker, "shm"),
    "Leader and a worker killed, TCP": (kill_leader_and_worker, "tcp"),
    "Leader killed, a worker frozen": (kill_leader_and_freeze_worker, "tcp"),
    "Leader frozen, a worker killed": (freeze_leader_and_kill_worker, "tcp"),
}


def trial(plane, fault, transport):
    with Job(plane.address, transports=transport) as job:
        workers = job.start_all(3, train)

        def attached():
            states = [each.state for each in plane.status(job.name).members]
            return states == [pb.MemberStatus.ACTIVE] * len(workers)

        def settle():
            workers[0].tell(len(workers))
            workers[0].hear()
            for controller in plane.controllers:
                controller.thaw()
            until(attached)

        settle()
        time.sleep(random.uniform(0, 0.5))  # Any phase of the lease.
        fault(plane, workers, settle)
        settle()
        workers[0].tell("stop")
        gaps, discarded = zip(*results(workers), strict=True)
    plane.heal()
    return max(gaps), max(discarded)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--only", default="", help="the faults whose names contain this")
    options = parser.parse_args()
    outcomes = {name: [] for name in FAULTS if options.only in name}
    with tempfile.TemporaryDirectory() as directory, ControlPlane(directory) as plane:
        for _, name in itertools.product(range(options.trials), outcomes):
            outcomes[name].append(trial(plane, *FAULTS[name]))
    print("| Fault | Longest gap, ms | Most steps discarded |\n|---|---|---|")
    for name, trials in outcomes.items():
        gaps, discarded = zip(*trials, strict=True)
        print(f"| {name} | {spread(gaps)} | {max(discarded)} |")


if __name__ == "__main__":
    main()
