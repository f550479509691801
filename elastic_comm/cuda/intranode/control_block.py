"""Host memory through which a generation's ranks tell each other things without waiting."""

import mmap
from ctypes import Structure, c_uint8, c_uint64, sizeof

from elastic_comm.cuda.device.abi import RANKS_MAX

REGIONS_MAX = 256
CALLS_KEPT = 4096
# Up to here, copying through the host is quicker than a turn on the GPU.
CELL_BYTES = 64 << 10


class ControlBlock(Structure):
    """Each word has one writer, but for `dirty`. Pages that nobody writes take no memory."""

    _fields_ = (
        ("semaphores", c_uint8 * mmap.PAGESIZE),  # See gates.py.
        ("cells", c_uint8 * CELL_BYTES * (2 * RANKS_MAX)),  # See host_copies.py.
        # See regions.py. By reader, by owner, and by reader and owner.
        ("dirty", c_uint64 * RANKS_MAX),
        ("offered", c_uint64 * REGIONS_MAX * RANKS_MAX),
        ("mapped", c_uint64 * REGIONS_MAX * RANKS_MAX * RANKS_MAX),
        # See copy_engine.py. Both by rank.
        ("abandoned", c_uint64 * RANKS_MAX),
        ("calls", c_uint64 * CALLS_KEPT * RANKS_MAX),
    )


def cell_offset(index: int) -> int:
    """The ranks' inputs have the first cells, and their results the next."""
    return ControlBlock.cells.offset + index * CELL_BYTES


def map_control_block(descriptor: int) -> ControlBlock:
    return ControlBlock.from_buffer(mmap.mmap(descriptor, sizeof(ControlBlock)))
