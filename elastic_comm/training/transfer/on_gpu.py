"""Moves arrays from GPU to GPU. One kernel packs or unpacks a piece, and hashes it.

Receivers with peer access read the pieces in the donors' memory. Pieces are large, since processes
that share a GPU pay a time slice for each, and only hosts wait, so a fault leaves nothing stuck
on a GPU. Any other receivers get them by the broadcast that the dispatcher chooses.
"""

import contextlib
import functools
import itertools
import os
import struct
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from elastic_comm.backend.group import Group
from elastic_comm.core import validate
from elastic_comm.core.calls import Collective, Purpose
from elastic_comm.cuda.device import arrays, variants
from elastic_comm.cuda.device.checksum import DeviceChecksum
from elastic_comm.cuda.device.driver import Device, DriverError, check, cu, device_at, may_access
from elastic_comm.cuda.device.memory import GRANULE_BYTES, DeviceMemory
from elastic_comm.dispatch.backends import Backends, internode, intranode
from elastic_comm.dispatch.dispatcher import Dispatcher
from elastic_comm.training.transfer.parties import Parties, rails_of
from elastic_comm.training.transfer.pieces import Checksums, Numbered, Piece, cut, deal, share_out

MAPPED_PIECE_BYTES_MAX = 512 << 20
# A donor has two pieces, which a frozen receiver would keep from being freed.
FREE_MEMORY_PER_PIECE = 32
BROADCAST_PIECE_BYTES = 32 << 20
_ALIGNMENT = 256
_OFFER = "cuda-state"
_ROW = struct.Struct("<16sQQ")  # A donor's GPU, and the bytes of its memory and of a piece.


def prepare(backends: Backends, spans_hosts: bool) -> None:
    transports = backends.services.config.transports
    if spans_hosts and "cuda" in transports and "nccl" not in transports:
        backends.get(intranode).load(variants.CONTEXT_SWITCH)
        backends.get(internode)


def can_move(group: Group, ordinal: int, nbytes: int) -> bool:
    """Less than a piece goes through the hosts sooner than a group is set up for its broadcast."""
    has_room = _free_bytes(device_at(ordinal)) >= 2 * BROADCAST_PIECE_BYTES
    return has_room and (_may_map(group) or nbytes >= BROADCAST_PIECE_BYTES)


def _may_map(group: Group) -> bool:
    return group.shares_memory and "cuda" in group.services.config.transports


def wait_for_all_streams(ordinal: int) -> None:
    with device_at(ordinal):
        check(cu.cuCtxSynchronize())


def _free_bytes(device: Device) -> int:
    with device:
        status, free, _ = cu.cuMemGetInfo()
    return int(check((status, free)))


def move(
    dispatcher: Dispatcher,
    group: Group,
    parties: Parties,
    common: Numbered,
    own: Numbered,
    checksums: Checksums,
    children: dict[int, Group],
) -> None:
    """`group` has the parties. All donors have the `common` arrays.

    `children` keeps each rail's group for a further call, since a group takes long to set up.
    """
    ordinal = (common or own)[0][1].device
    assert ordinal is not None
    device = device_at(ordinal)
    copier = DeviceChecksum(ordinal, arrays.stream_of("cupy", ordinal))
    if _may_map(group):
        nbytes = sum(view.nbytes + _ALIGNMENT for _, view in (*common, *own))
        with device.setting_up(), contextlib.ExitStack() as stack:
            if mapped := _map(stack, device, group, len(parties.donors), nbytes):
                addresses, piece_bytes = mapped
                stack.callback(copier.take)  # No kernel may outlast the memory.
                pieces = (list(cut(each, piece_bytes, _ALIGNMENT)) for each in (common, own))
                stripes = deal(next(pieces), next(pieces), len(parties.donors))
                _move_mapped(copier, group, stripes, addresses, piece_bytes, checksums)
                return
    rank, rails = group.generation.rank, rails_of(group, parties)
    stripes_of_arrays = share_out(common, own, len(rails))
    for child, stripe in _own_stripes(group, parties, common, own, children):
        _broadcast(dispatcher, copier, child, ordinal, stripe)
        dispatcher.drain(group.whole)
        checksums.add(copier.take())
    for (_, relays), stripe in zip(rails, stripes_of_arrays, strict=True):
        for near in relays if stripe else ():
            if rank in (*near.donors, *near.receivers):
                # Only what arrives counts, so the check still reaches back to the donors.
                counted = checksums if rank in near.receivers else Checksums()
                move(dispatcher, near.meet(group), near, [], stripe, counted, {})


def queue_beside_step(
    dispatcher: Dispatcher,
    group: Group,
    parties: Parties,
    common: Numbered,
    own: Numbered,
    children: dict[int, Group],
) -> None:
    """A donor's part of `move` between hosts, for a thread. The step's vote covers the calls."""
    ordinal = (common or own)[0][1].device
    assert ordinal is not None
    with device_at(ordinal).setting_up(), cupy.cuda.Device(ordinal), _side_stream(ordinal) as side:
        copier = DeviceChecksum(ordinal, side.ptr)
        for child, stripe in _own_stripes(group, parties, common, own, children):
            _broadcast(dispatcher, copier, child, ordinal, stripe)


@functools.cache
def _side_stream(ordinal: int) -> Any:
    """Only one, since CuPy keeps freed memory for the stream on which it was used."""
    return cupy.cuda.Stream(non_blocking=True)


def _own_stripes(
    group: Group, parties: Parties, common: Numbered, own: Numbered, children: dict[int, Group]
) -> Iterator[tuple[Group, Numbered]]:
    """Those that this rank sends to other hosts or receives from one, each with its group."""
    rank, rails = group.generation.rank, rails_of(group, parties)
    for number, stripe in enumerate(share_out(common, own, len(rails))):
        far = rails[number].far
        if stripe and rank in (*far.donors, *far.receivers):
            if number not in children:
                children[number] = far.meet(group, ordered=True)
            yield children[number], stripe


def _map(
    stack: contextlib.ExitStack, device: Device, group: Group, donors: int, nbytes: int
) -> tuple[dict[int, int], int] | None:
    """Where this rank finds donors' two pieces, and a piece's size. None on all or on none."""
    addresses, row = {}, bytes(_ROW.size)
    if group.rank < donors:
        most = min(_free_bytes(device) // FREE_MEMORY_PER_PIECE, MAPPED_PIECE_BYTES_MAX)
        piece_bytes = -(-min(most, nbytes // donors + 1) // GRANULE_BYTES) * GRANULE_BYTES
        with contextlib.suppress(DriverError):
            memory = DeviceMemory.allocate(device, 2 * piece_bytes)
            stack.callback(memory.close)
            stack.callback(os.close, descriptor := memory.export())
            group.services.offer(_OFFER, descriptor)
            stack.callback(group.services.withdraw, _OFFER)
            addresses[group.rank] = memory.address
            row = _ROW.pack(device.uuid, memory.nbytes, piece_bytes)
    offers = [_ROW.unpack(each) for each in group.exchange(Purpose.STATE, row)[:donors]]
    if not (piece_bytes := min(each[2] for each in offers)):
        return None
    may_map = group.rank >= donors and group.services.config.cuda_peer_access
    if may_map and all(may_access(device, each[0]) for each in offers):
        with contextlib.suppress(DriverError):
            for rank, (_, size, _) in enumerate(offers):
                memory = DeviceMemory.of_peer(device, group.fetch(rank, _OFFER), size)
                stack.callback(memory.close)
                addresses[rank] = memory.address
    is_ready = group.rank < donors or len(addresses) == donors
    answers = group.exchange(Purpose.STATE, bytes([is_ready]))
    return (addresses, piece_bytes) if all(each[0] for each in answers) else None


def _move_mapped(
    copier: DeviceChecksum,
    group: Group,
    stripes: list[list[Piece]],
    addresses: dict[int, int],
    piece_bytes: int,
    checksums: Checksums,
) -> None:
    """Donors fill one of their two pieces while receivers read the other."""
    is_donor = group.rank < len(stripes)
    for turn, pieces in enumerate(itertools.zip_longest(*stripes)):
        if not is_donor:
            group.exchange(Purpose.STATE, b"")
        for rank, address in addresses.items():
            if pieces[rank] is not None:
                _copy(copier, pieces[rank], address + turn % 2 * piece_bytes, packing=is_donor)
        checksums.add(copier.take())
        if is_donor:
            group.exchange(Purpose.STATE, b"")


def _broadcast(
    dispatcher: Dispatcher,
    copier: DeviceChecksum,
    group: Group,
    ordinal: int,
    numbered: Numbered,
) -> None:
    pieces = list(cut(numbered, BROADCAST_PIECE_BYTES, _ALIGNMENT))
    with cupy.cuda.Device(ordinal):
        buffer = cupy.empty(max(piece.nbytes for piece in pieces) + _ALIGNMENT, np.uint8)
        for piece in pieces:
            call = validate.whole(
                Collective.BROADCAST, group.place, buffer[: piece.nbytes], None, "sum", 0
            )
            if group.rank == 0:
                _copy(copier, piece, buffer.data.ptr, packing=True)
            dispatcher.run(group, call, None)
            if group.rank != 0:
                _copy(copier, piece, buffer.data.ptr, packing=False)


def _copy(copier: DeviceChecksum, piece: Piece, address: int, *, packing: bool) -> None:
    copy = copier.pack if packing else copier.unpack
    for view, offset, nbytes, place, first_index in piece.segments:
        copy(view, offset, nbytes, first_index, address + place)
    copier.launch()
