"""What a process and its descendants use, from /proc, and for how long they have got nowhere."""

import contextlib
import os
import platform
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())
_FUSE_WAIT = "request_wait_answer"  # Unlike other file systems, FUSE waits in state S.

# Less than this in a second is the noise of heartbeats, loggers and polls.
CPU_SECONDS_MIN, IO_BYTES_MIN, PAGE_FAULTS_MIN = 0.1, 32 << 10, 128


class Usage(NamedTuple):
    at: float
    cpu_seconds: float
    io_bytes: int
    page_faults: int
    runnable: bool  # A starved process gets no CPU time, but it asks for some.
    on_disk: bool


class UsageProbe:
    """Reads one process's usage, less what the reading itself has used. It may take a while."""

    def __init__(self, pid: int, thread: int | None = None) -> None:
        self._pid, self._thread = pid, thread or pid
        self._own_seconds, self._own_bytes = 0.0, 0

    def read(self) -> Usage | None:
        """None if the process has gone, or /proc cannot be read."""
        with contextlib.suppress(OSError, psutil.Error):
            seconds, nbytes = time.thread_time(), _io_bytes("thread-self")
            try:
                return self._read()
            finally:
                if self._pid == os.getpid():
                    self._own_seconds += time.thread_time() - seconds
                    self._own_bytes += _io_bytes("thread-self") - nbytes
        return None

    def _read(self) -> Usage:
        parts = [_usage_of(self._pid, self._thread)]
        for child in psutil.Process(self._pid).children(recursive=True):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                parts.append(_usage_of(child.pid, child.pid))
        at, seconds, nbytes, faults, runnable, on_disk = zip(*parts, strict=True)
        return Usage(
            at[0],
            sum(seconds) - self._own_seconds,
            sum(nbytes) - self._own_bytes,
            sum(faults),
            any(runnable),
            any(on_disk),
        )


def _usage_of(pid: int, thread: int) -> Usage:
    """With its children that have ended. proc_pid_stat(5) numbers the fields from 3 here."""
    at, fields, nbytes = time.monotonic(), _stat(str(pid)), _io_bytes(str(pid))
    seconds, faults = sum(map(int, fields[11:15])) / _TICKS_PER_SECOND, sum(map(int, fields[7:11]))
    state = _stat(f"{pid}/task/{thread}")[0]
    on_disk = state == "D"
    with contextlib.suppress(FileNotFoundError):  # A kernel need not have this file.
        on_disk |= _text(f"{pid}/task/{thread}/wchan").startswith(_FUSE_WAIT)
    return Usage(at, seconds, nbytes, faults, state == "R", on_disk)


def _text(path: str) -> str:
    return Path("/proc", path).read_text(errors="replace")


def _stat(task: str) -> list[str]:
    return _text(f"{task}/stat").rpartition(")")[2].split()


def _io_bytes(task: str) -> int:
    with contextlib.suppress(FileNotFoundError):  # A kernel need not count these.
        return sum(map(int, _text(f"{task}/io").split()[1:4:2]))  # rchar and wchar.
    return 0


def any_on_disk(threads: Iterable[int]) -> bool:
    """Of this process."""
    for thread in threads:
        with contextlib.suppress(OSError):
            if _stat(f"self/task/{thread}")[0] == "D":
                return True
    return False


def waits_on_futex(thread: int, *, for_ever: bool) -> bool:
    """A thread of this process. Locks wait there, and sleeps, sockets and pipes do not."""
    with contextlib.suppress(OSError):
        call = _text(f"self/task/{thread}/syscall").split()
        return call[0] == _FUTEX and (call[4] == "0x0" or not for_ever)
    return False


class Stillness:
    """For how long readings have shown no work."""

    def __init__(self, first: Usage) -> None:
        self._latest = self._spinning_since = self._blocked_since = self._idle_since = first

    def add(self, usage: Usage) -> None:
        before, self._latest = self._latest, usage
        on_disk = before.on_disk and usage.on_disk
        # Against the start of the stillness, so that a logger's short bursts do not end it.
        if _moves_data(self._spinning_since, usage) or on_disk:
            self._spinning_since = usage
        works = _moves_data(self._blocked_since, usage) or _computes(self._blocked_since, usage)
        if works or (before.runnable and usage.runnable):
            self._blocked_since = self._idle_since = usage
        elif on_disk:
            self._idle_since = usage

    @property
    def spinning_seconds(self) -> float:
        """Without I/O or new memory, whether it computes or not."""
        return self._latest.at - self._spinning_since.at

    @property
    def blocked_seconds(self) -> float:
        """Without CPU time, I/O or new memory, but perhaps in a wait for a disk."""
        return self._latest.at - self._blocked_since.at

    @property
    def idle_seconds(self) -> float:
        return self._latest.at - self._idle_since.at


def _computes(start: Usage, end: Usage) -> bool:
    return abs(end.cpu_seconds - start.cpu_seconds) > CPU_SECONDS_MIN * (end.at - start.at + 1)


def _moves_data(start: Usage, end: Usage) -> bool:
    seconds = end.at - start.at + 1
    return (
        abs(end.io_bytes - start.io_bytes) > IO_BYTES_MIN * seconds
        or abs(end.page_faults - start.page_faults) > PAGE_FAULTS_MIN * seconds
    )
