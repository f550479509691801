"""Brings every member to one state, at the start of a loop and of each generation in it."""

import contextlib
import json
import struct
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from elastic_comm.arrays import View, as_numpy
from elastic_comm.calls import Purpose
from elastic_comm.errors import CommError, JobEnded, MismatchError
from elastic_comm.host.group import Group
from elastic_comm.membership.lifecycle import End, Position
from elastic_comm.seeds import Seeds
from elastic_comm.training.state import Flat, State, differences
from elastic_comm.worker import Worker

# Small enough to be hashed while it is still in the cache.
PIECE_BYTES = 2 << 20
_ROW = struct.Struct("<??QQI16s16s3Q")

Bytes = NDArray[np.uint8]


class Row(NamedTuple):
    """What each member tells the others."""

    holder: bool
    settled: bool  # It is known to have this loop's common state.
    loop: int
    steps: int
    next_group_id: int
    layout: bytes
    content: bytes  # Only from a holder that has not settled, which may be right already.
    torch_seed: int
    numpy_seed: int
    python_seed: int


class Outcome(Enum):
    SETTLED = auto()
    BEHIND = auto()  # The job is in a later loop.


class Synchroniser:
    """Of the holders in the furthest loop, one that has settled donates, or else the furthest."""

    def __init__(self, worker: Worker, state: State, count: int, seeds: Seeds) -> None:
        self._worker = worker
        self._state, self._count, self._seeds = state, count, seeds
        self.settled = False
        self.received = False  # It has been filled since the states were last found equal.

    def run(self, group: Group, position: Position) -> tuple[Outcome, Position]:
        """Returns where the job stands. A `CommError` means: again in the next generation."""
        while True:
            own = self._own_row(group, position)
            rows = [
                Row(*_ROW.unpack(row)) for row in group.exchange(Purpose.STATE, _ROW.pack(*own))
            ]
            donor = _choose_donor(group, rows)
            target = Position(rows[donor].loop, rows[donor].steps)
            if own.loop < target.loop:
                return Outcome.BEHIND, target
            if all(row.loop == target.loop for row in rows):
                break  # Otherwise somebody skips loops, and the next exchange waits for it.
        if any(row.layout != rows[donor].layout for row in rows):
            self._refuse_layouts(group, rows, donor)
        self._seeds.shared = rows[donor][-3:]
        needy = [rank for rank, row in enumerate(rows) if not _has_state_of(row, rows[donor])]
        self.settled = group.rank not in needy
        if needy:
            group_id = max(row.next_group_id for row in rows)
            group.generation.next_group_id = group_id + 1
            if group.rank == donor or not self.settled:
                parties = Group(group.agent, group.generation, group_id, [donor, *needy])
                if self.settled:
                    donate(self._worker, parties, self._state, target)
                else:
                    self._receive(parties, target)
        return Outcome.SETTLED, target

    def _layout(self) -> dict[str, str]:
        return {"the number of steps": str(self._count), **self._state.layout()}

    def _own_row(self, group: Group, position: Position) -> Row:
        holder = group.agent.lifecycle.holder
        content = b""
        if holder and not self.settled:
            flat = self._state.flatten()  # Also alone, so that a bad state shows at once.
            content = self._digest(flat, position) if group.size > 1 else b""
        layout = xxhash.xxh3_128_digest(json.dumps(self._layout(), sort_keys=True).encode())
        settled = holder and self.settled
        group_id = group.generation.next_group_id
        return Row(holder, settled, *position, group_id, layout, content, *self._seeds.shared)

    def _refuse_layouts(self, group: Group, rows: list[Row], donor: int) -> None:
        """Among founders everybody gets the error; a joiner only takes itself out."""
        odd = [rank for rank, row in enumerate(rows) if row.layout != rows[donor].layout]
        founders = [] if rows[donor].settled else [rank for rank in odd if rows[rank].holder]
        culprit, own = (founders or odd)[0], json.dumps(self._layout()).encode()
        expected, found = (json.loads(spread_bytes(group, own, rank)) for rank in (donor, culprit))
        generation, detail = group.generation, differences(found, expected)
        message = f"{generation.name(culprit)} differs from {generation.name(donor)}: {detail}"
        # Whoever has heard may leave and so fail this barrier, but only once all have heard.
        with contextlib.suppress(CommError):
            group.exchange(Purpose.STATE, b"")
        if not founders and group.rank != culprit:
            group.exchange(Purpose.STATE, b"")  # Fails as the joiner goes.
        if not founders:
            self._worker.abort(message)
        raise MismatchError(f"{generation.context('steps()')}: {message}")

    def _digest(self, flat: Flat, position: Position) -> bytes:
        digest = _start_digest(flat.manifest, position)
        for view in flat.arrays:
            for piece in _pieces(self._worker, view, filling=False):
                digest.update(piece.data)
        return digest.digest()

    def _receive(self, group: Group, position: Position) -> None:
        worker = self._worker
        receive(worker, group, self._state, position, lambda: worker.set_holder(False))
        self.settled = self.received = True
        worker.set_holder(True)


def donate(worker: Worker, group: Group, state: State, position: Position) -> None:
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
    from elastic_comm.cuda.arrays import read_bytes, write_bytes

    buffer = np.empty(min(view.nbytes, PIECE_BYTES), np.uint8)
    for offset in range(0, view.nbytes, PIECE_BYTES):
        piece = buffer[: view.nbytes - offset]
        if not filling:
            read_bytes(view, offset, piece)
        yield piece
        if filling:
            write_bytes(piece, view, offset)


def _choose_donor(group: Group, rows: list[Row]) -> int:
    holders = [rank for rank, row in enumerate(rows) if row.holder]
    if not holders:
        group.agent.end(End.ABORTED, "it holds no state")
        raise JobEnded(f"{group.generation.context()}: all state is lost; no member holds it")
    donor = min(
        holders, key=lambda rank: (-rows[rank].loop, not rows[rank].settled, -rows[rank].steps)
    )
    for rank, row in enumerate(rows):
        out_of_step = (
            row.settled and row.loop == rows[donor].loop and row.steps != rows[donor].steps
        )
        if row.loop > rows[donor].loop or out_of_step:
            names = group.generation.name(rank), group.generation.name(donor)
            raise MismatchError(
                f"{group.generation.context()}: {names[0]} is at step {row.steps} of loop "
                f"{row.loop}, but {names[1]} at step {rows[donor].steps} of loop {rows[donor].loop}"
            )
    return donor


def _has_state_of(row: Row, donor: Row) -> bool:
    return row.settled or (row.holder and not donor.settled and row.content == donor.content)


def _start_digest(manifest: bytes, position: Position) -> xxhash.xxh3_128:
    return xxhash.xxh3_128(struct.pack("<QQ", *position) + manifest)


def spread_bytes(group: Group, data: bytes, root: int) -> bytes:
    length = np.array([len(data)], np.uint64)
    group.spread(Purpose.STATE, length.view(np.uint8), root)
    buffer = np.frombuffer(data, np.uint8) if group.rank == root else np.empty(length[0], np.uint8)
    group.spread(Purpose.STATE, buffer, root)
    return buffer.tobytes()
