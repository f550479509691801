"""How a worker's training ended, told to its launcher directly.

The launcher goes by this where the controller cannot tell: it is away, or the script has joined a
job under a name of its own.
"""

import contextlib
import os
from pathlib import Path

VARIABLE = "_ELASTIC_COMM_NOTE"
FINISHED = "finished"
LENGTH_MAX = 1000


def write(text: str) -> None:
    """In a worker: `FINISHED`, why it has not finished, or nothing while that is open."""
    if path := os.environ.get(VARIABLE):
        with contextlib.suppress(OSError):  # The launcher has gone.
            Path(path).write_text(text, encoding="utf-8")


class Note:
    """The launcher's end, for one worker. Only processes of the same user can open it."""

    def __init__(self) -> None:
        self._file = os.fdopen(os.memfd_create("elastic-comm-note"), "rb")
        self.environment = {VARIABLE: f"/proc/{os.getpid()}/fd/{self._file.fileno()}"}

    def read(self) -> str:
        return self._file.read(LENGTH_MAX).decode(errors="replace")

    def close(self) -> None:
        self._file.close()
