"""What a launcher asks of the controller."""

from collections.abc import Iterable
from typing import Any

import grpc

from elastic_comm.config import Config
from elastic_comm.membership.finder import ask
from elastic_comm.proto import control_pb2 as pb


async def job_status(config: Config, running: Iterable[str] = ()) -> pb.JobStatus:
    """Empty where the controller knows no such job. It keeps waiting for the `running` workers."""
    reply = await _ask(config, "Status", pb.StatusRequest(job=config.job, running=running))
    return reply.jobs[0] if reply and reply.jobs else pb.JobStatus()


async def report_exit(config: Config, launch_id: str, detail: str, *, failed: bool) -> pb.ExitReply:
    request = pb.ExitRequest(job=config.job, launch_id=launch_id, detail=detail, failed=failed)
    return await _ask(config, "ReportExit", request) or pb.ExitReply()


async def _ask(config: Config, method: str, request: object) -> Any:
    """The leader's reply; None for NOT_FOUND."""
    try:
        return await ask(config, method, request)
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.NOT_FOUND:
            return None
        raise ConnectionError(f"the controller refused: {error.details()}") from None
