"""PyTorch's tensors and state with a plain communicator, and no `Elastic`."""

import itertools
import time

import numpy as np
import pytest
import torch
from support.nccl import use_nccl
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


def negative_views(comm, device="cpu"):
    """Only rank 0 has them, so no two errors cancel."""
    rank, other = comm.rank, 1 - comm.rank

    def view(values):
        return values.clone() if rank else torch.complex(values, -values).conj().imag

    for length, blocking in itertools.product((1, 3, 300_000), (True, False)):
        base = torch.arange(1.0, 2 * length + 1, device=device).view(2, length)
        both = [base, 10 * base]
        own, total = both[rank], 11 * base

        def check(call, x, expected, blocking=blocking, **options):
            out, before = view(torch.zeros_like(expected)), x.clone()
            result = call(x := view(x), out=out, blocking=blocking, **options)
            assert (result if blocking else result.wait()) is out
            assert torch.equal(out, expected) and torch.equal(x, before)

        check(comm.all_reduce, own, total)
        check(comm.all_reduce, own[:1], both[1][:1], op="max")
        check(comm.all_gather, own[:1], torch.stack([each[0] for each in both]))
        check(comm.reduce_scatter, own, total[rank, None])
        check(comm.scatter, own, base[rank, None])
        check(comm.all_to_all, own, torch.stack([each[rank] for each in both]))
        for root in (0, 1):
            assert torch.equal(comm.broadcast(view(own), root), both[root])
            comm.reduce(x := view(own), root=root)
            assert torch.equal(x, total if rank == root else own)
            comm.send(view(own), other) if rank == root else comm.recv(x := view(own), other)
            assert rank == root or torch.equal(x, both[root])
        with comm.batch():
            sums = [comm.all_reduce(x) for x in (own.clone(), view(own), own.clone())]
            comm.send(view(own), other), comm.recv(x := view(own), other)
        assert all(torch.equal(each, total) for each in sums) and torch.equal(x, both[other])
    with pytest.raises(TypeError, match="complex64"):
        comm.all_reduce((own * 1j).conj())


def test_negative_views_give_and_take_their_values(warm_job):
    warm_job.run(2, negative_views)


@pytest.mark.gpu
@pytest.mark.parametrize("through_nccl", [False, True])
def test_negative_views_on_the_gpu(warm_job, monkeypatch, through_nccl):
    if through_nccl:
        use_nccl(monkeypatch)
    warm_job.run(2, negative_views, "cuda")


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
    (initial_member,) = warm_job.start_all(1, adam)
    initial_member.hear()
    first, second = results([initial_member, warm_job.start(adam)])
    assert first == second
    assert first[1] == pytest.approx(0.001)
