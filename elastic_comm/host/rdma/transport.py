"""A worker's use of RDMA, and the repair of its links' rails. Runs on the control thread.

The end that dialled a link replaces its rails. The other end reports those that have failed there,
since an engine learns of a failure only during a call, and in band only if a connection is left.
"""

import asyncio
import contextlib
import logging
import math
import time
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from elastic_comm.backend.members import DIALS_MAX
from elastic_comm.config import Config
from elastic_comm.core import _engine
from elastic_comm.errors import ConfigError
from elastic_comm.hardware.locked_memory import lockable_bytes
from elastic_comm.hardware.rdma_choice import NoDevices, NoRdma
from elastic_comm.host.handshake import Connection
from elastic_comm.host.rdma.gpudirect import GpuDirect
from elastic_comm.host.rdma.ports import Ports
from elastic_comm.host.rdma.rails import Rail, RailSet
from elastic_comm.host.rdma.ring_sizes import next_ring_bytes

log = logging.getLogger("elastic_comm")

CHECK_SECONDS = 1.0
REPAIR_PAUSE_SECONDS_MIN, REPAIR_PAUSE_SECONDS_MAX = 1.0, 60.0
REPAIR_SECONDS = 30.0
CONNECT_TIMEOUT_SECONDS = 3.0
# How long data that only a rail can carry waits for one. NCCL's retries take as long by default.
OUTAGE_SECONDS = 30.0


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
    reach: Callable[[], Awaitable[Connection]]
    is_dialler: bool
    failed_at: float = -math.inf  # When a rail last did.
    tried_at: float = -math.inf
    pause: float = 0.0  # Before the next try.
    reported: int | None = None  # The last retired rail of which the dialler has been told.
    task: asyncio.Task[None] | None = None

    def is_due(self) -> bool:
        rail_set = self.rail_set
        if self.task is not None and not self.task.done():
            return False
        if self.is_dialler and len(rail_set.rails) == rail_set.places:
            return False
        ids = rail_set.retired_ids
        if not self.is_dialler and (not ids or ids[-1] == self.reported):
            return False
        return self._is_urgent() or time.monotonic() >= self.tried_at + self.pause

    def _is_urgent(self) -> bool:
        has_own = any(not rail.is_standby for rail in self.rail_set.rails.values())
        return not has_own and time.monotonic() < self.failed_at + OUTAGE_SECONDS

    def note_try(self) -> None:
        """The pause stays long after a success too, since a rail that flaps stalls the link."""
        now = time.monotonic()
        is_fresh = self._is_urgent() or now > self.tried_at + 2 * REPAIR_PAUSE_SECONDS_MAX
        last = 0 if is_fresh else self.pause
        self.pause = min(max(2 * last, REPAIR_PAUSE_SECONDS_MIN), REPAIR_PAUSE_SECONDS_MAX)
        self.tried_at = now

    def sent_bytes(self) -> Counter[str]:
        sent = self.rail_set.retired_bytes.copy()
        sent["tcp"] += self.rail_set.native.tcp_bytes_sent
        for rail in self.rail_set.rails.values():
            sent[rail.port] += rail.native.bytes_sent
        return sent


class Rdma:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.ports = Ports(config)
        self._rail_sets: weakref.WeakSet[RailSet] = weakref.WeakSet()
        self._watched: dict[str, _WatchedLink] = {}
        self._repair_turns = asyncio.Semaphore(DIALS_MAX)
        self._past = RdmaTotals()
        self.latest = RdmaTotals()  # For other threads.
        self._timer: asyncio.TimerHandle | None = None
        self._reasons_told: set[str] = set()
        self.why_unused = "rdma is not among the transports"
        self.gpudirect = GpuDirect(config, self.ports)

    def open(self, engine: _engine.Engine, gpu: int | None) -> bool:
        """False where RDMA was only preferred, and cannot be had."""
        try:
            self.ports.open(gpu)
        except NoRdma as problem:
            if "tcp" not in self._config.transports:
                raise ConfigError(f"rdma is among the transports, but {problem}") from None
            self.why_unused = str(problem)
            if not isinstance(problem, NoDevices):
                self.note_fallback("other hosts", str(problem))
            return False
        # Workers without a GPU may be as many as the cores, and must not all crowd onto one node.
        if self.ports.near_cores and self.ports.endpoints[0].gpu:
            _engine.bind_driver(engine, list(self.ports.near_cores))
        for device in self.ports.devices.values():
            asyncio.get_running_loop().add_reader(device.failures_fd, self._on_failure, device)
        return True

    def new_rail_set(self) -> RailSet:
        in_use = [each.ring_bytes for each in self._rail_sets if each.ring_bytes]
        ring_bytes = next_ring_bytes(in_use, len(self.ports.endpoints), lockable_bytes())
        self._rail_sets.add(rail_set := RailSet(self.ports, ring_bytes))
        return rail_set

    def note_fallback(self, whom: str, reason: str) -> None:
        self._past.fallbacks += 1
        self.latest = self.totals()
        self._warn_once("using TCP to %s, not RDMA: %s", whom, reason)

    def _warn_once(self, message: str, whom: str, reason: str) -> None:
        if reason not in self._reasons_told and len(self._reasons_told) < 16:
            self._reasons_told.add(reason)
            log.warning(message, whom, reason)

    def watch(
        self,
        link: str,
        rail_set: RailSet,
        host: str,
        reach: Callable[[], Awaitable[Connection]],
        is_dialler: bool,
    ) -> None:
        """Watches a link's rails until it closes, and has those that fail replaced."""
        self._watched[link] = _WatchedLink(rail_set, host, reach, is_dialler)
        if [rail.is_standby for rail in rail_set.rails.values()] == [True]:
            self._warn_once("using the standby rail to %s: %s", host, rail_set.problem)
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._look)

    async def answer_repair(self, link: str, connection: Connection) -> None:
        watched = self._watched[link]
        if not watched.is_dialler:
            self._retire_failed(watched)
            return self._note_repaired(watched, await watched.rail_set.answer(connection))
        retired = (await connection.receive())["retired"]
        for place, rail in list(watched.rail_set.rails.items()):
            if rail.id in retired:
                self._retire(watched, place, "its other end failed")
        self._repair_if_due(watched)
        connection.send({})

    def totals(self) -> RdmaTotals:
        past = self._past
        totals = RdmaTotals(past.sent_bytes.copy(), past.failures.copy(), fallbacks=past.fallbacks)
        for watched in list(self._watched.values()):
            totals.sent_bytes.update(watched.sent_bytes())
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
        for device in self.ports.devices.values():
            asyncio.get_running_loop().remove_reader(device.failures_fd)
        self.ports.devices.clear()

    def _on_failure(self, device: _engine.RdmaDevice) -> None:
        device.clear_failures()
        for watched in self._watched.values():
            if not watched.rail_set.native.closed and self._retire_failed(watched):
                self._repair_if_due(watched)

    def _look(self) -> None:
        down = {each.port.name for each in self.ports.endpoints if not each.port.is_active_now()}
        for link, watched in list(self._watched.items()):
            if watched.rail_set.native.closed:
                self._drop(link)
                continue
            self._retire_failed(watched)
            # A card's own retries may take minutes. They are worth it only for the last rail.
            rails = watched.rail_set.rails
            if down and any(rail.port not in down for rail in rails.values()):
                for place in [place for place, rail in rails.items() if rail.port in down]:
                    self._retire(watched, place, "the port is down")
            self._repair_if_due(watched)
        self.latest = self.totals()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(CHECK_SECONDS, self._look) if self._watched else None

    def _retire_failed(self, watched: _WatchedLink) -> bool:
        rails = watched.rail_set.rails
        failed = [place for place, rail in rails.items() if rail.native.failure]
        for place in failed:
            self._retire(watched, place, rails[place].native.failure)
        return bool(failed)

    def _retire(self, watched: _WatchedLink, place: int, cause: str) -> None:
        rails = watched.rail_set.rails
        port = rails[place].port
        watched.rail_set.retire(place)
        watched.failed_at = time.monotonic()
        if cause == _engine.FENCED:
            return
        self._past.failures[port] += 1
        rest = ", ".join(each.port for each in rails.values()) or "no rail"
        message = "the rail from %s to %s failed (%s), which leaves %s"
        log.warning(message, port, watched.host, cause, rest)

    def _repair_if_due(self, watched: _WatchedLink) -> None:
        if watched.is_due():
            watched.task = asyncio.create_task(self._repair(watched))

    async def _repair(self, watched: _WatchedLink) -> None:
        rail_set = watched.rail_set
        with contextlib.suppress(OSError, LookupError, TypeError):
            async with self._repair_turns, asyncio.timeout(REPAIR_SECONDS):
                with contextlib.closing(await watched.reach()) as connection:
                    if watched.is_dialler:
                        added = await rail_set.dial(connection, CONNECT_TIMEOUT_SECONDS)
                        self._note_repaired(watched, added)
                    else:
                        connection.send({"retired": (ids := list(rail_set.retired_ids))})
                        await connection.receive()
                        watched.reported = ids[-1]
                        return
        watched.note_try()

    def _note_repaired(self, watched: _WatchedLink, added: list[Rail]) -> None:
        for rail in added:
            log.info("the rail from %s to %s works now", rail.port, watched.host)

    def _drop(self, link: str) -> None:
        watched = self._watched.pop(link)
        if watched.task is not None:
            watched.task.cancel()
        self._past.sent_bytes.update(watched.sent_bytes())
