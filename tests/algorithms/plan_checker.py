"""Proves the plans of all ranks right by running them on symbols instead of numbers.

Stages of one tick work on different slices, so what holds for one slice holds for all. And no send
waits for anything in its own stage, so plans whose transfers pair up stage by stage, within the
limits of a tick, cannot deadlock.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from elastic_comm.algorithms.cost import PAGE_BYTES
from elastic_comm.algorithms.plan import (
    SLICE_BYTES_MAX,
    TICK_BYTES_MAX,
    Buffer,
    Chunk,
    Combine,
    Plan,
    Stage,
)
from elastic_comm.core.calls import REDUCING, Collective

SCRATCH_BYTES_LIMIT = 16 << 20


class PlanError(Exception):
    """Says what is wrong with a plan, and where."""


class Value(NamedTuple):
    """The content of a chunk."""

    part: int  # In the inputs from which it stems.
    ranks: int  # A bit for each rank that has contributed.
    formula: int  # Equal for values that were computed in the same way.
    divided: bool = False


class Transfer(NamedTuple):
    part: int | None  # None for a signal.
    value: Value | None
    entered: int  # A bit for each rank that its sender knew to have entered the call.


def check(collective: Collective, plans: Sequence[Plan], root: int = 0) -> list[tuple[int, ...]]:
    """Raises PlanError unless `plans` make that collective, both in place and out of place.

    For SEND, `root` sends to the other of two ranks. Returns every distinct reduction, each as the
    sets of ranks (in bits) that it combines, from left to right.
    """
    run = _Run(collective, plans, root)
    for index in range(max(len(plan.stages) for plan in plans)):
        run.stage(index)
    run.finish()
    return run.reductions


def check_limits(plan: Plan, slice_bytes: int, slices: int | None = None) -> None:
    """Raises PlanError unless the engine has room for chunks of that many slices, or of any."""
    if not 0 < slice_bytes <= SLICE_BYTES_MAX or slice_bytes % 64:
        raise PlanError(f"the engine takes no slices of {slice_bytes} bytes")
    counted = -(-slice_bytes // PAGE_BYTES) * PAGE_BYTES
    sent = [[send.chunk for send in stage.sends] for stage in plan.stages]
    received = [
        [step.target for step in stage.combines for source in step.sources if type(source) is int]
        for stage in plan.stages
    ]
    for verb, stages in (("sends", sent), ("receives", received)):
        data = [0, *accumulate(sum(chunk is not None for chunk in stage) for stage in stages)]
        for tick, stage in enumerate(stages):
            oldest = max(0, tick + 1 - slices) if slices else 0
            total = (data[tick + 1] - data[oldest]) * counted + stage.count(None) * PAGE_BYTES
            if total > TICK_BYTES_MAX:
                raise PlanError(f"tick {tick} {verb} {total} bytes")
    if (total := scratch_slices(plan) * slice_bytes) >= SCRATCH_BYTES_LIMIT:
        raise PlanError(f"scratch takes {total} bytes")


def scratch_slices(plan: Plan) -> int:
    stages: defaultdict[Chunk, list[int]] = defaultdict(list)
    for index, stage in enumerate(plan.stages):
        for chunk in _chunks(stage):
            if chunk.buffer is Buffer.SCRATCH:
                stages[chunk].append(index)
    return sum(used[-1] - used[0] + 1 for used in stages.values())


def _chunks(stage: Stage) -> list[Chunk]:
    used: list[Chunk | int | None] = [send.chunk for send in stage.sends]
    for combine in stage.combines:
        used += (combine.target, *combine.sources)
    return [chunk for chunk in used if isinstance(chunk, Chunk)]


def _rows(
    collective: Collective, rank: int, size: int, root: int, parts: int
) -> tuple[int, Sequence[int], Sequence[int]]:
    """The parts, input and output that a plan must declare."""
    whole, blocks, own = range(parts), range(size), (rank,)
    on_root = rank == root
    return {
        Collective.BARRIER: (parts, (), ()),
        Collective.ALL_REDUCE: (parts, whole, whole),
        Collective.BROADCAST: (parts, whole if on_root else (), whole),
        Collective.REDUCE: (parts, whole, whole if on_root else ()),
        Collective.ALL_GATHER: (size, own, blocks),
        Collective.REDUCE_SCATTER: (size, blocks, own),
        Collective.ALL_TO_ALL: (2 * size, blocks, range(size, 2 * size)),
        Collective.GATHER: (size, own, blocks if on_root else ()),
        Collective.SCATTER: (size, blocks if on_root else (), own),
        Collective.SEND: (parts, whole if on_root else (), () if on_root else whole),
    }[collective]


class _Run:
    """Runs out of place, and notes each access that would go differently in place."""

    def __init__(self, collective: Collective, plans: Sequence[Plan], root: int) -> None:
        self.collective, self.plans, self.root, self.size = collective, plans, root, len(plans)
        self.reductions: list[tuple[int, ...]] = []
        self.formulas: dict[tuple[int, ...], int] = {}
        self.entered = [1 << rank for rank in range(self.size)]
        self.outputs = [frozenset(plan.output) for plan in plans]
        self.memory = [
            {Chunk(Buffer.INPUT, part): Value(part, 1 << rank, -1 - rank) for part in plan.input}
            for rank, plan in enumerate(plans)
        ]
        self.in_flight: defaultdict[tuple[int, int], deque[Transfer]] = defaultdict(deque)
        self.moment = "at the start"
        for rank, plan in enumerate(plans):
            parts, input, output = _rows(collective, rank, self.size, root, plans[0].parts)
            if parts < 1 or plan[:3] != (parts, tuple(input), tuple(output)):
                raise self.error(rank, "declares the wrong parts")

    def error(self, rank: int, problem: str) -> PlanError:
        return PlanError(f"{self.moment}, rank {rank} {problem}")

    def stage(self, index: int) -> None:
        self.moment = f"in stage {index}"
        stages = [(r, p.stages[index]) for r, p in enumerate(self.plans) if index < len(p.stages)]
        for rank, stage in stages:
            self.check_landings(rank, stage)
            for chunk, targets in stage.sends:
                part, value = (chunk.part, self.read(rank, chunk)) if chunk else (None, None)
                if rank in targets:
                    raise self.error(rank, "sends to itself")
                for target in targets:
                    self.in_flight[rank, target].append(Transfer(part, value, self.entered[rank]))
        for rank, stage in stages:
            for combine in stage.combines:
                self.combine(rank, combine)
        for (source, target), transfers in self.in_flight.items():
            if transfers:
                raise self.error(source, f"sends what rank {target} does not receive")
        self.in_flight.clear()

    def check_landings(self, rank: int, stage: Stage) -> None:
        landings = [
            target
            for target, sources, _ in stage.combines
            if target and len(sources) == 1 and type(sources[0]) is int
        ]
        if landings:
            uses = Counter([(buffer is Buffer.SCRATCH, part) for buffer, part in _chunks(stage)])
            for buffer, part in landings:
                if uses[buffer is Buffer.SCRATCH, part] > 1:
                    raise self.error(rank, f"uses part {part} while a transfer may land in it")

    def read(self, rank: int, chunk: Chunk) -> Value:
        value = self.memory[rank].get(chunk)
        if value is None:
            raise self.error(rank, f"reads {chunk.buffer.name} {chunk.part}, which holds nothing")
        if chunk.buffer is Buffer.INPUT:
            in_place = self.memory[rank].get(Chunk(Buffer.OUTPUT, chunk.part), value)
            if in_place != value:
                raise self.error(rank, f"reads INPUT {chunk.part}, which in place is overwritten")
        return value

    def receive(self, rank: int, source: int, target: Chunk | None) -> Value | None:
        if not self.in_flight[source, rank]:
            raise self.error(rank, f"waits for ever for rank {source}")
        transfer = self.in_flight[source, rank].popleft()
        part = target.part if target else None
        if target and self.collective == Collective.ALL_TO_ALL:
            part = rank if part == self.size + source else -1
        if transfer.part != part:
            raise self.error(rank, f"pairs a transfer from rank {source} with another part")
        self.entered[rank] |= transfer.entered
        return transfer.value

    def combine(self, rank: int, combine: Combine) -> None:
        target, sources, final = combine
        arrived = [
            self.read(rank, source)
            if isinstance(source, Chunk)
            else self.receive(rank, source, target)
            for source in sources
        ]
        if target is None:
            return
        if target.buffer is not Buffer.SCRATCH and (
            target.buffer is Buffer.INPUT or target.part not in self.outputs[rank]
        ):
            raise self.error(rank, f"writes {target.buffer.name} {target.part}")
        values = [value for value in arrived if value]
        value = values[0] if len(values) == 1 else self.reduce(rank, values)
        if self.collective != Collective.ALL_TO_ALL and value.part != target.part:
            raise self.error(rank, f"puts part {value.part} into part {target.part}")
        if final:
            if len(sources) == 1 and not isinstance(sources[0], Chunk):
                raise self.error(rank, "divides a transfer that lands directly")
            if value.divided or value.ranks.bit_count() != self.size:
                raise self.error(rank, "divides twice, or before every rank has contributed")
            value = value._replace(divided=True)
        self.memory[rank][target] = value

    def reduce(self, rank: int, values: list[Value]) -> Value:
        ranks = 0
        for value in values:
            if value.part != values[0].part:
                raise self.error(rank, "reduces different parts with each other")
            if ranks & value.ranks:
                raise self.error(rank, "counts a contribution twice")
            ranks |= value.ranks
        formula = tuple([value.formula for value in values])
        if formula not in self.formulas:
            self.formulas[formula] = len(self.formulas)
            self.reductions.append(tuple([value.ranks for value in values]))
        return Value(values[0].part, ranks, self.formulas[formula])

    def wanted(self, rank: int, part: int) -> tuple[int, int]:
        """The part of the inputs, and the ranks, from which a part of the output must stem."""
        if self.collective in REDUCING:
            return part, (1 << self.size) - 1
        if self.collective == Collective.ALL_TO_ALL:
            return rank, 1 << part - self.size
        gathers = self.collective in (Collective.ALL_GATHER, Collective.GATHER)
        return part, 1 << (part if gathers else self.root)

    def finish(self) -> None:
        self.moment = "at the end"
        formulas: dict[int, int] = {}
        for rank, plan in enumerate(self.plans):
            for part in plan.output:
                value = self.read(rank, Chunk(Buffer.OUTPUT, part))
                if (value.part, value.ranks) != self.wanted(rank, part):
                    raise self.error(rank, f"has the wrong contributions in part {part}")
                if self.collective not in REDUCING:
                    continue
                if not value.divided and self.size > 1:
                    raise self.error(rank, f"has not divided part {part}")
                if formulas.setdefault(part, value.formula) != value.formula:
                    raise self.error(rank, f"has reduced part {part} in another order than others")
            if self.collective != Collective.SEND and self.entered[rank].bit_count() != self.size:
                raise self.error(rank, "can finish before every rank has entered the call")
