"""Messages and windows between processes that pose as hosts, with TCP between them."""

import contextlib
import os
import signal
import time
from unittest import mock

import numpy as np
import pytest
import test_gpu_messages as messages
import test_gpu_symmetric as symmetric
from gpu_reference import assert_equal, contribution
from gpu_workers import (
    CALL_SECONDS,
    Worker,
    descriptors,
    keep_stream_busy,
    never_through_the_host,
    results,
    warnings_during,
)
from support.workers import until

import elastic_comm as ec
from elastic_comm.cuda import header

pytestmark = pytest.mark.gpu


def on_host(settings, environment, function, *arguments):
    os.environ.update(environment)
    with (
        mock.patch("elastic_comm.host.links.memory_domain", lambda: settings["host"]),
        ec.init(device=0, config=settings) as comm,
    ):
        return function(comm, *arguments)


def start(pool, hosts, *work, workers=None, environment=(), **settings):
    """`hosts` has a letter for each rank."""
    job, started = pool.job(len(hosts), tcp_streams=3, **settings), []
    for rank, host in enumerate(hosts):
        worker = workers[rank] if workers else pool.idle()
        place = {**job, "local_rank": hosts[:rank].count(host), "host": host}
        started.append(worker.start(on_host, place, dict(environment), *work))
    return started


def run(pool, hosts, *work, **options):
    return results(start(pool, hosts, *work, **options))


@pytest.mark.parametrize(
    "check",
    [
        messages.lengths_and_layouts,
        messages.in_stream_order,
        messages.exchanges,
        messages.dropped,
        messages.mismatches,
        messages.late,
    ],
)
def test_messages_work_as_within_a_host(pool, check):
    run(pool, "ab", check)


def test_small_sends_are_buffered(pool, tmp_path):
    run(pool, "ab", messages.buffered, tmp_path)


def test_pairs_and_children_do_not_wait_for_each_other(pool):
    run(pool, "abb", messages.out_of_order)


def longer_than_the_cells(comm):
    messages.meet(comm)
    peer = 1 - comm.rank
    with never_through_the_host(comm):
        for seed, exchange in enumerate((messages.sends_first, messages.receives_first)):
            x, y = messages.arrays_for(comm, 3 * messages.LARGE, seed)
            exchange(comm, x, y, peer, peer)
            assert_equal(y.get(), messages.message(3 * messages.LARGE, peer, seed))


def test_messages_in_both_directions_need_only_one_hardware_queue(pool):
    workers, one_queue = [Worker(), Worker()], {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    try:
        run(pool, "ab", longer_than_the_cells, workers=workers, environment=one_queue)
    finally:
        for worker in workers:
            worker.end()


@pytest.mark.parametrize("fault", ["abort", signal.SIGKILL], ids=str)
def test_a_sender_that_is_lost_in_mid_message_fails_the_receive(pool, fault):
    results(start(pool, "ab", messages.cut_short, fault)[fault != "abort" :])


def test_a_discard_that_skips_a_signal_to_another_host_waits_for_no_timeout(pool):
    run(pool, "ab", symmetric.skips_a_signal, False)


def forwarded(comm, folder):
    """Rank 1 has the rail of rank 3. Its stream is busy, and it closes with pieces queued."""
    traffic = comm._worker.agent.engine.recorder.traffic
    x, y = messages.arrays_for(comm, messages.LARGE)
    comm.barrier()
    if comm.rank == 0:
        keep_stream_busy(0.3)
        comm.send(x, 3)
        (folder / "queued").touch()
        until((folder / "left").exists, "the forwarder's leaving", CALL_SECONDS)
        comm.send(x, 3, blocking=False).wait()
        return traffic()["tcp"][0] // x.nbytes
    if comm.rank == 1:
        keep_stream_busy(0.5)
        until((folder / "queued").exists, "the message", CALL_SECONDS)
        comm.close()
        return (folder / "left").touch()
    for _ in range(2 * (comm.rank == 3)):
        y.fill(0)
        assert_equal(comm.recv(y, 0).get(), messages.message(messages.LARGE, 0))


@contextlib.contextmanager
def isolated_rails():
    from elastic_comm.cuda.relays import fifo, links

    def has_rails(generation, peer):
        return peer % 2 == generation.rank % 2

    with (
        mock.patch.object(links, "has_rails", has_rails),
        mock.patch.object(fifo, "may_use", lambda *_: True),
    ):
        yield


def as_if_isolated(comm, folder):
    with isolated_rails():
        return forwarded(comm, folder)


def test_a_neighbour_forwards_a_message_even_as_it_closes(pool, tmp_path):
    assert run(pool, "aabb", as_if_isolated, tmp_path)[0] == 1  # Rank 0 sent only the second.


def pinned_files():
    with open("/proc/self/maps") as maps:
        return maps.read().count("elastic-comm-relay")


def generations(comm):
    usage = []
    for _ in range(4):
        comm.shrink()
        x, y = messages.arrays_for(comm, 1 << 18)
        messages.sends_first(comm, x, y, 1 - comm.rank, 1 - comm.rank)
        window = comm.window(4)
        window.signal(1 - comm.rank)
        window.wait_signal(1 - comm.rank)
        comm.agree(True)
        usage.append((descriptors(), pinned_files()))
    assert usage[-1][0] <= usage[1][0] + 3 and usage[-1][1] <= usage[1][1], usage  # And stripes.


def test_generations_leave_no_memory_behind(pool):
    run(pool, "ab", generations)


def put_round(comm):
    import cupy

    elements = 5_000_001  # More than the queue holds.
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    window = comm.window(elements + 1, np.int32)
    sent = [cupy.asarray(contribution(np.int32, elements + 1, comm.rank, s)) for s in range(2)]
    assert not window.array.get().any()
    comm.barrier()
    for seed, x in enumerate(sent):
        keep_stream_busy(0.02 * (comm.rank == seed))
        window.put(x[seed : elements + seed], right, offset=1)
        window.signal(right)
        window.wait_signal(left)
        expected = contribution(np.int32, elements + 1, left, seed)[seed : elements + seed]
        assert_equal(window.array[1:].get(), expected)
        window.signal(left, channel=1023)
        window.wait_signal(right, channel=1023)
    far = 0 if comm.rank == 2 else 2
    for error, words, call in (
        (ValueError, "do not fit", lambda: window.put(sent[0], far, 1)),
        (ValueError, "dst=3", lambda: window.put(sent[0], 3)),
        (ValueError, f"src={far} is on another host", lambda: window.get(sent[0], far)),
        (ValueError, r"float32\[1\], float32\[2\]", lambda: comm.window(comm.rank + 1)),
        (MemoryError, "rank 0 cannot", lambda: comm.window(1 << 45)),
    ):
        with pytest.raises(error, match=words):
            call()
    assert comm.agree(True)


def test_puts_and_signals_from_the_host(pool):
    run(pool, "aab", put_round)


KERNELS = """
// Each rank has a row in each array. Single threads put its first half, and blocks the rest.
extern "C" __global__ void gather(elastic::Window window, int turn, int* wrong) {
  constexpr int kRow = 2 * BLOCKS * THREADS;
  __shared__ short staged[THREADS];
  const int own = blockIdx.x * THREADS + threadIdx.x, row = window.rank() * kRow;
  const short value = 1000 * turn + 100 * window.rank() + own % 97;
  staged[threadIdx.x] = -value;
  for (int rank = 0; rank < window.size(); ++rank) {
    window.put(rank, row + own, &value, 1);
    if (!window.put_block(rank, row + kRow / 2 + blockIdx.x * THREADS, staged, THREADS)) return;
  }
  if (!window.barrier(blockIdx.x)) return;
  const short* array = window.array<short>(window.rank());
  for (int rank = 0; rank < window.size(); ++rank) {
    const short expected = 1000 * turn + 100 * rank + own % 97;
    const short* theirs = array + rank * kRow + own;
    if (theirs[0] != expected || theirs[kRow / 2] != -expected) atomicAdd(wrong, 1);
  }
  if (window.barrier(blockIdx.x) && own == 0) atomicAdd(wrong + 1, 1);
}

extern "C" __global__ void misuse(elastic::Window window, int how, int* outcome) {
  const int values[2] = {7, 7};
  if (how == 0) *outcome = window.put(1, 3, values, 2);
  if (how == 1) *outcome = window.put(1, ~0ull, values, 2);
  if (how == 2) *outcome = window.put(2, 0, values, 2);
  if (how == 3) *outcome = window.wait_signal(1, 1024);
}"""
BLOCKS, THREADS = 2, 96


def kernel(name):
    import cupy

    source = f"#define BLOCKS {BLOCKS}\n#define THREADS {THREADS}\n{header()}{KERNELS}"
    found = cupy.RawKernel(source, name, options=("--std=c++17",))
    found.compile()
    return found


def from_a_kernel(comm):
    import cupy

    counts = cupy.asarray(np.zeros(2, np.int32))
    gather, window = kernel("gather"), comm.window((comm.size, 2 * BLOCKS * THREADS), np.int16)
    for turn in range(3):
        gather((BLOCKS,), (THREADS,), (window.handle, np.int32(turn), counts))
    assert counts.get().tolist() == [0, 3]
    assert comm.agree(True)


@pytest.mark.parametrize("hosts", ["aa", "aab"])
def test_puts_and_barriers_from_a_kernel(pool, hosts):
    run(pool, hosts, from_a_kernel)


def without_mappings(comm):
    return warnings_during(from_a_kernel, comm)


def test_gpus_that_cannot_map_each_other_get_a_window_in_pinned_memory(pool):
    for (warning,) in run(pool, "aa", without_mappings, transports="shm,tcp"):
        assert "windows are in pinned memory" in warning


def misused(comm):
    import cupy

    outcome = cupy.asarray(np.ones(1, np.int32))
    misuse = kernel("misuse")
    causes = ["put to rank 1 does not fit"] * 2 + ["named rank 2", "named channel 1024"]
    for how, cause in enumerate(causes):
        window = comm.window(4, np.int32)
        comm.barrier()
        if comm.rank == 0:
            time.sleep(0.05)
            misuse((1,), (1,), (window.handle, np.int32(how), outcome))
            assert outcome.get()[0] == 0
        error = until(comm.async_error, "the fault", CALL_SECONDS)
        assert ("rank 0" if comm.rank else cause) in str(error), error
        assert not window.array.get().any()
        comm.shrink()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_kernel_that_names_what_the_window_lacks_fails_the_generation(pool, hosts):
    run(pool, hosts, misused)


def replayed(comm):
    import cupy

    peer, window = 1 - comm.rank, comm.window(1000, np.int32)
    x = cupy.empty(1000, np.int32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        window.put(x, peer)
        window.signal(peer)
        window.wait_signal(peer)
        graph = stream.end_capture()
        for seed in range(3):
            x.set(contribution(np.int32, 1000, comm.rank, seed))
            graph.launch(stream)
            assert_equal(window.array.get(), contribution(np.int32, 1000, peer, seed))
            comm.barrier()


def test_a_graph_can_capture_puts_and_signals(pool):
    run(pool, "ab", replayed)


def leaves_at_once(comm, folder):
    import cupy

    window, data = comm.window(1 << 20, np.int32), contribution(np.int32, 1 << 20, 0)
    if comm.rank == 0:
        window.put(cupy.asarray(data), 1)
        window.signal(1)
        del window
        comm.close()
        return (folder / "gone").touch()
    until((folder / "gone").exists, "the sender's leaving", CALL_SECONDS)
    window.wait_signal(0)
    assert_equal(window.array.get(), data)
    assert comm.async_error() is None


def test_puts_outlast_a_rank_that_drops_its_window_and_closes(pool, tmp_path):
    run(pool, "ab", leaves_at_once, tmp_path)


def test_a_wait_for_a_dead_peers_signal_fails_the_step(pool):
    assert start(pool, "ab", symmetric.signal_never_comes)[0].result() == 1


def to_a_frozen_peer(comm):
    """The put fills the queue, and then waits in its kernel."""
    import cupy

    x, window = cupy.zeros(20 << 20, np.uint8), comm.window(20 << 20, np.uint8)
    for step in comm.steps(1):
        with step:
            if comm.rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            if comm.size == 2:
                time.sleep(0.2)
                window.put(x, 1)
        if step.committed:
            return comm.size


def test_a_put_to_a_frozen_peer_ends_with_its_generation(pool):
    assert start(pool, "ab", to_a_frozen_peer)[0].result() == 1
