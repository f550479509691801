"""Decides which backend takes a call. It needs no GPU, and `elastic-comm topo` asks it too.

All ranks of a call must come to the same answer, so a query holds only what they all know.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

from elastic_comm.backend.base import Backend
from elastic_comm.core.calls import P2P
from elastic_comm.cuda.device.abi import RANKS_MAX
from elastic_comm.dispatch import backends

# Below this, the hosts' part in a message through NCCL costs more than copying it through them.
NCCL_MESSAGE_BYTES_MIN = 1 << 20


class Query(NamedTuple):
    collective: int
    on_gpu: bool
    transports: Collection[str]
    size: int  # Of the group.
    shares_memory: bool  # The group's ranks do, or the two of a send or recv.
    message_bytes: int = 0  # Of a send or recv.
    # A group learns at its first call that its GPUs cannot map each other, not even in a ring.
    has_peer_access: bool = True
    has_own_processes: bool = True  # One thread that makes several ranks' calls cannot meet itself.


class Rule(NamedTuple):
    backend: Callable[[backends.Backends], Backend]
    applies: Callable[[Query], bool]
    why_through_host: str = ""  # Users are told once.


def _wants_nccl(query: Query) -> bool:
    """Beside `cuda`, it takes only what leaves a host."""
    transports = query.transports
    return "nccl" in transports and not ("cuda" in transports and query.shares_memory)


def _fits_kernels(query: Query) -> bool:
    return query.shares_memory and query.size <= RANKS_MAX


HOST_ARRAYS = Rule(backends.host, lambda q: not q.on_gpu)
RULES = [
    HOST_ARRAYS,
    Rule(
        backends.nccl_p2p,
        lambda q: q.message_bytes >= NCCL_MESSAGE_BYTES_MIN and _wants_nccl(q),
    ),
    Rule(backends.p2p, lambda q: q.collective in P2P and q.shares_memory),
    Rule(backends.host, lambda q: q.collective in P2P, "a message's two ranks do not share memory"),
    Rule(backends.nccl, _wants_nccl),
    Rule(backends.host, lambda q: "cuda" not in q.transports, "cuda is not among the transports"),
    Rule(backends.intranode, lambda q: _fits_kernels(q) and q.has_peer_access),
    Rule(
        backends.internode,
        lambda q: not _fits_kernels(q) or (not q.has_peer_access and q.has_own_processes),
    ),
]
FALLBACK = Rule(backends.host, lambda q: True)


def route(query: Query, declined: Collection[Rule] = ()) -> Rule:
    """The first rule that applies, of those that have not declined this call."""
    for rule in RULES:
        if rule.applies(query) and rule not in declined:
            return rule
    return FALLBACK
