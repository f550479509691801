"""Plans a call for its kernel: which bytes go to which rank, in how many channels and phases.

The protocol, channels, phases and cells depend only on what all ranks have in common.
"""

import functools
import hashlib
import itertools
import math
import struct
from collections.abc import Sequence
from enum import Enum, StrEnum
from typing import NamedTuple

from elastic_comm.config.tuning import PROTOCOLS
from elastic_comm.core.calls import (
    IN_BLOCKS,
    REDUCING,
    ROOTED,
    Collective,
    Reduction,
    Signature,
    dtype_of,
)
from elastic_comm.cuda.device import abi
from elastic_comm.util.integers import ceil_div

# This keeps enough loads in flight to fill a link, and leaves most of the GPU to the model.
CHANNELS_ACROSS_GPUS = 16
STREAM_WAIT_ONE_SHOT_BYTES = 96 << 20
# With so few time-sliced ranks, two-shot's extra phases cost more than it saves at any size.
STREAM_WAIT_ONE_SHOT_RANKS = 4
# Half of the area through which the copy engines stage.
COPY_SLOT_BYTES = 16 << 20

# It is not worth starting a channel for less.
_CHANNEL_PACKS_MIN = 1024
_CHANNEL_WORDS_MIN = 128
# Cells start on whole accesses of a warp.
_WARP = 32
_LONG_CALL_BYTES = 32 << 20
# The ring passes sums on unrounded, which for one-byte types takes this many times the space.
_WIDENING_MAX = 4
_ANY_SIZE = 1 << 63
_FROM_ROOT = (Collective.BROADCAST, Collective.SCATTER)


class KernelProtocol(StrEnum):
    """All values but the last are the names of kernels. The setting calls LL `packets`."""

    LL = "ll"
    PHASES = "phases"  # One-shot or two-shot.
    RING = "ring"
    COPY_ENGINE = "copy_engine"


class Fabric(Enum):
    """What lies between the ranks of a group."""

    ONE_GPU = 0  # Its L2.
    PEER_ACCESS = 1  # NVLink or PCIe.
    PINNED = 2  # PCIe, to host memory and back.


class _Limits(NamedTuple):
    slot_packs: int
    # LL and one-shot each save a barrier. That pays while a rank reads at most this many bytes from
    # all its peers together.
    ll_bytes: int
    one_shot_bytes: int
    direct_round_packs: int
    bulk_bytes_min: int  # In each channel, for the bulk kernel.
    direct_cell_packs: int = abi.SLOT_PACKS
    # What a channel could move in the time of a barrier. If it is set, shorter calls get shorter
    # rounds, since nothing overlaps their first and last.
    barrier_packs: int = 0


_BULK_BLOCK_PACKS = abi.BULK_SHARED_BYTES // abi.PACK_BYTES
LIMITS = {
    # Rounds are short, so that data is still in L2 when it is read.
    Fabric.ONE_GPU: _Limits(4096, 512 << 10, 4 << 20, 16384, _ANY_SIZE, direct_cell_packs=4096),
    # A round fills the buffers of a bulk kernel.
    Fabric.PEER_ACCESS: _Limits(
        _BULK_BLOCK_PACKS, 512 << 10, 2 << 20, 2 * _BULK_BLOCK_PACKS, 128 << 10
    ),
    Fabric.PINNED: _Limits(_BULK_BLOCK_PACKS, 256 << 10, 128 << 10, 16384, 0, barrier_packs=2048),
}


class Geometry(NamedTuple):
    """What a generation has agreed on, and this rank's place in it."""

    rank: int
    size: int
    channels_max: int
    slot_packs: int  # How much of a slot to use.
    one_shot_bytes_max: int
    ll_bytes_max: int = -1
    is_ring: bool = False
    uses_copy_engine: bool = False
    is_tunable: bool = False  # No protocol is forced, and ranks wait in the kernel.
    fabric: Fabric = Fabric.PEER_ACCESS
    barrier_packs: int = 0  # As in `_Limits`.
    ranks_per_link: int = 1  # To pinned memory. Ranks that share a GPU share its link.


class Planned(NamedTuple):
    plan: abi.KernelPlan
    protocol: KernelProtocol
    channels: int
    threads: int
    phases: int
    is_bulk: bool


class _Route(NamedTuple):
    sent: Sequence[tuple[int, int]]  # Offset and bytes, by rank.
    received: Sequence[tuple[int, int]]
    targets: tuple[int, int]  # First rank and count.
    sources: tuple[int, int]
    own_cells: bool  # Each target gets its own data, rather than all the same.
    hops: int = 1  # The phases from staging a piece until it has arrived.


class _Tiles(NamedTuple):
    channels: int
    rounds: int
    cell: int  # In packs, or for the LL protocol in words.


def geometry_for(
    rank: int,
    size: int,
    channels_max: int,
    waits_in_stream: bool,
    forced: str,
    fabric: Fabric = Fabric.PEER_ACCESS,
    ranks_per_link: int = 1,
) -> Geometry:
    """`forced` is a value of the setting `cuda_protocol`."""
    peers, limits = max(size - 1, 1), LIMITS[fabric]
    one_shot = (STREAM_WAIT_ONE_SHOT_BYTES if waits_in_stream else limits.one_shot_bytes) // peers
    if waits_in_stream and size <= STREAM_WAIT_ONE_SHOT_RANKS:
        one_shot = _ANY_SIZE
    # A kernel that polls for LL lines would use up its time slice while the peer cannot run.
    ll_bytes = (
        -1 if waits_in_stream or forced in ("one_shot", "two_shot") else limits.ll_bytes // peers
    )
    return Geometry(
        rank,
        size,
        channels_max,
        abi.SLOT_PACKS if waits_in_stream else limits.slot_packs,
        one_shot_bytes_max={"one_shot": _ANY_SIZE, "two_shot": 0}.get(forced, one_shot),
        ll_bytes_max=_ANY_SIZE if forced == "packets" else ll_bytes,
        is_ring=forced == "ring" and size > 1,
        uses_copy_engine=forced == "copy_engine" and fabric is not Fabric.PINNED,
        is_tunable=forced == "auto" and not waits_in_stream,
        fabric=fabric,
        barrier_packs=0 if waits_in_stream else limits.barrier_packs,
        ranks_per_link=ranks_per_link,
    )


def tuned(geometry: Geometry, choice: str | None) -> Geometry:
    """For one call, with the protocol that a table of the setting `tuning` names for it."""
    if choice not in PROTOCOLS or not geometry.is_tunable or geometry.is_ring:
        return geometry
    if choice == "packets":
        return geometry._replace(ll_bytes_max=_ANY_SIZE)
    one_shot = _ANY_SIZE if choice == "one_shot" else 0
    return geometry._replace(ll_bytes_max=-1, one_shot_bytes_max=one_shot)


def name_of(planned: Planned) -> str:
    """As in the setting `cuda_protocol`."""
    if planned.protocol is KernelProtocol.PHASES:
        return "two_shot" if planned.plan.hops == 2 else "one_shot"
    return "packets" if planned.protocol is KernelProtocol.LL else str(planned.protocol)


def members(ranks: abi.Ranks, size: int) -> list[int]:
    return [(ranks.first + k) % size for k in range(ranks.count)]


def is_pairwise(signature: Signature) -> bool:
    """Whether no rank knows the longest part, and so the number of phases, before the call runs."""
    return signature.collective == Collective.ALL_TO_ALL and signature.counts_digest != 0


@functools.lru_cache(maxsize=1024)
def plan_for(
    geometry: Geometry, signature: Signature, lengths: tuple[int, ...], in_place: bool
) -> Planned:
    """`lengths` has the elements of each rank's part, where those are uneven."""
    protocol, route, tiles = _choose(geometry, signature, lengths)
    if in_place and (signature.collective, signature.root) == (Collective.BROADCAST, geometry.rank):
        route = route._replace(sources=(0, 0))  # Its array may be read-only.
    is_ring = protocol is KernelProtocol.RING
    phases = tiles.rounds * (route.hops + 1) if is_ring else tiles.rounds + route.hops
    packs = _longest(route, abi.PACK_BYTES)
    # All ranks of an all_gather read the same data. If they share a GPU and keep pace, only the
    # first fetches it from memory.
    is_paced = signature.collective == Collective.ALL_GATHER and geometry.fabric is Fabric.ONE_GPU
    pieces, limits = geometry.size if is_paced else _cells(geometry, route), LIMITS[geometry.fabric]
    direct_cell = min(limits.direct_cell_packs, limits.direct_round_packs // pieces)
    direct = _spread(packs, tiles.channels, direct_cell)
    all_bytes = packs * abi.PACK_BYTES * geometry.size
    packed = struct.pack("<7Q", *signature)
    plan = abi.KernelPlan(
        digest=int.from_bytes(hashlib.blake2b(packed, digest_size=8).digest()),
        targets=route.targets,
        sources=route.sources,
        staged=(phases, tiles.cell),
        direct=(direct.rounds + route.hops, direct.cell),
        cell_stride=tiles.cell if route.own_cells else 0,
        divisor=_divisor(geometry, signature),
        is_paced=is_paced,
        channels=tiles.channels,
        hops=route.hops,
        pairwise=is_pairwise(signature),
        is_long=all_bytes >= _LONG_CALL_BYTES,
        root=signature.root,
        sent=tuple(route.sent),
        received=tuple(route.received),
    )
    threads = tiles.cell if protocol is KernelProtocol.LL else abi.THREADS
    # Only the bulk kernel has two hops for a rooted collective.
    is_bulk = all_bytes // tiles.channels >= limits.bulk_bytes_min or (
        route.hops == 2 and signature.collective in ROOTED
    )
    return Planned(plan, protocol, tiles.channels, threads, phases, is_bulk)


def _divisor(geometry: Geometry, signature: Signature) -> int:
    return geometry.size if signature.reduction == Reduction.AVG else 1


def _choose(
    geometry: Geometry, signature: Signature, lengths: tuple[int, ...]
) -> tuple[KernelProtocol, _Route, _Tiles]:
    if is_pairwise(signature):
        return KernelProtocol.PHASES, *_pairwise(geometry, signature, lengths)
    reducing = signature.collective in REDUCING
    if geometry.is_ring and reducing:
        route = _ring_route(geometry, signature, lengths)
        return KernelProtocol.RING, route, _tile(geometry, route, abi.SLOT_PACKS // _WIDENING_MAX)
    blocks = _blocks(geometry, signature, lengths)
    route = _route(geometry, signature, blocks)
    cells, nbytes = _cells(geometry, route), max(length for _, length in blocks)
    if geometry.is_ring:
        return KernelProtocol.RING, route._replace(hops=geometry.size), _tile(geometry, route)
    if geometry.uses_copy_engine and not reducing:
        cell_max = COPY_SLOT_BYTES // abi.PACK_BYTES // cells
        return (
            KernelProtocol.COPY_ENGINE,
            route,
            _spread(_longest(route, abi.PACK_BYTES), 1, cell_max),
        )
    senders = 1 if signature.collective in _FROM_ROOT else geometry.ranks_per_link
    if nbytes * senders <= geometry.ll_bytes_max:
        words = _longest(route, abi.WORD_BYTES)
        channels_max = min(geometry.channels_max, abi.LL_CHANNELS_MAX)
        channels = min(ceil_div(words, _CHANNEL_WORDS_MIN), channels_max)
        if (tiles := _spread(words, channels, abi.THREADS)).rounds == 1:
            return (
                KernelProtocol.LL,
                route._replace(targets=_readers(geometry, signature, route)),
                tiles,
            )
    if nbytes > geometry.one_shot_bytes_max and (
        two_shot := _two_shot(geometry, signature, nbytes)
    ):
        # Results take one cell more.
        cell_max = abi.SLOT_PACKS // (geometry.size + 1)
        return KernelProtocol.PHASES, two_shot, _tile(geometry, two_shot, cell_max)
    return KernelProtocol.PHASES, route, _tile(geometry, route)


def _readers(geometry: Geometry, signature: Signature, route: _Route) -> tuple[int, int]:
    """The ranks to which LL lines go. A route names only the cell, where one serves all readers."""
    is_to_root = signature.collective in (Collective.REDUCE, Collective.GATHER)
    if not route.targets[1] or (is_to_root and geometry.rank == signature.root):
        return 0, 0
    return (signature.root, 1) if is_to_root else _others(geometry)


def _two_shot(geometry: Geometry, signature: Signature, nbytes: int) -> _Route | None:
    """Splits the array into shares, if that takes load off some rank's link."""
    size, root, others, nobody = geometry.size, signature.root, _others(geometry), (0, 0)
    if signature.collective == Collective.ALL_REDUCE:
        shares = _shares(nbytes, size)
        return _Route(shares, shares, others, others, own_cells=True, hops=2)
    is_forced = geometry.one_shot_bytes_max == 0
    if size < 3 or (geometry.fabric is Fabric.ONE_GPU and not is_forced):
        return None
    # The root has no share, since its link carries the whole array anyway.
    shares, is_root = _shares(nbytes, size - 1), geometry.rank == root
    shares.insert(root, (0, 0))
    if signature.collective == Collective.REDUCE:
        received, sources = (shares, others) if is_root else ((), nobody)
        return _Route(shares, received, others, sources, own_cells=True, hops=2)
    # In pinned memory, the root writes the array only once for all its readers.
    if signature.collective == Collective.BROADCAST and (
        geometry.fabric is not Fabric.PINNED or is_forced
    ):
        return _Route(shares, shares, others if is_root else nobody, others, own_cells=True, hops=2)
    return None


def _pairwise(
    geometry: Geometry, signature: Signature, lengths: tuple[int, ...]
) -> tuple[_Route, _Tiles]:
    size, item_bytes = geometry.size, dtype_of(signature.dtype).itemsize
    sizes = [length * item_bytes for length in lengths]
    everybody = (geometry.rank + 1) % size, size
    route = _Route(_joined(sizes[:size]), _joined(sizes[size:]), everybody, everybody, True)
    cell = geometry.slot_packs // size // _WARP * _WARP
    rounds = ceil_div(_longest(route, abi.PACK_BYTES), geometry.channels_max * cell)
    return route, _Tiles(geometry.channels_max, rounds, cell)


def _joined(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))


def _shares(nbytes: int, count: int) -> list[tuple[int, int]]:
    alignment = _WARP * abi.PACK_BYTES
    share = ceil_div(nbytes, count * alignment) * alignment
    return _joined([max(min(share, nbytes - index * share), 0) for index in range(count)])


def _blocks(
    geometry: Geometry, signature: Signature, lengths: tuple[int, ...]
) -> list[tuple[int, int]]:
    """The offset and bytes of each rank's block of the array that is split or joined."""
    item_bytes = dtype_of(signature.dtype).itemsize
    nbytes = signature.elements * item_bytes
    if signature.collective not in IN_BLOCKS:
        return [(0, nbytes)] * geometry.size
    return _joined([length * item_bytes for length in lengths] or [nbytes] * geometry.size)


def _others(geometry: Geometry) -> tuple[int, int]:
    # Starting at the next rank spreads the readers over the links.
    return (geometry.rank + 1) % geometry.size, geometry.size - 1


def _route(geometry: Geometry, signature: Signature, blocks: list[tuple[int, int]]) -> _Route:
    rank, size = geometry.rank, geometry.size
    is_root = rank == signature.root
    everybody, others = ((rank + 1) % size, size), _others(geometry)
    itself, root, nobody = (rank, 1), (signature.root, 1), (0, 0)
    own = [(0, blocks[rank][1])] * size
    match signature.collective:
        case Collective.ALL_REDUCE:
            return _Route(own, own, itself, nobody, own_cells=False)
        case Collective.REDUCE if is_root:
            return _Route(own, own, nobody, nobody, own_cells=False)
        case Collective.REDUCE:
            return _Route(own, (), itself, nobody, own_cells=False)
        case Collective.REDUCE_SCATTER:
            return _Route(blocks, own, others, nobody, own_cells=True)
        case Collective.BROADCAST:
            return _Route(own, own, itself if is_root else nobody, root, own_cells=False)
        case Collective.ALL_GATHER:
            return _Route(own, blocks, itself, everybody, own_cells=False)
        case Collective.GATHER:
            return _Route(own, blocks, itself, everybody if is_root else nobody, own_cells=False)
        case Collective.SCATTER:
            return _Route(blocks, own, everybody if is_root else nobody, root, own_cells=True)
        case Collective.ALL_TO_ALL:
            return _Route(blocks, blocks, everybody, everybody, own_cells=True)
    raise ValueError(f"{signature} has no kernel")


def _ring_route(geometry: Geometry, signature: Signature, lengths: tuple[int, ...]) -> _Route:
    blocks, size, nobody = _blocks(geometry, signature, lengths), geometry.size, (0, 0)
    if signature.collective == Collective.REDUCE_SCATTER:
        own = [(0, blocks[geometry.rank][1])] * size
        return _Route(blocks, own, nobody, nobody, own_cells=False, hops=size - 1)
    shares = _shares(blocks[0][1], size)
    has_output = signature.collective == Collective.ALL_REDUCE or geometry.rank == signature.root
    return _Route(shares, shares if has_output else (), nobody, nobody, False, hops=2 * size - 2)


def _cells(geometry: Geometry, route: _Route) -> int:
    return geometry.size if route.own_cells else 1


def _longest(route: _Route, unit_bytes: int) -> int:
    return max(ceil_div(max(nbytes for _, nbytes in (*route.sent, *route.received)), unit_bytes), 1)


def _tile(geometry: Geometry, route: _Route, cell_max: int = abi.SLOT_PACKS) -> _Tiles:
    packs, cells = _longest(route, abi.PACK_BYTES), _cells(geometry, route)
    channels = min(ceil_div(packs * cells, _CHANNEL_PACKS_MIN), geometry.channels_max)
    if geometry.fabric is Fabric.PINNED:
        channels = min(channels, max(CHANNELS_ACROSS_GPUS // geometry.ranks_per_link, 1))
    slot_packs = geometry.slot_packs
    if barrier := geometry.barrier_packs:
        slot_packs = min(slot_packs, max(math.isqrt(barrier * packs * cells // channels), barrier))
    return _spread(packs, channels, min(slot_packs // cells, cell_max))


def _spread(units: int, channels: int, cell_max: int) -> _Tiles:
    """Chooses the cell size so that the last round is as full as the others."""
    rounds = ceil_div(units, channels * (cell_max // _WARP * _WARP))
    return _Tiles(channels, rounds, ceil_div(units, channels * rounds * _WARP) * _WARP)
