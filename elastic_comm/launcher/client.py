"""What a launcher asks of the controller."""

from typing import Any

import grpc

from elastic_comm.config import Config
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto.control_pb2_grpc import ControllerStub

_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))


async def job_status(config: Config) -> pb.JobStatus:
    """Empty where the controller knows no such job."""
    reply = await _ask(config, "Status", pb.StatusRequest(job=config.job))
    return reply.jobs[0] if reply and reply.jobs else pb.JobStatus()


async def report_exit(config: Config, launch_id: str, detail: str) -> pb.ExitReply:
    request = pb.ExitRequest(job=config.job, launch_id=launch_id, detail=detail)
    return await _ask(config, "ReportExit", request) or pb.ExitReply()


async def _ask(config: Config, method: str, request: object) -> Any:
    """The reply of the first controller that answers; None for NOT_FOUND."""
    assert config.controller
    for address in config.controller.split(","):
        # A channel of its own tries at once, where a lasting one would be backing off.
        options = (*_OPTIONS, ("grpc.use_local_subchannel_pool", 1))
        async with grpc.aio.insecure_channel(f"dns:///{address}", options) as channel:
            stub = ControllerStub(channel)  # type: ignore[no-untyped-call]
            try:
                return await getattr(stub, method)(request, timeout=config.connect_timeout)
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.NOT_FOUND:
                    return None
    raise ConnectionError(f"no controller answers at {config.controller}")
