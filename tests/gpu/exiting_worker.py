"""Makes each kind of call on the GPU, and ends as a script does. Only rank 0 closes first."""

import os

import torch

import elastic_comm as ec


def make_calls(comm):
    for elements in (100, 1 << 20):
        x = torch.ones(elements, device="cuda")
        comm.all_reduce(x)
        comm.send(x, 0) if comm.rank else comm.recv(x, 1)
        assert comm.all_reduce(x, blocking=False).wait().unique().tolist() == [4]


together = ec.init(device=0)
apart = ec.init(device=0, job="apart", config={"host": f"host-{os.getpid()}"})
for comm in (together, apart):
    make_calls(comm)
    if comm.rank == 0:
        comm.close()
