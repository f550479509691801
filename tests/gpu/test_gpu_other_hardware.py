"""What other links, GPUs and drivers do differently from the ones at hand."""

import ctypes
from unittest import mock

import numpy as np
import pytest
from gpu_reference import assert_equal, ones, reduced
from gpu_workers import CALL_SECONDS, as_member, intranode_of, keep_stream_busy, results
from support.workers import until
from test_gpu_collectives import everybodys
from test_gpu_fabrics import PINNED, launches_of

from elastic_comm.cuda.device import abi

pytestmark = pytest.mark.gpu


def with_a_torn_line(comm):
    """Rank 0 finds the second half of rank 1's line, while the first has yet to arrive."""
    import cupy

    x = cupy.asarray(np.full(2, comm.rank + 1, np.float32))
    ones(comm, 200_000)
    if comm.rank == 1:
        return comm.all_reduce(x).get().tolist()
    [inbox] = intranode_of(comm).scratches._pinned_links._inboxes.values()
    # A channel's second call uses its first buffer.
    line = (ctypes.c_uint64 * 2).from_address(inbox.memory.host_address + abi.inbox_bytes(0))
    until(lambda: all(line), "the peer's line", CALL_SECONDS)
    word, line[0] = line[0], 0
    work = comm.all_reduce(x, blocking=False)
    status = intranode_of(comm).status
    until(lambda: work.done() or status.awaited_call == work.operation.serial, "the kernel")
    line[0] = word
    return work.wait().get().tolist()


def test_a_line_that_arrives_in_halves_counts_only_once_it_is_whole(pool):
    assert pool.run(2, with_a_torn_line, cuda_wait="kernel", **PINNED) == [[3, 3]] * 2


def in_the_bulk_kernel(comm):
    import cupy

    parts = everybodys(comm, np.float32, 100_003)
    assert_equal(comm.all_gather(cupy.asarray(parts[comm.rank])).get(), np.concatenate(parts))
    assert_equal(comm.all_reduce(cupy.asarray(parts[comm.rank])).get(), reduced(parts))
    in_bulk = [each for each in launches_of(comm) if each.function is each.kernels["bulk"]]
    assert [each.shared_bytes for each in in_bulk] == [0, 0]


def without_buffers_for_tma(settings):
    from elastic_comm.cuda.device import driver, variants

    with (
        mock.patch.object(driver.device_at(0), "bulk_shared_bytes", 0),
        mock.patch.dict(variants._loaded, clear=True),
    ):
        as_member(settings, in_the_bulk_kernel)


def test_code_for_hopper_runs_on_a_gpu_with_less_shared_memory(pool):
    """An NVRTC before 12.8 makes such code for a GPU of compute capability 12."""
    job = pool.job(2, **PINNED)
    results([pool.idle().start(without_buffers_for_tma, {**job, "local_rank": r}) for r in (0, 1)])


def await_all_work_as_in_cuda_12_4():
    import cupy

    from elastic_comm.cuda.device import driver

    missing = RuntimeError('Function "cuCtxRecordEvent" not found')
    with (
        mock.patch.object(driver.cu, "cuDriverGetVersion", lambda: (0, 12040)),
        mock.patch.object(driver.cu, "cuCtxRecordEvent", side_effect=missing),
        cupy.cuda.Stream(non_blocking=True) as stream,
    ):
        keep_stream_busy(0.3)
        with driver.device_at(0).all_work() as is_done:
            until(is_done, "the GPU's work")
        assert stream.done


def test_a_driver_of_cuda_12_4_can_wait_for_all_streams(pool):
    pool.idle().start(await_all_work_as_in_cuda_12_4).result()
