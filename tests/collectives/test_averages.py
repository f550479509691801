"""An average of narrow floats neither overflows nor loses small values, wherever its ranks are."""

import numpy as np
import pytest
from support.averages import NARROW, check_averages
from support.workers import results
from test_collective_properties import start

from elastic_comm.config import ALGORITHMS

FP16 = [np.dtype(np.float16)]


def test_one_host_rounds_once(plain_job):
    results(start(plain_job, "aaa", check_averages, 0.5))


@pytest.mark.parametrize("hosts", ["aabb", "abcde", "aaabbb"])
def test_hosts_of_any_size(plain_job, hosts):
    results(start(plain_job, hosts, check_averages, 1.5))


def test_a_message_of_several_slices(plain_job):
    results(start(plain_job, "aab", check_averages, 1.5, (300,), np.array, np.asarray, FP16))


@pytest.mark.parametrize("algo", [name for name in ALGORITHMS if name != "auto"])
def test_every_algorithm(plain_job, algo):
    results(start(plain_job, "ababa", check_averages, 2, algo=algo))


def special_values(comm):
    for dtype in NARROW:
        rows = [[np.inf, 1, 1, 1], [1, 1, 1, -np.inf], [np.inf, 1, -np.inf, 1], [1, np.nan, 1, 1]]
        x = np.tile(np.array(rows)[:, comm.rank], 50).astype(dtype)
        expected = np.tile([np.inf, -np.inf, np.nan, np.nan], 50).astype(dtype)
        found = comm.all_reduce(x, op="avg")
        np.testing.assert_array_equal(found.astype(float), expected.astype(float))
    assert np.isinf(comm.all_reduce(np.full(3, 40_000, np.float16))).all()


def test_infinities_and_nans_pass_on_and_a_sum_still_overflows(plain_job):
    results(start(plain_job, "aabb", special_values))
