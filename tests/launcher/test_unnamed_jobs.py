"""Under the default name, a job takes only workers of its own script."""

import os
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import pytest
from support.commands import Command, assert_refused
from support.services import ControllerProcess

from elastic_comm.config import Config
from elastic_comm.launcher import client
from elastic_comm.launcher.script import main_file
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.security.scripts import script_id, shared_settings

pytestmark = pytest.mark.usefixtures("patient")

WORKER = Path(__file__).with_name("counting_worker.py")
ADVICE = "Give it a name of its own with --job NAME"
PRINTS_ID = """
from elastic_comm.config import Config
from elastic_comm.security.scripts import shared_settings
print(shared_settings(Config())["script"])
"""


@pytest.fixture(scope="module")
def controller():
    with ControllerProcess("--heartbeat-timeout", 20) as process:
        yield process


def python(*words, **options):
    return Command(*words, program=[sys.executable], **options)


def edit(script):
    script.write_text(script.read_text() + "# Edited.\n")


def test_another_script_is_refused_and_the_same_one_joins_from_anywhere(controller, tmp_path):
    (tmp_path / "moved").mkdir()
    script, moved, other = (
        Path(shutil.copy(WORKER, tmp_path / name)) for name in ("a.py", "moved/a.py", "b.py")
    )
    finish, env = tmp_path / "finish", {"ELASTIC_COMM_CONTROLLER": controller.address}
    with Command("run", "-n", 2, script, finish, env=env) as run:
        pid = int(run.expect(r"pid (\d+) is one of 2")[0])
        edit(script)
        for words in ([other, finish], [moved, finish, "--lr=0.2"], [script, finish]):
            assert_refused("run", *words, env=env, sentence=ADVICE)
        with python(other, finish, env=env) as by_hand:
            assert by_hand.wait() == 1 and ADVICE in by_hand.last_words
        assert by_hand.last_words.count("job 'default'") == 1
        assert len(controller.status("default").members) == 2

        os.kill(pid, signal.SIGKILL)  # Its replacement runs the edited file.
        run.expect("is one of 2", 4)
        [theirs] = by_hand.find("set ELASTIC_COMM_SCRIPT_ID to '(.*)'")
        with (
            python("a.py", finish, env=env, cwd=moved.parent) as joiner,
            Command("run", other, finish, env=env | {"ELASTIC_COMM_SCRIPT_ID": theirs}) as forced,
        ):
            run.expect("is one of 4")
            finish.touch()
            assert (run.wait(), joiner.wait(), forced.wait()) == (0, 0, 0)

    # The name is free again, and another script's success is not this one's.
    with Command("run", "--once", other, finish, env=env) as after:
        assert after.wait() == 0 and after.find("trained")


async def test_a_launcher_that_lost_the_race_for_the_name_takes_no_credit(controller, tmp_path):
    with Command("run", "--controller", controller.address, WORKER, tmp_path / "finish") as run:
        run.expect("is one of 1")
        record = controller.status("default").record
        own, other = (
            Config(controller=controller.address, script_id=each, connect_timeout=30)
            for each in (record.spec.shared_settings["script"], "other")
        )
        assert (
            await client.report_exit(own, "refused", "exited", failed=True)
        ).run_id == record.run_id
        assert await client.report_exit(other, "refused", "exited", failed=True) == pb.ExitReply()
        assert await client.job_status(other) == pb.JobStatus()
        (tmp_path / "finish").touch()
        assert run.wait() == 0


def test_only_a_job_without_a_name_asks_for_the_script():
    for job, expected in {
        "default": {"script": "a"},
        "default.torch": {"script": "a"},
        "gpt": {},
    }.items():
        assert shared_settings(Config(job=job, script_id="a")) == expected


@pytest.mark.parametrize("words", ["top/sub/train.py", "top/sub", "-m top.sub.train", "-m top.sub"])
def test_the_launcher_and_a_worker_started_by_hand_agree(tmp_path, monkeypatch, words):
    (package := tmp_path / "top/sub").mkdir(parents=True)
    (package / "__init__.py").touch()
    for name in ("train.py", "__main__.py"):
        (package / name).write_text(PRINTS_ID)
    monkeypatch.chdir(tmp_path)
    with python(*words.split(), "--key", "hunter2") as worker:
        assert worker.wait() == 0
    file = main_file(words.split()[-1], module=words.startswith("-m"))
    assert worker.output.strip() == script_id(file, ["--key", "hunter2"])
    assert "hunter2" not in worker.output and "top" not in sys.modules


def test_programs_on_the_command_line_differ_too():
    with python("-c", PRINTS_ID, 1) as first, python("-c", PRINTS_ID + "pass", 1) as second:
        assert (first.wait(), second.wait()) == (0, 0)
    assert first.output != second.output


def from_stdin(program, tmp_path, **env):
    (file := tmp_path / "program").write_text(program)
    with file.open() as stdin, python("-", stdin=stdin, env=env) as worker:
        worker.wait()
    return worker


@pytest.mark.slow
def test_a_program_from_stdin_needs_a_name_to_meet_others(controller, tmp_path):
    def init(arguments):
        program = f"import elastic_comm as ec; ec.init({arguments}).close()"
        return from_stdin(program, tmp_path, ELASTIC_COMM_CONTROLLER=controller.address)

    assert "Give the job a name" in init("size=2, timeout=1").last_words
    assert "1 of 2 members" in init("size=2, timeout=1, job='named'").last_words
    assert init("size=1").wait() == 0
    assert from_stdin(PRINTS_ID, tmp_path).output != from_stdin(PRINTS_ID, tmp_path).output


def test_zip_archives_differ_by_their_contents(tmp_path):
    def id_with(text):
        with zipfile.ZipFile(tmp_path / "app.zip", "w") as archive:
            archive.writestr(zipfile.ZipInfo("__main__.py"), PRINTS_ID + text)
        with python(tmp_path / "app.zip") as worker:
            assert worker.wait() == 0
        return worker.output

    assert id_with("") == id_with("") != id_with("pass")


def as_in_the_last_release(then):
    """A worker that says nothing of its script."""
    return f"""
import time, elastic_comm as ec
from elastic_comm.runtime import agent
agent.scripts.shared_settings, agent.__version__ = lambda _: {{}}, "0.0"
with ec.init(size=1):
    print("joined", flush=True)
    {then}
"""


@pytest.mark.slow
def test_a_record_without_a_script_id_is_not_this_scripts(controller, tmp_path):
    env = {"ELASTIC_COMM_CONTROLLER": controller.address}
    with python("-c", as_in_the_last_release("pass"), env=env) as old:
        assert old.wait() == 0
    assert controller.status("default").record.outcome == pb.FINISHED
    (finish := tmp_path / "finish").touch()
    for trainers in (1, 0):
        with Command("run", "--once", WORKER, finish, env=env) as run:
            assert run.wait() == 0
        assert len(run.find("trained")) == trainers


def test_a_worker_of_another_release_is_told_to_upgrade_together(tmp_path):
    with ControllerProcess("--heartbeat-timeout", 20) as own:
        env = {"ELASTIC_COMM_CONTROLLER": own.address}
        with python("-c", as_in_the_last_release("time.sleep(600)"), env=env) as old:
            old.expect("joined")
            with python(WORKER, tmp_path / "finish", env=env) as new:
                assert new.wait() == 1
    assert "version=0.0" in new.last_words and "together" in new.last_words


def test_any_file_name_makes_a_valid_id(tmp_path):
    for name in ("a\nb.py", "x" * 250, os.fsdecode(b"\xff.py"), " a.py"):
        found = script_id(str(tmp_path / name), [os.fsdecode(b"\xff")])
        assert Config(script_id=found).script_id == found.strip()
