"""Simulated time, and processes whose event loops and threads take turns in a seeded order.

A thread is a greenlet. It loses its turn where it blocks, and sometimes before it takes a lock.
"""

import asyncio
import contextlib
import heapq
import itertools
import math
import random
from collections import deque

import greenlet

RUNNING, HOLDS_GIL, FROZEN, DEAD = range(4)
# An event is held back while its process is in this state or a worse one.
PYTHON, NATIVE = HOLDS_GIL, FROZEN
EVENTS_MAX = 400_000
START = 1000.0


class Halt(BaseException):
    """Unwinds the threads that are left when a simulation is over."""


class Event:
    __slots__ = ("args", "callback", "level", "process")

    def __init__(self, process, level, callback, args):
        self.process, self.level, self.callback, self.args = process, level, callback, args

    def cancel(self):
        self.callback = None


class Scheduler:
    current = None  # The stand-ins for `time` and `threading` find it here.

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = START
        self.events = 0
        self.over = False
        self.process = self.thread = None  # Whose turn it is.
        self.processes = []
        self.ready = deque()
        self.preemption = 0.0  # The chance that a thread loses its turn at a lock.
        self._timers = []
        self._order = itertools.count()

    def at(self, when, event):
        heapq.heappush(self._timers, (when, next(self._order), event))
        return event

    def run(self):
        """Until somebody sets `over`."""
        ready, timers = self.ready, self._timers
        while not self.over:
            if ready:
                event = ready.popleft()
            else:
                when, _, event = heapq.heappop(timers)
                self.now = max(self.now, when)
            if event.callback is None:
                continue
            process = event.process
            if process.state >= event.level:
                process.held.append(event)
                continue
            self._dispatch(event)
            if process.after_event is not None:
                process.after_event()
            self.events += 1
            assert self.events < EVENTS_MAX, "somebody spins"

    def _dispatch(self, event):
        if event.process is not self.process:
            self.process = event.process
            asyncio._set_running_loop(event.process)
        event.callback(*event.args)

    def wind_up(self):
        """Ends all threads and tasks now, or the garbage collector would in a later simulation."""
        self.over, self.preemption = True, 0.0
        for process in self.processes:
            self.ready.extend(event for event in process.held if event.level == PYTHON)
            for thread in process.threads:
                self._dispatch(Event(process, PYTHON, thread.halt, ()))
        while tasks := [t for each in self.processes for t in each.tasks if not t.done()]:
            for task in tasks:
                task.cancel()
            while self.ready:
                if (event := self.ready.popleft()).callback is not None:
                    self._dispatch(event)
        asyncio._set_running_loop(None)


class Process(asyncio.AbstractEventLoop):
    """It is its own event loop."""

    def __init__(self, scheduler, name):
        self.scheduler, self.name = scheduler, name
        self.state = RUNNING
        self.vanished = False  # Its host is gone too, so nothing says that it is dead.
        self.held, self.tasks, self.threads = [], [], []
        self.after_event = None
        scheduler.processes.append(self)

    def __str__(self):
        return self.name

    def resume(self):
        if self.state != DEAD:
            self.state = RUNNING
            self.scheduler.ready.extend(self.held)
            self.held = []

    def natively(self, delay, callback, *args):
        """For what needs no GIL."""
        return self.scheduler.at(self.scheduler.now + delay, Event(self, NATIVE, callback, args))

    def crashes(self):
        errors = (task.exception() for task in self.tasks if task.done() and not task.cancelled())
        return [error for error in errors if not isinstance(error, OSError | None)]

    def time(self):
        return self.scheduler.now

    def call_soon(self, callback, *args, context=None):
        event = Event(self, PYTHON, callback, args)
        self.scheduler.ready.append(event)
        return event

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *args, context=None):
        return self.scheduler.at(when, Event(self, PYTHON, callback, args))

    def call_later(self, delay, callback, *args, context=None):
        return self.scheduler.at(self.scheduler.now + delay, Event(self, PYTHON, callback, args))

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **_):
        self.tasks.append(asyncio.Task(coro, loop=self))
        return self.tasks[-1]

    def add_reader(self, source, callback):
        source.reader = callback

    def remove_reader(self, source):
        source.reader = None

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def call_exception_handler(self, context):
        pass  # Only finalisers call it, at no fixed time: see `crashes`.


class Thread:
    def __init__(self, process, target):
        self._process, self._scheduler = process, process.scheduler
        self._greenlet = greenlet.greenlet(target)
        self._alarm = process.call_soon(self._take_turn)
        self._wakeable = False
        process.threads.append(self)

    def _take_turn(self):
        self._scheduler.thread, self._wakeable = self, False
        try:
            self._greenlet.switch()
        finally:
            self._scheduler.thread = None

    def block(self, seconds, wakeable=True):
        if self._scheduler.over:
            raise Halt
        self._alarm = self._process.call_later(seconds, self._take_turn)
        self._wakeable = wakeable
        self._greenlet.parent.switch()
        if self._scheduler.over:
            raise Halt

    def wake(self):
        if self._wakeable:
            self._wakeable = False
            self._alarm.cancel()
            delay = 1e-4 * self._scheduler.random.random()
            self._alarm = self._process.call_later(delay, self._take_turn)

    def halt(self):
        self._alarm.cancel()
        if self._greenlet:  # Started, and not ended.
            self._take_turn()


class Time:
    """In place of the module."""

    @staticmethod
    def monotonic():
        return Scheduler.current.now

    perf_counter = thread_time = monotonic

    @staticmethod
    def monotonic_ns():
        return int(Scheduler.current.now * 1e9)

    @staticmethod
    def time():
        return 1e9 + Scheduler.current.now

    @staticmethod
    def sleep(seconds):
        Scheduler.current.thread.block(seconds, wakeable=False)


class Condition:
    """Whoever holds it keeps the turn, so it never has to be waited for."""

    def __init__(self, lock=None):
        self._depth = self._notified = 0
        self._waiters = []

    def acquire(self):
        scheduler = Scheduler.current
        if (
            scheduler.thread
            and not self._depth
            and scheduler.random.random() < scheduler.preemption
        ):
            with contextlib.suppress(Halt):  # This may be a finaliser, and the next wait will do.
                Time.sleep(scheduler.random.expovariate(200))
        self._depth += 1

    def release(self, *_):
        self._depth -= 1

    __enter__, __exit__ = acquire, release

    def wait(self, timeout=None):
        thread, depth = Scheduler.current.thread, self._depth
        self._depth = 0
        self._waiters.append(thread)
        notified = self._notified
        try:
            thread.block(math.inf if timeout is None else max(timeout, 1e-6))
        finally:
            self._waiters.remove(thread)
            self._depth = depth
        return self._notified > notified

    def wait_for(self, predicate, timeout=math.inf):
        deadline = Time.monotonic() + timeout
        while not predicate() and (left := deadline - Time.monotonic()) > 0:
            self.wait(left)
        return predicate()

    def notify_all(self):
        self._notified += 1
        for thread in self._waiters:
            thread.wake()


class Flag:
    """In place of `threading.Event`."""

    def __init__(self):
        self._changed, self._set = Condition(), False

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        self._changed.notify_all()

    def wait(self, timeout=None):
        return self._changed.wait_for(self.is_set, math.inf if timeout is None else timeout)
