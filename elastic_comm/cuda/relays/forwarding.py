"""Sends the large messages of neighbours whose own cards cannot reach the receiver's.

That happens where rails are isolated. The FIFO's main cells are then this rank's: on its GPU with
GPUDirect, which the sender writes over NVLink, and else in pinned memory. Only this rank's engine
takes part in a message, and neither its streams nor its Python.
"""

import contextlib
import logging
import mmap
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from elastic_comm.backend.generation import Generation
from elastic_comm.backend.services import Services
from elastic_comm.core import _engine
from elastic_comm.cuda.relays import links
from elastic_comm.cuda.relays.counters import MAIN_CELLS, Counters
from elastic_comm.cuda.relays.fifo import FORWARD, Offer, start_relay, take_cell_bytes
from elastic_comm.cuda.relays.memory import Buffers

logger = logging.getLogger(__name__)

_SLEEP_SECONDS = 1e-3


class _Forwarded(NamedTuple):
    relay: _engine.Relay
    page: _engine.Mapping
    buffers: Buffers

    @property
    def counters(self) -> Counters:
        return Counters.from_address(self.page.address)

    def is_idle(self) -> bool:
        queued, arrived = self.counters.queued, self.counters.arrived
        return self.relay.done() or all(arrived[cell] >= queued[cell] for cell in MAIN_CELLS)


class Forwarder:
    def __init__(self, services: Services, new_buffers: Callable[[], Buffers]) -> None:
        self._services, self._new_buffers = services, new_buffers
        self._forwarded: list[_Forwarded] = []
        self._lock = threading.Lock()
        self._is_leaving = False
        services.serve(FORWARD, self._forward)

    def _forward(self, generation: Generation, peer: int, counters: int) -> list[int]:
        """Returns descriptors of the cells and of the engine's doorbell, or none to decline."""
        try:
            return self._start(generation, peer, counters)
        except (OSError, RuntimeError) as problem:
            logger.warning("cannot forward a neighbour's messages: %s", problem)
            return []

    def _start(self, generation: Generation, peer: int, counters: int) -> list[int]:
        has_rails = links.has_rails(generation, peer)
        with self._lock, contextlib.ExitStack() as on_failure:
            # A link that is yet to be made will most likely have rails.
            if self._is_leaving or (peer in generation.native.linked() and not has_rails):
                return []
            page, buffers = _engine.Mapping(counters, mmap.PAGESIZE), self._new_buffers()
            on_failure.callback(buffers.close)
            cell_bytes = take_cell_bytes(generation, buffers)
            nbytes = len(MAIN_CELLS) * cell_bytes
            if direct := has_rails and buffers.direct(nbytes):
                buffer, registered = direct
                assert buffer.on_gpu is not None
                cells = buffer.on_gpu.share()
            else:
                buffer, cells = buffers.shared(nbytes)
                registered = buffers.register(buffer)
            on_failure.callback(os.close, cells)
            doorbell = os.dup(self._services.engine.doorbell_fd)
            on_failure.callback(os.close, doorbell)
            lane = links.sending_lane(generation, peer)
            is_refused = not direct and buffers.is_refused(registered)
            offer = Offer(generation.rank, lane, cell_bytes, bool(direct), is_refused)
            place = self._services, generation, page, peer, offer.lane
            relay = start_relay(*place, MAIN_CELLS, buffer, registered, is_sender=True)
            self._forwarded.append(forwarded := _Forwarded(relay, page, buffers))
            forwarded.counters.forwarding = offer.packed()
            on_failure.pop_all()
        return [cells, doorbell]

    def leave(self) -> None:
        """Has the senders use cells of their own, and waits for what they have queued here."""
        with self._lock:
            self._is_leaving, forwarded = True, list(self._forwarded)
        for each in forwarded:
            each.counters.forwarding = 0
        _engine.fence()
        deadline = time.monotonic() + self._services.config.timeout
        while not all(each.is_idle() for each in forwarded) and time.monotonic() < deadline:
            time.sleep(_SLEEP_SECONDS)

    def free_ended(self) -> None:
        """A sender's own mapping keeps the cells for as long as its streams need them."""
        with self._lock:
            for each in [each for each in self._forwarded if each.relay.done()]:
                self._forwarded.remove(each)
                each.buffers.close()
