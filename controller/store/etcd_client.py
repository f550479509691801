"""Calls to an etcd cluster, through aetcd's generated stubs on channels of our own.

aetcd's client class takes a single endpoint, and has neither TLS nor a way to renew its token.
"""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grpc

from elastic_comm.config import Config, read_text
from elastic_comm.config.parsers import join_address, split_address
from elastic_comm.controller.store.base import StoreError
from elastic_comm.errors import ConfigError
from elastic_comm.security.certificates import read_certificates

CALL_TIMEOUT_SECONDS = 2.0
HEAD_START_SECONDS = 0.25  # How long a member has before the next one is asked too.
REREAD_EVERY_SECONDS = 1.0
_CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", -1),
    # gRPC's own back-off grows to two minutes, which a waiting job would have to sit out.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 500),  # A member's pod moves.
    # Drops a connection to a host that has vanished. etcd allows a ping every 5 s.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
)
_SERVICES = {"Range": "KV", "Txn": "KV", "Authenticate": "Auth"}  # The rest are Lease's.
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "user name is empty")


@dataclass(frozen=True)
class EtcdAccess:
    """The files may be replaced at any time."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    user: str | None = None
    password_file: str | None = None

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise ConfigError("etcd_cert and etcd_key go together")
        if bool(self.user) != bool(self.password_file):
            raise ConfigError("etcd_user and etcd_password_file go together")

    def certificates(self) -> tuple[bytes | None, ...]:
        """Checked, since gRPC ends the process over an empty key, as in a half-written file."""
        try:
            return read_certificates(Config(tls_ca=self.ca, tls_cert=self.cert, tls_key=self.key))
        except ConfigError as problem:
            raise ConfigError(str(problem).replace(" tls_", " etcd_")) from None


class _TokenExpired(StoreError):
    pass


def _read_password(path: str) -> str:
    try:
        return read_text(path, "etcd_password_file", secret=True).rstrip("\n")
    except ConfigError as problem:
        raise StoreError(str(problem)) from None


def _endpoint(url: str) -> str:
    bare = url.strip().removeprefix("http://").removeprefix("https://").removesuffix("/")
    try:
        return join_address(*split_address(bare))
    except ConfigError:
        raise ConfigError(f"the etcd URL {url!r} is not http://HOST:PORT") from None


def _uses_tls(urls: Sequence[str], access: EtcdAccess) -> bool:
    kinds = {url.strip().startswith("https://") for url in urls}
    if len(kinds) > 1:
        raise ConfigError("the etcd URLs must all be http or all be https")
    if True not in kinds and (access.ca or access.cert):
        raise ConfigError("etcd_ca and etcd_cert need etcd URLs that start with https://")
    return True in kinds


class EtcdClient:
    """Any request may reach etcd more than once, and long after its call has ended."""

    def __init__(self, urls: Sequence[str], access: EtcdAccess | None = None) -> None:
        self._endpoints = [_endpoint(url) for url in urls]
        self._access = access or EtcdAccess()
        self._tls = _uses_tls(urls, self._access)
        try:
            from aetcd import rpc
        except ImportError:
            raise ConfigError("etcd needs the aetcd package: pip install aetcd") from None
        self.rpc: Any = rpc
        self._preferred = 0
        self._token = ""
        self._read_at = time.monotonic()
        self._logging_in = asyncio.Lock()
        self._open(self._access.certificates())

    def _open(self, certificates: tuple[bytes | None, ...]) -> None:
        self.certificates = certificates
        self._channels = self.open_channels(grpc.aio)
        self._stubs = [
            {name: getattr(self.rpc, f"{name}Stub")(channel) for name in ("KV", "Lease", "Auth")}
            for channel in self._channels
        ]

    def open_channels(self, api: Any) -> list[Any]:
        """One to each member. `api` is grpc or grpc.aio."""
        targets = [f"dns:///{endpoint}" for endpoint in self._endpoints]
        if not self._tls:
            return [api.insecure_channel(target, _CHANNEL_OPTIONS) for target in targets]
        proof = grpc.ssl_channel_credentials(*self.certificates)
        return [api.secure_channel(target, proof, _CHANNEL_OPTIONS) for target in targets]

    def metadata(self, token: str | None = None) -> tuple[tuple[str, str], ...]:
        """With `hasleader`, a member that has lost its quorum says so at once."""
        token = self._token if token is None else token
        return (("hasleader", "true"), *([("token", token)] if token else []))

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def call(self, method: str, request: object) -> Any:
        """Raises StoreError unless some member carries it out."""
        await self._renew_certificates()
        token = self._token or await self._log_in("")
        try:
            return await self._race(method, request, token)
        except _TokenExpired:
            return await self._race(method, request, await self._log_in(token))

    async def _log_in(self, expired: str) -> str:
        user, password_file = self._access.user, self._access.password_file
        if not (user and password_file):
            return ""
        async with self._logging_in:
            if self._token == expired:
                password = _read_password(password_file)
                request = self.rpc.AuthenticateRequest(name=user, password=password)
                self._token = (await self._race("Authenticate", request, "")).token
            return self._token

    async def _race(self, method: str, request: object, token: str) -> Any:
        """Starts with the member that answered last, so a frozen one costs one head start."""
        count = len(self._endpoints)
        waiting = [(self._preferred + offset) % count for offset in range(count)]
        asked: dict[asyncio.Task[Any], int] = {}
        problem = "does not answer"
        try:
            while waiting or asked:
                if waiting:
                    index = waiting.pop(0)
                    asked[asyncio.create_task(self._ask(index, method, request, token))] = index
                timeout = HEAD_START_SECONDS if waiting else None
                done, _ = await asyncio.wait(asked, timeout=timeout, return_when="FIRST_COMPLETED")
                for task in done:
                    index = asked.pop(task)
                    if task.cancelled():  # Its channel was replaced.
                        continue
                    if not isinstance(reply := task.result(), grpc.aio.AioRpcError):
                        self._preferred = index
                        return reply
                    problem = _problem(reply) or problem
                    if token and any(words in problem for words in _STALE_TOKEN):
                        raise _TokenExpired(self._sentence(problem))
        finally:
            for task in asked:
                task.cancel()
        raise StoreError(self._sentence(problem))

    async def _ask(self, index: int, method: str, request: object, token: str) -> Any:
        """The reply or the error."""
        call = getattr(self._stubs[index][_SERVICES.get(method, "Lease")], method)
        try:
            return await call(request, timeout=CALL_TIMEOUT_SECONDS, metadata=self.metadata(token))
        except grpc.aio.AioRpcError as error:
            return error

    async def _renew_certificates(self) -> None:
        if time.monotonic() < self._read_at + REREAD_EVERY_SECONDS:
            return
        self._read_at = time.monotonic()
        with contextlib.suppress(ConfigError):  # The old ones stay while files are half replaced.
            if (certificates := self._access.certificates()) != self.certificates:
                old = self._channels
                self._open(certificates)
                for channel in old:
                    await channel.close()

    def _sentence(self, problem: str) -> str:
        return f"etcd at {', '.join(self._endpoints)} {problem}"


def _problem(error: grpc.aio.AioRpcError) -> str | None:
    """None for silence."""
    details = error.details() or ""
    if "no leader" in details:
        return "has no leader, as when it has lost its quorum"
    if any(word in details.lower() for word in ("ssl", "tls", "certificate", "peer name")):
        return f"failed the TLS handshake ({details.rpartition('last error: ')[2]})"
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return None
    return f"refused a request ({details})"
