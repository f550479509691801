"""All that a group, and so a backend, may ask of the rest of its worker."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Protocol

from elastic_comm.backend.generation import Generation
from elastic_comm.config import Config
from elastic_comm.core import _engine

# Takes a neighbour's number and descriptor, and returns descriptors that are closed once sent.
Handler = Callable[[Generation, int, int], list[int]]


class Services(Protocol):
    """Any thread may call these, and none blocks. Ranks are the generation's."""

    engine: _engine.Engine
    config: Config

    def exit_error(self) -> BaseException | None:
        """What every call raises once this worker is out of its job."""

    def connect(self, generation: Generation, ranks: Iterable[int]) -> None:
        """Makes the links to these ranks that a large generation does not make by itself."""

    def connect_stripes(self, generation: Generation, ranks: list[int], count: int) -> None:
        """Gives each link to these ranks `count` stripes, if this rank is the end that dials."""

    def offer(self, name: str, descriptor: int) -> None:
        """Lets members on this host fetch a copy of a file descriptor, until it is withdrawn."""

    def withdraw(self, name: str) -> None: ...

    def fetch(self, generation: Generation, rank: int, name: str) -> Future[int]:
        """A copy of what `rank` offers. It fails with `ConnectionError` if either has gone."""

    def serve(self, name: str, handler: Handler) -> None:
        """Answers that request of members on this host, each on a thread. The first one stays."""

    def ask(
        self, generation: Generation, rank: int, name: str, number: int, descriptor: int
    ) -> Future[list[int]]:
        """That rank's answer, which is empty if it has no handler. It fails as `fetch` does."""
