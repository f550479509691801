"""Models of what moves a worker's bytes: the C++ engine, the links' handshake and the collectives.

They follow engine/core/generation.cpp and engine/core/monitor.cpp. In a collective each rank sends
its part straight to all the others, so any subset of the ranks may get to see it finish.
"""

import asyncio
import functools
import operator
from collections import Counter
from typing import NamedTuple

from elastic_comm.core._engine import FaultKind
from elastic_comm.core.calls import Purpose
from elastic_comm.core.validate import Place
from elastic_comm.host import links
from elastic_comm.host.handshake import Refused
from simulation.network import END
from simulation.scheduler import DEAD, Scheduler, Time

ALL_VOTES = 1 << 64
LOGGING, VALIDATION = "logging", "validation"  # The programs' calls after a commit.
_POINTS = {Purpose.COMMIT: "vote", Purpose.AGREE: "vote", LOGGING: "update", VALIDATION: "retry"}


class Inert:
    """Takes any call, and does nothing."""

    def __getattr__(self, name):
        return _nothing


def _nothing(*_, **__):
    return 0


class Fault(NamedTuple):
    kind: FaultKind = FaultKind.NONE
    culprit: int = -1
    witness: int = -1
    signature: tuple = (0,) * 7
    in_whole_group: bool = False
    call_number: int = 0


class Link:
    def __init__(self, engine, peer_id, socket):
        self.engine, self.peer_id, self.socket = engine, peer_id, socket
        self.broken = self.closed = False
        self.paused = self.votes = 0
        self.early = None  # The revocation of a generation that has not begun here.
        self.parts = {}  # By generation, group and call.
        socket.on_message, socket.on_silence = self._hear, lambda: self._lose(FaultKind.SILENT)

    def _hear(self, message):
        engine = self.engine
        if message is END:
            own, peer = self.socket.process, self.socket.peer.process
            self._lose(
                FaultKind.DIED if own.host == peer.host and peer.killed else FaultKind.CLOSED
            )
            return
        match message:
            case "part", call, part:
                self.parts[call] = part
                engine.missing -= call == engine.awaited
                if engine.missing:
                    return
            case "revoke", number, fault if number > engine.generation.number:
                self.early = number, fault
            case "revoke", number, fault if number == engine.generation.number:
                engine.generation.stop_for(fault)
            case "pause", number, votes:
                self.paused, self.votes = number, votes
            case "close", _, _:
                self.closed = True
        engine.wake()

    def _lose(self, how):
        if not self.closed:
            self.engine.generation.lose(self, how)


class Generation(Inert):
    def __init__(self, engine, number, rank, peer_ids):
        self.engine, self.number, self.rank, self.peer_ids = engine, number, rank, list(peer_ids)
        self.links, self.absent, self.calls = {}, set(), Counter()
        self.stopped = self.discarding = False
        self.fault = Fault()
        self._last_word = None

    def attach(self, link):
        rank = self.peer_ids.index(link.peer_id) if link.peer_id in self.peer_ids else -1
        if rank < 0 or rank in self.links or link.broken:
            return link.socket.close()
        self.links[rank] = link
        if self._last_word:
            link.socket.send(self._last_word)

    def linked(self):
        return dict.fromkeys(self.links, False)

    def share_mismatch(self):
        return dict.fromkeys([self.rank, *self.links], Fault().signature)

    def mark_absent(self, rank):
        self.absent.add(rank)
        self.engine.wake()

    def set_discarding(self, on):
        self.discarding = on

    def revoke(self, kind, culprit, call_number=0):
        self.stop_for(Fault(kind, culprit, self.rank))

    def stop_for(self, fault):
        if self.fault.kind is FaultKind.NONE:
            self.fault = fault
            if fault.kind is not FaultKind.TOLD:
                self._last_word = ("revoke", self.number, fault)
            self._stop(None if fault.kind is FaultKind.TOLD else self._last_word)
            self.engine.ring()

    def pause(self, votes, word="pause"):
        self._last_word = self._last_word or (word, self.number, votes)
        self._stop((word, self.number, votes))

    def _stop(self, notice):
        for link in self.links.values() if notice else ():
            link.socket.send(notice)
        self.stopped = True
        self.engine.wake()

    def paused_before(self, vote):
        behind = (r for r, k in self.links.items() if k.paused == self.number and k.votes < vote)
        return next(behind, -1)

    def lose(self, link, how):
        if not link.broken:
            link.broken = True
            self.engine.link_failures.append((link.peer_id, how))
            self.revoke(how, self.peer_ids.index(link.peer_id))
            link.socket.close()
            self.engine.ring()


class Engine:
    recorder = Inert()

    def __init__(self):
        self.process = Scheduler.current.process
        self.events_fd = self  # What `add_reader` gives a `reader`.
        self.generation = self.reader = self.waiter = self.awaited = None
        self.link_failures, self.missing, self._rung = [], 0, False

    def ring(self):
        if not self._rung:
            self._rung = True
            self.process.call_later(self.process.world.network.delay(), self._tell_python)

    def _tell_python(self):
        self._rung = False
        if self.reader:
            self.reader()

    def wake(self):
        if self.waiter:
            self.waiter.wake()

    def take_link_failures(self):
        failures, self.link_failures = self.link_failures, []
        return failures

    def begin(self, number, rank, peer_ids, oversubscribed, link_timeout):
        kept = self._wind_up()
        generation = self.generation = Generation(self, number, rank, peer_ids)
        for link in kept:
            generation.attach(link)
        for link in generation.links.values():
            if link.early and link.early[0] == number:
                generation.stop_for(link.early[1])
        return generation

    def attach(self, peer_id, socket):
        if (generation := self.generation) is None:
            return socket.close()
        for old in generation.links.values():
            if old.peer_id == peer_id:
                generation.lose(old, FaultKind.CLOSED)
        generation.attach(Link(self, peer_id, socket))
        self.ring()
        self.wake()

    def _wind_up(self):
        generation, self.generation = self.generation, None
        if generation is None:
            return []
        if not generation.stopped:
            generation.pause(ALL_VOTES)
        kept, generation.links = list(generation.links.values()), {}
        return kept

    def forget(self):
        for link in self._wind_up():
            link.socket.close()

    def close(self):
        if self.generation:
            self.generation.pause(ALL_VOTES, "close")
        self.forget()

    release = close


class Links(links.Links):
    """When to dial, whom to accept and when to give up is the real code."""

    def listen(self, address, member):
        self.process = process = Scheduler.current.process
        member.tcp_address, member.pid, process.links = process.name, 1, self
        process.world.network.listeners[process.name] = process

    async def close(self):
        Scheduler.current.process.links = None
        await super().close()

    async def _reach(self, member):
        network = self.process.world.network
        target = network.listeners[member.tcp_address]
        await asyncio.sleep(network.delay())
        while not network.answers(target, self.process):
            await asyncio.sleep(0.2)
        if target.state == DEAD or target.links is None:
            raise ConnectionRefusedError
        return target

    async def _listens(self, member):
        await self._reach(member)
        return True

    async def _dial(self, peer):
        target, generation = await self._reach(peer), self._generation
        hello = {
            "run": generation.run_id,
            "generation": generation.number,
            "from": generation.member_ids[generation.rank],
            "to": peer.id,
        }
        patience = generation.link_timeout
        near, far = self.process.world.network.connect(self.process, target, patience, patience)
        answer, backlog = self.process.create_future(), []
        far.on_silence = near.on_silence = _nothing
        far.on_message = lambda message: far.close()
        near.on_message = lambda m: backlog.append(m) if answer.done() else answer.set_result(m)
        target.call_soon(lambda: target.create_task(_accept(target, hello, far)))
        try:
            if await answer is END:
                raise Refused("the handshake failed")
        except BaseException:
            near.close()
            raise
        self._engine.attach(links.peer_id(peer.id), near)
        near.restart(backlog)


async def _accept(process, hello, socket):
    try:
        if (acceptor := process.links) is None:
            raise Refused("nobody listens")
        await acceptor._verify(hello)
    except Refused:
        return socket.close()
    if socket.open:
        socket.send("welcome")
        acceptor._engine.attach(links.peer_id(hello["from"]), socket)
        socket.restart()


class Group:
    def __init__(self, services, generation, group_id=0, members=None):
        self.services, self.generation, self._id = services, generation, group_id
        self.members = range(generation.size) if members is None else members
        self.rank, self.size = self.members.index(generation.rank), len(self.members)
        self.place = Place(self.rank, self.size)
        self._others = [rank for rank in self.members if rank != generation.rank]
        self.piggyback, self.checksum, self.checksums_differ = (0, 0, 0), 0, False

    def child(self, group_id, members, *, ordered=False):
        return Group(self.services, self.generation, group_id, members)

    def error(self, operation=None, *, may_block=True):
        return self.services.exit_error() or self.generation.error(operation, may_block=may_block)

    def vote(self, purpose, flags):
        all_flags, checksums = zip(*self.exchange(purpose, (flags, self.checksum)), strict=True)
        self.checksums_differ = len(set(checksums)) > 1
        return functools.reduce(operator.or_, all_flags)

    def exchange(self, purpose, row):
        parts = self._call(purpose, row, self._others, self._others)
        parts.insert(self.rank, row)
        if purpose is Purpose.STATE and row == bytes(8):  # A receiver has its donors' checksums.
            self._handle_piece()
        return parts

    def spread(self, purpose, data, root):
        if self.rank == root:
            self._call((purpose, root), data.tobytes(), self._others, [])
            return
        (part,) = self._call((purpose, root), None, [], [self.members[root]])
        process = self.services.engine.process
        data.data[:] = process.world.faults.in_transit(process, part)
        self._handle_piece()

    def _handle_piece(self):
        process = self.services.engine.process
        Time.sleep(process.world.network.delay())  # Copying, hashing and loading take time.
        process.world.faults.passing("transfer", process)

    def _call(self, signature, part, targets, sources):
        engine, native = self.services.engine, self.generation.native
        process, unsent = engine.process, list(targets)
        native.calls[self._id] += 1
        call = (native.number, self._id, native.calls[self._id])
        message = ("part", call, (signature, native.discarding, part))
        deadline = process.time() + self.services.config.timeout
        if native.stopped:
            raise self.error()
        while True:
            for rank in [rank for rank in unsent if rank in native.links and not native.stopped]:
                native.links[rank].socket.send(message)
                unsent.remove(rank)
                if not unsent and signature in _POINTS:
                    process.world.faults.passing(_POINTS[signature], process)
            if process.interrupted and signature is Purpose.COMMIT:
                self.generation.revoke_because("was interrupted")
                raise KeyboardInterrupt
            waits = [
                r for r in sources if r not in native.links or call not in native.links[r].parts
            ]
            if not (unsent or waits):
                return [self._take(rank, call, signature) for rank in sources]
            self._check(unsent + waits, deadline)
            engine.waiter, engine.awaited = Scheduler.current.thread, call
            engine.missing = len(waits)
            engine.waiter.block(deadline - process.time() + 1e-6)
            engine.waiter = None

    def _check(self, ranks, deadline):
        native = self.generation.native
        for rank in () if native.stopped else ranks:
            link = native.links.get(rank)
            if link.closed if link else rank in native.absent:
                native.revoke(FaultKind.LEFT, rank)
            elif link and link.paused >= native.number:
                native.revoke(FaultKind.MOVED_ON, rank)
            elif native.engine.process.time() >= deadline:
                native.revoke(FaultKind.TIMEOUT, rank)
        if native.stopped:
            raise self.error()

    def _take(self, rank, call, signature):
        native = self.generation.native
        theirs, discarding, part = native.links[rank].parts.pop(call)
        if theirs != signature:
            world = native.engine.process.world
            problem = f"ranks made different calls: {signature!r} and {theirs!r}"
            is_skipped = discarding or native.discarding
            members = (world.trainers[each.launch_id] for each in self.generation.members)
            world.rules.require(is_skipped or any(t.oddity for t in members), "calls", problem)
            native.revoke(FaultKind.SKIPPED if is_skipped else FaultKind.MISMATCH, rank)
            raise self.error()
        return part


class Dispatcher(Inert):
    """Work in flight runs when it is drained."""

    device, has_gpu = None, False

    def __init__(self, *_):
        self.in_flight = []

    def drain(self, group):
        work, self.in_flight = self.in_flight, []
        for finish in work:
            finish()

    def copy_from_host(self, view, array):
        view.source[...] = array


class Metrics(Inert):
    def __init__(self, *_):
        self.meter = Inert()
        self.step_seconds = self.discarded_steps = Inert()
        self.meter.lost, self.meter.committed = Counter(), 0

    def serve(self, *_):
        return ""

    async def read_gpu_once_more(self):
        pass

    async def talk(self, channel, order_to_leave):
        pass
