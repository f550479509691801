"""A kernel that fails ends the CUDA context, as under PyTorch's backend. No wait may outlast that.

Each test costs a context, so its workers are not used again.
"""

import time
from unittest import mock

import numpy as np
import pytest
from gpu_workers import as_member, intranode_of
from support.workers import die, until

import elastic_comm as ec
from elastic_comm.api.integration import Integration

pytestmark = pytest.mark.gpu

ELEMENTS = 1 << 10
# No wait in these tests can end by its deadline.
SETTINGS = {"timeout": 600, "cuda_wait": "kernel", "cuda_blocks": 2}


def on_host(host, settings, function):
    with mock.patch("elastic_comm.host.links.memory_domain", lambda: host):
        as_member({**settings, "host": host}, function)


def run_on_rank_0(pool, function, hosts="aa"):
    job = pool.job(2, **SETTINGS)
    first, _ = (
        pool.idle().start(on_host, host, {**job, "local_rank": rank}, function)
        for rank, host in enumerate(hosts)
    )
    try:
        first.result()
    finally:
        first.busy = True


def start_halting(comm, *subgroups):
    """Returns an array and the subgroups, each of which has made a call."""
    import cupy

    integration, x = Integration(comm), cupy.zeros(ELEMENTS, cupy.float32)
    integration.halt_gpu_on_failure(0, "")
    groups = [
        integration.made_independent(integration.subgroup(name, (0, 1)), 0) for name in subgroups
    ]
    for group in (comm, *groups):
        group.all_reduce(x, blocking=False).wait()
    return x, *groups


def let_rank_1_die(comm):
    """Rank 0 is most likely in its next wait by then."""
    if comm.rank == 0:
        return comm.send(np.zeros(1), 1)
    comm.recv(np.zeros(1), 0)
    time.sleep(0.3)
    die()


def destroy_the_groups(comm):
    x, idle, busy = start_halting(comm, "idle", "busy")
    if comm.rank == 0:
        assert busy.all_reduce(x, blocking=False).run_ahead()
        assert comm.all_reduce(x, blocking=False).run_ahead()
    let_rank_1_die(comm)
    for group in (idle, busy):
        Integration(comm).release(group)
    with pytest.raises(ec.PeerLost, match=r"rank 1 on .* died"):
        comm.close()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_closing_is_the_first_to_hear_of_a_failed_call_and_names_the_peer(pool, hosts):
    run_on_rank_0(pool, destroy_the_groups, hosts)


def wait_for_calls(comm):
    import cupy

    x, group = start_halting(comm, "group")
    large = cupy.zeros(1 << 16, cupy.float32)
    for _ in range(2):  # The first sets the pair up.
        comm.send(large, 0) if comm.rank else comm.recv(large, 1)
    if comm.rank == 0:
        works = [each.all_reduce(x, blocking=False) for each in (group, comm)]
        works.append(comm.recv(large, 1, blocking=False))
    else:
        comm.send(large, 0)
    let_rank_1_die(comm)
    for work in works:
        with pytest.raises((RuntimeError, ec.PeerLost)):
            work.wait()
    error = Integration(comm).why_gpu_halted()
    assert isinstance(error, ec.PeerLost) and "rank 1 on" in str(error)
    comm.abort()


def test_waits_for_calls_and_messages_end(pool):
    run_on_rank_0(pool, wait_for_calls)


def fail_as_a_recv_does(comm):
    """Its stream marks the rank as failed, while a kernel on another stream waits for a peer."""
    from elastic_comm.cuda.device import abi
    from elastic_comm.cuda.device.driver import check, cu, device_at

    (x,), kernels = start_halting(comm), intranode_of(comm)
    if comm.rank == 1:
        return time.sleep(SETTINGS["timeout"])
    assert comm.all_reduce(x, blocking=False).run_ahead()
    until(lambda: kernels.status.awaited_call == kernels.tracker.calls.oldest().serial)
    word, mark = kernels.scratches.own.address + abi.RankState.failed.offset, np.ones(1, np.uint16)
    with (gpu := device_at(0)):
        check(cu.cuMemcpyHtoDAsync(word + 2, mark.ctypes.data, mark.nbytes, gpu.side_stream))
    until(lambda: comm._dispatcher.has_halted() or not kernels.is_busy())
    assert kernels.is_busy(), "the stream has gone on with the failed call's output"
    comm.abort()


def test_a_kernel_that_a_failed_recv_cuts_short_halts_too(pool):
    run_on_rank_0(pool, fail_as_a_recv_does)
