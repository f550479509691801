"""A window's structures. kernels/window_abi.cuh explains their fields."""

from ctypes import Structure, c_int64, c_uint8, c_uint32, c_uint64, sizeof

from elastic_comm.cuda.device.abi import RANKS_MAX

SIGNAL_CHANNELS = 1024
WINDOW_REQUESTS = 64
AWAITS_SIGNAL = 1 << 63  # As in kernels/window.cuh.


def counts_bytes(size: int) -> int:
    """Of `arrived`, and of `taken`. It is a whole number of pages."""
    return 2 * SIGNAL_CHANNELS * size * sizeof(c_uint32)


class WindowRequest(Structure):
    _fields_ = (
        ("offset", c_uint64),
        ("rank", c_uint32),
        ("bytes", c_uint32),
        ("ticket", c_uint64),
        ("_padding", c_uint8 * 40),
    )


class WindowQueue(Structure):
    _fields_ = (
        ("finished", c_uint64),
        ("_padding", c_uint8 * 56),
        ("requests", WindowRequest * WINDOW_REQUESTS),
    )


class WindowTickets(Structure):
    _fields_ = (("taken", c_uint64), ("finished", c_uint64))


class WindowHandle(Structure):
    _fields_ = (
        ("rank", c_uint32),
        ("size", c_uint32),
        ("epoch", c_uint64),
        ("call_number", c_uint64),
        ("timeout_nanoseconds", c_int64),
        ("rank_state", c_uint64),
        ("status", c_uint64),
        ("bytes", c_uint64),
        ("arrived", c_uint64),
        ("taken", c_uint64),
        ("arrays", c_uint64 * RANKS_MAX),
        ("signals", c_uint64 * RANKS_MAX),
        ("queue", c_uint64),
        ("slots", c_uint64),
        ("slot_bytes", c_uint64),
        ("tickets", c_uint64),
        ("mapped", c_uint64),
    )
