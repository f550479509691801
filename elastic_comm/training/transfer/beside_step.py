"""Donors send most of a large state on a thread, while they compute the next step.

The joiners have no share in that step. They receive as they always do, and so begin it late and
with a state that has passed its check. That check is against a hash from before the step, so a
script that writes its weights there costs an attempt, and gives no joiner other bits.
"""

import contextlib
import threading
from collections.abc import Sequence

from elastic_comm.backend.group import Group
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.stripes import Roles
from elastic_comm.training.transfer.protocol import Donation


class BesideStep:
    """It lasts through one loop."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.roles: Roles | None = None  # Of a loop whose steps can do without some ranks.
        self.idle: tuple[int, ...] = ()  # The joiners, until that step has committed.
        self._has_failed = False  # It stays so until a commit, and donors pause meanwhile.
        self._thread: threading.Thread | None = None
        self._is_queued = threading.Event()

    @property
    def is_possible(self) -> bool:
        return self.roles is not None and not self._has_failed

    def end_generation(self) -> None:
        self.finish()
        self._has_failed |= bool(self.idle)
        self.idle = ()

    def note_commit(self) -> None:
        self.idle, self._has_failed = (), False

    def start(self, group: Group, donations: Sequence[Donation]) -> None:
        self._is_queued.clear()
        arguments = group, donations
        thread = threading.Thread(target=self._send, args=arguments, name="ec-state", daemon=True)
        self._thread = thread
        if any(each.uses_gpu_later for each in donations):
            self._worker.dispatcher.wait_for_gpu = self._wait_until_queued
            self._worker.on_invalidate()
        try:
            thread.start()
        except RuntimeError:  # No thread is to be had.
            self._thread = self._worker.dispatcher.wait_for_gpu = None
            self._send(*arguments)

    def _send(self, group: Group, donations: Sequence[Donation]) -> None:
        """A lasting error is raised by the next transfer, which the loop's own thread makes."""
        try:
            with contextlib.ExitStack() as stack:
                stack.callback(self._free_gpu)
                for each in donations:
                    each.send_the_rest()
            for each in donations:
                each.conclude()
        except Exception as problem:
            group.generation.revoke_because(f"raised {type(problem).__name__} as it sent its state")

    def _wait_until_queued(self) -> None:
        """A GPU runs its calls in turn, and a joiner makes none of the step's before these."""
        if threading.current_thread() is not self._thread:
            self._is_queued.wait()

    def _free_gpu(self) -> None:
        self._worker.dispatcher.wait_for_gpu = None
        self._is_queued.set()

    def finish(self) -> None:
        """From then on the state may change. Each of the thread's waits has a deadline."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
