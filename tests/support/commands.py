"""Runs `elastic-comm` as a user would, and follows its output."""

import os
import re
import subprocess
import threading
import time
from pathlib import Path

from support import forked

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT = 150


def wait_until(condition, what):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"gave up waiting for {what() if callable(what) else what}"
        )
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Command:
    """A running `elastic-comm ARGUMENTS`, which the end of the `with` block kills."""

    def __init__(self, *arguments, env=None, program=forked.PROGRAM, **popen):
        self.process = forked.popen(
            [*program, *arguments],
            env={**os.environ, **(env or {})},
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **popen},
        )
        self.stdout, self.stderr = bytearray(), bytearray()
        pipes = ((self.process.stdout, self.stdout), (self.process.stderr, self.stderr))
        self._readers = [threading.Thread(target=self._read, args=p) for p in pipes if p[0]]
        for reader in self._readers:
            reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.wait()
        print(self.output[-20_000:])  # Shown when the test fails.

    @staticmethod
    def _read(pipe, collected):
        with pipe:
            while chunk := pipe.read(1 << 16):
                collected += chunk

    @property
    def output(self):
        return (self.stdout + self.stderr).decode(errors="replace")

    @property
    def last_words(self):
        return self.stderr.decode().splitlines()[-1]

    def find(self, pattern):
        return re.findall(pattern, self.output, re.MULTILINE)

    def expect(self, pattern, count=1):
        """Waits for that many matches, and returns them all."""

        def enough():
            ended = not any(reader.is_alive() for reader in self._readers)
            found = len(self.find(pattern)) >= count
            assert found or not ended, f"it ended without {count} of {pattern!r}"
            return found

        wait_until(enough, pattern)
        return self.find(pattern)

    def wait(self):
        status = self.process.wait(TIMEOUT)
        for reader in self._readers:
            reader.join(TIMEOUT)
        return status


def assert_refused(*arguments, sentence, **options):
    with Command(*arguments, **options) as command:
        assert command.wait() != 0
        assert command.stdout == b""
        assert len(command.stderr.splitlines()) == 1
        assert sentence in command.last_words
