"""A step's gradient is that of its whole batch, however its labels are padded and shared out."""

import math

import padded_losses as cases
import pytest
import torch
from backend_checks import whole
from padded_losses import BATCH, IGNORED, cross_entropy, language_model, padded_data
from support.workers import results
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from elastic_comm.torch import Elastic, Replicas


@pytest.mark.parametrize(("size", "micro_batch_size"), [(1, None), (1, 2), (3, None), (3, 2)])
def test_every_loss_gives_the_gradient_of_the_whole_batch(warm_job, size, micro_batch_size):
    first, *others = warm_job.run(size, cases.check_all_ways, "cpu", micro_batch_size)
    assert all(other == first for other in others)


def test_exact_losses_and_weights_have_the_same_bits_at_any_size(warm_job):
    check = cases.check_all_ways, "cpu", 2, True
    workers = [warm_job.start(*check, controller=None)]
    first, *others = results(workers + [warm_job.start(*check, size=4) for _ in range(4)])
    assert all(other == first for other in others)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_loss_counts_by_its_labels(warm_job, backend):
    workers = warm_job.start_all(2, cases.check_compiled, "cpu", backend)
    assert [worker.result(280) for worker in workers] == [None, None]


def _accumulate_plainly(comm):
    model, data = language_model(), torch.utils.data.Subset(padded_data(), range(8, 20))
    elastic = Elastic(model, torch.optim.SGD(model.parameters()), comm=comm)
    for step in elastic.steps(data, BATCH, 4, shuffle=False):
        with step:
            for x, y in step.batches():
                cross_entropy(model, x, y).backward()
        assert step.committed
    means = [cross_entropy(model, *data[list(range(i, i + 4))]) for i in (0, 4, 8)]
    expected = torch.autograd.grad(sum(means) / 3, list(model.parameters()))
    torch.testing.assert_close([each.grad for each in model.parameters()], list(expected))
    with pytest.raises(RuntimeError, match=r"needs step.backward\(loss\)"):
        _ = step.loss


def test_plain_backward_with_micro_batches_is_plain_accumulation(warm_job):
    warm_job.run(2, _accumulate_plainly)


def _conjugate(comm, micro_batch_size):
    torch.manual_seed(0)
    model = torch.nn.ParameterList([torch.randn(1, 4, dtype=torch.cdouble)])
    data = torch.randn(6, 4, dtype=torch.cdouble)
    [expected] = torch.autograd.grad((data @ model[0].mH).abs().mean(), model[0])
    elastic = Elastic(model, torch.optim.SGD(model.parameters()), comm=comm)
    for step in elastic.steps(data, 6, micro_batch_size):
        with step:
            for x in step.batches():
                (x @ model[0].mH).abs().mean().backward()
        assert step.committed
    torch.testing.assert_close(model[0].grad, expected.resolve_conj())


@pytest.mark.parametrize(("size", "micro_batch_size"), [(1, 2), (2, 2), (2, None)])
def test_a_gradient_with_the_conjugate_bit(warm_job, size, micro_batch_size):
    warm_job.run(size, _conjugate, micro_batch_size)


def _bad_calls(comm):
    model = language_model()
    elastic = Elastic(model, torch.optim.SGD(model.parameters()), comm=comm)
    for step in elastic.steps(padded_data(), BATCH, max_steps=1):
        with step:
            with pytest.raises(RuntimeError, match="belongs inside"):
                step.backward(torch.zeros(()))
            for x, y in step.batches():
                loss = cross_entropy(model, x, y)
                for arguments, sentence in [
                    ((loss.item(),), "one element, not float"),
                    ((loss.expand(3),), r"one element, not \[3\]"),
                    ((loss, y != IGNORED), "count must be one number"),
                    ((loss, -1), "0 or more"),
                    ((loss, math.nan), "0 or more"),
                ]:
                    with pytest.raises((TypeError, ValueError), match=sentence):
                        step.backward(*arguments)
                with pytest.raises(RuntimeError, match="known only after"):
                    _ = step.loss
                step.backward(loss)
        assert step.committed and step.loss == pytest.approx(loss.item())


def test_bad_calls_of_backward_say_what_is_wrong(warm_job):
    warm_job.run(1, _bad_calls)


def _in_replicas(axes, micro_batch_size):
    with Replicas(**axes, device="cpu") as replicas:
        model, plain, data = language_model(), language_model(), padded_data()
        if "tp" in axes:
            plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
            parallelize_module(model, replicas.mesh, plan)
        else:
            fully_shard(model, mesh=replicas.mesh)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        options = {"shuffle": False, "epochs": 2}
        for step in replicas.steps(model, optimizer, data, BATCH, micro_batch_size, **options):
            with step:
                for x, y in step.batches():
                    if step.epoch:
                        cases.in_two_halves(step, model, x, y)
                    else:
                        step.backward(cross_entropy(model, x, y))
            assert step.committed
            optimizer.step()
            batch = [each[BATCH * step.index_in_epoch :][:BATCH] for each in data.tensors]
            loss, gradients = cases.whole_batch(cross_entropy, plain, batch)
            torch._foreach_sub_([each.data for each in plain.parameters()], gradients)
            torch.testing.assert_close(step.loss, loss, equal_nan=True)
        torch.testing.assert_close(whole(model), whole(plain))
    return step.index


@pytest.mark.parametrize(
    ("axes", "micro_batch_size"), [({"fsdp": 2}, None), ({"fsdp": 2}, 2), ({"tp": 2}, 2)], ids=str
)
def test_replicas_count_by_labels_too(warm_job, axes, micro_batch_size):
    assert warm_job.run(4, _in_replicas, axes, micro_batch_size, init=False) == [5] * 4
