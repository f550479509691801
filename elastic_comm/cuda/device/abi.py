"""The structures that the host shares with the kernels. kernels/abi.cuh explains their fields."""

from ctypes import Structure, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, sizeof
from enum import IntEnum

RANKS_MAX = 16
LANES_MAX = 128
THREADS = 512
SLOT_PACKS = 16384
LANE_PACKETS = 1024
PACKETS_IN_FLIGHT = 8
ROUND_RANKS_MAX = 8
AXES_MAX = 8
BATCH_MAX = 16
CHANNELS = 1024
DURATIONS_KEPT = 256
PACK_BYTES = 16
WORD_BYTES = 8
ALL_STEPS = (1 << 32) - 1
NOTHING_TO_STAGE = 1


class Fault(IntEnum):
    NONE = 0
    REVOKED = 1
    MISMATCH = 2
    TIMEOUT = 3
    STALE_GRAPH = 4
    OVERLAP = 5
    STALE_WINDOW = 6


class LaneState(Structure):
    _fields_ = (
        ("flag", c_uint64),
        ("calls", c_uint64),
        ("running", c_uint64),
        ("_padding", c_uint8 * 104),
    )


class Control(Structure):
    _fields_ = (
        ("lanes", LaneState * LANES_MAX),
        ("started", c_int64),
        ("failed", c_uint32),
        ("blocks_done", c_uint32),
        ("first_epoch", c_uint32),
        ("_padding", c_uint8 * 108),
    )


_HELLO_PACKETS = 4
_LANE_PACKS = 2 * (RANKS_MAX * _HELLO_PACKETS + LANE_PACKETS + SLOT_PACKS)
SCRATCH_BYTES = sizeof(Control) + LANES_MAX * _LANE_PACKS * PACK_BYTES
SIGNALS_BYTES = 4 * CHANNELS * RANKS_MAX * sizeof(c_uint32)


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
        ("durations", c_int64 * DURATIONS_KEPT),
    )


class Gate(Structure):
    _fields_ = (("opened", c_uint32), ("released", c_uint32))


class Group(Structure):
    _fields_ = (
        ("rank", c_uint32),
        ("size", c_uint32),
        ("peers", c_uint32),
        ("epoch", c_uint32),
        ("own", c_uint64),
        ("status", c_uint64),
        ("gates", c_uint64),
        ("scratches", c_uint64 * RANKS_MAX),
        ("epochs", c_uint32 * RANKS_MAX),
        ("before", c_uint8 * RANKS_MAX),
    )


class Launch(Structure):
    _fields_ = (
        ("call_number", c_uint64),
        ("serial", c_uint64),
        ("ticket", c_uint64),
        ("timeout_nanoseconds", c_int64),
        ("first_step", c_uint32),
        ("end_step", c_uint32),
        ("gate_bits", c_uint32),
    )


class Part(Structure):
    _fields_ = (("offset", c_uint64), ("bytes", c_uint64))


class Ranks(Structure):
    _fields_ = (("first", c_uint32), ("count", c_uint32))


class Tiling(Structure):
    _fields_ = (("steps", c_uint32), ("cell_packs", c_uint32))


class Plan(Structure):
    _fields_ = (
        ("digest", c_uint64),
        ("targets", Ranks),
        ("sources", Ranks),
        ("staged", Tiling),
        ("direct", Tiling),
        ("cell_stride", c_uint32),
        ("divisor", c_uint16),
        ("is_paced", c_uint16),
        ("lanes", c_uint16),
        ("hops", c_uint16),
        ("pairwise", c_uint16),
        ("is_long", c_uint16),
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


class Call(Structure):
    _fields_ = (("input", Array), ("output", Array), ("plan", Plan))


class DenseCall(Structure):
    _fields_ = (
        ("input", c_uint64),
        ("output", c_uint64),
        ("digest", c_uint64),
        ("words", c_uint32),
        ("divisor", c_uint32),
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
    _fields_ = (("count", c_uint64), ("calls", Call * BATCH_MAX))


class Loans(Structure):
    _fields_ = (("input", c_uint64 * RANKS_MAX), ("output", c_uint64 * RANKS_MAX))


class WindowHandle(Structure):
    _fields_ = (
        ("rank", c_uint32),
        ("size", c_uint32),
        ("epoch", c_uint64),
        ("call_number", c_uint64),
        ("timeout_nanoseconds", c_int64),
        ("control", c_uint64),
        ("status", c_uint64),
        ("arrays", c_uint64 * RANKS_MAX),
        ("signals", c_uint64 * RANKS_MAX),
    )
