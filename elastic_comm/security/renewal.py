"""Credentials that change on disk while a process runs."""

import logging
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from elastic_comm.errors import ConfigError

log = logging.getLogger("elastic_comm")

REREAD_SECONDS = 1.0

T = TypeVar("T")


class Renewed(Generic[T]):
    """The latest good result of `read`. Only the first may fail: files can be half replaced."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._value = read()
        self._read_at = time.monotonic()
        self._problem = ""

    def get(self) -> T:
        if time.monotonic() >= self._read_at + REREAD_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._value, self._problem = self._read(), ""
            except ConfigError as problem:
                if str(problem) != self._problem:
                    log.warning("%s; keeping what was read before", problem)
                self._problem = str(problem)
        return self._value
