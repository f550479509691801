"""GPU messages and windows, whose bytes the devices write straight into cells and arrays."""

from unittest import mock

import pytest
import test_relays as over_tcp
from rails import MIB, metric, start, totals
from support.workers import results

from elastic_comm.cuda.relays import fifo

NBYTES = MIB + 3


@pytest.fixture(autouse=True)
def small_cells():
    with mock.patch.object(fifo, "LARGE_CELL_BYTES", (64 << 10,)):
        yield


def received_directly(comm):
    return [metric(comm, "inbox_received_bytes", memory=memory) for memory in ("pinned", "gpu")]


def message_and_window(comm):
    """The processor would fault if it touched what poses as the GPU's memory."""
    over_tcp.both_ways(comm, [NBYTES, NBYTES])
    of_messages = received_directly(comm)
    over_tcp.all_put_to_all(comm, 1001)
    return of_messages, received_directly(comm), totals(comm).sent_bytes["tcp"]


@pytest.mark.parametrize("modes", [("auto", "auto"), ("auto", "off")], ids="-".join)
def test_the_cards_write_all_of_a_message_and_of_a_put(job, modes):
    workers = [
        *start(job, "a", message_and_window, size=2, gpudirect=modes[0]),
        *start(job, "b", message_and_window, size=2, gpudirect=modes[1]),
    ]
    for mode, (of_messages, of_both, over_tcp_bytes) in zip(modes, results(workers), strict=True):
        expected = [0, 2 * NBYTES] if mode == "auto" else [2 * NBYTES, 0]
        assert of_messages == expected
        expected["off" not in modes] += 6 * 1001  # A window is on the GPU on all ranks or on none.
        assert (of_both, over_tcp_bytes) == (expected, 0)
