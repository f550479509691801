"""Members of `Elastic` and `Replicas` stay alike, and what a loop changes travels or is refused."""

import contextlib
import gc
import logging
import random
import re
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from elastic_models import assert_same, loss_of, mlp, numbered, outcome, prepare_worker
from support.workers import meet, results, tell, until
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations

import elastic_comm as ec
from elastic_comm.torch import Elastic, Replicas


def train(model, optimizer, comm, after, steps=8, state=None, **options):
    with Elastic(model, optimizer, state, comm=comm, **options) as elastic:
        for step in elastic.steps(numbered(), 12, 4, max_steps=steps):
            with step:
                for _, x, y in step.batches():
                    step.backward(loss_of(model, x, y))
            if step.committed:
                optimizer.step()
                after(step)


class _Augmented:
    def __len__(self):
        return 12

    def __getitem__(self, _):
        return torch.rand(()) + np.random.random() + random.random()


def _draw(comm, seed, steps=4, directory=None, exact=False):
    torch.manual_seed(seed + comm.rank)
    model, draws = nn.Linear(1, 1), {}
    optimizer = torch.optim.SGD(model.parameters())
    elastic = Elastic(model, optimizer, comm=comm, checkpoint_dir=directory, exact=exact)
    for step in elastic.steps(_Augmented(), 3, 1, max_steps=steps):
        with step:
            for x in step.batches():
                draws["loading", step.index, *step.indices] = x.item()
                draws["forward", step.index, *step.indices] = torch.rand(()).item()
                step.backward(model(x).sum())
        if step.committed:
            draws["update", step.index] = torch.rand(()).item() + np.random.random()
    return draws


def test_draws_follow_the_seed_and_the_step_at_any_size_and_after_a_resume(warm_job, tmp_path):
    def alone(*arguments):
        return warm_job.start(_draw, *arguments, controller=None).result()

    expected = alone(0)
    assert len(set(expected.values())) == len(expected) == 28
    first, second = warm_job.run(2, _draw, 0)
    assert first | second == second | first == expected
    assert alone(0, 2, tmp_path) | alone(7, 4, tmp_path) == expected
    assert not set(alone(1).values()) & set(expected.values())
    exact = alone(0, 4, None, True)
    assert exact == alone(1, 4, None, True)
    assert exact["forward", 0, 1] == 0.9218429923057556  # Checkpoints rely on it.


def _reject_unlucky_draws(comm):
    model, draws = nn.Linear(1, 1), []
    elastic = Elastic(model, torch.optim.SGD(model.parameters()), comm=comm)
    for step in elastic.steps(torch.ones(1, 1), 1):
        with step:
            for x in step.batches():
                draws.append(torch.rand(()).item())
                step.backward(model(x).sum())
            if len(draws) < 3:
                step.discard()
        assert step.committed == (len(draws) == 3)
    return len(set(draws))


def test_a_step_that_its_rank_discards_draws_anew(warm_job):
    assert warm_job.run(1, _reject_unlucky_draws) == [3]


class _Renormalising(nn.Linear):
    def forward(self, x):
        self.weight.data[0] *= 1 - 1e-3 * x[0, 0].abs()
        return super().forward(x)


def _drift(comm, how, directory):
    model = mlp()
    if how == "forward":
        model[2] = _Renormalising(8, 2).double()
    optimizer = torch.optim.Adam(model.parameters())

    def after(step):
        if step.index == 3 and how == "rate" and comm.rank == 0:
            optimizer.param_groups[0]["lr"] /= 2
        if step.index == 3 and how == "moment":
            optimizer.state[model[2].bias]["exp_avg"][1] += comm.rank
        until(lambda: not list(directory.glob("*.partial")), "the writer")

    train(model, optimizer, comm, after, checkpoint_dir=directory, checkpoint_steps=2)


@pytest.mark.parametrize(
    ("how", "entry", "saved"),
    [
        ("rate", "state['optimizer']['param_groups'][0]['lr'].", [2]),
        ("moment", "state['optimizer']['state'][3]['exp_avg'].", [2]),
        ("forward", "state['model']['2.weight'].", []),
    ],
)
def test_a_difference_is_named_before_a_checkpoint_holds_it(warm_job, tmp_path, how, entry, saved):
    for worker in warm_job.start_all(2, _drift, how, tmp_path):
        with pytest.raises(ec.MismatchError, match=re.escape(f" in {entry}")):
            worker.result()
    assert [int(path.stem[-9:]) for path in tmp_path.glob("*.safetensors")] == saved


def _evaluate_on_rank_0(comm, ends_evaluation):
    model, teacher = mlp(), nn.Sequential(nn.BatchNorm1d(4)).double()
    model.register_forward_pre_hook(lambda _, inputs: teacher(*inputs).detach())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def after(_):
        if comm.rank == 0:
            model.eval().float().double().train(ends_evaluation)  # Which replaces each `grad.data`.
        else:
            model.float().double()

    train(model, optimizer, comm, after, 4, {"teacher": teacher})
    return outcome(model, optimizer)


def test_a_cast_and_back_and_a_teachers_statistics_do_no_harm(warm_job):
    expected = warm_job.start(_evaluate_on_rank_0, True, controller=None).result()
    for found in warm_job.run(2, _evaluate_on_rank_0, True):
        assert_same(found, expected, 1e-7)


def test_a_rank_that_stays_in_evaluation_mode_is_found(warm_job):
    for worker in warm_job.start_all(2, _evaluate_on_rank_0, False):
        with pytest.raises(ec.MismatchError, match=r"model\.training: micro-batch 0 ran in eval"):
            worker.result()


def _await_joiner_after(comm, step, index):
    if comm is not None and step.index == index:
        tell()
        until(comm._worker.voting.joiners_wait, "a joiner")


def _forget_the_scheduler(comm):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    after = lambda step: (scheduler.step(), _await_joiner_after(comm, step, 2))  # noqa: E731
    train(model, optimizer, comm, after)


def test_a_scheduler_that_is_left_out_of_the_state_shows_at_a_join(warm_job):
    initial_member = warm_job.start(_forget_the_scheduler, size=1)
    initial_member.hear()
    with pytest.raises(ec.MismatchError, match=r"\['param_groups'\]\[0\]\['lr'\]"):
        warm_job.start(_forget_the_scheduler).result()
    initial_member.result()


class _Tunable(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        self.head, self.temperature, self.repeats = nn.Linear(8, 2), 1.0, 1
        self.mask, self.cached_rows, self.cache = torch.ones(2), 0, Cache()
        self.register_buffer("shift", torch.zeros(2), persistent=False)

    def forward(self, x):
        x = self.head(self.body(x + self.cache(len(x))))
        return x * self.mask * self.repeats / self.temperature + self.shift


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.table = 0, torch.zeros(0, 1)

    def forward(self, rows):
        if rows > self.rows:
            self.rows, self.table = rows, torch.arange(rows)[:, None]
        return self.table[:rows]


def _change_everything(comm, directory=None, steps=8, joins=False):
    prepare_worker()
    torch.manual_seed(0)
    model, extra = _Tunable().double(), nn.Parameter(torch.ones(()).double())
    model.head.register_forward_hook(lambda _, __, out: out * extra)
    model.body.requires_grad_(False)
    optimizer = torch.optim.Adam(model.head.parameters(), 0.01)

    def after(step):
        if step.index == 1:
            model.body.requires_grad_(True)
            optimizer.add_param_group({"params": model.body[0].parameters(), "lr": 0.02})
            optimizer.param_groups[0]["params"].append(extra)
            optimizer.param_groups[0]["betas"] = 0.5, 0.9
            model.body[1].eval()
            model.body[2].p, model.temperature, model.repeats = 0.1, 2.0, 3
            model.mask, model.shift[0] = torch.tensor([1.0, 0.5]), 0.25
        _await_joiner_after(comm if joins else None, step, 3)

    options = {"exact": True, "checkpoint_dir": directory}
    train(model, optimizer, comm, after, steps, {"extra": extra}, **options)
    return outcome(model, optimizer) | {"extra": extra.detach().numpy()}


def test_what_a_loop_changes_reaches_a_joiner_and_a_resumed_run(warm_job, tmp_path):
    def alone(*arguments):
        return warm_job.start(_change_everything, *arguments, controller=None).result()

    initial_member = warm_job.start(_change_everything, None, 8, True, size=1)
    initial_member.hear()
    members, expected = [initial_member, warm_job.start(_change_everything)], alone()
    alone(tmp_path, 4)
    for found in (*results(members), alone(tmp_path)):
        assert_same(found, expected)


def _thaw_by_loop(comm, directory, loops, at_once=False):
    model = mlp()
    optimizer = torch.optim.Adam(model[2].parameters(), 0.01)
    thaw = lambda: optimizer.add_param_group({"params": model[0].parameters()})  # noqa: E731
    if at_once:
        thaw()
    with Elastic(model, optimizer, comm=comm, checkpoint_dir=directory) as elastic:
        for _ in range(loops):
            for step in elastic.steps(numbered(), 50):
                with step:
                    for _, x, y in step.batches():
                        step.backward(loss_of(model, x, y))
                if step.committed:
                    optimizer.step()
                    if len(optimizer.param_groups) == 1:
                        thaw()
    return outcome(model, optimizer)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_group_from_an_earlier_loop_is_resumed(warm_job, tmp_path, at_once):
    def alone(*arguments):
        return warm_job.start(_thaw_by_loop, *arguments, controller=None).result()

    alone(tmp_path, 2)
    assert_same(alone(tmp_path, 3, at_once), alone(None, 3))


def _replace_the_optimizer(comm):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    for step in Elastic(model, optimizer, comm=comm).steps(numbered(), 12):
        with step:
            for _, x, y in step.batches():
                step.backward(loss_of(model, x, y))
        if step.committed:
            optimizer = torch.optim.Adam(model.parameters()) if step.index == 2 else optimizer
            optimizer.step()


def _idle(*_):
    pass


def _changes_that_cannot_travel(comm, directory):
    stranger = {"params": [nn.Parameter(torch.ones(3))]}
    for number, (change, sentence) in enumerate(
        [
            (lambda m, _: m.float(), "0.weight is now float32[8, 4] on cpu, not float64[8, 4]"),
            (lambda m, _: m.__setitem__(1, nn.ReLU()), "the model's 1 is now ReLU, not Tanh"),
            (lambda m, _: m.append(nn.Tanh()), "the model's 3 is now Tanh, not missing"),
            (
                lambda m, _: setattr(m[2], "bias", nn.Parameter(m[2].bias + 1)),
                "2.bias is now another",
            ),
            (lambda m, _: m.register_buffer("new", torch.ones(1)), "new is now float32[1]"),
            (lambda m, _: parametrizations.weight_norm(m[0]), "the model's 0 is now Parametrized"),
            (lambda m, _: setattr(m, "activation", torch.tanh), "activation is now tanh, not relu"),
            (lambda m, _: m[0].register_forward_hook(_idle), "hook _idle on the model's 0."),
            (lambda m, _: m.register_full_backward_pre_hook(_idle), "hook _idle on the model."),
            (lambda m, _: m[2].bias.register_hook(_idle), "hook _idle on the parameter 2.bias."),
            (
                lambda m, _: m[0].bias.register_post_accumulate_grad_hook(_idle),
                "added the hook _idle on the parameter 0.bias.",
            ),
            (lambda _, o: o.register_step_post_hook(_idle), "hook _idle on the optimizer."),
            (lambda _, o: o.handle.remove(), "removed the hook _idle on the optimizer."),
            (lambda _, o: o.add_param_group(stranger), "a new parameter, float32[3]"),
            (
                lambda _, o: o.param_groups[0].update(log=Path()),
                "param_groups[0]['log'] is of type",
            ),
            (lambda _, o: o.scheduler.step(), "a scheduler has changed the lr"),
        ]
    ):
        model, ran = mlp(), []
        model.activation = torch.relu
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer.handle = optimizer.register_step_pre_hook(_idle)

        def after(step, call=(change, model, optimizer), ran=ran):
            ran.append(step.index)
            call[1][0].weight.register_hook(_idle).remove()
            if step.index == 1:
                call[0](*call[1:])

        options = {"checkpoint_dir": directory / str(number), "checkpoint_steps": 2}
        with pytest.raises((RuntimeError, TypeError), match=re.escape(sentence)):
            train(model, optimizer, comm, after, **options)
        assert ran == [0, 1] and not list(options["checkpoint_dir"].iterdir())
    with pytest.raises(RuntimeError, match="optimizer was bound anew"):
        _replace_the_optimizer(comm)
    embedding = nn.Sequential(nn.Embedding(4, 4, max_norm=1))
    with pytest.raises(ValueError, match="module '0' has max_norm"):
        Elastic(embedding, torch.optim.SGD(embedding.parameters()), comm=comm)


def test_a_change_that_cannot_travel_is_refused_by_name_at_once(warm_job, tmp_path):
    warm_job.run(1, _changes_that_cannot_travel, tmp_path)


def _pass(elastic, optimizer, after=lambda: None, data=None):
    for step in elastic.steps(data or numbered(), 20):
        with step:
            for _, x, y in step.batches():
                step.backward(loss_of(elastic.model, x, y))
        if step.committed:
            optimizer.step()
            after()


def _hook_around_a_fault(comm, when):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    elastic, first = Elastic(model, optimizer, comm=comm), comm.generation

    def register(change):
        if when == "on change" and change.generation > first:
            model.register_forward_hook(_idle)

    comm.on_change(register)
    for step in elastic.steps(numbered(), 20, max_steps=3):
        with step:
            handle = model[0].register_forward_hook(_idle)
            with handle if when != "leaks" else contextlib.nullcontext():
                if (step.index, comm.generation) == (1, first):
                    comm.revoke()
                for _, x, y in step.batches():
                    step.backward(loss_of(model, x, y))
                comm.barrier()
            handle.remove()
        if step.committed:
            optimizer.step()
    return len(model._forward_hooks)


def _hooks_around_faults(comm):
    assert _hook_around_a_fault(comm, "on change") == 1
    with pytest.raises(RuntimeError, match="added the hook _idle on the model's 0"):
        _hook_around_a_fault(comm, "leaks")


def test_a_hook_that_a_fault_leaves_behind_is_refused_but_not_a_callbacks(warm_job):
    warm_job.run(1, _hooks_around_faults)


def _mistakes_around_loops(comm, directory):
    model, averages = mlp(), {"bias": torch.zeros(2)}
    adam = torch.optim.Adam(model.parameters())
    elastic = Elastic(model, adam, averages, comm=comm)
    with pytest.raises(RuntimeError, match=r"^state\['bias'\] was bound anew"):
        _pass(elastic, adam, lambda: averages.update(bias=averages["bias"] + 1))
    elastic = Elastic(model, adam, comm=comm)
    _pass(elastic, adam)
    adam = torch.optim.Adam(model.parameters(), 0.1)
    with pytest.raises(RuntimeError, match=r"^adam was bound anew"):
        _pass(elastic, adam)
    with pytest.raises(ec.ConfigError, match="pass its communicator as comm="):
        Elastic(model, adam)

    def saving(name):
        return Elastic(model, adam, comm=comm, checkpoint_dir=directory / name)

    _pass(saving("folds"), adam)
    with pytest.raises(ValueError, match="another Elastic of this run"):
        _pass(saving("folds"), adam)
    elastic, scheduler = saving("epochs"), torch.optim.lr_scheduler.StepLR(adam, 1)
    _pass(elastic, adam)
    scheduler.step()
    with pytest.raises(RuntimeError, match="a scheduler has changed the lr"):
        _pass(elastic, adam)


def test_mistakes_around_and_between_loops_are_refused(warm_job, tmp_path):
    warm_job.run(1, _mistakes_around_loops, tmp_path)


def _on_a_split(comm, directory, first):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    data = torch.utils.data.Subset(numbered(), range(first, first + 40))
    _pass(Elastic(model, optimizer, comm=comm, checkpoint_dir=directory), optimizer, data=data)


def test_a_resume_on_another_split_is_refused(warm_job, tmp_path):
    for _ in range(2):
        warm_job.start(_on_a_split, tmp_path, 0, controller=None).result()
    with pytest.raises(ValueError, match="Subset's indices"):
        warm_job.start(_on_a_split, tmp_path, 1, controller=None).result()


def _with_options(comm, rate=0.1, **options):
    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("elastic_comm").addHandler(handler)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    train(model, optimizer, comm, lambda step: _await_joiner_after(comm, step, 1), **options)
    return warnings


def _joiner(comm, options):
    return _with_options(comm, **options)


@pytest.mark.parametrize(
    ("options", "sentence"),
    [
        ({"checkpoint_dir": None}, "checkpoint_dir is None, not given"),
        ({"checkpoint_dir": "other"}, r"checkpoint_dir is \S+other, not \S+own"),
        ({"keep_checkpoints": 1}, "keep_checkpoints is 1, not 3"),
    ],
)
def test_a_joiner_that_would_save_differently_is_refused(warm_job, tmp_path, options, sentence):
    initial_member = warm_job.start(_joiner, {"checkpoint_dir": tmp_path / "own"}, size=1)
    initial_member.hear()
    name = options.get("checkpoint_dir", "own")
    with pytest.raises(ec.MismatchError, match=sentence):
        warm_job.start(_joiner, options | {"checkpoint_dir": name and tmp_path / name}).result()
    initial_member.result()


def test_a_joiner_says_which_of_its_hyperparameters_give_way(warm_job):
    initial_member = warm_job.start(_joiner, {}, size=1)
    initial_member.hear()
    said = "the job overrides this script: lr of the optimizer's group 0 is 0.1, not 0.5"
    assert results([initial_member, warm_job.start(_joiner, {"rate": 0.5})]) == [[], [said]]


def _close_and_look(comm):
    gc.disable()
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    elastic = Elastic(model, optimizer, comm=comm)
    for step in elastic.steps(numbered(), 12, max_steps=2):
        with step:
            for _, x, y in step.batches():
                step.backward(loss_of(model, x, y))
        assert step.committed
    bucket, gradient = (
        weakref.ref(elastic._gradients._buckets[0].flat),
        model[0].weight.grad.clone(),
    )
    elastic.close()
    assert bucket() is None and torch.equal(model[0].weight.grad, gradient)
    weight = weakref.ref(model[0].weight)
    del model, optimizer, elastic, step
    assert weight() is None


def test_closing_frees_the_buckets_and_holds_on_to_no_weight(warm_job):
    warm_job.run(2, _close_and_look)


def _sharded(how, seed=0, steps=6):
    with Replicas(fsdp=2, device="cpu") as replicas:
        model, draws = fully_shard(mlp(seed), mesh=replicas.mesh), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in replicas.steps(model, optimizer, numbered(), 12, max_steps=steps):
            with step:
                for _, x, y in step.batches():
                    step.backward(loss_of(model, x, y))
            if step.committed:
                optimizer.step()
                draws.append(torch.rand(()).item())
                model(x)  # An evaluation, after which FSDP2 keeps whole parameters.
                if replicas.comm.rank == 1 and step.index == how:
                    optimizer.param_groups[0]["params"][0].to_local().data[0] += 1
                if how == "cast" and step.index == 2:
                    meet(4)  # Or its error may fail a peer's evaluation.
                    model.register_buffer("new", torch.ones(1))
                if how == "nan":
                    optimizer.param_groups[0]["lr"] = float("nan")
        return draws, [each.to_local().detach().numpy().tobytes() for each in model.parameters()]


@pytest.mark.parametrize(
    ("how", "steps", "error", "sentence"),
    [
        (2, 10**6, ec.MismatchError, r"rank 3 .* from rank 1 .* in state\['model'\]\['0.weight'\]"),
        (5, 6, ec.MismatchError, r"in state\['model'\]\['0.weight'\]"),
        ("cast", 6, RuntimeError, "the model's new is now"),
        ("nan", 6, FloatingPointError, "the model's 0.weight"),
    ],
    ids=["running", "at the end", "structure", "not finite"],
)
def test_replicas_that_go_wrong_stop_and_say_how(warm_job, how, steps, error, sentence):
    for worker in warm_job.start_all(4, _sharded, how, 0, steps, init=False):
        with pytest.raises(error, match=sentence):
            worker.result()


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 59])
def test_a_majority_of_replicas_refills_the_odd_worker(warm_job, step):
    found = warm_job.run(6, _sharded, step, 0, 60, init=False)
    assert found[0] == found[2] == found[4] and found[1] == found[3] == found[5]


def test_updates_of_replicas_draw_alike_and_by_the_seed(warm_job):
    jobs = [warm_job.start_all(2, _sharded, None, s, init=False, job=f"seed-{s}") for s in (0, 1)]
    (first, second), (reseeded, _) = ([draws for draws, _ in results(each)] for each in jobs)
    assert first == second and len({*first, *reseeded}) == 12
