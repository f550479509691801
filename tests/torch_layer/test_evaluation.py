"""`evaluate` of `Elastic` and `Replicas`, against one plain pass over the whole data set."""

import math

import pytest
import torch
from backend_checks import shard
from support.workers import die, results, tell, until
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import elastic_comm as ec
from elastic_comm.torch import Elastic, Replicas

CLASSES, LENGTH = 3, 4


def network(device="cpu"):
    torch.manual_seed(0)
    layers = [nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6), nn.Dropout(0.5), nn.Linear(6, CLASSES)]
    return nn.Sequential(*layers).to(device, torch.float64)


def padded(samples):
    """The n-th sample has n % 5 labels."""
    source = torch.Generator().manual_seed(samples)
    x = torch.randn(samples, LENGTH, 6, generator=source, dtype=torch.float64)
    y = torch.randint(CLASSES, (samples, LENGTH), generator=source)
    padding = torch.arange(LENGTH) >= (torch.arange(samples)[:, None] + 1) % 5
    return TensorDataset(x, y.masked_fill(padding, -100))


def measure(model, batch):
    x, y = (each.to(model[0].weight.device) for each in batch)
    logits, y = model(x).flatten(0, 1), y.flatten()
    known, weight = y >= 0, logits.new_tensor([1, 2, 3])
    losses = functional.cross_entropy(logits, y, reduction="none")
    return {
        "loss": nn.CrossEntropyLoss()(logits, y),
        "bits": (functional.cross_entropy(logits, y, weight) / math.log(2)).item(),
        "written out": functional.cross_entropy(logits, y, reduction="sum") / known.sum(),
        "selected": losses[known].mean(),
        "accuracy": ((logits.argmax(1) == y)[known].double().mean(), known.sum()),
        "by samples": losses.mean(),
        "for each class": logits.mean(0),
    }


def at_once(model, data):
    with torch.no_grad():
        found = measure(model.eval(), data.tensors)
    found["accuracy"] = found["accuracy"][0]
    return _plain(found)


def _plain(means):
    return {name: torch.as_tensor(x, dtype=torch.float64).tolist() for name, x in means.items()}


def train(axes, options):
    """Evaluates after each step and after the loop. Returns the results by step."""
    torch.set_num_threads(1)
    device, found = options.get("device", "cpu"), {}
    replicas = axes and Replicas(**axes, device=device)
    model = shard(network(device), replicas.mesh) if replicas else network(device)
    model[3].eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    data, validation, steps = padded(8), padded(options.get("samples", 11)), options.get("steps", 2)

    def metric(batch):
        assert not (torch.is_grad_enabled() or any(each.training for each in model.modules()))
        if len(found) == options.get("dies_at"):
            die()
        return measure(model, batch)

    with replicas or Elastic(model, optimizer) as trainer:
        arguments = (model, optimizer) if replicas else ()
        for step in trainer.steps(*arguments, data, 8, 4, max_steps=steps):
            with step:
                for batch in step.batches():
                    step.backward(measure(model, batch)["loss"])
            if step.committed:
                optimizer.step()
                found[step.index] = _plain(trainer.evaluate(metric, validation, 2))
                assert model.training and not model[3].training
                if step.index == options.get("stops_at"):
                    step.stop()
        found["end"] = _plain(trainer.evaluate(metric, validation, 2))
    return found


def expected(steps=2, samples=11):
    model, data, found = network().eval(), padded(8), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        measure(model, data.tensors)["loss"].backward()
        optimizer.step()
        found[step] = found["end"] = at_once(model, padded(samples))
    return found


def start(job, size, axes, special=None, **options):
    return [
        job.start(train, axes, options | (special or {}).get(rank, {}), init=False, size=size)
        for rank in range(size)
    ]


def check(workers, **options):
    first, *others = results(workers)
    torch.testing.assert_close(first, expected(**options), atol=1e-9, rtol=0)
    assert all(other == first for other in others)


def released(worker):
    with pytest.raises(ec.Released):
        worker.result()


@pytest.mark.parametrize(
    ("size", "axes", "samples"),
    [
        (3, None, 11),
        pytest.param(3, None, 1, marks=pytest.mark.slow),
        pytest.param(4, {"fsdp": 2}, 1, marks=pytest.mark.slow),
        pytest.param(4, {"fsdp": 2, "tp": 2}, 5, marks=pytest.mark.slow),
    ],
)
def test_every_member_gets_the_mean_over_all_items(warm_job, size, axes, samples):
    check(start(warm_job, size, axes, samples=samples), samples=samples)


@pytest.mark.gpu
@pytest.mark.parametrize("axes", [None, {"fsdp": 2}])
def test_on_the_gpu(warm_job, axes):
    check(start(warm_job, 2, axes, device="cuda"))


def test_a_spare_takes_no_part_and_one_worker_stops_all_after_it(warm_job):
    *seated, spare = start(warm_job, 3, {"fsdp": 2}, {1: {"stops_at": 1}}, steps=9)
    check(seated)
    released(spare)


@pytest.mark.parametrize("dies_at", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_survivors_of_a_kill_begin_again(warm_job, dies_at):
    _, *survivors = start(warm_job, 3, None, {0: {"dies_at": dies_at}})
    check(survivors)


@pytest.mark.parametrize("dies_at", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_the_other_replica_begins_again(warm_job, dies_at):
    _, stranded, *others = start(warm_job, 4, {"fsdp": 2}, {0: {"dies_at": dies_at}})
    check(others)
    if dies_at == 2:
        check([stranded])
    else:
        released(stranded)


def _epochs(comm):
    model, found = network(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    elastic = Elastic(model, optimizer, comm=comm)
    for epoch in range(2):
        for step in elastic.steps(padded(8), 4):
            with step:
                for batch in step.batches():
                    step.backward(measure(model, batch)["loss"])
                if (epoch, step.index, comm.size) == (1, 0, 1):
                    tell()
                    until(comm._worker.voting.joiners_wait, "the joiner")
            if step.committed:
                optimizer.step()
        found.append(elastic.evaluate(lambda batch: measure(model, batch), padded(5), 2)["loss"])
    return found


def test_a_joiner_gets_nan_for_the_loops_that_it_skips(warm_job):
    founder = warm_job.start(_epochs, size=1, max_size=2)
    founder.hear()
    (skipped, last), (first, also_last) = warm_job.start(_epochs).result(), founder.result()
    assert math.isnan(skipped) and math.isfinite(first) and last == also_last


def _mistakes():
    model, data = network(), padded(5)
    optimizer = torch.optim.SGD(model.parameters())
    with Replicas(device="cpu") as replicas:
        with pytest.raises(RuntimeError, match="belongs in or after the loop"):
            replicas.evaluate(len, data, 2)
        with pytest.raises(RuntimeError, match=r"use replicas\.evaluate"):
            replicas.comm.retry(id)
    with Elastic(torch.compile(model, backend="eager"), optimizer) as elastic:
        assert elastic.evaluate(lambda batch: len(elastic.model(batch[0])), data, 2) == 9 / 5
        for arguments, words in [
            ((None, data, 2), "metric must be a function"),
            ((len, [], 2), "the data set is empty"),
            ((len, data, 0), "batch_size must be 1 or more"),
        ]:
            with pytest.raises((TypeError, ValueError), match=words):
                elastic.evaluate(*arguments)
        step = next(steps := elastic.steps(data, 2))
        with pytest.raises(RuntimeError, match="cannot be part of a step"), step:
            elastic.evaluate(len, data, 2)
        steps.close()
    for metric, words in [
        (lambda _: None, "must return a tensor"),
        (lambda batch: batch[1], r"shape \[1, 4\] for one batch and \[2, 4\] for another"),
    ]:
        with (
            pytest.raises((TypeError, ValueError), match=words) as error,
            Elastic(model, optimizer) as elastic,
        ):
            elastic.evaluate(metric, data, 2)
        assert "evaluation samples [" in error.value.__notes__[0] and model.training


def test_mistakes_get_an_error_that_says_what_to_do(warm_job):
    warm_job.start(_mistakes, init=False, controller=None).result()
