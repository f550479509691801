"""Spaces snapshots so that they take a fixed share of the training time."""

import contextlib
import gc
import statistics
import time
from collections import deque
from collections.abc import Iterator

TIME_SHARE = 0.009  # Less than 1%, since a copy also leaves the step colder caches.
COSTS_KEPT = 5
INTERVALS_MIN = 2
# After a change of members, a newcomer that starts on the same GPU slows steps down for so long.
SETTLING_SECONDS = 10.0
# The checksum and the copy each read the state once, and take that bandwidth from the step.
GPU_BYTES_PER_SECOND = 1e12


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For a walk over a state, whose many short-lived objects would set the collector off.

    A full collection takes tenths of a second, and as a cost it would hold up snapshots for long.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Pacer:
    """It adds up what one snapshot costs, and from the last few plans the next.

    Work on this thread counts by its CPU time, or a copy that had to wait for a core would hold up
    the next for long.
    """

    def __init__(self) -> None:
        self.costs: deque[float] = deque(maxlen=COSTS_KEPT)
        self._intervals: deque[float] = deque(maxlen=COSTS_KEPT)  # Of steps without a snapshot.
        self._delays: deque[float] = deque(maxlen=COSTS_KEPT)  # Of steps with a GPU's copy.
        self._settled_at = 0.0
        self._due_at = self._spent = self._begun_at = self._voted_at = self._cpu_at = 0.0
        self._needs_intervals = False

    def note_new_members(self) -> None:
        self._settled_at = time.monotonic() + SETTLING_SECONDS

    def note_vote(self) -> bool:
        """Returns whether the next snapshot is due."""
        now = time.monotonic()
        if self._begun_at < self._voted_at:
            self._intervals.append(now - self._voted_at)
        self._voted_at = now
        lacks_intervals = self._needs_intervals and len(self._intervals) < INTERVALS_MIN
        return now >= self._due_at and not lacks_intervals

    def begin_attempt(self) -> None:
        self._cpu_at = time.thread_time()

    def charge_attempt(self) -> None:
        self._spent = time.thread_time() - self._cpu_at

    def postpone(self) -> None:
        """For an attempt that has come to no copy, and may fail the same way again."""
        self._due_at = time.monotonic() + self._spent / TIME_SHARE

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        began, self._begun_at = time.thread_time(), time.monotonic()
        yield
        self._spent += time.thread_time() - began

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._spent += time.monotonic() - began

    def charge_thread(self, seconds: float) -> None:
        """Its CPU time, since the step may have needed every core."""
        self._spent += seconds

    def charge_gpu_copy(self, nbytes: int) -> None:
        """A step that is longer than most may have waited for the GPU's copy unseen."""
        self._spent += nbytes / GPU_BYTES_PER_SECOND
        self._needs_intervals = True
        if len(self._intervals) >= INTERVALS_MIN and self._begun_at >= self._settled_at:
            # Nearly the longest, so that the steps' own spread does not count as a cost.
            now, usual = time.monotonic(), sorted(self._intervals)[-2]
            self._delays.append(min(now - self._voted_at - usual, now - self._begun_at))

    def plan_next(self) -> None:
        """One cost alone says little, since the first snapshot does much that no other will."""
        self.costs.append(self._spent)
        known = (each for each in (self.costs, self._delays) if len(each) > 1)
        cost = max(map(statistics.median_low, known), default=0.0)
        self._due_at = self._begun_at + cost / TIME_SHARE
