"""Follows queued calls to their end. It only reads and writes host memory, so it never blocks."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from elastic_comm.cuda.abi import DURATIONS_KEPT, Fault, Status
from elastic_comm.cuda.fabric import Fabric

PENDING_MAX = 1024
_UNQUEUED = 1 << 64
_SPIN_SECONDS = 200e-6
_NAP_SECONDS_MAX = 1e-3
_CHECK_SECONDS = 0.1
_OWN_FAULTS = {
    Fault.REVOKED: "a call ran on the GPU after its generation had ended",
    Fault.STALE_GRAPH: "a CUDA graph of an earlier generation was replayed; capture it again",
    Fault.OVERLAP: "a CUDA graph was replayed while a call was running on another stream",
    Fault.STALE_WINDOW: "a kernel used a window of an earlier generation; make a new one",
}


class Gates(Protocol):
    def release(self) -> None: ...

    def laggard(self) -> int | None: ...


class Audit(Protocol):
    def post(self, call_number: int, digest: int) -> int: ...

    def dissenter(self, entry: int) -> int | None: ...

    def abandon(self, first_call_number: int) -> None: ...

    def is_abandoned(self, call_number: int) -> bool: ...


class CudaOperation:
    """A queued call. `failed` means something once it is done."""

    __slots__ = (
        *("_ledger", "arrays", "call_number", "deadline", "entry", "failed", "is_copy"),
        *("overlapped", "serial", "ticket"),
    )
    call_number: int
    serial: int
    deadline: float
    entry: int  # In the audit, if there is one.
    is_copy: bool

    def __init__(self, ledger: "Ledger", arrays: object) -> None:
        self._ledger = ledger
        self.arrays = arrays  # Kept alive while the kernels use them, and None afterwards.
        self.ticket = _UNQUEUED  # Of its last launch, once all are queued.
        self.failed = self.overlapped = False

    def done(self) -> bool:
        if self.arrays is not None:
            self._ledger.poll()
        return self.arrays is None

    def wait(self, seconds: float) -> bool:
        return self._ledger.wait_until(self.done, seconds)


class Ledger:
    """Any thread may call it. No report goes to the fabric with a lock held, as it calls back."""

    def __init__(self, status: Status, check_context: Callable[[], None]) -> None:
        self._status = status
        self._check_context = check_context
        self._pending: deque[CudaOperation] = deque()
        self._lock = threading.RLock()  # A signal handler may abort.
        self._gates: Gates | None = None
        self._audit: Audit | None = None
        self._next_call_number = 1
        self._retired = 0  # The last such ticket.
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
            self._audit, self._next_call_number = None, 1
            status.first_failed = status.fault = status.revoked = 0

    def use_gates(self, gates: Gates, audit: Audit | None) -> None:
        with self._lock:
            self._gates, self._audit = gates, audit
            if self._status.revoked:
                self.stop()

    def open(self, arrays: object) -> CudaOperation:
        """Makes room for a call, and lets go of the arrays of those that have ended."""
        pending, status = self._pending, self._status
        if self._audit or status.fault:
            self.poll()
        elif pending and status.finished > self._retired:
            with self._lock:
                finished = status.finished
                # A failure is told before the ticket, and is left to poll().
                if not status.fault:
                    self._retire(finished, 0)
        while len(pending) >= PENDING_MAX:
            self.wait_until(
                lambda: self.is_idle() or len(pending) < PENDING_MAX, _CHECK_SECONDS * 2
            )
        return CudaOperation(self, arrays)

    def add(self, operation: CudaOperation, digest: int, is_copy: bool) -> None:
        operation.is_copy = is_copy
        if self._audit:
            operation.entry = self._audit.post(operation.call_number, digest)
        self._pending.append(operation)
        self._next_call_number = operation.call_number + 1

    def revoke(self, generation: int) -> None:
        """One that has not begun here needs nothing: its set-up will fail."""
        with self._lock:
            if self.fabric is not None and self.fabric.number == generation:
                self.stop()

    def stop(self) -> None:
        """Ends every wait of the current generation, now and later."""
        with self._lock:
            self._status.revoked = 1
            if self._audit is not None:
                # Read first: a call that is added meanwhile must count too.
                upcoming = self._next_call_number
                self._audit.abandon(self._pending[0].call_number if self._pending else upcoming)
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
            self._retire(finished, first_failed)
        if self._pending and fabric is not None:
            fabric.check_for_deserters()

    def _retire(self, finished: int, first_failed: int) -> None:
        pending, status = self._pending, self._status
        while pending and (ticket := pending[0].ticket) <= finished:
            operation = pending[0]
            is_void = operation.is_copy and self._is_void(operation)
            if is_void and not status.revoked:
                return  # The peer that gave up is about to say why.
            pending.popleft()
            operation.failed = failed = is_void or 0 < first_failed <= ticket
            # Calls that shared a launch leave its time to the last of them.
            is_timed = not (operation.is_copy or (pending and pending[0].ticket == ticket))
            nanoseconds = status.durations[ticket % DURATIONS_KEPT] if is_timed else 0
            if status.finished - ticket >= DURATIONS_KEPT - 1 or failed:
                nanoseconds = 0
            assert self.fabric is not None
            self.fabric.note_ended(operation.call_number, nanoseconds, failed, operation.overlapped)
            operation.arrays, self._retired = None, ticket

    def _is_void(self, operation: CudaOperation) -> bool:
        return self._audit is not None and self._audit.is_abandoned(operation.call_number)

    def _find_report(self, fabric: Fabric, finished: int) -> Callable[[], None] | None:
        status = self._status
        if fault := status.fault:
            if fault in _OWN_FAULTS:
                return functools.partial(fabric.report_failure, _OWN_FAULTS[Fault(fault)])
            report = fabric.report_mismatch if fault == Fault.MISMATCH else fabric.report_timeout
            return functools.partial(report, status.fault_call_number, status.fault_rank)
        # A copy, since the caller's thread appends without the lock.
        for operation in list(self._pending) if self._audit else ():
            if self._audit and (rank := self._audit.dissenter(operation.entry)) is not None:
                return functools.partial(fabric.report_mismatch, operation.call_number, rank)
            if operation.ticket > finished:
                break
        oldest = self._pending[0] if self._pending else None
        is_open = oldest and (
            oldest.ticket > finished or (oldest.is_copy and self._is_void(oldest))
        )
        if oldest and is_open and time.monotonic() > oldest.deadline:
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
