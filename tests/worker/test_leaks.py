"""Descriptors, threads, memory, files, keys and metric series return to their baseline."""

import gc
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from integer_training import reach, train
from support.services import ControllerProcess, Etcd
from support.watched import scrape
from support.workers import PATIENT, Job, tell, until

import elastic_comm as ec

LARGE = 1 << 20


def check_sum(comm, length=5):
    assert (comm.all_reduce(np.full(length, comm.rank)) == sum(range(comm.size))).all()


def resources():
    process = psutil.Process()
    shared = [m for m in process.memory_maps(grouped=False) if "elastic-comm" in m.path]
    return process.num_fds(), process.num_threads(), len(shared), process.memory_info().rss >> 20


def many_generations(comm):
    for generation in range(200):
        if generation == 20:
            before = resources()
        comm.all_reduce(comm.empty(1 << 16, np.int8), blocking=False)
        if generation % 2:
            comm.revoke()
        comm.shrink()
    check_sum(comm)
    return before, resources()


@pytest.mark.unsanitized
def test_200_generations_leak_nothing(plain_job, transport):
    for before, after in plain_job.run(3, many_generations, transports=transport):
        assert after[0] <= before[0] + 2 and after[1] <= before[1] + 1
        assert after[2] <= before[2] + 6 and after[3] <= before[3] + 6


def many_communicators():
    def settled():
        gc.collect()
        descriptors, threads, mappings, _ = resources()
        return mappings == 0 and (descriptors, threads)

    for attempt in range(12):
        with ec.init(job=f"{os.environ['ELASTIC_COMM_JOB']}-{attempt}") as comm:
            check_sum(comm, LARGE)
        del comm
        if attempt == 1:
            before = until(settled)

    def is_back():
        return (after := settled()) and after[0] <= before[0] + 2 and after[1] <= before[1] + 2

    # gRPC closes its sockets in the background, so they may outlast the mappings.
    until(is_back, f"about {before} descriptors and threads")


def test_closed_communicators_leak_nothing(plain_job):
    plain_job.run(2, many_communicators, init=False)


def train_in(folder):
    os.chdir(folder)
    os.environ |= dict.fromkeys(
        ("HOME", "TMPDIR", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"), str(folder)
    )
    tell()
    with ec.init() as comm:
        kept = comm.all_reduce(comm.empty(LARGE, np.int8))
        return train(comm), kept


def shared_mappings(pid):
    lines = [line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return [line[-1] for line in lines if line[1] == "rw-s"]


def test_sigkill_of_all_ranks_at_random_moments_leaves_nothing_behind(tmp_path):
    def controllers_state():
        jobs = {each.labels.get("training_job") for each in scrape(controller.metrics_address)}
        keys = etcd.call("kv/range", key="AA==", range_end="AA==", count_only=True)["count"]
        return jobs, keys

    print("seed", seed := random.randrange(1 << 32))
    chance, mapped = random.Random(seed), []
    (folder := tmp_path / "workers").mkdir()
    options = "--retention", 0.2, "--metrics-port", 0
    with Etcd(tmp_path) as etcd, ControllerProcess("--etcd", etcd.url, *options) as controller:
        until(lambda: controller.is_healthy("leader"))
        baseline, process = controllers_state(), psutil.Process(controller.pid)
        descriptors = process.num_fds()
        for turn in range(10):
            with Job(controller.address, **PATIENT | {"heartbeat_timeout": 2}) as job:
                workers = job.start_all(3, train_in, folder, init=False)
                for worker in workers:
                    worker.hear()
                if turn % 2:  # Or else in init.
                    reach(workers[0], 3)
                time.sleep(chance.uniform(0, 0.05))
                for worker in workers:
                    mapped += shared_mappings(worker.pid)
                    worker.signal(signal.SIGKILL)
        until(lambda: controllers_state() == baseline, "the jobs' keys and series to go")
        until(lambda: process.num_fds() <= descriptors + 2, "the controller's descriptors")
    assert mapped and all(name.startswith(("/memfd:", "anon_inode:")) for name in mapped), mapped
    assert list(folder.iterdir()) == []
