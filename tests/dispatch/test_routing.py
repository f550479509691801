"""Which backend takes a call. None of this needs a GPU."""

import numpy as np
import pytest
from support.services import ControllerProcess
from support.workers import LONG_TIMEOUTS, Job

import elastic_comm as ec
from elastic_comm.backend.base import Backend
from elastic_comm.core.arrays import as_numpy
from elastic_comm.core.calls import Collective, Purpose, Signature
from elastic_comm.core.validate import Call
from elastic_comm.dispatch.routing import FALLBACK, RULES, Query, Rule, route

USUAL = ("cuda", "shm", "rdma", "tcp")
BOTH, NCCL, NEITHER = (*USUAL, "nccl"), ("shm", "tcp", "nccl"), ("shm", "tcp")
ONE_HOST = Query(Collective.ALL_REDUCE, on_gpu=True, transports=USUAL, size=8, shares_memory=True)
FAR = {"shares_memory": False}
SMALL = {"collective": Collective.SEND, "message_bytes": (1 << 20) - 1}
LARGE = {"collective": Collective.RECV, "message_bytes": 1 << 20}

# How a call differs from ONE_HOST, the backend, and why users are told of the host.
TABLE = [
    ({}, "intranode", ""),
    ({"collective": Collective.SCATTER}, "intranode", ""),
    ({"size": 16}, "intranode", ""),
    ({"size": 17}, "internode", ""),
    (FAR, "internode", ""),
    ({"has_own_processes": False}, "intranode", ""),
    ({"on_gpu": False}, "host", ""),
    ({"on_gpu": False, "transports": NCCL, **LARGE}, "host", ""),
    ({"transports": NEITHER}, "host", "cuda is not among"),
    ({"transports": NEITHER, **FAR}, "host", "cuda is not among"),
    ({"transports": NCCL}, "nccl", ""),
    ({"transports": BOTH}, "intranode", ""),
    ({"transports": BOTH, "size": 17}, "internode", ""),
    ({"transports": BOTH, **FAR}, "nccl", ""),
    (SMALL, "p2p", ""),
    (LARGE, "p2p", ""),
    ({**LARGE, "size": 17}, "p2p", ""),
    ({**LARGE, "transports": NEITHER}, "p2p", ""),
    ({**LARGE, **FAR}, "p2p", ""),
    ({**LARGE, "transports": BOTH}, "p2p", ""),
    ({**LARGE, "transports": BOTH, **FAR}, "nccl_p2p", ""),
    ({**LARGE, "transports": NCCL}, "nccl_p2p", ""),
    ({**SMALL, "transports": NCCL}, "p2p", ""),
    ({**SMALL, "transports": NCCL, **FAR}, "p2p", ""),
]


@pytest.mark.parametrize(("changes", "backend", "reason"), TABLE)
def test_the_backend_of_a_call(changes, backend, reason):
    row = route(ONE_HOST._replace(**changes))
    assert row.backend.__name__ == backend
    assert reason in row.why_through_host and bool(reason) == bool(row.why_through_host)


def test_the_table_reaches_every_row():
    assert {route(ONE_HOST._replace(**changes)) for changes, *_ in TABLE} == {*RULES}


def test_a_call_that_the_kernels_decline_goes_through_the_host():
    kernels = route(ONE_HOST)
    assert route(ONE_HOST, [kernels]) is FALLBACK


class Toy(Backend):
    """Broadcasts by gathering everybody's bytes, and leaves large arrays to the next backend."""

    failed = False  # It is its own operation, and done at once.

    def __init__(self, backends):
        self.heard = []

    def submit(self, work, request):
        call = request.call
        if call.output.nbytes > 64:
            return None
        rows = work.group.exchange(Purpose.HOST, as_numpy(call.input).tobytes())
        as_numpy(call.output)[:] = np.frombuffer(rows[call.signature.root], call.output.dtype)
        self.heard.append("submit")
        return self

    def done(self):
        return True

    def wait(self, seconds):
        return True

    def enter(self, whole):
        self.heard.append(f"enter {whole.generation.number}")

    def close(self):
        self.heard.append("close")


def with_a_toy_backend(comm):
    RULES.insert(0, Rule(Toy, lambda query: query.collective == Collective.BROADCAST))
    own = np.full(4, comm.rank + 1)
    results = [comm.broadcast(own.copy(), 1), comm.broadcast(own.copy(), blocking=False).wait()]
    with comm.batch():
        results.append(comm.broadcast(own.copy(), 1))
    # The host's plan for 96 bytes would serve 64 too, but that call is the toy's again.
    results += [comm.broadcast(own.repeat(3), 1), comm.broadcast(own.repeat(2), 1)]
    results.append(comm.all_reduce(own.copy()))
    comm.shrink()
    comm.close()
    return [set(each.tolist()) for each in results], comm._dispatcher.backends.find(Toy).heard


def test_a_new_backend_takes_one_class_and_one_row():
    with (
        ControllerProcess("--heartbeat-timeout", LONG_TIMEOUTS["heartbeat_timeout"]) as controller,
        Job(controller.address, **LONG_TIMEOUTS) as job,
    ):
        for results, heard in job.run(2, with_a_toy_backend):
            assert results == [{2}, {1}, {2}, {2}, {2}, {3}]
            assert heard[:6] == [*["submit"] * 4, "enter 2", "close"]


def test_the_engine_refuses_a_collective_that_it_was_built_without():
    with ec.init() as comm:
        executor, unknown = comm._usable_group().executor, len(Collective)
        assert not executor.fast_call(unknown, np.ones(1), None, "sum", 0)
        with pytest.raises(ValueError, match="no such collective"):
            executor.run(Call(Signature(unknown)), None)
