"""Keeps a second run out of a checkpoint directory, for as long as a member of the first is in it.

Each run holds a read lock on a byte of its own, which the kernel drops when its process ends. The
locks are on the directory itself, so nothing is left behind. Some file systems show them only to
their own host, and there the checkpoints' origins tell two runs apart.
"""

import fcntl
import os
import struct
import time
from pathlib import Path

import xxhash

PATIENCE_SECONDS = 5.0  # For the workers of a run that has just ended.
_FLOCK = struct.Struct("hhqqi4x")

_held: set["RunLock"] = set()


class RunLock:
    def __init__(self, directory: Path, run_id: str) -> None:
        """Raises `BlockingIOError` where another run has one."""
        self._descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        _held.add(self)
        byte = 1 + xxhash.xxh32_intdigest(run_id.encode())
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while not self._take(byte):
                if time.monotonic() > deadline:
                    raise BlockingIOError
                time.sleep(0.05)
        except BlockingIOError:
            self.release()
            raise
        except OSError:
            self.release()  # This file system has no locks.

    def _take(self, byte: int) -> bool:
        """It locks before it looks, so that two runs never both find the directory free."""
        self._call(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, byte, 1)
        others = (0, byte), (byte + 1, 0)  # A length of 0 reaches to the end.
        if all(self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *o) == fcntl.F_UNLCK for o in others):
            return True
        self._call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, byte, 1)
        return False

    def _call(self, command: int, kind: int, start: int, length: int) -> int:
        request = _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self._descriptor, command, request))[0])

    def release(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._descriptor)


def _release_in_child() -> None:
    """A forked process that outlived the run would keep the next one out."""
    for lock in _held.copy():
        lock.release()


os.register_at_fork(after_in_child=_release_in_child)
