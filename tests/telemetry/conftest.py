import pytest
from support.services import ControllerProcess
from support.watched import make_dials
from support.workers import LONG_TIMEOUTS, Job


@pytest.fixture(scope="package")
def controller():
    """Slow to suspect workers that only wait for a core."""
    with ControllerProcess("--heartbeat-timeout", 20, "--metrics-port", 0) as process:
        yield process


@pytest.fixture
def job(controller):
    with Job(controller.address, **LONG_TIMEOUTS) as workers:
        yield workers


@pytest.fixture
def dials(tmp_path):
    return make_dials(tmp_path / "dials")
