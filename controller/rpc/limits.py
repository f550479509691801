"""What keeps one client, or many of them, from using up the controller."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import AsyncIterator

from elastic_comm.controller.machine.actions import Code, Refusal

BURST_SECONDS = 20  # A whole job may start at once behind one address.
ADDRESSES_REMEMBERED_MAX = 1 << 16
LARGE_VIEW_BYTES = 32 << 10
LARGE_VIEWS_AT_ONCE = 32
PERMIT_SECONDS_MAX = 0.25


class CallRate:
    """A token bucket for each client address."""

    def __init__(self, per_second: int) -> None:
        self._per_second = per_second
        self._full_at: OrderedDict[str, float] = OrderedDict()

    def admit(self, peer: str) -> None:
        """`peer` is gRPC's, such as `ipv4:10.0.0.1:4711`."""
        address, now = peer.rpartition(":")[0], time.monotonic()
        full_at = max(self._full_at.get(address, now), now) + 1 / self._per_second
        if full_at > now + BURST_SECONDS:
            sentence = f"this address is above the limit of {self._per_second} new calls a second"
            raise Refusal(Code.RESOURCE_EXHAUSTED, sentence)
        self._full_at[address] = full_at
        self._full_at.move_to_end(address)
        if len(self._full_at) > ADDRESSES_REMEMBERED_MAX:
            self._full_at.popitem(last=False)


class ViewLimiter:
    """gRPC copies each message, so a large view goes to a few workers at a time."""

    def __init__(self) -> None:
        self._free = asyncio.Semaphore(LARGE_VIEWS_AT_ONCE)

    @contextlib.asynccontextmanager
    async def permit(self) -> AsyncIterator[None]:
        """A worker that is slow to read goes on after its permit has passed to the next."""
        await self._free.acquire()
        held = True

        def release() -> None:
            nonlocal held
            if held:
                held = False
                self._free.release()

        timer = asyncio.get_running_loop().call_later(PERMIT_SECONDS_MAX, release)
        try:
            yield
        finally:
            timer.cancel()
            release()
