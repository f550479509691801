"""What a script that was written for torchrun expects of its launcher."""

import socket
from contextlib import suppress
from dataclasses import dataclass

from elastic_comm.config.limits import NAME_LENGTH_MAX
from elastic_comm.errors import ConfigError

DEFAULT_MASTER_PORT = 29500
WORKERS_MAX = 1024  # On one host.
# They speak of the whole job, which a launcher knows only if it is the only one, or is told.
GLOBAL_VARIABLES = (
    *("RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT"),
)


def backend_job(job: str, suffix: str = "") -> str:
    """The job of the PyTorch backend's groups. A script may be in `job` itself as well."""
    ending = f".torch-{suffix}" if suffix else ".torch"
    return job[: NAME_LENGTH_MAX - len(ending)] + ending


@dataclass(frozen=True)
class Nodes:
    """torchrun's options for a fixed set of hosts."""

    count: int = 1
    rank: int | None = None
    master_address: str | None = None
    master_port: int | None = None

    def __post_init__(self) -> None:
        if self.count > 1 and (self.rank is None or not self.master_address):
            raise ConfigError(
                f"--nnodes {self.count} needs --node-rank and --master-addr, "
                "or PET_NODE_RANK and PET_MASTER_ADDR"
            )
        if (self.rank or 0) >= self.count:
            raise ConfigError(
                f"--node-rank or PET_NODE_RANK ({self.rank}) must be below --nnodes ({self.count})"
            )


class Rendezvous:
    """The place where `init_process_group` meets: rank 0 serves a store there."""

    def __init__(self, nodes: Nodes, workers: int) -> None:
        self._nodes, self._workers = nodes, workers
        # Bound but not listening, it keeps the port from everybody but a server that asks for it.
        self._reservation = _reusable_socket()
        self._port = nodes.master_port or DEFAULT_MASTER_PORT
        if nodes.count == 1 and not nodes.master_port:
            self._reservation.bind(("127.0.0.1", 0))
            self._port = self._reservation.getsockname()[1]

    def close(self) -> None:
        self._reservation.close()

    def is_served(self) -> bool:
        with suppress(OSError), _reusable_socket() as probe:
            probe.bind(("127.0.0.1", self._port))
            return False
        return True

    def global_variables(self, local_rank: int) -> dict[str, str]:
        nodes, node = self._nodes, self._nodes.rank or 0
        rank, size = node * self._workers + local_rank, nodes.count * self._workers
        master = nodes.master_address or "127.0.0.1", self._port
        values = rank, size, node, nodes.count, rank, size, *master
        return dict(zip(GLOBAL_VARIABLES, map(str, values), strict=True))

    def local_variables(
        self, local_rank: int, job: str, restarts: int, max_restarts: int
    ) -> dict[str, str]:
        return {
            "LOCAL_RANK": str(local_rank),
            "LOCAL_WORLD_SIZE": str(self._workers),
            "ROLE_NAME": "default",
            "TORCHELASTIC_RUN_ID": job,
            "TORCHELASTIC_RESTART_COUNT": str(restarts),
            "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }


def _reusable_socket() -> socket.socket:
    reusable = socket.socket()
    reusable.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reusable
