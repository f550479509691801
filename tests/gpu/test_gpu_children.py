"""Children of `split`, which share one scratch with their parent."""

import concurrent.futures
import ctypes
import os
import signal
import threading
from unittest import mock

import numpy as np
import pytest
from gpu_reference import assert_equal, contribution, ones, reduced
from gpu_workers import (
    CALL_SECONDS,
    STREAM_SECONDS,
    as_streams,
    assert_flat,
    descriptors,
    free_bytes,
    intranode_of,
    keep_stream_busy,
    never_through_the_host,
    results,
    warnings_during,
)
from support.workers import until

import elastic_comm as ec

pytestmark = pytest.mark.gpu


def mesh(comm):
    """The parent, a row and a column of two, each with its ranks. Columns count backwards."""
    row = [rank for rank in range(comm.size) if rank // 2 == comm.rank // 2]
    column = [rank for rank in reversed(range(comm.size)) if rank % 2 == comm.rank % 2]
    return [
        (comm, list(range(comm.size))),
        (comm.split(comm.rank // 2, ordered=True), row),
        (comm.split(comm.rank % 2, -comm.rank, ordered=True), column),
    ]


def in_any_order(comm, calls=60):
    """Nothing waits in between, ranks lag alternately, and the first row makes more calls."""
    import cupy

    groups, random = mesh(comm), np.random.default_rng(2)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in groups]
    for group, _ in groups:
        ones(group)
    plan = []
    for index in range(calls):
        which, elements = random.integers(3), random.choice([3, 5000, 200_000])
        if which != 1 or index % 2 or comm.rank < 2:
            parts = [contribution(np.float32, elements, rank, index) for rank in groups[which][1]]
            x = cupy.asarray(parts[groups[which][0].rank])
            plan.append((index, which, x, parts))
    cupy.cuda.get_current_stream().synchronize()
    works = []
    with never_through_the_host(comm):
        for index, which, x, parts in plan:
            group = groups[which][0]
            with streams[which]:
                if index % 7 == comm.rank:
                    keep_stream_busy(0.002)
                if index % 3:
                    works.append((group.all_reduce(x, blocking=False), reduced(parts)))
                else:
                    works.append((group.broadcast(x, 1, blocking=False), parts[1]))
        for index, (work, expected) in enumerate(works):
            assert_equal(work.wait().get(), expected, f"call {index}")


def test_rows_columns_and_their_parent_in_any_order_and_on_any_stream(pool, wait):
    pool.run(4, in_any_order, cuda_wait=wait, cuda_blocks=3)


def rapid_switches(comm):
    """Where kernels run side by side, a fast pair would overwrite what a slow rank still reads."""
    import cupy

    groups, calls = mesh(comm._comm), []
    for index in range(120):
        group, ranks = groups[index * index % 7 % 3]
        elements = (3, 2000, 300_000, 40_000)[index % 4]
        parts = [np.arange(elements, dtype="f4") % 251 * (rank + 1) + index for rank in ranks]
        calls.append((group, cupy.asarray(parts[group.rank]), reduced(parts)))
    cupy.cuda.get_current_stream().synchronize()
    comm.barrier()
    for group, _ in groups:
        group.all_reduce(cupy.empty(0, cupy.float32), blocking=False).wait()
        comm.barrier()
    keep_stream_busy(0.05)  # So that all are queued before the first runs.
    works = [group.all_reduce(x, blocking=False) for group, x, _ in calls]
    works[-1].wait()
    comm.barrier()
    for index, (work, (_, _, expected)) in enumerate(zip(works, calls, strict=True)):
        assert_equal(work.wait().get(), expected, f"call {index}")


def test_groups_of_ranks_that_run_side_by_side_do_not_disturb_each_other(pool):
    pool.alone(as_streams, 4, rapid_switches, {})


def without_a_kernel_for_the_parent(comm):
    from elastic_comm.cuda.device import abi

    with mock.patch.object(abi, "RANKS_MAX", 2), never_through_the_host(comm):
        child = comm.split(0 if comm.rank else None, ordered=True)
        if child:
            ones(child)
            ones(child.split(0, -child.rank, ordered=True))
    ones(comm)
    if child:
        ones(child)


def test_a_child_needs_no_rank_outside_it(pool):
    pool.run(3, without_a_kernel_for_the_parent)


def zero_copy(comm):
    child, x = comm.split(comm.rank // 2, ordered=True), comm.empty(100_000, np.float32)
    ones(comm)

    def is_mapped():
        x.fill(comm.rank + 1)
        total = child.all_reduce(x, blocking=False).wait().get()
        assert_equal(total, np.full(100_000, (3, 7)[comm.rank // 2], np.float32))
        regions = intranode_of(comm)._regions
        mapped = regions.addresses(regions.find(x.data.ptr, x.nbytes), 1) is not None
        return child.all_reduce(np.array(mapped), op="min")

    until(is_mapped, "the peer's mapping", CALL_SECONDS)
    is_mapped()
    assert any(list(intranode_of(comm).launch_cache.values())[-1].arguments._values[-1].input)


def test_a_child_reads_symmetric_memory_in_place(pool):
    pool.run(4, zero_copy, cuda_wait="kernel", algo="two_shot")


def captured(comm):
    import cupy

    groups = mesh(comm)
    x, stream = ones(comm), cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        comm.all_reduce(x)
        early = stream.end_capture()
        for group, _ in groups[1:]:
            ones(group)
        stream.begin_capture()
        for group, _ in groups[1:]:
            group.all_reduce(x)
        graph = stream.end_capture()
        for iteration in range(3):
            x.fill(comm.rank + iteration)
            (graph if iteration % 2 == 0 else early).launch(stream)
            assert_equal(x.get(), np.full(1000, 6 + 4 * iteration, np.float32))
            ones(groups[1 + iteration % 2][0])
        comm.shrink()
        ones(comm.split(0, ordered=True))
        comm.barrier()
        if comm.rank == 0:
            graph.launch(stream)
        error = until(comm.async_error, "the fault", CALL_SECONDS)
        assert comm.rank or "capture it again" in str(error), error
        stream.synchronize()


def test_graphs_of_children_and_parent_replay_between_other_calls(pool):
    pool.run(4, captured, cuda_blocks=2)


def captured_before_the_parents_first_call(comm):
    """The replay must wait for the parent's peers, which its capture knew nothing of."""
    import cupy

    from elastic_comm.cuda.device import abi, driver
    from elastic_comm.cuda.intranode import context_slots

    child = comm.split(0, -comm.rank, ordered=True)
    y = ones(child, 300_000)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        child.all_reduce(y, op="avg")
        graph = stream.end_capture()
        xs = [
            cupy.asarray(np.full(300_000, iteration + comm.rank, np.float32))
            for iteration in range(10)
        ]
        for x in xs:
            comm.all_reduce(x)
            graph.launch(stream)
        for iteration, x in enumerate(xs):
            assert_equal(x.get(), np.full(300_000, 2 * iteration + 1, np.float32))
    backend = intranode_of(comm)
    address, whole_params = (
        backend.scratches.own.address + context_slots.WHOLE_PARAMS_OFFSET,
        abi.GroupParams(),
    )
    driver.check(
        driver.cu.cuMemcpyDtoHAsync(
            ctypes.addressof(whole_params), address, ctypes.sizeof(whole_params), 0
        )
    )
    cupy.cuda.Device().synchronize()
    assert whole_params.peers == 0b11 and comm.async_error() is None


def test_a_childs_graph_may_be_older_than_the_parents_set_up(pool):
    pool.run(2, captured_before_the_parents_first_call, cuda_blocks=2)


def captured_after_a_child(comm):
    import cupy

    child, x = comm.split(0, -comm.rank, ordered=True), ones(comm)
    ones(child)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        comm.all_reduce(x)
        graph = stream.end_capture()
        graph.launch(stream)
        assert_equal(x.get(), np.full(1000, 2, np.float32))
    assert comm.async_error() is None


def test_a_capture_takes_the_scratch_back_from_a_child(pool, wait):
    pool.run(2, captured_after_a_child, cuda_wait=wait)


def faults(comm):
    child = comm.split(comm.rank // 2, -comm.rank, ordered=True)
    x = ones(comm)
    ones(child)
    with pytest.raises(ec.MismatchError) as caught:
        comm.barrier()
        child.all_reduce(x[: 999 if comm.rank == 3 else 1000])
        comm.all_reduce(x, blocking=False).wait()
    if comm.rank >= 2:
        assert "float32[999]" in str(caught.value) and "float32[1000]" in str(caught.value)
    comm.shrink()
    with pytest.raises((ec.CommError, ec.MismatchError)):
        child.all_reduce(x, blocking=False).wait()
    child = comm.split(comm.rank // 2, -comm.rank, ordered=True)
    ones(child)
    comm.barrier()
    if comm.rank == 3:
        child.all_reduce(x, timeout=0.3)
    error = until(comm.async_error, "the timeout", CALL_SECONDS)
    assert isinstance(error, ec.Timeout), error
    assert "waiting for rank 2" in str(error) and "in all_reduce(float32[1000]" in str(error)
    comm.shrink()
    ones(comm)


def test_a_fault_in_a_child_names_the_parents_ranks_and_fails_all(pool, wait):
    pool.run(4, faults, cuda_wait=wait)


def in_blocking_calls(comm):
    import cupy

    groups = comm, comm.split(comm.rank // 2), comm.split(comm.rank % 2)
    x = ones(comm)
    for group in groups:
        group.all_reduce(x)
    stream = cupy.cuda.get_current_stream()
    with never_through_the_host(comm):
        keep_stream_busy(0.5)
        for group in (*groups, groups[1]):
            group.all_reduce(x)
        assert not stream.done, "a call waited for the GPU"
    assert_equal(x.get(), np.full(1000, 16 * 32, np.float32))
    with pytest.raises(ec.MismatchError, match=r"all_reduce\(float32\[999\], op=sum, on the GPU"):
        comm.split(0).all_reduce(x[: 999 if comm.rank else 1000])


def test_blocking_calls_of_any_child_run_in_kernels(pool):
    pool.run(4, in_blocking_calls)


def in_opposite_orders(comm):
    import cupy

    ones(comm)
    groups, way = [comm.split(0), comm.split(0, ordered=comm.rank == 0), comm], 1 - 2 * comm.rank
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in groups]

    def call(index, blocking=True):
        x = cupy.asarray(np.full(1000, index + comm.rank, np.float32))
        cupy.cuda.get_current_stream().synchronize()
        with streams[index]:
            return groups[index].all_reduce(x, blocking=blocking)

    def check(results):
        cupy.cuda.Device().synchronize()
        for index, x in results.items():
            assert_equal(x.get(), np.full(1000, 2 * index + 1, np.float32))

    works = {index: call(index, blocking=False) for index in (0, 1, 2)[::way]}
    check({index: work.wait() for index, work in works.items()})
    check({index: call(index) for index in (0, 2)[::way]})
    check({0: call(0) if comm.rank else call(0, blocking=False).wait()})
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        for _ in range(20):
            futures = {index: threads.submit(call, index) for index in (0, 1)[::way]}
            check({index: future.result() for index, future in futures.items()})


def with_warnings(comm):
    return warnings_during(in_opposite_orders, comm)


def test_children_that_promise_no_order_may_be_called_in_any(pool):
    for (warning,) in pool.run(2, with_warnings):
        assert "ordered=True" in warning


def crossed(comm):
    first, second = comm.split(0, ordered=True), comm.split(0, ordered=True)
    x = ones(first)
    ones(second)
    with pytest.raises(ec.MismatchError):
        (second if comm.rank else first).all_reduce(x, blocking=False).wait()


def test_calls_on_two_children_of_the_same_ranks_never_pair(pool):
    pool.run(2, crossed)


def one_dies(comm):
    groups = mesh(comm)
    xs = [ones(group) for group, _ in groups]
    with pytest.raises(ec.PeerLost, match="rank 3"):
        comm.barrier()
        if comm.rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        works = [g.all_reduce(x, blocking=False) for (g, _), x in zip(groups, xs, strict=True)]
        works[-1].wait()
    comm.shrink()
    ones(comm.split(comm.rank // 2, ordered=True))
    ones(comm)


def test_a_death_frees_the_streams_of_all_groups(pool):
    results(pool.start(pool.job(4), one_dies)[:3])


def pending_everywhere(comm):
    import cupy

    child = comm.split(0, -comm.rank, ordered=True)
    x = ones(comm)
    ones(child)
    if comm.rank == 1:
        return until(comm.async_error, "the abort", CALL_SECONDS) and None
    works = [group.all_reduce(x, blocking=False) for group in (child, comm, child)]
    works.append(child.recv(cupy.empty_like(x), 0, blocking=False))
    threading.Timer(0.2, comm.abort).start()
    cupy.cuda.get_current_stream().synchronize()
    for work in works:
        with pytest.raises(ec.Revoked, match="aborted"):
            work.wait()


def test_abort_fails_what_is_pending_on_the_parent_and_a_child(pool, wait):
    pool.run(2, pending_everywhere, cuda_wait=wait)


def from_one_thread():
    import cupy

    comms = ec.init_all([0, 0], timeout=STREAM_SECONDS)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        children = list(threads.map(lambda comm: comm.split(0, -comm.rank, ordered=True), comms))
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in comms]
    xs = [cupy.asarray(np.full(50_000, rank + 1, np.float32)) for rank in range(2)]
    y, works = cupy.empty_like(xs[0]), []
    for child, stream, x in zip(children, streams, xs, strict=True):
        with stream:
            works.append(child.all_reduce(x, blocking=False))
    [work.wait() for work in works]
    works = [children[0].recv(y, 0, blocking=False), children[1].send(xs[1], 1, blocking=False)]
    [work.wait() for work in works]
    assert_equal(y.get(), np.full(50_000, 3, np.float32))
    for comm in comms:
        comm.close()


def test_one_thread_makes_the_calls_of_all_ranks_of_a_child(pool):
    pool.alone(from_one_thread)


def many_splits(comm):
    usage = []
    for _ in range(4):
        for _ in range(50):
            comm.shrink()
            ones(comm.split(0, -comm.rank, ordered=True))
            ones(comm)
        for iteration in range(100):
            ones(comm.split(0, comm.rank * (iteration % 2 * 2 - 1)))
        comm.barrier()
        usage.append((free_bytes(), descriptors()))
        comm.barrier()
    assert_flat(usage)


@pytest.mark.gpu_alone
def test_memory_stays_flat_over_200_generations_and_600_children(pool):
    pool.run(2, many_splits)
