"""Common kinds of host, for those who have none of them at hand."""

from collections.abc import Callable
from dataclasses import replace

from elastic_comm.hardware.machine import NVSWITCH, Gpu, Machine, Nic
from elastic_comm.hardware.pci import PciPlace

GPUS = 8
NIC_GBITS = 400.0
_GPU_SLOTS = 16  # A switch's ports from here on are for NICs.


def _place(switch: int, switches: int, port: int) -> PciPlace:
    """Each PCIe switch has a host bridge of its own, and half of them are on each NUMA node."""
    domain = f"{switch:04x}"
    path = (f"pci{domain}:00", f"{domain}:00:01.0", f"{domain}:01:00.0")
    below = (f"{domain}:02:{port:02x}.0", f"{domain}:{port + 3:02x}:00.0")
    return PciPlace(path + below, 2 * switch // switches)


def _gpus(model: str, switches: int, pcie_gbytes: float) -> list[Gpu]:
    per_switch = GPUS // switches
    return [
        Gpu(f"GPU{at}", model, _place(at // per_switch, switches, at % per_switch), pcie_gbytes)
        for at in range(GPUS)
    ]


def with_infiniband(machine: Machine, count: int, gbits: float) -> Machine:
    """Replaces the NICs by InfiniBand devices, spread evenly beside the GPUs."""
    nics = []
    for index in range(count):
        beside = (
            machine.gpus[index * len(machine.gpus) // count].place if machine.gpus else PciPlace()
        )
        path = beside.path[:-2] if len(beside.path) >= 5 else beside.path[:1]
        domain = beside.bus_id.partition(":")[0]
        below = (f"{domain}:02:{_GPU_SLOTS + index % 16:02x}.0", f"{domain}:{255 - index:02x}:00.0")
        place = PciPlace(path + below if len(beside.path) > 1 else (), beside.numa)
        nics.append(Nic(f"mlx5_{index}", "infiniband", place, gbits))
    return replace(machine, nics=tuple(nics))


def _nvswitch() -> Machine:
    gpus = _gpus("H100 SXM", switches=8, pcie_gbytes=63.0)
    linked = (replace(gpu, nvlinks={NVSWITCH: 18}, nvlink_gbytes=25.0) for gpu in gpus)
    return with_infiniband(Machine("nvswitch", tuple(linked)), 8, NIC_GBITS)


def _bridged_pairs() -> Machine:
    gpus = _gpus("H100 PCIe", switches=4, pcie_gbytes=63.0)
    linked = (
        replace(gpu, nvlinks={gpus[at ^ 1].name: 12}, nvlink_gbytes=25.0)
        for at, gpu in enumerate(gpus)
    )
    return with_infiniband(Machine("bridged-pairs", tuple(linked)), 2, 200.0)


def _pcie() -> Machine:
    ethernet = Nic("eth0", "ethernet", _place(0, 2, _GPU_SLOTS), 100.0)
    return Machine("pcie", tuple(_gpus("L40S", switches=2, pcie_gbytes=31.5)), (ethernet,))


EXAMPLES: dict[str, Callable[[], Machine]] = {
    "nvswitch": _nvswitch,
    "bridged-pairs": _bridged_pairs,
    "pcie": _pcie,
}
