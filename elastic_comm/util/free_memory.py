"""How much more memory this process may use, by the machine and by its control groups."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

FREE_SHARE = 0.5  # Of it, at most, for any one use. Training may yet need more than it has.

# By version: the limit, the use, and the part of the use that the kernel can reclaim.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")
_V2 = "memory.max", "memory.current", ("inactive_file", "active_file")


def free_bytes(root: Path = Path("/")) -> int:
    available = _fields(root / "proc/meminfo")["MemAvailable:"] << 10
    return min([available, *_left_in_control_groups(root)])


def _left_in_control_groups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, use, caches = _V1 if controllers else _V2
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            # A container does not see its parents, and a group without a limit says "max".
            with contextlib.suppress(OSError, ValueError):
                left = int((folder / limit).read_text()) - int((folder / use).read_text())
                counts = _fields(folder / "memory.stat")
                yield left + sum(counts.get(cache, 0) for cache in caches)


def _fields(path: Path) -> dict[str, int]:
    return {name: int(n) for name, n, *_ in map(str.split, path.read_text().splitlines())}
