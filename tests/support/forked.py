"""Starts `elastic-comm ARGUMENTS` without the half second that its imports take."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

PROGRAM = (sys.executable, "-m", "elastic_comm")
START_TIMEOUT = 60
# Variables that count only as a process starts or imports.
READ_AT_START = ("GRPC_", "LANG", "LC_", "LD_", "PYTHON")

_lock = threading.Lock()
_servers = {}


def popen(command, **options):
    """As an unbuffered `subprocess.Popen`, which it is for all that a fork cannot stand in for."""
    command = list(map(str, command))
    streams = [options.get(name) for name in ("stdin", "stdout", "stderr")]
    if (
        tuple(command[: len(PROGRAM)]) == PROGRAM
        and "PYTEST_CURRENT_TEST" in os.environ  # A benchmark must pay for the start.
        and options.keys() <= {"stdin", "stdout", "stderr", "env", "cwd"}
        and streams[0] != subprocess.PIPE
        and not {subprocess.DEVNULL, subprocess.STDOUT} & set(streams)
    ):
        environment = {name: os.fspath(v) for name, v in (options.get("env") or os.environ).items()}
        return Forked(command[len(PROGRAM) :], environment, options.get("cwd"), streams)
    return subprocess.Popen(command, **{"bufsize": 0, **options})


def _server_for(environment):
    """Its process and its socket. It ends when this process does."""
    key = frozenset(item for item in environment.items() if item[0].startswith(READ_AT_START))
    with _lock:
        if key not in _servers:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            script = Path(__file__).with_name("command_server.py")
            with theirs:
                # Python looks at what kind of file its output is, and most commands get a pipe.
                process = subprocess.Popen(
                    [sys.executable, "-P", script],
                    env=environment,
                    stdin=theirs,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                )
            _servers[key] = process, ours
        return _servers[key]


class Forked:
    """The part of `Popen` that tests use."""

    def __init__(self, arguments, environment, cwd, streams):
        self.args, self.returncode, self._waiting = arguments, None, threading.Lock()
        request = {"arguments": arguments, "env": environment, "cwd": os.path.abspath(cwd or ".")}
        server, requests = _server_for(environment)
        with contextlib.ExitStack() as theirs:

            def pipe():
                readable, writable = os.pipe()
                theirs.callback(os.close, writable)
                return os.fdopen(readable, "rb", buffering=0), writable

            pipes, descriptors = [None] * 3, []
            for number, stream in enumerate(streams):
                if stream == subprocess.PIPE:
                    pipes[number], stream = pipe()
                stream = number if stream is None else stream
                descriptors.append(stream if isinstance(stream, int) else stream.fileno())
            network = theirs.enter_context(open("/proc/thread-self/ns/net"))
            self._news, news = pipe()
            descriptors += network.fileno(), news
            socket.send_fds(requests, [json.dumps(request).encode()], descriptors)
        self.stdin, self.stdout, self.stderr = pipes
        assert self._has_news(START_TIMEOUT), "the server of commands does not answer"
        line = self._news.readline()
        assert line, f"the server of commands failed:\n{server.stderr.read1().decode()}"
        self.pid = int(line)

    def _has_news(self, seconds):
        poll = select.poll()
        poll.register(self._news, select.POLLIN)
        return poll.poll(seconds * 1000)

    def poll(self):
        with self._waiting:
            if self.returncode is None and self._has_news(0):
                with self._news:
                    self.returncode = int(self._news.readline())
        return self.returncode

    def wait(self, timeout=None):
        deadline = time.monotonic() + (timeout if timeout is not None else float("inf"))
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
