"""PyTorch's tensors and state with a plain communicator, and no `Elastic`."""

import time

import numpy as np
import pytest
import torch
from support.workers import results, tell


class Foreign:
    """An array of some library that has nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def other_libraries(comm):
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.float8_e4m3fn):
        x = torch.arange(6).reshape(2, 3).to(dtype)
        assert comm.all_reduce(x.T).T.float().tolist() == [[0, 2, 4], [6, 8, 10]]
        gathered = comm.all_gather(x)
        assert (type(gathered), gathered.dtype, gathered.shape) == (torch.Tensor, dtype, (4, 3))
        comm.all_reduce(Foreign(x[:, ::2]), op="sum")
        assert x.float().tolist() == [[0, 2, 8], [12, 8, 20]]
    weights = torch.nn.Parameter(torch.full((3,), float(comm.rank)))
    assert comm.broadcast(weights, root=1).tolist() == [1, 1, 1]
    shared = comm.empty((2, 50_000), torch.bfloat16).fill_(comm.rank + 1)
    assert comm.all_reduce(shared).unique().tolist() == [3]
    with pytest.raises(ValueError, match="read-only"):
        comm.all_reduce(Foreign(np.frombuffer(bytes(16), np.float32)))
    for unusable in (torch.eye(2).to_sparse(), torch.ones(2, device="meta")):
        with pytest.raises(TypeError, match="dense"):
            comm.all_reduce(unusable)


def test_pytorch_and_dlpack_arrays(warm_job):
    warm_job.run(2, other_libraries)


def adam(comm):
    torch.manual_seed(comm.local_rank)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [5, 10, 10**9])
    together = 0
    for step in comm.steps(10**6, {"model": model, "optimizer": optimizer, "schedule": schedule}):
        if step.index == 20 and not comm.joined_late:
            tell()
        with step:
            optimizer.zero_grad()
            model(torch.arange(8.0).reshape(2, 4).roll(step.index)).cos().sum().backward()
            time.sleep(0.005)
            together += comm.size == 2
            if together == 3:
                step.stop()
        if step.committed:
            optimizer.step()
            schedule.step()
    tensors = [*model.state_dict().values(), *optimizer.state[model[0].weight].values()]
    return [tensor.tolist() for tensor in tensors], optimizer.param_groups[0]["lr"]


def test_a_joiner_receives_model_optimizer_and_schedule(warm_job):
    (founder,) = warm_job.start_all(1, adam)
    founder.hear()
    first, second = results([founder, warm_job.start(adam)])
    assert first == second
    assert first[1] == pytest.approx(0.001)
