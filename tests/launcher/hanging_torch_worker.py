"""Trains until the file `sys.argv[1]` exists. One process's data set hangs in its 200th sample."""

import contextlib
import os
import sys
import threading
from pathlib import Path

import torch
from torch.distributed.fsdp import fully_shard

from elastic_comm.torch import Elastic, Replicas

finish, layer = Path(sys.argv[1]), sys.argv[2]
PID = os.getpid()


class Samples(torch.utils.data.Dataset):
    read = 0

    def __len__(self):
        return 10**5

    def __getitem__(self, index):
        self.read += 1
        if self.read == 200:
            with contextlib.suppress(FileExistsError):
                finish.with_name("once").touch(exist_ok=False)
                print(f"pid {PID} hangs", flush=True)
                threading.Event().wait()
        return torch.full((4,), index / 10**5)


def train(steps, model, optimizer, comm):
    size = 0
    for step in steps:
        with step:
            for x in step.batches():
                step.backward(model(x).square().mean())
            if finish.exists():
                step.stop()
        if step.committed:
            optimizer.step()
            if comm.size != size:
                size = comm.size
                print(f"pid {PID} is one of {size}", flush=True)


model = torch.nn.Linear(4, 4)
if layer == "Elastic":
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with Elastic(model, optimizer) as elastic:
        train(elastic.steps(Samples(), 8, epochs=99, num_workers=1), model, optimizer, elastic.comm)
else:
    with Replicas(fsdp=2) as replicas:
        model = fully_shard(model, mesh=replicas.mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        steps = replicas.steps(model, optimizer, Samples(), 8, epochs=99)
        train(steps, model, optimizer, replicas.comm)
