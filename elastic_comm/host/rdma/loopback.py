"""Tests a port with writes over a connection to itself.

That a device opens proves little: EFA has no reliable connections, a partition or a GID may not
exist, and an IOMMU may drop the writes.
"""

import os
import time
from collections.abc import Callable

from elastic_comm.config import Config
from elastic_comm.core import _engine
from elastic_comm.hardware.rdma_choice import RdmaEndpoint
from elastic_comm.hardware.rdma_ports import INFINIBAND
from elastic_comm.host.rdma.ring_sizes import RING_BYTES_MIN

PROOF_POLL_SECONDS = 0.001
TRIAL_SECONDS = 3.0


def create_rail(
    link_state: _engine.RdmaLinkState,
    device: _engine.RdmaDevice,
    endpoint: RdmaEndpoint,
    config: Config,
    rail_id: int,
    is_standby: bool = False,
) -> _engine.Rail:
    where = rail_id, endpoint.port.number, endpoint.gid.index
    settings = config.ib_service_level, config.ib_traffic_class, config.ib_timeout
    return link_state.create_rail(device, *where, *settings, config.ib_pkey_index, is_standby)


def prove(config: Config, endpoint: RdmaEndpoint, device: _engine.RdmaDevice) -> None:
    """Raises `OSError` unless a write from the host's memory arrives."""
    if config.ib_pkey_index and not endpoint.port.has_partition(config.ib_pkey_index):
        raise OSError(f"it has no partition key at index {config.ib_pkey_index}")
    loopback = Loopback(config, endpoint, device)
    loopback.try_out(loopback.sender.begin_proof)


class Loopback:
    def __init__(self, config: Config, endpoint: RdmaEndpoint, device: _engine.RdmaDevice) -> None:
        self._port = endpoint.port.name
        self.link_state = _engine.RdmaLinkState(RING_BYTES_MIN)
        self.nbytes = len(self.link_state.last_proof)  # Of each write.
        self.sender, self._receiver = (
            create_rail(self.link_state, device, endpoint, config, end) for end in (0, 1)
        )
        route = list(endpoint.address.gid.to_bytes(16)), endpoint.address.link_layer == INFINIBAND
        self.sender.connect(self._receiver.endpoint, *route)
        self._receiver.connect(self.sender.endpoint, *route)

    def try_out(self, begin: Callable[[], None]) -> bytes:
        """Returns the random bytes that the write which `begin` starts has carried."""
        self.link_state.set_next_proof(pattern := os.urandom(self.nbytes))
        begin()
        deadline = time.monotonic() + TRIAL_SECONDS
        while not (ended := self.sender.proof_has_ended()) and time.monotonic() < deadline:
            time.sleep(PROOF_POLL_SECONDS)
        if self.sender.failure or not ended:
            cause = self.sender.failure or "no answer"
            raise OSError(f"a trial write on {self._port} failed ({cause})")
        # The sender's completion may come a moment before the processor sees the bytes.
        while self.link_state.last_proof != pattern:
            if time.monotonic() >= deadline:
                raise OSError(f"a trial write on {self._port} brought other bytes")
            time.sleep(PROOF_POLL_SECONDS)
        return pattern
