"""A launcher follows the job that its script names, as it would the one of `--job`."""

import os
import signal
import uuid
from pathlib import Path

import pytest
from support.commands import Command, wait_until
from support.services import ControllerProcess

from elastic_comm.proto import control_pb2 as pb

pytestmark = pytest.mark.usefixtures("patient")

WORKER = Path(__file__).with_name("ending_worker.py")
PRELUDE = """
import os, subprocess, sys, time, elastic_comm as ec
name, go = sys.argv[1:]
place = os.environ["ELASTIC_COMM_LOCAL_RANK"]

def train(comm, until=lambda: True):
    with comm:
        for step in comm.steps(10**6):
            with step:
                time.sleep(0.01)
                if until():
                    step.stop()
            step.committed

def wait():
    print("waiting", os.getpid())
    while not os.path.exists(go):
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def controller():
    with ControllerProcess("--heartbeat-timeout", 20) as process:
        yield process


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def launch(controller, name, tmp_path):
    def launch(text, workers=1):
        (script := tmp_path / "script.py").write_text(PRELUDE + text)
        flags = "--controller", controller.address, "-n", workers
        return Command("run", *flags, script, name, tmp_path / "go")

    return launch


def outcome(controller, job):
    return controller.status(job).record.outcome


def test_a_replacement_that_comes_too_late_starts_no_run(launch, controller, name):
    text = """
comm = ec.init(job=name)
train(comm, lambda: os.kill(os.getpid(), 9) if place == "1" else comm.size == 1)
"""
    with launch(text, workers=2) as run:
        assert run.wait() == 0
    record = controller.status(name).record
    assert (record.outcome, list(record.past_runs)) == (pb.FINISHED, [])


@pytest.mark.slow
def test_a_replacement_joins_and_goes_on_to_the_next_job(launch, controller, name):
    text = """
comm = ec.init(job=name)
print("joined", os.getpid())
train(comm, lambda: comm.joined_late)
train(ec.init(job=name + "-next"))
"""
    with launch(text, workers=2) as run:
        os.kill(int(run.expect(r"joined (\d+)", 2)[0]), signal.SIGKILL)
        assert run.wait() == 0
    assert outcome(controller, name) == outcome(controller, f"{name}-next") == pb.FINISHED


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("os._exit(1)", 1)])
def test_every_launcher_waits_for_the_save(controller, name, tmp_path, ending, status):
    go = tmp_path / "go"
    command = "run", "--controller", controller.address, "--size", 2, WORKER, "with", "after", go
    with Command(*command, name) as one, Command(*command, name) as other:
        wait_until(lambda: "waiting for the job's" in one.output + other.output, "a launcher")
        go.write_text(ending)
        assert [one.wait(), other.wait()] == [status, status]


@pytest.mark.parametrize(
    "text",
    [
        "train(ec.init(job=name)); train(ec.init(job=name + '-last'))",
        "last = ec.init(job=name + '-last'); train(ec.init(job=name)); train(last)",
    ],
)
def test_only_one_of_several_jobs_waits_for_the_exit(launch, controller, name, text):
    with launch(f"{text}; wait()") as run:
        [pid] = run.expect(r"waiting (\d+)")
        assert outcome(controller, name) == pb.FINISHED
        assert outcome(controller, f"{name}-last") == pb.FINISHING
        os.kill(int(pid), signal.SIGKILL)
        assert run.wait() == 1
    assert outcome(controller, f"{name}-last") == pb.ENDED


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "first = ec.init(job=name); own = ec.init(); train(first); train(own)",
        "train(ec.init()); train(ec.init(job=name))",
        "subprocess.run([sys.executable, '-c', f'import elastic_comm as e; e.init(job={name!r})'])",
    ],
)
def test_a_job_that_is_not_followed_waits_for_no_exit(launch, controller, name, tmp_path, text):
    with launch(f"{text}; wait()") as run:
        run.expect("waiting")
        assert outcome(controller, name) == pb.FINISHED
        (tmp_path / "go").touch()
        assert run.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 1])
def test_workers_may_each_have_a_job_of_their_own(launch, controller, name, tmp_path, status):
    text = f"""
comm = ec.init(job=name + place, size=1)
if place == "1":
    wait()
train(comm)
sys.exit({status} if place == "0" else 0)
"""
    with launch(text, workers=2) as run:
        first = pb.ENDED if status else pb.FINISHED
        wait_until(lambda: outcome(controller, f"{name}0") == first, "the first job")
        (tmp_path / "go").touch()
        assert run.wait() == status
    assert outcome(controller, f"{name}1") == pb.FINISHED
