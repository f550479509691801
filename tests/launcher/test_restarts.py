"""When every worker is gone, the launchers start the job again from a snapshot."""

import functools
import os
import signal
import time
import uuid
from pathlib import Path

import pytest
from support.commands import Command, wait_until
from support.services import ControllerProcess, await_stop

from elastic_comm.proto import control_pb2 as pb

pytestmark = pytest.mark.usefixtures("patient")

WORKER = Path(__file__).with_name("restarting_worker.py")
RESULT = str(functools.reduce(lambda w, index: (3 * w + 66 + index) % 1_000_003, range(30), 0))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("how", "start"), [("all", "20"), ("bare collective", "20"), slow("while saving", "29")]
)
def test_the_job_ends_with_the_undisturbed_result(tmp_path, how, start):
    with Command("run", "-n", "2", WORKER, tmp_path, how) as launcher:
        assert launcher.wait() == 0
        assert launcher.find(r"saved (\d+)") == [RESULT]
        assert launcher.find(r"starts at (\d+)") == ["0", "0", start, start]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["second run", "second job"])
def test_a_later_run_resumes_once_the_earlier_one_has(tmp_path, how):
    with Command("run", "-n", "2", WORKER, tmp_path, how) as launcher:
        assert launcher.wait() == 0
        assert launcher.find(r"saved (\d+)") == [RESULT]
        assert sorted(launcher.find(r"starts at (\d+)")) == [*["0"] * 4, "20", "20", "29", "29"]


@pytest.mark.parametrize("has_folder", [True, slow(False)])
def test_a_failed_launch_saves_the_weights_that_it_has_kept(tmp_path, has_folder):
    if not has_folder:
        (tmp_path / "out").touch()
    arguments = "run", "-n", "1", WORKER, tmp_path, "cannot save"
    with Command(*arguments, env={"TMPDIR": str(tmp_path)}) as launcher:
        assert launcher.wait() == 1
    path = tmp_path / ("out/weights" if has_folder else "weights")
    assert f"finished training are in {path}" in launcher.last_words
    assert path.read_text() == RESULT


@pytest.mark.slow
def test_a_replacement_does_not_take_a_later_run_for_its_first(tmp_path):
    arguments = "run", "-n", "2", "--max-restarts", "1", WORKER, tmp_path
    with Command(*arguments, "replaced in a second run") as launcher:
        assert launcher.wait() == 0
        assert launcher.find("stage 1, but the job is in a later run")
        assert launcher.find(r"saved (\d+)") == [RESULT]


@pytest.mark.parametrize(
    ("how", "flags", "restarts", "why"),
    [
        ("bad sample", (), 1, "it has failed in the same place again"),
        ("diverges", (), 0, None),
        slow("always", ("--max-restarts", "2"), 2, "no restarts are left"),
        slow("second after a break", (), 0, "the script had trained another run before"),
    ],
)
def test_a_restart_that_cannot_help_is_not_tried(tmp_path, how, flags, restarts, why):
    with Command("run", "-n", "2", *flags, WORKER, tmp_path, how) as launcher:
        assert launcher.wait() == 1
        assert len(launcher.find("all workers start again")) == restarts
        assert not launcher.find("saved")
        if why:
            assert launcher.find(f"does not start again: {why}")
        if how == "bad sample":
            assert (
                "step 20 failed on one worker after another, by ValueError" in launcher.last_words
            )


def test_no_replacement_starts_between_two_deaths_that_end_the_run(tmp_path):
    """It would use up the standby of its place."""
    with Command("run", "-n", "2", WORKER, tmp_path, "held") as launcher:
        wait_until(lambda: len(launcher.find("is held")) == 2, "both workers")
        first, second = map(int, launcher.find(r"process (\d+)"))
        os.kill(second, signal.SIGSTOP)  # As one that is dying, it reports no fault.
        await_stop(second)
        os.kill(first, signal.SIGKILL)
        launcher.expect(r"size 1; rank \d on \S+ died")  # The launcher has reported it.
        time.sleep(0.5)
        os.kill(second, signal.SIGKILL)
        (tmp_path / "go").touch()
        assert launcher.wait() == 0
        assert launcher.find(r"saved (\d+)") == [RESULT]
        assert len(launcher.find("process ")) == 4 and not launcher.find("; restart")


@pytest.mark.slow
def test_a_host_of_spares_lets_the_hosts_with_snapshots_go_first(tmp_path):
    name = uuid.uuid4().hex
    with ControllerProcess("--heartbeat-timeout", 20) as controller:
        flags = "run", "--controller", controller.address, "--job", name, "-n", "1"
        script = WORKER, tmp_path, "with a spare"
        initial = *flags, "--size", "2", "--max-size", "2", *script
        with Command(*initial) as first, Command(*initial) as second:
            first.expect("starts at 0")
            with Command(*flags, *script) as spare:
                states = lambda: [each.state for each in controller.status(name).members]  # noqa: E731
                wait_until(lambda: pb.MemberStatus.WAITING in states(), "the spare")
                # So the spare has to take its place among the initial members.
                second.process.send_signal(signal.SIGSTOP)
                await_stop(second.process.pid)
                (tmp_path / "go").touch()
                spare.expect("start again from another host's state")
                spare.expect("starts at 20")
                assert (first.wait(), spare.wait()) == (0, 0)
                assert [*first.find(r"saved (\d+)"), *spare.find(r"saved (\d+)")] == [RESULT]
