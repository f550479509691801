"""What somebody gets from a running job who knows all about it but its secret."""

import asyncio
import base64
import contextlib
import logging
import os
import socket
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support.commands import Command
from support.services import ControllerProcess, http_get
from support.workers import LONG_TIMEOUTS, Job, hear, heard, results, tell, until

import elastic_comm as ec
from elastic_comm.config import Config
from elastic_comm.host.handshake import UNAUTHENTICATED_MAX, Connection, Refused
from elastic_comm.membership.finder import ask
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.security.tokens import job_token, new_token

TOKEN = new_token()


def train_until_told(log):
    logging.basicConfig(filename=log, level=logging.DEBUG)
    with ec.init() as comm:
        agent = comm._worker.agent
        agent.links.offers["window"] = os.memfd_create("window")  # As the GPU path does.
        tell(agent.lifecycle.view.record.secret)
        for step in comm.steps(10**9):
            with step:
                assert comm.all_reduce(np.ones(1)) == comm.size
                time.sleep(0.02)
                if heard() and hear():
                    step.stop()
            assert step.committed, "a step was lost"
        return comm.size


class Running:
    def __init__(self, controller, job, log):
        self.controller, self.job, self.log = controller, job, log
        self.workers = [self.add(size=2), self.add(size=2)]
        [self.secret] = {worker.hear() for worker in self.workers}
        self.record = asyncio.run(self.status()).jobs[0].record

    def add(self, **settings):
        return self.job.start(train_until_told, self.log, init=False, **settings)

    async def status(self):
        config = Config(controller=self.controller.address, token=TOKEN)
        return await ask(config, "Status", pb.StatusRequest(job=self.job.name))

    def hello(self, kind):
        listener, dialler = self.record.members
        ids = {"run": self.record.run_id, "from": dialler.id, "to": listener.id}
        return ids | {"kind": kind, "generation": 1, "pair": "p", "name": "window"}

    async def connect(self, kind):
        member = self.record.members[0]
        if kind in ("data", "side"):
            return closing(await Connection.to_tcp(member.tcp_address))
        return closing(Connection.to_unix(member.unix_socket))


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    arguments = ("--metrics-port", 0, "--heartbeat-timeout", 20)
    settings = {"job": "j", "token": job_token(TOKEN, "j"), **LONG_TIMEOUTS}
    with (
        ControllerProcess(*arguments, env={"ELASTIC_COMM_TOKEN": TOKEN}) as controller,
        Job(controller.address, **settings) as job,
    ):
        running = Running(controller, job, tmp_path_factory.mktemp("log") / "workers.log")
        yield running
        running.workers[0].tell(True)
        assert set(results(running.workers)) == {len(running.workers)}


@pytest.mark.parametrize("kind", ["data", "side", "shm", "fetch"])
@pytest.mark.parametrize("trick", ["no proof", "a guess", "the listener's own proof"])
async def test_a_stranger_gets_no_link_and_no_descriptor(running, kind, trick):
    with await running.connect(kind) as stranger:
        stranger.send(running.hello(kind) | {"nonce": "0"})
        challenge = await stranger.receive()
        proofs = {"no proof": None, "a guess": "0" * 64}
        stranger.send({"proof": proofs.get(trick, challenge["proof"])})
        with pytest.raises(Refused, match="does not know the run's secret"):
            await stranger.receive()
        with pytest.raises(Refused, match="closed"):
            await stranger.receive()
        assert stranger.descriptors == []


async def test_the_secret_opens_it_but_a_recording_of_that_does_not(running):
    recording = []
    with await running.connect("fetch") as member:
        send = member.send
        member.send = lambda message, *rest: (recording.append(message), send(message, *rest))
        await member.introduce(running.hello("fetch"), running.secret)
        assert len(member.descriptors) == 1
    with await running.connect("fetch") as stranger:
        with pytest.raises(Refused, match="does not know the run's secret"):
            for message in recording:
                stranger.send(message)
                await stranger.receive()
        assert stranger.descriptors == []


async def test_a_dialler_gives_a_false_listener_nothing():
    dialler, listener = map(Connection, socket.socketpair())

    async def dial():
        with closing(dialler), pytest.raises(Refused, match="listener does not know"):
            await dialler.introduce({"kind": "shm"}, b"right", [0])

    async def listen():
        with closing(listener):
            with pytest.raises(Refused, match="closed"):
                await listener.challenge(await listener.receive(), b"wrong")
            assert listener.descriptors == []

    await asyncio.gather(dial(), listen())


def test_no_secret_shows_in_a_log_a_metric_a_report_or_a_command_line(running, tmp_path):
    controller = running.controller
    environment = {"ELASTIC_COMM_TOKEN": TOKEN, "ELASTIC_COMM_CONTROLLER": controller.address}
    shown = [asyncio.run(running.status()).SerializeToString()]
    for arguments in (["status", "--json"], ["dump", "--job", "j"]):
        with Command(*arguments, env=environment, cwd=tmp_path) as command:
            assert command.wait() == 0
            shown.append(command.output.encode())
    shown += [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    pages = [f"{member.metrics_address}/metrics" for member in running.record.members]
    pages += [f"{controller.metrics_address}/{path}" for path in ("metrics", "targets")]
    shown += [http_get(f"http://{page}").encode() for page in pages]
    shown += [Path(f"/proc/{p.pid}/cmdline").read_bytes() for p in (controller, *running.workers)]
    shown += [controller.log.encode(), running.log.read_bytes()]

    assert len(running.secret) == 32 and all(shown)
    spellings = [running.secret, running.secret.hex().encode(), base64.b64encode(running.secret)]
    spellings += [repr(running.secret)[2:-1].encode(), TOKEN.encode()]
    spellings.append(job_token(TOKEN, "j").rpartition(".")[2].encode())
    assert not [each for each in spellings if any(each in text for text in shown)]


def test_silent_connections_keep_no_joiner_out(running):
    host, port = running.record.members[0].tcp_address.split(":")
    with contextlib.ExitStack() as stack:
        silent = [
            stack.enter_context(socket.create_connection((host, port), timeout=20))
            for _ in range(UNAUTHENTICATED_MAX + 50)
        ]
        assert silent[0].recv(1) == b""
        running.workers.append(running.add(transports="cuda,tcp"))
        until(lambda: len(asyncio.run(running.status()).jobs[0].record.members) == 3)
        until(lambda: asyncio.run(running.status()).jobs[0].members[2].holder)
