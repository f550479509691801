"""Times pairs of ranks, and names those that are far slower than others linked in the same way."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from elastic_comm.api.communicator import Communicator
from elastic_comm.backend.members import same_domain
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.tools.doctor.findings import Finding, Level, listed, problem
from elastic_comm.tools.topo.matrix import counted

SLOWER_FACTOR = 3
ROUNDS_MAX = 15
SUSPECTS_MAX = 16
BYTES_MIN, BYTES_MAX = 64 << 10, 16 << 20
TRANSFER_SECONDS = 0.02  # A transfer that lasts this long is large enough.
REPEATS = 3
_ACROSS = "between hosts"

Pair = tuple[int, int]  # Sender and receiver.


def check_speeds(comm: Communicator, members: Sequence[pb.Member]) -> list[Finding]:
    """Every rank calls this, and gets the same answer."""
    buffer = np.ones(BYTES_MAX, np.uint8)
    rates = _all_at_once(comm, buffer)
    by_kind: defaultdict[str, dict[Pair, float]] = defaultdict(dict)
    for (sender, receiver), rate in rates.items():
        by_kind[_kind(members[sender], members[receiver])][sender, receiver] = rate
    findings = []
    for kind, alike in by_kind.items():
        # Not the median, which one slow host among three would pull down.
        usual = sorted(alike.values())[len(alike) * 3 // 4]
        suspects = sorted(
            (p for p in alike if alike[p] * SLOWER_FACTOR < usual), key=alike.__getitem__
        )
        # Pairs that ran at the same time may have held each other up, so each runs again alone.
        again = {pair: _alone(comm, buffer, pair) for pair in suspects[:SUSPECTS_MAX]}
        slow = {pair: rate for pair, rate in again.items() if rate * SLOWER_FACTOR < usual}
        if slow:
            finding = _slow_finding(slow, usual, len(suspects) - len(again), members)
            # Within a host, cores that share a cache may well be that much faster than others.
            findings.append(finding if kind == _ACROSS else finding._replace(level=Level.WARNING))
        else:
            low, high = (_rate_text(each((alike | again).values())) for each in (min, max))
            text = f"{counted(len(alike) // 2, 'pair')} {kind}, timed both ways: {low} to {high}"
            findings.append(Finding(Level.OK, "speed", text))
    return findings


def partners(rank: int, size: int) -> Iterator[int | None]:
    """A round-robin tournament, or evenly spaced rounds of it. None sits a round out."""
    turning = size - 1 + size % 2  # With an even size, the last rank stays out of the circle.
    rounds = min(turning, ROUNDS_MAX)
    for turn in (index * turning // rounds for index in range(rounds)):
        partner = turn if rank == turning else (2 * turn - rank) % turning
        if partner == rank:
            partner = turning
        yield partner if partner < size else None


def _kind(one: pb.Member, other: pb.Member) -> str:
    if same_domain(one, other):
        return "in shared memory"
    return "within a host" if one.host == other.host else _ACROSS


def _all_at_once(comm: Communicator, buffer: np.ndarray) -> dict[Pair, float]:
    sent = []
    for partner in partners(comm.rank, comm.size):
        comm.barrier()
        rate = 0.0
        if partner is not None:
            for pair in sorted([(comm.rank, partner), (partner, comm.rank)]):
                rate += _take_part(comm, buffer, pair)
        sent.append((comm.rank, -1 if partner is None else partner, rate))
    rows = comm.all_gather(np.array(sent, np.float64))
    return {(int(a), int(b)): float(rate) for a, b, rate in rows if b >= 0}


def _alone(comm: Communicator, buffer: np.ndarray, pair: Pair) -> float:
    rate = _take_part(comm, buffer, pair) if comm.rank in pair else 0.0
    return float(comm.all_reduce(np.array([rate]))[0])


def _take_part(comm: Communicator, buffer: np.ndarray, pair: Pair) -> float:
    """The best rate in bytes a second on the sender, and 0 on the receiver."""
    sender, receiver = pair
    word = np.zeros(1, np.int64)
    if comm.rank == receiver:
        while nbytes := int(comm.recv(word, sender)[0]):
            comm.send(word, sender)
            comm.recv(buffer[:nbytes], sender)
            comm.send(word, sender)
        return 0.0

    def seconds_for(nbytes: int) -> float:
        comm.send(np.array([nbytes], np.int64), receiver)
        comm.recv(word, receiver)
        start = time.perf_counter()
        comm.send(buffer[:nbytes], receiver)
        comm.recv(word, receiver)
        return time.perf_counter() - start

    nbytes = BYTES_MIN
    while True:
        seconds = seconds_for(nbytes)
        # One hiccup must not end the search at a size that shows only latency.
        if seconds >= TRANSFER_SECONDS or nbytes == BYTES_MAX:
            seconds = min(seconds, *(seconds_for(nbytes) for _ in range(REPEATS - 1)))
            if seconds >= TRANSFER_SECONDS or nbytes == BYTES_MAX:
                break
        nbytes *= 4
    comm.send(np.zeros(1, np.int64), receiver)
    return nbytes / seconds


def _rate_text(rate: float) -> str:
    return f"{rate * 8 / 1e9:.3g} Gbit/s"


def _slow_finding(
    slow: Mapping[Pair, float], usual: float, untried: int, members: Sequence[pb.Member]
) -> Finding:
    def name(rank: int) -> str:
        return f"rank {rank} on {members[rank].host}"

    pairs = listed(f"{name(a)} to {name(b)} {_rate_text(rate)}" for (a, b), rate in slow.items())
    text = f"where others reach {_rate_text(usual)}, these are far slower: {pairs}"
    if untried:
        text += f"; {untried} more seemed slow, and were not timed again"
    ends = Counter(host for pair in slow for host in {members[rank].host for rank in pair})
    common = [host for host, count in ends.items() if count == len(slow)]
    where = f"{common[0]}, which is in each of them" if len(common) == 1 else listed(ends)
    return problem(
        "speed",
        text,
        f"Look at {where}: the rate and errors of the link, its cable and switch port, traffic "
        "shaping (`tc qdisc`), and other load on the network or the cores.",
    )
