"""Copies arrays between a GPU and pinned slots. Copies out run beside a step."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from elastic_comm.core import _engine
from elastic_comm.core.arrays import View
from elastic_comm.cuda.device import abi, arrays
from elastic_comm.cuda.device.checksum import DeviceChecksum
from elastic_comm.cuda.device.driver import check, cu, device_at

CHUNK_BYTES = 64 << 20  # It is pinned in a few milliseconds.
BURST_BYTES = 32 << 20  # About half a millisecond of PCIe 5.

Copies = Sequence[tuple[View, int]]  # Arrays, each with its address on the host.


def chunks(address: int, nbytes: int) -> Iterator[tuple[int, int]]:
    """Host memory is pinned in these pieces, and the driver refuses a copy that spans two."""
    while nbytes:
        length = min(nbytes, CHUNK_BYTES - address % CHUNK_BYTES)
        yield address, length
        address, nbytes = address + length, nbytes - length


def pin(ordinal: int, address: int, nbytes: int) -> None:
    with device_at(ordinal).setting_up():
        check(cu.cuMemHostRegister(address, nbytes, 0))


def unpin(ordinal: int, addresses: Iterable[int]) -> None:
    """Ignores errors, since it must also work after a fault has broken the context."""
    cu.cuCtxPushCurrent(device_at(ordinal).context)
    for address in addresses:
        cu.cuMemHostUnregister(address)
    cu.cuCtxPopCurrent()


def _pieces(copies: Copies) -> Iterator[tuple[View, int, int, int]]:
    """Each with its offset in its array, its address on the host, and its length."""
    for view, address in copies:
        most = BURST_BYTES if view.contiguous else arrays.BOUNCE_BYTES
        for start, nbytes in chunks(address, view.nbytes):
            for done in range(0, nbytes, most):
                yield view, start + done - address, start + done, min(most, nbytes - done)


def copy_in(copies: Copies) -> None:
    """Into contiguous arrays, after what is queued on their stream. It waits for the end."""
    first = copies[0][0]
    assert first.device is not None
    with device_at(first.device):
        stream = arrays.current_stream(first)
        for view, offset, host, nbytes in _pieces(copies):
            check(cu.cuMemcpyHtoDAsync(view.address + offset, host, nbytes, stream))
        check(cu.cuStreamSynchronize(stream))


class SnapshotCopy:
    def __init__(self, ordinal: int) -> None:
        self._device, flags = device_at(ordinal), cu.CUevent_flags
        with self._device.setting_up():
            self._copied, self._frozen = DeviceChecksum(ordinal), DeviceChecksum(ordinal)
            self._stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._updated = check(cu.cuEventCreate(flags.CU_EVENT_DISABLE_TIMING))
            # A thread that spun would take a core from the step.
            sleeping = flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC
            self._burst_done = check(cu.cuEventCreate(sleeping))
        self._packed: Any = None  # For arrays that are not contiguous.

    def begin(
        self, address: int, copied: Copies, frozen: Copies, changing: frozenset[int]
    ) -> Copies:
        """Queues what must come before the step, and returns what is left for `copy_out`.

        The arrays come with their offsets, and the slot is at `address`. The checksums are among
        the first, so an array that the step changes unexpectedly makes the snapshot fail its check.
        """
        own = arrays.current_stream((copied or frozen)[0][0])
        with self._device:
            check(cu.cuEventRecord(self._updated, own))
            check(cu.cuStreamWaitEvent(self._stream, self._updated, 0))
            for checksum, each in (self._copied, copied), (self._frozen, frozen):
                checksum.add_whole([(view, offset >> 3) for view, offset in each])
                checksum.flush()
            first = [(view, address + at) for view, at in copied if view.address in changing]
            for piece in _pieces(first):
                self._queue(*piece, own)
            if first:
                check(cu.cuEventRecord(self._updated, own))
                check(cu.cuStreamWaitEvent(self._stream, self._updated, 0))
        return [(view, address + at) for view, at in copied if view.address not in changing]

    def copy_out(self, copies: Copies) -> None:
        """For any thread. It waits for each burst but the last.

        The copy engine serves a stream for as long as that has copies ready. Without the gaps, any
        read by the step, such as `loss.item()`, would wait for the whole snapshot.
        """
        dense = [(view.address, host, view.nbytes) for view, host in copies if view.contiguous]
        rows, handles = np.array(dense, np.uint64), (int(self._stream), int(self._burst_done))
        queued = BURST_BYTES * bool(dense)
        with self._device.setting_up():
            _engine.copy_in_bursts(rows.ctypes.data, len(rows), CHUNK_BYTES, BURST_BYTES, *handles)
            for view, offset, host, nbytes in _pieces([x for x in copies if not x[0].contiguous]):
                if queued + nbytes > BURST_BYTES:
                    check(cu.cuEventRecord(self._burst_done, self._stream))
                    check(cu.cuEventSynchronize(self._burst_done))
                    queued = 0
                self._queue(view, offset, host, nbytes, self._stream)
                queued += nbytes

    def _queue(self, view: View, offset: int, host: int, nbytes: int, stream: Any) -> None:
        source = view.address + offset
        if not view.contiguous:
            ordinal, array = self._device.ordinal, abi.Array()
            if self._packed is None:
                with cupy.cuda.Device(ordinal):
                    self._packed = cupy.cuda.alloc(arrays.BOUNCE_BYTES)
            source = self._packed.ptr
            arrays.describe(view, array)
            arrays.copy_part(ordinal, array, abi.Part(offset, nbytes), source, stream, packing=True)
        check(cu.cuMemcpyDtoHAsync(host, source, nbytes, stream))

    def finish(self) -> tuple[int, int]:
        """Waits for the copies, and returns their checksum and that of the frozen arrays."""
        with self._device.setting_up():
            check(cu.cuStreamSynchronize(self._stream))
            return self._copied.take(), self._frozen.take()

    def close(self) -> None:
        """Ignores errors, as `unpin` does."""
        cu.cuCtxPushCurrent(self._device.context)
        cu.cuStreamSynchronize(self._stream)
        cu.cuEventDestroy(self._updated)
        cu.cuEventDestroy(self._burst_done)
        cu.cuStreamDestroy(self._stream)
        cu.cuCtxPopCurrent()
