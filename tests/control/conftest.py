import pytest
from light_worker import LightWorker
from support.services import Etcd


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as server:
        yield server


@pytest.fixture
async def attach():
    """Attaches light workers, and closes their connections after the test."""
    workers = []

    async def attach(*arguments, **keywords):
        workers.append(worker := LightWorker(*arguments, **keywords))
        await worker.attach()
        return worker

    yield attach
    for worker in workers:
        await worker.channel.close()


@pytest.fixture
def found(attach):
    """Starts a job whose members have adopted generation 1, in the order of their names."""

    async def found(address, names, **keywords):
        workers = []
        for name in names:
            workers.append(await attach(address, name, len(names), **keywords))
            await workers[-1].until(lambda view: True)
        for worker in workers:
            await worker.adopt(1)
        return workers

    return found
