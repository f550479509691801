"""Host arrays, which pass through the rings of a link."""

import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from rails import (
    MIB,
    carriers,
    cut,
    down,
    sent,
    start,
    summed,
    sums_until_told,
    thaw_after_recovery,
    totals,
    with_warnings,
)
from support.collective_cases import COLLECTIVES, Case, run_case
from support.integer_training import finish, reach, train
from support.workers import die, freeze, hear, meet, results, tell, until

import elastic_comm as ec


def every_collective(comm):
    for collective in COLLECTIVES:
        for rows, layout, uneven in ((1, "plain", False), (9001, "symmetric", True)):
            case = Case(collective, np.dtype(np.int32), rows, root=1, uneven=uneven, layout=layout)
            run_case(comm, case)
    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    got = np.zeros(50_000, np.int32)
    with comm.batch():
        comm.send(np.arange(got.size, dtype=np.int32) + comm.rank, after)
        comm.recv(got, before)
    np.testing.assert_array_equal(got, np.arange(got.size) + before)
    comm.barrier()
    watched = comm._worker.agent.links.rdma._watched.values()
    return totals(comm), [each.rail_set.ring_bytes for each in watched]


def test_every_collective_on_large_and_small_rings(job):
    workers = start(job, "ab", every_collective, transports="rdma", size=3)
    with mock.patch("elastic_comm.host.rdma.ring_sizes._LARGER", ()):  # As with many peers.
        workers += start(job, "a", every_collective, transports="rdma", size=3)
    outcomes = results(workers)
    for total, _ in outcomes:
        assert total.sent_bytes["tcp"] == total.fallbacks == 0 < total.sent_bytes.total()
    assert [sorted(rings) for _, rings in outcomes] == [[64 << 10, MIB]] * 2 + [[64 << 10] * 2]


def pinned_bytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmPin:")[2].split()[0]) << 10


def large_sums(comm):
    comm.barrier()
    summed(comm, np.empty(3 * MIB // 4, np.int32), 0)
    pinned = [pinned_bytes()]
    symmetric = comm.empty(3 * MIB // 4, np.int32)
    for turn in (1, 2):
        summed(comm, symmetric, turn)
        pinned.append(pinned_bytes())
    del symmetric
    comm.barrier()
    until(lambda: pinned_bytes() == pinned[0], "the array to be unpinned")
    return totals(comm), pinned


def test_both_rails_carry_the_bytes_and_symmetric_memory_is_pinned_once(job):
    before = {interface: sent(interface) for interface in ("a0", "a1", "lo")}
    (total, pinned), _ = results(start(job, "ab", large_sums))
    assert total.sent_bytes["tcp"] == 0
    for rail in "01":
        assert sent(f"a{rail}") - before[f"a{rail}"] > total.sent_bytes[f"rxe_a{rail}:1"] > 3 * MIB
    assert sent("lo") - before["lo"] < MIB
    assert pinned[0] < pinned[1] == pinned[2]


def small_sends_that_wait(comm):
    messages = [np.full(3, number) for number in range(1500)]
    if comm.rank == 0:
        for message in messages:
            comm.send(message, 1)
    else:
        time.sleep(3)
        for message in messages:
            np.testing.assert_array_equal(comm.recv(np.empty_like(message), 0), message)
    comm.barrier()
    return totals(comm).failures


def test_a_receiver_that_is_busy_holds_its_sender_back_and_costs_no_rail(job):
    # With all four devices, the completions of one rail run far ahead of another's.
    assert results(start(job, ["", ""], small_sends_that_wait, ib_timeout=20)) == [{}, {}]


def test_lost_rails_fail_no_call_and_come_back(job):
    first, _ = workers = start(job, "ab", sums_until_told)
    both = {"rxe_a0:1", "rxe_a1:1"}
    assert carriers(first) == both
    with down(1):
        until(lambda: carriers(first) == {"rxe_a0:1"})
        with cut(0):
            until(lambda: carriers(first) == {"tcp"})
    until(lambda: carriers(first) == both, seconds=120)
    first.tell("totals")
    assert set(first.hear().failures) == both
    first.tell("stop")
    assert results(workers) == [1, 1]


def goes_on_after_a_write_is_cut_short(comm):
    x = comm.empty(100_000, np.int32)
    summed(comm, x, 0)
    tell()
    hear()
    work = comm.all_reduce(x, blocking=False)
    meet(comm.size)
    time.sleep(0.5)
    comm.revoke()
    with pytest.raises(ec.Revoked):
        work.wait()
    comm.shrink()
    plain, end = np.empty(MIB // 2, np.int32), time.monotonic() + 5
    for turn in range(10**6):
        summed(comm, plain, turn)
        if comm.all_reduce(np.array([time.monotonic() > end]), op="max")[0]:
            return comm.generation, totals(comm).failures


def test_writes_that_arrive_after_their_rail_was_given_up_spoil_nothing(job):
    workers = start(job, "ab", goes_on_after_a_write_is_cut_short, ib_timeout=22)
    for worker in workers:
        worker.hear()
    with cut(1, "delay 4s"):
        for worker in workers:
            worker.tell()
        for generation, failures in results(workers):
            assert generation == 2 and [port[-3:] for port in failures] == ["1:1"]


def test_training_goes_through_a_kill_and_a_join(job):
    workers = start(job, "aba", train, 10**6, None, 20_000, transports="rdma")
    reach(workers[0], 3)
    workers.pop(1).kill()
    reach(workers[0], 2)
    workers += start(job, "b", train, 10**6, None, 20_000, transports="rdma", size=None)
    reach(workers[0], 3)
    assert [outcome.size for outcome in finish(workers)] == [3, 3, 3]


def dies_in_a_sum(comm):
    x = comm.empty(MIB, np.int32)
    summed(comm, x, 0)
    meet(comm.size)
    if comm.rank == 2:
        comm.all_reduce(x, blocking=False)
        time.sleep(0.1)
        die()
    with pytest.raises(ec.PeerLost, match="rank 2"):
        for turn in (1, 2):
            summed(comm, x, turn)
    x[:] = -1
    comm.shrink()
    summed(comm, x, 3)
    return comm.size


def test_a_peer_dies_while_symmetric_memory_is_in_flight(job):
    assert results(start(job, "aab", dies_in_a_sum)[:2]) == [2, 2]


def freezes_in_a_sum(comm):
    x = comm.empty(MIB // 2, np.int32)
    summed(comm, x, 0)
    meet(comm.size)
    if comm.rank == 2:
        x[:] = -1
        work = comm.all_reduce(x, blocking=False)
        freeze()
        with pytest.raises(ec.CommError):
            work.wait()
        return None
    hear()
    with pytest.raises(ec.PeerLost, match="rank 2"):
        for _ in range(2):
            comm.all_reduce(x)
    comm.shrink()
    tell()
    return comm.size, sums_until_told(comm)


def test_a_frozen_peer_that_wakes_with_writes_to_make_spoils_nothing(job):
    *survivors, frozen = start(job, "aab", freezes_in_a_sum)
    thaw_after_recovery(frozen, survivors)
    assert carriers(survivors[0]) == {"rxe_a0:1", "rxe_a1:1"}
    survivors[0].tell("stop")
    assert results(survivors) == [(2, 2)] * 2


def test_where_no_write_arrives_tcp_says_why_and_serves_until_one_does(job):
    with cut(0), cut(1):
        workers = start(job, "ab", with_warnings, init=False)
        for worker in workers:
            fallbacks, [warning] = worker.hear()
            assert fallbacks == 1 and "not RDMA" in warning and "the peer" in warning
    until(lambda: carriers(workers[0]) == {"rxe_a0:1", "rxe_a1:1"})
    workers[0].tell("stop")
    assert results(workers) == [1, 1]
