"""GPUDirect beside a rank that has rails, but whose `ulimit -l` has no room for pinned buffers."""

import re
import resource
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import test_relays as over_tcp
from host_relays import Receiver, Relays, Sender, pattern
from host_stream import HostStream
from numpy.testing import assert_array_equal
from rails import (
    AREA_BYTES,
    INTEGERS,
    limit_locked_memory,
    received_directly,
    start,
    summed,
    totals,
)
from relays import NBYTES, small_cells
from support.workers import meet, results

import elastic_comm as ec

__all__ = ["small_cells"]


def use_up_the_limit(comm, room=0):
    """On rank 1, whose links keep what they have."""
    comm.barrier()
    if comm.rank == 1:
        pinned_kib = int(re.search(r"VmPin:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        limit = (pinned_kib << 10) + room if room else 64 << 10
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))


def sums(comm):
    use_up_the_limit(comm)
    stream = HostStream(comm, AREA_BYTES)
    assert comm.rank == 1 or stream.use_gpudirect()
    summed(stream.comm, np.empty(INTEGERS, np.int32), 0)


def sends(comm, source):
    own = Relays(comm)
    assert comm.rank == 1 or own.buffers().probe()
    use_up_the_limit(comm)
    if comm.rank == source:
        sender = Sender(own, 1 - source)
        sender.send(pattern(NBYTES, 0))
        sender.await_delivery()
    else:
        assert_array_equal(Receiver(own, source).receive(NBYTES), pattern(NBYTES, 0))


def puts(comm):
    assert Relays(comm).buffers().probe()
    use_up_the_limit(comm, 512 << 10)  # For the array, which counts here unlike a real GPU's.
    over_tcp.all_put_to_all(comm, 50_001)


def checked(function, *arguments):
    """Returns the bytes that cards have written into this rank's GPU, and that TCP has sent."""
    limit_locked_memory(resource.RLIM_INFINITY)
    with ec.init() as comm:
        function(comm, *arguments)
        meet(2)
        assert comm.async_error() is None and not totals(comm).failures
        outcome = received_directly(comm)[1], totals(comm).sent_bytes["tcp"]
        meet(2)
    return outcome


@pytest.mark.parametrize(
    "work", [[sums], [sends, 0], [sends, 1], [puts]], ids=["sum", "to it", "from it", "window"]
)
def test_the_cpu_copies_what_the_cards_cannot_reach(job, work):
    with mock.patch("elastic_comm.host.remote.OUTAGE_SECONDS", 1):
        assert results(start(job, "ab", checked, *work, init=False)) == [(0, 0)] * 2
