"""The order of a ring among ranks that do not all reach each other."""

import functools
import struct
from collections.abc import Sequence

from elastic_comm.backend.group import Group
from elastic_comm.core.calls import Signature
from elastic_comm.hardware.discovery import read_machine
from elastic_comm.hardware.machine import Gpu, Machine, slowness
from elastic_comm.hardware.nearest import cuda_bus_id
from elastic_comm.hardware.pci import plain_bus_id
from elastic_comm.hardware.ring import Slowness, neighbours, ring_order

_BUS_ID = struct.Struct("32s")
_this_host = functools.cache(read_machine)


def agree_on_ring(
    group: Group, signature: Signature, device: int, reached: Sequence[int]
) -> list[int] | None:
    """Returns the ring's order, or None if there is no ring.

    It is collective. `reached` has, for each rank, a bit for each rank that it reaches.
    """
    if min(bits.bit_count() for bits in reached) < min(len(reached), 3):
        return None
    rows = group.exchange_for(signature, _BUS_ID.pack((cuda_bus_id(device) or "").encode()))
    order = list(range(len(reached)))
    # One rank decides, since containers may show their ranks different parts of the host.
    if group.rank == 0:
        bus_ids = [row.rstrip(b"\0").decode(errors="replace") for row in rows]
        order = best_order(_this_host(), bus_ids, reached)
    order = list(group.exchange_for(signature, bytes(order))[0])
    return order if all(_are_linked(reached, *pair) for pair in neighbours(order)) else None


def best_order(machine: Machine, bus_ids: Sequence[str], reached: Sequence[int]) -> list[int]:
    """Orders by peer access first, and then by the speed of the links in the host's topology."""
    known = {gpu.place.bus_id: gpu for gpu in machine.gpus}
    gpus = [known.get(plain_bus_id(bus_id)) or Gpu(bus_id) for bus_id in bus_ids]

    def between(one: int, other: int) -> Slowness:
        return not _are_linked(reached, one, other), *slowness(gpus[one], gpus[other])[1:]

    return ring_order(len(gpus), between)


def ranks_before(order: Sequence[int], rank: int) -> tuple[int, ...]:
    """The ranks by their distance upstream in the ring, starting with `rank` itself."""
    position = order.index(rank)
    return tuple(order[position - distance] for distance in range(len(order)))


def _are_linked(reached: Sequence[int], one: int, other: int) -> bool:
    return bool(reached[one] >> other & reached[other] >> one & 1)
