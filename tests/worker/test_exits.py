"""How a script's end counts, where no `with` stands around `init`."""

import os
import subprocess
import sys

import pytest

from elastic_comm.proto import control_pb2 as pb

SCRIPT = """
import sys, elastic_comm as ec
for step in ec.init(size=1).steps(100):
    with step:
        {inside}
    if step.committed:
        break
"""


@pytest.mark.parametrize(
    ("inside", "status", "outcome"),
    [("sys.exit()", 0, pb.ENDED), ("sys.exit(3)", 3, pb.ENDED), ("pass", 0, pb.FINISHED)],
)
def test_an_exit_in_a_step_does_not_finish_the_job(job, controller, inside, status, outcome):
    settings = {"ELASTIC_COMM_CONTROLLER": controller.address, "ELASTIC_COMM_JOB": job.name}
    command = [sys.executable, "-c", SCRIPT.format(inside=inside)]
    assert subprocess.run(command, env=os.environ | settings).returncode == status
    assert controller.status(job.name).record.outcome == outcome
