"""Collectives that use no multiprocessor: asynchronous copies with stream semaphores between them.

A round stages pieces in one half of an area that the peers have mapped, waits for the peers, and
fetches from their areas. There is no kernel to compare the ranks' calls, or to hold back a signal
after a failure. So the hosts check each call afterwards, against the log in the control block.
"""

from typing import Any

from elastic_comm.cuda.device import abi, arrays
from elastic_comm.cuda.intranode.control_block import CALLS_KEPT, ControlBlock
from elastic_comm.cuda.intranode.plans import COPY_SLOT_BYTES, members
from elastic_comm.cuda.intranode.semaphores import StreamSemaphores

AREA_OFFSET = abi.SCRATCH_BYTES + arrays.BOUNCE_BYTES
AREA_BYTES = 2 * COPY_SLOT_BYTES
_HALF = (1 << 32) - 1


def queue_copies(
    device: int,
    parameters: abi.GroupParams,
    semaphores: StreamSemaphores,
    call: abi.KernelCall,
    stream: Any,
) -> None:
    plan, rank = call.plan, parameters.rank
    cell_bytes, stride = plan.staged.cell_packs * abi.PACK_BYTES, plan.cell_stride * abi.PACK_BYTES
    for round_index in range(plan.staged.phases - plan.hops):
        half = AREA_OFFSET + round_index % 2 * COPY_SLOT_BYTES
        for target in members(plan.targets, parameters.size):
            piece = _piece(plan.sent[target], round_index, cell_bytes)
            cell = parameters.own + half + target * stride
            arrays.copy_part(device, call.input, piece, cell, stream, packing=True)
        semaphores.post(stream)
        semaphores.wait(stream)
        for source in members(plan.sources, parameters.size):
            piece = _piece(plan.received[source], round_index, cell_bytes)
            cell = parameters.stagings[source] - abi.STAGING_OFFSET + half + rank * stride
            arrays.copy_part(device, call.output, piece, cell, stream, packing=False)
    # After this barrier no peer reads the area, so this rank may reuse it.
    semaphores.post(stream)
    semaphores.wait(stream)


def _piece(part: abi.Part, round_index: int, cell_bytes: int) -> abi.Part:
    start = min(round_index * cell_bytes, part.bytes)
    return abi.Part(part.offset + start, min(part.bytes - start, cell_bytes))


class CallLog:
    """The calls of each rank, in the control block.

    A rank posts each call before queueing it. If it gives up, it posts the first abandoned call
    before it releases its stream.
    """

    def __init__(self, control_block: ControlBlock, rank: int, size: int) -> None:
        self._calls, self._abandoned = control_block.calls[:size], control_block.abandoned
        self._rank, self._size = rank, size
        self._posted = 0

    def post(self, call_number: int, digest: int) -> int:
        """Returns the call's entry, which holds its position in the order and its digest."""
        self._posted += 1
        entry = (self._posted & _HALF) << 32 | (digest + call_number) & _HALF
        self._calls[self._rank][self._posted % CALLS_KEPT] = entry
        return entry

    def mismatched_rank(self, entry: int) -> int | None:
        """Returns a rank that has posted a different call at that position."""
        for rank, calls in enumerate(self._calls):
            theirs = calls[(entry >> 32) % CALLS_KEPT]
            if theirs != entry and theirs >> 32 == entry >> 32:
                return rank
        return None

    def abandon(self, first_call_number: int) -> None:
        if not self._abandoned[self._rank]:
            self._abandoned[self._rank] = first_call_number

    def first_abandoned(self) -> int:
        """The first call in which some rank's stream may have passed a semaphore early, or 0."""
        return min(filter(None, self._abandoned[: self._size]), default=0)
