import pytest
from support.services import ControllerProcess, Etcd
from support.workers import Job

HEARTBEAT_TIMEOUT = 1.5


@pytest.fixture(scope="package")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@pytest.fixture(scope="package")
def controller(etcd):
    with ControllerProcess("--etcd", etcd.url, "--heartbeat-timeout", HEARTBEAT_TIMEOUT) as process:
        yield process


@pytest.fixture
def job(controller):
    with Job(controller.address, heartbeat_timeout=HEARTBEAT_TIMEOUT) as workers:
        yield workers


@pytest.fixture(scope="package")
def plain_controller():
    """Needs no etcd, and is slow to suspect workers that only wait for a core."""
    with ControllerProcess("--heartbeat-timeout", 20) as process:
        yield process


@pytest.fixture
def plain_job(plain_controller):
    with Job(plain_controller.address, heartbeat_timeout=20) as workers:
        yield workers


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param
