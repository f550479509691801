"""Queues a call's plan, with the copies that non-contiguous and unaligned arrays need."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from ctypes import Structure, c_uint64

import numpy as np

from elastic_comm.core.arrays import View, allocate, describe, library_of
from elastic_comm.core.calls import Collective
from elastic_comm.core.validate import Call, Place
from elastic_comm.cuda.device import abi, arrays, variants
from elastic_comm.cuda.device.driver import Arguments, DriverError, check, cu, device_at
from elastic_comm.cuda.nccl.plans import Average, Kernel, LocalReduce, NcclPlan, Operation, Widen

logger = logging.getLogger(__name__)

_BYTE = np.dtype(np.uint8)
_ENTRIES = {LocalReduce: "reduce", Widen: "widen", Average: "average"}
_LOCAL_REDUCE = variants.Variant("elastic_comm_local", "local_reduce.cu", tuple(_ENTRIES.values()))
_BLOCKS_MAX = 4096
_ALIGNMENT = 256

Launch = Callable[[Sequence[Operation]], None]
Queue = Callable[[Launch], None]


class _ReduceArguments(Structure):
    _fields_ = tuple((name, c_uint64) for name in LocalReduce._fields)


class _ConversionArguments(Structure):
    _fields_ = tuple((name, c_uint64) for name in Widen._fields)


def load_kernels(device: int) -> None:
    """Loads them early, since loading synchronizes the GPU and compiling would delay a recovery."""
    for variant in (_LOCAL_REDUCE, variants.MOVE):
        variants.load(device, variant)


@contextlib.contextmanager
def staged(call: Call, place: Place, device: int, stream: int) -> Iterator[Queue]:
    """Yields a function that queues the call. Anything that can be refused raises before that."""
    plan = NcclPlan(call.signature, call.lengths, place)
    is_in_place = call.input is call.output
    source, target = layout_of(call.input), layout_of(call.output)
    source_bytes = _aligned_bytes(call.input) if source else 0
    target_bytes = _aligned_bytes(call.output) if target and not is_in_place else 0
    is_root = (
        call.signature.collective == Collective.BROADCAST and call.signature.root == place.rank
    )

    def queue(launch: Launch) -> None:
        reads = base if source else call.input.address if call.input else 0
        writes = call.output.address if call.output else 0
        if target:
            writes = reads if is_in_place else base + source_bytes
        if source and call.input:
            whole = abi.Part(0, call.input.nbytes)
            arrays.copy_part(device, source, whole, reads, stream, packing=True)
        for action in plan.actions(reads, writes, base + source_bytes + target_bytes):
            if isinstance(action, list):
                launch(action)
            else:
                _queue_kernel(action, device, stream)
        if target and call.output and not (is_root and is_in_place):
            whole = abi.Part(0, call.output.nbytes)
            arrays.copy_part(device, target, whole, writes, stream, packing=False)

    with _temporary_memory(source_bytes + target_bytes + plan.spare_bytes, stream) as base:
        yield queue


def layout_of(view: View | None) -> abi.Array | None:
    """Returns None if NCCL can use the view as it is."""
    if view is None or (view.contiguous and view.address % view.dtype.itemsize == 0):
        return None
    layout = abi.Array()
    arrays.describe(view, layout)
    return layout


def _aligned_bytes(view: View | None) -> int:
    return -(-view.nbytes // _ALIGNMENT) * _ALIGNMENT if view else 0


def copy_of(view: View, stream: int) -> View:
    """Copies the view in stream order. If there is no memory for that, returns the view itself."""
    assert view.device is not None
    layout = abi.Array()
    arrays.describe(view, layout)
    try:
        copy = describe(
            allocate(library_of(view.source), (_aligned_bytes(view),), _BYTE, view.device), "x"
        )
    except (MemoryError, RuntimeError) as problem:  # CuPy and PyTorch raise these.
        logger.warning("a send reads its array until it is done, for want of memory: %s", problem)
        return view
    whole = abi.Part(0, view.nbytes)
    arrays.copy_part(view.device, layout, whole, copy.address, stream, packing=True)
    return copy


class BounceBuffer:
    """Memory in which a message can arrive while its array's stream is still busy."""

    def __init__(self, target: View, stream: int) -> None:
        self._target, nbytes = target, _aligned_bytes(target)
        address = _allocate(nbytes, stream)
        self.view = View(None, address, _BYTE, (nbytes,), (1,), target.device, True, True, nbytes)

    def deliver(self) -> None:
        """Copies to the array after the current stream's work, as a host message would."""
        target, layout = self._target, abi.Array()
        assert target.device is not None
        arrays.describe(target, layout)
        with device_at(target.device):
            stream, whole = arrays.current_stream(target), abi.Part(0, target.nbytes)
            arrays.copy_part(target.device, layout, whole, self.view.address, stream, packing=False)
            self.free(stream)
            check(cu.cuStreamSynchronize(stream))

    def free(self, stream: int) -> None:
        cu.cuMemFreeAsync(self.view.address, stream)


def _allocate(nbytes: int, stream: int) -> int:
    try:
        return int(check(cu.cuMemAllocAsync(nbytes, stream)))
    except DriverError as problem:
        raise MemoryError(f"cannot allocate {nbytes} bytes to stage a call: {problem}") from None


@contextlib.contextmanager
def _temporary_memory(nbytes: int, stream: int) -> Iterator[int]:
    """Yields memory for the work that the block queues on the stream."""
    if not nbytes:
        yield 0
        return
    address = _allocate(nbytes, stream)
    try:
        yield address
    finally:
        cu.cuMemFreeAsync(address, stream)


def _queue_kernel(action: Kernel, device: int, stream: int) -> None:
    blocks = min(-(-action.elements // abi.THREADS), _BLOCKS_MAX)
    values = (
        _ReduceArguments(*action)
        if isinstance(action, LocalReduce)
        else _ConversionArguments(*action)
    )
    Arguments(values).launch(
        variants.load(device, _LOCAL_REDUCE)[_ENTRIES[type(action)]], blocks, stream
    )
