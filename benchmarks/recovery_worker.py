"""The workers of recovery.py: `recovery_worker.py ROLE TRIALS`. They print lines of JSON."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import elastic_comm as ec

COMPUTE_SECONDS = 0.02
STATE_BYTES = 1_000_000
SAMPLES = 12
STEPS_A_TRIAL = 25
IDLE_SECONDS = 5
MESSAGE_MEBIBYTES = (1, 64, 256)
PATTERN = np.arange(1, STATE_BYTES // 8 + 1, dtype=np.int64)


def emit(**fields):
    sys.stdout.write(json.dumps(fields) + "\n")


def compute(index, share, gradient):
    """Waits as a host does for its GPU. The result differs by step, sample and position."""
    time.sleep(COMPUTE_SECONDS)
    np.multiply(PATTERN, sum(range(index * SAMPLES, (index + 1) * SAMPLES)[share]), out=gradient)


def is_serial_result(state, steps):
    return bool(np.array_equal(state, PATTERN * sum(range(steps * SAMPLES))))


def peak_resident_bytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def train(_trials):
    """Steps until SIGUSR1."""
    stop = []
    signal.signal(signal.SIGUSR1, lambda *_: stop.append(True))
    # Now the launcher's report of a death names nobody, and the job must notice by itself.
    del os.environ["ELASTIC_COMM_LAUNCH_ID"]
    state, gradient = np.zeros_like(PATTERN), np.empty_like(PATTERN)
    with ec.init() as comm:
        for step in comm.steps(10**9, state={"state": state}):
            with step:
                compute(step.index, step.share(SAMPLES), gradient)
                comm.all_reduce(gradient)
                if stop:
                    step.stop()
            if step.committed:
                state += gradient
                steps = step.index + 1
                emit(time=time.monotonic(), size=comm.size)
        emit(exact=is_serial_result(state, steps), resident=peak_resident_bytes())


def commit(trials):
    """The same work in a plain loop and in `steps`, in turns."""
    state, gradient = np.zeros_like(PATTERN), np.empty_like(PATTERN)

    def plain(comm):
        share = slice(comm.rank, None, comm.size)
        for index in range(STEPS_A_TRIAL + 1):
            compute(index, share, gradient)
            comm.all_reduce(gradient)
            np.add(state, gradient, out=state)
            yield time.monotonic()

    def elastic(comm):
        for step in comm.steps(STEPS_A_TRIAL + 1, state={"state": state}):
            with step:
                compute(step.index, step.share(SAMPLES), gradient)
                comm.all_reduce(gradient)
            if step.committed:
                np.add(state, gradient, out=state)
                yield time.monotonic()

    with ec.init() as comm:
        for trial in range(trials):
            seconds, exact = {}, True
            for loop in (plain, elastic) if trial % 2 else (elastic, plain):
                state[:] = 0
                first, *_, last = loop(comm)
                seconds[loop] = last - first
                exact &= is_serial_result(state, STEPS_A_TRIAL + 1)
            if comm.rank == 0:
                emit(cost=seconds[elastic] / seconds[plain] - 1, exact=exact)


def abort(trials):
    """Rank 0 aborts during an all-reduce that the others never enter."""
    for trial in range(trials):
        comm = ec.init(job=f"abort-{trial}")
        if comm.rank == 0:
            work = comm.all_reduce(PATTERN.copy(), blocking=False)
            time.sleep(random.uniform(0.05, 0.07))
            assert not work.done()
            start = time.perf_counter()
            comm.abort()
            emit(seconds=time.perf_counter() - start)
            assert work.done()
        else:
            while comm.async_error() is None:
                time.sleep(0.02)
            time.sleep(0.02)  # With few cores, their own teardown would be timed as rank 0's.
            comm.abort()
    with ec.init() as comm:  # The launcher goes by the last job, which has to finish.
        comm.barrier()


def idle(_trials):
    with ec.init() as comm:
        comm.all_reduce(PATTERN.copy())
        start, used = time.monotonic(), time.process_time()
        time.sleep(IDLE_SECONDS)
        emit(share=(time.process_time() - used) / (time.monotonic() - start))
        comm.barrier()


def scratch(_trials):
    """What an all-reduce adds to peak resident memory, peers' shared pages included."""
    data = np.ones(max(MESSAGE_MEBIBYTES) << 20, np.uint8).view(np.int32)
    with ec.init() as comm:
        before = peak_resident_bytes()
        for mebibytes in MESSAGE_MEBIBYTES:
            for _ in range(3):
                comm.all_reduce(data[: (mebibytes << 20) // data.itemsize])
            emit(mebibytes=mebibytes, added=peak_resident_bytes() - before)


if __name__ == "__main__":
    roles = {role.__name__: role for role in (train, commit, abort, idle, scratch)}
    roles[sys.argv[1]](int(sys.argv[2]))
