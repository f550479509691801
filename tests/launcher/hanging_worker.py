"""Counts in steps until the file `sys.argv[1]` exists. One process does `how`, at `where`.

That is rank 1 in step 5, or else the first process to replace it once it has been killed there.
"""

import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

import elastic_comm as ec

finish, where, how = Path(sys.argv[1]), *sys.argv[2:]
LONG_SECONDS = 100


def locks():
    threading.Event().wait()


def sleeps():
    time.sleep(3600)


def holds_the_gil():
    ctypes.PyDLL(None).sleep(3600)


def spins():
    while True:
        pass


def evaluates():
    time.sleep(LONG_SECONDS)


def compiles():
    """As a compiler in a child process does, it computes and takes new memory."""
    loop = f"while time.monotonic() < {time.monotonic() + LONG_SECONDS}: b'x' * 10**8"
    subprocess.run([sys.executable, "-c", f"import time\n{loop}"], check=True)


def leaks():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    with contextlib.suppress(OSError):
        while True:
            os.open(os.devnull, os.O_RDONLY)


def reach(place):
    if place == where:
        with contextlib.suppress(FileExistsError):
            finish.with_name("once").touch(exist_ok=False)
            print(f"pid {os.getpid()} {how}", flush=True)
            globals()[how]()
            print("it has ended by itself", flush=True)


class Loaded:
    def state_dict(self):
        return {}

    def load_state_dict(self, _):
        reach("joiner's load")


total, size = np.zeros(1, np.int64), 0
with ec.init() as comm:
    comm.on_change(lambda _: comm.joined_late and reach("joiner's callback"))
    for step in comm.steps(10**6, state={"total": total, "loaded": Loaded()}):
        is_due = (comm.generation, step.index) == (1, 5)
        with step:
            if is_due and comm.rank == 0:
                reach("step of rank 0")
            if is_due and comm.rank == 1:
                reach("step")
            if comm.joined_late:
                reach("joiner's step")
            time.sleep(0.01)
            partial = comm.all_reduce(np.array([len(range(12)[step.share(12)])]))
            if is_due and comm.rank == 1 and (where.startswith("joiner") or how == "leaks"):
                os.kill(os.getpid(), signal.SIGKILL)
            if finish.exists():
                step.stop()
        if step.committed:
            if is_due and comm.rank == 1:
                reach("update")
            total += partial
            assert total[0] == 12 * (step.index + 1)
            if comm.size != size:
                size = comm.size
                print(f"pid {os.getpid()} is one of {size}", flush=True)
