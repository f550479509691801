"""One group in one generation: its ranks agree on islands and sizes, and it keeps its schedules."""

import itertools
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from elastic_comm.backend.group import Group
from elastic_comm.backend.members import transports
from elastic_comm.core import _engine
from elastic_comm.core.calls import Signature
from elastic_comm.cuda.device.abi import RANKS_MAX
from elastic_comm.cuda.internode.phases import Islands
from elastic_comm.cuda.internode.schedules import Schedule, Setting, Wish, schedule

SCHEDULES_KEPT = 256
STRIPES_USUAL_MAX = 8
_GREETING = struct.Struct("<?5Q")  # The flag says that the rank has the cuda transport.


class Room(NamedTuple):
    """How much of a round a rank has memory for."""

    box_bytes: int
    work_bytes: int
    spill_bytes: int


class Prepared(NamedTuple):
    schedule: Schedule
    rounds: _engine.Rounds


class DomainGroup(Group):
    """For the kernels inside a call. The engine follows that call, and tells its faults."""

    def __init__(self, outer: Group, group_id: int, members: Sequence[int]) -> None:
        super().__init__(outer.services, outer.generation, group_id, members, whole=outer.whole)
        self.numbering = None, outer.lane, -1, self.size
        self.outer_call = 0

    def note_call(self, signature: Signature) -> int:
        return self.outer_call

    def report_mismatch(self, call_number: int, rank: int) -> None:
        """The island's first meeting finds it too, and knows the calls that the users made."""


class Crossing:
    def __init__(self, group: Group, setting: Setting, island: DomainGroup | None) -> None:
        self._generation, self._id, self._members = group.generation, group.id, group.members
        self._services, self._setting = group.services, setting
        self.island = island  # None for a rank that is alone on its own.
        self._prepared: dict[Wish, Prepared] = {}

    def prepare(self, wish: Wish, is_direct: bool) -> Prepared:
        """`is_direct` allows device outboxes. Each call looks anew which links have rails."""
        prepared = self._recall(wish)
        if is_direct and (peers := prepared.rounds.peers_on_rails()):
            return self._recall(wish._replace(direct_to=frozenset(peers)))
        return prepared

    def _recall(self, wish: Wish) -> Prepared:
        prepared = self._prepared.get(wish)
        if prepared is None:
            if len(self._prepared) >= SCHEDULES_KEPT:
                self._prepared.clear()
            prepared = self._prepared[wish] = self._prepare(wish)
        return prepared

    def _prepare(self, wish: Wish) -> Prepared:
        written, generation = schedule(self._setting, wish), self._generation
        leg = written.leg
        rounds = _engine.Rounds(
            generation.native,
            self._id,
            self._setting.rank,
            self._members,
            leg.plan,
            leg.slice_bytes,
            written.meeting,
            written.rounds,
            written.stripes,
            leg.part_bytes,
            leg.piece_bytes,
            list(leg.from_device),
            leg.in_place,
            written.weight,
        )
        peers = [self._members[rank] for rank in rounds.peers]
        if not generation.is_full_mesh:
            self._services.connect(generation, peers)
        if written.stripes > 1:
            self._services.connect_stripes(generation, peers, written.stripes)
        return Prepared(written, rounds)


def agree(
    group: Group, signature: Signature, room: Room, connect: Callable[[DomainGroup], bool]
) -> Crossing:
    """Collective, on behalf of the call with that signature.

    `connect` sets an island's kernels up. If it cannot, each of its ranks is an island.
    """
    ids = group.generation.group_ids
    greeting = _GREETING.pack(True, *room, _stripes_wanted(group), ids.proposal)
    rows = group.exchange_for(signature, greeting)
    _, *rooms, stripes, proposals = zip(*map(_GREETING.unpack, rows), strict=True)
    (island_id,) = ids.take(proposals)  # Islands have no rank in common, so one serves them all.
    hoped = _by_domain(group.topology.domains)
    own, island = next(ranks for ranks in hoped if group.rank in ranks), None
    if len(own) > 1:
        members = [group.members[rank] for rank in own]
        island = DomainGroup(group, island_id, members)
        island = island if connect(island) else None
    if len(hoped) < group.size:
        rows = group.exchange_for(signature, bytes([island is not None]))
        alone = [(rank,) for rank, row in enumerate(rows) if not row[0]]
        hoped = sorted([ranks for ranks in hoped if rows[ranks[0]][0]] + alone)
    # Islands of one domain talk through shared memory, which has no stripes.
    is_all_tcp = len(hoped) == len(set(group.topology.domains))
    stripes_max, least = min(stripes) if is_all_tcp else 1, Room(*map(min, rooms))
    place = group.rank, Islands((*hoped,)), group.topology
    return Crossing(group, Setting(*place, *least, stripes_max, group.services.config.algo), island)


def _stripes_wanted(group: Group) -> int:
    members = group.generation.members
    own = members[group.generation.rank]
    if "rdma" in transports(own):
        return 1
    neighbours = sum(member.host == own.host for member in members)
    cores = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // neighbours)
    return group.services.config.tcp_streams or min(max(cores // 2, 1), STRIPES_USUAL_MAX)


def _by_domain(domains: Sequence[int]) -> list[tuple[int, ...]]:
    """A domain with more ranks than the kernels take is cut into near-equal islands."""
    ranks_of = defaultdict(list)
    for rank, domain in enumerate(domains):
        ranks_of[domain].append(rank)
    islands = []
    for ranks in ranks_of.values():
        count = -(-len(ranks) // RANKS_MAX)
        cuts = [len(ranks) * index // count for index in range(count + 1)]
        islands += [tuple(ranks[start:end]) for start, end in itertools.pairwise(cuts)]
    return islands
