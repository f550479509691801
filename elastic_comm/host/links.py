"""Makes the links between members and hands them to the engine. Runs on the control thread.

Of two members, the higher rank dials. It tries shared memory first, where a handshake over a Unix
socket proves that the two can share it, and then the network.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
import time
import uuid
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from elastic_comm.backend.members import (
    DIALS_MAX,
    may_use,
    memory_domain,
    peer_id,
    same_domain,
    share_a_network,
)
from elastic_comm.backend.services import Handler
from elastic_comm.config import Config
from elastic_comm.config.parsers import join_address
from elastic_comm.core import _engine
from elastic_comm.errors import ConfigError
from elastic_comm.hardware import addresses
from elastic_comm.hardware.rates import note_rates
from elastic_comm.host.descriptors import Descriptors
from elastic_comm.host.handshake import Connection, Refused, Unauthenticated
from elastic_comm.host.rdma.transport import Rdma
from elastic_comm.host.remote import STRIPE_KIND, RemoteLinks
from elastic_comm.proto import control_pb2 as pb

if TYPE_CHECKING:
    from elastic_comm.backend.generation import Generation

log = logging.getLogger("elastic_comm")

HANDSHAKE_SECONDS = 30.0
RETRY_SECONDS = 0.05


class Links:
    def __init__(
        self,
        engine: _engine.Engine,
        config: Config,
        on_sighting: Callable[[str, pb.Sighting.Kind], None],
    ) -> None:
        self._engine, self._config, self._on_sighting = engine, config, on_sighting
        self._listeners: list[socket.socket] = []
        self._generation: Generation | None = None
        self._secret = b""
        self._generation_changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._dials: dict[str, asyncio.Task[None]] = {}  # The latest to each member.
        self._dial_turns = asyncio.Semaphore(DIALS_MAX)
        self._dial_batches = 1  # Of the most links that this generation has asked for at once.
        self._dialling_stripes: set[tuple[str, int]] = set()
        self._unauthenticated = Unauthenticated()
        self.descriptors = Descriptors()
        self.rdma = Rdma(config)
        self.gpu: int | None = None  # Set before `listen`, it takes the RDMA ports nearest to it.
        self._remote = RemoteLinks(engine, self.rdma, self._introduce)
        self.offers: dict[str, int] = {}
        self.handlers: dict[str, Handler] = {}

    def listen(self, address: str, member: pb.Member) -> None:
        """Fills in how `member` can be reached."""
        config = self._config
        member.transports.extend(name for name in ("shm", "tcp") if name in config.transports)
        if "rdma" in config.transports and self.rdma.open(self._engine, self.gpu):
            member.transports.append("rdma")
        elif config.gpudirect == "require":
            raise ConfigError(f"GPUDirect is required, but {self.rdma.why_unused}")
        # RDMA needs TCP too, for its handshakes and notices.
        if {"tcp", "rdma"} & set(config.transports):
            listeners = addresses.listen(addresses.candidates(config, address), config.port_range)
            places = [join_address(*self._serve(each).getsockname()[:2]) for each in listeners]
            member.tcp_address, member.other_tcp_addresses[:] = places[0], places[1:]
        if "shm" in config.transports:
            member.memory_domain = memory_domain()
            member.unix_socket = f"elastic-comm-{uuid.uuid4().hex}"
            listener = self._serve(socket.socket(socket.AF_UNIX))
            listener.bind("\0" + member.unix_socket)
            listener.listen(addresses.BACKLOG)
        note_rates(member, config, self.gpu, without=self.rdma.ports.unusable)
        self.descriptors.reserve()
        for listener in self._listeners:
            self._resume_accepting(listener)

    def _resume_accepting(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)

    def _serve(self, listener: socket.socket) -> socket.socket:
        listener.setblocking(False)
        self._listeners.append(listener)
        return listener

    def switch_to(self, generation: "Generation | None", secret: bytes = b"") -> None:
        """`secret` is the run's, which both ends of each new connection must prove."""
        self._generation, self._secret = generation, secret
        self._dial_batches = 1
        self._generation_changed.set()
        self._generation_changed = asyncio.Event()
        staying = set(generation.member_ids if generation else ())
        self.descriptors.allow_for(len(staying))
        for member_id in [each for each in self._dials if each not in staying]:
            self._dials.pop(member_id).cancel()

    def connect(self, generation: "Generation", ranks: Iterable[int]) -> None:
        if generation is not self._generation:
            return
        linked = generation.native.linked()
        # From the nearest rank down, so that not all dial the same few at once.
        missing = sorted(set(ranks) - set(linked), reverse=True)
        self._dial_batches = max(self._dial_batches, -(-len(missing) // DIALS_MAX))
        for rank in missing:
            peer = generation.members[rank]
            if rank < generation.rank and not self._is_dialling(peer.id):
                self._dials[peer.id] = self._spawn(self._keep_dialling(peer))

    def _dial_timeout(self) -> float:
        """The peer has as many links to make, and may answer this one last."""
        assert self._generation is not None
        return self._generation.link_timeout * self._dial_batches

    def _is_dialling(self, member_id: str) -> bool:
        # Asks the task: its callbacks run a turn late, and a generation can begin in between.
        return member_id in self._dials and not self._dials[member_id].done()

    def connect_stripes(self, generation: "Generation", ranks: Iterable[int], count: int) -> None:
        """Adds to network links, which may be yet to come, until each has that many stripes."""
        for rank, number in itertools.product(ranks, range(count)):
            key = generation.member_ids[rank], number
            if rank < generation.rank and key not in self._dialling_stripes:
                self._dialling_stripes.add(key)
                self._spawn(self._keep_dialling_stripe(generation.members[rank], number))

    def note_departed(self, member_id: str) -> None:
        """Fails the calls that need this member, unless a link to it may yet bring its data."""
        generation = self._generation
        if generation is None or member_id not in generation.member_ids:
            return
        generation.departed.add(member_id)
        if not self._is_dialling(member_id):
            generation.native.mark_absent(generation.member_ids.index(member_id))

    def probe(self, members: Iterable[pb.Member], *, were_silent: bool = False) -> None:
        if not self._tasks:
            for member in members:
                self._spawn(self._probe(member, were_silent))

    async def fetch(self, peer: pb.Member, name: str) -> int:
        self.descriptors.check()
        with closing(Connection.to_unix(peer.unix_socket)) as connection:
            await self._introduce(connection, peer, "fetch", name=name)
            return connection.descriptors.pop()

    async def ask(
        self, generation: "Generation", rank: int, name: str, number: int, descriptor: int
    ) -> list[int]:
        if generation is not self._generation:
            raise Refused("the generation is over")
        peer = generation.members[rank]
        with closing(Connection.to_unix(peer.unix_socket)) as connection:
            details = {"name": name, "number": str(number)}
            await self._introduce(connection, peer, "ask", [descriptor], **details)
            answer, connection.descriptors = connection.descriptors, []
            return answer

    async def close(self) -> None:
        for listener in self._listeners:
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()
        self._listeners.clear()
        self.handlers.clear()
        self.descriptors.release()
        self._generation = None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self.rdma.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _probe(self, member: pb.Member, was_silent: bool) -> None:
        try:
            async with asyncio.timeout(self._config.heartbeat_timeout):
                kind = pb.Sighting.LISTENS if await self._listens(member) else pb.Sighting.SILENT
        except ConnectionRefusedError:
            return self._on_sighting(member.id, pb.Sighting.CLOSED)
        except OSError:
            kind = pb.Sighting.SILENT
        # From a member, a first silence would count as a broken link.
        if self._generation is None or was_silent:
            self._on_sighting(member.id, kind)

    async def _listens(self, member: pb.Member) -> bool:
        """False if it has no port that this worker could try."""
        if member.memory_domain == memory_domain():
            with contextlib.suppress(BlockingIOError):  # Its backlog is full.
                Connection.to_unix(member.unix_socket).close()
        elif member.tcp_address:
            (await Connection.to_tcp(member.tcp_address)).close()
        else:
            return False
        return True

    async def _keep_dialling(self, peer: pb.Member) -> None:
        cause = "no answer"
        assert self._generation is not None
        try:
            async with self._dial_turns, asyncio.timeout(self._dial_timeout()):
                while peer.id not in self._generation.departed:
                    try:
                        return await self._dial(peer)
                    except OSError as problem:
                        self._note(problem)
                        cause = problem.strerror or str(problem)
                        if isinstance(problem, ConnectionRefusedError):
                            self._on_sighting(peer.id, pb.Sighting.CLOSED)
                    await asyncio.sleep(RETRY_SECONDS)
            self._generation.native.mark_absent(self._generation.member_ids.index(peer.id))
        except TimeoutError:
            log.warning("cannot link to the member on %s: %s", peer.host, cause)
            self._on_sighting(peer.id, pb.Sighting.SILENT)
            rank = self._generation.member_ids.index(peer.id)
            self._generation.revoke(_engine.FaultKind.SILENT, rank)

    async def _keep_dialling_stripe(self, peer: pb.Member, number: int) -> None:
        """It outlasts a generation, since the other end may have been attached already."""
        cause, deadline = "no answer", None
        try:
            while (place := self._place_of(peer.id)) and not _engine.has_stripe(*place, number):
                assert self._generation is not None
                if place[1] in place[0].linked():
                    deadline = deadline or time.monotonic() + self._generation.link_timeout
                    try:
                        async with asyncio.timeout(deadline - time.monotonic()):
                            with closing(await self._remote.dial_stripe(peer, number)) as data:
                                if self._attach_stripe(peer.id, number, data):
                                    return
                    except OSError as problem:
                        self._note(problem)
                        cause = problem.strerror or str(problem) or cause
                    if time.monotonic() >= deadline and (place := self._place_of(peer.id)):
                        log.warning("cannot link to the member on %s: %s", peer.host, cause)
                        return self._generation.revoke(_engine.FaultKind.SILENT, place[1])
                await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._dialling_stripes.discard((peer.id, number))

    def _place_of(self, member_id: str) -> tuple[_engine.Generation, int] | None:
        generation = self._generation
        if generation is None or member_id in generation.departed:
            return None
        ids = generation.member_ids
        return (generation.native, ids.index(member_id)) if member_id in ids else None

    def _attach_stripe(self, member_id: str, number: int, data: Connection) -> bool:
        place = self._place_of(member_id)
        return place is not None and _engine.attach_stripe(*place, number, data.socket.fileno())

    async def _dial(self, peer: pb.Member) -> None:
        assert self._generation is not None
        own = self._generation.members[self._generation.rank]
        link_timeout = self._dial_timeout()
        cause = "they are in different network namespaces, or of different users"
        if same_domain(own, peer):
            try:
                return await self._dial_shm(peer)
            except OSError as problem:
                if not share_a_network(own, peer):
                    raise
                cause = str(problem)
        await self._remote.dial(own, peer, link_timeout)
        if own.host == peer.host and own.unix_socket and peer.unix_socket:
            network = "RDMA or TCP" if may_use("rdma", own, peer) else "TCP"
            message = "using %s to process %d on this host, not shared memory: %s"
            log.warning(message, network, peer.pid, cause)

    async def _dial_shm(self, peer: pb.Member) -> None:
        with closing(Connection.to_unix(peer.unix_socket)) as side, self._own_files() as own:
            await self._introduce(side, peer, "shm", own)
            self._attach_shm(peer.id, side, own)

    async def _introduce(
        self,
        connection: Connection,
        peer: pb.Member,
        kind: str,
        descriptors: Sequence[int] = (),
        **details: str,
    ) -> None:
        generation = self._generation
        if generation is None:
            raise Refused("this worker is no longer a member")
        hello = {
            "kind": kind,
            "run": generation.run_id,
            "generation": generation.number,
            "from": generation.member_ids[generation.rank],
            "to": peer.id,
        }
        await connection.introduce(hello | details, self._secret, descriptors)

    @contextlib.contextmanager
    def _own_files(self) -> Iterator[tuple[int, int, int]]:
        ring = _engine.create_ring()
        try:
            yield ring, self._engine.segment_fd, self._engine.doorbell_fd
        finally:
            os.close(ring)

    def _attach_shm(self, member_id: str, side: Connection, own: tuple[int, ...]) -> None:
        if len(side.descriptors) != len(own):
            raise Refused("shared memory did not arrive; are there too many open files?")
        self._engine.attach_shm(peer_id(member_id), side.socket.fileno(), own[0], *side.descriptors)

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, origin = listener.accept()
            connection = Connection(sock)
            task = self._spawn(self._answer(connection))
            task.add_done_callback(lambda _: self._end(connection))
            if sock.family != socket.AF_UNIX:
                self._unauthenticated.add(connection, origin[0], task.cancel)
        except (BlockingIOError, ConnectionError):
            pass
        except OSError as problem:
            if not self._unauthenticated:  # Or they could have a member removed.
                self._note(problem)
            # The connection stays in the backlog, and would keep this thread spinning.
            asyncio.get_running_loop().remove_reader(listener.fileno())
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self._resume_accepting, listener)

    def _note(self, problem: BaseException) -> None:
        self.descriptors.note(problem)
        if isinstance(problem, Refused):  # Descriptors that find no room are dropped in silence.
            self.descriptors.check()

    def _end(self, connection: Connection) -> None:
        self._unauthenticated.discard(connection)
        connection.close()

    async def _answer(self, connection: Connection) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS * self._dial_batches) as limit:
                local = connection.socket.family == socket.AF_UNIX
                if local:
                    connection.require_same_user()
                hello = await connection.receive()
                await self._verify(hello)
                await connection.challenge(hello, self._secret)
                self._unauthenticated.discard(connection)
                await self._verify(hello)  # It may have been removed meanwhile.
                # A member gets as long as it waits itself.
                seconds = max(HANDSHAKE_SECONDS, self._dial_timeout())
                limit.reschedule(asyncio.get_running_loop().time() + seconds)
                await (self._answer_unix if local else self._answer_tcp)(connection, hello)
        except (OSError, LookupError, TypeError, ValueError) as problem:
            if connection not in self._unauthenticated:
                self._note(problem)
            with contextlib.suppress(OSError):
                connection.send({"error": (str(problem) or "no answer in time")[:60]})

    async def _verify(self, hello: dict[str, Any]) -> None:
        # The dialler may have heard of the generation first.
        while self._generation is None or self._generation.number < hello["generation"]:
            await self._generation_changed.wait()
        generation = self._generation
        if (hello["run"], hello["to"]) != (
            generation.run_id,
            generation.member_ids[generation.rank],
        ):
            raise Refused("another worker listens there")
        if hello["from"] not in generation.member_ids:
            raise Refused("the dialler is no longer a member")

    async def _answer_unix(self, connection: Connection, hello: dict[str, Any]) -> None:
        if hello["kind"] == "fetch":
            return connection.send({}, [self.offers[hello["name"]]])
        if hello["kind"] == "ask":
            return await self._answer_request(connection, hello)
        with self._own_files() as own:
            connection.send({}, own)
            self._attach_shm(hello["from"], connection, own)

    async def _answer_request(self, connection: Connection, hello: dict[str, Any]) -> None:
        generation, handler = self._generation, self.handlers.get(hello["name"])
        answer: list[int] = []
        if handler and generation and generation.number == hello["generation"]:
            request = generation, int(hello["number"]), connection.descriptors[0]
            answer = await asyncio.to_thread(handler, *request)
        try:
            connection.send({}, answer)
        finally:
            for descriptor in answer:
                os.close(descriptor)

    async def _answer_tcp(self, connection: Connection, hello: dict[str, Any]) -> None:
        if hello["kind"] == STRIPE_KIND:
            # The answer first, since the engine may write at once. The dialler has seen the link.
            connection.send({})
            self._attach_stripe(hello["from"], int(hello["number"]), connection)
            return
        assert self._generation is not None
        members, ids = self._generation.members, self._generation.member_ids
        own, peer = members[self._generation.rank], members[ids.index(hello["from"])]
        await self._remote.answer(connection, hello, own, peer)
