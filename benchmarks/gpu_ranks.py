"""Ranks as streams of one process, and the time of their calls when graphs replay them."""

import contextlib
import functools

import numpy as np
from gpu_peers import ROUNDS, SIZES

import elastic_comm as ec
from elastic_comm.core.gpu_probe import require_gpu

LARGEST = max(SIZES.values())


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

    def capture(self, call, calls, together=contextlib.nullcontext):
        """Returns a function that gives the seconds of one call on the slowest rank."""
        self.each(lambda rank: self.streams[rank].begin_capture())
        for _ in range(calls):
            with together():
                self.each(call)
        graphs = self.each(lambda rank: self.streams[rank].end_capture())
        self.each(lambda rank: graphs[rank].upload())
        self.synchronize()
        return functools.partial(self._time, graphs, calls)

    def _time(self, graphs, calls):
        import cupy

        def replay(rank):
            graphs[rank].launch()
            return self.streams[rank].record(cupy.cuda.Event())

        # The first replay lines the ranks up, and the second is timed.
        events = [self.each(replay) for _ in range(2)]
        self.synchronize()
        return max(map(cupy.cuda.get_elapsed_time, *events)) / 1e3 / calls

    def time_all_reduces(self, variants, nbytes):
        """A variant is a call, its inputs and outputs, and what groups calls. They alternate."""
        elements, timers = nbytes // 4, {}
        for name, (all_reduce, inputs, outputs, together) in variants.items():

            def call(rank, all_reduce=all_reduce, inputs=inputs, outputs=outputs):
                all_reduce(rank, inputs[rank][:elements], outputs[rank][:elements])

            timers[name] = self.capture(call, 5 if nbytes > 16 << 20 else 100, together)
            self.each(lambda rank, outputs=outputs: outputs[rank][:elements].fill(-1))
            self.synchronize()
            timers[name]()
            for rank in range(self.size):
                with self.devices[rank]:
                    expected = (inputs[rank][:elements] - rank) * self.size + sum(range(self.size))
                    assert (outputs[rank][:elements] == expected).all(), f"{name} is wrong"
        rounds = [[timer() for timer in timers.values()] for _ in range(ROUNDS)]
        return dict(zip(timers, zip(*rounds, strict=True), strict=True))

    def our_variant(self, arrays):
        return (
            lambda rank, x, out: self.comms[rank].all_reduce(x, out=out),
            *arrays,
            contextlib.nullcontext,
        )

    def nccl_variant(self, nccl, inputs, outputs):
        def all_reduce(rank, x, out):
            nccl.all_reduce(rank, x, out, self.streams[rank])

        # It connects at the first call of each size, which a capture cannot hold.
        for nbytes in SIZES.values():
            with nccl.group():
                self.each(lambda r, n=nbytes // 4: all_reduce(r, inputs[r][:n], outputs[r][:n]))
            self.synchronize()
        return all_reduce, inputs, outputs, nccl.group
