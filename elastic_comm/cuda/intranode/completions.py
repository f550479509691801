"""Tracks queued calls until they end. It only reads and writes host memory, so it never blocks."""

import functools
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from elastic_comm.backend.group import Group
from elastic_comm.core import _engine
from elastic_comm.cuda.device.abi import DURATIONS_KEPT, RANKS_MAX, Fault, Status
from elastic_comm.cuda.device.context import PENDING_MAX
from elastic_comm.cuda.device.window_abi import AWAITS_SIGNAL

if TYPE_CHECKING:
    from elastic_comm.cuda.intranode.device_group import DeviceGroup
    from elastic_comm.cuda.intranode.launches import PreparedLaunch

CudaOperation = _engine.DeviceCall

_SPIN_SECONDS = 200e-6
_SLEEP_SECONDS_MAX = 1e-3
_CHECK_SECONDS = 0.1
# A kernel may have written the first before the signal came, and been held up with the second.
_SIGHTINGS_NEEDED = 3
_OWN_FAULTS = {
    Fault.REVOKED: "a call ran on the GPU after its generation had ended",
    Fault.STALE_GRAPH: "a CUDA graph of an earlier generation was replayed; capture it again",
    Fault.OVERLAP: "a CUDA graph was replayed while a call was running on another stream",
    Fault.STALE_WINDOW: "a kernel used a window of an earlier generation; make a new one",
    Fault.WINDOW_RANK: "a kernel named rank {rank}, which its window does not have",
    Fault.WINDOW_CHANNEL: "a kernel named channel {rank}, which its window does not have",
    Fault.WINDOW_BOUNDS: "a kernel's put to rank {rank} does not fit the window",
}


class SupportsRelease(Protocol):
    def release(self) -> None: ...


class SupportsCallLog(Protocol):
    def post(self, call_number: int, digest: int) -> int: ...

    def mismatched_rank(self, entry: int) -> int | None: ...

    def abandon(self, first_call_number: int) -> None: ...

    def first_abandoned(self) -> int: ...


class CompletionTracker:
    """Any thread may call it. It holds no lock while it reports to the group, which calls back."""

    def __init__(self, status: Status, check_context: Callable[[], None]) -> None:
        self._status = status
        self._check_context = check_context
        self.calls = _engine.DeviceQueue(status, Status.durations.offset, DURATIONS_KEPT)
        self._lock = threading.RLock()  # It is reentrant, since a signal handler may abort.
        self._semaphores: list[SupportsRelease] = []
        self._call_log: SupportsCallLog | None = None
        self._next_call_number = 1
        self._reported = False
        # How often a kernel has been seen to wait for a rank that has voted, by rank and vote.
        self._sightings: Counter[tuple[int, int]] = Counter()
        self.group: Group | None = None  # The whole group of the current generation.
        # By lane, which is the upper half of a call's number.
        self.device_groups: dict[int, DeviceGroup] = {}

    @property
    def failed(self) -> bool:
        return bool(self._status.fault)

    def begin(self, group: Group) -> None:
        """Forgets the last generation, which must have no pending calls."""
        with self._lock:
            status = self._status
            self.group, self.device_groups, self._semaphores, self._reported = group, {}, [], False
            self._call_log, self._next_call_number, self._sightings = None, 1, Counter()
            status.first_failed = status.fault = status.revoked = 0
            self.calls.follows_internode_calls = not group.shares_memory or group.size > RANKS_MAX

    def use_semaphores(self, semaphores: SupportsRelease, call_log: SupportsCallLog | None) -> None:
        """Only the whole group has a call log."""
        with self._lock:
            self._semaphores.append(semaphores)
            self._call_log = call_log or self._call_log
            if self._status.revoked:
                self.stop()

    def open(self, arrays: object) -> CudaOperation:
        """Creates a call's operation. It first waits while too many calls are pending."""
        calls = self.calls
        while len(calls) >= PENDING_MAX:
            self.wait_until(lambda: self.is_idle() or len(calls) < PENDING_MAX, _CHECK_SECONDS * 2)
        return CudaOperation(self, arrays)

    def release_arrays(self) -> None:
        """Releases the arrays of the calls that have ended."""
        if self._call_log or not self.calls.retire_successes():
            self.poll()

    def add(self, operation: CudaOperation, prepared: "PreparedLaunch", timeout: float) -> None:
        # The lock keeps other threads from finding the call before it has its log entry.
        with self._lock:
            self.calls.enter(operation, prepared.native, timeout)
            if not prepared.device_group.group.is_whole:
                return
            if self._call_log:
                operation.entry = self._call_log.post(operation.call_number, prepared.digest)
            self._next_call_number = operation.call_number + 1

    def revoke(self, generation: int) -> None:
        """A generation that has not begun here needs nothing, since its set-up will fail."""
        with self._lock:
            if self.group is not None and self.group.generation.number == generation:
                self.stop()

    def stop(self) -> None:
        """Ends every wait of the current generation, now and later."""
        with self._lock:
            self._status.revoked = 1
            if self._call_log is not None:
                oldest = next(iter(self._logged()), None)
                self._call_log.abandon(oldest.call_number if oldest else self._next_call_number)
            for semaphores in self._semaphores:
                semaphores.release()

    def _logged(self) -> list[CudaOperation]:
        pending = self.calls.pending() if self._call_log else ()
        return [operation for operation in pending if not operation.call_number >> 32]

    def poll(self) -> None:
        """Reports a failure to the group, and only then lets operations count as done."""
        status = self._status
        if not self.calls and not status.fault:
            return
        with self._lock:
            group, finished, first_failed = self.group, status.finished, status.first_failed
            report = self._find_report(group, finished) if group and not self._reported else None
        if report is not None:
            report()
        with self._lock:
            if report is not None and self.group is group:
                self._reported = True
                self.stop()
            # A call that a peer abandoned stays pending until that peer has said why.
            self.calls.retire(finished, first_failed, self._void_from(), bool(status.revoked))
        if self.calls and group is not None:
            group.generation.native.check_for_departed_peers()

    def tell_of_wait(self) -> None:
        """A peer that has discarded its step may have skipped a child's call, and must hear so."""
        with self._lock:
            oldest = self.calls.oldest()
            if oldest and (lane := oldest.call_number >> 32) and lane in self.device_groups:
                child = self.device_groups[lane].group
                child.generation.native.note_kernel_wait(oldest.call_number, child.members)

    def check_signal_wait(self) -> None:
        """Revokes if a kernel waits for the signal of a rank that has voted against the step.

        A rank votes only once its signals have arrived, so it has skipped that one.
        """
        with self._lock:
            rank, group = self._status.awaited_call - AWAITS_SIGNAL, self.group
            if rank < 0 or group is None or not group.generation.native.has_voted_against(rank):
                return
            self._status.awaited_call = 0  # A kernel that still waits writes it again.
            key = rank, group.generation.native.entered
            self._sightings = Counter({k: n for k, n in self._sightings.items() if k[1] == key[1]})
            self._sightings[key] += 1
            is_skipped = self._sightings[key] == _SIGHTINGS_NEEDED
        if is_skipped:
            group.generation.revoke(_engine.FaultKind.SKIPPED, rank)

    def _void_from(self) -> int:
        return self._call_log.first_abandoned() if self._call_log else 0

    def _find_report(self, group: Group, finished: int) -> Callable[[], None] | None:
        status = self._status
        if fault := status.fault:
            if fault in _OWN_FAULTS:
                detail = _OWN_FAULTS[Fault(fault)].format(rank=status.fault_rank)
                return functools.partial(group.report_failure, detail)
            lane = status.fault_call_number >> 32
            own = group if fault == Fault.WINDOW_TIMEOUT else self.device_groups[lane].group
            report = own.report_mismatch if fault == Fault.MISMATCH else own.report_timeout
            return functools.partial(report, status.fault_call_number, status.fault_rank)
        for operation in self._logged():
            if (
                self._call_log
                and (rank := self._call_log.mismatched_rank(operation.entry)) is not None
            ):
                return functools.partial(group.report_mismatch, operation.call_number, rank)
            if operation.ticket > finished:
                break
        oldest = self.calls.oldest()
        is_open = oldest and (
            oldest.ticket > finished
            or (oldest.is_copy and 0 < self._void_from() <= oldest.call_number)
            or (self.calls.follows_internode_calls and group.generation.native.neighbour_gave_up())
        )
        if oldest and is_open and time.monotonic() > oldest.deadline:
            device_group = self.device_groups[oldest.call_number >> 32]
            culprit = self._culprit(oldest, device_group)
            rank = device_group.group.rank if culprit is None else culprit
            return functools.partial(device_group.group.report_timeout, oldest.call_number, rank)
        return None

    def _culprit(self, operation: CudaOperation, device_group: "DeviceGroup") -> int | None:
        """Returns None if no peer is awaited, which means that this rank's own stream is late."""
        if self._status.awaited_call == operation.serial:
            return int(self._status.awaited_rank)
        return device_group.semaphores.late_rank() if device_group.semaphores else None

    def is_idle(self) -> bool:
        self.poll()
        return not self.calls

    def settle(self, grace_seconds: float) -> bool:
        """Waits for all operations. Past their deadlines they are revoked, and so end soon."""
        pending = self.calls.pending()
        if not pending:
            return True
        deadline = max(operation.deadline for operation in pending)
        return pending[-1].wait(max(deadline - time.monotonic(), 0) + grace_seconds)

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        start = checked = time.monotonic()
        while not condition():
            now = time.monotonic()
            # After a fault in any kernel, including the user's, nothing ever finishes. A long wait
            # may be made of short ones, so the end of each checks too.
            if (is_over := now - start >= seconds) or now - checked > _CHECK_SECONDS:
                self._check_context()
                checked = now
            if is_over:
                return False
            if now - start > _SPIN_SECONDS:
                time.sleep(min((now - start) / 16, _SLEEP_SECONDS_MAX))
        return True
