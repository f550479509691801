"""A worker whose GPU cannot be prepared, and those who wait for it."""

import os
import socket
import time

import pytest
from support.workers import results, until

import elastic_comm as ec
from elastic_comm.controller.dropouts import GRACE_S

NO_SUCH_GPU = 9999


def fail(blocking=True):
    with pytest.raises(Exception, match=r"GPU|CUDA|cuda") as failure:
        ec.init(device=NO_SUCH_GPU, blocking=blocking)
    return os.getpid(), str(failure.value)


def size_of(comm):
    comm.barrier()
    return comm.size


@pytest.mark.parametrize("blocking", [True, False])
def test_founders_get_the_host_and_the_cause(job, blocking):
    early = job.start(size_of, size=3)
    failing = job.start(fail, blocking, init=False, size=3, host="alpha")
    pid, cause = failing.result()
    late = job.start(size_of, size=3)
    for founder in (early, late):
        with pytest.raises(ec.ConfigError, match=f"process {pid} on alpha failed") as refusal:
            founder.result()
        assert cause[:100] in str(refusal.value) and job.name in str(refusal.value)
    assert job.run(3, size_of) == [3] * 3


def fall_back_to_the_cpu():
    fail()
    with ec.init() as comm:
        return size_of(comm)


def test_a_second_try_or_a_launcher_keeps_the_founders_waiting(job, controller):
    job.start(fail, init=False, size=2, launch_id="to be replaced").result()
    first = job.start(fall_back_to_the_cpu, init=False, size=2)
    until(lambda: controller.status(job.name).members)
    time.sleep(GRACE_S + 1)
    assert results([first, job.start(size_of, size=2)]) == [2, 2]


def test_a_silent_controller_does_not_hide_the_error(job):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        worker = job.start(fail, init=False, size=2, controller=address, connect_timeout=600)
        assert worker.result()[1]
