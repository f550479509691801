"""Has a fault strike a worker from within: at a phase, or at a line of its loop's body."""

import pkgutil
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from elastic_comm.tools.chaos.body import Line
from elastic_comm.tools.chaos.phases import Point, When

WATCH_SECONDS = 0.0002

# Counters that have all risen once a call is under way.
Progress = Callable[[], tuple[float, ...]]


class Trap:
    """Fires once at most, on whichever thread reaches the phase."""

    def __init__(self, point: Point, strike: Callable[[], None], progress: Progress) -> None:
        self._progress = progress
        self._lock = threading.RLock()
        self._unwrap: Callable[[], None] | None = None
        if point.after is not None:
            self._wrap(point.after, lambda: self._wrap(point, strike))
        else:
            self._wrap(point, strike)

    def disarm(self) -> None:
        with self._lock:
            if self._unwrap is not None:
                self._unwrap()
            self._unwrap = None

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


class LineTrap:
    """Fires once at most, when the thread that made it is about to run the line."""

    def __init__(
        self, line: Line, strike: Callable[[], None], may_fire: Callable[[], bool]
    ) -> None:
        self._code, self._number = line.code, line.number
        self._strike, self._may_fire = strike, may_fire
        sys.settrace(self._trace)

    def disarm(self) -> None:
        sys.settrace(None)

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        if frame.f_code is not self._code:
            return None
        if event == "line" and frame.f_lineno == self._number:
            if self._may_fire():
                self.disarm()
                self._strike()
            # A `with` line comes again before `__exit__`, where no error of a script can arise.
            frame.f_trace_lines = False
        return self._trace


def owner_of(point: Point) -> tuple[object, str]:
    """The module or class that has the function, and its name there."""
    module, _, path = point.function.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"elastic_comm.{module}:{owner}"), name
