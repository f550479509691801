"""The nccl transport, with ranks that pose as hosts on one GPU."""

import contextlib
import faulthandler
import itertools
import os
import sys
import time
from unittest import mock

import gpu_workers
import numpy as np
import pytest
from gpu_reference import assert_equal, contribution, ones, reduced, to_gpu, to_host, total_of
from gpu_workers import keep_stream_busy
from support.dtypes import DTYPES
from support.nccl import LIBRARY, ON_LOOPBACK, use_nccl, ways
from support.services import ControllerProcess
from support.workers import Job, die, freeze, meet, results, tell, until

import elastic_comm as ec
from elastic_comm.core.calls import REDUCTIONS
from elastic_comm.cuda.nccl import library
from elastic_comm.cuda.nccl.communicator import ABORT_SECONDS, NcclCommunicator, await_aborts
from elastic_comm.cuda.nccl.reuse import SHARING_FROM
from elastic_comm.dispatch import backends

pytestmark = pytest.mark.gpu

ON_GPU = {"init": {"device": 0}}
WEIGHTS, SAMPLES, FAULT_STEP = 1 << 16, 11, 2


@pytest.fixture(scope="module")
def controller():
    with ControllerProcess() as process:
        yield process


@pytest.fixture
def job(controller, monkeypatch):
    use_nccl(monkeypatch)
    with Job(controller.address, timeout=40, heartbeat_timeout=4, metrics_port="off") as workers:
        yield workers


def as_host(name, settings, function):
    with mock.patch.dict(os.environ, ON_LOOPBACK, NCCL_HOSTID=name or str(os.getpid())):
        return gpu_workers.as_member(settings, function)


def in_pool(pool, size, function, host=None, transports="nccl", **settings):
    """For tests that kill nobody."""
    job = pool.job(size, transports=transports, nccl_library=LIBRARY, **settings)
    return gpu_workers.results(
        [pool.idle().start(as_host, host, {**job, "local_rank": r}, function) for r in range(size)]
    )


def every_type_and_reduction(comm):
    found = []
    for dtype, op in itertools.product(DTYPES, REDUCTIONS):
        if (dtype, op) == (np.bool_, "avg"):
            continue
        parts = [contribution(dtype, 1003, rank) for rank in range(comm.size)]
        if "float" in dtype.name and op not in ("min", "max"):
            # Such numbers give one result in any order.
            parts = list(np.random.default_rng(0).integers(-3, 4, (comm.size, 1003)).astype(dtype))
        found.append((comm.all_reduce(to_gpu(parts[comm.rank]), op=op), reduced(parts, op), op))
    for result, expected, op in found:
        assert_equal(to_host(result), expected, f"{op} of {expected.dtype}")


def extremes_of_floats(comm):
    """Bit for bit what the host gives, for every combination of NaNs, zeros and infinities."""
    for dtype, op in itertools.product(DTYPES, ("min", "max")):
        if "float" in dtype.name:
            bits = np.dtype(f"u{dtype.itemsize}")
            plain = np.array([0, 1, np.inf, np.nan], np.float32).astype(dtype).view(bits)
            sign = bits.type(1 << 8 * bits.itemsize - 1)
            positive = np.append(plain, np.array([1, ~sign], bits))  # A subnormal, another NaN.
            values = np.append(positive, positive | sign)
            own = np.meshgrid(*[values] * comm.size)[comm.rank].flatten().view(dtype)
            found = to_host(comm.all_reduce(to_gpu(own), op=op))
            assert found.tobytes() == comm.all_reduce(own, op=op).tobytes(), f"{op} of {dtype}"


def every_collective(comm, dtype, counts):
    import cupy

    rank, root = comm.rank, comm.size - 1
    rows = counts or [10_001] * comm.size
    parts = list(
        np.random.default_rng(0).integers(-99, 99, (comm.size, sum(rows), 3)).astype(dtype)
    )
    blocks = [np.split(part, np.cumsum(rows)[:-1]) for part in parts]
    x, own = cupy.asarray(parts[rank]), cupy.asarray(blocks[rank][rank])
    joined = np.concatenate([blocks[r][r] for r in range(comm.size)])
    mine = [block[rank] for block in blocks]

    assert_equal(comm.broadcast(x, root, out=cupy.empty_like(x)).get(), parts[root], "broadcast")
    assert_equal(comm.all_gather(own, counts=counts).get(), joined, "all_gather")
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
    comm.all_reduce(x[:0], blocking=False).wait()


def views(comm):
    import cupy

    cuts = (lambda a: a.transpose(2, 0, 1), lambda a: a[1:-1, ::-2, 5:], lambda a: a[2, 3, 4, ...])
    for dtype, cut in itertools.product(("u2", "i8"), cuts):
        parts = [contribution(dtype, 9 * 37 * 61, r).reshape(9, 37, 61) for r in range(comm.size)]
        x, expected = cupy.asarray(parts[comm.rank]), parts[comm.rank].copy()
        comm.all_reduce(cut(x))
        cut(expected)[...] = cut(reduced(parts))
        assert_equal(x.get(), expected, f"all_reduce of {dtype}")
        x, expected = cupy.asarray(parts[comm.rank]), parts[comm.rank].copy()
        comm.broadcast(cut(cupy.asarray(parts[comm.rank])), root=1, out=cut(x))
        cut(expected)[...] = cut(parts[1])
        assert_equal(x.get(), expected, f"broadcast of {dtype}")


def children_batches_and_messages(comm):
    import cupy

    child = comm.split(comm.rank != 1, key=-comm.rank)
    x, left = cupy.asarray(np.full(50_000, comm.rank + 1)), cupy.asarray(np.zeros(50_000, int))
    with comm.batch():
        gathered = child.all_gather(x[:1])
        total = comm.all_reduce(x, out=cupy.empty_like(x))
        comm.all_reduce(total)
        comm.recv(left, (comm.rank - 1) % 3)
        comm.send(x, (comm.rank + 1) % 3)
    assert gathered.get().tolist() == ([2] if comm.rank == 1 else [3, 1])
    assert set(total.get()) == {18} and set(left.get()) == {(comm.rank - 1) % 3 + 1}


def large_messages(comm):
    """Everybody receives first, and the child's message overtakes the parent's."""
    import cupy

    length, left, right = 300_000, (comm.rank - 1) % 3, (comm.rank + 1) % 3
    child, x = comm.split(0), cupy.asarray(np.arange(2 * length) + comm.rank)
    first, second = (cupy.asarray(np.zeros(n, int)) for n in (length, 2 * length))
    works = [comm.recv(second[::2], left, blocking=False), comm.send(x[::2], right, blocking=False)]
    assert_equal(total_of(comm, x[:3]), np.arange(3) * 3 + 3)
    [work.wait() for work in works]
    late = comm.send(x[length:], right, blocking=False)
    with child.batch():
        child.recv(first, left)
        child.send(x[:length], right)
    assert_equal(first.get(), np.arange(length) + left)
    assert_equal(comm.recv(first, left).get(), np.arange(length, 2 * length) + left)
    late.wait()
    assert_equal(second.get(), np.where(np.arange(2 * length) % 2, 0, np.arange(2 * length) + left))
    assert len(comm._dispatcher.backends.find(backends.nccl_p2p)._connections) == 2


def two_streams(comm):
    import cupy

    x = ones(comm)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    with streams[0]:
        keep_stream_busy(0.5)
    works = []
    for index in range(4):
        with streams[index % 2]:
            works.append(comm.all_reduce(x, op="max" if index == 1 else "sum", blocking=False))
    assert not works[0].done(), "a call waited on the host"
    works[-1].wait()
    assert set(x.get()) == {27}
    with streams[0]:
        streams[0].begin_capture()
        with pytest.raises(ValueError, match="no graph can capture"):
            comm.all_reduce(x)
        streams[0].end_capture()


def everything(comm):
    for dtype, counts in itertools.product(("f4", "i2"), (None, [20_003, 0, 11])):
        every_collective(comm, dtype, counts)
    for check in (
        every_type_and_reduction,
        extremes_of_floats,
        views,
        children_batches_and_messages,
        large_messages,
        two_streams,
    ):
        check(comm)
    assert not is_registered(comm, comm.empty(1 << 19, np.int32))
    assert comm.async_error() is None
    calls, seconds, *_ = comm._worker.agent.engine.recorder.collectives()["scatter", "cuda"]
    assert calls == 4 and seconds > 0
    return ways(comm)["init"]


def test_every_call_gives_what_numpy_does(pool):
    # One communicator for the group, and one for the child of two ranks.
    assert in_pool(pool, 3, everything) == [2, 1, 2]


def gradient(xp, weights, index, samples):
    factors = [index * SAMPLES + sample for sample in range(SAMPLES)[samples]]
    return (weights % 5 + xp.arange(WEIGHTS)) * sum(factors)


def train(comm, fault, sizes):
    """Rank 1 has the fault. It ends once the group has had all the sizes for some steps."""
    import cupy

    weights, seen, stayed = cupy.zeros(WEIGHTS, cupy.int64), [], 0
    for step in comm.steps(1_000_000, state={"weights": weights}):
        with step:
            own = gradient(cupy, weights, step.index, step.share(SAMPLES))
            if fault and (comm.generation, comm.rank, step.index) == (1, 1, FAULT_STEP):
                time.sleep(0.2)  # So that the others' kernels are waiting.
                comm.leave() if fault == "leave" else fault()
            total = comm.all_reduce(own)
            if seen == sizes and stayed >= FAULT_STEP:
                step.stop()
        if step.committed:
            weights += total
            stayed += 1
            if seen[-1:] != [comm.size]:
                seen, stayed = [*seen, comm.size], 0
                tell(comm.size)
    return step.index + 1, weights.get(), seen, ways(comm), library.load(LIBRARY).has("CommGrow")


def assert_serial_state(outcomes):
    steps, weights = outcomes[0][0], np.zeros(WEIGHTS, np.int64)
    for index in range(steps):
        weights += gradient(np, weights, index, slice(None))
    for their_steps, theirs, *_ in outcomes:
        assert their_steps == steps
        assert_equal(theirs, weights)


@pytest.mark.parametrize("fault", [die, freeze, "leave"], ids=["kill", "freeze", "leave"])
def test_training_goes_on_through_a_loss_and_a_join(job, fault):
    first, lost, last = job.start_all(3, train, fault, [3, 2, 3], **ON_GPU)
    assert [first.hear(), first.hear()] == [3, 2]
    if fault is freeze:
        lost.thaw()
    joiner = lost if fault is freeze else job.start(train, None, None, **ON_GPU)
    outcomes = results([first, last, joiner])
    assert_serial_state(outcomes)
    _, _, seen, found, can_grow = outcomes[0]
    assert seen == [3, 2, 3]
    expected = ["init", "shrink" if fault == "leave" else "init", "grow" if can_grow else "init"]
    assert found == {method: expected.count(method) for method in expected}


def die_while_making(comm, method):
    """The others are inside NCCL by then."""

    def doom():
        if comm.joined_late if method == "grow" else comm.rank == 1:
            setattr(NcclCommunicator, method, lambda *_: time.sleep(0.3) or die())

    if method == "init":
        doom()
    elif comm.joined_late:
        doom()
        comm.grow()
    else:
        ones(comm)
        doom()
        meet(comm.size)
        if method == "shrink" and comm.rank == 2:
            return None
        if method == "shrink":
            comm.shrink(exclude=[2])
        else:
            tell()
            until(lambda: time.sleep(0.1) or comm.grow() or comm.size == 3, "the joiner")
    with pytest.raises(ec.PeerLost):
        ones(comm)
    comm.shrink()
    ones(comm)
    began = time.monotonic()
    comm.close()
    return time.monotonic() - began


@pytest.mark.parametrize("method", ["init", "shrink", "grow"])
def test_a_rank_that_dies_while_a_communicator_is_made_holds_nobody_up(job, method):
    if not library.load(LIBRARY).has(f"Comm{method.title()}") and method != "init":
        pytest.skip(f"this NCCL cannot {method}")
    workers = job.start_all(2 + (method == "shrink"), die_while_making, method, **ON_GPU)
    if method == "grow":
        workers[0].hear()
        job.start(die_while_making, method, **ON_GPU)
    assert workers[0].result() < ABORT_SECONDS, "an abort did not end"


DEVIATIONS = {
    "float32[999]": lambda comm, x: comm.all_reduce(x[:999], blocking=False),
    "broadcast(": lambda comm, x: comm.broadcast(x, 1, blocking=False),
    "op=sum)": lambda comm, x: comm.all_reduce(x.get(), blocking=False),
}


def misbehave(comm):
    for index, (words, deviate) in enumerate(DEVIATIONS.items()):
        x = ones(comm, 500_000) if index != 1 else to_gpu(np.ones(500_000, np.float32))
        with pytest.raises(ec.MismatchError) as caught:
            (deviate(comm, x) if comm.rank == 1 else comm.all_reduce(x, blocking=False)).wait()
        message = str(caught.value)
        assert words in message and "(float32[500000], op=sum, on the GPU)" in message, message
        comm.shrink()
    x, received = ones(comm), [500, 500 + 256 * comm.rank][:: 1 - 2 * comm.rank]
    with pytest.raises(ec.MismatchError, match="differ in the counts"):
        comm.all_to_all(x, None, [500, 500], received, blocking=False).wait()
    comm.shrink()
    for is_late_on_gpu, culprit in ((False, "rank 1"), (True, "a peer")):
        ones(comm)
        if comm.rank == 0:
            comm.all_reduce(x, timeout=0.3)
        elif is_late_on_gpu:
            keep_stream_busy(1.5)
            comm.all_reduce(x)
        error = until(comm.async_error, "the timeout")
        assert isinstance(error, ec.Timeout) and f"waiting for {culprit}" in str(error), error
        comm.shrink()
    ones(comm)
    comm.shrink()
    ones(comm)
    assert ways(comm)["keep"] >= 1


def test_calls_that_differ_or_are_late_fail_with_the_reason(pool):
    in_pool(pool, 2, misbehave)


def overwrite_and_overtake(comm):
    import cupy

    x, peer = cupy.asarray(np.full(1 << 18, comm.rank)), 1 - comm.rank
    if comm.rank == 0:
        work = comm.send(x, 1, blocking=False)
        x += 5
        cupy.cuda.get_current_stream().synchronize()
        comm.barrier()
        work.wait()
    else:
        comm.barrier()
        assert set(comm.recv(x, 0).get()) == {0}
    for order in (1, -1):
        x = cupy.asarray(np.full(1 << 18, comm.rank))
        with comm.batch():
            for call in (comm.send, comm.recv)[::order]:
                call(x, peer)
        assert set(x.get()) == {peer}
    y = ones(comm)
    if comm.rank == 0:
        comm.send(x, 1, timeout=10)
    comm.all_reduce(y)
    if comm.rank == 1:
        comm.recv(x, 0, timeout=10)
    assert set(x.get()) == {1} and set(y.get()) == {2}


def test_a_large_message_is_what_was_sent_and_passes_a_collective(pool):
    in_pool(pool, 2, overwrite_and_overtake)


def receive_early_and_late(comm):
    import cupy
    import torch

    from elastic_comm.cuda.nccl import staging

    x = cupy.asarray(np.full(1 << 18, comm.rank))
    targets = [x, torch.from_dlpack(x)] if torch.cuda.is_available() else [x]
    cases = list(itertools.product(targets, [(False, True), (True, True), (True, False)]))
    if comm.rank == 1:
        for _ in range(1 + len(cases)):
            comm.send(x, 0)
        return
    comm.recv(x, 1)
    stream, lazy = cupy.cuda.get_current_stream(), staging.Temporary.for_any_stream
    for target, (is_busy, blocking) in cases:
        x[...] = 7
        stream.synchronize()
        if is_busy:
            keep_stream_busy(0.3)
        with mock.patch.object(staging.Temporary, "for_any_stream", wraps=lazy) as allocate:
            comm.recv(target, 1) if blocking else comm.recv(target, 1, blocking=False).wait()
        # On a crowded GPU the message may take longer than the stream's work.
        assert (not stream.done) <= allocate.call_count <= is_busy
        assert set(x.get()) == {1}


def test_a_message_takes_a_buffer_only_while_its_stream_is_busy(pool):
    in_pool(pool, 2, receive_early_and_late)


def launches_of(comm, call):
    """Which addresses NCCL was given."""
    with mock.patch.object(
        NcclCommunicator, "launch", autospec=True, side_effect=NcclCommunicator.launch
    ) as launch:
        call()
    return [arguments[:2] for each in launch.call_args_list for _, arguments in each.args[1]]


def is_registered(comm, x):
    """It sums the ranks' numbers in `x`."""
    x[...] = comm.rank + 1
    [(source, _)] = launches_of(comm, lambda: comm.all_reduce(x, blocking=False).wait())
    assert (x.get() == sum(range(comm.size + 1))).all()
    return source != x.data.ptr


def registered_regions(comm):
    backend = comm._dispatcher.backends.find(backends.nccl)
    return sum(len(each._registered) for each in backend._registrations.values())


def register_what_all_can(comm):
    import cupy

    length = 1 << 19
    x, other = (comm.empty(2 * length, np.int32) for _ in range(2))
    assert is_registered(comm, x) and is_registered(comm, x[length:]) and is_registered(comm, other)
    assert not is_registered(comm, x[:1000])
    assert not is_registered(comm, x if comm.rank else cupy.empty_like(x))
    assert not is_registered(comm, x[comm.rank * length :][:length])
    assert not is_registered(comm, x if comm.rank else other)

    own = x[comm.rank * length :][:length]
    own[...] = comm.rank
    [(_, target)] = launches_of(comm, lambda: comm.all_gather(own, x))
    assert target != x.data.ptr and x.get()[::length].tolist() == [0, 1]
    [(_, target)] = launches_of(comm, lambda: comm.reduce_scatter(x, other[:length], "avg"))
    assert target != other.data.ptr and set(other[:length].get()) == {comm.rank}

    comm.all_reduce(other, blocking=False).wait()
    other = None
    larger = comm.empty(8 * length, np.int32)
    assert registered_regions(comm) == 1 and is_registered(comm, larger)


def write_after_the_end(comm):
    """The alias stands in for a peer's mapping, through which its kernel could still write."""
    import cupy

    from elastic_comm.cuda.device import arrays

    x = comm.empty(1 << 20, np.int32)
    assert is_registered(comm, x)
    kernels = comm._dispatcher.backends.find(backends.intranode)
    device = comm._dispatcher.backends.gpu.device
    with device:
        alias = kernels.regions.find(x.data.ptr, x.nbytes).memory.alias(device)
    [old] = comm._dispatcher.backends.find(backends.nccl)._registrations
    x[...] = 5
    if comm.rank == 1:
        keep_stream_busy(1)
    work = comm.all_reduce(x[: 1 << 19], blocking=False)
    with contextlib.suppress(ec.Revoked):
        comm.barrier()
    if comm.rank == 1:
        comm.revoke()
    with pytest.raises(ec.CommError):
        work.wait()
    comm.shrink()
    arrays.over(alias, alias.address, 0, "cupy", x.shape, x.dtype)[...] = 9
    assert set(x[1 << 19 :].get()) == {5} and is_registered(comm, x)
    cupy.cuda.Device().synchronize()
    with device:
        alias.close()
    await_aborts()
    assert old.is_aborted and not old.has_registered


def symmetric_memory(comm):
    register_what_all_can(comm)
    write_after_the_end(comm)


def test_symmetric_memory_is_registered_where_that_is_safe(pool):
    if not library.load(LIBRARY).has("CommRevoke"):
        pytest.skip("this NCCL cannot revoke")
    in_pool(pool, 2, symmetric_memory, nccl_register=True)


def test_on_one_host_nccl_writes_to_the_peers_registered_array(job):
    if library.load(LIBRARY).version < SHARING_FROM:
        pytest.skip("this NCCL lets no ranks share a GPU")
    job.run(2, on_a_shared_gpu, symmetric_memory, init=False, nccl_register="on")


def on_a_shared_gpu(function):
    faulthandler.enable(sys.__stderr__)
    os.environ.update(NCCL_HOSTID="one", NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS="4")
    with ec.init(device=0) as comm:
        function(comm)


def lose_a_message(comm):
    import cupy

    x = cupy.asarray(np.ones(1 << 20, np.float32))
    with pytest.raises(ec.MismatchError, match=r"float32\[1048576\]"):
        comm.send(x, 1) if comm.rank == 0 else comm.recv(x[1:], 0)
    comm.shrink()
    comm.send(x, 1) if comm.rank == 0 else comm.recv(x, 0)
    meet(2)
    if comm.rank == 0:
        keep_stream_busy(2)
        comm.send(x, 1, blocking=False)
        time.sleep(0.1)
        die()
    with pytest.raises(ec.PeerLost, match="rank 0"):
        comm.recv(x, 0)
    comm.shrink()
    ones(comm)


def test_a_large_message_fails_with_the_reason(job):
    job.start_all(2, lose_a_message, **ON_GPU)[1].result()


def hand_on_garbage(comm):
    """Rank 1's NCCL is aborted, and its host never says so: as if the news were slow."""
    x = ones(comm)
    if comm.rank == 1:
        keep_stream_busy(0.3)
        comm.all_reduce(x)
        [call_queue] = comm._dispatcher.backends.find(backends.nccl)._call_queues.values()
        call_queue.stop()
        until(comm.async_error, "the peer's timeout")
    else:
        with pytest.raises(ec.CommError):
            comm.all_reduce(x, blocking=False, timeout=1).wait()


def test_no_call_succeeds_in_which_a_peer_was_aborted(pool):
    in_pool(pool, 2, hand_on_garbage)


def share_a_gpu(comm):
    with pytest.raises(ec.ConfigError, match=r"rank 0 on .* and rank 1 on .* share a GPU"):
        ones(comm)
    assert comm.all_reduce(np.ones(1)) == 2


def test_ranks_that_share_a_gpu_are_refused(pool):
    in_pool(pool, 2, share_a_gpu, host="one")


def beside_the_kernels(comm):
    ones(comm)
    return ways(comm)


def test_beside_cuda_it_serves_only_groups_that_share_no_memory(pool):
    assert in_pool(pool, 2, beside_the_kernels, transports="cuda,nccl") == [{}] * 2
    assert in_pool(pool, 2, beside_the_kernels, transports="cuda,tcp,nccl") == [{"init": 1}] * 2
