"""The `"elastic"` backend on CPU tensors, in real processes."""

import functools
import os
import re
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from backend_checks import (
    check_collectives,
    check_lost_peer,
    check_numbers,
    check_operations,
    check_parallel_training,
)
from backend_workers import ranks, run_ranks
from support.commands import Command
from support.hosts import Cluster
from support.workers import WAIT_SECONDS, freeze, hear, meet, results, tell
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

import elastic_comm as ec
from elastic_comm.backend import generation
from elastic_comm.torch.backend import rendezvous


def test_every_operation_on_the_world_and_on_subgroups():
    # The controller would put these hosts in another order.
    run_ranks(3, check_collectives, "cpu", hosts=["zeta", "alpha", "zeta"])


def test_complex_reductions_and_conjugate_and_negative_views():
    run_ranks(3, check_numbers, "cpu")


def call_in_callbacks():
    """Returns the gradients under PowerSGD, whose calls for different buckets look alike."""
    rank, first, second = dist.get_rank(), torch.ones(1), torch.full((1,), 10.0)
    torch.manual_seed(rank)
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(6)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.004)
    for _ in range(2):
        model(torch.randn(4, 32)).sum().backward()
    # Without a hook, no bucket waits for the one before it.
    assert dist.group.WORLD._finishers[None]._callbacks_ended is None

    def callback(_):
        time.sleep(0.1)
        dist.all_reduce(first)

    if rank:  # Rank 0 then has a future that is not complete.
        meet(2)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if rank:
        work.wait()
    future = work.get_future().then(callback)
    if not rank:
        meet(2)
    dist.all_reduce(second)
    future.wait()
    assert (first.item(), second.item()) == (2, 20)

    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    for _ in range(6):
        model(torch.randn(4, 32)).sum().backward()
    return [each.grad.tolist() for each in model.parameters()]


def test_calls_in_a_futures_callback_come_before_the_next_call_as_with_nccl():
    first, second = run_ranks(2, call_in_callbacks)
    assert first == second


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            boxed = [each for each in args if isinstance(each, torch.ScriptObject)]
            group, *reductions = boxed
            size = dist.ProcessGroup.unbox(group).size()
            self.seen.append((function.name(), size, *(each.op() for each in reductions)))
        return function(*args, **(kwargs or {}))


def watched_calls(group):
    rank, x, pair = dist.get_rank(), torch.ones(2), [torch.ones(1), torch.ones(1)]
    with CommDebugMode() as counter, Watcher() as watcher:
        dist.all_reduce(x, dist.ReduceOp.MAX, group, async_op=True).wait()
        dist.all_reduce_coalesced(pair, group=group)
        dist.broadcast(x, 1, group)
        dist.reduce(x, 1, group=group)
        dist.all_gather(pair, x[:1], group)
        dist.all_gather_coalesced([[each] for each in pair], [x[:1]], group)
        dist.all_gather_into_tensor(x, pair[0], group)
        dist.gather(x[:1], pair if rank else None, 1, group)
        dist.scatter(x[:1], pair if rank else None, 1, group)
        dist.reduce_scatter_tensor(pair[0], x, group=group)
        dist.all_to_all_single(x, x + rank, group=group)
        dist.send(x, 0, group) if rank else dist.recv(x, 1, group)
        dist.send(x, 1, group) if not rank else dist.recv(x, group=group)
        dist.barrier(group)
        functional.all_reduce(x, "sum", group).wait()
    return counter.get_comm_counts(), watcher.seen


def watched_as_gloo_is():
    counts, seen = watched_calls(dist.group.WORLD)
    assert (counts, seen) == watched_calls(dist.new_group(backend="gloo"))
    assert (sum(counts.values()), len(seen)) == (12, 14)
    with CommDebugMode():
        check_operations("cpu", async_op=True)
        with no_dispatch():
            check_operations("cpu", async_op=False)
    x = torch.ones(1)
    with FakeTensorMode(allow_non_fake_inputs=True):
        dist.all_reduce(x)
    assert x.item() == 2


def test_dispatch_modes_see_what_they_see_of_gloo(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run_ranks(2, watched_as_gloo_is)


def shorten_the_timeout():
    group = dist.new_group()
    with warnings.catch_warnings(action="error"):
        set_timeout = getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)
        set_timeout(timedelta(milliseconds=50), group)
    if dist.get_rank() == 0:
        with pytest.raises(ec.Timeout):
            dist.barrier(group)
    meet(2)


def test_set_pg_timeout_takes_effect():
    run_ranks(2, shorten_the_timeout, options={"timeout": timedelta(hours=1)})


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
    generation.MISMATCH_GATHER_SECONDS = WAIT_SECONDS  # It would not wait for a rank that is late.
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


def choose_in_other_ways():
    joins = []

    def join(settings, gpu):
        joins.append(gpu)
        return real_join(settings)

    real_join, gpu = rendezvous.join, torch.device("cuda", 3)
    assert not dist.group.WORLD.world.blocking_wait
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(ec.ConfigError, match="only the key 'blocking_wait'"):
        dist.new_group(backend="elastic", pg_options={"ordered": True})
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = "1"
    with mock.patch.object(rendezvous, "join", join):
        assert dist.new_group(backend="elastic", device_id=gpu).world.blocking_wait
        assert dist.new_group(backend="elastic").world.gpu is None
    assert joins == [3, None]


def test_device_id_and_nccls_variable_for_blocking_waits_are_honoured(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run_ranks(1, choose_in_other_ways)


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
    # Without a driver, the profiler of a build for CUDA logs errors with a date.
    assert not re.search(r"^FAIL|^ERROR(?!:\d)", run.output, re.MULTILINE)
