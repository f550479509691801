"""Checkpoints that are taken beside a step, in stripes, with the frozen weights stored once.

The workers count any state as large, and the test holds their snapshots, as a launcher would.
"""

import contextlib
import logging
import shutil
import threading
import uuid
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from elastic_models import assert_same, flip_last_byte, loss_of, mlp, numbered, prepare_worker
from support.workers import WAIT_SECONDS, die, meet, results, until
from torch.distributed.fsdp import fully_shard

import elastic_comm as ec
from elastic_comm.snapshots import copying, pacing, part_writer, slot_writer, stripes
from elastic_comm.snapshots import frozen as frozen_slots
from elastic_comm.snapshots.slots import Pool
from elastic_comm.torch import Elastic, Replicas
from elastic_comm.torch.checkpoint import drafts, frozen
from elastic_comm.torch.checkpoint.directory import listed
from elastic_comm.torch.checkpoint.export import export_weights

SAMPLES = Path(__file__).with_name("samples")


class _CopyOnThread(copying.Copy):
    """It lasts as long as the step, like that of a large state."""

    def __init__(self, *arguments, **options):
        self._is_awaited = threading.Event()
        with mock.patch.object(copying, "THREAD_BYTES_MIN", 0):
            super().__init__(*arguments, **options)

    def _read_the_rest(self):
        if self._later:
            self._is_awaited.wait(WAIT_SECONDS)
        super()._read_the_rest()

    def finish(self, seconds):
        self._is_awaited.set()
        return super().finish(seconds)


def _await_writer():
    for thread in threading.enumerate():
        if thread.name == "checkpoint":
            thread.join()


def _await_slots(comm):
    writer = comm._worker.snapshots._writer
    until(lambda: not (writer and any(each.is_preparing for each in writer._writers.values())))


def train(directory, steps, fault=None, fsdp=None, device="cpu", width=80, averages=True, seed=0):
    """The first layer is frozen. So is an average, which each update changes all the same."""
    prepare_worker()
    stripes.STRIPE_BYTES_MIN = stripes.LARGE_BYTES = 1
    frozen_slots.FROZEN_BYTES_MIN = frozen.FILE_BYTES_MIN = 1
    pacing.TIME_SHARE, part_writer.TAKEOVER_SECONDS = 1e9, 0
    slot_writer.Copy = _CopyOnThread
    said = []
    logging.getLogger("elastic_comm").addFilter(lambda record: said.append(record.getMessage()))
    replicas = fsdp and Replicas(fsdp=fsdp, device=device)
    model, average = mlp(seed, width).to(device), mlp(seed, width)[2].to(device)
    model[0].requires_grad_(False), average.requires_grad_(False)
    if replicas:
        fully_shard(model, mesh=replicas.mesh), fully_shard(average, mesh=replicas.mesh)
    optimizer, state, ran = torch.optim.Adam(model[2].parameters(), 0.01), {"average": average}, []
    saving = {"checkpoint_dir": directory, "checkpoint_steps": directory and 4}
    with replicas or Elastic(model, optimizer, state, exact=True, **saving) as trainer:
        inputs, options = (numbered(), 20, 5), {"max_steps": steps}
        if replicas:
            inputs, options = (model, optimizer, *inputs), {"state": state, **options, **saving}
        for step in trainer.steps(*inputs, **options):
            _await_writer()
            with step:
                if fault:
                    fault("step", step.index, trainer.comm, model)
                for _, x, y in step.batches():
                    step.backward(loss_of(model, x.to(device), y.to(device)))
            if step.committed:
                optimizer.step()
                average.weight.data.lerp_(model[2].weight.data, 0.5 * averages)
                ran.append(step.index)
                if fault:
                    fault("update", step.index, trainer.comm, model)
                _await_slots(trainer.comm)
        found = model.state_dict() | {"average": average.weight}
        found = {name: each.full_tensor() if replicas else each for name, each in found.items()}
        return ran, {name: each.cpu().numpy() for name, each in found.items()}, said


def _train(arguments, options):
    return train(*arguments, **options)


class Host:
    def __init__(self, job, monkeypatch):
        self._job, self._patch, self.pool, self._runs = job, monkeypatch, None, []

    def start(self, size, *arguments, restarted=False, **options):
        """A new run, once the last has ended."""
        for worker in self._runs:
            worker.exit_code()
        if not restarted:
            self.close()
            self.pool = Pool(size)
        for name, value in self.pool.environment(restarted=restarted).items():
            self._patch.setenv(name, value)
        settings = {"init": False, "size": size}
        self._runs = [
            self._job.start(
                _train, arguments, options, launch_id=uuid.uuid4().hex, local_rank=rank, **settings
            )
            for rank in range(size)
        ]
        return self._runs

    def run(self, *arguments, **options):
        return results(self.start(*arguments, **options))

    def assert_resumes(self, directory, first, steps, size=1, tolerance=0.0, **options):
        found = self.run(size, directory, steps, **options)
        options = {name: options[name] for name in options.keys() & {"device", "width", "averages"}}
        [(_, expected, _)] = self.run(1, None, steps, **options)
        for ran, state, _ in found:
            assert ran == list(range(first, steps))
            assert_same(state, expected, tolerance)
        return found[0][2]

    def close(self):
        if self.pool:
            self.pool.close()


@pytest.fixture
def host(warm_job, monkeypatch):
    with contextlib.closing(Host(warm_job, monkeypatch)) as host:
        yield host


def saved(directory):
    """By steps, the number of files, which is negative if some are missing."""
    found = listed(directory)
    return {each.place.steps: len(each.paths) * (1 if each.is_complete else -1) for each in found}


def files_with(directory, path):
    files = directory.glob("*.safetensors")
    return {
        each.name: each.stat().st_ino for each in files if path in safetensors.torch.load_file(each)
    }


BASE, AVERAGE = "state['model']['0.weight']", "state['average']['weight']"


def test_ranks_write_stripes_and_frozen_weights_are_stored_once(host, tmp_path):
    first, copy = tmp_path / "first", tmp_path / "copy"
    [(_, state, _), *_] = host.run(3, first, 10)
    base = files_with(first, BASE)
    assert saved(first) == {4: 3, 8: 3, 10: 1} and len(base) == 1
    export_weights(first, tmp_path / "model.safetensors")
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert_same({k: v.numpy() for k, v in exported.items()} | {"average": state["average"]}, state)

    max(first.iterdir()).unlink()
    shutil.move(first, copy)
    host.assert_resumes(copy, 8, 22, size=2)
    assert saved(copy) == {16: 2, 20: 2, 22: 1} and files_with(copy, BASE) == base
    # The files of what was not frozen after all have gone with their checkpoints.
    assert len(files_with(copy, AVERAGE).keys() - base) <= 4


@pytest.mark.slow
def test_the_scripts_own_weights_stand_in_for_a_damaged_file_if_they_are_the_same(host, tmp_path):
    host.run(1, tmp_path, 6, averages=False)
    [base] = tmp_path.glob("frozen-*")
    flip_last_byte(base)
    with pytest.raises(ec.ConfigError, match=f"{base.name}: its tensors do not match their hash"):
        export_weights(tmp_path, tmp_path / "model.safetensors")
    base.unlink()
    with pytest.raises(ValueError, match=f"{base.name}, which has its frozen tensors, is missing"):
        host.run(1, tmp_path, 7, averages=False, seed=1)
    said = host.assert_resumes(tmp_path, 6, 7, averages=False)
    assert "the script's own are the same" in said[0] and base.exists()


def _die_in(when):
    def strike(moment, index, comm, _):
        if (moment, index, comm.local_rank, comm.generation) == ("step", 8, 1, 1):
            if when == "its copy":
                die()
            setattr(drafts.Draft, when, lambda *_, **__: die())

    return strike


def _die_in_its_copy(*event):
    _die_in("its copy")(*event)


def _die_in_its_draft(*event):
    _die_in("write")(*event)


def _die_before_its_name(*event):
    _die_in("publish")(*event)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [_die_in_its_copy, _die_in_its_draft, _die_before_its_name])
def test_the_survivors_make_up_for_a_checkpoint_whose_writer_has_died(host, tmp_path, fault):
    workers = host.start(3, tmp_path, 15, fault)
    results(workers[::2])
    seen = saved(tmp_path)
    assert workers[1].exit_code() == -9 and not list(tmp_path.glob("*.partial"))
    assert min(seen.values()) > 0 and seen.keys() & {9, 10, 11}, seen
    newest = max(seen.keys() - {15})
    max(tmp_path.glob("loop-*")).unlink()
    host.assert_resumes(tmp_path, newest, 16)


@pytest.mark.slow
def test_a_checkpoint_that_lacks_a_stripe_is_passed_over(host, tmp_path):
    host.run(2, tmp_path, 10)
    for path in sorted(tmp_path.glob("loop-*"))[-2:]:
        path.unlink()
    said = host.assert_resumes(tmp_path, 4, 6)
    assert "some of its stripes are missing" in said[0]


def _diverge(moment, index, _, model):
    if (moment, index) == ("update", 7):
        model[2].bias.data[0] = torch.nan


def _differ(moment, index, comm, model):
    if (moment, index, comm.rank) == ("update", 7, 1):
        model[0].bias.data[3] += 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error"), [(_diverge, FloatingPointError), (_differ, ec.MismatchError)]
)
def test_a_state_that_is_not_finite_or_not_the_same_is_never_saved(host, tmp_path, fault, error):
    for worker in host.start(2, tmp_path, 40, fault):
        with pytest.raises(error, match=r"bias"):
            worker.result()
    assert [steps for steps, files in saved(tmp_path).items() if files > 0] == [4]


def _change_in_step(moment, _, __, model):
    model[2].weight.data *= -1 if moment == "step" else 1


@pytest.mark.slow
def test_a_script_that_writes_its_weights_in_the_step_gets_sound_checkpoints(host, tmp_path):
    [(_, expected, said), _] = host.run(2, tmp_path, 14, _change_in_step)
    max(tmp_path.glob("loop-*")).unlink()
    [(ran, found, _)] = host.run(1, tmp_path, 14, _change_in_step)
    assert ran[0] >= 8 and any("a step has changed the state" in each for each in said)
    assert_same(found, expected)


def _kill_all(moment, index, comm, _):
    if (moment, index) == ("update", 10):
        meet(comm.size)
        die()


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_a_restart_reads_no_checkpoint_that_is_older_than_its_snapshot(host, tmp_path, device):
    assert {each.exit_code() for each in host.start(2, tmp_path, 14, _kill_all, device=device)} == {
        -9
    }
    steps = host.pool.newest().steps
    said = host.assert_resumes(tmp_path, steps, 14, size=2, restarted=True, device=device)
    assert [each for each in said if "resuming" in each] == [
        f"resuming from the snapshot of loop 0 after {steps} steps"
    ]


@pytest.mark.slow
def test_the_replicas_of_a_host_share_the_writing_of_each_shard(host, tmp_path):
    host.run(4, tmp_path, 10, fsdp=2)
    assert saved(tmp_path) == {4: 4, 8: 4, 10: 2} and len(files_with(tmp_path, BASE)) == 2
    for path in tmp_path.glob("*step-000000010*"):
        path.unlink()
    host.assert_resumes(tmp_path, 8, 10, tolerance=1e-9)


@pytest.mark.parametrize("sample", ["format-2", "format-3"])
def test_stored_formats_still_resume_and_export(host, tmp_path, sample):
    shutil.copytree(SAMPLES / sample, tmp_path, dirs_exist_ok=True)
    assert export_weights(tmp_path, tmp_path / "weights.safetensors")[1] == 4
    host.assert_resumes(tmp_path, 4, 6, tolerance=1e-9, width=2)
