"""`abort` gives back what `close` does, with the garbage collector off."""

import gc
import threading

import pytest
from gpu_workers import CALL_SECONDS, intranode_of
from support.leaks import held_by_the_library
from support.workers import until

import elastic_comm as ec

pytestmark = pytest.mark.gpu


def end_and_keep(settings, ending):
    import cupy

    gc.disable()
    try:
        before = held_by_the_library()
        comm = ec.init(device=0, config=settings)
        kept = comm.empty(1 << 20, cupy.float32)
        kept[:] = 1
        comm.all_reduce(kept)
        cupy.cuda.get_current_stream().synchronize()
        comm.agree(True)
        getattr(comm, ending)()
        until(lambda: not any(each.name == "ec-abort" for each in threading.enumerate()))
        until(lambda: held_by_the_library() == before, "memory and threads to go", CALL_SECONDS)
        from elastic_comm.cuda.device.context import never_freed

        backend = intranode_of(comm)
        assert backend._closed and backend not in never_freed
        return float((kept + 1).max())
    finally:
        gc.enable()


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_the_end_frees_the_gpus_memory_but_for_the_users_arrays(pool, ending):
    job = pool.job(2)
    workers = [pool.idle().start(end_and_keep, {**job, "local_rank": r}, ending) for r in range(2)]
    assert [worker.result() for worker in workers] == [3, 3]
