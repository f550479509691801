"""The schedule of all_reduce and reduce between hosts.

Each rank sums one share of every round within its P2P domain, and then with the ranks that have
that share in the other domains. Those meet in teams, since puts to very many would be too small.
The first ranks of a team each *own* one cell of the share: they sum it, sum it with the owners of
that cell in the other teams in the same way, and send the result back to their team.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from elastic_comm.core.calls import Collective
from elastic_comm.cuda.internode import sizes
from elastic_comm.cuda.internode.builder import LONG, NETWORK, SHORT
from elastic_comm.cuda.internode.call_writer import Block, CallWriter, Shares
from elastic_comm.cuda.internode.domains import P2PDomains
from elastic_comm.cuda.internode.schedule import Area, Place, copy
from elastic_comm.util.integers import ceil_div

_TIERS_MAX = 4  # Each takes up to five steps.


class Tier(NamedTuple):
    teams: int
    largest: int  # The size of a team.
    owners: int  # In each team. With none, it is the only team, and all its ranks sum everything.


class _Member(NamedTuple):
    rank: int
    weight: int  # How many ranks' inputs its sum holds.
    wants_result: bool


def tiers_for(domains: P2PDomains, nbytes: int) -> list[Tier]:
    count, tiers = len(domains.ranks), []
    team_max = next(n for n in itertools.count(sizes.TEAM_MAX) if n**_TIERS_MAX >= count)
    is_small = sizes.is_small(nbytes // domains.min_size, min(count, team_max) - 1)
    # Between two, sending everything costs no more bytes than a second exchange does.
    while count > (team_max if is_small else 2):
        teams = ceil_div(count, team_max)
        tiers.append(Tier(teams, ceil_div(count, teams), 1 if is_small else count // teams))
        count = teams
    return tiers + [Tier(1, count, 0)] * (count > 1 or not tiers)


def _shares_for(call: CallWriter, tiers: Sequence[Tier]) -> Shares:
    network, work, cells = float(LONG), float(LONG + SHORT), 1
    for _, largest, owners in tiers:
        cells *= max(owners, 1)
        network += (NETWORK * (largest - 1 + owners) + LONG * bool(owners)) / cells
        work += (SHORT * (largest - 1) + 2 * LONG * bool(owners)) / cells
    work += call.if_shared(SHORT * call.domains.min_size)
    return Shares(call, cells, math.ceil(network), math.ceil(work))


def reduce(call: CallWriter) -> None:
    builder, rank = call.builder, call.rank
    to_all = call.signature.collective == Collective.ALL_REDUCE
    tiers = tiers_for(call.domains, call.nbytes)
    shares = _shares_for(call, tiers)
    staged, result = call.shared_buffer(shares.round.piece), call.shared_buffer(shares.nbytes)
    others = [at for at in range(0, shares.round.piece, shares.nbytes) if at != shares.offset]
    builder.step(
        [
            copy(shares.input.plus(at), staged.plus(at), shares.round.part(at, shares.nbytes))
            for at in others
        ]
    )
    sources = builder.share(staged, shares.round) | {rank: shares.input}
    partial = shares.input
    if shares.has_share and not call.is_alone:
        places = {each: place.plus(shares.offset) for each, place in sources.items()}
        partial = call.sum_in_domain(places, shares.own)
    else:
        builder.step(())
    members = [
        _Member(peer, len(ranks), to_all or call.root in ranks)
        for peer, ranks in zip(shares.rail, call.domains.ranks, strict=False)
    ]
    target = shares.output if call.is_alone else result
    _across(call, tiers, members, (partial, shares.own), target)
    shares.gather(result, to_all or rank == call.root)


def _across(
    call: CallWriter, tiers: Sequence[Tier], members: list[_Member], source: Block, target: Place
) -> None:
    """A rank that has no part in these tiers has no members."""
    builder, rank, (place, extent), tier = call.builder, call.rank, source, tiers[0]
    cuts = [len(members) * index // tier.teams for index in range(tier.teams + 1)]
    teams = [members[start:end] for start, end in itertools.pairwise(cuts)]
    team = next((each for each in teams if any(member.rank == rank for member in each)), [])
    weights = {member.rank: member.weight for member in team}
    others = [peer for peer in weights if peer != rank]
    waiting = [member.rank for member in team if member.wants_result and member.rank != rank]
    wants_result = any(member.wants_result for member in team if member.rank == rank)
    if not tier.owners:
        senders = dict.fromkeys(others * wants_result, extent)
        arrived = builder.exchange(dict.fromkeys(waiting, source), senders)
        return call.sum_of_inboxes(
            weights, place, arrived, target if wants_result else None, extent
        )

    nbytes = extent.piece // tier.owners
    offsets = {member.rank: index * nbytes for index, member in enumerate(team[: tier.owners])}
    cells = {owner: extent.part(offset, nbytes) for owner, offset in offsets.items()}
    is_owner, own = rank in cells, cells.get(rank, extent.part(0, nbytes))
    arrived = builder.exchange(
        {peer: (place.plus(offsets[peer]), cells[peer]) for peer in cells if peer != rank},
        dict.fromkeys(others * is_owner, own),
    )
    result = summed = builder.buffer_to_send(nbytes)
    own_place = place.plus(offsets.get(rank, 0))
    call.sum_of_inboxes(weights, own_place, arrived, summed if is_owner else None, own)
    if len(tiers) > 1:
        result, index = builder.buffer(Area.WORK, nbytes, LONG), offsets.get(rank, 0) // nbytes
        owners = [
            _Member(
                each[index].rank, sum(m.weight for m in each), any(m.wants_result for m in each)
            )
            for each in teams * is_owner
        ]
        _across(call, tiers[1:], owners, (summed, own), result)
    wanted = cells if wants_result else {}
    arrived = builder.exchange(
        dict.fromkeys(waiting * is_owner, (result, own)),
        {peer: cell for peer, cell in wanted.items() if peer != rank},
    )
    arrived[rank] = result
    builder.step([copy(arrived[o], target.plus(offsets[o]), cell) for o, cell in wanted.items()])
