"""Measures the GPU kernels beside NCCL, with all ranks in one process and replayed from graphs.

Rank r takes GPU r modulo the number of GPUs, so with several this measures the links between them.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from gpu_nccl import Nccl
from gpu_peers import ROUNDS, SIZES, in_processes, name_the_gpus, processes, run_parts, show, spread
from gpu_ranks import LARGEST, Ranks

from elastic_comm.core.gpu_probe import require_gpu

GROUPS = (2, 4, 8)
ORDINARY, SYMMETRIC = "ordinary", "symmetric"
TUNED, WINDOWS, DEFAULT = "NCCL tuned", "NCCL tuned, its windows", "NCCL with its defaults"
# With its defaults, it can hang where ranks share a GPU.
NCCL_SECONDS = 30
ORDINARY_TARGET, CELL_TARGET, SYMMETRIC_TARGET = 2.5, 1.25, 3.3
FLOOR_TARGET = 0.8
OVERLAP_TARGETS = {"copy_engine": 0.9, "auto": 0.75}  # By protocol.
LATENCY_TARGET_US, QUEUE_TARGET_US = 5, 10


def measure_group(_, size, library):
    """The times by size and variant, and the shares of the floor."""
    ranks = Ranks(size)
    ordinary, symmetric = ranks.arrays(symmetric=False), ranks.arrays(symmetric=True)
    rate, shares = floor_shares(ranks, *symmetric)
    print(f"\n{size} ranks. Share of the memory floor at 256 MiB, for {rate / 1e9:,.0f} GB/s")
    show("", "", *shares)
    show("", "", *(spread(values, 1) for values in shares.values()))
    variants = {ORDINARY: ranks.our_variant(ordinary), SYMMETRIC: ranks.our_variant(symmetric)}
    if library:
        nccl = Nccl(library, [device.id for device in ranks.devices], tuned=True)
        print(f"NCCL is {nccl.version()}. Tuned, it has NCCL_GRAPH_MIXING_SUPPORT=0.")
        variants[TUNED] = ranks.nccl_variant(nccl, *ordinary)
        try:
            inputs, outputs = (nccl.windows(ranks.devices, LARGEST // 4) for _ in range(2))
            variants[WINDOWS] = ranks.nccl_variant(nccl, ranks.filled(inputs), outputs)
        except RuntimeError as problem:
            print(f"NCCL's symmetric windows are left out: {problem}")
    return time_all_reduces(ranks, variants), [
        statistics.median(values) for values in shares.values()
    ]


def measure_default_nccl(_, size, library):
    ranks = Ranks(size, has_comms=False)
    nccl = Nccl(library, [device.id for device in ranks.devices], tuned=False)
    variants = {DEFAULT: ranks.nccl_variant(nccl, *ranks.arrays(symmetric=False))}
    return time_all_reduces(ranks, variants)


def time_all_reduces(ranks, variants):
    return {
        label: ranks.time("all_reduce", variants, nbytes, 5 if nbytes > 16 << 20 else 100)
        for label, nbytes in SIZES.items()
    }


def time_group(size, library):
    """Prints its table. Returns the medians by size and variant, and the shares of the floor."""
    times, shares = in_processes(1, measure_group, size, library)
    if library:
        try:
            more = in_processes(1, measure_default_nccl, size, library, seconds=NCCL_SECONDS)
            times = {label: row | more[label] for label, row in times.items()}
        except (RuntimeError, TimeoutError) as problem:
            print(f"{DEFAULT} is left out: {problem}")
    print("Out-of-place fp32 all-reduce, in us")
    show("", "", *times["1 KiB"])
    for label, row in times.items():
        show("", label, *(spread(values, 1e-6) for values in row.values()))
    median = statistics.median
    return {label: {w: median(row[w]) for w in row} for label, row in times.items()}, shares


def judge(name, value, target, at_most=False):
    print(f"{name}: {value:.2f} (target: {target})")
    return value <= target if at_most else value >= target


def judge_beside(peer, cells):
    ordinary, symmetric = (
        [c[peer] / c[variant] for c in cells] for variant in (ORDINARY, SYMMETRIC)
    )
    mean = statistics.geometric_mean
    return [
        judge(f"{peer} over ordinary arrays, geometric mean", mean(ordinary), ORDINARY_TARGET),
        judge("The same in the closest cell", min(ordinary), CELL_TARGET),
        judge(
            f"{peer} on ordinary arrays over ours on symmetric memory",
            mean(symmetric),
            SYMMETRIC_TARGET,
        ),
    ]


def time_kernels(options):
    library = options.nccl and options.nccl.resolve()
    groups = {size: time_group(size, library) for size in options.ranks}
    print()
    least = min(min(shares) for _, shares in groups.values())
    met = [judge("Least share of the floor", least, FLOOR_TARGET)]
    if 8 in groups:
        latency = groups[8][0]["1 KiB"][ORDINARY] * 1e6
        met.append(judge("1 KiB on 8 ranks, us", latency, LATENCY_TARGET_US, at_most=True))
    cells = [cell for medians, _ in groups.values() for cell in medians.values()]
    for peer in (TUNED, DEFAULT):
        if all(peer in cell for cell in cells):
            met += judge_beside(peer, cells)
    if all(WINDOWS in cell for cell in cells):
        alike = statistics.geometric_mean(cell[WINDOWS] / cell[SYMMETRIC] for cell in cells)
        print(f"{WINDOWS} over symmetric memory, geometric mean: {alike:.2f}")
    return all(met)


def floor_shares(ranks, inputs, outputs):
    """The time of a copy that moves the bytes which a call must, over the call's."""
    comms, size = ranks.comms, ranks.size
    narrow, part, halved = ml_dtypes.bfloat16, LARGEST // 4 // size, (1 + 1 / size) / 2
    calls = {
        "fp32 all_reduce": (1, lambda r: comms[r].all_reduce(inputs[r], outputs[r])),
        "bf16 all_reduce": (
            1,
            lambda r: comms[r].all_reduce(inputs[r].view(narrow), outputs[r].view(narrow)),
        ),
        "all_gather": (halved, lambda r: comms[r].all_gather(inputs[r][:part], outputs[r])),
        "reduce_scatter": (halved, lambda r: comms[r].reduce_scatter(inputs[r], outputs[r][:part])),
    }
    seconds = statistics.median(time_copies(ranks, inputs[0], outputs[0]) for _ in range(ROUNDS))
    shares = {}
    for name, (fraction, call) in calls.items():
        timer = ranks.capture(call, 5)
        floor = seconds * fraction * -(-size // require_gpu())
        shares[name] = [floor / timer() for _ in range(ROUNDS)]
    return 2 * LARGEST / seconds, shares


def time_copies(ranks, source, target, copies=10):
    import cupy

    stream, events = ranks.streams[0], []
    for _ in range(2):
        for _ in range(copies):
            target.data.copy_from_device_async(source.data, LARGEST, stream)
        events.append(stream.record(cupy.cuda.Event()))
    stream.synchronize()
    return cupy.cuda.get_elapsed_time(*events) / 1e3 / copies


def queue_times(_, calls=200):
    import cupy
    import torch

    ranks, times = Ranks(2), {}
    libraries = {
        "CuPy": (ranks.each(lambda _: cupy.zeros((2, 256), np.float32)), ranks.streams),
        "PyTorch": (
            [torch.zeros(2, 256, device=device.id) for device in ranks.devices],
            [torch.cuda.stream(torch.cuda.Stream(device.id)) for device in ranks.devices],
        ),
    }
    for device in ranks.devices:
        device.synchronize()
    for _ in range(ROUNDS + 1):  # The first warms up.
        for name, (arrays, streams) in libraries.items():
            for blocking in (True, False):
                for comm, device, (x, out), stream in zip(
                    ranks.comms, ranks.devices, arrays, streams, strict=True
                ):
                    with device, stream:
                        start = time.perf_counter()
                        for _ in range(calls):
                            comm.all_reduce(x, out, blocking=blocking)
                        seconds = (time.perf_counter() - start) / calls
                    times.setdefault((name, blocking), []).append(seconds)
                for device in ranks.devices:
                    device.synchronize()
    ranks.synchronize()
    return {key: values[2:] for key, values in times.items()}


def time_queueing(_):
    print(f"\nThe host's time to queue an out-of-place call, in us (target: {QUEUE_TARGET_US})")
    show("", "", "blocking", "with a Work")
    times = in_processes(1, queue_times)
    for name in ("CuPy", "PyTorch"):
        show(name, "", spread(times[name, True], 1e-6), spread(times[name, False], 1e-6))
    slowest = max(statistics.median(times[name, True]) for name in ("CuPy", "PyTorch"))
    return slowest * 1e6 <= QUEUE_TARGET_US


def overlap_shares(_, protocol, products=12):
    """The products' time alone over that beside an all-gather each, and until both end."""
    import cupy
    import torch

    ranks = Ranks(2, cuda_protocol=protocol)
    (inputs, outputs), part = ranks.arrays(symmetric=False), LARGEST // 8
    a, b, c = torch.randn(3, 8192, 8192, dtype=torch.bfloat16, device=0)
    side = torch.cuda.Stream()
    torch.cuda.synchronize()

    def seconds(gathers):
        start = time.perf_counter()
        for _ in range(products):
            with torch.cuda.stream(side):
                torch.matmul(a, b, out=c)
            if gathers:
                ranks.each(lambda r: ranks.comms[r].all_gather(inputs[r][:part], outputs[r]))
        side.synchronize()
        multiplied = time.perf_counter()
        ranks.synchronize()
        return np.array([multiplied, time.perf_counter()]) - start

    shares = [seconds(False) / seconds(True) for _ in range(ROUNDS + 1)]
    assert cupy.array_equal(outputs[0][part:], inputs[0][:part] + 1), "the all-gather is wrong"
    return np.transpose(shares[1:])


def time_overlap(_):
    print("\nShare of its speed that a product keeps beside all-gathers")
    shares = {name: in_processes(1, overlap_shares, name) for name in OVERLAP_TARGETS}
    show("", "", "protocol", "the products", "until both have ended", "target")
    for name, columns in shares.items():
        show("", "", name, *(spread(values, 1) for values in columns), str(OVERLAP_TARGETS[name]))
    return all(statistics.median(shares[name][0]) >= OVERLAP_TARGETS[name] for name in shares)


PARTS = {"kernels": time_kernels, "queue": time_queueing, "overlap": time_overlap}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--nccl", type=Path, help="libnccl.so.2, of 2.30 or newer, to measure beside"
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--ranks", nargs="+", type=int, choices=range(2, 9), default=GROUPS)
    options = parser.parse_args()
    if options.nccl and not options.nccl.is_file():
        parser.error(f"there is no file {options.nccl}")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    name_the_gpus()
    processes.set_forkserver_preload(
        ["cupy", "torch"] if options.parts != ["kernels"] else ["cupy"]
    )
    run_parts(PARTS, options.parts, options)


if __name__ == "__main__":
    main()
