"""One rank of one library for host_peers.py. It measures what it is told, and sleeps in between."""

import os
import sys
from functools import partial
from multiprocessing.connection import Client
from pathlib import Path

import numpy as np

from elastic_comm.tools.bench.timing import seconds_per_call
from elastic_comm.tools.bench.workload import BenchWorkload, Case

IN_PLACE = ("all_reduce", "reduce", "broadcast")


class ElasticComm:
    def __init__(self, folder):
        import elastic_comm as ec

        self.comm = ec.init(config={"leave_on_sigterm": False})
        self.rank, self.size, self.close = self.comm.rank, self.comm.size, self.comm.close
        self.version = f"elastic-comm {ec.__version__}"

    def slowest(self, seconds):
        return float(self.comm.all_reduce(np.array([seconds]), op="max")[0])

    def bind(self, workload):
        from elastic_comm.tools.bench.sweep import bind

        return bind(self.comm, workload)


class OpenMpi:
    def __init__(self, folder):
        from mpi4py import MPI

        self.mpi, self.comm = MPI, MPI.COMM_WORLD
        self.rank, self.size, self.close = self.comm.rank, self.comm.size, MPI.Finalize
        self.version = MPI.Get_library_version().split(",")[0]

    def slowest(self, seconds):
        value = np.array([seconds])
        self.comm.Allreduce(self.mpi.IN_PLACE, value, self.mpi.MAX)
        return float(value[0])

    def bind(self, workload):
        comm, in_place, x, out = self.comm, self.mpi.IN_PLACE, workload.input, workload.output
        return {
            "all_reduce": partial(comm.Allreduce, in_place, x),
            "reduce": partial(comm.Reduce, *((x, None) if self.rank else (in_place, x))),
            "broadcast": partial(comm.Bcast, x),
            "all_gather": partial(comm.Allgather, x, out),
            "reduce_scatter": partial(comm.Reduce_scatter_block, x, out),
            "all_to_all": partial(comm.Alltoall, x, out),
            "gather": partial(comm.Gather, x, None if self.rank else out),
            "scatter": partial(comm.Scatter, None if self.rank else x, out),
            "barrier": comm.Barrier,
        }[workload.case.collective]


class Gloo:
    def __init__(self, folder):
        import torch
        import torch.distributed as dist

        self.torch, self.dist, self.close = torch, dist, dist.destroy_process_group
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.version = f"Gloo of torch {torch.__version__}"
        # The usual TCPStore would listen on every interface.
        store = dist.FileStore(str(folder / "store"), self.size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)

    def slowest(self, seconds):
        value = self.torch.tensor([seconds], dtype=self.torch.float64)
        self.dist.all_reduce(value, self.dist.ReduceOp.MAX)
        return value.item()

    def bind(self, workload):
        dist = self.dist
        x, out = map(self.torch.from_numpy, (workload.input, workload.output))

        def blocks(tensor):
            return None if self.rank else list(tensor.chunk(self.size))

        return {
            "all_reduce": partial(dist.all_reduce, x),
            "reduce": partial(dist.reduce, x, 0),
            "broadcast": partial(dist.broadcast, x, 0),
            "all_gather": partial(dist.all_gather_single, out, x),
            "reduce_scatter": partial(dist.reduce_scatter_single, out, x),
            "all_to_all": partial(dist.all_to_all_single, out, x),
            "gather": partial(dist.gather, x, blocks(out)),
            "scatter": partial(dist.scatter, out, blocks(x)),
            "barrier": dist.barrier,
        }[workload.case.collective]


LIBRARIES = {"elastic-comm": ElasticComm, "mpi": OpenMpi, "gloo": Gloo}


def measure(library, collective, nbytes, seconds):
    case = Case.of_size(collective, library.size, nbytes, np.dtype(np.float32), "sum", 0)
    workload = BenchWorkload(case, library.rank, in_place=collective in IN_PLACE)
    call = library.bind(workload)
    wrong = workload.wrong_elements(call)  # It also warms up, and touches every page.
    return seconds_per_call(call, library.slowest, seconds=seconds), wrong


def main():
    folder = Path(sys.argv[2])
    library = LIBRARIES[sys.argv[1]](folder)
    with Client(str(folder / "socket")) as director:
        director.send(library.version)
        while order := director.recv():
            director.send(measure(library, *order))
    library.close()


if __name__ == "__main__":
    main()
