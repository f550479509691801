"""PyTorch's `Work` for an operation in flight: its future and its errors."""

import atexit
import inspect
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import elastic_comm.errors as errors
from elastic_comm.api.integration import close_at_exit
from elastic_comm.torch.backend.calls import Calls, Started

EXIT_SECONDS = 2.0


# Scripts written for other backends catch `RuntimeError` or `DistBackendError`.
class PeerLost(errors.PeerLost, dist.DistBackendError): ...  # type: ignore[misc]


class Timeout(errors.Timeout, dist.DistBackendError): ...  # type: ignore[misc]


class Revoked(errors.Revoked, dist.DistBackendError): ...  # type: ignore[misc]


class Evicted(errors.Evicted, dist.DistBackendError): ...  # type: ignore[misc]


class MismatchError(errors.MismatchError, dist.DistBackendError): ...  # type: ignore[misc]


class JobEnded(errors.JobEnded, dist.DistBackendError): ...  # type: ignore[misc]


_FOR_TORCH = {
    kind.__bases__[0]: kind
    for kind in (PeerLost, Timeout, Revoked, Evicted, MismatchError, JobEnded)
}
FAILURES: tuple[type[Exception], ...] = tuple(_FOR_TORCH)


def for_torch(error: Exception) -> Exception:
    return _FOR_TORCH[type(error)](*error.args) if type(error) in _FOR_TORCH else error


def seconds_of(timeout: timedelta | None) -> float | None:
    """PyTorch writes "no timeout" as 0 or as -1 ms."""
    return timeout.total_seconds() if timeout and timeout > timedelta() else None


class Finisher:
    """Ends the works of one lane in order, on a thread that lives while there are any."""

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()
        self._running = False
        self._callbacks_ended: threading.Event | None = None

    def mark_callbacks(self) -> None:
        """The jobs so far may run a script's callbacks."""
        if threading.current_thread() not in _finishing:
            self._callbacks_ended = ended = threading.Event()
            self.add(ended.set)

    def await_callbacks(self, seconds: float) -> bool:
        """Whether they have ended in time. A callback does not wait for itself."""
        ended = self._callbacks_ended
        return ended is None or threading.current_thread() in _finishing or ended.wait(seconds)

    def add(self, job: Callable[[], None]) -> None:
        if threading.current_thread() in _finishing:
            return job()  # A future's callback may wait for this one.
        with self._lock:
            self._jobs.append(job)
            if not self._running:
                self._running = True
                thread = threading.Thread(target=self._run, name="ec-futures", daemon=True)
                _finishing.add(thread)
                thread.start()

    def _run(self) -> None:
        while job := self._next():
            job()
        _finishing.discard(threading.current_thread())

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            self._running = bool(self._jobs)
            return self._jobs.popleft() if self._jobs else None


_finishing: set[threading.Thread] = set()


@atexit.register
def _end_finishers() -> None:
    """A thread that is inside PyTorch when the interpreter ends would abort the process."""
    try:
        close_at_exit()
    finally:
        deadline = time.monotonic() + EXIT_SECONDS
        for thread in _finishing.copy():
            thread.join(max(deadline - time.monotonic(), 0))


class Work(dist.Work):  # type: ignore[misc]
    """An operation on host tensors. A failure shows in `wait` and in the future, never earlier."""

    _calls: Started | None = None  # Until it has been finished.
    _error: Exception | None = None
    _future: Any = None

    def __init__(self, result: Sequence[Any], finisher: Finisher) -> None:
        super().__init__()
        self._result, self._finisher = list(result), finisher
        self._lock = threading.Lock()

    def start(self, make_calls: Callable[[], Calls], *, is_async: bool) -> None:
        try:
            self._calls = calls = make_calls()
        except FAILURES as error:
            self._error = for_torch(error)  # Raising it here would wedge DDP's reducer.
            return
        if is_async and calls.works and calls.afterwards:
            self._finisher.add(self._finish)  # Its caller may rely on a barrier, and never wait.
        elif not is_async:
            self._finish()

    def _finish(self, seconds: float | None = None) -> None:
        """Waits for the calls, and puts their results in place. Any thread, any number of times."""
        if (calls := self._calls) is None:
            return
        deadline = None if seconds is None else time.monotonic() + seconds
        try:
            for work in calls.works:
                work.wait(None if deadline is None else max(deadline - time.monotonic(), 0))
        except errors.Timeout as error:
            if not work.done():
                raise for_torch(error) from None
            return self._finish() if deadline else self._fail(error)
        except Exception as error:
            return self._fail(error)
        with self._lock:
            if self._calls is not None:
                try:
                    self._deliver(calls)
                except Exception as error:
                    self._error = error
                self._calls = None

    def _fail(self, error: Exception) -> None:
        self._error, self._calls = for_torch(error), None

    def _deliver(self, calls: Started) -> None:
        if calls.afterwards:
            # The mode belongs to a thread, and only in this one may any tensor be written.
            with torch.inference_mode():
                for action in calls.afterwards:
                    action()
            calls.afterwards = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._finish(seconds_of(timeout))
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if (calls := self._calls) is not None and all(work.done() for work in calls.works):
            self._finish()
        return self._calls is None

    def is_success(self) -> bool:
        return self.is_completed() and self._error is None

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def result(self) -> list[Any]:
        return self._result

    def synchronize(self) -> None:
        self.wait()

    def get_future(self) -> Any:
        if self._future is None:
            inner = self._new_future()
            # An exception that is set on a future is its value to C++, and crashes DDP.
            self._future = inner.then(lambda done: done.value())
            if self._need_not_wait():
                self._complete(inner)
            else:
                self._finisher.add(lambda: self._complete(inner))
                if _is_asked_by_python():
                    self._finisher.mark_callbacks()
        return self._future

    def _new_future(self) -> Any:
        return torch.futures.Future()

    def _need_not_wait(self) -> bool:
        return self._calls is None

    def _complete(self, future: Any) -> None:
        try:
            self.wait()
        except BaseException as error:
            future.set_exception(error if isinstance(error, Exception) else RuntimeError(error))
        else:
            future.set_result(self._result)


def _is_asked_by_python() -> bool:
    """For `get_future`. DDP's own reducer asks from C++, and its callbacks make no calls."""
    frame = inspect.currentframe()
    caller = frame and frame.f_back and frame.f_back.f_back
    return caller is not None and "get_future" in caller.f_code.co_names


class JointWork(Work):
    """The operations between `_start_coalescing` and `_end_coalescing`."""

    def __init__(self, parts: list[Work], finisher: Finisher) -> None:
        super().__init__([tensor for part in parts for tensor in part.result()], finisher)
        self._parts = parts

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def exception(self) -> Exception | None:
        return next(filter(None, (part.exception() for part in self._parts)), None)

    def is_success(self) -> bool:
        return all(part.is_success() for part in self._parts)

    def get_future(self) -> Any:
        futures = torch.futures.collect_all([part.get_future() for part in self._parts])
        return futures.then(lambda done: [t for part in done.value() for t in part.wait()])
