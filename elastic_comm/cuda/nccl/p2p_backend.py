"""Runs large sends and receives in NCCL, separately from collectives, which may wait for peers."""

import threading
from typing import Any

from elastic_comm.backend.base import Backend, Request
from elastic_comm.backend.generation import Generation
from elastic_comm.backend.work import CallWork
from elastic_comm.cuda.device.context import GpuContext, view_of
from elastic_comm.cuda.nccl import staging
from elastic_comm.cuda.nccl.backend import stream_for
from elastic_comm.cuda.nccl.library import Library
from elastic_comm.cuda.nccl.p2p import NcclMessage, P2PConnection


class NcclP2PBackend(Backend):
    def __init__(self, gpu: GpuContext, library: Library) -> None:
        self._gpu, self._library = gpu, library
        self._lock = threading.RLock()
        self._connections: dict[tuple[Generation, int, bool], P2PConnection] = {}
        self._closed = False

    def submit(self, work: CallWork, request: Request) -> NcclMessage:
        group, call, device = work.group, request.call, self._gpu.device
        with self._lock, device:
            if self._closed:
                raise group.error()
            view, stream = view_of(call), stream_for(self._gpu, call)
            # This may raise, so it comes before any peer waits for the call.
            staging.layout_of(view)
            if request.may_change:
                call = call._replace(input=staging.copy_of(view, stream))
            _, peer, is_sending = key = group.generation, group.members[call.peer], not call.output
            if (connection := self._connections.get(key)) is None:
                connection = P2PConnection(
                    self._library, device, group, peer, is_sending=is_sending
                )
                self._connections[key] = connection
            connection.add(message := NcclMessage(group, call, stream, request.timeout))
        if group.is_stopped():
            self.revoke(group.generation.number)
        work.deliver = message.deliver
        return message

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
