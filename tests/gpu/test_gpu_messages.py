"""send and recv of GPU arrays."""

import concurrent.futures
import os
import signal
import threading
import time
import weakref
from unittest import mock

import numpy as np
import pytest
from gpu_reference import assert_equal, contribution
from gpu_workers import (
    CALL_SECONDS,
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

SMALL, LARGE = 1000, 5_000_003  # Of int32. The second takes more cells than one peer gets.


def message(elements, rank, seed=0):
    return np.arange(elements, dtype=np.int32) * (rank + 1) + seed


def arrays_for(comm, elements, seed=0):
    import cupy

    return cupy.asarray(message(elements, comm.rank, seed)), cupy.zeros(elements, cupy.int32)


def neighbours(comm):
    return (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size


def meet(comm):
    """The first small message to a peer goes through the host."""
    left, right = neighbours(comm)
    x, y = arrays_for(comm, 1)
    comm.send(x, right)
    comm.recv(y, left)
    comm.barrier()


def lengths_and_layouts(comm):
    import cupy

    meet(comm)
    cuts = [slice(4, 4 + n) for n in (0, 1, 32767, 32768, (4 << 20) + 1, 21 << 20)]
    cuts += [slice(1, 900, 3), slice(None, None, -2)]
    sent = contribution(np.uint8, 22 << 20, 0)
    x = cupy.asarray(sent)
    for cut in cuts:
        y, expected = cupy.zeros_like(x), np.zeros_like(sent)
        comm.send(x[cut], 1) if comm.rank == 0 else comm.recv(y[cut], 0)
        expected[cut] = sent[cut] * comm.rank
        assert_equal(y.get(), expected, cut)


def test_messages_of_any_length_and_layout(pool):
    pool.run(2, lengths_and_layouts)


def without_device_memory(comm):
    return warnings_during(lengths_and_layouts, comm)


def test_without_the_cuda_transport_messages_go_through_pinned_memory(pool):
    silent, (warning,) = pool.run(2, without_device_memory, transports="shm,tcp")
    assert silent == [] and "cuda is not among its transports" in warning


def in_stream_order(comm):
    """The sender's stream is far behind both hosts, and overwrites each input at once."""
    import cupy

    meet(comm)
    for elements in (SMALL, LARGE):
        base, x = arrays_for(comm, elements)
        outputs = [cupy.empty_like(x) for _ in range(3)]
        cupy.add(base, 1, out=x)
        stream = cupy.cuda.get_current_stream()
        stream.synchronize()
        comm.barrier()
        keep_stream_busy(0.7 if comm.rank == 0 else 0)
        with never_through_the_host(comm):
            for index, out in enumerate(outputs):
                if comm.rank == 0:
                    comm.send(cupy.add(base, index, out=x), 1)
                else:
                    cupy.add(comm.recv(x, 0), 100, out=out)
        assert not stream.done, "a call waited for the GPU"
        for index, out in enumerate(outputs if comm.rank else ()):
            assert_equal(out.get(), message(elements, 0, 100 + index))


def test_blocking_calls_are_ordered_on_the_stream_and_do_not_wait_for_it(pool, wait):
    pool.run(2, in_stream_order, cuda_wait=wait)


def sends_first(comm, x, y, left, right):
    works = comm.send(x, right, blocking=False), comm.recv(y, left, blocking=False)
    [work.wait() for work in works]


def receives_first(comm, x, y, left, right):
    import cupy

    work = comm.recv(y, left, blocking=False)
    cupy.cuda.Device().synchronize()
    comm.send(x, right)
    work.wait()


def blocks_in_recv(comm, x, y, left, right):
    comm.send(x, right, blocking=False)
    comm.recv(y, left)


def in_a_batch(comm, x, y, left, right):
    with comm.batch():
        comm.send(x, right)
        comm.all_reduce(x[:1].copy().view(np.float32))
        comm.recv(y, left)


def around_a_collective(comm, x, y, left, right):
    work = comm.send(x, right, blocking=False)
    if comm.rank % 2:
        comm.recv(y, left)
    comm.all_reduce(x[:1].copy().view(np.float32))
    if not comm.rank % 2:
        comm.recv(y, left)
    work.wait()


def across_a_collective(comm, x, y, left, right):
    """Rank 1's receive lies behind a collective that rank 0 makes only once it has sent."""
    total = x[:1].copy().view(np.float32)
    if comm.rank == 0:
        comm.send(x, right)
    comm.all_reduce(total)
    comm.recv(y, left)
    if comm.rank:
        comm.send(x, right)


def overwrites_at_once(comm, x, y, left, right):
    work = comm.send(x, right, blocking=False)
    x.fill(-1)
    comm.recv(y, left)
    work.wait()


def in_place(comm, x, y, left, right):
    y[...] = x
    with comm.batch():
        comm.send(y[::-1], right)
        comm.recv(y[::-1], left)


def in_place_receiving_first(comm, x, y, left, right):
    y[...] = x
    keep_stream_busy(0.05 * comm.rank)
    with comm.batch():
        comm.recv(y, left)
        comm.all_reduce(x[:1].copy().view(np.float32))
        comm.send(y, right)


def from_two_threads(comm, x, y, left, right):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        receiving = thread.submit(comm.recv, y, left)
        time.sleep(0.02)
        comm.send(x, right)
        receiving.result()


def exchanges(comm):
    meet(comm)
    comm.all_reduce(arrays_for(comm, 1)[0].view(np.float32))
    left, right = neighbours(comm)
    ways = sends_first, receives_first, blocks_in_recv, in_a_batch, around_a_collective
    with never_through_the_host(comm):
        for seed, exchange in enumerate(
            (
                *ways,
                across_a_collective,
                overwrites_at_once,
                in_place,
                in_place_receiving_first,
                from_two_threads,
            )
        ):
            for elements in (SMALL, LARGE):
                x, y = arrays_for(comm, elements, seed)
                exchange(comm, x, y, left, right)
                assert_equal(y.get(), message(elements, left, seed), exchange.__name__)


@pytest.mark.parametrize(
    ("size", "settings"),
    [(2, {}), (3, {"cuda_wait": "kernel"}), (2, {"cuda_protocol": "copy_engine"})],
    ids=["stream", "kernel", "copy_engine"],
)
def test_exchanges_that_work_on_the_host_work_on_one_stream(pool, size, settings):
    pool.run(size, exchanges, **settings)


def behind_a_waiting_collective(comm):
    """The very first message, whose memory is mapped while the receiver's stream stands still."""
    x, y = arrays_for(comm, LARGE)
    total = comm.all_reduce(x[:1].copy().view(np.float32), blocking=False).wait()
    if comm.rank == 0:
        time.sleep(0.1)
        comm.send(x, 1)
        comm.all_reduce(total)
        return
    work = comm.recv(y, 0, blocking=False)
    comm.all_reduce(total, timeout=5)
    assert_equal(work.wait().get(), message(LARGE, 0))


def test_a_receive_goes_on_while_a_later_collective_waits_for_the_sender(pool, wait):
    pool.run(2, behind_a_waiting_collective, cuda_wait=wait)


def dropped(comm):
    meet(comm)
    x = arrays_for(comm, LARGE)[0]
    comm.recv(x, 0) if comm.rank else comm.send(x, 1)
    array = weakref.ref(x)
    del x
    until(lambda: array() is None, "the array's release", CALL_SECONDS)


def test_a_blocking_call_lets_go_of_its_array(pool):
    pool.run(2, dropped)


def buffered(comm, folder):
    """More than there are cells for, and the sender is gone before the first is received."""
    meet(comm)
    xs = [arrays_for(comm, SMALL, seed) for seed in range(100)]
    if comm.rank == 0:
        for x, _ in xs:
            comm.send(x, 1)
        comm.close()
        return (folder / "gone").touch()
    until((folder / "gone").exists, "the sender's leaving", CALL_SECONDS)
    for seed, (_, y) in enumerate(xs):
        assert_equal(comm.recv(y, 0, blocking=False).wait().get(), message(SMALL, 0, seed))


def test_small_sends_are_buffered(pool, tmp_path):
    pool.run(2, buffered, tmp_path)


def out_of_order(comm):
    """Rank 0 sends to all, also on a child, and they receive from the last to the first."""
    child, (x, y) = comm.split(0, -comm.rank), arrays_for(comm, LARGE)
    if comm.rank == 0:
        works = [comm.send(x, rank, blocking=False) for rank in range(1, comm.size)]
        works += [child.send(x[7:], rank, blocking=False) for rank in range(comm.size - 1)]
        return [work.wait() for work in works]
    if comm.rank + 1 < comm.size:
        comm.recv(np.empty(1), comm.rank + 1)
    assert_equal(child.recv(y[7:], comm.size - 1).get(), message(LARGE, 0)[7:])
    assert_equal(comm.recv(y, 0).get(), message(LARGE, 0))
    if comm.rank > 1:
        comm.send(np.empty(1), comm.rank - 1)


def test_pairs_and_children_do_not_wait_for_each_other(pool):
    pool.run(4, out_of_order)


def to_late_streams(comm):
    """Each receiver's stream is held up, so the first one keeps the sender's only cell."""
    from elastic_comm.cuda.p2p import fifo

    x, y = arrays_for(comm, LARGE)
    keep_stream_busy(0.3 if comm.rank else 0)
    if comm.rank:
        return assert_equal(comm.recv(y, 0).get(), message(LARGE, 0))
    with mock.patch.object(fifo, "MAIN_CELLS", range(1)):
        works = [comm.send(x, rank, blocking=False) for rank in range(1, comm.size)]
        [work.wait() for work in works]


def test_more_receivers_than_the_scratch_has_cells_for(pool):
    pool.run(3, to_late_streams)


def mismatches(comm):
    for sent, asked in [(SMALL, SMALL - 1), (SMALL, LARGE), (LARGE, 0), (LARGE, LARGE - 1)]:
        x, y = arrays_for(comm, asked if comm.rank else sent)
        with pytest.raises(ec.MismatchError) as caught:
            comm.recv(y, 0) if comm.rank else comm.send(x, 1)
            comm.barrier()
        assert f"send(int32[{sent}], on the GPU)" in str(caught.value), caught.value
        assert f"recv(int32[{asked}], on the GPU)" in str(caught.value), caught.value
        comm.shrink()
    with pytest.raises(ec.MismatchError, match=r"recv\(int32\[1000\]\)"):
        comm.recv(message(SMALL, 0), 0) if comm.rank else comm.send(arrays_for(comm, SMALL)[0], 1)
        comm.barrier()


def test_messages_that_differ_are_a_mismatch(pool):
    pool.run(2, mismatches)


def late(comm):
    """First the sender never calls. Then it does, but its stream is late."""
    import cupy

    x, y = arrays_for(comm, LARGE)
    for calls in (False, True):
        with pytest.raises(ec.Timeout, match=r"waiting for rank 0 .* in recv\(int32"):
            if comm.rank == 0 and calls:
                keep_stream_busy(1)
                comm.send(x, 1)
            if comm.rank == 1:
                comm.recv(y, 0, timeout=0.4)
                cupy.cuda.get_current_stream().synchronize()
            raise until(comm.async_error, "the timeout", CALL_SECONDS)
        comm.shrink()
    comm.send(x, 1) if comm.rank == 0 else assert_equal(comm.recv(y, 0).get(), message(LARGE, 0))


def test_a_timeout_names_the_peer_and_frees_the_stream(pool):
    pool.run(2, late)


def cut_short(comm, fault):
    """Rank 0's copies are all queued, behind a kernel that outlasts it."""
    x, y = arrays_for(comm, LARGE)
    if comm.rank == 0:
        keep_stream_busy(1 if fault == "abort" else 5)
        comm.send(x, 1)
        comm.barrier()
        return comm.abort() if fault == "abort" else os.kill(os.getpid(), fault)
    with pytest.raises(ec.PeerLost, match="rank 0"):
        work = comm.recv(y, 0, blocking=False)
        comm.barrier()
        work.wait()
    comm.shrink()
    assert_equal(comm.broadcast(x).get(), message(LARGE, 1))


@pytest.mark.parametrize("fault", ["abort", signal.SIGKILL, signal.SIGSTOP], ids=str)
def test_a_sender_that_is_lost_in_mid_message_fails_the_receive(pool, fault):
    results(pool.start(pool.job(2), cut_short, fault)[fault != "abort" :])


def after_a_failed_kernel(comm):
    """Rank 0's kernel gives up by itself, and its host hears nothing of that for a while."""
    import cupy

    meet(comm)
    x, y = arrays_for(comm, SMALL)
    comm.all_reduce(x.copy().view(np.float32), blocking=False).wait()
    if comm.rank == 1:
        with pytest.raises(ec.Timeout):
            comm.recv(y, 0, blocking=False).wait()
        return
    with mock.patch.object(intranode_of(comm).tracker, "poll"):
        comm.all_reduce(x.view(np.float32), timeout=0.1)
        comm.send(x, 1)
        cupy.cuda.get_current_stream().synchronize()
        time.sleep(0.3)
    assert isinstance(comm.async_error(), ec.Timeout)


def test_what_a_failed_kernel_leaves_is_not_received_as_a_result(pool):
    pool.run(2, after_a_failed_kernel, cuda_wait="kernel")


def after_a_released_receive(comm):
    import cupy

    child, (x, y) = comm.split(comm.rank > 0, ordered=True), arrays_for(comm, SMALL)
    meet(comm)
    total = child.all_reduce(x.copy().view(np.float32), blocking=False).wait()
    if comm.rank == 0:
        keep_stream_busy(1)
        return comm.send(x, 1)
    if comm.rank == 1:
        comm.recv(y, 0)
        work = child.all_reduce(y.view(np.float32), blocking=False)
        time.sleep(0.3)
        comm.revoke()
    else:
        # Its own kernel is not told, as if the news were slow to come.
        with mock.patch.object(intranode_of(comm).tracker, "stop"):
            work = child.all_reduce(total, blocking=False, timeout=1)
            cupy.cuda.get_current_stream().synchronize()
    with pytest.raises(ec.Revoked):
        work.wait()


def test_what_a_failed_receive_leaves_does_not_enter_a_collective(pool):
    pool.run(3, after_a_released_receive, cuda_wait="kernel")


def interrupted(comm):
    _, y = arrays_for(comm, LARGE)
    if comm.rank == 0:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            comm.recv(y, 1)
    assert isinstance(until(comm.async_error, "the revocation", CALL_SECONDS), ec.Revoked)
    comm.shrink()
    meet(comm)


def test_ctrl_c_in_a_blocking_receive_revokes(pool):
    pool.run(2, interrupted)


def generations(comm):
    import cupy

    x, y = cupy.empty(1 << 30, cupy.uint8), cupy.empty(1 << 30, cupy.uint8)
    usage = []
    for elements in (1 << 20, 1 << 20, 1 << 30, 1 << 20):
        for _ in range(5):
            comm.shrink()
            with comm.batch():
                comm.send(x[:elements], 1 - comm.rank)
                comm.recv(y[:elements], 1 - comm.rank)
        comm.barrier()
        usage.append((free_bytes(), descriptors(), threading.active_count()))
        comm.barrier()
    assert_flat(usage)
    del x, y
    cupy.get_default_memory_pool().free_all_blocks()


@pytest.mark.gpu_alone
def test_messages_take_no_memory_of_their_own_and_leave_none(pool):
    pool.run(2, generations)
