"""Status 0, the outcome `finished` and `--once` all mean that the work exists."""

import contextlib
import os
import signal
import sys
import uuid
from pathlib import Path

import pytest
from support.commands import Command, wait_until
from support.services import ControllerProcess, await_stop

from elastic_comm.launcher.own_run import OwnRun
from elastic_comm.proto import control_pb2 as pb

pytestmark = pytest.mark.usefixtures("patient")

WORKER = Path(__file__).with_name("ending_worker.py")
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
SOUND = "with", "nowhere", "pass"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def controller():
    with ControllerProcess("--heartbeat-timeout", 20) as process:
        yield process


class Job:
    def __init__(self, controller):
        self.controller, self.name = controller, uuid.uuid4().hex

    def launch(self, *arguments):
        flags = "--controller", self.controller.address, "--job", self.name, "--once"
        return Command("run", *flags, *arguments)

    def run_alone(self, *arguments):
        settings = {"CONTROLLER": self.controller.address, "JOB": self.name, "SIZE": "1"}
        environment = {f"ELASTIC_COMM_{name}": value for name, value in settings.items()}
        with Command(*arguments, program=(sys.executable,), env=environment) as worker:
            worker.wait()
        return worker

    @property
    def record(self):
        return self.controller.status(self.name).record


@pytest.fixture
def job(controller):
    return Job(controller)


@pytest.mark.parametrize(
    ("form", "where", "how", "detail"),
    [
        ("bare", "step", "sys.exit(3)", "loop 0 was cut short after 2 steps"),
        ("bare", "loop", "sys.exit()", "loop 0 was cut short after 3 steps"),
        ("with", "loop", "break", "call step.stop()"),
        ("with", "loop", "raise LookupError", "loop 0 was cut short"),
        ("bare", "before", "raise SystemExit('no space')", "exited with status 1"),
        ("with", "after", "raise KeyboardInterrupt", "raised KeyboardInterrupt"),
        slow("bare", "step", "sys.exit()", "loop 0 was cut short"),
        slow("with", "step", "sys.exit()", "loop 0 was cut short"),
        slow("with", "loop", "sys.exit(1)", "it raised SystemExit"),
        slow("bare", "loop", "sys.exit(1)", "loop 0 was cut short"),
        slow("bare", "before", "raise OSError", "it raised OSError"),
        slow("with", "after", "raise OSError", "raised OSError"),
        slow("with", "after", "sys.exit(4)", "exited with status 4"),
    ],
)
def test_without_a_launcher_the_record_says_what_went_wrong(job, form, where, how, detail):
    job.run_alone(WORKER, form, where, how)
    assert job.record.outcome == pb.ENDED
    assert detail in job.record.outcome_detail


@pytest.mark.parametrize(
    ("form", "where", "how"),
    [
        ("bare", "nowhere", "stop"),
        ("bare", "before", "sys.exit(0)"),
        slow("with", "before", "sys.exit()"),
        slow("with", "after", "os._exit(0)"),
        slow("with", "after", "with contextlib.suppress(SystemExit): sys.exit(1)"),
    ],
)
def test_without_a_launcher_a_good_end_is_a_finish(job, form, where, how):
    worker = job.run_alone(WORKER, form, where, how)
    assert (worker.wait(), bytes(worker.stderr), job.record.outcome) == (0, b"", pb.FINISHED)


ZIPPED = """
import elastic_comm as ec
for _, step in zip(range(3), ec.init().steps(3)):
    with step:
        pass
    assert step.committed
"""


def test_a_loop_has_run_to_its_end_once_its_last_step_has_committed(job):
    assert (job.run_alone("-c", ZIPPED).wait(), job.record.outcome) == (0, pb.FINISHED)


FORKED = """
import multiprocessing, sys, elastic_comm as ec

def work():
    ec.init().barrier() if sys.argv[1] == "open" else ec.init().close()
    sys.exit(int(sys.argv[2]))

process = multiprocessing.get_context("fork").Process(target=work)
process.start()
process.join()
"""


@pytest.mark.parametrize(
    ("state", "status", "outcome"),
    [("open", 0, pb.FINISHED), slow("open", 1, pb.RUNNING), ("closed", 1, pb.ENDED)],
)
def test_a_forked_worker_ends_as_any_other(job, state, status, outcome):
    job.run_alone("-c", FORKED, state, status)
    assert job.record.outcome == outcome


@pytest.mark.parametrize(
    ("form", "where", "how"),
    [
        ("bare", "loop", "break"),
        ("with", "after", KILL),
        slow("bare", "loop", "sys.exit('loss is NaN')"),
        slow("bare", "loop", "sys.exit(0)"),
        slow("with", "step", "sys.exit(0)"),
        slow("with", "loop", "os._exit(0)"),
        slow("with", "loop", "raise LookupError"),
        slow("with", "loop", "os.kill(os.getpid(), signal.SIGTERM)"),
        slow("bare", "before", "sys.exit(1)"),
        slow("bare", "before", "os._exit(1)"),
        slow("with", "before", "raise OSError"),
        slow("with", "before", KILL),
        slow("with", "after", "raise OSError"),
        slow("with", "after", "os.kill(os.getpid(), signal.SIGTERM)"),
    ],
)
def test_a_launch_that_fails_is_done_again_once(job, form, where, how):
    with job.launch("-n", 2, "--max-restarts", 0, WORKER, form, where, how) as first:
        assert first.wait() == 1
    assert job.record.outcome == pb.ENDED
    for trainers in (2, 0):
        with job.launch("-n", 2, WORKER, *SOUND) as retry:
            assert retry.wait() == 0
        assert (len(retry.find(r"trained \d")), job.record.outcome) == (trainers, pb.FINISHED)


@pytest.mark.parametrize(
    ("where", "ending", "status"),
    [
        ("after", "pass", 0),
        ("after", "sys.exit(1)", 1),
        slow("before", "pass", 0),
        slow("before", KILL, 1),
    ],
)
def test_every_launcher_waits_for_the_worker_that_saves(job, tmp_path, where, ending, status):
    go = tmp_path / "go"
    command = "--size", 2, WORKER, "with", where, go
    with job.launch(*command) as one, job.launch(*command) as other:
        wait_until(lambda: "waiting for the job's" in one.output + other.output, "a launcher")
        with job.launch(WORKER, *SOUND) as late:
            late.expect("waiting for its workers to end")
            assert job.record.outcome == (pb.FINISHING if where == "after" else pb.RUNNING)
            go.write_text(ending)
            assert [each.wait() for each in (one, other, late)] == [status, status, 0]
    assert len(late.find(r"trained \d")) == status


@pytest.mark.slow
@pytest.mark.parametrize("where", ["before", "after"])
def test_a_host_that_is_lost_while_it_saves_is_no_success(job, tmp_path, where):
    command = "--size", 2, WORKER, "with", where, tmp_path / "never"
    with job.launch(*command) as one, job.launch(*command) as other:
        wait_until(lambda: "waiting for the job's" in one.output + other.output, "a launcher")
        wait_until(lambda: "saving" in one.output + other.output, "the save")
        lost, left = (one, other) if one.find("saving") else (other, one)
        lost.process.kill()
        assert left.wait() == 1
    with job.launch(WORKER, *SOUND) as retry:
        assert retry.wait() == 0
    assert retry.find(r"trained \d")


@pytest.mark.slow
def test_a_save_outlasts_a_restart_of_the_controller(tmp_path):
    go = tmp_path / "go"
    with ControllerProcess("--data-dir", tmp_path) as controller:
        job = Job(controller)
        with job.launch("-n", 2, WORKER, "with", "after", go) as run:
            run.expect("saving")
            wait_until(lambda: len(controller.status(job.name).awaited) == 1, "the other's exit")
            controller.kill()
            controller.start()
            go.write_text("pass")
            assert run.wait() == 0
        assert job.record.outcome == pb.FINISHED


@pytest.mark.slow
def test_a_launcher_stays_until_a_lost_record_is_back(tmp_path, patient):
    go = tmp_path / "go"
    with ControllerProcess() as controller:
        job, command = Job(controller), ("--size", 2, WORKER, "with", "before", go)
        with job.launch(*command) as one, job.launch(*command) as other:
            wait_until(lambda: "waiting for the job's" in one.output + other.output, "a launcher")
            done, saving = (one, other) if one.find("waiting for the job's") else (other, one)
            # Its launcher too, which would end a worker that is frozen after training.
            late = [saving.process.pid, job.record.members[0].pid]
            for pid in late:
                os.kill(pid, signal.SIGSTOP)
                await_stop(pid)
            controller.kill()
            controller.start()
            done.expect("the controller has forgotten")
            for pid in reversed(late):
                os.kill(pid, signal.SIGCONT)
            go.write_text("pass")
            assert [one.wait(), other.wait()] == [0, 0]
        assert job.record.outcome == pb.FINISHED


@contextlib.contextmanager
def saving_in_an_outage(tmp_path, launchers):
    """Yields the job and its launchers, of which the first has a worker that waits for `go`."""
    with ControllerProcess("--data-dir", tmp_path) as controller, contextlib.ExitStack() as stack:
        job = Job(controller)
        command = "--size", launchers, WORKER, "with", "after", tmp_path / "go"
        runs = [stack.enter_context(job.launch(*command)) for _ in range(launchers)]
        wait_until(lambda: any(each.find("saving") for each in runs), "the save")
        wait_until(lambda: job.record.outcome == pb.FINISHING, "all to close")
        controller.kill()
        yield job, sorted(runs, key=lambda each: not each.find("saving"))


@pytest.mark.parametrize(
    ("launchers", "ending", "status"), [(1, "pass", 0), slow(2, "pass", 0), slow(2, KILL, 1)]
)
def test_launchers_outwait_an_outage_at_the_end(tmp_path, launchers, ending, status):
    with saving_in_an_outage(tmp_path, launchers) as (job, runs):
        (tmp_path / "go").write_text(ending)
        for each in runs:
            each.expect("the controller is away")
        job.controller.start()
        assert [each.wait() for each in runs] == [status] * launchers
        assert job.record.outcome == (pb.ENDED if status else pb.FINISHED)


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_the_controller(tmp_path):
    with saving_in_an_outage(tmp_path, 1) as (_, [run]):
        (tmp_path / "go").write_text("pass")
        run.expect("the controller is away")
        run.process.terminate()
        assert run.wait() == 128 + signal.SIGTERM


def test_a_late_answer_does_not_undo_a_workers_word_that_the_run_has_begun():
    own = OwnRun("job")
    own.note_joined("run")
    own.note(pb.Record(job="job", run_id="run", generation=0), has_our_worker=False)
    assert own.record.generation == 1


KILLS_THE_CONTROLLER = """
import os, sys, elastic_comm as ec
with ec.init(timeout=100) as comm:
    comm.barrier()
os.kill(int(sys.argv[1]), 9)
"""


@pytest.mark.slow
def test_a_shared_run_whose_outcome_is_never_learned_is_no_success(tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(KILLS_THE_CONTROLLER)
    monkeypatch.setenv("ELASTIC_COMM_TIMEOUT", "1")
    with ControllerProcess() as controller:
        job = Job(controller)
        with job.launch("--size", 2, script, controller.process.pid) as run:
            wait_until(lambda: controller.status(job.name).members, "its worker")
            # The launcher has seen the run only as it gathered.
            run.process.send_signal(signal.SIGSTOP)
            job.run_alone("-c", "import elastic_comm as ec; ec.init(size=2, timeout=100).barrier()")
            controller.process.wait(100)
            run.process.send_signal(signal.SIGCONT)
            assert run.wait() == 1
    assert job.name in run.last_words and not run.find("Traceback")


@pytest.mark.parametrize(
    ("where", "how", "words"),
    [
        ("loop", "break", "loop 0 was cut short"),
        ("after", KILL, "training finished, but then worker 0"),
    ],
)
def test_a_script_that_names_its_own_job_is_held_to_the_same(where, how, words):
    with Command("run", WORKER, "with", where, how, "own") as run:
        assert run.wait() == 1
    assert words in run.last_words
    assert len(run.find(r"trained \d")) == 1
