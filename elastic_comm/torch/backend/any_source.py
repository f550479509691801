"""A receive from whichever rank sends first."""

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from elastic_comm.backend.group import Group
from elastic_comm.torch.backend.work import Finisher, Timeout, Work, for_torch, seconds_of

NAP_SECONDS_MIN, NAP_SECONDS_MAX = 5e-5, 2e-3


class AnySourceWork(Work):
    """A receive cannot be taken back, so `claim` posts one only once its message is arriving."""

    def __init__(
        self,
        result: Sequence[Any],
        finisher: Finisher,
        group: Group,
        claim: Callable[[], tuple[int, Work] | None],
        timeout: float,
    ) -> None:
        super().__init__(result, finisher)
        self._group, self._claim, self._timeout = group, claim, timeout
        self._source, self._ended = -1, threading.Event()
        if not group.generation.is_full_mesh:
            group.services.connect(group.generation, set(group.members) - {group.generation.rank})
        finisher.add(self._receive)

    def _receive(self) -> None:
        try:
            self._source, work = self._await_sender()
            work.wait()
        except Exception as error:
            self._error = for_torch(error)
        finally:
            self._ended.set()

    def _await_sender(self) -> tuple[int, Work]:
        group, began, what = self._group, time.monotonic(), "recv() from any rank"
        while (found := self._claim()) is None:
            if group.generation.native.stopped:
                raise group.error(what)
            if (waited := time.monotonic() - began) > self._timeout:
                raise Timeout(f"{group.generation.context(what)}: none sent in {waited:.0f} s")
            time.sleep(min(NAP_SECONDS_MIN + waited / 16, NAP_SECONDS_MAX))
        return found

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ended.wait(seconds_of(timeout)):
            raise Timeout(f"recv() from any rank has not finished after {timeout}; it goes on")
        return super().wait()

    def is_completed(self) -> bool:
        return self._ended.is_set()

    _need_not_wait = is_completed

    def _source_rank(self) -> int:
        return self._source

    source_rank = _source_rank
