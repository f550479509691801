"""The demo's training script: `worker DEVICE FOLDER [STEPS]`.

It trains on FOLDER/text, prints a line of JSON for each step, and saves its weights in FOLDER. With
STEPS it is the undisturbed run: one process and a plain loop, with no communicator.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from types import ModuleType

import numpy as np

import elastic_comm as ec
from elastic_comm.config import Config
from elastic_comm.tools.demo.model import MICRO_BATCHES, Model

STEPS = 600
STEPS_AFTER_JOIN_MIN = 100
STEPS_MAX = 1_000_000


def train_elastically(model: Model, device: int | None) -> None:
    with ec.init(device=device) as comm:
        replacement, steps_here = comm.joined_late, 0
        for step in comm.steps(STEPS_MAX, state=model.state):
            with step:
                totals = model.totals(step.index, step.share(MICRO_BATCHES))
                comm.all_reduce(totals)
                # The replacement ends the run, so no machine is too fast for it to take part.
                if replacement and steps_here >= STEPS_AFTER_JOIN_MIN and step.index >= STEPS - 1:
                    step.stop()
            if step.committed:
                loss = model.update(step.index, totals)
                _report(step.index, loss, comm.generation, comm.rank, comm.size)
                steps_here += 1


def train_alone(model: Model, steps: int) -> None:
    for index in range(steps):
        _report(index, model.update(index, model.totals(index, slice(None))), 0, 0, 1)


def _report(index: int, loss: float, generation: int, rank: int, size: int) -> None:
    step = {"index": index, "loss": loss, "generation": generation, "rank": rank, "size": size}
    sys.stdout.write(json.dumps({**step, "time": time.monotonic()}) + "\n")


def _select_device(kind: str, local_rank: int) -> tuple[ModuleType, int | None]:
    if kind == "cpu":
        return np, None
    cupy = importlib.import_module("cupy")
    device = local_rank % cupy.cuda.runtime.getDeviceCount()
    cupy.cuda.Device(device).use()
    return cupy, device


def main() -> None:
    kind, folder, steps = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
    xp, device = _select_device(kind, Config.load().local_rank or 0)
    text = (folder / "text").read_bytes()
    # CuPy compiles its kernels at first use. The others should not have to wait for that.
    rehearsal = Model(xp, text)
    rehearsal.update(0, rehearsal.totals(0, slice(1)))
    model = Model(xp, text)
    if steps:
        train_alone(model, int(steps[0]))
    else:
        train_elastically(model, device)
    xp.save(str(folder / f"{os.getpid()}.npy"), model.state["weights"])


if __name__ == "__main__":
    main()
