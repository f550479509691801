"""Who sends a state to whom."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from elastic_comm.backend import group_ids
from elastic_comm.backend.group import Group

DONORS_MAX = 8  # More would not fill a receiver's links any better.


class Parties(NamedTuple):
    """Of one transfer, as ranks of the generation. The first donor's state counts."""

    donors: Sequence[int]
    receivers: Sequence[int]

    def meet(self, group: Group, *, ordered: bool = False) -> Group:
        """Their own group, with the donors first. `group` is any of their generation."""
        members = [*self.donors, *self.receivers]
        return group.child(group_ids.named(f"state {ordered}", members), members, ordered=ordered)


def plan(group: Group, holders: Sequence[int], receivers: Sequence[int]) -> list[Parties]:
    """The transfers, in the order in which each rank must make its own. It takes `group`'s ranks.

    Receivers that share memory with holders take the state from those. All others take it in one
    transfer, whose broadcasts cross to each of their hosts once.
    """
    near = _by_domain(group, (group.members[rank] for rank in holders))
    waiting = _by_domain(group, (group.members[rank] for rank in receivers))
    plans = [Parties(near[key][:DONORS_MAX], waiting.pop(key)) for key in near if key in waiting]
    if waiting:
        # One from each host first, since a host's workers may share its network card.
        turns = [ranks[k] for k in range(DONORS_MAX) for ranks in near.values() if k < len(ranks)]
        plans.append(Parties(turns[:DONORS_MAX], [r for ranks in waiting.values() for r in ranks]))
    return plans


def crosses_hosts(group: Group, holders: Sequence[int], receivers: Sequence[int]) -> bool:
    """Whether some receiver shares memory with no holder. It takes ranks of the generation."""
    return not _by_domain(group, receivers).keys() <= _by_domain(group, holders).keys()


class Rail(NamedTuple):
    """The way of one stripe between GPUs that cannot map each other's memory."""

    far: Parties  # From its donor to one receiver on each host.
    relays: list[Parties]  # From each of those to the other receivers there.


def rails_of(group: Group, parties: Parties) -> list[Rail]:
    """A GPU runs its calls in turn, so each further donor needs a further receiver on each host."""
    hosts = list(_by_domain(group, parties.receivers).values())
    count = min(len(parties.donors), *map(len, hosts))
    if count == 1 or group.shares_memory:
        return [Rail(parties._replace(donors=parties.donors[:1]), [])]
    return [
        Rail(
            Parties([donor], [ranks[number] for ranks in hosts]),
            [Parties([ranks[number]], ranks[:number] + ranks[number + 1 :]) for ranks in hosts],
        )
        for number, donor in enumerate(parties.donors[:count])
    ]


def _by_domain(group: Group, ranks: Iterable[int]) -> dict[str, list[int]]:
    """It takes and gives ranks of the generation."""
    found = defaultdict(list)
    for rank in ranks:
        member = group.generation.members[rank]
        found[member.memory_domain or member.id].append(rank)
    return dict(found)
