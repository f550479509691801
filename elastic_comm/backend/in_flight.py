"""The calls that the host has started and not yet seen end."""

import concurrent.futures
import time

from elastic_comm.backend.executor import SIGNAL_CHECK_SECONDS
from elastic_comm.backend.work import CallWork
from elastic_comm.core import _engine

IN_FLIGHT_MAX = 1024
SWEEP_AT_MIN = 4
LET_GO_SECONDS = 1.0


class InFlight:
    def __init__(self) -> None:
        self._works: dict[CallWork, None] = {}  # In order.
        self._awaited: dict[concurrent.futures.Future[None], _engine.Operation] = {}
        self._sweep_at = SWEEP_AT_MIN

    def add(self, work: CallWork) -> None:
        work.on_done = self._forget
        self._works[work] = None

    def _forget(self, work: CallWork) -> None:
        self._works.pop(work, None)

    def _unfinished(self) -> list[CallWork]:
        return [work for work in list(self._works) if not work.done()]

    def make_room(self) -> None:
        # Results that nobody waits for must not pile up behind a slow call.
        if len(self._works) >= self._sweep_at:
            while len(unfinished := self._unfinished()) >= IN_FLIGHT_MAX:
                unfinished[0]._wait(SIGNAL_CHECK_SECONDS)
            self._sweep_at = min(max(2 * len(unfinished), SWEEP_AT_MIN), IN_FLIGHT_MAX)

    def settle(self) -> None:
        """Waits until nothing is in flight on the host. A failure shows in the generation."""
        while self._works:
            for work in list(self._works):
                while not work._wait(SIGNAL_CHECK_SECONDS):
                    pass

    def let_go(self) -> None:
        """After a revocation, waits the moment that the engine needs to let go of the arrays."""
        deadline = time.monotonic() + LET_GO_SECONDS
        for work in list(self._works):
            work._wait(max(deadline - time.monotonic(), 0))

    def watch(self, operation: _engine.Operation) -> concurrent.futures.Future[None]:
        future: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._awaited[future] = operation
        operation.announce()
        if operation.done():
            self.wake_awaiters()
        return future

    def wake_awaiters(self) -> None:
        for future, operation in list(self._awaited.items()):
            ended = operation.done() or future.cancelled()
            # Two threads may be here at once; the one that takes the entry out wakes the awaiter.
            taken = self._awaited.pop(future, None) if ended else None
            if taken is not None and future.set_running_or_notify_cancel():
                future.set_result(None)
