"""Starts a controller on the caller's event loop."""

import contextlib
import errno
import os
import socket
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import grpc

from elastic_comm.config import Config, join_address, split_address
from elastic_comm.controller.driver import Jobs
from elastic_comm.controller.etcd_store import EtcdStore
from elastic_comm.controller.metrics import Metrics, serve_metrics
from elastic_comm.controller.presence import Heartbeat
from elastic_comm.controller.service import Service
from elastic_comm.controller.sqlite_store import SqliteStore
from elastic_comm.controller.store import Store
from elastic_comm.errors import ConfigError
from elastic_comm.proto.control_pb2_grpc import add_ControllerServicer_to_server

MESSAGE_BYTES_MAX = 4 << 20
HEARTBEAT_TIMEOUT_MIN_S = 0.05
STOP_GRACE_S = 0.2


@dataclass(frozen=True)
class Server:
    address: str
    metrics_address: str | None


@contextlib.asynccontextmanager
async def serve(
    listen: str = "127.0.0.1:0",
    etcd: Sequence[str] = (),
    data_dir: str | os.PathLike[str] | None = None,
    metrics_port: int | None = None,
    heartbeat_timeout: float = Config.heartbeat_timeout,
) -> AsyncIterator[Server]:
    """Serves inside the block. Raises ConfigError or OSError if it cannot start."""
    host, port = split_address(listen, lowest_port=0)
    if not heartbeat_timeout >= HEARTBEAT_TIMEOUT_MIN_S:
        raise ConfigError(f"the heartbeat timeout must be at least {HEARTBEAT_TIMEOUT_MIN_S} s")
    heartbeat, metrics = Heartbeat(heartbeat_timeout), Metrics()
    _check_can_listen(host, port)
    async with contextlib.AsyncExitStack() as stack:
        store = _store(etcd, data_dir)
        stack.push_async_callback(store.close)
        entries = await store.load()
        metrics_address = None
        if metrics_port is not None:
            metrics_address = stack.enter_context(serve_metrics(metrics, host, metrics_port))
        server = grpc.aio.server(options=_options(heartbeat))
        try:
            port = server.add_insecure_port(join_address(host, port))
        except RuntimeError:
            raise OSError(f"cannot listen on {listen}") from None
        stack.push_async_callback(server.stop, STOP_GRACE_S)
        jobs = Jobs(store, metrics, heartbeat)
        stack.callback(jobs.stop)
        for name, entry in entries.items():
            jobs.load(name, entry)
        add_ControllerServicer_to_server(Service(jobs), server)  # type: ignore[no-untyped-call]
        await server.start()
        yield Server(join_address(host, port), metrics_address)


def _store(etcd: Sequence[str], data_dir: str | os.PathLike[str] | None) -> Store:
    if etcd and data_dir is not None:
        raise ConfigError("membership lives in etcd or in a data directory, so give only one")
    if etcd:
        return EtcdStore(etcd)
    return SqliteStore(None if data_dir is None else Path(data_dir))


def _check_can_listen(host: str, port: int) -> None:
    """gRPC does not say why it cannot bind, and is content with one of a name's addresses."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        missing = 0
        for family, kind, _, _, address in addresses:
            try:
                with socket.socket(family, kind) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(address)
            except OSError as error:
                missing += 1  # Such as ::1 for localhost, on a host without IPv6.
                if error.errno == errno.EADDRINUSE or missing == len(addresses):
                    raise
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "that is not a host name"
        raise OSError(f"cannot listen on {join_address(host, port)}: {reason}") from None


def _options(heartbeat: Heartbeat) -> list[tuple[str, int]]:
    ping_timeout_ms = round(1000 * heartbeat.ping_timeout)
    return [
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", MESSAGE_BYTES_MAX),
        # A worker's gRPC threads answer pings without the GIL, so only a real freeze misses them.
        ("grpc.keepalive_time_ms", round(1000 * heartbeat.ping_interval)),
        ("grpc.keepalive_timeout_ms", ping_timeout_ms),
        ("grpc.http2.ping_timeout_ms", ping_timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
        # Workers ping too, and may do so as often as they like.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),
    ]
