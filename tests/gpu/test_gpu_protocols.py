"""Each protocol against NumPy, and what is particular to it."""

import contextlib
import itertools
import os
import time
from unittest import mock

import numpy as np
import pytest
from gpu_reference import assert_equal, contribution, reduced
from gpu_workers import CALL_SECONDS, Worker, as_streams, intranode_of, keep_stream_busy
from test_gpu_collectives import every_layout, every_length, everybodys, other_collectives
from test_gpu_faults import ones
from test_gpu_graphs import captured, on_a_stream

import elastic_comm as ec

pytestmark = pytest.mark.gpu


def protocols_used(comm):
    return {str(each.protocol) for each in intranode_of(comm).launch_cache.values()}


def all_collectives(comm, protocol, rows):
    size = comm.size
    other_collectives(comm, None, rows)
    other_collectives(comm, [2 * rows + 1, 0, *range(11, 9 + size)], rows)
    assert protocol in protocols_used(comm)


@pytest.mark.parametrize("size", [2, 3, 11])
@pytest.mark.parametrize(("protocol", "rows"), [("ll", 91), ("phases", 20_001), ("ring", 20_001)])
def test_every_collective_by_every_protocol(pool, size, protocol, rows):
    forced = {"ll": "packets", "phases": "two_shot"}.get(protocol, protocol)
    pool.alone(
        as_streams,
        size,
        all_collectives,
        protocol,
        rows,
        {"cuda_protocol": forced, "cuda_blocks": 3},
    )


@pytest.mark.parametrize("protocol", ["packets", "ring", "copy_engine"])
def test_views_of_any_layout(pool, protocol):
    pool.run(2, every_layout, cuda_protocol=protocol)


def whole_numbers(comm):
    """A ring adds in another order, which only whole numbers do not notice."""
    import cupy

    for elements, dtype in itertools.product((0, 1, 1023, 700_001), ("i1", "f2", "f4", "i8")):
        random = np.random.default_rng(elements)
        parts = list(random.integers(0, 2000, (comm.size, elements)).astype(dtype))
        found = comm.all_reduce(cupy.asarray(parts[comm.rank]), op="avg")
        assert_equal(found.get(), reduced(parts, "avg"), f"{elements} of {dtype}")


def test_a_ring_rounds_narrow_floats_once(pool, wait):
    pool.run(3, whole_numbers, cuda_protocol="ring", cuda_wait=wait, cuda_blocks=7)


def between_neighbours_only(comm):
    """Gives each rank's GPU a UUID of its own, and no access to the one opposite."""
    from elastic_comm.cuda.device import driver

    gpus = {bytes([rank]) * 16: rank for rank in range(comm.size)}

    def can_access(_, peer):
        return driver.cu.CUresult.CUDA_SUCCESS, abs(peer - comm.rank) != 2

    with (
        mock.patch.object(driver.device_at(0), "uuid", list(gpus)[comm.rank]),
        mock.patch.object(driver, "visible_devices", lambda: gpus),
        mock.patch.object(driver.cu, "cuDeviceCanAccessPeer", can_access),
    ):
        ones(comm, 100_000)
    return protocols_used(comm), len(intranode_of(comm).scratches.links.stagings)


def test_gpus_that_reach_only_their_neighbours_form_a_ring(pool):
    assert pool.run(4, between_neighbours_only) == [({"ring"}, 2)] * 4


def test_lengths_on_both_sides_of_each_threshold(pool):
    pool.alone(as_streams, 5, every_length, {})


def one_rank_is_non_contiguous(comm):
    """Dense arrays have a kernel of their own, which must work with the general one."""
    import cupy

    for elements in (2, 300, 9000):
        parts = everybodys(comm, np.float32, elements)
        stride = 2 if comm.rank == 1 else 1
        x = cupy.asarray(np.repeat(parts[comm.rank], stride))[::stride]
        out = comm.all_reduce(x, cupy.empty(elements, np.float32), op="avg")
        assert_equal(out.get(), reduced(parts, "avg"))
        joined = comm.all_gather(x)
        assert_equal(joined.get(), np.concatenate(parts))
        blocks = cupy.asarray(np.repeat(np.concatenate(parts), stride))[::stride]
        assert_equal(comm.reduce_scatter(blocks).get(), reduced([parts[comm.rank]] * comm.size))
        assert_equal(comm.all_to_all(blocks).get(), np.tile(parts[comm.rank], comm.size))
        comm.scatter(blocks if comm.rank == 2 else None, out=out, root=2)
        assert_equal(out.get(), parts[comm.rank])


def test_ranks_may_differ_in_the_layout_of_a_small_array(pool):
    pool.alone(as_streams, 8, one_rank_is_non_contiguous, {})


def single_rounds(comm):
    """Whole packs have a kernel of their own. Lengths leave channels and shares short or empty."""
    import cupy

    for elements, stride in itertools.product((4, 132, 9000, 20_004), (1, 1 + (comm.rank == 1))):
        parts = everybodys(comm, np.float32, elements)
        x = cupy.asarray(np.repeat(parts[comm.rank], stride))[::stride]
        out = comm.all_reduce(x, cupy.empty(elements, np.float32), op="avg")
        assert_equal(out.get(), reduced(parts, "avg"), elements)
        assert_equal(comm.all_reduce(out).get(), reduced([reduced(parts, "avg")] * comm.size))
    launches = intranode_of(comm).launch_cache.values()
    assert any(each.function is each.kernels["round"] for each in launches)


@pytest.mark.parametrize(("size", "protocol"), [(3, "one_shot"), (2, "two_shot"), (6, "two_shot")])
def test_the_kernel_for_one_round_works_with_the_general_one(pool, size, protocol):
    pool.alone(as_streams, size, single_rounds, {"cuda_protocol": protocol, "cuda_blocks": 3})


def small_calls_in_quick_succession(comm):
    import cupy

    x = cupy.asarray(np.arange(300 * 700).reshape(300, 700) * (comm.rank + 1))
    out, lengths = cupy.asarray(np.zeros(x.shape, x.dtype)), [1, 700, 33]
    for index in range(len(x)):
        if index % 29 == comm.rank:
            keep_stream_busy(0.001)
        row = index, slice(lengths[index % 3])
        comm.all_reduce(x[row], out=out[row]) if index % 5 else comm.broadcast(x[row], 1, out[row])
    for index, (found, ramp) in enumerate(zip(out.get(), x.get() // (comm.rank + 1), strict=True)):
        ramp[lengths[index % 3] :] = 0
        assert_equal(found, ramp * (10 if index % 5 else 2), index)


def test_a_rank_that_runs_ahead_overwrites_no_ll_line_that_is_still_needed(pool):
    pool.alone(as_streams, 4, small_calls_in_quick_succession, {})


def uneven_exchange(comm):
    """One pair has far more than the others, who thus cannot know how long the call takes."""
    import cupy

    counts = np.array([[5, 0, 17], [1, 0, 2], [900_001, 3, 40]])
    parts = [contribution(np.int32, counts[rank].sum(), rank) for rank in range(3)]
    blocks = [np.split(part, np.cumsum(row)[:-1]) for part, row in zip(parts, counts, strict=True)]
    x, sent, received = cupy.asarray(parts[comm.rank]), counts[comm.rank], counts[:, comm.rank]
    out = comm.all_to_all(x, None, sent, received)
    assert_equal(out.get(), np.concatenate([block[comm.rank] for block in blocks]))
    assert protocols_used(comm) == {"phases"}
    with pytest.raises(ec.MismatchError, match="differ in the counts"):
        comm.all_to_all(x, None, sent, received + np.array([comm.rank == 1, 0, 0]), blocking=False)
        comm.all_reduce(x[:1], blocking=False).wait()


def test_all_to_all_with_counts_runs_in_a_kernel(pool, wait):
    pool.run(3, uneven_exchange, cuda_wait=wait, cuda_blocks=7)


def batches(comm):
    import cupy

    lengths = [1, 3000, 17, 0, 900] * 4
    parts = [everybodys(comm, np.float32, length, seed) for seed, length in enumerate(lengths)]
    arrays = [cupy.asarray(part[comm.rank]) for part in parts]
    calls = intranode_of(comm).tracker.calls
    before = calls.ticket
    # One rank does without, which the others must not notice.
    with comm.batch() if comm.rank else contextlib.nullcontext():
        for x in arrays:
            comm.all_reduce(x)
        comm.all_reduce(arrays[-1])
        gathered = [comm.all_gather(x) for x in arrays[:3]]
    comm.barrier()
    assert calls.ticket - before == (4 if comm.rank else 24)
    expected = [reduced(part) for part in parts]
    expected[-1] = reduced([expected[-1]] * comm.size)
    for x, wanted in zip(arrays, expected, strict=True):
        assert_equal(x.get(), wanted)
    for x, wanted in zip(gathered, expected, strict=False):
        assert_equal(x.get(), np.tile(wanted, comm.size))


def test_a_batch_shares_launches_among_calls_that_are_independent(pool):
    pool.alone(as_streams, 3, batches, {})


def repeated_calls(comm):
    import cupy

    x, stream = cupy.asarray(np.ones((6, 4), np.int64)), cupy.cuda.get_current_stream()
    comm.all_reduce(x[:0])
    with mock.patch.object(comm._dispatcher, "start", side_effect=AssertionError("the slow path")):
        for view in (x, x[:3], x[:, :1], x[:3]):
            assert comm.all_reduce(view) is view
        assert comm.all_reduce(x, blocking=False, timeout=CALL_SECONDS).wait() is x
    expected = np.full((6, 4), 4)
    expected[:3] *= 4
    expected[:, :1] *= 2
    assert_equal(x.get(), expected)
    graph = captured(comm.all_reduce, x)
    assert_equal(x.get(), expected, "captured, and not run")
    graph.launch(stream)
    assert_equal(x.get(), 2 * expected)
    with pytest.raises(ValueError, match="op='mean'"):
        comm.all_reduce(x, op="mean")
    assert comm.all_reduce(np.ones(1))[0] == 2
    comm.barrier()
    comm.revoke()
    with pytest.raises(ec.Revoked):
        comm.all_reduce(x)
    comm.shrink()
    comm.barrier()
    assert_equal(comm.all_reduce(x, blocking=False).wait().get(), 4 * expected)


def test_the_fast_path_tells_views_apart_and_ends_with_its_generation(pool):
    pool.run(2, on_a_stream, repeated_calls)


def copies_alone(comm):
    """Several rounds of the copy engine, among calls that have kernels."""
    import cupy

    all_collectives(comm, "copy_engine", 1001)
    parts = everybodys(comm, np.uint8, 40_000_002)
    x = cupy.asarray(parts[comm.rank])
    with no_kernels():
        gathered, exchanged = comm.all_gather(x), comm.all_to_all(x, blocking=False).wait()
    assert_equal(gathered.get(), np.concatenate(parts))
    blocks = [np.split(part, comm.size)[comm.rank] for part in parts]
    assert_equal(exchanged.get(), np.concatenate(blocks))


def no_kernels():
    from elastic_comm.cuda.device.driver import Arguments

    return mock.patch.object(Arguments, "launch", side_effect=AssertionError("a kernel ran"))


def test_the_copy_engine_launches_no_kernel(pool, wait):
    pool.run(3, copies_alone, cuda_protocol="copy_engine", cuda_wait=wait)


def copies_that_fail(comm):
    x = ones(comm, 3000)
    deviations = {
        "float32[2999]": lambda: comm.all_gather(x[1:], blocking=False),
        "all_reduce(": lambda: comm.all_reduce(x, blocking=False),
    }
    for words, deviate in deviations.items():
        with pytest.raises(ec.MismatchError) as caught:
            (deviate() if comm.rank == 1 else comm.all_gather(x, blocking=False)).wait()
        assert words in str(caught.value)
        comm.shrink()
        x = ones(comm, 3000)
    with pytest.raises(ec.Timeout, match="waiting for rank 1"):
        if comm.rank == 1:
            # By the time that it runs, the others have passed their semaphores without it.
            keep_stream_busy(1.5)
        comm.all_gather(x, blocking=False, timeout=5 if comm.rank == 1 else 0.3).wait()
    comm.shrink()
    assert_equal(comm.all_gather(ones(comm, 5), blocking=False).wait().get(), np.ones(15, "f4"))


def test_copies_fail_on_every_rank_where_one_differs_or_is_late(pool):
    pool.run(3, copies_that_fail, cuda_protocol="copy_engine")


def recorded_time(comm):
    x = ones(comm)
    recorder = comm._worker.agent.engine.recorder
    comm.barrier()
    before = recorder.collectives()["all_reduce", "cuda"]
    time.sleep(0.2 * comm.rank)
    comm.all_reduce(x, blocking=False).wait()
    calls, seconds, *_ = np.subtract(recorder.collectives()["all_reduce", "cuda"], before)
    return calls, seconds


def test_a_calls_time_on_the_gpu_is_recorded_with_its_wait(pool, wait):
    (calls, waiting), (_, late) = pool.run(2, recorded_time, cuda_wait=wait)
    assert calls == 1 and 0 < late < 0.1 < waiting < 1


def named_ranges():
    import cupy

    cupy.zeros(1)  # CUDA has started, and so takes no notice of the variable.
    os.environ["NVTX_INJECTION64_PATH"] = ""
    push = mock.Mock(wraps=cupy.cuda.nvtx.RangePush)
    with mock.patch.object(cupy.cuda.nvtx, "RangePush", push), ec.init(device=0) as comm:
        ones(comm, 1000)
    return [call.args[0] for call in push.call_args_list]


def test_under_a_profiler_calls_have_named_ranges(pool):
    worker = Worker()
    try:
        names = worker.start(named_ranges).result()
    finally:
        worker.end()
    assert names == ["all_reduce(float32[1000], op=sum, on the GPU)"]
