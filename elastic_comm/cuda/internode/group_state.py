"""One group in one generation: its ranks agree on islands and sizes, and it keeps its schedules."""

import itertools
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from elastic_comm.backend.fabric import GroupFabric
from elastic_comm.backend.group import Group
from elastic_comm.backend.members import transports
from elastic_comm.core import _engine
from elastic_comm.core.calls import Signature
from elastic_comm.cuda.device.abi import RANKS_MAX
from elastic_comm.cuda.internode.phases import Islands
from elastic_comm.cuda.internode.schedules import Schedule, Setting, Wish, schedule

SCHEDULES_KEPT = 256
STRIPES_USUAL_MAX = 8
_GREETING = struct.Struct("<?5Q")


class Room(NamedTuple):
    """How much of a round a rank has memory for."""

    box_bytes: int
    work_bytes: int
    spill_bytes: int


class Prepared(NamedTuple):
    schedule: Schedule
    rounds: _engine.Rounds


class IslandFabric(GroupFabric):
    """For the kernels inside a call. The engine follows that call, and tells its faults."""

    def __init__(self, group: Group, outer: GroupFabric) -> None:
        super().__init__(group, outer.whole)
        self.numbering = None, outer.group.lane, -1, group.size  # type: ignore[assignment]
        self.outer_call = 0

    def note_call(self, signature: Signature) -> int:
        return self.outer_call

    def report_mismatch(self, call_number: int, rank: int) -> None:
        """The island's first meeting finds it too, and knows the calls that the users made."""


class Crossing:
    def __init__(self, group: Group, setting: Setting, island: IslandFabric | None) -> None:
        self._generation, self._id, self._members = group.generation, group.id, group.members
        self._agent, self._setting = group.agent, setting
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
            self._agent.connect(generation, peers)
        if written.stripes > 1:
            self._agent.call(self._connect_stripes(peers, written.stripes))
        return Prepared(written, rounds)

    async def _connect_stripes(self, peers: list[int], count: int) -> None:
        self._agent.links.connect_stripes(self._generation, peers, count)


def spans_islands(group: Group) -> bool:
    """Whether its ranks are too far apart, or too many, for the kernels alone."""
    return group.size > RANKS_MAX or any(group.topology.domains)


def may_be_islands(group: Group) -> bool:
    """Whether the ranks of a host can each be an island, for want of shared device memory.

    Not where they share a process, whose one thread could not meet itself.
    """
    members = [group.generation.members[rank] for rank in group.members]
    return len({(member.host, member.pid) for member in members}) == len(members)


def agree(
    fabric: GroupFabric,
    signature: Signature,
    room: Room | None,
    connect: Callable[[IslandFabric], bool],
) -> Crossing | None:
    """Collective, on behalf of the call with that signature. None unless all ranks give a room.

    `connect` sets an island's kernels up. If it cannot, each of its ranks is an island.
    """
    group, generation = fabric.group, fabric.group.generation
    wishes = *(room or (0, 0, 0)), _stripes_wanted(group)
    greeting = _GREETING.pack(room is not None, *wishes, generation.next_group_id)
    rows = fabric.exchange(signature, greeting)
    enabled, *rooms, stripes, ids = zip(*map(_GREETING.unpack, rows), strict=True)
    if not all(enabled):
        return None
    # Islands have no rank in common, so one id serves them all.
    generation.next_group_id = max(ids) + 1
    hoped = _by_domain(group.topology.domains)
    own, island = next(ranks for ranks in hoped if group.rank in ranks), None
    if len(own) > 1:
        members = [group.members[rank] for rank in own]
        island = IslandFabric(Group(group.agent, generation, max(ids), members), fabric)
        island = island if connect(island) else None
    if len(hoped) < group.size:
        rows = fabric.exchange(signature, bytes([island is not None]))
        alone = [(rank,) for rank, row in enumerate(rows) if not row[0]]
        hoped = sorted([ranks for ranks in hoped if rows[ranks[0]][0]] + alone)
    # Islands of one domain talk through shared memory, which has no stripes.
    is_all_tcp = len(hoped) == len(set(group.topology.domains))
    stripes_max, least = min(stripes) if is_all_tcp else 1, Room(*map(min, rooms))
    place = group.rank, Islands((*hoped,)), group.topology
    return Crossing(group, Setting(*place, *least, stripes_max, group.agent.config.algo), island)


def _stripes_wanted(group: Group) -> int:
    members = group.generation.members
    own = members[group.generation.rank]
    if "rdma" in transports(own):
        return 1
    neighbours = sum(member.host == own.host for member in members)
    cores = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // neighbours)
    return group.agent.config.tcp_streams or min(max(cores // 2, 1), STRIPES_USUAL_MAX)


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
