"""The messages that open a connection between members: small JSON, and file descriptors."""

import asyncio
import contextlib
import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

from elastic_comm.config import split_address

# A fixed size, so that a reader never takes bytes that belong to the engine.
MESSAGE_BYTES = 512
DESCRIPTORS_MAX = 3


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
            if not piece:
                raise Refused("the connection closed during the handshake")
            data += piece
        try:
            message = json.loads(data)
        except ValueError:
            message = None
        if not isinstance(message, dict):
            raise Refused("something else listens there")
        if "error" in message:
            raise Refused(str(message["error"]))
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
