"""Lets the workers of a `Job` use NCCL with one GPU among them."""

import os
import uuid

from support import workers

# The path of a libnccl to test instead of the installed one.
LIBRARY = os.environ.get("TEST_NCCL_LIBRARY")
ON_LOOPBACK = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_RAS_ENABLE": "0"}


def use_nccl(monkeypatch):
    """Each worker poses as a host to NCCL, which then talks over sockets on loopback."""
    ours = {"ELASTIC_COMM_TRANSPORTS": "nccl", "ELASTIC_COMM_NCCL_LIBRARY": LIBRARY or ""}
    for name, value in (ours | ON_LOOPBACK).items():
        monkeypatch.setenv(name, value)

    class Host(workers.Worker):
        def __init__(self, environment, *rest):
            super().__init__({"NCCL_HOSTID": uuid.uuid4().hex, **environment}, *rest)

    monkeypatch.setattr(workers, "Worker", Host)


def ways(comm):
    """How often this worker came by a communicator in each way."""
    return {
        sample.labels["way"]: sample.value
        for family in comm._worker.agent.metrics.registry.collect()
        for sample in family.samples
        if sample.name == "elastic_comm_nccl_set_up_seconds_count"
    }
