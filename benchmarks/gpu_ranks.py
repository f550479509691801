"""Ranks as streams of one process, and the time of their calls when graphs replay them."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gpu_peers import ROUNDS, SIZES

import elastic_comm as ec
from elastic_comm.core.gpu_probe import require_gpu

LARGEST = max(SIZES.values())


class Variant(NamedTuple):
    call: Callable  # It takes the collective's name, a rank, and that rank's input and output.
    inputs: list
    outputs: list
    together: Callable = contextlib.nullcontext  # Groups the calls of all ranks.
    connects_late: bool = False  # At its first call of a kind, which a capture cannot hold.


class Ranks:
    def __init__(self, size, has_comms=True, **settings):
        import cupy

        self.size = size
        self.devices = [cupy.cuda.Device(rank % require_gpu()) for rank in range(size)]
        self.comms = ec.init_all(self.devices, timeout=10, config=settings) if has_comms else []
        self.streams = []
        for device in self.devices:
            with device:
                self.streams.append(cupy.cuda.Stream(non_blocking=True))

    def each(self, function):
        results = []
        for rank, (device, stream) in enumerate(zip(self.devices, self.streams, strict=True)):
            with device, stream:
                results.append(function(rank))
        return results

    def synchronize(self):
        for stream in self.streams:
            stream.synchronize()
        if self.comms and (error := self.comms[0].async_error()):
            raise error

    def arrays(self, symmetric):
        """Inputs and outputs of the largest size."""
        import cupy

        def allocate(rank):
            return (self.comms[rank].empty if symmetric else cupy.empty)(LARGEST // 4, np.float32)

        return self.filled(self.each(allocate)), self.each(allocate)

    def filled(self, arrays):
        import cupy

        def fill(rank):
            arrays[rank][...] = cupy.arange(LARGEST // 4, dtype=cupy.int32) % 29 + rank

        self.each(fill)
        self.synchronize()
        return arrays

    def capture(self, call, calls, together=contextlib.nullcontext, lines_up=True):
        """Returns a function that gives the seconds of one call on the slowest rank."""
        self.each(lambda rank: self.streams[rank].begin_capture())
        for _ in range(calls):
            with together():
                self.each(call)
        graphs = self.each(lambda rank: self.streams[rank].end_capture())
        self.each(lambda rank: graphs[rank].upload())
        self.synchronize()
        return functools.partial(self._time, graphs, calls, lines_up)

    def _time(self, graphs, calls, lines_up):
        import cupy

        def replay(rank, launches=True):
            if launches:
                graphs[rank].launch()
            return self.streams[rank].record(cupy.cuda.Event())

        # The first replay lines the ranks up, and the second is timed.
        events = self.each(functools.partial(replay, launches=lines_up)), self.each(replay)
        self.synchronize()
        return max(map(cupy.cuda.get_elapsed_time, *events)) / 1e3 / calls

    def time(self, collective, variants, nbytes, calls, rounds=ROUNDS):
        """The seconds of each variant in each round. `nbytes` is the size of the larger array."""
        timers = {
            name: self._checked_timer(collective, name, variant, nbytes // 4, calls)
            for name, variant in variants.items()
        }
        times = [[timer() for timer in timers.values()] for _ in range(rounds)]
        return dict(zip(timers, zip(*times, strict=True), strict=True))

    def _checked_timer(self, collective, name, variant, elements, calls):
        block = elements // self.size
        inputs = [x[: block if collective == "all_gather" else elements] for x in variant.inputs]
        length = block if collective == "reduce_scatter" else elements
        outputs = [out[:length] for out in variant.outputs]

        def call(rank):
            variant.call(collective, rank, inputs[rank], outputs[rank])

        if variant.connects_late:
            with variant.together():
                self.each(call)
            self.synchronize()
        # A single call is so long that it does not matter how far apart the ranks start.
        timer = self.capture(call, calls, variant.together, lines_up=calls > 1)
        self.each(lambda rank: outputs[rank].fill(-1))
        self.synchronize()
        timer()
        for rank in range(1 if collective == "reduce" else self.size):
            with self.devices[rank]:
                expected = self._expected(collective, rank, inputs[rank] - rank, block)
                assert (outputs[rank] == expected).all(), f"{collective} of {name} is wrong"
        return timer

    def _expected(self, collective, rank, ramp, block):
        """Each rank's input is `ramp` plus its rank. The root is rank 0."""
        import cupy

        if collective in ("reduce_scatter", "all_to_all"):
            ramp = ramp[rank * block :][:block]
        if collective in ("all_gather", "all_to_all"):
            return (ramp + cupy.arange(self.size, dtype=np.float32)[:, None]).ravel()
        return ramp if collective == "broadcast" else ramp * self.size + sum(range(self.size))

    def our_variant(self, arrays):
        def call(collective, rank, x, out):
            getattr(self.comms[rank], collective)(x, out=out)

        return Variant(call, *arrays)

    def nccl_variant(self, nccl, inputs, outputs):
        def call(collective, rank, x, out):
            nccl.call(collective, rank, x, out, self.streams[rank])

        return Variant(call, inputs, outputs, nccl.group, connects_late=True)
