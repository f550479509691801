"""Starts the sends and receives of GPU arrays, in whichever generation is the current one."""

import threading
from collections.abc import Callable

import numpy as np

from elastic_comm.backend.group import Group
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device import arrays
from elastic_comm.cuda.device.driver import Device, check, cu
from elastic_comm.cuda.device.fabric import Fabric
from elastic_comm.cuda.device.staging import Staging, require_on
from elastic_comm.cuda.intranode.device_group import Scratches
from elastic_comm.cuda.p2p.error_propagation import Taint
from elastic_comm.cuda.p2p.fifo import Outbox
from elastic_comm.cuda.p2p.message import Message
from elastic_comm.cuda.p2p.message_queue import GRACE_SECONDS, Messages
from elastic_comm.cuda.p2p.transfers import Transfer


class Post:
    def __init__(
        self,
        device: Device,
        scratches: Scratches,
        staging: Staging,
        taint: Taint,
        tell_once: Callable[[str], None],
    ) -> None:
        self._device, self._scratches, self._staging = device, scratches, staging
        self._taint, self._wait_until, self._tell_once = taint, taint.ledger.wait_until, tell_once
        self._outbox = Outbox()
        self._messages: Messages | None = None
        self._stuck: list[Messages] = []  # Whose copies may yet run.
        self._lock = threading.Lock()
        self._is_closed = False

    def start(
        self,
        fabric: Fabric,
        group: Group,
        call: Call,
        timeout: float,
        *,
        beside: bool,
        may_change: bool,
    ) -> Message | None:
        """None, at both ends alike, means that it has to go through the host.

        With `beside`, it begins after the current stream's work, and does not hold up what follows.
        With `may_change`, that may overwrite the array of a send.
        """
        view = call.input or call.output
        assert view is not None
        require_on(self._device.ordinal, view)
        with self._device:
            stream = arrays.current_stream(view)
            if check(cu.cuStreamIsCapturing(stream)):
                raise ValueError(f"{call.signature} waits for its peer, so no graph can capture it")
        if group.topology.domains[call.peer] != group.topology.domains[group.rank]:
            self._tell_once("a message's two ranks do not share memory")
            return None
        transfer = Transfer(group, call, view, stream, timeout)
        if may_change and transfer.is_send and not transfer.is_small:
            with self._device:
                transfer.send_a_copy(view)
        with self._lock:
            if self._is_closed:
                raise fabric.error() or RuntimeError("the communicator is closed")
            messages = self._messages = self._messages or Messages(
                self._device,
                self._scratches,
                self._outbox,
                self._taint,
                fabric,
                group.generation,
                self._tell_once,
            )
        if transfer.is_send:
            messages.stage_small(transfer)
            if transfer.is_inline and view.nbytes:
                transfer.inline[:] = self._staging.stage(view).reshape(-1).view(np.uint8)
                self._taint.ledger.poll()  # If a kernel ahead of it has failed, it must not leave.
        message = Message(messages, transfer, self._wait_until, self._staging)
        messages.start(transfer, beside=beside)
        return message

    def vacate(self, fabric: Fabric, timeout: float) -> None:
        """For the rest of the generation, the copy engine's collectives have the cells."""
        self._outbox.is_open = False
        if not self._wait_until(lambda: self._outbox.is_empty() or fabric.is_stopped(), timeout):
            fabric.report_failure("a message was not received in time")

    def release_if_stopped(self) -> None:
        """Any thread; never blocks."""
        if messages := self._messages:
            messages.release_if_stopped()

    def end_generation(self) -> None:
        self._end(reuses_cells=True)
        self._outbox = Outbox()
        self._outbox.is_open = not self._stuck

    def close(self) -> bool:
        """Whether the scratch may be freed."""
        with self._lock:
            self._is_closed = True
        self._end(reuses_cells=False)
        return not self._stuck

    def _end(self, *, reuses_cells: bool) -> None:
        if messages := self._messages:
            self._wait_until(messages.is_idle, GRACE_SECONDS)
            self._messages = None
            if not messages.close(reuses_cells=reuses_cells):
                self._stuck.append(messages)
