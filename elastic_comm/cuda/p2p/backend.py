"""Starts the sends and receives of GPU arrays, in the current generation."""

import contextlib
import functools
import threading
from typing import Any

import numpy as np

from elastic_comm.backend.base import Backend, Request
from elastic_comm.backend.group import Group
from elastic_comm.backend.services import Services
from elastic_comm.backend.work import CallWork
from elastic_comm.cuda.device.context import GRACE_SECONDS, GpuContext, closed_error, view_of
from elastic_comm.cuda.device.driver import DriverError
from elastic_comm.cuda.intranode.backend import IntranodeBackend
from elastic_comm.cuda.p2p.ends import Ends
from elastic_comm.cuda.p2p.error_propagation import ErrorPropagator
from elastic_comm.cuda.p2p.fifo import ScratchCells
from elastic_comm.cuda.p2p.message import Message
from elastic_comm.cuda.p2p.message_queue import MessageQueue
from elastic_comm.cuda.p2p.transfers import Transfer
from elastic_comm.cuda.relays.forwarding import Forwarder
from elastic_comm.cuda.relays.gpu import CudaGpu
from elastic_comm.cuda.relays.memory import Buffers
from elastic_comm.host.rdma.gpudirect import GpuDirect


class P2PBackend(Backend):
    """It uses cells in the kernels' scratch, and shares their failure flag."""

    def __init__(
        self, gpu: GpuContext, kernels: IntranodeBackend, services: Services, direct: GpuDirect
    ) -> None:
        self._new_buffers = functools.partial(Buffers, CudaGpu(gpu.device), direct)
        self._forwarder = Forwarder(services, self._new_buffers)
        self._probed = self._new_buffers()  # It keeps the memory of GPUDirect's probe.
        self._gpu, self._kernels, self._wait_until = gpu, kernels, kernels.tracker.wait_until
        self._errors = ErrorPropagator(
            kernels.tracker, kernels.status, kernels.scratches.own.address
        )
        self._scratch_cells = ScratchCells()
        self._messages: MessageQueue | None = None
        self._stuck: list[MessageQueue] = []  # Closed queues whose copies may still run.
        self._lock = threading.Lock()
        self._is_closed = False
        kernels.on_copy_engine = self._release_cells

    def submit(self, work: CallWork, request: Request) -> Message:
        group, call, gpu = work.group, request.call, self._gpu
        view, stream = view_of(call), gpu.require_uncaptured(call, "waits for its peer")
        self._kernels.catch_up(group.whole)
        transfer = Transfer(group, call, view, stream, request.timeout)
        if not (transfer.is_small or group.is_near(call.peer)):
            with self._lock:
                self._probed.probe()  # Here, since the queue's thread must wait for no stream.
        if request.may_change and not transfer.is_small:
            with gpu.device:
                transfer.send_a_copy(view)
        messages = self._messages_of(group.whole)
        if transfer.is_send:
            messages.stage_small(transfer)
            if transfer.is_inline and view.nbytes:
                transfer.inline[:] = gpu.stage(view).reshape(-1).view(np.uint8)
                self._kernels.tracker.poll()  # The output of a failed kernel must not be sent.
        message = Message(messages, transfer, self._wait_until, gpu.staging)
        # On its own stream, it starts after the caller's queued work and does not block later work.
        messages.start(transfer, on_own_stream=request.in_batch or not request.blocking)
        work.deliver = message.deliver
        return message

    def _messages_of(self, whole: Group) -> MessageQueue:
        with self._lock:
            if self._is_closed:
                raise closed_error(whole)
            if self._messages is None:
                memory = self._kernels.scratches, self._scratch_cells, self._new_buffers
                ends = Ends(self._gpu, *memory, self._errors, whole)
                self._messages = MessageQueue(self._gpu.device, ends, self._errors, whole)
            return self._messages

    def finish(self, work: CallWork) -> Any:
        assert isinstance(work.operation, Message)
        work.operation.finish(work)
        if work.put_back is not None:
            work.wait()
        # The work stays in flight until the next sweep, and must not keep its array that long.
        result, work.result = work.result, None
        return result

    def _release_cells(self, group: Group, timeout: float) -> None:
        """Gives the cells to the copy engine's collectives for the rest of the generation."""
        self._scratch_cells.is_open = False
        if not self._wait_until(
            lambda: self._scratch_cells.is_empty() or group.is_stopped(), timeout
        ):
            group.report_failure("a message was not received in time")

    def leave(self) -> None:
        self._forwarder.leave()

    def poll(self) -> None:
        if messages := self._messages:
            messages.release_if_stopped()

    def revoke(self, generation: int) -> None:
        self.poll()

    def enter(self, whole: Group) -> None:
        self._end(reuses_cells=True)
        self._scratch_cells = ScratchCells()
        self._scratch_cells.is_open = not self._stuck

    def close(self) -> None:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed:
            self._kernels.is_scratch_in_use = True
            # Nothing can be freed in a broken context, and its user has already had an error.
            with contextlib.suppress(DriverError):
                self._end(reuses_cells=False)
                self._probed.close()
                self._kernels.is_scratch_in_use = bool(self._stuck)

    def _end(self, *, reuses_cells: bool) -> None:
        self._forwarder.free_ended()
        if messages := self._messages:
            self._wait_until(messages.is_idle, GRACE_SECONDS)
            self._messages = None
            if not messages.close(reuses_cells=reuses_cells):
                self._stuck.append(messages)
