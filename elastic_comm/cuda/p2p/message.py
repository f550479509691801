"""A send or recv on the GPU as its caller sees it."""

from collections.abc import Callable

from elastic_comm.backend.executor import SIGNAL_CHECK_SECONDS
from elastic_comm.backend.work import CallWork
from elastic_comm.cuda.device.staging import Staging
from elastic_comm.cuda.p2p.message_queue import MessageQueue
from elastic_comm.cuda.p2p.transfers import Transfer

WaitUntil = Callable[[Callable[[], bool], float], bool]


class Message:
    """Unlike a collective, it is on the caller's stream only once `finish` has returned."""

    def __init__(
        self,
        messages: MessageQueue,
        transfer: Transfer,
        wait_until: WaitUntil,
        staging: Staging,
    ) -> None:
        self._messages, self._transfer = messages, transfer
        self._wait_until, self._staging = wait_until, staging
        self._callers_stream = transfer.stream

    @property
    def failed(self) -> bool:
        return self._transfer.failed

    def done(self) -> bool:
        return self._messages.is_done(self._transfer)

    def wait(self, seconds: float) -> bool:
        return self._wait_queued(seconds) and self._wait_until(self.done, seconds)

    def deliver(self) -> None:
        transfer = self._transfer
        if transfer.view and transfer.is_inline and not transfer.is_send:
            self._staging.deliver(transfer.inline, transfer.view)

    def finish(self, work: CallWork) -> None:
        """Ends a blocking call. It waits for the peer's call, but not for a stream."""
        transfer = self._transfer
        try:
            while not self._wait_queued(SIGNAL_CHECK_SECONDS):
                pass
        except BaseException:
            # A half-done call cannot be cancelled, and must release its arrays.
            work.group.generation.revoke_because("was interrupted")
            while not self.wait(SIGNAL_CHECK_SECONDS):
                pass
            raise
        if transfer.failed or not transfer.is_on_stream:
            work.wait()
        elif transfer.stream != self._callers_stream:
            self._messages.join(transfer, self._callers_stream)

    def _wait_queued(self, seconds: float) -> bool:
        transfer = self._transfer
        if not (transfer.header.done() or transfer.header.wait(seconds)):
            return False
        return self._wait_until(lambda: self._messages.is_queued(transfer), seconds)
