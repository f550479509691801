"""Measures the GPU kernels beside NCCL without peer access, so that all data crosses PCIe.

All ranks are in one process and replayed from graphs. Rank r takes GPU r modulo the number of GPUs.
The rates for the link assume one GPU, where all ranks share it.
"""

import argparse
import os
import statistics
import sys
from pathlib import Path

import numpy as np
from gpu_kernels import GROUPS, judge
from gpu_nccl import Nccl, switch_peer_access_off
from gpu_peers import in_processes, name_the_gpus, processes, show, spread
from gpu_ranks import LARGEST, Ranks

from elastic_comm.tools.bench.report import size_text

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
SIZES = [1 << power for power in range(10, 29, 2)]
OURS = "elastic-comm"
# Blocks for all ranks together, and a protocol. Each cell takes the fastest.
NCCL_SETTINGS = ((None, None), (16, None), (32, "Simple"))
MEAN_TARGET, CELL_TARGET, RATE_TARGET = 1.5, 1.0, 0.9
COPY_BLOCKS = 8  # In each direction.
COPY_SOURCE = """extern "C" __global__ void copy(const uint4* from, uint4* to, unsigned packs) {
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < packs; i += gridDim.x * blockDim.x)
    to[i] = from[i];
}"""


def calls_for(nbytes):
    return 20 if nbytes <= 64 << 10 else 5 if nbytes <= 1 << 20 else 2 if nbytes < 16 << 20 else 1


def crossing_bytes(collective, size):
    """What must cross into the GPUs, the busier direction, for each byte of the larger array."""
    return (size - 1) * (2 if collective == "all_reduce" else 1)


def copy_rates(_, nbytes=64 << 20):
    """Of a plain kernel and of the copy engines, each way while both ways are busy."""
    import cupy

    pinned = [cupy.cuda.alloc_pinned_memory(nbytes) for _ in range(2)]
    arrays = [cupy.ones(nbytes, np.uint8) for _ in range(2)]
    ways = (pinned[0].ptr, arrays[0].data.ptr), (arrays[1].data.ptr, pinned[1].ptr)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in ways]
    kernel, runtime = cupy.RawKernel(COPY_SOURCE, "copy"), cupy.cuda.runtime

    def by_kernel(source, target, stream):
        arguments = np.uint64(source), np.uint64(target), np.uint32(nbytes // 16)
        kernel((COPY_BLOCKS,), (1024,), arguments, stream=stream)

    def by_engine(source, target, stream):
        runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)

    def rate(copy, copies=4):
        cupy.cuda.Device().synchronize()
        starts = [stream.record() for stream in streams]
        for _ in range(copies):
            for way, stream in zip(ways, streams, strict=True):
                copy(*way, stream)
        ends = [stream.record() for stream in streams]
        cupy.cuda.Device().synchronize()
        return copies * nbytes * 1e3 / max(map(cupy.cuda.get_elapsed_time, starts, ends))

    return [statistics.median(rate(copy) for _ in range(5)) for copy in (by_kernel, by_engine)]


def measure(_, sizes, library, rounds):
    """The copies' rates, and the times by ranks, collective and size, and then by variant."""
    rates, cells = copy_rates(0), {}
    if library:
        switch_peer_access_off(library)
    for size in sizes:
        ranks = Ranks(size, cuda_peer_access=False)
        arrays, gpus = ranks.arrays(symmetric=False), [device.id for device in ranks.devices]
        variants = {OURS: ranks.our_variant(arrays)}
        for blocks, protocol in NCCL_SETTINGS if library else ():
            nccl = Nccl(library, gpus, True, blocks and blocks // size, protocol)
            name = f"NCCL {nccl.version()}" + (f", {blocks} {protocol or ''}" if blocks else "")
            variants[name] = ranks.nccl_variant(nccl, *arrays)
        for collective in COLLECTIVES:
            print(f"\n{collective} of fp32 on {size} ranks, in us")
            show("", "", *variants)
            for nbytes in SIZES:
                times = ranks.time(collective, variants, nbytes, calls_for(nbytes), rounds)
                show("", size_text(nbytes), *(spread(values, 1e-6) for values in times.values()))
                medians = {name: statistics.median(values) for name, values in times.items()}
                cells[size, collective, nbytes] = medians
    return rates, cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", type=Path, help="libnccl.so.2, of 2.30 or newer")
    parser.add_argument("--ranks", nargs="+", type=int, choices=GROUPS, default=GROUPS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.nccl and not options.nccl.is_file():
        parser.error(f"there is no file {options.nccl}")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    name_the_gpus()
    processes.set_forkserver_preload(["cupy"])
    library = options.nccl and options.nccl.resolve()
    (plain, engines), cells = in_processes(1, measure, options.ranks, library, options.rounds)
    print(f"\nEach way, a plain kernel copies {plain / 1e9:.1f} GB/s, ", end="")
    print(f"and the copy engines {engines / 1e9:.1f}. At 256 MiB, ours in GB/s:")
    rates = {
        (size, collective): crossing_bytes(collective, size) * nbytes / medians[OURS]
        for (size, collective, nbytes), medians in cells.items()
        if nbytes == LARGEST
    }
    show("", "ranks", *COLLECTIVES)
    for size in options.ranks:
        show("", size, *(f"{rates[size, collective] / 1e9:.1f}" for collective in COLLECTIVES))
    met = [judge("Least share of the plain kernel's", min(rates.values()) / plain, RATE_TARGET)]
    if library:
        leads = [min(list(cell.values())[1:]) / cell[OURS] for cell in cells.values()]
        mean = statistics.geometric_mean(leads)
        met.append(judge("The fastest NCCL over ours, geometric mean", mean, MEAN_TARGET))
        met.append(judge("The same in the closest cell", min(leads), CELL_TARGET))
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
