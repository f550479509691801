"""Stands in for a GPU's stream in internode calls, with the real schedules and the real engine.

The calling thread runs the stream ops at once, on host memory. The host's collectives stand in for
the kernels. tests/gpu/test_gpu_hosts.py has the real thing.
"""

import ctypes
import mmap
import os
import time

import numpy as np
from support.workers import WAIT_SECONDS, until

from elastic_comm.api.collectives import Child
from elastic_comm.backend.base import decline
from elastic_comm.core import _engine
from elastic_comm.core.arrays import as_numpy
from elastic_comm.cuda.internode.group_state import BufferSizes, agree
from elastic_comm.cuda.internode.schedules import PlanKey
from elastic_comm.cuda.internode.stream_ops import (
    DEPTH,
    Area,
    AwaitRound,
    BeginRound,
    Copy,
    PostRound,
)

READY_OFFSET, DONE_OFFSET, FIRST_OFFSET = 0, 128, 4096
PROCESS = ctypes.CDLL(None)


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Word:
    """A counter that the engine shares. The thread sanitizer sees order only in its own atomics."""

    ACQUIRE, RELEASE = 2, 3
    atomic_load = getattr(PROCESS, "__tsan_atomic64_load", None)
    atomic_store = getattr(PROCESS, "__tsan_atomic64_store", None)

    def __init__(self, address=None):
        self._word = ctypes.c_uint64.from_address(address) if address else ctypes.c_uint64()
        self.address = ctypes.addressof(self._word)

    def load(self):
        if not self.atomic_load:
            return self._word.value
        self.atomic_load.restype = ctypes.c_uint64
        return self.atomic_load(ctypes.byref(self._word), self.ACQUIRE)

    def store(self, value):
        if self.atomic_store:
            self.atomic_store(ctypes.byref(self._word), ctypes.c_uint64(value), self.RELEASE)
        else:
            self._word.value = value


class PretendedGpuMemory:
    """Two mappings of one file. After `hide`, the processor faults on the one that devices know."""

    def __init__(self, nbytes):
        self._file, self.nbytes = os.memfd_create("pretended-gpu"), nbytes
        os.ftruncate(self._file, nbytes)
        self._shown, self._own = mmap.mmap(self._file, nbytes), mmap.mmap(self._file, nbytes)
        self.address, self.own_address = address_of(self._shown), address_of(self._own)

    def hide(self):
        span = ctypes.c_void_p(self.address), ctypes.c_size_t(self.nbytes)
        assert PROCESS.mprotect(*span, 0) == 0

    def export(self):
        return os.dup(self._file)

    def write(self, offset, data):
        self._own[offset : offset + len(data)] = data


class HostStream:
    """Takes the place of a dispatcher. `comm` makes the calls."""

    def __init__(self, comm, staging_bytes):
        self._staging_bytes, self._group = staging_bytes, comm._usable_group()
        self._buffers = _engine.StagingBuffers(self._group.services.engine, DEPTH, staging_bytes)
        self._ready = Word(self._buffers.address + READY_OFFSET)
        self._done = Word(self._buffers.address + DONE_OFFSET)
        self._work, self._spill = np.zeros((2, 2 * staging_bytes), np.uint8)
        self._state, self._on_device = None, 0
        self.fault, self.on_op = Word(), lambda op: None
        self.comm = Child(self, self._group)

    def use_gpudirect(self, memory=None):
        """Whether the probe has taken the memory."""
        self._memory = memory = memory or PretendedGpuMemory(DEPTH * self._staging_bytes)
        if region := self._group.services.gpudirect.probe(memory):
            memory.hide()
            self._buffers.add_device_send_buffers(region)
            self._on_device = memory.own_address
        return region is not None

    def move_to(self, comm):
        self._group, self._state = comm._usable_group(), None
        self.comm = Child(self, self._group)

    def fast_path(self, group):
        return decline, decline

    def run(self, group, call, timeout):
        if self._state is None:
            buffer_sizes = BufferSizes(self._staging_bytes, self._work.nbytes, self._spill.nbytes)
            self._state = agree(group, call.signature, buffer_sizes, lambda domain_group: True)
        schedule, rounds = self._state.prepare(PlanKey.of(call), bool(self._on_device))
        ticket, fault = self._ready.load() + 1, self.fault.address
        proxy_call = self._buffers.submit(
            rounds, call.signature, ticket, fault, False, timeout or 30
        )
        source, target = (view and as_numpy(view) for view in (call.input, call.output))
        packed = [
            view if view is None else np.require(view, None, "C") for view in (source, target)
        ]
        self._run_ops(schedule, call, ticket, *packed)
        until(lambda: proxy_call.wait(1), "the engine")
        if proxy_call.failed:
            raise group.error(call.signature)
        if packed[1] is not target and not (call.input is call.output and self._is_root(call)):
            target[...] = packed[1]
        return call.result

    def _is_root(self, call):
        return str(call.signature).startswith("broadcast") and call.signature.root == self.comm.rank

    def _run_ops(self, schedule, call, ticket, source, target):
        arrays = {Area.INPUT: source, Area.OUTPUT: target, Area.WORK: self._work}
        arrays[Area.SPILL] = self._spill
        starts = {area: array.ctypes.data for area, array in arrays.items() if array is not None}
        sizes = dict.fromkeys(Area, self._staging_bytes)
        sizes |= {area: array.nbytes for area, array in arrays.items() if array is not None}

        def address(at, nbytes=0):
            assert at.offset + nbytes <= sizes[at.area], f"{at} is out of bounds"
            return starts[at.area] + at.offset

        for op in schedule.ops:
            self.on_op(op)
            offset = getattr(op, "round", 0) % DEPTH * self._staging_bytes
            send_buffer = self._buffers.address + FIRST_OFFSET + offset
            if isinstance(op, Copy):
                for row in range(op.rows):
                    start = address(op.source.plus(row * op.source_pitch), op.nbytes)
                    end = address(op.target.plus(row * op.target_pitch), op.nbytes)
                    ctypes.memmove(end, start, op.nbytes)
            elif isinstance(op, BeginRound):
                starts |= {Area.SEND: send_buffer, Area.DEVICE_SEND: self._on_device + offset}
            elif isinstance(op, PostRound):
                self._ready.store(ticket + op.round)
            elif isinstance(op, AwaitRound):
                self._await_engine(ticket + op.round)
                starts[Area.RECV] = send_buffer + DEPTH * self._staging_bytes * (
                    not schedule.proxy_op.in_place
                )
            elif not self._group.generation.native.stopped:
                domain_group = self._state.domain_group
                domain_group.executor.run(op.as_call(call, domain_group.rank, address), None)

    def _await_engine(self, ticket):
        deadline = time.monotonic() + WAIT_SECONDS
        while self._done.load() < ticket:
            assert time.monotonic() < deadline, "the engine never let the stream go"
            time.sleep(1e-4)
