"""Finds out whether a child's call has the same position in the launch order on all its ranks.

A rank's kernels run in one order, but children run concurrently, in orders that may differ between
ranks. A call in which all ranks wait at once is the next on each of them, so it can use a kernel.
"""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from elastic_comm.backend.group import Group
from elastic_comm.core import _engine
from elastic_comm.core.arrays import describe
from elastic_comm.core.calls import Collective, Purpose, Signature, code_of, dtype_of
from elastic_comm.core.validate import Call

_WORD = np.dtype(np.int64)
_GATHERING = Signature(Collective.ALL_GATHER, code_of(_WORD), elements=1, counts_digest=1)
_NO = -1
# Another thread holds the lock for as long as it takes to queue a call, or waits for a peer.
_LOCK_SECONDS = 0.005


class LaunchLock(Protocol):
    """Whoever holds it decides which call is next on the GPU."""

    def acquire(self, *, timeout: float) -> bool: ...

    def release(self) -> None: ...


class LaunchOrder:
    """Votes in a child's own lane. Each vote carries its call's signature, and compares it too."""

    def __init__(self, child: Group) -> None:
        self._executor, self._size = child.new_executor(child.id, _GATHERING), child.size

    def decline(self, call: Call, timeout: float) -> object:
        """Votes no, for a call that cannot wait. Keep the result until that call has ended."""
        return self._cast(call, _NO, timeout)

    @contextlib.contextmanager
    def take(self, call: Call, lock: LaunchLock, timeout: float) -> Iterator[bool]:
        """Yields the same answer on all ranks. If it is true, queue the call inside the block."""
        if not self._agrees(call, 0, timeout):
            yield False
            return
        # The lock is taken only once all ranks are here. Until then, they may be waiting for
        # another thread's call.
        is_held = lock.acquire(timeout=_LOCK_SECONDS)
        try:
            # The whole group's calls do not vote, so all ranks must have made equally many.
            yield self._agrees(
                call, self._executor.generation.native.entered if is_held else _NO, timeout
            )
        finally:
            if is_held:
                lock.release()

    def _agrees(self, call: Call, word: int, timeout: float) -> bool:
        operation, vote = self._cast(call, word, timeout)
        self._executor.finish(operation, call.signature)
        assert vote.output is not None
        return word != _NO and vote.output.source.tolist() == [word] * self._size

    def _cast(self, call: Call, word: int, timeout: float) -> tuple[_engine.Operation, Call]:
        signature = call.signature._replace(purpose=Purpose.LAUNCH_ORDER)
        own, words = np.array([word], _WORD), np.empty(self._size, _WORD)
        lengths = (_WORD.itemsize // dtype_of(signature.dtype).itemsize,) * self._size
        vote = Call(signature, describe(own, "x"), describe(words, "out"), lengths)
        return self._executor.submit(vote, timeout), vote
