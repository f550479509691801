"""The one place that makes backends. Each function below makes one, and stands for it in rules.

GPU backends are imported only when they are needed, since they take CuPy.
"""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from prometheus_client import Counter

from elastic_comm.backend.base import Backend
from elastic_comm.backend.in_flight import InFlight
from elastic_comm.backend.services import Services
from elastic_comm.config import tuning
from elastic_comm.core.gpu_probe import require_gpu
from elastic_comm.core.validate import Call
from elastic_comm.errors import ConfigError
from elastic_comm.host.backend import HostBackend
from elastic_comm.host.rdma.gpudirect import GpuDirect

if TYPE_CHECKING:
    from elastic_comm.cuda.device.context import GpuContext
    from elastic_comm.cuda.intranode.backend import IntranodeBackend
    from elastic_comm.cuda.nccl.backend import NcclBackend

AnyBackend = TypeVar("AnyBackend", bound=Backend)


class BackendServices(Services, Protocol):
    """What some backends need once, when they are made."""

    @property
    def gpudirect(self) -> GpuDirect: ...

    def job_size(self) -> int: ...

    def domain_fallbacks(self) -> Counter: ...

    def note_nccl_set_up(self, way: str, seconds: float) -> None: ...

    def watch_gpu(self, ordinal: int) -> None: ...


class Backends:
    """A communicator's backends, each made at its first use, and what they share."""

    def __init__(self, services: BackendServices) -> None:
        self.services, self.in_flight = services, InFlight()
        self.newest_first: tuple[Backend, ...] = ()  # Replaced whole, for other threads.
        self.has_gpu = False
        self.gpu: GpuContext
        self._made: dict[Callable[[Backends], Backend], Any] = {}
        self._lock = threading.RLock()
        if "nccl" in services.config.transports:
            from elastic_comm.cuda.nccl import require_nccl

            require_nccl(services.config)

    def get(self, make: "Callable[[Backends], AnyBackend]") -> AnyBackend:
        backend: AnyBackend | None = self._made.get(make)
        if backend is None:
            with self._lock:
                if (backend := self._made.get(make)) is None:
                    backend = make(self)
                    self.newest_first = (backend, *self.newest_first)
                    self._made[make] = backend
        return backend

    def find(self, make: "Callable[[Backends], AnyBackend]") -> AnyBackend | None:
        """None unless it has been made."""
        return self._made.get(make)

    def suits_nccl(self, call: Call) -> bool:
        return self.get(nccl).can_use_stream_of(call)

    def use_gpu(self, ordinal: int) -> "GpuContext":
        """The first GPU that is asked for is the communicator's, and refuses others' arrays."""
        if not self.has_gpu:
            with self._lock:
                if not self.has_gpu:
                    self._set_up_gpu(ordinal)
        return self.gpu

    def _set_up_gpu(self, ordinal: int) -> None:
        """These load their kernels now, so that no peer waits for that in a call."""
        require_gpu()
        self.services.watch_gpu(ordinal)
        from elastic_comm.cuda.device.context import GpuContext

        if intranode not in self._made:  # Or an earlier try has got this far.
            self.gpu = GpuContext(ordinal)
            self.get(intranode)
        config = self.services.config
        if "nccl" in config.transports:
            self.get(nccl_p2p)
        elif "cuda" in config.transports and tuning.names_nccl(config.tuning):
            try:
                self.get(nccl)
            except ConfigError as problem:
                raise ConfigError(f"the setting tuning names nccl, but {problem}") from None
        # Last, so that it is revoked first: kernels that end let the sends behind them go.
        self.get(p2p)
        self.has_gpu = True


def host(backends: Backends) -> HostBackend:
    return HostBackend(backends.in_flight, backends.use_gpu)


def intranode(backends: Backends) -> "IntranodeBackend":
    from elastic_comm.cuda.intranode.backend import IntranodeBackend

    return IntranodeBackend(backends.gpu, backends.services.config)


def internode(backends: Backends) -> Backend:
    from elastic_comm.cuda.internode.backend import InternodeBackend

    services, kernels = backends.services, backends.get(intranode)
    fallbacks = services.domain_fallbacks()
    engine, ranks = services.engine, services.job_size()
    return InternodeBackend(backends.gpu, kernels, engine, services.gpudirect, fallbacks, ranks)


def p2p(backends: Backends) -> Backend:
    from elastic_comm.cuda.p2p.backend import P2PBackend

    services = backends.services
    return P2PBackend(backends.gpu, backends.get(intranode), services, services.gpudirect)


def nccl(backends: Backends) -> "NcclBackend":
    from elastic_comm.cuda.nccl.backend import NcclBackend

    services, regions = backends.services, backends.get(intranode).regions
    return NcclBackend(backends.gpu, regions, services.config, services.note_nccl_set_up)


def nccl_p2p(backends: Backends) -> Backend:
    from elastic_comm.cuda.nccl.p2p_backend import NcclP2PBackend

    return NcclP2PBackend(backends.gpu, backends.get(nccl).library)
