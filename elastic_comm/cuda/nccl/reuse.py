"""How a group comes by its NCCL communicator. All ranks decide that alike, from their greetings."""

import hashlib
import os
import socket
import struct
import uuid
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple, Self

from elastic_comm.cuda.nccl.library import version_name
from elastic_comm.errors import ConfigError
from elastic_comm.util.boot import boot_id

SHARING_FROM = 23000
_PROCESS = uuid.uuid4().bytes
_GREETING = struct.Struct("<16s16sI???QII")


class Way(StrEnum):
    INIT = "init"
    KEEP = "keep"
    SHRINK = "shrink"
    GROW = "grow"


class Greeting(NamedTuple):
    gpu: bytes
    process: bytes
    version: int
    may_share_gpu: bool
    can_shrink: bool
    can_grow: bool
    # Of the last communicator, if that is still sound: its generation, and this rank's place in it.
    parent: int = 0
    parent_rank: int = 0
    parent_size: int = 0

    def pack(self) -> bytes:
        return _GREETING.pack(*self)

    @classmethod
    def unpack(cls, row: bytes) -> Self:
        return cls(*_GREETING.unpack(row))


def introduce(gpu: bytes, version: int, *, can_shrink: bool, can_grow: bool) -> Greeting:
    """`gpu` is a UUID. As for NCCL, it is another GPU if the process poses as another host."""
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname() + boot_id()
    may_share = version >= SHARING_FROM and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    process = _digest(_PROCESS + str(os.getpid()).encode())
    place = _digest(os.fsencode(host) + gpu)
    return Greeting(place, process, version, may_share, can_shrink, can_grow)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def choose_way(ranks: Sequence[Greeting], name: Callable[[int], str]) -> Way:
    """Raises `ConfigError` for a group that NCCL cannot serve."""
    _require_fit(ranks, name)
    first = ranks[0]
    heirs = [each.parent_rank for each in ranks if each.parent == first.parent != 0]
    if len(heirs) == len(ranks) and heirs == sorted(heirs):
        if len(heirs) == first.parent_size:
            return Way.KEEP
        if all(each.can_shrink for each in ranks):
            return Way.SHRINK
    elders = [(each.parent, each.parent_rank) for each in ranks[: first.parent_size]]
    is_intact = heirs and elders == [(first.parent, rank) for rank in range(first.parent_size)]
    return Way.GROW if is_intact and all(each.can_grow for each in ranks) else Way.INIT


def _require_fit(ranks: Sequence[Greeting], name: Callable[[int], str]) -> None:
    processes: dict[bytes, int] = {}
    gpus: dict[bytes, int] = {}
    may_share = all(each.may_share_gpu for each in ranks)
    for rank, each in enumerate(ranks):
        if each.version != ranks[0].version:
            raise ConfigError(
                f"{name(0)} has NCCL {version_name(ranks[0].version)}, but {name(rank)} has "
                f"{version_name(each.version)}"
            )
        if (other := processes.setdefault(each.process, rank)) != rank:
            raise ConfigError(
                f"{name(other)} and {name(rank)} are one process, but the nccl transport needs "
                "one for each rank"
            )
        if (other := gpus.setdefault(each.gpu, rank)) != rank and not may_share:
            raise ConfigError(
                f"{name(other)} and {name(rank)} share a GPU, which NCCL refuses; give each a GPU "
                "of its own, or take nccl out of the transports"
            )
