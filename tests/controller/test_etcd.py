"""The etcd store and its client: fences, large records, frozen members, TLS and credentials."""

import asyncio
import base64
import contextlib
import datetime
import random
import secrets
import time

import grpc
import pytest
import trustme
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from light_worker import JOB, WAIT_SECONDS
from support.relay import Relay
from support.services import ControllerProcess, Etcd, free_port

from elastic_comm.config import Config
from elastic_comm.controller.machine import records
from elastic_comm.controller.rpc.server import serve
from elastic_comm.controller.store import etcd_client, lease, pages
from elastic_comm.controller.store.base import ABSENT, StoreEntry, StoreError
from elastic_comm.controller.store.election import Election
from elastic_comm.controller.store.etcd import PAGES_PREFIX, PREFIX, EtcdStore, prefix_end
from elastic_comm.controller.store.etcd_client import EtcdAccess, EtcdClient
from elastic_comm.errors import ConfigError
from elastic_comm.membership.finder import ask
from elastic_comm.proto import control_pb2 as pb


@pytest.fixture
async def connect():
    async with contextlib.AsyncExitStack() as stack:

        def connect(*urls, **access):
            client = EtcdClient(urls, EtcdAccess(**{k: str(v) for k, v in access.items()}))
            stack.push_async_callback(client.close)
            return client

        yield connect


@pytest.fixture
def elected():
    elections = []

    async def elected(client, name, seconds=60):
        elections.append(election := Election(client, f"{name}:1", name, seconds))
        await election.enter()
        return election, EtcdStore(client, (await election.look()).fence)

    yield elected
    for election in elections:
        election.lease.stop()


async def pairs(client, prefix):
    request = client.rpc.RangeRequest(key=prefix, range_end=prefix_end(prefix))
    return (await client.call("Range", request)).kvs


def large_record(size):
    members = [pb.Member(id=secrets.token_hex(6), host="h" * 150) for _ in range(size)]
    return pb.Record(format_version=1, job=JOB, generation=1, members=members)


async def test_a_deposed_leader_changes_nothing(etcd, connect, elected):
    client = connect(etcd.url)
    election, old = await elected(client, "old")
    entry = await old.swap(JOB, ABSENT, b"one")
    await election.resign()
    _, new = await elected(client, "new")
    for job, revision, value in [
        (JOB, entry.revision, b"two"),
        (JOB, entry.revision, None),
        (JOB, entry.revision, records.encode(large_record(8000))),
        ("other", ABSENT, b"two"),
    ]:
        with pytest.raises(StoreError, match="no longer leads"):
            await old.swap(job, revision, value)
    with pytest.raises(StoreError, match="no longer leads"):
        await old.load()
    assert not await pairs(client, PAGES_PREFIX)
    assert await new.load() == {JOB: entry}


async def test_a_busy_leader_keeps_its_lease_and_a_hung_one_loses_it(
    etcd, connect, elected, monkeypatch
):
    election, _ = await elected(connect(etcd.url), "busy", seconds=2)
    time.sleep(3)  # Holds up the event loop.
    assert (await election.look()).fence
    monkeypatch.setattr(lease, "LOOP_HUNG_AFTER_SECONDS", 1)
    while (await election.look()).fence:
        await asyncio.sleep(0.1)


async def test_replicas_that_describe_themselves_alike_are_still_rivals(etcd, connect, elected):
    (first, _), _ = [await elected(connect(etcd.url), "same") for _ in range(2)]
    assert (await first.look()).rivals == 1


async def test_a_leader_that_stood_down_leads_again_under_a_new_fence(etcd, connect, monkeypatch):
    client = connect(etcd.url)
    config = Config(lease=3600)
    async with serve(etcd=[etcd.url], config=config) as server:
        (before,) = await pairs(client, b"/elastic-comm/replicas/")
        real = Election.look

        async def fails_once(_):
            monkeypatch.setattr(Election, "look", real)
            raise RuntimeError("any cause that leaves the lease alive")

        monkeypatch.setattr(Election, "look", fails_once)
        while Election.look is fails_once:
            await asyncio.sleep(0.02)
        await ask(Config(controller=server.address), "Status", pb.StatusRequest())
        (after,) = await pairs(client, b"/elastic-comm/replicas/")
        assert after.create_revision > before.create_revision


async def test_a_record_beyond_etcds_limits_is_stored_and_a_change_writes_little(etcd, connect):
    client = connect(etcd.url)
    store, record = EtcdStore(client), large_record(32768)
    entry = await store.swap(JOB, ABSENT, records.encode(record))
    assert len(await pairs(client, PAGES_PREFIX)) > 128
    for _ in range(5):
        del record.members[random.randrange(len(record.members))]
        record.members.add(id="joiner")
        record.generation += 1
        before, entry = entry, await store.swap(JOB, entry.revision, records.encode(record))
        stored = await pairs(client, PAGES_PREFIX)
        assert sum(len(each.value) for each in stored) == len(entry.value)
        new = sum(len(each.value) for each in stored if each.mod_revision > before.revision)
        assert new < len(entry.value) / 20
    assert await store.swap(JOB, before.revision, entry.value) == entry  # After a lost answer.
    assert await EtcdStore(client).load() == {
        JOB: StoreEntry(records.encode(record), entry.revision)
    }
    (index,) = await pairs(client, PREFIX)
    assert pb.Record.FromString(index.value).format_version == 2  # Older controllers refuse it.

    entry = await store.swap(JOB, entry.revision, b"small again")
    assert not await pairs(client, PAGES_PREFIX)
    entry = await store.swap(JOB, entry.revision, records.encode(large_record(2000)))
    await store.swap(JOB, entry.revision, None)
    assert not await pairs(client, PAGES_PREFIX)


async def test_a_swap_that_broke_off_leaves_the_old_record_and_is_swept_up(etcd, connect, elected):
    client = connect(etcd.url)
    election, store = await elected(client, "old")
    entry = await store.swap(JOB, ABSENT, records.encode(large_record(2000)))
    kept, call = await pairs(client, PAGES_PREFIX), client.call

    async def one_call_then_deposed(method, request):
        reply, client.call = await call(method, request), call
        await election.resign()
        return reply

    client.call = one_call_then_deposed
    with pytest.raises(StoreError):
        await store.swap(JOB, entry.revision, records.encode(large_record(8000)))
    assert len(await pairs(client, PAGES_PREFIX)) > len(kept)
    _, successor = await elected(client, "new")
    assert await successor.load() == {JOB: entry}
    assert await pairs(client, PAGES_PREFIX) == kept

    await client.call("Txn", client.rpc.TxnRequest(success=[store._put(kept[1].key, b"spoilt")]))
    with pytest.raises(records.UnreadableRecord, match="damaged"):
        records.decode(JOB, (await successor.load())[JOB].value)
    assert len(await pairs(client, PAGES_PREFIX)) == len(kept)


@settings(deadline=None, max_examples=50, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(st.tuples(*[st.integers(0, 300_000)] * 3), max_size=8), st.booleans())
def test_pages_always_join_to_the_value(edits, repetitive):
    fill = bytes if repetitive else random.Random(0).randbytes
    value = fill(300_000)
    cut = pages.cut(value, [])
    for start, removed, added in edits:
        value = value[:start] + fill(added // 8) + value[start + removed // 8 :]
        cut = pages.cut(value, cut)
        assert b"".join(cut) == value
        assert all(0 < len(page) <= pages.PAGE_BYTES_MAX for page in cut)


async def test_a_frozen_endpoint_is_passed_over_before_its_call_ends(etcd, connect, monkeypatch):
    monkeypatch.setattr(etcd_client, "CALL_TIMEOUT_SECONDS", 600)
    with Relay(etcd.url.removeprefix("http://")) as relay:
        store = EtcdStore(connect(relay.address, etcd.url))
        entry = await store.swap(JOB, ABSENT, b"one")
        relay.pause()
        entry = await store.swap(JOB, entry.revision, b"two")
        relay.resume()  # The copy that was held up now arrives.
        await asyncio.sleep(0.1)
        assert await store.load() == {JOB: entry}


async def test_tls_and_a_replaced_client_certificate(tmp_path, connect, elected, monkeypatch):
    monkeypatch.setattr(etcd_client, "REREAD_EVERY_SECONDS", 0)
    authority = trustme.CA()
    files = {name: tmp_path / f"{name}.pem" for name in ("ca", "server", "client")}
    authority.cert_pem.write_to_path(files["ca"])
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files["server"])
    url = f"https://127.0.0.1:{free_port()}"
    options = [f"--{flag}-file={files['server']}" for flag in ("cert", "key")]
    options += [f"--trusted-ca-file={files['ca']}", "--client-cert-auth"]
    with Etcd(tmp_path, *options, other_url=url):
        trustme.CA().cert_pem.write_to_path(stranger := tmp_path / "stranger.pem")
        with pytest.raises(StoreError, match="TLS handshake"):
            await EtcdStore(connect(url, ca=stranger)).load()

        def issue(**validity):
            pem = authority.issue_cert("controller", **validity).private_key_and_cert_chain_pem
            pem.write_to_path(files["client"])

        access = {"ca": files["ca"], "cert": files["client"], "key": files["client"]}
        issue(not_after=datetime.datetime(2001, 1, 1))
        with pytest.raises(ConfigError, match=r"the etcd_cert .* expired"):
            connect(url, **access)
        trustme.CA().issue_cert("x").private_key_and_cert_chain_pem.write_to_path(files["client"])
        client = connect(url, **access)
        with pytest.raises(StoreError):
            await EtcdStore(client).load()
        issue()
        election, store = await elected(client, "leader", seconds=6)
        files["client"].write_bytes(b"")  # As while it is being rewritten.
        assert await store.load() == {}
        issue()
        assert (await store.swap(JOB, ABSENT, b"one")).value == b"one"
        replaced_at = time.monotonic()
        async with asyncio.timeout(WAIT_SECONDS):
            while election.lease.renewed_at < replaced_at:
                await asyncio.sleep(0.05)


async def test_an_expired_token_is_renewed_with_the_current_password(tmp_path, connect, start_job):
    (secret := tmp_path / "jwt").write_text(secrets.token_hex())
    (password := tmp_path / "password").write_bytes(b"\xef\xbb\xbffirst\r\n")
    # etcd rounds the expiry down to a whole second, so a token of 1 s may be void at once.
    tokens = f"--auth-token=jwt,priv-key={secret},sign-method=HS256,ttl=3s"
    with Etcd(tmp_path, tokens, "--bcrypt-cost=4") as etcd:
        ours = [base64.b64encode(each).decode() for each in (b"/elastic-comm/", b"/elastic-comm0")]
        permission = {"permType": "READWRITE", "key": ours[0], "range_end": ours[1]}
        for name in ("root", "controller"):
            etcd.call("auth/user/add", name=name, password="first")
            etcd.call("auth/role/add", name=name)
            etcd.call("auth/user/grant", user=name, role=name)
        etcd.call("auth/role/grant", name="controller", perm=permission)
        etcd.call("auth/enable")
        with pytest.raises(StoreError, match="user name is empty"):
            await EtcdStore(connect(etcd.url)).load()

        config = Config(etcd_user="controller", etcd_password_file=password)
        async with serve(etcd=[etcd.url], config=config) as server:
            (a,) = await start_job(server.address, "a")
            root = connect(etcd.url, user="root", password_file=password)
            change = root.rpc.AuthUserChangePasswordRequest(name="controller", password="second")
            await root._stubs[0]["Auth"].UserChangePassword(
                change, metadata=[("token", await root._log_in(""))]
            )
            password.write_text("second")
            await asyncio.sleep(4.1)
            await a.shrink()
            assert (await a.adopt(2)).generation == 2

        password.write_text("wrong")
        with pytest.raises(StoreError, match="authentication failed") as refusal:
            await EtcdStore(connect(etcd.url, user="controller", password_file=password)).load()
        assert "wrong" not in str(refusal.value)


async def test_jobs_come_and_go_on_a_small_quota(tmp_path, connect, start_job):
    with Etcd(tmp_path, f"--quota-backend-bytes={1 << 20}") as etcd:
        client = connect(etcd.url)
        async with serve(etcd=[etcd.url], config=Config(retention=0.2, lease=3600)) as server:
            for number in range(20):
                (a,) = await start_job(server.address, "a", job=f"job-{number}")
                for step in range(20):
                    await a.send(position=pb.Position(steps=step))
                await a.send(goodbye=pb.Departure.FINISHED)
                assert (await a.ending())[0] == grpc.StatusCode.OK
            while await pairs(client, PREFIX):
                await asyncio.sleep(0.05)
        assert not await pairs(client, b"/elastic-comm/")
        # Three writes for each job, two for the controller's own key, and etcd starts at 1.
        assert int(etcd.call("maintenance/status")["header"]["revision"]) == 3 * 20 + 3


async def test_a_leader_cut_off_from_etcd_gives_way_and_declares_no_run_dead(
    etcd, start_job, attach, monkeypatch
):
    look, leader_saw_its_standby = Election.look, asyncio.Event()

    async def watched_look(election):
        standing = await look(election)
        if standing.fence and standing.rivals:
            leader_saw_its_standby.set()
        return standing

    async def status_through(server):
        client = Config(controller=server.address, connect_timeout=WAIT_SECONDS)
        return await ask(client, "Status", pb.StatusRequest())

    monkeypatch.setattr(Election, "look", watched_look)
    with Relay(etcd.url.removeprefix("http://")) as relay:
        async with (
            serve(etcd=[relay.address]) as old,
            serve(etcd=[etcd.url], config=Config(lease=3600)) as new,
        ):
            (a,) = await start_job(old.address, "a")
            await asyncio.wait_for(leader_saw_its_standby.wait(), WAIT_SECONDS)
            monkeypatch.setattr(etcd_client, "CALL_TIMEOUT_SECONDS", 2)
            relay.pause()
            stranger = await attach(old.address, "b", job="newer", run_id="started-elsewhere")
            await a.shrink()
            assert (await stranger.ending())[0] == grpc.StatusCode.UNAVAILABLE
            assert (await a.ending())[0] == grpc.StatusCode.UNAVAILABLE
            await status_through(new)  # By then etcd too has ended the lease.
            relay.resume()  # Its write of generation 2 reaches etcd only now.
            # A client that knows only the old leader is sent on.
            reply = await status_through(old)
            assert [job.record.generation for job in reply.jobs] == [1]
            await start_job(new.address, "b", job="newer")


def test_a_controller_that_restarts_in_place_does_not_wait_for_its_own_lease(etcd):
    with ControllerProcess("--etcd", etcd.url, "--lease", 3600) as controller:
        controller.kill()
        controller.start()
        assert controller.is_healthy("leader")
