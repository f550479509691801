"""What a call would do on a described cluster, and how long the cost model says that it takes.

The algorithm is the one that a worker chooses, at the cluster's rates.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from elastic_comm.algorithms.catalogue import ALGORITHMS
from elastic_comm.algorithms.cost import Estimate
from elastic_comm.algorithms.routes import LinkKind
from elastic_comm.algorithms.selection import Offer, best_offer, parts_of
from elastic_comm.algorithms.topology import Network, Topology
from elastic_comm.backend.tuned import choice_for, shape_of
from elastic_comm.config import tuning
from elastic_comm.core.calls import (
    IN_BLOCKS,
    REDUCING,
    TYPE_NAMES,
    Collective,
    Signature,
    dtype_of,
    is_narrow_float,
)
from elastic_comm.cuda.device import abi
from elastic_comm.cuda.internode.sizes import (
    ROUNDS_WANTED,
    SHARE_BYTES_MIN,
    SPILL_BYTES,
    STAGING_BYTES,
    WORK_BYTES,
)
from elastic_comm.cuda.intranode import plans, traffic
from elastic_comm.dispatch import backends
from elastic_comm.dispatch.routing import Query, Rule, route, tuned_path
from elastic_comm.errors import ConfigError
from elastic_comm.hardware.machine import (
    NVSWITCH,
    Gpu,
    Machine,
    all_have_peer_access,
    has_peer_access,
    nvlinks,
)
from elastic_comm.tools.topo.cluster import Cluster
from elastic_comm.util.integers import ceil_div

# Assumptions, none of which has been measured on such links. A GB/s is a byte in a nanosecond.
LINK_EFFICIENCY = 0.8
KERNEL_NANOSECONDS = 5_000
BARRIER_NANOSECONDS = 2_000
COPY_NANOSECONDS = 10_000  # Between a GPU and the host.
COPY_GBYTES_MAX = 12.0  # The host's array is not pinned.

_WITH_KERNELS = (*REDUCING, Collective.BROADCAST, Collective.ALL_GATHER)  # Across hosts.


class Prediction(NamedTuple):
    nbytes: int  # Of the larger array, as in the bench.
    path: str
    algorithm: str
    seconds: float | None  # None where the call is refused, or is NCCL's.
    note: str = ""  # Why it is refused.


def route_of(
    cluster: Cluster, collective: Collective, *, on_gpu: bool = True, tuned: str | None = None
) -> Rule:
    """As the dispatcher's."""
    on_gpu &= collective is not Collective.BARRIER  # It has no array.
    shares_memory = not any(cluster.topology.domains)
    query = Query(collective, on_gpu, cluster.transports, cluster.size, shares_memory)
    return route(query._replace(tuned=tuned))


def _have_a_ring(gpus: Sequence[Gpu]) -> bool:
    return all(itertools.starmap(has_peer_access, _neighbours(_ring(gpus))))


def predict(
    cluster: Cluster,
    collective: Collective,
    nbytes: int,
    *,
    on_gpu: bool = True,
    dtype: str = "float32",
    forced: str = "auto",
    tables: Sequence[tuning.Table] = (),
) -> Prediction:
    block = max(nbytes // cluster.size, 1) if collective in IN_BLOCKS else nbytes
    if collective is Collective.BARRIER:
        nbytes, block, on_gpu = 0, 0, False
    element = dtype_of(code := TYPE_NAMES.index(dtype))
    narrow = is_narrow_float(element)
    signature = Signature(collective, code, elements=ceil_div(block, element.itemsize))
    host_table, gpu_table = (
        tuning.find(tables, shape_of(cluster.topology, device)) for device in tuning.DEVICES
    )
    tuned = tuned_path(gpu_table, signature) if on_gpu else None
    backend = route_of(cluster, collective, on_gpu=on_gpu, tuned=tuned).backend
    if backend is backends.nccl:
        return Prediction(nbytes, "nccl", "NCCL's choice", None)
    if backend is backends.intranode:
        algorithm, nanoseconds = _in_kernel(cluster.gpus, collective, block, forced, tuned)
        return Prediction(nbytes, "kernels", algorithm, nanoseconds / 1e9)
    path = "rails" if backend is backends.internode else "host"
    try:
        if backend is backends.internode:
            algorithm, nanoseconds = _internode(cluster, collective, block, narrow, forced)
            return Prediction(nbytes, path, algorithm, nanoseconds / 1e9)
        tuned = choice_for(host_table, signature)
        offer = best_offer(
            collective, cluster.topology, nbytes=block, narrow=narrow, forced=forced, tuned=tuned
        )
    except ConfigError:  # Of the description, not of the call.
        raise
    except ValueError as refusal:
        return Prediction(nbytes, path, "none", None, str(refusal))
    nanoseconds = _on_host(cluster.topology, collective, offer, block)
    if on_gpu:
        # One side of these is only the rank's own block.
        in_blocks = collective in IN_BLOCKS and collective is not Collective.ALL_TO_ALL
        rate = min(COPY_GBYTES_MAX, *(LINK_EFFICIENCY * _pcie_gbytes(g) for g in cluster.gpus))
        nanoseconds += 2 * COPY_NANOSECONDS + (nbytes + (block if in_blocks else nbytes)) / rate
    return Prediction(nbytes, path, offer.algorithm.name, nanoseconds / 1e9)


def _on_host(topology: Topology, collective: Collective, offer: Offer, block: int) -> float:
    chunk_bytes = -(-block // parts_of(offer.algorithm, collective, topology))
    return offer.algorithm.estimate(topology).nanoseconds(chunk_bytes, offer.slice_bytes)


def _internode(
    cluster: Cluster, collective: Collective, block: int, narrow: bool, forced: str
) -> tuple[str, float]:
    """Kernels within each host, copies and the network work side by side, on successive rounds."""
    topology, gpus, size = cluster.topology, cluster.gpus, cluster.size
    has_domains = "shm" in cluster.transports and 1 < len(gpus) <= abi.RANKS_MAX
    has_domains = has_domains and collective in _WITH_KERNELS and _have_a_ring(gpus)
    domain_size = min(topology.host_sizes) if has_domains else 1
    copied = block * size // domain_size
    if collective not in IN_BLOCKS:
        share = copied = -(-block // domain_size)
        wanted = max(-(-share // ROUNDS_WANTED), SHARE_BYTES_MIN)
        rounds = max(-(-share // min(wanted, STAGING_BYTES, SPILL_BYTES // domain_size)), 1)
        chosen_on = priced_on = topology
        if has_domains:
            network = topology.network
            chosen_on = Topology(tuple(range(cluster.hosts)), network=network)
            gbits = min(network.rank_gbits, network.host_gbits / domain_size)
            priced_on = replace(chosen_on, network=Network(network.rdma, gbits, gbits))
    else:
        share, chosen_on, priced_on = block, topology, topology
        rounds = max(-(-block * size // (WORK_BYTES if has_domains else STAGING_BYTES)), 1)
    piece = -(-share // rounds)
    if has_domains and collective in IN_BLOCKS:
        algorithm = next(a for a in ALGORITHMS[collective] if a.name == "hierarchical")
        tiers = [tier for tier in algorithm.route.tiers(topology) if tier.link is LinkKind.NETWORK]
        name = algorithm.name
        wire = Estimate(algorithm.phases(tiers), topology.network).nanoseconds(piece, max(piece, 1))
    else:
        offer = best_offer(collective, chosen_on, nbytes=piece, narrow=narrow, forced=forced)
        name, wire = offer.algorithm.name, _on_host(priced_on, collective, offer, piece)
    rate = LINK_EFFICIENCY * min(map(_pcie_gbytes, gpus))
    on_stream = 2 * COPY_NANOSECONDS + 2 * copied / rounds / rate
    if has_domains:
        local = block * size // len(gpus) if collective in IN_BLOCKS else block
        on_stream += _in_kernel(gpus, collective, -(-local // rounds), "auto")[1]
    return name, wire + on_stream + (rounds - 1) * max(wire, on_stream)


def _in_kernel(
    gpus: Sequence[Gpu], collective: Collective, block: int, forced: str, tuned: str | None = None
) -> tuple[str, float]:
    size = len(gpus)
    # The setting `algo` forces these two on the GPU as well.
    protocol = forced if forced in ("one_shot", "two_shot") else "auto"
    fabric = plans.Fabric.PEER_ACCESS if _have_a_ring(gpus) else plans.Fabric.PINNED
    if fabric is plans.Fabric.PEER_ACCESS and not all_have_peer_access(gpus):
        protocol = "ring"
    geometry = plans.geometry_for(0, size, plans.CHANNELS_ACROSS_GPUS, False, protocol, fabric)
    geometry = plans.tuned(geometry, tuned)
    signature = Signature(collective, TYPE_NAMES.index("uint8"), elements=block)
    planned = plans.plan_for(geometry, signature, (), False)
    transfers: list[tuple[Gpu | None, Gpu | None, float]]
    if planned.protocol is plans.KernelProtocol.RING:
        round_the_ring = block * _blocks_round_a_ring(collective, size)
        transfers = [(*pair, round_the_ring) for pair in _neighbours(_ring(gpus))]
    else:
        by_rank: dict[int | None, Gpu] = dict(enumerate(gpus))
        transfers = [
            (by_rank.get(source), by_rank.get(target), nbytes)
            for source, target, nbytes in traffic.transfers_of(geometry, signature)
        ]
    loads: defaultdict[object, float] = defaultdict(float)
    for source, target, nbytes in transfers:
        for link, nanoseconds in _links_between(source, target):
            loads[link] += nbytes * nanoseconds
    moving = max(loads.values(), default=0) / LINK_EFFICIENCY
    return plans.name_of(planned), KERNEL_NANOSECONDS + (
        planned.phases - 1
    ) * BARRIER_NANOSECONDS + moving


def _ring(gpus: Sequence[Gpu]) -> list[Gpu]:
    return Machine("", tuple(gpus)).ring()


def _neighbours(gpus: Sequence[Gpu]) -> list[tuple[Gpu, Gpu]]:
    return list(itertools.pairwise([*gpus, gpus[0]]))


def _blocks_round_a_ring(collective: Collective, size: int) -> float:
    return {
        Collective.ALL_REDUCE: 2 * (size - 1) / size,
        Collective.REDUCE: 2 * (size - 1) / size,
        Collective.BROADCAST: 1,
        Collective.ALL_TO_ALL: size * (size - 1) / 2,
    }.get(collective, size - 1)


def _links_between(source: Gpu | None, reader: Gpu | None) -> Iterator[tuple[object, float]]:
    """Each link on the way, in its direction, with the nanoseconds that a byte takes of it.

    None stands for the host's memory.
    """
    if source and reader and (count := nvlinks(source, reader)):
        rate = count * _known(source.nvlink_gbytes, source, "nvlink_gbytes")
        if NVSWITCH in source.nvlinks and NVSWITCH in reader.nvlinks:
            yield from ((("from", source.name), 1 / rate), (("to", reader.name), 1 / rate))
        else:
            yield (source.name, reader.name), 1 / rate
        return
    for direction, gpu, other in (("from", source, reader), ("to", reader, source)):
        # Other GPUs below the same bridge share its link. A host bridge has none of its own.
        if gpu:
            for bridge in {gpu.name, *gpu.place.path[1:]} - {*(other.place.path if other else ())}:
                yield ("pcie", direction, bridge), 1 / _pcie_gbytes(gpu)


def _pcie_gbytes(gpu: Gpu) -> float:
    return _known(gpu.pcie_gbytes, gpu, "pcie_gbytes")


def _known(rate: float | None, gpu: Gpu, key: str) -> float:
    if rate is None:
        raise ConfigError(
            f"a prediction needs {key} of {gpu.name}: add it to the file that --save writes"
        )
    return rate
