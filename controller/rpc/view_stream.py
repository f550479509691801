"""The stream of views from the state machine to one worker."""

import asyncio
import itertools

from elastic_comm.controller.machine.actions import Close, PendingView, Refusal, SendView
from elastic_comm.controller.rpc.wire import Holding, ViewEncoder


class ViewStream:
    """It holds only the latest view, so a slow reader costs nothing."""

    _numbers = itertools.count()

    def __init__(self, encoder: ViewEncoder, held: Holding | None) -> None:
        self.number = next(self._numbers)
        self.closed: Close | None = None
        self._encoder, self._held = encoder, held
        self._view: PendingView | None = None
        self._local_rank: int | None = None
        self._changed = asyncio.Event()
        self._muted = False

    def put(self, action: SendView | Close) -> None:
        if isinstance(action, SendView):
            self._view, self._local_rank = action.view, action.view.local_rank
        else:
            self.closed = self.closed or action
        self._changed.set()

    def announce(self, view: PendingView) -> None:
        self._view = view
        self._changed.set()

    def heard_goodbye(self) -> None:
        """Or each member of a job that ends would be sent the departures of all the others."""
        self._muted = self._held is not None

    def refuse(self, refusal: Refusal) -> None:
        self.put(Close(self.number, refusal))

    async def next_view(self) -> list[bytes] | None:
        """Its parts, to be joined and sent. None once the stream is to end."""
        while (self._view is None or self._muted) and self.closed is None:
            self._changed.clear()
            await self._changed.wait()
        view, self._view = self._view, None
        if view is None or self._muted:
            return None
        parts, self._held = self._encoder.encode(view, self._local_rank, self._held)
        return parts
