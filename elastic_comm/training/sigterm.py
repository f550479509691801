"""During a loop, SIGTERM waits until the step is applied and the state has been passed on."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from elastic_comm.runtime.worker import Worker


class _Handler:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __call__(self, *_: object) -> None:
        _restore()  # A second one ends the process at once.
        self._worker.terminated = self._worker.voting.leaving = True
        self._worker.on_invalidate()


@contextlib.contextmanager
def deferring_sigterm(worker: Worker) -> Iterator[None]:
    """Unless the script has a handler, or has set `leave_on_sigterm` either way."""
    is_default = worker.agent.config.leave_on_sigterm is None and _is_main_thread()
    # One that came in the last loop's last step must now end the process.
    if (
        worker.terminated
        or not is_default
        or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL
    ):
        yield
        return
    signal.signal(signal.SIGTERM, _Handler(worker))
    try:
        yield
    finally:
        _restore()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _restore() -> None:
    if isinstance(signal.getsignal(signal.SIGTERM), _Handler) and _is_main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore)
