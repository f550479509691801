"""Keeps a host that runs ahead of its GPU from the output of a call that fails.

Work that is queued behind such a call cannot be taken back, and nothing of ours runs when a program
reads a tensor. So the failing kernel traps, after which the CUDA context runs and returns nothing.
"""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from elastic_comm.backend.group import Group

if TYPE_CHECKING:
    from elastic_comm.cuda.device.driver import Device
    from elastic_comm.cuda.intranode.backend import IntranodeBackend

logger = logging.getLogger(__name__)

_SLEEP_SECONDS = 1e-3


class Halting:
    """Any thread may call it, and only `comes_to_rest` blocks."""

    def __init__(self) -> None:
        self.is_on = False
        self._advice = ""
        self._backends: set[IntranodeBackend] = set()
        self._is_explained = False

    def start(self, device: "Device", advice: str) -> None:
        self.is_on, self._advice = True, advice
        device.has_halted = lambda: self.has_halted

    def end(self) -> None:
        """No call may be pending."""
        if not self.has_halted:
            while self._backends:
                self._backends.pop().status.halts = 0

    def add(self, kernels: "IntranodeBackend") -> None:
        kernels.status.halts = 1
        self._backends.add(kernels)

    def remove(self, kernels: "IntranodeBackend") -> None:
        self._backends.discard(kernels)

    @property
    def has_halted(self) -> bool:
        backends = self._backends
        return bool(backends) and any(kernels.status.has_halted for kernels in backends.copy())

    def comes_to_rest(self, is_busy: Callable[[], bool], seconds: float) -> bool:
        """Whether no call has halted the GPU, and none is left that may."""
        deadline = time.monotonic() + seconds
        while self._backends and is_busy():
            if self.has_halted or time.monotonic() > deadline:
                return False
            time.sleep(_SLEEP_SECONDS)
        return not self.has_halted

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
