"""Whether workers really get RDMA. Without it a job runs on over TCP, and is merely slow."""

from collections.abc import Iterator, Sequence

from elastic_comm.backend.members import transports
from elastic_comm.config import Config
from elastic_comm.core import _engine
from elastic_comm.errors import ConfigError
from elastic_comm.hardware.rdma_choice import choose_gid
from elastic_comm.hardware.rdma_ports import Port
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.tools.doctor.findings import Finding, listed, or_ok, problem, warning


def check_devices(config: Config, ports: Sequence[Port]) -> list[Finding]:
    active = [port for port in ports if port.active]
    if not active or "rdma" not in config.transports:
        return []
    devices = list(dict.fromkeys(port.device for port in active))
    findings = [*_without_gid(config, active), *_unusable(devices)]
    return or_ok(findings, "rdma", f"{listed(devices)} can be opened")


def check_links(members: Sequence[pb.Member], rank: int, fallbacks: int) -> Iterator[Finding]:
    """`fallbacks` counts the times that this rank had to do without RDMA."""
    hosts_with = {member.host for member in members if "rdma" in transports(member)}
    if "rdma" not in transports(members[rank]):
        if hosts_with - {members[rank].host}:
            yield warning(
                "rdma",
                "workers have no RDMA, unlike those on other hosts, and so use TCP",
                "See this host's other findings. In a container, pass /dev/infiniband.",
            )
    elif fallbacks:
        yield problem(
            "rdma",
            "some links use TCP, since no rail carried a trial write",
            "The warnings on stderr name the peers and the cause. For RoCE, see that both ends' "
            "GIDs can reach each other, that their MTUs agree, and that UDP port 4791 is open.",
        )


def _without_gid(config: Config, ports: Sequence[Port]) -> Iterator[Finding]:
    unset = "Unset ELASTIC_COMM_IB_GID_INDEX and NCCL_IB_GID_INDEX; workers then find the index."
    try:
        lacking = [port for port in ports if not choose_gid(config, port)]
    except ConfigError as error:
        yield problem("rdma", str(error), unset)
        return
    if misdirected := [port.name for port in lacking if port.best_gid()]:
        yield problem("rdma", f"the GID index that is set is empty on {listed(misdirected)}", unset)
    if bare := [port.name for port in lacking if not port.best_gid()]:
        yield warning(
            "rdma", f"there is no GID on {listed(bare)}", "Give its interface an address."
        )


def _unusable(devices: Sequence[str]) -> Iterator[Finding]:
    causes: dict[str, list[str]] = {}
    for device in devices:
        if cause := why_unusable(device):
            causes.setdefault(cause, []).append(device)
    for cause, names in causes.items():
        yield problem(
            "rdma",
            f"{listed(names)} cannot be opened: {cause}",
            "Install libibverbs and the card's provider (ibverbs-providers or rdma-core), and let "
            "this user, or container, open /dev/infiniband.",
        )


def why_unusable(device: str) -> str:
    try:
        _engine.RdmaDevice.open(device)
    except OSError as error:
        return error.strerror or str(error)
    return ""
