"""Makes a rank's ends of FIFOs, each at its first message."""

from collections.abc import Callable
from typing import Any

from elastic_comm.backend.group import Group
from elastic_comm.cuda.device.context import GpuContext
from elastic_comm.cuda.device.driver import DriverError
from elastic_comm.cuda.intranode.device_group import Scratches, Unavailable
from elastic_comm.cuda.p2p.error_propagation import ErrorPropagator
from elastic_comm.cuda.p2p.fifo import (
    FifoReceiver,
    FifoSender,
    LocalReceiver,
    LocalSender,
    Mapped,
    ScratchCells,
)
from elastic_comm.cuda.p2p.remote_fifo import RemoteReceiver, RemoteSender
from elastic_comm.cuda.relays.fifo import ReceivingRelays, SendingRelays
from elastic_comm.cuda.relays.memory import Buffers


class Ends:
    """Those of one generation, whose whole group `group` is. The device's context is current."""

    def __init__(
        self,
        gpu: GpuContext,
        scratches: Scratches,
        scratch_cells: ScratchCells,
        new_buffers: Callable[[], Buffers],
        errors: ErrorPropagator,
        group: Group,
    ) -> None:
        self._gpu, self._scratches, self._scratch_cells = gpu, scratches, scratch_cells
        self._new_buffers, self._errors, self._group = new_buffers, errors, group
        self.senders: dict[int, FifoSender] = {}  # By peer.
        self._receivers: dict[int, FifoReceiver] = {}

    def sender(self, peer: int) -> FifoSender:
        if peer not in self.senders:
            if self._group.is_near(peer):
                self.senders[peer] = self._local_sender(peer)
            else:
                relays = SendingRelays(self._group, peer, self._new_buffers())
                self.senders[peer] = RemoteSender(self._gpu.device, self._errors, relays)
        return self.senders[peer]

    def _local_sender(self, peer: int) -> LocalSender:
        group, scratch = self._group, self._scratches.own
        sender = LocalSender(self._gpu.device, self._errors, scratch, self._scratch_cells)
        name = _fifo_name(group, peer)
        self._scratches.offer(group)
        group.services.offer(name, sender.descriptor)
        sender.cleanup.callback(group.services.withdraw, name)
        return sender

    def receiver(self, peer: int, lane: int, *, is_large: bool) -> FifoReceiver | None:
        """None if the sender has gone."""
        group, device = self._group, self._gpu.device
        if peer not in self._receivers and not group.is_near(peer):
            relays = ReceivingRelays(group, peer, self._new_buffers(), lane)
            self._receivers[peer] = RemoteReceiver(device, self._errors, relays)
        elif peer not in self._receivers:
            name = _fifo_name(group, group.rank)
            if (descriptor := self._fetch(lambda: group.try_fetch(peer, name))) is None:
                return None
            self._receivers[peer] = LocalReceiver(device, self._errors, descriptor)
        end = self._receivers[peer]
        if is_large and isinstance(end, LocalReceiver) and end.counters.mapped == Mapped.FIFO:
            gpu, nbytes = bytes(end.counters.gpu), end.counters.scratch_bytes
            try:
                scratch = self._fetch(lambda: self._scratches.map(group, peer, gpu, nbytes))
            except (Unavailable, DriverError) as why:
                self._gpu.warn_through_host(f"rank {group.rank} cannot read device memory: {why}")
                scratch = None
            end.use_scratch(scratch)
        return end

    def _fetch(self, fetch: Callable[[], Any]) -> Any:
        """Returns None if the generation stops meanwhile. Each caller notices that by itself."""
        try:
            return fetch()
        except Exception:
            if self._group.is_stopped():
                return None
            raise

    def close(self) -> None:
        """No message may be under way."""
        for end in (*self.senders.values(), *self._receivers.values()):
            end.cleanup.close()


def _fifo_name(group: Group, receiver: int) -> str:
    return f"cuda-pipe-{group.generation.number}-{receiver}"
