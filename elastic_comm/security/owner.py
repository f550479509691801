"""Tells from the kernel's table of sockets which user of this host made a TCP connection."""

import asyncio
import contextlib
import ipaddress
import os
import struct
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address, IPv6Address

_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")
# The kernel hands a table out in pieces, and may skip a row when another socket closes meanwhile.
_READS_MAX = 3

Endpoint = tuple[IPv4Address | IPv6Address, int]


def is_owner(client: tuple[str, int], port: int) -> bool:
    """Whether that client of `port` runs on this host, as this process's user or as root."""
    key = _endpoint(*client)
    for _ in range(_READS_MAX):
        if users := _clients(port).get(key):
            return _are_owners(users)
    return False


class OwnerCheck:
    """`is_owner` for an event loop. Calls that wait together share one read of the table."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._turn = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "ec-owner")  # A read takes milliseconds.
        self._begun = self._finished = 0  # Numbers of reads.
        self._clients: dict[Endpoint, set[int]] = {}

    async def is_owner(self, client: tuple[str, int]) -> bool:
        key = _endpoint(*client)
        for _ in range(_READS_MAX):
            if users := (await self._read()).get(key):
                return _are_owners(users)
        return False

    async def _read(self) -> dict[Endpoint, set[int]]:
        # An earlier read will not do, since the client's port may have been somebody else's then.
        outdated = self._begun
        async with self._turn:
            if self._finished <= outdated:
                self._begun += 1
                self._clients = await asyncio.wrap_future(self._thread.submit(_clients, self._port))
                self._finished = self._begun
            return self._clients


def _are_owners(users: set[int]) -> bool:
    return users <= {os.geteuid(), 0}


def _clients(port: int) -> dict[Endpoint, set[int]]:
    """The users of the sockets that are connected to `port`, by those sockets' own addresses."""
    found = defaultdict(set)
    wanted = f":{port:04X}"
    for table in _TABLES:
        # A kernel without IPv6 has no table for it.
        with contextlib.suppress(FileNotFoundError), open(table, encoding="utf-8") as rows:
            for fields in (row.split() for row in rows if wanted in row):
                local, remote, user, inode = fields[1], fields[2], fields[7], fields[9]
                # A socket that has been closed has no inode, and is listed as root's.
                if remote.endswith(wanted) and inode != "0":
                    found[_parse(local)].add(int(user))
    return found


def _parse(text: str) -> Endpoint:
    """The address is printed as 32-bit words in this machine's byte order."""
    address, port = text.split(":")
    words = [int(address[at : at + 8], 16) for at in range(0, len(address), 8)]
    return _endpoint(struct.pack(f"={len(words)}I", *words), int(port, 16))


def _endpoint(host: str | bytes, port: int) -> Endpoint:
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address, port
