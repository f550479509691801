"""Measures messages and children's calls on the GPU, beside copying the arrays through the host.

Rank r takes GPU r modulo the number of GPUs, so with several this measures the links between them.
"""

import argparse
import concurrent.futures
import statistics
import time
import uuid

import numpy as np
from gpu_peers import (
    ROUNDS,
    SIZES,
    controller,
    in_processes,
    join,
    name_the_gpus,
    processes,
    run_parts,
    show,
    spread,
)
from gpu_ranks import Ranks


def time_alternately(comm, variants, calls):
    """By variant, each round's time for a call and its stream, on the slowest rank."""
    import cupy

    times = {name: [] for name in variants}
    for repetition in range(ROUNDS + 1):  # The first warms up.
        for name, call in variants.items():
            comm.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                call()
                cupy.cuda.get_current_stream().synchronize()
            seconds = np.array([(time.perf_counter() - start) / calls])
            times[name] += [comm.all_reduce(seconds, op="max")[0]] * (repetition > 0)
    return times


def messages(comm, nbytes):
    import cupy

    ramp = cupy.arange(nbytes // 4, dtype=cupy.int32)
    x = ramp * (1 - comm.rank)

    def on_gpu():
        comm.recv(x, 0) if comm.rank else comm.send(x, 1)

    def through_host():
        x.set(comm.recv(np.empty(x.shape, x.dtype), 0)) if comm.rank else comm.send(x.get(), 1)

    on_gpu()
    assert (x == ramp).all()
    return on_gpu, through_host


def mesh(comm, nbytes):
    import cupy

    groups = [comm.split(color, ordered=True) for color in (comm.rank // 2, comm.rank % 2)]
    x = cupy.full(nbytes // 4, comm.rank, cupy.float32)

    def on_gpu():
        for group in groups:
            group.all_reduce(x, op="avg")

    def through_host():
        for group in groups:
            x.set(group.all_reduce(x.get(), op="avg"))

    on_gpu()
    assert (x == 1.5).all()
    return on_gpu, through_host


def at_each_size(rank, job, prepare, labels):
    with join(rank, job) as comm:
        return [
            time_alternately(
                comm,
                dict(zip(("gpu", "host"), prepare(comm, SIZES[label]), strict=True)),
                1 if SIZES[label] > 1 << 20 else 10,
            )
            for label in labels
        ]


def between_processes(title, size, prepare):
    def measure(options):
        print(f"\n{title}, in ms")
        show("size", "", "on the GPU", "through the host", "ratio")
        job = {"controller": options.controller, "job": uuid.uuid4().hex, "size": size}
        rows = in_processes(size, at_each_size, job, prepare, options.sizes)
        for label, times in zip(options.sizes, rows, strict=True):
            ratio = statistics.median(times["host"]) / statistics.median(times["gpu"])
            show(label, "", *(spread(each, 1e-3) for each in times.values()), f"{ratio:.1f}")
        return ratio > 1

    return measure


def time_changes(_):
    """In a graph, each call of a child switches the scratch from the parent and back."""
    import cupy

    ranks = Ranks(4)
    with concurrent.futures.ThreadPoolExecutor(ranks.size) as threads:
        children = list(threads.map(lambda comm: comm.split(0, ordered=True), ranks.comms))
    xs = ranks.each(lambda _: cupy.zeros(256, cupy.float32))
    ranks.synchronize()
    timers = [
        ranks.capture(lambda rank, groups=groups: groups[rank].all_reduce(xs[rank]), 100)
        for groups in (ranks.comms, children)
    ]
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    print("\nAn all-reduce of 1 KiB on four ranks as streams, replayed from a graph, in us")
    show("", "", "parent", "child, with two changes")
    show("", "", *(spread(times, 1e-6) for times in zip(*rounds, strict=True)))
    return True


PARTS = {
    "changes": time_changes,
    "messages": between_processes("One message between two processes", 2, messages),
    "mesh": between_processes("An all-reduce along each axis of 2 x 2 processes", 4, mesh),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    options = parser.parse_args()
    name_the_gpus()
    processes.set_forkserver_preload(["cupy"])
    with controller() as options.controller:
        run_parts(PARTS, options.parts, options)


if __name__ == "__main__":
    main()
