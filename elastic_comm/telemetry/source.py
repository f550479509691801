"""What telemetry reads of the worker that it observes."""

from typing import Protocol

from elastic_comm.backend.generation import Generation
from elastic_comm.config import Config
from elastic_comm.core import _engine
from elastic_comm.host.links import Links
from elastic_comm.membership.lifecycle import Lifecycle
from elastic_comm.membership.session import Session


class Source(Protocol):
    """Telemetry reads it without a lock, so `generation` may change between two reads."""

    @property
    def config(self) -> Config: ...

    @property
    def member_id(self) -> str: ...

    @property
    def engine(self) -> _engine.Engine: ...

    @property
    def links(self) -> Links: ...

    @property
    def lifecycle(self) -> Lifecycle: ...

    @property
    def generation(self) -> Generation | None: ...

    @property
    def session(self) -> Session: ...
