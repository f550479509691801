"""The structures that the host shares with the kernels. kernels/abi.cuh explains their fields."""

from ctypes import Structure, c_int64, c_uint8, c_uint32, c_uint64, sizeof
from enum import IntEnum

RANKS_MAX = 16
LANES_MAX = 128
THREADS = 1024
SLOT_PACKS = 16384
AXES_MAX = 8
PACK_BYTES = 16


class Fault(IntEnum):
    NONE = 0
    REVOKED = 1
    MISMATCH = 2
    TIMEOUT = 3
    STALE_GRAPH = 4
    OVERLAP = 5


class Flag(Structure):
    _fields_ = (("value", c_uint64), ("_padding", c_uint8 * 120))


class Header(Structure):
    _fields_ = (
        ("call_number", c_uint64),
        ("elements", c_uint64),
        ("kind", c_uint32),
        ("root", c_uint32),
        ("counts_digest", c_uint32),
        ("barrier", c_uint32),
    )


class Control(Structure):
    _fields_ = (
        ("flags", Flag * LANES_MAX),
        ("headers", Header * 2),
        ("running", c_uint64),
        ("failed", c_uint32),
        ("blocks_done", c_uint32 * 2),
        ("_padding", c_uint8 * 44),
    )


WINDOW_BYTES = sizeof(Control) + LANES_MAX * 2 * SLOT_PACKS * PACK_BYTES


class Status(Structure):
    _fields_ = (
        ("finished", c_uint64),
        ("first_failed", c_uint64),
        ("fault", c_uint64),
        ("fault_call_number", c_uint64),
        ("fault_rank", c_uint32),
        ("awaited_rank", c_uint32),
        ("awaited_call", c_uint64),
        ("revoked", c_uint32),
    )


class Gate(Structure):
    _fields_ = (("opened", c_uint8), ("unused", c_uint8 * 2), ("released", c_uint8))


class Group(Structure):
    _fields_ = (
        ("windows", c_uint64 * RANKS_MAX),
        ("epochs", c_uint32 * RANKS_MAX),
        ("status", c_uint64),
        ("gates", c_uint64),
        ("rank", c_uint32),
        ("size", c_uint32),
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


class Plan(Structure):
    _fields_ = (
        ("header", Header),
        ("sent", Part * RANKS_MAX),
        ("received", Part * RANKS_MAX),
        ("targets", Ranks),
        ("sources", Ranks),
        ("steps", c_uint32),
        ("cell_packs", c_uint32),
        ("cell_stride", c_uint32),
        ("divisor", c_uint32),
    )


class Array(Structure):
    _fields_ = (
        ("base", c_uint64),
        ("item_bytes", c_uint32),
        ("axes", c_uint32),
        ("shape", c_uint64 * AXES_MAX),
        ("strides", c_int64 * AXES_MAX),
    )
