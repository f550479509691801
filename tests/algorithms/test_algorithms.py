"""Every algorithm's plans are proved, and its closed forms are held against those plans."""

import random

import pytest
from plan_checker import check, scratch_slices

from elastic_comm.algorithms.catalogue import ALGORITHMS, UNEVEN_ALL_TO_ALL
from elastic_comm.algorithms.cost import SIGNALS_MAX
from elastic_comm.algorithms.topology import Topology
from elastic_comm.core.calls import REDUCING, ROOTED, Collective

EVERY = [
    *((collective, algorithm) for collective, found in ALGORITHMS.items() for algorithm in found),
    *((Collective.ALL_TO_ALL, algorithm) for algorithm in UNEVEN_ALL_TO_ALL),
]
HOSTS = [(2, 1), (3, 2), (1, 1, 3), (4, 4), (1, 9), (2, 2, 2, 2, 2), (10, 3, 1, 5), (7,), (1,) * 6]


def cases(keep=lambda collective, algorithm: True):
    chosen = [case for case in EVERY if keep(*case)]
    names = [f"{collective.name.lower()}-{algorithm.name}" for collective, algorithm in chosen]
    return pytest.mark.parametrize(("collective", "algorithm"), chosen, ids=names)


def shuffled(host_sizes):
    domains = [host for host, size in enumerate(host_sizes) for _ in range(size)]
    random.Random(len(domains)).shuffle(domains)
    return Topology(tuple(domains))


def scattered(size):
    """Unequal hosts, whose ranks are not adjacent."""
    rng = random.Random(size)
    hosts = rng.randint(2, size)
    return Topology(tuple(rng.randrange(hosts) for _ in range(size)))


def plans_of(algorithm, topology, root=0):
    return [algorithm.plan(rank, topology, root) for rank in range(topology.size)]


def data_sends(plan):
    return [send for stage in plan.stages for send in stage.sends if send.chunk]


def remote_sources(stages, signals):
    combines = [c for stage in stages for c in stage.combines if (c.target is None) == signals]
    return [source for combine in combines for source in combine.sources if type(source) is int]


def prove(collective, algorithm, topology, root):
    root = root if collective in ROOTED else 0
    plans = plans_of(algorithm, topology, root)
    check(collective, plans, root)
    estimate = algorithm.estimate(topology)
    for plan in plans:
        assert len(data_sends(plan)) <= estimate.sends
        assert len(remote_sources(plan.stages, signals=False)) <= estimate.received
        assert scratch_slices(plan) <= estimate.scratch
        room = estimate.received if collective is Collective.BARRIER else SIGNALS_MAX
        assert all(len(remote_sources([stage], signals=True)) <= room for stage in plan.stages)


@cases()
def test_every_size_up_to_33(collective, algorithm):
    for size in range(2, 34):
        prove(collective, algorithm, scattered(size), root=size * 2 // 3)


@cases(lambda collective, algorithm: collective in ROOTED)
def test_every_root(collective, algorithm):
    for topology in (Topology((0,) * 2), Topology((0,) * 6), shuffled((1, 1, 3)), shuffled((2, 2))):
        for root in range(topology.size):
            prove(collective, algorithm, topology, root)


@cases()
def test_hosts_of_many_shapes(collective, algorithm):
    for host_sizes in HOSTS:
        prove(collective, algorithm, shuffled(host_sizes), root=1)


@cases(lambda collective, algorithm: algorithm.route.parts(scattered(99)) <= 16)
def test_a_thousand_ranks(collective, algorithm):
    size = 130 if algorithm.name in ("one_shot", "ring") else 1025
    prove(collective, algorithm, Topology(tuple(rank // 50 for rank in range(size))), root=77)


@pytest.mark.soak
@cases()
def test_large_groups(collective, algorithm):
    for size in (64, 100, 257):
        prove(collective, algorithm, scattered(size), root=size - 1)


@cases(lambda collective, algorithm: collective in REDUCING and algorithm.name.endswith("_shot"))
def test_direct_algorithms_reduce_once_in_rank_order(collective, algorithm):
    root = 3 if collective in ROOTED else 0
    reductions = check(collective, plans_of(algorithm, shuffled((3, 1, 2)), root), root)
    assert reductions == [(1, 2, 4, 8, 16, 32)]


@pytest.mark.parametrize("host_sizes", HOSTS)
@cases(lambda collective, algorithm: algorithm.name == "hierarchical" and collective)
def test_hierarchical_algorithms_send_the_least_between_hosts(collective, algorithm, host_sizes):
    topology, hosts = shuffled(host_sizes), len(host_sizes)
    plans = plans_of(algorithm, topology)
    crossings = sum(
        topology.hosts[rank] != topology.hosts[target]
        for rank, plan in enumerate(plans)
        for send in data_sends(plan)
        for target in send.ranks
    )
    least = plans[0].parts * (hosts - 1) * (2 if collective is Collective.ALL_REDUCE else 1)
    if collective in (Collective.GATHER, Collective.SCATTER):
        least = topology.size - topology.hosts.count(topology.hosts[0])
    trades_bytes_for_latency = collective is Collective.ALL_REDUCE and plans[0].parts == 1
    assert crossings == least or (trades_bytes_for_latency and hosts > 3)


@cases(lambda collective, algorithm: collective in ROOTED and algorithm.name == "one_shot")
def test_rooted_calls_send_no_signal_where_data_goes(collective, algorithm):
    for rank, plan in enumerate(plans_of(algorithm, Topology((0,) * 5), root=2)):
        (stage,) = plan.stages
        told = sorted(target for send in stage.sends for target in send.ranks)
        assert told == [other for other in range(5) if other != rank]


@pytest.mark.parametrize("algorithm", UNEVEN_ALL_TO_ALL, ids=lambda algorithm: algorithm.name)
@pytest.mark.parametrize("size", [2, 4, 5, 17])
def test_an_uneven_all_to_all_ends_with_a_barrier(algorithm, size):
    plans = plans_of(algorithm, scattered(size))
    data = sum(any(send.chunk for send in stage.sends) for stage in plans[0].stages)
    ends = [plan._replace(input=(), output=(), stages=plan.stages[data:]) for plan in plans]
    check(Collective.BARRIER, ends)
