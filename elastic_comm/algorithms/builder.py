"""Writes one rank's plan, and keeps track of which buffer holds each part."""

from collections import defaultdict
from collections.abc import Iterable

from elastic_comm.algorithms.patterns import Hop
from elastic_comm.algorithms.plan import Buffer, Chunk, Combine, Plan, Send, Stage


class Builder:
    """Transfers pair up in the order in which they are added, so all ranks must keep one order."""

    def __init__(
        self, rank: int, size: int, parts: int, input: Iterable[int], output: Iterable[int]
    ) -> None:
        self.rank, self.size = rank, size
        self._parts, self._input, self._output = parts, tuple(input), tuple(output)
        self._wanted = frozenset(self._output)
        self._latest = {part: Chunk(Buffer.INPUT, part) for part in self._input}
        self._sends: defaultdict[int, list[Send]] = defaultdict(list)
        self._combines: defaultdict[int, list[Combine]] = defaultdict(list)

    def _target(self, part: int) -> Chunk:
        chunk = Chunk(Buffer.OUTPUT if part in self._wanted else Buffer.SCRATCH, part)
        self._latest[part] = chunk
        return chunk

    def send(self, stage: int, part: int, ranks: tuple[int, ...]) -> None:
        self._sends[stage].append(Send(self._latest[part], ranks))

    def receive(self, stage: int, part: int, source: int) -> None:
        self._combines[stage].append(Combine(self._target(part), (source,)))

    def keep(self, part: int, as_part: int) -> None:
        """Copies a part of the input to the output. Sends go on reading the input."""
        copy = Combine(Chunk(Buffer.OUTPUT, as_part), (Chunk(Buffer.INPUT, part),))
        self._combines[0].append(copy)

    def reduce_inward(self, hops: list[Hop], levels: int) -> None:
        for level, part, parents, children in hops:
            if parents:
                self.send(level, part, parents)
            if children:
                mine, ranks = self._latest[part], sorted((self.rank, *children))
                sources = tuple([mine if rank == self.rank else rank for rank in ranks])
                self._combines[level].append(
                    Combine(self._target(part), sources, level == levels - 1)
                )

    def copy_inward(self, hops: list[Hop], first_stage: int = 0) -> None:
        for level, part, parents, children in hops:
            if parents:
                self.send(first_stage + level, part, parents)
            else:
                self.receive(first_stage + level, part, children[0])

    def copy_outward(self, hops: list[Hop], last_stage: int) -> None:
        for level, part, parents, children in reversed(hops):
            if not parents:
                self.send(last_stage - level, part, children)
            elif not children:
                self.receive(last_stage - level, part, parents[0])

    def signal(self, stage: int, targets: Iterable[int], sources: Iterable[int]) -> None:
        if targets := tuple(targets):
            self._sends[stage].append(Send(None, targets))
        if sources := tuple(sources):
            self._combines[stage].append(Combine(None, sources))

    def hear_from_all(self, radix: int, first_stage: int = 0) -> None:
        """Adds a dissemination barrier, less the signals for which a transfer stands in.

        After each round a rank has heard, at first or second hand, from `radix` times as many.
        """
        stage, stride = first_stage, 1
        while stride < self.size:
            # A lone round passes nothing on, so a transfer in any later stage does as well.
            stages = [stage] if radix < self.size else [*self._sends, *self._combines]
            stages = [other for other in set(stages) if other >= stage]
            told = {rank for at in stages for send in self._sends[at] for rank in send.ranks}
            heard = {rank for at in stages for step in self._combines[at] for rank in step.sources}
            distances = range(stride, min(stride * radix, self.size), stride)
            targets = ((self.rank + distance) % self.size for distance in distances)
            sources = ((self.rank - distance) % self.size for distance in distances)
            self.signal(
                stage,
                (rank for rank in targets if rank not in told),
                (rank for rank in sources if rank not in heard),
            )
            stage, stride = stage + 1, stride * radix

    def plan(self) -> Plan:
        count = max([*self._sends, *self._combines], default=-1) + 1
        stages = (Stage(tuple(self._sends[at]), tuple(self._combines[at])) for at in range(count))
        return Plan(self._parts, self._input, self._output, tuple(stages))
