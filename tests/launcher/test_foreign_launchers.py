"""Under torchrun, srun or mpirun, processes form one group or say why not. None trains alone."""

import os
import sys

import pytest
from support.commands import Command, assert_refused
from support.hosts import Cluster
from support.services import ControllerProcess
from support.workers import LONG_TIMEOUTS, Job

import elastic_comm as ec

SRUN = {"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2"}
PRINTS_SIZE = """
import elastic_comm as ec
with ec.init() as comm:
    print("size", comm.size)
"""


def size_under(variables, arguments):
    os.environ.update(variables)
    with ec.init(**arguments) as comm:
        return comm.size


def start(job, variables, **arguments):
    return job.start(size_under, variables, arguments, init=False)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(PRINTS_SIZE)
    return tmp_path / "train.py"


@pytest.mark.parametrize(
    ("variables", "launcher"),
    [
        ({"WORLD_SIZE": "2", "RANK": "0"}, "torchrun"),
        (SRUN, "srun"),
        (SRUN | {"WORLD_SIZE": "1"}, "srun"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "mpirun"),
        ({"PMI_SIZE": "2"}, "mpirun"),
    ],
)
def test_init_refuses_and_says_what_to_do(variables, launcher):
    advice = f"{launcher} .*2 processes .*`elastic-comm run -n 2`.*ELASTIC_COMM_SIZE=2"
    with Job(None) as job:
        for arguments in ({}, {"min_size": 1}):
            with pytest.raises(ec.ConfigError, match=advice):
                start(job, variables, **arguments).result()


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [
        (SRUN, {"size": 1}),
        (SRUN | {"ELASTIC_COMM_SIZE": "1"}, {}),
        ({"SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, {}),
        ({"WORLD_SIZE": "1", "PMI_SIZE": "many"}, {}),
    ],
    ids=["argument", "variable", "batch script", "one process"],
)
def test_a_process_that_is_meant_to_be_alone_may_be(variables, arguments):
    with Job(None) as job:
        assert start(job, variables, **arguments).result() == 1


def test_the_advice_gives_one_group():
    with ControllerProcess() as controller, Job(controller.address, **LONG_TIMEOUTS) as job:
        with pytest.raises(ec.ConfigError, match="size is needed"):
            start(job, SRUN).result()
        workers = [start(job, SRUN | {"ELASTIC_COMM_SIZE": "2"}) for _ in range(2)]
        assert [worker.result() for worker in workers] == [2, 2]


@pytest.mark.usefixtures("patient")
def test_launchers_under_srun_do_not_each_run_a_job_unless_told_to(script):
    assert_refused("run", "-n", 4, script, env=SRUN, sentence="--controller HOST:PORT --size 8")
    with Command("run", "--standalone", script, env=SRUN) as run:
        assert run.wait() == 0 and run.find("size 1")


@pytest.mark.usefixtures("patient")
def test_the_bench_starts_its_own_workers_whatever_started_it():
    variables = SRUN | {"PET_NNODES": "2", "PET_NODE_RANK": "1"}
    words = "bench", "all_reduce", "-n", 1, "-b", 8, "-e", 8, "--iters", 1
    with Command(*words, env=variables) as bench:
        assert bench.wait() == 0


@pytest.mark.slow
def test_the_real_torchrun_fails_with_the_advice(script):
    pytest.importorskip("torch")
    with Cluster() as cluster:  # PyTorch's store listens on all interfaces.
        program = cluster.add_host().command(sys.executable, "-m", "torch.distributed.run")
        options = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", 29500
        with Command(*options, script, program=program) as torchrun:
            assert torchrun.wait() != 0
    assert torchrun.find("each would train alone") and not torchrun.find("^size")
