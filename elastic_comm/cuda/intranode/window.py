"""One-sided access: arrays that every rank may write, with signals to say when it has.

This is the only memory that peers can write. It belongs to one generation, so a frozen rank that
wakes up later cannot corrupt anything that the group still uses.
"""

import contextlib
import ctypes
import math
import operator
import os
import struct
import weakref
from ctypes import c_uint64
from typing import Any

import numpy as np

from elastic_comm.backend.group import Group
from elastic_comm.core.arrays import View, describe
from elastic_comm.core.calls import TYPE_NAMES, Signature, dtype_of
from elastic_comm.core.validate import Place
from elastic_comm.cuda.device import abi, arrays, deferred_free
from elastic_comm.cuda.device.driver import Arguments, Device, DriverError, check, cu
from elastic_comm.cuda.device.memory import DeviceMemory
from elastic_comm.cuda.intranode.device_group import DeviceGroup
from elastic_comm.errors import Revoked

# Type, elements, bytes allocated, and what went wrong.
_ROW = struct.Struct("<BQQ160s")
# CuPy passes a NumPy array of one element by value.
_HANDLE = np.dtype([("words", np.uint64, ctypes.sizeof(abi.WindowHandle) // 8)])


class WindowMemory:
    """Every rank's memory, which stays mapped here for as long as this object lives."""

    def __init__(self, device: Device, group: Group) -> None:
        self.device, self.group = device, group
        self.handle = abi.WindowHandle()
        self.memories: dict[int, DeviceMemory] = {}
        weakref.finalize(self, _unmap, device, self.memories, os.getpid()).atexit = False


def _unmap(device: Device, memories: dict[int, DeviceMemory], pid: int) -> None:
    def free() -> None:
        for memory in memories.values():
            memory.close()

    if pid == os.getpid():
        deferred_free.free_soon(device, free)


def share(
    device: Device, group: Group, signature: Signature, device_group: DeviceGroup, timeout: float
) -> WindowMemory:
    """It is collective. A failure on one rank raises on all, and leaves the generation usable."""
    deferred_free.sweep()
    shared, number = WindowMemory(device, group), group.note_call(signature)
    name = f"cuda-window-{group.generation.number}-{number}"
    rank = group.rank
    size = device_group.geometry.size
    memories, problem = shared.memories, ""
    with contextlib.ExitStack() as cleanup:
        try:
            nbytes = abi.SIGNALS_BYTES + signature.elements * dtype_of(signature.dtype).itemsize
            memories[rank] = DeviceMemory.allocate(device, nbytes)
            memories[rank].clear(device)
            descriptor = memories[rank].export()
            cleanup.callback(os.close, descriptor)
            group.services.offer(name, descriptor)
            cleanup.callback(group.services.withdraw, name)
        except DriverError as reason:
            problem = str(reason)
        sizes = _compare(group, signature, memories[rank].nbytes if memories else 0, problem)
        try:
            for peer in set(range(size)) - {rank}:
                descriptor = group.fetch(peer, name)
                memories[peer] = DeviceMemory.of_peer(device, descriptor, sizes[peer], True)
        except DriverError as reason:
            problem = str(reason)
        _compare(group, signature, 0, problem)
    addresses = [memories[peer].address for peer in range(size)]
    shared.handle = abi.WindowHandle(
        rank=rank,
        size=size,
        epoch=device_group.parameters.epoch,
        call_number=number,
        timeout_nanoseconds=int(timeout * 1e9),
        rank_state=device_group.parameters.own,
        status=device_group.parameters.status,
        arrays=tuple(address + abi.SIGNALS_BYTES for address in addresses),
        signals=tuple(addresses),
    )
    return shared


def _compare(group: Group, signature: Signature, nbytes: int, problem: str) -> list[int]:
    own = _ROW.pack(signature.dtype, signature.elements, nbytes, problem.encode())
    rows = [_ROW.unpack(row) for row in group.exchange_for(signature, own)]
    requests = [f"{TYPE_NAMES[dtype]}[{elements}]" for dtype, elements, _, _ in rows]
    if len(set(requests)) > 1:
        raise ValueError(f"the ranks asked for different windows: {', '.join(requests)}")
    for rank, row in enumerate(rows):
        if reason := row[3].rstrip(b"\0").decode(errors="replace"):
            raise MemoryError(f"rank {rank} cannot have a window of {requests[0]}: {reason}")
    return [row[2] for row in rows]


class Window:
    """What `comm.window` returns. `array` is this rank's part.

    Its calls are queued on the current stream. Offsets count elements of the flattened array.
    """

    def __init__(
        self,
        shared: WindowMemory,
        kernels: dict[str, Any],
        library: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self._shared, self._kernels, self._library, self._dtype = shared, kernels, library, dtype
        self._place = Place(shared.handle.rank, shared.handle.size)
        self._elements = math.prod(shape)
        address = shared.handle.arrays[self._place.rank]
        self.array = arrays.over(shared, address, shared.device.ordinal, library, shape, dtype)

    @property
    def handle(self) -> Any:
        """The argument for a kernel's `elastic::Window`. Keep the window while that kernel runs."""
        self._require_current()
        return np.frombuffer(bytes(self._shared.handle), _HANDLE)

    def put(self, x: Any, dst: int, offset: int = 0) -> None:
        """Copies `x` into that rank's array. A `signal` after it tells that it has arrived."""
        view = describe(x, "x")
        self._copy(self._locate(view, dst, "dst", offset), view.address, view)

    def get(self, x: Any, src: int, offset: int = 0) -> Any:
        """Fills `x` from that rank's array, and returns it."""
        view = describe(x, "x", writable=True)
        self._copy(view.address, self._locate(view, src, "src", offset), view)
        return x

    def signal(self, dst: int, channel: int = 0) -> None:
        """Sends a signal, once all that is ahead of it in the stream has ended."""
        self._launch("signal", self._place.other(dst, "dst"), channel)

    def wait_signal(self, src: int, channel: int = 0) -> None:
        """Holds the stream until it can take one signal of that rank."""
        self._launch("wait", self._place.other(src, "src"), channel)

    def _require_current(self) -> None:
        group = self._shared.group
        if group.is_stopped():
            raise group.poll_error() or Revoked("the window's generation is over")

    def _locate(self, view: View, rank: int, name: str, offset: int) -> int:
        rank, offset = self._place.other(rank, name), operator.index(offset)
        if view.device != self._shared.device.ordinal or not view.contiguous:
            raise ValueError(f"x must be a contiguous array on GPU {self._shared.device.ordinal}")
        if view.dtype != self._dtype:
            raise TypeError(f"x has type {view.dtype}, but the window has {self._dtype}")
        if not 0 <= offset <= self._elements - view.elements:
            raise ValueError(
                f"{view.elements} elements at offset {offset} do not fit "
                f"a window of {self._elements}"
            )
        return int(self._shared.handle.arrays[rank]) + offset * self._dtype.itemsize

    def _copy(self, target: int, source: int, view: View) -> None:
        self._require_current()
        if view.nbytes:
            with self._shared.device:
                stream = arrays.current_stream(view)
                check(cu.cuMemcpyDtoDAsync(target, source, view.nbytes, stream))

    def _launch(self, entry: str, rank: int, channel: int) -> None:
        if not 0 <= operator.index(channel) < abi.SIGNAL_CHANNELS:
            raise ValueError(f"channel={channel} is not from 0 to {abi.SIGNAL_CHANNELS - 1}")
        self._require_current()
        shared = self._shared
        arguments = Arguments(shared.handle, c_uint64(rank), c_uint64(channel))
        with shared.device:
            stream = arrays.stream_of(self._library, shared.device.ordinal)
            arguments.launch(self._kernels[entry], 1, stream, 1)
