"""After a failure a stream goes on with undefined data. No peer may take that for a result."""

import time
from unittest import mock

import numpy as np
import pytest
import test_gpu_messages as messages
from gpu_workers import CALL_SECONDS, intranode_of
from support.workers import until
from test_gpu_relays import isolated_rails, run

import elastic_comm as ec
from elastic_comm.core import _engine

pytestmark = pytest.mark.gpu


def pair(comm, other, x):
    """A child of rank 0 and that one, which has made its first call."""
    child = comm.split(comm.rank in (0, other), ordered=True)
    child.all_reduce(x.copy(), blocking=False).wait()
    return child


def after_a_failed_kernel(comm):
    """Rank 0's kernel gives up by itself, and its host hears nothing of that for a while."""
    import cupy

    x = cupy.ones(1000, np.float32)
    near, far = pair(comm, 1, x), pair(comm, 2, x)
    comm.barrier()
    if comm.rank == 0:
        with mock.patch.object(intranode_of(comm).tracker, "poll"):
            near.all_reduce(x, timeout=0.1)
            far.all_reduce(x)
            time.sleep(0.5)
    if comm.rank == 2:
        with pytest.raises(ec.Timeout):
            far.all_reduce(x, blocking=False).wait()
    until(comm.async_error, "the timeout", CALL_SECONDS)
    comm.shrink()
    assert comm.all_reduce(cupy.ones(1), blocking=False).wait().get() == 3  # No fault lingers.


def test_what_a_failed_kernel_leaves_does_not_cross_to_another_host(pool):
    run(pool, "aab", after_a_failed_kernel, cuda_wait="kernel")


def after_a_kernel_that_gave_up(comm, way):
    """As if rank 0 were frozen: its resident kernel's deadline passes, and its host is idle."""
    import cupy

    from elastic_comm.cuda.internode.launcher import Launcher

    def impatiently(*arguments, queue=Launcher.queue):
        queue(*arguments[:-1], -4.9)  # The kernel waits 5 s longer than this timeout.

    def pass_on(**how):
        if way == "collective":
            return near.all_reduce(x, **how)
        return comm.recv(x, 0, **how) if comm.rank else comm.send(x, 1, **how)

    x = cupy.ones(1000, np.float32)
    near, far = pair(comm, 1, x), pair(comm, 2, x)
    messages.meet(comm)
    if comm.rank == 0:
        with (
            mock.patch.object(intranode_of(comm).tracker, "poll"),
            mock.patch.object(Launcher, "queue", impatiently),
        ):
            far.all_reduce(x)
            pass_on()
            cupy.cuda.get_current_stream().synchronize()
            time.sleep(0.3)
    if comm.rank == 1:
        with pytest.raises(ec.CommError):
            pass_on(blocking=False).wait()
    until(comm.async_error, "the revocation", CALL_SECONDS)
    comm.shrink()
    assert comm.all_reduce(cupy.ones(1), blocking=False).wait().get() == 3  # No fault lingers.


@pytest.mark.parametrize("way", ["collective", "message"])
def test_what_a_resident_kernel_leaves_at_its_deadline_is_no_result_for_a_neighbour(pool, way):
    run(pool, "aab", after_a_kernel_that_gave_up, way, cuda_wait="kernel")


def fail_unheard(comm):
    """As if the controller had told this rank first. The others hear only once it reports."""
    import cupy

    with comm._worker.agent.changed:
        comm._usable_group().generation.native.revoke(_engine.FaultKind.TOLD, comm.rank)
        cupy.cuda.get_current_stream().synchronize()
        time.sleep(0.3)


def after_a_failed_call(comm, way):
    import cupy

    x = cupy.ones(1 << 14 if way == "forwarded" else 1000, np.float32)
    near, far = pair(comm, 1, x), pair(comm, 2, x)
    receiver = 3 if way == "forwarded" else 1

    def pass_on(**how):
        if way == "collective":
            return near.all_reduce(x, **how)
        return comm.recv(x, 0, **how) if comm.rank else comm.send(x, receiver, **how)

    messages.meet(comm)
    if comm.rank in (0, receiver):
        pass_on(blocking=False).wait()
    comm.barrier()
    if comm.rank == 0:
        far.all_reduce(x)
        pass_on()
        time.sleep(0.1)
        fail_unheard(comm)
    if comm.rank == receiver:
        with pytest.raises(ec.Revoked):
            pass_on(blocking=False).wait()
    until(comm.async_error, "the revocation", CALL_SECONDS)


@pytest.mark.parametrize("way", ["collective", "message"])
def test_what_a_failed_call_between_hosts_leaves_is_no_result_for_a_neighbour(pool, way):
    run(pool, "aab", after_a_failed_call, way, cuda_wait="kernel")


def through_a_forwarder(comm):
    with isolated_rails():
        after_a_failed_call(comm, "forwarded")


def test_what_a_failed_call_between_hosts_leaves_is_not_forwarded(pool):
    run(pool, "aabb", through_a_forwarder, cuda_wait="kernel")
