"""The one event loop on which a process's communicators talk to controllers and make links."""

import asyncio
import os
import threading

import uvloop

_NAME = "ec-control"
_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_inherited = False


def control_loop() -> asyncio.AbstractEventLoop:
    global _loop
    if _inherited:
        raise RuntimeError(
            "this process was forked from one that uses elastic-comm, and gRPC does not survive "
            "a fork; start workers with the 'spawn' method"
        )
    with _lock:
        if _loop is None:
            _loop = uvloop.new_event_loop()
            threading.Thread(target=_loop.run_forever, name=_NAME, daemon=True).start()
        return _loop


def on_control_thread() -> bool:
    return threading.current_thread().name == _NAME


def _after_fork() -> None:
    global _inherited
    _inherited = _loop is not None


os.register_at_fork(after_in_child=_after_fork)
