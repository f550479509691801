"""The controller over real gRPC, with light workers."""

import asyncio
import contextlib
import json
import math
import signal
import subprocess
import sys

import grpc
import light_worker
import pytest
from light_worker import JOB, OPTIONS, WAIT_SECONDS
from prometheus_client.parser import text_string_to_metric_families
from support.services import ControllerProcess, http_get

from elastic_comm.config import Config
from elastic_comm.controller.rpc.server import serve
from elastic_comm.controller.store.base import ABSENT
from elastic_comm.controller.store.etcd import EtcdStore
from elastic_comm.controller.store.etcd_client import EtcdClient
from elastic_comm.controller.store.sqlite import SqliteStore
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto.control_pb2_grpc import ControllerStub

Status = grpc.StatusCode


@pytest.fixture(params=["sqlite", "etcd"])
def store(request, tmp_path):
    """Arguments for `serve`."""
    if request.param == "etcd":
        return {"etcd": [request.getfixturevalue("etcd").url]}
    return {"data_dir": tmp_path / "data"}


def as_options(store):
    return ["--etcd", *store["etcd"]] if "etcd" in store else ["--data-dir", store["data_dir"]]


@contextlib.asynccontextmanager
async def opened(store):
    direct = (
        EtcdStore(EtcdClient(store["etcd"])) if "etcd" in store else SqliteStore(store["data_dir"])
    )
    try:
        yield direct
    finally:
        await direct.close()


async def call(address, method, request):
    async with grpc.aio.insecure_channel(address, OPTIONS) as channel:
        return await getattr(ControllerStub(channel), method)(request, timeout=WAIT_SECONDS)


async def eventually(condition):
    async with asyncio.timeout(WAIT_SECONDS):
        while not await asyncio.to_thread(condition):
            await asyncio.sleep(0.05)


def ids(record):
    return "".join(member.id for member in record.members)


def reasons(record):
    return {each.member.id: pb.Departure.Reason.Name(each.reason) for each in record.departures}


def samples(address):
    families = text_string_to_metric_families(http_get(f"http://{address}/metrics"))
    return {
        (sample.name, sample.labels["training_job"]): sample.value
        for family in families
        for sample in family.samples
        if "training_job" in sample.labels
    }


async def test_a_job_lives_through_a_death_and_a_join_and_finishes(store, start_job, attach):
    async with serve(**store) as server:
        a, b, c = await start_job(server.address, "abc")
        request = pb.ExitRequest(job=JOB, launch_id="launch-a", detail="was killed by SIGKILL")
        reply = await call(server.address, "ReportExit", request)
        assert reply == pb.ExitReply(run_id=a.report.run_id, reason=pb.Departure.DIED)
        view = await b.until(lambda view: view.HasField("fault"))
        assert view.fault.detail == "rank 0 on host-a died (was killed by SIGKILL)"

        await b.shrink(cast=8)
        await c.shrink(cast=7)
        for worker in (b, c):
            record = await worker.adopt(2)
            assert (ids(record), record.decided.number) == ("bc", 7)

        d = await attach(server.address, "d", run_id=reply.run_id)
        assert (await d.until(lambda view: True)).local_rank == 0
        await d.send(intent=pb.Report.GROW)
        for worker in (b, c):
            await worker.until(lambda view: view.record.joiners == 1)
            await worker.send(intent=pb.Report.GROW)
        for worker in (b, c, d):
            assert ids(await worker.adopt(3)) == "bcd"

        for worker in (b, c, d):
            await worker.send(goodbye=pb.Departure.FINISHED, decided=pb.Vote(number=20))
            await worker.call.done_writing()
            assert (await worker.ending())[0] == Status.OK
    async with opened(store) as direct:
        record = pb.Record.FromString((await direct.load())[JOB].value)
    assert (record.outcome, record.decided.number) == (pb.FINISHED, 20)


async def test_a_killed_controller_picks_up_its_jobs(store, start_job, attach):
    with ControllerProcess(*as_options(store)) as controller:
        a, b, c = await start_job(controller.address, "abc")
        (other,) = await start_job(controller.address, "z", job="other")
        controller.kill()
        await c.channel.close()
        controller.start()
        assert controller.status("other").record.run_id == other.report.run_id
        assert [each.state for each in controller.status(JOB).members] == [
            pb.MemberStatus.SILENT
        ] * 3
        for worker in (a, b):
            assert (await worker.ending())[0] == Status.UNAVAILABLE
            await worker.attach()
        for worker in (a, b):
            await worker.shrink(cast=3)
        record = await a.adopt(2)
        assert (ids(record), reasons(record)) == ("ab", {"c": "SILENT"})
        assert record.run_id == b.report.run_id
        await eventually(lambda: "generation 2, size 2" in controller.log)


async def test_a_newer_format_is_refused_and_kept(store, start_job, attach):
    newer = pb.Record(format_version=3, job=JOB).SerializeToString()
    async with opened(store) as direct:
        entry = await direct.swap(JOB, ABSENT, newer)
    async with serve(**store) as server:
        code, details = await (await attach(server.address, "a", 1)).ending()
        assert code == Status.FAILED_PRECONDITION
        assert "stored in format 3" in details
        await start_job(server.address, "b", job="other")
    async with opened(store) as direct:
        assert (await direct.load())[JOB] == entry


async def test_an_ended_job_goes_with_its_metrics(store, start_job):
    async with serve(**store, metrics_port=0, config=Config(retention=0.1)) as server:
        await start_job(server.address, "a")
        assert await asyncio.to_thread(samples, server.metrics_address)
        await call(server.address, "Abort", pb.AbortRequest(job=JOB))
        await eventually(lambda: not samples(server.metrics_address))
    async with opened(store) as direct:
        assert await direct.load() == {}


async def test_while_etcd_is_away_faults_spread_and_the_generation_waits(etcd, start_job):
    with ControllerProcess("--etcd", etcd.url, "--lease", 60) as controller:
        a, b, _ = await start_job(controller.address, "abc")
        etcd.kill()
        await a.shrink(sightings=[pb.Sighting(member="c", kind=pb.Sighting.DEAD)])
        assert (await b.until(lambda view: view.HasField("fault"))).fault.culprit == "c"
        await b.shrink()
        await eventually(lambda: "waits for the store" in controller.log)
        record = controller.status(JOB).record
        assert (record.generation, reasons(record)) == (1, {})
        etcd.start()
        assert ids(await a.adopt(2)) == "ab"


async def test_a_write_that_timed_out_counts_once_when_it_lands(etcd, start_job):
    with ControllerProcess("--etcd", etcd.url, "--lease", 60) as controller:
        (a,) = await start_job(controller.address, "a")
        etcd.freeze()
        await a.shrink(cast=4)
        await eventually(lambda: "waits for the store" in controller.log)
        etcd.thaw()
        record = await a.adopt(2)
        assert (record.generation, record.decided.number) == (2, 4)
        assert "somebody else" not in controller.log


async def test_a_record_changed_by_another_hand_is_loaded_and_not_overwritten(etcd, start_job):
    store = {"etcd": [etcd.url]}
    async with serve(**store) as server, opened(store) as direct:
        (a,) = await start_job(server.address, "a")
        ended = a.view.record
        ended.outcome, ended.outcome_detail, ended.ended_at = pb.ENDED, "elsewhere", 4e9
        await direct.swap(JOB, (await direct.load())[JOB].revision, ended.SerializeToString())
        await a.shrink()
        assert (await a.ending())[0] == Status.ABORTED
        a.view = None
        await a.attach()
        assert (await a.until(lambda view: True)).record == ended


async def test_a_worker_that_holds_the_gil_stays_and_a_frozen_one_goes(attach):
    with ControllerProcess() as controller:
        a = await attach(controller.address, "a", 2)
        command = [sys.executable, light_worker.__file__, controller.address, "b", "2"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as b:
            try:
                await a.adopt(1)
                b.stdin.write(b"4\n")
                b.stdin.flush()
                assert await asyncio.to_thread(b.stdout.readline) == b"awake\n"
                assert controller.status(JOB).members[1].state == pb.MemberStatus.STALLED
                b.send_signal(signal.SIGSTOP)
                await a.shrink()
                record = await a.adopt(2)
                assert (ids(record), reasons(record)) == ("a", {"b": "SILENT"})
            finally:
                b.kill()


async def test_a_frozen_controller_blames_nobody(start_job, attach):
    with ControllerProcess("--heartbeat-timeout", 1.6) as controller:
        a, b = await start_job(controller.address, "ab")
        controller.freeze()
        await b.channel.close()
        await asyncio.sleep(1.7)
        controller.thaw()
        # On a new connection, since the controller may drop the old one for an overdue ping.
        await (await attach(controller.address, "a", run_id=a.report.run_id)).adopt(1)
        await asyncio.sleep(2.1)
        status = controller.status(JOB)
        assert status.members[1].state == pb.MemberStatus.SILENT
        assert not status.HasField("fault")


async def test_a_worker_may_ping_often(start_job):
    options = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    async with serve(heartbeat_timeout=60) as server:
        (a,) = await start_job(server.address, "a", options=options)
        await asyncio.sleep(1)
        await a.shrink()
        assert (await a.adopt(2)).generation == 2


async def test_a_worker_that_reads_nothing_holds_up_nobody_and_gets_the_latest(start_job, attach):
    settings = {f"setting-{index}": "x" * 300 for index in range(64)}  # Views of 20 kB.
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with serve(heartbeat_timeout=60) as server:
        (a,) = await start_job(server.address, "a", shared_settings=settings)
        slow = await attach(server.address, "b", shared_settings=settings, options=small_window)
        await slow.until(lambda view: True)
        for generation in range(2, 101):
            await a.shrink()
            await a.adopt(generation)
        seen = []
        await slow.until(lambda view: seen.append(view) or view.record.generation == 100)
        assert len(seen) < 50


async def test_a_new_stream_supersedes_the_old(start_job, attach):
    async with serve() as server:
        (old,) = await start_job(server.address, "a")
        new = await attach(server.address, "a", run_id=old.report.run_id)
        assert (await old.ending())[0] == Status.ABORTED
        await new.adopt(1)
        await new.shrink()
        assert ids(await new.adopt(2)) == "a"


@pytest.mark.parametrize(
    ("keywords", "code", "sentence"),
    [
        ({"size": 3}, Status.FAILED_PRECONDITION, "has size=3, but job 'job' has size=1"),
        ({"job": "new"}, Status.FAILED_PRECONDITION, "size is needed"),
        ({"job": "new", "run_id": "r"}, Status.NOT_FOUND, "no record of job 'new'"),
        ({"job": ""}, Status.INVALID_ARGUMENT, "a job name must be 1 to 128 printable"),
        ({"job": "a\nb"}, Status.INVALID_ARGUMENT, "a job name must be 1 to 128 printable"),
        ({"size": 1, "min_size": 2}, Status.INVALID_ARGUMENT, "min_size (2) is above size (1)"),
        ({"progress_timeout": 1e-30}, Status.INVALID_ARGUMENT, "progress_timeout must be from"),
        ({"heartbeat_timeout": math.nan}, Status.INVALID_ARGUMENT, "heartbeat_timeout must be"),
    ],
)
async def test_a_refusal_names_its_cause_and_harms_nothing(
    start_job, attach, keywords, code, sentence
):
    async with serve() as server:
        (a,) = await start_job(server.address, "a")
        ending = await (await attach(server.address, "b", **keywords)).ending()
        assert ending[0] == code
        assert sentence in ending[1]
        (status,) = (await call(server.address, "Status", pb.StatusRequest())).jobs
        assert len(a.view.record.secret) == 32
        a.view.record.ClearField("secret")
        assert (status.record, len(status.members)) == (a.view.record, 1)


async def test_a_stream_ends_with_ok_only_after_a_goodbye(start_job):
    async with serve() as server:
        (a,) = await start_job(server.address, "a")
        await a.call.done_writing()
        assert (await a.ending())[0] == Status.ABORTED


@pytest.mark.parametrize("payload", [b"\xff\xff\xff", b"x" * (5 << 20)], ids=["garbled", "huge"])
@pytest.mark.parametrize("first", [True, False])
async def test_a_malformed_message_ends_only_its_own_stream(start_job, payload, first, caplog):
    async with serve() as server:
        (a,) = await start_job(server.address, "a")
        raw = a.channel.stream_stream("/elastic_comm.v1.Controller/Attach")
        report = pb.Report(job=JOB, member=pb.Member(id="b")).SerializeToString()
        with pytest.raises(grpc.aio.AioRpcError) as refused:
            async for _ in raw(iter([payload] if first else [report, payload])):
                pass
        assert refused.value.code() in (Status.INVALID_ARGUMENT, Status.RESOURCE_EXHAUSTED)
        await a.shrink()
        assert ids(await a.adopt(2)) == "a"
    assert not [entry for entry in caplog.records if entry.exc_info]


async def test_metrics_and_targets_follow_the_members(attach):
    name = 'a "quoted"\\job'
    async with serve(metrics_port=0) as server:
        workers = [light_worker.LightWorker(server.address, each, 2, job=name) for each in "ab"]
        for port, worker in enumerate(workers, 9000):
            worker.report.member.metrics_address = f"host-a:{port}"
            await worker.attach()
        await workers[0].adopt(1)
        await workers[0].shrink(sightings=[pb.Sighting(member="b", kind=pb.Sighting.DEAD)])
        await workers[0].adopt(2)
        values = await asyncio.to_thread(samples, server.metrics_address)
        targets = await asyncio.to_thread(http_get, f"http://{server.metrics_address}/targets")
        for worker in workers:
            await worker.channel.close()
    assert values["elastic_comm_generation", name] == 2
    assert values["elastic_comm_size", name] == 1
    assert values["elastic_comm_recovery_seconds_count", name] == 1
    assert values["elastic_comm_recovery_seconds_sum", name] > 0
    (target,) = json.loads(targets)
    assert target["targets"] == ["host-a:9000"]
    assert target["labels"]["__meta_elastic_comm_job"] == name
