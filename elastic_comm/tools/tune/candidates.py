"""The data paths that a table could give a call. The first of a list is the default.

Each is found by asking the code that would follow the table, so none yields to another.
"""

from elastic_comm.algorithms.selection import best_offer
from elastic_comm.algorithms.topology import Topology
from elastic_comm.backend.tuned import section_of
from elastic_comm.config.tuning import CHOICES, CUDA, PROTOCOLS, is_nccl
from elastic_comm.core.calls import Collective, Signature
from elastic_comm.cuda.intranode import plans
from elastic_comm.dispatch import backends
from elastic_comm.dispatch.routing import Query, route


def on_host(collective: Collective, topology: Topology, nbytes: int) -> list[str]:
    """Empty for a call that is beyond the engine's limits."""

    def taken(choice: str | None) -> str:
        return best_offer(collective, topology, nbytes=nbytes, tuned=choice).algorithm.name

    try:
        return list(dict.fromkeys(map(taken, (None, *CHOICES["cpu"][collective.name.lower()]))))
    except ValueError:
        return []


def on_gpu(
    signature: Signature, query: Query, geometry: plans.Geometry | None, has_nccl: bool
) -> list[str]:
    """`geometry` is that of the group's kernels, if it has any."""
    of_nccl = [name for name in CHOICES["cuda"][section_of(signature, "cuda")] if is_nccl(name)]

    def taken(choice: str | None) -> str:
        backend = route(query._replace(tuned=choice)).backend
        if backend is backends.nccl:
            return choice or of_nccl[-1]  # As a transport, it sums halves in their own type.
        if backend is not backends.intranode or geometry is None or geometry.is_ring:
            return CUDA
        return plans.name_of(plans.plan_for(plans.tuned(geometry, choice), signature, (), False))

    return list(dict.fromkeys(map(taken, (None, *PROTOCOLS, *of_nccl * has_nccl))))
