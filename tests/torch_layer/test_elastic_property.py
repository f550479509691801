"""Random models at random sizes, through kills, joins and resumes, against one plain process.

A seed decides everything. `make test-soak` runs many more of them than `make test`.
"""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from elastic_models import assert_same, prepare_worker
from support.workers import die, hear, results, tell, until
from torch import nn

import elastic_comm as ec
from elastic_comm.state.seeds import Seeds, Use
from elastic_comm.torch import Elastic
from elastic_comm.torch.data.schedule import Schedule
from elastic_comm.torch.elastic import buckets

STEPS, PAUSES, WORDS, LENGTH = 16, (1, 4, 7, 10, 13), 11, 6


def draw_case(seed):
    chance = random.Random(seed)
    flags = ("dropout", "norm", "tied", "frozen", "noise", "exact", "plain")
    case = SimpleNamespace(seed=seed, **{name: chance.random() < 0.5 for name in flags})
    case.samples, case.batch = chance.randint(20, 50), chance.randint(5, 14)
    case.micro_batch = chance.choice([None, 1, 2, 3, 5])
    if case.micro_batch is None:  # Then a rank's share, and so what these two do, follows the size.
        case.dropout = case.norm = case.exact = False
    else:
        case.plain = False
    case.optimizer = chance.choice([torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
    case.smoothing, case.thaws_at = chance.choice([0, 0.1]), chance.randrange(STEPS)
    case.saves_every = chance.randint(1, 5)
    return case, chance


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(WORDS, 5), nn.Linear(5, 5, bias=False)
        self.norm = nn.BatchNorm1d(5) if case.norm else nn.Identity()
        self.dropout, self.head = nn.Dropout(0.3 * case.dropout), nn.Linear(5, WORDS)
        if case.tied:
            self.head.weight = self.embedding.weight
        self.hidden.requires_grad_(not case.frozen)

    def forward(self, x):
        return self.head(self.dropout(self.norm(self.hidden(self.embedding(x.flatten())).tanh())))


def build(case):
    torch.manual_seed(case.seed)
    model = Model(case).double()
    x, y = torch.randint(WORDS, (2, case.samples, LENGTH))
    y[torch.arange(LENGTH) >= torch.randint(LENGTH + 1, (case.samples, 1))] = -100
    optimizer = case.optimizer([each for each in model.parameters() if each.requires_grad], 0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)
    return model, optimizer, scheduler, torch.utils.data.TensorDataset(x, y)


def update(case, step, model, optimizer, scheduler):
    for parameter in model.parameters():
        if case.noise and parameter.grad is not None:
            parameter.grad.add_(torch.randn_like(parameter), alpha=0.01 * random.random())
    optimizer.step()
    scheduler.step()
    if case.frozen and step == case.thaws_at:
        optimizer.add_param_group({"params": model.hidden.requires_grad_().weight, "lr": 0.01})
        model.dropout.p /= 2


def weights(model):
    return {name: each.detach().numpy() for name, each in model.named_parameters()}


def plain_process(case):
    """It takes only the order of the samples and the seeds from the library."""
    model, optimizer, scheduler, data = build(case)
    seeds = Seeds()
    if not case.exact:
        seeds.read_torch()
    schedule = Schedule(len(data), case.batch, case.micro_batch, STEPS, seeds=seeds)
    for step in range(STEPS):
        model.zero_grad()
        batches = schedule.share(step, 0, 1)
        labels = sum(int((data[batch.indices][1] >= 0).sum()) for batch in batches)
        for batch in batches:
            x, y = data[batch.indices]
            schedule.seed_generators(None, Use.MICRO_BATCH, step, batch.number)
            options = {"reduction": "sum", "label_smoothing": case.smoothing}
            (F.cross_entropy(model(x), y.flatten(), **options) / max(labels, 1)).backward()
        schedule.seed_generators(None, Use.AFTER, step)
        update(case, step, model, optimizer, scheduler)
    return weights(model)


def member(comm, case, directory, pauses):
    prepare_worker()
    buckets.BUCKET_BYTES = 1024
    model, optimizer, scheduler, data = build(case)
    options = {
        "exact": case.exact,
        "checkpoint_dir": directory,
        "checkpoint_steps": case.saves_every,
    }
    elastic, order = Elastic(model, optimizer, {"lr": scheduler}, comm=comm, **options), None
    for step in elastic.steps(data, case.batch, case.micro_batch, max_steps=STEPS):
        with step:
            for x, y in step.batches():
                loss = F.cross_entropy(model(x), y.flatten(), label_smoothing=case.smoothing)
                loss.backward() if case.plain else step.backward(loss)
                if order == "die in a step":
                    die()
            if order == "die in a step":
                die()
        if step.committed:
            if step.index in pauses:
                tell()
                order = hear()
            if order == "die in the update":
                die()
            update(case, step.index, model, optimizer, scheduler)
            if order == "admit":
                until(comm._worker.voting.joiners_wait, "a joiner")
                order = None
            if order == "leave":
                comm.leave()
    return weights(model)


def run_through_faults(job, case, chance, directory):
    def found(pauses):
        return job.start_all(chance.randint(1, 4), member, case, directory, pauses)

    members = found(PAUSES)
    for number in range(len(PAUSES)):
        for each in members:
            each.hear()
        later = PAUSES[number + 1 :]
        possible = ["join"] * 2 * (len(members) < 5) + ["kill"] * 3 * (len(members) > 1)
        event = chance.choice([*possible, "kill all", "all leave"])
        print(f"after step {PAUSES[number]}, with {len(members)} members: {event}")
        if event == "kill":
            victim = members.pop(chance.randrange(len(members)))
            victim.tell(chance.choice(["die in a step", "die in the update"]))
        order = {"join": "admit", "kill all": "die in the update", "all leave": "leave"}.get(event)
        for each in members:
            each.tell(order)
        if event == "join":
            members.append(job.start(member, case, directory, later))
        elif event != "kill":
            for each in members:
                if event == "all leave":
                    with pytest.raises(ec.Released):
                        each.result()
                each.exit_code()
            members = found(later)
    return results(members)


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(4, 100))]
)
def test_any_history_ends_with_the_weights_of_one_plain_process(warm_job, tmp_path, seed):
    case, chance = draw_case(seed)
    print(case)
    first, *others = run_through_faults(warm_job, case, chance, tmp_path)
    assert_same(first, plain_process(case), 1e-7)
    for other in others:
        assert_same(other, first)
