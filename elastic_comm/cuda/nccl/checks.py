"""The checks that the hosts make around a call, since NCCL itself checks nothing.

Before the call they compare signatures, because ranks that differ would hang in NCCL or mix up
their data. After it they confirm that no rank was aborted, because an aborted kernel passes on
whatever is in its buffers, and its peers' kernels then end as if they had succeeded.
"""

from collections.abc import Sequence

import numpy as np

from elastic_comm.backend import group_ids
from elastic_comm.backend.group import Group
from elastic_comm.core import _engine
from elastic_comm.core.arrays import describe
from elastic_comm.core.calls import Collective, Purpose, Signature, dtype_of
from elastic_comm.core.validate import Call

_BARRIER = Signature(Collective.BARRIER)
_COUNT_BYTES = 5


class Checks:
    """It holds no reference to the group, so that the backend notices when a child is dropped."""

    def __init__(self, group: Group) -> None:
        self._before = group.new_executor(group.id, planned_as=_BARRIER)
        self._after = group.new_executor(group_ids.companion(group.id), planned_as=_BARRIER)

    def compare(
        self, group: Group, call: Call, timeout: float
    ) -> list[tuple[_engine.Operation, Call]]:
        """Starts the comparison. Returns each operation with the arrays that it uses."""
        signature = call.signature._replace(purpose=Purpose.NCCL)
        if signature.collective == Collective.ALL_TO_ALL and call.lengths:
            runner, calls = group.executor, _count_checks(signature, call.lengths)
        else:
            runner, calls = self._before, [Call(signature, lengths=(0,))]
        started = [(runner.submit(each, timeout), each) for each in calls]
        runner.start()
        return started

    def confirm(self, signature: Signature, timeout: float) -> _engine.Operation:
        call = Call(signature._replace(purpose=Purpose.NCCL), lengths=(0,))
        return self._after.submit(call, timeout)


def _count_checks(signature: Signature, lengths: Sequence[int]) -> list[Call]:
    """Makes one call for each byte of the counts, since the engine compares transfer lengths."""
    calls, size, dtype = [], len(lengths) // 2, dtype_of(signature.dtype)
    for shift in range(0, 8 * _COUNT_BYTES, 8):
        digits = tuple(length >> shift & 0xFF for length in lengths)
        sent, received = (np.zeros(sum(part), dtype) for part in (digits[:size], digits[size:]))
        calls.append(Call(signature, describe(sent, "x"), describe(received, "out"), digits))
    return calls
