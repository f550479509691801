"""Decides which backend takes a call. It needs no GPU, and `elastic-comm topo` asks it too.

All ranks of a call must come to the same answer, so a query holds only what they all know.
"""

import weakref
from collections.abc import Callable, Collection
from typing import NamedTuple

from elastic_comm.backend.base import Backend
from elastic_comm.backend.group import Group
from elastic_comm.backend.tuned import choice_for
from elastic_comm.config import tuning
from elastic_comm.core.calls import HALF_FLOATS, P2P, Collective, Signature, dtype_of
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device.abi import RANKS_MAX
from elastic_comm.dispatch import backends

# Below this, the hosts' part in a message through NCCL costs more than copying it through them.
NCCL_MESSAGE_BYTES_MIN = 1 << 20
_ALL_REDUCE = int(Collective.ALL_REDUCE)


class Query(NamedTuple):
    collective: int
    on_gpu: bool
    transports: Collection[str]
    size: int  # Of the group.
    shares_memory: bool  # The group's ranks do, or the two of a send or recv.
    message_bytes: int = 0  # Of a send or recv.
    has_own_processes: bool = True  # One thread that makes several ranks' calls cannot meet itself.
    tuned: str | None = None  # From `tuned_path`.


class Rule(NamedTuple):
    backend: Callable[[backends.Backends], Backend]
    applies: Callable[[Query], bool]
    why_through_host: str = ""  # Users are told once.


def _wants_nccl(query: Query) -> bool:
    """Beside `cuda`, it takes only what leaves a host, unless a table knows better."""
    transports = query.transports
    if query.tuned and "cuda" in transports and query.has_own_processes:
        return tuning.is_nccl(query.tuned)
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
    Rule(backends.p2p, lambda q: q.collective in P2P),
    Rule(backends.nccl, _wants_nccl),
    Rule(backends.host, lambda q: "cuda" not in q.transports, "cuda is not among the transports"),
    Rule(backends.intranode, _fits_kernels),
    Rule(backends.internode, lambda q: not _fits_kernels(q)),
]
FALLBACK = Rule(backends.host, lambda q: True)


def route(query: Query, declined: Collection[Rule] = ()) -> Rule:
    """The first rule that applies, of those that have not declined this call."""
    for rule in RULES:
        if rule.applies(query) and rule not in declined:
            return rule
    return FALLBACK


def engine_takes_host_arrays() -> bool:
    """Whether they need no routing, and may take the engine's fast path."""
    return RULES[0] is HOST_ARRAYS


def tuned_path(table: tuning.Table | None, signature: Signature) -> str | None:
    """The table's choice for a GPU call. NCCL gets none that takes more bytes than were timed."""
    choice = choice_for(table, signature)
    if tuning.is_nccl(choice) and signature.dtype not in HALF_FLOATS:
        from elastic_comm.cuda.nccl.plans import Halves, bytes_of, wire_type

        if bytes_of(wire_type(signature, Halves.ALL_IN_FP32)) > dtype_of(signature.dtype).itemsize:
            return None
    return choice


class Router:
    """Routes the calls of one communicator, and remembers the rules of each group's collectives.

    `suits_nccl` says whether NCCL can use a call's stream, as it cannot while a graph is captured.
    """

    def __init__(self, transports: Collection[str], suits_nccl: Callable[[Call], bool]) -> None:
        self._transports, self._suits_nccl = transports, suits_nccl
        self._known: weakref.WeakKeyDictionary[Group, dict[tuple[int, bool, str | None], Rule]]
        self._known = weakref.WeakKeyDictionary()

    def rule_for(self, group: Group, call: Call, declined: Collection[Rule] = ()) -> Rule:
        view, collective = call.input or call.output, call.signature.collective
        on_gpu = view is not None and view.device is not None
        if collective in P2P and view is not None:
            domains = group.topology.domains
            is_near = domains[call.peer] == domains[group.rank]
            return route(self._query(group, collective, on_gpu, is_near, view.nbytes), declined)
        tuned = tuned_path(group.gpu_table, call.signature) if group.gpu_table and on_gpu else None
        if tuning.is_nccl(tuned) and "cuda" in self._transports and not self._suits_nccl(call):
            tuned = None
        if not declined:
            return self._rule_of(group, collective, on_gpu, tuned)
        return route(
            self._query(group, collective, on_gpu, group.shares_memory, 0, tuned), declined
        )

    def usual_gpu_rule(self, group: Group) -> Rule:
        """For the collectives on which no table has a say."""
        return self._rule_of(group, _ALL_REDUCE, True, None)

    def gpu_rule_for(self, group: Group, signature: Signature) -> Rule:
        """For a collective, on a stream that NCCL can use."""
        tuned = tuned_path(group.gpu_table, signature)
        return self._rule_of(group, signature.collective, True, tuned)

    def _rule_of(self, group: Group, collective: int, on_gpu: bool, tuned: str | None) -> Rule:
        known = self._known.get(group) or self._known.setdefault(group, {})
        if (rule := known.get(key := (collective, on_gpu, tuned))) is None:
            query = self._query(group, collective, on_gpu, group.shares_memory, 0, tuned)
            rule = known[key] = route(query)
        return rule

    def _query(
        self,
        group: Group,
        collective: int,
        on_gpu: bool,
        shares_memory: bool,
        nbytes: int,
        tuned: str | None = None,
    ) -> Query:
        ranks = group.size, shares_memory, nbytes, group.has_own_processes
        return Query(collective, on_gpu, self._transports, *ranks, tuned)
