"""Runs large sends and receives in NCCL, separately from collectives, which may wait for peers."""

import contextlib
import functools
import logging
import threading
from typing import Any

from elastic_comm.backend.base import Backend, Request
from elastic_comm.backend.generation import Generation
from elastic_comm.backend.group import Group
from elastic_comm.backend.work import CallWork
from elastic_comm.core.arrays import View
from elastic_comm.cuda.device.context import GpuContext, never_freed, view_of
from elastic_comm.cuda.device.driver import DriverError, check, cu, is_ready
from elastic_comm.cuda.nccl import staging
from elastic_comm.cuda.nccl.backend import stream_for
from elastic_comm.cuda.nccl.library import Library
from elastic_comm.cuda.nccl.p2p import Bounced, NcclMessage, P2PConnection

logger = logging.getLogger(__name__)


class NcclP2PBackend(Backend):
    def __init__(self, gpu: GpuContext, library: Library) -> None:
        self._gpu, self._library = gpu, library
        self._lock = threading.RLock()
        self._connections: dict[tuple[Generation, int, bool], P2PConnection] = {}
        self._delivering: list[Bounced] = []  # Their events follow the copies.
        self._closed = False

    def submit(self, work: CallWork, request: Request) -> NcclMessage:
        group, call, device = work.group, request.call, self._gpu.device
        with self._lock, device:
            if self._closed:
                raise group.error()
            view, stream = view_of(call), stream_for(self._gpu, call)
            # This may raise, so it comes before any peer waits for the call.
            staging.layout_of(view)
            self._drop_delivered()
            needs_copy = call.input and (request.may_change or not view.contiguous)
            copy = _copy_of(view, stream) if needs_copy else None
            _, peer, is_sending = key = group.generation, group.members[call.peer], not call.output
            if (connection := self._connections.get(key)) is None:
                connection = P2PConnection(
                    self._library, device, group, peer, is_sending=is_sending
                )
                self._connections[key] = connection
            connection.add(message := NcclMessage(group, call, stream, request.timeout, copy))
        if group.is_stopped():
            self.revoke(group.generation.number)
        work.deliver = functools.partial(self._deliver, message, request.blocking)
        return message

    def _deliver(self, message: NcclMessage, is_blocking: bool) -> None:
        """A blocking call is ordered on its stream. Any other has ended only with its copy."""
        bounced, message.bounced = message.bounced, None
        if bounced is None:
            return
        target, buffer, event = bounced
        with self._gpu.device.setting_up():
            stream = message.stream if is_blocking else self._gpu.device.side_stream
            if not is_blocking:  # It does not wait for what the user has queued since.
                check(cu.cuEventSynchronize(event))
            staging.copy(target, buffer.address, stream, packing=False)
            check(cu.cuEventRecord(event, stream))
            if not is_blocking:
                check(cu.cuEventSynchronize(event))
            with self._lock:
                self._delivering.append(bounced)
                self._drop_delivered()

    def _drop_delivered(self) -> None:
        for index, bounced in reversed(list(enumerate(self._delivering))):
            if is_ready(cu.cuEventQuery(bounced.may_begin)):
                cu.cuEventDestroy(self._delivering.pop(index).may_begin)

    def drain(self, whole: Group) -> None:
        if self._delivering:
            with self._lock, self._gpu.device.setting_up():
                self._drop_delivered()

    def finish(self, work: CallWork) -> Any:
        assert isinstance(work.operation, NcclMessage)
        work.operation.finish(work)
        return work.result

    def revoke(self, generation: int) -> None:
        for key, connection in list(self._connections.items()):
            if connection.generation.number == generation:
                self._connections.pop(key, None)
                connection.stop()

    def close(self) -> None:
        """The backend for collectives is closed next, and waits for these aborts too."""
        with self._lock:
            self._closed = True
            for connection in list(self._connections.values()):
                connection.stop()
            with self._gpu.device.setting_up(), contextlib.suppress(DriverError):
                self._drop_delivered()
            if self._delivering:
                never_freed.add(self)


def _copy_of(view: View, stream: int) -> staging.Temporary | None:
    """Copies the view in stream order. A contiguous one does without, if memory is short."""
    try:
        copy = staging.Temporary(view, staging.aligned_bytes(view))
    except MemoryError as problem:
        if not view.contiguous:
            raise
        logger.warning("a send reads its array until it is done, for want of memory: %s", problem)
        return None
    staging.copy(view, copy.address, stream, packing=True)
    return copy
