"""One of five processes that run every kernel by every protocol, for compute-sanitizer to watch."""

import sys

import cupy
import numpy as np
from gpu_reference import assert_equal, contribution, reduced
from gpu_workers import intranode_of
from support.workers import LONG_TIMEOUTS, until

import elastic_comm as ec

PROCESSES = 5
# Several rounds of a channel, and a last pack that is short.
LONG, SHORT = 17_003, 25
# Ranks, the protocol and who waits. Reductions have code for up to 2, up to 4 and more ranks.
CASES = (
    (5, "auto", "kernel"),  # Without peer access, where the bulk kernels take all phases.
    (4, "packets", "kernel"),
    (2, "one_shot", "kernel"),
    (5, "two_shot", "kernel"),
    (4, "two_shot", "stream"),
    (4, "ring", "kernel"),
    (2, "copy_engine", "kernel"),
)


def dense(_, values):
    return cupy.asarray(values)


def strided(_, values):
    return cupy.asarray(np.repeat(values, 2)[:-1])[::2]


def symmetric(comm, values):
    x, regions = comm.empty(values.shape, values.dtype), intranode_of(comm)._regions
    x.set(values)
    until(lambda: regions.addresses(regions.find(x.data.ptr, 1)), "the peers' mappings")
    return x


def fetched(x):
    """Without a kernel of CuPy's, which would have to be compiled."""
    return x.get() if x.base is None or x.flags.c_contiguous else x.base.get()[::2]


def collectives(comm, place, elements):
    rank, size = comm.rank, comm.size
    parts = [contribution(np.float32, size * elements, each) for each in range(size)]
    mine = [np.split(part, size)[rank] for part in parts]
    x, out = place(comm, parts[rank]), place(comm, np.zeros_like(parts[rank]))
    block = place(comm, np.zeros_like(mine[0]))
    comm.barrier()
    # A ring adds in another order.
    if intranode_of(comm)._config.cuda_protocol == "ring":
        comm.all_reduce(x, out), comm.reduce_scatter(x, block)
    else:
        total = comm.reduce(x, out)
        if rank == 0:
            assert_equal(fetched(total), reduced(parts))
        assert_equal(fetched(comm.all_reduce(x, out)), reduced(parts))
        assert_equal(fetched(comm.reduce_scatter(x, block)), reduced(mine))
    assert_equal(fetched(comm.broadcast(x, 1, out)), parts[1])
    assert_equal(fetched(comm.all_to_all(x, out)), np.concatenate(mine))
    assert_equal(fetched(comm.scatter(x, block, root=1)), mine[1])
    assert_equal(fetched(comm.all_gather(block, out)), parts[1])
    comm.barrier()


def small_calls(comm):
    """The kernel for dense words, and those for batches."""
    arrays = [cupy.asarray(np.ones(length, np.float32)) for length in (2, 300, SHORT)]
    gathered = [cupy.empty(comm.size * len(x), np.float32) for x in arrays]
    comm.all_reduce(arrays[1], op="avg")
    with comm.batch():
        for x in arrays:
            comm.all_reduce(x)
        for x, out in zip(arrays, gathered, strict=True):
            comm.all_gather(x, out)
    comm.barrier()
    assert all((out.get() == comm.size).all() for out in gathered)


def one_round(comm):
    """The kernel for whole packs, which the first rank's strided array has to work with."""
    parts = [contribution(np.float32, 17_004, each) for each in range(comm.size)]
    for place in (dense, symmetric, symmetric if comm.rank else strided):
        x, out = place(comm, parts[comm.rank]), place(comm, np.zeros_like(parts[0]))
        comm.barrier()
        assert_equal(fetched(comm.all_reduce(x, out)), reduced(parts))


def signals(comm):
    window = comm.window(1)
    window.signal((comm.rank + 1) % comm.size)
    window.wait_signal((comm.rank - 1) % comm.size)
    cupy.cuda.get_current_stream().synchronize()
    comm.barrier()


def all_calls(comm, protocol, wait):
    for place in (dense, strided):
        collectives(comm, place, SHORT if protocol == "packets" else LONG)
    if protocol == "packets":
        small_calls(comm)
        signals(comm)
    elif protocol.endswith("shot") and wait == "kernel":
        one_round(comm)
        collectives(comm, symmetric, LONG + 1)
        collectives(comm, symmetric if comm.rank else dense, LONG + 1)


def overrun(comm):
    """What the memory checker must find: an array that claims more than its allocation."""
    x = cupy.asarray(np.ones(LONG, np.float32))
    comm.all_reduce(cupy.ndarray(LONG + 1, np.float32, x.data), blocking=False).wait()


def main(controller, index):
    """Groups are made of neighbouring processes. Those that are left over sit a case out."""
    # Each array is an allocation of just its size, so that an access beyond it shows.
    cupy.cuda.set_allocator(None)
    settings = {"controller": controller, "metrics_port": "off", "cuda_blocks": 2, **LONG_TIMEOUTS}
    for case, (size, protocol, wait) in enumerate(CASES):
        if index // size < PROCESSES // size:
            place = {
                "job": f"{case}-{index // size}",
                "size": size,
                "local_rank": (index + case) % size,
            }
            forced = {
                "cuda_protocol": protocol,
                "cuda_wait": wait,
                "cuda_peer_access": protocol != "auto",
            }
            with ec.init(device=0, config=settings | place | forced) as comm:
                all_calls(comm, protocol, wait)
            print(f"{size} ranks by {protocol} are right", flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "overrun":
        cupy.cuda.set_allocator(None)
        overrun(ec.init(device=0, config={"cuda_protocol": "one_shot", "metrics_port": "off"}))
    else:
        main(sys.argv[1], int(sys.argv[2]))
