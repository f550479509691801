"""Prometheus metrics at /metrics, and the discovery of workers' metrics at /targets."""

import asyncio
import contextlib
import json
import socket
import socketserver
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, Histogram, MetricsHandler

from elastic_comm.config import join_address
from elastic_comm.controller import records
from elastic_comm.proto import control_pb2 as pb

RECOVERY_BUCKETS_S = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 600)
REQUEST_TIMEOUT_S = 10


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        labelled: dict[str, Any] = {"labelnames": ["training_job"], "registry": self.registry}
        self._generation = Gauge("elastic_comm_generation", "The job's generation.", **labelled)
        self._size = Gauge("elastic_comm_size", "Members that have not departed.", **labelled)
        self._recovery = Histogram(
            "elastic_comm_recovery_seconds",
            "Time from the first news of a fault until the next generation is stored.",
            buckets=RECOVERY_BUCKETS_S,
            **labelled,
        )
        self._records: dict[str, pb.Record] = {}

    def stored(self, job: str, record: pb.Record | None) -> None:
        if record is not None:
            self._records[job] = record
            self._generation.labels(job).set(record.generation)
            self._size.labels(job).set(len(records.remaining(record)))
            self._recovery.labels(job)  # From zero, so that rate() sees the first recovery.
        elif self._records.pop(job, None) is not None:
            for metric in (self._generation, self._size, self._recovery):
                metric.remove(job)

    def recovered(self, job: str, seconds: float) -> None:
        self._recovery.labels(job).observe(seconds)

    def revoked(self, job: str, fault: pb.Fault) -> None:
        """A generation got its fault."""

    def wrote(self, job: str, seconds: float) -> None:
        """The store took this long over a write."""

    def write_failed(self, job: str) -> None:
        """The store did not answer a write."""

    def add_to_server(self, server: Any, status_of: Any) -> None:
        """Adds the services that feed the metrics."""

    def targets(self) -> list[dict[str, Any]]:
        """In the format of Prometheus's HTTP service discovery. Safe on any thread."""
        return [
            {
                "targets": [member.metrics_address],
                # Workers label their own series; these are for relabelling, and then vanish.
                "labels": {
                    "__meta_elastic_comm_job": job,
                    "__meta_elastic_comm_host": member.host,
                    "__meta_elastic_comm_rank": str(rank),
                },
            }
            for job, record in self._records.copy().items()
            for rank, member in records.remaining(record)
            if member.metrics_address
        ]


@contextlib.contextmanager
def serve_metrics(metrics: Metrics, host: str, port: int) -> Iterator[str]:
    """Yields the address. The running loop accepts, and a thread answers each request."""

    class Handler(MetricsHandler):
        registry = metrics.registry
        timeout = REQUEST_TIMEOUT_S

        def do_GET(self) -> None:
            if self.path.partition("?")[0] != "/targets":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(metrics.targets()).encode())

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True
        timeout = 0

        def handle_error(self, request: object, client_address: object) -> None:
            """A scraper that hangs up is not worth a traceback."""

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        address = join_address(host, port)
        raise OSError(f"cannot serve metrics on {address}: {error.strerror}") from None
    loop = asyncio.get_running_loop()
    with server:
        server.socket.setblocking(False)
        loop.add_reader(server.fileno(), server.handle_request)
        try:
            yield join_address(host, server.server_address[1])
        finally:
            loop.remove_reader(server.fileno())
