"""Chooses whether a group reuses its last NCCL communicator. All ranks come to the same choice."""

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
_PEER_INFO = struct.Struct("<16s16sI???QII")


class SetUpMethod(StrEnum):
    INIT = "init"
    KEEP = "keep"
    SHRINK = "shrink"
    GROW = "grow"


class PeerInfo(NamedTuple):
    gpu: bytes
    process: bytes
    version: int
    may_share_gpu: bool
    can_shrink: bool
    can_grow: bool
    # The last communicator's generation, rank and size, if that communicator is still usable.
    parent: int = 0
    parent_rank: int = 0
    parent_size: int = 0

    def pack(self) -> bytes:
        return _PEER_INFO.pack(*self)

    @classmethod
    def unpack(cls, row: bytes) -> Self:
        return cls(*_PEER_INFO.unpack(row))


def own_peer_info(gpu: bytes, version: int, *, can_shrink: bool, can_grow: bool) -> PeerInfo:
    """`gpu` is a UUID. As in NCCL, it counts as another GPU under another NCCL_HOSTID."""
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname() + boot_id()
    may_share = version >= SHARING_FROM and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    process = _digest(_PROCESS + str(os.getpid()).encode())
    place = _digest(os.fsencode(host) + gpu)
    return PeerInfo(place, process, version, may_share, can_shrink, can_grow)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def choose_method(ranks: Sequence[PeerInfo], name: Callable[[int], str]) -> SetUpMethod:
    """Raises `ConfigError` for a group that NCCL cannot serve."""
    _require_fit(ranks, name)
    first = ranks[0]
    parent_ranks = [each.parent_rank for each in ranks if each.parent == first.parent != 0]
    if len(parent_ranks) == len(ranks) and parent_ranks == sorted(parent_ranks):
        if len(parent_ranks) == first.parent_size:
            return SetUpMethod.KEEP
        if all(each.can_shrink for each in ranks):
            return SetUpMethod.SHRINK
    leading = [(each.parent, each.parent_rank) for each in ranks[: first.parent_size]]
    is_intact = parent_ranks and leading == [
        (first.parent, rank) for rank in range(first.parent_size)
    ]
    return (
        SetUpMethod.GROW if is_intact and all(each.can_grow for each in ranks) else SetUpMethod.INIT
    )


def _require_fit(ranks: Sequence[PeerInfo], name: Callable[[int], str]) -> None:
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
