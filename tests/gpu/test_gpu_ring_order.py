"""GPUs that reach only some others, though not their neighbours in rank order."""

from unittest import mock

import pytest
from test_gpu_collectives import other_collectives
from test_gpu_faults import ones
from test_gpu_protocols import protocols_used

pytestmark = pytest.mark.gpu


def with_access(comm, pairs):
    """Gives each rank's GPU a UUID of its own, and access to some of the others."""
    from elastic_comm.cuda.device import driver

    gpus = {bytes([rank]) * 16: rank for rank in range(comm.size)}

    def can_access(_, peer):
        return driver.cu.CUresult.CUDA_SUCCESS, "".join(sorted(f"{peer}{comm.rank}")) in pairs

    with (
        mock.patch.object(driver.device_at(0), "uuid", list(gpus)[comm.rank]),
        mock.patch.object(driver, "visible_devices", lambda: gpus),
        mock.patch.object(driver.cu, "cuDeviceCanAccessPeer", can_access),
    ):
        ones(comm, 100_000)
    other_collectives(comm, None, 1001)
    other_collectives(comm, [2003, 0, 11, 12], 1001)
    return protocols_used(comm)


def test_the_ring_takes_the_order_that_peer_access_allows(pool, wait):
    assert pool.run(4, with_access, ["02", "12", "13", "03"], cuda_wait=wait) == [{"ring"}] * 4


def test_without_any_ring_calls_go_through_pinned_memory(pool):
    assert pool.run(4, with_access, ["01", "02", "12", "23"]) == [{"ll", "phases"}] * 4
