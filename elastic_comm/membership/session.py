"""Carries a worker's reports to the controller and its views back, through any outage."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import math
import random
import socket
import time
import uuid
from collections.abc import AsyncIterator
from typing import Protocol

import grpc

from elastic_comm.config import Config
from elastic_comm.config.parsers import split_address
from elastic_comm.membership.channel import call_metadata, explain_failure
from elastic_comm.membership.finder import Finder, leader_named_in
from elastic_comm.membership.lifecycle import End
from elastic_comm.membership.mirror import REPORT_SECONDS, Mirror, OutOfStep
from elastic_comm.membership.process_age import process_age
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto.control_pb2_grpc import ControllerStub
from elastic_comm.proto.pings import ping_stretch

log = logging.getLogger("elastic_comm")

FIRST_VIEW_SECONDS = 30.0  # Long, since thousands may be attaching. Pings notice a frozen leader.
RETRY_SECONDS_MIN, RETRY_SECONDS_MAX = 0.02, 0.2
STANDBY_MEMORY_SECONDS = 1.0
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.FAILED_PRECONDITION)
# Final only at first, so that a botched change of tokens ends no running job.
_DENIALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


class _PingsTooSlow(Exception):
    """A new leader waits by the run's heartbeat timeout, so pings must go by it too."""


class Client(Protocol):
    def report(self) -> pb.Report: ...
    def on_view(self, view: pb.View) -> None: ...
    def end(self, end: End, detail: str) -> None: ...
    async def accompany(self, channel: grpc.aio.Channel) -> None: ...


class Session:
    """`run` returns once a goodbye has been stored, or the worker has been refused."""

    def __init__(self, config: Config, client: Client) -> None:
        self._config, self._client = config, client
        self._addresses = (config.controller or "").split(",")
        self._changed = asyncio.Event()
        self._mirror = Mirror()
        self._standby_answered_at = -math.inf
        self._give_up_at: float | None = time.monotonic() + config.connect_timeout
        self.away_since: float | None = time.monotonic()
        self.ends_with_a_peer = False  # The controller runs in a worker, which may finish first.
        self.forgotten = False  # The controller has no record of this run, and takes none.

    @property
    def has_spoken(self) -> bool:
        """Whether the controller has ever answered."""
        return self._give_up_at is None

    @property
    def expects_an_answer(self) -> bool:
        """Whether it is attached, or replicas are there and about to elect a leader."""
        if self.away_since is None:
            return True
        latest = max(self.away_since, self._standby_answered_at)
        return time.monotonic() < latest + STANDBY_MEMORY_SECONDS + self._large_job_pause

    @property
    def is_in_large_job(self) -> bool:
        return self._mirror.report_seconds > REPORT_SECONDS

    @property
    def _large_job_pause(self) -> float:
        """The members of a large job take turns at a standby, or it would have no time to lead."""
        pause = RETRY_SECONDS_MAX * (self._mirror.report_seconds - REPORT_SECONDS)
        return min(pause, self._config.heartbeat_timeout / 8)  # Well within a member's grace.

    def send(self) -> None:
        self._changed.set()

    async def own_address(self) -> str | None:
        """This host's address on its route to the controller; None if there is no such route."""
        for address in itertools.cycle(self._addresses):
            try:
                return await asyncio.wait_for(_route_to(address), self._config.connect_timeout)
            except OSError as problem:
                if self._gives_up(problem.strerror or "its name could not be looked up in time"):
                    break
            await asyncio.sleep(RETRY_SECONDS_MAX)
        return None

    async def run(self) -> None:
        while True:
            with contextlib.suppress(_PingsTooSlow):
                async with Finder(self._config, channel_options(self._config)) as finder:
                    return await self._stay_attached(finder)

    async def _stay_attached(self, finder: Finder) -> None:
        pause = RETRY_SECONDS_MIN
        while True:
            turn = 0.0
            try:
                await self._attach(finder)
                if self._client.report().goodbye:
                    return
                cause = "it closed the stream"
                await finder.failed()
            except TimeoutError:
                cause = "it does not answer"
                await finder.failed()
            except OutOfStep:
                cause = "it sent a change that does not fit the record"
                await finder.failed()
            except grpc.aio.AioRpcError as error:
                if self._is_final(error):
                    return
                cause = explain_failure(self._config, error.details() or "") or _plain_cause(error)
                await finder.failed(error)
                if leader_named_in(error) is not None:
                    self._standby_answered_at = now = time.monotonic()
                    turn = random.SystemRandom().uniform(0, self._large_job_pause)
                    if self._give_up_at is not None:
                        # The address is right, so an election may take as long as init may.
                        self._give_up_at = now + self._config.connect_timeout
            _honour_cancellation()
            if self._gives_up(cause) or (self.ends_with_a_peer and self._client.report().goodbye):
                return
            if self.away_since is None:
                address = finder.target.address
                # A report may race the end of the stream that answers its goodbye.
                expected = self.ends_with_a_peer or self._client.report().goodbye
                level = logging.DEBUG if expected else logging.WARNING
                log.log(level, "lost the controller at %s (%s); reconnecting", address, cause)
                self.away_since, pause = time.monotonic(), RETRY_SECONDS_MIN
            await asyncio.sleep(pause + turn)
            pause = min(2 * pause, RETRY_SECONDS_MAX)

    def _gives_up(self, cause: str) -> bool:
        if self._give_up_at is None or time.monotonic() < self._give_up_at:
            return False
        where = self._config.controller
        self._client.end(End.TIMED_OUT, f"cannot reach the controller at {where}: {cause}")
        return True

    def _is_final(self, error: grpc.aio.AioRpcError) -> bool:
        if error.code() in _REFUSALS or (error.code() in _DENIALS and not self.has_spoken):
            self._client.end(End.REFUSED, error.details() or "the controller refused this worker")
            return True
        if error.code() is grpc.StatusCode.NOT_FOUND:
            report = self._client.report()
            if self._mirror.offer(report.run_id):
                self._standby_answered_at = time.monotonic()  # A goodbye is worth the wait.
                return False
            # A member can train on as long as nothing changes; a joiner has nothing to wait for.
            if report.generation and not self.forgotten:
                log.warning("job %r cannot survive a fault: %s", report.job, error.details())
            self.forgotten = True
            if not report.generation:
                self._client.end(End.JOB_ENDED, "the controller has no record of this run")
            return not report.generation or bool(report.goodbye)
        return False

    async def _attach(self, finder: Finder) -> None:
        config = self._config
        timeout = max(config.heartbeat_timeout if self.has_spoken else config.connect_timeout, 1.0)
        channel = await finder.connect(timeout)
        stub = ControllerStub(channel)  # type: ignore[no-untyped-call]
        stream = stub.Attach(self._messages(), metadata=call_metadata(config))
        companion = None
        try:
            async with asyncio.timeout(FIRST_VIEW_SECONDS) as first_answer:
                async for view in stream:
                    self.away_since = self._give_up_at = None
                    self.forgotten = False
                    view = self._hear(view)
                    if (
                        0
                        < (shorter := view.record.spec.heartbeat_timeout)
                        < config.heartbeat_timeout
                    ):
                        self._config = dataclasses.replace(config, heartbeat_timeout=shorter)
                        raise _PingsTooSlow
                    if companion is None:
                        first_answer.reschedule(None)
                        companion = asyncio.create_task(self._client.accompany(channel))
                        await finder.found()
        finally:
            # gRPC keeps the connection for as long as the stream's sender waits for a report.
            self._changed.set()
            if companion is not None:
                # A call whose channel closes before its first turn stays in a reference cycle.
                await _cancel(companion)

    def _hear(self, view: pb.View) -> pb.View:
        held, view = self._mirror.record, self._mirror.complete(view)
        record = view.record
        if record.term > held.term and record.run_id == held.run_id and not record.outcome:
            generation = self._client.report().generation
            if held.generation >= generation >= record.generation > 0:
                detail = "the controller had lost this generation, and the job went on without it"
                self._client.end(End.REMOVED, detail)
        self._client.on_view(view)
        return view

    async def _messages(self) -> AsyncIterator[pb.Report]:
        prepare = self._opening
        async for report in self._reports():
            yield prepare(report)
            prepare = self._mirror.shorten

    def _opening(self, report: pb.Report) -> pb.Report:
        if not report.generation:
            report.process_age = process_age()
        return self._mirror.opening(report)

    async def _reports(self) -> AsyncIterator[pb.Report]:
        # An event of its own, so that a dead stream's sender cannot use up a change.
        changed = self._changed = asyncio.Event()
        while True:
            changed.clear()
            yield self._client.report()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._mirror.report_seconds):
                    await changed.wait()


class SoloSession(Session):
    """Stands in for the controller of a worker that runs alone."""

    async def own_address(self) -> str:
        return "127.0.0.1"

    async def run(self) -> None:
        self.away_since = self._give_up_at = None
        record = pb.Record(run_id=uuid.uuid4().hex)
        async for report in self._reports():
            if report.goodbye:
                return
            record = pb.Record(
                run_id=record.run_id,
                generation=report.generation + bool(report.intent or not report.generation),
                spec=report.spec,
                members=[report.member],
                decided=report.cast,
            )
            if report.generation and report.intent and not report.holder:
                record.outcome, record.outcome_detail = pb.ENDED, "all state lost"
            self._client.on_view(pb.View(record=record, local_rank=report.member.local_rank))


async def _cancel(task: asyncio.Task[None]) -> None:
    """gRPC swallows a cancellation that meets a call which has failed before its first answer."""
    while task.cancel():
        await asyncio.wait([task], timeout=RETRY_SECONDS_MIN)


def _honour_cancellation() -> None:
    """For one of this task's own that gRPC has swallowed."""
    if (task := asyncio.current_task()) is not None and task.cancelling():
        raise asyncio.CancelledError


async def _route_to(address: str) -> str:
    candidates = await asyncio.get_running_loop().getaddrinfo(
        *split_address(address), type=socket.SOCK_DGRAM
    )
    problem = OSError()
    for family, kind, _, _, target in sorted(candidates, key=lambda c: c[0] != socket.AF_INET):
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)  # Looks the route up, and sends nothing.
                return str(probe.getsockname()[0])
        except OSError as error:
            problem = error
    raise problem


def channel_options(config: Config) -> list[tuple[str, int]]:
    half_timeout_ms = max(int(config.heartbeat_timeout * 500), 500)
    return [
        ("grpc.keepalive_time_ms", half_timeout_ms * ping_stretch(config.size or 0)),
        ("grpc.http2.ping_timeout_ms", 2 * half_timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
        # Or each view would be answered by a ping that probes the bandwidth.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.enable_retries", 0),
    ]


def _plain_cause(error: grpc.aio.AioRpcError) -> str:
    details = error.details() or error.code().name
    if "refused" in details.lower():
        return "the connection was refused"
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return "something else listens there"
    return details.rpartition("last error: ")[2]
