"""Reads attributes from sysfs, any of which a container, a driver or a device may lack."""

from pathlib import Path

SYSFS = Path("/sys")


def text_at(path: Path) -> str:
    """Empty where it cannot be read: a link that is down has a `speed` that fails with EINVAL."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number_at(path: Path) -> float | None:
    """The number that starts the attribute, as in `32.0 GT/s PCIe`. The kernel's -1 is None."""
    word = text_at(path).partition(" ")[0]
    return float(word) if word.replace(".", "", 1).isdecimal() else None


def cores_by_node(sysfs: Path) -> dict[int, frozenset[int]]:
    """The cores of each NUMA node."""
    nodes = {}
    for folder in (sysfs / "devices/system/node").glob("node[0-9]*"):
        spans = (span.split("-") for span in text_at(folder / "cpulist").split(",") if span)
        cores = (core for span in spans for core in range(int(span[0]), int(span[-1]) + 1))
        nodes[int(folder.name.removeprefix("node"))] = frozenset(cores)
    return nodes
