"""What large jobs, crowds and bad clients cost: changes, limits and the search for the leader."""

import asyncio
import contextlib
import resource
import socket
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from light_worker import JOB, OPTIONS, WAIT_SECONDS
from scenario import SHRINK, Scenario, saw, vote
from support.services import free_port

from elastic_comm.config import Config
from elastic_comm.controller.machine import checks, run
from elastic_comm.controller.machine.actions import PendingView, Refusal
from elastic_comm.controller.rpc import driver, limits
from elastic_comm.controller.rpc import server as server_module
from elastic_comm.controller.rpc.server import serve
from elastic_comm.controller.rpc.wire import Holding, ViewEncoder
from elastic_comm.errors import ConfigError
from elastic_comm.membership import finder
from elastic_comm.membership.mirror import Mirror, OutOfStep
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto import telemetry_pb2 as tpb
from elastic_comm.proto.control_pb2_grpc import ControllerStub
from elastic_comm.proto.telemetry_pb2_grpc import TelemetryStub

Status = grpc.StatusCode


def group_of(size):
    return Scenario().start_job([f"worker-{index:04}" for index in range(size)])


def lose_last(job):
    *survivors, victim = (member.id for member in job.stored.members)
    job.report(survivors[:1], sightings=saw(pb.Sighting.DEAD, [victim]))
    job.disconnect([victim])
    asks = {job.streams[name]: job.prepare(name, intent=SHRINK, cast=vote(1)) for name in survivors}
    job.job.reports(asks, job.now)
    job.advance()
    job.adopt(survivors)
    return survivors


def test_a_change_and_a_new_controller_cost_each_member_the_same_at_any_size():
    def bytes_per_member(size):
        job = group_of(size)
        job.bytes_sent = 0
        survivors = lose_last(job)
        job.restart()
        job.connect(survivors)
        assert (job.stored.generation, job.stored.decided.number) == (2, 1)
        return job.bytes_sent / len(survivors)

    assert bytes_per_member(400) < 1.1 * bytes_per_member(20)


def test_a_worker_that_missed_generations_gets_the_whole_record():
    job = group_of(6)
    job.arrive("spare", run_id=job.stored.run_id)
    for missed in (1, 2):
        job.disconnect(["spare"])
        for _ in range(missed):
            lose_last(job)
        job.connect(["spare"])
        assert job.views["spare"].record == job.stored


def test_a_change_that_does_not_fit_empties_the_mirror():
    record = group_of(3).stored
    held = Holding(record.run_id, 1, 3, 0)
    change = pb.View.FromString(b"".join(ViewEncoder().encode(PendingView(record), 0, held)[0]))
    mirror = Mirror()
    mirror.complete(pb.View(record=pb.Record(run_id=record.run_id, generation=1)))
    with pytest.raises(OutOfStep):
        mirror.complete(change)
    assert mirror.opening(pb.Report()).holds == pb.Holding(checksum=0)


def test_reports_are_brief_only_for_a_controller_that_has_said_so():
    mirror = Mirror()
    for view, job in [(pb.View(), JOB), (pb.View(report_seconds=1), "")]:
        mirror.complete(view)
        assert mirror.shorten(pb.Report(job=JOB, generation=1)).job == job
    mirror.opening(pb.Report())
    assert mirror.shorten(pb.Report(job=JOB, generation=1)).job == JOB


def test_a_new_leader_waits_while_members_keep_coming_back():
    job = group_of(12)
    *survivors, dead = job.reports
    job.report(survivors[:1], sightings=saw(pb.Sighting.CLOSED, list(job.reports)[1:]))
    for name in survivors:
        job.reports[name].intent = SHRINK
    job.restart()
    job.job.took_over()
    for name in survivors:
        job.connect([name])
        job.wait(1.2)
    job.wait(1)
    assert job.reasons == {dead: "DIED"}


def test_a_job_takes_no_more_workers_than_the_limit(monkeypatch):
    monkeypatch.setattr(run, "MEMBERS_MAX", 3)
    job = Scenario().start_job("ab")
    for name in "cd":
        job.arrive(name)
    assert {name: str(why) for name, why in job.endings.items()} == {
        "d": "job 'job' has 3 workers, which is the limit"
    }


def test_a_bad_report_that_many_send_refuses_each_of_them():
    job = Scenario().start_job("abc")
    report = pb.Report(generation=1, holder=True, intent=7)
    job.job.reports({job.streams[name]: report for name in "ab"}, job.now)
    job.advance()
    job.report("c", exclude=["a"] * (checks.PEERS_NAMED_MAX + 1))
    assert all("does not know" in str(job.endings[name]) for name in "ab")
    assert "at most 65536 other members" in str(job.endings["c"])


@pytest.mark.parametrize("field", ["member", "spec", "cast", "decided"])
def test_unknown_fields_cannot_swell_a_record(field):
    job = Scenario().start_job("a")
    job.disconnect("a")
    padding = pb.PageIndex(pages=["x" * 200_000]).SerializeToString()
    getattr(job.reports["a"], field).MergeFromString(padding)
    job.connect("a")
    assert "can take at most" in str(job.endings["a"])


def test_each_address_has_a_rate_of_its_own():
    rate = limits.CallRate(1)
    for port in range(limits.BURST_SECONDS):
        rate.admit(f"ipv4:127.0.0.1:{port}")
    with pytest.raises(Refusal):
        rate.admit("ipv4:127.0.0.1:99")
    rate.admit("ipv4:127.0.0.2:99")


@pytest.mark.parametrize(
    ("stub", "method", "request_"),
    [
        (ControllerStub, "Status", pb.StatusRequest()),
        (TelemetryStub, "Inspect", tpb.InspectRequest()),
        (TelemetryStub, "Dump", tpb.DumpRequest(job="job")),
    ],
    ids=["Status", "Inspect", "Dump"],
)
async def test_a_flood_of_calls_is_refused_and_members_go_on(start_job, stub, method, request_):
    async with serve(config=Config(connection_rate=1)) as server:
        (a,) = await start_job(server.address, "a")
        with pytest.raises(grpc.aio.AioRpcError) as refused:
            for _ in range(200):
                await getattr(stub(a.channel), method)(request_)
        assert refused.value.code() == Status.RESOURCE_EXHAUSTED
        assert "limit of 1 new calls a second" in refused.value.details()
        await a.shrink()
        await a.adopt(2)


@pytest.mark.parametrize("method", ["Withdraw", "ReportExit", "Status", "Evict", "Abort"])
async def test_a_malformed_request_is_named(method, caplog):
    async with serve() as server, grpc.aio.insecure_channel(server.address, OPTIONS) as channel:
        with pytest.raises(grpc.aio.AioRpcError, match="the request is no") as refused:
            await channel.unary_unary(f"/elastic_comm.v1.Controller/{method}")(b"\xff\xff\xff")
    assert refused.value.code() == Status.INVALID_ARGUMENT
    assert not [entry for entry in caplog.records if entry.exc_info]


async def test_silent_and_babbling_connections_are_closed_and_hold_up_nobody(
    start_job, monkeypatch
):
    monkeypatch.setattr(server_module, "HANDSHAKE_TIMEOUT_SECONDS", 1)
    async with serve(heartbeat_timeout=600) as server:
        host, _, port = server.address.rpartition(":")
        strangers = [await asyncio.open_connection(host, port) for _ in range(100)]
        for _, writer in strangers[::2]:
            writer.write(b"GET / HTTP/1.0\r\n\r\n")
        await start_job(server.address, "ab")
        async with asyncio.timeout(WAIT_SECONDS):
            for reader, writer in strangers:
                with contextlib.suppress(ConnectionError):
                    await reader.read()
                writer.close()


async def test_connections_are_limited_and_idle_ones_make_room(start_job, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4, 4))
    monkeypatch.setattr(server_module, "IDLE_TIMEOUT_SECONDS", 1.5)
    async with serve() as server, contextlib.AsyncExitStack() as stack:
        (a,) = await start_job(server.address, "a")
        channels = [grpc.aio.insecure_channel(server.address, OPTIONS) for _ in range(2)]
        idle, extra = [ControllerStub(await stack.enter_async_context(each)) for each in channels]
        await idle.Status(pb.StatusRequest())
        with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
            await extra.Status(pb.StatusRequest())
        await extra.Status(pb.StatusRequest(), wait_for_ready=True, timeout=WAIT_SECONDS)
        await a.shrink()
        await a.adopt(2)


async def test_a_large_job_shares_its_status_until_the_record_changes(start_job, monkeypatch):
    monkeypatch.setattr(driver, "STATUS_SHARED_FROM_WORKERS", 2)
    monkeypatch.setattr(driver, "STATUS_SHARED_SECONDS", 600)
    async with serve() as server:
        a, b = await start_job(server.address, "ab")

        async def status():
            return (await ControllerStub(a.channel).Status(pb.StatusRequest())).jobs[0]

        first = await status()
        await a.shrink(position=pb.Position(steps=5))
        assert await status() == first
        await b.shrink()
        await a.adopt(2)
        latest = await status()
        assert (latest.record.generation, latest.members[0].position.steps) == (2, 5)


async def test_a_job_beyond_the_limit_is_refused(start_job, attach, monkeypatch):
    monkeypatch.setattr(driver, "JOBS_MAX", 1)
    async with serve() as server:
        await start_job(server.address, "a")
        code, details = await (await attach(server.address, "b", 1, job="other")).ending()
    assert code == Status.FAILED_PRECONDITION
    assert "already has 1 jobs" in details


async def test_an_embedded_controller_needs_neither_aetcd_nor_health_checking(
    start_job, monkeypatch
):
    for package in ("aetcd", "grpc_health.v1"):
        monkeypatch.setitem(sys.modules, package, None)
    async with serve() as server:
        await start_job(server.address, "a")
    for keywords in ({"health_port": 0}, {"etcd": [f"127.0.0.1:{free_port()}"]}):
        with pytest.raises(ConfigError, match="pip install"):
            async with serve(**keywords):
                pass


async def test_workers_that_do_not_read_a_large_view_lose_their_permit(
    start_job, attach, monkeypatch
):
    monkeypatch.setattr(limits, "LARGE_VIEWS_AT_ONCE", 1)
    settings = {f"setting-{index}": "語" * 300 for index in range(64)}
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with serve(heartbeat_timeout=60) as server:
        (a,) = await start_job(server.address, "a", shared_settings=settings)
        assert a.view.ByteSize() > limits.LARGE_VIEW_BYTES
        for name in "bc":
            await attach(server.address, name, shared_settings=settings, options=small_window)
        for generation in range(2, 6):
            await a.shrink()
            await a.adopt(generation)


async def test_one_name_leads_to_the_leader_past_dead_frozen_and_standing_by(etcd, monkeypatch):
    async def addresses_of(host):
        assert host == "localhost"
        return [f"127.0.0.{last}" for last in (2, 3, 4, 5)]

    monkeypatch.setattr(finder, "addresses_of", addresses_of)
    port = free_port()
    silent_about_itself = Config(advertise=f"127.0.0.2:{port}")  # Its standby points nowhere.
    with socket.create_server(("127.0.0.3", port)):
        async with (
            serve(f"127.0.0.5:{port}", [etcd.url], config=silent_about_itself),
            serve(f"127.0.0.4:{port}", [etcd.url]),
        ):
            client = Config(controller=f"localhost:{port}", connect_timeout=WAIT_SECONDS)
            assert await finder.ask(client, "Status", pb.StatusRequest()) == pb.StatusReply()


async def test_health_follows_the_lead(etcd, monkeypatch):
    monkeypatch.setattr("elastic_comm.controller.rpc.health.WATCHERS_MAX", 1)

    def request(service):
        return health_pb2.HealthCheckRequest(service=service)

    states = health_pb2.HealthCheckResponse
    async with contextlib.AsyncExitStack() as first:
        await first.enter_async_context(serve(etcd=[etcd.url], config=Config(lease=3600)))
        async with (
            serve(etcd=[etcd.url], health_port=0) as second,
            grpc.aio.insecure_channel(second.health_address, OPTIONS) as channel,
        ):
            health = health_pb2_grpc.HealthStub(channel)
            for service in ("", "liveness", "readiness"):
                assert (await health.Check(request(service))).status == states.SERVING
            with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
                await health.Check(request("leadr"))
            with pytest.raises(grpc.aio.AioRpcError, match="UNIMPLEMENTED"):
                await ControllerStub(channel).Status(pb.StatusRequest())
            leads = health.Watch(request("leader"), timeout=WAIT_SECONDS)
            assert (await leads.read()).status == states.NOT_SERVING
            with pytest.raises(grpc.aio.AioRpcError, match="RESOURCE_EXHAUSTED"):
                await health.Watch(request("leader")).read()
            await first.aclose()  # It hands over, and its lease is not waited out.
            assert (await leads.read()).status == states.SERVING
