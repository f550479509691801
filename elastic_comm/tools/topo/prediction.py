"""What a call would do on a described cluster, and how long the cost model says that it takes.

The algorithm is the one that a worker chooses, at the cluster's rates.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from elastic_comm.algorithms.selection import Offer, best_offer, parts_of
from elastic_comm.algorithms.topology import Topology
from elastic_comm.backend.tuned import choice_for, shape_of
from elastic_comm.config import tuning
from elastic_comm.core.calls import (
    IN_BLOCKS,
    ROOTED,
    TYPE_NAMES,
    Collective,
    Signature,
    dtype_of,
    is_narrow_float,
)
from elastic_comm.cuda.internode import collectives, reductions, sizes
from elastic_comm.cuda.internode.builder import Mode
from elastic_comm.cuda.internode.call_writer import Layout
from elastic_comm.cuda.internode.domains import P2PDomains
from elastic_comm.cuda.internode.schedule import Area, Kind, Schedule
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
EXCHANGE_NANOSECONDS = {True: 10_000, False: 50_000}  # From a put to its arrival, by RDMA or not.
PUT_NANOSECONDS = {True: 1_000, False: 8_000}  # Of the engine's thread, at either end.
COPY_GBYTES_MAX = 12.0  # The host's array is not pinned.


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
            algorithm, nanoseconds = _internode(cluster, signature)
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


def _internode(cluster: Cluster, signature: Signature) -> tuple[str, float]:
    """Prices the schedules of the root and of a rank on the smallest host, which has most to do."""
    domains = P2PDomains.of(cluster.topology.domains)
    collective, mode = signature.collective, Mode(is_resident=True)
    times = (
        _pipelined(cluster, domains, collective, collectives.schedule(layout, signature, (), mode))
        for rank in {0, domains.ranks[0][0]}
        for layout in [Layout(rank, domains, sizes.capacity_for(cluster.size))]
    )
    if collective in IN_BLOCKS:
        return "direct" if collective in ROOTED else "relayed", max(times)
    nbytes = signature.elements * dtype_of(signature.dtype).itemsize
    if collective == Collective.BROADCAST:
        is_one_shot = collectives.broadcasts_in_one_shot(domains, nbytes)
    else:
        tier, *further = reductions.tiers_for(domains, nbytes)
        if further:
            return "hierarchical", max(times)
        is_one_shot = not tier.owners
    return "one_shot" if is_one_shot else "two_shot", max(times)


def _pipelined(cluster: Cluster, domains: P2PDomains, collective: int, built: Schedule) -> float:
    """The busiest resource works on all rounds, and each of the others adds its time for one."""
    network, gpus = cluster.topology.network, cluster.gpus
    puts = [each for each in built.transfers if each.kind in (Kind.PUT, Kind.RECEIVE)]
    crossing = max(
        sum(each.extent.nbytes for each in puts if each.kind is kind)
        for kind in (Kind.PUT, Kind.RECEIVE)
    )
    senders = domains.min_size if collective not in IN_BLOCKS else len(gpus)
    senders = 1 if collective in IN_BLOCKS & ROOTED else senders
    pcie = LINK_EFFICIENCY * min(map(_pcie_gbytes, gpus))
    gbytes = min(network.rank_gbits / 8, network.host_gbits / 8 / senders, pcie)
    read = sum(
        move.extent.nbytes * move.rows
        for step in built.steps
        for move in step.moves
        for source in move.sources
        if source.area >= Area.NEIGHBOURS
    )
    if not read:
        within = 0.0
    elif all_have_peer_access(gpus):
        within = read / (len(gpus) - 1) * _busiest(itertools.permutations(gpus, 2))
    else:
        within = read / pcie
    posting = sum(each.rounds for each in puts) * PUT_NANOSECONDS[network.rdma]
    rounds = max((step.rounds for step in built.steps), default=1)
    *others, busiest = sorted((crossing / gbytes, within, posting))
    latency = len({each.tag for each in puts}) * EXCHANGE_NANOSECONDS[network.rdma]
    return KERNEL_NANOSECONDS * (1 + len(built.steps)) + latency + busiest + sum(others) / rounds


def _busiest(pairs: Iterable[tuple[Gpu, Gpu]]) -> float:
    """The nanoseconds in which each source gets one byte to its reader."""
    loads: defaultdict[object, float] = defaultdict(float)
    for source, reader in pairs:
        for link, nanoseconds in _links_between(source, reader):
            loads[link] += nanoseconds
    return max(loads.values()) / LINK_EFFICIENCY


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
