"""A worker's RDMA ports, and the upkeep of the rails on them. Runs on the control thread."""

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
from elastic_comm.hardware.rdma_choice import NoDevices, NoRdma, Outlet, choose_gid, choose_outlets
from elastic_comm.host.handshake import Connection
from elastic_comm.host.rdma.gpudirect import GpuDirect
from elastic_comm.host.rdma.rails import Bundle, Rail

log = logging.getLogger("elastic_comm")

UPKEEP_SECONDS = 1.0
MEND_PAUSE_SECONDS_MIN, MEND_PAUSE_SECONDS_MAX = 1.0, 60.0
MEND_SECONDS = 30.0
PATIENCE_SECONDS = 3.0


@dataclass
class Totals:
    """By port. What links without a rail have sent over TCP is under `tcp`."""

    sent_bytes: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    rails: Counter[str] = field(default_factory=Counter)
    fallbacks: int = 0


@dataclass
class _Kept:
    bundle: Bundle
    host: str
    reach: Callable[[], Awaitable[Connection]] | None  # The dialler's, since it mends.
    # By the rail's place: the last pause between tries, and when it ends.
    pauses: dict[int, tuple[float, float]] = field(default_factory=dict)
    mending: asyncio.Task[None] | None = None

    def due(self) -> list[int]:
        missing = set(range(self.bundle.places)) - set(self.bundle.rails)
        now = time.monotonic()
        return [place for place in missing if now >= self.pauses.get(place, (0, 0))[1]]


class Rdma:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._outlets: list[Outlet] = []
        self._devices: dict[str, _engine.RdmaDevice] = {}
        self._kept: dict[str, _Kept] = {}
        self._past = Totals()
        self.latest = Totals()  # For other threads.
        self._upkeep: asyncio.TimerHandle | None = None
        self._reasons_told: set[str] = set()
        self.why_unused = "rdma is not among the transports"
        self.gpudirect = GpuDirect(config, self._outlets, self._devices)

    def open(self, gpu: int | None) -> bool:
        """False where RDMA was only preferred, and cannot be had."""
        try:
            self._open(choose_outlets(self._config, gpu))
        except NoRdma as problem:
            if "tcp" not in self._config.transports:
                raise ConfigError(f"rdma is among the transports, but {problem}") from None
            self.why_unused = str(problem)
            if not isinstance(problem, NoDevices):
                self.note_fallback("other hosts", str(problem))
        return bool(self._outlets)

    def _open(self, outlets: list[Outlet]) -> None:
        causes = []
        for outlet in outlets:
            name = outlet.port.device
            try:
                if name not in self._devices:
                    self._devices[name] = _engine.RdmaDevice.open(name)
                self._outlets.append(outlet)
            except OSError as problem:
                causes.append(f"{name} cannot be used: {problem.strerror}")
        if not self._outlets:
            raise NoRdma(causes[0])
        for cause in causes:
            log.warning("%s", cause)

    def new_bundle(self) -> Bundle:
        return Bundle(self._config, self._outlets, self._devices)

    def note_fallback(self, whom: str, reason: str) -> None:
        self._past.fallbacks += 1
        self.latest = self.totals()
        if reason not in self._reasons_told and len(self._reasons_told) < 16:
            self._reasons_told.add(reason)
            log.warning("using TCP to %s, not RDMA: %s", whom, reason)

    def keep(
        self,
        link: str,
        bundle: Bundle,
        host: str,
        reach: Callable[[], Awaitable[Connection]] | None = None,
    ) -> None:
        """Watches a link's rails until it closes, and with `reach` replaces those that fail."""
        self._kept[link] = _Kept(bundle, host, reach)
        if self._upkeep is None:
            self._upkeep = asyncio.get_running_loop().call_later(UPKEEP_SECONDS, self._look)

    async def answer_mending(self, link: str, connection: Connection) -> None:
        kept = self._kept[link]
        self._refresh_gids()
        self._note_mended(kept, await kept.bundle.answer(connection))

    def totals(self) -> Totals:
        past = self._past
        totals = Totals(past.sent_bytes.copy(), past.failures.copy(), fallbacks=past.fallbacks)
        for kept in self._kept.values():
            totals.sent_bytes["tcp"] += kept.bundle.yard.tcp_bytes_sent
            for rail in (*kept.bundle.rails.values(), *kept.bundle.replaced):
                totals.sent_bytes[rail.port] += rail.native.bytes_sent
            for rail in kept.bundle.rails.values():
                totals.rails[rail.port] += not (rail.native.failure or kept.bundle.yard.closed)
        return totals

    def close(self) -> None:
        if self._upkeep is not None:
            self._upkeep.cancel()
        for link in list(self._kept):
            self._drop(link)
        self._devices.clear()

    def _look(self) -> None:
        for link, kept in list(self._kept.items()):
            if kept.bundle.yard.closed:
                self._drop(link)
                continue
            self._retire_failed(kept)
            if kept.reach and kept.due() and (kept.mending is None or kept.mending.done()):
                kept.mending = asyncio.create_task(self._mend(kept))
        self.latest = self.totals()
        loop = asyncio.get_running_loop()
        self._upkeep = loop.call_later(UPKEEP_SECONDS, self._look) if self._kept else None

    def _retire_failed(self, kept: _Kept) -> None:
        bundle = kept.bundle
        for place, rail in list(bundle.rails.items()):
            if rail.native.failure:
                bundle.replaced.append(bundle.rails.pop(place))
                self._past.failures[rail.port] += 1
                rest = ", ".join(each.port for each in bundle.rails.values()) or "no rail"
                message = "the rail from %s to %s failed (%s), which leaves %s"
                log.warning(message, rail.port, kept.host, rail.native.failure, rest)
        for rail in [rail for rail in bundle.replaced if rail.native.failure]:
            bundle.replaced.remove(rail)
            self._past.sent_bytes[rail.port] += rail.native.bytes_sent

    async def _mend(self, kept: _Kept) -> None:
        assert kept.reach is not None
        added: list[Rail] = []
        due = kept.due()
        with contextlib.suppress(OSError, KeyError, TypeError):
            async with asyncio.timeout(MEND_SECONDS):
                with contextlib.closing(await kept.reach()) as connection:
                    self._refresh_gids()
                    added = await kept.bundle.dial(connection, PATIENCE_SECONDS)
        self._note_mended(kept, added)
        # It stays long after a success too, since a rail that flaps stalls the link each time.
        for place in due:
            last, _ = kept.pauses.get(place, (MEND_PAUSE_SECONDS_MIN / 2, 0))
            pause = min(2 * last, MEND_PAUSE_SECONDS_MAX)
            kept.pauses[place] = pause, time.monotonic() + pause

    def _note_mended(self, kept: _Kept, added: list[Rail]) -> None:
        for rail in added:
            log.info("the rail from %s to %s works now", rail.port, kept.host)

    def _refresh_gids(self) -> None:
        """An address that went and came back may have another index."""
        for outlet in self._outlets:
            if outlet.port.gid(outlet.gid.index) != outlet.gid:
                outlet.gid = choose_gid(self._config, outlet.port) or outlet.gid

    def _drop(self, link: str) -> None:
        kept = self._kept.pop(link)
        if kept.mending is not None:
            kept.mending.cancel()
        self._past.sent_bytes["tcp"] += kept.bundle.yard.tcp_bytes_sent
        for rail in (*kept.bundle.rails.values(), *kept.bundle.replaced):
            self._past.sent_bytes[rail.port] += rail.native.bytes_sent
