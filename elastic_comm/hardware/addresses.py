"""Where a worker listens for its peers."""

import errno
import ipaddress
import os
import random
import socket
from collections.abc import Iterable

from elastic_comm.config import Config
from elastic_comm.config.name_filter import NameFilter
from elastic_comm.errors import ConfigError

ADDRESSES_MAX = 8
BACKLOG = 1024


def own_or_nccl(config: Config, setting: str, nccl_variable: str) -> tuple[str, str] | None:
    """The name and text of whichever is set. The project's own setting comes first."""
    if (value := getattr(config, setting)) is not None:
        return setting, str(value)
    text = os.environ.get(nccl_variable, "").strip()
    return (nccl_variable, text) if text else None


def parse_filter(name: str, text: str, *, ports: bool = False) -> NameFilter:
    try:
        return NameFilter.parse(text, ports=ports)
    except ValueError as problem:
        raise ConfigError(f"{name}={text!r} is not valid: {problem}") from None


def interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up, but for those that are valid on one link only."""
    import psutil

    up = {name for name, state in psutil.net_if_stats().items() if "up" in state.flags.split(",")}
    found = {
        name: [
            entry.address
            for entry in entries
            if entry.family == socket.AF_INET
            or (entry.family == socket.AF_INET6 and not _parsed(entry.address).is_link_local)
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name in up
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def candidates(config: Config, routed: str) -> list[str]:
    """The addresses to offer, best first. `routed` is the one that reaches the controller."""
    if config.address:
        return [config.address]
    if chosen := own_or_nccl(config, "interface", "NCCL_SOCKET_IFNAME"):
        addresses = _filtered(*chosen)
    elif _parsed(routed).is_loopback:
        return [routed]
    else:
        # A peer may have only the other family.
        addresses = next((each for each in interfaces().values() if routed in each), [routed])
    return sorted(addresses, key=routed.__ne__)[:ADDRESSES_MAX]


def listen(addresses: Iterable[str], port_range: tuple[int, int] | None) -> list[socket.socket]:
    """Passes over an address that cannot be bound, such as a tentative one, if another can."""
    listeners, problems = [], []
    for address in addresses:
        try:
            listeners.append(_listen(address, port_range))
        except OSError as problem:
            cause = str(problem.strerror).partition(" (while")[0]
            problems.append(f"cannot listen on address {address!r}: {cause}")
    if not listeners:
        raise ConfigError(problems[0])
    return listeners


def _parsed(address: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    return ipaddress.ip_address(address.partition("%")[0])


def _filtered(setting: str, text: str) -> list[str]:
    names, present = parse_filter(setting, text), interfaces()
    addresses = [address for name in present if names.allows(name) for address in present[name]]
    if not addresses:
        raise ConfigError(
            f"{setting}={text!r} leaves no interface that is up and has an address; "
            f"this host has {', '.join(present) or 'none'}"
        )
    if setting == "interface" and (unknown := names.unknown(list(present))):
        raise ConfigError(f"interface names {unknown[0]!r}, but this host has {', '.join(present)}")
    return [address for address in addresses if not _parsed(address).is_loopback] or addresses


def _listen(address: str, port_range: tuple[int, int] | None) -> socket.socket:
    family, *_, target = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    low, high = port_range or (0, 0)
    # From a random start, so that a replacement rarely takes the port of a worker that just died.
    count, start = high - low + 1, random.SystemRandom().randint(0, high - low)
    for offset in range(count):
        port = low + (start + offset) % count
        try:
            where = (target[0], port, *target[2:])
            return socket.create_server(where, family=family, backlog=BACKLOG)
        except OSError as problem:
            if problem.errno != errno.EADDRINUSE or not port_range:
                raise
    raise OSError(errno.EADDRINUSE, f"every port of port_range {low}-{high} is in use")
