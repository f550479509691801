"""Three etcd members and two controllers on loopback, with default timing."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from support.services import ControllerProcess, Etcd, free_port
from support.workers import until


def together(action, services):
    """Members of an etcd cluster become healthy only once enough of them run."""
    with ThreadPoolExecutor() as threads:
        list(threads.map(action, services))


class ControlPlane:
    def __init__(self, tmp_path):
        peers = {f"member{n}": f"http://127.0.0.1:{free_port()}" for n in range(3)}
        cluster = ",".join(f"{name}={url}" for name, url in peers.items())
        self.etcd = [
            Etcd(
                tmp_path,
                f"--name={name}",
                f"--listen-peer-urls={url}",
                f"--initial-advertise-peer-urls={url}",
                clustering=[f"--initial-cluster={cluster}"],
            )
            for name, url in peers.items()
        ]
        urls = ",".join(member.url for member in self.etcd)
        self.controllers = [ControllerProcess("--etcd", urls, "--health-port", 0) for _ in range(2)]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            together(stack.enter_context, self.etcd)
            together(stack.enter_context, self.controllers)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def heal(self):
        """Thaws what is frozen, and starts what has ended."""
        for tier in (self.etcd, self.controllers):
            for each in tier:
                each.thaw()
            together(lambda each: each.start(), [e for e in tier if e.process.poll() is not None])
        for controller in self.controllers:
            until(lambda c=controller: c.is_healthy("readiness"), "a ready controller")

    @property
    def address(self):
        return ",".join(controller.address for controller in self.controllers)

    def roles(self):
        """The leader and the standby. Neither may be frozen."""

        def leader():
            alive = [each for each in self.controllers if each.process.poll() is None]
            leading = [each for each in alive if each.is_healthy("leader")]
            return leading[0] if len(leading) == 1 else None

        found = until(leader, "a leader")
        return found, next(each for each in self.controllers if each is not found)

    def etcd_leader(self):
        def leads(member):
            status = member.call("maintenance/status")
            return status.get("leader") == status["header"]["member_id"]

        return until(lambda: next(filter(leads, self.etcd), None), "a leader of etcd")

    def status(self, job):
        def answer():
            with contextlib.suppress(grpc.RpcError):  # The leader has changed meanwhile.
                return self.roles()[0].status(job)

        return until(answer, "a status")
