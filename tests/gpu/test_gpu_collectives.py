"""Results on the GPU against NumPy, with ranks as processes."""

import concurrent.futures
import hashlib
import itertools
import os
from unittest import mock

import numpy as np
import pytest
from gpu_reference import assert_equal, contribution, reduced
from gpu_workers import (
    STREAM_SECONDS,
    Worker,
    intranode_of,
    keep_stream_busy,
    results,
    warnings_during,
)
from support.dtypes import DTYPES
from support.workers import until

import elastic_comm as ec
from elastic_comm.core.calls import REDUCTIONS
from elastic_comm.cuda.intranode.plans import Fabric

pytestmark = pytest.mark.gpu


def everybodys(comm, dtype, elements, seed=0):
    return [contribution(dtype, elements, rank, seed) for rank in range(comm.size)]


def compile_every_variant():
    import cupy

    from elastic_comm.cuda.device import variants

    def build(variant):
        cupy.cuda.Device(0).use()
        cupy.RawModule(code=variant.source(), options=variants.OPTIONS).compile()

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(build, set(itertools.chain(*variants.REDUCE))))


def every_type_and_reduction(comm):
    import torch  # CuPy has no fp8.

    digest = hashlib.sha256()
    for dtype, op in itertools.product(DTYPES, REDUCTIONS):
        if (dtype, op) == (np.bool_, "avg"):
            continue
        parts = everybodys(comm, dtype, 40_003 + (op == "sum") * 5)
        raw = torch.from_numpy(parts[comm.rank].view(np.uint8)).cuda()
        comm.all_reduce(raw.view(getattr(torch, dtype.name)), op=op)
        found = raw.cpu().numpy().view(dtype)
        assert_equal(found, reduced(parts, op), f"{op} of {dtype}")
        on_host = comm.all_reduce(parts[comm.rank], op=op)
        assert found.tobytes() == on_host.tobytes(), f"{op} of {dtype} differs from the host's"
        digest.update(found.tobytes())
    return digest.digest()


def test_every_type_and_reduction_gives_the_same_bits_everywhere(pool):
    pool.alone(compile_every_variant)
    digests = [
        *pool.run(3, every_type_and_reduction, algo="one_shot"),
        *pool.run(3, every_type_and_reduction, algo="two_shot"),
        *pool.run(3, every_type_and_reduction, cuda_protocol="packets"),
    ]
    assert len(set(digests)) == 1


def every_length(comm):
    import cupy

    for elements in (0, 1, comm.size - 1, 5, 1023, 70_001, 1 << 20, 3_000_001):
        parts = everybodys(comm, np.float32, elements)
        x, padded = cupy.asarray(parts[comm.rank]), cupy.asarray(np.full(elements + 8, 7, "f4"))
        comm.all_reduce(x, out=padded[4:-4])
        expected = np.pad(reduced(parts), 4, constant_values=7)
        assert_equal(padded.get(), expected, f"{elements} elements")
        assert_equal(x.get(), parts[comm.rank], "the input")
        assert_equal(comm.all_reduce(x).get(), expected[4:-4], f"{elements} elements in place")


@pytest.mark.parametrize(
    ("size", "algo"), [(1, "auto"), (2, "two_shot"), (3, "one_shot"), (5, "two_shot")]
)
def test_lengths_from_nothing_to_many_rounds(pool, wait, size, algo):
    pool.run(size, every_length, cuda_wait=wait, algo=algo, cuda_blocks=7)


LAYOUTS = {
    "unaligned": lambda a: a.reshape(-1)[1:-2],
    "every other": lambda a: a.reshape(-1)[::2],
    "transposed": lambda a: a.transpose(2, 0, 1),
    "reversed": lambda a: a[::-1, :, ::-3],
    "box": lambda a: a[1:-1, 3:, 5:-4],
    "scalar": lambda a: a[2, 3, 4, ...],
}


def every_layout(comm):
    import cupy

    for dtype, (name, cut) in itertools.product(("u1", "f2", "f4", "i8"), LAYOUTS.items()):
        parts = [part.reshape(9, 37, 61) for part in everybodys(comm, dtype, 9 * 37 * 61)]
        x, expected = cupy.asarray(parts[comm.rank]), parts[comm.rank].copy()
        comm.all_reduce(cut(x))
        cut(expected)[...] = cut(reduced(parts))
        assert_equal(x.get(), expected, f"all_reduce of {dtype}, {name}")
        x, expected = cupy.asarray(parts[comm.rank]), parts[comm.rank].copy()
        comm.broadcast(cut(x), root=1)
        cut(expected)[...] = cut(parts[1])
        assert_equal(x.get(), expected, f"broadcast of {dtype}, {name}")


@pytest.mark.parametrize("algo", ["one_shot", "two_shot"])
def test_views_of_any_layout_leave_the_memory_around_them_alone(pool, algo):
    pool.run(3, every_layout, algo=algo)


def other_collectives(comm, counts, even_rows=100_001):
    import cupy

    rank, root = comm.rank, comm.size - 1
    rows = counts or [even_rows] * comm.size
    # Whole numbers add up alike in any order, but their sums need more bits than the type has.
    parts = list(np.random.default_rng(0).integers(0, 2048, (comm.size, sum(rows), 3)).astype("f2"))
    blocks = [np.split(part, np.cumsum(rows)[:-1]) for part in parts]
    x, own = cupy.asarray(parts[rank]), cupy.asarray(blocks[rank][rank])
    joined = np.concatenate([blocks[r][r] for r in range(comm.size)])

    assert_equal(comm.broadcast(x, root, out=cupy.empty_like(x)).get(), parts[root], "broadcast")
    assert_equal(comm.all_gather(own, counts=counts).get(), joined, "all_gather")
    mine = [block[rank] for block in blocks]
    found = comm.reduce_scatter(x, op="avg", counts=counts)
    assert_equal(found.get(), reduced(mine, "avg"), "reduce_scatter")
    assert_equal(comm.scatter(x, root=root, counts=counts).get(), mine[root], "scatter")
    exchanged = comm.all_to_all(x, None, counts, counts and [rows[rank]] * comm.size)
    assert_equal(exchanged.get(), np.concatenate(mine), "all_to_all")
    gathered = comm.gather(own, root=root, counts=counts)
    comm.reduce(x, root=root)
    assert_equal(x.get(), reduced(parts) if rank == root else parts[rank], "reduce")
    if rank == root:
        assert_equal(gathered.get(), joined, "gather")


@pytest.mark.parametrize("counts", [None, [200_003, 0, 11]], ids=["even", "uneven"])
def test_the_other_collectives(pool, wait, counts):
    pool.run(3, other_collectives, counts, cuda_wait=wait, cuda_blocks=2)


def beyond_32_bits(comm):
    import cupy

    x = cupy.empty((1 << 32) + 5, cupy.int8)
    probes = [0, (1 << 31) - 1, 1 << 31, 1 << 32, x.size - 1]
    x.fill(comm.rank + 1)
    for index, probe in enumerate(probes):
        x[probe] = 10 + index
    comm.all_reduce(x, blocking=False).wait()
    assert [int(x[probe]) for probe in probes] == [20, 22, 24, 26, 28]
    assert sum(int((x[at : at + (1 << 28)] != 3).sum()) for at in range(0, x.size, 1 << 28)) == 5
    del x
    cupy.get_default_memory_pool().free_all_blocks()


def test_more_than_2_to_the_32_elements(pool):
    pool.run(2, beyond_32_bits)


def back_to_back(comm):
    """Each input is overwritten as soon as the stream allows, while ranks lag alternately."""
    import cupy

    lengths = np.random.default_rng(1).choice([3, 5000, 400_000], 60)
    base, x = cupy.arange(400_000, dtype=cupy.int32), cupy.empty(400_000, cupy.int32)
    outputs = [cupy.empty(length, cupy.int32) for length in lengths]
    for index, out in enumerate(outputs):
        if index % 7 == comm.rank:
            keep_stream_busy(0.002)
        cupy.add(base, index * (comm.rank + 1), out=x)
        if index % 3:
            comm.all_reduce(x[: len(out)], out=out)
        else:
            comm.broadcast(x[: len(out)], 1, out=out)
    for index, out in enumerate(outputs):
        ramp = np.arange(len(out), dtype=np.int32)
        assert_equal(out.get(), 3 * ramp + 6 * index if index % 3 else ramp + 2 * index, index)


def test_calls_in_quick_succession_do_not_disturb_each_other(pool, wait):
    pool.run(3, back_to_back, cuda_wait=wait, algo="two_shot")


def two_streams(comm):
    import cupy

    x = comm.all_reduce(cupy.asarray(np.ones(100_000, np.int64)), blocking=False).wait()
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    with streams[0]:
        keep_stream_busy(0.5)
    works = []
    for index in range(6):
        with streams[index % 2]:
            works.append(comm.all_reduce(x, blocking=False))
    assert not any(work.done() for work in works), "a call did not wait for its stream"
    works[-1].wait()
    assert all(work.done() for work in works)
    assert_equal(x.get(), np.full(100_000, 2**7))


def test_calls_return_once_queued_and_keep_their_order_across_streams(pool, wait):
    pool.run(2, two_streams, cuda_wait=wait)


def torch_streams(settings):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    import torch

    with ec.init(device="cuda:0", config=settings) as comm, torch.cuda.stream(torch.cuda.Stream()):
        x = comm.all_reduce(torch.zeros(300, 500, device="cuda"))
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
        torch.cuda._sleep(200_000_000)
        x += torch.arange(500, device="cuda") * (comm.rank + 1)
        assert comm.all_reduce(x.T).data_ptr() == x.data_ptr()
        gathered = comm.all_gather(x + comm.rank)
        expected = torch.arange(500.0).expand(300, 500) * 3
        assert torch.equal(gathered.cpu(), torch.cat([expected, expected + 1]))


def test_torch_tensors_follow_torchs_current_stream(pool):
    job, workers = pool.job(2), [Worker(), Worker()]  # The allocator reads its settings once.
    try:
        results([worker.start(torch_streams, job) for worker in workers])
    finally:
        for worker in workers:
            worker.end()


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def foreign_array(comm):
    import cupy
    import torch

    x = comm.all_reduce(torch.zeros(1000, device="cuda"), blocking=False).wait()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(200_000_000)
        x += comm.rank + 1
        comm.all_reduce(OnlyDlpack(x[::2]), blocking=False).wait()
    assert x.tolist() == [3, comm.rank + 1] * 500


def test_a_dlpack_array_is_read_after_its_owners_work(pool):
    pool.run(2, foreign_array)


def sum_twice(comm):
    import cupy

    parts = everybodys(comm, np.float32, 3_000_000)
    x = cupy.asarray(parts[comm.rank])
    assert_equal(comm.all_reduce(x, out=cupy.empty_like(x)).get(), reduced(parts))
    comm.all_reduce(x[::2])
    parts[comm.rank][::2] = reduced(parts)[::2]
    assert_equal(x.get(), parts[comm.rank])


def sum_and_warnings(comm):
    return warnings_during(sum_twice, comm)


def test_without_the_cuda_transport_arrays_go_through_the_host(pool):
    for (warning,) in pool.run(2, sum_and_warnings, transports="shm,tcp"):
        assert "cuda is not among the transports" in warning


def on_pretended_gpus(comm, peer_access):
    """Gives each rank's GPU a UUID of its own, for want of a second one."""
    from elastic_comm.cuda.device import driver

    device = driver.device_at(0)
    gpus = {bytes([rank]) * 16: device.handle for rank in range(comm.size)}
    answer = driver.cu.CUresult.CUDA_SUCCESS, int(peer_access or comm.rank == 0)
    with (
        mock.patch.object(device, "uuid", list(gpus)[comm.rank]),
        mock.patch.object(driver, "visible_devices", lambda: gpus),
        mock.patch.object(driver.cu, "cuDeviceCanAccessPeer", lambda *_: answer),
    ):
        warnings = sum_and_warnings(comm)
    chosen = intranode_of(comm).connect(comm._worker.group, None)
    return warnings, (chosen.waits_in_stream, chosen.geometry.channels_max, chosen.geometry.fabric)


def test_ranks_on_different_gpus_wait_in_a_kernel_that_leaves_room(pool):
    assert pool.run(2, on_pretended_gpus, True) == [([], (False, 16, Fabric.PEER_ACCESS))] * 2


def test_if_one_rank_lacks_peer_access_all_use_pinned_memory(pool):
    for (warning,), chosen in pool.run(2, on_pretended_gpus, False):
        assert "on rank 1, its GPU has no peer access to that of rank 0" in warning
        assert chosen == (False, 16, Fabric.PINNED)


def ahead_of_the_peer(comm, peer_has_queued):
    """Rank 1 makes its call only after rank 0 has returned from its own."""
    import cupy

    on_pretended_gpus(comm, False)
    x = cupy.full(100_000, comm.rank + 1, np.float32)
    if comm.rank == 1:
        until(peer_has_queued.exists, "rank 0's return", STREAM_SECONDS)
    comm.all_reduce(x)
    peer_has_queued.touch()
    assert (x.get() == 3).all()


def test_without_peer_access_a_call_still_returns_once_it_is_queued(pool, tmp_path):
    pool.run(2, ahead_of_the_peer, tmp_path / "queued")


def bad_arguments(comm):
    import cupy

    x = cupy.asarray(np.ones([3] * 9, np.float32))
    with pytest.raises(ValueError, match="pass a contiguous copy"):
        comm.all_reduce(x[(slice(None, None, 2),) * 9])
    with pytest.raises(ValueError, match="different devices"):
        comm.all_reduce(x, out=np.empty(x.shape, np.float32))
    with pytest.raises(ec.ConfigError, match="there is no GPU 99"):
        ec.init(device=99)
    assert_equal(comm.all_reduce(x).get(), np.full(x.shape, 2, np.float32))


def test_bad_arguments_leave_the_communicator_usable(pool):
    pool.run(2, bad_arguments)
