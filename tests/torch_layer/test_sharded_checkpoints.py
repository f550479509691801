"""Checkpoints of `Replicas`: at other meshes, to and from `Elastic`, and with shards missing."""

import resource
import shutil
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from backend_checks import shard
from elastic_models import adam_with_schedule, flip_last_byte, loss_of, mlp, numbered
from ml_dtypes import bfloat16
from support.workers import die, results
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import elastic_comm as ec
from elastic_comm.snapshots.slots import Pool
from elastic_comm.torch import Elastic, Replicas
from elastic_comm.torch.checkpoint.export import export_weights

FSDP, TP, BOTH = {"fsdp": 2}, {"tp": 2}, {"fsdp": 2, "tp": 2}


def network(outputs=1):
    """Most meshes cut it unevenly, and leave some workers nothing of its last layer."""
    torch.manual_seed(0)
    layers = [nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, outputs)]
    return nn.Sequential(*layers).double()


class Average:
    """It has no tensors until its first update."""

    def __init__(self):
        self.weights = {}

    def update(self, model):
        for name, weight in model.state_dict().items():
            self.weights[name] = 0.5 * (weight + self.weights.get(name, weight))

    def state_dict(self):
        return self.weights

    def load_state_dict(self, weights):
        self.weights = weights


def whole(tensor):
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return tensor.detach().cpu().numpy()


def train(axes, directory, steps, events=None, device="cpu", averages=False, **options):
    """With `Elastic` where there are no axes. A second model has an optimizer of its own."""
    torch.set_num_threads(1)
    replicas = axes and Replicas(**axes, device=device)
    model, second, average = network().to(device), network(3).to(device), Average()
    if replicas:
        shard(model, replicas.mesh), shard(second, replicas.mesh)
    optimizer = torch.optim.NAdam(model.parameters(), lr=0.01, foreach=False)
    momentum = torch.optim.SGD(second.parameters(), lr=0.01, momentum=0.9, foreach=False)
    scheduler, tally = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9), np.zeros(2)
    state = {"second": second, "momentum": momentum, "scheduler": scheduler, "tally": tally}
    state |= {"average": average} if averages else {}
    data = torch.randn(23, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    options["checkpoint_dir"], ran = directory, []
    with replicas or Elastic(model, optimizer, state, **options) as trainer:
        if replicas:
            loop = replicas.steps(
                model, optimizer, data, 8, 2, state=state, max_steps=steps, **options
            )
        else:
            loop = trainer.steps(data, 8, 2, max_steps=steps)
        for step in loop:
            with step:
                for rows in step.batches():
                    x, y = rows.to(device).split(5, dim=1)
                    step.backward((model(x) + second(x) - y).square().mean())
                if step.index in (events or {}):
                    events[step.index](SimpleNamespace(step=step, comm=trainer.comm))
            if step.committed:
                optimizer.step(), momentum.step(), scheduler.step(), average.update(model)
                tally += torch.rand(2).numpy()
                ran.append(step.index)
                if ("after", step.index) in (events or {}):
                    events["after", step.index](SimpleNamespace(step=step, comm=trainer.comm))
        found = {f"model {name}": value for name, value in model.state_dict().items()}
        found |= {f"second {name}": value for name, value in second.state_dict().items()}
        found |= average.weights if averages else {}
        return ran, {name: whole(value) for name, value in found.items()} | {"tally": tally}


def _train(axes, directory, steps, options):
    return train(axes, directory, steps, **options)


def start(job, size, axes, directory, steps, events=None, **options):
    """`events` has, for some ranks, what happens in some steps."""
    return [
        job.start(
            *(_train, axes, directory, steps, {**options, "events": (events or {}).get(rank)}),
            init=False,
            size=size,
            local_rank=rank,
        )
        for rank in range(size)
    ]


def run(job, *arguments, **options):
    """Each run is over before the next begins."""
    workers = start(job, *arguments, **options)
    outcomes = results(workers)
    assert [worker.exit_code() for worker in workers] == [0] * len(workers)
    return outcomes


def assert_as_undisturbed(job, outcomes, ran, **options):
    alone = job.start(_train, None, None, ran[-1] + 1, options, init=False, controller=None)
    expected = alone.result()[1]
    for found_ran, found in outcomes:
        assert found_ran == ran
        torch.testing.assert_close(found, expected, atol=1e-9, rtol=0)


def shards(directory):
    """The step and the position of each file."""
    names = (path.name.replace(".", "-").split("-") for path in directory.iterdir())
    return sorted((int(words[3]), int(words[7])) for words in names)


def _through(job, directory, meshes, **options):
    for number, (size, axes) in enumerate(meshes):
        outcomes = run(job, size, axes, directory, 2 * number + 2, **options)
    assert_as_undisturbed(job, outcomes, [2 * number, 2 * number + 1], **options)
    return outcomes[0][1]


def test_a_run_resumes_at_other_meshes_and_under_elastic(warm_job, tmp_path):
    meshes = [(1, None), (4, BOTH), (3, {"fsdp": 3}), (1, None)]
    _through(warm_job, tmp_path, meshes)


@pytest.mark.slow
def test_a_state_that_is_made_lazily_follows_its_parameters_to_any_mesh(warm_job, tmp_path):
    meshes = [(4, TP), (4, FSDP), (4, {"fsdp": 4}), (4, BOTH), (4, BOTH), (2, TP)]
    found = _through(warm_job, tmp_path / "saved", meshes, averages=True)
    export_weights(tmp_path / "saved", tmp_path / "weights.safetensors")
    model = network()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "weights.safetensors"))
    assert all((found[f"model {k}"] == v.numpy()).all() for k, v in model.state_dict().items())


@pytest.mark.gpu
def test_shards_on_the_gpu_resume_under_elastic_and_back(warm_job, tmp_path):
    _through(warm_job, tmp_path, [(2, FSDP), (1, None), (2, TP)], device="cuda")


def _await_writer(_):
    for thread in threading.enumerate():
        if thread.name == "checkpoint":
            thread.join()


@pytest.mark.slow
def test_intervals_pruning_and_shards_that_are_missing_or_damaged(warm_job, tmp_path):
    events = dict.fromkeys(range(4), dict.fromkeys(range(9), _await_writer))
    run(warm_job, 4, FSDP, tmp_path, 9, events, checkpoint_steps=2)
    assert shards(tmp_path) == [(step, position) for step in (6, 8, 9) for position in (0, 1)]
    *_, damaged, _, missing = sorted(tmp_path.iterdir())
    missing.unlink()
    flip_last_byte(damaged)
    assert_as_undisturbed(warm_job, run(warm_job, 2, FSDP, tmp_path, 10), [6, 7, 8, 9])
    assert damaged.exists() and (9, 0) not in shards(tmp_path)
    for path in tmp_path.glob("*shard-0*"):
        path.unlink()
    with pytest.raises(ValueError, match="only 1 of its 2 shards are there"):
        run(warm_job, 2, FSDP, tmp_path, 10)


def _leave(event):
    event.comm.leave()


def _die(_):
    die()


def _ends(workers):
    found = []
    for worker in workers:
        with pytest.raises((ec.Released, ec.JobEnded)) as end:
            worker.result()
        found.append(end.type)
        worker.exit_code()
    return found


def test_a_leaver_and_the_peer_that_it_strands_each_save_their_shard(warm_job, tmp_path):
    ends = _ends(start(warm_job, 2, FSDP, tmp_path, 9, {1: {2: _leave}}))
    assert ends == [ec.JobEnded, ec.Released] and shards(tmp_path) == [(3, 0), (3, 1)]
    assert_as_undisturbed(warm_job, run(warm_job, 2, TP, tmp_path, 5), [3, 4])


@pytest.mark.slow
def test_the_second_replica_saves_once_the_first_has_left(warm_job, tmp_path):
    events = {0: {1: _leave}, 2: {4: _leave}, 3: {4: _leave}}
    workers = start(warm_job, 4, FSDP, tmp_path, 9, events)
    _ends(workers)
    assert {(5, 0), (5, 1)} <= set(shards(tmp_path))
    assert_as_undisturbed(warm_job, run(warm_job, 2, FSDP, tmp_path, 7), [5, 6])


@pytest.mark.slow
def test_a_run_that_dies_before_its_first_checkpoint_is_complete_starts_afresh(warm_job, tmp_path):
    survivor, victim = start(warm_job, 2, FSDP, tmp_path, 9, {1: {2: _die}})
    assert victim.exit_code() == -signal.SIGKILL and _ends([survivor]) == [ec.JobEnded]
    assert_as_undisturbed(warm_job, run(warm_job, 2, FSDP, tmp_path, 3), [0, 1, 2])
    assert shards(tmp_path) == [(3, 0), (3, 1)]


def _raise(_):
    raise ValueError("a damaged image")


@pytest.mark.parametrize("axes", [None, pytest.param(FSDP, marks=pytest.mark.slow)])
def test_a_step_that_fails_everywhere_leaves_a_checkpoint(warm_job, tmp_path, axes):
    for worker in start(warm_job, 2, axes, tmp_path, 9, {0: {3: _raise}, 1: {3: _raise}}):
        with pytest.raises((ValueError, ec.JobEnded)):
            worker.result()
        worker.exit_code()
    assert_as_undisturbed(warm_job, run(warm_job, 1, None, tmp_path, 5), [3, 4])


@pytest.mark.slow
def test_a_worker_that_fails_in_its_update_and_its_peer_save_the_same_snapshot(warm_job, tmp_path):
    events = {1: {("after", 2): _raise}}
    peer, failing = start(warm_job, 2, FSDP, tmp_path, 9, events)
    with pytest.raises(ValueError, match="a damaged image"):
        failing.result()
    assert _ends([peer]) == [ec.JobEnded] and failing.exit_code() == 0
    [(steps, _)] = [each for each in shards(tmp_path) if each[1] == 1]
    assert_as_undisturbed(warm_job, run(warm_job, 2, FSDP, tmp_path, 4), list(range(steps, 4)))


@pytest.mark.slow
@pytest.mark.parametrize("axes", [None, FSDP])
def test_an_error_after_the_very_last_commit_saves_a_snapshot(warm_job, tmp_path, axes):
    events = {rank: {("after", 3): _raise} for rank in (0, 1)}
    for worker in start(warm_job, 2, axes, tmp_path, 4, events):
        with pytest.raises(ValueError, match="a damaged image"):
            worker.result()
        worker.exit_code()
    [(ran, _)] = outcomes = run(warm_job, 1, None, tmp_path, 4)
    assert 0 < ran[0] <= 3
    assert_as_undisturbed(warm_job, outcomes, ran)


@pytest.mark.slow
def test_after_a_restart_a_shard_comes_from_the_host_that_has_it(warm_job, monkeypatch):
    """The test holds the snapshots, as three launchers would. The spare's has those of rank 0."""
    pools = [Pool(1) for _ in range(3)]

    def start_on(hosts, events, *, restarted):
        for rank, host in enumerate(hosts):
            for name, value in pools[host].environment(restarted=restarted).items():
                monkeypatch.setenv(name, value)
            settings = {"size": len(hosts), "job": f"{warm_job.name}-{restarted}"}
            settings |= {"init": False, "local_rank": rank, "launch_id": f"{restarted}-{rank}"}
            yield warm_job.start(_train, FSDP, None, 6, {"events": events}, **settings)

    for worker in list(start_on([0, 1], {4: _die}, restarted=False)):
        worker.exit_code()
    saved = pools[0].newest().steps
    *workers, spare = start_on([1, 2, 0], None, restarted=True)
    assert_as_undisturbed(warm_job, results(workers), list(range(saved, 6)))
    assert saved > 0 and _ends([spare]) == [ec.Released]
    for pool in pools:
        pool.close()


def _stop(event):
    event.step.stop()


def test_elastic_stops_after_a_commit_and_stays_stopped(warm_job, tmp_path):
    stopped = run(warm_job, 2, None, tmp_path, 9, {1: {("after", 2): _stop}})
    assert_as_undisturbed(warm_job, stopped, [0, 1, 2])
    [(ran, found)] = run(warm_job, 1, None, tmp_path, 9)
    assert ran == []
    torch.testing.assert_close(found, stopped[0][1], atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("events", "later_steps"), [(None, 3), ({1: {2: _stop}}, 9), ({1: {("after", 2): _stop}}, 9)]
)
def test_a_run_with_nothing_left_to_do_ends_with_the_saved_model(
    warm_job, tmp_path, events, later_steps
):
    [(_, expected), _] = run(warm_job, 2, FSDP, tmp_path, later_steps, events)
    *workers, spare = start(warm_job, 3, FSDP, tmp_path, later_steps)
    for ran, found in results(workers):
        assert ran == []
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert _ends([spare]) == [ec.Released] and shards(tmp_path) == [(3, 0), (3, 1)]


def _fill_disk(event):
    _await_writer(event)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


@pytest.mark.slow
def test_one_full_disk_stops_no_training_and_fills_no_other(warm_job, tmp_path):
    waits = dict.fromkeys(range(9), _await_writer)
    events = {0: waits, 1: waits | {2: _fill_disk}}
    sound, full = start(warm_job, 2, FSDP, tmp_path, 9, events, checkpoint_steps=2)
    assert sound.result()[0] == list(range(9))
    with pytest.raises(OSError, match="the last checkpoint was not saved"):
        full.result()
    assert shards(tmp_path) == [(2, 0), (2, 1), (6, 0), (8, 0), (9, 0)]


def _resume_format_1(directory):
    with Replicas(fsdp=2, device="cpu") as replicas:
        model = fully_shard(mlp(width=2), mesh=replicas.mesh)
        optimizer, scheduler = adam_with_schedule(model)
        state = {"scheduler": scheduler, "tally": np.zeros((2, 3), bfloat16).T}
        options = {"state": state, "max_steps": 8, "checkpoint_dir": directory}
        for step in replicas.steps(model, optimizer, numbered(), 20, 8, **options):
            with step:
                for _, x, y in step.batches():
                    step.backward(loss_of(model, x, y))
            if step.committed:
                assert step.index >= 4 or directory is None
                optimizer.step()
                scheduler.step()
        return [whole(parameter) for parameter in model.parameters()]


def test_replicas_resume_from_format_1(warm_job, tmp_path):
    shutil.copytree(Path(__file__).with_name("samples") / "format-1", tmp_path, dirs_exist_ok=True)
    resumed, afresh = (
        warm_job.run(2, _resume_format_1, directory, init=False, job=f"{warm_job.name}-{name}")[0]
        for name, directory in (("resumed", tmp_path), ("afresh", None))
    )
    torch.testing.assert_close(resumed, afresh, atol=1e-6, rtol=0)


def _train_a_head(directory, steps):
    with Replicas(tp=2, device="cpu") as replicas:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 10), nn.Linear(10, 1))
        parallelize_module(model, replicas.mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        options = {"max_steps": steps, "checkpoint_dir": directory}
        for step in replicas.steps(model, optimizer, torch.ones(8, 4), 4, **options):
            with step:
                for x in step.batches():
                    step.backward(model(x).square().mean())
            if step.committed:
                optimizer.step()
        return whole(model[1].weight).tolist()


@pytest.mark.slow
def test_a_row_parallel_layer_with_one_output_resumes(warm_job, tmp_path):
    weights = [
        warm_job.run(2, _train_a_head, tmp_path / name, steps, init=False, job=warm_job.name + name)
        for name, steps in [("resumed", 2), ("resumed", 4), ("whole", 4)]
    ]
    assert weights[0] != weights[1] == weights[2]
