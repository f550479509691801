"""What a process holds for its communicators."""

import contextlib
import os
import threading
from pathlib import Path


def held_by_the_library():
    """Its shared memory, open or mapped, and its threads, but for those of the whole process."""
    files, threads = [], []
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            files.append(os.readlink(entry))
    for entry in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            threads.append(entry.read_text())
    threads += [thread.name for thread in threading.enumerate()]
    maps = Path("/proc/self/maps").read_text().splitlines()
    names = (*files, *maps)
    return (
        [name for name in names if "memfd:elastic-comm" in name and "stacks" not in name],
        [name for name in threads if name.startswith("ec-") and "ec-control" not in name],
    )
