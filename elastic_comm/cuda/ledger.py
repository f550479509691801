"""Follows queued calls to their end. It only reads and writes host memory, so it never blocks."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from elastic_comm.cuda.abi import Fault, Status
from elastic_comm.cuda.fabric import Fabric

_SPIN_SECONDS = 200e-6
_NAP_SECONDS_MAX = 1e-3
_CHECK_SECONDS = 0.1
_OWN_FAULTS = {
    Fault.REVOKED: "a call ran on the GPU after its generation had ended",
    Fault.STALE_GRAPH: "a CUDA graph of an earlier generation was replayed; capture it again",
    Fault.OVERLAP: "a CUDA graph was replayed while a call was running on another stream",
}


class Gates(Protocol):
    def release(self) -> None: ...

    def laggard(self) -> int | None: ...


class CudaOperation:
    """A queued call. `failed` means something once it is done."""

    __slots__ = ("_ledger", "arrays", "call_number", "deadline", "failed", "serial", "ticket")

    def __init__(
        self, ledger: "Ledger", call_number: int, serial: int, deadline: float, arrays: object
    ) -> None:
        self._ledger = ledger
        self.call_number = call_number
        self.serial = serial
        self.deadline = deadline
        self.arrays = arrays  # Kept alive while the kernels use them, and None afterwards.
        self.ticket: float = float("inf")  # Of its last launch, once all are queued.
        self.failed = False

    def done(self) -> bool:
        if self.arrays is not None:
            self._ledger.poll()
        return self.arrays is None

    def wait(self, seconds: float) -> bool:
        return self._ledger.wait_until(self.done, seconds)


class Ledger:
    """Any thread may call it. The fabric is never called with a lock held, since it calls back."""

    def __init__(self, status: Status, check_context: Callable[[], None]) -> None:
        self._status = status
        self._check_context = check_context
        self._pending: deque[CudaOperation] = deque()
        self._lock = threading.RLock()  # A signal handler may abort.
        self._gates: Gates | None = None
        self._reported = False
        self.fabric: Fabric | None = None

    @property
    def failed(self) -> bool:
        return bool(self._status.fault)

    def begin(self, fabric: Fabric) -> None:
        """Forgets the last generation, of which nothing may be pending."""
        with self._lock:
            status = self._status
            self.fabric, self._gates, self._reported = fabric, None, False
            status.first_failed = status.fault = status.revoked = 0

    def use_gates(self, gates: Gates) -> None:
        with self._lock:
            self._gates = gates
            if self._status.revoked:
                gates.release()

    def add(self, operation: CudaOperation) -> None:
        self._pending.append(operation)

    def revoke(self, generation: int) -> None:
        """One that has not begun here needs nothing: its set-up will fail."""
        with self._lock:
            if self.fabric is not None and self.fabric.number == generation:
                self.stop()

    def stop(self) -> None:
        """Ends every wait of the current generation, now and later."""
        with self._lock:
            self._status.revoked = 1
            if self._gates is not None:
                self._gates.release()

    def poll(self) -> None:
        """Tells the fabric of a failure, and only then lets operations count as done."""
        status = self._status
        if not self._pending and not status.fault:
            return
        with self._lock:
            fabric, finished, first_failed = self.fabric, status.finished, status.first_failed
            report = self._find_report(fabric, finished) if fabric and not self._reported else None
        if report is not None:
            report()
        with self._lock:
            if report is not None and self.fabric is fabric:
                self._reported = True
                self.stop()
            while self._pending and self._pending[0].ticket <= finished:
                operation = self._pending.popleft()
                operation.failed = 0 < first_failed <= operation.ticket
                operation.arrays = None
        if self._pending and fabric is not None:
            fabric.check_for_deserters()

    def _find_report(self, fabric: Fabric, finished: int) -> Callable[[], None] | None:
        status = self._status
        if fault := status.fault:
            if fault in _OWN_FAULTS:
                return functools.partial(fabric.report_failure, _OWN_FAULTS[Fault(fault)])
            report = fabric.report_mismatch if fault == Fault.MISMATCH else fabric.report_timeout
            return functools.partial(report, status.fault_call_number, status.fault_rank)
        oldest = self._pending[0] if self._pending else None
        if oldest and oldest.ticket > finished and time.monotonic() > oldest.deadline:
            culprit = self._culprit(oldest)
            rank = fabric.rank if culprit is None else culprit
            return functools.partial(fabric.report_timeout, oldest.call_number, rank)
        return None

    def _culprit(self, operation: CudaOperation) -> int | None:
        """None where no peer is awaited, so that it is this rank's own stream that is late."""
        if self._status.awaited_call == operation.serial:
            return int(self._status.awaited_rank)
        return self._gates.laggard() if self._gates else None

    def is_idle(self) -> bool:
        self.poll()
        return not self._pending

    def settle(self, grace_seconds: float) -> bool:
        """Waits for all operations. Past their deadlines they are revoked, and so end soon."""
        with self._lock:
            if not self._pending:
                return True
            last, deadline = self._pending[-1], max(op.deadline for op in self._pending)
        return last.wait(max(deadline - time.monotonic(), 0) + grace_seconds)

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        start = checked = time.monotonic()
        while not condition():
            now = time.monotonic()
            if now - start >= seconds:
                return False
            if now - checked > _CHECK_SECONDS:
                # After a fault in any kernel, the user's too, nothing ever finishes.
                self._check_context()
                checked = now
            if now - start > _SPIN_SECONDS:
                time.sleep(min((now - start) / 16, _NAP_SECONDS_MAX))
        return True
