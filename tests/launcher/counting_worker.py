"""Counts in steps until the file `sys.argv[1]` exists, and checks the count.

`sys.argv[2]` may name a way for rank 0 to go wrong once training is over.
"""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import elastic_comm as ec

SAMPLES = 12
finish, trouble = Path(sys.argv[1]), sys.argv[2:]
total, size = np.zeros(1, np.int64), 0

with ec.init() as comm:
    for step in comm.steps(10**6, state={"total": total}):
        with step:
            time.sleep(0.01)
            samples = np.arange(SAMPLES) + step.index * SAMPLES
            partial = comm.all_reduce(samples[step.share(SAMPLES)].sum(keepdims=True))
            if finish.exists():
                step.stop()
        if step.committed:
            total += partial
            assert total[0] == sum(range((step.index + 1) * SAMPLES))
            if comm.size != size:
                size = comm.size
                print(f"pid {os.getpid()} is one of {size}")
            if trouble == ["fails-early-close"] and finish.exists():
                if comm.rank == 0:
                    raise OSError("the disk is full")
                # A generation forms without rank 0, but this rank's script never learns of it.
                while comm._worker.lifecycle.generation == comm.generation:
                    time.sleep(0.01)
    print("trained")
    saves = comm.rank == 0
    if saves and trouble == ["fails-before-close"]:
        raise OSError("the disk is full")
    if saves and trouble == ["freezes-before-close"]:
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(600)

if saves and trouble == ["fails-after-close"]:
    raise OSError("the disk is full")
if saves and trouble == ["freezes-after-close"]:
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)
if saves and trouble == ["saves-slowly"]:
    time.sleep(4)
    finish.write_text("saved")
