"""Copies arrays from a GPU into pinned slots, on its own stream and concurrently with a step."""

from collections.abc import Sequence

import cupy
import numpy as np
from numpy.typing import NDArray

from elastic_comm.core.arrays import View
from elastic_comm.cuda.device import arrays
from elastic_comm.cuda.device.checksum import DeviceChecksum
from elastic_comm.cuda.device.driver import check, cu, device_at

# The checksum and the copy each read the state once, and take that bandwidth from the step.
HIDDEN_BYTES_PER_SECOND = 1e12
BURST_BYTES = 64 << 20  # About a millisecond of PCIe 5.


class SnapshotCopy:
    def __init__(self, ordinal: int, memories: Sequence[NDArray[np.uint8]]) -> None:
        self._device, self._pinned = device_at(ordinal), list[NDArray[np.uint8]]()
        self.hidden_seconds = 0.0
        with self._device.setting_up():
            self._checksum = DeviceChecksum(ordinal)
            with cupy.cuda.Device(ordinal):
                self._word = cupy.cuda.alloc(4)
            self._stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                for memory in memories:
                    check(cu.cuMemHostRegister(memory.ctypes.data, memory.nbytes, 0))
                    self._pinned.append(memory)
            except BaseException:
                self.close()
                raise
        # They must stay alive until they are copied.
        self._sources: Sequence[tuple[View, int]] = ()

    def begin(
        self, address: int, sources: Sequence[tuple[View, int]], changing: frozenset[int]
    ) -> None:
        """Each array goes to its offset from `address`. The step waits only for `changing`."""
        self._sources = sources = [each for each in sources if each[0].nbytes]
        self.hidden_seconds = sum(view.nbytes for view, _ in sources) / HIDDEN_BYTES_PER_SECOND
        if not sources:
            return
        own, later = arrays.current_stream(sources[0][0]), []
        with self._device:
            check(cu.cuEventRecord(self._event, own))  # The copies must come after the update.
            # The checksum runs before the step, so an array that the step changes unexpectedly
            # makes the snapshot fail its check.
            for view, offset in sources:
                self._checksum.add(view, 0, view.nbytes, offset >> 3)
                if view.address in changing:
                    check(cu.cuMemcpyDtoHAsync(address + offset, view.address, view.nbytes, own))
                else:
                    later.append((address + offset, view.address, view.nbytes))
            self._checksum.flush()
            check(cu.cuStreamWaitEvent(self._stream, self._event, 0))
            self._copy_in_bursts(later)

    def _copy_in_bursts(self, copies: Sequence[tuple[int, int, int]]) -> None:
        """Splits the copies up, since the copy engine serves a stream while that has copies ready.

        Otherwise any read by the step, such as `loss.item()`, would wait for the whole snapshot.
        Work for another engine between two bursts lets such a read through.
        """
        left_in_burst = BURST_BYTES
        for target, source, nbytes in copies:
            while nbytes:
                part = min(nbytes, left_in_burst)
                check(cu.cuMemcpyDtoHAsync(target, source, part, self._stream))
                target, source, nbytes = target + part, source + part, nbytes - part
                if not (left_in_burst := left_in_burst - part):
                    check(cu.cuMemsetD32Async(self._word.ptr, 0, 1, self._stream))
                    left_in_burst = BURST_BYTES

    def finish(self) -> int:
        """Waits for the copies, and returns their checksum."""
        with self._device:
            check(cu.cuStreamSynchronize(self._stream))
            checksum = self._checksum.take()
        self._sources = ()
        return checksum

    def close(self) -> None:
        """Ignores errors, since it must also work after a fault has broken the context."""
        cu.cuCtxPushCurrent(self._device.context)
        cu.cuStreamSynchronize(self._stream)
        while self._pinned:
            cu.cuMemHostUnregister(self._pinned.pop().ctypes.data)
        cu.cuEventDestroy(self._event)
        cu.cuStreamDestroy(self._stream)
        cu.cuCtxPopCurrent()
