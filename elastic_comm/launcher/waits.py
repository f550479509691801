"""Small helpers for asyncio."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any


def track(pending: set[asyncio.Future[Any]], future: asyncio.Future[Any]) -> None:
    pending.add(future)
    future.add_done_callback(pending.discard)


def all_done(futures: Iterable[asyncio.Future[Any]]) -> asyncio.Future[Any]:
    """Cancelling this leaves `futures` alone, so that Ctrl-C cuts no clean-up short."""
    return asyncio.gather(*map(asyncio.shield, futures))


async def is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
