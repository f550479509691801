"""Measures GPU calls between processes: all-reduce beside Gloo and NCCL, abort, and recovery.

Rank r takes GPU r modulo the number of GPUs, so with several this measures the links between them.
"""

import argparse
import contextlib
import functools
import logging
import multiprocessing
import os
import queue
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import uuid

import numpy as np

import elastic_comm as ec
from elastic_comm.core.gpu_probe import require_gpu

SIZES = {"1 KiB": 1 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "256 MiB": 256 << 20}
ROUNDS = 7
KILLS = 5
PEERS = ("gloo", "nccl")
ABORT_TARGET_MS, RECOVERY_TARGET_MS = 10, 50
RATIO_TARGETS = {(2, "1 KiB"): 3, (2, "256 MiB"): 30}
TIMEOUT_SECONDS = 120

processes = multiprocessing.get_context("forkserver")


def spread(values, unit):
    low, middle, high = (f(values) / unit for f in (min, statistics.median, max))
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    return f"{middle:,.{digits}f} ({low:,.{digits}f}-{high:,.{digits}f})"


def show(*cells):
    print(
        "".join(f"{cell!s:<27}" if i > 1 else f"{cell!s:<10}" for i, cell in enumerate(cells)),
        flush=True,
    )


def _work(answers, function, rank, *arguments):
    try:
        answer = function(rank, *arguments)
    except Exception:
        answers.put(RuntimeError(f"rank {rank} failed:\n{traceback.format_exc()}"))
    else:
        if rank == 0:
            answers.put(answer)


def in_processes(count, function, *arguments, seconds=TIMEOUT_SECONDS):
    """Runs `function(rank, *arguments)` in each, and returns what rank 0 does."""
    answers = processes.Queue()
    workers = [
        processes.Process(target=_work, args=(answers, function, rank, *arguments), daemon=True)
        for rank in range(count)
    ]
    for worker in workers:
        worker.start()
    try:
        answer = answers.get(timeout=seconds)
        if isinstance(answer, Exception):
            raise answer
        return answer
    except queue.Empty:
        raise TimeoutError(f"no answer within {seconds} s") from None
    finally:
        for worker in workers:
            worker.join(5)
            worker.kill()


def join(rank, job, name=""):
    import cupy

    logging.getLogger("elastic_comm").setLevel(logging.ERROR)  # Faults are made on purpose.
    device = rank % require_gpu()
    cupy.cuda.Device(device).use()
    return ec.init(device=device, config={**job, "job": job["job"] + name, "local_rank": rank})


def beside_peers(rank, job, store, labels, after_kernel):
    """By size and peer, our times and the peer's."""
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    size, times = job["size"], {}
    if size > require_gpu():
        # PyTorch's NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_NET="Socket")
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    with join(rank, job) as comm:
        torch.cuda.set_device(rank % require_gpu())
        for peer in PEERS:  # One after the other, so that NCCL's threads cannot slow Gloo down.
            theirs = functools.partial(dist.all_reduce, group=dist.new_group(backend=peer))
            for label in labels:
                rounds = [
                    [
                        one_round(comm, call, label, after_kernel)
                        for call in (comm.all_reduce, theirs)
                    ]
                    for _ in range(ROUNDS + 1)
                ]
                times[label, peer] = np.transpose(rounds[1:])  # The first warms up.
    dist.destroy_process_group()
    return times


def one_round(comm, all_reduce, label, after_kernel):
    """The seconds of a call and the wait for its stream, on the slowest rank."""
    import torch

    nbytes = SIZES[label]
    calls = 1 if nbytes > 16 << 20 else 5 if nbytes > 1 << 20 else 20
    ramp = torch.arange(nbytes // 4, device="cuda") % 1021
    x = (ramp + comm.rank).float()
    torch.cuda.synchronize()
    comm.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        if after_kernel:
            x[:1].add_(0)
        all_reduce(x)
        torch.cuda.synchronize()
    seconds = np.array([(time.perf_counter() - start) / calls])
    expected = (comm.size * ramp + sum(range(comm.size))) * float(comm.size) ** (calls - 1)
    assert torch.allclose(x, expected, rtol=1e-5, atol=0), f"{all_reduce} is wrong at {label}"
    return comm.all_reduce(seconds, op="max")[0]


def abort_times(rank, job):
    """With a call that waits for a peer: until abort() returns, and until the stream is free."""
    import cupy

    times = []
    for trial in range(20):
        with join(rank, job, f"-{trial}") as comm:
            x = comm.all_reduce(cupy.ones(4 << 20, cupy.float32), blocking=False).wait()
            if rank:
                while not comm.async_error():
                    time.sleep(0.005)
                continue
            work = comm.all_reduce(x, blocking=False)
            time.sleep(0.02)
            assert not work.done()
            start = time.perf_counter()
            comm.abort()
            returned = time.perf_counter()
            cupy.cuda.get_current_stream().synchronize()
            times.append((returned - start, time.perf_counter() - start))
    return times


def recovery_times(index, job, killed_at):
    """The first processes survive every trial, and each of the others is killed in one."""
    survivors = job["size"] - 1
    if index >= survivors:
        return recovery_time(survivors, job, f"-{index - survivors}", killed_at)
    times = []
    for trial in range(KILLS):
        times.append(recovery_time(index, job, f"-{trial}", killed_at))
        time.sleep(1)  # The driver takes the dead process's context apart.
    return times


def recovery_time(rank, job, name, killed_at):
    """From SIGKILL of the last rank until all survivors' next all-reduce of 1 MiB has finished."""
    import cupy

    with join(rank, job, name) as comm:
        x = cupy.ones(1 << 18, cupy.float32)
        out = cupy.empty_like(x)
        for step in comm.steps(22):
            with step:
                work = comm.all_reduce(x, out=out, blocking=False)
                if rank == job["size"] - 1 and step.index == 20:
                    killed_at.value = time.monotonic()
                    os.kill(os.getpid(), signal.SIGKILL)
                work.wait()
                finished_at = time.monotonic()
            if step.committed and comm.size < job["size"]:
                assert float(out.min()) == float(out.max()) == comm.size
                return comm.all_reduce(np.array([finished_at - killed_at.value]), op="max")[0]
    raise AssertionError("nobody was lost")


@contextlib.contextmanager
def controller():
    command = [sys.executable, "-m", "elastic_comm", "controller", "--listen", "127.0.0.1:0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def compare_with_peers(options):
    print("\nIn-place fp32 all-reduce between processes, in ms")
    show("ranks", "size", "elastic-comm", "Gloo", "PyTorch's NCCL", "ratio to the faster")
    ahead = True
    for size in options.ranks:
        with tempfile.TemporaryDirectory() as folder:
            job, store = options.new_job(size), f"{folder}/store"
            times = in_processes(
                size, beside_peers, job, store, options.sizes, options.after_kernel
            )
        for label in options.sizes:
            pairs = [times[label, peer] for peer in PEERS]
            ours = min(pairs, key=lambda pair: statistics.median(pair[1]))[0]
            peers = [theirs for _, theirs in pairs]
            ratio = min(map(statistics.median, peers)) / statistics.median(ours)
            show(size, label, *(spread(each, 1e-3) for each in (ours, *peers)), f"{ratio:.1f}")
            ahead &= ratio >= (1 if options.after_kernel else RATIO_TARGETS.get((size, label), 1))
    return ahead


def time_abort(options):
    print(f"\nabort() with a call pending, in ms (target: {ABORT_TARGET_MS})")
    show("wait", "", "returns", "stream is free")
    medians = []
    for wait in ("stream", "kernel"):
        job = options.new_job(2, cuda_wait=wait)
        returns, free = zip(*in_processes(2, abort_times, job), strict=True)
        show(wait, "", spread(returns, 1e-3), spread(free, 1e-3))
        medians.append(statistics.median(returns))
    return max(medians) * 1e3 <= ABORT_TARGET_MS


def time_recovery(options):
    killed_at = processes.RawValue("d")
    times = in_processes(3 + KILLS, recovery_times, options.new_job(4), killed_at)
    print(f"\nSIGKILL of 1 of 4 to the next finished call, in ms (target: {RECOVERY_TARGET_MS})")
    print(spread(times, 1e-3))
    return statistics.median(times) * 1e3 <= RECOVERY_TARGET_MS


PARTS = {
    "gloo": compare_with_peers,
    "abort": time_abort,
    "recovery": time_recovery,
}


def name_the_gpus():
    try:
        count = require_gpu()
    except ec.ConfigError as error:
        sys.exit(str(error))
    import cupy

    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{count} x {name}; median (lowest-highest)")


def run_parts(parts, chosen, argument):
    """Each says whether it has met its target, and the exit status whether all have."""
    missed = [name for name in chosen if not parts[name](argument)]
    sys.exit(f"\nMissed its target: {', '.join(missed)}" if missed else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4], help="for the part gloo")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES), help="likewise")
    parser.add_argument(
        "--after-kernel", action="store_true", help="time a small kernel ahead of each call with it"
    )
    options = parser.parse_args()
    name_the_gpus()
    processes.set_forkserver_preload(["cupy", "torch"])
    with controller() as address:

        def new_job(size, **settings):
            return {"controller": address, "job": uuid.uuid4().hex, "size": size, **settings}

        options.new_job = new_job
        run_parts(PARTS, options.parts, options)


if __name__ == "__main__":
    main()
