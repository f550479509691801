"""Training whose every result is known beforehand, for any step and any size of the group.

The weights after s steps are to be `F(s)`: a slice of a random table, times the sum of 256 random
sample weights, both chosen by s. Each rank contributes `F(s + 1) - F(s)` over its share of the
samples alone. So a step that is lost, repeated or wrongly summed spoils the weights for good, and
yet a joiner can check them without a replay. All numbers are integers that float32 holds exactly.

A validation scores the weights, and the state adds up how much each score differs from what the one
before should have been. So it has the latest score, unless one was lost, repeated or wrong.
"""

import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elastic_comm.api.communicator import Communicator
from elastic_comm.tools.chaos.options import Options
from elastic_comm.training.attempt import Attempt
from elastic_comm.training.step import Step

SAMPLES = 256
SHIFTS = 65521  # A prime. The data repeat after as many steps, but the count of steps does not.
ROW_LENGTHS = (1, 67, 4099)
VALIDATION_STEPS = 3
SCORE_MODULUS = 1021
# Of a step's time. In turns one rank is late, so that the others' calls and votes stand half done.
LATE_FOR_CALLS, LATE_FOR_VOTE = 0.2, 0.15

Floats = NDArray[np.float32]
# A call's result, and what it must be.
Outcome = tuple[Any, Floats]

_SAMPLE_WEIGHTS = np.random.default_rng(1).integers(1, 32, SHIFTS + SAMPLES)


class StepCounter:
    """State that is not an array."""

    def __init__(self, steps: int, score: int) -> None:
        self.steps, self.score = steps, score

    def state_dict(self) -> dict[str, int]:
        return {"steps": self.steps, "score": self.score}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.steps, self.score = state["steps"], state["score"]


class Workload:
    def __init__(self, xp: ModuleType, options: Options) -> None:
        self._xp, self._seconds = xp, options.step_seconds
        self._length, self._constants_length = options.message_bytes // 4, options.state_bytes // 4
        longest = max(self._length, self._constants_length, *ROW_LENGTHS) + SHIFTS
        table = np.random.default_rng(2).integers(1, 1024, longest, np.int16)
        self._table = table.astype(np.float32)
        self._others: tuple[Callable[[Communicator, int], Outcome], ...] = (
            *(self._all_gather, self._broadcast, self._reduce_scatter, self._all_to_all),
            *(self._pass_around, self._reduce_in_halves, self._reduce_unawaited),
        )
        # Each step's all-reduce also counts the workers that lack these, so hosts act together.
        self.done = self.all_are_done = False  # Its host has no more faults to inject.
        self.armed = self.all_are_armed = False  # For a fault that strikes all workers.

    def make_state(self, *, is_initial: bool) -> dict[str, Any]:
        """A joiner's is wrong everywhere, until it has been filled."""
        sign = 1 if is_initial else -1
        self._weights = self._xp.asarray(sign * self._target(0))
        self._constants = self._xp.asarray(sign * self._table[: self._constants_length])
        self._counter = StepCounter(0 if is_initial else -1, sign * self._known_score(0))
        return {"weights": self._weights, "constants": self._constants, "counter": self._counter}

    def run(self, comm: Communicator, step: Step) -> None:
        index, share = step.index, step.share(SAMPLES)
        gradient = np.empty(self._length + 2, np.float32)
        np.subtract(self._target(index + 1, share), self._target(index, share), out=gradient[:-2])
        gradient[-2:] = not self.done, not self.armed
        self._total = self._xp.asarray(gradient)
        is_late = index % comm.size == comm.rank
        time.sleep(self._seconds * (1 - LATE_FOR_VOTE - LATE_FOR_CALLS * (not is_late)))
        self.all_reduce(comm)
        other = self._others[index % len(self._others)]
        self._other = other.__name__.lstrip("_"), *other(comm, index)
        if is_late:
            time.sleep(self._seconds * LATE_FOR_VOTE)

    def all_reduce(self, comm: Communicator) -> None:
        if self._xp is np:
            comm.all_reduce(self._total)
        else:
            comm.all_reduce(self._total, blocking=False).wait()

    def check_step(self, index: int) -> Iterator[str]:
        """Yields what was wrong with a committed step."""
        total = self._on_host(self._total)
        self.all_are_done, self.all_are_armed = not total[-2], not total[-1]
        expected = self._target(index + 1) - self._target(index)
        yield from self._compare(f"all_reduce in step {index}", total[:-2], expected)
        name, result, expected = self._other
        yield from self._compare(f"{name} in step {index}", result, expected)

    def update(self) -> None:
        """In several statements, so that a fault can leave half of it."""
        gradient, half = self._total[:-2], self._length // 2
        self._weights[:half] += gradient[:half]
        self._counter.steps += 1
        self._weights[half:] += gradient[half:]

    def validate(self, comm: Communicator, steps: int) -> list[str]:
        """Returns what was wrong with it."""
        score = comm.retry(lambda attempt: self.score(comm, attempt))
        self._counter.score += score or 0
        self._counter.score -= self._known_score(steps - VALIDATION_STEPS)
        known = self._known_score(steps)
        return [f"validation after {steps} steps: {score}, not {known}"] * (score != known)

    def score(self, comm: Communicator, attempt: Attempt) -> int:
        scores = self._on_host(self._weights[:SAMPLES]) % SCORE_MODULUS
        total = self._copy(scores[attempt.share(SAMPLES)].sum(keepdims=True))
        comm.all_reduce(total)
        return int(self._on_host(total)[0])

    def _known_score(self, steps: int) -> int:
        """That of the last validation up to then."""
        weights = self._target(steps - steps % VALIDATION_STEPS)
        return int((weights[:SAMPLES] % SCORE_MODULUS).sum())

    def check_state(self, steps: int, *, whole: bool = False) -> Iterator[str]:
        if self._counter.steps != steps:
            yield f"the state has {self._counter.steps} steps behind it, not {steps}"
        if self._counter.score != (known := self._known_score(steps)):
            yield f"the state after {steps} steps has the score {self._counter.score}, not {known}"
        yield from self._compare(f"weights after {steps} steps", self._weights, self._target(steps))
        if whole:
            yield from self._compare(
                "constants", self._constants, self._table[: self._constants_length]
            )

    def _target(self, steps: int, share: slice = slice(None)) -> Floats:
        shift = steps * 40503 % SHIFTS
        weight = _SAMPLE_WEIGHTS[shift : shift + SAMPLES][share].sum()
        return self._table[shift : shift + self._length] * np.float32(weight)

    def _on_host(self, array: Any) -> Floats:
        return array if isinstance(array, np.ndarray) else array.get()

    def _compare(self, what: str, array: Any, expected: Floats) -> Iterator[str]:
        found, expected = self._on_host(array).ravel(), expected.ravel()
        if found.size != expected.size:
            yield f"{what}: {found.size} elements, not {expected.size}"
        elif not np.array_equal(found, expected):
            wrong = np.flatnonzero(found != expected)
            first = f"[{wrong[0]}] is {found[wrong[0]]:.9g}, not {expected[wrong[0]]:.9g}"
            yield f"{what}: {wrong.size} of {found.size} elements are wrong; {first}"

    # One of these follows the all-reduce of each step.

    def _rows(self, comm: Communicator, index: int) -> Floats:
        """One for each rank."""
        length = ROW_LENGTHS[index % len(ROW_LENGTHS)]
        shifts = ((index * 31 + rank * 977) % SHIFTS for rank in range(comm.size))
        return np.stack([self._table[shift : shift + length] for shift in shifts])

    def _copy(self, array: Floats) -> Any:
        return self._xp.asarray(array.copy())

    def _all_gather(self, comm: Communicator, index: int) -> Outcome:
        rows = self._rows(comm, index)
        return comm.all_gather(self._copy(rows[comm.rank])), rows

    def _broadcast(self, comm: Communicator, index: int) -> Outcome:
        rows, root = self._rows(comm, index), index // 2 % comm.size
        return comm.broadcast(self._copy(rows[comm.rank]), root=root), rows[root]

    def _reduce_scatter(self, comm: Communicator, index: int) -> Outcome:
        rows, size = self._rows(comm, index), comm.size
        result = comm.reduce_scatter(self._copy(rows + np.float32(comm.rank)))
        return result, rows[comm.rank] * np.float32(size) + np.float32(size * (size - 1) // 2)

    def _all_to_all(self, comm: Communicator, index: int) -> Outcome:
        rows, marks = self._rows(comm, index), np.arange(comm.size, dtype=np.float32) * 1024
        result = comm.all_to_all(self._copy(rows + marks[comm.rank]))
        return result, rows[comm.rank] + marks[:, None].astype(np.float32)

    def _pass_around(self, comm: Communicator, index: int) -> Outcome:
        rows, rank, size = self._rows(comm, index), comm.rank, comm.size
        sent, received = self._copy(rows[rank]), self._copy(rows[rank])
        if size > 1:  # The end of the step waits for both.
            with comm.batch():
                comm.send(sent, (rank + 1) % size, blocking=False)
                comm.recv(received, (rank - 1) % size, blocking=False)
        return received, rows[rank - 1]

    def _reduce_in_halves(self, comm: Communicator, index: int) -> Outcome:
        rows, half = self._rows(comm, index), comm.split(comm.rank % 2, comm.rank)
        assert half is not None
        return half.all_reduce(self._copy(rows[comm.rank])), rows[comm.rank % 2 :: 2].sum(axis=0)

    def _reduce_unawaited(self, comm: Communicator, index: int) -> Outcome:
        rows = self._rows(comm, index)
        result = self._copy(rows[comm.rank])
        comm.all_reduce(self._copy(rows[comm.rank]), out=result, blocking=False)
        return result, rows.sum(axis=0)
