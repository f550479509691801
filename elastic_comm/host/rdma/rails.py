"""Lays the RDMA rails of one link, over a connection on which both ends have proved the secret.

1. The listener sends the addresses of its ports.
2. The dialler sends its end of a queue pair for each pair of ports, and the listener its own.
3. The dialler writes through each, and says which ones carried the write.
"""

import asyncio
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass

from elastic_comm.config import Config
from elastic_comm.core import _engine
from elastic_comm.hardware.rdma_choice import RAILS_MAX, Address, Outlet, pair_up
from elastic_comm.hardware.rdma_ports import INFINIBAND
from elastic_comm.host.handshake import Connection, Refused

PROOF_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class Rail:
    id: int
    port: str
    native: _engine.Rail


# A rail with its port, and the GID and the endpoint of its other end.
_Ends = tuple[Rail, Outlet, int, Sequence[int]]


def lay(
    yard: _engine.Yard, device: _engine.RdmaDevice, outlet: Outlet, rail_id: int, config: Config
) -> _engine.Rail:
    settings = config.ib_service_level, config.ib_traffic_class, config.ib_timeout
    return yard.lay(device, rail_id, outlet.port.number, outlet.gid.index, *settings)


class Bundle:
    """The rails to one peer, by their place among the pairs of ports."""

    def __init__(
        self, config: Config, outlets: Sequence[Outlet], devices: dict[str, _engine.RdmaDevice]
    ) -> None:
        self._config, self._outlets, self._devices = config, outlets, devices
        self.yard = _engine.Yard()
        self.rails: dict[int, Rail] = {}
        self.replaced: list[Rail] = []
        self.places = 0
        self._ids = itertools.count()
        self.problem = "no two ports have the same link layer"

    async def dial(self, connection: Connection, patience: float) -> list[Rail]:
        """Returns the rails that it has added. Each end connects within `patience`, if at all."""
        theirs = [Address(*entry) for entry in (await connection.receive())["ports"]]
        pairs = pair_up([outlet.address for outlet in self._outlets], theirs[:RAILS_MAX])
        self.places, offered = len(pairs), {}
        for place, (own, other) in enumerate(pairs):
            outlet = self._outlets[own]
            if place not in self.rails and (rail := await self._lay(outlet, next(self._ids))):
                offered[place] = rail, outlet, theirs[other].gid
                offer = {"place": place, "id": rail.id, "port": other, "gid": outlet.address.gid}
                connection.send(offer | {"endpoint": rail.native.endpoint})
        connection.send({"places": self.places, "patience": patience})
        answered = {}
        for place, (rail, outlet, gid) in offered.items():
            if endpoint := (answer := await connection.receive()).get("endpoint"):
                answered[place] = rail, outlet, gid, endpoint
            else:
                self.problem = f"the peer's {answer['problem']}"
        proved = await self._prove(await self._connect(answered, patience), patience)
        connection.send({"keep": list(proved), "problem": self.problem[:200]})
        await connection.receive()
        return self._adopt(proved)

    async def answer(self, connection: Connection) -> list[Rail]:
        connection.send({"ports": [outlet.address for outlet in self._outlets]})
        places, laid = [], {}
        while "place" in (offer := await connection.receive()):
            places.append(offer["place"])
            if len(places) > RAILS_MAX:
                raise Refused("there are too many rails")
            outlet = self._outlets[offer["port"]]
            if rail := await self._lay(outlet, offer["id"]):
                laid[offer["place"]] = rail, outlet, offer["gid"], offer["endpoint"]
        self.places = offer["places"]
        connected = await self._connect(laid, offer["patience"])
        for place in places:
            if place in connected:
                connection.send({"endpoint": connected[place].native.endpoint})
            else:
                connection.send({"problem": self.problem[:200]})
        verdict = await connection.receive()
        self.problem = str(verdict["problem"])
        added = self._adopt({place: connected[place] for place in verdict["keep"]})
        connection.send({})
        return added

    async def _lay(self, outlet: Outlet, rail_id: int) -> Rail | None:
        port = outlet.port
        where = self.yard, self._devices[port.device], outlet, rail_id
        try:
            return Rail(rail_id, port.name, await asyncio.to_thread(lay, *where, self._config))
        except OSError as problem:
            self.problem = f"{port.name}: {problem.strerror}"
            return None

    async def _connect(self, ends: dict[int, _Ends], patience: float) -> dict[int, Rail]:
        """All at once, since on RoCE each waits up to a second for the peer's hardware address."""
        connected = {}

        async def connect(place: int) -> None:
            rail, outlet, gid, endpoint = ends[place]
            own = outlet.address
            same_subnet = own.link_layer == INFINIBAND and own.gid >> 64 == gid >> 64
            route = tuple(endpoint), list(gid.to_bytes(16)), same_subnet
            try:
                await asyncio.wait_for(asyncio.to_thread(rail.native.connect, *route), patience)
                connected[place] = rail
            except OSError as problem:
                self.problem = f"{rail.port}: {problem.strerror or 'found no route to the peer'}"

        await asyncio.gather(*map(connect, ends))
        return connected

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
                self.replaced.append(old)
            self.rails[place] = rail
            self.yard.hand_over(rail.native)
        return list(rails.values())
