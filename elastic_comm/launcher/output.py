"""Moves output in threads, so that a slow reader never holds up the event loop."""

import logging
import os
import queue
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO

STDOUT, STDERR = 1, 2
LINE_BYTES_MAX = 64 * 1024
MESSAGES_QUEUED_MAX = 1024


def split_lines(data: bytes) -> tuple[list[bytes], bytes]:
    """Whole lines with their ends, and the rest. A line that is too long is broken.

    A carriage return ends a line too, so that progress bars show while they run.
    """
    lines = []
    rest = b""
    for line in data.splitlines(keepends=True):
        if rest:
            lines.append(rest)
        while len(line) > LINE_BYTES_MAX and line[LINE_BYTES_MAX] not in b"\r\n":
            lines.append(line[:LINE_BYTES_MAX] + b"\n")
            line = line[LINE_BYTES_MAX:]
        rest = line
    if rest.endswith(b"\n"):  # After a lone \r, the \n may be yet to come.
        return [*lines, rest], b""
    return lines, rest


def pump(pipe: IO[bytes], deliver: Callable[[list[bytes]], None]) -> None:
    """Delivers a pipe's lines until it ends."""
    rest = b""
    with pipe:
        while chunk := os.read(pipe.fileno(), LINE_BYTES_MAX):
            lines, rest = split_lines(rest + chunk)
            if lines:
                deliver(lines)
    if rest:
        deliver([rest + b"\n"])


class Terminal(logging.Handler):
    """This process's stdout and stderr, shared by the workers' lines and by log messages.

    A reader that stalls holds up the workers that print, as it would without a launcher. Log
    messages never wait: past a bound, they are dropped. Output to a closed stream is dropped too.
    """

    def __init__(self) -> None:
        super().__init__()
        # With a standard descriptor closed, some socket would take its number and get the output.
        while (spare := os.open(os.devnull, os.O_RDWR)) <= STDERR:
            pass
        os.close(spare)
        first = threading.Lock()
        second = first if os.path.sameopenfile(STDOUT, STDERR) else threading.Lock()
        self._locks = {STDOUT: first, STDERR: second}
        self._messages: queue.Queue[bytes | threading.Event] = queue.Queue(MESSAGES_QUEUED_MAX)
        threading.Thread(target=self._write_messages, name="messages", daemon=True).start()

    def write(self, stream: int, data: bytes) -> None:
        """Blocks until all of `data` is written, with nothing else in between."""
        left = memoryview(data)
        with self._locks[stream], suppress(OSError):
            while left:
                try:
                    left = left[os.write(stream, left) :]
                except BlockingIOError:
                    select.select([], [stream], [])

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self._messages.put_nowait(f"{self.format(record)}\n".encode(errors="replace"))

    def drain(self, seconds: float) -> None:
        """Waits for the log messages so far to be written."""
        deadline = time.monotonic() + seconds
        written = threading.Event()
        with suppress(queue.Full):
            self._messages.put(written, timeout=seconds)
            written.wait(deadline - time.monotonic())

    def _write_messages(self) -> None:
        while True:
            message = self._messages.get()
            if isinstance(message, bytes):
                self.write(STDERR, message)
            else:
                message.set()
