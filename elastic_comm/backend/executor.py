"""Plans one group's calls on contiguous host memory, and has the engine run them."""

import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from elastic_comm.algorithms.selection import Choice, Topology, choose, point_to_point
from elastic_comm.backend import group_ids
from elastic_comm.backend.generation import Generation
from elastic_comm.backend.services import Services
from elastic_comm.backend.tuned import choice_for
from elastic_comm.config.tuning import Table
from elastic_comm.core import _engine
from elastic_comm.core.arrays import View
from elastic_comm.core.calls import (
    P2P,
    REDUCTIONS,
    Collective,
    Signature,
    dtype_of,
    is_narrow_float,
)
from elastic_comm.core.validate import Call

# How long a wait goes without letting Python run its signal handlers.
SIGNAL_CHECK_SECONDS = 0.02
# No rank knows the largest block of an uneven all_to_all, and all must choose alike.
UNEVEN_BYTES_GUESS = 1 << 20

Span = tuple[int, int]  # An address and a length in bytes.
_NOTHING = (0, 0)

_engine.learn_numpy(np.ndarray, [sys.intern(n) for n in REDUCTIONS])


class Executor:
    """With `planned_as`, every call runs that call's plan, but still carries its own signature.

    So ranks can compare a call that another backend runs.
    """

    def __init__(
        self,
        services: Services,
        generation: Generation,
        group_id: int,
        members: Sequence[int],
        topology: Topology,
        table: Table | None,
        planned_as: Signature | None = None,
    ) -> None:
        self._services, self.generation, self._members = services, generation, members
        self._rank, self._topology = members.index(generation.rank), topology
        self._timeout, self._table, self._planned_as = services.config.timeout, table, planned_as
        self._caller = _engine.Caller(
            services.engine, generation.native, group_id, self._rank, members, self._timeout
        )
        self.fast_call = self._caller.fast_call
        if group_id != group_ids.WHOLE:
            generation.note_child(group_id, members)

    def error(self, operation: object = None, *, may_block: bool = True) -> BaseException:
        return self._services.exit_error() or self.generation.error(operation, may_block=may_block)

    def submit(self, call: Call, timeout: float | None) -> _engine.Operation:
        """It runs once somebody waits, or after `start`. Its arrays must live until it ends."""
        self._learn(call.signature, call.peer)
        spans = _span(call.input), _span(call.output)
        return self._caller.submit(
            call.signature, call.peer, *spans, call.lengths, timeout or self._timeout
        )

    def start(self) -> None:
        """Has the engine's own thread run what was submitted, in any group."""
        self._services.engine.start()

    def senders(self) -> list[int]:
        """The ranks whose next message has arrived, and has no `recv` yet."""
        return self._caller.probe()

    def finish(self, operation: _engine.Operation, description: object) -> None:
        """Waits for an operation, and raises if it failed."""
        try:
            while not operation.wait(SIGNAL_CHECK_SECONDS):
                pass
        except BaseException:
            # A half-done call cannot be taken back, and must let go of its arrays.
            self.generation.revoke_because("was interrupted")
            while not operation.wait(SIGNAL_CHECK_SECONDS):
                pass
            raise
        if operation.failed:
            raise self.error(description)

    def run(self, call: Call, timeout: float | None) -> None:
        spans = _span(call.input), _span(call.output)
        self.run_spans(call.signature, *spans, call.lengths, call.peer, timeout)

    def run_spans(
        self,
        signature: Signature,
        source: Span,
        target: Span,
        lengths: Sequence[int] = (),
        peer: int = 0,
        timeout: float | None = None,
    ) -> None:
        self._learn(signature, peer)
        if not self._caller.run(signature, peer, source, target, lengths, timeout or self._timeout):
            raise self.error(signature)

    def _learn(self, signature: Signature, peer: int) -> None:
        if not self._caller.knows(signature, peer):
            _engine.learn_dtype(dtype_of(signature.dtype).num, signature.dtype)
            choice = self._choose(self._planned_as or signature, peer)
            how = choice.plan, choice.slice_bytes, choice.by_mailbox
            peers = self._caller.learn(signature, peer, *how)
            if not self.generation.is_full_mesh:
                self._services.connect(self.generation, [self._members[rank] for rank in peers])

    def _choose(self, signature: Signature, peer: int) -> Choice:
        collective, dtype = Collective(signature.collective), dtype_of(signature.dtype)
        nbytes = signature.elements * dtype.itemsize
        if collective in P2P:
            return point_to_point(collective is Collective.SEND, peer, nbytes)
        uneven = signature.counts_digest != 0
        return choose(
            collective,
            self._topology,
            self._rank,
            root=signature.root,
            nbytes=UNEVEN_BYTES_GUESS if uneven and collective is Collective.ALL_TO_ALL else nbytes,
            narrow=is_narrow_float(dtype),
            shallow=signature.averages_subnormals,
            forced=self._services.config.algo,
            tuned=choice_for(self._table, signature),
            uneven=uneven,
        )


def span_of(array: NDArray[np.uint8]) -> Span:
    return array.ctypes.data, array.nbytes


def _span(view: View | None) -> Span:
    return _NOTHING if view is None else (view.address, view.nbytes)
