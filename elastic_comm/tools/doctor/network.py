"""Checks of the address that a worker would offer, and of whether other ports answer."""

import asyncio
import errno
import ipaddress
import socket
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from elastic_comm.config import Config
from elastic_comm.config.parsers import split_address
from elastic_comm.errors import ConfigError
from elastic_comm.hardware import addresses
from elastic_comm.hardware.machine import Machine
from elastic_comm.tools.doctor.findings import Finding, listed, or_ok, problem, warning

PROBE_SECONDS = 2.5  # Long enough for TCP to repeat a lost first packet.
FASTER_FACTOR = 4
CHOOSE_INTERFACE = "ELASTIC_COMM_INTERFACE or NCCL_SOCKET_IFNAME"
# Container and VM runtimes give these the same private addresses on every host.
_LOCAL_BRIDGES = ("docker", "br-", "virbr", "lxcbr", "lxdbr", "podman", "cni-podman")
_NO_ROUTE = (errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


class Answer(Enum):
    OPEN = "answers"
    SILENT = "does not answer"
    REFUSED = "refuses connections"
    NO_ROUTE = "has no route from here"
    UNKNOWN_NAME = "has a name that cannot be looked up"


class PortProbe(NamedTuple):
    address: str
    answer: Answer
    own_address: str = ""  # Of this end, where it was open.


def probe_ports(targets: Sequence[str]) -> list[PortProbe]:
    """Opens and closes a TCP connection to each `host:port`, all at once."""

    async def all_at_once() -> list[PortProbe]:
        return await asyncio.gather(*map(_probe, targets))

    # Unlike asyncio.run, this does not wait for a name look-up that hangs.
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(all_at_once())
    finally:
        loop.close()


async def _probe(address: str) -> PortProbe:
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            _, writer = await asyncio.open_connection(*split_address(address))
    except TimeoutError:
        return PortProbe(address, Answer.SILENT)
    except (socket.gaierror, UnicodeError):
        return PortProbe(address, Answer.UNKNOWN_NAME)
    except OSError as error:
        return PortProbe(address, Answer.NO_ROUTE if error.errno in _NO_ROUTE else Answer.REFUSED)
    own = writer.get_extra_info("sockname")[0]
    writer.transport.abort()
    return PortProbe(address, Answer.OPEN, own)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.partition("%")[0]).is_loopback
    except ValueError:
        return host == "localhost"


def check_controller(probes: Sequence[PortProbe]) -> list[Finding]:
    fixes = {
        Answer.SILENT: "Open that TCP port in the firewalls, and see that its host is up.",
        Answer.REFUSED: "Start `elastic-comm controller` there, with --listen on that address.",
        Answer.NO_ROUTE: "Name the controller by an address on a network that this host is on.",
        Answer.UNKNOWN_NAME: "Correct ELASTIC_COMM_CONTROLLER, or this host's DNS.",
    }
    reached = [each.address for each in probes if each.answer is Answer.OPEN]
    failures = (
        (warning if reached else problem)("controller", f"{address} {answer.value}", fixes[answer])
        for address, answer, _ in probes
        if answer is not Answer.OPEN
    )
    return or_ok(failures, "controller", f"{listed(reached)} accepts connections") if probes else []


def check_interface(config: Config, machine: Machine, routed: str | None) -> list[Finding]:
    """`routed` is this host's address on its way to the controller, where one has answered."""
    chosen = config.address or addresses.own_or_nccl(config, "interface", "NCCL_SOCKET_IFNAME")
    present = addresses.interfaces()
    try:
        offered = addresses.candidates(config, routed or "127.0.0.1")
        listeners = addresses.listen(offered, config.port_range)
    except ConfigError as error:
        fix = f"Correct that setting, or remove it. This host has {_shown(present)}."
        return [problem("interface", str(error), fix)]
    offered = [listener.getsockname()[0] for listener in listeners]
    for listener in listeners:
        listener.close()
    findings = list(_few_ports(config, machine))
    if not (chosen or routed):
        summary = f"workers will take the one that reaches the controller, of {_shown(present)}"
        return or_ok(findings, "interface", summary)
    names = [name for name, own in present.items() if set(own) & set(offered)]
    local_job = routed is not None and is_loopback(routed)
    if not local_job:
        findings += _unreachable(names, offered, routed)
        findings += _slower(names, machine, present)
    return or_ok(findings, "interface", f"workers offer {listed(offered)} ({listed(names)})")


def _shown(present: dict[str, list[str]]) -> str:
    return listed(f"{name} ({own[0]})" for name, own in present.items()) or "no address"


def _few_ports(config: Config, machine: Machine) -> Iterator[Finding]:
    low, high = config.port_range or (0, 65535)
    if high - low + 1 < len(machine.gpus):
        yield warning(
            "interface",
            f"port_range {low}-{high} has fewer ports than this host's {len(machine.gpus)} GPUs",
            "Widen it, here and in the firewall: each worker listens on a port of its own.",
        )


def _unreachable(names: Sequence[str], offered: Sequence[str], routed: str | None) -> list[Finding]:
    if not all(map(is_loopback, offered)) and not (
        names and all(name.startswith(_LOCAL_BRIDGES) for name in names)
    ):
        return []
    report = problem if routed and routed not in offered else warning
    return [
        report(
            "interface",
            f"workers would offer only {listed(offered)} ({listed(names) or 'lo'}), which other "
            "hosts cannot reach",
            f"Name the cluster's network in {CHOOSE_INTERFACE}, and unset ELASTIC_COMM_ADDRESS.",
        )
    ]


def _slower(
    names: Sequence[str], machine: Machine, present: dict[str, list[str]]
) -> Iterator[Finding]:
    if any(nic.rdma for nic in machine.usable_nics()):
        return  # TCP then carries next to nothing.
    rates = {nic.name: nic.gbits for nic in machine.nics if nic.gbits and nic.name in present}
    used = max((rates[name] for name in names if name in rates), default=None)
    if used and rates[best := max(rates, key=rates.__getitem__)] >= FASTER_FACTOR * used:
        yield warning(
            "interface",
            f"workers would use {listed(names)} at {used:g} Gbit/s, while {best} has "
            f"{rates[best]:g}",
            f"If the other hosts are on its network too, set ELASTIC_COMM_INTERFACE={best}.",
        )
