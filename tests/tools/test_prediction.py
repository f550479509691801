"""Predictions name what a worker would choose, and never beat the links."""

from dataclasses import replace

import pytest

from elastic_comm.algorithms.catalogue import ALGORITHMS
from elastic_comm.algorithms.selection import Topology, choose
from elastic_comm.algorithms.topology import Network
from elastic_comm.config import Config, tuning
from elastic_comm.core.calls import Collective
from elastic_comm.hardware import nearest
from elastic_comm.hardware.discovery import read_machine
from elastic_comm.hardware.rdma_choice import choose_endpoints
from elastic_comm.tools.topo.cluster import Cluster
from elastic_comm.tools.topo.examples import EXAMPLES, with_infiniband
from elastic_comm.tools.topo.prediction import predict, route_of

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
ALL = ("cuda", "shm", "rdma", "tcp")
NVSWITCH, PAIRS, PCIE = (make() for make in EXAMPLES.values())


def seconds(machine, size, nbytes=GIB, transports=ALL, collective=Collective.ALL_REDUCE, **more):
    return predict(Cluster(machine, size, transports), collective, nbytes, **more).seconds


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("collective", ALGORITHMS, ids=lambda c: c.name.lower())
def test_the_algorithm_is_the_one_that_a_worker_chooses(collective, narrow):
    topology = Topology((0,) * 8 + (1,) * 8 + (2,) * 4, network=Network(True, 3200, 400))
    whole = collective in (Collective.ALL_REDUCE, Collective.REDUCE, Collective.BROADCAST)
    for block in (0,) if collective is Collective.BARRIER else (8, 64 * KIB, 16 * MIB):
        nbytes = block if whole else 20 * block
        cluster = Cluster(NVSWITCH, 20, ALL)
        predicted = predict(
            cluster, collective, nbytes, on_gpu=False, dtype="float16" if narrow else "float32"
        )
        chosen = choose(collective, topology, 0, nbytes=block, narrow=narrow)
        assert (predicted.path, predicted.algorithm) == ("host", chosen.algorithm)


def test_the_path_is_the_one_that_the_dispatcher_takes(pcie):
    def path(machine, size, transports=ALL):
        return predict(Cluster(machine, size, transports), Collective.ALL_REDUCE, MIB).path

    without_peers = read_machine(pcie.sysfs)
    without_peers = replace(
        without_peers, gpus=tuple(replace(gpu, pcie_gbytes=32) for gpu in without_peers.gpus)
    )
    assert path(NVSWITCH, 8) == path(without_peers, 4) == path(without_peers, 5) == "kernels"
    assert path(NVSWITCH, 9) == "rails"
    assert path(NVSWITCH, 8, (*ALL, "nccl")) == "kernels"
    assert path(NVSWITCH, 9, (*ALL, "nccl")) == path(NVSWITCH, 8, ("shm", "nccl")) == "nccl"
    assert path(NVSWITCH, 8, ("shm", "tcp")) == "host"
    without_cuda = route_of(Cluster(NVSWITCH, 8, ("shm", "tcp")), Collective.ALL_REDUCE)
    assert "transports" in without_cuda.why_through_host


@pytest.mark.parametrize("collective", [*ALGORITHMS][1:], ids=lambda c: c.name.lower())
def test_the_ring_order_keeps_gpus_with_partial_peer_access_in_the_kernels(collective):
    first, second, third, fourth = PCIE.gpus[:4]
    machine = replace(PCIE, gpus=(replace(first, no_peer_access=("GPU1",)), second, third, fourth))
    assert predict(Cluster(machine, 4, ALL), collective, MIB)[1:3] == ("kernels", "ring")
    path, protocol = predict(Cluster(machine, 3, ALL), collective, MIB)[1:3]
    assert path == "kernels" and protocol != "ring"


def test_without_peer_access_every_byte_crosses_pcie_to_the_host_and_back():
    first, second = PCIE.gpus[0], PCIE.gpus[-1]
    machine = replace(PCIE, gpus=(replace(first, no_peer_access=(second.name,)), second))
    floor = GIB / 31.5e9
    assert floor < seconds(machine, 2) < 1.6 * floor


@pytest.mark.parametrize("collective", [Collective.BROADCAST, Collective.REDUCE])
def test_a_rooted_call_crosses_each_port_once(collective):
    floor = GIB / (18 * 25e9)
    assert floor < seconds(NVSWITCH, 8, collective=collective) < 1.6 * floor


@pytest.mark.parametrize(
    ("machine", "size", "busiest_bytes", "gbytes"),
    [
        (NVSWITCH, 8, 2 * 7 / 8, 18 * 25),
        (PAIRS, 2, 1, 12 * 25),
        (PAIRS, 8, 2 * 6 * 2 / 8, 63),  # A pair shares its switch's link to the six others.
        (PCIE, 8, 4 * 4 * 2 / 8, 31.5),
    ],
    ids=["nvswitch", "pair", "pairs", "pcie"],
)
def test_on_one_host_the_busiest_link_sets_the_time(machine, size, busiest_bytes, gbytes):
    floor = busiest_bytes * GIB / gbytes / 1e9
    assert floor < seconds(machine, size) < 1.6 * floor


@pytest.mark.parametrize("size", [16, 20, 1024, 32768])
@pytest.mark.parametrize("nics", [1, 8])
def test_no_all_reduce_beats_the_network(size, nics):
    hosts, gbits = -(-size // 8), 10
    floor = 2 * (hosts - 1) / hosts * GIB * 8 / (nics * gbits * 1e9)
    for forced in ("auto", "ring", "tree", "hierarchical"):
        machine = with_infiniband(NVSWITCH, nics, gbits)
        for on_gpu in (False, True):
            assert seconds(machine, size, on_gpu=on_gpu, forced=forced) > floor


@pytest.mark.parametrize("collective", [*ALGORITHMS][1:], ids=lambda c: c.name.lower())
def test_across_hosts_the_stream_beats_copying_the_whole_array(collective):
    times = (seconds(NVSWITCH, 32, GIB, each, collective) for each in (ALL, ALL[1:]))
    assert 0 < next(times) < next(times)


@pytest.mark.parametrize("size", [64, 1024])
def test_a_large_all_reduce_of_gpu_arrays_comes_near_the_rate_of_the_cards(size):
    floor = 2 * (1 - 8 / size) * GIB / (8 * 50e9)
    assert floor < seconds(NVSWITCH, size) < 2 * floor


def test_more_nics_help_where_several_ranks_of_a_host_send():
    one, eight = (with_infiniband(NVSWITCH, nics, 10) for nics in (1, 8))
    how = {"on_gpu": False, "forced": "hierarchical"}
    assert seconds(eight, 64, **how) < seconds(one, 64, **how) / 3
    how["forced"] = "ring"
    assert seconds(eight, 64, **how) == pytest.approx(seconds(one, 64, **how))


def test_tcp_uses_one_interface_and_takes_longer():
    over_tcp = Cluster(NVSWITCH, 16, ("cuda", "shm", "tcp"))
    assert (over_tcp.network.transport, over_tcp.network.host_gbits) == ("tcp", 400)
    assert Cluster(NVSWITCH, 16, ALL).network[2:] == (3200, 400)
    for nbytes in (8, GIB):
        assert seconds(NVSWITCH, 16, nbytes, over_tcp.transports) > seconds(NVSWITCH, 16, nbytes)


def test_a_dgx_uses_its_eight_nics_and_not_its_storage_network(dgx):
    network = Cluster(read_machine(dgx.sysfs), 16, ALL).network
    assert ({nic.kind for nic in network.nics}, network.host_gbits) == ({"infiniband"}, 3200)


def test_the_nics_are_those_that_workers_take(dgx, monkeypatch):
    dgx.unplug("mlx5_3")  # Three others are then equally near to GPU1.
    cluster = Cluster(read_machine(dgx.sysfs), 16, ALL)
    monkeypatch.setattr(nearest, "cuda_bus_id", lambda ordinal: dgx.gpus[ordinal].bus_id)
    for rank in range(8):
        endpoints = choose_endpoints(Config(local_rank=rank), rank, dgx.sysfs)
        assert {each.port.device for each in endpoints} == {
            nic.name for nic in cluster.nics_of(rank)
        }


def test_a_table_is_followed_by_clusters_of_its_shape():
    one, two = {"ranks": 8, "hosts": 1}, {"ranks": 16, "hosts": 2, "transports": "shm,rdma"}
    on_gpu = {"all_reduce": {"1K-2K": "two_shot", "1M-2M": "nccl"}}
    tables = tuning.parse(
        [
            {"device": "cuda", **one, "transports": "shm", **on_gpu},
            {"device": "cuda", **two, **on_gpu},
            {"device": "cpu", **two, "all_gather": {"64-128": "ring"}},
        ]
    )

    def way(size, nbytes, collective=Collective.ALL_REDUCE, **more):
        cluster = Cluster(NVSWITCH, size, ALL)
        usual, tuned = (
            predict(cluster, collective, nbytes, tables=t, **more) for t in ((), tables)
        )
        return None if usual == tuned else tuned[1:3]

    assert way(8, KIB) == ("kernels", "two_shot")
    assert way(8, MIB) == way(16, MIB) == ("nccl", "NCCL's choice")
    assert way(16, KIB, Collective.ALL_GATHER, on_gpu=False) == ("host", "ring")
    assert way(8, 2 * KIB) is way(7, MIB) is way(24, MIB) is way(8, MIB, on_gpu=False) is None
    assert way(8, MIB, dtype="bfloat16") is way(8, KIB, forced="one_shot") is None


def test_a_call_that_the_engine_would_refuse_gets_no_time():
    cluster = Cluster(NVSWITCH, 32768, ALL)
    assert predict(cluster, Collective.ALL_GATHER, GIB).seconds > 0
    refused = predict(cluster, Collective.ALL_GATHER, 1024 * GIB, on_gpu=False)
    assert refused.seconds is None and "more transfers at once" in refused.note
