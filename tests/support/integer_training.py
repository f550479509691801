"""A training loop in integers, whose end state shows any lost, repeated or reordered sample."""

import time
from dataclasses import dataclass, field

import numpy as np

from support.workers import die, freeze, hear, heard, tell

BATCH = 13
MODULUS = 1_000_003
LONG = 1_000_000  # Of steps: the test ends the loop.


def gradient(weights, index, samples):
    total = np.zeros_like(weights)
    for sample in samples:
        total += (
            weights * (sample + 2) + np.arange(weights.size) + index * BATCH + sample
        ) % MODULUS
    return total


def apply(weights, summed):
    weights[:] = (weights * 3 + summed) % MODULUS


def serial(steps, width):
    weights = np.zeros(width, np.int64)
    for index in range(steps):
        apply(weights, gradient(weights, index, range(BATCH)))
    return weights


@dataclass
class Outcome:
    weights: np.ndarray
    steps: int = 0
    rank: int = -1
    size: int = 0
    generation: int = 0
    discarded: int = 0
    applied: list = field(default_factory=list)
    changes: list = field(default_factory=list)


def train(comm, steps=LONG, faults=None, width=1000, pause=0.003):
    """`faults` maps (generation, step, "before" | "after" | "applied") to a function of `comm`.

    The test can say "stop", "leave", or ("reach", size): tell me once a step commits at that size.
    """
    faults, outcome = dict(faults or {}), Outcome(np.zeros(width, np.int64))
    comm.on_change(outcome.changes.append)
    stopping, awaited = False, None

    def fault(index, phase):
        faults.pop((comm.generation, index, phase), lambda comm: None)(comm)

    for step in comm.steps(steps, state={"weights": outcome.weights}):
        if heard():
            order = hear()
            stopping |= order == "stop"
            awaited = order[1] if isinstance(order, tuple) else awaited
            if order == "leave":
                comm.leave()
        with step:
            summed = gradient(outcome.weights, step.index, range(BATCH)[step.share(BATCH)])
            time.sleep(pause)
            fault(step.index, "before")
            comm.all_reduce(summed)
            fault(step.index, "after")
            if stopping:
                step.stop()
        if not step.committed:
            outcome.discarded += 1
            continue
        apply(outcome.weights, summed)
        outcome.applied.append(step.index)
        outcome.steps, outcome.generation = step.index + 1, comm.generation
        outcome.rank, outcome.size = comm.rank, comm.size
        fault(step.index, "applied")
        if awaited == comm.size:
            awaited = None
            tell(step.index)
    return outcome


def dies(comm):
    die()


def freezes(comm):
    freeze()


def reach(worker, size):
    """Waits until that worker commits a step in a group of `size`, and returns the step."""
    worker.tell(("reach", size))
    return worker.hear()


def finish(workers, *, stop=True):
    """Ends the loop, and checks that every worker has exactly the state of a serial run."""
    if stop:
        workers[0].tell("stop")
    outcomes = [worker.result() for worker in workers]
    expected = serial(outcomes[0].steps, outcomes[0].weights.size)
    assert expected.any()
    for outcome in outcomes:
        assert outcome.steps == outcomes[0].steps
        np.testing.assert_array_equal(outcome.weights, expected)
    return outcomes
