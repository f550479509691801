import pytest
from light_worker import WAIT_SECONDS, LightWorker
from support.services import Etcd

from elastic_comm.controller.rpc import leadership
from elastic_comm.controller.store import etcd_client


@pytest.fixture(autouse=True)
def patient_with_etcd(monkeypatch):
    """In this process, a call to an etcd that only waits for a core or the disk does not fail."""
    monkeypatch.setattr(etcd_client, "CALL_TIMEOUT_SECONDS", WAIT_SECONDS)
    monkeypatch.setattr(leadership, "RESIGN_TIMEOUT_SECONDS", WAIT_SECONDS)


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
def start_job(attach):
    """Starts a job whose members have adopted generation 1, in the order of their names."""

    async def start_job(address, names, **keywords):
        workers = []
        for name in names:
            workers.append(await attach(address, name, len(names), **keywords))
            await workers[-1].until(lambda view: True)
        for worker in workers:
            await worker.adopt(1)
        return workers

    return start_job
