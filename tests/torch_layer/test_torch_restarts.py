"""`Elastic` and `Replicas` under the launcher, when no worker is left with the whole state."""

import contextlib
import io
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.commands import Command

from elastic_comm.torch.checkpoint.rescue import to_save

SCRIPT = Path(__file__).with_name("restarted_training.py")
SETTINGS = {"ELASTIC_COMM_HEARTBEAT_TIMEOUT": "20", "OMP_NUM_THREADS": "1"}
KINDS = ["elastic", "replicas"]


def launch(folder, *arguments, restarts=3):
    options = "-n", 2, "--max-restarts", restarts
    with Command("run", *options, SCRIPT, *arguments, env=SETTINGS, cwd=folder) as run:
        run.wait()
    return run


def _run_script(*arguments):
    sys.argv[1:] = arguments
    with contextlib.redirect_stdout(io.StringIO()) as output:
        loss = runpy.run_path(str(SCRIPT))["loss"]
    return int(output.getvalue().split()[1]), loss


def with_no_fault(job, kind, saved=None):
    """The first step and the loss at the end, in workers that need not import PyTorch first."""
    copy = [str(shutil.copytree(saved, saved.with_name("copy")))] if saved else []
    name = f"{job.name}-{len(copy)}"
    first_step, loss = job.run(2, _run_script, kind, "none", *copy, init=False, job=name)[0]
    return first_step, pytest.approx(loss, rel=1e-9) if saved is None else loss


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [("elastic", "kill", "saved"), ("replicas", "kill 1")],
)
def test_a_restart_goes_on_from_a_snapshot(warm_job, tmp_path, arguments):
    run = launch(tmp_path, *arguments)
    assert run.wait() == 0
    assert (
        list(map(float, run.find(r"loss (\S+)"))) == [with_no_fault(warm_job, arguments[0])[1]] * 2
    )
    assert run.find("resuming from the snapshot") and len(run.find(r"step 0$")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "fault", "restarts"), [("elastic", "kill and typo", 1), ("replicas", "kill", 0)]
)
def test_a_launcher_that_gives_up_saves_the_snapshot(warm_job, tmp_path, kind, fault, restarts):
    assert launch(tmp_path, kind, fault, "saved", restarts=restarts).wait() != 0
    first_step, loss = with_no_fault(warm_job, kind, tmp_path / "saved")
    assert first_step > 0 and loss == with_no_fault(warm_job, kind)[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_sample_is_named_and_the_steps_before_it_are_saved(warm_job, tmp_path, kind):
    run = launch(tmp_path, kind, "sample", "saved", restarts=0)
    assert run.wait() != 0
    assert run.find(r"step 10 failed.* samples \[62, 63\]") and "a damaged image" in run.output
    assert with_no_fault(warm_job, kind, tmp_path / "saved") == (
        10,
        with_no_fault(warm_job, kind)[1],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("unlisted", "a scheduler"),
        ("unlisted optimizer", "`second`"),
        ("unlisted scaler", "`scaler`"),
    ],
)
def test_no_restart_begins_anew_what_the_state_lacks(tmp_path, fault, name):
    run = launch(tmp_path, "elastic", fault)
    assert run.wait() != 0 and run.find(f"{name} is not in `state`")
    assert len(run.find(r"step 0$")) == 2


def test_a_host_rescues_its_newest_whole_state_and_the_shards_after_it():
    def held(*pairs, run="a"):
        terms = {"run": run, "description": {"shard": {"count": 2}}}
        return [SimpleNamespace(position=n, part=part, checkpoint=terms) for n, part in pairs]

    def chosen(snapshots):
        return sorted((each.position, each.part) for each in to_save(snapshots))

    assert chosen(held((4, 0), (5, 0), (4, 1), (5, 1))) == [(5, 0), (5, 1)]
    assert chosen(held((4, 0), (5, 0), (3, 1), (4, 1))) == [(4, 0), (4, 1), (5, 0)]
    assert chosen(held((4, 0), (5, 0))) == [(4, 0), (5, 0)]
    assert len(chosen(held((4, 0), (5, 0), (4, 1)) + held((5, 1), run="b"))) == 4
