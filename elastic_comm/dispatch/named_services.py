"""Lets several dispatchers of one worker offer file descriptors under the same names."""

from concurrent.futures import Future
from typing import Any

from elastic_comm.backend.generation import Generation
from elastic_comm.backend.services import Handler, Services


class NamedServices:
    """A worker's services, with a prefix for each offer's name."""

    def __init__(self, services: Services, prefix: str) -> None:
        self._services, self._prefix = services, prefix

    def __getattr__(self, name: str) -> Any:
        return getattr(self._services, name)

    def offer(self, name: str, descriptor: int) -> None:
        self._services.offer(self._prefix + name, descriptor)

    def withdraw(self, name: str) -> None:
        self._services.withdraw(self._prefix + name)

    def fetch(self, generation: Generation, rank: int, name: str) -> Future[int]:
        return self._services.fetch(generation, rank, self._prefix + name)

    def serve(self, name: str, handler: Handler) -> None:
        """Does nothing: a branch may close at any time, so its root answers the neighbours."""
