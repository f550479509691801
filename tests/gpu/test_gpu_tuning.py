"""`elastic-comm tune` and its tables on a GPU, whose ranks pose as hosts to NCCL."""

import json
import os
import subprocess
import sys
from unittest import mock

import gpu_workers
import numpy as np
import pytest
from support.nccl import LIBRARY, ON_LOOPBACK, ways

from elastic_comm.config import Config
from elastic_comm.config.tuning import Entry, Shape, Table
from elastic_comm.cuda.intranode import plans
from elastic_comm.cuda.nccl import library
from elastic_comm.cuda.nccl.reuse import SHARING_FROM
from elastic_comm.tools.tune.trials import Trials, Tuner

pytestmark = pytest.mark.gpu

CHOICES = {10: "two_shot", 11: "one_shot", 13: "nccl"}  # By the exponent of the bytes.
TABLE = Table(
    Shape("cuda", 2, 1, "shm"),
    (
        *(Entry("all_reduce", exponent + 1, choice) for exponent, choice in CHOICES.items()),
        Entry("all_reduce_half", 4, "nccl"),
        Entry("all_reduce_half", 5, "nccl_half"),
    ),
)


def follow_and_tune(comm):
    import cupy

    def protocols_of(exponent):
        """Twice, since the second call may take the fast path."""
        x = cupy.ones(1 << exponent - 2, cupy.float32)
        with mock.patch.object(plans, "plan_for", wraps=plans.plan_for) as plan_for:
            assert (comm.all_reduce(comm.all_reduce(x)) == 4).all()
        return {plans.name_of(plans.plan_for(*call.args)) for call in plan_for.call_args_list}

    assert list(map(protocols_of, (10, 11, 12))) == [{"two_shot"}, {"one_shot"}, {"packets"}]
    assert not ways(comm) and protocols_of(13) == set() and ways(comm) == {"init": 1}

    def average_of_least(elements):
        """NCCL's own average halves the least fp16 first, which gives 0."""
        least = cupy.asarray(np.full(elements, 2**-24, np.float16))
        return set(comm.all_reduce(least, op="avg").get().tolist())

    assert list(map(average_of_least, (2, 4, 8))) == [{2**-24}, {2**-24}, {0}]

    x, stream = cupy.ones(1 << 11, cupy.float32), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        comm.all_reduce(x)
        stream.end_capture().launch()
        assert (x == 2).all()

    trials = Trials(["all_reduce"], 1024, 1024, "cuda", symmetric=False, seconds=1e-3, rounds=1)
    job, row, of_halves = Tuner(comm, trials).rows(trials.cases(comm.size))
    assert job["without_nccl"] is None
    assert row["wrong"] == {"packets": 0, "one_shot": 0, "two_shot": 0, "nccl": 0}
    assert of_halves["collective"] == "all_reduce_half" and of_halves["choice"] != "nccl_half"
    assert of_halves["wrong"] == row["wrong"] | {"nccl_half": 0}


def as_host(settings):
    with mock.patch.dict(os.environ, ON_LOOPBACK, NCCL_HOSTID=str(os.getpid())):
        return gpu_workers.as_member(settings, follow_and_tune)


def test_calls_follow_a_table_and_every_candidate_is_right(pool):
    job = pool.job(2, cuda_wait="kernel", tuning=(TABLE,), nccl_library=LIBRARY)
    workers = [pool.idle().start(as_host, job | {"local_rank": rank}) for rank in range(2)]
    gpu_workers.results(workers)


def test_the_command_times_nccl_and_writes_a_file_that_workers_take(tmp_path):
    if library.load(LIBRARY).version < SHARING_FROM:
        pytest.skip("this NCCL lets no ranks share a GPU")
    site, report = tmp_path / "site.toml", tmp_path / "report.json"
    command = "tune all_reduce -n 2 --device cuda -b 1M -e 1M --rounds 7 --seconds 0.001"
    files = "--output", site, "--report", report
    sharing = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "2"}
    ended = subprocess.run(
        [sys.executable, "-m", "elastic_comm", *command.split(), *files],
        env=os.environ | ON_LOOPBACK | sharing | {"ELASTIC_COMM_NCCL_LIBRARY": LIBRARY or ""},
        capture_output=True,
        text=True,
        timeout=gpu_workers.RESULT_SECONDS,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    row, of_halves = json.loads(report.read_text())["rows"]
    assert "nccl" in row["time_us"] and {"nccl", "nccl_half"} < set(of_halves["time_us"])
    [table] = Config.load(site).tuning
    assert table.choice("all_reduce", 1 << 20) == row["choice"]
    assert table.choice("all_reduce_half", 1 << 20) == of_halves["choice"] != "nccl_half"
