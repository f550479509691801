"""Looks a group and its calls up in the setting `tuning`, by what all its ranks know alike."""

from elastic_comm.algorithms.topology import Topology
from elastic_comm.config.tuning import HALF, Shape, Table
from elastic_comm.core.calls import HALF_FLOATS, REDUCING, Collective, Signature, dtype_of


def shape_of(topology: Topology, device: str) -> Shape:
    domains = len(set(topology.domains))
    transports = ["shm"] if domains < topology.size else []
    if domains > 1:
        transports.append("rdma" if topology.network.rdma else "tcp")
    return Shape(device, topology.size, len(topology.by_host), ",".join(transports))


def choice_for(table: Table | None, signature: Signature) -> str | None:
    """It depends on no more than the key of the engine's cache of plans does."""
    if table is None or signature.counts_digest:  # Uneven blocks were never timed.
        return None
    nbytes = signature.elements * dtype_of(signature.dtype).itemsize
    return table.choice(section_of(signature, table.shape.device), nbytes)


def section_of(signature: Signature, device: str) -> str:
    reduces_halves = signature.collective in REDUCING and signature.dtype in HALF_FLOATS
    return Collective(signature.collective).name.lower() + HALF * (
        reduces_halves and device == "cuda"
    )
