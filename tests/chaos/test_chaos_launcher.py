"""The faults for which chaos stands in for the launcher, under the real `elastic-comm run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from stricken_worker import PLAN, WORKERS

from elastic_comm.tools.chaos.messages import EVENT_MARK


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_launcher_brings_a_job_through_every_kind_of_loss(tmp_path):
    script = Path(__file__).with_name("stricken_worker.py")
    words = ["run", "-n", WORKERS, "--max-restarts", 20, script, tmp_path]
    ended = subprocess.run(
        [sys.executable, "-m", "elastic_comm", *map(str, words)],
        env=os.environ | {"ELASTIC_COMM_PROGRESS_TIMEOUT": "5"},
        capture_output=True,
        timeout=360,
    )
    log = ended.stderr.decode()
    assert ended.returncode == 0, log
    assert {each.name for each in tmp_path.iterdir()} == set(PLAN), log
    lines = (line.partition(EVENT_MARK)[2] for line in ended.stdout.split(b"\n"))
    events = [json.loads(line) for line in lines if line]
    assert [each for each in events if each["kind"] == "wrong" or each["problems"]] == []
    assert sum(each["kind"] == "finished" for each in events) == WORKERS
    assert sum(each.get("steps") == 0 for each in events) == WORKERS, (
        "only the first initial members"
    )
    assert log.count("all workers start again from the snapshot") == 4, log
    assert log.count("hung and was ended") == 1, log
    assert log.count("passed the state of") >= 1, log
