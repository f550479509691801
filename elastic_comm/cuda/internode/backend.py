"""Queues internode calls, partly on the engine's thread and partly on the caller's stream."""

import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable

from prometheus_client import Counter

from elastic_comm.backend.base import Backend, Request
from elastic_comm.backend.executor import SIGNAL_CHECK_SECONDS
from elastic_comm.backend.group import Group
from elastic_comm.backend.work import CallWork
from elastic_comm.core import _engine
from elastic_comm.core.calls import Signature
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device import variants
from elastic_comm.cuda.device.context import (
    GRACE_SECONDS,
    PENDING_MAX,
    GpuContext,
    closed_error,
    give_up,
    never_freed,
)
from elastic_comm.cuda.device.driver import DriverError, check, cu
from elastic_comm.cuda.internode.group_state import (
    DomainGroup,
    GroupState,
    Prepared,
    agree,
)
from elastic_comm.cuda.internode.schedules import InternodeSchedule, PlanKey
from elastic_comm.cuda.internode.staging_buffers import Copier, StagingBuffers
from elastic_comm.cuda.internode.stream_ops import AwaitRound, BeginRound, Copy, PostRound
from elastic_comm.cuda.intranode.backend import IntranodeBackend
from elastic_comm.cuda.intranode.device_group import Refusal
from elastic_comm.host.rdma.gpudirect import GpuDirect

_SLEEP_SECONDS = 1e-4
# The engine's deadline must come first. A kernel would blame a neighbour that is only waiting for
# the network.
_KERNEL_GRACE_SECONDS = 1.0


class InternodeOperation:
    """The engine decides the outcome. After a failure the stream may still use the arrays."""

    def __init__(
        self,
        backend: "InternodeBackend",
        native: _engine.ProxyCall,
        last_ticket: int,
        call: Call,
        timeout: float,
    ) -> None:
        self._backend, self.native, self.last_ticket = backend, native, last_ticket
        self.arrays: Call | None = call
        self.deadline = time.monotonic() + timeout

    @property
    def failed(self) -> bool:
        return self.native.failed

    def done(self) -> bool:
        if (
            self.arrays is not None
            and self.native.done()
            and self._backend.has_run(self.last_ticket)
        ):
            self.arrays = None
        return self.arrays is None

    def wait(self, seconds: float) -> bool:
        until = time.monotonic() + seconds
        if self.native.wait(seconds):
            while not self.done() and time.monotonic() < until:
                time.sleep(_SLEEP_SECONDS)
        if not self.done():
            # After a fault in any kernel, including the user's, nothing ever finishes.
            self._backend.gpu.check_health()
        return self.done()


class InternodeBackend(Backend):
    """All groups of a rank share the staging buffers, so their calls run in submission order."""

    is_stream_ordered = True

    def __init__(
        self,
        gpu: GpuContext,
        kernels: IntranodeBackend,
        engine: _engine.Engine,
        gpudirect: GpuDirect,
        fallbacks: Counter,
    ) -> None:
        self._context, self.gpu, self._kernels = gpu, gpu.device, kernels
        self._fallbacks = fallbacks
        with self.gpu.setting_up():
            self._buffers: StagingBuffers | None = StagingBuffers(self.gpu, engine, gpudirect)
        self._states: weakref.WeakKeyDictionary[Group, GroupState] = weakref.WeakKeyDictionary()
        # The whole group of the generation that the states belong to.
        self._whole: Group | None = None
        self._lock = threading.RLock()
        self._pending: deque[InternodeOperation] = deque()
        self._ticket = 0  # The last ticket that was given out.
        self._stream_id: int | None = None
        self._closed = False

    def submit(self, work: CallWork, request: Request) -> InternodeOperation | None:
        with self._kernels.agree_on_order(work, request) as is_next:
            return self._submit(work.group, request) if is_next else None

    def _submit(self, group: Group, request: Request) -> InternodeOperation:
        call, timeout, buffers = request.call, request.timeout, self._buffers
        stream = self._context.require_uncaptured(call, "passes through the host's memory")
        if buffers is None:
            raise closed_error(group)
        with self.gpu:
            copier = Copier(buffers, call.input, call.output, stream)
            state = self._state_of(group, call.signature, buffers)
            if state.domain_group:
                self._kernels.load(variants.variant_for(call.signature))
            prepared = state.prepare(PlanKey.of(call), buffers.is_direct)
            self._make_room()
            # A child whose ranks have agreed on the launch order already holds the launch lock.
            with self._context.launch_lock, self._lock:
                if self._closed:
                    raise closed_error(group)
                self._follow_last_call(buffers, stream)
                try:
                    self._ticket += prepared.schedule.rounds + 1
                    overlapped = request.overlaps(stream)
                    operation = self._begin(buffers, state, prepared, call, timeout, overlapped)
                    self._queue(
                        buffers, state.domain_group, prepared.schedule, call, copier, timeout
                    )
                except BaseException as problem:
                    group.report_failure(f"{call.signature} was only partly queued: {problem!r}")
                    with contextlib.suppress(DriverError):
                        # Otherwise no call could follow this one.
                        buffers.post_round(stream, self._ticket)
                    raise
                return operation

    def _state_of(self, group: Group, signature: Signature, buffers: StagingBuffers) -> GroupState:
        def connect(domain_group: DomainGroup) -> bool:
            outcome = self._kernels.connect(domain_group, signature)
            if isinstance(outcome, Refusal):
                self._fallbacks.inc()
                self._context.warn_once(
                    f"GPU arrays pass through pinned memory within this host: {outcome.reason}"
                )
            return not isinstance(outcome, Refusal)

        if group.whole is not self._whole:
            self._enter(group)
        if group not in self._states:
            self._states[group] = agree(group, signature, buffers.buffer_sizes, connect)
        return self._states[group]

    def _enter(self, group: Group) -> None:
        """Starts a generation. Older calls are still pending only if a drain gave up on them."""
        with self._lock:
            if group.whole is self._whole:
                return
            # Their copies could still overwrite arrays that this generation has begun to use.
            if not all(operation.done() for operation in self._pending):
                raise give_up(group)
            # A domain group refers to the whole group, so the weak entry would never expire.
            self._states.clear()
            self._whole = group.whole

    def _follow_last_call(self, buffers: StagingBuffers, stream: int) -> None:
        stream_id = int(check(cu.cuStreamGetId(stream)))
        if stream_id != self._stream_id and not self.has_run(self._ticket):
            buffers.await_stream(stream, self._ticket)
        self._stream_id = stream_id

    def _begin(
        self,
        buffers: StagingBuffers,
        state: GroupState,
        prepared: Prepared,
        call: Call,
        timeout: float,
        overlapped: bool,
    ) -> InternodeOperation:
        """Submits the engine's part first, since a full stream blocks whoever adds to it."""
        first_ticket = self._ticket - prepared.schedule.rounds
        fault = self._kernels.fault_address if state.domain_group else 0
        native = buffers.native.submit(
            prepared.rounds, call.signature, first_ticket, fault, overlapped, timeout
        )
        operation = InternodeOperation(self, native, self._ticket, call, timeout)
        self._pending.append(operation)
        if state.domain_group:
            state.domain_group.outer_call = native.call_id
        return operation

    def _queue(
        self,
        buffers: StagingBuffers,
        domain_group: DomainGroup | None,
        schedule: InternodeSchedule,
        call: Call,
        copier: Copier,
        timeout: float,
    ) -> None:
        first_ticket = self._ticket - schedule.rounds
        for op in schedule.ops:
            if isinstance(op, Copy):
                copier.copy(op)
            elif isinstance(op, BeginRound):
                copier.begin_round(op.round)
            elif isinstance(op, PostRound):
                buffers.post_round(copier.stream, first_ticket + op.round)
            elif isinstance(op, AwaitRound):
                buffers.await_engine(copier.stream, first_ticket + op.round)
                copier.use_received_round(op.round, schedule.proxy_op.in_place)
            else:
                assert domain_group is not None
                inner = op.as_call(call, domain_group.rank, copier.address)
                self._kernels.queue(domain_group, Request(inner, timeout + _KERNEL_GRACE_SECONDS))

    def has_run(self, ticket: int) -> bool:
        return self._buffers is None or self._buffers.posted_ticket >= ticket

    def _make_room(self) -> None:
        self.poll()
        while len(self._pending) >= PENDING_MAX:
            self._pending[0].wait(SIGNAL_CHECK_SECONDS)
            self.poll()

    def poll(self) -> None:
        """Releases the arrays of calls that have ended. Any thread may call it; it never blocks."""
        if self._lock.acquire(blocking=False):
            try:
                while self._pending and self._pending[0].done():
                    self._pending.popleft()
            finally:
                self._lock.release()

    def drain(self, group: Group) -> None:
        if not self._settle(lambda operation: operation.deadline + GRACE_SECONDS):
            raise give_up(group)

    def _settle(self, deadline_of: Callable[[InternodeOperation], float]) -> bool:
        with self._lock:
            pending = list(self._pending)
        deadline = max(map(deadline_of, pending), default=0)
        for operation in pending:
            while not operation.wait(SIGNAL_CHECK_SECONDS):
                if time.monotonic() >= deadline:
                    return False
        self.poll()
        return True

    def close(self) -> None:
        """Call it after the engine has stopped. Memory that a stream may still use is not freed."""
        with self._lock:
            was_closed, self._closed = self._closed, True
        if was_closed or self._buffers is None:
            return
        never_freed.add(self)
        # Nothing can be freed in a broken context, and its user has already had an error.
        with contextlib.suppress(DriverError):
            if self._settle(lambda _: time.monotonic() + GRACE_SECONDS):
                with self.gpu.setting_up():
                    self._buffers.close()
                self._buffers = self._whole = None
                self._states.clear()
                never_freed.remove(self)
