"""Hosts as network namespaces on one bridge, none of which reaches the machine's own network.

    with Cluster() as cluster:
        a, b = cluster.add_host(), cluster.add_host(megabits=1000)
        with cluster.switch.entered(), ControllerProcess(...):   # Started and called in there.
        job.start(on, a.path, function, argument, init=False)    # function(comm, argument) on a.

Host n has 192.0.2.n and 2001:db8::n on eth0, and the switch has 192.0.2.254 and 2001:db8::254.
"""

import contextlib
import ctypes
import json
import os
import subprocess

import pytest

from support.services import require_program
from support.workers import start_fork_server

CLONE_NEWNET = 0x40000000
SWITCH_IPV4, SWITCH_IPV6 = "192.0.2.254", "2001:db8::254"


def enter(path):
    """Moves the calling thread, and the threads and processes that it starts from now on."""
    with open(path) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {path}")


def on(path, function, *arguments):
    enter(path)
    import elastic_comm as ec

    with ec.init() as comm:
        return function(comm, *arguments)


class Host:
    """The namespace lasts as long as a process that ends with this one."""

    def __init__(self, name):
        self.name = name
        require_program("ip", "apt-get install iproute2")
        self._holder = subprocess.Popen(
            ["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        with contextlib.suppress(BrokenPipeError):
            self._holder.stdin.write(b".")
        if not self._holder.stdout.read(1):
            self.close()
            give_up = pytest.fail if os.environ.get("REQUIRE_PROGRAMS") == "1" else pytest.skip
            give_up("cannot make a network namespace: run as root, or under `unshare -r`")
        self.pid = self._holder.pid
        self.path = f"/proc/{self.pid}/ns/net"
        self.run("ip link set lo up")

    def command(self, *words):
        return ["nsenter", f"--net={self.path}", *map(str, words)]

    def run(self, line):
        return subprocess.check_output(self.command(*line.split()), text=True, timeout=30)

    @contextlib.contextmanager
    def entered(self):
        start_fork_server()  # Or all later workers might be born in here.
        with open("/proc/thread-self/ns/net") as home:
            enter(self.path)
            try:
                yield self
            finally:
                enter(f"/proc/self/fd/{home.fileno()}")

    def sent_bytes(self, interface="eth0"):
        [link] = json.loads(self.run(f"ip -json -stats link show {interface}"))
        return link["stats64"]["tx"]["bytes"]

    def close(self):
        self._holder.kill()
        self._holder.communicate()


class Cluster:
    def __enter__(self):
        self.hosts, self.switch = [], Host("switch")
        self.switch.run("ip link add br0 up type bridge mcast_snooping 0")
        self.switch.run(f"ip address add {SWITCH_IPV4}/24 dev br0")
        self.switch.run(f"ip address add {SWITCH_IPV6}/64 dev br0 nodad")
        return self

    def __exit__(self, *_):
        for host in (*self.hosts, self.switch):
            host.close()

    def add_host(self, *, ipv4=True, ipv6=False, megabits=None, docker=False):
        """`megabits` limits what the host can send in a second."""
        number = len(self.hosts) + 1
        host = Host(f"host{number}")
        self.hosts.append(host)
        host.ipv4, host.ipv6 = f"192.0.2.{number}", f"2001:db8::{number}"
        if docker:  # Unroutable, the same on every host, and listed first.
            host.run("ip link add docker0 up type bridge")
            host.run("ip address add 172.17.0.1/16 dev docker0")
        peer = f"peer name eth0 mtu 9000 netns {host.pid}"
        self.switch.run(f"ip link add {host.name} up mtu 9000 master br0 type veth {peer}")
        host.run("ip link set eth0 up")
        if ipv4:
            host.run(f"ip address add {host.ipv4}/24 dev eth0")
        if ipv6:
            host.run(f"ip address add {host.ipv6}/64 dev eth0 nodad")
        if megabits:
            host.run(f"tc qdisc add dev eth0 root tbf rate {megabits}mbit burst 512kb latency 50ms")
        return host
