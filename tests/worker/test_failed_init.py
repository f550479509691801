"""A worker whose GPU cannot be prepared, and those who wait for it."""

import os
import socket
import time

import pytest
from support.workers import hear, results, tell, until

import elastic_comm as ec
from elastic_comm.controller.machine.failed_starts import GRACE_SECONDS

NO_SUCH_GPU = 9999


def fail(blocking=True):
    with pytest.raises(ec.ConfigError, match=r"GPU|NVIDIA") as failure:
        ec.init(device=NO_SUCH_GPU, blocking=blocking)
    return os.getpid(), str(failure.value)


def size_of_group():
    with ec.init() as comm:
        comm.barrier()
        return comm.size


def join_when_told():
    time.sleep(2)  # It must seem older than the failure, even if its first report is delayed.
    tell()
    hear()
    return size_of_group()


def fall_back_to_the_cpu():
    fail()
    return size_of_group()


@pytest.mark.parametrize("blocking", [True, False])
def test_founders_get_the_host_and_the_cause(job, controller, blocking):
    early, late = (job.start(join_when_told, init=False, size=3) for _ in range(2))
    early.hear()
    late.hear()
    early.tell()
    until(lambda: controller.status(job.name).members)
    pid, cause = job.start(fail, blocking, init=False, size=3, host="alpha").result()
    late.tell()
    for founder in (early, late):
        with pytest.raises(ec.ConfigError, match=f"process {pid} on alpha failed") as refusal:
            founder.result()
        assert cause in str(refusal.value) and job.name in str(refusal.value)
    assert job.run(3, size_of_group, init=False) == [3] * 3


def second_try(job):
    return job.start(fall_back_to_the_cpu, init=False, size=2)


def replacement(job):
    job.start(fail, init=False, size=2).result()
    return job.start(size_of_group, init=False, size=2)


def peer_under_a_launcher(job):
    peer = job.start(join_when_told, init=False, size=2)
    peer.hear()
    job.start(fail, init=False, size=2, launch_id="to be replaced").result()
    peer.tell()
    return peer


@pytest.mark.parametrize("start", [second_try, replacement, peer_under_a_launcher])
def test_a_founder_waits_on_where_no_seat_is_lost(job, controller, start):
    first = start(job)
    until(lambda: controller.status(job.name).members)
    time.sleep(GRACE_SECONDS + 0.5)
    assert controller.status(job.name).members
    assert results([first, job.start(size_of_group, init=False, size=2)]) == [2, 2]


def test_a_silent_controller_does_not_hide_the_error(job):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        worker = job.start(fail, init=False, size=2, controller=address, connect_timeout=600)
        assert worker.result()[1]
