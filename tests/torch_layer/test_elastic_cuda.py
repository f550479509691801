"""`Elastic` in several processes on one GPU. The other files run the same checks on the CPU."""

import elastic_cases as cases
import pytest
from elastic_models import assert_same

pytestmark = pytest.mark.gpu


def test_the_gpt_example_survives_kills_and_a_join_on_cuda():
    cases.check_the_gpt_example("cuda", steps=120)


def test_buckets_give_the_batch_mean_on_cuda(warm_job):
    first, *others = warm_job.run(3, cases.gradients_are_the_batch_mean, "cuda", False, 3)
    for other in others:
        assert_same(other, first)


@pytest.mark.parametrize("exact", [False, True])
def test_mixed_precision_through_a_kill_and_a_join_on_cuda(warm_job, tmp_path, exact):
    cases.check_mixed_precision_through_a_kill_and_a_join(warm_job, "cuda", exact, tmp_path)
