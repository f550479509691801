"""The messages that open a connection between members: small JSON, and file descriptors.

Each side proves the run's secret before it is given anything:

1. The dialler says who it is and what it wants, with a nonce.
2. The listener answers with a nonce of its own, and its proof.
3. The dialler sends its proof, and its descriptors.
4. The listener accepts, with its descriptors.

A proof is an HMAC over the prover's role, the whole first message and the listener's nonce. So it
cannot be replayed, sent back, or used with another member.
"""

import asyncio
import contextlib
import hmac
import json
import os
import secrets
import socket
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from elastic_comm.config.parsers import split_address

# A fixed size, so that a reader never takes bytes that belong to the engine.
MESSAGE_BYTES = 512
DESCRIPTORS_MAX = 3
NONCE_BYTES = 16
# Well below the usual limit of 1,024 open files.
UNAUTHENTICATED_MAX = 256


class Refused(ConnectionError):
    """The other side is not the member that was meant, or will not talk."""


class Connection:
    """A non-blocking socket. Closing it also closes the descriptors that came over it."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.descriptors: list[int] = []

    @classmethod
    def to_unix(cls, name: str) -> "Connection":
        with contextlib.ExitStack() as on_failure:
            connection = cls(on_failure.enter_context(socket.socket(socket.AF_UNIX)))
            connection.socket.connect("\0" + name)
            connection.require_same_user()
            on_failure.pop_all()
        return connection

    @classmethod
    async def to_tcp(cls, address: str) -> "Connection":
        host, port = split_address(address)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with contextlib.ExitStack() as on_failure:
            connection = cls(on_failure.enter_context(socket.socket(family)))
            await asyncio.get_running_loop().sock_connect(connection.socket, (host, port))
            on_failure.pop_all()
        return connection

    def require_same_user(self) -> None:
        # Abstract sockets have no permissions, and what crosses them gives access to memory.
        credentials = self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("iII", credentials)[1] != os.geteuid():
            raise Refused("the other process belongs to another user")

    async def introduce(
        self, hello: dict[str, Any], secret: bytes, descriptors: Sequence[int] = ()
    ) -> None:
        """The dialler's part."""
        hello = hello | {"nonce": secrets.token_hex(NONCE_BYTES)}
        self.send(hello)
        answer = await self.receive()
        nonce = answer.get("nonce")
        _require_proof(answer, _proof(secret, "listener", hello, nonce), "listener")
        self.send({"proof": _proof(secret, "dialler", hello, nonce)}, descriptors)
        await self.receive()

    async def challenge(self, hello: dict[str, Any], secret: bytes) -> None:
        """The listener's part, from the first message until it may accept."""
        nonce = secrets.token_hex(NONCE_BYTES)
        self.send({"nonce": nonce, "proof": _proof(secret, "listener", hello, nonce)})
        _require_proof(await self.receive(), _proof(secret, "dialler", hello, nonce), "dialler")

    def send(self, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        data = json.dumps(message).encode().ljust(MESSAGE_BYTES)
        if descriptors:
            sent = socket.send_fds(self.socket, [data], descriptors)
        else:
            sent = self.socket.send(data)
        if sent != MESSAGE_BYTES:
            raise Refused("a handshake did not fit its message")

    async def receive(self) -> dict[str, Any]:
        data = b""
        while len(data) < MESSAGE_BYTES:
            try:
                piece, descriptors, _, _ = socket.recv_fds(
                    self.socket, MESSAGE_BYTES - len(data), DESCRIPTORS_MAX
                )
            except BlockingIOError:
                await self._readable()
                continue
            self.descriptors += descriptors
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            if len(self.descriptors) > DESCRIPTORS_MAX:
                raise Refused("too many descriptors came with the handshake")
            if not piece:
                raise Refused("the connection closed during the handshake")
            data += piece
        try:
            message = json.loads(data)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise Refused("something else listens there")
        if "error" in message:
            raise Refused("".join(filter(str.isprintable, str(message["error"]))))
        return message

    async def _readable(self) -> None:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.socket.fileno(), ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(self.socket.fileno())

    def close(self) -> None:
        self.socket.close()
        while self.descriptors:
            os.close(self.descriptors.pop())


class Unauthenticated:
    """Connections that have proved nothing yet. However many come, a member still gets in."""

    def __init__(self) -> None:
        self._waiting: dict[Connection, tuple[str, Callable[[], object]]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, connection: Connection) -> bool:
        return connection in self._waiting

    def add(self, connection: Connection, host: str, drop: Callable[[], object]) -> None:
        """Past the limit, it drops the oldest of the host that has the most."""
        self._waiting[connection] = host, drop
        if len(self._waiting) > UNAUTHENTICATED_MAX:
            [(busiest, _)] = Counter(host for host, _ in self._waiting.values()).most_common(1)
            oldest = next(each for each, (host, _) in self._waiting.items() if host == busiest)
            self._waiting.pop(oldest)[1]()

    def discard(self, connection: Connection) -> None:
        self._waiting.pop(connection, None)


def _proof(secret: bytes, role: str, hello: dict[str, Any], nonce: object) -> str:
    transcript = json.dumps(["elastic-comm link", role, hello, nonce], sort_keys=True)
    return hmac.digest(secret, transcript.encode(), "sha256").hex()


def _require_proof(message: dict[str, Any], expected: str, role: str) -> None:
    given = str(message.get("proof")).encode(errors="replace")
    if not hmac.compare_digest(given, expected.encode()):
        raise Refused(f"the {role} does not know the run's secret")
