"""Checks that run alike on the CPU and on CUDA."""

import copy
import os
import signal
import sys

import torch
from elastic_models import assert_same, numbered, outcome, prepare_worker
from support.commands import ROOT, Command
from support.workers import die, until
from torch import nn
from torch.utils.checkpoint import checkpoint

from elastic_comm.torch import Elastic
from elastic_comm.torch.elastic import buckets, gradients

TEXT = ROOT / "docs/reference/api.md"


class Awkward(nn.Module):
    """Each sample's loss depends on that sample alone, so any cut of a batch gives one mean."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(4, 4)
        self.rare = nn.Linear(4, 4)
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.twice = nn.Linear(2, 2)
        self.double()
        self.single = nn.Parameter(torch.ones((), dtype=torch.float32))
        self.complex = nn.Parameter(torch.ones(2, dtype=torch.complex128))

    def forward(self, number, x, y, reentrant):
        if (is_rare := number % 40 == 0).any():
            x = x + is_rare[:, None] * self.rare(x)
        x = self.frozen(self.tied(self.first(x).tanh()))
        x = self.convolution(torch.stack([x, x * x], 1).view(-1, 2, 2, 2)).flatten(1)
        for _ in range(2):
            # Each reentrant part is a backward pass of its own, so hooks run twice.
            x = checkpoint(self.twice, x, use_reentrant=True) if reentrant else self.twice(x)
        return ((x * self.complex).abs() * self.single - y).square().mean()


def gradients_are_the_batch_mean(comm, device, exact, micro_batch_size):
    """Against autograd on the whole batch. The last batch is short, and leaves ranks idle."""
    prepare_worker()
    buckets.BUCKET_BYTES, gradients.CACHED_BYTES = 1024, 1024  # Some of each kind.
    torch.manual_seed(comm.rank)
    model, dataset = Awkward().to(device), numbered(101)
    outside = nn.Parameter(torch.full((), 1.0 + comm.rank, dtype=torch.float64, device=device))
    parameters = [*model.parameters(), outside]
    optimizer = torch.optim.SGD(parameters, lr=0.01, momentum=0.9)
    elastic = Elastic(model, optimizer, comm=comm, exact=exact)
    for step in elastic.steps(dataset, 11, micro_batch_size, shuffle=False):
        assert all(parameter.grad is None for parameter in parameters)
        with step:
            for batch in step.batches():
                (outside * model(*(t.to(device) for t in batch), step.index > 6)).backward()
        assert step.committed
        whole = (t.to(device) for t in dataset[11 * step.index : 11 * (step.index + 1)])
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        means = torch.autograd.grad(outside * model(*whole, False), trained, allow_unused=True)
        for parameter, mean in zip(trained, means, strict=True):
            tolerance = 1e-5 if parameter is model.single else 1e-10
            torch.testing.assert_close(parameter.grad, mean, rtol=tolerance, atol=tolerance)
            assert mean is None or parameter.grad.stride() == parameter.stride()
        assert (model.frozen.weight.grad is None) == (step.index <= 4)
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        if step.index == 4:
            model.frozen.requires_grad_(True)
    assert step.index == 9 and step.batch_size == 2 and step.ends_epoch
    return outcome(model, optimizer)


def mixed_precision(comm, device, exact, dies_at=None, checkpoint_dir=None, steps=12):
    """BatchNorm, dropout and a scaler. One micro-batch overflows, and step 7 has idle ranks."""
    prepare_worker()
    buckets.BUCKET_BYTES = 256
    torch.manual_seed(comm.rank)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler(device, init_scale=256.0, growth_interval=4)
    elastic = Elastic(
        model, optimizer, {"scaler": scaler}, comm=comm, exact=exact, checkpoint_dir=checkpoint_dir
    )
    sizes = set()
    for step in elastic.steps(numbered(88, torch.float32), 12, 4, shuffle=False, max_steps=steps):
        before = copy.deepcopy(model[1].state_dict())
        with step:
            for _, x, y in step.batches():
                with torch.autocast(device, torch.float16):
                    loss = (model(x.to(device)).float() - y.to(device)).square().mean()
                overflows = step.index == 2 and 30 in step.indices
                scaler.scale(loss * (1e30 if overflows else 1)).backward()
                if step.index == dies_at:
                    die()
        if step.committed:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            sizes.add(comm.size)
            if step.index == 5 and comm.size == 2:
                until(comm._worker.voting.joiners_wait, "the joiner")
        else:
            torch.testing.assert_close(model[1].state_dict(), before, rtol=0, atol=0)
    found = outcome(model, optimizer)
    assert found["moment 0 step"] < steps and found["model 1.running_mean"].any()
    return found | {"scale": torch.tensor(scaler.get_scale()).numpy()}, sizes


def check_mixed_precision_through_a_kill_and_a_join(job, device, exact, directory):
    first, victim, last = (
        job.start(mixed_precision, device, exact, dies_at, size=3) for dies_at in (None, 4, None)
    )
    if exact:
        alone = job.start(mixed_precision, device, True, None, directory, 5, controller=None)
    assert victim.exit_code() == -signal.SIGKILL
    joiner = job.start(mixed_precision, device, exact)
    expected, sizes = first.result()
    assert sizes == {2, 3}
    assert_same(last.result()[0], expected)
    assert_same(joiner.result()[0], expected)
    if exact:
        alone.result()
        resumed = job.start(mixed_precision, device, True, None, directory, controller=None)
        assert_same(resumed.result()[0], expected)


def check_the_gpt_example(device, steps):
    """Two of three workers are killed, so the job cannot end without a joiner."""
    script = (ROOT / "examples/gpt.py", TEXT, "--exact", "--device", device, "--steps", steps)
    script += ("--batch-size", 10, "--micro-batch-size", 2, "--width", 32, "--log-every", 1)
    with (
        Command(*script, program=[sys.executable]) as alone,
        Command("run", "-n", 3, "--min-size", 2, *script) as run,
    ):
        pids = dict(run.expect(r"^\[(\d)\] pid (\d+)", count=3))
        for size in (3, 2):
            rank_0, *_ = run.expect(rf"^\[(\d)\] step \d+: .* on {size} workers", count=3)
            os.kill(int(pids[rank_0]), signal.SIGKILL)
        assert run.wait() == 0
        assert alone.wait() == 0
    weights = run.find(r"weights (\w+)")
    assert len(weights) >= 2 and set(weights) == set(alone.find(r"weights (\w+)"))
    first, *_, last = map(float, alone.find(r"loss (\S+)"))
    assert last < first - 1
