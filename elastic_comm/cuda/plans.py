"""Turns a call into what its kernel needs: which bytes go to whom, in how many lanes and steps.

Lanes, steps and cells depend only on what all ranks have in common.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from elastic_comm.calls import Collective, Reduction, Signature, dtype_of
from elastic_comm.cuda import abi

# A lane is not worth starting for less.
_LANE_PACKS_MIN = 1024
# Cells start on whole 512-byte accesses of a warp.
_CELL_PACKS_STEP = 32


class Geometry(NamedTuple):
    """What a generation has agreed on, and this rank's place in it."""

    rank: int
    size: int
    lanes_max: int
    slot_packs: int  # How much of a slot to use.
    one_shot_bytes_max: int


class Planned(NamedTuple):
    plan: abi.Plan
    lanes: int
    steps: int


class _Route(NamedTuple):
    sent: Sequence[tuple[int, int]]  # Offset and bytes, by rank.
    received: Sequence[tuple[int, int]]
    targets: tuple[int, int]  # First rank and count.
    sources: tuple[int, int]
    own_cells: bool  # Each target gets its own data, rather than all the same.
    hops: int = 1  # Steps from staging a piece until it has arrived.


def has_kernel(signature: Signature) -> bool:
    if signature.collective == Collective.ALL_TO_ALL:
        # With uneven parts no rank knows the longest, and so the number of steps.
        return not signature.counts_digest
    return signature.collective not in (Collective.SEND, Collective.RECV, Collective.BARRIER)


@functools.lru_cache(maxsize=1024)
def plan_for(
    geometry: Geometry, signature: Signature, lengths: tuple[int, ...], in_place: bool
) -> Planned:
    """`lengths` has the elements of each rank's part, where those are uneven."""
    blocks = _blocks(geometry, signature, lengths)
    route = _route(geometry, signature, blocks)
    if (
        in_place
        and signature.collective == Collective.BROADCAST
        and geometry.rank == signature.root
    ):
        route = route._replace(sources=(0, 0))  # Its array may be read-only.
    longest = max(nbytes for _, nbytes in blocks)
    lanes, rounds, cell_packs = _tile(geometry, longest, geometry.size if route.own_cells else 1)
    plan = abi.Plan(
        header=abi.Header(
            elements=signature.elements,
            kind=signature.collective << 16 | signature.dtype << 8 | signature.reduction,
            root=signature.root,
            counts_digest=signature.counts_digest,
        ),
        sent=tuple(route.sent),
        received=tuple(route.received),
        targets=route.targets,
        sources=route.sources,
        steps=rounds + route.hops,
        cell_packs=cell_packs,
        cell_stride=cell_packs if route.own_cells else 0,
        divisor=geometry.size if signature.reduction == Reduction.AVG else 1,
    )
    return Planned(plan, lanes, plan.steps)


def _is_two_shot(geometry: Geometry, signature: Signature) -> bool:
    nbytes = signature.elements * dtype_of(signature.dtype).itemsize
    return signature.collective == Collective.ALL_REDUCE and nbytes > geometry.one_shot_bytes_max


def _blocks(
    geometry: Geometry, signature: Signature, lengths: tuple[int, ...]
) -> list[tuple[int, int]]:
    """The offset and bytes of each rank's block of the array that is split or joined."""
    item_bytes = dtype_of(signature.dtype).itemsize
    nbytes = signature.elements * item_bytes
    if _is_two_shot(geometry, signature):
        step = _CELL_PACKS_STEP * abi.PACK_BYTES
        share = _ceil(nbytes, geometry.size * step) * step
        ends = [min(rank * share, nbytes) for rank in range(geometry.size + 1)]
    elif signature.collective in (Collective.ALL_REDUCE, Collective.REDUCE, Collective.BROADCAST):
        return [(0, nbytes)] * geometry.size
    else:
        sizes = [length * item_bytes for length in lengths] or [nbytes] * geometry.size
        ends = list(itertools.accumulate(sizes, initial=0))
    return [(start, end - start) for start, end in itertools.pairwise(ends)]


def _route(geometry: Geometry, signature: Signature, blocks: list[tuple[int, int]]) -> _Route:
    rank, size = geometry.rank, geometry.size
    is_root = rank == signature.root
    # Starting at the next rank spreads the readers over the links.
    everybody, others = ((rank + 1) % size, size), ((rank + 1) % size, size - 1)
    itself, root, nobody = (rank, 1), (signature.root, 1), (0, 0)
    own = [(0, blocks[rank][1])] * size
    match signature.collective:
        case Collective.ALL_REDUCE if _is_two_shot(geometry, signature):
            return _Route(blocks, blocks, others, others, own_cells=True, hops=2)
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


def _tile(geometry: Geometry, longest_bytes: int, cells: int) -> tuple[int, int, int]:
    """Lanes, rounds and packs in a cell, such that the last round is as full as the others."""
    packs = max(_ceil(longest_bytes, abi.PACK_BYTES), 1)
    cell_packs_max = geometry.slot_packs // cells // _CELL_PACKS_STEP * _CELL_PACKS_STEP
    lanes = min(_ceil(packs * cells, _LANE_PACKS_MIN), geometry.lanes_max)
    rounds = _ceil(packs, lanes * cell_packs_max)
    return lanes, rounds, _ceil(packs, lanes * rounds * _CELL_PACKS_STEP) * _CELL_PACKS_STEP


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
