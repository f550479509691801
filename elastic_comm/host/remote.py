"""Makes the links to members with which no memory is shared. Runs on the control thread.

Such a link has two TCP connections, for data and for notices. Where both ends have RDMA, they first
lay rails, and the data connection is then only the last resort. Without RDMA, large calls on GPU
arrays add further connections, the stripes of engine/core/stripe_pool.h.
"""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import Any

from elastic_comm.backend.members import may_use, peer_id, tcp_addresses, transports
from elastic_comm.core import _engine
from elastic_comm.host.handshake import Connection, Refused
from elastic_comm.host.rdma.rails import Bundle
from elastic_comm.host.rdma.transport import PATIENCE_SECONDS, Rdma
from elastic_comm.proto import control_pb2 as pb

STRIPE_KIND = "strand"  # As a hello names the connection of a stripe.

HEAD_START_SECONDS = 0.1

# Takes a connection, the peer, the connection's kind, and details as keywords.
Introduce = Callable[..., Awaitable[None]]


class RemoteLinks:
    def __init__(self, engine: _engine.Engine, rdma: Rdma, introduce: Introduce) -> None:
        self._engine, self._rdma, self._introduce = engine, rdma, introduce
        self._halves: dict[str, tuple[Connection, Bundle | None, asyncio.Event]] = {}

    async def dial(self, own: pb.Member, peer: pb.Member, link_timeout: float) -> None:
        data, address, link = await self._reach(peer, "data")
        with closing(data):
            if bundle := self._bundle(own, peer):
                # Three such waits must leave time to go on without rails.
                await bundle.dial(data, min(link_timeout / 6, PATIENCE_SECONDS))
                bundle = self._if_usable(bundle, own, peer)
            with closing(await self._open(address, peer, "side", link)) as side:
                self._attach(own, peer, side, data, bundle)
        if bundle:
            self._rdma.keep(
                link, bundle, peer.host, partial(self._open, address, peer, "mend", link)
            )

    async def dial_stripe(self, peer: pb.Member, number: int) -> Connection:
        connection, _, _ = await self._reach(peer, STRIPE_KIND, number=str(number))
        return connection

    async def answer(
        self, connection: Connection, hello: dict[str, Any], own: pb.Member, peer: pb.Member
    ) -> None:
        link = hello["pair"]
        if hello["kind"] == "mend":
            connection.send({})
            return await self._rdma.answer_mending(link, connection)
        if hello["kind"] == "side":
            data, bundle, taken = self._halves.pop(link)
            connection.send({})
            self._attach(own, peer, connection, data, bundle)
            if bundle:
                self._rdma.keep(link, bundle, peer.host)
            return taken.set()
        connection.send({})
        if bundle := self._bundle(own, peer):
            await bundle.answer(connection)
            bundle = self._if_usable(bundle, own, peer)
        taken = asyncio.Event()
        self._halves[link] = connection, bundle, taken
        try:
            await taken.wait()
        finally:
            self._halves.pop(link, None)

    def _bundle(self, own: pb.Member, peer: pb.Member) -> Bundle | None:
        if may_use("rdma", own, peer):
            return self._rdma.new_bundle()
        if "rdma" in transports(own):
            self._rdma.note_fallback(peer.host, "the peer has none to use")
        return None

    def _if_usable(self, bundle: Bundle, own: pb.Member, peer: pb.Member) -> Bundle | None:
        if bundle.rails:
            return bundle
        if not may_use("tcp", own, peer):
            raise Refused(f"RDMA does not work, and TCP is not allowed: {bundle.problem}")
        self._rdma.note_fallback(peer.host, bundle.problem)
        return bundle if bundle.places else None  # Its rails may yet come.

    def _attach(
        self,
        own: pb.Member,
        peer: pb.Member,
        side: Connection,
        data: Connection,
        bundle: Bundle | None,
    ) -> None:
        ends = peer_id(peer.id), side.socket.fileno(), data.socket.fileno()
        if bundle:
            bundle.yard.attach(self._engine, *ends, may_use("tcp", own, peer))
        else:
            self._engine.attach_tcp(*ends)

    async def _open(
        self, address: str, peer: pb.Member, kind: str, link: str, **details: str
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
                patience = HEAD_START_SECONDS if waiting else None
                await asyncio.wait(running, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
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
