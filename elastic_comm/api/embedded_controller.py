"""Controllers inside a worker's process, for groups that are given none."""

import asyncio
import contextlib
from typing import Any

from elastic_comm.config import Config
from elastic_comm.membership.control_thread import control_loop

_serving = contextlib.AsyncExitStack()


def start_controller(token: str, timeout: float, **options: Any) -> str:
    """Returns its address. It speaks no TLS, and serves until the process ends.

    `options` are those of the controller's `serve`.
    """
    from elastic_comm.controller.rpc.server import serve

    serving = _serving.enter_async_context(serve(config=Config(token=token), **options))
    return asyncio.run_coroutine_threadsafe(serving, control_loop()).result(timeout).address
