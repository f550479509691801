"""Faults at each phase and a soak, with the workers' arrays on the GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "chaos"))
from phase_cases import Case, cases, config_for, require_passed, run_cases, selected

from elastic_comm.tools.chaos.options import Options
from elastic_comm.tools.chaos.schedule import Fault

pytestmark = pytest.mark.gpu

# Until its first call an initial member does nothing on the GPU that a joiner does not.
ALL = [case for case in cases("cuda", [Fault.KILL, Fault.FREEZE]) if case.twist != "initial"]
# Each kill costs a new CUDA process, and each freeze a heartbeat timeout.
QUICK = [
    Case("cuda", Fault.KILL, "transfer.donor_midway"),
    Case("cuda", Fault.KILL, "collective.inside"),
    Case("cuda", Fault.FREEZE, "collective.inside"),
    Case("cuda", Fault.KILL, "collective.gpu_setup"),
    Case("cuda", Fault.FREEZE, "vote.seen"),
    Case("cuda", Fault.KILL, "transfer.receiver_midway"),
    Case("cuda", Fault.KILL, "recovery.entered"),
]
REST = [case for case in ALL if case not in QUICK]


@pytest.fixture(scope="module")
def problems(request):
    chosen, options = selected(request, QUICK + REST), Options(workers=3, spares=1)
    return run_cases(chosen, jobs=1, config=config_for(), options=options)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(case, marks=pytest.mark.soak) for case in REST)], ids=str
)
def test_a_kill_or_a_long_freeze(problems, case):
    require_passed(problems, case)


@pytest.mark.soak
@pytest.mark.gpu_alone
@pytest.mark.timeout(600)
def test_a_hundred_faults():
    command = [sys.executable, "-m", "elastic_comm", "chaos", "--device", "cuda", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    assert report["passed"], "\n".join([*report["log"], str(report["findings"])])
    assert report["faults"] >= 100
    assert "memory of the whole GPU" in {trend["gauge"] for trend in report["resources"]}
