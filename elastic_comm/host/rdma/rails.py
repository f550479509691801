"""Connects the RDMA rails of one link, over a connection on which both ends have proved the secret.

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
from elastic_comm.hardware.rdma_choice import RAILS_MAX, Address, RdmaEndpoint, pair_up
from elastic_comm.hardware.rdma_ports import INFINIBAND
from elastic_comm.host.handshake import Connection, Refused

PROOF_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class Rail:
    id: int
    port: str
    native: _engine.Rail


# A rail with its own endpoint, and the GID and the queue pair of its other end.
_Ends = tuple[Rail, RdmaEndpoint, int, Sequence[int]]


def create_rail(
    link_state: _engine.RdmaLinkState,
    device: _engine.RdmaDevice,
    endpoint: RdmaEndpoint,
    rail_id: int,
    config: Config,
) -> _engine.Rail:
    settings = config.ib_service_level, config.ib_traffic_class, config.ib_timeout
    return link_state.create_rail(
        device, rail_id, endpoint.port.number, endpoint.gid.index, *settings
    )


class RailSet:
    """The rails to one peer, by their index among the pairs of ports."""

    def __init__(
        self,
        config: Config,
        endpoints: Sequence[RdmaEndpoint],
        devices: dict[str, _engine.RdmaDevice],
    ) -> None:
        self._config, self._endpoints, self._devices = config, endpoints, devices
        self.native = _engine.RdmaLinkState()
        self.rails: dict[int, Rail] = {}
        self.replaced: list[Rail] = []
        self.places = 0
        self._ids = itertools.count()
        self.problem = "no two ports have the same link layer"

    async def dial(self, connection: Connection, timeout: float) -> list[Rail]:
        """Returns the rails that it has added. Each end connects within `timeout`, if at all."""
        theirs = [Address(*entry) for entry in (await connection.receive())["ports"]]
        pairs = pair_up([endpoint.address for endpoint in self._endpoints], theirs[:RAILS_MAX])
        self.places, offered = len(pairs), {}
        for place, (own, other) in enumerate(pairs):
            endpoint = self._endpoints[own]
            if place not in self.rails and (rail := await self._create(endpoint, next(self._ids))):
                offered[place] = rail, endpoint, theirs[other].gid
                offer = {"place": place, "id": rail.id, "port": other, "gid": endpoint.address.gid}
                connection.send(offer | {"endpoint": rail.native.endpoint})
        connection.send({"places": self.places, "patience": timeout})
        answered = {}
        for place, (rail, endpoint, gid) in offered.items():
            if queue_pair := (answer := await connection.receive()).get("endpoint"):
                answered[place] = rail, endpoint, gid, queue_pair
            else:
                self.problem = f"the peer's {answer['problem']}"
        proved = await self._prove(await self._connect(answered, timeout), timeout)
        connection.send({"keep": list(proved), "problem": self.problem[:200]})
        await connection.receive()
        return self._adopt(proved)

    async def answer(self, connection: Connection) -> list[Rail]:
        connection.send({"ports": [endpoint.address for endpoint in self._endpoints]})
        places, created = [], {}
        while "place" in (offer := await connection.receive()):
            places.append(offer["place"])
            if len(places) > RAILS_MAX:
                raise Refused("there are too many rails")
            endpoint = self._endpoints[offer["port"]]
            if rail := await self._create(endpoint, offer["id"]):
                created[offer["place"]] = rail, endpoint, offer["gid"], offer["endpoint"]
        self.places = offer["places"]
        connected = await self._connect(created, offer["patience"])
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

    async def _create(self, endpoint: RdmaEndpoint, rail_id: int) -> Rail | None:
        port = endpoint.port
        where = self.native, self._devices[port.device], endpoint, rail_id
        try:
            return Rail(
                rail_id, port.name, await asyncio.to_thread(create_rail, *where, self._config)
            )
        except OSError as problem:
            self.problem = f"{port.name}: {problem.strerror}"
            return None

    async def _connect(self, ends: dict[int, _Ends], timeout: float) -> dict[int, Rail]:
        """All at once, since on RoCE each waits up to a second for the peer's hardware address."""
        connected = {}

        async def connect(place: int) -> None:
            rail, endpoint, gid, queue_pair = ends[place]
            own = endpoint.address
            same_subnet = own.link_layer == INFINIBAND and own.gid >> 64 == gid >> 64
            route = tuple(queue_pair), list(gid.to_bytes(16)), same_subnet
            try:
                await asyncio.wait_for(asyncio.to_thread(rail.native.connect, *route), timeout)
                connected[place] = rail
            except OSError as problem:
                self.problem = f"{rail.port}: {problem.strerror or 'found no route to the peer'}"

        await asyncio.gather(*map(connect, ends))
        return connected

    async def _prove(self, created: dict[int, Rail], timeout: float) -> dict[int, Rail]:
        for rail in created.values():
            rail.native.begin_proof()
        deadline, proved = time.monotonic() + timeout, {}
        for place, rail in created.items():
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
            self.native.hand_over(rail.native)
        return list(rails.values())
