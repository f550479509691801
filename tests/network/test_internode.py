"""The schedules of internode calls and the engine's part in them, without a GPU."""

import asyncio
import contextlib
import ctypes
import itertools
import os
import socket
import threading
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
from elastic_comm.core.calls import Collective, Signature
from elastic_comm.cuda.internode import collectives, sizes
from elastic_comm.cuda.internode.builder import Mode
from elastic_comm.cuda.internode.call_writer import Layout
from elastic_comm.cuda.internode.domains import P2PDomains
from elastic_comm.cuda.internode.huge_pages import HugeFile
from elastic_comm.cuda.internode.schedule import Kind

AREA_BYTES = 256 << 10
INTEGERS = 32 << 10


def on_host(host, function, *arguments):
    with (
        mock.patch("elastic_comm.host.links.memory_domain", lambda: host),
        mock.patch.multiple(sizes, ONE_SHOT_BYTES_MAX=1 << 10, COPY_ENGINE_BYTES_MIN=1 << 10),
        mock.patch("elastic_comm.backend.generation.MISMATCH_GATHER_SECONDS", WAIT_SECONDS),
        ec.init() as comm,
    ):
        # Ranks may differ in how their GPUs run a call. These have one resident kernel for each.
        if comm.rank % 2:
            sizes.COPY_ENGINE_BYTES_MIN = 1 << 30
        return function(comm, *arguments)


def run(job, hosts, *work, **settings):
    """`hosts` has a letter for each rank."""
    settings |= {"init": False, "size": len(hosts), "tcp_streams": 3}
    return results([job.start(on_host, host, *work, host=host, **settings) for host in hosts])


def every_collective(comm):
    # As after joins, the ranks of a host are no neighbours.
    stream = HostStream(comm.split(0, comm.rank % 2), AREA_BYTES)
    kinds = [
        {"rows": 0},
        {"rows": 1, "op": "avg", "output": "absent"},
        {"rows": 20_011, "op": "avg", "output": "aliased"},
        {"rows": 17_001, "op": "min", "uneven": True, "layout": "strided"},
    ]
    for seed, (collective, kind) in enumerate(itertools.product(COLLECTIVES, kinds)):
        case = Case(collective, np.dtype("i8"), root=seed % comm.size, seed=seed, **kind)
        run_case(stream.comm, case)


@pytest.mark.parametrize("hosts", ["ab", "abc", "aaabb", "abccc"])
def test_every_collective_on_hosts_of_any_size(plain_job, hosts):
    run(plain_job, hosts, every_collective)


def averages(comm):
    check_averages(HostStream(comm, AREA_BYTES).comm, 1.5, (12,))


@pytest.mark.parametrize("hosts", ["abc", "aabb", "aaabc"])
def test_averages_of_narrow_floats_neither_overflow_nor_vanish(plain_job, hosts):
    run(plain_job, hosts, averages)


def in_teams(comm):
    stream = HostStream(comm, AREA_BYTES)
    with mock.patch.object(sizes, "TEAM_MAX", 3):
        for collective, rows in itertools.product(("all_reduce", "reduce"), (3, 20_011)):
            run_case(stream.comm, Case(collective, np.dtype("i8"), rows, op="avg", root=4))
        check_averages(stream.comm, 2, dtypes=[np.dtype("f2")])


@pytest.mark.slow
def test_many_hosts_sum_in_teams(plain_job):
    run(plain_job, "abcde", in_teams)


def count_bytes(comm, nbytes):
    stream, x = HostStream(comm, AREA_BYTES), np.ones(nbytes // 4, np.float32)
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
    shares = [each["all_reduce"] * 2 / nbytes for each in sent]
    assert shares == pytest.approx([1, 1, 0, 1, 1], abs=0.02)


def in_a_large_host(comm):
    with mock.patch("elastic_comm.cuda.internode.domains.RANKS_MAX", 2):
        stream = HostStream(comm, 256 * AREA_BYTES)
        run_case(stream.comm, Case("all_reduce", np.dtype("i4"), 3 << 20))


@pytest.mark.slow
def test_p2p_domains_on_one_host_put_through_shared_memory(plain_job):
    run(plain_job, "aaa", in_a_large_host)


def gives_up_while_it_is_read(comm):
    """Rank 0 stops without a fault, so nothing but its retired memory tells rank 1 in time."""
    stream, x = HostStream(comm, AREA_BYTES), np.ones(100, np.int32)
    steps = []
    stream.driver.on_round = lambda step, rounds: steps.append(step)
    stream.comm.all_reduce(x)
    meet(comm.size)

    def give_up():
        comm._usable_group().generation.native.pause(0)
        until(lambda: stream.proxy_call.failed)
        meet(3)

    timer = threading.Timer(0.3, give_up)

    def on_round(step, rounds):
        if step == max(steps) and comm.rank < 2:
            stream.driver.on_round = lambda step, rounds: None
            # By then rank 0 has sent all that rank 1 needs, and only waits for its release.
            meet(3) if comm.rank else timer.start()

    stream.driver.on_round = on_round
    with contextlib.suppress(ec.CommError):
        stream.comm.all_reduce(x)
    if comm.rank != 1:
        meet(3) if comm.rank else timer.join()
    meet(3)  # A rank that left would fail the call too.
    return not stream.proxy_call.failed


def test_nobody_succeeds_on_what_it_read_of_a_neighbour_that_gave_up(plain_job):
    assert run(plain_job, "aab", gives_up_while_it_is_read)[:2] == [False, False]


def one_deviates(comm, deviant):
    stream, x = HostStream(comm, AREA_BYTES), np.ones(INTEGERS, np.int32)
    stream.comm.all_reduce(x)
    meet(comm.size)
    # It has no share on the network, and its first rounds are like the others'.
    with pytest.raises(
        ec.MismatchError, match=rf"rank {deviant} on a called all_reduce\(int32\[32767"
    ):
        stream.comm.all_reduce(x[: x.size - (comm.rank == deviant)])
    meet(comm.size)


def miscounts(comm, ends):
    stream, sent = HostStream(comm, AREA_BYTES), [5] * comm.size
    stream.comm.all_reduce(np.ones(1))
    meet(comm.size)
    if comm.rank == ends[0]:
        sent[ends[1]] = 0
    with pytest.raises(ec.MismatchError, match="differ in the counts"):
        stream.comm.all_to_all(np.ones(sum(sent)), send_counts=sent, recv_counts=[5] * comm.size)
    meet(comm.size)


@pytest.mark.parametrize("ends", [(0, 1), (0, 2)])
def test_counts_on_which_two_ranks_differ_are_a_mismatch_for_all(plain_job, ends):
    run(plain_job, "aab", miscounts, ends)


def test_a_rank_that_only_its_p2p_domain_hears_from_is_a_mismatch_for_all(plain_job):
    run(plain_job, "aab", one_deviates, 1)


@pytest.mark.parametrize("collective", ["ALL_REDUCE", "ALL_GATHER", "REDUCE_SCATTER", "ALL_TO_ALL"])
def test_a_large_cluster_pairs_equal_local_ranks_and_takes_few_moves(collective):
    rank, signature = 515, Signature(Collective[collective], elements=1 << 24)
    layout = Layout(rank, P2PDomains.of([r // 8 for r in range(1024)]), sizes.CAPACITY)
    built = collectives.schedule(layout, signature, (), Mode(is_resident=True))
    peers = {each.peer for each in built.transfers if each.kind in (Kind.PUT, Kind.RECEIVE)}
    assert peers <= set(range(3, 1024, 8)) and len(peers) == (15 if "ALL_R" in collective else 127)
    assert sum(len(step.moves) for step in built.steps) <= 32


@pytest.mark.parametrize(
    "sizes_of_hosts", [(1, 1), (8, 8), (1, 16), (3, 5, 8), (1,) * 9, (7, 8) * 4, (2,) * 70]
)
def test_every_round_fits_the_buffers_and_both_ends_of_a_transfer_agree(sizes_of_hosts):
    domains = P2PDomains.of([host for host, n in enumerate(sizes_of_hosts) for _ in range(n)])
    sample = {each for ranks in domains.ranks[:2] + domains.ranks[-2:] for each in ranks[::4]}
    for name, elements in itertools.product(COLLECTIVES, (1000, 1 << 32)):
        signature, ends = Signature(Collective[name.upper()], elements=elements), {}
        for rank in sample:
            layout, mode = Layout(rank, domains, sizes.CAPACITY), Mode(rank % 3 > 0)
            for each in collectives.schedule(layout, signature, (), mode).transfers:
                pair = (
                    (each.peer, rank)
                    if each.kind in (Kind.RECEIVE, Kind.AWAIT)
                    else (rank, each.peer)
                )
                if each.peer in sample:
                    ends.setdefault((pair, each.tag), []).append(each.extent)
        assert ends and all(len(each) == 2 and each[0] == each[1] for each in ends.values()), name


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
    stream, case = HostStream(comm, 64 * AREA_BYTES), Case("all_reduce", np.dtype("i4"), 3 << 19)
    run_case(stream.comm, case)
    before = connections(comm)
    assert len(before) == 2 + 3
    for round_index in (1, 2):
        meet(comm.size)
        if comm.rank == round_index % 2:
            stream.driver.on_round = lambda step, rounds, due=round_index + 1: (
                rounds == due and comm.revoke()
            )
        with pytest.raises(ec.Revoked):
            run_case(stream.comm, case)
        comm.shrink()
        stream.move_to(comm)
        stream.driver.on_round = lambda step, rounds: None
        run_case(stream.comm, case)
    assert connections(comm) == before
    meet(comm.size)


def test_stripes_outlive_a_generation_that_ends_in_the_middle_of_their_frames(plain_job):
    run(plain_job, "ab", revoked_midway)


def loses_a_stripe(comm):
    stream, case = HostStream(comm, 64 * AREA_BYTES), Case("all_reduce", np.dtype("i4"), 1 << 18)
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


def test_the_buffers_have_the_manuals_sizes_and_a_large_sum_takes_few_rounds():
    """Processes that share a GPU pay for a switch in each round."""
    assert [sizes.capacity_for(ranks) for ranks in (64, 65)] == [
        (64 << 20, 128 << 20),
        (64 << 20, 256 << 20),
    ]
    layout = Layout(0, P2PDomains.of([0, 0, 1, 1]), sizes.CAPACITY)
    signature = Signature(Collective.ALL_REDUCE, elements=256 << 20)
    built = collectives.schedule(layout, signature, (), Mode(is_staged=True))
    assert max(step.rounds for step in built.steps) <= 21


def test_the_pinned_buffers_are_their_files_pages_at_an_aligned_address():
    with contextlib.closing(HugeFile("test", 4 << 20)) as file:
        ctypes.memmove(file.address + (4 << 20) - 4, b"mark", 4)
        assert os.pread(file.descriptor, 8, (4 << 20) - 5) == b"\0mark"
        assert file.address % (2 << 20) == 0


def test_gpudirect_cannot_be_required_without_rdma(plain_job):
    with pytest.raises(ec.ConfigError, match="GPUDirect is required, but rdma is not among"):
        plain_job.start(print, size=1, gpudirect="require", transports="tcp").result()
