"""Small calls between processes that share a GPU, which run no kernel."""

import itertools
import os
import signal
import time

import numpy as np
import pytest
from gpu_reference import assert_equal, reduced
from gpu_workers import intranode_of, keep_stream_busy, results
from support.workers import until
from test_gpu_collectives import everybodys, other_collectives

import elastic_comm as ec
from elastic_comm.cuda.intranode.control_block import CELL_BYTES

pytestmark = pytest.mark.gpu


def kernels_planned(comm):
    return sum(each.function is not None for each in intranode_of(comm).launch_cache.values())


def every_small_call(comm):
    import cupy

    for elements, op in itertools.product((0, 1, 255, 256, CELL_BYTES // 4), ("sum", "avg")):
        parts = everybodys(comm, np.float32, elements)
        padded = cupy.asarray(np.full(elements + 8, 7, "f4"))
        comm.all_reduce(cupy.asarray(parts[comm.rank]), padded[3:-5], op)
        expected = np.pad(reduced(parts, op), (3, 5), constant_values=7)
        assert_equal(padded.get(), expected, f"{op} of {elements}")
    for nbytes in (1, 2, 7, 1021):
        parts, padded = everybodys(comm, np.uint8, nbytes), cupy.asarray(np.full(2000, 7, "u1"))
        comm.broadcast(cupy.asarray(parts[comm.rank]), 1, padded[1 : nbytes + 1])
        assert_equal(padded.get(), np.pad(parts[1], (1, 1999 - nbytes), constant_values=7))
    other_collectives(comm, None, 91)
    assert not kernels_planned(comm)
    other_collectives(comm, [183, 0, 11])
    before = kernels_planned(comm)
    comm.all_reduce(cupy.empty(CELL_BYTES // 4 + 1, np.float32))
    assert kernels_planned(comm) == before + 1


def non_contiguous_views(comm):
    import cupy

    parts = everybodys(comm, np.float32, 5 * comm.size)
    stride = 2 if comm.rank else 1
    x = cupy.asarray(np.repeat(parts[comm.rank], stride))[::stride]
    out = cupy.asarray(np.zeros(10 * comm.size, np.float32))
    comm.all_to_all(x, out[::2])
    expected = np.zeros(10 * comm.size, np.float32)
    expected[::2] = np.concatenate([part.reshape(-1, 5)[comm.rank] for part in parts])
    assert_equal(out.get(), expected, "all_to_all")
    assert_equal(comm.all_reduce(x).get(), reduced(parts), "all_reduce")


def among_kernels_and_streams(comm):
    """Each call needs the result of the one before, and the ranks go at different paces."""
    import cupy

    x = cupy.asarray(np.ones(CELL_BYTES // 4, np.int64))
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    keep_stream_busy(0)
    cupy.cuda.Device().synchronize()
    for iteration in range(30):
        with streams[iteration // 2 % 2]:
            if iteration % 7 == comm.rank:
                keep_stream_busy(0.002)
            work = comm.all_reduce(x[:100] if iteration % 3 else x, blocking=False)
    work.wait()
    assert x[:100].get().tolist() == [comm.size**30] * 100
    assert set(x[100:].get().tolist()) == {comm.size**10}


@pytest.mark.parametrize(
    "calls", [non_contiguous_views, among_kernels_and_streams, every_small_call]
)
def test_results(pool, calls):
    pool.run(3, calls)


def sizes_differ(comm, elements):
    import cupy

    comm.all_reduce(cupy.empty(4, np.float32), blocking=False).wait()
    comm.barrier()
    with pytest.raises(ec.MismatchError, match=rf"float32\[{elements}\]"):
        x = cupy.empty(elements if comm.rank else 4, np.float32)
        comm.all_reduce(x, blocking=False).wait()
    cupy.cuda.get_current_stream().synchronize()


@pytest.mark.parametrize("elements", [5, CELL_BYTES], ids=["both small", "one takes a kernel"])
def test_different_calls_are_a_mismatch(pool, elements):
    pool.run(2, sizes_differ, elements)


def one_is_late(comm):
    import cupy

    x = comm.all_reduce(cupy.empty(4, np.float32), blocking=False).wait()
    comm.barrier()
    if comm.rank:
        return until(comm.async_error, "the peer's timeout")
    with pytest.raises(ec.Timeout, match="waiting for rank 1"):
        comm.all_reduce(x, blocking=False, timeout=0.1).wait()
    cupy.cuda.get_current_stream().synchronize()


def test_a_timeout_names_the_late_rank_and_frees_the_stream(pool):
    pool.run(2, one_is_late)


def frozen_before_its_reduction(comm):
    """Rank 0 gives up and overwrites its cell, while rank 1 has yet to read it."""
    import cupy

    x, other = (cupy.asarray(np.full(4, value, np.float32)) for value in (1, 100))
    comm.all_reduce(x, blocking=False).wait()
    frozen = int(comm.broadcast(np.array([os.getpid()]), root=1)[0])
    keep_stream_busy(0.1 * comm.rank)
    works = [comm.all_reduce(x, blocking=False, timeout=None if comm.rank else 0.4)]
    if comm.rank:
        os.kill(frozen, signal.SIGSTOP)
    else:
        works.append(comm.all_reduce(other, blocking=False))
        until(works[-1].done, "the timeout")
        time.sleep(0.05)
        os.kill(frozen, signal.SIGCONT)
    for work in works:
        with pytest.raises(ec.CommError):
            work.wait()


def test_a_frozen_rank_never_takes_a_later_calls_data_for_its_result(pool):
    pool.run(2, frozen_before_its_reduction)


def one_dies(comm):
    import cupy

    totals = []
    for step in comm.steps(4):
        with step:
            x = comm.all_reduce(cupy.asarray(np.ones(4, np.float32)))
            if (comm.generation, comm.rank, step.index) == (1, 2, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            comm.all_reduce(x)
        if step.committed:
            totals.append(x.get()[0])
    return totals


def test_survivors_of_a_kill_go_on(pool):
    assert results(pool.start(pool.job(3), one_dies)[:2]) == [[9, 4, 4, 4]] * 2
