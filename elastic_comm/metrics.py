"""A worker's Prometheus metrics."""

import errno
import logging
import socket
import threading
import time
from collections.abc import Iterator
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, MetricsHandler

from elastic_comm.config import Config, join_address

log = logging.getLogger("elastic_comm")

PORTS_TRIED = 64
SCRAPES_MAX = 8
SCRAPE_SECONDS = 10.0
# 1, 1.5, 2, 3, 5 and 7 in each decade, from a millisecond to over ten minutes.
_BUCKETS = [round(m * 10.0**e, 6) for e in range(-3, 3) for m in (1, 1.5, 2, 3, 5, 7)]


class WorkerMetrics:
    def __init__(self, job: str, member_id: str) -> None:
        self._registry = CollectorRegistry()
        self._server: _Server | None = None
        names, values = ("training_job", "member"), (job, member_id)
        self.step_seconds = Histogram(
            "elastic_comm_step_seconds",
            "Duration of committed steps, from the start of one to the request for the next.",
            names,
            registry=self._registry,
            buckets=_BUCKETS,
        ).labels(*values)
        self.discarded_steps = Counter(
            "elastic_comm_discarded_steps",
            "Steps that were discarded and run again.",
            names,
            registry=self._registry,
        ).labels(*values)

    def serve(self, address: str, config: Config) -> str:
        """Returns where the metrics are served, if anywhere. A port in use never stops training."""
        first = config.metrics_port
        if isinstance(first, str) or not (first or config.controller):
            return ""
        for port in _candidates(first):
            try:
                self._server = _Server(address, port, self._registry)
            except OSError as problem:
                cause = problem.strerror
            else:
                if first and port != first:
                    log.info("metrics port %d is taken; using %d", first, self._server.server_port)
                return join_address(address, self._server.server_port)
        log.warning("cannot serve metrics on %s: %s", address, cause)
        return ""

    def watch(self, agent: Any) -> None:
        """Names the agent whose engine and generation are measured."""

    async def talk(self, channel: Any) -> None:
        """Runs for as long as the channel leads to the controller."""

    def close(self) -> None:
        if self._server is not None:
            self._server.stop()


def _candidates(first: int) -> Iterator[int]:
    if first:
        yield from range(first, min(first + PORTS_TRIED, 65536))
    yield 0


class _Server(ThreadingHTTPServer):
    """Sleeps until a scraper comes, and lets no scraper hold on to a thread."""

    def __init__(self, address: str, port: int, registry: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        handler = type(
            "Handler", (MetricsHandler,), {"registry": registry, "timeout": SCRAPE_SECONDS}
        )
        super().__init__((address, port), handler)
        self._scrapes = threading.BoundedSemaphore(SCRAPES_MAX)
        self._thread = threading.Thread(target=self._serve, name="ec-metrics", daemon=True)
        self._thread.start()

    def server_bind(self) -> None:
        # The base class also looks the host's name up, which can take seconds.
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def _serve(self) -> None:
        while True:
            try:
                request, client = self.socket.accept()
            except OSError as problem:
                if problem.errno == errno.EINVAL:
                    return
                time.sleep(1)
                continue
            if self._scrapes.acquire(blocking=False):
                self.process_request(request, client)
            else:
                request.close()

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._scrapes.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a scrape failed", exc_info=True)

    def stop(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(1)
        self.socket.close()
