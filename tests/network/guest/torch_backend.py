"""Runs apart from the other files here, since PyTorch takes minutes to import there."""

import multiprocessing
import time

import torch
import torch.distributed as dist
from rails import SETTINGS, cut, totals
from support import workers as harness
from support.workers import Job, hear, results, tell

import elastic_comm.torch.backend.creation  # noqa: F401 - So that the workers need not import it.

SLOW_SECONDS = 240


def sums_when_told(store, rank):
    torch.set_num_threads(1)
    dist.init_process_group("elastic", f"file://{store}", rank=rank, world_size=2)
    ramp, comm = torch.arange(1 << 18), dist.group.WORLD.world.comm
    for turn in iter(hear, None):
        dist.all_reduce(x := ramp + rank + turn)
        assert torch.equal(x, 2 * (ramp + turn) + 1)
        tell(totals(comm))
    dist.barrier()
    return comm.generation


def test_a_flap_of_the_last_rail_costs_the_backend_only_a_pause(tmp_path):
    """The flap outlasts both the rail's retries and the link's heartbeats."""
    harness._context = multiprocessing.get_context("fork")
    with Job(None, transports="rdma", **SETTINGS | {"heartbeat_timeout": 6}) as job:
        for rank, side in enumerate("ab"):
            place = {"ib_hca": f"rxe_{side}0", "host": side}
            job.start(sums_when_told, tmp_path / "store", rank, init=False, **place)

        def tell_all(turn):
            for worker in job.workers:
                worker.tell(turn)

        def first_totals():
            first, _ = (worker.hear(SLOW_SECONDS) for worker in job.workers)
            return first

        tell_all(1)
        assert not first_totals().failures
        with cut(0):
            tell_all(2)
            time.sleep(11)
        repaired = first_totals()
        assert repaired.failures == repaired.rails == {"rxe_a0:1": 1}
        tell_all(3)
        assert set(first_totals().sent_bytes - repaired.sent_bytes) == {"rxe_a0:1"}
        tell_all(None)
        assert results(job.workers) == [1, 1]
