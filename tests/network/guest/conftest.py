"""These tests run inside rxe-vm.sh. Workers on side `a` and side `b` are joined by two rails."""

import importlib
import multiprocessing

import pytest
from rails import SETTINGS
from support import workers as harness
from support.services import ControllerProcess
from support.workers import Job


@pytest.fixture(scope="session")
def controller():
    # Importing takes many seconds here, so workers fork from this process, which has no threads.
    for module in ("elastic_comm.api.bootstrap", "numpy.random", "numpy.testing", "uvloop"):
        importlib.import_module(module)
    harness._context = multiprocessing.get_context("fork")
    with ControllerProcess("--heartbeat-timeout", 20) as process:
        yield process


@pytest.fixture
def job(controller):
    with Job(controller.address, transports="rdma,tcp", **SETTINGS) as workers:
        yield workers
