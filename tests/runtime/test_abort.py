"""Abort and init where peers are dead, frozen or out of memory: no wait is endless."""

import logging
import resource
import signal
import threading
import time

import numpy as np
import pytest
from support.workers import hear, meet, once_blocked, results, tell, until

import elastic_comm as ec

LARGE = 1 << 22


def abort_in_the_recovery(comm):
    work = comm.all_reduce(np.ones(LARGE), blocking=False) if comm.rank != 2 else None
    meet(3)
    tell()
    if comm.rank:
        hear()
    with pytest.raises(ec.PeerLost, match="rank 1"):
        work.wait()
    aborter = once_blocked(comm.abort)
    with pytest.raises(ec.Revoked, match="aborted"):
        comm.shrink()  # It waits for the frozen rank.
    aborter.join()
    comm.close()
    return comm.status


def test_one_is_killed_one_is_frozen_and_the_third_aborts(plain_job, transport):
    # With so long a timeout, nobody gives the frozen rank up, and so helps the third.
    settings = {"transports": transport, "heartbeat_timeout": 600}
    third, killed, frozen = workers = plain_job.start_all(3, abort_in_the_recovery, **settings)
    for worker in workers:
        worker.hear()
    frozen.freeze()
    killed.kill()
    assert third.result() == "aborted"


def abort_pending_work(comm, order, from_a_thread):
    child = comm.split(0)
    meet(2)
    if comm.rank == 1:
        return hear()
    groups = (comm, child, child, comm)
    arrays = [np.ones(LARGE) for _ in groups]
    pending = [g.all_reduce(x, blocking=False) for g, x in zip(groups, arrays, strict=True)]
    if order == "exit first":
        tell()
        until(lambda: all(work.done() for work in pending), "the work to fail")
        assert {failure(work)[0] for work in pending} == {ec.PeerLost}
    if from_a_thread:
        (aborter := threading.Thread(target=comm.abort)).start()
        aborter.join()
    else:
        comm.abort()
    after = [failure(work) for work in pending]
    for x in arrays:
        x[:] = 7
    tell()
    hear()
    assert [failure(work) for work in pending] == after
    assert all((x == 7).all() for x in arrays)
    return [words for _, words in after]


def failure(work):
    with pytest.raises(ec.CommError) as caught:
        work.wait(0)
    return type(caught.value), str(caught.value)


@pytest.mark.parametrize("from_a_thread", [False, True])
@pytest.mark.parametrize("order", ["exit first", "abort first"])
def test_work_on_parent_and_child_fails_once_and_stays_so(job, order, from_a_thread):
    aborter, leaver = job.start_all(2, abort_pending_work, order, from_a_thread)
    leaver.tell(aborter.hear())
    assert leaver.exit_code() == 0
    aborter.tell()
    assert ["aborted" in words for words in aborter.result()] == [True] * 4


def wait_through_interludes(comm):
    if comm.rank == 1:
        return hear()
    work, group, ended = comm.all_reduce(np.ones(8), blocking=False), comm._worker.group, []

    def interrupt():
        while not ended:
            group.executor.senders()
            time.sleep(0.001)

    (interrupter := threading.Thread(target=interrupt)).start()
    waits = []
    for _ in range(5):
        start = time.monotonic()
        assert not work.operation.wait(0.05)
        waits.append(time.monotonic() - start)
    ended.append(True)
    interrupter.join()
    comm.abort()
    return min(waits)


def test_a_wait_lasts_though_other_threads_use_the_engine(job):
    """`abort` waits once for each call, while the control thread winds the generation up."""
    waiter, _ = job.start_all(2, wait_through_interludes)
    assert waiter.result() >= 0.049


def init_without_memory():
    # Shared memory is a file, which may then not grow.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    ec.init()


def poll_and_abort():
    comm = ec.init(blocking=False)
    hear()
    assert (comm.status, comm.async_error()) == ("initializing", None)
    comm.abort()
    with pytest.raises(ec.Revoked, match="aborted"):
        comm.ready.wait()


def test_an_allocation_that_fails_in_init_is_named_and_holds_up_nobody(job, controller):
    others = [job.start(poll_and_abort, init=False, size=3) for _ in range(2)]
    until(lambda: len(controller.status(job.name).members) == 2)
    with pytest.raises(OSError, match="shared memory"):
        job.start(init_without_memory, init=False, size=3).result()
    for worker in others:
        worker.tell()
    results(others)


def fails_after_its_last_call(comm):
    warnings = []
    logging.getLogger("elastic_comm").addFilter(lambda entry: warnings.append(entry.getMessage()))
    meet(2)
    if comm.rank == 1:
        group = comm._usable_group()
        group.report_failure("a kernel's put does not fit")
        group.report_failure("a mere consequence")
    else:
        with pytest.raises(ec.Revoked, match="rank 1"):
            comm.barrier()
    return [each.partition(" failed: ")[2] for each in warnings if each.endswith("; revoking")]


def test_a_rank_logs_why_it_revokes_although_none_of_its_calls_raises(job):
    assert job.run(2, fails_after_its_last_call) == [[], ["a kernel's put does not fit; revoking"]]
