"""Anonymous shared memory for snapshots, which a launcher holds so that it outlives its workers.

A slot is a header page and a payload. The header is cleared before the payload is touched and is
written last, so a writer that dies leaves an empty slot. A writer locks two slots, and takes turns.
"""

import fcntl
import mmap
import os
import secrets
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from elastic_comm.membership.lifecycle import Position

VARIABLE = "_ELASTIC_COMM_SLOTS"
RESTART_VARIABLE = "_ELASTIC_COMM_RESTARTED"  # Set for the founders of a run that is to resume.
PAYLOAD_OFFSET = mmap.PAGESIZE
PARTS_MAX = 16  # On one host.

_HEADER = struct.Struct("<7Q?")
_HASH_BYTES = 8
_EMPTY = bytes(_HEADER.size + _HASH_BYTES)

_open: set["Slot"] = set()


class Damaged(Exception):
    pass


class Header(NamedTuple):
    written_at: int  # By this host's monotonic clock, in nanoseconds.
    loop: int
    steps: int
    part: int  # 0 for a state that every member has whole.
    array_bytes: int  # The description follows the arrays.
    description_bytes: int
    checksum: int
    has_checkpoint_dir: bool

    @property
    def position(self) -> Position:
        return Position(self.loop, self.steps)


def read_header(descriptor: int) -> Header | None:
    """None for an empty slot."""
    data = os.pread(descriptor, len(_EMPTY), 0)
    if not any(data):
        return None
    if xxhash.xxh3_64_digest(data[: _HEADER.size]) != data[_HEADER.size :]:
        raise Damaged("its header does not match its hash")
    return Header(*_HEADER.unpack_from(data))


def _whole_header(descriptor: int) -> Header | None:
    try:
        return read_header(descriptor)
    except Damaged:
        return None


class Slots(NamedTuple):
    """How a worker finds a pool."""

    pool: int  # Equal for the workers that share it.
    paths: tuple[str, ...]

    @classmethod
    def of_launcher(cls) -> "Slots | None":
        pool, *paths = os.environ.get(VARIABLE, "").split() or ["0"]
        return cls(int(pool), tuple(paths)) if paths else None

    def opened(self) -> Iterator["Slot"]:
        return map(Slot, self.paths)


class Pool:
    """The holder's end. An unused slot takes no memory, and only this user can open one."""

    def __init__(self, workers: int) -> None:
        count = 2 * min(workers, PARTS_MAX) + 2  # A frozen writer keeps its two.
        self._files = [open(os.memfd_create("elastic-comm-snapshot"), "rb") for _ in range(count)]  # noqa: SIM115
        paths = tuple(f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in self._files)
        self.slots = Slots(1 + secrets.randbits(62), paths)

    def environment(self, *, restarted: bool) -> dict[str, str]:
        listed = " ".join([str(self.slots.pool), *self.slots.paths])
        return {VARIABLE: listed, RESTART_VARIABLE: "1" * restarted}

    def newest(self) -> Header | None:
        return max(filter(None, (_whole_header(f.fileno()) for f in self._files)), default=None)

    def close(self) -> None:
        for file in self._files:
            file.close()


class Slot:
    """A worker's end."""

    def __init__(self, path: str) -> None:
        self._path, self._file = path, open(path, "r+b", buffering=0)  # noqa: SIM115
        self.descriptor = self._file.fileno()
        self.memory: mmap.mmap | None = None
        self.header = _whole_header(self.descriptor)
        _open.add(self)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def lock(self, *, to_write: bool) -> bool:
        try:
            mode = fcntl.LOCK_EX if to_write else fcntl.LOCK_SH
            fcntl.flock(self.descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self.header = _whole_header(self.descriptor)
        return True

    def map(self, size: int = 0) -> mmap.mmap:
        """With `size`, grows to that first. All pages exist afterwards, so no copy can fault."""
        if (before := self.size) < size:
            try:
                os.posix_fallocate(self.descriptor, 0, size)
            except OSError:
                os.ftruncate(self.descriptor, before)
                raise
        # Opened anew, since a mapping would keep the lock for as long as a dying process has it.
        with open(self._path, "r+b", buffering=0) as file:
            self.memory = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.memory.madvise(mmap.MADV_DONTFORK)
        return self.memory

    def clear(self) -> None:
        self.header = None
        if self.memory is not None:
            self.memory[: len(_EMPTY)] = _EMPTY
        elif self.size:
            os.pwrite(self.descriptor, _EMPTY, 0)

    def seal(
        self, position: Position, part: int, sizes: tuple[int, int], checksum: int, savable: bool
    ) -> None:
        assert self.memory is not None
        self.header = Header(time.monotonic_ns(), *position, part, *sizes, checksum, savable)
        data = _HEADER.pack(*self.header)
        self.memory[: len(_EMPTY)] = data + xxhash.xxh3_64_digest(data)

    def free(self) -> None:
        self.header = self.memory = None
        os.ftruncate(self.descriptor, 0)

    def close(self) -> None:
        _open.discard(self)
        self.memory = None
        self._file.close()


def _close_in_child() -> None:
    """A data loader's process would keep the locks after its parent's death."""
    for slot in _open.copy():
        slot._file.close()
    _open.clear()


os.register_at_fork(after_in_child=_close_in_child)
