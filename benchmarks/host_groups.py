"""Starts each library's ranks in the way that suits it, with all traffic on loopback."""

import contextlib
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from elastic_comm.tools.bench.local import environment_without_job, launcher_command, stop

OURS, MPI, GLOO = "elastic-comm", "Open MPI", "Gloo"
WORKER = str(Path(__file__).with_name("host_worker.py"))
WAIT_SECONDS = 180
ISOLATED = "HOST_PEERS_ISOLATED"
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class GroupFailed(Exception):
    pass


def isolate_network():
    """Open MPI listens on every interface whatever it is told, so leave it none but loopback.

    Where the system allows, this program starts again in a network namespace of its own.
    """
    if os.environ.get(ISOLATED):
        with socket.socket() as any_socket:  # As `ip link set lo up`, which images may lack.
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        return
    unshare = ["unshare", "--net", *["--map-root-user"] * (os.geteuid() != 0)]
    if (
        shutil.which("unshare")
        and not subprocess.run([*unshare, "true"], capture_output=True).returncode
    ):
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], {**os.environ, ISOLATED: "1"})
    print(
        "no network namespace can be made, so Open MPI listens on every interface", file=sys.stderr
    )


def mpirun(ranks, transport):
    program = shutil.which("mpirun", path=Path(sys.executable).parent) or "mpirun"
    command = [program, "-n", str(ranks)]
    command += ["--allow-run-as-root"] * (os.geteuid() == 0)
    settings = {"pml": "ob1", "btl": "self,sm" if transport == "shm" else "self,tcp"}
    settings["btl_tcp_if_include"] = "lo"
    if ranks > len(os.sched_getaffinity(0)):
        # Its ranks would otherwise spin through their whole time slices.
        command += ["--oversubscribe", "--bind-to", "none"]
        settings["mpi_yield_when_idle"] = "1"
    else:
        command += ["--use-hwthread-cpus", "--bind-to", "hwthread", "--map-by", "core"]
    for name, value in settings.items():
        command += ["--mca", name, value]
    return command


def launches(contender, ranks, transport):
    """Commands, each with its own variables. A contender may also be an algorithm of ours."""
    if contender == MPI:
        return [([*mpirun(ranks, transport), sys.executable, WORKER, "mpi"], {})]
    if contender == GLOO:
        shared = {"WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, WORKER, "gloo"]
        return [(command, {**shared, "RANK": str(rank)}) for rank in range(ranks)]
    settings = {
        "ELASTIC_COMM_TRANSPORTS": transport,
        "ELASTIC_COMM_ALGO": "auto" if contender == OURS else contender,
        "ELASTIC_COMM_ADDRESS": "127.0.0.1",
    }
    return [([*launcher_command(ranks), WORKER, OURS], settings)]


class Group(contextlib.ExitStack):
    """A contender's ranks. They stay for a whole run, so that contenders can take quick turns."""

    def __init__(self, contender, ranks, transport):
        super().__init__()
        self.contender, self.ranks, self.transport = contender, ranks, transport
        self.processes, self.workers = [], []

    def start(self):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))  # Private to this user.
        self.log = self.enter_context((folder / "log").open("w+"))
        self.listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self.listener.bind(str(folder / "socket"))
        self.listener.listen(self.ranks)
        self.listener.settimeout(0.5)
        for command, settings in launches(self.contender, self.ranks, self.transport):
            process = subprocess.Popen(
                [*command, str(folder)],
                env={**environment_without_job(), "OMP_NUM_THREADS": "1", **settings},
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
            )
            self.processes.append(self.enter_context(process))
            self.callback(stop, process)
        self.callback(self._dismiss)

    def wait_until_ready(self):
        """Returns the library's name and version."""
        deadline = time.monotonic() + WAIT_SECONDS
        while len(self.workers) < self.ranks:
            if time.monotonic() > deadline or any(p.poll() is not None for p in self.processes):
                raise self._failure("did not start")
            with contextlib.suppress(TimeoutError):
                self.workers.append(Connection(self.listener.accept()[0].detach()))
        return self._answers()[0]

    def measure(self, collective, nbytes, seconds):
        for worker in self.workers:
            worker.send((collective, nbytes, seconds))
        times, wrong = zip(*self._answers(), strict=True)
        if sum(wrong):
            raise self._failure(f"got {sum(wrong)} elements wrong in {collective} of {nbytes} B")
        return times[0]

    def _answers(self):
        try:
            answers = [worker.recv() for worker in self.workers if worker.poll(WAIT_SECONDS)]
        except (EOFError, OSError):
            raise self._failure("ended") from None
        if len(answers) < self.ranks:
            raise self._failure("did not answer")
        return answers

    def _dismiss(self):
        for worker in self.workers:
            with contextlib.suppress(OSError), worker:
                worker.send(None)
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5 if self.workers else 0)

    def _failure(self, what):
        output = Path(self.log.name).read_text(errors="replace")[-3000:]
        return GroupFailed(
            f"{output}{self.contender} ({self.ranks} ranks, {self.transport}) {what}"
        )
