"""Sends a state from one member to others, a piece at a time, and checks it by hash."""

import struct
from collections.abc import Callable, Iterator

import numpy as np
import xxhash
from numpy.typing import NDArray

from elastic_comm.backend.group import Group
from elastic_comm.core.arrays import View, as_numpy
from elastic_comm.core.calls import Purpose
from elastic_comm.membership.lifecycle import Position
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.entries import Flat, State

# Small enough to be hashed while it is still in the cache.
PIECE_BYTES = 2 << 20

Bytes = NDArray[np.uint8]


def digest_of(worker: Worker, flat: Flat, position: Position) -> bytes:
    digest = _start_digest(flat.manifest, position)
    for view in flat.arrays:
        for piece in _pieces(worker, view, filling=False):
            digest.update(piece.data)
    return digest.digest()


def donate(worker: Worker, group: Group, state: State | Snapshot, position: Position) -> None:
    """For the group's rank 0, while the others `receive`."""
    flat = state.flatten()
    spread_bytes(group, flat.manifest, 0)
    digest = _spread_arrays(worker, group, flat.manifest, flat.arrays, position)
    spread_bytes(group, digest, 0)


def receive(
    worker: Worker,
    group: Group,
    state: State,
    position: Position,
    before_writing: Callable[[], None] = lambda: None,
) -> None:
    """Fills `state` in place. After an error it may be half filled."""
    manifest = spread_bytes(group, b"", 0)
    arrays, _, load = state.receiver(manifest, worker.dispatcher.device)
    before_writing()
    digest = _spread_arrays(worker, group, manifest, arrays, position)
    if spread_bytes(group, b"", 0) != digest:
        group.generation.revoke_because("received a damaged state")
        raise group.error("steps()")
    load()


def _spread_arrays(
    worker: Worker, group: Group, manifest: bytes, arrays: list[View], position: Position
) -> bytes:
    digest = _start_digest(manifest, position)
    for view in arrays:
        for piece in _pieces(worker, view, filling=group.rank != 0):
            # The donor hashes the next piece while the others hash the last.
            if group.rank == 0:
                digest.update(piece.data)
            group.spread(Purpose.STATE, piece, 0)
            if group.rank != 0:
                digest.update(piece.data)
    return digest.digest()


def _pieces(worker: Worker, view: View, *, filling: bool) -> Iterator[Bytes]:
    """The array's bytes in C order. If `filling`, the caller writes them."""
    if view.contiguous and view.device is not None:
        yield from _pieces_on_gpu(view, filling)
        return
    array = as_numpy(view) if view.contiguous else worker.dispatcher.copy_to_host(view)
    flat = array.reshape(-1).view(np.uint8)
    for offset in range(0, flat.nbytes, PIECE_BYTES):
        yield flat[offset : offset + PIECE_BYTES]
    if filling and not view.contiguous:
        worker.dispatcher.copy_from_host(view, array)


def _pieces_on_gpu(view: View, filling: bool) -> Iterator[Bytes]:
    from elastic_comm.cuda.device.arrays import read_bytes, write_bytes

    buffer = np.empty(min(view.nbytes, PIECE_BYTES), np.uint8)
    for offset in range(0, view.nbytes, PIECE_BYTES):
        piece = buffer[: view.nbytes - offset]
        if not filling:
            read_bytes(view, offset, piece)
        yield piece
        if filling:
            write_bytes(piece, view, offset)


def _start_digest(manifest: bytes, position: Position) -> xxhash.xxh3_128:
    return xxhash.xxh3_128(struct.pack("<QQ", *position) + manifest)


def spread_bytes(group: Group, data: bytes, root: int) -> bytes:
    length = np.array([len(data)], np.uint64)
    group.spread(Purpose.STATE, length.view(np.uint8), root)
    buffer = np.frombuffer(data, np.uint8) if group.rank == root else np.empty(length[0], np.uint8)
    group.spread(Purpose.STATE, buffer, root)
    return buffer.tobytes()
