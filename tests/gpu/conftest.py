import pytest
from gpu_workers import Pool
from support.services import ControllerProcess


@pytest.fixture(scope="session")
def _session_pool():
    with ControllerProcess() as controller:
        pool = Pool(controller.address)
        yield pool
        pool.end()


@pytest.fixture
def pool(_session_pool):
    """Workers that a test killed, or left in any doubt, are not used again."""
    yield _session_pool
    _session_pool.end(only_busy=True)


@pytest.fixture(params=["stream", "kernel"])
def wait(request):
    """`stream` is what processes on one GPU do. `kernel` is what ranks on different GPUs do."""
    return request.param
