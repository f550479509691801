"""A worker that speaks only the control protocol.

As a program, `light_worker.py ADDRESS ID SIZE` attaches, and holds the GIL for as many seconds as
each line of its input says.
"""

import asyncio
import contextlib
import ctypes
import sys
import time

import grpc

from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto.control_pb2_grpc import ControllerStub

JOB = "job"
WAIT_SECONDS = 20
OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # A connection of its own, as in a process of its own.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
]


class LightWorker:
    def __init__(self, address, name, size=0, job=JOB, run_id="", options=(), **spec):
        member = pb.Member(id=name, host="host-a", launch_id=f"launch-{name}")
        spec = pb.JobSpec(size=size, **spec)
        self.report = pb.Report(job=job, run_id=run_id, member=member, spec=spec)
        self.view = None
        self.channel = grpc.aio.insecure_channel(address, [*OPTIONS, *options])

    async def attach(self):
        self.call = ControllerStub(self.channel).Attach(wait_for_ready=True)
        await self.send()

    async def send(self, **fields):
        self.report.MergeFrom(pb.Report(**fields))
        await self.call.write(self.report)

    async def until(self, condition):
        """Reads views until one satisfies the condition."""
        async with asyncio.timeout(WAIT_SECONDS):
            while self.view is None or not condition(self.view):
                self.view = await self.call.read()
                assert self.view is not grpc.aio.EOF
        return self.view

    async def adopt(self, generation):
        record = (await self.until(lambda view: view.record.generation >= generation)).record
        for field in ("fault", "intent", "cast", "decided", "sightings"):
            self.report.ClearField(field)
        await self.send(generation=record.generation, run_id=record.run_id, holder=True)
        return record

    async def shrink(self, cast=0, **fields):
        await self.send(
            intent=pb.Report.SHRINK, cast=pb.Vote(number=cast), decided=pb.Vote(), **fields
        )

    async def ending(self):
        """Reads to the end of the stream, and returns its status code and details."""
        async with asyncio.timeout(WAIT_SECONDS):
            with contextlib.suppress(grpc.aio.AioRpcError):
                while (view := await self.call.read()) is not grpc.aio.EOF:
                    self.view = view
            return await self.call.code(), await self.call.details()


def main(address, name, size):
    report = pb.Report(job=JOB, member=pb.Member(id=name, host="host-b"))
    report.spec.size = int(size)

    def reports():
        yield report
        for line in sys.stdin:
            ctypes.PyDLL(None).sleep(int(line))  # PyDLL keeps the GIL during the call.
            print("awake", flush=True)
        time.sleep(WAIT_SECONDS)

    with grpc.insecure_channel(address, OPTIONS) as channel:
        for _ in ControllerStub(channel).Attach(reports()):
            pass


if __name__ == "__main__":
    main(*sys.argv[1:])
