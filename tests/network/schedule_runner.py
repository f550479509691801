"""Runs all ranks' schedules of one call on int32 arrays, in any order that they allow."""

import collections
import itertools

import numpy as np

from elastic_comm.cuda.internode.schedule import Area, Kind


def _offset(place, turn):
    return place.offset + (turn % place.depth if place.depth else turn) * place.stride


def _bytes(extent, turn):
    return min(max(extent.left - turn * extent.stride, 0), extent.piece)


class Rank:
    def __init__(self, schedule, areas, has_one_queue):
        """`areas` are arrays of bytes. With one hardware queue, all streams run in turn."""
        self.steps, self.transfers, self.areas = schedule.steps, schedule.transfers, areas
        self.nodes = [*self.steps, *self.transfers]
        self.done = [0] * len(self.nodes)
        queues = collections.defaultdict(collections.deque)
        for tick in range(max((step.level + step.rounds for step in self.steps), default=0)):
            due = [
                (number, tick - step.level, step)
                for number, step in enumerate(self.steps)
                if 0 <= tick - step.level < step.rounds
            ]
            # As in engine/cuda/pipeline_launch.cpp, a tick's waits come before its work.
            for is_work, (number, turn, step) in itertools.product((False, True), due):
                queue = number if schedule.is_resident else 0 if has_one_queue else step.stream
                if is_work or step.is_gated:
                    queues[queue].append((is_work, number, turn))
        self.queues = list(queues.values())

    def allows(self, number, turn):
        node = self.nodes[number]
        return turn < node.rounds and all(
            self.done[other] > min(turn - lag, self.nodes[other].rounds - 1)
            for other, lag in node.after
        )

    def words(self, place, turn, nbytes, row=0):
        start = _offset(place, turn) + row * place.pitch
        found = self.areas[place.area][start : start + nbytes]
        assert found.size == nbytes, "it lies outside its area"
        return found.view(np.int32)

    def run_queue(self, queue):
        if not queue or not (queue[0][0] or self.allows(*queue[0][1:])):
            return False
        is_work, number, turn = queue.popleft()
        for move in self.steps[number].moves * is_work:
            assert move.target.area < Area.NEIGHBOURS
            for row in range(move.rows if (nbytes := _bytes(move.extent, turn)) else 0):
                self.words(move.target, turn, nbytes, row)[:] = sum(
                    self.words(source, turn, nbytes, row + summand)
                    for source in move.sources
                    for summand in range(source.summands)
                )
        self.done[number] += is_work
        return True


def _transfer(sender, sent, receiver, received):
    if sender.nodes[sent].kind != Kind.PUT:
        if sender.allows(sent, sender.done[sent]):
            sender.done[sent] += 1
            return True
        turn = receiver.done[received]
        has_come = turn < sender.done[sent] and receiver.allows(received, turn)
        receiver.done[received] += has_come
        return has_come
    turn, put, inbox = sender.done[sent], sender.nodes[sent], receiver.nodes[received]
    if not (sender.allows(sent, turn) and receiver.allows(received, turn)):
        return False
    target = receiver.words(inbox.place, turn, _bytes(inbox.extent, turn))
    source = sender.words(put.place, turn, _bytes(put.extent, turn))
    assert source.size == target.size
    target[:] = source
    sender.done[sent] = receiver.done[received] = turn + 1
    return True


def run(ranks, chance):
    """Each actor has a speed of its own, so that some get as far ahead as they may."""
    ends = collections.defaultdict(dict)
    for index, rank in enumerate(ranks):
        for number, each in enumerate(rank.transfers, len(rank.steps)):
            receives = each.kind in (Kind.RECEIVE, Kind.AWAIT)
            pair = (each.peer, index) if receives else (index, each.peer)
            assert ends[pair, each.tag].setdefault(receives, (rank, number)) == (rank, number)
    actors = [(_transfer, *each[False], *each[True]) for each in ends.values()]
    actors += [(rank.run_queue, queue) for rank in ranks for queue in rank.queues]
    chance.shuffle(actors)
    fast, slow = actors[len(actors) // 8 :], actors[: len(actors) // 8]
    while sum(act(*on) for act, *on in fast) or sum(act(*on) for act, *on in slow):
        pass
    for rank in ranks:
        assert rank.done == [node.rounds for node in rank.nodes], "the ranks wait for each other"
