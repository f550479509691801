"""The checks that the hosts make around a call, since NCCL itself checks nothing.

Before the call they compare signatures, because ranks that differ would hang in NCCL or mix up
their data. After it they confirm that no rank was aborted, because an aborted kernel passes on
whatever is in its buffers, and its peers' kernels then end as if they had succeeded.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from elastic_comm.backend import group_ids
from elastic_comm.backend.group import Group
from elastic_comm.core import _engine
from elastic_comm.core.arrays import describe
from elastic_comm.core.calls import Collective, Purpose, Reduction, Signature, code_of
from elastic_comm.core.validate import Call

_BARRIER = Signature(Collective.BARRIER)
_UINT64 = code_of(np.dtype(np.uint64))
_COUNTS = Signature(Collective.ALL_TO_ALL, _UINT64, 0, Purpose.CUDA_SETUP, 0, 1)
_EXTREMES = Signature(Collective.ALL_REDUCE, _UINT64, Reduction.MAX, Purpose.CUDA_SETUP, 0, 2)


class Comparison:
    """The hosts' part before one call. It holds the arrays that the engine uses for that."""

    def __init__(self, group: Group, signatures: _engine.Operation, timeout: float) -> None:
        self._executor, self._members, self._timeout = group.executor, group.members, timeout
        self._operations = [signatures]
        self._arrays: list[object] = []
        self._counts: tuple[_engine.Operation, NDArray[np.uint64], Sequence[int]] | None = None

    def add_counts(self, sent: Sequence[int], expected: Sequence[int]) -> None:
        """Each rank tells each how much it sends to it."""
        announced = np.empty(len(expected), np.uint64)
        operation = self._start(_COUNTS, np.array(sent, np.uint64), announced)
        self._counts = operation, announced, expected

    def agree_on(self, number: int | None) -> bool:
        """Whether all ranks have that 64-bit number. One that has none does not wait for them."""
        own = [number or 0, ~(number or 0) % (1 << 64)]
        extremes = np.array(own, np.uint64)
        operation = self._start(_EXTREMES, extremes, extremes)
        if not number:
            self._executor.start()
            return False
        self._executor.finish(operation, _EXTREMES)
        return bool(extremes.tolist() == own)

    def _start(
        self, signature: Signature, x: NDArray[np.uint64], out: NDArray[np.uint64]
    ) -> _engine.Operation:
        self._arrays += x, out
        call = Call(signature, describe(x, "x"), describe(out, "out"))
        self._operations.append(operation := self._executor.submit(call, self._timeout))
        return operation

    def done(self) -> bool:
        return all(operation.done() for operation in self._operations)

    def verify_counts(self) -> bool:
        """Revokes the generation if they have arrived and differ. It never blocks."""
        if self._counts is None or not self._counts[0].done() or self._counts[0].failed:
            return True
        _, announced, expected = self._counts
        differing = np.flatnonzero(announced != np.array(expected, np.uint64))
        if differing.size:
            sender, call_id = self._members[differing[0]], self._operations[0].call_id
            self._executor.generation.revoke(_engine.FaultKind.MISMATCH, sender, call_id)
        return not differing.size

    def succeeds(self) -> bool:
        """Waits until the engine has let go of all arrays."""
        return all(list(map(succeeds, self._operations))) and self.verify_counts()


class Checks:
    """It holds no reference to the group, so that the backend notices when a child is dropped."""

    def __init__(self, group: Group) -> None:
        self._before = group.new_executor(group.id, planned_as=_BARRIER)
        self._after = group.new_executor(group_ids.companion(group.id), planned_as=_BARRIER)

    def compare(self, group: Group, call: Call, timeout: float) -> Comparison:
        """Starts the comparison."""
        signatures = self._before.submit(_without_data(call.signature), timeout)
        comparison = Comparison(group, signatures, timeout)
        if call.signature.collective == Collective.ALL_TO_ALL and call.lengths:
            comparison.add_counts(call.lengths[: group.size], call.lengths[group.size :])
        self._before.start()
        return comparison

    def confirm(self, signature: Signature, timeout: float) -> bool:
        return succeeds(self._after.submit(_without_data(signature), timeout))


def succeeds(operation: _engine.Operation) -> bool:
    while not operation.wait(1.0):
        pass
    return not operation.failed


def _without_data(signature: Signature) -> Call:
    return Call(signature._replace(purpose=Purpose.NCCL), lengths=(0,))
