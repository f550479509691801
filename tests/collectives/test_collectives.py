"""What the collectives promise beyond their values: order, memory, overlap and refusals."""

import contextlib
import os
import random
import signal
import threading
import time
import weakref

import ml_dtypes
import numpy as np
import psutil
import pytest
from support.collective_cases import COLLECTIVES, Case, run_case
from support.workers import die, hear, meet, results, tell, until

import elastic_comm as ec
from elastic_comm.config import ALGORITHMS

LARGE = 1 << 20
INT64 = np.dtype(np.int64)


def noisy_sum(comm):
    random = np.random.default_rng(comm.rank)
    return [comm.all_reduce(random.normal(size=n).astype(np.float32)) for n in (7, 300_000)]


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_all_ranks_get_the_same_bits(plain_job, algo):
    sums = plain_job.run(5, noisy_sum, algo=algo)
    assert len({b"".join(x.tobytes() for x in each) for each in sums}) == 1
    exact = sum(np.random.default_rng(rank).normal(size=7) for rank in range(5))
    np.testing.assert_allclose(sums[0][0], exact, atol=1e-5)


def narrow_sum(comm):
    values = set()
    for length in (1, 100, 400_000):
        x = np.full(length * 8, 256 if comm.rank == 0 else 1, ml_dtypes.bfloat16)
        results = (
            comm.reduce_scatter(x),
            comm.reduce(x.copy(), root=comm.size - 1),
            comm.all_reduce(x),
        )
        values |= {float(v) for r in results if r is not None for v in np.unique(r.astype(float))}
    return values


def test_narrow_floats_are_rounded_once(plain_job, transport):
    assert plain_job.run(8, narrow_sum, transports=transport) == [{264.0}] * 8


def overwrite_at_once(comm):
    for allocate in (np.empty, comm.empty):
        x, out = allocate(3 * LARGE, np.int32), np.empty(3 * LARGE, np.int32)
        for turn in range(4):
            x[:] = turn + comm.rank
            time.sleep(0.02 * (comm.rank == turn))
            comm.all_reduce(x, out) if turn % 2 else comm.broadcast(x, 1, out)
            x[:] = -1000
            assert (out == (3 * turn + 3 if turn % 2 else turn + 1)).all()


def test_nobody_reads_an_input_after_its_call(plain_job):
    plain_job.run(3, overwrite_at_once)


def arena_touched():
    maps = psutil.Process().memory_maps(grouped=False)
    return sum(m.rss for m in maps if "elastic-comm-segment" in m.path)


def arrays_mapped():
    return sum("elastic-comm-array" in m.path for m in psutil.Process().memory_maps(grouped=False))


def staging_by_kind_of_array(comm):
    x, out = comm.empty(4 * LARGE), comm.empty(4 * LARGE)
    x[:] = comm.rank + 1
    # Peers map them in the background. One that has says so before it offers a later array.
    until(lambda: arrays_mapped() >= 4, "the peer's arrays")
    later = comm.empty(4 * LARGE)
    until(lambda: arrays_mapped() == 6, "its later array")
    assert (comm.all_reduce(x, out) == 3).all()
    symmetric = arena_touched()
    comm.all_reduce(np.ones_like(later))
    return symmetric, arena_touched()


def test_symmetric_memory_is_not_staged(plain_job):
    for symmetric, ordinary in plain_job.run(2, staging_by_kind_of_array):
        assert symmetric <= 16 << 10 < ordinary


def growth(comm, elements):
    x = np.full(elements, comm.rank + 1, np.int8)
    x[-1] = 10
    before = psutil.Process().memory_info().rss
    comm.all_reduce(x)
    assert (x[0], x[-2], x[-1]) == (3, 3, 20)
    x[-1] = 3
    assert x.min() == x.max()
    x[-1] = comm.rank
    assert comm.broadcast(x, root=1)[-1] == 1
    return psutil.Process().memory_info().rss - before


@pytest.mark.slow
def test_more_than_2_to_the_31_elements_need_little_scratch(plain_job, transport):
    if psutil.virtual_memory().available < 6 << 30:
        pytest.skip("needs 6 GiB of free memory")
    assert max(plain_job.run(2, growth, (1 << 31) + 7, transports=transport)) < 32 << 20


def pass_around(comm, length):
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    inboxes = [np.empty(length, np.int64) for _ in range(3)]
    with comm.batch():
        for n in range(3):
            comm.send(np.arange(length) + 10 * comm.rank + n, after)
        total = comm.all_reduce(np.ones(length))
        for inbox in inboxes:
            comm.recv(inbox, before)
    assert (total == comm.size).all()
    for n, inbox in enumerate(inboxes):
        np.testing.assert_array_equal(inbox, np.arange(length) + 10 * before + n)
    sending = comm.send(inboxes[0], before, blocking=False)
    np.testing.assert_array_equal(comm.recv(inboxes[1], after), np.arange(length) + 10 * comm.rank)
    sending.wait()


@pytest.mark.parametrize("length", [0, 5, 3 * LARGE])
@pytest.mark.parametrize("size", [2, 3])
def test_sends_and_receives_progress_together(plain_job, transport, size, length):
    plain_job.run(size, pass_around, length, transports=transport)


def send_ahead(comm):
    if comm.rank == 0:
        for n in range(300):
            comm.send(np.full(200, n), 1, blocking=False)
    comm.all_reduce(np.ones(LARGE))
    return comm.rank == 0 or all(comm.recv(np.empty(200, int), 0)[-1] == n for n in range(300))


def test_small_sends_wait_for_their_receives_behind_a_collective(plain_job, transport):
    assert plain_job.run(2, send_ahead, transports=transport) == [True, True]


def abandon_batch(comm):
    x = np.ones(3)
    with pytest.raises(ValueError, match="root"), comm.batch():
        work = comm.all_reduce(x, blocking=False)
        comm.broadcast(x, root=9)
    with pytest.raises(RuntimeError, match="has not started"):
        work.wait()
    return list(comm.all_reduce(x))


def test_a_batch_that_raises_sends_nothing(plain_job):
    assert plain_job.run(2, abandon_batch) == [[2, 2, 2]] * 2


def flood(comm):
    works = [comm.all_reduce(np.full(3, n), blocking=False) for n in range(3000)]
    return all(work.wait()[0] == n * comm.size for n, work in reversed(list(enumerate(works))))


def test_thousands_of_calls_in_flight(plain_job, transport):
    assert plain_job.run(2, flood, transports=transport) == [True, True]


def children(comm):
    row, column = comm.split(comm.rank // 2), comm.split(comm.rank % 2, key=-comm.rank)
    assert (row.rank, column.rank, column.size) == (comm.rank % 2, 1 - comm.rank // 2, 2)
    assert comm.split(None) is None and row.split(row.rank).size == 1
    groups = [comm, row, column] * 2
    random.Random(comm.rank).shuffle(groups)  # Groups are independent, so any order will do.
    works = [(g, g.all_reduce(np.full(LARGE, comm.rank), blocking=False)) for g in groups]
    totals = {comm: 6, row: 1 + comm.rank // 2 * 4, column: 2 + comm.rank % 2 * 2}
    assert all((work.wait() == totals[group]).all() for group, work in works)

    def exercise(group):
        for collective in COLLECTIVES:
            run_case(group, Case(collective, INT64, 40_000, root=1))
        finished.append(group)

    finished = []
    threads = [threading.Thread(target=exercise, args=(group,)) for group in totals]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(finished) == 3

    meet(4)
    if comm.rank == 0:
        row.revoke()
    with pytest.raises(ec.Revoked):
        column.recv(np.ones(1), 1 - column.rank)
    comm.shrink()
    with pytest.raises(ec.Revoked, match="generation 1"):
        row.barrier()
    return comm.split(0).all_gather(np.array([comm.rank])).tolist()


def test_children_run_side_by_side_and_share_their_generation(plain_job, transport):
    assert plain_job.run(4, children, transports=transport) == [[0, 1, 2, 3]] * 4


def die_in_each(comm):
    cases = [
        Case(c, INT64, 200_000, root=1, layout="symmetric" if i % 2 else "plain")
        for i, c in enumerate(COLLECTIVES)
    ]
    meet(comm.size)
    for case in cases:
        if comm.size == 2:
            break
        if comm.rank == comm.size - 1:
            threading.Timer(random.uniform(0, 0.05), die).start()
        with pytest.raises(ec.PeerLost):
            x, arguments = case.input(comm.rank, comm.size), case.arguments(comm.rank, comm.size)
            while True:
                getattr(comm, case.collective)(x, **arguments)
        comm.shrink()
        run_case(comm, case)
        comm.agree(True)
    return comm.generation


def test_a_rank_may_die_in_any_collective(plain_job, transport):
    workers = plain_job.start_all(10, die_in_each, transports=transport)
    assert results(workers[:2]) == [9, 9]


def ones(length=4, dtype=np.float32):
    return np.ones(length, dtype)


def read_only():
    return np.frombuffer(bytes(16), np.float32)


def overlapping(call, length, out_length):
    memory = ones(20)
    return call(memory[1 : 1 + length], out=memory[:out_length])


REFUSALS = [
    (TypeError, "must be a NumPy", lambda c: c.all_reduce([1.0])),
    (TypeError, "must be a NumPy", lambda c: c.all_reduce(np.float32(1))),
    (TypeError, "complex64", lambda c: c.all_reduce(ones(dtype=np.complex64))),
    (TypeError, "object", lambda c: c.broadcast(ones(dtype=object))),
    (TypeError, ">f4", lambda c: c.all_reduce(ones(dtype=">f4"))),
    (TypeError, "masked", lambda c: c.all_reduce(np.ma.ones(4))),
    (TypeError, "bool", lambda c: c.all_reduce(ones(dtype=bool), op="avg")),
    (TypeError, "float64", lambda c: c.all_reduce(ones(), ones(dtype=float))),
    (TypeError, "root must be an integer", lambda c: c.broadcast(ones(), 0.0)),
    (TypeError, "timeout", lambda c: c.barrier(timeout="1")),
    (TypeError, "color", lambda c: c.split("red")),
    (TypeError, "sequence of integers", lambda c: c.all_gather(ones(), counts=4)),
    (ValueError, "timeout", lambda c: c.barrier(timeout=float("nan"))),
    (ValueError, "read-only", lambda c: c.all_reduce(read_only())),
    (ValueError, "read-only", lambda c: c.recv(read_only(), 1 - c.rank)),
    (
        ValueError,
        "share memory",
        lambda c: c.all_reduce(np.lib.stride_tricks.as_strided(ones(), (4,), (0,))),
    ),
    (ValueError, "'mean' is not one of", lambda c: c.all_reduce(ones(), op="mean")),
    (ValueError, "root=2", lambda c: c.broadcast(ones(), 2)),
    (ValueError, "root=-1", lambda c: c.reduce(ones(), root=-1)),
    (ValueError, "itself", lambda c: c.send(ones(), c.rank)),
    (ValueError, "exclude=5", lambda c: c.shrink([5])),
    (ValueError, "shape", lambda c: c.all_reduce(ones(), ones((2, 2)))),
    (ValueError, "shape", lambda c: c.all_gather(ones(), ones(9))),
    (ValueError, "evenly", lambda c: c.reduce_scatter(ones(5))),
    (ValueError, "evenly", lambda c: c.all_to_all(ones(5), ones(5))),
    (ValueError, "adds up to 3", lambda c: c.scatter(ones(), counts=[1, 2])),
    (ValueError, "each of 2 ranks", lambda c: c.all_gather(ones(), counts=[4])),
    (ValueError, "0 or more", lambda c: c.reduce_scatter(ones(), counts=[5, -1])),
    (ValueError, "together", lambda c: c.all_to_all(ones(), send_counts=[2, 2])),
    (ValueError, "negative", lambda c: c.empty((2, -1))),
    (ValueError, "overlap", lambda c: overlapping(c.all_reduce, 4, 4)),
    (ValueError, "overlap", lambda c: overlapping(c.all_gather, 4, 8)),
    (ValueError, "overlap", lambda c: overlapping(c.all_to_all, 4, 4)),
]


def refuse_all(comm):
    for collective in COLLECTIVES:  # With the plans known, the fast path must refuse too.
        for rows in (2, 4):
            run_case(comm, Case(collective, np.dtype(np.float32), rows))
    for kind, words, call in REFUSALS if comm.rank == 0 else ():
        with pytest.raises(kind, match=words):
            call(comm)
    comm.broadcast(ones() if comm.rank else read_only())
    return comm.all_reduce(read_only(), ones()).tolist(), comm.generation


def test_bad_arguments_raise_locally_and_harm_nothing(plain_job):
    assert plain_job.run(2, refuse_all) == [([0] * 4, 1)] * 2


def crowd(comm):
    for turn in range(20):
        assert comm.all_reduce(np.full(1 + 2000 * turn, comm.rank))[-1] == sum(range(comm.size))
    run_case(comm, Case("all_to_all", INT64, 1000, uneven=True))
    return comm.rank


def test_32_ranks_on_one_host(plain_job):
    assert plain_job.run(32, crowd) == list(range(32))


def sparse_links():
    from elastic_comm.backend import generation

    generation.FULL_MESH_SIZE_MAX = 2
    with ec.init() as comm:
        linked = len(comm._worker.group.generation.standing_links())
        for collective in COLLECTIVES:
            run_case(comm, Case(collective, INT64, 1000, root=3))
    return linked


def test_a_large_group_links_as_its_plans_need(plain_job):
    assert plain_job.run(6, sparse_links, init=False, transports="tcp") == [2] * 6


def finish_and_close(comm, length):
    x = np.full(length, comm.rank, np.int8)
    if comm.rank == 0:
        comm.send(x, 1)
        comm.close()
        return tell()
    hear()
    return comm.recv(x, 0).max()


@pytest.mark.parametrize("length", [72, 73, 20_000])
def test_what_a_rank_sent_before_it_closed_still_arrives(plain_job, transport, length):
    sender, receiver = plain_job.start_all(2, finish_and_close, length, transports=transport)
    sender.result()
    sender.exit_code()
    receiver.tell()
    assert receiver.result() == 0


def overtake(comm):
    pending = comm.all_reduce(np.ones(100), blocking=False) if comm.rank < 2 else None
    if comm.rank == 0:
        comm.send(np.ones(2 * LARGE), 1)
        comm.send(np.ones(1), 2)
    else:
        comm.recv(np.ones(2 * LARGE if comm.rank == 1 else 1), 0)
    return (pending.wait() if pending else comm.all_reduce(np.ones(100))).min()


def test_a_collective_that_waits_for_a_third_rank_holds_up_no_message(plain_job, transport):
    assert plain_job.run(3, overtake, transports=transport, algo="one_shot", timeout=20) == [3] * 3


def queue_behind(comm):
    meet(2)
    if comm.rank == 0:
        comm.all_reduce(np.ones(1), blocking=False)
        with pytest.raises(ec.Timeout):
            comm.barrier(timeout=0.1)
    return type(until(comm.async_error))


def test_a_timeout_runs_while_its_call_is_queued(plain_job):
    assert plain_job.run(2, queue_behind) == [ec.Timeout] * 2


def drop_results(comm):
    slow = comm.recv(np.ones(1), 1, blocking=False) if comm.rank == 0 else None
    kept = [weakref.ref(comm.all_gather(np.ones(5), blocking=False).wait()) for _ in range(100)]
    slow.wait() if slow else comm.send(np.ones(1), 0)
    return sum(result() is not None for result in kept)


def test_a_slow_call_keeps_no_other_result_alive(plain_job):
    assert plain_job.run(2, drop_results) == [0, 0]


def interrupt_often(comm):
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    out = np.zeros(100)
    for _ in range(300):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
            while True:
                comm.all_reduce(np.ones(100), out, timeout=5)
        out[:] = 0
        comm.barrier()
        assert not out.any()


def test_an_interrupted_call_never_writes_later(plain_job):
    plain_job.run(1, interrupt_often)


def fork_with_child(comm):
    child, x = comm.split(0), np.ones(1)
    child.all_reduce(x.copy())
    if comm.rank == 0:
        if (process := os.fork()) == 0:
            with contextlib.suppress(ec.Revoked):
                child.revoke()
                child.all_reduce(x * 1000)
            os._exit(0)
        os.waitpid(process, 0)
    return child.all_reduce(x)[0]


def test_a_forked_process_cannot_use_a_child_communicator(plain_job):
    assert plain_job.run(2, fork_with_child) == [2, 2]
