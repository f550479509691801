"""Calls on GPU arrays, whose bytes the devices write straight into inboxes."""

import contextlib
import os
import time
from pathlib import Path
from unittest import mock

import numpy as np
from host_stream import HostStream
from rails import (
    AREA_BYTES,
    INTEGERS,
    MIB,
    cut,
    first_card_and_core_are_nearest,
    metric,
    received_directly,
    start,
    summed,
    totals,
)
from support.collective_cases import COLLECTIVES, Case, run_case
from support.workers import hear, results, tell, until

import elastic_comm as ec


def every_collective(comm):
    """The processor would fault if it touched the memory that the devices know."""
    stream, recorder = HostStream(comm, AREA_BYTES), comm._worker.agent.engine.recorder
    stream.pinned.hide()
    assert comm.rank == 0 or stream.use_gpudirect()
    for collective in COLLECTIVES:
        run_case(stream.comm, Case(collective, np.dtype(np.int32), 20_001, root=1, uneven=True))
    before = np.array([recorder.traffic()["rdma"][1], *received_directly(comm)])
    summed(stream.comm, np.empty(INTEGERS, np.int32), 0)
    after = [recorder.traffic()["rdma"][1], *received_directly(comm)]
    comm.barrier()
    return list(after - before)


def test_every_byte_that_arrives_is_written_by_the_card_into_pinned_or_gpu_memory(job):
    nbytes = 4 * INTEGERS
    found = results(start(job, "ab", every_collective))
    assert sorted(found) == [[nbytes, 0, nbytes], [nbytes, nbytes, 0]]


def sends_directly(comm):
    """The processor would fault if it read the pretended GPU's memory."""
    stream, x = HostStream(comm, AREA_BYTES), np.empty(INTEGERS, np.int32)
    assert stream.use_gpudirect()
    before = metric(comm, "gpudirect_sent_bytes")
    summed(stream.comm, x, 0)
    assert metric(comm, "gpudirect_sent_bytes") - before == x.nbytes
    for turn in (1, 2):  # The test takes a rail away before each.
        tell()
        hear()
        with contextlib.suppress(ec.Revoked):
            summed(stream.comm, x, turn)
        tell(comm.async_error() is None)
    comm.shrink()
    stream.move_to(comm)
    before = metric(comm, "gpudirect_sent_bytes")
    summed(stream.comm, x, 3)
    assert metric(comm, "gpudirect_sent_bytes") == before and totals(comm).sent_bytes["tcp"]
    return comm.size


def test_gpudirect_outlives_a_rail_and_a_long_outage_costs_a_generation(job):
    with mock.patch("elastic_comm.host.remote.OUTAGE_SECONDS", 1):
        workers = start(job, "ab", sends_directly)
    with contextlib.ExitStack() as cuts:
        for rail, succeeds in ((1, True), (0, False)):
            for worker in workers:
                worker.hear()
            cuts.enter_context(cut(rail))
            for worker in workers:
                worker.tell()
            assert [worker.hear() for worker in workers] == [succeeds] * 2
        assert results(workers) == [2, 2]


def calls_when_told(comm, is_direct):
    """Without GPUDirect rank 0 sends a message, and with it both make a sum."""
    stream, x = HostStream(comm, AREA_BYTES), np.empty(INTEGERS, np.int32)
    assert not is_direct or stream.use_gpudirect()
    turn = 0
    for order in iter(hear, "stop"):
        turn += order == "call"
        if order == "call" and is_direct:
            summed(stream.comm, x, turn)
        elif order == "call" and comm.rank == 0:
            comm.send(np.arange(MIB // 2, dtype=np.int32) + turn, 1)
        elif order == "call":
            got = comm.recv(np.empty(MIB // 2, np.int32), 0)
            np.testing.assert_array_equal(got, np.arange(got.size) + turn)
        tell((totals(comm), metric(comm, "gpudirect_sent_bytes")))
    comm.barrier()
    return comm.generation


def order(workers, what):
    """Returns the first worker's totals, and the bytes that it has sent by GPUDirect."""
    for worker in workers:
        worker.tell(what)
    first, *_ = (worker.hear() for worker in workers)
    return first


def test_a_flap_of_the_last_rail_costs_only_a_pause(job):
    """One pair sends from the GPU, and the other may not use TCP. The flap outlasts heartbeats."""

    def start_pair(is_direct, transports):
        settings = {"job": f"flap-{is_direct}", "size": 2, "transports": transports}
        settings |= {"heartbeat_timeout": 6}
        return [
            job.start(calls_when_told, is_direct, ib_hca=f"rxe_{side}0", host=side, **settings)
            for side in "ab"
        ]

    def is_repaired(worker):
        total, _ = order([worker], "look")
        return total.failures == total.rails == {"rxe_b0:1": 1}

    pairs = start_pair(True, "rdma,tcp"), start_pair(False, "rdma")
    for pair in pairs:
        order(pair, "call")
    *busy, idle = job.workers
    with cut(0):
        for worker in busy:
            worker.tell("call")
        time.sleep(11)
    # It is the dialler, and in no call, so only its peer's report can tell it of the failure.
    until(lambda: is_repaired(idle))
    idle.tell("call")
    for pair in pairs:
        (total, direct), _ = (worker.hear() for worker in pair)
        assert total.failures == total.rails == {"rxe_a0:1": 1}
        after, direct_after = order(pair, "call")
        assert set(after.sent_bytes - total.sent_bytes) == {"rxe_a0:1"}
        assert (direct_after > direct) == (pair is pairs[0])
    for worker in job.workers:
        worker.tell("stop")
    assert results(job.workers) == [1] * 4


def test_the_standby_takes_over_until_the_near_rail_is_back(job):
    with first_card_and_core_are_nearest():
        workers = start(job, "ab", calls_when_told, True)

    def next_call():
        """What carries it, and whether it is sent from the GPU."""
        (before, direct), (after, direct_after) = order(workers, "look"), order(workers, "call")
        return set(after.sent_bytes - before.sent_bytes), direct_after > direct

    assert next_call() == ({"rxe_a0:1"}, True)
    bound = [
        (task / "comm").read_text().strip()
        for task in Path(f"/proc/{workers[0].pid}/task").iterdir()
        if os.sched_getaffinity(int(task.name)) != os.sched_getaffinity(0)
    ]
    assert bound == ["ec-driver"]
    with cut(0):
        assert next_call() == ({"rxe_a0:1", "rxe_a1:1"}, True)
        assert next_call() == ({"rxe_a1:1"}, False)
    until(lambda: next_call() == ({"rxe_a0:1"}, True))
    for worker in workers:
        worker.tell("stop")
    assert results(workers) == [1, 1]
