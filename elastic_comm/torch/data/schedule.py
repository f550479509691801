"""Which samples make up each step, and which rank takes them. It depends on no history."""

import functools
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from elastic_comm.state.seeds import Seeds, Use, key_for, seed_generators


class MicroBatch(NamedTuple):
    step: int
    number: int  # Within the step.
    indices: list[int]
    weight: float  # Its part of the step's samples.


@dataclass(frozen=True)
class Schedule:
    """`loop` counts earlier schedules, so that a second call to `steps` shuffles anew."""

    length: int
    batch_size: int
    micro_batch_size: int | None = None
    epochs: int | None = 1
    shuffle: bool = True
    seed: int = 0
    drop_last: bool = False
    loop: int = 0
    max_steps: int | None = None
    seeds: Seeds = field(default_factory=Seeds, compare=False)  # The order never depends on them.

    def __post_init__(self) -> None:
        lowest = {"batch_size": 1, "micro_batch_size": 1, "epochs": 0, "seed": 0, "max_steps": 0}
        for name, least in lowest.items():
            value = getattr(self, name)
            if value is not None or name in ("batch_size", "seed"):
                object.__setattr__(self, name, whole_number(name, value, least))
        if not self.length:
            raise ValueError("the data set is empty")
        if not self.steps_per_epoch:
            raise ValueError(
                f"with drop_last, {self.length} samples make no batch of {self.batch_size}"
            )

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
        """What gives a step's number its meaning. Checkpoints store it."""
        return {
            "the data set's length": str(self.length),
            "batch_size": str(self.batch_size),
            "shuffle": str(bool(self.shuffle)),
            "seed": str(self.seed),
            "drop_last": str(bool(self.drop_last)),
        }

    def layout(self) -> dict[str, str]:
        """What all members must have alike."""
        return {**self.fingerprint(), "micro_batch_size": str(self.micro_batch_size)}

    def seed_for(self, use: Use, step: int, number: int = 0) -> int:
        return key_for(self.seed, self.loop, use, step, number)

    def seed_generators(self, device: Any, use: Use, step: int, number: int = 0) -> None:
        gpu = device.index if device is not None and device.type == "cuda" else None
        seed_generators(self.seeds.shared, self.seed_for(use, step, number), gpu)

    def samples(self, step: int) -> range:
        """The step's positions in its epoch's order."""
        first = step % self.steps_per_epoch * self.batch_size
        return range(first, min(first + self.batch_size, self.length))

    def micro_batches(self, step: int, size: int) -> int:
        count = len(self.samples(step))
        return -(-count // self.micro_batch_size) if self.micro_batch_size else min(size, count)

    def share(self, step: int, rank: int, size: int) -> list[MicroBatch]:
        """Micro-batches are dealt out whole and in turn, so rank 0 always has the first."""
        samples, parts = self.samples(step), self.micro_batches(step, size)
        share = []
        for number in range(rank, parts, size):
            if length := self.micro_batch_size:
                part = samples[number * length : (number + 1) * length]
            else:
                part = samples[
                    len(samples) * number // parts : len(samples) * (number + 1) // parts
                ]
            indices = self._indices(step // self.steps_per_epoch, part)
            share.append(MicroBatch(step, number, indices, len(part) / len(samples)))
        return share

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

    def _indices(self, epoch: int, part: range) -> list[int]:
        if not self.shuffle:
            return list(part)
        order = _permutation(self.seed_for(Use.ORDER, epoch), self.length)
        return list(order[part.start : part.stop].tolist())


# Two, since loading runs ahead into the next epoch.
@functools.lru_cache(maxsize=2)
def _permutation(seed: int, length: int) -> NDArray[Any]:
    # Unlike Generator, RandomState gives the same numbers in every release of NumPy.
    return np.random.RandomState(divmod(seed, 1 << 32)).permutation(length)


def whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if not least <= number < 1 << 64:
        raise ValueError(f"{name} must be {least} or more and below 2**64, not {number}")
    return number
