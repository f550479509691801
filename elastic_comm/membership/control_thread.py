"""The one event loop on which a process's communicators talk to controllers and make links."""

import asyncio
import atexit
import os
import threading

import uvloop

_NAME = "ec-control"
_PAUSE_SECONDS = 2.0
_lock = threading.Lock()
_wanted = threading.Event()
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
        _wanted.set()
        if _loop is None:
            _loop = uvloop.new_event_loop()
            threading.Thread(target=_loop.run_forever, name=_NAME, daemon=True).start()
        return _loop


def on_control_thread() -> bool:
    return threading.current_thread().name == _NAME


@atexit.register
def _pause() -> None:
    """Holds the thread where nothing wakes it, unless a later exit handler asks for the loop.

    uvloop would crash on a timer that is due after Python has ended, as while CUDA shuts down.
    Communicators have closed by now, since their handler is registered after this one.
    """
    if _loop is None or _inherited:
        return
    paused = threading.Event()

    def hold() -> None:
        paused.set()
        _wanted.wait()

    _wanted.clear()
    _loop.call_soon_threadsafe(hold)
    paused.wait(_PAUSE_SECONDS)


def _after_fork() -> None:
    global _inherited
    _inherited = _loop is not None


os.register_at_fork(after_in_child=_after_fork)
