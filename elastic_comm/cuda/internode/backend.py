"""Queues internode calls, half on the engine's thread and half on the GPU."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from prometheus_client import Counter

from elastic_comm.backend.base import Backend, Request
from elastic_comm.backend.executor import SIGNAL_CHECK_SECONDS
from elastic_comm.backend.group import Group
from elastic_comm.backend.work import CallWork
from elastic_comm.core import _engine
from elastic_comm.core.calls import Collective, Signature
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device import variants
from elastic_comm.cuda.device.context import (
    GRACE_SECONDS,
    PENDING_MAX,
    GpuContext,
    closed_error,
    give_up,
    is_capturing,
    never_freed,
)
from elastic_comm.cuda.device.driver import DriverError, check, cu
from elastic_comm.cuda.internode.buffers import Buffers
from elastic_comm.cuda.internode.group_state import GroupState, agree
from elastic_comm.cuda.internode.launcher import Arrays, Counters, Launcher
from elastic_comm.cuda.intranode.backend import IntranodeBackend
from elastic_comm.host.rdma.gpudirect import GpuDirect

_SLEEP_SECONDS = 1e-4
_STALE_GRAPH = "a CUDA graph of an earlier generation was replayed; capture it again"
_OVERLAP = "a CUDA graph was replayed while a call was running on another stream"


class InternodeOperation:
    """The engine decides the outcome. After a failure the stream may still use the arrays."""

    def __init__(
        self,
        backend: "InternodeBackend",
        native: _engine.ProxyCall | None,
        counters: Counters,
        call: Call,
        timeout: float,
    ) -> None:
        """Without the engine's call it is captured, and counts as done."""
        self._backend, self.native = backend, native
        self.counters, self._ticket = counters, counters.ticket
        self.arrays: object = call if native else None
        self.deadline = time.monotonic() + timeout
        self.is_checked = False  # A kernel behind it halts the GPU if it has failed.

    def run_ahead(self) -> bool:
        if self.is_checked and self.arrays is not None:
            self.arrays = ()
        return self.is_checked

    @property
    def failed(self) -> bool:
        return self.native is not None and self.native.failed

    def done(self) -> bool:
        if self.native and self.native.done() and self.counters.native.left >= self._ticket:
            self.arrays = None
        return self.arrays is None

    def wait(self, seconds: float) -> bool:
        until = time.monotonic() + seconds
        if self.native and self.native.wait(seconds):
            while not self.done() and time.monotonic() < until:
                time.sleep(_SLEEP_SECONDS)
        if not self.done():
            self._backend.poll()
            # After a fault in any kernel, including the user's, nothing ever finishes.
            self._backend.gpu.check_health()
        return self.done()


class InternodeBackend(Backend):
    """All groups of a rank share the buffers, so their calls run in submission order."""

    is_stream_ordered = True

    def __init__(
        self,
        gpu: GpuContext,
        kernels: IntranodeBackend,
        engine: _engine.Engine,
        gpudirect: GpuDirect,
        fallbacks: Counter,
        ranks: int,
    ) -> None:
        """`ranks` is the job's size by now, from which the buffers take theirs."""
        self._context, self.gpu, self._kernels = gpu, gpu.device, kernels
        self._engine, self._fallbacks = engine, fallbacks
        self._load(Signature(Collective.BROADCAST))  # A joiner then keeps nobody waiting for it.
        with self.gpu.setting_up():
            self._buffers, self._launcher = Buffers(self.gpu, gpudirect, ranks), Launcher(self.gpu)
        self._states: weakref.WeakKeyDictionary[Group, GroupState] = weakref.WeakKeyDictionary()
        # The whole group and the counters of the generation that the states belong to.
        self._whole: Group | None = None
        self._counters: Counters | None = None
        self._retired: list[Counters] = []  # Those that a graph may still use.
        self._lock = threading.RLock()
        self._pending: deque[InternodeOperation] = deque()
        self._stream_id: int | None = None
        self._closed = False

    def submit(self, work: CallWork, request: Request) -> InternodeOperation | None:
        with self._kernels.agree_on_order(work, request) as is_next:
            return self._submit(work.group, request) if is_next else None

    def _submit(self, group: Group, request: Request) -> InternodeOperation:
        call, timeout, buffers = request.call, request.timeout, self._buffers
        stream, arrays = self._context.stream_of(call), Arrays(call)
        if self._closed:
            raise closed_error(group)
        function, status = self._load(call.signature), self._kernels.status
        if status.fault:  # No call begins after one, so that of an earlier generation must go.
            self._kernels.catch_up(group.whole)
        halt_check = self._kernels.load(variants.HALT)["check"] if status.halts else None
        with self.gpu:
            is_captured, state = is_capturing(stream), self._state_of(group, call.signature)
            if is_captured:
                state.prepare_for_graphs(group, call.signature)
            prepared, is_direct = state.prepare(call, buffers.direct is not None, is_captured)
            network = (is_direct and buffers.direct) or buffers.pinned
            self._make_room()
            # A child whose ranks have agreed on the launch order already holds the launch lock.
            with self._context.launch_lock, self._lock:
                counters, native = self._counters, None
                if self._closed or counters is None or group.whole is not self._whole:
                    raise closed_error(group)
                halves = prepared.native, network.registered, call.signature
                try:
                    if is_captured:
                        counters.is_captured, ticket = True, 0
                        token = counters.native.submit_at_replays(*halves, stream, timeout)
                    else:
                        self._follow_last_call(counters, stream)
                        # The engine's half first, since a full stream blocks whoever adds to it.
                        native = counters.native.submit(*halves, request.overlaps(stream), timeout)
                        token, ticket = native.token, counters.ticket + 1
                        # The check has a ticket too, since it reads the counters.
                        counters.ticket = ticket + (halt_check is not None)
                    operation = InternodeOperation(self, native, counters, call, timeout)
                    self._pending.append(operation)
                    where = arrays, (network.address, *state.work_areas), counters, function, stream
                    self._launcher.queue(prepared, *where, token, ticket, timeout)
                    if halt_check is not None:
                        counters.queue_halt_check(halt_check, token if native else 0, stream)
                        if native:
                            counters.leave_last_call(stream)
                        operation.is_checked = True
                except BaseException as problem:
                    group.report_failure(f"{call.signature} was only partly queued: {problem!r}")
                    with contextlib.suppress(DriverError):
                        counters.leave_last_call(stream)  # Otherwise no call could follow this one.
                    raise
                return operation

    def _load(self, signature: Signature) -> Any:
        return self._kernels.load(variants.pipeline_for(signature))["run"]

    def _state_of(self, group: Group, signature: Signature) -> GroupState:
        if group.whole is not self._whole:
            self._enter(group.whole)
        if (state := self._states.get(group)) is None:
            with self.gpu.setting_up():
                state = self._states[group] = agree(group, signature, self._buffers)
            if state.no_peer_access and group.services.config.cuda_peer_access:
                self._fallbacks.inc()
                warning = "GPU arrays pass through pinned memory within this host"
                self._context.warn_once(f"{warning}: {state.no_peer_access}")
        return state

    def enter(self, whole: Group) -> None:
        """From here on, replaying an older graph fails this generation."""
        if self._has_graphs() and not self._closed:
            self._enter(whole)

    def _enter(self, whole: Group) -> None:
        """Starts a generation. Older calls are still pending only if a drain gave up on them."""
        with self._lock, self.gpu.setting_up():
            if whole is self._whole:
                return
            # Their copies could still overwrite arrays that this generation has begun to use.
            if not all(operation.done() for operation in self._pending):
                raise give_up(whole)
            if last := self._counters:
                last.native.retire()
                if not self._await_replays(GRACE_SECONDS):
                    raise give_up(whole)
                self._counters = None
                self._retired.append(last) if last.is_captured else last.close()
            for counters in self._retired:
                counters.native.retire()  # Forgets the replays so far.
            self._states.clear()
            self._buffers.keep_only(whole.member_ids)
            kernels = self._kernels
            self._counters = Counters(self._engine, kernels.status, kernels.scratches.own.address)
            self._whole, self._stream_id = whole, None

    def _follow_last_call(self, counters: Counters, stream: int) -> None:
        stream_id = int(check(cu.cuStreamGetId(stream)))
        if stream_id != self._stream_id and counters.native.left < counters.ticket:
            counters.await_last_call(stream)
        self._stream_id = stream_id

    def _make_room(self) -> None:
        self.poll()
        while len(self._pending) >= PENDING_MAX:
            self._pending[0].wait(SIGNAL_CHECK_SECONDS)
            self.poll()

    def poll(self) -> None:
        """Releases the arrays of calls that have ended. Any thread may call it; it never blocks."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            while self._pending and self._pending[0].done():
                self._pending.popleft()
            whole, counters = self._whole, self._counters
            is_stale = any(each.native.turn for each in self._retired)
        finally:
            self._lock.release()
        has_overlapped = counters is not None and counters.native.calls_overlapped
        if whole and (is_stale or has_overlapped) and not whole.is_stopped():
            whole.report_failure(_STALE_GRAPH if is_stale else _OVERLAP)

    def is_busy(self) -> bool:
        counters = self._counters
        return counters is not None and counters.native.left < counters.ticket

    def drain(self, whole: Group) -> None:
        settled = self._settle(lambda operation: operation.deadline + GRACE_SECONDS)
        if not (settled and self._await_replays(whole.services.config.timeout + GRACE_SECONDS)):
            raise give_up(whole)
        self.poll()

    def _settle(self, deadline_of: Callable[[InternodeOperation], float]) -> bool:
        with self._lock:
            pending = list(self._pending)
        deadline = max(map(deadline_of, pending), default=0)
        for operation in pending:
            while not operation.wait(SIGNAL_CHECK_SECONDS):
                if time.monotonic() >= deadline:
                    return False
        return True

    def _has_graphs(self) -> bool:
        return bool(self._retired or (self._counters and self._counters.is_captured))

    def _await_replays(self, seconds: float) -> bool:
        """Waits for all streams, since the host cannot know which ones replay a graph."""
        if self._closed or not self._has_graphs():
            return True
        deadline = time.monotonic() + seconds
        with self.gpu.all_work() as is_done:
            while not (is_done() and self._counters and not self._counters.native.replays_pending):
                if time.monotonic() >= deadline:
                    return False
                self.poll()
                time.sleep(_SLEEP_SECONDS)
        return True

    def close(self) -> None:
        """Call it after the engine has stopped. Memory that a stream may still use is not freed."""
        with self._lock:
            was_closed, self._closed = self._closed, True
        if was_closed:
            return
        never_freed.add(self)
        if self._counters:
            self._counters.native.retire()
        # Nothing can be freed in a broken context, and its user has already had an error.
        with contextlib.suppress(DriverError):
            if self._settle(lambda _: time.monotonic() + GRACE_SECONDS) and not self._has_graphs():
                self._pending.clear()
                self._whole = None
                self._states.clear()
                with self.gpu.setting_up():
                    for each in (self._counters, self._launcher, self._buffers):
                        if each:
                            each.close()
                never_freed.remove(self)
