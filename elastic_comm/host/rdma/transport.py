"""A worker's RDMA ports, and the repair of the rails on them. Runs on the control thread."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from elastic_comm.config import Config
from elastic_comm.core import _engine
from elastic_comm.errors import ConfigError
from elastic_comm.hardware.rdma_choice import (
    NoDevices,
    NoRdma,
    RdmaEndpoint,
    choose_endpoints,
    choose_gid,
)
from elastic_comm.host.handshake import Connection
from elastic_comm.host.rdma.gpudirect import GpuDirect
from elastic_comm.host.rdma.rails import Rail, RailSet

log = logging.getLogger("elastic_comm")

CHECK_SECONDS = 1.0
REPAIR_PAUSE_SECONDS_MIN, REPAIR_PAUSE_SECONDS_MAX = 1.0, 60.0
REPAIR_SECONDS = 30.0
CONNECT_TIMEOUT_SECONDS = 3.0


@dataclass
class RdmaTotals:
    """By port. What links without a rail have sent over TCP is under `tcp`."""

    sent_bytes: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    rails: Counter[str] = field(default_factory=Counter)
    fallbacks: int = 0


@dataclass
class _WatchedLink:
    rail_set: RailSet
    host: str
    reach: Callable[[], Awaitable[Connection]] | None  # Only the dialler repairs.
    # By the rail's place: the last pause between tries, and when it ends.
    pauses: dict[int, tuple[float, float]] = field(default_factory=dict)
    repair: asyncio.Task[None] | None = None

    def due(self) -> list[int]:
        missing = set(range(self.rail_set.places)) - set(self.rail_set.rails)
        now = time.monotonic()
        return [place for place in missing if now >= self.pauses.get(place, (0, 0))[1]]


class Rdma:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._endpoints: list[RdmaEndpoint] = []
        self._devices: dict[str, _engine.RdmaDevice] = {}
        self._watched: dict[str, _WatchedLink] = {}
        self._past = RdmaTotals()
        self.latest = RdmaTotals()  # For other threads.
        self._timer: asyncio.TimerHandle | None = None
        self._reasons_told: set[str] = set()
        self.why_unused = "rdma is not among the transports"
        self.gpudirect = GpuDirect(config, self._endpoints, self._devices)

    def open(self, gpu: int | None) -> bool:
        """False where RDMA was only preferred, and cannot be had."""
        try:
            self._open(choose_endpoints(self._config, gpu))
        except NoRdma as problem:
            if "tcp" not in self._config.transports:
                raise ConfigError(f"rdma is among the transports, but {problem}") from None
            self.why_unused = str(problem)
            if not isinstance(problem, NoDevices):
                self.note_fallback("other hosts", str(problem))
        return bool(self._endpoints)

    def _open(self, endpoints: list[RdmaEndpoint]) -> None:
        causes = []
        for endpoint in endpoints:
            name = endpoint.port.device
            try:
                if name not in self._devices:
                    self._devices[name] = _engine.RdmaDevice.open(name)
                self._endpoints.append(endpoint)
            except OSError as problem:
                causes.append(f"{name} cannot be used: {problem.strerror}")
        if not self._endpoints:
            raise NoRdma(causes[0])
        for cause in causes:
            log.warning("%s", cause)

    def new_rail_set(self) -> RailSet:
        return RailSet(self._config, self._endpoints, self._devices)

    def note_fallback(self, whom: str, reason: str) -> None:
        self._past.fallbacks += 1
        self.latest = self.totals()
        if reason not in self._reasons_told and len(self._reasons_told) < 16:
            self._reasons_told.add(reason)
            log.warning("using TCP to %s, not RDMA: %s", whom, reason)

    def watch(
        self,
        link: str,
        rail_set: RailSet,
        host: str,
        reach: Callable[[], Awaitable[Connection]] | None = None,
    ) -> None:
        """Watches a link's rails until it closes, and with `reach` replaces those that fail."""
        self._watched[link] = _WatchedLink(rail_set, host, reach)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._look)

    async def answer_repair(self, link: str, connection: Connection) -> None:
        watched = self._watched[link]
        self._refresh_gids()
        self._note_repaired(watched, await watched.rail_set.answer(connection))

    def totals(self) -> RdmaTotals:
        past = self._past
        totals = RdmaTotals(past.sent_bytes.copy(), past.failures.copy(), fallbacks=past.fallbacks)
        for watched in self._watched.values():
            totals.sent_bytes["tcp"] += watched.rail_set.native.tcp_bytes_sent
            for rail in (*watched.rail_set.rails.values(), *watched.rail_set.replaced):
                totals.sent_bytes[rail.port] += rail.native.bytes_sent
            for rail in watched.rail_set.rails.values():
                totals.rails[rail.port] += not (
                    rail.native.failure or watched.rail_set.native.closed
                )
        return totals

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for link in list(self._watched):
            self._drop(link)
        self._devices.clear()

    def _look(self) -> None:
        for link, watched in list(self._watched.items()):
            if watched.rail_set.native.closed:
                self._drop(link)
                continue
            self._retire_failed(watched)
            if (
                watched.reach
                and watched.due()
                and (watched.repair is None or watched.repair.done())
            ):
                watched.repair = asyncio.create_task(self._repair(watched))
        self.latest = self.totals()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(CHECK_SECONDS, self._look) if self._watched else None

    def _retire_failed(self, watched: _WatchedLink) -> None:
        rail_set = watched.rail_set
        for place, rail in list(rail_set.rails.items()):
            if rail.native.failure:
                rail_set.replaced.append(rail_set.rails.pop(place))
                self._past.failures[rail.port] += 1
                rest = ", ".join(each.port for each in rail_set.rails.values()) or "no rail"
                message = "the rail from %s to %s failed (%s), which leaves %s"
                log.warning(message, rail.port, watched.host, rail.native.failure, rest)
        for rail in [rail for rail in rail_set.replaced if rail.native.failure]:
            rail_set.replaced.remove(rail)
            self._past.sent_bytes[rail.port] += rail.native.bytes_sent

    async def _repair(self, watched: _WatchedLink) -> None:
        assert watched.reach is not None
        added: list[Rail] = []
        due = watched.due()
        with contextlib.suppress(OSError, KeyError, TypeError):
            async with asyncio.timeout(REPAIR_SECONDS):
                with contextlib.closing(await watched.reach()) as connection:
                    self._refresh_gids()
                    added = await watched.rail_set.dial(connection, CONNECT_TIMEOUT_SECONDS)
        self._note_repaired(watched, added)
        # It stays long after a success too, since a rail that flaps stalls the link each time.
        for place in due:
            last, _ = watched.pauses.get(place, (REPAIR_PAUSE_SECONDS_MIN / 2, 0))
            pause = min(2 * last, REPAIR_PAUSE_SECONDS_MAX)
            watched.pauses[place] = pause, time.monotonic() + pause

    def _note_repaired(self, watched: _WatchedLink, added: list[Rail]) -> None:
        for rail in added:
            log.info("the rail from %s to %s works now", rail.port, watched.host)

    def _refresh_gids(self) -> None:
        """An address that went and came back may have another index."""
        for endpoint in self._endpoints:
            if endpoint.port.gid(endpoint.gid.index) != endpoint.gid:
                endpoint.gid = choose_gid(self._config, endpoint.port) or endpoint.gid

    def _drop(self, link: str) -> None:
        watched = self._watched.pop(link)
        if watched.repair is not None:
            watched.repair.cancel()
        self._past.sent_bytes["tcp"] += watched.rail_set.native.tcp_bytes_sent
        for rail in (*watched.rail_set.rails.values(), *watched.rail_set.replaced):
            self._past.sent_bytes[rail.port] += rail.native.bytes_sent
