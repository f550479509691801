"""Tells hosts apart even where their names repeat."""

from pathlib import Path


def boot_id() -> str:
    """The same in all containers of one running kernel. Raises OSError without /proc."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
