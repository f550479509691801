from multiprocessing import forkserver

import pytest
from support.services import ControllerProcess
from support.workers import Job

# Of its own, since other folders' workers fork from a process without torch.
_warm = forkserver.ForkServer()
# Every optimizer imports torch._dynamo, which takes as long as torch.
_warm.set_forkserver_preload(["pytest", "torch._dynamo", "elastic_comm.torch.elastic"])


@pytest.fixture(scope="package")
def warm_controller():
    with ControllerProcess("--heartbeat-timeout", 20) as process:
        yield process


@pytest.fixture
def warm_job(warm_controller, monkeypatch):
    """Its workers fork from a process that has imported torch."""
    monkeypatch.setattr(forkserver, "connect_to_new_process", _warm.connect_to_new_process)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # Asking whether there is a GPU would otherwise start CUDA, which does not survive a fork.
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    with Job(warm_controller.address, heartbeat_timeout=20, metrics_port="off") as job:
        yield job
