"""Many hosts of one kind, and the network that their ranks would use."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from elastic_comm.algorithms.topology import Network, Topology
from elastic_comm.errors import ConfigError
from elastic_comm.hardware.machine import Gpu, Machine, Nic
from elastic_comm.hardware.rdma_choice import RAILS_MAX

GPUS_MAX = 32_768


class ClusterNetwork(NamedTuple):
    transport: str
    nics: tuple[Nic, ...]  # Those that a host's ranks use.
    host_gbits: float
    rank_gbits: float  # Of the rank that has the least.


@dataclass(frozen=True)
class Cluster:
    """A rank for each GPU. The hosts are filled in turn, so only the last may have fewer."""

    machine: Machine
    size: int
    transports: tuple[str, ...]

    def __post_init__(self) -> None:
        if not self.machine.gpus:
            raise ConfigError(
                f"{self.machine.host} has no GPU; describe one that has with --like or --load"
            )

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """Those that are in use on a full host."""
        return self.machine.gpus[: self.size]

    @property
    def hosts(self) -> int:
        return -(-self.size // len(self.gpus))

    @cached_property
    def topology(self) -> Topology:
        hosts = tuple(rank // len(self.gpus) for rank in range(self.size))
        domains = hosts if "shm" in self.transports else tuple(range(self.size))
        if self.hosts == 1:
            return Topology(domains, hosts, is_whole=True)
        transport, _, *rates = self.network
        network = Network(transport == "rdma", *rates)
        return Topology(domains, hosts, network=network, is_whole=True)

    @cached_property
    def network(self) -> ClusterNetwork:
        """Over RDMA each rank uses its nearest devices. Over TCP all use one interface."""
        usable = self.machine.usable_nics()
        over_rdma = any(nic.rdma for nic in usable) and "rdma" in self.transports
        if not usable or not (over_rdma or "tcp" in self.transports):
            lack = "tcp is not among the transports" if usable else "it has no NIC that is up"
            raise ConfigError(f"hosts like {self.machine.host} cannot be joined: {lack}")
        fastest = max((nic for nic in self.machine.nics if nic.up), key=lambda nic: nic.gbits or 0)
        nearest = [self.nics_of(local_rank) for local_rank in range(len(self.gpus))]
        by_rank = nearest if over_rdma else [[fastest]]
        nics = tuple(dict.fromkeys(nic for each in by_rank for nic in each))
        if unknown := [nic.name for nic in nics if not nic.gbits]:
            raise ConfigError(
                f"the rate of {', '.join(unknown)} is not known; give it with --gbits"
            )
        rates = [sum(nic.gbits or 0 for nic in each) for each in (nics, *by_rank)]
        return ClusterNetwork("rdma" if over_rdma else "tcp", nics, rates[0], min(rates))

    def nics_of(self, local_rank: int) -> list[Nic]:
        """As `choose_endpoints` deals them out."""
        nearest = self.machine.nearest_nics(self.gpus[local_rank])
        first = RAILS_MAX * local_rank % len(nearest)
        return (nearest[first:] + nearest[:first])[:RAILS_MAX]
