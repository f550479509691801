"""A worker's session with a real controller."""

import asyncio
import contextlib

from light_worker import JOB, WAIT_SECONDS
from support.relay import Relay

from elastic_comm.config import Config
from elastic_comm.controller.rpc.server import serve
from elastic_comm.membership.session import Session
from elastic_comm.proto import control_pb2 as pb


class InitialMember:
    def __init__(self):
        self.attachments = asyncio.Semaphore(0)

    def report(self):
        return pb.Report(job=JOB, member=pb.Member(id="a"), spec=pb.JobSpec(size=2))

    def on_view(self, view):
        pass

    async def accompany(self, channel):
        self.attachments.release()
        # As gRPC does, when a cancellation meets a call that failed before its first answer.
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()


async def test_it_attaches_again_although_its_telemetry_swallows_a_cancellation():
    async with serve(listen="127.0.0.1:0") as server, asyncio.timeout(WAIT_SECONDS):
        with Relay(server.address) as relay:
            initial_member = InitialMember()
            talking = asyncio.create_task(
                Session(Config(controller=relay.address), initial_member).run()
            )
            await initial_member.attachments.acquire()
            relay.reset()
            await initial_member.attachments.acquire()
            talking.cancel()
            await asyncio.wait([talking])
    assert talking.cancelled()
