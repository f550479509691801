"""Fits a linear model on workers that may come and go.

    elastic-comm run -n 4 examples/train_numpy.py

Kill a worker while it runs. The others go on, and its replacement gets the weights from them.
"""

import argparse
import os

import numpy as np

import elastic_comm as ec

FEATURES = 512
BATCH_SIZE = 256
LEARNING_RATE = 0.01
TRUE_WEIGHTS = np.linspace(-1, 1, FEATURES)

parser = argparse.ArgumentParser(description="Fits a linear model.")
parser.add_argument("--steps", type=int, default=5000)
parser.add_argument("--output", help="a .npy file for the weights")
options = parser.parse_args()


def batch(index):
    """A step's data depends on its index alone, so any worker can do any part of it."""
    x = np.random.default_rng(index).standard_normal((BATCH_SIZE, FEATURES))
    return x, x @ TRUE_WEIGHTS


weights = np.zeros(FEATURES)

with ec.init() as comm:
    print(f"pid {os.getpid()}")
    for step in comm.steps(options.steps, state={"weights": weights}):
        with step:  # If a worker is lost in here, the step comes again.
            x, y = batch(step.index)
            mine = step.share(BATCH_SIZE)
            gradient = x[mine].T @ (x[mine] @ weights - y[mine])
            comm.all_reduce(gradient)
        if step.committed:  # Only now may the state change.
            weights -= LEARNING_RATE * gradient / BATCH_SIZE
            if comm.rank == 0 and step.index % 250 == 0:
                loss = np.mean((x @ weights - y) ** 2)
                print(f"step {step.index}: loss {loss:.3g} on {comm.size} workers")

    if comm.rank == 0 and options.output:
        np.save(options.output, weights)
