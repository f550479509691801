"""The structures that the host shares with the kernels. kernels/abi.cuh explains their fields."""

from ctypes import Structure, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, sizeof
from enum import IntEnum

RANKS_MAX = 16
CHANNELS_MAX = 128
THREADS = 512
SLOT_PACKS = 16384
LL_CHANNELS_MAX = 120
LINES_IN_FLIGHT = 8
ROUND_RANKS_MAX = 8
BULK_PACKS = 768
AXES_MAX = 8
BATCH_MAX = 16
DURATIONS_KEPT = 256
PACK_BYTES = 16
WORD_BYTES = 8
BULK_SHARED_BYTES = THREADS // 32 * BULK_PACKS * PACK_BYTES
ALL_PHASES = (1 << 32) - 1
NOTHING_TO_STAGE = 1


class Fault(IntEnum):
    NONE = 0
    REVOKED = 1
    MISMATCH = 2
    TIMEOUT = 3
    STALE_GRAPH = 4
    OVERLAP = 5
    STALE_WINDOW = 6
    WINDOW_TIMEOUT = 7
    WINDOW_RANK = 8
    WINDOW_CHANNEL = 9
    WINDOW_BOUNDS = 10


class ChannelState(Structure):
    _fields_ = (
        ("flag", c_uint64),
        ("calls", c_uint64),
        ("running", c_uint64),
        ("_padding", c_uint8 * 104),
    )


class RankState(Structure):
    _fields_ = (
        ("channels", ChannelState * CHANNELS_MAX),
        ("started", c_int64),
        ("failed", c_uint32),
        ("blocks_done", c_uint32),
        ("first_epoch", c_uint32),
        ("_padding", c_uint8 * 108),
    )


class Progress(Structure):
    _fields_ = (
        ("flag", c_uint64),
        ("ended", c_uint64),
        ("first_epoch", c_uint32),
        ("_padding", c_uint8 * 108),
    )


def inbox_bytes(channels: int) -> int:
    """An inbox may end after the LL lines of the channels that are used."""
    header_lines = 4
    lines = 2 * (CHANNELS_MAX * header_lines + channels * THREADS)
    return CHANNELS_MAX * sizeof(Progress) + lines * PACK_BYTES


def staging_bytes(channels: int) -> int:
    """Likewise after the slots."""
    return inbox_bytes(LL_CHANNELS_MAX) + channels * 2 * SLOT_PACKS * PACK_BYTES


STAGING_OFFSET = sizeof(RankState)
SCRATCH_BYTES = STAGING_OFFSET + staging_bytes(CHANNELS_MAX)


class Status(Structure):
    _fields_ = (
        ("finished", c_uint64),
        ("first_failed", c_uint64),
        ("fault", c_uint64),
        ("fault_call_number", c_uint64),
        ("fault_rank", c_uint32),
        ("awaited_rank", c_uint32),
        ("awaited_call", c_uint64),
        ("revoked", c_uint64),
        ("halts", c_uint64),
        ("has_halted", c_uint64),
        ("durations", c_int64 * DURATIONS_KEPT),
    )


class StreamSemaphore(Structure):
    _fields_ = (("posted", c_uint32), ("released", c_uint32))


class GroupParams(Structure):
    _fields_ = (
        ("rank", c_uint32),
        ("size", c_uint32),
        ("peers", c_uint32),
        ("epoch", c_uint32),
        ("own", c_uint64),
        ("status", c_uint64),
        ("semaphores", c_uint64),
        ("before", c_uint8 * RANKS_MAX),
        ("shares_lines", c_uint32),
        ("epochs", c_uint32 * RANKS_MAX),
        ("stagings", c_uint64 * RANKS_MAX),
        ("inboxes", c_uint64 * RANKS_MAX),
        ("outboxes", c_uint64 * RANKS_MAX),
    )


class Launch(Structure):
    _fields_ = (
        ("call_number", c_uint64),
        ("serial", c_uint64),
        ("ticket", c_uint64),
        ("timeout_nanoseconds", c_int64),
        ("first_phase", c_uint32),
        ("end_phase", c_uint32),
        ("semaphore_bits", c_uint32),
    )


class Part(Structure):
    _fields_ = (("offset", c_uint64), ("bytes", c_uint64))


class Ranks(Structure):
    _fields_ = (("first", c_uint32), ("count", c_uint32))


class Tiling(Structure):
    _fields_ = (("phases", c_uint32), ("cell_packs", c_uint32))


class KernelPlan(Structure):
    _fields_ = (
        ("digest", c_uint64),
        ("targets", Ranks),
        ("sources", Ranks),
        ("staged", Tiling),
        ("direct", Tiling),
        ("cell_stride", c_uint32),
        ("divisor", c_uint16),
        ("is_paced", c_uint16),
        ("channels", c_uint16),
        ("hops", c_uint16),
        ("pairwise", c_uint16),
        ("is_long", c_uint16),
        ("root", c_uint16),
        ("sent", Part * RANKS_MAX),
        ("received", Part * RANKS_MAX),
    )


class Array(Structure):
    _fields_ = (
        ("base", c_uint64),
        ("item_bytes", c_uint32),
        ("axes", c_uint32),
        ("shape", c_uint64 * AXES_MAX),
        ("strides", c_int64 * AXES_MAX),
    )


class KernelCall(Structure):
    _fields_ = (("input", Array), ("output", Array), ("plan", KernelPlan))


class DenseCall(Structure):
    _fields_ = (
        ("input", c_uint64),
        ("output", c_uint64),
        ("digest", c_uint64),
        ("words", c_uint32),
        ("divisor", c_uint32),
        ("input_stride", c_uint32),
        ("output_stride", c_uint32),
        ("targets", c_uint32),
        ("sources", c_uint32),
    )


class RoundCall(Structure):
    _fields_ = (
        ("input", c_uint64),
        ("output", c_uint64),
        ("digest", c_uint64),
        ("packs", c_uint32),
        ("share_packs", c_uint32),
        ("cell_packs", c_uint32),
        ("divisor", c_uint32),
    )


class Batch(Structure):
    _fields_ = (("count", c_uint64), ("calls", KernelCall * BATCH_MAX))


class ZeroCopyBuffers(Structure):
    _fields_ = (("input", c_uint64 * RANKS_MAX), ("output", c_uint64 * RANKS_MAX))
