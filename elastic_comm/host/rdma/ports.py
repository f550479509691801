"""The RDMA ports that a worker has opened and proved, and the making of rails on them."""

import contextlib
import logging
import os
from collections.abc import Iterator

from elastic_comm.config import Config
from elastic_comm.core import _engine
from elastic_comm.hardware.locked_memory import lockable_bytes
from elastic_comm.hardware.nearest import cores_near
from elastic_comm.hardware.rdma_choice import (
    NoRdma,
    RdmaEndpoint,
    choose_endpoints,
    choose_gid,
    choose_standby,
)
from elastic_comm.host.rdma.loopback import create_rail, prove
from elastic_comm.host.rdma.ring_sizes import LOCKABLE_BYTES_MIN

log = logging.getLogger("elastic_comm")


class Ports:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._allowed_cores = os.sched_getaffinity(0)  # Which the engine's threads have inherited.
        self.endpoints: list[RdmaEndpoint] = []  # A standby comes last.
        self.devices: dict[str, _engine.RdmaDevice] = {}
        self.unusable: dict[str, str] = {}  # Why, by the port's name.
        self.near_cores: frozenset[int] = frozenset()  # Empty if none is nearer than the others.

    def open(self, gpu: int | None) -> None:
        """Passes over ports that fail their proof. Raises `NoRdma` if none is left."""
        config = self._config
        chosen = choose_endpoints(config, gpu)
        if "tcp" in config.transports and (limit := lockable_bytes()) < LOCKABLE_BYTES_MIN:
            raise NoRdma(
                f"`ulimit -l` allows only {int(limit) >> 10:,} KiB of locked memory, and RDMA "
                f"needs at least {LOCKABLE_BYTES_MIN >> 20} MiB"
            )
        while [endpoint for endpoint in chosen if not self._works(endpoint)]:
            if not (chosen := choose_endpoints(config, gpu, without=self.unusable)):
                self.devices.clear()
                raise NoRdma(next(iter(self.unusable.values())))
        self.near_cores = cores_near({each.port.device for each in chosen}, self._allowed_cores)
        while standby := choose_standby(config, chosen, without=self.unusable):
            if self._works(standby):
                chosen.append(standby)
                break
        self.endpoints += chosen
        for name in set(self.devices) - {endpoint.port.device for endpoint in chosen}:
            del self.devices[name]
        for cause in self.unusable.values():
            log.warning("%s", cause)

    def _works(self, endpoint: RdmaEndpoint) -> bool:
        port = endpoint.port
        try:
            if port.device not in self.devices:
                relaxed = self._config.ib_relaxed_ordering
                self.devices[port.device] = _engine.RdmaDevice.open(port.device, relaxed)
            prove(self._config, endpoint, self.devices[port.device])
        except OSError as problem:
            self.unusable[port.name] = f"{port.name} cannot be used: {problem.strerror or problem}"
        return port.name not in self.unusable

    def create_rail(
        self,
        link_state: _engine.RdmaLinkState,
        endpoint: RdmaEndpoint,
        rail_id: int,
        is_standby: bool,
    ) -> _engine.Rail:
        """Its ring buffers and queues are first touched here, and so lie on the card's node."""
        if not endpoint.port.is_active_now():
            raise OSError("the port is down")
        # An address that went and came back may have another index.
        if endpoint.port.gid(endpoint.gid.index) != endpoint.gid:
            endpoint.gid = choose_gid(self._config, endpoint.port) or endpoint.gid
        device = self.devices[endpoint.port.device]
        with running_on(self.near_cores):
            return create_rail(link_state, device, endpoint, self._config, rail_id, is_standby)


@contextlib.contextmanager
def running_on(cores: frozenset[int]) -> Iterator[None]:
    """Moves only the calling thread. Unlike mbind, that takes no capability in a container."""
    before = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        os.sched_setaffinity(0, cores & before or before)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, before)
