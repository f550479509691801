"""Sets a group up: the ranks map each other's scratch and agree on the kernels' parameters."""

import contextlib
import ctypes
import functools
import os
import struct
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from elastic_comm.backend.group import Group
from elastic_comm.config import CUDA_PROTOCOLS, CUDA_WAITS, Config
from elastic_comm.core.calls import Signature
from elastic_comm.cuda.device import abi
from elastic_comm.cuda.device.driver import Device, DriverError, may_access
from elastic_comm.cuda.device.memory import DeviceMemory
from elastic_comm.cuda.intranode import plans
from elastic_comm.cuda.intranode.context_slots import ALL_BYTES, CONTEXT_SLOTS_MAX, ContextSlot
from elastic_comm.cuda.intranode.control_block import ControlBlock, map_control_block
from elastic_comm.cuda.intranode.links import Links, PinnedLinks
from elastic_comm.cuda.intranode.ring import agree_on_ring, ranks_before
from elastic_comm.cuda.intranode.semaphores import StreamSemaphores
from elastic_comm.cuda.intranode.symmetric_memory import Regions

_SCRATCH = "cuda-scratch"
_NOT_ENABLED = "cuda is not among its transports"
_SWITCHED_OFF = "cuda_peer_access is off"
_PROCESS = uuid.uuid4().bytes
# The ranks to which a rank has links, as bits, and why it has none to the others. A rank without
# its own bit can use no kernel at all.
_OUTCOME = struct.Struct("<I160s")
_in_process: "weakref.WeakSet[Scratches]" = weakref.WeakSet()


class Unavailable(Exception):
    """This group cannot use the kernels. All its ranks come to the same conclusion."""


@dataclass(frozen=True)
class Refusal:
    """Why a group has no `DeviceGroup`. Unlike the exception, it keeps no frames alive."""

    reason: str


class _RankInfo(NamedTuple):
    gpu: bytes
    process: bytes
    pid: int  # Tells forks of one process apart.
    scratch_bytes: int
    epoch: int
    multiprocessors: int
    ranks_in_context: int  # Known ranks of the generation in its context, in any group.
    blocks_max: int
    wait: int
    protocol: int
    has_regions: bool
    inboxes: bytes  # Their serial numbers, by the rank that writes each.


_SERIALS = struct.Struct(f"<{abi.RANKS_MAX}Q")
_RANK_INFO = struct.Struct(f"<16s16sQQIIIIBB?{_SERIALS.size}s")


@dataclass(frozen=True)
class DeviceGroup:
    group: Group
    context_slot: ContextSlot
    geometry: plans.Geometry
    parameters: abi.GroupParams
    control_block: ControlBlock
    semaphores: StreamSemaphores | None  # None if ranks wait only in kernels.
    waits_in_stream: bool  # As when processes share a GPU by time slicing.
    shares_context: bool  # This rank shares its CUDA context with another.
    has_threads: bool  # Some of its ranks are in one process.
    is_connected: bool  # Every rank has peer access to every other.
    why_pinned: str  # Empty unless its links are in pinned host memory.


class Scratches:
    """This rank's scratch, and its links to the peers, which last while they are members."""

    def __init__(self, device: Device, config: Config, regions: Regions) -> None:
        self._device, self._config, self._regions = device, config, regions
        try:
            self.own = DeviceMemory.allocate(device, ALL_BYTES)
        except DriverError as problem:
            wanted = f"{ALL_BYTES >> 20} MiB of scratch on GPU {device.ordinal}"
            raise DriverError(f"cannot allocate {wanted}: {problem}") from None
        self.own.clear(device)  # Otherwise an earlier communicator's LL lines might look valid.
        self._descriptor = self.own.export()
        self._offered_in: Group | None = None
        self.links, self._pinned_links = Links(device, self.own), PinnedLinks(device, self.own)
        self.member_id = ""
        _in_process.add(self)

    def offer(self, group: Group) -> None:
        self._offered_in = group
        group.services.offer(_SCRATCH, self._descriptor)

    def connect(self, group: Group, signature: Signature, context_slot: ContextSlot) -> DeviceGroup:
        """Sets the group up. It is collective, on behalf of the call with that signature."""
        if not group.shares_memory:
            raise Unavailable("its ranks do not all share memory")
        if len(group.member_ids) > abi.RANKS_MAX:
            raise Unavailable(f"it has more than {abi.RANKS_MAX} ranks")
        self.offer(group)
        with _offered_control_block(group) as fetch_control_block, contextlib.ExitStack() as undo:
            inboxes, problem = self._offer_inboxes(group)
            rows = group.exchange_for(signature, self._own_info(group, context_slot, inboxes))
            ranks = [_RankInfo(*_RANK_INFO.unpack(row)) for row in rows]
            reached, problem = self._map_all(group, ranks, context_slot, problem)
            geometry, semaphores = _geometry(group.rank, ranks), None
            if not group.is_whole:
                geometry = geometry._replace(uses_copy_engine=False)
            with _closing(fetch_control_block()) as descriptor:
                control_block = map_control_block(descriptor)
                try:
                    if _waits_in_stream(ranks) or geometry.uses_copy_engine:
                        with_cells = group.is_whole and _copies_through_host(ranks)
                        semaphores = StreamSemaphores(
                            descriptor, group.rank, len(ranks), with_cells
                        )
                        undo.callback(semaphores.close)
                except DriverError as reason:
                    reached, problem = 0, str(reason)
            self._regions.join(context_slot.index, group, control_block)
            undo.callback(self._regions.drop, context_slot.index)
            bits, why_not_all = _share_outcomes(group, signature, reached, problem)
            links, ring, why_pinned = self.links, None, ""
            if why_not_all:
                self._regions.drop(context_slot.index)
                if ring := agree_on_ring(group, signature, self._device.ordinal, bits):
                    geometry = geometry._replace(is_ring=True, uses_copy_engine=False)
                else:
                    links, why_pinned = self._connect_pinned(group, signature), why_not_all
                    geometry = _geometry(group.rank, ranks, is_pinned=True)
            elif any(info.has_regions for info in ranks):
                self._regions.catch_up()
                group.exchange_for(signature, b"mapped")
            undo.pop_all()
        rank, size = group.rank, len(ranks)
        before = ranks_before(ring or range(size), rank)
        peers = {rank, before[1], before[-1]} if geometry.is_ring else range(size)
        addresses = map(links.addresses_for, group.member_ids)
        stagings, own_inboxes, outboxes = zip(*addresses, strict=True)
        parameters = abi.GroupParams(
            rank=rank,
            size=size,
            peers=sum(1 << peer for peer in peers),
            epoch=context_slot.parameters.epoch,
            own=self.own.address,
            status=context_slot.parameters.status,
            semaphores=semaphores.address if semaphores else 0,
            before=before,
            shares_lines=geometry.fabric is plans.Fabric.ONE_GPU,
            epochs=tuple(info.epoch for info in ranks),
            stagings=stagings,
            inboxes=own_inboxes,
            outboxes=outboxes,
        )
        shares_context = sum(_context(g) == _context(ranks[rank]) for g in ranks) > 1
        has_threads = len({(info.process, info.pid) for info in ranks}) < size
        traits = _waits_in_stream(ranks), shares_context, has_threads, not why_not_all, why_pinned
        return DeviceGroup(
            group, context_slot, geometry, parameters, control_block, semaphores, *traits
        )

    def _offer_inboxes(self, group: Group) -> tuple[list[int], str]:
        """Returns their serial numbers, or else why there are none."""
        try:
            self._require_enabled()
            return self.links.offer(group), ""
        except Unavailable as reason:
            return [], str(reason)
        except DriverError as reason:
            return [], f"it cannot allocate its inboxes: {reason}"

    def _own_info(self, group: Group, context_slot: ContextSlot, inboxes: list[int]) -> bytes:
        config, self.member_id = self._config, group.member_ids[group.rank]
        here = {other.member_id for other in _in_process.copy() if other._device is self._device}
        protocol = config.cuda_protocol
        if protocol == "auto" and config.algo in ("one_shot", "two_shot"):
            protocol = config.algo
        info = _RankInfo(
            gpu=self._device.uuid,
            process=_PROCESS,
            pid=os.getpid(),
            scratch_bytes=self.own.nbytes,
            epoch=context_slot.parameters.epoch,
            multiprocessors=self._device.multiprocessors,
            ranks_in_context=len(here.intersection(group.whole.member_ids)),
            blocks_max=config.cuda_blocks or 0,
            wait=CUDA_WAITS.index(config.cuda_wait),
            protocol=CUDA_PROTOCOLS.index(protocol),
            has_regions=len(self._regions) > 0,
            inboxes=_packed(inboxes),
        )
        return _RANK_INFO.pack(*info)

    def _map_all(
        self, group: Group, ranks: Sequence[_RankInfo], context_slot: ContextSlot, problem: str
    ) -> tuple[int, str]:
        """Returns a bit for each rank to which there is a link, and a reason if any has none."""
        if "cuda" not in self._config.transports:
            return 0, _NOT_ENABLED
        if context_slot.index >= CONTEXT_SLOTS_MAX:
            return 0, f"it is in {CONTEXT_SLOTS_MAX} groups with different ranks already"
        reached = 1 << group.rank
        for rank, info in enumerate(() if problem else ranks):
            if inbox := _SERIALS.unpack(info.inboxes)[group.rank]:
                map_staging = functools.partial(self.map, group, rank, info.gpu, info.scratch_bytes)
                try:
                    self.links.map(group, rank, inbox, map_staging)
                    reached |= 1 << rank
                except (Unavailable, DriverError) as reason:
                    problem = str(reason)
        return reached, problem

    def _connect_pinned(self, group: Group, signature: Signature) -> Links:
        """It is collective. In its row, a rank's own place has the serial number of its staging."""
        links, reached, problem = self._pinned_links, (1 << group.size) - 1, ""
        try:
            serials = links.offer(group)
            serials[group.rank] = links.offer_staging(group)
        except DriverError as reason:
            serials, reached, problem = [], 0, str(reason)
        rows = group.exchange_for(signature, _packed(serials))
        try:
            for rank, theirs in enumerate(map(_SERIALS.unpack, rows if reached else ())):
                if rank != group.rank and theirs[rank]:
                    map_staging = functools.partial(links.map_staging, group, rank, theirs[rank])
                    links.map(group, rank, theirs[group.rank], map_staging)
        except DriverError as reason:
            reached, problem = 0, str(reason)
        _share_outcomes(group, signature, reached, problem)
        return links

    def map(self, group: Group, rank: int, gpu: bytes, nbytes: int) -> DeviceMemory:
        """A new mapping of the scratch that `rank` has offered."""
        self._require_enabled()
        self._require_access(rank, gpu)
        return DeviceMemory.of_peer(self._device, group.fetch(rank, _SCRATCH), nbytes)

    def _require_enabled(self) -> None:
        if "cuda" not in self._config.transports:
            raise Unavailable(_NOT_ENABLED)
        if not self._config.cuda_peer_access:
            raise Unavailable(_SWITCHED_OFF)

    def _require_access(self, rank: int, gpu: bytes) -> None:
        if not may_access(self._device, gpu):
            raise Unavailable(f"its GPU has no peer access to that of rank {rank}")

    def retire(self, first_epoch: int) -> None:
        self.links.retire(first_epoch)
        self._pinned_links.retire(first_epoch)

    def keep_only(self, members: Sequence[str]) -> None:
        self.links.keep_only(members)
        self._pinned_links.keep_only(members)

    def close(self) -> None:
        if self._offered_in is not None:
            self._offered_in.services.withdraw(_SCRATCH)
        os.close(self._descriptor)
        self.links.close()
        self._pinned_links.close()
        self.own.close()


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _offered_control_block(group: Group) -> Iterator[Callable[[], int]]:
    """Yields a function that returns a descriptor. Call that only once rank 0 has arrived here."""
    name = f"cuda-board-{group.generation.number}"
    if group.rank != 0:
        yield lambda: group.fetch(0, name)
        return
    with _closing(os.memfd_create(name)) as descriptor:
        os.ftruncate(descriptor, ctypes.sizeof(ControlBlock))
        group.services.offer(name, descriptor)
        try:
            yield lambda: os.dup(descriptor)
        finally:
            group.services.withdraw(name)


def _packed(serials: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(serials)}Q", *serials).ljust(_SERIALS.size, b"\0")


def _share_outcomes(
    group: Group, signature: Signature, reached: int, problem: str
) -> tuple[Sequence[int], str]:
    """Returns whom each rank reaches, and a reason unless that is everybody."""
    rows = group.exchange_for(signature, _OUTCOME.pack(reached, problem.encode()))
    bits, reasons = zip(*map(_OUTCOME.unpack, rows), strict=True)
    if min(bits) == (1 << len(rows)) - 1:
        return bits, ""
    texts = [reason.rstrip(b"\0").decode(errors="replace") for reason in reasons]
    rank = min(range(len(rows)), key=lambda rank: (bits[rank].bit_count(), not texts[rank]))
    reason = f"on rank {rank}, {texts[rank]}"
    if not bits[rank]:
        raise Unavailable(reason)
    return bits, reason


def _context(info: _RankInfo) -> tuple[bytes, bytes, int]:
    return info.gpu, info.process, info.pid


def _waits_in_stream(ranks: Sequence[_RankInfo]) -> bool:
    """Whether streams wait rather than kernels. If settings differ, rank 0's apply."""
    if CUDA_WAITS[ranks[0].wait] != "auto":
        return CUDA_WAITS[ranks[0].wait] == "stream"
    return len({_context(info) for info in ranks}) > len({g.gpu for g in ranks})


def _copies_through_host(ranks: Sequence[_RankInfo]) -> bool:
    """Whether small calls go through pinned memory, to avoid waiting for a time slice."""
    is_forced = CUDA_PROTOCOLS[ranks[0].protocol] != "auto"
    return not is_forced and len({_context(info) for info in ranks}) == len(ranks) > 1


def _geometry(rank: int, ranks: Sequence[_RankInfo], is_pinned: bool = False) -> plans.Geometry:
    # A block fills a multiprocessor. Ranks in one context need all their blocks to run at once,
    # even while they are in different children.
    ranks_by_context = Counter(_context(info) for info in ranks)
    available = min(
        g.multiprocessors // max(ranks_by_context[_context(g)], g.ranks_in_context) for g in ranks
    )
    fabric, usual, most = plans.Fabric.PEER_ACCESS, plans.CHANNELS_ACROSS_GPUS, abi.CHANNELS_MAX
    ranks_by_gpu, ranks_per_link = Counter(info.gpu for info in ranks), 1
    if is_pinned:
        fabric, most, ranks_per_link = plans.Fabric.PINNED, usual, max(ranks_by_gpu.values())
    elif len(ranks_by_gpu) == 1:
        fabric, usual = plans.Fabric.ONE_GPU, most
    wanted = min((info.blocks_max for info in ranks if info.blocks_max), default=usual)
    channels_max = max(min(wanted, available, most), 1)
    forced = CUDA_PROTOCOLS[ranks[0].protocol]
    return plans.geometry_for(
        rank, len(ranks), channels_max, _waits_in_stream(ranks), forced, fabric, ranks_per_link
    )
