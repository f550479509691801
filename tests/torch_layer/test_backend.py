"""The `"elastic"` backend on CPU tensors, in real processes."""

import functools
import re
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from backend_checks import (
    check_collectives,
    check_lost_peer,
    check_operations,
    check_parallel_training,
)
from backend_workers import ranks, run_ranks
from support.commands import Command
from support.hosts import Cluster
from support.workers import PATIENCE, freeze, hear, meet, results, tell

import elastic_comm as ec
from elastic_comm import generation


def test_every_operation_on_the_world_and_on_subgroups():
    # The controller would put these hosts in another order.
    run_ranks(3, check_collectives, "cpu", hosts=["zeta", "alpha", "zeta"])


def test_ddp_fsdp2_tensor_parallelism_and_a_pipeline_match_one_process():
    run_ranks(4, check_parallel_training, "cpu")


def test_a_dead_peer_is_named_in_ddp_and_in_a_subgroup_without_it():
    # No heartbeat times out, so only the death itself can tell.
    with ranks(3, check_lost_peer, "cpu", heartbeat_timeout=600) as workers:
        results(workers[::2])


def wait_for_a_frozen_rank_0():
    dist.barrier()
    meet(2)
    if dist.get_rank() == 0:
        freeze()
    with pytest.raises(ec.PeerLost, match=r"rank 0 on .* is silent"):
        dist.all_reduce(torch.ones(3))


def test_a_frozen_rank_is_named_although_it_hosts_the_controller():
    with ranks(2, wait_for_a_frozen_rank_0, heartbeat_timeout=2) as workers:
        workers[1].result()


def misuse():
    rank, x = dist.get_rank(), torch.ones(3)
    for error, words, attempt in [
        (ValueError, "has 3 tensors", lambda: dist.all_gather([x, x, x], x)),
        (ValueError, "cannot share", lambda: dist.reduce_scatter_tensor(x[:1], x)),
        (ValueError, "add up to 2", lambda: dist.all_to_all_single(x + 0, x, [1, 2], [1, 1])),
        (TypeError, "not defined", lambda: dist.all_reduce(x, dist.ReduceOp.BOR)),
    ]:
        with pytest.raises(error, match=words):
            attempt()
    if rank == 0:
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(ec.Timeout, match="it goes on"):
            work.wait(timedelta(milliseconds=20))
        assert not work.is_completed()
        tell()
        work.wait()
    else:
        hear()
        dist.all_reduce(x)
    assert x.tolist() == [2, 2, 2]
    generation.MISMATCH_GATHER_SECONDS = PATIENCE  # It would not wait for a rank that is late.
    with pytest.raises(dist.DistBackendError, match=r"float32\[1\].*float32\[2\]") as caught:
        dist.all_reduce(torch.ones(rank + 1))
    assert isinstance(caught.value, ec.MismatchError)


def test_bad_calls_are_named_and_only_a_mismatch_breaks_the_group():
    with ranks(2, misuse) as (first, second):
        second.tell(first.hear())
        first.result(), second.result()


def start_again(folder):
    rank, sums = dist.get_rank(), []
    store = dist.FileStore(f"{folder}/again", 2)
    for backend in ("elastic", "elastic", "gloo"):
        dist.destroy_process_group()
        dist.init_process_group(backend, store=store, rank=rank, world_size=2)
        group = dist.new_group(backend="elastic")
        dist.all_reduce(x := torch.tensor(rank + len(sums)), group=group)
        sums.append(x.item())
    return sums


def test_a_group_can_be_made_again_and_beside_another_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert run_ranks(2, start_again, tmp_path) == [[1, 3, 5]] * 2


def test_a_group_of_one_needs_no_controller():
    run_ranks(1, functools.partial(check_operations, "cpu", async_op=True))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_pytorchs_own_suite():
    suite = Path(__file__).with_name("backend_upstream_suite.py")
    # Some of its tests serve a store on all interfaces.
    with (
        Cluster() as cluster,
        Command(suite, program=cluster.switch.command(sys.executable)) as run,
    ):
        assert run.process.wait(550) == 0
        [passed] = run.expect(r"^passed: (\d+)")
    assert int(passed) >= 66
    assert not re.search("^FAIL|^ERROR", run.output, re.MULTILINE)
