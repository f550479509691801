"""States on a GPU are compared where they lie."""

import numpy as np
import pytest
from support.services import ControllerProcess
from support.workers import LONG_TIMEOUTS, Job

import elastic_comm as ec
from elastic_comm.state.checksum import Checksum, Slices, leaves, leaves_of
from elastic_comm.state.entries import State

pytestmark = pytest.mark.gpu


@pytest.fixture
def job():
    with ControllerProcess() as controller, Job(controller.address, **LONG_TIMEOUTS) as job:
        yield job


def _checksums_beside_the_hosts(_):
    import cupy

    host = np.random.default_rng(0).integers(256, size=30_000_011, dtype=np.uint8)
    device, checksum = cupy.asarray(host), Checksum()
    cuts = [lambda x, n=n: x[:n] for n in (0, 1, 7, 8, 17, 4099, 65536, len(host))]
    cuts += [lambda x, n=n: x[n:100_000] for n in (1, 8, 16)]
    cuts += [lambda x: x[::3], lambda x: x[:24_000_000].view(np.int32).reshape(2000, -1).T]
    found = set()
    for cut in cuts:
        found.add(expected := checksum.of(leaves(cut(host), "x")))
        assert checksum.of(leaves(cut(device), "x")) == expected
    assert len(found) == len(cuts)
    state = State({"a": cupy.tile(device, 9), "b": cuts[-1](device), "c": host[:99]})
    whole, slices, total = checksum.of(leaves_of(state)), Slices(state, checksum), 0
    for turns in range(1000):
        slices.begin(0)
        if (total := (total + slices.take()) % (1 << 64)) == whole:
            return turns


def test_a_gpu_gives_the_hosts_checksum_for_any_layout(job):
    [turns] = job.run(1, _checksums_beside_the_hosts)
    assert turns > 5


def _drift(comm, count):
    import cupy

    w = cupy.zeros(1 << 22, np.float32)
    for step in comm.steps(count, {"w": w}):
        with step:
            gradient = comm.all_reduce(cupy.ones(1, np.float32), op="avg")
        if step.committed:
            w[:-1] += gradient
            w[-1] += step.index == 3 and comm.rank == 1
    return float(w[0]), float(w[-1])


def test_members_that_differ_on_the_gpu_stop(job):
    for worker in job.start_all(2, _drift, 10**6):
        with pytest.raises(ec.MismatchError, match=r"in state\['w'\]"):
            worker.result()


def test_a_majority_refills_the_odd_member_on_the_gpu(job):
    assert job.run(3, _drift, 20) == [(20, 0)] * 3
