"""Small calls between processes that share a GPU. They run no kernel, and so need no time slice.

Each rank copies its input to a cell in host memory, and waits for its peers on stream semaphores.
It then copies its result out of the peers' cells, after the driver's thread has reduced them if
necessary. The hosts check each call afterwards, as in copy_engine.py.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from elastic_comm.core import _engine
from elastic_comm.core.calls import REDUCING, Collective, Signature, dtype_of
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device import abi, arrays
from elastic_comm.cuda.device.driver import check, cu
from elastic_comm.cuda.intranode.control_block import CELL_BYTES, cell_offset
from elastic_comm.cuda.intranode.device_group import DeviceGroup

# The driver makes a shorter copy to the device wait for its process's time slice, like a kernel,
# unless that copy has several rows.
_ONE_ROW_BYTES_MIN = 8 << 10
_SPLITTING = (Collective.REDUCE_SCATTER, Collective.SCATTER, Collective.ALL_TO_ALL)

_StreamCall = Callable[[int], object]


def carries(device_group: DeviceGroup, signature: Signature) -> bool:
    if device_group.semaphores is None or device_group.semaphores.cells is None:
        return False
    blocks = device_group.geometry.size if signature.collective in _SPLITTING else 1
    return blocks * _stride(signature) <= CELL_BYTES


def _stride(signature: Signature) -> int:
    """The distance between the ranks' blocks in a cell. Packing an array needs them aligned."""
    nbytes = signature.elements * dtype_of(signature.dtype).itemsize
    return -(-nbytes // abi.PACK_BYTES) * abi.PACK_BYTES


def plan(
    device: int, device_group: DeviceGroup, call: Call, described: abi.KernelCall
) -> Callable[[int], None]:
    """Returns a function that queues the call on a stream. `described` has a one-shot plan."""
    semaphores = device_group.semaphores
    rank = device_group.geometry.rank
    size = device_group.geometry.size
    assert semaphores is not None and semaphores.cells is not None
    route, signature = described.plan, call.signature
    is_reducing = signature.collective in REDUCING
    stride = _stride(signature) if signature.collective in _SPLITTING else 0
    sources = [cell_offset(source) + rank * stride for source in range(size)]
    stream_calls: list[_StreamCall] = []

    def copy(array: abi.Array, part: abi.Part, offset: int, *, to_host: bool) -> None:
        if not part.bytes:
            return
        address, host = array.base + part.offset, semaphores.host_address + offset
        if array.axes:
            cell = semaphores.address + offset
            stream_calls.append(
                partial(arrays.copy_part, device, array, part, cell, packing=to_host)
            )
        elif to_host:
            stream_calls.append(partial(_call, cu.cuMemcpyDtoHAsync, host, address, part.bytes))
        else:
            stream_calls.extend(to_device(address, host, part.bytes))

    if is_reducing or route.targets.count:
        for target in range(size) if stride else (rank,):
            cell = cell_offset(rank) + target * stride
            copy(described.input, route.sent[target], cell, to_host=True)
    stream_calls += semaphores.post, semaphores.wait
    if not is_reducing:
        for k in range(route.sources.count):
            source = (route.sources.first + k) % size
            copy(described.output, route.received[source], sources[source], to_host=False)
    elif call.output and call.output.elements:
        result = cell_offset(size + rank)
        terms = call.output.elements, signature.dtype, signature.reduction, route.divisor
        stream_calls.append(_engine.HostReduction(semaphores.cells, result, sources, *terms).queue)
        copy(described.output, route.received[rank], result, to_host=False)
    # After this barrier no peer reads the cell, so this rank may reuse it.
    stream_calls += semaphores.post, semaphores.wait

    def enqueue(stream: int) -> None:
        for stream_call in stream_calls:
            stream_call(stream)

    return enqueue


def to_device(address: int, host: int, nbytes: int) -> list[_StreamCall]:
    if nbytes == 1 or nbytes >= _ONE_ROW_BYTES_MIN:
        return [partial(_call, cu.cuMemcpyHtoDAsync, address, host, nbytes)]
    rows = cu.CUDA_MEMCPY2D()
    rows.srcMemoryType, rows.srcHost = cu.CUmemorytype.CU_MEMORYTYPE_HOST, host
    rows.dstMemoryType, rows.dstDevice = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, address
    rows.WidthInBytes = rows.srcPitch = rows.dstPitch = nbytes // 2
    rows.Height = 2
    last_two = to_device(address + nbytes - 2, host + nbytes - 2, 2) if nbytes % 2 else []
    return [partial(_call, cu.cuMemcpy2DAsync, rows), *last_two]


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> None:
    check(function(*arguments))
