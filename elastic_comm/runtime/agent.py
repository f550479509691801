"""Joins the lifecycle to the controller, the links, the engine and the user's threads."""

import asyncio
import concurrent.futures
import contextlib
import copy
import logging
import os
import socket
import threading
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from elastic_comm.backend.generation import Generation
from elastic_comm.backend.members import peer_id, require_paths
from elastic_comm.config import Config, tuning
from elastic_comm.core import _engine
from elastic_comm.errors import ConfigError, Evicted, JobEnded, Released, Revoked, Timeout
from elastic_comm.host.links import Links
from elastic_comm.membership import hung_exit, launcher_note
from elastic_comm.membership.channel import check_credentials
from elastic_comm.membership.control_thread import control_loop, on_control_thread
from elastic_comm.membership.lifecycle import (
    Action,
    Adopt,
    End,
    Lifecycle,
    Probe,
    Revoke,
)
from elastic_comm.membership.session import Session, SoloSession
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.security import scripts
from elastic_comm.snapshots.slots import is_restart
from elastic_comm.telemetry.activity import ActivityMonitor
from elastic_comm.telemetry.metrics import WorkerMetrics
from elastic_comm.version import __version__

log = logging.getLogger("elastic_comm")

GOODBYE_SECONDS = 2.0
FAILOVER_SECONDS = 6.0  # How much longer a goodbye waits for another leader.
POLL_SECONDS = 0.25
FIRST_PROBE_SECONDS = 0.04  # Links are mostly up by then.
PROBES_MAX = 4

_ERRORS: dict[End, type[BaseException]] = {
    End.REMOVED: Evicted,
    End.EXPELLED: Evicted,
    End.FINISHED: Released,
    End.LEFT: Released,
    End.JOB_ENDED: JobEnded,
    End.REFUSED: ConfigError,
    End.TIMED_OUT: Timeout,
    End.CLOSED: Revoked,
    End.ABORTED: Revoked,
}
_SIGHTINGS = {
    _engine.FaultKind.DIED: pb.Sighting.DEAD,
    _engine.FaultKind.CLOSED: pb.Sighting.CLOSED,
    _engine.FaultKind.SILENT: pb.Sighting.STOPPED,
}


class Agent:
    """`changed` guards every change of `lifecycle` and `generation`.

    A single field may be read without it. It is notified of each change that a thread may be
    waiting for. It is re-entrant, since a signal handler may abort while its thread holds it.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._loop = control_loop()
        self.member_id = uuid.uuid4().hex[:12]
        self._incarnation = 0
        self.changed = threading.Condition()
        member = own_member(config, self.member_id)
        self.lifecycle = Lifecycle(
            config.job, config.run_id or "", member, _spec(config), restarted=is_restart()
        )
        self.generation: Generation | None = None
        self.joiners = 0  # Of the latest record, whose fields are too slow to read in each step.
        self.leave_in = 0  # The generation in which a spare waits to take this worker's place.
        self.may_retire = False  # Its GPU is failing, and the job can do without it.
        self.engine = _engine.Engine()
        self.links = Links(self.engine, config, self._on_sighting)
        self.session = (Session if config.controller else SoloSession)(config, self)
        self.metrics = WorkerMetrics(config.job, self.member_id)
        self._shortage = ""
        self._unanswered_since = 0.0  # Or since they were last probed.
        # Called on the control thread: after any event, and a few times a second.
        self.on_event: Callable[[], None] = lambda: None
        # Called on any thread, with the number of a generation whose work must stop.
        self.on_stop: Callable[[int], None] = lambda number: None
        self._wake = asyncio.Event()
        self._running: concurrent.futures.Future[None] | None = None
        self._rejoining: concurrent.futures.Future[None] | None = None
        self.metrics.watch(self)
        self.activity = ActivityMonitor(self, self.metrics.meter)

    def start(self) -> concurrent.futures.Future[None]:
        """The future ends once the agent has shut down."""
        hung_exit.prepare()
        self._running = self.call(self._run())
        return self._running

    def call(self, coroutine: Any) -> concurrent.futures.Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def publish(self) -> None:
        """Sends the lifecycle's state to the controller."""
        self._loop.call_soon_threadsafe(self.session.send)

    def connect(self, generation: Generation, ranks: Iterable[int]) -> None:
        self._loop.call_soon_threadsafe(self.links.connect, generation, ranks)

    def exit_error(self) -> BaseException | None:
        exit_reason = self.lifecycle.exit_reason
        if exit_reason is None:
            return None
        place = self.generation.context() if self.generation else f"job {self.config.job!r}"
        if exit_reason.end is End.REFUSED and place in exit_reason.detail:
            return _ERRORS[exit_reason.end](exit_reason.detail)
        removed = exit_reason.end in (End.REMOVED, End.EXPELLED)
        return _ERRORS[exit_reason.end](
            f"{place}: {'this worker was removed: ' * removed}{exit_reason.detail}"
        )

    def end(self, end: End, detail: str) -> None:
        """Any thread. The first end counts, and all but a removal shut the agent down."""
        with self.changed:
            self.lifecycle.end(end, detail)
            generation, exit_reason = self.generation, self.lifecycle.exit_reason
            self.changed.notify_all()
        if generation is not None and exit_reason and exit_reason.end not in (End.CLOSED, End.LEFT):
            generation.revoke(
                _engine.FaultKind.ABORTED if self.lifecycle.owes_goodbye else _engine.FaultKind.TOLD
            )
        self._loop.call_soon_threadsafe(self._wake.set)

    def note_defect(self, defect: str) -> None:
        """Any thread."""
        with self.changed:
            self.lifecycle.note_defect(defect)
        launcher_note.note_defect(defect)

    def end_in_forked_child(self) -> None:
        self.changed = threading.Condition()  # A thread that the child lacks may hold the old one.
        with self.changed:
            self.lifecycle.end_in_forked_child()

    def rejoin(self) -> None:
        if rejoining := self.start_rejoining():
            rejoining.result(GOODBYE_SECONDS + self.config.timeout)

    def start_rejoining(self) -> concurrent.futures.Future[None] | None:
        """Any thread, any number of times. None unless this worker has been removed."""
        with self.changed:
            if (
                self.lifecycle.exit_reason is None
                or self.lifecycle.exit_reason.end is not End.REMOVED
            ):
                return None
            if self._rejoining is None or self._rejoining.done():
                log.warning("%s; joining again", self.exit_error())
                self._rejoining = self.call(self._rejoin())
            return self._rejoining

    @property
    def has_shut_down(self) -> bool:
        return self._running is not None and self._running.done()

    def wait_closed(self) -> None:
        if self._running is not None and not on_control_thread():
            concurrent.futures.wait([self._running], 2 * GOODBYE_SECONDS + FAILOVER_SECONDS)

    def release(self) -> None:
        """For an agent that has shut down, or never starts."""
        self.engine.release()
        self.activity.close()
        self.metrics.stop_watching()
        self.on_event = lambda: None

    # The rest runs on the control thread.

    def report(self) -> pb.Report:
        with self.changed:
            report = self.lifecycle.report()
        report.MergeFrom(pb.Report(activity=self.activity.report(), shortage=self._shortage))
        return report

    async def accompany(self, channel: Any) -> None:
        await self.metrics.talk(channel, self.order_to_leave)

    def order_to_leave(self, generation: int) -> None:
        """For a failing GPU, or for a straggler, whose order 0 takes back."""
        if self.lifecycle.defect:
            self.may_retire |= generation > 0
        else:
            self.leave_in = generation

    def on_view(self, view: pb.View) -> None:
        with self.changed:
            lifecycle = self.lifecycle
            was_welcomed, before = lifecycle.welcomed, lifecycle.report()
            actions = lifecycle.on_view(view)
            if self._shortage:
                lifecycle.forbid_rejoining()  # A new process would do better.
            self.joiners = lifecycle.view.record.joiners
            if lifecycle.welcomed and not was_welcomed:
                try:
                    require_paths(lifecycle.member, view.record.members)
                except ConfigError as problem:
                    lifecycle.end(End.REFUSED, str(problem))
            for action in actions:
                self._act(action)
            for departure in view.record.departures:
                self.links.note_departed(departure.member.id)
                if departure.reason == pb.Departure.STALLED:
                    self._tell_launcher_of(departure)
            # Nobody waits to hear of a mere adoption, so in a large job it can wait for its turn.
            routine = any(isinstance(each, Adopt) for each in actions) and not lifecycle.frozen
            if lifecycle.report() != before and not (routine and self.session.is_in_large_job):
                self.session.send()
            self.changed.notify_all()
        if lifecycle.exit_reason is not None:
            self.end(*lifecycle.exit_reason)
        self.on_event()

    def _tell_launcher_of(self, stalled: pb.Departure) -> None:
        """For a neighbour too, which cannot do so while its GIL is held."""
        is_new = self.generation is not None and stalled.generation == self.generation.number
        if is_new and stalled.member.host == self.lifecycle.member.host:
            hung_exit.wake_launcher()

    def _act(self, action: Action) -> None:
        match action:
            case Adopt(record):
                self._adopt(record)
            case Revoke(fault) if self.generation is not None:
                self.generation.told = self.generation.told or fault
                self.generation.revoke(_engine.FaultKind.TOLD)
            case Probe(members):
                self.links.probe(members)

    def _adopt(self, record: pb.Record) -> None:
        if self.generation is not None:
            self.on_stop(self.generation.number)
        elif record.generation > 1:
            self.activity.start_probation()
            hung_exit.wake_launcher()
        known = self.generation.member_ids if self.generation else ()
        number = record.generation
        generation = self.generation = Generation(
            self.engine,
            self.config.job,
            record,
            self.lifecycle.member.id,
            lambda: self.on_stop(number),
        )
        if generation.member_ids[-1] not in known:  # Joiners come last, and need new links.
            self.links.descriptors.check()
            self._tell_of_shortage()
        self.links.switch_to(generation, record.secret)
        self.links.connect(generation, generation.standing_links())
        if self.lifecycle.member.supervised:
            launcher_note.note_rank(generation.rank)
        log.info("%s: rank %d of %d", generation.context(), generation.rank, generation.size)
        self._loop.call_later(FIRST_PROBE_SECONDS, self._probe, generation, FIRST_PROBE_SECONDS)

    def _probe(self, generation: Generation, pause: float) -> None:
        """A member that died before it dialled has no link that could close, but its port has."""
        is_current = generation is self.generation and self.lifecycle.exit_reason is None
        if is_current and (awaited := generation.awaited_diallers()):
            self.links.probe(awaited[:PROBES_MAX])
            self._loop.call_later(pause, self._probe, generation, 2 * pause)

    def _probe_unanswered(self) -> None:
        """A holder that has not heard of this generation takes no link, but it has not vanished."""
        generation, now = self.generation, self._loop.time()
        if generation is None or self.lifecycle.holder or not self.lifecycle.unanswered:
            self._unanswered_since = now
        elif now >= self._unanswered_since + generation.link_timeout:
            self._unanswered_since, ids = now, self.lifecycle.unanswered
            members = (each for each in generation.members if each.id in ids)
            self.links.probe(filter(generation.can_probe, members), were_silent=True)

    def _check_descriptors(self) -> None:
        if self.session.away_since is not None:  # A new connection takes descriptors too.
            self.links.descriptors.check()
        self._tell_of_shortage()

    def _tell_of_shortage(self) -> None:
        if self._shortage != self.links.descriptors.shortage:
            self._shortage = self.links.descriptors.shortage
            message = "job %r: this worker cannot make links: %s; it goes once its state is safe"
            log.warning(message, self.config.job, self._shortage)
            self.session.send()

    def _on_engine_event(self) -> None:
        sightings = self.engine.take_link_failures()
        with self.changed:
            generation = self.generation
            fault = generation.fault() if generation else None
            if generation is not None and fault is not None:
                self.on_stop(generation.number)
                ids = {peer_id(member_id): member_id for member_id in generation.member_ids}
                for peer, kind in sightings:
                    if peer in ids:
                        self.lifecycle.on_sighting(ids[peer], _SIGHTINGS[kind])
                if sightings or self.lifecycle.fault is None:
                    self.lifecycle.on_fault(fault)
                    self.session.send()
            self.changed.notify_all()
        self.on_event()

    def _on_sighting(self, member_id: str, kind: pb.Sighting.Kind) -> None:
        with self.changed:
            self.lifecycle.on_sighting(member_id, kind)
        self.session.send()

    async def _rejoin(self) -> None:
        await self._stop_talking()
        with self.changed:
            if (
                self.lifecycle.exit_reason is None
                or self.lifecycle.exit_reason.end is not End.REMOVED
            ):
                return
            self._incarnation += 1
            self.lifecycle.rejoin(f"{self.member_id}.{self._incarnation}")
            self.generation = None
            self.links.switch_to(None)
            self.engine.forget()
        self._talking = asyncio.create_task(self.session.run())

    async def _stop_talking(self) -> None:
        self._talking.cancel()
        await asyncio.wait([self._talking])
        # Until it is taken, the task keeps its error, whose frames keep the connection open.
        if self._talking.cancelled():
            with contextlib.suppress(asyncio.CancelledError):
                self._talking.result()

    async def _run(self) -> None:
        self._loop.add_reader(self.engine.events_fd, self._on_engine_event)
        self._talking = asyncio.create_task(self._open_and_talk())
        try:
            while (
                exit_reason := self.lifecycle.exit_reason
            ) is None or exit_reason.end is End.REMOVED:
                if self._talking.done() and not self._talking.cancelled():
                    self._talking.result()
                self._wake.clear()
                timer = self._loop.call_later(POLL_SECONDS, self._wake.set)
                await self._wake.wait()
                timer.cancel()
                # Higher ranks dial, so nothing else would notice one that died before it could.
                for peer in self.generation.take_overdue_peers() if self.generation else ():
                    self._on_sighting(peer, pb.Sighting.SILENT)
                self._probe_unanswered()
                self._check_descriptors()
                self.on_event()
        except Exception as problem:
            log.exception("the control thread failed")
            self.end(End.ABORTED, f"the control thread failed: {problem!r}")
        finally:
            await self._shut_down()

    async def _open_and_talk(self) -> None:
        address = self.config.address or await self.session.own_address()
        if address is None:
            return
        try:
            member = copy.deepcopy(self.lifecycle.member)
            if self.config.controller:
                check_credentials(self.config)
                self.links.listen(address, member)
                self.activity.start()
            else:
                member.memory_domain = self.member_id
            member.metrics_address = self.metrics.serve(address, self.config)
        except (ConfigError, OSError) as problem:
            return self.end(End.REFUSED, str(problem))
        with self.changed:
            self.lifecycle.set_member(member)
        await self.session.run()

    async def _shut_down(self) -> None:
        self.links.switch_to(None)
        self.engine.close()
        self.on_event()
        if self.lifecycle.exit_reason and self.lifecycle.exit_reason.end is End.ABORTED:
            await self.metrics.read_gpu_once_more()
        gone = self.session.ends_with_a_peer and self.session.away_since is not None
        if self.lifecycle.owes_goodbye and self.session.has_spoken and not gone:
            self.session.send()
            await asyncio.wait([self._talking], timeout=GOODBYE_SECONDS)
            for _ in range(round(FAILOVER_SECONDS / POLL_SECONDS)):
                if not self._talking.done() and self.session.expects_an_answer:
                    await asyncio.wait([self._talking], timeout=POLL_SECONDS)
        await self._stop_talking()
        # Not before the goodbye is stored, since a port that refuses is taken for a death.
        await self.links.close()
        self._loop.remove_reader(self.engine.events_fd)
        self.metrics.close()
        self.release()


def own_member(config: Config, member_id: str) -> pb.Member:
    return pb.Member(
        id=member_id,
        host=config.host or socket.gethostname(),
        pid=os.getpid(),
        cores=os.cpu_count(),
        local_rank=config.local_rank,
        launch_id=config.launch_id,
        supervised=launcher_note.is_followed(config),
    )


def _spec(config: Config) -> pb.JobSpec:
    progress_timeout = config.progress_timeout
    if progress_timeout == Config.progress_timeout:
        # Who lets calls wait for longer expects the others to take that long.
        progress_timeout = max(progress_timeout, config.timeout)
    return pb.JobSpec(
        size=config.size,
        min_size=config.min_size,
        max_size=config.max_size,
        host_size=config.host_size,
        max_host_failures=config.max_host_failures,
        heartbeat_timeout=config.heartbeat_timeout,
        progress_timeout=progress_timeout,
        # Ranks that differed in these would run different plans.
        shared_settings={
            "version": f"{__version__} (protocol {_engine.PROTOCOL_VERSION})",
            "algo": config.algo,
            "cuda transport": "on" if "cuda" in config.transports else "off",
            # Left out otherwise, as in the records of runs that began before there was one.
            **({"nccl transport": "on"} if "nccl" in config.transports else {}),
            **({"nccl_register": "on"} if config.nccl_register else {}),
            **tuning.shared_settings(config.tuning),
            **scripts.shared_settings(config),
        },
    )
