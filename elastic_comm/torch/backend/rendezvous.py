"""From PyTorch's store to a communicator whose ranks are PyTorch's."""

import contextlib
import itertools
import json
import os
import socket
import uuid
from dataclasses import replace
from typing import Any, NamedTuple

import torch.distributed as dist

from elastic_comm.api.communicator import Communicator
from elastic_comm.api.integration import Integration, join, start_controller
from elastic_comm.config import Config
from elastic_comm.config.limits import NAME_LENGTH_MAX, SECONDS_MAX
from elastic_comm.config.parsers import join_address
from elastic_comm.errors import ConfigError
from elastic_comm.launcher.torchrun import backend_job
from elastic_comm.security.sealing import Recipient, seal
from elastic_comm.security.tokens import JOB_PREFIX, configured_tokens, new_token
from elastic_comm.util.boot import boot_id

# A controller serves every group that this process leads, until the process ends.
_controllers: dict[str, tuple[str, str]] = {}  # For each host to listen on: address and token.


class Arrival(NamedTuple):
    host: str
    network: str  # Equal where ranks share a loopback interface.
    store_address: str | None  # The store's host, as this rank reaches it.
    controller: str | None
    public_key: str


def connect(
    store: Any, rank: int, size: int, timeout: float, gpu: int | None, *, is_default: bool
) -> Communicator:
    """Rank 0 hears from all ranks, starts a controller unless one is set, and tells them."""
    config = Config.load()
    # The sizes and the run are those of an elastic job, and SIGTERM ends a script as usual.
    config = replace(config, size=size, min_size=size, max_size=size, run_id=None)
    config = replace(config, leave_on_sigterm=False, timeout=min(timeout, SECONDS_MAX))
    if size == 1:
        return join(replace(config, controller=None), gpu)
    agreed = _agree(store, rank, size, config, is_default)
    comm = join(agreed, gpu)
    if agreed.controller != config.controller:
        Integration(comm).expect_controller_to_end()
    return comm


def _agree(store: Any, rank: int, size: int, config: Config, is_default: bool) -> Config:
    host = config.host or socket.gethostname()
    recipient = Recipient()  # PyTorch's store lets anybody read, so the token is sealed.
    own = Arrival(
        host, _network(), _store_address(store), _usable_controller(config), recipient.public_key
    )
    # A store may outlive a group, and torchrun's outlives the workers that it restarts.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    prefix = f"elastic-comm/{attempt}/{store.add(f'elastic-comm/{attempt}/count/{rank}', 1)}"
    store.set(f"{prefix}/{rank}", json.dumps(own))
    if rank == 0:
        try:
            arrivals = [_await_arrival(store, prefix, other) for other in range(size)]
            plan = _plan(arrivals, config, is_default)
            if token := plan.pop("token", None):
                plan["has_token"] = True
                for other, arrival in enumerate(arrivals):
                    store.set(f"{prefix}/token/{other}", seal(token, arrival.public_key))
        except Exception as problem:
            store.set(f"{prefix}/plan", json.dumps({"error": str(problem)}))
            raise
        store.set(f"{prefix}/plan", json.dumps(plan))
    plan = json.loads(store.get(f"{prefix}/plan"))
    if "error" in plan:
        raise dist.DistBackendError(f"rank 0 could not start the group: {plan['error']}")
    if "has_token" in plan:
        token = recipient.unseal(store.get(f"{prefix}/token/{rank}"))
        config = replace(config, token=token, token_file=None, tls=False)
    first, host = max(node for node in plan["nodes"] if node[0] <= rank)
    return replace(
        config, controller=plan["controller"], job=plan["job"], host=host, local_rank=rank - first
    )


def _await_arrival(store: Any, prefix: str, rank: int) -> Arrival:
    try:
        return Arrival(*json.loads(store.get(f"{prefix}/{rank}")))
    except RuntimeError as problem:
        raise dist.DistStoreError(f"rank {rank} has not arrived: {problem}") from None


def _usable_controller(config: Config) -> str | None:
    """One job's token would not admit the backend's job, which has another name."""
    for_one_job = any(token.startswith(JOB_PREFIX) for token in configured_tokens(config))
    return None if for_one_job else config.controller


def _plan(arrivals: list[Arrival], config: Config, is_default: bool) -> dict[str, Any]:
    # The launcher looks for the job by its name. Without one, two jobs may share a controller.
    suffix = "" if config.launch_id and is_default else uuid.uuid4().hex[:8]
    plan = {
        "job": backend_job(config.job, suffix),
        "nodes": number_nodes([arrival.host for arrival in arrivals]),
        "controller": arrivals[0].controller,
    }
    if not plan["controller"] or any(each.controller != plan["controller"] for each in arrivals):
        plan["controller"], plan["token"] = _controller(_listen_host(arrivals, config), config)
    return plan


def number_nodes(hosts: list[str]) -> list[tuple[int, str]]:
    """The first rank and the name of each run of ranks on one host.

    The controller ranks its members by their host's name, so where that is not PyTorch's order,
    the names start with a number.
    """
    runs = [(rank, host) for rank, host in enumerate(hosts) if not rank or host != hosts[rank - 1]]
    if all(left[1] < right[1] for left, right in itertools.pairwise(runs)):
        return runs
    width = len(str(len(runs) - 1))
    return [
        (first, f"node {number:0{width}} ({host})"[:NAME_LENGTH_MAX])
        for number, (first, host) in enumerate(runs)
    ]


def _network() -> str:
    return f"{boot_id()}/{os.stat('/proc/self/ns/net').st_ino}"


def _store_address(store: Any) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    with contextlib.suppress(OSError, AttributeError):
        found = socket.getaddrinfo(store.host, None, type=socket.SOCK_DGRAM)
        return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])
    return None


def _listen_host(arrivals: list[Arrival], config: Config) -> str:
    """Rank 0 asks a remote rank, since its own host's name may resolve to loopback."""
    remote = next((each for each in arrivals if each.network != arrivals[0].network), None)
    if config.address or remote is None:
        return config.address or "127.0.0.1"
    if remote.store_address is None:
        raise ConfigError(
            "the ranks are on several hosts, and their store has no address that would show the "
            "way to rank 0: set ELASTIC_COMM_ADDRESS there, or ELASTIC_COMM_CONTROLLER"
        )
    return _own_address(remote.store_address)


def address_towards(store: Any) -> str:
    """This host's, on its way to the store. A store without an address is on this host."""
    return _own_address(_store_address(store) or "127.0.0.1")


def _own_address(peer: str) -> str:
    family = socket.AF_INET6 if ":" in peer else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 1))  # Looks the route up, and sends nothing.
        return str(probe.getsockname()[0])


def _controller(host: str, config: Config) -> tuple[str, str]:
    if host not in _controllers:
        token = new_token()
        options = {"listen": join_address(host, 0), "heartbeat_timeout": config.heartbeat_timeout}
        _controllers[host] = start_controller(token, config.timeout, **options), token
    return _controllers[host]
