"""Times a large job's move to the standby after the leader is killed, and then its finish.

    python benchmarks/controller_crowd.py [--members 1024]

Each member is a worker's real session, with its search for the leader and its copy of the record,
but has no data links. All run in this process. Nobody may be removed.
"""

import argparse
import asyncio
import gc
import logging
import resource
import sys
import tempfile
import time
from pathlib import Path

import uvloop
from controller_machine import member

from elastic_comm.config import Config
from elastic_comm.membership.lifecycle import End, Lifecycle
from elastic_comm.membership.session import Session
from elastic_comm.proto import control_pb2 as pb

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from support.services import ControllerProcess, Etcd

WAIT_SECONDS = 60


class Member:
    def __init__(self, config: Config, index: int) -> None:
        spec = pb.JobSpec(size=config.size, heartbeat_timeout=config.heartbeat_timeout)
        self.lifecycle = Lifecycle(config.job, "", member(index), spec)
        self.report, self.end = self.lifecycle.report, self.lifecycle.end
        self.session = Session(config, self)
        self.task = asyncio.create_task(self.session.run())

    def on_view(self, view: pb.View) -> None:
        if self.lifecycle.on_view(view) and self.lifecycle.frozen:
            self.session.send()

    async def accompany(self, channel: object) -> None:
        pass


async def until_all(members: list[Member], generation: int) -> None:
    async with asyncio.timeout(WAIT_SECONDS):
        while any(each.lifecycle.generation < generation for each in members):
            assert not any(each.lifecycle.exit_reason for each in members)
            await asyncio.sleep(0.05)


async def measure(config: Config, leader: ControllerProcess, standby: ControllerProcess) -> None:
    began = time.perf_counter()
    members = [Member(config, index) for index in range(config.size)]
    await until_all(members, 1)
    print(f"{config.size:,} members started in {time.perf_counter() - began:.1f} s", flush=True)
    await asyncio.sleep(1)

    began = time.perf_counter()
    leader.kill()
    for each in members:  # A group that has stopped is the one that would lose the late.
        each.lifecycle.ask(pb.Report.SHRINK)
    await until_all(members, 2)
    print(f"the standby re-formed them {time.perf_counter() - began:.1f} s after the kill")
    assert len(standby.status(config.job).record.members) == config.size

    began = time.perf_counter()
    for each in members:
        each.end(End.CLOSED, "")
        each.session.send()
    await asyncio.wait_for(asyncio.gather(*(each.task for each in members)), WAIT_SECONDS)
    print(f"all goodbyes were stored in {time.perf_counter() - began:.1f} s")
    assert standby.status(config.job).record.outcome == pb.FINISHED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--members", type=int, default=1024)
    parser.add_argument("--heartbeat-timeout", type=float, default=30)
    options = parser.parse_args()
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    logging.getLogger("elastic_comm").setLevel(logging.ERROR)
    gc.set_threshold(1_000_000)  # The members would each have a heap of their own.
    with tempfile.TemporaryDirectory() as directory, Etcd(directory) as etcd:
        arguments = ("--etcd", etcd.url, "--heartbeat-timeout", options.heartbeat_timeout)
        with ControllerProcess(*arguments) as leader, ControllerProcess(*arguments) as standby:
            config = Config(
                controller=f"{leader.address},{standby.address}",
                size=options.members,
                heartbeat_timeout=options.heartbeat_timeout,
                connect_timeout=WAIT_SECONDS,
            )
            uvloop.run(measure(config, leader, standby))


if __name__ == "__main__":
    main()
