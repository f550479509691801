"""The layer below `steps`: a recovery loop of one's own, from `agree`, `shrink` and `grow`.

    elastic-comm run -n 3 examples/shrink_and_grow.py

The workers add up the numbers below a million, a block at a time. Kill one while it runs: the total
still comes out as 499999500000.
"""

import os
import time

import numpy as np

import elastic_comm as ec

BLOCKS = 200
BLOCK_SIZE = 5000
GROW_EVERY_BLOCKS = 20


def add_next_block(comm, state):
    """Adds one block on all members, or on none. Returns whether it did."""
    start = state[0] * BLOCK_SIZE
    partial = np.arange(start, start + BLOCK_SIZE)[comm.rank :: comm.size].sum(keepdims=True)
    time.sleep(0.02)  # Stands for real work.
    try:
        comm.all_reduce(partial)
        succeeded = True
    except ec.CommError:
        succeeded = False
    # A collective can succeed on one rank and fail on another. `agree` has one answer for all.
    if not comm.agree(succeeded):
        return False
    state += (1, partial[0])
    return True


def share_state(comm, state):
    """Joiners come last, so rank 0 has been here longest."""
    while True:
        try:
            received = comm.broadcast(state, root=0, out=np.empty_like(state))
        except ec.CommError:
            received = None
        if comm.agree(received is not None):
            state[:] = received
            return
        comm.shrink()


with ec.init() as comm:
    print(f"pid {os.getpid()}")
    comm.on_change(lambda change: print(f"now rank {change.rank} of {change.size}"))
    state = np.zeros(2, np.int64)  # Blocks done, and their total.
    if comm.joined_late:
        comm.grow()
        share_state(comm, state)
    while state[0] < BLOCKS:
        if not add_next_block(comm, state):
            comm.shrink()
        elif state[0] % GROW_EVERY_BLOCKS == 0:
            comm.grow()
            share_state(comm, state)
    print(f"total {state[1]}")
