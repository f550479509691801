"""Makes the links to members with which no memory is shared. Runs on the control thread.

Such a link has two TCP connections, for data and for notices. Where both ends have RDMA, they first
connect rails, and the data connection is then only the last resort. Without rails, large calls on
GPU arrays add further connections, the stripes of engine/transport/stripes.h.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

from elastic_comm.backend.members import may_use, peer_id, tcp_addresses, transports
from elastic_comm.core import _engine
from elastic_comm.host.handshake import Connection, Refused
from elastic_comm.host.rdma.rails import RailSet
from elastic_comm.host.rdma.transport import CONNECT_TIMEOUT_SECONDS, OUTAGE_SECONDS, Rdma
from elastic_comm.proto import control_pb2 as pb

STRIPE_KIND = "strand"  # As a hello names the connection of a stripe.

REPAIR_KIND = "mend"  # Likewise, one on which failed rails are reported or replaced.
HEAD_START_SECONDS = 0.1

# Takes a connection, the peer, the connection's kind, and details as keywords.
Introduce = Callable[..., Awaitable[None]]


class RemoteLinks:
    def __init__(self, engine: _engine.Engine, rdma: Rdma, introduce: Introduce) -> None:
        self._engine, self._rdma, self._introduce = engine, rdma, introduce
        self._halves: dict[str, tuple[Connection, RailSet | None, asyncio.Event]] = {}

    async def dial(self, own: pb.Member, peer: pb.Member, link_timeout: float) -> None:
        data, address, link = await self._reach(peer, "data")
        with closing(data):
            if rail_set := self._rail_set(own, peer):
                # Three such waits must leave time to go on without rails.
                await rail_set.dial(data, min(link_timeout / 6, CONNECT_TIMEOUT_SECONDS))
                rail_set = self._if_usable(rail_set, own, peer)
            with closing(await self._open(address, peer, "side", link)) as side:
                self._attach(own, peer, side, data, rail_set)
        if rail_set:
            self._watch(link, rail_set, peer, is_dialler=True)

    def _watch(self, link: str, rail_set: RailSet, peer: pb.Member, is_dialler: bool) -> None:
        async def reach() -> Connection:
            connection, _, _ = await self._reach(peer, REPAIR_KIND, link=link)
            return connection

        self._rdma.watch(link, rail_set, peer.host, reach, is_dialler)

    async def dial_stripe(self, peer: pb.Member, number: int) -> Connection:
        connection, _, _ = await self._reach(peer, STRIPE_KIND, number=str(number))
        return connection

    async def answer(
        self, connection: Connection, hello: dict[str, Any], own: pb.Member, peer: pb.Member
    ) -> None:
        link = hello["pair"]
        if hello["kind"] == REPAIR_KIND:
            connection.send({})
            return await self._rdma.answer_repair(hello["link"], connection)
        if hello["kind"] == "side":
            data, rail_set, taken = self._halves.pop(link)
            connection.send({})
            self._attach(own, peer, connection, data, rail_set)
            if rail_set:
                self._watch(link, rail_set, peer, is_dialler=False)
            return taken.set()
        connection.send({})
        if rail_set := self._rail_set(own, peer):
            await rail_set.answer(connection)
            rail_set = self._if_usable(rail_set, own, peer)
        taken = asyncio.Event()
        self._halves[link] = connection, rail_set, taken
        try:
            await taken.wait()
        except asyncio.CancelledError:
            # Its time ran out just as the engine took it. An error would now go into the data.
            if not taken.is_set():
                raise
        finally:
            self._halves.pop(link, None)

    def _rail_set(self, own: pb.Member, peer: pb.Member) -> RailSet | None:
        if may_use("rdma", own, peer):
            return self._rdma.new_rail_set()
        if "rdma" in transports(own):
            self._rdma.note_fallback(peer.host, "the peer has none to use")
        return None

    def _if_usable(self, rail_set: RailSet, own: pb.Member, peer: pb.Member) -> RailSet | None:
        if rail_set.rails:
            return rail_set
        if not may_use("tcp", own, peer):
            raise Refused(f"RDMA does not work, and TCP is not allowed: {rail_set.problem}")
        self._rdma.note_fallback(peer.host, rail_set.problem)
        return rail_set if rail_set.places else None  # Its rails may yet come.

    def _attach(
        self,
        own: pb.Member,
        peer: pb.Member,
        side: Connection,
        data: Connection,
        rail_set: RailSet | None,
    ) -> None:
        ends = peer_id(peer.id), side.socket.fileno(), data.socket.fileno()
        if rail_set:
            rail_set.native.attach(self._engine, *ends, may_use("tcp", own, peer), OUTAGE_SECONDS)
        else:
            self._engine.attach_tcp(*ends)

    async def _open(
        self, address: str, peer: pb.Member, kind: str, link: str, /, **details: str
    ) -> Connection:
        connection = await Connection.to_tcp(address)
        try:
            await self._introduce(connection, peer, kind, pair=link, **details)
        except BaseException:
            connection.close()
            raise
        return connection

    async def _reach(
        self, peer: pb.Member, kind: str, **details: str
    ) -> tuple[Connection, str, str]:
        """Returns the first connection that proves the peer, its address and its link id."""
        waiting, winner = tcp_addresses(peer), None
        attempts: dict[asyncio.Task[Connection], tuple[str, str]] = {}
        try:
            while winner is None:
                if waiting:
                    address, link = waiting.pop(0), uuid.uuid4().hex
                    opening = asyncio.create_task(self._open(address, peer, kind, link, **details))
                    attempts[opening] = address, link
                if not (running := [attempt for attempt in attempts if not attempt.done()]):
                    raise _most_telling([attempt.exception() for attempt in attempts])
                timeout = HEAD_START_SECONDS if waiting else None
                await asyncio.wait(running, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                winner = next((a for a in attempts if a.done() and not a.exception()), None)
            return winner.result(), *attempts[winner]
        finally:
            for attempt in attempts:
                if attempt is not winner and not attempt.cancel() and not attempt.exception():
                    attempt.result().close()


def _most_telling(problems: list[BaseException | None]) -> BaseException:
    """A refusal means that the peer is gone, so it counts only if no address says otherwise."""
    raised = [problem for problem in problems if problem]
    return next(
        (each for each in raised if not isinstance(each, ConnectionRefusedError)), raised[0]
    )
