"""GPU messages and windows with a lost rail, a frozen peer, and isolated rails."""

import time

import pytest
import test_relays as over_tcp
from host_relays import Receiver, Relays, Sender, Window, pattern
from numpy.testing import assert_array_equal
from rails import MIB, cut, start, thaw_after_recovery, totals
from relays import NBYTES, received_directly, small_cells
from support.workers import freeze, hear, meet, results, tell, until

import elastic_comm as ec

__all__ = ["small_cells"]


def outlives_a_rail(comm):
    own = Relays(comm)
    end = Receiver(own, 0) if comm.rank else Sender(own, 1)
    for seed in range(2):
        if comm.rank:
            assert_array_equal(end.receive(NBYTES), pattern(NBYTES, seed))
        else:
            end.send(pattern(NBYTES, seed))
            end.await_delivery()
        tell()
        hear()
    return comm.generation


def test_a_message_outlives_a_rail(job):
    workers = start(job, "ab", outlives_a_rail)
    for worker in workers:
        worker.hear()
    with cut(1):
        for action in ("tell", "hear", "tell"):
            for worker in workers:
                getattr(worker, action)()
        assert results(workers) == [1, 1]


def puts_late(comm):
    window = Window(Relays(comm), MIB)
    meet(comm.size)
    if comm.rank == 2:
        window.put(pattern(MIB, 0), 0)
        window.signal(0)
        freeze()
        return until(comm.async_error) and None
    hear()
    with pytest.raises(ec.PeerLost, match="rank 2"):
        comm.barrier()
    comm.shrink()
    later, before = Window(Relays(comm), MIB), window.array.copy()
    tell()
    hear()
    time.sleep(1)
    assert_array_equal(window.array, before)
    assert not later.array.any()
    comm.barrier()
    later.put(pattern(MIB, comm.rank), 1 - comm.rank)
    later.signal(1 - comm.rank)
    later.wait_signal(1 - comm.rank)
    assert_array_equal(later.array, pattern(MIB, 1 - comm.rank))
    later.drain()


def test_a_frozen_peer_that_wakes_with_puts_to_make_spoils_nothing(job):
    *survivors, frozen = start(job, "aab", puts_late)
    thaw_after_recovery(frozen, survivors)
    for worker in survivors:
        worker.tell()
    results(survivors)


def on_its_own_rail(comm, folder):
    over_tcp.forwarded(comm, folder, NBYTES)
    return None if comm.rank == 1 else (received_directly(comm), totals(comm).sent_bytes["tcp"])


def test_where_rails_are_isolated_a_neighbours_card_sends_the_message(job, tmp_path):
    """Once the forwarder has left, the second message takes TCP."""
    settings = {"init": False, "size": 4, "transports": "shm,rdma,tcp"}
    workers = [
        job.start(
            *(over_tcp.on_host, side, on_its_own_rail, tmp_path),
            **settings | {"host": side, "local_rank": rail, "ib_hca": f"rxe_{side}{rail}"},
        )
        for side in "ab"
        for rail in range(2)
    ]
    (_, over_tcp_bytes), _, _, (directly, _) = results(workers)
    assert directly == [0, NBYTES] and NBYTES <= over_tcp_bytes < 2 * NBYTES
