"""The kernels as ranks on different GPUs run them, with peer access and through pinned memory."""

import signal
from unittest import mock

import numpy as np
import pytest
from gpu_reference import assert_equal, reduced
from gpu_workers import CALL_SECONDS, as_streams, intranode_of, results, warnings_during
from support.workers import until
from test_gpu_collectives import every_layout, every_length, everybodys, other_collectives
from test_gpu_faults import MANY_ROUNDS, assert_serial_state, ones, read_late, train
from test_gpu_protocols import small_calls_in_quick_succession, uneven_exchange
from test_gpu_symmetric import every_collective, overwritten_at_once

from elastic_comm.cuda.intranode import plans

pytestmark = pytest.mark.gpu

PINNED = {"cuda_peer_access": False}


def as_gpus(*arguments):
    """`as_streams` with the plans for different GPUs. The bulk kernel takes all that it can."""
    geometry_for, fabric = plans.geometry_for, plans.Fabric.PEER_ACCESS
    limits = plans.LIMITS[fabric]._replace(bulk_bytes_min=0)
    with (
        mock.patch.object(plans, "geometry_for", lambda *terms: geometry_for(*terms[:5], fabric)),
        mock.patch.dict(plans.LIMITS, {fabric: limits}),
    ):
        try:
            as_streams(*arguments)
        finally:
            plans.plan_for.cache_clear()


def launches_of(comm):
    return intranode_of(comm).launch_cache.values()


def rooted_in_place(comm):
    """Each rank is the root once. The short array leaves most shares empty."""
    import cupy

    for root, elements in zip(range(comm.size), (300_003, 131, 70_000), strict=False):
        parts = everybodys(comm, np.float32, elements)
        x, y = cupy.asarray(parts[comm.rank]), cupy.asarray(parts[comm.rank])
        comm.broadcast(x, root)
        comm.reduce(y, root=root, op="avg")
        assert_equal(x.get(), parts[root], "broadcast")
        assert_equal(y.get(), reduced(parts, "avg") if comm.rank == root else parts[comm.rank])


def all_calls(comm):
    other_collectives(comm, None, 40_001)
    other_collectives(comm, [80_003, 0, *range(11, 9 + comm.size)])
    other_collectives(comm, None, 11)
    other_collectives(comm, None, 200)  # Whole words, for the dense kernels.
    rooted_in_place(comm)
    every_length(comm)


def all_calls_in_bulk(comm):
    all_calls(comm)
    in_bulk = [each for each in launches_of(comm) if each.function is each.kernels["bulk"]]
    in_two_hops = {each.signature.collective for each in in_bulk if each.call.plan.hops == 2}
    assert len(in_two_hops) == (3 if comm.size > 2 else 1)


@pytest.mark.parametrize(("size", "protocol"), [(2, "auto"), (3, "two_shot"), (11, "auto")])
def test_every_collective_with_peer_access(pool, size, protocol):
    pool.alone(as_gpus, size, all_calls_in_bulk, {"cuda_protocol": protocol, "cuda_blocks": 3})


@pytest.mark.parametrize("zero_copy_ranks", [range(4), [3], [0, 1]], ids=["all", "root", "others"])
def test_symmetric_memory_with_peer_access(pool, zero_copy_ranks):
    settings = {"cuda_protocol": "two_shot", "cuda_blocks": 2}
    pool.alone(as_gpus, 4, every_collective, zero_copy_ranks, settings)


def test_no_bulk_copy_outlasts_its_call(pool):
    pool.alone(as_gpus, 3, overwritten_at_once, {"cuda_protocol": "two_shot", "cuda_blocks": 2})


def all_calls_in_pinned_memory(comm):
    assert not warnings_during(all_calls, comm)
    assert {each.device_group.geometry.fabric for each in launches_of(comm)} == {
        plans.Fabric.PINNED
    }
    assert not intranode_of(comm).scratches.links.stagings


@pytest.mark.parametrize(("size", "protocol"), [(2, "auto"), (3, "two_shot"), (8, "auto")])
def test_every_collective_in_pinned_memory(pool, size, protocol):
    pool.alone(as_streams, size, all_calls_in_pinned_memory, {"cuda_protocol": protocol, **PINNED})


def test_ll_lines_in_pinned_memory_are_not_overwritten_early(pool):
    pool.alone(
        as_streams, 4, small_calls_in_quick_succession, {"cuda_protocol": "packets", **PINNED}
    )


def without_peer_access(comm):
    """Layouts, symmetric memory, a child, a message and a window do without peer access."""
    import cupy

    every_layout(comm)
    child, x = comm.split(0, -comm.rank, ordered=True), comm.empty(1 << 18, np.float32)
    for group in (comm, child, child, comm):
        x.fill(1)
        assert set(group.all_reduce(x).get()) == {3}
    if comm.rank < 2:
        y = comm.recv(cupy.empty_like(x), 0) if comm.rank else comm.send(x, 1)
        assert not comm.rank or set(y.get()) == {3}
    window = comm.window(4, np.float32)
    window.put(x[:4], (comm.rank + 1) % 3)
    window.signal((comm.rank + 1) % 3)
    window.wait_signal((comm.rank - 1) % 3)
    assert set(window.array.get()) == {3}
    comm.barrier()
    assert not intranode_of(comm)._regions._peer_mappings


def test_processes_in_pinned_memory(pool, wait):
    pool.run(3, without_peer_access, cuda_wait=wait, cuda_protocol="one_shot", **PINNED)


def test_counts_and_their_mismatch_in_pinned_memory(pool):
    pool.run(3, uneven_exchange, **PINNED)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["kill", "freeze"])
def test_survivors_train_on_in_pinned_memory(pool, fault, tmp_path):
    job = pool.job(3, cuda_wait="kernel", **MANY_ROUNDS, **PINNED)
    lost, *survivors = pool.start(job, train, tmp_path, fault, [3, 2, 3])
    until((tmp_path / "size-2").exists, "the survivors' next step", CALL_SECONDS)
    if fault == signal.SIGKILL:
        lost = pool.join(job, 0, train, tmp_path, None, None)
    else:
        lost.resume()
    assert_serial_state(results([*survivors, lost]))


@pytest.mark.parametrize("settings", [{"cuda_protocol": "packets"}, PINNED], ids=["ll", "pinned"])
def test_a_rank_that_was_removed_writes_late_and_spoils_nothing(pool, settings, tmp_path):
    workers = pool.start(pool.job(3, cuda_wait="kernel", **settings), read_late, tmp_path)
    until((tmp_path / "over").exists, "the survivors", CALL_SECONDS)
    workers[2].resume()
    results(workers)


def inboxes_over_generations(comm):
    ones(comm)
    links, members = intranode_of(comm).scratches.links, comm._worker.group.member_ids
    before = {member: inbox.serial for member, inbox in links._inboxes.items()}
    comm.barrier()
    if comm.rank == 2:
        return
    while comm.size == 3:
        comm.shrink()
    ones(comm)
    del before[members[2]]
    assert {member: inbox.serial for member, inbox in links._inboxes.items()} == before
    assert links._outboxes.keys() == before.keys()


def test_a_recovery_keeps_the_survivors_inboxes_and_drops_the_others(pool):
    pool.run(3, inboxes_over_generations)
