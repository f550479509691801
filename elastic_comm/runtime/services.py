"""The agent, as far as groups and backends may use it."""

from collections.abc import Iterable
from concurrent.futures import Future

from prometheus_client import Counter

from elastic_comm.backend.generation import Generation
from elastic_comm.backend.services import Handler
from elastic_comm.host.rdma.gpudirect import GpuDirect
from elastic_comm.runtime.agent import Agent


class AgentServices:
    """`Services` in backend/services.py and `BackendServices` in dispatch/backends.py."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.engine, self.config = agent.engine, agent.config

    def exit_error(self) -> BaseException | None:
        return self._agent.exit_error()

    def connect(self, generation: Generation, ranks: Iterable[int]) -> None:
        self._agent.connect(generation, ranks)

    def connect_stripes(self, generation: Generation, ranks: list[int], count: int) -> None:
        async def connect() -> None:
            self._agent.links.connect_stripes(generation, ranks, count)

        self._agent.call(connect())

    def offer(self, name: str, descriptor: int) -> None:
        self._agent.links.offers[name] = descriptor

    def withdraw(self, name: str) -> None:
        self._agent.links.offers.pop(name, None)

    def fetch(self, generation: Generation, rank: int, name: str) -> Future[int]:
        return self._agent.call(self._agent.links.fetch(generation.members[rank], name))

    def serve(self, name: str, handler: Handler) -> None:
        self._agent.links.handlers.setdefault(name, handler)

    def ask(
        self, generation: Generation, rank: int, name: str, number: int, descriptor: int
    ) -> Future[list[int]]:
        return self._agent.call(self._agent.links.ask(generation, rank, name, number, descriptor))

    @property
    def gpudirect(self) -> GpuDirect:
        return self._agent.links.rdma.gpudirect

    def job_size(self) -> int:
        generation = self._agent.generation
        return generation.size if generation else self.config.size or 1

    def domain_fallbacks(self) -> Counter:
        return self._agent.metrics.domain_fallbacks

    def note_nccl_set_up(self, way: str, seconds: float) -> None:
        self._agent.metrics.note_nccl_set_up(way, seconds)

    def watch_gpu(self, ordinal: int) -> None:
        if self.config.gpu_health:
            self._agent.metrics.gpu.start(ordinal, self._agent.note_defect)
