"""Moves arrays through the host's links: each donor broadcasts its stripe to all receivers."""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elastic_comm.backend.group import Group
from elastic_comm.core import _engine
from elastic_comm.core.arrays import as_numpy, wrap
from elastic_comm.core.calls import Purpose
from elastic_comm.training.transfer.parties import Parties
from elastic_comm.training.transfer.pieces import Checksums, Numbered, Piece, Segment, cut, deal
from elastic_comm.util.threads import run_all

PIECE_BYTES = 2 << 20  # Small enough to be hashed while it is still in the cache.
PACKED_BYTES_MAX = 128 << 10  # Up to here, copying an array costs less than a call of its own.
_ALIGNMENT = 16

Bytes = NDArray[np.uint8]


def move(
    group: Group, parties: Parties, common: Numbered, own: Numbered, checksums: Checksums | None
) -> None:
    """All donors have the `common` arrays. A receiver serves each donor on a thread."""
    stripes = deal(_pieces(common), _pieces(own), len(parties.donors))
    rank, jobs = group.generation.rank, []
    for donor, stripe in zip(parties.donors, stripes, strict=True):
        if stripe and (rank == donor or rank in parties.receivers):
            child = parties._replace(donors=[donor]).meet(group)
            jobs.append(functools.partial(_move_stripe, child, stripe, checksums))
    if len(jobs) == 1:
        jobs[0]()
    else:
        run_all(jobs, lambda: group.generation.revoke_because("failed to receive the state"))


def _pieces(arrays: Numbered) -> list[Piece]:
    small = [each for each in arrays if each[1].nbytes <= PACKED_BYTES_MAX]
    runs = [small, *([each] for each in arrays if each[1].nbytes > PACKED_BYTES_MAX)]
    return [piece for run in runs for piece in cut(run, PIECE_BYTES, _ALIGNMENT)]


def _move_stripe(group: Group, stripe: list[Piece], checksums: Checksums | None) -> None:
    buffer = np.zeros(max(piece.nbytes for piece in stripe), np.uint8)
    for segments, nbytes in stripe:
        view, offset, _, _, first_index = segments[0]
        data, address = buffer[:nbytes], buffer.ctypes.data
        if len(segments) == 1 and view.contiguous and view.device is None:
            segments, address = [], view.address + offset
            data = wrap(view.source, address, buffer.dtype, (nbytes,))
        # The donor hashes the next piece while the others hash the last.
        if group.rank == 0:
            _copy(segments, data, packing=True)
            checksum = _engine.checksum(address, nbytes, first_index) if checksums else 0
        group.spread(Purpose.STATE, data, 0)
        if group.rank != 0:
            checksum = _engine.checksum(address, nbytes, first_index)
            _copy(segments, data, packing=False)
        if checksums:
            checksums.add(checksum)


def _copy(segments: list[Segment], data: Bytes, *, packing: bool) -> None:
    address = data.ctypes.data
    for view, offset, nbytes, place, _ in segments:
        if view.device is not None:
            from elastic_comm.cuda.device.arrays import copy_bytes

            copy_bytes(view, offset, data[place : place + nbytes], to_host=packing)
        elif view.contiguous:
            ends = address + place, view.address + offset
            ctypes.memmove(*(ends if packing else ends[::-1]), nbytes)
        else:
            packed, first = (
                data[place : place + nbytes].view(view.dtype),
                offset // view.dtype.itemsize,
            )
            for block in _blocks(as_numpy(view), first, first + len(packed)):
                flat, packed = packed[: block.size].reshape(block.shape), packed[block.size :]
                np.copyto(*((flat, block) if packing else (block, flat)))


def _blocks(array: NDArray[Any], start: int, stop: int) -> Iterator[NDArray[Any]]:
    """Views that hold those elements, in C order."""
    row = array.size // len(array)
    while start < stop:
        index, within = divmod(start, row)
        if within or stop - start < row:
            count = min(row - within, stop - start)
            yield from _blocks(array[index], within, within + count)
        else:
            count = (stop - start) // row * row
            yield array[index : index + count // row]
        start += count
