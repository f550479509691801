"""Handles for calls that have not finished yet."""

import asyncio
import concurrent.futures
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import Any, Protocol

from elastic_comm.backend.executor import SIGNAL_CHECK_SECONDS
from elastic_comm.backend.group import Group
from elastic_comm.config import check_timeout
from elastic_comm.errors import Timeout

_POLL_SECONDS_MIN, _POLL_SECONDS_MAX = 1e-4, 0.005


class Work(ABC):
    """A call in flight. Its arrays belong to it until it is done."""

    @abstractmethod
    def done(self) -> bool:
        """Whether it has ended, well or badly. Never blocks."""

    def wait(self, timeout: float | None = None) -> Any:
        """Returns the call's result, or raises its error.

        After `timeout` seconds it raises `Timeout`, and the call goes on.
        """
        if timeout is None:
            while not self._wait(SIGNAL_CHECK_SECONDS):
                pass
            return self._result()
        deadline = time.monotonic() + check_timeout(timeout, allow_zero=True)
        while not self._wait(max(min(SIGNAL_CHECK_SECONDS, deadline - time.monotonic()), 0)):
            if time.monotonic() >= deadline:
                raise Timeout(f"{self} has not finished after {timeout} s; it goes on")
        return self._result()

    def __await__(self) -> Generator[Any, None, Any]:
        """As `wait`. Cancelling the task that awaits does not cancel the call."""
        yield from self._ended().__await__()
        return self._result()

    @abstractmethod
    def _wait(self, seconds: float) -> bool: ...

    @abstractmethod
    async def _ended(self) -> None: ...

    @abstractmethod
    def _result(self) -> Any: ...


class Readiness(Work):
    """The end of `init`."""

    def __init__(self, job: str) -> None:
        self._job = job
        self.future: concurrent.futures.Future[BaseException | None] = concurrent.futures.Future()
        self.future.set_running_or_notify_cancel()

    def __str__(self) -> str:
        return f"job {self._job!r}, init"

    def done(self) -> bool:
        return self.future.done()

    def _wait(self, seconds: float) -> bool:
        return self.future.done() or bool(concurrent.futures.wait([self.future], seconds).done)

    async def _ended(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self.future))

    def _result(self) -> None:
        if error := self.future.result():
            raise error


class Operation(Protocol):
    @property
    def failed(self) -> bool: ...
    def done(self) -> bool: ...
    def wait(self, seconds: float, /) -> bool: ...


class CallWork(Work):
    """A collective, send or recv. It has no operation while a batch holds it back."""

    is_off_stream = False  # Its backend does not order it on the stream that it was started from.
    operation: Operation | None = None
    arrays: object = None  # Kept alive for as long as the operation may touch them.
    deliver: Callable[[], None] | None = None  # Copies a staged result to its place.
    put_back: Callable[[], None] | None = None  # And from there into a negative view.
    watch: Callable[[], concurrent.futures.Future[None]] | None = None
    on_done: "Callable[[CallWork], None] | None" = None

    def __init__(self, group: Group, description: object, result: Any) -> None:
        self.group, self.description, self.result = group, description, result
        self._lock = threading.RLock()

    def __str__(self) -> str:
        return self.group.generation.context(self.description)

    def _started(self) -> Operation:
        if self.operation is None:
            raise RuntimeError(f"{self} has not started: its batch is still open, or raised")
        return self.operation

    def run_ahead(self) -> bool:
        """Whether a kernel meets any failure of this call before the stream has passed it.

        If so, the call lets go of its arrays, which the caller must keep valid in stream order.
        Only such an operation has a method of this name.
        """
        run_ahead = getattr(self.operation, "run_ahead", None)
        if run_ahead is None or not run_ahead():
            return False
        self.result = None
        return True

    def done(self) -> bool:
        if self.operation is None or not self.operation.done():
            return False
        with self._lock:
            deliver, self.deliver = self.deliver, None
            if deliver is not None and not self.operation.failed:
                deliver()
            if self.put_back is not None and not self.operation.failed:
                self.put_back()
            self.put_back = None
            self.arrays = None
        if self.on_done is not None:
            self.on_done(self)
        return True

    def _wait(self, seconds: float) -> bool:
        return self._started().wait(seconds) and self.done()

    async def _ended(self) -> None:
        if not self._started().done() and self.watch is not None:
            await asyncio.wrap_future(self.watch())
        pause = _POLL_SECONDS_MIN
        while not self.done():
            await asyncio.sleep(pause)
            pause = min(2 * pause, _POLL_SECONDS_MAX)

    def _result(self) -> Any:
        if self._started().failed:
            raise self.group.error(self.description)
        return self.result
