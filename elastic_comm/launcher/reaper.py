"""The parent of one worker. It ensures that nothing the worker started outlives the worker.

As a subreaper it adopts every orphan below it, even one that made a session of its own. It is a
process apart from the launcher so that it can still clean up after the launcher is killed.

It runs as a script, without site-packages, and talks in lines over the socket that is its stdin:

    from the launcher   the command as JSON, then the numbers of signals for the worker
    to the launcher     `started PID`, any number of `frozen 1`, `frozen 0` and `news 1`, and
                        `exited STATUS`

The end of the launcher's input kills the worker. The end of the reaper's says that all is gone.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import time
from contextlib import suppress
from typing import BinaryIO

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
NEWS = signal.SIGURG  # As in membership/hung_exit.py.
# Python's resource tracker, for one, removes shared memory after its parent has gone.
ORPHAN_GRACE_SECONDS = 1.0
ORPHAN_POLL_SECONDS = 0.01
KILL_SECONDS_MAX = 60.0  # A process that is stuck in a driver outlasts even SIGKILL.


def prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def _tell(launcher: BinaryIO, event: str, value: int) -> None:
    with suppress(OSError):
        launcher.write(f"{event} {value}\n".encode())


def _signal_pipe() -> int:
    """A descriptor that becomes readable when a child changes state, or has news."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    # Slurm and systemd signal every process of a job, but stopping is the launcher's business.
    # These get a handler because the worker would inherit SIG_IGN.
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    signal.signal(NEWS, lambda *_: None)
    return readable


def _read_line(launcher: BinaryIO) -> bytes:
    try:
        return launcher.readline()
    except OSError:
        return b""


def _watch(worker: int, launcher: BinaryIO, signals: int) -> int:
    """Passes signals on until the worker ends, and returns its status."""
    sources: list[int | BinaryIO] = [signals, launcher]
    timeout = None
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid == worker and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            return os.waitstatus_to_exitcode(status)
        if pid == worker:
            _tell(launcher, "frozen", int(os.WIFSTOPPED(status)))
        if pid:
            continue
        ready, _, _ = select.select(sources, [], [], timeout)
        if not ready:
            return -signal.SIGKILL
        if signals in ready and NEWS in os.read(signals, 4096):
            _tell(launcher, "news", 1)
        if launcher in ready:
            line = _read_line(launcher)
            number = int(line or signal.SIGKILL)
            os.kill(worker, number)
            if number == signal.SIGKILL:
                timeout = KILL_SECONDS_MAX
            if not line:
                sources.remove(launcher)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _children() -> set[int]:
    found = set()
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(name))
    return found


def _end_orphans(number: int, seconds: float) -> None:
    """Signals each child once. Their children come next, as the reaper adopts them."""
    deadline = time.monotonic() + seconds
    signalled: set[int] = set()
    while _has_children() and time.monotonic() < deadline:
        for pid in _children() - signalled:
            signalled.add(pid)
            with suppress(PermissionError):
                os.kill(pid, number)
        time.sleep(ORPHAN_POLL_SECONDS)


def main() -> None:
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    signals = _signal_pipe()
    # Unbuffered, or select would not see a line that was read ahead.
    launcher = open(0, "r+b", buffering=0)  # noqa: SIM115
    command = _read_line(launcher)
    if not command.endswith(b"\n"):
        return
    worker = subprocess.Popen(
        json.loads(command),
        stdin=subprocess.DEVNULL,
        process_group=0,
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    _tell(launcher, "started", worker.pid)
    worker.returncode = _watch(worker.pid, launcher, signals)
    _tell(launcher, "exited", worker.returncode)
    _end_orphans(signal.SIGTERM, ORPHAN_GRACE_SECONDS)
    _end_orphans(signal.SIGKILL, KILL_SECONDS_MAX)


if __name__ == "__main__":
    main()
