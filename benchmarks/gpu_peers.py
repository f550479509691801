"""Measures the GPU path between processes: all-reduce beside Gloo, abort, and recovery.

Rank r takes GPU r modulo the number of GPUs, so with several this measures the links between them.
"""

import argparse
import contextlib
import multiprocessing
import os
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
from elastic_comm.cuda.probe import require_gpu

SIZES = {"1 KiB": 1 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "256 MiB": 256 << 20}
ROUNDS = 7
ABORT_TARGET_MS, RECOVERY_TARGET_MS = 10, 50
RATIO_TARGETS = {(2, "1 KiB"): 3, (2, "256 MiB"): 30}
PATIENCE_SECONDS = 120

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


def in_processes(count, function, *arguments):
    """Runs `function(rank, *arguments)` in each, and returns what rank 0 does."""
    answers = processes.Queue()
    workers = [
        processes.Process(target=_work, args=(answers, function, rank, *arguments), daemon=True)
        for rank in range(count)
    ]
    for worker in workers:
        worker.start()
    try:
        answer = answers.get(timeout=PATIENCE_SECONDS)
        if isinstance(answer, Exception):
            raise answer
        return answer
    finally:
        for worker in workers:
            worker.join(5)
            worker.kill()


def join(rank, job, name=""):
    import cupy

    device = rank % require_gpu()
    cupy.cuda.Device(device).use()
    return ec.init(device=device, config={**job, "job": job["job"] + name, "local_rank": rank})


def beside_gloo(rank, job, store):
    """By size and library, each round's time for a call and its stream, on the slowest rank."""
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    size, times = job["size"], {}
    dist.init_process_group("gloo", store=dist.FileStore(store, size), rank=rank, world_size=size)
    with join(rank, job) as comm:
        libraries = {"ours": comm.all_reduce, "gloo": dist.all_reduce}
        for label, nbytes in SIZES.items():
            ramp = torch.arange(nbytes // 4, device="cuda") % 1021
            for turn in range(ROUNDS + 1):  # The first warms up.
                for name, all_reduce in libraries.items():
                    x, calls = (ramp + rank).float(), 1 if nbytes > 16 << 20 else 5
                    torch.cuda.synchronize()
                    comm.barrier()
                    start = time.perf_counter()
                    for _ in range(calls):
                        all_reduce(x)
                        torch.cuda.synchronize()
                    seconds = np.array([(time.perf_counter() - start) / calls])
                    expected = (size * ramp + sum(range(size))) * size ** (calls - 1)
                    assert torch.equal(x, expected.float()), f"{name} is wrong at {label}"
                    if turn:
                        times.setdefault((label, name), []).append(
                            comm.all_reduce(seconds, op="max")[0]
                        )
    dist.destroy_process_group()
    return times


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


def recovery_time(rank, job, killed_at):
    """From SIGKILL of the last rank until the survivors' next all-reduce of 1 MiB has finished."""
    import cupy

    with join(rank, job) as comm:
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
                return finished_at - killed_at.value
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


def compare_with_gloo(new_job):
    print("\nIn-place fp32 all-reduce between processes, in ms")
    show("ranks", "size", "elastic-comm", "Gloo", "ratio")
    ahead = True
    for size in (2, 4):
        with tempfile.TemporaryDirectory() as folder:
            times = in_processes(size, beside_gloo, new_job(size), f"{folder}/store")
        for label in SIZES:
            ours, gloo = times[label, "ours"], times[label, "gloo"]
            ratio = statistics.median(gloo) / statistics.median(ours)
            show(size, label, spread(ours, 1e-3), spread(gloo, 1e-3), f"{ratio:.1f}")
            ahead &= ratio >= RATIO_TARGETS.get((size, label), 1)
    return ahead


def time_abort(new_job):
    print(f"\nabort() with a call pending, in ms (target: {ABORT_TARGET_MS})")
    show("wait", "", "returns", "stream is free")
    medians = []
    for wait in ("stream", "kernel"):
        returns, free = zip(*in_processes(2, abort_times, new_job(2, cuda_wait=wait)), strict=True)
        show(wait, "", spread(returns, 1e-3), spread(free, 1e-3))
        medians.append(statistics.median(returns))
    return max(medians) * 1e3 <= ABORT_TARGET_MS


def time_recovery(new_job):
    killed_at = processes.RawValue("d")
    times = [in_processes(4, recovery_time, new_job(4), killed_at) for _ in range(5)]
    print(f"\nSIGKILL of 1 of 4 to the next finished call, in ms (target: {RECOVERY_TARGET_MS})")
    print(spread(times, 1e-3))
    return statistics.median(times) * 1e3 <= RECOVERY_TARGET_MS


PARTS = {
    "gloo": compare_with_gloo,
    "abort": time_abort,
    "recovery": time_recovery,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args().parts
    try:
        count = require_gpu()
    except ec.ConfigError as error:
        sys.exit(str(error))
    import cupy

    name = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    print(f"{count} x {name}; median (lowest-highest)")
    processes.set_forkserver_preload(["cupy", "torch"])
    with controller() as address:

        def new_job(size, **settings):
            return {"controller": address, "job": uuid.uuid4().hex, "size": size, **settings}

        missed = [part for part in parts if not PARTS[part](new_job)]
    sys.exit(f"\nMissed its target: {', '.join(missed)}" if missed else None)


if __name__ == "__main__":
    main()
