"""Results that come through the host are written in the order of their call's stream."""

import numpy as np
import pytest
from gpu_reference import assert_equal
from gpu_workers import keep_stream_busy

pytestmark = pytest.mark.gpu

ELEMENTS = 1000


def start(comm, way, x):
    """Rank 0 gives rank 1 its array. The first small message to a peer goes through the host."""
    if way == "message":
        return comm.recv(x, 0, blocking=False) if comm.rank else comm.send(x, 1, blocking=False)
    import cupy

    blocks = None if comm.rank else cupy.full(2 * x.size, 7, np.int32)
    return comm.split(0).scatter(blocks, out=x, root=0, blocking=False)


def after_earlier_work(comm, way, step):
    import cupy

    from elastic_comm.cuda.device.driver import check, cu

    x = cupy.full(ELEMENTS, 7 - 7 * comm.rank, np.int32)
    stale = cupy.ones_like(x)
    cupy.cuda.get_current_stream().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        if comm.rank:
            keep_stream_busy(0.3)
            check(cu.cuMemcpyDtoDAsync(x.data.ptr, stale.data.ptr, x.nbytes, stream.ptr))
        work = start(comm, way, x[::step])
    work.wait()
    stream.synchronize()
    assert_equal(x.get()[::step], np.full(ELEMENTS // step, 7, np.int32))


@pytest.mark.parametrize(("way", "step"), [("message", 1), ("message", 2), ("scatter", 1)])
def test_a_result_follows_the_earlier_work_whatever_stream_waits_for_it(pool, way, step):
    pool.run(2, after_earlier_work, way, step)


def beside_later_work(comm, way):
    """Rank 1's stream waits for rank 0, which waits for rank 1 to have the result."""
    import cupy

    x, y = cupy.full(ELEMENTS, 7 - 7 * comm.rank, np.int32), cupy.ones(1)
    comm.all_reduce(y, blocking=False).wait()
    work = start(comm, way, x)
    if comm.rank:
        comm.all_reduce(y, timeout=5)
        work.wait()
        comm.send(np.zeros(1), 0)
    else:
        work.wait()
        comm.recv(np.zeros(1), 1)
        comm.all_reduce(y)
    assert y.get() == 4 and (x.get() == 7).all()


@pytest.mark.parametrize("way", ["message", "scatter"])
def test_a_result_does_not_wait_for_later_work(pool, way):
    pool.run(2, beside_later_work, way)
