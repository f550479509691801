"""What the members of a job of replicas tell each other before each step."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]


class Column(IntEnum):
    """The first four make a `ShardStatus`."""

    POSITION = 0
    READY = 1
    CURRENT = 2
    REPLICA = 3
    COMPARES = 4  # It asks for a comparison.
    CHECKSUM = 5  # Of its last slice.
    SAVE_STATUS = 6  # For a checkpoint.
    EVALUATES = 7
    WANTS_VOTE = 8  # Even while no step can be made.
    RESTARTED = 9
    LEAVES = 10
    STOP_AT = 11
    FURTHEST = 12  # The most steps that the job has had behind it.
    UNTRIED = 13  # Its shard has been filled, and has made no step since.
    SEALED = 14  # This and the next are its `ShardSnapshots.status`.
    BACKUPS = 15


def ranks_with(rows: Rows, column: Column) -> list[int]:
    return list(np.flatnonzero(rows[:, column]).tolist())
