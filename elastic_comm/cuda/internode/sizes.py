"""The sizes that bound a round between hosts. The forecast reads them too, so this needs no GPU."""

from typing import NamedTuple


class Capacity(NamedTuple):
    """The bytes of a rank's two kinds of buffers."""

    network: int  # Outboxes and inboxes, in pinned memory and with GPUDirect on the GPU as well.
    work: int  # On the GPU. The rank's neighbours map it.


CAPACITY = Capacity(network=64 << 20, work=128 << 20)
# A round has a piece for each rank, so beyond this many a larger work area keeps the puts large.
SMALL_JOB_RANKS_MAX, LARGE_JOB_FACTOR = 64, 2
TEAM_MAX = 8  # How many hosts exchange the cells of a sum among themselves.
# The first and last rounds overlap with nothing, so a message is cut even if it fits its buffers.
ROUNDS_WANTED, PIECE_BYTES_MIN = 8, 1 << 20
# Up to here, sending a rank's whole share to all its peers costs less than a second exchange does.
ONE_SHOT_BYTES_MAX = 512 << 10
# Below this, a kernel reaches pinned memory sooner than a copy engine does.
COPY_ENGINE_BYTES_MIN = 256 << 10


def capacity_for(ranks: int) -> Capacity:
    factor = LARGE_JOB_FACTOR if ranks > SMALL_JOB_RANKS_MAX else 1
    return CAPACITY._replace(work=factor * CAPACITY.work)


def is_small(share_bytes: int, peers: int) -> bool:
    return share_bytes * peers <= ONE_SHOT_BYTES_MAX
