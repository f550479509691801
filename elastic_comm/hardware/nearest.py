"""The RDMA devices that a worker should use. It reads a few files, and never loads NVML."""

import ctypes
import os
from collections.abc import Iterable
from pathlib import Path

from elastic_comm.hardware.pci import place_of, place_of_bus_id
from elastic_comm.hardware.sysfs import SYSFS, cores_by_node

_BUS_ID_BYTES = 32


def nearest_rdma_devices(
    names: Iterable[str], gpu: int | str | None = None, sysfs: Path = SYSFS
) -> list[str]:
    """Those of `names` that are nearest, in their order; all where nothing tells them apart.

    `gpu` is a CUDA ordinal or a PCI bus id. Without one, the nearest devices are those on the NUMA
    nodes to which this process is bound.
    """
    places = {name: place_of(sysfs, sysfs / "class/infiniband" / name) for name in names}
    if len(places) < 2:
        return list(places)
    if bus_id := cuda_bus_id(gpu) if isinstance(gpu, int) else gpu:
        own = place_of_bus_id(sysfs, bus_id)
        least = min(map(own.distance, places.values()))
        return [name for name, place in places.items() if own.distance(place) == least]
    allowed = os.sched_getaffinity(0)
    nodes = {node for node, cores in cores_by_node(sysfs).items() if cores & allowed}
    return [name for name, place in places.items() if place.numa in nodes] or list(places)


def cuda_bus_id(ordinal: int) -> str | None:
    """None without such a GPU. Only CUDA knows its ordinals: NVML ignores CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, text = ctypes.c_int(), ctypes.create_string_buffer(_BUS_ID_BYTES)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), ordinal)
        or driver.cuDeviceGetPCIBusId(text, _BUS_ID_BYTES, device)
    )
    return None if failed else text.value.decode()
