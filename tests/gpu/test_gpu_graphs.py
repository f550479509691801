"""CUDA graphs, and ranks that are streams of one process."""

import os
import signal
import time

import ml_dtypes
import numpy as np
import pytest
from gpu_reference import assert_equal, contribution, reduced
from gpu_workers import CALL_SECONDS, results

import elastic_comm as ec

pytestmark = pytest.mark.gpu


def captured(function, *arguments, **keywords):
    import cupy

    stream = cupy.cuda.get_current_stream()
    stream.begin_capture()
    try:
        function(*arguments, **keywords)
    finally:
        graph = stream.end_capture()
    return graph


def on_a_stream(comm, function):
    import cupy

    with cupy.cuda.Stream(non_blocking=True):
        return function(comm)


def replay_among_calls(comm):
    import cupy

    x, out = cupy.empty(700_001, cupy.float32), cupy.empty(700_001, cupy.float32)
    graph = captured(comm.all_reduce, x, out=out)
    for seed in range(4):
        parts = [contribution(np.float32, x.size, rank, seed) for rank in range(comm.size)]
        x.set(parts[comm.rank])
        graph.launch()
        assert_equal(out.get(), reduced(parts), "replayed")
        assert_equal(comm.broadcast(x, 1).get(), parts[1], "between replays")
    with pytest.raises(ValueError, match="no graph can capture it"):
        captured(comm.send, x, (comm.rank + 1) % comm.size)


def test_a_graph_replays_with_changed_inputs(pool, wait):
    pool.run(3, on_a_stream, replay_among_calls, cuda_wait=wait)


def replay_with_torch(comm):
    import torch

    x, graph = torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = comm.all_reduce(x * 2) + 1
    for value in range(3):
        x.fill_(value + comm.rank)
        graph.replay()
        assert result.tolist() == [4 * value + 3] * 1000


def test_torch_captures_a_call_among_its_own_kernels(pool):
    pool.run(2, replay_with_torch)


def replay_through_a_kill(comm):
    """It captures again only after it has been told twice, so one step replays a stale graph."""
    import cupy

    x, out = cupy.asarray(np.ones(1000, np.float32)), cupy.empty(1000, cupy.float32)
    graph, history = captured(comm.all_reduce, x, out=out), []
    for step in comm.steps(3):
        if history.count(None) == 2 and history[-1] is None:
            graph = captured(comm.all_reduce, x, out=out)
        if (step.index, comm.rank) == (1, 2):
            time.sleep(0.1)
            os.kill(os.getpid(), signal.SIGKILL)
        with step:
            if comm.generation == 2:
                comm.barrier()  # Or a slow rank might never be given this attempt.
            graph.launch()
        history.append(out.get()[0] if step.committed else None)
    return history


def test_a_step_waits_for_its_replays_and_a_stale_graph_fails_it(pool):
    survivors = pool.start(pool.job(3), on_a_stream, replay_through_a_kill)[:2]
    assert results(survivors) == [[3, None, None, 2, 2]] * 2


def replay_beside_a_call(comm):
    import cupy

    x = cupy.asarray(np.ones(20_000, np.float32))  # Too long for host copies.
    graph = captured(comm.all_reduce, x)
    if comm.rank == 0:
        comm.all_reduce(x)
        time.sleep(0.1)
        graph.launch(cupy.cuda.Stream(non_blocking=True))
    deadline = time.monotonic() + CALL_SECONDS
    while not comm.async_error() and time.monotonic() < deadline:
        time.sleep(0.01)
    return str(comm.async_error())


def test_a_replay_beside_a_running_call_is_refused(pool, wait):
    error, _ = pool.run(2, on_a_stream, replay_beside_a_call, cuda_wait=wait)
    assert "while a call was running on another stream" in error


def in_turn(comms, streams, call):
    works = []
    for comm, stream in zip(comms, streams, strict=True):
        with stream:
            works.append(call(comm))
    return [work.wait() for work in works]


def ranks_as_streams(size):
    import cupy

    comms = ec.init_all([0] * size, timeout=CALL_SECONDS)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in comms]
    assert [(comm.rank, comm.size) for comm in comms] == [(rank, size) for rank in range(size)]
    for elements in (1, 50_001, 2_000_003):
        parts = [contribution(np.float64, elements, rank) for rank in range(size)]
        arrays = [cupy.asarray(part) for part in parts]
        cupy.cuda.Device().synchronize()
        sums = in_turn(comms, streams, lambda c, a=arrays: c.all_reduce(a[c.rank], blocking=False))
        for found in sums:
            assert_equal(found.get(), reduced(parts), f"{elements} elements")
    for comm in comms:
        comm.close()


@pytest.mark.parametrize("size", [1, 2, 7, 16])
def test_one_thread_drives_all_ranks_of_init_all(pool, size):
    pool.alone(ranks_as_streams, size)


def one_large_and_seven_small():
    import torch

    comms = ec.init_all(["cuda:0"] * 8, timeout=CALL_SECONDS)
    arrays = [torch.full((9,), 1.0 if rank else 256.0).bfloat16().cuda() for rank in range(8)]
    torch.cuda.synchronize()
    streams = [torch.cuda.stream(torch.cuda.Stream()) for _ in comms]
    sums = in_turn(comms, streams, lambda c: c.all_reduce(arrays[c.rank], blocking=False))
    for comm in comms:
        comm.close()
    return {value for found in sums for value in found.tolist()}


def test_bf16_is_rounded_once(pool):
    assert pool.alone(one_large_and_seven_small) == {float(ml_dtypes.bfloat16(263))}


def two_ranks_on_one_stream():
    import cupy

    first, second = ec.init_all([0, 0], timeout=CALL_SECONDS)
    x, y = cupy.asarray(np.ones(5, np.float32)), cupy.asarray(np.ones(5, np.float32))
    cupy.cuda.Device().synchronize()
    other_stream = cupy.cuda.Stream(non_blocking=True)
    with first, second, cupy.cuda.Stream(non_blocking=True):
        first.all_reduce(x)
        with pytest.raises(ValueError, match="need a stream each"):
            second.all_reduce(y)
        with other_stream:
            second.all_reduce(y)
        return x.get().tolist()


def test_ranks_on_one_stream_are_refused(pool):
    assert pool.alone(two_ranks_on_one_stream) == [2] * 5
