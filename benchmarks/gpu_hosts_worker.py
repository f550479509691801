"""What each process of gpu_hosts.py times and checks."""

import functools
import statistics
import time
from typing import NamedTuple

MATRIX_ROWS = 8192


def gpu_of(rank):
    import cupy

    return rank % cupy.cuda.runtime.getDeviceCount()


class Order(NamedTuple):
    collective: str
    nbytes: int  # Of the output.
    calls: int = 1
    products: int = 0  # How many matrix products the first rank runs meanwhile.
    side: str = ""


class Timing(NamedTuple):
    seconds: float  # Of each call, where the stream is awaited only after the last.
    cores: float  # For each rank.
    product_seconds: float


class Ranks:
    """Those of one process."""

    def __init__(self, ranks, size):
        import cupy
        import numpy as np

        self._ranks, self._size, self.streams = list(ranks), size, []
        self._ramp = np.arange(1 << 16, dtype=np.float32) % 1021
        for rank in ranks:
            cupy.cuda.Device(gpu_of(rank)).use()
            self.streams.append(cupy.cuda.Stream(non_blocking=True))
        self._arrays = functools.cache(self._new_arrays)

    def _new_arrays(self, nbytes):
        import cupy

        def on_gpu(rank):
            with cupy.cuda.Device(gpu_of(rank)):
                x = cupy.empty(nbytes // 4, cupy.float32)
                x[: self._ramp.size].set(self._ramp[: x.size] + rank)
                for done in (self._ramp.size << doublings for doublings in range(32)):
                    if done < x.size:
                        x[done : 2 * done] = x[:done]
                return x, cupy.empty_like(x)

        return tuple(zip(*map(on_gpu, self._ranks), strict=True))

    def run(self, call, order, is_checked):
        import cupy

        inputs, outputs = self._arrays(order.nbytes)
        if order.collective == "all_gather":
            inputs = [x[: x.size // self._size] for x in inputs]
        for out in outputs:
            out.data.memset(0, out.nbytes)
            out.device.synchronize()
        products = Products(order.products * (0 in self._ranks))
        self._call(call, "all_reduce", *self._arrays(4))  # So that all start together.
        start, used = time.perf_counter(), time.process_time()
        products.start()
        self._call(call, order.collective, inputs, outputs, order.calls)
        seconds, used = time.perf_counter() - start, time.process_time() - used
        timing = Timing(
            seconds / max(order.calls, 1), used / seconds / len(self._ranks), products.seconds()
        )
        for rank, out in zip(self._ranks * bool(is_checked and order.calls), outputs, strict=False):
            with cupy.cuda.Device(gpu_of(rank)):
                self._check(order.collective, rank, out)
        return timing

    def _call(self, call, name, inputs, outputs, count=1):
        import cupy

        for _ in range(count):
            call(name, inputs, outputs, self.streams)
        # Long calls need every core, so that wait sleeps.
        for stream in self.streams:
            stream.record(cupy.cuda.Event(block=outputs[0].nbytes > 16 << 20)).synchronize()

    def _check(self, collective, rank, out):
        """Both ends of the output."""
        import numpy as np

        size, block = self._size, out.size // (1 if collective == "all_reduce" else self._size)
        count = min(block, self._ramp.size)
        for start in (0, out.size - count):
            source, at = divmod(start, block)
            at += rank * block * (collective == "all_to_all")
            ramp = self._ramp.take(np.arange(at, at + count), mode="wrap")
            summed = collective == "all_reduce"
            expected = size * ramp + sum(range(size)) if summed else ramp + source
            assert np.array_equal(out[start : start + count].get(), expected), "a wrong result"


class Products:
    """fp16 matrix products on a stream of their own, timed on the GPU."""

    def __init__(self, count):
        self._count = count
        self._stream, *self._matrices = matrices() if count else [None]

    def start(self):
        if self._count:
            with self._stream as stream:
                self._start = stream.record()
                for _ in range(self._count):
                    self._matrices[0].dot(self._matrices[0], out=self._matrices[1])
                self._end = stream.record()

    def seconds(self):
        import cupy

        if not self._count:
            return 0
        self._end.synchronize()
        return cupy.cuda.get_elapsed_time(self._start, self._end) / 1e3 / self._count


@functools.cache
def matrices():
    import cupy
    import numpy as np

    row = np.random.default_rng(0).standard_normal((64, MATRIX_ROWS), np.float32)
    x = cupy.asarray(np.tile(row.astype(np.float16), (MATRIX_ROWS // 64, 1)))
    product = x.dot(x)
    x.device.synchronize()
    return cupy.cuda.Stream(non_blocking=True), x, product


def copy_engine_rate(orders):
    """Answers the bytes a second that the copy engines move each way, both at once."""
    import cupy

    nbytes, times = 64 << 20, []
    on_gpu = [cupy.cuda.alloc(nbytes) for _ in range(2)]
    pinned = [cupy.cuda.alloc_pinned_memory(nbytes) for _ in range(2)]
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    orders.recv()
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(8):
            on_gpu[0].copy_to_host_async(pinned[0].ptr, nbytes, streams[0])
            on_gpu[1].copy_from_host_async(pinned[1].ptr, nbytes, streams[1])
        on_gpu[0].device.synchronize()
        times.append(time.perf_counter() - start)
    orders.send((8 * nbytes / statistics.median(times), cupy.cuda.runtime.getDeviceCount()))
