"""The layer below steps: init, errors, revoke, shrink, grow, agree, abort and close."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from support.collective_cases import COLLECTIVES
from support.services import free_port
from support.workers import die, freeze, hear, meet, once_blocked, results, tell, until

import elastic_comm as ec
from elastic_comm.proto import control_pb2 as pb

LARGE = 1 << 20


def check_sum(comm, length=5):
    total = comm.all_reduce(np.arange(length) * (comm.rank + 1))
    np.testing.assert_array_equal(total, np.arange(length) * comm.size * (comm.size + 1) // 2)
    return comm.generation, comm.rank, comm.size


def alone():
    with ec.init() as comm:
        assert (comm.status, comm.joined_late, comm.local_rank) == ("ready", False, 0)
        comm.revoke()
        assert comm.agree(True) and not comm.agree(False)
        with pytest.raises(ec.Revoked):
            comm.barrier()
        comm.shrink()
        return check_sum(comm)


def test_without_a_controller_a_script_runs_alone(job):
    assert job.start(alone, init=False, controller=None).result() == (2, 0, 1)


def poll_init():
    comm = ec.init(blocking=False)
    assert (comm.status, comm.ready.done(), comm.async_error()) == ("initializing", False, None)
    with pytest.raises(ec.Timeout, match="goes on"):
        comm.ready.wait(0.2)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(comm.ready, 0.05))  # Which cancels the await.
    tell()
    asyncio.run(asyncio.wait_for(comm.ready, 30))
    with comm:
        return comm.status, check_sum(comm)


def test_init_can_be_polled_and_awaited(job):
    first = job.start(poll_init, init=False, size=2)
    first.hear()
    second = job.start(check_sum, size=2)
    assert results([first, second]) == [("ready", (1, 0, 2)), (1, 1, 2)]


def abort_init():
    comm = ec.init(blocking=False)
    hear()
    comm.abort()
    assert comm.status == "aborted"
    comm.ready.wait()


def test_init_can_be_aborted_and_leaves_no_trace(job, controller):
    worker = job.start(abort_init, init=False, size=2)
    until(lambda: controller.status(job.name).members)
    worker.tell()
    with pytest.raises(ec.Revoked, match="aborted"):
        worker.result()
    until(lambda: not controller.status(job.name).members)  # Abort waits for no controller.
    assert job.run(2, check_sum) == [(1, 0, 2), (1, 1, 2)]


def test_an_init_that_times_out_says_who_came(job, controller):
    job.start(check_sum, size=3, host="alpha")
    until(lambda: controller.status(job.name).members)
    with pytest.raises(ec.Timeout, match=r"2 of 3 members have arrived .*1 on alpha"):
        job.start(check_sum, size=3, timeout=6).result()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_ends_init(job, controller, number):
    worker = job.start(check_sum, size=2, leave_on_sigterm=1)
    until(lambda: controller.status(job.name).members)
    worker.signal(number)
    with pytest.raises(ec.Released if number == signal.SIGTERM else KeyboardInterrupt):
        worker.result()


def test_an_unreachable_controller_is_named(job):
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(ec.Timeout, match=f"cannot reach the controller at {address}: .*refused"):
        job.start(check_sum, size=1, controller=address, connect_timeout=5).result()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        # With an address of its own, the worker looks up no route, which has the same timeout.
        settings = {"controller": address, "connect_timeout": 0.3, "address": "127.0.0.1"}
        with pytest.raises(ec.Timeout, match="does not answer"):
            job.start(check_sum, size=1, **settings).result()


def test_the_first_controller_that_answers_is_used(job, controller):
    addresses = f"127.0.0.1:{free_port()},{controller.address}"
    assert job.run(1, check_sum, controller=addresses) == [(1, 0, 1)]


def idle(comm):
    tell()
    hear()
    return check_sum(comm)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"size": 3}, "size"),
        ({"algo": "ring"}, "ring"),
        ({"transports": "cuda,tcp"}, "no transport"),
        ({"address": "no such address"}, "cannot listen"),
    ],
)
def test_a_worker_with_other_settings_is_refused_and_the_job_goes_on(job, settings, words):
    members = job.start_all(2, idle, transports="cuda,shm")
    members[0].hear()
    with pytest.raises(ec.ConfigError, match=words):
        job.start(check_sum, **settings).result()
    for member in members:
        member.tell()
    assert results(members) == [(1, 0, 2), (1, 1, 2)]


def notice_death(comm):
    comm.barrier()
    if comm.rank == 1:
        hear()
        die()
    tell()
    error = until(comm.async_error)
    assert comm.async_error() is error and comm.status == "revoked"
    comm.shrink()
    assert comm.async_error() is None and comm.status == "ready"
    return error, check_sum(comm)


def test_idle_ranks_learn_who_died(job, transport):
    workers = job.start_all(3, notice_death, transports=transport)
    workers[0].hear(), workers[2].hear(), workers[1].tell()
    for rank, (error, place) in enumerate(results(workers[::2])):
        assert isinstance(error, ec.PeerLost)
        assert f"job '{job.name}', generation 1: rank 1 on {socket.gethostname()}" in str(error)
        assert place == (2, rank, 2)


def revoke_and_recover(comm):
    for _ in range(3):
        meet(3)
        if comm.rank == 1:
            time.sleep(0.05)
            comm.revoke()
            comm.revoke()
        with pytest.raises(ec.Revoked, match=r"all_reduce\(float64\[1048576\], op=sum\): rank 1"):
            comm.all_reduce(np.ones(LARGE))
        comm.shrink()
        place = check_sum(comm, LARGE)
    return place


def test_revoke_fails_the_work_and_keeps_the_members(job, transport):
    assert job.run(3, revoke_and_recover, transports=transport) == [(4, r, 3) for r in range(3)]


def exclude(comm):
    meet(4)
    if comm.rank == 3:
        until(lambda: comm.status == "aborted")  # It need not call shrink to be excluded.
    comm.shrink(exclude={0: [1], 2: [3]}.get(comm.rank, []))
    return check_sum(comm)


def test_shrink_drops_the_union_of_the_excluded(job):
    workers = job.start_all(4, exclude)
    assert results(workers[::2]) == [(2, 0, 2), (2, 1, 2)]
    for worker in workers[1::2]:
        with pytest.raises(ec.Evicted, match="excluded"):
            worker.result()


def grow_to(comm, size):
    if comm.joined_late:
        assert (comm.status, comm.generation) == ("joining", 0)
        with pytest.raises(RuntimeError, match="not been admitted"):
            comm.barrier()
        comm.grow()
    else:
        tell()
    while comm.size < size:
        time.sleep(0.05)
        comm.grow()
    return comm.joined_late, check_sum(comm)[1:]


def test_grow_admits_joiners_last(job):
    initial_members = job.start_all(2, grow_to, 3)
    initial_members[0].hear()
    joiner = job.start(grow_to, 3)
    assert results([*initial_members, joiner]) == [(False, (0, 3)), (False, (1, 3)), (True, (2, 3))]


def agree_through_death(comm):
    answers = [comm.agree(True), comm.agree(comm.rank != 2)]
    meet(3)
    if comm.rank == 0:
        die()
    answers += [comm.agree(True), comm.agree(comm.rank == 1), comm.agree(True)]
    assert (comm.generation, comm.size) == (1, 3)
    comm.shrink()
    return [*answers, comm.agree(True)], check_sum(comm)


def test_agree_gives_survivors_one_answer(job, transport):
    workers = job.start_all(3, agree_through_death, transports=transport)
    answers = [True, False, True, False, True, True]
    assert results(workers[1:]) == [(answers, (2, 0, 2)), (answers, (2, 1, 2))]


def abort_among_the_stricken(comm):
    child = comm.split(0)
    comm.barrier()
    if comm.rank:
        tell()
        hear()
    hear()
    pending = [group.all_reduce(np.ones(LARGE), blocking=False) for group in (comm, child, comm)]
    aborter = once_blocked(comm.abort)
    with pytest.raises(ec.Revoked, match="aborted"):
        comm.barrier()
    aborter.join()
    assert all(work.done() for work in pending)
    for work in pending:
        with pytest.raises(ec.Revoked):
            work.wait()
    comm.abort()
    return comm.status


def test_abort_needs_no_peer(plain_job, transport):
    first, *others = plain_job.start_all(3, abort_among_the_stricken, transports=transport)
    for worker in others:
        worker.hear()
        worker.freeze()
    first.tell()
    assert first.result() == "aborted"


def close_early(comm):
    pair = comm.split(comm.rank < 2 or None)
    work = comm.all_reduce(np.ones(LARGE), blocking=False)
    if comm.rank == 2:
        comm.close()
        comm.close()
        assert (comm.status, comm.async_error()) == ("closed", None)
        return work.wait().min()
    assert work.wait().min() == 3
    hear()
    assert comm.async_error() is None
    assert check_sum(pair) == (1, comm.rank, 2)
    pair.barrier()
    meet(2)
    with pytest.raises(ec.PeerLost, match=r"rank 2 on .* has left"):
        comm.barrier()
    comm.shrink()
    return check_sum(comm)


def test_close_finishes_its_work_and_fails_only_what_needs_it(job, transport):
    workers = job.start_all(3, close_early, transports=transport)
    assert workers[2].result() == 3
    for worker in workers[:2]:
        worker.tell()
    assert results(workers[:2]) == [(2, 0, 2), (2, 1, 2)]


def one_skips(comm):
    x = comm.all_reduce(np.ones(LARGE))  # The first call of a kind is slow.
    meet(4)
    if comm.rank == 2:
        return until(comm.async_error)
    with pytest.raises(ec.Timeout) as caught:
        comm.all_reduce(x, timeout=2)
    return caught.value


def test_a_timeout_names_the_rank_that_skipped_the_call(job):
    for error in job.run(4, one_skips, algo="ring"):
        assert isinstance(error, ec.Timeout)
        assert "waiting for rank 2" in str(error)


def barrier_in_a_batch(comm):
    with comm.batch():
        comm.barrier()


CALLS = {
    "all_reduce": lambda comm: comm.all_reduce(np.ones(3)),
    "first all_reduce": lambda comm: comm.all_reduce(np.ones(LARGE)),
    **{
        name: lambda comm, name=name: getattr(comm, name)(np.ones(4))
        for name in COLLECTIVES
        if name != "all_reduce"
    },
    "barrier": lambda comm: comm.barrier(),
    "batch": barrier_in_a_batch,
    "send": lambda comm: comm.send(np.ones(16 * LARGE, np.int8), 1),
    "split": lambda comm: comm.split(0),
    "grow": lambda comm: comm.grow(),
    "recv": lambda comm: comm.recv(np.ones(3), 1),
    "agree": lambda comm: comm.agree(True),
    "shrink": lambda comm: comm.shrink(),
    "steps": lambda comm: next(comm.steps(1)),
}


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def interrupted(comm, name):
    CALLS["all_reduce"](comm)
    meet(2)
    if comm.rank == 0:
        once_blocked(press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            CALLS[name](comm)
        assert comm.status == "revoked"
        assert name in ("grow", "shrink") or "was interrupted" in str(comm.async_error())
        tell()
    else:
        hear()
    comm.shrink()
    return check_sum(comm)


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_interrupts_a_call_and_the_group_can_recover(job, name):
    workers = job.start_all(2, interrupted, name)
    workers[0].hear()
    workers[1].tell()
    assert results(workers) == [(2, 0, 2), (2, 1, 2)]


def fail_after_asking_for_a_change(comm):
    group = comm._usable_group()
    group.generation.native.pause(0)
    group.report_failure("its own reason")
    return str(comm.async_error())


def test_a_failure_keeps_its_reason_in_a_generation_that_has_stopped_without_one(job):
    assert job.run(1, fail_after_asking_for_a_change)[0].endswith("failed: its own reason")


def interrupted_wait(comm):
    if comm.rank:
        hear()
    work = comm.all_reduce(np.ones(3), blocking=False)
    if comm.rank == 0:
        once_blocked(press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            work.wait()
        tell()
    return work.wait().tolist(), comm.generation


def test_ctrl_c_ends_a_wait_and_not_its_work(job):
    workers = job.start_all(2, interrupted_wait)
    workers[1].tell(workers[0].hear())
    assert results(workers) == [([2, 2, 2], 1)] * 2


async def await_work(comm):
    if comm.rank == 0:
        work = comm.all_reduce(np.ones(4), blocking=False)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(work, 0.1)
        tell()
    else:
        hear()
        work = comm.all_reduce(np.ones(4), blocking=False)
    more = [comm.all_reduce(np.full(LARGE, n), blocking=False) for n in range(5)]
    return [int(result[-1]) for result in await asyncio.gather(work, *more)]


def run_async(comm):
    return asyncio.run(await_work(comm))


def test_work_can_be_awaited_and_outlives_a_cancellation(job):
    workers = job.start_all(2, run_async)
    workers[0].hear()
    workers[1].tell()
    assert results(workers) == [[2, 0, 2, 4, 6, 8]] * 2


def frozen_reader(comm):
    x = comm.empty(LARGE)
    x[:] = 1
    check_sum(comm)
    if comm.rank == 1:
        hear()
        freeze()
        with pytest.raises(ec.CommError):
            comm.broadcast(x)
        return None
    tell()
    with pytest.raises(ec.PeerLost):
        comm.broadcast(x)
    x[:] = 2
    comm.shrink()
    tell()
    return hear()


def test_a_rank_that_wakes_late_takes_no_garbage_for_a_result(wary_job):
    root, sleeper = wary_job.start_all(2, frozen_reader)
    root.hear(), sleeper.tell(), root.hear()
    sleeper.thaw()
    sleeper.result()


def leaves(comm):
    check_sum(comm)
    if comm.rank == 0:
        comm.leave()
    with pytest.raises(ec.PeerLost if comm.rank else ec.Released):
        check_sum(comm)
    return comm.status


def test_without_steps_a_leaver_goes_at_its_next_call(job):
    assert job.run(2, leaves) == ["closed", "revoked"]


@pytest.mark.parametrize(
    ("ending", "reason"), [("pass", pb.Departure.FINISHED), ("1 / 0", pb.Departure.ABORTED)]
)
def test_a_script_that_ends_without_close_says_goodbye(controller, job, tmp_path, ending, reason):
    code = f"import elastic_comm as ec; ec.init({controller.address!r}, {job.name!r}, 1); {ending}"
    ended = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, timeout=60
    )
    assert (ended.returncode, ended.stderr.count(b"Traceback")) == (ending != "pass",) * 2
    assert [d.reason for d in controller.status(job.name).record.departures] == [reason]


def bytes_sent(comm):
    return sum(sent for sent, _, _ in comm._worker.agent.engine.recorder.traffic().values())


def finish_behind_the_dead(comm, length):
    comm.barrier()
    if comm.rank == 0:
        hear()
        comm.all_reduce(np.ones(length))
        die()
    before = bytes_sent(comm)
    work = comm.all_reduce(np.ones(length), blocking=False)
    until(lambda: bytes_sent(comm) >= before + 8 * length, "its data to be queued")
    comm._worker.group.executor.senders()  # Waits out the engine's pass, which also sends the data.
    tell()
    until(comm.async_error)
    return work.wait().min()


@pytest.mark.parametrize("length", [500, 4100], ids=["fits a mailbox", "does not"])
def test_a_call_whose_data_has_all_arrived_survives_a_later_death(plain_job, transport, length):
    first, second = plain_job.start_all(
        2, finish_behind_the_dead, length, transports=transport, algo="one_shot"
    )
    second.hear()
    second.freeze()
    first.tell()
    first.exit_code()
    second.thaw()
    assert second.result() == 2
