"""Propagates failures between a rank's kernels and its messages, in stream order.

After a failure the stream goes on with undefined data, before the host can tell anybody. A peer
must not take that data for a result, or it might vote to commit it.
"""

import ctypes

from elastic_comm.cuda.device import abi
from elastic_comm.cuda.device.driver import check, cu
from elastic_comm.cuda.intranode import host_copies
from elastic_comm.cuda.intranode.completions import CompletionTracker


class ErrorPropagator:
    def __init__(self, tracker: CompletionTracker, status: abi.Status, scratch: int) -> None:
        self.tracker, self._status = tracker, status
        self._failed = scratch + abi.RankState.failed.offset
        revoked = ctypes.addressof(status) + abi.Status.revoked.offset
        # The copy goes to the word's upper half, where a zero cannot undo a kernel's failure.
        self._import_calls = host_copies.to_device(self._failed + 2, revoked, 2)

    def export_failure(self, word: int, stream: int) -> None:
        """For a send: makes that word in host memory non-zero if an earlier kernel has failed."""
        check(cu.cuMemcpyDtoHAsync(word, self._failed, abi.RankState.failed.size, stream))

    def import_failure(self, stream: int) -> None:
        """For a recv: makes later kernels fail if its wait was released by a revocation."""
        for stream_call in self._import_calls:
            stream_call(stream)

    def fail(self) -> None:
        """Call this before releasing the wait of a recv."""
        self._status.fault = self._status.fault or abi.Fault.REVOKED
        self.tracker.stop()
