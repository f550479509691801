"""Chooses the algorithm for a call, from nothing but what all ranks know alike."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from elastic_comm.algorithms.builder import Builder
from elastic_comm.algorithms.catalogue import ALGORITHMS, UNEVEN_ALL_TO_ALL, Algorithm
from elastic_comm.algorithms.cost import KIB, SIGNALS_MAX, SLICE_BYTES_MIN
from elastic_comm.algorithms.plan import POST_BYTES_MAX, SLICE_BYTES_MAX, Plan
from elastic_comm.algorithms.topology import Topology
from elastic_comm.core.calls import REDUCING, ROOTED, Collective

__all__ = ["Choice", "Offer", "Topology", "best_offer", "choose", "point_to_point"]

EAGER_BYTES_MAX = 32 * KIB - 1  # 16 KiB and the other sizes of its bit length, which share a plan.
POINT_TO_POINT_SLICE_BYTES = 256 * KIB
NEGLIGIBLE = 0.05  # The model cannot tell algorithms apart whose times differ by less.
_ANY_BYTES = 1 << 64
_CUT_INTO_PARTS = frozenset({Collective.ALL_REDUCE, Collective.REDUCE, Collective.BROADCAST})
_ROUND_ONCE_PER_HOST = frozenset({"one_shot", "two_shot", "hierarchical"})


class Choice(NamedTuple):
    algorithm: str
    plan: Plan
    slice_bytes: int
    by_mailbox: bool = False  # Each rank posts its input once, and sends nothing over its links.


class Offer(NamedTuple):
    algorithm: Algorithm
    nanoseconds: float
    slice_bytes: int


def choose(
    collective: Collective,
    topology: Topology,
    rank: int,
    *,
    root: int = 0,
    nbytes: int,
    narrow: bool,
    shallow: bool = False,
    forced: str = "auto",
    tuned: str | None = None,
    uneven: bool = False,
) -> Choice:
    """The plan of `rank`. See `best_offer` for the other arguments."""
    if topology.size == 1:
        return Choice("one_shot", _alone(collective), SLICE_BYTES_MAX)
    offer = best_offer(
        collective,
        topology,
        nbytes=nbytes,
        narrow=narrow,
        shallow=shallow,
        forced=forced,
        tuned=tuned,
        uneven=uneven,
    )
    plan = _plan(offer.algorithm, rank, topology, root if collective in ROOTED else 0)
    name = offer.algorithm.name
    by_mailbox = name == "one_shot" and not uneven and _fits_mailboxes(topology, nbytes)
    return Choice(name, plan, offer.slice_bytes, by_mailbox)


def best_offer(
    collective: Collective,
    topology: Topology,
    *,
    nbytes: int,
    narrow: bool = False,
    shallow: bool = False,
    forced: str = "auto",
    tuned: str | None = None,
    uneven: bool = False,
) -> Offer:
    """The cheapest algorithm for two ranks or more. It builds no plan.

    `nbytes` is the size of the message, or of the largest block, and only its bit length counts. In
    an `uneven` all_to_all it is no more than a guess. `narrow` says that the elements are floats of
    under 32 bits. `forced` yields where no algorithm of that name can make the call. With `shallow`
    a ring or chain is the last resort, even if forced: a partial average that is rounded at each of
    its many hops would lose subnormal numbers. `tuned` was measured to be the fastest. It yields to
    `forced`, and wherever the automatic choice would not consider that algorithm.
    """
    unbounded = uneven and collective == Collective.ALL_TO_ALL
    algorithms = UNEVEN_ALL_TO_ALL if unbounded else ALGORITHMS[collective]
    limit = 1 << nbytes.bit_length()
    if forced != "auto":
        tuned = None
    elif not uneven and _fits_mailboxes(topology, nbytes):
        forced = "one_shot"
    elif (topology.oversubscribed or topology.size == 2) and collective in ROOTED:
        forced = "one_shot"  # Sharing the root's work out only adds copies, with no core to spare.

    def offers(candidates: Iterable[Algorithm]) -> list[Offer]:
        found = []
        for algorithm in candidates:
            parts = parts_of(algorithm, collective, topology)
            largest = _ANY_BYTES if unbounded else limit // parts + SLICE_BYTES_MIN * (parts > 1)
            if quote := _estimate(algorithm, topology).quote(limit * 2 // 3 // parts, largest):
                found.append(Offer(algorithm, *quote))
        return found

    def offers_of_best_kind(candidates: Sequence[Algorithm]) -> list[Offer]:
        suitable = [a for a in candidates if _suits(a, topology, narrow and collective in REDUCING)]
        return (
            offers(a for a in suitable if a.name == tuned)
            or offers(a for a in candidates if a.name == forced)
            or offers(suitable)
        )

    preferred = [a for a in algorithms if not (shallow and a.is_chain)]
    found = offers_of_best_kind(preferred) or offers_of_best_kind(algorithms)
    if not found:
        amount = "uneven counts" if unbounded else f"{nbytes} bytes"
        raise ValueError(
            f"{Collective(collective).name.lower()} with {amount} among {topology.size} ranks "
            "needs more transfers at once than the engine allows; split the group or the message"
        )
    good_enough = (1 + NEGLIGIBLE) * min(offer.nanoseconds for offer in found)
    return next(offer for offer in found if offer.nanoseconds <= good_enough)


def parts_of(algorithm: Algorithm, collective: Collective, topology: Topology) -> int:
    """Into how many chunks it cuts the message, or a block."""
    return algorithm.route.parts(topology) if collective in _CUT_INTO_PARTS else 1


def point_to_point(sending: bool, peer: int, nbytes: int) -> Choice:
    """A small message goes at once. A larger one waits until its receiver has asked for it."""
    eager = nbytes <= EAGER_BYTES_MAX
    plan = _point_to_point(sending, peer, eager)
    return Choice("eager" if eager else "rendezvous", plan, POINT_TO_POINT_SLICE_BYTES)


def _fits_mailboxes(topology: Topology, nbytes: int) -> bool:
    """Whether a post holds a block for each rank, which also bounds what one rank has to read."""
    is_near = len(set(topology.domains)) == len(topology.by_host) == 1
    fits = topology.size <= SIGNALS_MAX and topology.size << nbytes.bit_length() <= POST_BYTES_MAX
    return topology.is_whole and is_near and fits


def _suits(algorithm: Algorithm, topology: Topology, rounds: bool) -> bool:
    hosts = len(topology.by_host)
    if algorithm.name == "hierarchical":
        return 1 < hosts < topology.size  # Otherwise it is one of the others.
    return not rounds or hosts == topology.size or algorithm.name in _ROUND_ONCE_PER_HOST


_estimate = lru_cache(maxsize=256)(Algorithm.estimate)
_plan = lru_cache(maxsize=256)(Algorithm.plan)


@lru_cache(maxsize=256)
def _point_to_point(sending: bool, peer: int, eager: bool) -> Plan:
    builder = Builder(-1, 2, 1, (0,) if sending else (), () if sending else (0,))
    if not eager:
        # The receiver asks, and the sender announces itself to one that looks for any sender.
        builder.signal(0, (peer,), (peer,))
    if sending:
        builder.send(0 if eager else 1, 0, (peer,))
    else:
        builder.receive(0 if eager else 1, 0, peer)
    return builder.plan()


def _alone(collective: Collective) -> Plan:
    if collective == Collective.BARRIER:
        return Builder(0, 1, 1, (), ()).plan()
    result = int(collective == Collective.ALL_TO_ALL)
    builder = Builder(0, 1, result + 1, (0,), (result,))
    builder.keep(0, result)
    return builder.plan()
