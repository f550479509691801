"""Lays the RDMA rails of one link, over a connection on which both ends have proved the secret.

1. The listener sends the addresses of its ports.
2. For each pair of ports, the dialler sends its end of a queue pair, and the listener its own.
3. The dialler writes through each, and says which ones carried the write.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from elastic_comm import _engine
from elastic_comm.config import Config
from elastic_comm.host.handshake import Connection, Refused
from elastic_comm.host.rdma_choice import RAILS_MAX, Address, Outlet, pair_up
from elastic_comm.host.rdma_ports import INFINIBAND

PROOF_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class Rail:
    port: str
    native: _engine.Rail


class Bundle:
    """The rails to one peer, by their place among the pairs of ports."""

    def __init__(
        self, config: Config, outlets: Sequence[Outlet], devices: dict[str, _engine.RdmaDevice]
    ) -> None:
        self._config, self._outlets, self._devices = config, outlets, devices
        self.yard = _engine.Yard()
        self.rails: dict[int, Rail] = {}
        self.replaced: list[Rail] = []
        self.places = 0  # Known to the dialler alone.
        self.problem = "no two ports have the same link layer"

    async def dial(self, connection: Connection, patience: float) -> list[Rail]:
        """Returns the rails that it has added."""
        theirs = [Address(*entry) for entry in (await connection.receive())["ports"]]
        pairs = pair_up([outlet.address for outlet in self._outlets], theirs[:RAILS_MAX])
        self.places, laid = len(pairs), {}
        for place, (own, other) in enumerate(pairs):
            if place in self.rails:
                continue
            outlet = self._outlets[own]
            request = {"place": place, "port": other, "gid": outlet.address.gid}
            if rail := await self._offer(connection, outlet, request, theirs[other].gid):
                laid[place] = rail
        proved = await self._prove(laid, patience)
        connection.send({"keep": list(proved), "problem": self.problem[:200]})
        await connection.receive()
        return self._adopt(proved)

    async def answer(self, connection: Connection) -> list[Rail]:
        connection.send({"ports": [outlet.address for outlet in self._outlets]})
        laid = {}
        while "keep" not in (request := await connection.receive()):
            if request["place"] not in range(RAILS_MAX):
                raise Refused("there are too many rails")
            try:
                outlet = self._outlets[request["port"]]
                rail = await self._lay(outlet)
                await _connect(rail, outlet, request["endpoint"], request["gid"])
            except OSError as problem:
                connection.send({"problem": f"{outlet.port.name}: {problem.strerror}"[:200]})
            else:
                laid[request["place"]] = rail
                connection.send({"endpoint": rail.native.endpoint})
        self.problem = str(request["problem"])
        added = self._adopt({place: laid[place] for place in request["keep"]})
        connection.send({})
        return added

    async def _offer(
        self, connection: Connection, outlet: Outlet, request: dict[str, Any], gid: int
    ) -> Rail | None:
        try:
            rail = await self._lay(outlet)
        except OSError as problem:
            self.problem = f"{outlet.port.name}: {problem.strerror}"
            return None
        connection.send(request | {"endpoint": rail.native.endpoint})
        answer = await connection.receive()
        if "problem" in answer:
            self.problem = f"the peer's {answer['problem']}"
            return None
        try:
            await _connect(rail, outlet, answer["endpoint"], gid)
        except OSError as problem:
            self.problem = f"{outlet.port.name}: {problem.strerror}"
            return None
        return rail

    async def _lay(self, outlet: Outlet) -> Rail:
        config, port = self._config, outlet.port
        settings = config.ib_service_level, config.ib_traffic_class, config.ib_timeout
        device = self._devices[port.device]
        native = await asyncio.to_thread(
            self.yard.lay, device, port.number, outlet.gid.index, *settings
        )
        return Rail(port.name, native)

    async def _prove(self, laid: dict[int, Rail], patience: float) -> dict[int, Rail]:
        for rail in laid.values():
            rail.native.begin_proof()
        deadline, proved = time.monotonic() + patience, {}
        for place, rail in laid.items():
            while not (ended := rail.native.proof_has_ended()) and time.monotonic() < deadline:
                await asyncio.sleep(PROOF_POLL_SECONDS)
            if ended and not rail.native.failure:
                proved[place] = rail
            else:
                cause = rail.native.failure or "no answer"
                self.problem = f"{rail.port}: a write did not reach the peer ({cause})"
        return proved

    def _adopt(self, rails: dict[int, Rail]) -> list[Rail]:
        for place, rail in rails.items():
            if old := self.rails.get(place):
                old.native.condemn()
                self.replaced.append(old)
            self.rails[place] = rail
            self.yard.hand_over(rail.native)
        return list(rails.values())


async def _connect(rail: Rail, outlet: Outlet, endpoint: Sequence[int], gid: int) -> None:
    own = outlet.address
    same_subnet = own.link_layer == INFINIBAND and own.gid >> 64 == gid >> 64
    # On RoCE this waits for the peer's hardware address.
    route = None if same_subnet else list(gid.to_bytes(16))
    await asyncio.to_thread(rail.native.connect, tuple(endpoint), route)
