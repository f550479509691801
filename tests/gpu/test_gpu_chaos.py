"""Faults at each phase and a soak, with the workers' arrays on the GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "chaos"))
from phase_cases import cases, config_for, require_passed, run_cases, selected

from elastic_comm.chaos.options import Options
from elastic_comm.chaos.schedule import Fault

pytestmark = pytest.mark.gpu

# Until its first call a founder does nothing on the GPU that a joiner does not.
CASES = [case for case in cases("cuda", [Fault.KILL, Fault.FREEZE]) if case.twist != "founder"]


@pytest.fixture(scope="module")
def problems(request):
    config, options = config_for(heartbeat_timeout=1.5), Options(workers=3, spares=1)
    return run_cases(selected(request, CASES), jobs=2, config=config, options=options)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("case", CASES, ids=str)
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
