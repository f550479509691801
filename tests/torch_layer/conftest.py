import pytest
from support.services import ControllerProcess
from support.workers import LONG_TIMEOUTS, Job, torch_preloaded


@pytest.fixture(scope="session")
def warm_controller():
    with ControllerProcess("--heartbeat-timeout", 20) as process:
        yield process


@pytest.fixture
def warm_job(warm_controller):
    """Its workers fork from a process that has imported torch."""
    import torch

    torch.set_num_threads(1)  # For the references. Idle threads of OpenMP spin.
    with (
        torch_preloaded(),
        Job(warm_controller.address, **LONG_TIMEOUTS, metrics_port="off") as job,
    ):
        yield job
