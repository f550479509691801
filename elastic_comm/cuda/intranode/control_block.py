"""Shared host memory through which a generation's ranks inform each other without waiting."""

import mmap
from ctypes import Structure, c_uint8, c_uint64, sizeof

from elastic_comm.cuda.device.abi import RANKS_MAX

REGIONS_MAX = 256
CALLS_KEPT = 4096
# Up to this size, copying through the host is faster than waiting for a time slice on the GPU.
CELL_BYTES = 64 << 10


class ControlBlock(Structure):
    """Each word has one writer, except for `dirty`. Pages that nobody writes take no memory."""

    _fields_ = (
        ("semaphores", c_uint8 * mmap.PAGESIZE),  # See semaphores.py.
        ("cells", c_uint8 * CELL_BYTES * (2 * RANKS_MAX)),  # See host_copies.py.
        # See symmetric_memory.py. These are indexed by reader, by owner, and by reader and owner.
        ("dirty", c_uint64 * RANKS_MAX),
        ("offered", c_uint64 * REGIONS_MAX * RANKS_MAX),
        ("mapped", c_uint64 * REGIONS_MAX * RANKS_MAX * RANKS_MAX),
        # See copy_engine.py. Both are indexed by rank.
        ("abandoned", c_uint64 * RANKS_MAX),
        ("calls", c_uint64 * CALLS_KEPT * RANKS_MAX),
    )


def cell_offset(index: int) -> int:
    """The ranks' inputs have the first cells, and their results the next."""
    return ControlBlock.cells.offset + index * CELL_BYTES


def map_control_block(descriptor: int) -> ControlBlock:
    return ControlBlock.from_buffer(mmap.mmap(descriptor, sizeof(ControlBlock)))
