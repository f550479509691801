"""Which samples make up each step. That depends on no group's size and on no fault."""

import abc
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from elastic_comm.state.seeds import Seeds, Use, key_for, seed_generators
from elastic_comm.torch.data import order
from elastic_comm.torch.data.sharing import count_parts, deal

_WITHOUT_TABLE = "shuffled without a table"


class MicroBatch(NamedTuple):
    step: int
    number: int  # Within the step.
    indices: list[int]  # For a stream, its positions in the step.
    weight: float  # Its part of the step's samples.


class Place(NamedTuple):
    epoch: int
    index_in_epoch: int
    ends_epoch: bool


class DataState:
    """The entry of the state that has what a step's number alone does not say about the data."""

    def __init__(self) -> None:
        self.text: str | None = None

    def state_dict(self) -> str | None:
        return self.text

    def load_state_dict(self, text: str | None) -> None:
        self.text = text


class Schedule(abc.ABC):
    """`loop` counts earlier schedules, so that a second call to `steps` shuffles anew."""

    micro_batch_size: int | None  # None if each rank takes its share of a step at once.
    epochs: int | None
    max_steps: int | None
    seed: int
    loop: int
    seeds: Seeds
    state: DataState
    may_cut = True  # False where the script counts by micro-batches, which must then stay whole.

    def _check_numbers(self, **lowest: int) -> None:
        for name, least in (lowest | {"micro_batch_size": 1, "epochs": 0, "max_steps": 0}).items():
            if (value := getattr(self, name)) is not None or name in lowest:
                setattr(self, name, whole_number(name, value, least))

    @property
    @abc.abstractmethod
    def count(self) -> int:
        """Of the steps. The data may end before that."""

    @abc.abstractmethod
    def fingerprint(self) -> dict[str, str]:
        """What gives a step's number its meaning. Checkpoints store it."""

    @abc.abstractmethod
    def place(self, step: int) -> Place: ...

    @abc.abstractmethod
    def samples(self, step: int) -> range: ...

    @abc.abstractmethod
    def upcoming(self, step: int, rank: int, size: int) -> Iterator[MicroBatch]:
        """A rank's shares from that step on, as far as they can be known."""

    @abc.abstractmethod
    def _indices(self, step: int, positions: range) -> list[int]: ...

    def check_start(self, start: int) -> None:
        if whole_number("start", start, 0) >= self.count:
            raise ValueError(f"start={start} leaves none of the {self.count} steps to do")

    def begin(self, loop: int, state: DataState) -> None:
        self.loop, self.state, state.text = loop, state, None

    def begin_evaluation(self, size: int) -> None:
        return

    def prepare(self, step: int, group: Any, rank: int, size: int) -> None:
        """All ranks of a step call it before they ask anything about that step."""
        return

    @property
    def needs_peers(self) -> bool:
        """Otherwise all ranks may pass `prepare` no group, and so wait for nobody."""
        return False

    def commit(self, step: int) -> None:
        return

    def end(self) -> None:
        return

    def runs_out(self, step: int) -> bool:
        """Whether the data end with this step, which `count` could not foresee."""
        return False

    @property
    def has_run_out(self) -> bool:
        return False

    def layout(self) -> dict[str, str]:
        """What all members must have alike."""
        return {**self.fingerprint(), "micro_batch_size": str(self.micro_batch_size)}

    def seed_for(self, use: Use, step: int, number: int = 0) -> int:
        return key_for(self.seed, self.loop, use, step, number)

    def seed_generators(self, device: Any, use: Use, step: int, number: int = 0) -> None:
        gpu = device.index if device is not None and device.type == "cuda" else None
        seed_generators(self.seeds.shared, self.seed_for(use, step, number), gpu)

    def lengths(self, step: int) -> list[int] | None:
        """Of the step's micro-batches."""
        return self._cut(len(self.samples(step)))

    def _cut(self, samples: int) -> list[int] | None:
        if self.micro_batch_size is None:
            return None
        whole, rest = divmod(samples, self.micro_batch_size)
        return [self.micro_batch_size] * whole + [rest] * bool(rest)

    def micro_batches(self, step: int, size: int) -> int:
        return count_parts(len(self.samples(step)), self.lengths(step), size)

    def share(self, step: int, rank: int, size: int) -> list[MicroBatch]:
        samples, lengths = len(self.samples(step)), self.lengths(step)
        return [
            MicroBatch(step, number, self._indices(step, positions), len(positions) / samples)
            for number, positions in deal(samples, lengths, rank, size)
        ]

    def turns(self, step: int, rank: int, size: int, leader: int) -> list[MicroBatch]:
        """Its share, made as long as that of a lower rank with which it goes in lockstep.

        The further turns have no weight. They repeat its last micro-batch, or the step's first.
        """
        share = self.share(step, rank, size)
        count = len(range(leader, self.micro_batches(step, size), size))
        for turn in range(len(share), count):
            repeated = share[-1] if share else self.share(step, 0, size)[0]
            share.append(repeated._replace(number=rank + turn * size, weight=0.0))
        return share


@dataclass
class BatchSchedule(Schedule):
    """For a data set without a sampler. Any step follows from its number."""

    length: int
    batch_size: int
    micro_batch_size: int | None = None
    epochs: int | None = 1
    shuffle: bool = True
    seed: int = 0
    drop_last: bool = False
    loop: int = 0
    max_steps: int | None = None
    seeds: Seeds = field(default_factory=Seeds)  # The order never depends on them.

    def __post_init__(self) -> None:
        self._check_numbers(batch_size=1, seed=0)
        if not self.length:
            raise ValueError("the data set is empty")
        if not self.steps_per_epoch:
            raise ValueError(
                f"with drop_last, {self.length} samples make no batch of {self.batch_size}"
            )
        self.begin(self.loop, DataState())

    def begin(self, loop: int, state: DataState) -> None:
        super().begin(loop, state)
        if self.shuffle and self.length > order.TABLE_LENGTH_MAX:
            state.text = _WITHOUT_TABLE  # A checkpoint that does not say so goes on with a table.

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.length, self.batch_size)
        return whole + bool(rest and not self.drop_last)

    @property
    def count(self) -> int:
        if self.epochs is None:
            return self.steps_per_epoch if self.max_steps is None else self.max_steps
        steps = self.epochs * self.steps_per_epoch
        return steps if self.max_steps is None else min(steps, self.max_steps)

    def fingerprint(self) -> dict[str, str]:
        return {
            "the data set's length": str(self.length),
            "batch_size": str(self.batch_size),
            "shuffle": str(bool(self.shuffle)),
            "seed": str(self.seed),
            "drop_last": str(bool(self.drop_last)),
        }

    def place(self, step: int) -> Place:
        epoch, index = divmod(step, self.steps_per_epoch)
        return Place(epoch, index, index == self.steps_per_epoch - 1)

    def samples(self, step: int) -> range:
        """The step's positions in its epoch's order."""
        first = step % self.steps_per_epoch * self.batch_size
        return range(first, min(first + self.batch_size, self.length))

    def upcoming(self, step: int, rank: int, size: int) -> Iterator[MicroBatch]:
        for each in range(step, self.count):
            yield from self.share(each, rank, size)

    def _indices(self, step: int, positions: range) -> list[int]:
        part = self.samples(step)[positions.start : positions.stop]
        if not self.shuffle:
            return list(part)
        shuffled = order.computed if self.state.text == _WITHOUT_TABLE else order.from_table
        return shuffled(self.seed_for(Use.ORDER, step // self.steps_per_epoch), self.length, part)


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not least <= number < 1 << 64:
        raise ValueError(f"{name} must be {least} or more and below 2**64, not {number}")
    return number
