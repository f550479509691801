"""A worker between its death and its exit, while the kernel frees what it had.

That takes a second for tens of gigabytes, and only then does `waitpid` tell of the death.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from elastic_comm.util.free_memory import free_bytes

_EXITING, _SIGNALED = 0x4, 0x400  # The kernel's PF_EXITING and PF_SIGNALED.
_FLAGS, _EXIT_CODE = 6, 49  # Among the fields of `stat` that follow the name.
_SHARED_DEVICES = ("null", "zero", "random", "urandom", "tty", "pts/", "shm/", "infiniband/")
_WRITE_LOCK = re.compile(rb"^lock:.* WRITE ", re.MULTILINE)
_EPHEMERAL_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")


def status_if_dying(pid: int) -> int | None:
    """What `waitpid` is going to say. None for a process that lives, or is ending well."""
    with contextlib.suppress(OSError, IndexError, ValueError):
        fields = Path(f"/proc/{pid}/task/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        # Without the second flag, the main thread alone may have ended.
        if int(fields[_FLAGS]) & (_EXITING | _SIGNALED) == _EXITING | _SIGNALED:
            return os.waitstatus_to_exitcode(int(fields[_EXIT_CODE])) or None
    return None


class Holdings:
    """What a process has that its replacement would need. A dying one no longer shows it."""

    def __init__(self) -> None:
        self._files: dict[str, str] | None = None  # By descriptor.
        self._resident = 0
        self._has_exclusive = False

    def look(self, pid: int) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            process, files = psutil.Process(pid), _open_files(pid)
            # It stays so, since a GPU's memory may outlast a descriptor, and a port may come back.
            self._has_exclusive |= files != self._files and _has_exclusive(pid, files)
            if resident := process.memory_info().rss:  # Or it was dying, and showed only a part.
                self._files, self._resident = files, resident

    def leave_room(self) -> bool:
        """Whether a replacement can do without all of them."""
        is_known = self._files is not None
        return is_known and not self._has_exclusive and free_bytes() >= self._resident


def _open_files(pid: int) -> dict[str, str]:
    files = {}
    for name in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            files[name] = os.readlink(f"/proc/{pid}/fd/{name}")
    return files


def _has_exclusive(pid: int, files: dict[str, str]) -> bool:
    """A device such as a GPU, a locked file or a fixed port."""
    for name, path in files.items():
        if path.startswith("/dev/") and not path.removeprefix("/dev/").startswith(_SHARED_DEVICES):
            return True
        # A replacement expects to find the slots of its snapshots locked.
        if path.startswith("/") and not path.startswith("/memfd:"):
            with contextlib.suppress(FileNotFoundError):
                if _WRITE_LOCK.search(Path(f"/proc/{pid}/fdinfo/{name}").read_bytes()):
                    return True
    first, last = map(int, _EPHEMERAL_PORTS.read_bytes().split())
    return any(port and not first <= port <= last for port in _ports(pid, {*files.values()}))


def _ports(pid: int, files: set[str]) -> Iterator[int]:
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(FileNotFoundError):
            for line in Path(f"/proc/{pid}/net/{table}").read_bytes().splitlines()[1:]:
                _, local, *_, inode = line.split()[:10]
                if f"socket:[{int(inode)}]" in files:
                    yield int(local.rpartition(b":")[2], 16)
