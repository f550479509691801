"""A model of what the GPU kernels ask of the links between separate GPUs. It needs no GPU.

    python benchmarks/gpu_links.py

It follows the plans of all ranks, under default settings and with peer access between all GPUs, and
says which cells miss the targets. Its bytes leave out headers and flags.
"""

import argparse
import functools
import re
from typing import NamedTuple

from elastic_comm.config.parsers import parse_bytes
from elastic_comm.core.calls import IN_BLOCKS, P2P, TYPE_NAMES, Collective, Signature
from elastic_comm.cuda import source_of
from elastic_comm.cuda.intranode import plans, traffic
from elastic_comm.cuda.intranode.plans import KernelProtocol, Planned
from elastic_comm.tools.bench.report import size_text
from elastic_comm.tools.topo.matrix import columns

COLLECTIVES = [each for each in Collective if each not in (*P2P, Collective.BARRIER)]
RANKS = range(2, 9)
SMALL_BYTES, LARGE_BYTES = 1 << 10, 256 << 20
BYTES_TARGET, ONE_WAY_TRIPS_TARGET = 1.1, 1

# All that the model takes from reading the kernels, and not from a plan: each fact, with code in
# kernels/ that shows it. A test fails once that code has gone, so that the fact is read again.
FACTS = {
    "A rank stages in its own slots, and its peers read from there": (
        ("phases.cuh", "staged_.piece.copy_to(channel_.own_slot("),
        ("phases.cuh", "channel.slot_of(rank, cell)"),
    ),
    "A reduction reads the rank's own part or share, if it has one, from every other rank": (
        ("reduce.cu", "const u32 packs = keeps ? result_.packs() : own_.packs();"),
        ("sums.cuh", "rank == group.rank ? own : round.from(rank)"),
    ),
    "In two hops, a broadcast reads the rank's share from the root": (
        ("move.cu", "fetch_and_share(round.from(plan_.root), shared);"),
    ),
    "Besides, a rank reads the part of each of its sources from that source": (
        ("move.cu", "round.from(has_two_hops() ? plan_.root : peer_.rank)"),
        ("phases.cuh", "collect(channel_.slot(source, passed,"),
    ),
    "An LL line is a pack with one word and its tag, and is written to each target": (
        ("channel.cuh", "store_whole(&line, Pack{word, tag_of(group_.epoch) ^ word});"),
        ("ll.cuh", "LLLine& line = group.outboxes[target]->lines[index];"),
        ("dense.cuh", "channel.send(group.outboxes[rank]->lines[line], word);"),
    ),
    "Headers and flags are written to the peer": (
        ("channel.cuh", "send(outbox_->headers[buffer(calls_)].digest, digest_for_peer());"),
        ("channel.cuh", "&group_.outboxes[signals_ ? rank : 0]->progress[blockIdx.x].flag;"),
    ),
    "Each phase but the first waits for flags, and then reads": (
        ("phases.cuh", "if (!channel_.wait()) return kFailed;"),
        ("one_round.cuh", "if (!channel_.wait()) return false;"),
    ),
}
# What each wait loads, or the source of its address. An inbox is at home, and between GPUs with
# peer access no LL line is shared.
POLLS = (
    ("channel.cuh", r"load_acquire\(&(\w+)->progress\[blockIdx.x\].flag\)"),
    ("channel.cuh", r"CallHeader& header\(\) const \{ return (\w+)->headers"),
    ("channel.cuh", r"load_relaxed\(&group_.(\w+)\[peer\]->progress\[blockIdx.x\].first_epoch\)"),
    ("ll.cuh", r"->shared : group.(\w+)\[first \+ k\];"),
    ("context_switch.cu", r"load_relaxed\(&group.(\w+)\[peer\]->progress\[channel\].ended\)"),
)


class Load(NamedTuple):
    """Of one call. `sent` and `received` are the bytes through each GPU's port."""

    protocol: str
    sent: list[int]
    received: list[int]
    least_sent: (
        float  # What the busiest port must carry, with no multicast and no sums in a switch.
    )
    least_received: float
    trips: int  # One-way trips that depend on each other. A read takes two.

    @property
    def ratios(self) -> tuple[float, float]:
        return max(self.sent) / self.least_sent, max(self.received) / self.least_received


def load_of(collective: Collective, size: int, nbytes: int) -> Load:
    """`nbytes` is that of the message, or of one block. The root is rank 0."""
    signature = Signature(collective, TYPE_NAMES.index("uint8"), elements=nbytes)
    geometry = plans.geometry_for(0, size, plans.CHANNELS_ACROSS_GPUS, False, "auto")
    planned = plans.plan_for(geometry, signature, (), False)
    sent, received = [0] * size, [0] * size
    for source, target, amount in traffic.transfers_of(geometry, signature):
        assert source is not None and target is not None
        sent[source] += amount
        received[target] += amount
    least = (nbytes * each for each in _least(collective, size))
    return Load(plans.name_of(planned), sent, received, *least, _trips(planned))


def _trips(planned: Planned) -> int:
    return 1 if planned.protocol is KernelProtocol.LL else 3 * (planned.phases - 1)


def code_in(file: str) -> str:
    return " ".join(source_of(file).split())


@functools.cache
def polls_at_home() -> bool:
    found = (re.findall(pattern, code_in(file)) for file, pattern in POLLS)
    return all(names and {*names} <= {"inboxes", "inbox_"} for names in found)


def _least(collective: Collective, size: int) -> tuple[float, float]:
    """Out of and into the busiest port, for each byte of the message or of a block."""
    if collective is Collective.ALL_REDUCE:
        return (2 * (size - 1) / size,) * 2
    blocks = size - 1 if collective in IN_BLOCKS else 1
    return (
        1 if collective is Collective.GATHER else blocks,
        1 if collective is Collective.SCATTER else blocks,
    )


def misses(large: Load, small: Load) -> list[str]:
    missed = {
        "bytes": max(large.ratios) > BYTES_TARGET,
        "trips": small.trips > ONE_WAY_TRIPS_TARGET,
        "polling": not polls_at_home(),
    }
    return [name for name, is_missed in missed.items() if is_missed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--large", type=parse_bytes, default=LARGE_BYTES, metavar="SIZE")
    parser.add_argument("--small", type=parse_bytes, default=SMALL_BYTES, metavar="SIZE")
    options = parser.parse_args()
    large_text, small_text = size_text(options.large), size_text(options.small)
    print(f"Bytes through each GPU's port, for each byte of a message or block of {large_text}.")
    print(f"Targets: at most {BYTES_TARGET}x the least bytes; {ONE_WAY_TRIPS_TARGET} one-way trip")
    print(f"for {small_text}, where a read takes two; no polling of a peer's memory.\n")
    heading = ("collective", "ranks", "large", "out of each", "x least", "into each", "x least")
    rows = [(*heading, "small", "trips", "polls", "misses")]
    missed: list[str] = []
    for collective in COLLECTIVES:
        for size in RANKS:
            large, small = (load_of(collective, size, n) for n in (options.large, options.small))
            cells = [collective.name.lower(), str(size), large.protocol]
            for ports, ratio in zip((large.sent, large.received), large.ratios, strict=True):
                cells += [" ".join(f"{n / options.large:.3g}" for n in ports), f"{ratio:.2f}"]
            polled = "at home" if polls_at_home() else "a peer"
            missed += (own := misses(large, small))
            rows.append((*cells, small.protocol, str(small.trips), polled, ", ".join(own)))
    print(columns(rows), end="\n\n")
    for name in ("bytes", "trips", "polling"):
        print(f"{name}: {missed.count(name)} of {len(rows) - 1} cells miss the target")


if __name__ == "__main__":
    main()
