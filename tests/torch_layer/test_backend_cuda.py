"""The backend's and the replicas' checks on CUDA tensors, with all ranks on the first GPU."""

import concurrent.futures
import faulthandler
import itertools
import logging
import logging.handlers
import re
import subprocess
import sys
import time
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
    check_parallel_training,
)
from backend_workers import ranks, run_ranks, warm_job
from replica_training import lose_one_worker_and_recover
from support.workers import WAIT_SECONDS, die, freeze, hear, meet, results, tell, until
from torch.nn.parallel import DistributedDataParallel

import elastic_comm as ec
from elastic_comm.core.gpu_probe import gpu_uuids
from elastic_comm.hardware.gpu_health import probing
from elastic_comm.host.backend import HostBackend

pytestmark = pytest.mark.gpu

# Processes that share a GPU run no kernel for much less.
ELEMENTS = 1 << 16
BLOCKING = {"pg_options": {"blocking_wait": True}}
# `stream` is what processes on one GPU do. `kernel` is what ranks on different GPUs do.
WAITS = ["stream", "kernel"]


def filled(value):
    return torch.full((ELEMENTS,), float(value), device="cuda")


@pytest.mark.parametrize("options", [{}, BLOCKING], ids=["default", "blocking"])
def test_every_operation(options):
    run_ranks(3, check_collectives, "cuda", options=options)


def test_complex_reductions_and_conjugate_and_negative_views():
    run_ranks(3, check_numbers, "cuda")


def call_in_any_order():
    rank, size = dist.get_rank(), dist.get_world_size()
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group([0, 1])][: 2 + (rank < 2)]
    sizes = [size, size, 2]
    for group in groups:  # As with NCCL, a group's first call waits for its peers.
        dist.all_reduce(x := filled(1), group=group)
        assert x[0].item() > 1
    order = list(range(len(groups)))[:: -1 if rank % 2 else 1]

    def check(tensors):
        assert all((tensors[i].cpu() == (i + 1) * sizes[i]).all() for i in order)

    tensors = {i: filled(i + 1) for i in order}
    for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
        work.wait()
    check(tensors)

    # As with NCCL, no thread may allocate, or copy to pageable memory, while another's call waits
    # for a peer. CUDA may hold up the other threads meanwhile.
    streams = {i: torch.cuda.Stream() for i in order}
    for index, stream in streams.items():
        with torch.cuda.stream(stream):
            tensors[index] = filled(0)
    torch.cuda.synchronize()

    def on_own_stream(index):
        with torch.cuda.stream(streams[index]):
            for _ in range(10):
                dist.all_reduce(tensors[index].fill_(index + 1), group=groups[index])

    with concurrent.futures.ThreadPoolExecutor(len(order)) as threads:
        list(threads.map(on_own_stream, order))
    torch.cuda.synchronize()
    check(tensors)
    dist.destroy_process_group(groups[1])
    assert len(dist.group.WORLD.world.comm._dispatcher._branches) == (rank < 2)


def call_while_the_peers_have_not():
    def call(x):
        dist.all_reduce(x)
        dist.all_reduce(x, async_op=True).wait()
        return functional.all_reduce(x, "sum", dist.group.WORLD).wait()[0].clone()

    call(filled(1)).item()  # A kernel's first launch waits for the GPU.
    if dist.get_rank():
        meet(3)
    before = torch.cuda.memory_allocated()
    total = call(filled(1))
    # A call that kept its tensors until it ran would make FSDP2 keep every layer's weights.
    assert torch.cuda.memory_allocated() - before < ELEMENTS
    unjoined = dist.all_reduce(x := filled(1), async_op=True)
    if dist.get_rank() == 0:
        assert not unjoined.is_completed()
        address = x.data_ptr()
        del unjoined, x
        assert address not in [each.data_ptr() for each in [filled(0) for _ in range(4)]]
        meet(3)
    assert total.item() == 3**3


def repeat_calls():
    """Ranks may take different ways for one call, as rank 0 does with a `Parameter`."""
    rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    ramp = torch.arange(size * ELEMENTS, device="cuda").float().view(size, 2, -1)

    def wrap(x):
        return x.clone() if rank else torch.nn.Parameter(x.clone())

    for group, async_op in itertools.product((world, dist.new_group()), (False, True, False)):

        def call(function, *tensors, group=group, async_op=async_op, **options):
            if work := function(*tensors, group=group, async_op=async_op, **options):
                work.wait()
            return tensors[0]

        highest, own = ramp + size - 1, ramp[rank, None]
        assert call(dist.all_reduce, wrap(ramp + rank), op=dist.ReduceOp.MAX).equal(highest)
        assert call(dist.all_reduce, wrap(ramp.mT)).equal(size * ramp.mT)
        assert call(dist.all_gather_into_tensor, ramp * 0, wrap(own)).equal(ramp)
        assert call(dist.all_gather_into_tensor, ramp * 0, own[0]).equal(ramp)
        assert call(dist.reduce_scatter_tensor, own * 0, wrap(ramp)).equal(size * own)


def behave_as_under_nccl():
    assert dist.group.WORLD.world.comm._worker.agent.links.gpu == 0
    with mock.patch.object(HostBackend, "_stage", side_effect=AssertionError("through the host")):
        call_in_any_order()
        repeat_calls()
        call_while_the_peers_have_not()


@pytest.mark.parametrize("wait", WAITS)
def test_groups_are_called_in_any_order_and_the_host_runs_ahead(wait):
    options = {"device_id": torch.device("cuda", 0)}
    run_ranks(3, behave_as_under_nccl, options=options, cuda_wait=wait, cuda_blocks=8)


def test_the_host_runs_ahead_of_calls_across_hosts():
    run_ranks(3, call_while_the_peers_have_not, hosts="abb", is_apart=True)


def test_ddp_fsdp2_tensor_parallelism_and_a_pipeline():
    run_ranks(4, check_parallel_training, "cuda", options={"device_id": torch.device("cuda", 0)})


def lose_a_peer_and_keep_the_gpu():
    check_lost_peer("cuda")
    assert filled(1).sum().item() == ELEMENTS


def test_with_blocking_wait_a_dead_peer_is_named_and_the_gpu_stays():
    with ranks(3, lose_a_peer_and_keep_the_gpu, options=BLOCKING, heartbeat_timeout=600) as workers:
        results(workers[::2])


def lose_a_peer_beside_another_communicator(is_first):
    if not is_first:
        dist.all_reduce(filled(1))
    with ec.init(size=1, device=0) as own:
        dist.all_reduce(x := filled(1))
        assert x[0].item() == 2
        meet(2)
        if dist.get_rank():
            time.sleep(0.2)
            die()
        with pytest.raises(ec.PeerLost, match=r"rank 1 on .* died"):
            dist.all_reduce(x)
        assert own.all_reduce(filled(3))[0].item() == 3


@pytest.mark.parametrize("is_first", [True, False])
def test_a_process_with_another_communicator_keeps_its_gpu(is_first):
    with ranks(2, lose_a_peer_beside_another_communicator, is_first) as workers:
        workers[0].result()


def run_into_a_failed_call(end, cause, checkpoint):
    """All but the last rank have queued a whole step by the time that it ends."""
    rank, size = dist.get_rank(), dist.get_world_size()
    faulthandler.dump_traceback_later(WAIT_SECONDS / 2)
    logging.getLogger("elastic_comm").addHandler(log := logging.handlers.BufferingHandler(99))
    layer = torch.nn.Linear(ELEMENTS, 1, bias=False, device="cuda")
    model = DistributedDataParallel(
        layer, process_group=dist.new_group(timeout=timedelta(seconds=20))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    on_host = torch.zeros(1, ELEMENTS, pin_memory=True)

    def step():
        optimizer.zero_grad()
        model(filled(rank + 1)).sum().backward()
        optimizer.step()
        on_host.copy_(layer.weight.data, non_blocking=True)

    for _ in range(3):  # DDP waits for the GPU in its second step.
        step()
    layer.weight[0, 0].item()
    good = on_host.clone()
    if rank < size - 1:
        step()
    meet(size)
    if rank == size - 1:
        end()
        return tell(filled(1).sum().item())
    if rank == 0:  # It reads nothing, and hears of the failure only at its end.
        with pytest.raises(ec.PeerLost, match=cause):
            dist.destroy_process_group()
    readers = [
        lambda: layer.weight[0, 0].item(),
        layer.weight.grad.cpu,
        lambda: torch.save(model.state_dict(), f"{checkpoint}-{rank}"),
        torch.cuda.synchronize,
    ]
    for read in readers[::-1] if rank == 1 else readers:
        with pytest.raises(RuntimeError, match="CUDA"):
            read()
    assert torch.equal(on_host, good)
    [message] = until(lambda: [r.getMessage() for r in log.buffer if r.levelno == logging.ERROR])
    assert f"rank {size - 1} on" in message and "blocking_wait" in message
    if rank:
        for call in (
            dist.barrier,
            lambda: dist.all_reduce(layer.weight.data, async_op=True).wait(),
        ):
            with pytest.raises(ec.PeerLost, match=cause):
                call()
    tell("checked")
    hear()


@pytest.mark.parametrize(
    ("end", "cause", "settings"),
    [
        (die, "died", {"cuda_wait": "kernel", "cuda_blocks": 8, "heartbeat_timeout": 600}),
        (freeze, "silent|answer", {"cuda_wait": "stream", "heartbeat_timeout": 3}),
        (die, "died", {"hosts": "abcd", "is_apart": True}),
    ],
    ids=["killed", "frozen", "killed across hosts"],
)
def test_nothing_uses_or_saves_the_output_of_a_failed_call(end, cause, settings, tmp_path):
    arguments = end, rf"rank 3 on .*({cause})", tmp_path / "checkpoint"
    with (
        probing(gpu_uuids()[0]) as probe,
        probe.listening(),
        ranks(4, run_into_a_failed_call, *arguments, **settings) as workers,
    ):
        assert [worker.hear() for worker in workers[:3]] == ["checked"] * 3
        assert not probe.read().defect
        if end is freeze:  # Its context, on the same GPU, has come to no harm.
            workers[3].thaw()
            assert workers[3].hear() == ELEMENTS
    for path in tmp_path.iterdir():
        with pytest.raises(RuntimeError):
            torch.load(path, map_location="cpu")


def test_a_script_that_ends_before_its_last_call_fails_does_not_succeed(tmp_path):
    script = Path(__file__).with_name("backend_last_call.py")
    runs = [
        subprocess.Popen(
            [sys.executable, script, tmp_path, rank], stderr=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]
    try:
        _, errors = runs[0].communicate(timeout=WAIT_SECONDS)
    finally:
        for run in runs:
            run.kill()
            run.communicate()
    assert (tmp_path / "ended").exists(), errors
    assert runs[0].returncode == 1, errors
    assert re.search(r"PeerLost: .*rank 1 on .* died", errors) and "cupy" not in errors


def test_two_replicas_of_two_fsdp2_workers_lose_one_worker_and_recover(warm_controller):
    with warm_job(warm_controller.address) as job:
        lose_one_worker_and_recover(job, {"fsdp": 2}, "cuda:0")
