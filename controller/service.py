"""The gRPC service: it turns calls into events, and refusals into statuses."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from elastic_comm.controller.actions import Code, Refusal
from elastic_comm.controller.checks import check_name
from elastic_comm.controller.driver import Driver, Jobs, Outlet
from elastic_comm.controller.job import no_such_job
from elastic_comm.proto import control_pb2 as pb

FIRST_REPORT_TIMEOUT_S = 60.0
EXIT_STORE_TIMEOUT_S = 1.0
OPERATOR_STORE_TIMEOUT_S = 3.0

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


@contextlib.asynccontextmanager
async def _refusals_as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except Refusal as refusal:
        await context.abort(grpc.StatusCode[refusal.code.name], str(refusal))


class Service:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    async def Attach(self, reports: AsyncIterator[pb.Report], context: Context) -> None:
        async with _refusals_as_status(context):
            try:
                async with asyncio.timeout(FIRST_REPORT_TIMEOUT_S):
                    first = await anext(reports)
            except (TimeoutError, StopAsyncIteration):
                raise Refusal(Code.ABORTED, "the stream carried no report") from None
            except DecodeError:
                raise _garbled() from None
            driver, outlet = self._jobs.get_or_add(first.job), Outlet()
            driver.outlets[outlet.number] = outlet
            reader = asyncio.create_task(self._read(driver, outlet, first, reports))
            try:
                with driver.event() as now:
                    driver.job.attach(outlet.number, first, now)
                while view := await outlet.next_view():
                    await context.write(view.message())
            except grpc.aio.InternalError:
                raise Refusal(Code.ABORTED, "the stream broke") from None
            finally:
                reader.cancel()
                del driver.outlets[outlet.number]
                with driver.event() as now:
                    driver.job.disconnect(outlet.number, now)
            if outlet.closed and outlet.closed.refusal:
                raise outlet.closed.refusal

    async def _read(
        self, driver: Driver, outlet: Outlet, report: pb.Report, reports: AsyncIterator[pb.Report]
    ) -> None:
        try:
            async for report in reports:
                with driver.event() as now:
                    driver.job.report(outlet.number, report, now)
        except DecodeError:
            outlet.refuse(_garbled())
        finally:
            # After a goodbye the worker may close its half and still wait for the OK.
            if not report.goodbye:
                outlet.refuse(Refusal(Code.ABORTED, "the reports ended without a goodbye"))

    async def ReportExit(self, request: pb.ExitRequest, context: Context) -> pb.ExitReply:
        async with _refusals_as_status(context):
            check_name("a launch id", request.launch_id)
            if (driver := self._jobs.find(request.job)) is None:
                return pb.ExitReply()
            with driver.event() as now:
                driver.job.process_exited(request.launch_id, request.detail, now)
            await driver.settled(EXIT_STORE_TIMEOUT_S)
            return driver.job.exit_reply(request.launch_id)

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusReply:
        async with _refusals_as_status(context):
            now = self._jobs.now()
            names = [request.job] if request.job else sorted(self._jobs.drivers)
            statuses = [self._jobs.get(name).job.status(now) for name in names]
            if request.job and statuses[0] is None:
                raise no_such_job(request.job)
            reply = pb.StatusReply(jobs=[status for status in statuses if status is not None])
            for status in reply.jobs:
                status.record.ClearField("secret")
            return reply

    async def Evict(self, request: pb.EvictRequest, context: Context) -> pb.EvictReply:
        async with _refusals_as_status(context):
            check_name("a member id", request.member)
            driver = self._jobs.get(request.job)
            with driver.event() as now:
                driver.job.evict(request.member, now)
            await _stored(driver, "eviction")
            return pb.EvictReply()

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortReply:
        async with _refusals_as_status(context):
            driver = self._jobs.get(request.job)
            with driver.event():
                driver.job.abort(request.detail)
            await _stored(driver, "abort")
            return pb.AbortReply()


def _garbled() -> Refusal:
    return Refusal(Code.INVALID_ARGUMENT, "a message on the stream was not a Report")


async def _stored(driver: Driver, what: str) -> None:
    if not await driver.settled(OPERATOR_STORE_TIMEOUT_S):
        sentence = (
            f"the controller cannot reach its store, and will complete the {what} once it can"
        )
        raise Refusal(Code.ABORTED, sentence)
