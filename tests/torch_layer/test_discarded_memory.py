"""An attempt that a fault cuts short leaves nothing of its own in memory, activations above all."""

import gc
import weakref

import numpy as np
import pytest
import torch
from elastic_models import mlp, numbered, prepare_worker
from support.workers import die, meet, results, until
from torch.distributed.fsdp import fully_shard

import elastic_comm as ec
from elastic_comm.torch import Elastic, Replicas

STEPS = 4


class Locals:
    """Those of the functions that an attempt has called. The last rank dies in one."""

    def __init__(self, comm):
        gc.disable()  # A GPU runs out of memory without waiting for it.
        self._comm, self._references = comm, []

    def add(self, value):
        assert not any(each() is not None for each in self._references)
        self._references.append(weakref.ref(value))
        if len(self._references) == 2:
            meet(self._comm.size)
            if self._comm.rank == self._comm.size - 1:
                die()
            until(self._comm.async_error)
        return value

    @property
    def count(self):
        return len(self._references)


def plain_loop():
    def compute():
        comm.all_reduce(seen.add(np.ones(8)))

    with ec.init() as comm:
        seen = Locals(comm)
        for step in comm.steps(STEPS):
            with step:
                compute()
            assert step.committed == (seen.count != 2)
        return seen.count


def train(trainer, steps, model, optimizer):
    def compute(step):
        for _, x, y in step.batches():
            inputs = seen.add(x.clone())
            step.backward((model(inputs) - y).square().mean())

    seen = Locals(trainer.comm)
    for step in steps:
        with step:
            compute(step)
        if step.committed:
            optimizer.step()
    return seen.count


def under_elastic():
    prepare_worker()
    optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
    with Elastic(model, optimizer) as elastic:
        return train(elastic, elastic.steps(numbered(), 12, max_steps=STEPS), model, optimizer)


def under_replicas():
    prepare_worker()
    with Replicas(fsdp=2, device="cpu") as replicas:
        model = fully_shard(mlp(), mesh=replicas.mesh)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        steps = replicas.steps(model, optimizer, numbered(), 12, max_steps=STEPS)
        return train(replicas, steps, model, optimizer)


@pytest.mark.parametrize(
    ("loop", "size", "survivors"),
    [(plain_loop, 2, 1), (under_elastic, 2, 1), (under_replicas, 4, 2)],
)
def test_an_attempts_locals_are_freed_before_the_next(warm_job, loop, size, survivors):
    workers = warm_job.start_all(size, loop, init=False)
    assert min(results(workers[:survivors])) > STEPS
