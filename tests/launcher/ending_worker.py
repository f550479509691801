"""Trains two short loops, and goes wrong as `sys.argv` says: FORM WHERE HOW [JOB].

FORM is `with` or `bare`. In a loop every rank goes wrong, and after the loops only rank 0.
"""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import elastic_comm as ec

form, where, how, *job = sys.argv[1:]


def pass_by(place):
    if place != where:
        return
    if how.startswith("/"):  # A file, which says when to go on and how.
        print("saving")
        while not (Path(how).exists() and Path(how).read_text()):
            time.sleep(0.01)
    exec(Path(how).read_text() if how.startswith("/") else how, {**globals(), "signal": signal})


def train(loop):
    for step in comm.steps(5):
        here = (loop, step.index) == (0, 2)
        with step:
            comm.barrier()
            pass_by("step" if here else None)
            if here and how == "stop":
                step.stop()
        if step.committed and here:
            if how in ("break", "stop"):
                break
            pass_by("loop")


comm = ec.init(job=job[0] if job else None)
with comm if form == "with" else contextlib.nullcontext():
    for loop in range(2):
        with contextlib.suppress(LookupError):
            train(loop)
    print("trained", os.getpid())
    if saves := comm.rank == 0:
        pass_by("before")
if form == "with" and saves:
    pass_by("after")
