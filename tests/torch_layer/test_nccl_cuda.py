"""The backend's and `Elastic`'s checks once more, with NCCL as the data path."""

import elastic_cases as cases
import pytest
from backend_checks import check_collectives, check_lost_peer, check_parallel_training
from backend_workers import ranks, run_ranks
from support.nccl import use_nccl
from support.workers import results

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _through_nccl(monkeypatch):
    use_nccl(monkeypatch)


def test_exact_training_through_a_kill_and_a_join(warm_job, tmp_path):
    cases.check_mixed_precision_through_a_kill_and_a_join(warm_job, "cuda", True, tmp_path)


def test_buckets_give_the_batch_mean(warm_job):
    warm_job.run(3, cases.gradients_are_the_batch_mean, "cuda", False, 3)


def test_every_operation():
    run_ranks(3, check_collectives, "cuda")


def test_ddp_fsdp2_tensor_parallelism_and_a_pipeline():
    run_ranks(4, check_parallel_training, "cuda")


def test_a_dead_peer_is_named():
    with ranks(3, check_lost_peer, "cuda", heartbeat_timeout=600) as workers:
        results(workers[::2])
