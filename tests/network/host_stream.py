"""Stands in for a GPU in internode calls, with the real schedules and all of the real engine.

The engine queues the GPU's half through a driver that does each operation at once, on host memory.
That is the strictest order that streams could have. tests/gpu/test_gpu_hosts.py has the real thing.
"""

import contextlib
import ctypes
import mmap
import os
import time
import uuid
from ctypes import c_int, c_uint8, c_uint16, c_uint32, c_uint64

import numpy as np
from support.workers import WAIT_SECONDS, until

from elastic_comm.api.collectives import Child
from elastic_comm.backend.base import decline
from elastic_comm.core import _engine
from elastic_comm.core.arrays import as_numpy
from elastic_comm.core.calls import Reduction, dtype_of
from elastic_comm.cuda.internode.group_state import agree
from elastic_comm.cuda.internode.schedule import RESIDENT_BLOCKS_MAX, STEPS_MAX
from elastic_comm.cuda.internode.sizes import Capacity

PROCESS = ctypes.CDLL(None)
GATE_BYTES, DONE_OFFSET = 64, STEPS_MAX * 64


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


# As in kernels/pipeline.cu.
Step = structure(end_round=c_uint32, first=c_uint8, end=c_uint8, block=c_uint8, blocks=c_uint8)
Move = structure(extent=c_uint64 * 3, divisor=c_uint32, rows=c_uint16, first=c_uint8, end=c_uint8)
Operand = structure(at=c_uint64 * 3, count=c_uint32, depth=c_uint16, shift=c_uint16)
Program = structure(
    counters=c_uint64,
    patience=c_uint64,
    first_round=c_uint32,
    is_resident=c_uint32,
    steps=Step * STEPS_MAX,
    moves=Move * 32,
    operands=Operand * 72,
)


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def load(address):
    """The thread sanitizer sees order only in its own atomics."""
    if not (atomic := getattr(PROCESS, "__tsan_atomic64_load", None)):
        return c_uint64.from_address(address).value
    atomic.restype = c_uint64
    return atomic(c_uint64(address), 2)


def store(address, word):
    if atomic := getattr(PROCESS, f"__tsan_atomic{8 * ctypes.sizeof(word)}_store", None):
        atomic(c_uint64(address), word, 3)
    else:
        type(word).from_address(address).value = word.value


class Driver:
    """`on_round` is called before the GPU says that a step has done that many rounds."""

    def __init__(self):
        self.signature, self.problem, self._functions = None, None, []
        self.on_round, self.counters = lambda step, rounds: None, 0
        self.launches = self.copies = 0
        _engine.use_cuda_driver(self._find, self._fail)

    def _find(self, name):
        method = getattr(self, name, self._does_nothing)

        def call(*arguments):
            try:
                method(*arguments)
            except BaseException as problem:
                self.problem = problem
                return 1
            return 0

        kind = ctypes.CFUNCTYPE(c_int, *[c_uint64] * (method.__code__.co_argcount - 1))
        self._functions.append(kind(call))
        return ctypes.cast(self._functions[-1], ctypes.c_void_p).value

    def _fail(self, status):
        raise self.problem

    def _does_nothing(self):
        pass

    def cuStreamWaitValue64(self, stream, address, value):
        deadline = time.monotonic() + 3 * WAIT_SECONDS
        while load(address) < value:
            assert time.monotonic() < deadline, "the engine never let the stream go"
            time.sleep(1e-4)

    def cuStreamWriteValue32(self, stream, address, value):
        step = (address - self.counters - DONE_OFFSET) // (4 * RESIDENT_BLOCKS_MAX)
        if step < STEPS_MAX:
            self.on_round(step, c_uint32(value).value)
        store(address, c_uint32(value))

    def cuStreamWriteValue64(self, stream, address, value):
        store(address, c_uint64(value))

    def cuMemcpyAsync(self, target, source, nbytes):
        self.copies += 1
        ctypes.memmove(target, source, nbytes)

    def cuLaunchKernelEx(self, config, function, parameters):
        self.launches += 1
        program = Program.from_address(c_uint64.from_address(parameters + 8).value)
        if not program.is_resident:
            return self._run_round(program, program.steps[0], program.first_round)
        done = {index: 0 for index, step in enumerate(program.steps) if step.blocks}
        while done:
            time.sleep(1e-4)
            for index in reversed(list(done)):
                step, gate = program.steps[index], load(program.counters + index * GATE_BYTES)
                if gate >> 32:
                    return
                if gate > done[index]:
                    self._run_round(program, step, done[index])
                    done[index] += 1
                    first = program.counters + DONE_OFFSET + index * 4 * RESIDENT_BLOCKS_MAX
                    for block in range(step.blocks):
                        self.cuStreamWriteValue32(0, first + 4 * block, done[index])
                if done[index] == step.end_round:
                    del done[index]

    def _run_round(self, program, step, number):
        def addresses(operand, count):
            start, stride, pitch = operand.at
            start += (number % operand.depth if operand.depth else number) * stride
            return [start + index * pitch for index in range(count)]

        for move in program.moves[step.first : step.end]:
            left, stride, piece = move.extent
            nbytes = min(max(left - number * stride, 0), piece)
            target, *sources = program.operands[move.first : move.end]
            if move.divisor:
                summands = [(at, s.shift) for s in sources for at in addresses(s, s.count)]
                self._sum(addresses(target, 1)[0], summands, nbytes, move.divisor)
                continue
            for ends in zip(*(addresses(e, move.rows) for e in (target, *sources)), strict=True):
                ctypes.memmove(*ends, nbytes)

    def _sum(self, target, summands, nbytes, divisor):
        signature, (sources, shifts) = self.signature, zip(*summands, strict=True)
        elements, dtype = nbytes // dtype_of(signature.dtype).itemsize, signature.dtype
        if not signature.is_narrow_average:
            reduction = signature.reduction % Reduction.AVG
            return _engine.reduce(target, sources, elements, dtype, reduction, divisor)

        def array(address):
            return np.frombuffer((c_uint8 * nbytes).from_address(address), dtype_of(dtype))

        with np.errstate(all="ignore"):
            wide = (array(at).astype(float) * 2**s for at, s in zip(sources, shifts, strict=True))
            array(target)[:] = sum(wide) / divisor


class PretendedGpuMemory:
    """Two mappings of one file. After `hide`, the processor faults on the one that devices know."""

    def __init__(self, nbytes):
        self.file, self.nbytes = os.memfd_create("pretended-gpu"), nbytes
        os.ftruncate(self.file, nbytes)
        self._shown, self.own = mmap.mmap(self.file, nbytes), mmap.mmap(self.file, nbytes)
        self.address, self.own_address = address_of(self._shown), address_of(self.own)

    def hide(self):
        span = ctypes.c_void_p(self.address), ctypes.c_size_t(self.nbytes)
        assert PROCESS.mprotect(*span, 0) == 0

    def export(self):
        return os.dup(self.file)

    def read(self, offset, nbytes):
        return self.own[offset : offset + nbytes]


class HostStream:
    """Takes the place of a dispatcher. `comm` makes the calls."""

    multiprocessors = 132

    def __init__(self, comm, nbytes):
        """`nbytes` is the size of each of its two areas."""
        self.driver, self.capacity, self.gpu = (
            Driver(),
            Capacity(nbytes, nbytes),
            uuid.uuid4().bytes,
        )
        self.pinned, self.work, self._mapped = (
            PretendedGpuMemory(nbytes),
            PretendedGpuMemory(nbytes),
            [],
        )
        self._gpudirect = comm._usable_group().services.gpudirect
        self._pinned = self._gpudirect.register_pinned(self.pinned.address, nbytes)
        self.is_refused = self._gpudirect.is_refused(self._pinned)
        self._pinned.note_file(self.pinned.file)
        self._direct = self.on_device = None
        self.move_to(comm)

    def use_gpudirect(self, memory=None):
        """Whether the probe has taken the memory."""
        self.on_device = memory or PretendedGpuMemory(self.capacity.network)
        if direct := self._gpudirect.probe(self.on_device):
            self.on_device.hide()
        self._direct = direct
        return direct is not None

    def move_to(self, comm):
        self._group, self._state = comm._usable_group(), None
        self._counters = _engine.Counters(self._group.services.engine, 0)
        self.comm = Child(self, self._group)

    def offer(self, group, on_gpu):
        group.services.offer("work", self.work.export())

    def map(self, group, rank, gpu, nbytes, on_gpu):
        if rank == group.rank:
            return self.work.address
        with contextlib.closing(os.fdopen(group.fetch(rank, "work"))) as file:
            self._mapped.append(np.memmap(file, mode="r"))
        return self._mapped[-1].ctypes.data

    def fast_path(self, group):
        return decline, decline

    def run(self, group, call, timeout):
        self._state = self._state or agree(group, call.signature, self)
        prepared, is_direct = self._state.prepare(call, self._direct is not None, False)
        registered, network = (
            (self._direct, self.on_device) if is_direct else (self._pinned, self.pinned)
        )
        source, target = (view and as_numpy(view) for view in (call.input, call.output))
        packed = [
            each if each is None else np.require(each, None, "C") for each in (source, target)
        ]
        if call.input is call.output:
            packed[1] = packed[0]
        bases = [0 if each is None else each.ctypes.data for each in packed]
        counters, driver, timeout = self._counters, self.driver, timeout or 2 * WAIT_SECONDS
        driver.signature, driver.counters = call.signature, counters.address
        self.proxy_call = proxy_call = counters.submit(
            prepared.native, registered, call.signature, False, timeout
        )
        bases += [network.own_address, *self._state.work_areas]
        streams = [0] * STEPS_MAX
        prepared.native.queue(
            bases, counters.address, 0, 0, streams, streams, proxy_call.token, 1, timeout
        )
        until(lambda: proxy_call.wait(1), "the engine")
        if proxy_call.failed:
            raise group.error(call.signature)
        if packed[1] is not target:
            target[...] = packed[1]
        return call.result
