"""What workers do with the topology: the order of the GPUs' ring, and the network's prices."""

import itertools
import random

import pytest
from support.hardware import link, write

from elastic_comm.algorithms.selection import Topology, best_offer, choose
from elastic_comm.algorithms.topology import Network
from elastic_comm.config import Config
from elastic_comm.core.calls import Collective
from elastic_comm.cuda.intranode.ring import best_order, ranks_before
from elastic_comm.hardware import nearest, rates
from elastic_comm.hardware.discovery import read_machine
from elastic_comm.hardware.machine import Machine
from elastic_comm.hardware.ring import neighbours
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.tools.topo.cluster import Cluster


def reach(size, pairs):
    linked = {*pairs, *((b, a) for a, b in pairs), *((a, a) for a in range(size))}
    return [sum(1 << b for b in range(size) if (a, b) in linked) for a in range(size)]


@pytest.mark.parametrize("size", [4, 8, 16])
def test_a_ring_is_found_wherever_there_is_one(size):
    for seed in range(30):
        draw = random.Random(seed)
        decoys = draw.sample(list(itertools.combinations(range(size), 2)), size // 2)
        reached = reach(size, [*neighbours(draw.sample(range(size), size)), *decoys])
        order = best_order(Machine("host"), [""] * size, reached)
        assert sorted(order) == list(range(size))
        assert all(reached[a] >> b & 1 for a, b in neighbours(order))


def test_among_the_rings_that_cuda_allows_nvlink_decides(pairs):
    bus_ids = [gpu.bus_id for gpu in pairs.gpus]
    everybody = reach(4, list(itertools.combinations(range(4), 2)))
    assert best_order(Machine("unknown"), bus_ids, everybody) == [0, 1, 2, 3]
    assert best_order(read_machine(pairs.sysfs), bus_ids, everybody) == [0, 2, 3, 1]
    one_way = [everybody[0], everybody[1], everybody[2], 0b1011]
    assert best_order(read_machine(pairs.sysfs), bus_ids, one_way) == [0, 2, 1, 3]
    assert ranks_before([0, 2, 3, 1], 2) == (2, 0, 1, 3)


@pytest.mark.parametrize(
    "collective",
    [Collective.ALL_REDUCE, Collective.ALL_GATHER, Collective.REDUCE_SCATTER, Collective.BROADCAST],
    ids=lambda collective: collective.name.lower(),
)
def test_a_ring_of_hosts_leaves_each_host_once(collective):
    hosts = (0, 1, 2, 0, 1, 0, 2, 2, 1, 0)  # As after some joins.
    how = {"root": 4, "nbytes": 1 << 20, "narrow": False, "forced": "ring"}
    crossings = {
        frozenset((rank, peer))
        for rank in range(len(hosts))
        for stage in choose(collective, Topology(hosts), rank, **how).plan.stages
        for send in stage.sends
        for peer in send.ranks
        if send.chunk and hosts[peer] != hosts[rank]
    }
    assert len(crossings) == 3 - (collective is Collective.BROADCAST)


def members_on(host, transports, monkeypatch):
    monkeypatch.setattr(nearest, "cuda_bus_id", lambda ordinal: host.gpus[ordinal].bus_id)
    members = []
    for name, gpu in itertools.product("ab", range(len(host.gpus))):
        members.append(pb.Member(host=name, transports=transports, tcp_address="192.0.2.1:1"))
        rates.note_rates(members[-1], Config(local_rank=gpu), gpu, host.sysfs)
    return members


@pytest.mark.parametrize(("kind", "gbits"), [("dgx", (3200, 400)), ("pairs", (400, 200))])
def test_workers_price_their_rails_as_a_prediction_does(kind, gbits, request, monkeypatch):
    host = request.getfixturevalue(kind)
    members = members_on(host, ["rdma", "tcp"], monkeypatch)
    cluster = Cluster(read_machine(host.sysfs), len(members), ("shm", "rdma"))
    assert Network.among(members) == Network(True, *gbits) == cluster.topology.network
    members[3].rdma_mbits = 0
    assert Network.among(members) == Network()


def test_tcp_is_priced_at_the_slowest_interface_that_knows_its_rate(pcie, monkeypatch):
    virtual = pcie.sysfs / "class/net"
    write(virtual / "veth0", speed=10_000)
    link(write(virtual / "vlan7", speed=100_000) / "lower_ens1", virtual / "ens1")
    members = {}
    for name in ("ens1", "eno1", "veth0", "vlan7"):
        monkeypatch.setattr(rates, "interfaces", lambda name=name: {name: ["192.0.2.1"]})
        members[name] = members_on(pcie, ["tcp"], monkeypatch)[0]
    assert [member.tcp_mbits for member in members.values()] == [100_000, 1000, 0, 100_000]
    assert Network.among(list(members.values())) == Network(False, 1, 1)


def test_a_faster_network_stays_longer_with_the_algorithm_of_fewest_stages():
    def first_size_without_it(network):
        topology = Topology(tuple(range(4)), network=network)
        offers = (best_offer(Collective.ALL_REDUCE, topology, nbytes=1 << n) for n in range(30))
        return next(n for n, offer in enumerate(offers) if offer.algorithm.name != "one_shot")

    slow, usual, fast = (first_size_without_it(Network(False, g, g)) for g in (1, 20, 400))
    assert slow < usual <= fast
    assert first_size_without_it(Network(True, 20, 20)) < usual
