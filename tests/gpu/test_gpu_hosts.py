"""Processes that pose as several hosts: shared memory within each, and TCP between them."""

import ctypes
import hashlib
import os
import signal
import time
import weakref
from unittest import mock

import numpy as np
import psutil
import pytest
import test_gpu_collectives as one_host
import test_gpu_faults as faults
import test_gpu_graphs as graphs
from gpu_reference import assert_equal, averaged, reduced
from gpu_workers import (
    CALL_SECONDS,
    descriptors,
    free_bytes,
    never_through_the_host,
    results,
    warnings_during,
)
from support.dtypes import DTYPES, NARROW_FLOATS
from support.workers import until

import elastic_comm as ec
from elastic_comm.core.calls import REDUCTIONS
from elastic_comm.cuda.internode import sizes
from elastic_comm.dispatch import backends

pytestmark = pytest.mark.gpu

SMALL_AREA_BYTES = 2 << 20


def on_host(host, area_bytes, settings, function, *arguments):
    capacity = sizes.Capacity(area_bytes, area_bytes) if area_bytes else sizes.CAPACITY
    with (
        mock.patch("elastic_comm.host.links.memory_domain", lambda: host),
        mock.patch.object(sizes, "CAPACITY", capacity),
        ec.init(device=0, config={**settings, "host": host}) as comm,
    ):
        return function(comm, *arguments)


def join(pool, job, rank, host, function, *arguments, area_bytes=SMALL_AREA_BYTES):
    """Small buffers make a call take many rounds."""
    settings = {**job, "local_rank": rank, "tcp_streams": 3}
    return pool.idle().start(on_host, host, area_bytes, settings, function, *arguments)


def start(pool, job, hosts, *work, **options):
    """`hosts` has a letter for each rank."""
    return [join(pool, job, rank, host, *work, **options) for rank, host in enumerate(hosts)]


def run(pool, hosts, *work, area_bytes=SMALL_AREA_BYTES, **settings):
    return results(
        start(pool, pool.job(len(hosts), **settings), hosts, *work, area_bytes=area_bytes)
    )


def reduced_by_host(parts, hosts, op="sum"):
    """Each host rounds its sum once. With two of them, their order changes no bit."""
    by_host = [[p for p, h in zip(parts, hosts, strict=True) if h == host] for host in set(hosts)]
    if op == "avg" and parts[0].dtype in NARROW_FLOATS:
        scales = [1 << (len(each) - 1).bit_length() for each in by_host]
        partial = [
            averaged(each, [1] * len(each), scale)
            for each, scale in zip(by_host, scales, strict=True)
        ]
        return averaged(partial, scales, len(parts))
    sums = [reduced(each, "sum" if op == "avg" else op) for each in by_host]
    return reduced(sums + [np.zeros_like(parts[0])] * (len(parts) - 2) * (op == "avg"), op)


def hosts_of(comm):
    group = comm._usable_group()
    return [group.generation.members[rank].host for rank in group.members]


def every_collective(comm, counts):
    import cupy

    rank, rows = comm.rank, counts or [50_001] * comm.size
    parts = list(np.random.default_rng(0).integers(0, 1 << 20, (comm.size, sum(rows), 3), "i4"))
    parts = [part.astype("f4") for part in parts]
    blocks = [np.split(part, np.cumsum(rows)[:-1]) for part in parts]
    mine = [block[rank] for block in blocks]
    joined = np.concatenate([blocks[r][r] for r in range(comm.size)])

    def scattered(array):
        wide = cupy.asarray(np.repeat(array, 2, axis=1))
        return wide[:, ::2]

    def check(name, expected, array, to_all=True, **keywords):
        out = place(np.zeros_like(expected))
        getattr(comm, name)(array, out=out, **keywords)
        if to_all or rank == root:
            assert_equal(out.get(), expected, f"{name} with root {root}")

    for place, root in ((cupy.asarray, comm.size - 1), (scattered, 1), (cupy.asarray, 0)):
        x, own = place(parts[rank]), place(blocks[rank][rank])
        check("all_reduce", reduced(parts), x)
        check("broadcast", parts[root], x, root=root)
        check("reduce", reduced(parts), x, root=root, to_all=False)
        check("all_gather", joined, own, counts=counts)
        check("reduce_scatter", reduced(mine, "avg"), x, op="avg", counts=counts)
        check("gather", joined, own, root=root, counts=counts, to_all=False)
        check("scatter", mine[root], x, root=root, counts=counts)
        received = counts and [rows[rank]] * comm.size
        check("all_to_all", np.concatenate(mine), x, send_counts=counts, recv_counts=received)
        assert_equal(x.get(), parts[rank], "the input")
        assert_equal(comm.broadcast(x, root).get(), parts[root], "broadcast in place")


def even_and_uneven(comm):
    with never_through_the_host(comm):
        every_collective(comm, None)
        every_collective(comm, [100_003, 0, 11, 70_000, 5][: comm.size])


@pytest.mark.parametrize("hosts", ["ab", "aabb", "aab", "abccc"])
def test_every_collective_on_hosts_of_any_size(pool, hosts):
    run(pool, hosts, even_and_uneven)


def in_one_kernel(comm):
    """As with GPUDirect, where no copy engine has a part."""
    with mock.patch.object(sizes, "COPY_ENGINE_BYTES_MIN", 1 << 40):
        every_collective(comm, None)
        every_collective(comm, [100_003, 0, 11, 70_000][: comm.size])
    (state,) = internode_of(comm)._states.values()
    assert all(each.mode.is_resident for each in state._prepared.values())


def internode_of(comm):
    return comm._dispatcher.backends.find(backends.internode)


def test_every_collective_in_one_resident_kernel(pool):
    run(pool, "aabc", in_one_kernel, cuda_wait="kernel", area_bytes=8 << 20)


def in_children(comm):
    with never_through_the_host(comm):
        every_collective(comm.split(0, comm.rank % 2), None)  # A host's ranks are no neighbours.
        every_collective(comm.split(comm.rank % 2, ordered=True), None)


def test_children_that_span_hosts(pool):
    run(pool, "aabb", in_children)


def cut_into_p2p_domains(comm):
    with (
        mock.patch("elastic_comm.cuda.internode.domains.RANKS_MAX", 2),
        mock.patch("elastic_comm.dispatch.routing.RANKS_MAX", 2),
    ):
        assert not warnings_during(every_collective, comm, None)


def test_a_host_with_more_ranks_than_the_kernels_take(pool):
    run(pool, "aaa", cut_into_p2p_domains)


def without_peer_access(comm):
    with mock.patch("elastic_comm.cuda.internode.buffers.may_access", lambda *_: comm.rank == 1):
        warnings = warnings_during(every_collective, comm, None)
    agent = comm._worker.agent
    labels = {"training_job": agent.config.job, "member": comm.member_id}
    name = "elastic_comm_gpu_island_fallbacks_total"
    return warnings, agent.metrics.registry.get_sample_value(name, labels)


def test_a_host_whose_gpus_share_no_memory_says_so_and_takes_part(pool):
    warning = "GPU arrays pass through pinned memory within this host: "
    reasons = (
        "its GPU has no peer access to that of rank 1",
        "another rank of it has no peer access",
    )
    expected = [*(([warning + reason], 1) for reason in reasons), ([], 0)]
    assert run(pool, "aab", without_peer_access) == expected


def types_and_reductions(comm, cases):
    import torch  # CuPy has no fp8.

    digest = hashlib.sha256()
    for dtype, op in cases:
        parts = one_host.everybodys(comm, dtype, 140_003)
        raw = torch.from_numpy(parts[comm.rank].view(np.uint8)).cuda()
        comm.all_reduce(raw.view(getattr(torch, dtype.name)), op=op)
        found = raw.cpu().numpy().view(dtype)
        assert_equal(found, reduced_by_host(parts, hosts_of(comm), op), f"{op} of {dtype}")
        digest.update(found.tobytes())
    return digest.digest()


def test_types_and_reductions_give_the_same_bits_everywhere(pool):
    cases = [(d, op) for d in DTYPES for op in REDUCTIONS if (d, op) != (np.bool_, "avg")]
    # Each takes a kernel of its own, and the tests of one host run the arithmetic of them all.
    few = [(d, op) for d, op in cases if op == "avg" and (d in NARROW_FLOATS or d == np.int32)]
    few += [(np.dtype(name), op) for name, op in (("f4", "max"), ("f8", "prod"), ("?", "sum"))]
    assert len(set(run(pool, "aab", types_and_reductions, few))) == 1


def as_on_one_host(comm):
    import cupy

    one_host.every_length(comm)
    one_host.every_layout(comm)
    one_host.other_collectives(comm, None)
    x = cupy.asarray(np.full(1000, comm.rank, np.int32))
    comm.send(x, 1) if comm.rank == 0 else comm.recv(x, 0)
    assert not x.get().any()


def test_lengths_and_views(pool):
    run(pool, "ab", as_on_one_host, area_bytes=None)


def test_calls_return_once_queued_and_keep_their_order(pool):
    run(pool, "ab", one_host.two_streams)
    run(pool, "aab", one_host.back_to_back)


def sent_by_tcp(comm):
    return comm._worker.agent.engine.recorder.traffic()["tcp"][0]


def count_bytes(comm, nbytes):
    import cupy

    x = cupy.asarray(np.ones(nbytes // 4, np.float32))
    block, sent = x[: x.size // comm.size], {}
    faults.ones(comm)
    recorder = comm._worker.agent.engine.recorder
    calls = {"all_reduce": x, "reduce_scatter": x, "all_gather": block, "broadcast": x}
    for name, array in calls.items():
        before = sent_by_tcp(comm)
        getattr(comm, name)(array, blocking=False).wait()
        sent[name] = sent_by_tcp(comm) - before
    # What ran inside a call is no call of its own.
    totals = {key: total for key, total in recorder.collectives().items() if key[0] in calls}
    assert {key: total[0] for key, total in totals.items()} == {
        (name, "cuda"): 1 + (name == "all_reduce") for name in calls
    }
    assert totals["all_gather", "cuda"][2] == nbytes and totals["all_gather", "cuda"][1] > 0
    return sent


def test_only_the_least_possible_crosses_by_tcp_and_all_local_ranks_share_it(pool):
    nbytes = 60 << 20
    sent = run(pool, "aabb", count_bytes, nbytes, area_bytes=None)
    totals = {name: sum(each[name] for each in sent) / nbytes for name in sent[0]}
    assert totals == {"all_reduce": 2, "reduce_scatter": 1, "all_gather": 1, "broadcast": 1}
    assert [each["all_reduce"] for each in sent] == pytest.approx([nbytes // 2] * 4, rel=1e-3)


def test_survivors_of_a_kill_train_on_and_a_joiner_comes_last(pool, tmp_path):
    job = pool.job(4)
    killed, *survivors = start(pool, job, "aabb", faults.train, tmp_path, signal.SIGKILL, [4, 3, 4])
    until((tmp_path / "size-3").exists, "the survivors' next step", 2 * CALL_SECONDS)
    joiner = join(pool, job, 0, "a", faults.train, tmp_path, None, None)
    outcomes = results([*survivors, joiner])
    killed.process.join(CALL_SECONDS)
    assert killed.process.exitcode == -signal.SIGKILL
    assert [seen for *_, seen in outcomes] == [[4, 3, 4]] * 3 + [[4]]
    faults.assert_serial_state(outcomes)


def test_survivors_of_a_freeze_train_on_and_the_frozen_rank_returns(pool, tmp_path):
    workers = start(pool, pool.job(3), "aab", faults.train, tmp_path, signal.SIGSTOP, [3, 2, 3])
    until((tmp_path / "size-2").exists, "the survivors' next step", 2 * CALL_SECONDS)
    workers[0].resume()
    outcomes = results(workers)
    assert [seen for *_, seen in outcomes] == [[3], [3, 2, 3], [3, 2, 3]]
    faults.assert_serial_state(outcomes)


def test_abort_frees_the_stream_without_a_peer(pool, tmp_path):
    run(pool, "ab", faults.abort_alone, tmp_path)


@pytest.mark.parametrize("hosts", ["aab", "abb"])
def test_a_timeout_names_the_late_rank(pool, hosts):
    run(pool, hosts, faults.one_stays_away)


def wait_with_the_gil(comm):
    x = faults.ones(comm, 1 << 20)
    synchronize = ctypes.PyDLL("libcuda.so.1").cuCtxSynchronize  # Such a call keeps the GIL.
    work = comm.all_reduce(x, blocking=False)
    assert synchronize() == 0
    assert work.wait().get().tolist() == [2] * x.size
    if comm.rank == 1:
        until(comm.async_error, "the timeout", CALL_SECONDS)
        return
    work = comm.all_reduce(x, blocking=False, timeout=0.3)
    assert synchronize() == 0
    with pytest.raises(ec.Timeout, match="waiting for rank 1"):
        work.wait(0)


def test_a_call_and_its_timeout_need_no_python(pool):
    run(pool, "ab", wait_with_the_gil)


def test_a_rank_that_closes_fails_only_the_calls_that_still_need_it(pool):
    run(pool, "ab", faults.one_closes)


@pytest.mark.parametrize(("hosts", "first_call"), [("aab", False), ("abb", False), ("aab", True)])
def test_different_calls_are_a_mismatch_on_every_rank(pool, hosts, first_call):
    run(pool, hosts, faults.one_deviates, first_call)


def test_skipped_calls(pool):
    run(pool, "ab", faults.one_skips)
    assert run(pool, "ab", faults.one_discards) == [[None, 2]] * 2


def test_a_fault_in_a_users_kernel_ends_that_rank_alone(pool):
    broken, survivor = start(pool, pool.job(2), "ab", faults.break_the_context)
    with pytest.raises(AssertionError, match=r"DriverError: CUDA failed: .*\n$"):
        broken.result()
    assert survivor.result() == 1


def many_generations(comm):
    import cupy

    usage = []
    faults.ones(comm)
    first_group = weakref.ref(comm._usable_group())
    with mock.patch.object(cupy, "RawModule", side_effect=AssertionError("compiled in recovery")):
        for _ in range(3):
            for _ in range(35):
                comm.shrink()
                faults.ones(comm)
            comm.barrier()
            resident = psutil.Process().memory_info().rss
            usage.append((free_bytes(), descriptors(), resident))
            comm.barrier()
    assert first_group() is None
    (memory, files, resident), last = usage[1:]
    assert last[0] == memory and last[1] <= files and last[2] < resident + (4 << 20), usage


@pytest.mark.gpu_alone
def test_memory_and_descriptors_stay_flat_over_100_generations(pool):
    run(pool, "aab", many_generations)


def scratch_bytes(job):
    import cupy

    def reduce_much(comm):
        comm.all_reduce(x, blocking=False).wait()
        comm.all_gather(x[: 1 << 27 : 2], out=x[1 << 27 :], blocking=False).wait()
        comm.barrier()
        during = free_bytes()
        comm.barrier()
        return during

    x = cupy.empty(1 << 28, cupy.uint8)
    host, measured = "ab"[job["local_rank"]], []
    for name in "12":  # The first loads the kernels.
        during = on_host(host, None, {**job, "job": job["job"] + name}, reduce_much)
        time.sleep(0.5)  # Until the other has closed too.
        measured.append(free_bytes() - during)
        time.sleep(0.2)
    return measured[-1]


@pytest.mark.gpu_alone
def test_scratch_is_bounded_and_close_returns_it(pool):
    job = pool.job(2)
    workers = [pool.idle().start(scratch_bytes, {**job, "local_rank": rank}) for rank in (0, 1)]
    for of_both in results(workers):
        assert 2 * sizes.CAPACITY.work < of_both < 2 * (sizes.CAPACITY.work + (128 << 20))


def with_pretended_cards(comm):
    """No RDMA device is here. But the GPU's side of the probe is real, and the calls after it."""
    import cupy

    from elastic_comm.core import _engine

    def probe(memory):
        written = cupy.cuda.UnownedMemory(memory.address, memory.nbytes, None, 0)
        whole = cupy.ndarray((memory.nbytes,), np.uint8, cupy.cuda.MemoryPointer(written, 0))
        whole[-4:].set(np.frombuffer(b"mark", np.uint8))
        cupy.cuda.get_current_stream().synchronize()
        assert memory.read(memory.nbytes - 4, 4) == b"mark"
        try:
            descriptor = memory.export()
        except OSError as refusal:
            assert "the GPU's driver gives none: CUDA failed" in str(refusal)
        else:
            assert os.lseek(descriptor, 0, os.SEEK_END) == memory.nbytes
            os.close(descriptor)
        return None if comm.rank else _engine.RegisteredMemory(memory.address, memory.nbytes, True)

    cards = comm._worker.agent.links.rdma.gpudirect
    with (
        mock.patch.object(type(cards), "is_wanted", True),
        mock.patch.object(cards, "probe", side_effect=probe) as probing,
    ):
        one_host.sum_twice(comm)
    probing.assert_called_once()


def test_ranks_may_differ_in_whether_their_cards_read_device_memory(pool):
    run(pool, "ab", with_pretended_cards, area_bytes=None)


def test_a_graph_replays_with_changed_inputs(pool, wait):
    work = graphs.on_a_stream, graphs.replay_among_calls
    run(pool, "aab", *work, cuda_wait=wait, area_bytes=16 << 20)


def test_torch_captures_a_call_among_its_own_kernels(pool):
    run(pool, "ab", graphs.replay_with_torch)


def test_a_step_waits_for_its_replays_and_a_stale_graph_fails_it(pool):
    workers = start(pool, pool.job(3), "abb", graphs.on_a_stream, graphs.replay_through_a_kill)
    assert results(workers[:2]) == [[3, None, None, 2, 2]] * 2


def test_bad_input_leaves_the_communicator_usable(pool):
    run(pool, "ab", one_host.bad_arguments)


def test_without_the_cuda_transport_arrays_go_through_the_host(pool):
    for (warning,) in run(pool, "ab", one_host.sum_and_warnings, transports="shm,tcp"):
        assert "cuda is not among the transports" in warning
