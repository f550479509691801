"""`Elastic` and `Replicas` under the launcher, when no worker is left with the whole state."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from support.commands import Command

from elastic_comm.torch.rescue import to_save

SCRIPT = Path(__file__).with_name("restarted_training.py")
SETTINGS = {"ELASTIC_COMM_HEARTBEAT_TIMEOUT": "20", "OMP_NUM_THREADS": "1"}
KINDS = ["elastic", "replicas"]


def launch(folder, *arguments, restarts=3):
    options = "-n", 2, "--max-restarts", restarts
    with Command("run", *options, SCRIPT, *arguments, env=SETTINGS, cwd=folder) as run:
        run.wait()
    return run


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    losses = {}

    def loss_of(kind):
        if kind not in losses:
            losses[kind] = float(
                launch(tmp_path_factory.mktemp(kind), kind, "none").find(r"loss (\S+)")[0]
            )
        return pytest.approx([losses[kind]] * 2, rel=1e-9)

    return loss_of


def losses(run):
    assert run.wait() == 0
    return list(map(float, run.find(r"loss (\S+)")))


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [("elastic", "kill", "saved"), ("replicas", "kill"), ("replicas", "kill 1", "saved")],
)
def test_a_restart_goes_on_from_a_snapshot(tmp_path, undisturbed, arguments):
    run = launch(tmp_path, *arguments)
    assert losses(run) == undisturbed(arguments[0])
    assert run.find("resuming from the snapshot") and len(run.find(r"step 0$")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_launcher_that_gives_up_saves_the_snapshot(tmp_path, undisturbed, kind):
    assert launch(tmp_path, kind, "kill", "saved", restarts=0).wait() != 0
    run = launch(tmp_path, kind, "kill", "saved")
    assert losses(run) == undisturbed(kind)
    assert run.find("resuming from checkpoint") and not run.find(r"step 0$")


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_sample_is_named_and_the_steps_before_it_are_saved(tmp_path, undisturbed, kind):
    run = launch(tmp_path, kind, "sample", "saved", restarts=0)
    assert run.wait() != 0
    assert run.find(r"step 10 failed.* samples \[62, 63\]") and "a damaged image" in run.output
    run = launch(tmp_path, kind, "none", "saved")
    assert losses(run) == undisturbed(kind) and run.find(r"step (\d+)$")[0] == "10"


@pytest.mark.slow
def test_no_restart_begins_an_unlisted_schedule_again(tmp_path):
    run = launch(tmp_path, "elastic", "unlisted")
    assert run.wait() != 0 and run.find("a scheduler is not in `state`")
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
