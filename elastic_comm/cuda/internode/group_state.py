"""A group's state in one generation: what its ranks have agreed on, and its cached schedules."""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from elastic_comm.algorithms.selection import choose
from elastic_comm.backend.group import Group
from elastic_comm.backend.members import may_use, same_domain
from elastic_comm.backend.streams import streams_wanted
from elastic_comm.core import _engine
from elastic_comm.core.calls import Collective, Signature
from elastic_comm.core.validate import Call
from elastic_comm.cuda.internode import collectives, sizes
from elastic_comm.cuda.internode.builder import BLOCKS_MAX, Mode
from elastic_comm.cuda.internode.call_writer import Layout
from elastic_comm.cuda.internode.domains import P2PDomains
from elastic_comm.cuda.internode.schedule import Kind
from elastic_comm.cuda.internode.sizes import Capacity
from elastic_comm.util.integers import ceil_div

SCHEDULES_KEPT = 256
_STRIPED_BYTES_MIN = 32 << 10  # As in engine/proxy/puts.cpp.
_RANK_INFO = struct.Struct("<16s3Q?")
_ID = struct.Struct("<Q")


class WorkAreas(Protocol):
    """A rank's work area, on its GPU or else in pinned memory, and its neighbours'."""

    gpu: bytes  # The UUID.
    multiprocessors: int
    capacity: Capacity
    is_refused: bool  # An RDMA device could not register the rank's pinned outboxes and inboxes.

    def offer(self, group: Group, on_gpu: bool) -> None: ...

    def map(self, group: Group, rank: int, gpu: bytes, nbytes: int, on_gpu: bool) -> int | str:
        """The address of that rank's, which may be this one, or why there is none."""


class Gpu(NamedTuple):
    multiprocessors: int
    has_threads: bool  # Another rank of the group uses it from this process,
    is_time_sliced: bool  # or from another.


class Prepared(NamedTuple):
    native: _engine.Schedule
    mode: Mode
    streams: int  # How many the GPU's half takes.
    striped: frozenset[int]  # The generation's ranks whose puts are large enough for stripes.


class GroupState:
    def __init__(
        self, group: Group, layout: Layout, streams: int, gpu: Gpu, areas: Sequence[int]
    ) -> None:
        """`areas` are the work areas of the P2P domain's ranks."""
        self._generation, self._id, self._members = group.generation, group.id, group.members
        self._services, self._topology = group.services, group.topology
        self._layout, self._streams, self._gpu = layout, streams, gpu
        wait = group.services.config.cuda_wait
        # A kernel that waits would keep the other processes on its GPU from running.
        self._may_spin = wait == "kernel" or (
            wait == "auto" and not (gpu.has_threads or gpu.is_time_sliced)
        )
        self.work_areas = [areas[layout.domains.around(layout.rank).index(layout.rank)], *areas]
        # A resident kernel's blocks wait for each other, and each fills a multiprocessor.
        self._blocks_max = min(
            group.services.config.cuda_blocks or BLOCKS_MAX, BLOCKS_MAX, gpu.multiprocessors
        )
        self.no_peer_access = ""  # Why the work areas are in pinned memory, if they are.
        self.allows_direct = True  # The cards can reach the pinned buffers of all ranks.
        self._replay_id: int | None = None
        self._prepared: dict[tuple[Signature, tuple[int, ...], bool, bool], Prepared] = {}
        self._stripes: dict[int, int] = {}  # How many each link has been given.

    def prepare_for_graphs(self, group: Group, signature: Signature) -> None:
        """Replays take a lane of their own, since the host cannot see when they come."""
        if self._replay_id is None:
            ids = self._generation.group_ids
            rows = group.exchange_for(signature, _ID.pack(ids.proposal))
            (self._replay_id,) = ids.take(_ID.unpack(row)[0] for row in rows)
            self._generation.note_child(self._replay_id, self._members)

    def prepare(self, call: Call, may_be_direct: bool, is_captured: bool) -> tuple[Prepared, bool]:
        """Also says whether the call uses GPUDirect, which takes a rail on each of its links."""
        may_be_direct &= self.allows_direct
        prepared = self._cached(call, may_be_direct, is_captured)
        if not (may_be_direct or prepared.striped):
            return prepared, False
        if not (railless := prepared.native.peers_without_rails()):
            return prepared, may_be_direct
        self._add_stripes(prepared.striped.intersection(railless))
        return self._cached(call, False, is_captured), False

    def _cached(self, call: Call, is_direct: bool, is_captured: bool) -> Prepared:
        key = call.signature, call.lengths, is_direct, is_captured
        if (prepared := self._prepared.get(key)) is None:
            if len(self._prepared) >= SCHEDULES_KEPT:
                self._prepared.clear()
            prepared = self._prepared[key] = self._choose(call, is_direct, is_captured)
            if not self._generation.is_full_mesh:
                self._services.connect(self._generation, prepared.native.peers)
        return prepared

    def _choose(self, call: Call, is_direct: bool, is_captured: bool) -> Prepared:
        nbytes = max((view.nbytes for view in (call.input, call.output) if view), default=0)
        # Unlike a kernel, a copy engine does not wait for its process to get its turn.
        prefers_copies = self._gpu.is_time_sliced and not self._may_spin
        prefers_copies |= nbytes >= sizes.COPY_ENGINE_BYTES_MIN
        is_staged = prefers_copies and not (is_direct or is_captured or self.no_peer_access)
        # CUDA may run a graph's branches in any order, and a rank's waits could hold up another
        # rank's work in a hardware queue that they share.
        has_one_stream = is_captured or self._gpu.has_threads
        is_resident, is_time_sliced = self._may_spin and not is_staged, self._gpu.is_time_sliced
        mode = Mode(is_staged, is_resident, has_one_stream, self._blocks_max, is_time_sliced)
        prepared = self._build(call, mode, is_captured)
        if mode.is_resident and not prepared.native.fits_one_kernel:
            return self._build(call, mode._replace(is_resident=False), is_captured)
        return prepared

    def _build(self, call: Call, mode: Mode, is_captured: bool) -> Prepared:
        rank, members, barrier = self._layout.rank, self._members, None
        built = collectives.schedule(self._layout, call.signature, call.lengths, mode)
        if not collectives.hears_from_all(call.signature):
            barrier = choose(Collective.BARRIER, self._topology, rank, nbytes=0, narrow=False).plan
        group_id = self._replay_id if is_captured else self._id
        assert group_id is not None
        place = self._generation.native, group_id, rank, members
        striped = frozenset(
            members[each.peer]
            for each in built.transfers
            if each.kind in (Kind.PUT, Kind.RECEIVE)
            and min(each.extent.piece, each.extent.left) >= _STRIPED_BYTES_MIN
            and self._streams > 1
        )
        native = _engine.Schedule(*place, *built, barrier, self._streams)
        return Prepared(
            native, mode, 1 + max((step.stream for step in built.steps), default=0), striped
        )

    def _add_stripes(self, ranks: frozenset[int]) -> None:
        """The streams are spread over the links, so that many peers take few connections each."""
        generation, count = self._generation, ceil_div(self._streams, max(len(ranks), 1))
        own, wanting = generation.members[generation.rank], []
        for rank in ranks:
            if self._stripes.get(rank, 0) >= count:
                continue
            peer = generation.members[rank]
            if may_use("rdma", own, peer) and rank not in generation.native.linked():
                continue  # It will most likely have rails.
            self._stripes[rank] = count
            if may_use("tcp", own, peer) and not same_domain(own, peer):
                wanting.append(rank)
        if wanting:
            self._services.connect_stripes(generation, wanting, count)


def agree(group: Group, signature: Signature, areas: WorkAreas) -> GroupState:
    """It is collective, on behalf of the call with that signature."""
    domains = P2PDomains.of(group.topology.domains)
    neighbours = domains.around(group.rank)
    areas.offer(group, on_gpu=True)
    wanted = streams_wanted(group.generation, group.services.config)
    info = _RANK_INFO.pack(areas.gpu, *areas.capacity, wanted, areas.is_refused)
    gpus, networks, works, streams, refused = zip(
        *map(_RANK_INFO.unpack, group.exchange_for(signature, info)), strict=True
    )

    def map_all(on_gpu: bool) -> tuple[list[int], str]:
        found = [areas.map(group, rank, gpus[rank], works[rank], on_gpu) for rank in neighbours]
        reasons = (each for each in found if isinstance(each, str))
        return [each for each in found if isinstance(each, int)], next(reasons, "")

    (addresses, problem), is_pinned = map_all(on_gpu=True), False
    if domains.max_size > 1:
        failed = [row[0] for row in group.exchange_for(signature, bytes([bool(problem)]))]
        if is_pinned := any(failed[rank] for rank in neighbours):
            areas.offer(group, on_gpu=False)
        if any(failed):
            group.exchange_for(signature, b"offered")
    if is_pinned:
        addresses, refusal = map_all(on_gpu=False)
        if refusal:
            group.report_failure(f"cannot share pinned memory on its host: {refusal}")
            raise group.error(signature)
    layout = Layout(group.rank, domains, Capacity(min(networks), min(works)))
    people = (group.generation.members[rank] for rank in group.members)
    pids = [member.pid for member, gpu in zip(people, gpus, strict=True) if gpu == areas.gpu]
    gpu = Gpu(areas.multiprocessors, pids.count(os.getpid()) > 1, len(set(pids)) > 1)
    state = GroupState(group, layout, min(streams), gpu, addresses)
    state.allows_direct = not any(refused)
    if is_pinned:
        state.no_peer_access = problem or "another rank of it has no peer access"
    return state
