"""Keeps a host that runs ahead of its GPU from the output of a call that fails.

Work that is queued behind such a call cannot be taken back, and nothing of ours runs when a program
reads a tensor. So the failing kernel traps, after which the CUDA context runs and returns nothing.
"""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from elastic_comm.backend.group import Group

if TYPE_CHECKING:
    from elastic_comm.cuda.intranode.backend import IntranodeBackend

logger = logging.getLogger(__name__)


class Halting:
    """Any thread may call it, and it never blocks."""

    def __init__(self) -> None:
        self.is_on = False
        self._advice = ""
        self._backends: set[IntranodeBackend] = set()
        self._is_explained = False

    def start(self, advice: str) -> None:
        self.is_on, self._advice = True, advice

    def end(self) -> None:
        """No call may be pending."""
        if not self.has_halted:
            while self._backends:
                self._backends.pop().status.halts = 0

    def add(self, kernels: "IntranodeBackend") -> None:
        kernels.status.halts = 1
        kernels.tracker.has_halted = lambda: self.has_halted
        self._backends.add(kernels)

    def remove(self, kernels: "IntranodeBackend") -> None:
        self._backends.discard(kernels)

    @property
    def has_halted(self) -> bool:
        return any(kernels.status.fault for kernels in self._backends.copy())

    def explain(self, whole: Group | None, is_busy: Callable[[], bool]) -> None:
        """Logs the cause once, if possible before the trap, since CUDA's error will name none."""
        if self._is_explained or not self._backends or whole is None or not whole.is_stopped():
            return
        if self.has_halted or is_busy():
            self._is_explained = True
            logger.error(
                "%s. A call that fails on the GPU stops all later work there, so that nothing uses "
                "its output. CUDA then reports a launch failure, though the GPU is sound. %s",
                whole.error(may_block=False),
                self._advice,
            )
