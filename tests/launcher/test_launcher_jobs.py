"""`elastic-comm run` with workers that train: who is replaced, when it stops, how it exits."""

import os
import signal
from pathlib import Path

import pytest
from support.commands import Command, is_running, wait_until
from support.services import ControllerProcess

from elastic_comm.launcher.policy import is_live

pytestmark = pytest.mark.usefixtures("patient")

WORKER = Path(__file__).with_name("counting_worker.py")
EXITS_IN_TRAINING = """
import sys, time, elastic_comm as ec
comm = ec.init()
for step in comm.steps(10**6):
    with step:
        time.sleep(0.01)
        if comm.joined_late:
            step.stop()
    if step.committed and step.index == 2 and comm.rank == 0:
        sys.exit(3)
"""


@pytest.fixture
def default_heartbeat(patient, monkeypatch):
    """For tests that wait for a silent worker's removal."""
    monkeypatch.delenv("ELASTIC_COMM_HEARTBEAT_TIMEOUT")


@pytest.fixture
def finish(tmp_path):
    return tmp_path / "finish"


def pids_at_size(run, size, count):
    """The newest pid of each local rank, once `count` lines tell of that size."""
    found = run.expect(rf"^\[(\d)\] pid (\d+) is one of {size}$", count)
    return {int(local_rank): int(pid) for local_rank, pid in found}


def test_a_killed_worker_is_replaced_and_the_run_succeeds(finish):
    with Command("run", "-n", 3, WORKER, finish) as run:
        before = pids_at_size(run, 3, count=3)
        os.kill(before[0], signal.SIGKILL)
        after = pids_at_size(run, 3, count=6)
        finish.touch()
        assert run.wait() == 0
    assert [after[rank] == before[rank] for rank in range(3)] == [False, True, True]
    assert len(run.find("trained")) == 3


def test_a_worker_that_calls_sys_exit_in_training_is_replaced(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(EXITS_IN_TRAINING)
    with Command("run", "-n", 2, script) as run:
        assert run.wait() == 0
    assert run.find(r"exited with status 3; restart 1")


def test_a_replacement_that_comes_too_late_trains_nothing(finish):
    with Command("run", "-n", 2, WORKER, finish) as run:
        os.kill(pids_at_size(run, 2, count=2)[1], signal.SIGKILL)
        pids_at_size(run, 1, count=1)
        finish.touch()
        assert run.wait() == 0
    assert not run.find(r"^\[1\] pid \d+ is one of 1")


def test_workers_that_leave_or_are_evicted_are_not_replaced(finish):
    with Command("run", "-n", 3, WORKER, finish) as run:
        os.kill(pids_at_size(run, 3, count=3)[2], signal.SIGTERM)
        pids_at_size(run, 2, count=2)
        with Command("evict", 0, "--controller", *run.find(r"controller at (\S+)")) as evict:
            assert evict.wait() == 0
        run.expect("is not replaced: it was evicted")
        pids_at_size(run, 1, count=1)
        finish.touch()
        assert run.wait() == 0
    assert not run.find(r"restart \d")


def test_an_aborted_job_fails_with_the_reason(finish):
    with Command("run", "-n", 2, WORKER, finish) as run:
        pids_at_size(run, 2, count=2)
        address = run.find(r"controller at (\S+)")[0]
        with Command("abort", "--controller", address, "--reason", "bad data") as abort:
            assert abort.wait() == 0
        assert run.wait() == 1
    assert "bad data" in run.last_words
    assert not run.find(r"restart \d")


def test_sigterm_makes_workers_leave(finish):
    with Command("run", "-n", 2, WORKER, finish) as run:
        pids_at_size(run, 2, count=2)
        run.process.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    assert run.last_words == "elastic-comm: stopped by SIGTERM"
    assert not run.find("Traceback|killed by|exited with|trained")


def test_a_job_below_min_size_for_good_is_stopped(finish):
    with Command("run", "-n", 2, "--min-size", 2, "--max-restarts", 0, WORKER, finish) as run:
        os.kill(pids_at_size(run, 2, count=2)[0], signal.SIGKILL)
        assert run.wait() == 1
    assert "min_size is 2" in run.last_words
    assert "SIGKILL" in run.last_words


@pytest.mark.parametrize("status", [0, 3])
def test_gathering_that_cannot_complete_is_stopped(tmp_path, status):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, elastic_comm as ec\n"
        f"sys.exit({status}) if os.environ['ELASTIC_COMM_LOCAL_RANK'] == '1' else ec.init()\n"
    )
    with Command("run", "-n", 2, "--max-restarts", 1, script) as run:
        assert run.wait() == 1
    assert "needs 2 workers to start" in run.last_words


@pytest.mark.parametrize("moment", ["early", "before", "after"])
def test_a_failure_after_training_is_no_success(finish, moment):
    assert_no_success(finish, f"fails-{moment}-close")


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_freeze_after_training_is_no_success(default_heartbeat, finish, moment):
    assert_no_success(finish, f"freezes-{moment}-close", "--grace-period", 0.2)


def assert_no_success(finish, trouble, *flags):
    finish.touch()
    with Command("run", "-n", 2, *flags, WORKER, finish, trouble) as run:
        assert run.wait() == 1
    assert "training finished, but then worker" in run.last_words


def test_a_slow_save_is_waited_for(finish):
    finish.touch()
    with Command("run", "-n", 2, "--grace-period", 0, WORKER, finish, "saves-slowly") as run:
        assert run.wait() == 0
    assert finish.read_text() == "saved"


def test_a_worker_that_stays_frozen_does_not_hold_up_the_end(default_heartbeat, finish):
    with Command("run", "-n", 2, WORKER, finish) as run:
        frozen = pids_at_size(run, 2, count=2)[0]
        os.kill(frozen, signal.SIGSTOP)
        pids_at_size(run, 1, count=1)
        finish.touch()
        assert run.wait() == 0
    assert not is_running(frozen)
    assert len(run.find("trained")) == 1


def test_launchers_share_a_job_add_to_it_and_use_its_name_again(finish):
    with ControllerProcess() as controller:
        flags = ("run", "--controller", controller.address, "--job", "shared")
        with (
            Command(*flags, "-n", 2, "--size", 3, "--min-size", 2, WORKER, finish) as first,
            Command(*flags, "--size", 3, "--min-size", 2, WORKER, finish) as second,
        ):
            pids_at_size(second, 3, count=1)
            with Command(*flags, WORKER, finish) as added:
                pids_at_size(added, 4, count=1)
                finish.touch()
                assert [each.wait() for each in (first, second, added)] == [0, 0, 0]

        # The finished run must be taken neither for this launch's success, nor for its end.
        with Command(*flags, "--max-restarts", 1, WORKER) as crashing:
            assert crashing.wait() == 1
        assert len(crashing.find("IndexError")) == 2
        with Command(*flags, WORKER, finish) as again:
            assert again.wait() == 0
        assert again.find("is one of 1")


def test_a_killed_launch_can_be_repeated_at_once(default_heartbeat, finish):
    with ControllerProcess() as controller:
        command = ("run", "--controller", controller.address, "-n", 2, WORKER, finish)
        with Command(*command) as killed:
            pids = pids_at_size(killed, 2, count=2).values()
        # Its workers end a moment after it, and until then a new launch would join them.
        wait_until(lambda: not any(map(is_running, pids)), "the workers to end")
        wait_until(lambda: not is_live(controller.status("default")), "their streams to close")
        finish.touch()
        with Command(*command) as again:
            assert again.wait() == 0
    assert len(again.find("trained")) == 2


@pytest.mark.slow
def test_a_job_outlasts_its_controller(finish, tmp_path):
    with (
        ControllerProcess("--data-dir", tmp_path) as controller,
        Command("run", "--controller", controller.address, "-n", 2, WORKER, finish) as run,
    ):
        victim = pids_at_size(run, 2, count=2)[0]
        controller.kill()
        os.kill(victim, signal.SIGKILL)
        controller.start()
        pids_at_size(run, 2, count=4)
        controller.kill()
        finish.touch()
        run.expect("the controller is away")
        controller.start()  # It has missed the workers' goodbyes.
        assert run.wait() == 0
        assert "outcome is unknown" not in run.output
    assert len(run.find("trained")) == 2
