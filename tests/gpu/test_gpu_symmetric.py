"""Arrays from `comm.empty`, which peers read in place, and windows, which they also write."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from gpu_reference import assert_equal, contribution, reduced
from gpu_workers import CALL_SECONDS, as_streams, intranode_of, keep_stream_busy, results
from support.commands import ROOT
from support.workers import until
from test_gpu_collectives import everybodys
from test_gpu_faults import free_bytes, ones
from test_gpu_graphs import captured

import elastic_comm as ec
from elastic_comm.cuda import header

pytestmark = pytest.mark.gpu


def is_mapped(comm, x):
    regions = intranode_of(comm)._regions
    address = x.data_ptr() if hasattr(x, "data_ptr") else x.data.ptr
    return regions.addresses(regions.find(address, 1))


def symmetric(comm, values):
    x = comm.empty(values.shape, values.dtype)
    x.set(values)
    until(lambda: is_mapped(comm, x), "the peers' mappings", CALL_SECONDS)
    return x


def last_call_zero_copy(comm):
    zero_copy = list(intranode_of(comm).launch_cache.values())[-1].arguments._values[-1]
    return zero_copy.input[comm.rank] > 1, zero_copy.output[comm.rank] > 1


def every_collective(comm, zero_copy_ranks):
    import cupy

    rank, size, root = comm.rank, comm.size, comm.size - 1
    parts = everybodys(comm, np.float32, size * 50_004)
    x, out = (
        symmetric(comm, values) if rank in zero_copy_ranks else cupy.asarray(values)
        for values in (parts[rank], np.zeros_like(parts[rank]))
    )
    comm.barrier()
    blocks = [np.split(part, size) for part in parts]
    mine, own = [block[rank] for block in blocks], x.reshape(size, -1)[rank]
    joined = np.concatenate([blocks[r][r] for r in range(size)])

    assert_equal(comm.all_reduce(x, out).get(), reduced(parts), "all_reduce")
    assert last_call_zero_copy(comm)[0] == (rank in zero_copy_ranks)
    assert_equal(comm.all_reduce(x, cupy.empty_like(x)).get(), reduced(parts), "to ordinary memory")
    for cut in (slice(1, None), slice(4, -1), slice(None, None, 2)):
        assert_equal(comm.all_reduce(x[cut], out[cut]).get(), reduced(parts)[cut], cut)
    assert_equal(comm.broadcast(x, root, out).get(), parts[root], "broadcast")
    assert_equal(comm.all_gather(own, out).get(), joined, "all_gather")
    assert_equal(comm.reduce_scatter(x).get(), reduced(mine), "reduce_scatter")
    assert_equal(comm.scatter(x, root=root).get(), mine[root], "scatter")
    assert_equal(comm.all_to_all(x, out).get(), np.concatenate(mine), "all_to_all")
    counts = [len(own)] * size
    assert_equal(comm.all_to_all(x, out, counts, counts).get(), np.concatenate(mine), "with counts")
    gathered, total = comm.gather(own, root=root), comm.reduce(x, out, root=root)
    if rank == root:
        assert_equal(gathered.get(), joined, "gather")
        assert_equal(total.get(), reduced(parts), "reduce")
    assert_equal(comm.all_reduce(x).get(), reduced(parts), "in place")
    comm.barrier()


@pytest.mark.parametrize("protocol", ["one_shot", "two_shot"])
@pytest.mark.parametrize(
    ("size", "zero_copy_ranks"),
    [(2, [0, 1]), (3, [1]), (4, range(4)), (7, range(7)), (9, range(1, 9))],
)
def test_all_ranks_are_zero_copy_or_only_some(pool, protocol, size, zero_copy_ranks):
    settings = {"cuda_protocol": protocol, "cuda_blocks": 3}
    pool.alone(as_streams, size, every_collective, zero_copy_ranks, settings)


def between_processes(comm):
    ones(comm)
    every_collective(comm, range(comm.size))


def test_processes_map_each_others_arrays_in_the_background(pool):
    pool.run(2, between_processes, cuda_wait="kernel", cuda_protocol="two_shot")


def overwritten_at_once(comm):
    """Each array changes as soon as the stream allows, while ranks lag alternately."""
    import cupy

    base = cupy.asarray(np.arange(600_000, dtype=np.int32))
    x, out = symmetric(comm, base.get()), symmetric(comm, base.get())
    kept = [cupy.empty_like(base) for _ in range(24)]
    cupy.add(base, 0, out=x)
    comm.barrier()
    for index, copy in enumerate(kept):
        if index % 5 == comm.rank:
            keep_stream_busy(0.001)
        cupy.add(base, index * (comm.rank + 1), out=x)
        comm.all_reduce(x, out) if index % 3 else comm.broadcast(x, 1, out)
        cupy.add(out, 0, out=copy)
        cupy.add(base, 0, out=out)
    for index, copy in enumerate(kept):
        ramp = base.get()
        assert_equal(copy.get(), 3 * ramp + 6 * index if index % 3 else ramp + 2 * index, index)
    comm.barrier()


def test_nobody_reads_an_array_after_its_owners_call(pool):
    pool.alone(as_streams, 3, overwritten_at_once, {"cuda_protocol": "two_shot"})


def owner_gives_up(comm):
    """Rank 0 times out while rank 1 still reads, and their hosts tell each other nothing."""
    x, tracker = comm.empty(1 << 30, np.uint8), intranode_of(comm).tracker
    comm.barrier()
    graph = captured(comm.broadcast, x, timeout=0.3 if comm.rank else 0.002)
    graph.upload()
    tracker.poll = lambda: None
    comm.barrier()
    time.sleep(0 if comm.rank else 0.05)
    graph.launch()
    until(lambda: tracker.failed, "this rank's own failure", 5)
    intranode_of(comm).drain = lambda group: None


def test_a_reader_fails_if_the_owner_has_taken_its_array_back(pool):
    pool.alone(as_streams, 2, owner_gives_up, {"cuda_blocks": 1})


def through_a_kill(comm):
    x, sums = comm.empty(1 << 20, np.float32), []
    for step in comm.steps(4):
        with step:
            x.set(np.ones(x.shape, x.dtype))
            comm.all_reduce(x)
            if (step.index, comm.rank) == (1, 2):
                os.kill(os.getpid(), signal.SIGKILL)
        if step.committed:
            sums.append(set(x.get()))
    return (
        sums[0],
        sums[-1],
        last_call_zero_copy(comm),
        len(intranode_of(comm)._regions._peer_mappings),
    )


def test_an_array_serves_in_every_generation(pool):
    job = pool.job(3, cuda_wait="kernel", cuda_protocol="two_shot")
    assert results(pool.start(job, through_a_kill)[:2]) == [({3}, {2}, (True, True), 1)] * 2


def growing_arrays(comm):
    ones(comm)
    comm.barrier()
    before, regions = free_bytes(), intranode_of(comm)._regions
    for megabytes in (4, 4, 16, 64, 2):
        x = symmetric(comm, np.ones(megabytes << 18, "f4"))
        assert comm.all_reduce(x, blocking=False).wait().get()[-1] == 2
        del x
        gc.collect()
        assert len(regions) == 1
    comm.barrier()
    assert before - free_bytes() <= 8 << 20
    with pytest.raises(MemoryError, match="symmetric memory on GPU 0"):
        comm.empty(1 << 40, np.uint8)
    return symmetric(comm, np.ones(1 << 18, "f4")), comm.barrier()


def outlives_its_communicator(comm):
    x, _ = growing_arrays(comm)
    comm.close()
    assert x.get().sum() == x.size


@pytest.mark.gpu_alone
def test_memory_is_used_again_or_given_back(pool):
    pool.run(2, outlives_its_communicator, cuda_wait="kernel")


def tensors(comm):
    import torch

    ones(comm)
    x = comm.empty((512, 1024), torch.bfloat16)
    assert (x.dtype, x.shape, x.device.index) == (torch.bfloat16, (512, 1024), 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        comm.all_reduce(x)
    assert is_mapped(comm, x)
    for value in range(3):
        x.fill_(value + comm.rank)
        graph.replay() if value else comm.all_reduce(x)
        assert x.unique().tolist() == [2 * value + 1]


def test_a_capture_waits_until_a_tensor_is_mapped(pool):
    pool.run(2, tensors, cuda_wait="kernel", cuda_protocol="two_shot")


def pass_round(comm):
    import cupy

    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    window, fetched = comm.window((2, 5000), np.int32), cupy.empty(5000, np.int32)
    sent = [cupy.asarray(contribution(np.int32, 5000, comm.rank, seed)) for seed in range(3)]
    assert not window.array.get().any()
    comm.barrier()
    for seed, x in enumerate(sent):
        keep_stream_busy(0.02 * (comm.rank == seed))
        window.put(x, right, offset=5000)
        window.signal(right)
        window.wait_signal(left)
        assert_equal(window.array[1].get(), contribution(np.int32, 5000, left, seed))
        assert_equal(window.get(fetched, right, 5000).get(), x.get())
        window.signal(left, channel=1)
        window.wait_signal(right, channel=1)
    for error, words, call in (
        (ValueError, "do not fit", lambda: window.put(sent[0], right, 5001)),
        (ValueError, "do not fit", lambda: window.get(fetched, right, -1)),
        (ValueError, "dst=9", lambda: window.signal(9)),
        (ValueError, "channel=1024", lambda: window.wait_signal(left, 1024)),
        (ValueError, "contiguous array on GPU", lambda: window.put(np.ones(1, "i4"), right)),
        (TypeError, "the window has int32", lambda: window.put(fetched.view("f4"), right)),
        (ValueError, r"float32\[1\], float32\[2\]", lambda: comm.window(comm.rank + 1)),
        (MemoryError, "rank 0 cannot", lambda: comm.window(1 << 40)),
    ):
        with pytest.raises(error, match=words):
            call()
    ones(comm)


def test_put_get_and_signals(pool):
    pool.run(3, pass_round)


def skips_a_signal(comm, both_discard):
    causes = []
    for step in comm.steps(1):
        with step:
            window = comm.window(1, np.float32)
            if not causes and (both_discard or comm.rank == 0):
                step.discard()
            if comm.rank == 1:
                window.wait_signal(0)
            elif causes:
                window.signal(1)
        if not step.committed:
            causes.append(comm.async_error())
    assert "rank 0" in str(causes[0]) and "has discarded its step" in str(causes[0]), causes


@pytest.mark.parametrize("both_discard", [False, True])
def test_a_discard_that_skips_a_signal_waits_for_no_timeout(pool, both_discard):
    pool.run(2, skips_a_signal, both_discard)


def signals_and_discards(comm):
    """Rank 1 waits for that signal, and then for long after rank 0's vote for that of rank 2."""
    window, attempts = comm.window(1, np.float32), 0
    for step in comm.steps(1):
        attempts += 1
        with step:
            if attempts == 1 and comm.rank == 1:
                window.wait_signal(0)
                keep_stream_busy(1.0)
                window.wait_signal(2)
            elif attempts == 1:
                if comm.rank == 0:
                    step.discard()
                time.sleep(0.1 + comm.rank)
                window.signal(1)
        assert step.committed == (attempts == 2)
    return attempts, comm.generation


def test_a_discard_that_skips_no_signal_costs_no_generation(pool):
    assert pool.run(3, signals_and_discards) == [(2, 1)] * 3


def signal_never_comes(comm):
    window = comm.window(4)
    for step in comm.steps(1):
        with step:
            if comm.rank == 1:
                time.sleep(0.2)
                os.kill(os.getpid(), signal.SIGKILL)
            if comm.size == 2:
                window.wait_signal(1)
        if step.committed:
            with pytest.raises(ec.CommError):
                window.signal(0)
            return comm.size


def test_a_wait_for_a_dead_peers_signal_fails_the_step_and_retires_the_window(pool):
    assert pool.start(pool.job(2), signal_never_comes)[0].result() == 1


WAITING_KERNEL = """
extern "C" __global__ void meet(elastic::Window window, int* outcome) {
  const bool met = window.barrier(0);
  if (threadIdx.x == 0) *outcome = met ? 1 : window.aborted() ? 2 : 3;
}"""


def own_kernel_waits(comm):
    import cupy

    meet = cupy.RawKernel(header() + WAITING_KERNEL, "meet", options=("--std=c++17",))
    outcome = cupy.asarray(np.zeros(1, np.int32))  # First, since compiling needs a context.
    meet.compile()

    def run(handle):
        meet((1,), (32,), (handle, outcome))
        return outcome.get()[0]

    window = comm.window(1)
    handle = window.handle
    assert run(handle) == 1
    if comm.rank == 0:
        assert run(handle) == 2
    error = until(comm.async_error, "the timeout", CALL_SECONDS)
    assert isinstance(error, ec.Timeout) and "waiting for rank 1" in str(error), error
    comm.shrink()
    if comm.rank == 0:
        assert run(handle) == 2
    error = until(comm.async_error, "the fault", CALL_SECONDS)
    assert ("rank 0" if comm.rank else "window of an earlier generation") in str(error)


def test_a_users_kernel_ends_at_the_timeout_and_with_a_stale_window(pool):
    pool.run(2, own_kernel_waits, timeout=4)


def test_the_fused_example_gives_the_right_result(tmp_path):
    command = [sys.executable, ROOT / "examples" / "fused_all_reduce.py", "--ranks", "3"]
    said = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60)
    assert "times as fast" in said


def after_millions_of_allocations(comm):
    regions, first = intranode_of(comm).regions, comm.empty(1 << 16, np.float32)
    regions._serials = itertools.count(regions.find(first.data.ptr, 1).serial + (1 << 21))
    second = comm.empty(1 << 16, np.float32)
    first.fill(1)
    second.fill(2)
    assert set(comm.all_gather(first).get()) == {1}
    assert last_call_zero_copy(comm)[0]


def test_arrays_are_told_apart_after_their_serial_numbers_wrap(pool):
    pool.run(2, after_millions_of_allocations, cuda_wait="kernel", cuda_protocol="one_shot")
