"""Shows a host as text, and what follows from it as data."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from elastic_comm.hardware.machine import Gpu, Machine, Nic, nvlinks, transport
from elastic_comm.hardware.pci import Distance
from elastic_comm.tools.topo.file import as_document

_LEGEND = {
    "NV": "NVn: n NVLinks",
    "PIX": "PIX: one PCIe switch",
    "PXB": "PXB: several PCIe switches",
    "PHB": "PHB: a host bridge",
    "NODE": "NODE: two host bridges",
    "SYS": "SYS: two NUMA nodes",
    "?": "?: this host does not show it",
    "*": "*: no peer access",
}
_TRANSPORTS = {
    "nvlink": "peer access over NVLink",
    "pcie": "peer access over PCIe",
    "shm": "copies through shared memory",
}


def columns(rows: Iterable[Sequence[str]]) -> str:
    table = list(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def cell(gpu: Gpu, other: Gpu | Nic) -> str:
    if other is gpu:
        return "X"
    distance = gpu.place.distance(other.place)
    text = "?" if distance is Distance.UNKNOWN else distance.name
    if isinstance(other, Nic):
        return text
    links = nvlinks(gpu, other)
    return (f"NV{links}" if links else text) + "*" * (transport(gpu, other) == "shm")


def as_data(machine: Machine) -> dict[str, Any]:
    gpus = machine.gpus
    return as_document(machine) | {
        "matrix": {a.name: {b.name: cell(a, b) for b in _devices(machine)} for a in gpus},
        "transports": {a.name: {b.name: transport(a, b) for b in gpus if b != a} for a in gpus},
        "nearest_nics": {gpu.name: _names(machine.nearest_nics(gpu)) for gpu in gpus},
        "nvlink_domains": [_names(domain) for domain in machine.nvlink_domains()],
        "ring": _names(machine.ring()),
    }


def as_text(machine: Machine) -> str:
    counts = [counted(len(machine.gpus), "GPU"), counted(len(machine.nics), "NIC")]
    parts = [f"{machine.host}: {', '.join(counts)}"]
    if machine.gpus:
        parts += [_matrix(machine), _gpu_table(machine)]
    if machine.nics:
        parts.append(_nic_table(machine))
    if len(machine.gpus) > 1:
        parts.append(_conclusions(machine))
    return "\n\n".join(parts)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _devices(machine: Machine) -> list[Gpu | Nic]:
    return [*machine.gpus, *machine.nics]


def _names(devices: Iterable[Gpu | Nic]) -> list[str]:
    return [device.name for device in devices]


def _shown(value: float | None, unit: str = "") -> str:
    return "?" if value is None else f"{value:g}{unit}"


def _matrix(machine: Machine) -> str:
    devices = _devices(machine)
    rows = [[gpu.name, *(cell(gpu, other) for other in devices)] for gpu in machine.gpus]
    cells = " ".join(text for row in rows for text in row[1:])
    legend = "; ".join(meaning for sign, meaning in _LEGEND.items() if sign in cells)
    return f"{columns([['', *_names(devices)], *rows])}\n{legend}".rstrip()


def _gpu_table(machine: Machine) -> str:
    rows = [
        (
            gpu.name,
            gpu.model or "?",
            gpu.place.bus_id or "?",
            _shown(gpu.place.numa),
            _shown(gpu.pcie_gbytes, " GB/s"),
            ", ".join(f"{count} to {end}" for end, count in gpu.nvlinks.items()) or "-",
            ", ".join(_names(machine.nearest_nics(gpu))) or "-",
        )
        for gpu in machine.gpus
    ]
    return columns([("GPU", "Model", "Bus id", "NUMA", "PCIe", "NVLinks", "Nearest NICs"), *rows])


def _nic_table(machine: Machine) -> str:
    rows = [
        (
            nic.name,
            nic.kind,
            nic.place.bus_id or "?",
            _shown(nic.place.numa),
            _shown(nic.gbits, " Gbit/s"),
            "up" if nic.up else "down",
        )
        for nic in machine.nics
    ]
    return columns([("NIC", "Kind", "Bus id", "NUMA", "Rate", "State"), *rows])


def _conclusions(machine: Machine) -> str:
    used = [transport(*pair) for pair in itertools.combinations(machine.gpus, 2)]
    ways = (
        f"{counted(used.count(name), 'pair')} by {way}"
        for name, way in _TRANSPORTS.items()
        if name in used
    )
    domains = (" ".join(_names(each)) for each in machine.nvlink_domains() if len(each) > 1)
    return columns(
        [
            ("Transports", "; ".join(ways)),
            ("NVLink domains", " | ".join(domains) or "none"),
            ("Ring order", " ".join(_names(machine.ring()))),
        ]
    )
