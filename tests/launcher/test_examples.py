"""The scripts in examples/ and benchmarks/, and the files in deploy/, used as their text says."""

import json
import os
import re
import shlex
import signal
import sys
import urllib.parse
from pathlib import Path

import numpy as np
import pytest
from support.commands import ROOT, Command, wait_until
from support.services import free_port, http_get, require_program

WORKER = Path(__file__).with_name("counting_worker.py")
# Runs a script, in which the first rank 0 is killed. A kill from outside could come too late.
KILLS_RANK_0 = """
import itertools, runpy, signal, sys
from elastic_comm.backend.group import Group
vote, votes = Group.vote, itertools.count()
def vote_or_die(group, *arguments):
    if next(votes) == 10 and (group.generation.number, group.rank) == (1, 0):
        signal.raise_signal(signal.SIGKILL)
    return vote(group, *arguments)
Group.vote = vote_or_die
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_numpy_example_gives_the_same_weights_alone_and_through_a_kill(patient, tmp_path):
    example = (ROOT / "examples/train_numpy.py", "--steps", 400, "--output")
    with Command(*example, tmp_path / "alone.npy", program=[sys.executable]) as alone:
        assert alone.wait() == 0
    (killer := tmp_path / "killer.py").write_text(KILLS_RANK_0)
    with Command("run", "-n", 3, killer, *example, tmp_path / "elastic.npy") as run:
        assert run.wait() == 0
    assert run.find("killed by SIGKILL; restart 1")
    weights = np.load(tmp_path / "elastic.npy")
    np.testing.assert_allclose(weights, np.load(tmp_path / "alone.npy"), atol=1e-12)
    np.testing.assert_allclose(weights, np.linspace(-1, 1, len(weights)), atol=0.1)


def test_the_lower_layer_example_gets_the_total_through_a_kill(patient):
    with Command("run", "-n", 3, ROOT / "examples/shrink_and_grow.py") as run:
        os.kill(int(run.expect(r"\] pid (\d+)", count=3)[0]), signal.SIGKILL)
        assert run.wait() == 0
    assert run.find(r"now rank \d of 2")
    totals = run.find(r"total (\d+)")
    assert len(totals) >= 2 and set(totals) == {str(sum(range(1_000_000)))}


@pytest.mark.slow
def test_the_recovery_benchmark_runs():
    require_program("etcd", "apt-get install etcd-server")
    benchmark = (
        ROOT / "benchmarks/recovery.py",
        "--trials",
        1,
        "--only",
        "kill",
        "commit",
        "abort",
    )
    with Command(*benchmark, program=[sys.executable]) as run:
        assert run.wait() == 0
    assert len(run.find(r": (met|MISSED)$")) == 5


def test_the_systemd_unit_starts_a_controller(tmp_path):
    unit = (ROOT / "deploy/elastic-comm-controller.service").read_text()
    _, *arguments = shlex.split(re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1])
    values = {"${LISTEN}": "127.0.0.1:0", "${STATE_DIRECTORY}": tmp_path, "${METRICS_PORT}": 0}
    with Command(*(values.get(word, word) for word in arguments)) as controller:
        [address] = controller.expect(r"metrics on (\S+)\n")
        assert json.loads(http_get(f"http://{address}/targets")) == []


def test_prometheus_finds_the_workers_and_the_recovery(patient, tmp_path):
    program = require_program("prometheus", "apt-get install prometheus")
    web = f"127.0.0.1:{free_port()}"

    def query(expression):
        try:
            reply = http_get(f"http://{web}/api/v1/query?query={urllib.parse.quote(expression)}")
        except OSError:  # It is still starting.
            return []
        return [float(each["value"][1]) for each in json.loads(reply)["data"]["result"]]

    flags = ("-n", 3, "--max-restarts", 0, "--metrics-port", 0)
    with Command("run", *flags, WORKER, tmp_path / "never") as run:
        [address] = run.expect(r"metrics on (\S+)\n")
        config = (ROOT / "deploy/prometheus.yml").read_text()
        config = config.replace("127.0.0.1:7451", address).replace(": 5s", ": 500ms")
        (tmp_path / "prometheus.yml").write_text(config)
        flags = ("--config.file=prometheus.yml", "--storage.tsdb.path=data")
        with Command(*flags, f"--web.listen-address={web}", program=[program], cwd=tmp_path):
            wait_until(lambda: len(query("elastic_comm_step_seconds_count > 0")) == 3, "step times")
            [generation] = wait_until(lambda: query("elastic_comm_generation > 0"), "a generation")
            # A scrape that times out hides its series until the next, so each query may wait.
            wait_until(lambda: query("elastic_comm_size") == [3], "the size")
            os.kill(int(run.expect(r"\] pid (\d+)")[0]), signal.SIGKILL)
            wait_until(lambda: query("elastic_comm_size") == [2], "the new size")
            wait_until(lambda: query(f"elastic_comm_generation > {generation}"), "the next one")
            wait_until(lambda: query("elastic_comm_recovery_seconds_sum > 0"), "the recovery")
