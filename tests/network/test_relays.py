"""The engine's part in GPU messages and windows between hosts, without a GPU."""

import ctypes
import gc
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from host_relays import Receiver, Relays, Sender, Window, pattern
from numpy.testing import assert_array_equal
from support.services import await_stop
from support.workers import die, meet, results, until

import elastic_comm as ec
from elastic_comm.core import _engine
from elastic_comm.cuda.relays import fifo, links
from elastic_comm.cuda.relays.counters import MAIN_CELLS, SPARE_CELLS, Counters

KIB, MIB = 1 << 10, 1 << 20


def on_host(host, function, *arguments):
    with mock.patch("elastic_comm.host.links.memory_domain", lambda: host), ec.init() as comm:
        return function(comm, *arguments)


def start(job, hosts, *work):
    """`hosts` has a letter for each rank."""
    settings = {"init": False, "size": len(hosts), "tcp_streams": 3}
    return [
        job.start(on_host, host, *work, host=host, local_rank=hosts[:rank].count(host), **settings)
        for rank, host in enumerate(hosts)
    ]


def run(job, hosts, *work):
    return results(start(job, hosts, *work))


def test_python_and_the_engine_lay_the_counters_out_alike():
    assert ctypes.sizeof(Counters) == _engine.FIFO_COUNTERS_BYTES


def both_ways(comm, lengths):
    """Returns the bytes that this rank has pinned."""
    own, peer = Relays(comm), 1 - comm.rank
    own.buffers().probe()
    sender, receiver = Sender(own, peer), Receiver(own, peer)
    for seed, nbytes in enumerate(lengths):
        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(sender.send, pattern(nbytes, [seed, comm.rank]))
            comm.barrier()  # Calls on the host go on beside a message.
            assert_array_equal(receiver.receive(nbytes), pattern(nbytes, [seed, peer]))
            sending.result()
        own.gpu.hide()
    sender.await_delivery()
    meet(2)
    return sum(own.gpu.pinned.values())


def over_stripes(comm):
    pinned = both_ways(comm, (1, 4 * MIB + 1))
    native = comm._usable_group().generation.native
    until(lambda: _engine.has_stripe(native, 1 - comm.rank, 2), "the stripes")
    return pinned, both_ways(comm, [33 * MIB + 3])


def test_messages_cross_in_both_directions_at_once_in_bounded_memory(plain_job):
    for short, long in run(plain_job, "ab", over_stripes):
        assert short == long < 69 * MIB


def with_many_peers(comm):
    own = Relays(comm)
    for sizes in (fifo.LARGE_CELL_BYTES, fifo.SMALL_CELL_COUNTS) if comm.rank else ():
        own.group.generation.allowances[sizes] = []
    return both_ways(comm, [600 * KIB + 1])


def test_a_rank_with_many_peers_takes_small_cells_and_its_peer_agrees(plain_job):
    assert run(plain_job, "ab", with_many_peers)[1] < MIB


def buffered(comm, folder):
    own = Relays(comm)
    if comm.rank == 0:
        sender = Sender(own, 1)
        for index in range(64):
            sender.send_small(pattern(500 * index + 1, index), index)
        sender.await_delivery()
        comm.close()
        return (folder / "gone").touch()
    receiver = Receiver(own, 0)
    until((folder / "gone").exists)
    for index in reversed(range(64)):
        nbytes = 500 * index + 1
        assert_array_equal(receiver.receive_small(nbytes, index), pattern(nbytes, index))


def test_small_messages_arrive_before_their_recv_and_outlast_their_sender(plain_job, tmp_path):
    run(plain_job, "ab", buffered, tmp_path)


def await_end(relays):
    until(lambda: all(relay.done() for relay in relays.relays), "the relays' end")


def mappings():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("elastic-comm-relay")


def closed_and_made_again(comm):
    """As a subgroup's are, within one generation."""
    own, data = Relays(comm), pattern(9, 0)
    for _ in range(len(fifo.LARGE_CELL_BYTES) // 4):
        if comm.rank == 0:
            end = Sender(own, 1)
            end.send(data)
            end.send_small(data, 0)
            end.await_delivery()
        else:
            end = Receiver(own, 0)
            assert_array_equal(end.receive(9), data)
            await_end(end.relays)
            assert_array_equal(end.receive_small(9, 0), data)
        assert end.relays.cells[0].nbytes == fifo.LARGE_CELL_BYTES[0]
        end.relays.close()
    del end
    until(lambda: not mappings(), "the memory's release")
    comm.barrier()


def test_a_fifo_that_is_closed_gives_its_memory_and_its_allowance_back(plain_job):
    run(plain_job, "ab", closed_and_made_again)


def cut_short(comm, fault):
    own, data = Relays(comm), pattern(MIB, 0)
    if comm.rank == 0:
        end = {"dies": die, "closes": comm.close, "revokes": comm.revoke}[fault]
        sender = Sender(own, 1)
        sender.send(data)
        cell = sender.relays.large_cells()[1]
        sender.counters.pieces[1][:] = 1, cell, 1  # Posted, and its stream never gets there.
        sender.counters.posted += 1
        sender.relays.reserve(cell)
        sender.relays.flush()
        own.wait(lambda: sender.counters.claimed == 2)
        end()
    else:
        receiver = Receiver(own, 0)
        assert_array_equal(receiver.receive(MIB), data)
        with pytest.raises(ec.Revoked if fault == "revokes" else ec.PeerLost, match="rank 0"):
            receiver.receive(MIB)
        await_end(receiver.relays)
    if fault == "revokes":
        comm.shrink()
        both_ways(comm, [5 * MIB])


@pytest.mark.parametrize("fault", ["dies", "closes", "revokes"])
def test_a_sender_that_goes_in_mid_message_fails_the_receive(plain_job, fault):
    results(start(plain_job, "ab", cut_short, fault)[fault == "dies" :])


def invalid(comm):
    own = Relays(comm)
    if comm.rank == 0:
        sender = Sender(own, 1)
        sender.counters.sender_failed[:] = [1] * len(sender.counters.sender_failed)
        sender.send_small(pattern(9, 0), 0)
        sender.await_delivery()
        sender.counters.invalid = 1
        sender.send_small(pattern(9, 1), 1)
        time.sleep(0.1)
        return meet(2)
    receiver = Receiver(own, 0)
    receiver.receive_small(9, 0)
    assert any(receiver.counters.sender_failed)
    meet(2)
    assert sum(receiver.counters.arrived) == 1


def test_what_a_failed_stream_leaves_is_marked_or_held_back(plain_job):
    run(plain_job, "ab", invalid)


def forwarded(comm, folder, nbytes):
    """Rank 0 sends to rank 3, whose rail is that of rank 1. That leaves after one message."""
    own = Relays(comm)
    own.buffers().probe()
    forwarder, traffic = own.forwarder(), comm._worker.agent.engine.recorder.traffic
    comm.barrier()
    if comm.rank == 0:
        sender = Sender(own, 3)
        sender.send(pattern(nbytes, 0))
        assert sender.relays.large_cells() == MAIN_CELLS
        (folder / "queued").touch()
        until((folder / "left").exists)
        sender.send(pattern(nbytes, 1))
        assert sender.relays.large_cells() == SPARE_CELLS
        sender.await_delivery()
    elif comm.rank == 1:
        until((folder / "queued").exists)
        forwarder.leave()
        sent = sum(each[0] for each in traffic().values())
        comm.close()
        (folder / "left").touch()
        return sent
    elif comm.rank == 3:
        receiver = Receiver(own, 0)
        for seed in range(2):
            assert_array_equal(receiver.receive(nbytes), pattern(nbytes, seed))
    meet(3)
    return sum(each[0] for each in traffic().values())


def as_if_isolated(comm, folder, nbytes):
    def has_rails(generation, peer):
        return peer % 2 == generation.rank % 2

    with (
        mock.patch.object(links, "has_rails", has_rails),
        mock.patch.object(fifo, "may_use", lambda *_: True),
        mock.patch.object(fifo, "LARGE_CELL_BYTES", (256 * KIB,)),
    ):
        return forwarded(comm, folder, nbytes)


def test_a_neighbour_forwards_until_it_leaves(plain_job, tmp_path):
    sent = run(plain_job, "aabb", as_if_isolated, tmp_path, 3 * MIB)
    assert [each // MIB for each in sent] == [3, 3, 0, 0]


def all_put_to_all(comm, nbytes):
    """Each put is overwritten by the next, and none may overtake another or its signal."""
    own = Relays(comm)
    window = Window(own, comm.size * nbytes)
    own.gpu.hide()
    assert not window.array.any()
    for turn in range(3):
        comm.barrier()
        for rank in range(comm.size):
            for seed in (9, turn):
                window.put(pattern(nbytes, [seed, comm.rank, rank]), rank, comm.rank * nbytes)
            window.signal(rank, channel=turn % 2 * 2047)
        for rank, block in enumerate(np.split(window.array, comm.size)):
            window.wait_signal(rank, turn % 2 * 2047)
            assert_array_equal(block, pattern(nbytes, [turn, rank, comm.rank]))
    window.drain()
    meet(comm.size)
    return [rank for rank, address in enumerate(window.relayed.arrays) if address]


@pytest.mark.parametrize("nbytes", [3, MIB + 1])
def test_puts_arrive_in_order_and_before_their_signals(plain_job, nbytes):
    assert run(plain_job, "aab", all_put_to_all, nbytes) == [[0, 1], [0, 1], [2]]


def passed_on(comm, folder):
    window, data = Window(Relays(comm), MIB), pattern(MIB, 0)
    pids = comm.all_gather(np.array([os.getpid()])).ravel()
    meet(3)
    if comm.rank == 0:
        os.kill(pids[2], signal.SIGSTOP)
        await_stop(pids[2])
        window.put(data, 2)
        window.signal(1)
        time.sleep(0.2)
        assert window.relayed.awaited() == 2
        (folder / "held").touch()
        until((folder / "looked").exists)
        os.kill(pids[2], signal.SIGCONT)
    elif comm.rank == 1:
        until((folder / "held").exists)
        assert window.signals_of(0) == 0
        (folder / "looked").touch()
        window.wait_signal(0)
        window.signal(2)
    else:
        window.wait_signal(1)
        assert_array_equal(window.array, data)
    meet(3)


def test_a_signal_waits_for_earlier_puts_to_other_ranks(plain_job, tmp_path):
    run(plain_job, "abc", passed_on, tmp_path)


def out_of_bounds(comm):
    for rank, offset, nbytes in ((1, 4097, 4), (1, 2**64 - 2, 4), (2, 0, 4), (1, 2048, 0)):
        window = Window(Relays(comm), 4100)
        meet(2)
        if comm.rank == 0:
            window.post(rank, offset, np.ones(nbytes, np.uint8))
        error = until(comm.async_error, "the revocation")
        assert isinstance(error, ec.Revoked) and "does not fit the window" in str(error)
        assert not window.array.any()
        comm.shrink()


def test_a_request_outside_the_window_revokes_and_writes_nothing(plain_job):
    run(plain_job, "ab", out_of_bounds)


def of_another_size(comm):
    """The sender's checks pass, so only those of the receiver are left."""
    window = Window(Relays(comm), 4000 if comm.rank else 4096)
    meet(2)
    if comm.rank == 0:
        window.put(np.ones(8, np.uint8), 1, 3996)
    assert isinstance(until(comm.async_error, "the revocation"), ec.PeerLost)
    assert not window.array.any()


def test_a_receiver_lends_nothing_outside_its_window(plain_job):
    run(plain_job, "ab", of_another_size)


def dropped(comm):
    own = Relays(comm)
    for _ in range(3):
        window = Window(own, MIB)
        relayed = window.relayed
        if comm.rank == 0:
            relayed.relay.close()
        comm.barrier()
        if comm.rank == 1:
            window.put(pattern(MIB, 0), 0)
            window.drain()
            assert not relayed.relay.done()
            relayed.relay.close()
        until(relayed.relay.done, "the relay's end")
        relayed.buffers.close()
    del window, relayed
    until(lambda: not mappings(), "the memory's release")
    assert not own.gpu.pinned and comm.async_error() is None
    comm.barrier()


def test_a_window_takes_puts_until_all_have_dropped_it_and_then_leaves_nothing(plain_job):
    run(plain_job, "ab", dropped)


def too_large(comm):
    with pytest.raises(MemoryError, match="its host would pin"):
        Window(Relays(comm), 1 << 50)
    comm.barrier()


def test_a_window_beyond_the_hosts_memory_is_refused_on_all_ranks(plain_job):
    run(plain_job, "ab", too_large)
