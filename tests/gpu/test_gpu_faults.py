"""Peers that die, freeze, leave or disagree while kernels wait for them."""

import contextlib
import gc
import os
import signal
import threading
import time
from unittest import mock

import gpu_reference
import numpy as np
import pytest
from gpu_reference import assert_equal, total_of
from gpu_workers import (
    CALL_SECONDS,
    Worker,
    as_member,
    descriptors,
    free_bytes,
    keep_stream_busy,
    results,
)
from support.commands import Command
from support.workers import until

import elastic_comm as ec
from elastic_comm.core import gpu_probe

pytestmark = pytest.mark.gpu

WEIGHTS, SAMPLES, FAULT_STEP = 1 << 19, 11, 3
# With few blocks a call takes many rounds, so that a fault falls in the middle of one.
MANY_ROUNDS = {"cuda_blocks": 2, "algo": "two_shot"}


def gradient(xp, weights, index, samples):
    factors = [index * SAMPLES + sample for sample in range(SAMPLES)[samples]]
    return (weights % 5 + xp.arange(WEIGHTS)) * sum(factors)


def assert_serial_state(outcomes):
    steps, weights = outcomes[0][0], np.zeros(WEIGHTS, np.int64)
    for index in range(steps):
        weights += gradient(np, weights, index, slice(None))
    for their_steps, theirs, _ in outcomes:
        assert their_steps == steps
        assert_equal(theirs, weights)


def train(comm, folder, fault, sizes):
    """Rank 0 sends itself `fault`. It ends once the group has had all the sizes for some steps."""
    import cupy

    weights, seen, stayed = cupy.zeros(WEIGHTS, cupy.int64), [], 0
    for step in comm.steps(1_000_000, state={"weights": weights}):
        with step:
            total = comm.all_reduce(gradient(cupy, weights, step.index, step.share(SAMPLES)))
            if fault and (comm.generation, comm.rank, step.index) == (1, 0, FAULT_STEP):
                os.kill(os.getpid(), fault)
            if seen == sizes and stayed >= FAULT_STEP:
                step.stop()
        if step.committed:
            weights += total
            stayed += 1
            if seen[-1:] != [comm.size]:
                seen, stayed = [*seen, comm.size], 0
                (folder / f"size-{comm.size}").touch()
    return step.index + 1, weights.get(), seen


def test_survivors_of_a_kill_train_on_and_a_joiner_gets_their_state(pool, wait, tmp_path):
    job = pool.job(3, cuda_wait=wait, **MANY_ROUNDS)
    killed, *survivors = pool.start(job, train, tmp_path, signal.SIGKILL, [3, 2, 3])
    until((tmp_path / "size-2").exists, "the survivors' next step", CALL_SECONDS)
    joiner = pool.join(job, 0, train, tmp_path, None, None)
    outcomes = results([*survivors, joiner])
    killed.process.join(CALL_SECONDS)  # Its teardown can outlast the recovery and the join.
    assert killed.process.exitcode == -signal.SIGKILL
    assert [seen for *_, seen in outcomes] == [[3, 2, 3], [3, 2, 3], [3]]
    assert_serial_state(outcomes)


def test_survivors_of_a_freeze_train_on_and_the_frozen_rank_returns(pool, wait, tmp_path):
    job = pool.job(3, cuda_wait=wait, **MANY_ROUNDS)
    workers = pool.start(job, train, tmp_path, signal.SIGSTOP, [3, 2, 3])
    until((tmp_path / "size-2").exists, "the survivors' next step", CALL_SECONDS)
    workers[0].resume()
    outcomes = results(workers)
    assert [seen for *_, seen in outcomes] == [[3], [3, 2, 3], [3, 2, 3]]
    assert_serial_state(outcomes)


def ones(comm, elements=20_000):
    """By default too long for host copies, so that it takes a kernel."""
    return gpu_reference.ones(comm, elements)


def read_late(comm, folder):
    """The frozen rank's kernels come to slots that by then serve the next generation."""
    x = ones(comm)
    if comm.rank == 2:
        keep_stream_busy(4)
        work = comm.all_reduce(x, blocking=False)
        os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises((ec.CommError, ec.Released)):
            work.wait()
        return
    with pytest.raises(ec.PeerLost, match="rank 2"):
        total_of(comm, x)
    comm.shrink()
    ones(comm)
    ones(comm)  # But for its generation, this is the call that the frozen rank is in.
    time.sleep(2.5)
    (folder / "over").touch()


def test_a_frozen_rank_never_takes_a_later_generations_data_for_its_result(pool, tmp_path):
    workers = pool.start(pool.job(3), read_late, tmp_path)
    until((tmp_path / "over").exists, "the survivors", CALL_SECONDS)
    workers[2].resume()
    results(workers)


def abort_alone(comm, folder):
    import cupy

    x = ones(comm)
    if comm.rank == 1:
        until((folder / "aborted").exists, "the abort", CALL_SECONDS)
        assert "rank 0" in str(until(comm.async_error, "the news", CALL_SECONDS))
        return
    works = [comm.all_reduce(x, blocking=False) for _ in range(3)]
    threading.Timer(0.2, comm.abort).start()
    cupy.cuda.get_current_stream().synchronize()
    for work in works:
        with pytest.raises(ec.Revoked, match="aborted"):
            work.wait()
    (folder / "aborted").touch()
    comm.close()
    with ec.init(device=0) as next_comm:
        ones(next_comm)


def test_abort_frees_the_stream_without_a_peer_and_leaves_cuda_usable(pool, wait, tmp_path):
    pool.run(2, abort_alone, tmp_path, cuda_wait=wait)


def kill_freeze_abort(comm, folder):
    import cupy

    x = ones(comm, 4 << 20)
    keep_stream_busy(5 if comm.rank < 2 else 0)
    work = comm.all_reduce(x, blocking=False)
    (folder / f"queued-{comm.rank}").touch()
    until(lambda: len(list(folder.iterdir())) == 3, "the others' calls", CALL_SECONDS)
    if comm.rank < 2:
        os.kill(os.getpid(), (signal.SIGSTOP, signal.SIGKILL)[comm.rank])
    comm.abort()
    cupy.cuda.get_current_stream().synchronize()
    with pytest.raises(ec.CommError):
        work.wait()
    comm.close()
    with ec.init(device=0) as next_comm:
        ones(next_comm)


def test_abort_needs_no_help_from_a_dead_and_a_frozen_peer(pool, wait, tmp_path):
    results(pool.start(pool.job(3, cuda_wait=wait), kill_freeze_abort, tmp_path)[2:])


def one_stays_away(comm):
    x = ones(comm)
    if comm.rank != 1:
        comm.all_reduce(x, timeout=0.3)
    error = until(comm.async_error, "the timeout", CALL_SECONDS)
    assert isinstance(error, ec.Timeout) and "waiting for rank 1" in str(error), error
    comm.shrink()
    ones(comm)


def test_a_timeout_names_the_late_rank_though_nobody_waits(pool, wait):
    pool.run(3, one_stays_away, cuda_wait=wait)


def one_closes(comm):
    x = ones(comm)
    if comm.rank == 0:
        total_of(comm, x)
        time.sleep(0.1)  # So that the peer's next call is waiting already.
        return
    keep_stream_busy(0.2)
    assert total_of(comm, x)[0] == 2
    with pytest.raises(ec.PeerLost, match=r"rank 0 .* has left"):
        total_of(comm, x)


def test_a_rank_that_closes_fails_only_the_calls_that_still_need_it(pool, wait):
    pool.run(2, one_closes, cuda_wait=wait)


DEVIATIONS = {
    "float32[999]": lambda comm, x: comm.all_reduce(x[:999], blocking=False),
    "float32[0]": lambda comm, x: comm.all_reduce(x[:0], blocking=False),
    "int32[1000000]": lambda comm, x: comm.all_reduce(x.view(np.int32), blocking=False),
    "op=max": lambda comm, x: comm.all_reduce(x, op="max", blocking=False),
    "broadcast(": lambda comm, x: comm.broadcast(x, 1, blocking=False),
    "op=sum)": lambda comm, x: comm.all_reduce(x.get(), blocking=False),
}


def one_deviates(comm, first_call):
    import cupy

    for words, deviate in DEVIATIONS.items():
        x = cupy.asarray(np.ones(1_000_000, np.float32)) if first_call else ones(comm, 1_000_000)
        comm.barrier()  # Or the mismatch may fail that call on a slower rank.
        with pytest.raises(ec.MismatchError) as caught:
            (deviate(comm, x) if comm.rank == 1 else comm.all_reduce(x, blocking=False)).wait()
        message = str(caught.value)
        assert words in message and "(float32[1000000], op=sum, on the GPU)" in message, message
        comm.shrink()
    ones(comm)


@pytest.mark.parametrize("first_call", [False, True], ids=["later", "first of a generation"])
def test_different_calls_are_a_mismatch_on_every_rank(pool, wait, first_call):
    pool.run(3, one_deviates, first_call, cuda_wait=wait)


def one_skips(comm):
    x = ones(comm)
    with pytest.raises(ec.MismatchError, match="the end of a step"):
        for step in comm.steps(1):
            with step:
                if comm.rank == 0:
                    comm.all_reduce(x)
            assert not step.committed


def test_a_skipped_call_is_a_mismatch_with_the_end_of_the_step(pool):
    pool.run(2, one_skips)


def one_discards(comm):
    x, history = ones(comm), []
    for step in comm.steps(1):
        with step:
            if comm.rank == 1 and not history:
                step.discard()
            else:
                out = comm.all_reduce(x, out=x.copy())
        history.append(out.get()[0] if step.committed else None)
    return history


def test_a_rank_that_discards_its_step_may_skip_a_call(pool):
    assert pool.run(2, one_discards) == [[None, 2]] * 2


def skips_a_childs_call(comm, both_discard):
    import cupy

    x, causes = cupy.ones(50_000, np.float32), []
    for step in comm.steps(1):
        with step:
            child = comm.split(0, ordered=True)
            child.all_reduce(x, blocking=False).wait()
            if not causes and (both_discard or comm.rank == 0):
                step.discard()
            if causes or comm.rank == 1:
                child.all_reduce(x)
        if not step.committed:
            causes.append(comm.async_error())
    assert "rank 0" in str(causes[0]) and "has discarded its step" in str(causes[0]), causes


@pytest.mark.parametrize("both_discard", [False, True])
def test_a_discard_that_skips_a_childs_call_waits_for_no_timeout(pool, both_discard):
    pool.run(2, skips_a_childs_call, both_discard)


def interrupted(comm, folder):
    x = ones(comm)
    if comm.rank == 1:
        until((folder / "interrupted").exists, "the interrupt", CALL_SECONDS)
    work = comm.all_reduce(x, blocking=False)
    if comm.rank == 0:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            work.wait()
        (folder / "interrupted").touch()
    assert work.wait().get()[0] == 2


def test_ctrl_c_ends_the_wait_and_not_the_call(pool, tmp_path):
    pool.run(2, interrupted, tmp_path)


def break_the_context(comm):
    import cupy

    x = ones(comm)
    give_up = cupy.RawKernel('extern "C" __global__ void give_up() { __trap(); }', "give_up")
    give_up.compile()
    for step in comm.steps(1):
        with step:
            if comm.size == 2 and comm.rank == 0:
                keep_stream_busy(0.2)
                give_up((1,), (1,), ())
            comm.all_reduce(x)
        if step.committed:
            return comm.size


def test_a_fault_in_a_users_kernel_ends_that_rank_alone(pool):
    broken, survivor = pool.start(pool.job(2), break_the_context)
    with pytest.raises(AssertionError, match=r"DriverError: CUDA failed: .*\n$"):
        broken.result()
    assert survivor.result() == 1


def unfit(settings, lack):
    """Rank 1 finds out in its first call, as a member."""
    import cupy

    from elastic_comm.core import validate
    from elastic_comm.cuda.device import driver, memory, variants

    describe = validate.describe
    full = driver.DriverError("CUDA failed: out of memory")
    lacks = {
        "libcuda.so.1": mock.patch.object(gpu_probe, "_load_driver", return_value=None),
        "NVRTC": mock.patch.object(variants, "load", side_effect=OSError("no such library")),
        "MiB of scratch": mock.patch.object(memory.DeviceMemory, "allocate", side_effect=full),
        "is on GPU 1": mock.patch.object(
            validate, "describe", lambda *a, **k: describe(*a, **k)._replace(device=1)
        ),
    }
    x = cupy.asarray(np.ones(1000, np.float32))
    device = 0 if lack == "is on GPU 1" else None
    comm = ec.init(device=device, config=settings)
    lacking = lacks[lack] if comm.rank else contextlib.nullcontext()
    with pytest.raises(Exception) as caught, comm, lacking:
        total_of(comm, x)
    return caught.value.__class__.__name__, str(caught.value)


@pytest.mark.parametrize("lack", ["libcuda.so.1", "NVRTC", "MiB of scratch", "is on GPU 1"])
def test_a_rank_that_cannot_use_its_gpu_says_why_and_its_peer_does_not_time_out(pool, lack):
    job = pool.job(2)
    peer, culprit = results(
        [pool.idle().start(unfit, {**job, "local_rank": r}, lack) for r in (0, 1)]
    )
    assert lack in culprit[1]
    assert peer[0] == "PeerLost" and "rank 1" in peer[1]


def init_without_memory():
    import cupy

    from elastic_comm.cuda.device.driver import DriverError

    ec.init(device=0).close()
    hoard = cupy.cuda.Memory(free_bytes() - (32 << 20))
    with pytest.raises(DriverError, match=r"cannot allocate \d+ MiB of scratch on GPU 0: .*memory"):
        ec.init(device=0)
    del hoard
    gc.collect()
    with ec.init(device=0) as comm:
        ones(comm)


@pytest.mark.gpu_alone
def test_a_full_gpu_fails_init_with_the_cause(pool):
    pool.alone(init_without_memory)


def many_generations(comm, job):
    """A guest comes and goes too, and each time brings a new window to be mapped."""
    import cupy

    def visit():
        with ec.init(device=0, config=job) as guest:
            arrived.set()
            guest.grow()
            with cupy.cuda.Stream(non_blocking=True):
                ones(guest)

    usage = []
    ones(comm)
    with mock.patch.object(cupy, "RawModule", side_effect=AssertionError("compiled in recovery")):
        for _ in range(4):
            if comm.rank == 0:
                arrived, visitor = threading.Event(), threading.Thread(target=visit)
                visitor.start()
                arrived.wait()
            while comm.size == 2:
                comm.grow()
            ones(comm)
            if comm.rank == 0:
                visitor.join()
            while comm.size == 3:
                comm.shrink()
            for _ in range(50):
                comm.shrink()
                ones(comm)
            comm.barrier()
            usage.append((free_bytes(), descriptors()))
            comm.barrier()
    assert comm.generation > 200
    _, (memory, first_count), *later = usage
    assert {free for free, _ in later} == {memory}, usage
    # A closed communicator gives its last few back a moment later.
    until(lambda: descriptors() <= first_count, f"{first_count} descriptors", CALL_SECONDS)


@pytest.mark.gpu_alone
def test_device_memory_and_descriptors_stay_flat_over_200_generations(pool):
    job = pool.job(2)
    results(pool.start(job, many_generations, job))


def busy_until_killed(comm, folder):
    import cupy

    child, x = comm.split(0, -comm.rank), comm.empty(1 << 20, np.float32)
    y = cupy.empty_like(x)
    while True:
        comm.all_reduce(x)
        child.broadcast(x)
        with comm.batch():
            comm.send(x, 1 - comm.rank)
            comm.recv(y, 1 - comm.rank)
        (folder / "busy").touch()


@pytest.mark.gpu_alone
def test_ranks_that_are_all_killed_leave_no_memory_behind(pool, tmp_path):
    """The first round warms the driver up, which may keep a little for itself."""
    pool.end()
    witness = pool.idle()
    free = [witness.start(free_bytes).result()]
    for _ in range(2):
        victims, job = [Worker(), Worker()], pool.job(2)
        for victim in victims:
            victim.start(as_member, job, busy_until_killed, tmp_path)
        try:
            until((tmp_path / "busy").exists, "the first calls", CALL_SECONDS)
        finally:
            for victim in victims:
                victim.end()
        (tmp_path / "busy").unlink()
        time.sleep(1)  # The driver takes their contexts apart.
        free.append(witness.start(free_bytes).result())
    assert free[2] >= free[1] > free[0] - (64 << 20), free


def dropped_in_a_capture():
    import cupy

    from elastic_comm.cuda.device import deferred_free

    with ec.init(device=0) as comm:
        x = comm.empty(1 << 20, np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        del x
        stream.end_capture()
    assert deferred_free._waiting
    ec.init(device=0).close()
    assert not deferred_free._waiting


def test_an_array_that_is_dropped_during_a_capture_is_freed_later(pool):
    pool.alone(dropped_in_a_capture)


def scratch_bytes():
    import cupy

    x = cupy.empty(1 << 30, cupy.uint8)
    with ec.init(device=0) as comm:
        comm.all_reduce(x[:1], blocking=False).wait()
    before = free_bytes()
    with ec.init(device=0) as comm:
        comm.all_reduce(x, blocking=False).wait()
        comm.all_reduce(x[::2], blocking=False).wait()
        during = free_bytes()
    return before - during, before - free_bytes()


@pytest.mark.gpu_alone
def test_scratch_is_bounded_and_close_returns_it(pool):
    during, after = pool.alone(scratch_bytes)
    assert 0 < during < 128 << 20
    assert after == 0


def test_the_demo_passes_on_the_gpu(tmp_path):
    with Command("demo", "--device", "cuda", cwd=tmp_path) as demo:
        assert demo.wait() == 0
