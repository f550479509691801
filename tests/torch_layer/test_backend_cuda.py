"""The backend's and the replicas' checks on CUDA tensors, with all ranks on the first GPU."""

import pytest
from backend_checks import check_collectives, check_lost_peer, check_parallel_training
from backend_workers import ranks, run_ranks, warm_job
from replica_training import lose_one_worker_and_recover
from support.workers import results

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("blocking_wait", [True, False])
def test_every_operation(blocking_wait):
    run_ranks(
        3, check_collectives, "cuda", options={"pg_options": {"blocking_wait": blocking_wait}}
    )


def test_ddp_fsdp2_tensor_parallelism_and_a_pipeline():
    run_ranks(4, check_parallel_training, "cuda")


def test_a_dead_peer_is_named():
    with ranks(3, check_lost_peer, "cuda", heartbeat_timeout=600) as workers:
        results(workers[::2])


def test_two_replicas_of_two_fsdp2_workers_lose_one_worker_and_recover(warm_controller):
    with warm_job(warm_controller.address) as job:
        lose_one_worker_and_recover(job, {"fsdp": 2}, "cuda:0")
