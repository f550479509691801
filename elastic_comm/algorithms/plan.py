"""Plans: what one rank sends, receives and reduces, in terms of chunks and not of bytes.

A message consists of numbered *parts*. The caller's input and output are each a row of parts, and
a *chunk* is one part in one buffer. The call gives the parts their lengths, so a plan serves every
message size.

A plan is a row of *stages*, and a send is received in the stage of the same number. Between two
ranks, the transfers of a stage pair up in the order in which each side lists them. A stage's sends
read chunks as they were before the stage; its combines run in the listed order.

The engine cuts each chunk into *slices* and pipelines them: at tick `t`, stage `k` works on slice
`t - k`. A tick ends when all of its sends are handed over and all of its combines have run.
"""

from enum import IntEnum
from typing import NamedTuple

# Limits of the engine. A tick may send, and may receive, at most TICK_BYTES_MAX; a send to several
# ranks counts once, and a transfer counts as a multiple of 4 KiB.
SLICE_BYTES_MAX = 1 << 20
TICK_BYTES_MAX = 4 << 20
POST_BYTES_MAX = 64 << 10  # What a rank can post in its mailbox.


class Buffer(IntEnum):
    INPUT = 0  # Never a target. In an in-place call it is the output's memory, part for part.
    OUTPUT = 1
    SCRATCH = 2  # Has room for any part. It holds a slice from its first write to its last read.


class Chunk(NamedTuple):
    buffer: Buffer
    part: int


class Send(NamedTuple):
    """Without a chunk, a signal: an empty transfer, made once and not for each slice."""

    chunk: Chunk | None
    ranks: tuple[int, ...]


class Combine(NamedTuple):
    """Reduces `sources` from left to right into `target`; a single source is copied.

    A source is a local chunk, or a rank whose next transfer is meant. Without a target it waits for
    those ranks' signals. Narrow floats add up in fp32 and are rounded once for each combine.
    In an average of them the engine scales each result so that it fits: see engine/reduce/reduce.h.

    A combine with a single remote source may land in its target at any time in the stage, so
    nothing else in that stage may read or write the target. Any other combine may overwrite a
    chunk that the stage sends.
    """

    target: Chunk | None
    sources: tuple[Chunk | int, ...]
    final: bool = False  # Its result holds every contribution, so an average divides here.


class Stage(NamedTuple):
    sends: tuple[Send, ...] = ()
    combines: tuple[Combine, ...] = ()


class Plan(NamedTuple):
    """One rank's share of a collective.

    How the `parts` get their lengths:

    - all_reduce, reduce, broadcast, send, recv: the message is cut into that many near-equal parts;
    - all_gather, reduce_scatter, gather, scatter: part `r` is rank `r`'s block;
    - all_to_all: part `r` is the block for rank `r`, and part `size + r` the block from it.
    """

    parts: int
    input: tuple[int, ...]
    output: tuple[int, ...]
    stages: tuple[Stage, ...]
