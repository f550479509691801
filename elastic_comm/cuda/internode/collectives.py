"""The schedule of each collective between hosts.

In all_reduce, reduce and broadcast, each rank of a P2P domain exchanges a share of every round with
the ranks that have its local rank in the other domains. In all_gather, reduce_scatter and an even
all_to_all, a block enters or leaves each domain once, through its relay. In the rest, each block
goes straight from rank to rank.

Each function first chooses its piece from what the fullest buffers of any rank would hold, in any
mode, so that all ranks choose the same.
"""

import itertools
from collections.abc import Callable, Sequence

from elastic_comm.core.calls import Collective, Signature
from elastic_comm.cuda.internode import sizes
from elastic_comm.cuda.internode.builder import LONG, NETWORK, SHORT, Mode, cells
from elastic_comm.cuda.internode.call_writer import Block, CallWriter, Layout, Shares
from elastic_comm.cuda.internode.domains import P2PDomains
from elastic_comm.cuda.internode.reductions import reduce
from elastic_comm.cuda.internode.schedule import Area, Extent, Place, Schedule, copy
from elastic_comm.util.integers import ceil_div


def schedule(layout: Layout, signature: Signature, lengths: Sequence[int], mode: Mode) -> Schedule:
    call = CallWriter(layout, signature, lengths, mode)
    _WRITERS[Collective(signature.collective)](call)
    return call.builder.finish()


def hears_from_all(signature: Signature) -> bool:
    """Whether each rank's result depends on every rank's having made this very call."""
    if signature.collective == Collective.ALL_TO_ALL:
        return not signature.counts_digest  # Only a block's two ends can compare their counts.
    return signature.collective in (
        Collective.ALL_REDUCE,
        Collective.ALL_GATHER,
        Collective.REDUCE_SCATTER,
    )


def broadcasts_in_one_shot(domains: P2PDomains, nbytes: int) -> bool:
    peers = len(domains.ranks) - 1
    return peers <= 1 or sizes.is_small(nbytes // domains.min_size, peers)


def _broadcast(call: CallWriter) -> None:
    """Of several hosts, each gets one cell of a share from the root's and the rest from all."""
    builder, domains, rank, root = call.builder, call.domains, call.rank, call.root
    one_shot, has_root = broadcasts_in_one_shot(domains, call.nbytes), root in call.neighbours
    work = call.if_shared(SHORT * (domains.min_size + 1))
    shares = Shares(call, 1 if one_shot else len(domains.ranks) - 1, NETWORK, work)
    staged, result = call.shared_buffer(shares.round.piece), call.shared_buffer(shares.nbytes)
    is_staging = rank == root and not call.is_alone
    builder.step([copy(shares.input, staged, shares.round)] if is_staging else ())
    places = builder.share(staged, shares.round) | {rank: shares.input}
    builder.step([copy(places[root], shares.output, shares.round)] if has_root else ())
    receivers = [peer for peer in shares.rail if root not in domains.around(peer)]
    cell_of = {peer: 0 if one_shot else index for index, peer in enumerate(receivers)}
    target = shares.output if call.is_alone else result
    if has_root:
        share = places[root].plus(shares.offset)
        builder.exchange({peer: shares.cell(share, cell_of[peer]) for peer in receivers}, {})
        builder.exchange({}, {})
        builder.step(())
    else:
        cells_of = {peer: shares.cell(target, cell_of[peer]) for peer in receivers}
        _, extent = shares.cell(target, cell_of.get(rank, 0))
        senders = [peer for peer in shares.rail if peer not in cell_of]
        first = builder.exchange({}, dict.fromkeys(senders, extent))
        own = {rank: first[senders[0]]} if senders else {}
        others = [] if one_shot else [peer for peer in receivers if peer != rank]
        arrived = builder.exchange(
            dict.fromkeys(others, (own[rank], extent)) if others else {},
            {peer: cells_of[peer][1] for peer in others},
        )
        builder.step([copy(place, *cells_of[peer]) for peer, place in (arrived | own).items()])
    shares.gather(result, not has_root)


def _all_gather(call: CallWriter) -> None:
    builder, domains, rank = call.builder, call.domains, call.rank
    most = domains.relayed_max
    piece = call.piece(call.nbytes, NETWORK * most, call.if_shared(SHORT * most))
    results = call.blocks(Area.OUTPUT, piece, call.block_bytes)
    own = Place(Area.INPUT, 0, piece), results[rank][1]
    relayed, shared = domains.relayed(call.neighbours), call.shared_buffer(most * piece)
    targets = {
        owner: results[owner] if call.is_alone else (shared.plus(at * piece), results[owner][1])
        for at, owner in enumerate(relayed[rank])
    }
    relays = (domains.relay(ranks, rank) for ranks in domains.ranks if rank not in ranks)
    arrived = builder.exchange(
        dict.fromkeys(relays, own),
        {owner: each[1] for owner, each in targets.items() if owner != rank},
    )
    builder.step([copy(own[0], *targets[rank])])
    builder.step([copy(place, *targets[owner]) for owner, place in arrived.items()])
    places = builder.share(shared, Extent(call.nbytes, piece, piece))
    if not call.is_alone:
        builder.step(
            [
                copy(places[relay].plus(at * piece), *results[owner])
                for relay, owners in relayed.items()
                for at, owner in enumerate(owners)
            ]
        )


def _reduce_scatter(call: CallWriter) -> None:
    builder, domains, rank = call.builder, call.domains, call.rank
    most, peers = domains.relayed_max, len(domains.ranks) - 1
    work = SHORT * peers + call.if_shared(SHORT * domains.size + LONG * most)
    piece = call.piece(call.nbytes, LONG * most + NETWORK * peers, work)
    inputs = call.blocks(Area.INPUT, piece, call.block_bytes)
    longest, relayed = Extent(call.nbytes, piece, piece), domains.relayed(call.neighbours)
    # A relay's cells lie in a row, so that one sum takes them all.
    order = list(itertools.chain(*relayed.values()))
    staged = call.shared_buffer(len(order) * piece)
    moves = [
        copy(inputs[owner][0], staged.plus(at * piece), inputs[owner][1])
        for at, owner in enumerate(order)
    ]
    builder.step(() if call.is_alone else moves)
    places = builder.share(staged, longest)
    partials = {owner: inputs[owner] for owner in relayed[rank]}
    if call.is_alone:
        builder.step(())
    else:
        start = order.index(relayed[rank][0]) * piece
        sources = {each: place.plus(start) for each, place in places.items()}
        sums = call.sum_in_domain(sources, cells(longest, len(partials)))
        for at, owner in enumerate(relayed[rank]):
            partials[owner] = sums.plus(at * piece), inputs[owner][1]
    own, extent = partials.pop(rank)
    weights = {domains.relay(ranks, rank): len(ranks) for ranks in domains.ranks}
    arrived = builder.exchange(partials, {relay: extent for relay in weights if relay != rank})
    call.sum_of_inboxes(weights, own, arrived, Place(Area.OUTPUT, 0, piece), extent)


def _all_to_all(call: CallWriter) -> None:
    """A relay sends its whole domain's blocks for a rank in one put, which stays on its rail."""
    builder, domains, rank, size = call.builder, call.domains, call.rank, call.domains.size
    if call.signature.counts_digest:
        piece = _pairwise_piece(call, None, 2)
        sent = call.blocks(Area.INPUT, piece, call.block_bytes[:size])
        received = call.blocks(Area.OUTPUT, piece, call.block_bytes[size:])
        return _pairwise(call, piece, dict(enumerate(sent)), dict(enumerate(received)))
    outgoing = max((ceil_div(size, len(ranks)) - 1) * len(ranks) for ranks in domains.ranks)
    network = NETWORK * (outgoing + size - domains.min_size)
    piece = call.piece(call.nbytes, network, call.if_shared(SHORT * size))
    sent, received = (call.blocks(a, piece, call.block_bytes) for a in (Area.INPUT, Area.OUTPUT))
    block, neighbours = sent[0][1], call.neighbours
    staged = call.shared_buffer(size * piece)
    moves = [copy(place, staged.plus(peer * piece), block) for peer, (place, _) in enumerate(sent)]
    builder.step(() if call.is_alone else moves)
    places = builder.share(staged, block)

    def cell(source: int, target: int) -> Place:
        return sent[target][0] if call.is_alone else places[source].plus(target * piece)

    builder.step([copy(cell(source, rank), *received[source]) for source in neighbours])
    targets = [peer for peer in domains.relayed(neighbours)[rank] if peer != rank]
    put = cells(block, len(neighbours))
    outbox = builder.buffer(Area.NETWORK, len(targets) * put.piece, NETWORK)
    sends = {peer: (outbox.plus(at * put.piece), put) for at, peer in enumerate(targets)}
    builder.step(
        [
            copy(cell(source, peer), sends[peer][0].plus(at * piece), block)
            for at, source in enumerate(neighbours)
            for peer in targets
        ]
    )
    senders = {domains.relay(ranks, rank): ranks for ranks in domains.ranks if rank not in ranks}
    arrived = builder.exchange(
        sends, {relay: cells(block, len(ranks)) for relay, ranks in senders.items()}
    )
    builder.step(
        [
            copy(arrived[relay].plus(at * piece), *received[source])
            for relay, ranks in senders.items()
            for at, source in enumerate(ranks)
        ]
    )


def _gather_or_scatter(call: CallWriter) -> None:
    piece, gathers = (
        _pairwise_piece(call, call.nbytes, 1),
        call.signature.collective == Collective.GATHER,
    )
    whole, part = (Area.OUTPUT, Area.INPUT) if gathers else (Area.INPUT, Area.OUTPUT)
    blocks = call.blocks(whole, piece, call.block_bytes)
    at_root = dict(enumerate(blocks)) if call.rank == call.root else {}
    own = {call.root: (Place(part, 0, piece), blocks[call.rank][1])}
    _pairwise(call, piece, *((own, at_root) if gathers else (at_root, own)))


def _pairwise_piece(call: CallWriter, nbytes: int | None, directions: int) -> int:
    network = NETWORK * directions * (call.domains.size - call.domains.min_size)
    return call.piece(nbytes, network, call.if_shared(SHORT * call.domains.max_size))


def _pairwise(
    call: CallWriter, piece: int, sent: dict[int, Block], received: dict[int, Block]
) -> None:
    builder, rank, neighbours = call.builder, call.rank, call.neighbours
    own = [copy(sent.pop(rank)[0], *received.pop(rank))] if rank in sent else []
    near_sent, near_received = (
        {peer: blocks.pop(peer) for peer in neighbours if peer in blocks}
        for blocks in (sent, received)
    )
    staged = call.shared_buffer(len(neighbours) * piece)
    builder.step(
        [
            copy(place, staged.plus(neighbours.index(peer) * piece), extent)
            for peer, (place, extent) in near_sent.items()
        ]
    )
    readers, owners = (
        {peer: extent for peer, (_, extent) in blocks.items()}
        for blocks in (near_sent, near_received)
    )
    places, at = (
        builder.share(staged, Extent(0, 1, 0), readers, owners),
        neighbours.index(rank) * piece,
    )
    builder.step(own + [copy(places[peer].plus(at), *to) for peer, to in near_received.items()])
    arrived = builder.exchange(sent, {peer: extent for peer, (_, extent) in received.items()})
    builder.step([copy(place, *received[peer]) for peer, place in arrived.items()])


_WRITERS: dict[Collective, Callable[[CallWriter], None]] = {
    Collective.ALL_REDUCE: reduce,
    Collective.REDUCE: reduce,
    Collective.BROADCAST: _broadcast,
    Collective.ALL_GATHER: _all_gather,
    Collective.REDUCE_SCATTER: _reduce_scatter,
    Collective.ALL_TO_ALL: _all_to_all,
    Collective.GATHER: _gather_or_scatter,
    Collective.SCATTER: _gather_or_scatter,
}
