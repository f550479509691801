"""`elastic-comm run` with scripts that never join a job: arguments, output, signals, clean-up."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import textwrap
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.commands import Command, assert_refused, is_running, wait_until
from support.services import ControllerProcess, free_port

from elastic_comm.cli.run import SAME_SIGNAL_SECONDS
from elastic_comm.config import Config
from elastic_comm.launcher import output
from elastic_comm.launcher.supervisor import Launcher
from elastic_comm.proto import control_pb2 as pb

SPAWN_DESCENDANTS = """
    import os, signal, time
    if os.fork() == 0:
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.fork()
    os.write(1, b"pid %d\\n" % os.getpid())
    time.sleep(600)
"""


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(source))
        return path

    return write


def test_workers_get_their_settings_and_all_arguments_after_the_script(script):
    path = script("""
        import json, os, sys
        print(json.dumps({"arguments": sys.argv[1:], **os.environ}))
    """)
    arguments = ["-n", "7", "--help", "--", "two words", ""]
    flags = ["--nproc-per-node", 2, "--min-size", 2, "--max-size", 5, "--job", "[b]ü"]
    with Command("run", *flags, path, *arguments) as run:
        assert run.wait() == 0
    workers = {rank: json.loads(line) for rank, line in run.find(r"^\[(\d)\] (.*)")}
    assert sorted(workers) == ["0", "1"]
    for rank, seen in workers.items():
        assert seen["arguments"] == arguments
        assert seen["ELASTIC_COMM_LOCAL_RANK"] == rank
        assert [seen["ELASTIC_COMM_CONTROLLER"]] == run.find(r"controller at (\S+)")
        names = ("JOB", "SIZE", "MIN_SIZE", "MAX_SIZE", "LEAVE_ON_SIGTERM")
        assert [seen[f"ELASTIC_COMM_{name}"] for name in names] == ["[b]ü", "2", "2", "5", "1"]
        fair_share = max(1, len(os.sched_getaffinity(0)) // 2)
        assert seen["OMP_NUM_THREADS"] == os.environ.get("OMP_NUM_THREADS", str(fair_share))
    assert len({seen["ELASTIC_COMM_LAUNCH_ID"] for seen in workers.values()}) == 2


def test_a_module_in_the_current_directory_runs(script):
    path = script("import os, sys; print(sys.argv[1:], os.environ['OMP_NUM_THREADS'])")
    environment = {"OMP_NUM_THREADS": "5"}
    with Command("run", "-m", "script", "-n", "3", cwd=path.parent, env=environment) as run:
        assert run.wait() == 0
    assert run.stdout == b"[0] ['-n', '3'] 5\n"


@pytest.mark.parametrize(
    ("arguments", "sentence"),
    [
        (["-n", 0, __file__], "'-n'"),
        (["-n", 2, "--min-size", 3, __file__], "min_size (3) is above size (2)"),
        (["-n", 2, "--size", 4, __file__], "need --controller"),
        (["--controller", "nowhere", __file__], "is not HOST:PORT"),
        (["--grace-period", "nan", __file__], "--grace-period"),
        (["missing.py"], "missing.py: No such file"),
        (["-m", "missing.module"], "no module named 'missing.module'"),
    ],
)
def test_bad_input_gets_one_sentence(arguments, sentence):
    assert_refused("run", *arguments, sentence=sentence)


def test_a_mistyped_setting_is_refused_before_workers_start():
    environment = {"ELASTIC_COMM_MINSIZE": "1"}
    assert_refused("run", __file__, env=environment, sentence="did you mean ELASTIC_COMM_MIN_SIZE")


def test_an_absent_controller_and_a_port_in_use_are_named(script):
    address = f"127.0.0.1:{free_port()}"
    assert_refused("run", "--controller", address, __file__, sentence=f"{address}; to wait longer")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Command("run", "--metrics-port", port, script("")) as run:
            assert run.wait() == 0
    assert run.find(f"{port}.*taking a free port") and run.find("metrics on")


def test_a_script_that_crashes_at_once_is_given_up_on(script):
    with Command("run", "--max-restarts", 2, script("1 / 0")) as run:
        assert run.wait() == 1
    assert len(run.find(r"^\[0\] ZeroDivisionError")) == 3
    assert run.find(r"restart \d of 2(.*)") == ["", " in 0.5 s"]
    assert "exited with status 1" in run.last_words


def test_output_is_prefixed_and_otherwise_untouched(script):
    path = script(r"""
        import sys
        sys.stdout.buffer.write(b"\xff\x00\r\n" + b"x" * 200_000 + b"\nno end")
        print("trouble", file=sys.stderr)
    """)
    with Command("run", path) as run:
        assert run.wait() == 0
    first, *pieces, last = run.stdout.splitlines(keepends=True)
    assert (first, last) == (b"[0] \xff\x00\r\n", b"[0] no end\n")
    assert b"".join(piece[4:-1] for piece in pieces) == b"x" * 200_000
    assert max(map(len, pieces)) == len(b"[0] \n") + output.LINE_BYTES_MAX
    assert b"[0] trouble\n" in run.stderr


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.lists(st.sampled_from([b"a", b"b" * 7, b"\r", b"\n"])).map(b"".join)))
def test_lines_do_not_depend_on_how_reads_split_them(chunks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(output, "LINE_BYTES_MAX", 8)
        lines, rest = [], b""
        for chunk in chunks:
            more, rest = output.split_lines(rest + chunk)
            lines += more
        assert (lines, rest) == output.split_lines(b"".join(chunks))
    assert all(len(line.rstrip(b"\r\n")) <= 8 for line in [*lines, rest])
    assert b"".join([*lines, rest]).replace(b"\n", b"") == b"".join(chunks).replace(b"\n", b"")


def test_a_blocked_reader_stalls_no_controller_and_loses_no_line(script, tmp_path):
    path = script("""
        import os, pathlib, sys
        pathlib.Path(sys.argv[1]).write_text(os.environ["ELASTIC_COMM_CONTROLLER"])
        for number in range(100_000):
            print(number)
    """)
    address = tmp_path / "address"
    read_end, write_end = os.pipe()
    with Command("run", path, address, stdout=write_end, stderr=write_end) as run:
        wait_until(lambda: not select.select([], [write_end], [], 0)[1], "a full pipe")
        os.close(write_end)
        with Command("status", "--controller", address.read_text()) as status:
            assert status.wait() == 0
        with open(read_end, "rb") as pipe:
            lines = [line for line in pipe if line.startswith(b"[0]")]
        assert run.wait() == 0
    assert lines == [b"[0] %d\n" % number for number in range(100_000)]


async def test_no_grace_period_is_needed_for_the_last_line():
    seen = []

    def show_late(worker, stream, lines):
        time.sleep(0.3)
        seen.extend(lines)

    command = [sys.executable, "-c", "print('last words')"]
    async with Launcher(command, Config(), workers=1, on_output=show_late, grace=0) as launcher:
        await launcher.run()
    assert seen == [b"last words\n"]


def test_closed_output_stops_nobody(script):
    path = script("for number in range(50_000): print(number)")
    read_end, write_end = os.pipe()
    os.close(read_end)
    with Command("run", path, stdout=write_end, stderr=write_end) as run:
        os.close(write_end)
        assert run.wait() == 0
    shell = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", sys.executable, "-m", "elastic_comm"]
    assert subprocess.run([*shell, "run", path], timeout=60).returncode == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_no_descendant_outlives_the_launcher(script, number):
    with Command("run", "-n", 2, script(SPAWN_DESCENDANTS)) as run:
        pids = run.expect(r"\] pid (\d+)", count=6)
        run.process.send_signal(number)
        if number == signal.SIGKILL:
            wait_until(lambda: not any(map(is_running, pids)), "the descendants to end")
        else:
            assert run.wait() == 128 + number
            assert not any(map(is_running, pids))


def test_a_dead_workers_descendants_are_gone_before_its_replacement_starts(script):
    with Command("run", script(SPAWN_DESCENDANTS)) as run:
        pids = [int(pid) for pid in run.expect(r"\] pid (\d+)", count=3)]
        worker = next(pid for pid in pids if os.getpgid(pid) == pid != os.getsid(pid))
        os.kill(worker, signal.SIGKILL)
        run.expect(r"\] pid (\d+)", count=4)
        assert not any(map(is_running, pids))
        run.expect(rf"worker 0 \(pid {worker}\) was killed by SIGKILL")


@pytest.mark.parametrize(("grace", "signals"), [(0.5, 1), (600, 2)])
def test_a_worker_that_ignores_sigterm_is_killed(script, grace, signals):
    path = script("""
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: print("ignored"))
        print("ready")
        time.sleep(600)
    """)
    with Command("run", "--grace-period", grace, path) as run:
        run.expect("ready")
        run.process.terminate()
        if signals == 2:
            run.expect("ignored")
            # Only one more: a third could reach the launcher as it exits, without its handlers.
            time.sleep(SAME_SIGNAL_SECONDS)
            run.process.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    assert "was killed by SIGKILL" in run.output


def test_a_signal_that_comes_twice_at_once_kills_nobody(script):
    """As under `timeout`. The worker repeats it, so the two cannot merge into one."""
    path = script("""
        import os, signal, sys, time
        def save(*_):
            os.kill(launcher, signal.SIGTERM)
            time.sleep(0.5)
            print("saved")
            sys.exit()
        with open(f"/proc/{os.getppid()}/stat") as reaper:
            launcher = int(reaper.read().rpartition(")")[2].split()[1])
        signal.signal(signal.SIGTERM, save)
        print("ready under", launcher)
        time.sleep(600)
    """)
    with Command("run", path) as run:
        run.expect(f"ready under {run.process.pid}$")
        run.process.terminate()
        run.wait()
    assert run.find("saved") and not run.find("SIGKILL")


def test_the_controller_learns_of_workers_that_a_second_signal_has_killed(script):
    path = script("""
        import signal, time
        import elastic_comm as ec
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        comm = ec.init()
        print("ready")
        time.sleep(600)
    """)
    with (
        ControllerProcess() as controller,
        Command("run", "--controller", controller.address, "--grace-period", 600, path) as run,
    ):
        run.expect("ready")
        wait_until(lambda: run.process.terminate() or run.find("SIGKILL"), "the kill")
        run.wait()
        assert controller.status("default").record.outcome == pb.ENDED
