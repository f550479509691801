"""Real workers and launchers, whose controller forgets their run or goes back in time."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from support.commands import Command
from support.integer_training import finish, reach, train
from support.relay import Relay
from support.services import ControllerProcess, Etcd
from support.workers import LONG_TIMEOUTS, Job, until

from elastic_comm.proto import control_pb2 as pb
from elastic_comm.security.tokens import job_token, new_token

LAUNCHER_TESTS = Path(__file__).parents[1] / "launcher"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def trains(comm):
    return train(comm, width=100, pause=0.02)


class Store:
    """A controller, and the folder that has its records."""

    def __init__(self, kind, stack, tmp_path):
        self._folder, self._backup = tmp_path / "store", tmp_path / "backup"
        self._folder.mkdir()
        if kind == "etcd":
            self._server = stack.enter_context(Etcd(self._folder))
            self.controller = stack.enter_context(ControllerProcess("--etcd", self._server.url))
        else:
            options = ("--data-dir", self._folder) if kind == "sqlite" else ()
            self._server = self.controller = stack.enter_context(ControllerProcess(*options))

    def back_up(self):
        self._server.freeze()
        shutil.copytree(self._folder, self._backup)
        self._server.thaw()

    @contextlib.contextmanager
    def going_back(self):
        """To the backup, or to nothing. An etcd's controller runs on meanwhile."""
        self._server.kill()
        shutil.rmtree(self._folder)
        if self._backup.exists():
            shutil.copytree(self._backup, self._folder)
        yield
        self._server.start()


@pytest.mark.parametrize(
    ("kind", "has_backup"),
    [("memory", False), slow("sqlite", True), slow("etcd", False), slow("etcd", True)],
)
def test_the_run_survives_a_death_in_the_outage_and_admits_a_replacement(
    tmp_path, kind, has_backup
):
    with contextlib.ExitStack() as stack:
        store = Store(kind, stack, tmp_path)
        controller = store.controller
        job = stack.enter_context(Job(controller.address, **LONG_TIMEOUTS))
        workers = job.start_all(3, trains)
        reach(workers[0], 3)
        run_id = controller.status(job.name).record.run_id
        if has_backup:
            store.back_up()
        workers.append(job.start(trains))
        reach(workers[0], 4)
        with store.going_back():
            workers.pop(1).kill()
            workers.append(job.start(trains, run_id=run_id))
        until(lambda: "generation 3" in controller.log, "the recovery")
        reach(workers[-1], 4)  # Its links prove the run's secret.
        finish(workers)
        record = controller.status(job.name).record
        assert (record.run_id, record.outcome) == (run_id, pb.FINISHED)
        assert "restored from a worker" in controller.log and "Traceback" not in controller.log


@pytest.mark.slow
def test_a_removed_member_that_comes_first_does_not_go_on_by_itself():
    with (
        ControllerProcess() as controller,
        Relay(controller.address) as relay,
        Job(relay.address, transports="tcp", connect_timeout=30) as job,
    ):
        stale = job.start(trains, size=3, controller=controller.address)
        others = [job.start(trains, size=3) for _ in range(2)]
        reach(others[0], 3)
        stale.freeze()
        reach(others[0], 2)
        relay.pause()
        controller.kill()
        controller.start()
        stale.thaw()
        until(lambda: controller.status(job.name).HasField("fault"), "the stale member's report")
        time.sleep(4)  # After a mere takeover, it would be alone by now.
        assert controller.status(job.name).record.generation == 1
        relay.resume()
        reach(others[0], 3)
        assert [outcome.rank for outcome in finish([*others, stale])] == [0, 1, 2]


@pytest.mark.slow
def test_a_jobs_own_token_is_enough_to_restore_it():
    token = new_token()
    with (
        ControllerProcess(env={"ELASTIC_COMM_TOKEN": token}) as controller,
        Job(controller.address, job="own", token=job_token(token, "own"), **LONG_TIMEOUTS) as job,
    ):
        workers = job.start_all(2, trains)
        reach(workers[0], 2)
        controller.kill()
        controller.start()
        workers.pop().kill()
        reach(workers[0], 1)
        finish(workers)


@pytest.mark.parametrize("is_late", [False, slow(True)])
def test_the_launcher_follows_the_run_and_replaces_a_worker(tmp_path, is_late):
    script = LAUNCHER_TESTS / "counting_worker.py", tmp_path / "finish"
    with ControllerProcess("--heartbeat-timeout", 20) as controller:
        flags = "--controller", controller.address, "--job", "job", "-n", 2
        environment = {f"ELASTIC_COMM_{k.upper()}": str(v) for k, v in LONG_TIMEOUTS.items()}
        with Command("run", *flags, *script, env=environment) as run:
            run.expect("is one of 2", 2)
            record = controller.status("job").record
            controller.kill()
            controller.start()
            if is_late:
                until(lambda: controller.status("job").record.generation, "the record")
            os.kill(record.members[0].pid, signal.SIGKILL)
            run.expect("is one of 2", 4)
            script[1].touch()
            assert run.wait() == 0
        last = controller.status("job").record
        assert (last.run_id, last.outcome) == (record.run_id, pb.FINISHED)


@pytest.mark.slow
def test_a_launcher_that_loses_all_workers_in_the_outage_resumes_from_its_snapshot(tmp_path):
    script = LAUNCHER_TESTS / "restarting_worker.py", tmp_path, "with a spare"
    with ControllerProcess("--heartbeat-timeout", 0.5) as controller:
        flags = "--controller", controller.address, "--job", "job", "-n", 2
        with Command("run", *flags, *script) as run:
            steps = lambda: [m.position.steps for m in controller.status("job").members]  # noqa: E731
            until(lambda: steps() == [21, 21], "step 20")
            controller.kill()
            (tmp_path / "go").touch()
            run.expect("was killed by SIGKILL")
            controller.start()
            assert run.wait() == 0
        assert run.find(r"starts at (\d+)") == ["0", "0", "20", "20"]
