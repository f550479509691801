"""A real launcher and real workers, on GPUs that are made up."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from support.commands import ROOT, Command, wait_until
from support.hardware import GPU_IS_LOST
from support.services import ControllerProcess, await_stop
from support.sick_gpus import SickGpus, uuid_of
from support.watched import scrape, seen, values

pytestmark = [pytest.mark.usefixtures("patient"), pytest.mark.slow]

WORKER = Path(__file__).with_name("gpu_worker.py")
LAUNCHER = (
    "import sys; from support.sick_gpus import SickGpus; from elastic_comm.cli import main; "
    "SickGpus(sys.argv[-1]).install(); main()"
)


@pytest.fixture
def controller():
    with ControllerProcess("--heartbeat-timeout", 20, "--metrics-port", 0) as process:
        yield process


def launch(controller, folder, workers, *flags):
    where = "--controller", controller.address, "--job", "job"
    return Command(
        *("run", "-n", str(workers), "--no-standby", *where, *flags, WORKER, folder),
        program=[sys.executable, "-c", LAUNCHER],
        env={"PYTHONPATH": str(ROOT / "tests")},
    )


def pid_on(launcher, gpu, size):
    return int(launcher.expect(rf"pid (\d+) on {uuid_of(gpu)} is one of {size}")[-1])


def test_workers_leave_failing_gpus_and_no_replacement_takes_one_or_a_neighbours(
    tmp_path, controller
):
    gpus = SickGpus(tmp_path, 4)
    with launch(controller, tmp_path, 4) as launcher:
        pids = [pid_on(launcher, gpu, 4) for gpu in range(4)]

        gpus.change(0, xids=[31], corrected=7, throttles=0x40)  # None of these is a defect.
        launcher.expect("reports Xid 31, an illegal memory access")
        samples = scrape(controller.status("job").members[0].member.metrics_address)
        assert values(samples, "gpu_xids_total", "xid", gpu=uuid_of(0)) == {"31": 1}
        assert values(samples, "gpu_ecc_errors_total", "kind") == {"corrected": 7, "uncorrected": 0}
        assert values(samples, "gpu_throttled", "reason")["temperature"] == 1
        assert values(samples, "gpu_failing", "gpu") == {uuid_of(0): 0}
        assert values(samples, "gpu_recovery_action", "gpu") == {uuid_of(0): 0}
        wait_until(lambda: seen(controller, "job")["members"][0]["gpu_throttling"], "throttling")

        gpus.change(1, xids=[79], status=GPU_IS_LOST)
        launcher.expect(f"worker 1 .* is not replaced: {uuid_of(1)}: Xid 79, it has fallen off")
        launcher.expect("is one of 3", 3)
        assert not launcher.find("discarded")
        (departure,) = seen(controller, "job")["departures"]
        assert departure["reason"] == "left" and "Xid 79" in departure["detail"]
        failures = values(scrape(controller.metrics_address), "failures_total", "cause")
        assert failures["faulty"] == 1

        os.kill(pids[2], signal.SIGKILL)  # Ordinal 2 now means GPU 3.
        wait_until(lambda: pid_on(launcher, 2, 3) != pids[2], "a replacement on GPU 2")

        (tmp_path / f"wrong-{pids[3]}").touch()
        launcher.expect(f"worker 3 .* is not replaced: {uuid_of(3)}: its sums are wrong")
        (tmp_path / "finish").touch()
        assert launcher.wait() == 0
        assert len(launcher.find("trained")) == 2
        assert len(set(launcher.find(r"pid (\d+) on"))) == 5


def test_the_last_state_stays_on_a_failing_gpu_until_a_sound_one_has_it(tmp_path, controller):
    (sick := tmp_path / "sick").mkdir()
    (sound := tmp_path / "sound").mkdir()
    gpus, _ = SickGpus(sick, 1), SickGpus(sound, 1)
    with launch(controller, sick, 1, "--max-size", "1") as first:
        pid_on(first, 0, 1)
        gpus.change(0, recovery_action=4)
        job = wait_until(
            lambda: (job := seen(controller, "job"))["members"][0]["gpu_defect"] and job, "news"
        )
        wait_until(lambda: seen(controller, "job")["steps"] > job["steps"] + 50, "further steps")
        with Command("status", "--controller", controller.address) as status:
            assert status.wait() == 0
            assert status.find("failing GPU: rank 0 on .*asks for draining and a reset")
        with launch(controller, sound, 1, "--log-format", "json") as spare:
            assert first.wait() == 1
            (sound / "finish").touch()
            assert spare.wait() == 0
    assert json.loads(spare.stdout.splitlines()[-1])["message"] == "trained"
    assert seen(controller, "job")["steps"] > job["steps"]


@pytest.mark.soak
def test_a_job_that_a_fault_has_killed_starts_again_without_that_gpu(tmp_path, controller):
    gpus = SickGpus(tmp_path, 3)
    with launch(controller, tmp_path, 3) as launcher:
        pids = [pid_on(launcher, gpu, 3) for gpu in range(3)]
        wait_until(lambda: seen(controller, "job")["snapshot"], "a snapshot")
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
            await_stop(pid)
        gpus.change(0, status=GPU_IS_LOST)
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        launcher.expect("all workers start again from the snapshot")
        assert not {pid_on(launcher, gpu, 2) for gpu in (1, 2)} & set(pids)
        (tmp_path / "finish").touch()
        assert launcher.wait() == 0
