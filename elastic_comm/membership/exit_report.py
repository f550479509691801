"""Tells the controller how a process did after its members had finished, where no launcher will."""

import asyncio
import logging
import os
import pickle
import signal
import sys
from collections.abc import Sequence
from typing import NamedTuple

import grpc

from elastic_comm.config import Config
from elastic_comm.core import _engine
from elastic_comm.membership.control_thread import control_loop
from elastic_comm.membership.finder import ask
from elastic_comm.proto import control_pb2 as pb

log = logging.getLogger("elastic_comm")

PATIENCE_SECONDS = 10  # The exit waits for this.


class Finished(NamedTuple):
    config: Config
    member_id: str


def report_failure(members: Sequence[Finished], detail: str) -> None:
    for config, member_id in members:
        request = pb.ExitRequest(job=config.job, launch_id=member_id, detail=detail, failed=True)
        _send(config, request, "may stay recorded as finished")


def report_moving_on(config: Config) -> None:
    """The launcher now follows another job of this process, so this one must not await its exit."""
    request = pb.ExitRequest(job=config.job, launch_id=config.launch_id, detail="moved on")
    _send(config, request, "may be recorded as ended")


def _send(config: Config, request: pb.ExitRequest, or_else: str) -> None:
    try:
        loop = control_loop()
        call = asyncio.wait_for(ask(config, "ReportExit", request), PATIENCE_SECONDS)
        asyncio.run_coroutine_threadsafe(call, loop).result(2 * PATIENCE_SECONDS)
    except (OSError, ValueError, RuntimeError, grpc.RpcError) as problem:
        log.warning("job %r %s: %s", config.job, or_else, problem)


def report_status_later(members: Sequence[Finished]) -> None:
    """For an exit handler. The status is known only once Python has ended.

    If it is not 0, a new interpreter then runs `main`.
    """
    if members:
        with os.fdopen(os.memfd_create("elastic-comm-exit"), "w+b") as file:
            pickle.dump(list(members), file)
            file.seek(0)
            command = [sys.executable, "-P", "-c", f"from {__name__} import main; main()"]
            _engine.run_after_failure(command, file.fileno())


def main() -> None:
    signal.alarm(3 * PATIENCE_SECONDS)
    report_failure(pickle.load(sys.stdin.buffer), f"exited with status {sys.argv[1]}")
