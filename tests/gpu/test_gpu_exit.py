"""Pooled workers never exit, so only this test sees what GPU calls leave to the interpreter."""

from pathlib import Path

import pytest
from support.commands import Command

pytestmark = pytest.mark.gpu


def test_workers_exit_cleanly_whether_or_not_they_close():
    script = Path(__file__).with_name("exiting_worker.py")
    with Command("run", "-n", 2, "--max-restarts", 0, script) as run:
        assert run.wait() == 0
