"""The schedules of internode calls and the engine's part in them, without a GPU."""

import asyncio
import contextlib
import itertools
import os
import socket
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from host_stream import HostStream
from support.averages import check_averages
from support.collective_cases import COLLECTIVES, Case, run_case
from support.services import ControllerProcess
from support.workers import LONG_TIMEOUTS, WAIT_SECONDS, Job, meet, results, until

import elastic_comm as ec
from elastic_comm.algorithms.selection import Topology
from elastic_comm.core.calls import Collective, Signature
from elastic_comm.cuda.internode.proxy_plans import P2PDomains
from elastic_comm.cuda.internode.schedules import PlanKey, ScheduleParams, schedule
from elastic_comm.cuda.internode.stream_ops import BeginRound, Copy, PostRound

STAGING_BYTES = 32 << 10


def on_host(host, function, *arguments):
    with (
        mock.patch("elastic_comm.host.links.memory_domain", lambda: host),
        mock.patch("elastic_comm.cuda.internode.schedules._STRIPE_BYTES_MIN", 4 << 10),
        mock.patch("elastic_comm.cuda.internode.schedules._HALVED_BYTES_MIN", STAGING_BYTES),
        mock.patch("elastic_comm.backend.generation.MISMATCH_GATHER_SECONDS", WAIT_SECONDS),
        ec.init() as comm,
    ):
        return function(comm, *arguments)


def run(job, hosts, *work):
    """`hosts` has a letter for each rank."""
    settings = {"init": False, "size": len(hosts), "tcp_streams": 3}
    return results([job.start(on_host, host, *work, host=host, **settings) for host in hosts])


def every_collective(comm):
    # As after joins, the ranks of a host are no neighbours.
    stream = HostStream(comm.split(0, comm.rank % 2), STAGING_BYTES)
    kinds = [
        {"rows": 0},
        {"rows": 1, "op": "avg", "output": "absent"},
        {"rows": 20_011, "op": "avg", "output": "aliased"},
        {"rows": 17_001, "op": "min", "uneven": True, "layout": "strided"},
    ]
    for seed, (collective, kind) in enumerate(itertools.product(COLLECTIVES, kinds)):
        case = Case(collective, np.dtype("i8"), root=seed % comm.size, seed=seed, **kind)
        run_case(stream.comm, case)


@pytest.mark.parametrize("hosts", ["ab", "aaabb", "abccc"])
def test_every_collective_on_hosts_of_any_size(plain_job, hosts):
    run(plain_job, hosts, every_collective)


def averages(comm):
    check_averages(HostStream(comm, STAGING_BYTES).comm, 1.5, (12,))


@pytest.mark.parametrize("hosts", ["abc", "aabb", "aaabc"])
def test_averages_of_narrow_floats_neither_overflow_nor_vanish(plain_job, hosts):
    run(plain_job, hosts, averages)


def count_bytes(comm, nbytes):
    stream, x = HostStream(comm, STAGING_BYTES), np.ones(nbytes // 4, np.float32)
    stream.comm.all_reduce(x[:1])
    recorder, sent = comm._worker.agent.engine.recorder, {}
    block = x[: x.size // comm.size]
    calls = {"all_reduce": x, "reduce_scatter": x, "all_gather": block, "broadcast": x}
    for name, array in calls.items():
        before = recorder.traffic()["tcp"][0]
        getattr(stream.comm, name)(array)
        sent[name] = recorder.traffic()["tcp"][0] - before
    assert recorder.collectives()["broadcast", "cuda"][::2] == (1, nbytes)
    return sent


def test_only_the_least_possible_crosses_and_the_local_ranks_share_it(plain_job):
    nbytes = 320 << 10
    sent = run(plain_job, "aaabb", count_bytes, nbytes)
    totals = {name: sum(each[name] for each in sent) / nbytes for name in sent[0]}
    assert totals == {"all_reduce": 2, "reduce_scatter": 1, "all_gather": 1, "broadcast": 1}
    assert [each["all_reduce"] * 2 / nbytes for each in sent] == [1, 1, 0, 1, 1]


def one_fails(comm, last_round, remote_succeeds):
    """Rank 0's kernels fail before it hands over that round, so what it has is garbage."""
    stream, x = HostStream(comm, STAGING_BYTES), np.ones(STAGING_BYTES, np.int32)
    stream.comm.all_reduce(x)
    meet(comm.size)
    if comm.rank == 0:
        stream.on_op = lambda op: op == PostRound(last_round) and stream.fault.store(1)
    # A remote rank that is to succeed ends the call itself, since a timeout could come first.
    times_out = comm.rank == 0 and not remote_succeeds
    error = ec.Revoked if remote_succeeds else ec.Timeout
    try:
        stream.comm.all_reduce(x, timeout=0.5 if times_out else None)
    except error:
        return False
    else:
        time.sleep(0.5)  # For the others to succeed wrongly.
        comm.revoke()
    finally:
        meet(comm.size)
    return True


@pytest.mark.parametrize(("last_round", "remote_succeeds"), [(3, False), (4, True)])
def test_nobody_succeeds_on_the_data_of_a_failed_kernel(plain_job, last_round, remote_succeeds):
    succeeded = run(plain_job, "aab", one_fails, last_round, remote_succeeds)
    assert succeeded == [False, False, remote_succeeds]


def one_deviates(comm, deviant):
    stream, x = HostStream(comm, STAGING_BYTES), np.ones(STAGING_BYTES, np.int32)
    stream.comm.all_reduce(x)
    meet(comm.size)
    # It has no share on the network, and its first rounds are like the others'.
    with pytest.raises(
        ec.MismatchError, match=rf"rank {deviant} on a called all_reduce\(int32\[32767"
    ):
        stream.comm.all_reduce(x[: x.size - (comm.rank == deviant)])
    meet(comm.size)


def test_a_rank_that_only_its_p2p_domain_hears_from_is_a_mismatch_for_all(plain_job):
    run(plain_job, "aab", one_deviates, 1)


@pytest.mark.parametrize("collective", [Collective.ALL_GATHER, Collective.REDUCE_SCATTER])
def test_a_large_cluster_pairs_equal_local_ranks_and_takes_few_copies(collective):
    hosts, rank = tuple(rank // 8 for rank in range(1024)), 515
    p2p_domains = P2PDomains(tuple(tuple(range(first, first + 8)) for first in range(0, 1024, 8)))
    params = ScheduleParams(rank, p2p_domains, Topology(hosts), 16 << 20, 15 << 20, 32 << 20)
    built = schedule(
        params, PlanKey(Signature(collective, elements=1 << 16), (), True, True, False)
    )
    (stage,) = built.proxy_op.plan.stages
    assert {r for send in stage.sends for r in send.ranks} == set(range(3, 1024, 8)) - {rank}
    assert sum(isinstance(op, Copy) for op in built.ops) <= 12 * built.rounds


def connections(comm):
    """The descriptor of each TCP connection to a peer, by its two addresses."""
    agent, found = comm._worker.agent, {}
    # The engine uses a connection before the handshake has closed its own descriptor for it.
    until(lambda: not agent.links._tasks, "handshakes and probes to end")
    agent.call(asyncio.sleep(0)).result()
    controllers_port = int(agent.config.controller.rpartition(":")[2])
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor.name))) as each:
                    if each.family != socket.AF_UNIX and each.getpeername()[1] != controllers_port:
                        found[each.getsockname(), each.getpeername()] = int(descriptor.name)
    return found


def revoked_midway(comm):
    stream, case = HostStream(comm, 64 * STAGING_BYTES), Case("all_reduce", np.dtype("i4"), 3 << 19)
    run_case(stream.comm, case)
    before = connections(comm)
    assert before
    for round_index in (1, 2):
        meet(comm.size)
        if comm.rank == round_index % 2:
            stream.on_op = lambda op, round_index=round_index: (
                op == BeginRound(round_index) and comm.revoke()
            )
        with pytest.raises(ec.Revoked):
            run_case(stream.comm, case)
        comm.shrink()
        stream.move_to(comm)
        stream.on_op = lambda op: None
        run_case(stream.comm, case)
    assert connections(comm) == before
    meet(comm.size)


def test_stripes_outlive_a_generation_that_ends_in_the_middle_of_their_frames(plain_job):
    run(plain_job, "ab", revoked_midway)


def loses_a_stripe(comm):
    stream, case = (
        HostStream(comm, STAGING_BYTES),
        Case("all_reduce", np.dtype("i4"), STAGING_BYTES),
    )
    comm.barrier()
    before = connections(comm)
    meet(comm.size)
    run_case(stream.comm, case)
    meet(comm.size)
    if comm.rank == 0:
        stripes = [each for ends, each in connections(comm).items() if ends not in before]
        with socket.socket(fileno=os.dup(max(stripes))) as stripe:
            stripe.shutdown(socket.SHUT_RDWR)
    with pytest.raises(ec.PeerLost, match="link"):
        run_case(stream.comm, case)
    comm.shrink()
    stream.move_to(comm)
    run_case(stream.comm, case)
    meet(comm.size)
    return comm.size


def test_a_stripe_that_closes_is_a_broken_link_and_costs_no_member():
    with (
        ControllerProcess("--heartbeat-timeout", 1.5) as controller,
        Job(controller.address, **LONG_TIMEOUTS | {"heartbeat_timeout": 1.5}) as job,
    ):
        assert run(job, "ab", loses_a_stripe) == [2, 2]


def test_gpudirect_cannot_be_required_without_rdma(plain_job):
    with pytest.raises(ec.ConfigError, match="GPUDirect is required, but rdma is not among"):
        plain_job.start(print, size=1, gpudirect="require", transports="tcp").result()
