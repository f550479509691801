"""Controllers, and jobs of real workers on them. A folder's conftest.py imports what it uses."""

import contextlib

import pytest

from support.services import ControllerProcess, Etcd
from support.workers import LONG_TIMEOUTS, Job

HEARTBEAT_TIMEOUT = 1.5


@contextlib.contextmanager
def controller_on_etcd(folder, heartbeat_timeout):
    with (
        Etcd(folder) as etcd,
        ControllerProcess("--etcd", etcd.url, "--heartbeat-timeout", heartbeat_timeout) as process,
    ):
        yield process


@pytest.fixture(scope="package")
def controller(tmp_path_factory):
    """Slow to suspect workers that only wait for a core."""
    folder = tmp_path_factory.mktemp("etcd")
    with controller_on_etcd(folder, LONG_TIMEOUTS["heartbeat_timeout"]) as process:
        yield process


@pytest.fixture
def job(controller):
    with Job(controller.address, **LONG_TIMEOUTS) as workers:
        yield workers


@pytest.fixture(scope="package")
def wary_controller(tmp_path_factory):
    """For tests in which silence has to be noticed, or must not be."""
    with controller_on_etcd(tmp_path_factory.mktemp("etcd"), HEARTBEAT_TIMEOUT) as process:
        yield process


@pytest.fixture
def wary_job(wary_controller):
    settings = LONG_TIMEOUTS | {"heartbeat_timeout": HEARTBEAT_TIMEOUT}
    with Job(wary_controller.address, **settings) as workers:
        yield workers


@pytest.fixture(scope="package")
def plain_controller():
    """As patient as `controller`, and needs no etcd."""
    with ControllerProcess("--heartbeat-timeout", LONG_TIMEOUTS["heartbeat_timeout"]) as process:
        yield process


@pytest.fixture
def plain_job(plain_controller):
    with Job(plain_controller.address, **LONG_TIMEOUTS) as workers:
        yield workers


@pytest.fixture(params=["shm", "tcp"])
def transport(request):
    return request.param
