"""The one method by which every library is timed."""

import statistics
import time
from collections.abc import Callable
from itertools import repeat

BATCHES = 5
CALLS_MAX = 100_000  # In a batch.


def seconds_per_call(
    call: Callable[[], object],
    slowest: Callable[[float], float],
    *,
    seconds: float,
    calls: int | None = None,
    finish: Callable[[], object] = lambda: None,
) -> float:
    """The median, over some batches of calls back to back, of the slowest rank's mean.

    Every rank calls this. `slowest` returns the maximum over all ranks, and so is also the barrier
    between batches. `finish` waits for calls that were only queued. Unless `calls` fixes the length
    of a batch, the batches take about `seconds` together, and slow calls get fewer batches.
    """

    def batch(count: int) -> float:
        start = time.perf_counter()
        for _ in repeat(None, count):
            call()
        finish()
        return slowest(time.perf_counter() - start) / count

    slowest(0.0)
    if calls is not None:
        return statistics.median(batch(calls) for _ in range(BATCHES))
    count, share = 1, seconds / BATCHES
    while (mean := batch(count)) * count < share / 4 and count < CALLS_MAX:
        count *= 4
    if mean > seconds and count == 1:
        return statistics.median([mean, batch(1), batch(1)])
    count = min(max(round(share / mean), 1), CALLS_MAX)
    return statistics.median(batch(count) for _ in range(BATCHES))
