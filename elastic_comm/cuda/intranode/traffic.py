"""The bytes that a call's kernels move between GPUs, by the plans of all its ranks.

It covers the LL, one-shot and two-shot protocols, and leaves out headers and flags.
"""

from collections.abc import Iterator
from typing import NamedTuple

from elastic_comm.core.calls import REDUCING, Signature
from elastic_comm.cuda.device import abi
from elastic_comm.cuda.intranode import plans
from elastic_comm.util.integers import ceil_div


class Transfer(NamedTuple):
    """Between two ranks. None stands for pinned host memory."""

    source: int | None
    target: int | None
    nbytes: int


def transfers_of(geometry: plans.Geometry, signature: Signature) -> Iterator[Transfer]:
    """`geometry` may be that of any rank."""
    is_pinned, size = geometry.fabric is plans.Fabric.PINNED, geometry.size
    for rank in range(size):
        planned = plans.plan_for(geometry._replace(rank=rank), signature, (), False)
        plan = planned.plan
        if planned.protocol is plans.KernelProtocol.LL:
            yield from _lines(plan, rank, size, is_pinned)
            continue
        if is_pinned:
            yield Transfer(rank, None, _written(plan, rank, size))
        for source, nbytes in _read(plan, rank, size, signature.collective in REDUCING):
            if source != rank:
                yield Transfer(None if is_pinned else source, rank, nbytes)


def _lines(plan: abi.KernelPlan, rank: int, size: int, is_pinned: bool) -> Iterator[Transfer]:
    for target in plans.members(plan.targets, size):
        nbytes = ceil_div(plan.sent[target].bytes, abi.WORD_BYTES) * abi.PACK_BYTES
        if is_pinned:
            yield Transfer(rank, None, nbytes)
        yield Transfer(None if is_pinned else rank, target, nbytes)


def _written(plan: abi.KernelPlan, rank: int, size: int) -> int:
    """What a rank puts in its slots."""
    staged = [
        each for each in plans.members(plan.targets, size) if each != rank or not plan.cell_stride
    ]
    share = [rank] * (plan.hops == 2)
    return sum(plan.sent[each].bytes for each in staged + share)


def _read(plan: abi.KernelPlan, rank: int, size: int, reduces: bool) -> Iterator[tuple[int, int]]:
    """From whose slots a rank reads, and how many bytes."""
    own = (plan.sent if plan.hops == 2 else plan.received)[rank].bytes
    if reduces:
        yield from ((source, own) for source in range(size))
    elif plan.hops == 2:
        yield plan.root, own
    yield from ((each, plan.received[each].bytes) for each in plans.members(plan.sources, size))
