"""Checks a call's arguments and allocates its result, before anything is sent."""

import math
import operator
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from elastic_comm.core.arrays import View, allocate, describe, library_of, overlap
from elastic_comm.core.calls import REDUCTIONS, Collective, Purpose, Reduction, Signature, code_of

Counts = Sequence[int] | None


class Call(NamedTuple):
    signature: Signature
    input: View | None = None
    output: View | None = None
    lengths: tuple[int, ...] = ()  # Elements in each part of the plan, where they are uneven.
    peer: int = 0  # Of a send or recv.
    result: Any = None


class Place(NamedTuple):
    """The caller's place in its group."""

    rank: int
    size: int

    def other(self, rank: Any, name: str) -> int:
        try:
            index = operator.index(rank)
        except TypeError:
            raise TypeError(f"{name} must be an integer, not {type(rank).__name__}") from None
        if not 0 <= index < self.size:
            raise ValueError(f"{name}={index} is not a rank from 0 to {self.size - 1}")
        return index


def barrier() -> Call:
    return Call(Signature(Collective.BARRIER))


def whole(collective: Collective, place: Place, x: Any, out: Any, op: str, root: Any) -> Call:
    """all_reduce, reduce and broadcast."""
    root = place.other(root, "root")
    at_root = place.rank == root
    if collective is Collective.REDUCE and not at_root:
        source = _describe(x, "x")
        return Call(_sign(collective, source, source.elements, op, root), source)
    if out is None:
        only_read = collective is Collective.BROADCAST and at_root
        source = target = _describe(x, "x", writable=not only_read)
    else:
        source = _describe(x, "x")
        target = _output(out, source, source.shape, alias_at=0)
    signature = _sign(collective, source, source.elements, op, root)
    return Call(signature, source, target, result=x if out is None else out)


def join(collective: Collective, place: Place, x: Any, out: Any, root: Any, counts: Counts) -> Call:
    """all_gather and gather."""
    root = place.other(root, "root")
    source = _describe(x, "x")
    own_rows, *row = source.shape or (1,)
    rows = (own_rows,) * place.size if counts is None else _counts(counts, place, "counts")
    if rows[place.rank] != own_rows:
        raise ValueError(f"x has {own_rows} rows, but counts gives this rank {rows[place.rank]}")
    signature, lengths = _sign_blocks(collective, source, rows, math.prod(row), "sum", root)
    if collective is Collective.GATHER and place.rank != root:
        return Call(signature, source, None, lengths)
    shape = (sum(rows), *row)
    out = _allocate_like(x, source, shape) if out is None else out
    own_offset = sum(rows[: place.rank]) * math.prod(row)
    return Call(signature, source, _output(out, source, shape, own_offset), lengths, result=out)


def cut(
    collective: Collective, place: Place, x: Any, out: Any, op: str, root: Any, counts: Counts
) -> Call:
    """reduce_scatter and scatter."""
    root = place.other(root, "root")
    if collective is Collective.SCATTER and place.rank != root and x is None:
        return _scatter_off_root(place, out, root, counts)
    source = _describe(x, "x")
    rows, row = _split(source, counts, place, "counts"), source.shape[1:]
    signature, lengths = _sign_blocks(collective, source, rows, math.prod(row), op, root)
    shape = (rows[place.rank], *row)
    out = _allocate_like(x, source, shape) if out is None else out
    own_offset = sum(rows[: place.rank]) * math.prod(row)
    return Call(signature, source, _output(out, source, shape, -own_offset), lengths, result=out)


def _scatter_off_root(place: Place, out: Any, root: int, counts: Counts) -> Call:
    if out is None:
        raise ValueError("off the root, scatter needs out, or an x shaped like the root's")
    target = _describe(out, "out", writable=True)
    own_rows, *row = target.shape or (1,)
    rows = (own_rows,) * place.size if counts is None else _counts(counts, place, "counts")
    if rows[place.rank] != own_rows:
        raise ValueError(f"out has {own_rows} rows, but counts gives this rank {rows[place.rank]}")
    signature, lengths = _sign_blocks(Collective.SCATTER, target, rows, math.prod(row), "sum", root)
    return Call(signature, None, target, lengths, result=out)


def all_to_all(place: Place, x: Any, out: Any, send_counts: Counts, recv_counts: Counts) -> Call:
    if (send_counts is None) != (recv_counts is None):
        raise ValueError("send_counts and recv_counts must be given together")
    source = _describe(x, "x")
    sent, row = _split(source, send_counts, place, "send_counts"), source.shape[1:]
    received = sent if recv_counts is None else _counts(recv_counts, place, "recv_counts")
    if sent[place.rank] != received[place.rank]:
        raise ValueError("send_counts and recv_counts differ in what this rank sends to itself")
    shape, per_row = (sum(received), *row), math.prod(row)
    out = _allocate_like(x, source, shape) if out is None else out
    target = _output(out, source, shape, alias_at=None)
    if send_counts is None:
        signature = _sign(Collective.ALL_TO_ALL, source, sent[0] * per_row)
        return Call(signature, source, target, result=out)
    # No rank knows all the counts, so the engine compares them pair by pair.
    signature = _sign(Collective.ALL_TO_ALL, source, per_row)._replace(counts_digest=1)
    return Call(signature, source, target, tuple(n * per_row for n in sent + received), result=out)


def send(place: Place, x: Any, dst: Any) -> Call:
    source = _describe(x, "x")
    signature = _sign(Collective.SEND, source, source.elements)
    return Call(signature, source, None, peer=_partner(place, dst, "dst"))


def recv(place: Place, x: Any, src: Any) -> Call:
    target = _describe(x, "x", writable=True)
    signature = _sign(Collective.RECV, target, target.elements)
    return Call(signature, None, target, peer=_partner(place, src, "src"), result=x)


def _describe(x: Any, name: str, *, writable: bool = False) -> View:
    return describe(x, name, writable=writable, may_be_negated=True)


def _partner(place: Place, rank: Any, name: str) -> int:
    if place.other(rank, name) == place.rank:
        raise ValueError(f"{name}={rank} is this rank itself")
    return operator.index(rank)


def _sign(
    collective: Collective, view: View, elements: int, op: str = "sum", root: int = 0
) -> Signature:
    reduction = REDUCTIONS.get(op) if isinstance(op, str) else None
    if reduction is None:
        raise ValueError(f"op={op!r} is not one of {', '.join(REDUCTIONS)}")
    if reduction is Reduction.AVG and view.dtype == np.bool_:
        raise TypeError("op='avg' is not defined for bool")
    purpose = Purpose.HOST if view.device is None else Purpose.CUDA
    return Signature(collective, code_of(view.dtype), reduction, purpose, root, elements)


def _sign_blocks(
    collective: Collective, view: View, rows: tuple[int, ...], per_row: int, op: str, root: int
) -> tuple[Signature, tuple[int, ...]]:
    signature = _sign(collective, view, max(rows) * per_row, op, root)
    if min(rows) * per_row == signature.elements:
        return signature, ()
    lengths = tuple(n * per_row for n in rows)
    digest = zlib.crc32(np.array(lengths, np.uint64).tobytes()) or 1
    return signature._replace(counts_digest=digest), lengths


def _counts(counts: Sequence[int], place: Place, name: str) -> tuple[int, ...]:
    try:
        rows = tuple(operator.index(count) for count in counts)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers") from None
    if len(rows) != place.size or min(rows) < 0:
        raise ValueError(f"{name} must have a count of 0 or more for each of {place.size} ranks")
    return rows


def _split(view: View, counts: Counts, place: Place, name: str) -> tuple[int, ...]:
    if not view.shape:
        raise ValueError("x has no axis to split")
    if counts is None:
        if view.shape[0] % place.size:
            raise ValueError(
                f"x has {view.shape[0]} rows, which {place.size} ranks cannot share evenly; "
                f"give {name}"
            )
        return (view.shape[0] // place.size,) * place.size
    rows = _counts(counts, place, name)
    if sum(rows) != view.shape[0]:
        raise ValueError(f"{name} adds up to {sum(rows)}, but x has {view.shape[0]} rows")
    return rows


def _allocate_like(x: Any, view: View, shape: tuple[int, ...]) -> Any:
    return allocate(library_of(x), shape, view.dtype, view.device)


def _output(out: Any, source: View, shape: tuple[int, ...], alias_at: int | None) -> View:
    """`source` may overlap the output only by starting `alias_at` elements after its start."""
    target = _describe(out, "out", writable=True)
    if target.dtype != source.dtype:
        raise TypeError(f"out has type {target.dtype}, but x has {source.dtype}")
    if target.device != source.device:
        raise ValueError("x and out are on different devices")
    if target.shape != shape:
        raise ValueError(f"out has shape {target.shape}, but the result has {shape}")
    if overlap(source, target):
        same_layout = (source.contiguous and target.contiguous) or (
            (source.shape, source.strides) == (target.shape, target.strides)
        )
        offset = (source.address - target.address) / source.dtype.itemsize
        if not same_layout or offset != alias_at:
            raise ValueError("x and out overlap, other than by this rank's part being in its place")
    return target
