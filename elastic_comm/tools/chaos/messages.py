"""A child's end of its connection to the director. Events go out among its log; orders come in."""

import json
import os
import select
import time
from collections.abc import Iterator
from typing import Any

EVENT_MARK = b"\x1e"

_unread = bytearray()


def tell(kind: str, **details: Any) -> None:
    event = json.dumps({"kind": kind, "time": time.monotonic(), **details})
    os.write(1, EVENT_MARK + event.encode() + b"\n")


def next_order() -> dict[str, Any]:
    while b"\n" not in _unread:
        if not (data := os.read(0, 1 << 16)):
            raise SystemExit(1)
        _unread.extend(data)
    line, _, _unread[:] = _unread.partition(b"\n")
    return dict(json.loads(line))


def pending_orders() -> Iterator[dict[str, Any]]:
    while _unread or select.select([0], [], [], 0)[0]:
        yield next_order()
