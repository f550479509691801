"""The parent of every process that chaos starts. It has imported all, so a fork is ready at once.

It signals only children that it has not reaped, whose ids cannot have gone to another process. It
kills them when its input ends, and the kernel does so if it dies itself. Neither gRPC nor CUDA
starts here, since they do not survive a fork.

It runs as `fork_server MODULE...`, and talks in packets of JSON over the socket that is its stdin:

    from the director   [NAME, FUNCTION, ARGUMENTS] with a socket, or [NAME, SIGNAL]
    to the director     [NAME, "started" | "frozen" | "exited", VALUE, TIME]
"""

import importlib
import json
import os
import pkgutil
import select
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from typing import Any, NoReturn

from elastic_comm.launcher.reaper import PR_SET_PDEATHSIG, prctl

PACKET_BYTES_MAX = 1 << 16


class ForkServer:
    def __init__(self) -> None:
        self._director = socket.socket(fileno=0)
        self._children: dict[int, str] = {}
        self._wakeups = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._wakeups[1], warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        try:
            with suppress(ConnectionError):
                while self._serve_one():
                    self._reap()
        finally:
            for pid in self._children:
                os.kill(pid, signal.SIGKILL)
            for pid in self._children:
                os.waitpid(pid, 0)

    def _serve_one(self) -> bool:
        ready, _, _ = select.select([self._director.fileno(), self._wakeups[0]], [], [])
        if self._wakeups[0] in ready:
            os.read(self._wakeups[0], 4096)
            return True
        packet, descriptors, _, _ = socket.recv_fds(self._director, PACKET_BYTES_MAX, 1)
        if not packet:
            return False
        name, *order = json.loads(packet)
        if descriptors:
            self._fork(name, descriptors[0], *order)
        for pid, child in self._children.items():
            if child == name and not descriptors:
                os.kill(pid, order[0])
        return True

    def _fork(self, name: str, connection: int, function: str, arguments: list[Any]) -> None:
        parent = os.getpid()
        if (pid := os.fork()) == 0:
            self._run_child(parent, connection, function, arguments)
        self._children[pid] = name
        os.close(connection)
        self._tell(name, "started", pid)

    def _run_child(
        self, parent: int, connection: int, function: str, arguments: list[Any]
    ) -> NoReturn:
        status = 1
        try:
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                signal.set_wakeup_fd(-1)
                for number in (signal.SIGCHLD, signal.SIGTERM):
                    signal.signal(number, signal.SIG_DFL)
                for standard in (0, 1, 2):
                    os.dup2(connection, standard)
                for descriptor in (connection, *self._wakeups):
                    os.close(descriptor)
                pkgutil.resolve_name(function)(*arguments)
                status = 0
        except SystemExit as end:
            status = int(bool(end.code))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def _reap(self) -> None:
        while self._children:
            pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not pid:
                return
            if os.WIFEXITED(status) or os.WIFSIGNALED(status):
                self._tell(self._children.pop(pid), "exited", os.waitstatus_to_exitcode(status))
            else:
                self._tell(self._children[pid], "frozen", os.WIFSTOPPED(status))

    def _tell(self, name: str, event: str, value: int) -> None:
        self._director.send(json.dumps([name, event, value, time.monotonic()]).encode())


def main() -> None:
    for module in sys.argv[1:]:
        importlib.import_module(module)
    ForkServer().serve()


if __name__ == "__main__":
    main()
