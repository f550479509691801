"""Sends large messages through NCCL, such that sends and receives never block each other.

NCCL runs a communicator's calls in order, and a call waits on the host until it is connected. So
each direction between two ranks is a connection with its own communicator, stream and thread. A
message's header goes through the engine, which pairs and checks it. Its kernels start only once
both ends are ready, so no kernel waits for a user. If the receiver's stream has not reached the
call by then, the data arrives in a bounce buffer, since that stream may be waiting for a collective
that the sender makes only afterwards.
"""

import struct
import threading
import time
from typing import Any, NamedTuple

import numpy as np

from elastic_comm.backend import group_ids
from elastic_comm.backend.executor import SIGNAL_CHECK_SECONDS, Span
from elastic_comm.backend.group import Group
from elastic_comm.backend.work import CallWork
from elastic_comm.core import _engine, validate
from elastic_comm.core.arrays import View
from elastic_comm.core.calls import Purpose
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device.context import view_of
from elastic_comm.cuda.device.driver import Device, check, cu, is_ready
from elastic_comm.cuda.nccl import plans, staging
from elastic_comm.cuda.nccl.communicator import ABORT_SECONDS, Aborted, NcclCommunicator, wait_until
from elastic_comm.cuda.nccl.failures import fail_generation
from elastic_comm.cuda.nccl.library import ID_BYTES, Library

# The next message's group, and the communicator's unique id.
_NOTICE = struct.Struct(f"<Q{ID_BYTES}s")
_SENDER, _RECEIVER = 0, 1
_POLL_SECONDS = 1e-3
# The engine needs no timeout here, since each message has its own deadline.
_NO_TIMEOUT = 1e6


class Bounced(NamedTuple):
    """A message that has arrived, and has yet to be copied to its array."""

    target: View
    buffer: staging.Temporary
    may_begin: Any  # The event of the call on its stream.


class NcclMessage:
    """NCCL never runs it on the caller's stream. It uses `copy`, if any, instead of the array."""

    def __init__(
        self, group: Group, call: Call, stream: int, timeout: float, copy: staging.Temporary | None
    ) -> None:
        self.group_id, self.call, self.deadline = group.id, call, time.monotonic() + timeout
        self.stream, self.copy = stream, copy
        self.may_begin = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        check(cu.cuEventRecord(self.may_begin, stream))
        self.header = group.executor.submit(
            call._replace(input=None, output=None, lengths=(0,)), timeout
        )
        self.bounced: Bounced | None = None
        self._ended, self._failed = threading.Event(), False

    @property
    def failed(self) -> bool:
        return self._failed

    def done(self) -> bool:
        return self._ended.is_set() and self.header.done()

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        # This waits in the engine first, so that a late peer counts as waiting and not as compute.
        is_paired = self.header.done() or self.header.wait(seconds)
        return is_paired and self._ended.wait(max(deadline - time.monotonic(), 0))

    def buffer(self) -> Span:
        """What NCCL reads or writes, if the transfer starts now."""
        view = view_of(self.call)
        if self.call.output and not (view.contiguous and is_ready(cu.cuEventQuery(self.may_begin))):
            self.copy = staging.Temporary.for_any_stream(view, staging.aligned_bytes(view))
        return self.copy.address if self.copy else view.address, view.nbytes

    def finish(self, work: CallWork) -> None:
        try:
            work.wait()
        except BaseException:
            # A half-done call cannot be cancelled, and must release its arrays.
            if not self.done():
                work.group.generation.revoke_because("was interrupted")
                self.wait(2 * ABORT_SECONDS)
            raise

    def is_due(self) -> bool:
        is_paired = self.header.done() and not self.header.failed
        is_send = self.call.input is not None
        return is_paired and (not is_send or is_ready(cu.cuEventQuery(self.may_begin)))

    def end(self, *, failed: bool) -> None:
        if self.call.output and self.copy and not failed:
            self.bounced = Bounced(self.call.output, self.copy, self.may_begin)
        else:
            cu.cuEventDestroy(self.may_begin)
        self._failed, self.call, self.copy = failed, Call(self.call.signature), None
        self._ended.set()


class P2PConnection:
    """It serves all groups of a generation. The sender says which group's message comes next."""

    def __init__(
        self, library: Library, gpu: Device, group: Group, peer: int, *, is_sending: bool
    ) -> None:
        self.generation = generation = group.generation
        self._gpu, self._peer, self._is_sending = gpu, peer, is_sending
        self._hosts = group.whole.child(
            group_ids.companion(group_ids.WHOLE), range(generation.size)
        )
        self._communicator, self._is_connected = NcclCommunicator(library, gpu.setting_up), False
        self._pending: list[NcclMessage] = []
        self._wakeup = threading.Condition()
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name="ec-nccl-p2p", daemon=True)
        self._thread.start()

    def add(self, message: NcclMessage) -> None:
        with self._wakeup:
            if self._is_stopped:
                return message.end(failed=True)
            self._pending.append(message)
            self._wakeup.notify()

    def stop(self) -> None:
        """Any thread may call it; it never blocks."""
        with self._wakeup:
            self._is_stopped = True
            self._wakeup.notify()
        self._communicator.abort()

    def _run(self) -> None:
        with self._gpu.setting_up():
            stream = None
            try:
                stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
                while self._await_messages():
                    message = self._announce() if self._is_sending else self._await_announcement()
                    self._transfer(message, int(stream))
                    self._pending.remove(message)
                    message.end(failed=False)
            except Exception as problem:
                fail_generation(self.generation, problem)
            self.stop()
            self._communicator.await_pending_launch()
            if stream is not None:
                cu.cuStreamSynchronize(stream)  # The abort ends whatever is on it.
                cu.cuStreamDestroy(stream)
            while self._pending:
                self._pending.pop(0).end(failed=True)

    def _await_messages(self) -> bool:
        with self._wakeup:
            self._wakeup.wait_for(lambda: self._pending or self._is_stopped)
        return not self._is_stopped

    def _check_abort(self) -> None:
        now = time.monotonic()
        for message in self._pending[:]:
            if message.header.done() and now > message.deadline:
                self.generation.revoke(
                    _engine.FaultKind.TIMEOUT, self._peer, message.header.call_id
                )
        if self._is_stopped or self.generation.native.stopped:
            raise Aborted

    def _announce(self) -> NcclMessage:
        def find() -> NcclMessage | None:
            firsts = {each.group_id: each for each in reversed(self._pending[:])}
            return next((each for each in reversed(firsts.values()) if each.is_due()), None)

        while not (message := find()):
            self._check_abort()
            if (header := self._pending[0].header).done() or header.wait(_POLL_SECONDS):
                time.sleep(_POLL_SECONDS / 10)
        unique = b"" if self._is_connected else self._communicator.new_id(None, self._check_abort)
        notice = np.frombuffer(_NOTICE.pack(message.group_id, unique), np.uint8)
        self._exchange(validate.send(self._hosts.place, notice, self._peer))
        self._connect(unique, _SENDER)
        return message

    def _await_announcement(self) -> NcclMessage:
        notice = np.empty(_NOTICE.size, np.uint8)
        self._exchange(validate.recv(self._hosts.place, notice, self._peer))
        group_id, unique = _NOTICE.unpack(notice.data)
        self._connect(unique, _RECEIVER)
        # A message's header may be paired before the message is on the list.
        wait_until(lambda: self._first_of(group_id), self._check_abort)
        message = self._first_of(group_id)
        assert message is not None
        wait_until(message.is_due, self._check_abort)
        return message

    def _first_of(self, group_id: int) -> NcclMessage | None:
        return next((each for each in self._pending[:] if each.group_id == group_id), None)

    def _connect(self, unique: bytes, rank: int) -> None:
        if not self._is_connected:
            self._communicator.init(unique, rank, 2, self._check_abort)
            self._is_connected = True

    def _transfer(self, message: NcclMessage, stream: int) -> None:
        name, peer = ("Send", _RECEIVER) if self._is_sending else ("Recv", _SENDER)
        # The engine treats a message of this size as a rendezvous, so each end hears from the
        # other.
        handshake = Call(message.call.signature, lengths=(0,), peer=self._peer)

        def has_ended() -> bool:
            if error := self._communicator.error():
                raise error
            return is_ready(cu.cuStreamQuery(stream))

        operation = plans.message(name, *message.buffer(), peer)
        self._exchange(handshake)
        self._communicator.launch([operation], stream, self._check_abort)
        wait_until(has_ended, self._check_abort)
        self._check_abort()
        self._exchange(handshake)  # Neither end was aborted, so the received data is valid.

    def _exchange(self, call: Call) -> None:
        call = call._replace(signature=call.signature._replace(purpose=Purpose.NCCL))
        operation = self._hosts.executor.submit(call, _NO_TIMEOUT)
        while not operation.wait(SIGNAL_CHECK_SECONDS):
            self._check_abort()
        if operation.failed:
            raise Aborted
