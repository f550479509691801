"""Which ports and addresses are taken, on sysfs trees of hardware that the tests lack."""

import ipaddress

import pytest
from support import hardware

import elastic_comm as ec
from elastic_comm.config.name_filter import NameFilter
from elastic_comm.hardware.nearest import cores_near
from elastic_comm.hardware.rdma_choice import (
    Address,
    NoRdma,
    choose_endpoints,
    choose_standby,
    pair_up,
    standby_pair,
)
from elastic_comm.host.rdma import ring_sizes
from elastic_comm.host.rdma.gpudirect import GpuDirect
from elastic_comm.host.rdma.ports import Ports

ROCE_GIDS = [
    ("fe80::1", "IB/RoCE v1"),
    ("fe80::1", "RoCE v2"),
    ("::", ""),
    ("::ffff:192.0.2.1", "IB/RoCE v1"),
    ("2001:db8::1", "RoCE v2"),
    ("::ffff:192.0.2.1", "RoCE v2"),
]


def add_port(sysfs, name, gids=ROCE_GIDS, layer="Ethernet", state="4: ACTIVE"):
    device, _, number = name.partition(":")
    files = {"state": state, "link_layer": layer, "rate": "400 Gb/sec (4X NDR)"}
    for index, (address, kind) in enumerate(gids):
        files[f"gids/{index}"] = ipaddress.IPv6Address(address).exploded
        files[f"gid_attrs/types/{index}"] = kind
    for file, text in files.items():
        path = sysfs / "class/infiniband" / device / "ports" / (number or "1") / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


def chosen(sysfs, **settings):
    return [endpoint.port.name for endpoint in choose_endpoints(ec.Config(**settings), sysfs=sysfs)]


@pytest.mark.parametrize(("entries", "best"), [(6, 5), (5, 4), (4, 1), (1, 0)])
def test_the_most_routable_gid_is_found(tmp_path, entries, best):
    add_port(tmp_path, "mlx5_0", ROCE_GIDS[:entries])
    assert choose_endpoints(ec.Config(), sysfs=tmp_path)[0].gid.index == best


def test_a_gid_index_can_be_set(tmp_path, monkeypatch):
    add_port(tmp_path, "mlx5_0")
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "3")
    for setting, index in ((None, 3), (0, 0)):
        assert (
            choose_endpoints(ec.Config(ib_gid_index=setting), sysfs=tmp_path)[0].gid.index == index
        )
    with pytest.raises(NoRdma, match="none of mlx5_0:1 has a GID at index 2"):
        chosen(tmp_path, ib_gid_index=2)
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "three")
    with pytest.raises(ec.ConfigError, match="NCCL_IB_GID_INDEX='three'"):
        chosen(tmp_path)


@pytest.mark.parametrize(
    ("names", "ports"),
    [
        ("mlx5_1", ["mlx5_1:1", "mlx5_1:2", "mlx5_10:1"]),
        ("=mlx5_1", ["mlx5_1:1", "mlx5_1:2"]),
        ("=mlx5_1:2, mlx5_2:1", ["mlx5_1:2", "mlx5_2:1"]),
        ("^mlx5_1", ["mlx5_2:1"]),
        ("^=mlx5_1", ["mlx5_2:1", "mlx5_10:1"]),
    ],
)
def test_ports_are_named_as_for_nccl(tmp_path, monkeypatch, names, ports):
    for name in ("mlx5_1:1", "mlx5_1:2", "mlx5_2", "mlx5_10"):
        add_port(tmp_path, name)
    add_port(tmp_path, "mlx5_11", state="1: DOWN")
    monkeypatch.setenv("NCCL_IB_HCA", names)
    assert chosen(tmp_path) == ports
    assert chosen(tmp_path, ib_hca="=mlx5_10") == ["mlx5_10:1"]


@pytest.mark.parametrize("names", ["", "^", "a,^b", "=^a", "a:one", ":1"])
def test_malformed_names_are_refused(names):
    with pytest.raises(ValueError):
        NameFilter.parse(names, ports=True)


def test_an_unknown_device_is_refused_with_the_valid_names(tmp_path):
    add_port(tmp_path, "mlx5_0")
    with pytest.raises(ec.ConfigError, match="'mlx4' leaves no RDMA port; this host has mlx5_0:1"):
        chosen(tmp_path, ib_hca="mlx4")
    with pytest.raises(ec.ConfigError, match="names 'mlx5_9', but this host has mlx5_0:1"):
        chosen(tmp_path, ib_hca="=mlx5_0,mlx5_9")


def test_workers_of_one_host_spread_over_its_ports(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_IB_GID_INDEX", "3")  # It means nothing to InfiniBand.
    for number in range(8):
        add_port(tmp_path, f"mlx5_{number}", [("fe80::1", "IB/RoCE v1")], "InfiniBand")
    first, second = (chosen(tmp_path, local_rank=rank) for rank in (0, 1))
    assert len(first) == len(second) == 4 and not set(first) & set(second)


DGX_CARDS = [[f"mlx5_{number}:1"] for number in (0, 3, 4, 5, 6, 9, 10, 11)]


@pytest.mark.parametrize(
    "variable",
    ["ELASTIC_COMM_LOCAL_RANK", "LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"],
)
def test_each_gpu_gets_its_own_card_though_init_is_told_of_none(dgx, monkeypatch, variable):
    for local_rank, cards in enumerate(DGX_CARDS):
        monkeypatch.setenv(variable, str(local_rank))
        assert [e.port.name for e in choose_endpoints(ec.Config.load(), None, dgx.sysfs)] == cards


@pytest.mark.parametrize("visible", ["6,2", "GPU-00000006, GPU-00000002-0000", "6,2,-1,3"])
def test_the_card_follows_the_visible_gpus(dgx, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    cards = [chosen(dgx.sysfs, local_rank=rank) for rank in range(3)]
    assert cards == [DGX_CARDS[6], DGX_CARDS[2], DGX_CARDS[6]]


def test_each_card_is_the_standby_of_one_other_on_its_numa_node(dgx):
    def standby(local_rank, without=(), **settings):
        config = ec.Config(local_rank=local_rank, **settings)
        own = choose_endpoints(config, None, dgx.sysfs, without)
        found = choose_standby(config, own, dgx.sysfs, without)
        return found and [found.port.name]

    assert list(map(standby, range(8))) == [DGX_CARDS[i] for i in (1, 2, 3, 0, 5, 6, 7, 4)]
    assert standby(0, without=DGX_CARDS[1]) == DGX_CARDS[2]
    assert standby(0, ib_hca="=mlx5_0,mlx5_9") == ["mlx5_9:1"]
    assert standby(0, ib_hca="=mlx5_0,mlx5_1") is None  # That one is on the storage network.


def test_the_cores_near_a_card_are_among_those_allowed(dgx):
    every = set(range(224))
    assert cores_near(["mlx5_6"], every, dgx.sysfs) == {*range(56, 112), *range(168, 224)}
    assert cores_near(["mlx5_0", "mlx5_3"], {0, 1, 56, 57}, dgx.sysfs) == {0, 1}
    assert not cores_near(["mlx5_0", "mlx5_6"], every, dgx.sysfs)
    assert not cores_near(["mlx5_6"], {0, 1}, dgx.sysfs)
    assert not cores_near(["mlx5_6"], set(range(57)), dgx.sysfs)


@pytest.mark.parametrize(
    ("lockable", "large", "medium"), [(float("inf"), 64, 256), (64 << 20, 3, 15)]
)
def test_rings_shrink_so_that_pinned_memory_has_a_bound(lockable, large, medium):
    sizes = []
    while size := ring_sizes.next_ring_bytes(sizes, 2, lockable):
        sizes.append(size)
    assert sizes[: large + medium + 1] == [1 << 20] * large + [256 << 10] * medium + [64 << 10]
    assert len(sizes) > 1900 and sum(map(ring_sizes.pinned_bytes, sizes)) <= 512 << 20
    assert ring_sizes.next_ring_bytes(sizes[1:], 2, lockable) == 1 << 20


def test_link_layers_and_rates_are_never_mixed(dgx):
    hardware.write(dgx.port("mlx5_3"), rate="100 Gb/sec (1X NDR)")
    assert chosen(dgx.sysfs, local_rank=1) == ["mlx5_0:1", "mlx5_4:1", "mlx5_5:1"]
    assert chosen(dgx.sysfs)[:3] == ["mlx5_0:1", "mlx5_4:1", "mlx5_5:1"]
    assert chosen(dgx.sysfs, ib_hca="=mlx5_1,mlx5_2") == ["mlx5_1:1", "mlx5_2:1"]


def test_gpudirect_is_tried_only_on_a_card_that_is_near(dgx):
    def is_wanted(**settings):
        config = ec.Config(local_rank=0, **settings)
        ports = Ports(config)
        ports.endpoints += choose_endpoints(config, None, dgx.sysfs)
        return GpuDirect(config, ports).is_wanted

    assert is_wanted() and not is_wanted(gpudirect="off")
    dgx.unplug("mlx5_0")
    assert not is_wanted() and is_wanted(gpudirect="require")


def test_nccls_topology_file_places_the_devices_of_a_flat_tree(tmp_path, monkeypatch, caplog):
    host = hardware.FakeHost(tmp_path / "sys").install(monkeypatch)
    for index in range(2):
        host.add_gpu(f"00 00:0{index}.0", -1, "NVIDIA H100")
        host.add_rdma(f"mlx5_{index}", f"00 00:1{index}.0", -1, 400)
    assert chosen(host.sysfs, local_rank=0) == ["mlx5_0:1", "mlx5_1:1"]
    switches = "".join(
        f'<pci busid="ffff:ff:0{index}.0"><pci busid="0000:00:0{index}.0"/>'
        f'<pci busid="0000:00:1{1 - index}.0"/></pci>'
        for index in range(2)
    )
    (tmp_path / "topo.xml").write_text(f'<system><cpu numaid="0">{switches}</cpu></system>')
    monkeypatch.setenv("NCCL_TOPO_FILE", str(tmp_path / "topo.xml"))
    assert [chosen(host.sysfs, local_rank=rank) for rank in (0, 1)] == [["mlx5_1:1"], ["mlx5_0:1"]]
    monkeypatch.setenv("NCCL_TOPO_FILE", str(tmp_path / "missing.xml"))
    assert len(chosen(host.sysfs, local_rank=0)) == 2
    assert "missing.xml: No such file" in caplog.text


def test_nccls_traffic_class_and_service_level_are_the_defaults(monkeypatch):
    monkeypatch.setenv("NCCL_IB_TC", "0x6a")
    monkeypatch.setenv("NCCL_IB_SL", "5")
    assert (ec.Config.load().ib_traffic_class, ec.Config.load().ib_service_level) == (106, 5)
    monkeypatch.setenv("ELASTIC_COMM_IB_SERVICE_LEVEL", "0")
    monkeypatch.setenv("NCCL_IB_TC", "-1")
    assert (ec.Config.load().ib_traffic_class, ec.Config.load().ib_service_level) == (0, 0)


@pytest.mark.parametrize(
    ("variable", "text", "setting", "value"),
    [
        ("NCCL_IB_TIMEOUT", "22", "ib_timeout", 22),
        ("NCCL_IB_TIMEOUT", "0", "ib_timeout", 0),
        ("NCCL_IB_TIMEOUT", "32", "ib_timeout", 0),
        ("NCCL_IB_TIMEOUT", "long", "ib_timeout", 16),
        ("NCCL_IB_PKEY", "1", "ib_pkey_index", 1),
        ("NCCL_IB_PCI_RELAXED_ORDERING", "0", "ib_relaxed_ordering", False),
        ("NCCL_IB_PCI_RELAXED_ORDERING", "2", "ib_relaxed_ordering", True),
    ],
)
def test_nccls_other_variables_mean_the_same(monkeypatch, variable, text, setting, value):
    monkeypatch.setenv(variable, text)
    assert getattr(ec.Config.load(), setting) == value


def addresses(*texts):
    return [
        Address("InfiniBand" if ":" in text else "Ethernet", int(ipaddress.IPv6Address(gid)))
        for text in texts
        for gid in [text if ":" in text else f"::ffff:{text}"]
    ]


@pytest.mark.parametrize(
    ("own", "theirs", "pairs"),
    [
        (["10.0.1.1", "10.0.2.1"], ["10.0.2.9", "10.0.1.9"], [(0, 1), (1, 0)]),
        (["10.0.1.1", "10.0.1.2"], ["10.0.1.2", "10.0.1.1"], [(0, 0), (1, 1)]),
        (["fe80::1", "fe80::2"], ["fe80::2:2", "fe80::1:1"], [(0, 0), (1, 1)]),
        (["fe80::1"], ["fe80::2", "10.0.1.1", "fe80::3"], [(0, 0), (0, 2)]),
        (["fe80::1"], ["10.0.1.1"], []),
    ],
)
def test_ports_pair_up_by_subnet_and_then_in_order(own, theirs, pairs):
    assert pair_up(addresses(*own), addresses(*theirs)) == pairs


def test_a_standby_pairs_with_the_peers_or_else_with_the_port_that_suits_it_best():
    own, theirs = addresses("10.0.1.1", "10.0.2.1"), addresses("10.0.2.9", "10.0.1.9")
    assert standby_pair(own, theirs, True, True) == (1, 1)
    assert standby_pair(own, theirs, True, False) == (1, 0)
    assert standby_pair(own, theirs, False, True) == (0, 1)
    assert standby_pair(own, theirs, False, False) is None
