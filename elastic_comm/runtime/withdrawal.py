"""Tells the controller that this worker failed before it could join."""

import asyncio
import logging

import grpc

from elastic_comm.config import Config
from elastic_comm.membership.control_thread import control_loop
from elastic_comm.membership.finder import ask
from elastic_comm.membership.process_age import process_age
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.runtime.agent import own_member

log = logging.getLogger("elastic_comm")

PATIENCE_SECONDS = 3.0  # The caller's own error waits for this.
DETAIL_LENGTH_MAX = 1000  # A compiler's whole log could exceed the size of a message.


def withdraw(config: Config, error: Exception) -> None:
    """Never raises. Where the news does not arrive, peers wait until their `timeout`."""
    may_be_awaited = config.controller and (config.size or 0) > 1
    if not may_be_awaited or config.launch_id:  # A launcher will fill the seat again.
        return
    detail = f"{type(error).__name__}: {error}"[:DETAIL_LENGTH_MAX]
    try:
        request = pb.WithdrawRequest(
            job=config.job,
            member=own_member(config, ""),
            size=config.size,
            detail=detail,
            process_age=process_age(),
        )
        loop = control_loop()
        call = asyncio.wait_for(ask(config, "Withdraw", request), PATIENCE_SECONDS)
        asyncio.run_coroutine_threadsafe(call, loop).result(2 * PATIENCE_SECONDS)
    except (OSError, ValueError, RuntimeError, grpc.RpcError) as problem:
        log.debug("the controller was not told that init failed: %r", problem)
