"""Descriptors, threads, memory, files, keys and metric series return to their baseline."""

import contextlib
import ctypes
import gc
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.integer_training import reach, train
from support.leaks import held_by_the_library
from support.services import ControllerProcess, Etcd
from support.watched import scrape
from support.workers import LONG_TIMEOUTS, Job, meet, tell, until

import elastic_comm as ec
from elastic_comm.membership.mirror import Mirror

LARGE = 1 << 20


def check_sum(comm, length=5):
    assert (comm.all_reduce(np.full(length, comm.rank)) == sum(range(comm.size))).all()


def count_threads():
    """Without libuv's pool, which a process starts once, at whichever lookup comes first."""
    names = []
    for entry in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(entry.read_text())
    return sum(not name.startswith("libuv-worker") for name in names)


def resources():
    process = psutil.Process()
    shared = [m for m in process.memory_maps(grouped=False) if "elastic-comm" in m.path]
    return process.num_fds(), count_threads(), len(shared), process.memory_info().rss >> 20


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


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated_bytes():
    """Not the resident size, which includes what malloc keeps for reuse by each thread."""
    (mallinfo2 := ctypes.CDLL(None).mallinfo2).restype = MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # hblkhd and uordblks


def use_all_over(comm):
    """Returns what a user may keep, with an array that must stay valid first."""
    array = comm.empty(LARGE, np.int8)
    array[:] = 1
    child = comm.split(0)
    works = [group.all_reduce(np.ones(LARGE // 8), blocking=False) for group in (comm, child)]
    for step in comm.steps(2, {"w": np.ones(8)}):
        with step:
            comm.all_reduce(array, op="max")
        assert step.committed
    for work in works:
        work.wait()
    meet(comm.size)
    return array, comm, child, step


def many_communicators(ending):
    gc.disable()
    process, kept = psutil.Process(), []
    for attempt in range(24):
        comm = ec.init(job=f"{os.environ['ELASTIC_COMM_JOB']}-{attempt}")
        kept.append(use_all_over(comm))
        getattr(comm, ending)()
        if ending == "abort":  # It waits for nothing.
            until(lambda comm=comm: comm._worker.agent.has_shut_down)
        mappings, threads = held_by_the_library()
        assert (len(mappings), threads) == (1, [])
        array = kept[-1][0]
        array += 1
        assert (array == 2).all()
        kept[-1] = kept[-1][1:]
        del array
        assert held_by_the_library() == ([], [])
        if attempt == 3:
            before, allocated = resources(), allocated_bytes()
    # gRPC closes its own in the background.
    until(lambda: process.num_fds() <= before[0] and count_threads() <= before[1])
    return (allocated_bytes() - allocated) / 20


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("ending", "size", "settings"),
    [
        ("close", 1, {"controller": None}),
        ("close", 2, {"transports": "shm"}),
        ("abort", 2, {"transports": "tcp"}),
    ],
)
def test_the_end_frees_at_once_while_the_user_keeps_every_handle(plain_job, ending, size, settings):
    bytes_kept = plain_job.run(size, many_communicators, ending, init=False, **settings)
    assert max(bytes_kept) < 128 << 10  # The handles themselves.


def close_between_reports():
    gc.disable()
    Mirror.report_seconds = property(lambda _: 600, lambda *_: None)  # As in a huge job.
    with ec.init(size=1):
        assert psutil.Process().net_connections()
    until(lambda: not psutil.Process().net_connections(), "the sockets to close")


def test_the_connection_to_the_controller_does_not_wait_for_the_next_report(plain_job):
    plain_job.start(close_between_reports, init=False).result()


def fail_in_init(arguments, error):
    gc.disable()
    kept = []
    for _ in range(3):
        with pytest.raises(error) as caught:
            ec.init(**arguments)
        kept.append(caught)  # With the frames of `init`.
        assert held_by_the_library() == ([], [])
    until(lambda: not psutil.Process().net_connections(), "the sockets to close")


@pytest.mark.parametrize(
    ("arguments", "error"),
    [({"size": 2, "timeout": 0.1}, ec.Timeout), ({"size": 1, "device": 999}, Exception)],
)
def test_an_init_that_fails_frees_at_once(plain_job, arguments, error):
    plain_job.start(fail_in_init, arguments, error, init=False).result()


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
            with Job(controller.address, **LONG_TIMEOUTS | {"heartbeat_timeout": 2}) as job:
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
