"""A worker's GPU, and how much of its memory is in use."""

from typing import Any

import cupy

from elastic_comm.cuda.device.driver import cu


class GpuMemory:
    def __init__(self, ordinal: int, shared: bool) -> None:
        self.cupy, self._shared = cupy, shared
        cupy.cuda.Device(ordinal).use()
        # Counted at the driver, since a dead peer's memory that stays mapped is in no process's
        # account, and the library's own books are what is being checked.
        self._mapped: dict[int, int] = {}
        map_memory, unmap_memory = cu.cuMemMap, cu.cuMemUnmap

        def map_and_count(address: Any, nbytes: int, *rest: Any) -> Any:
            self._mapped[int(address)] = nbytes
            return map_memory(address, nbytes, *rest)

        def unmap_and_count(address: Any, nbytes: int) -> Any:
            self._mapped.pop(int(address), None)
            return unmap_memory(address, nbytes)

        cu.cuMemMap, cu.cuMemUnmap = map_and_count, unmap_and_count

    def usage(self) -> dict[str, int]:
        held = sum(self._mapped.copy().values()) + cupy.get_default_memory_pool().total_bytes()
        if self._shared:
            return {"device memory": held}
        free, total = cupy.cuda.runtime.memGetInfo()
        return {"device memory": held, "memory of the whole GPU": total - free}
