"""Makes and frees the memory of windows.

This is the only memory of users' that peers can write. It belongs to one generation, so a frozen
rank that wakes up later cannot corrupt anything that the group still uses.
"""

import contextlib
import ctypes
import functools
import os
import struct
import time
import weakref
from collections.abc import Callable

from elastic_comm.backend.group import Group
from elastic_comm.core.calls import TYPE_NAMES, Signature, dtype_of
from elastic_comm.cuda.device import abi, deferred_free
from elastic_comm.cuda.device.driver import Device, DriverError, check, cu
from elastic_comm.cuda.device.memory import DeviceMemory
from elastic_comm.cuda.device.window_abi import WindowHandle, WindowTickets, counts_bytes
from elastic_comm.cuda.relays.gpu import CudaGpu
from elastic_comm.cuda.relays.memory import Buffers
from elastic_comm.cuda.relays.window import RelayedWindow
from elastic_comm.host.rdma.gpudirect import GpuDirect

# Type, elements, and what went wrong.
_ROW = struct.Struct("<BQ160s")
_SLEEP_SECONDS = 1e-4


class WindowMemory:
    """It stays mapped for as long as this object lives."""

    def __init__(self, device: Device, group: Group, handle: WindowHandle) -> None:
        self.device, self.group, self.handle = device, group, handle
        self.arrays: list[int] = []  # By rank. Those of other hosts are 0.
        self.cleanup = contextlib.ExitStack()
        weakref.finalize(self, _free, device, self.cleanup, os.getpid()).atexit = False


def _free(device: Device, cleanup: contextlib.ExitStack, pid: int) -> None:
    if pid == os.getpid():
        deferred_free.free_soon(device, cleanup.close)


class Windows:
    """A communicator's. The device's context must be current when one is made."""

    def __init__(self, device: Device, timeout: float) -> None:
        self._device, self._timeout = device, timeout
        # With whether each has been dropped. Its relay serves the peers until they drop theirs.
        self._relayed: dict[RelayedWindow, bool] = {}

    def share(
        self,
        group: Group,
        signature: Signature,
        parameters: abi.GroupParams,
        direct: GpuDirect | None,
    ) -> WindowMemory:
        """It is collective. A failure on one rank raises on all, and leaves the generation usable.

        Without `direct`, all ranks map each other's device memory, and the window needs no relay.
        """
        deferred_free.sweep()
        self.free_ended()
        handle = WindowHandle(
            rank=group.rank,
            size=group.size,
            epoch=parameters.epoch,
            call_number=group.note_call(signature),
            timeout_nanoseconds=int(self._timeout * 1e9),
            rank_state=parameters.own,
            status=parameters.status,
            bytes=signature.elements * dtype_of(signature.dtype).itemsize,
        )
        shared = WindowMemory(self._device, group, handle)
        first_problem = functools.partial(_first_problem, group, signature)
        if direct is None:
            _map_all(shared, first_problem)
        else:
            self._relay(shared, Buffers(CudaGpu(self._device), direct), first_problem)
        return shared

    def _relay(
        self, shared: WindowMemory, buffers: Buffers, first_problem: Callable[[str], str]
    ) -> None:
        group, handle, device = shared.group, shared.handle, self._device
        table_offset = counts_bytes(group.size) + ctypes.sizeof(WindowTickets)
        table, problem = (ctypes.c_uint64 * group.size)(), ""
        try:
            own = DeviceMemory.allocate(device, table_offset + ctypes.sizeof(table))
            shared.cleanup.callback(own.close)
            own.clear(device)
        except DriverError as reason:
            problem = str(reason)
        if problem := first_problem(problem):
            raise MemoryError(problem)
        relayed = RelayedWindow(group, handle.bytes, buffers, first_problem)
        self._relayed[relayed] = False
        shared.cleanup.callback(self._drop, relayed)
        table[:], shared.arrays = [*relayed.arrays], relayed.arrays
        handle.arrived, handle.taken = relayed.own.address, own.address
        handle.queue, handle.slots = relayed.queue_buffer.address, relayed.slots
        handle.slot_bytes, handle.tickets = (
            relayed.slot_bytes,
            own.address + counts_bytes(group.size),
        )
        handle.mapped, stream = own.address + table_offset, device.side_stream
        check(
            cu.cuMemcpyHtoDAsync(handle.mapped, ctypes.addressof(table), len(bytes(table)), stream)
        )
        check(cu.cuStreamSynchronize(stream))

    def _drop(self, relayed: RelayedWindow) -> None:
        relayed.relay.close()
        self._relayed[relayed] = True
        self.free_ended()

    def free_ended(self) -> None:
        """It may wait for the device, so no graph may be captured meanwhile."""
        for relayed, is_dropped in self._relayed.copy().items():
            if is_dropped and relayed.relay.done() and self._relayed.pop(relayed, False):
                relayed.buffers.close()

    def drain(self, group: Group) -> None:
        """Waits until the puts and signals of kernels that have ended have arrived."""
        deadline = time.monotonic() + self._timeout
        for relayed in self._relayed.copy():
            while (rank := relayed.awaited()) is not None:
                if time.monotonic() >= deadline:
                    return group.report_timeout(0, rank)
                time.sleep(_SLEEP_SECONDS)
        self.free_ended()


def _map_all(shared: WindowMemory, first_problem: Callable[[str], str]) -> None:
    group, handle, device = shared.group, shared.handle, shared.device
    name = f"cuda-window-{group.generation.number}-{handle.call_number}"
    array_offset = 2 * counts_bytes(group.size)
    nbytes, addresses, problem = array_offset + handle.bytes, [0] * group.size, ""
    with contextlib.ExitStack() as cleanup:
        try:
            own = DeviceMemory.allocate(device, nbytes)
            shared.cleanup.callback(own.close)
            own.clear(device)
            addresses[group.rank], descriptor = own.address, own.export()
            cleanup.callback(os.close, descriptor)
            group.services.offer(name, descriptor)
            cleanup.callback(group.services.withdraw, name)
        except DriverError as reason:
            problem = str(reason)
        if problem := first_problem(problem):
            raise MemoryError(problem)
        try:
            for peer in set(range(group.size)) - {group.rank}:
                theirs = DeviceMemory.of_peer(device, group.fetch(peer, name), own.nbytes, True)
                shared.cleanup.callback(theirs.close)
                addresses[peer] = theirs.address
        except DriverError as reason:
            problem = str(reason)
        if problem := first_problem(problem):
            raise MemoryError(problem)
    shared.arrays = [address + array_offset for address in addresses]
    handle.arrays[: group.size], handle.signals[: group.size] = shared.arrays, addresses
    handle.arrived, handle.taken = own.address, own.address + counts_bytes(group.size)


def _first_problem(group: Group, signature: Signature, problem: str) -> str:
    own = _ROW.pack(signature.dtype, signature.elements, problem.encode())
    rows = [_ROW.unpack(row) for row in group.exchange_for(signature, own)]
    requests = [f"{TYPE_NAMES[dtype]}[{elements}]" for dtype, elements, _ in rows]
    if len(set(requests)) > 1:
        raise ValueError(f"the ranks asked for different windows: {', '.join(requests)}")
    for rank, row in enumerate(rows):
        if reason := row[2].rstrip(b"\0").decode(errors="replace"):
            return f"rank {rank} cannot have a window of {requests[0]}: {reason}"
    return ""
