"""The processes of a run, as the director sees them through the fork server."""

import asyncio
import json
import os
import socket
import subprocess
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

from elastic_comm.errors import JobEnded
from elastic_comm.launcher.reaper import KILL_SECONDS_MAX
from elastic_comm.launcher.waits import is_set_within, track
from elastic_comm.tools.chaos.fork_server import PACKET_BYTES_MAX
from elastic_comm.tools.chaos.messages import EVENT_MARK

LOG_LINES_KEPT = 400
LINE_BYTES_MAX = 1 << 24

Event = dict[str, Any]


class Process:
    def __init__(self, title: str, connection: socket.socket, fork_server: socket.socket) -> None:
        self.name = uuid.uuid4().hex[:12]
        self.title = title
        self.pid = 0
        self.frozen = False
        self.frozen_at = self.thawed_at = 0.0
        self.status: int | None = None  # Set once all that it said has been heard.
        self.said: dict[str, Event] = {}  # The latest event of each kind.
        self.on_event: Callable[[Event], None] = lambda event: None
        self.connection, self._fork_server = connection, fork_server
        self.exit: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def __str__(self) -> str:
        return f"{self.title} (pid {self.pid})"

    def signal(self, number: int) -> None:
        with suppress(OSError):  # The fork server has gone, which the next wait notices.
            self._fork_server.send(json.dumps([self.name, number]).encode())

    def order(self, kind: str, **details: Any) -> None:
        with suppress(OSError):
            self.connection.sendall(json.dumps({"kind": kind, **details}).encode() + b"\n")


class Processes:
    """Leaving the `async with` block kills them all, frozen or not."""

    def __init__(self, fork_server_command: Sequence[str]) -> None:
        self.log: deque[str] = deque(maxlen=LOG_LINES_KEPT)
        self._command = fork_server_command
        self._living: dict[str, Process] = {}
        self._followers: set[asyncio.Future[Any]] = set()
        self._news = asyncio.Event()
        self._fork_server_is_gone = False
        self._began = time.monotonic()

    async def __aenter__(self) -> Self:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._fork_server = subprocess.Popen(
                self._command,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the director.
            )
        asyncio.get_running_loop().add_reader(self._socket.fileno(), self._hear_fork_server)
        return self

    async def __aexit__(self, *_: object) -> None:
        asyncio.get_running_loop().remove_reader(self._socket.fileno())
        self._socket.close()
        for follower in self._followers:
            follower.cancel()
        # Without yielding, so that a second Ctrl-C cannot cut it short.
        with suppress(subprocess.TimeoutExpired):
            self._fork_server.wait(KILL_SECONDS_MAX)
        await asyncio.gather(*self._followers, return_exceptions=True)

    def start(self, title: str, function: str, *arguments: Any) -> Process:
        """`function` is `module:name`. Its standard streams are its connection to the director."""
        ours, theirs = socket.socketpair()
        process = Process(title, ours, self._socket)
        self._living[process.name] = process
        with theirs, suppress(OSError):
            packet = json.dumps([process.name, function, arguments]).encode()
            socket.send_fds(self._socket, [packet], [theirs.fileno()])
        track(self._followers, asyncio.create_task(self._follow(process)))
        return process

    def note(self, text: str) -> None:
        self.log.append(f"{time.monotonic() - self._began:9.3f} {text}")

    async def until(self, condition: Callable[[], object], seconds: float) -> bool:
        """False if `condition` did not hold in time. It is tried after each piece of news."""
        deadline = time.monotonic() + seconds
        while not condition():
            if self._fork_server_is_gone:
                raise JobEnded("the parent of the workers has died")
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._news.clear()
            await is_set_within(self._news, left)
        return True

    def _hear_fork_server(self) -> None:
        self._news.set()
        packet = b""
        with suppress(ConnectionError):
            packet = self._socket.recv(PACKET_BYTES_MAX)
        if not packet:
            self._fork_server_is_gone = True
            asyncio.get_running_loop().remove_reader(self._socket.fileno())
            return
        name, event, value, when = json.loads(packet)
        process = self._living[name]
        if event == "started":
            process.pid = value
        elif event == "exited":
            self._living.pop(name).exit.set_result(value)
        elif value:
            process.frozen, process.frozen_at = True, when
        else:
            process.frozen, process.thawed_at = False, when

    async def _follow(self, process: Process) -> None:
        with process.connection:
            reader, writer = await asyncio.open_unix_connection(
                sock=process.connection.dup(), limit=LINE_BYTES_MAX
            )
            try:
                with suppress(ConnectionError):
                    async for line in reader:
                        self._hear(process, line)
            finally:
                writer.close()
        process.status = await asyncio.shield(process.exit)
        process.on_event({"kind": "exited"})
        self._news.set()

    def _hear(self, process: Process, line: bytes) -> None:
        text, _, packed = line.partition(EVENT_MARK)
        if text.strip():
            self.note(f"{process}: {text.decode(errors='replace').rstrip()}")
        if packed.endswith(b"\n"):
            event = json.loads(packed)
            process.said[event["kind"]] = event
            process.on_event(event)
            self._news.set()
