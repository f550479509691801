"""Real etcd and controller processes on loopback."""

import collections
import contextlib
import json
import os
import random
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest

from elastic_comm.proto import control_pb2 as pb
from support import forked

START_TIMEOUT = 60
CLAIMS_MAX = 100

_claims = collections.deque()


def require_program(name, how_to_get):
    """Returns the program's path. Without it the test skips, or fails under REQUIRE_PROGRAMS=1."""
    path = shutil.which(name)
    if path is None:
        give_up = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") == "1" else pytest.skip
        give_up(f"{name} is not installed: {how_to_get}")
    return path


def free_port():
    """One that stays free: the kernel hands it to nobody, and nor do other test processes."""
    kernels = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    first, last = map(int, kernels)
    ports = range(10_000, first) or range(last + 1, 1 << 16) or range(first, last)
    for port in random.SystemRandom().sample(ports, min(len(ports), 100)):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            with socket.socket(socket.AF_UNIX) as claim:
                claim.bind(f"\0elastic-comm-test-port-{port}")
                _claims.append(claim.detach())
            if len(_claims) > CLAIMS_MAX:
                os.close(_claims.popleft())
            return port
    raise RuntimeError("there is no free port")


def http_get(url, body=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, body, timeout=5) as response:
        return response.read().decode()


def await_stop(pid):
    """After SIGSTOP all threads run on, until the one that takes the signal gets a core."""
    stat, deadline = Path(f"/proc/{pid}/stat"), time.monotonic() + START_TIMEOUT
    while stat.read_text().rpartition(")")[2].split()[0] != "T":
        assert time.monotonic() < deadline, f"process {pid} does not stop"
        time.sleep(0.001)


def without_sanitizers():
    """The environment for a service, which has no engine in it."""
    return {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}


class _Service:
    process = None

    def __enter__(self):
        self._log = tempfile.TemporaryFile("a+")
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self._log.close()

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        """What it has written to stderr, across restarts."""
        descriptor = self._log.fileno()
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        await_stop(self.pid)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self):
        """With SIGTERM. Returns the exit status."""
        self.process.terminate()
        status = self.process.wait(START_TIMEOUT)
        self.kill()
        return status

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.wait()
            if self.process.stdout:
                self.process.stdout.close()


class Etcd(_Service):
    """One etcd member. `start` after `kill` brings it back with its data, on the same port."""

    # A lone member elects itself after one timeout.
    ALONE = (
        "--listen-peer-urls=http://127.0.0.1:0",
        "--heartbeat-interval=20",
        "--election-timeout=100",
    )

    def __init__(self, tmp_path, *options, clustering=ALONE, other_url=None):
        self._program = require_program("etcd", "apt-get install etcd-server")
        self.url = f"http://127.0.0.1:{free_port()}"
        self._data_dir = tempfile.mkdtemp(prefix="etcd-", dir=tmp_path)
        self._options = [*clustering, *options]
        self._urls = ",".join(filter(None, [self.url, other_url]))

    def call(self, path, **request):
        """Through etcd's JSON gateway, as in `call("kv/compaction", revision=5)`."""
        return json.loads(http_get(f"{self.url}/v3/{path}", json.dumps(request).encode()))

    def start(self):
        command = [
            self._program,
            f"--data-dir={self._data_dir}",
            f"--listen-client-urls={self._urls}",
            f"--advertise-client-urls={self.url}",
            *self._options,
        ]
        self.process = subprocess.Popen(
            command, env=without_sanitizers(), stdout=self._log, stderr=self._log
        )
        deadline = time.monotonic() + START_TIMEOUT
        while not self._healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"etcd did not start:\n{self.log}")
            time.sleep(0.05)

    def _healthy(self):
        try:
            return json.loads(http_get(f"{self.url}/health"))["health"] == "true"
        except OSError:
            return False


class ControllerProcess(_Service):
    """`elastic-comm controller ARGS`. `start` after `kill` brings it back on the same port."""

    def __init__(self, *cli_args, env=None):
        self.address = f"127.0.0.1:{free_port()}"
        self.metrics_address = self.health_address = None
        self._arguments = [str(argument) for argument in cli_args]
        self._env = without_sanitizers() | (env or {})

    def start(self):
        command = [*forked.PROGRAM, "controller", "--listen", self.address, *self._arguments]
        self.process = forked.popen(
            command, env=self._env, stdout=subprocess.PIPE, stderr=self._log
        )
        self.address = self._announced("listening on ")
        if "--metrics-port" in self._arguments:
            self.metrics_address = self._announced("metrics on ")
        if "--health-port" in self._arguments:
            self.health_address = self._announced("health on ")

    def _announced(self, prefix):
        ready, _, _ = select.select([self.process.stdout], [], [], START_TIMEOUT)
        line = self.process.stdout.readline().decode() if ready else ""
        if not line.startswith(prefix):
            raise RuntimeError(f"the controller did not start:\n{line}{self.log}")
        return line.removeprefix(prefix).strip()

    def is_healthy(self, service):
        import grpc
        from grpc_health.v1 import health_pb2, health_pb2_grpc

        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(self.health_address or self.address, options) as channel:
            request = health_pb2.HealthCheckRequest(service=service)
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=10)
        return reply.status == reply.SERVING

    def status(self, job):
        """The job's JobStatus, which is empty while the controller knows no such job."""
        import grpc

        from elastic_comm.proto.control_pb2_grpc import ControllerStub

        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(self.address, options) as channel:
            reply = ControllerStub(channel).Status(pb.StatusRequest(), timeout=10)
        return next((each for each in reply.jobs if each.record.job == job), pb.JobStatus())
