"""What the thread of a training loop does while that stands still, for the detection of hangs.

The control thread looks at it a few times a second, so a step does nothing for this.
"""

import asyncio
import contextlib
import dataclasses
import dis
import itertools
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Protocol

from elastic_comm.core import call_record
from elastic_comm.membership.control_thread import control_loop
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.telemetry.meter import StepMeter
from elastic_comm.telemetry.source import Source
from elastic_comm.telemetry.traces import is_the_users
from elastic_comm.util.process_usage import (
    Stillness,
    Usage,
    UsageProbe,
    any_on_disk,
    waits_on_futex,
)

LOOK_SECONDS = 0.25
PAUSE_SECONDS_MIN = 1.0
# Reading /proc competes for the GIL, so a member's usual steps are left alone.
MEMBER_PROBED_AFTER_SECONDS = 5.0
PROBE_INTERVAL_MIN, PROBE_INTERVAL_MAX, PROBE_SHARE_OF_PAUSE = 0.5, 3.0, 0.1
STACKS_OF_A_SPIN_MAX = 16  # A compiler shows a new stack at almost every look.

_Activity = pb.Activity


class LoopStatus(Protocol):
    step_open: bool
    in_retry: bool


@dataclasses.dataclass
class _Pause:
    """A time in which the loop has neither made a call nor entered or ended a step."""

    number: int
    place: "pb.Activity.Place"
    began: float
    probe: UsageProbe
    probe_at: float
    stillness: Stillness | None = None
    stacks: set[int] = dataclasses.field(default_factory=set)
    locked_since: float = math.inf
    locked_seconds: float = 0.0
    longest_still: float = 0.0
    has_worked: bool = False


class ActivityMonitor:
    """It runs on the control thread, but for `follow`, `waiting` and `report`."""

    def __init__(self, source: Source, meter: StepMeter) -> None:
        self._source, self._meter, self._loop = source, meter, control_loop()
        self._timer: asyncio.TimerHandle | None = None
        self.holds_only_copy = False  # Of its shard, where the state is sharded.
        self._waits = 0
        self._thread: threading.Thread | None = None
        self._loop_state: LoopStatus | None = None
        self._commits_before_loop = self._commits_before_joining = 0
        self._numbers = itertools.count(1)
        self._marks: object = None
        self._pause: _Pause | None = None
        self._probing = False
        self._longest_pause = self._first_pause = 0.0
        self._activity = _Activity()

    def follow(self, loop_state: LoopStatus) -> None:
        """A loop begins."""
        self._commits_before_loop = self._commits
        self._loop_state, self._thread = loop_state, threading.current_thread()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Around a user's thread's wait for the controller, with the worker's lock held."""
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1

    def start_probation(self) -> None:
        self._commits_before_joining = self._commits
        self._longest_pause = self._first_pause = 0.0  # One of them may be why it was removed.

    def close(self) -> None:
        self._thread = self._loop_state = None
        if self._timer is not None:
            self._timer.cancel()

    @property
    def _commits(self) -> int:
        return self._meter.commits

    @property
    def _is_joining(self) -> bool:
        lifecycle = self._source.lifecycle
        has_committed = self._commits != self._commits_before_joining
        # Before its admission too, since a held GIL may keep it from reporting afterwards.
        is_new = not lifecycle.generation or (lifecycle.on_probation and not has_committed)
        return is_new and lifecycle.in_steps

    def report(self) -> pb.Activity | None:
        """None for a program that has not begun a loop."""
        if self._thread is None:
            return None
        activity = _Activity(joining=self._is_joining, only_copy=self.holds_only_copy)
        activity.MergeFrom(self._activity)
        return activity

    def start(self) -> None:
        self._timer = self._loop.call_later(LOOK_SECONDS, self._tick)

    def _tick(self) -> None:
        self.start()
        if self._look() and not self._source.session.is_in_large_job:
            self._source.session.send()

    def _look(self) -> bool:
        """Returns whether the controller should hear of it now."""
        thread, generation, now = self._thread, self._source.generation, time.monotonic()
        if thread is None or generation is None:
            self._marks, self._pause, self._activity = None, None, _Activity()
            return False
        recorder = self._source.engine.recorder
        place, waiting_since = self._place(generation.number)
        calls = sum(total[0] for total in recorder.collectives().values())
        marks = place, calls, self._commits
        if marks != self._marks or self._pause is None:
            self._learn(now)
            self._marks, self._pause = marks, self._begin_pause(place, thread, waiting_since or now)
        pause = self._pause
        if place != _Activity.WAITING and now - pause.began >= PAUSE_SECONDS_MIN:
            self._examine(pause, thread, now)
        before, self._activity = self._activity, self._describe(pause, now)
        return before.place != self._activity.place

    def _place(self, generation: int) -> tuple["pb.Activity.Place", float | None]:
        """With the start of the call in which it waits, if it does."""
        assert self._loop_state is not None
        if self._source.lifecycle.in_steps or self._loop_state.in_retry:
            if data := self._source.engine.recorder.oldest_pending(generation):
                return _Activity.WAITING, call_record.decode(data)[0].began * 1e-9
            if self._waits:
                return _Activity.WAITING, None
        if not self._loop_state.step_open:
            return _Activity.OUTSIDE_STEP, None
        is_first = self._commits == self._commits_before_loop or self._is_joining
        return _Activity.IN_FIRST_STEP if is_first else _Activity.IN_STEP, None

    def _begin_pause(
        self, place: "pb.Activity.Place", thread: threading.Thread, began: float
    ) -> _Pause:
        is_new = place == _Activity.IN_FIRST_STEP or self._is_joining
        probe_at = began + (PAUSE_SECONDS_MIN if is_new else MEMBER_PROBED_AFTER_SECONDS)
        probe = UsageProbe(os.getpid(), thread.native_id)
        return _Pause(next(self._numbers), place, began, probe, probe_at)

    def _learn(self, now: float) -> None:
        """A pause has ended by itself, so one like it is no hang."""
        pause = self._pause
        if (
            pause is None
            or now - pause.began < PAUSE_SECONDS_MIN
            or self._source.lifecycle.exit_reason
        ):
            return
        still = pause.longest_still if pause.has_worked else now - pause.began
        if pause.place == _Activity.IN_FIRST_STEP:
            self._first_pause = max(self._first_pause, still)
        elif pause.place == _Activity.IN_STEP:
            self._longest_pause = max(self._longest_pause, still)
        elif pause.place == _Activity.OUTSIDE_STEP:
            self._longest_pause = max(self._longest_pause, pause.locked_seconds)

    def _describe(self, pause: _Pause, now: float) -> pb.Activity:
        """In whole seconds, so that most members' reports stay alike."""
        # Until a second step has committed, the first is all that is known of the steps.
        is_early = self._commits <= self._commits_before_loop + 1
        activity = _Activity(
            longest_pause=round(max(self._longest_pause, self._first_pause * is_early)),
            first_pause=round(self._first_pause),
        )
        if now - pause.began < PAUSE_SECONDS_MIN:
            return activity
        activity.place = pause.place
        if pause.place != _Activity.WAITING:
            activity.pause, activity.locked_seconds = pause.number, pause.locked_seconds
        if (stillness := pause.stillness) is not None:
            activity.idle_seconds = stillness.idle_seconds
            activity.blocked_seconds = stillness.blocked_seconds
            activity.spinning_seconds = stillness.spinning_seconds
        return activity

    def _examine(self, pause: _Pause, thread: threading.Thread, now: float) -> None:
        frame = sys._current_frames().get(thread.ident or 0)
        if frame is None:
            return
        stack = tuple((id(each.f_code), line) for each, line in traceback.walk_stack(frame))
        if hash(stack) not in pause.stacks:
            pause.stacks.add(hash(stack))
            pause.locked_since = math.inf
        if len(pause.stacks) > STACKS_OF_A_SPIN_MAX:
            pause.stacks, pause.stillness, pause.has_worked = set(), None, True
        if now >= pause.probe_at and not self._probing:
            # Each read lets go of the GIL, and a busy thread then keeps it for 5 ms.
            arguments = pause, thread, _takes_a_lock(frame)
            reader = threading.Thread(
                target=self._read, args=arguments, name="ec-usage", daemon=True
            )
            try:
                reader.start()
            except RuntimeError:  # No more threads can be had, so nothing is known.
                return
            self._probing = True

    def _read(self, pause: _Pause, thread: threading.Thread, takes_a_lock: bool) -> None:
        """On a thread of its own."""
        usage, locked = None, False
        try:
            threads = {each: each.native_id or 0 for each in threading.enumerate()}
            users = [number for each, number in threads.items() if is_the_users(each)]
            if (usage := pause.probe.read()) and any_on_disk(threads.values()):
                usage = usage._replace(on_disk=True)
            # Another thread that sleeps, or waits for a server or a child, may yet release it.
            locked = takes_a_lock and all(
                waits_on_futex(each, for_ever=each == thread.native_id) for each in users
            )
        finally:
            self._loop.call_soon_threadsafe(self._note_usage, pause, usage, locked)

    def _note_usage(self, pause: _Pause, usage: Usage | None, locked: bool) -> None:
        now, self._probing = time.monotonic(), False
        interval = PROBE_SHARE_OF_PAUSE * (now - pause.began)
        pause.probe_at = now + min(max(interval, PROBE_INTERVAL_MIN), PROBE_INTERVAL_MAX)
        pause.locked_since = min(pause.locked_since, now) if locked else math.inf
        pause.locked_seconds = 0.0
        if usage is None or pause.stillness is None:
            pause.stillness = usage and Stillness(usage)
            return
        pause.stillness.add(usage)
        still = max(pause.stillness.spinning_seconds, pause.stillness.blocked_seconds)
        pause.longest_still = max(pause.longest_still, still)
        pause.has_worked |= not still
        pause.locked_seconds = max(min(now - pause.locked_since, pause.stillness.idle_seconds), 0)


def _takes_a_lock(frame: FrameType) -> bool:
    """One of Python's. A native library that waits for its GPU may look the same to the kernel."""
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return instruction == "BEFORE_WITH" or "acquire" in frame.f_code.co_names
