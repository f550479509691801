"""Registers symmetric memory with NCCL, which then reads and writes it without copies.

NCCL hangs or mixes up data unless all ranks of a call pass registered buffers, or none does. With
NVLS they must also have the same offsets, and keep the partners with which they were first used.
But `comm.empty` is local, and ranks may pass any arrays. So NCCL gets a second mapping of a region
to register, and a call uses that address only once the hosts have found that all can.
"""

import hashlib
from collections.abc import Sequence
from ctypes import c_void_p
from typing import NamedTuple

from elastic_comm.core.calls import Collective, Signature, dtype_of
from elastic_comm.core.validate import Call, Place
from elastic_comm.cuda.device.driver import Device
from elastic_comm.cuda.device.memory import DeviceMemory
from elastic_comm.cuda.intranode.symmetric_memory import Region, Regions
from elastic_comm.cuda.nccl.communicator import AbortCheck, NcclCommunicator

# Below this, the hosts' agreement costs more than NCCL's copies.
BYTES_MIN = 1 << 20
_IN_BLOCKS = (Collective.ALL_GATHER, Collective.REDUCE_SCATTER)


def may_gain(signature: Signature, size: int) -> bool:
    """Whether it is a large call of a kind that NVLS serves. All ranks come to the same answer."""
    if signature.collective not in (Collective.ALL_REDUCE, *_IN_BLOCKS) or signature.counts_digest:
        return False
    blocks = size if signature.collective in _IN_BLOCKS else 1
    nbytes = blocks * signature.elements * dtype_of(signature.dtype).itemsize
    return size > 1 and nbytes >= BYTES_MIN


class Placement(NamedTuple):
    """Where a call's input and output are. Ranks that may use them directly have one `digest`."""

    regions: tuple[Region, Region]
    offsets: tuple[int, int]
    digest: int


class _Registered(NamedTuple):
    number: int  # The same as that of the peers' regions with which it was registered.
    alias: DeviceMemory
    handle: c_void_p


class Registrations:
    """Those of one communicator."""

    def __init__(self, communicator: NcclCommunicator, gpu: Device, regions: Regions) -> None:
        self._communicator, self._gpu, self._regions = communicator, gpu, regions
        self._registered: dict[Region, _Registered] = {}
        self._count = 0
        communicator.on_freed = self._unmap_all

    def __contains__(self, region: Region) -> bool:
        return region in self._registered

    def find(self, call: Call, place: Place) -> Placement | None:
        """None unless both of its arrays, which must be contiguous, are in symmetric memory."""
        x, out = call.input, call.output
        if x is None or out is None:
            return None
        first, second = (self._regions.find(view.address, view.nbytes) for view in (x, out))
        if first is None or second is None:
            return None
        offsets = x.address - first.memory.address, out.address - second.memory.address
        block, whole = sorted((x, out), key=lambda view: view.nbytes)
        # In place, each rank's own block rightly has another offset.
        is_own_block = block.address == whole.address + place.rank * block.nbytes
        is_in_place = first is second and block.nbytes < whole.nbytes and is_own_block
        shown = min(offsets) if is_in_place else offsets
        fresh = [region for region in dict.fromkeys((first, second)) if region not in self]
        numbers = [
            known.number if (known := self._registered.get(region)) else -1 - fresh.index(region)
            for region in (first, second)
        ]
        text = repr((numbers, shown, first.memory.nbytes, second.memory.nbytes))
        digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
        return Placement((first, second), offsets, digest | 1)

    def addresses(self, placement: Placement) -> tuple[int, ...]:
        """For NCCL, once all ranks have agreed."""
        places = zip(placement.regions, placement.offsets, strict=True)
        return tuple(self._alias_of(region).address + offset for region, offset in places)

    def _alias_of(self, region: Region) -> DeviceMemory:
        if (known := self._registered.get(region)) is None:
            with self._gpu.setting_up():
                alias, self._count = region.memory.alias(self._gpu), self._count + 1
                # Listed first, since an abort may come at any moment.
                known = self._registered[region] = _Registered(self._count, alias, c_void_p())
                try:
                    self._communicator.register(alias.address, alias.nbytes, known.handle)
                except BaseException:
                    self._unmap(region)
                    raise
        return known.alias

    def remove(self, regions: Sequence[Region], check_abort: AbortCheck) -> None:
        """No call may be in flight. After an error the communicator must be aborted."""
        for region in regions:
            if known := self._registered.get(region):
                self._communicator.deregister(known.handle, check_abort)
                self._unmap(region)

    def _unmap_all(self) -> None:
        for region in list(self._registered):
            self._unmap(region)

    def _unmap(self, region: Region) -> None:
        if known := self._registered.pop(region, None):
            known.alias.close()
