"""Puts whose generation ends under them. Nothing may reach an inbox in the next one."""

import threading
import time

import numpy as np
import pytest
from host_stream import HostStream
from rails import (
    AREA_BYTES,
    INTEGERS,
    cut,
    received_directly,
    start,
    summed,
    totals,
)
from support.workers import die, freeze, hear, meet, results, tell, until

import elastic_comm as ec

MARK = b"\x5a" * AREA_BYTES


def in_the_first_round(stream, action):
    """Acts once, when the credits are out and this rank's first put is about to leave."""

    def on_round(step, rounds):
        stream.driver.on_round = lambda step, rounds: None
        time.sleep(1)
        action()

    stream.driver.on_round = on_round


def sums_directly(comm, stream, turn):
    """Waits for the rails that the last generation closed."""
    until(lambda: sum(totals(comm).rails.values()) == 2 * (comm.size - 1), seconds=120)
    comm.barrier()
    stream.move_to(comm)
    summed(stream.comm, np.empty(INTEGERS, np.int32), turn)
    before = sum(received_directly(comm))
    summed(stream.comm, np.empty(INTEGERS, np.int32), turn + 1)
    assert sum(received_directly(comm)) == before + 4 * INTEGERS
    comm.barrier()


def loses_a_peer(comm, fault):
    stream, x = HostStream(comm, AREA_BYTES), np.empty(INTEGERS, np.int32)
    summed(stream.comm, x, 0)
    meet(comm.size)
    if fault:
        in_the_first_round(stream, fault)
        with pytest.raises(ec.CommError):
            summed(stream.comm, x, 1)
        return None
    with pytest.raises(ec.PeerLost, match="rank"):
        summed(stream.comm, x, 1)
    comm.shrink()
    stream.pinned.own[:] = MARK
    tell()
    hear()
    assert stream.pinned.own[:] == MARK
    sums_directly(comm, stream, 2)
    return comm.size


@pytest.mark.parametrize("fault", [die, freeze])
def test_a_peer_that_holds_credits_dies_or_freezes_and_spoils_nothing(job, fault):
    survivors = start(job, "ab", loses_a_peer, None, size=3)
    (lost,) = start(job, "a", loses_a_peer, fault, size=3)
    for worker in survivors:
        worker.hear(120)
    if fault is freeze:
        lost.thaw()
        lost.result()
    for worker in survivors:
        worker.tell()
    assert results(survivors) == [2, 2]


def writes_late(comm):
    stream, x = HostStream(comm, AREA_BYTES), np.empty(INTEGERS, np.int32)
    summed(stream.comm, x, 0)
    before = totals(comm).sent_bytes.total()

    def revoke_once_posted():
        until(lambda: totals(comm).sent_bytes.total() > before + (32 << 10))
        meet(comm.size)
        comm.revoke()

    in_the_first_round(stream, lambda: (tell(), hear()))
    threading.Thread(target=revoke_once_posted).start()
    with pytest.raises(ec.Revoked):
        summed(stream.comm, x, 1)
    comm.shrink()
    stream.pinned.own[:] = MARK
    tell()
    hear()
    assert stream.pinned.own[:] == MARK
    sums_directly(comm, stream, 2)
    return comm.generation


def test_a_put_that_arrives_in_the_next_generation_finds_its_queue_pair_closed(job):
    workers = start(job, "ab", writes_late, ib_timeout=22)
    for worker in workers:
        worker.hear()
    with cut(0, "delay 6s"), cut(1, "delay 6s"):
        arrival = time.monotonic() + 6
        for worker in workers:
            worker.tell()
        for worker in workers:
            worker.hear()
        time.sleep(max(arrival + 2 - time.monotonic(), 0))
    for worker in workers:
        worker.tell()
    assert results(workers) == [2, 2]
