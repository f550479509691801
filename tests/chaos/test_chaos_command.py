"""`elastic-comm chaos`, as a user runs it."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.services import ControllerProcess, Etcd
from support.workers import until

from elastic_comm.cli import main
from elastic_comm.proto import control_pb2 as pb

COMMAND = [sys.executable, "-m", "elastic_comm", "chaos"]
FREEZING_SEED = 36  # With two workers, its first fault is a long freeze.
SOAK_FAULTS = 1800  # Two in five are joins.


@contextlib.contextmanager
def chaos(*words, stderr=subprocess.PIPE, **environment):
    with subprocess.Popen(
        [*COMMAND, *map(str, words)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=stderr,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def report_of(process, seconds=100):
    output, errors = process.communicate(timeout=seconds)
    assert process.returncode == 0, f"{errors}{output}"
    return json.loads(output)


@pytest.fixture(scope="module")
def controller():
    with ControllerProcess() as process:
        yield process


def test_two_hosts_share_a_job_of_their_own_on_the_users_controller(controller):
    words = ["-n", 2, "--hosts", 2, "--controller", controller.address, "--name", "pair", "--json"]
    words += ["--step-time", 0.005, "--state-size", "64K", "--progress-timeout", 60]
    usual = {"ELASTIC_COMM_JOB": "real", "ELASTIC_COMM_MIN_SIZE": "1", "ELASTIC_COMM_MAX_SIZE": "2"}
    usual["ELASTIC_COMM_TRANSPORTS"] = "tcp"
    with (
        chaos(*words, "--seed", 5, "--faults", 3, ELASTIC_COMM_HOST="a", **usual) as short,
        chaos(*words, "--seed", 4, "--faults", 10, ELASTIC_COMM_HOST="b", **usual) as long,
    ):
        reports = report_of(long), report_of(short)
    assert reports[0]["faults"] >= 13 > reports[1]["faults"] >= 6
    assert reports[0]["steps"] == reports[1]["steps"]
    for report in reports:
        assert (report["passed"], report["transports"]) == (True, ["tcp"])
        assert (report["losses"], report["restarts"]) == (3, 3)
        assert 0 < report["goodput"] <= 1
        for row in report["recovery_seconds"].values():
            assert 0 < row["p50"] <= row["p99"] <= row["max"]
    assert controller.status("chaos-pair").record.outcome == pb.FINISHED
    assert not controller.status("real").record.run_id


def running(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            alive += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return alive


@pytest.mark.parametrize("end", ["interrupted", "killed", "parent-of-workers-killed"])
def test_no_process_is_left_behind_not_even_a_frozen_one(controller, end):
    words = ["-n", 2, "--controller", controller.address, "--name", end, "--faults", 1000]
    with chaos(*words, "--seed", FREEZING_SEED, "--heartbeat-timeout", 60) as process:

        def family_with_a_frozen_one():
            family = psutil.Process(process.pid).children(recursive=True)
            return any(each.status() == psutil.STATUS_STOPPED for each in family) and family

        family = until(family_with_a_frozen_one, "a freeze")
        if end == "parent-of-workers-killed":
            psutil.Process(process.pid).children()[0].kill()
        else:
            process.send_signal(signal.SIGINT if end == "interrupted" else signal.SIGKILL)
        status = process.wait(60)
        until(lambda: not running(family), "all of them to end")
    assert status == {"interrupted": 130, "killed": -signal.SIGKILL}.get(end, 1)
    if end != "killed":
        assert controller.status(f"chaos-{end}").record.outcome == pb.ENDED


def test_sigterm_ends_it_as_a_background_job():
    usual = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with chaos("-n", 2, "--faults", 10**6) as process:
            assert process.stderr.readline().startswith("job chaos-")
            process.terminate()
            assert process.wait(30) == -signal.SIGTERM
    finally:
        signal.signal(signal.SIGINT, usual)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--hosts 2", "--hosts needs --controller and --name"),
        ("--controller-pid 1", "--controller-pid needs --controller"),
        ("--message-size 3", "--message-size must be from 4K to 4G"),
        ("--state-size lots", "'lots' is not a size"),
        ("--step-time nan", "--step-time must be from"),
        ("--progress-timeout 0.1", "--progress-timeout must be from 1"),
        ("--name " + "x" * 200, "job="),
        ("-n 1", "-n"),
    ],
)
def test_a_bad_option_is_named(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["chaos", *words.split()])
    assert message in capsys.readouterr().err


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_soak(tmp_path):
    """With `-s` it shows each fault and the report. SOAK_SEED repeats an earlier run's faults."""
    from elastic_comm.tools.chaos.run import describe

    seed = ["--seed", os.environ["SOAK_SEED"]] if "SOAK_SEED" in os.environ else []
    with Etcd(tmp_path) as etcd, ControllerProcess("--etcd", etcd.url) as controller:
        words = ["--controller", controller.address, "--controller-pid", controller.pid, *seed]
        with chaos(*words, "--faults", SOAK_FAULTS, "--json", stderr=None) as process:
            report = json.loads(process.communicate()[0])
    print(*report["log"], *describe(report), sep="\n")
    assert report["passed"] and process.returncode == 0
    assert report["faults"] >= SOAK_FAULTS and report["faults"] - report["joins"] >= 1000
    assert report["restarts"] and any("hang" in kind for kind in report["recovery_seconds"])
    assert len(report["resources"]) == 6
