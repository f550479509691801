"""Small collectives on one host, in which the ranks read each other's inputs in their mailboxes."""

import itertools

import numpy as np
import pytest
from support.workers import hear, once_blocked, results, tell

import elastic_comm as ec
from elastic_comm.algorithms.catalogue import ALGORITHMS
from elastic_comm.algorithms.plan import POST_BYTES_MAX, Buffer
from elastic_comm.algorithms.selection import Topology, choose
from elastic_comm.core.calls import Collective
from elastic_comm.host import handshake
from elastic_comm.tools.bench.sweep import CheckedCall
from elastic_comm.tools.bench.workload import WORKS_IN_PLACE, Case

NAMES = [collective.name.lower() for collective in ALGORITHMS]


def by_mailbox(topology, nbytes=8, collective=Collective.ALL_REDUCE, **how):
    return choose(collective, topology, 0, nbytes=nbytes, narrow=False, **how).by_mailbox


def test_only_small_even_calls_of_a_whole_group_on_one_host_take_them():
    host = Topology((0,) * 4, is_whole=True)
    assert by_mailbox(host) and by_mailbox(host, forced="one_shot")
    assert by_mailbox(host, POST_BYTES_MAX // 4 - 1) and not by_mailbox(host, POST_BYTES_MAX // 4)
    assert not by_mailbox(host, forced="ring") and not by_mailbox(host, tuned="ring")
    assert not by_mailbox(host, collective=Collective.ALL_GATHER, uneven=True)
    assert not by_mailbox(Topology((0,) * 4))
    assert not by_mailbox(Topology((0, 0, 1, 1), (0,) * 4, is_whole=True))


@pytest.mark.parametrize("size", [2, 3, 32])
def test_their_plans_have_one_stage_in_which_only_inputs_travel(size):
    topology = Topology((0,) * size, is_whole=True)
    for collective, rank in itertools.product(ALGORITHMS, range(size)):
        choice = choose(collective, topology, rank, root=1, nbytes=8, narrow=False)
        [stage] = choice.plan.stages
        assert choice.by_mailbox
        assert all(send.chunk.buffer == Buffer.INPUT for send in stage.sends if send.chunk)


def wrong_elements(comm):
    """At the ends of a post's first line and of the post, with calls over the links between."""
    wrong, largest = 0, POST_BYTES_MAX // 4 - 1
    for name, count in itertools.product(NAMES, (1, 5, 6, 16, 17, largest, largest + 1, 1)):
        case = Case(name, comm.size, count * (name != "barrier"), np.dtype(np.uint8), root=1)
        for in_place in {False, name in WORKS_IN_PLACE}:
            call = CheckedCall(comm, case, "cpu", symmetric=False, in_place=in_place)
            wrong += call.wrong_elements() + call.wrong_elements()
    arrays = [np.full(3, comm.rank + index) for index in range(9)]
    works = [comm.all_reduce(x, blocking=bool(comm.rank)) for x in arrays]
    totals = works if comm.rank else [work.wait() for work in works]
    return wrong + sum(set(x) != {3 + 3 * index} for index, x in enumerate(totals))


def test_every_collective_is_right_at_the_limits_of_a_post(plain_job):
    assert plain_job.run(3, wrong_elements) == [0] * 3


def with_one_tcp_link():
    dial, dials = handshake.Connection.to_unix, itertools.count()

    def refuse_the_second(name):
        if next(dials):
            raise handshake.Refused("not here")
        return dial(name)

    handshake.Connection.to_unix = refuse_the_second
    with ec.init() as comm:
        wrong = wrong_elements(comm)
        return wrong, sum(comm._usable_group().generation.native.linked().values())


def test_all_use_their_links_if_two_ranks_could_not_share_memory(plain_job):
    assert sorted(plain_job.run(3, with_one_tcp_link, init=False)) == [(0, 1), (0, 1), (0, 2)]


def overwrite_while_one_is_frozen(comm):
    x = np.full(100, comm.rank + 1)
    if comm.rank == 2:
        once_blocked(tell)
        with pytest.raises(ec.CommError):
            comm.all_reduce(x)
        return
    hear()
    assert set(comm.all_reduce(x)) == {6}
    with pytest.raises(ec.CommError):
        comm.barrier()
    for _ in range(2):
        comm.shrink()
        for _ in range(8):
            comm.all_reduce(x)
    tell()
    hear()


def test_a_rank_that_was_frozen_takes_no_later_post_for_its_result(wary_job):
    *staying, frozen = wary_job.start_all(3, overwrite_while_one_is_frozen)
    frozen.hear()
    frozen.freeze()
    for worker in staying:
        worker.tell()
    for worker in staying:
        worker.hear()
    frozen.thaw()
    frozen.result()
    for worker in staying:
        worker.tell()
    results(staying)
