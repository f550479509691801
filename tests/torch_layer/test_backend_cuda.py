"""The backend's and the replicas' checks on CUDA tensors, with all ranks on the first GPU."""

import pytest
import torch
import torch.distributed as dist
from backend_checks import (
    check_collectives,
    check_lost_peer,
    check_numbers,
    check_parallel_training,
)
from backend_workers import ranks, run_ranks, warm_job
from replica_training import lose_one_worker_and_recover
from support.workers import results

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("options", [{}, {"blocking_wait": False, "ordered": True}], ids=str)
def test_every_operation(options):
    run_ranks(3, check_collectives, "cuda", options={"pg_options": options})


def test_complex_reductions_and_conjugate_and_negative_views():
    run_ranks(3, check_numbers, "cuda")


def opposite_orders():
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    if (rank := dist.get_rank()) < 2:
        tensors = [torch.full((9,), index + 1.0, device="cuda") for index in range(2)]
        order = (rank, 1 - rank)
        for work in [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]:
            work.wait()
        assert [tensor.tolist() for tensor in tensors] == [[2] * 9, [4] * 9]
    dist.barrier()


def test_without_a_promise_subgroups_may_be_called_in_any_order():
    run_ranks(3, opposite_orders)


def test_ddp_fsdp2_tensor_parallelism_and_a_pipeline():
    run_ranks(4, check_parallel_training, "cuda", options={"pg_options": {"ordered": True}})


def test_a_dead_peer_is_named():
    with ranks(3, check_lost_peer, "cuda", heartbeat_timeout=600) as workers:
        results(workers[::2])


def test_two_replicas_of_two_fsdp2_workers_lose_one_worker_and_recover(warm_controller):
    with warm_job(warm_controller.address) as job:
        lose_one_worker_and_recover(job, {"fsdp": 2}, "cuda:0")
