"""One group's calls on one NCCL communicator, from their launch until their outcome is known."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from elastic_comm.backend.executor import SIGNAL_CHECK_SECONDS
from elastic_comm.backend.group import Group
from elastic_comm.core import _engine
from elastic_comm.core.calls import Signature
from elastic_comm.cuda.device.context import PENDING_MAX
from elastic_comm.cuda.device.driver import Device, DriverError, check, cu
from elastic_comm.cuda.intranode.symmetric_memory import Region
from elastic_comm.cuda.nccl.checks import Checks, Comparison
from elastic_comm.cuda.nccl.communicator import NcclCommunicator
from elastic_comm.cuda.nccl.failures import DIAGNOSIS_SECONDS
from elastic_comm.cuda.nccl.library import NcclError

SOME_PEER = -1
_SLEEPING = int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC)


class NcclOperation:
    """A queued call. `failed` is valid once it is done."""

    def __init__(self, call_queue: "CallQueue", signature: Signature, held: object) -> None:
        self.signature, self.held = signature, held
        self.comparison: Comparison | None = None
        self.registered: Sequence[Region] = ()  # Those to which peers write directly.
        self.events: tuple[Any, Any]
        self.deadline = self.timeout = 0.0
        self.call_number = 0
        self.failed = self.overlapped = self.is_confirming = False
        self.ended = threading.Event()
        self._call_queue = call_queue

    def is_with_hosts(self) -> bool:
        """Whether the hosts wait for each other. The engine then enforces the timeout."""
        comparison = self.comparison
        return self.is_confirming or not (comparison is None or comparison.done())

    def done(self) -> bool:
        if not self.ended.is_set():
            self._call_queue.poll()
        return self.ended.is_set()

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self.done() and (left := deadline - time.monotonic()) > 0:
            self.ended.wait(min(left, SIGNAL_CHECK_SECONDS))
        if self._call_queue.broken is not None:
            raise self._call_queue.broken
        if not self.ended.is_set():
            self._call_queue.gpu.check_health()
        return self.ended.is_set()


class CallQueue:
    """Calls are queued one at a time. Any thread may `poll` and `stop`, which never block."""

    def __init__(self, gpu: Device, group: Group) -> None:
        self.gpu, self.generation = gpu, group.generation
        self.checks = Checks(group)
        self.communicator: NcclCommunicator | None = None
        self.broken: DriverError | None = None
        self._pending: deque[NcclOperation] = deque()
        self._launched: deque[NcclOperation] = deque()
        self._events: list[tuple[Any, Any]] = []
        self._last: tuple[int, Any] | None = None  # The last call's stream and end event.
        self._wakeup = threading.Semaphore(0)
        self._watcher: threading.Thread | None = None
        self._is_stopped = False
        self._error: tuple[NcclError, float] | None = None

    def is_stopped(self) -> bool:
        return self._is_stopped or self.generation.native.stopped

    @contextlib.contextmanager
    def queueing(self, operation: NcclOperation, stream: int) -> Iterator[None]:
        """Tracks whatever the block queues on the stream, even if the block raises."""
        while len(self._pending) >= PENDING_MAX and not self.is_stopped():
            with contextlib.suppress(IndexError):
                self._pending[0].wait(SIGNAL_CHECK_SECONDS)
        stream_id = int(check(cu.cuStreamGetId(stream)))
        if self._last is not None and self._last[0] != stream_id:
            check(cu.cuStreamWaitEvent(stream, self._last[1], 0))
        start, end = operation.events = self._events.pop() if self._events else _new_events()
        check(cu.cuEventRecord(start, stream))
        operation.deadline = time.monotonic() + operation.timeout
        self._pending.append(operation)
        try:
            yield
        finally:
            recorded = cu.cuEventRecord(end, stream)
            self._last = stream_id, end
            self._launched.append(operation)
            self._wake_watcher()
        check(recorded)

    def _wake_watcher(self) -> None:
        if self._watcher is None:
            self._watcher = threading.Thread(target=self._watch, name="ec-nccl", daemon=True)
            self._watcher.start()
        self._wakeup.release()

    def _watch(self) -> None:
        with self.gpu.setting_up():
            while self._wakeup.acquire() and self._launched:
                self._follow(self._launched.popleft())
            for events in self._events:
                for event in events:
                    cu.cuEventDestroy(event)

    def _follow(self, operation: NcclOperation) -> None:
        """Waits for a call's outcome.

        Each wait ends when the generation stops, and `poll` stops it at the deadline.
        """
        milliseconds, succeeded = 0.0, False
        try:
            agreed = operation.comparison is not None and operation.comparison.succeeds()
            check(cu.cuEventSynchronize(operation.events[1]))
            milliseconds = check(cu.cuEventElapsedTime(*operation.events))
            if agreed and not self.is_stopped():
                operation.is_confirming = True
                seconds = max(operation.deadline - time.monotonic(), DIAGNOSIS_SECONDS)
                succeeded = self.checks.confirm(operation.signature, seconds)
        except DriverError as problem:
            self.broken = problem
            self.generation.revoke_because(f"failed: {problem}")
        nanoseconds = int(milliseconds * 1e6) * succeeded
        self.generation.native.leave(
            operation.call_number, nanoseconds, not succeeded, operation.overlapped
        )
        self._events.append(operation.events)
        if not succeeded:
            for region in operation.registered:
                region.is_exposed = True
            self.stop()
        operation.failed, operation.held, operation.comparison = not succeeded, None, None
        self._pending.popleft()
        operation.ended.set()

    def poll(self) -> None:
        try:
            oldest = self._pending[0]
        except IndexError:
            return
        if self.is_stopped():
            return self.stop()
        # With counts that differ, its launch may wait for a connection that the peer never makes.
        if comparison := oldest.comparison:
            comparison.verify_counts()
        now = time.monotonic()
        if self._error is None and self.communicator and (error := self.communicator.error()):
            self._error = error, now + DIAGNOSIS_SECONDS
        if self._error is not None and now > self._error[1]:
            self.generation.revoke_because(f"failed: {self._error[0]}")
        elif now > oldest.deadline and not oldest.is_with_hosts():
            self.generation.revoke(_engine.FaultKind.TIMEOUT, SOME_PEER, oldest.call_number)

    def stop(self) -> None:
        """Leaves an idle communicator intact, so that the next generation can reuse it."""
        self._is_stopped = True
        if self._pending and self.communicator is not None:
            self.communicator.abort()

    def settle(self, grace_seconds: float) -> bool:
        """Waits for all calls. Past their deadlines they are aborted, and so end soon."""
        pending = list(self._pending)
        if not pending:
            return True
        deadline = 0 if self.is_stopped() else max(each.deadline for each in pending)
        return pending[-1].wait(max(deadline - time.monotonic(), 0) + grace_seconds)

    def close(self) -> None:
        """The watcher thread ends after the last call. The caller owns the communicator."""
        self.stop()
        self._wakeup.release()


def _new_events() -> tuple[Any, Any]:
    return check(cu.cuEventCreate(0)), check(cu.cuEventCreate(_SLEEPING))
