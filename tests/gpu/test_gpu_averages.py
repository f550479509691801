"""On the GPU too, an average of narrow floats neither overflows nor loses small values."""

import pytest
import test_gpu_hosts as hosts
import test_gpu_nccl as nccl
from gpu_reference import to_gpu, to_host
from gpu_workers import never_through_the_host
from support.averages import NARROW, check_averages

pytestmark = pytest.mark.gpu

# The others differ from these only in how an element is read and written.
TWO_BYTES = [dtype for dtype in NARROW if dtype.itemsize == 2]


def averages(comm, ulps=0.5, dtypes=NARROW):
    with never_through_the_host(comm):
        check_averages(comm, ulps, (1, 100), to_gpu, to_host, dtypes)


def test_one_host_rounds_once(pool, wait):
    pool.run(3, averages, cuda_wait=wait)


@pytest.mark.parametrize("protocol", ["one_shot", "two_shot", "ring"])
def test_every_protocol(pool, protocol):
    pool.run(4, averages, 0.5, TWO_BYTES, cuda_protocol=protocol, cuda_wait="kernel")


def test_a_group_of_one(pool):
    pool.run(1, averages, 0, TWO_BYTES)


@pytest.mark.parametrize("layout", ["ab", "aabb", "aaab"])
def test_across_hosts(pool, layout):
    hosts.run(pool, layout, averages, 1.5)


def test_through_nccl(pool):
    nccl.in_pool(pool, 3, averages)
