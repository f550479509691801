"""The choice of algorithm: alike on all ranks, within the engine's limits, and sensible."""

import pytest
from plan_checker import check, check_limits

from elastic_comm.algorithms.catalogue import ALGORITHMS
from elastic_comm.algorithms.selection import Topology, best_offer, choose, point_to_point
from elastic_comm.config import ALGORITHMS as SETTINGS
from elastic_comm.core.calls import REDUCING, ROOTED, Collective

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SIZES = (0, 8, KIB, 64 * KIB, MIB, 128 * MIB, 64 * GIB)
TOPOLOGIES = {
    "alone": Topology((0,)),
    "pair": Topology((0, 0)),
    "host": Topology((0,) * 12),
    "loopback": Topology(tuple(range(6)), hosts=(0,) * 6),
    "containers": Topology((0, 0, 1, 1, 2, 2), hosts=(0, 0, 0, 0, 1, 1)),
    "unequal": Topology((0, 1, 2, 2, 0, 2, 2, 2, 0)),
    "spread": Topology(tuple(range(7))),
}

each_collective = pytest.mark.parametrize("collective", ALGORITHMS, ids=lambda c: c.name.lower())
each_topology = pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)


def cluster(size, per_host=8):
    return Topology(tuple(rank // per_host for rank in range(size)))


def choices(collective, topology, **arguments):
    arguments = {"narrow": False, **arguments}
    return [choose(collective, topology, rank, **arguments) for rank in range(topology.size)]


def name_of(collective, topology, nbytes, **arguments):
    return best_offer(collective, topology, nbytes=nbytes, **arguments).algorithm.name


@each_topology
@each_collective
def test_all_ranks_choose_alike_and_within_limits(collective, topology):
    root = topology.size - 1 if collective in ROOTED else 0
    for forced in SETTINGS:
        for nbytes in SIZES:
            chosen = choices(collective, topology, root=root, nbytes=nbytes, forced=forced)
            assert len({(choice.algorithm, choice.slice_bytes) for choice in chosen}) == 1
            for choice in chosen:
                check_limits(choice.plan, choice.slice_bytes)
            if nbytes in (8, 128 * MIB):
                check(collective, [choice.plan for choice in chosen], root)


@each_collective
def test_only_the_bit_length_of_the_size_counts(collective):
    for bits in range(1, 34):
        low, high = (
            choose(collective, TOPOLOGIES["unequal"], 3, nbytes=nbytes, narrow=False)
            for nbytes in (1 << bits, (2 << bits) - 1)
        )
        assert low == high


@each_collective
def test_a_forced_algorithm_is_used_where_it_applies(collective):
    topology, names = TOPOLOGIES["unequal"], {a.name for a in ALGORITHMS[collective]}
    assert names < set(SETTINGS)
    for forced in SETTINGS:
        wanted = forced if forced in names else name_of(collective, topology, MIB, narrow=True)
        assert name_of(collective, topology, MIB, narrow=True, forced=forced) == wanted


def test_of_two_ranks_the_root_reduces_alone():
    assert {name_of(Collective.REDUCE, TOPOLOGIES["pair"], n) for n in SIZES} == {"one_shot"}


def test_on_a_crowded_host_the_root_reduces_alone():
    def algorithm(oversubscribed):
        topology = Topology((0,) * 8, oversubscribed=oversubscribed)
        return choose(Collective.REDUCE, topology, 0, nbytes=1 << 24, narrow=False).algorithm

    assert algorithm(True) == "one_shot" != algorithm(False)


def test_a_forced_algorithm_yields_to_the_limits_of_the_engine():
    call = (Collective.ALL_REDUCE, cluster(4096), MIB)
    assert name_of(*call, forced="one_shot") == name_of(*call) != "one_shot"


@each_topology
@pytest.mark.parametrize("collective", REDUCING, ids=lambda c: c.name.lower())
def test_narrow_floats_round_once_within_a_host(collective, topology):
    hosts = [sum(1 << rank for rank in ranks) for ranks in topology.by_host]
    for nbytes in SIZES:
        plans = [c.plan for c in choices(collective, topology, nbytes=nbytes, narrow=True)]
        for sources in check(collective, plans):
            # A partial sum has been rounded, so it must hold all of a host or nothing of it.
            assert all(sum(sources) & host in (0, host) for host in hosts)


@pytest.mark.parametrize("size", [64, 300, 1100, 4096])
@each_collective
def test_large_groups_stay_within_limits(collective, size):
    topology = cluster(size)
    for nbytes in (8, 256 * KIB - 1):
        for rank in (0, size // 2 - 1):
            choice = choose(collective, topology, rank, nbytes=nbytes, narrow=False)
            check_limits(choice.plan, choice.slice_bytes, slices=nbytes // choice.slice_bytes + 1)


@pytest.mark.parametrize("size", [2, 33, 900])
def test_an_uneven_all_to_all_is_safe_for_blocks_of_any_size(size):
    choice = choose(Collective.ALL_TO_ALL, cluster(size), 1, nbytes=MIB, narrow=False, uneven=True)
    check_limits(choice.plan, choice.slice_bytes)
    assert all(send.chunk is None for send in choice.plan.stages[-1].sends)


def test_a_call_beyond_every_algorithm_is_refused():
    with pytest.raises(ValueError, match="all_gather with 1073741824 bytes among 4096 ranks needs"):
        best_offer(Collective.ALL_GATHER, cluster(4096), nbytes=GIB)


@each_collective
def test_32768_ranks_can_be_priced(collective):
    small, large = (best_offer(collective, cluster(n), nbytes=KIB) for n in (1024, 32768))
    assert small.nanoseconds < large.nanoseconds


def test_all_reduce_scales_with_the_logarithm_of_the_size():
    for nbytes in (8, GIB):
        small, large = (
            best_offer(Collective.ALL_REDUCE, cluster(n), nbytes=nbytes) for n in (256, 32768)
        )
        assert large.nanoseconds < 3 * small.nanoseconds


def test_small_messages_take_few_stages_and_large_ones_few_bytes():
    host = Topology((0,) * 8)
    assert name_of(Collective.ALL_REDUCE, host, 8) == "one_shot"
    assert name_of(Collective.ALL_REDUCE, host, 128 * MIB) in ("two_shot", "ring")
    assert name_of(Collective.ALL_REDUCE, cluster(32), 128 * MIB) in ("hierarchical", "ring")
    assert name_of(Collective.BROADCAST, host, 8) == "one_shot"
    assert name_of(Collective.BROADCAST, cluster(16, 1), 128 * MIB) != "one_shot"


@pytest.mark.parametrize("nbytes", [0, 16 * KIB, 32 * KIB - 1, 32 * KIB, GIB])
def test_point_to_point_waits_for_the_receiver_from_32_kib(nbytes):
    sender, receiver = point_to_point(True, 1, nbytes), point_to_point(False, 0, nbytes)
    check(Collective.SEND, [sender.plan, receiver.plan])
    check_limits(sender.plan, sender.slice_bytes)
    assert sender.slice_bytes == receiver.slice_bytes
    first = sender.plan.stages[0]
    carries_data = first.sends[0].chunk is not None
    assert (carries_data, bool(first.combines)) == (nbytes < 32 * KIB, nbytes >= 32 * KIB)


@pytest.mark.parametrize("arguments", [((),), ((0, 0), (0,))])
def test_a_topology_needs_a_domain_and_a_host_for_each_rank(arguments):
    with pytest.raises(ValueError, match="a domain and a host for each"):
        Topology(*arguments)


@pytest.mark.parametrize("forced", ["auto", "ring"])
@pytest.mark.parametrize("collective", sorted(REDUCING), ids=lambda c: c.name)
def test_a_shallow_call_takes_no_chain(collective, forced):
    for hosts in (tuple(range(64)), tuple(rank // 4 for rank in range(64))):
        for nbytes in (1 << 10, 1 << 20, 1 << 30):
            wish = {"nbytes": nbytes, "narrow": True, "shallow": True, "forced": forced}
            assert len(choose(collective, Topology(hosts), 0, **wish).plan.stages) <= 12


def test_a_shallow_call_takes_the_ring_where_nothing_else_fits():
    wish = {"nbytes": 1 << 20, "narrow": True, "shallow": True}
    offer = best_offer(Collective.REDUCE_SCATTER, Topology(tuple(range(1024))), **wish)
    assert offer.algorithm.name == "ring"
