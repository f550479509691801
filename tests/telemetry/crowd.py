"""Hundreds of members in one process. They speak the control protocol, and make their times up."""

import asyncio
import contextlib
import random

import grpc
from support.workers import WAIT_SECONDS

from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto import telemetry_pb2 as tpb
from elastic_comm.proto.control_pb2_grpc import ControllerStub
from elastic_comm.proto.telemetry_pb2_grpc import TelemetryStub


@contextlib.asynccontextmanager
async def connections(address):
    """Yields a function that opens one, as each worker's process would."""
    options, channels = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)], []

    def connect():
        channels.append(grpc.aio.insecure_channel(address, options))
        return channels[-1]

    try:
        yield connect
    finally:
        await asyncio.gather(*(channel.close() for channel in channels))


class Member:
    def __init__(self, channel, job, name, host, size=0):
        member = pb.Member(id=name, host=host, metrics_address=f"{name}:1")
        self.report = pb.Report(job=job, member=member, spec=pb.JobSpec(size=size))
        self._attach = ControllerStub(channel).Attach()
        self._telemetry = TelemetryStub(channel)
        self._watch = self._telemetry.Watch()

    async def arrive(self, **fields):
        await self.say(**fields)
        hello = tpb.Hello(member=self.report.member.id)
        await self._watch.write(tpb.Sample(job=self.report.job, hello=hello))

    async def say(self, **fields):
        self.report.MergeFrom(pb.Report(**fields))
        await self._attach.write(self.report)

    async def adopt(self):
        while True:
            # A joiner also hears of the generation before its own.
            record = (await self._attach.read()).record
            admitted = any(each.id == self.report.member.id for each in record.members)
            if admitted and record.generation > self.report.generation:
                break
        self.report.ClearField("intent")
        await self.say(generation=record.generation, run_id=record.run_id, holder=True)

    async def depart(self, reason):
        await self.say(goodbye=reason)
        while await self._attach.read() is not grpc.aio.EOF:
            pass
        self._watch.cancel()

    async def measure(self, number, compute, slowest):
        compute *= random.uniform(0.99, 1.01)
        interval = tpb.Window(
            number=number,
            step_seconds=slowest + 0.012,
            compute_seconds=compute,
            mean_compute_seconds=compute,
            waiting_seconds=max(slowest - compute, 0),
            transfer_seconds=0.012,
            load=1,
        )
        await self._watch.write(tpb.Sample(generation=self.report.generation, window=interval))

    async def await_everybodys_interval(self, number):
        async with asyncio.timeout(WAIT_SECONDS):
            while True:
                reply = await self._telemetry.Inspect(tpb.InspectRequest(job=self.report.job))
                if all(each.window.number == number for each in reply.jobs[0].members):
                    return
                await asyncio.sleep(0.01)


async def start_job(connect, job, hosts):
    members = [Member(connect(), job, f"m{n}", host, len(hosts)) for n, host in enumerate(hosts)]
    for member in members:
        await member.arrive()
    await asyncio.gather(*(member.adopt() for member in members))
    return members


async def train(members, factors, intervals=8):
    """`factors` says by rank who is slow."""
    slowest = 0.08 * max([1, *factors.values()])
    for number in range(1, intervals + 1):
        for rank, member in enumerate(members):
            await member.measure(number, 0.08 * factors.get(rank, 1), slowest)
        # The controller judges without a member whose stream is a few intervals behind.
        await members[0].await_everybodys_interval(number)
    await asyncio.gather(
        *(each.say(position=pb.Position(steps=10 * intervals)) for each in members)
    )
