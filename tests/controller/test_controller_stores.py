"""One suite for every store, and the format of what they hold."""

import asyncio
import os
import shutil
import stat
from pathlib import Path

import pytest
from scenario import SHRINK, Scenario, reasons
from support.services import free_port

from elastic_comm.controller.machine import records
from elastic_comm.controller.store.base import ABSENT, StoreEntry, StoreError
from elastic_comm.controller.store.etcd import KEYS_READ_AT_ONCE, EtcdStore
from elastic_comm.controller.store.etcd_client import EtcdClient
from elastic_comm.controller.store.sqlite import SqliteStore
from elastic_comm.proto import control_pb2 as pb

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
async def closing():
    stores = []
    yield lambda store: stores.append(store) or store
    for store in stores:
        await store.close()


@pytest.fixture(params=["memory", "file", "etcd"])
async def store(request, tmp_path, closing):
    if request.param == "etcd":
        return closing(EtcdStore(EtcdClient([request.getfixturevalue("etcd").url])))
    return closing(SqliteStore(tmp_path if request.param == "file" else None))


async def test_a_swap_needs_the_current_revision_and_tells_what_is_there(store):
    first = await store.swap("job", ABSENT, b"one")
    assert first.value == b"one"
    assert await store.swap("job", ABSENT, b"one") == first  # As after a lost answer.
    second = await store.swap("job", first.revision, b"two")
    assert await store.swap("job", first.revision, b"stale") == second
    assert await store.swap("job", first.revision, None) == second
    assert await store.load() == {"job": StoreEntry(b"two", second.revision)}


async def test_a_revision_is_dead_after_a_deletion(store):
    old = await store.swap("job", ABSENT, b"old")
    assert await store.swap("job", old.revision, None) == StoreEntry(None, ABSENT)
    assert await store.swap("job", old.revision, b"late") == StoreEntry(None, ABSENT)
    new = await store.swap("job", ABSENT, b"new")
    assert await store.swap("job", old.revision, b"late") == new


async def test_one_of_many_racing_swaps_wins(store):
    entries = await asyncio.gather(*(store.swap("job", ABSENT, bytes([n])) for n in range(20)))
    assert set(entries) == {(await store.load())["job"]}


async def test_every_job_is_loaded_whatever_its_name(store):
    names = ["a", "a/b", "../a", "'; DROP TABLE jobs; --", "задача", "007"]
    names += [str(number) for number in range(2 * KEYS_READ_AT_ONCE)]
    await asyncio.gather(*(store.swap(name, ABSENT, name.encode()) for name in names))
    loaded = await store.load()
    assert {name: entry.value.decode() for name, entry in loaded.items()} == {n: n for n in names}


async def test_a_dead_etcd_endpoint_is_passed_over(etcd, closing):
    store = closing(EtcdStore(EtcdClient([f"http://127.0.0.1:{free_port()}", etcd.url])))
    entry = await store.swap("job", ABSENT, b"value")
    etcd.kill()
    with pytest.raises(StoreError, match="does not answer"):
        await store.swap("job", entry.revision, b"lost")


async def test_a_data_directory_of_format_1_still_opens(tmp_path, closing):
    """The sample was written by the first release. Add samples of new formats; never redo it."""
    store = closing(SqliteStore(shutil.copytree(SAMPLES / "format-1", tmp_path / "data")))
    record = records.decode("job", (await store.load())["job"].value)
    assert (record.format_version, record.generation, record.decided.number) == (1, 2, 41)
    assert (record.spec.size, record.spec.shared_settings) == (3, {"protocol": "1"})
    assert (reasons(record), record.past_runs[0].outcome) == ({"c": "DIED"}, pb.FINISHED)

    job = Scenario()
    job.stored = record
    job.restart()
    for name in "ab":
        job.arrive(name, run_id=record.run_id)
    job.adopt("ab")
    job.report("ab", intent=SHRINK)
    assert job.group == (3, "ab")


def modes(folder):
    return {each.name: stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.iterdir())}


@pytest.mark.parametrize("is_new", [True, False])
async def test_a_data_directory_is_private_to_its_owner(tmp_path, closing, request, is_new):
    before = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(before))
    folder = tmp_path / "data"
    if not is_new:
        shutil.copytree(SAMPLES / "format-1", folder).chmod(0o755)
        (folder / "controller.sqlite").chmod(0o644)
        (folder / "controller.sqlite-wal").touch(0o644)
    await closing(SqliteStore(folder)).swap("another", ABSENT, b"secret")
    files = {"controller.sqlite": 0o600, "controller.sqlite-wal": 0o600}
    assert modes(folder) == {"data": 0o700 if is_new else 0o755, **files}


@pytest.mark.parametrize(
    "value", [b"", b"\xff\xff", pb.Record(format_version=1, job="other").SerializeToString()]
)
def test_a_damaged_record_is_not_used(value):
    with pytest.raises(records.UnreadableRecord, match="damaged"):
        records.decode("job", value)
