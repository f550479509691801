"""Has a worker signal itself at a phase."""

import pkgutil
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from elastic_comm.chaos.line import tell
from elastic_comm.chaos.phases import FAULT_NOTICED, Cause, Phase, Point, When

WATCH_SECONDS = 0.0002

# Counters that have all risen once a call is under way.
Progress = Callable[[], tuple[float, ...]]


class Trap:
    """Fires once at most, on whichever thread reaches the phase."""

    def __init__(self, phase: Phase, number: int, progress: Progress) -> None:
        self._phase, self._number, self._progress = phase, number, progress
        self._lock = threading.RLock()
        self._unwrap: Callable[[], None] | None = None
        if phase.cause is Cause.LOSS and phase.point is not FAULT_NOTICED:
            self._wrap(FAULT_NOTICED, lambda: self._wrap(phase.point, self._fire))
        else:
            self._wrap(phase.point, self._fire)

    def disarm(self) -> None:
        with self._lock:
            if self._unwrap is not None:
                self._unwrap()
            self._unwrap = None

    def _fire(self) -> None:
        tell("fired", phase=self._phase.name)
        signal.raise_signal(self._number)  # At this thread, so that it takes no further step.

    def _wrap(self, point: Point, action: Callable[[], None]) -> None:
        owner, name = owner_of(point)
        original = getattr(owner, name)

        def reach(*call: Any) -> None:
            with self._lock:
                if self._unwrap is unwrap and point.condition(*call):
                    self.disarm()
                    action()

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            ended = threading.Event()
            if point.when is When.BEFORE:
                reach(*arguments)
            elif point.when is When.INSIDE:
                watch = (self._progress(), ended, lambda: reach(*arguments))
                threading.Thread(target=self._watch, args=watch, daemon=True).start()
            try:
                result = original(*arguments, **keywords)
            finally:
                ended.set()
            if point.when is When.AFTER:
                reach(*arguments, result)
            return result

        def unwrap() -> None:
            setattr(owner, name, original)

        self._unwrap = unwrap
        setattr(owner, name, wrapper)

    def _watch(
        self, before: tuple[float, ...], ended: threading.Event, reach: Callable[[], None]
    ) -> None:
        under_way = False
        while not ended.is_set():
            # Only at the second look, since a call that has just ended has made progress too.
            if under_way:
                return reach()
            under_way = all(now > then for now, then in zip(self._progress(), before, strict=True))
            time.sleep(WATCH_SECONDS)


def owner_of(point: Point) -> tuple[object, str]:
    """The module or class that has the function, and its name there."""
    module, _, path = point.function.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"elastic_comm.{module}:{owner}"), name
