"""Snapshots in a pool that the test holds, as a launcher would."""

import contextlib
import logging
import os
import resource
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from support.workers import die, freeze, hear, meet, results, tell, until

import elastic_comm as ec
from elastic_comm.membership.lifecycle import Position
from elastic_comm.snapshots import claims, pacing, slots, snapshot, taker
from elastic_comm.state.entries import State
from elastic_comm.state.seeds import Seeds
from elastic_comm.util.free_memory import free_bytes

STEPS = 12


class Host:
    def __init__(self, job, monkeypatch):
        self.pool, self._job, self._patch = slots.Pool(2), job, monkeypatch

    def start(self, function, *arguments, restarted=False, **settings):
        for name, value in self.pool.environment(restarted=restarted).items():
            self._patch.setenv(name, value)
        # A restart is a new run, and the name spares it the wait for the old one's end.
        name = self._job.name + "-again" * restarted
        return self._job.start(
            function, *arguments, launch_id=uuid.uuid4().hex, job=name, **settings
        )

    def slots(self):
        """The whole ones' paths, by their steps."""
        found = {}
        for path in self.pool.slots.paths:
            with open(path, "rb") as file:
                if header := slots.read_header(file.fileno()):
                    found[header.steps] = path
        return found


@pytest.fixture
def hosts(job, monkeypatch):
    both = Host(job, monkeypatch), Host(job, monkeypatch)
    yield both
    for host in both:
        host.pool.close()


class History:
    def __init__(self):
        self.items = []

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


def _train(comm, dies_at=None, loops=1, size=3, freezes_at=None):
    pacing.TIME_SHARE = 1e9  # At every step.
    np.random.seed(5 if dies_at or comm.job.endswith("undisturbed") else 6)
    w, history, first, between = np.zeros((size, 2))[:, 0], History(), None, []
    state = {"w": w, "b": np.ones(3, ml_dtypes.bfloat16), "none": np.zeros(0), "history": history}
    for loop in range(loops):
        for step in comm.steps(STEPS // loops, state):
            index = loop * (STEPS // loops) + step.index
            first = index if first is None else first
            if index == freezes_at:
                freeze()
            with step:
                comm.barrier()
            if step.committed:
                w *= 2
                if index == dies_at:
                    meet(comm.size)
                    die()
                w += np.random.random()
                history.items.append(index)
        between.append((str(comm.status), comm.rank))
    assert history.items == list(range(STEPS))
    return first, w[0], between


def _killed(workers):
    assert {worker.exit_code() for worker in workers} == {-9}


def _undisturbed(job, loops=1):
    return job.run(1, _train, None, loops, job=job.name + "-undisturbed")[0][1]


@pytest.mark.parametrize("loops", [1, 3])
def test_a_restart_resumes_before_the_update_that_was_cut_short(job, hosts, loops):
    _killed([hosts[0].start(_train, 9, loops, size=2) for _ in range(2)])
    assert sorted(hosts[0].slots()) == ([8, 9] if loops == 1 else [0, 1])
    # The first rank's host has none, and takes the other's.
    workers = [host.start(_train, None, loops, restarted=True, size=2) for host in hosts[::-1]]
    skipped = [("joining", 2)] * (loops - 1)
    expected = _undisturbed(job, loops)
    assert results(workers) == [(9, expected, [*skipped, ("ready", rank)]) for rank in range(2)]


def _fill(comm):
    fill = snapshot.Snapshot.fill

    def fill_as_holder(*arguments):
        # All may fill at once, for seconds, and a run that has no holder for so long ends.
        assert comm._worker.lifecycle.holder
        fill(*arguments)

    snapshot.Snapshot.fill = fill_as_holder
    return _train(comm)


def test_a_worker_that_fills_its_state_from_a_snapshot_counts_as_a_holder(hosts):
    _killed([hosts[0].start(_train, 5, size=1)])
    assert hosts[0].start(_fill, restarted=True, size=1).result()[0] == 5


def test_each_host_has_one_writer_of_a_small_state(hosts):
    _killed([host.start(_train, 5, size=4) for host in hosts * 2])
    for host in hosts:
        assert sorted(host.slots()) == [4, 5]
        assert sum(os.stat(path).st_size > 0 for path in host.pool.slots.paths) == 2


@pytest.mark.parametrize("damage", ["header", "array", "description", "size"])
def test_a_damaged_slot_is_passed_over(job, hosts, damage):
    _killed([hosts[0].start(_train, 5, size=1)])
    with open(hosts[0].slots()[5], "r+b", buffering=0) as file:
        header = slots.read_header(file.fileno())
        if damage == "size":
            file.truncate(slots.PAYLOAD_OFFSET + 8)
        else:
            end = slots.PAYLOAD_OFFSET + header.array_bytes + header.description_bytes
            file.seek(
                {"header": 17, "array": slots.PAYLOAD_OFFSET, "description": end - 20}[damage]
            )
            file.write(b"\x37")
    first, w, _ = hosts[0].start(_train, restarted=True, size=1).result()
    assert (first, w) == (4, _undisturbed(job))


def test_a_script_that_no_longer_fits_is_refused_and_the_snapshots_stay(hosts):
    _killed([hosts[0].start(_train, 5, size=1)])
    with pytest.raises(ec.MismatchError, match=r"state\['w'\] is float64\[4\], not float64\[3\]"):
        hosts[0].start(_train, None, 1, 4, restarted=True, size=1).result()
    assert sorted(hosts[0].slots()) == [4, 5]


def _lose_the_writer(comm, how):
    pacing.TIME_SHARE, claims.PREDECESSOR_SECONDS = 1e9, 60 if how is die else 0
    for step in comm.steps(40, {"w": np.zeros(3)}):
        if (step.index, comm.rank, comm.generation) == (5, 0, 1):
            how()
        with step:
            time.sleep(0.005)
        assert step.committed or comm.generation == 1


@pytest.mark.parametrize(("how", "used"), [(die, 2), (freeze, 4)])
def test_the_next_member_takes_over_from_a_writer_that_is_lost(wary_job, monkeypatch, how, used):
    host = Host(wary_job, monkeypatch)
    with contextlib.closing(host.pool):
        _, survivor = (host.start(_lose_the_writer, how, size=2) for _ in range(2))
        survivor.result()
        assert sorted(host.slots())[-2:] == [38, 39]
        assert sum(os.stat(path).st_size > 0 for path in host.pool.slots.paths) == used


def _large(comm, lacks):
    pacing.TIME_SHARE, said = 1e9, []
    logging.getLogger("elastic_comm").addFilter(lambda record: said.append(record.getMessage()))
    w = np.zeros(64 << 20, np.uint8)
    if lacks == "memory":
        claims.free_bytes = lambda: 200_000_000
    for step in comm.steps(10**6, {"w": w}):
        if lacks == "addresses" and not step.index:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + (48 << 20),) * 2)
        with step:
            time.sleep(0.002)
        if step.committed:
            w[0] += 1
            if said or comm._worker.snapshots._pacer.costs:
                step.stop()
    return said


@pytest.mark.parametrize(
    ("lacks", "words"),
    [
        ("memory", "need 134 MB, and may take only half of the 200 MB"),
        ("addresses", ""),
        (None, None),
    ],
)
def test_training_goes_on_where_a_snapshot_does_not_fit(hosts, lacks, words):
    said = hosts[0].start(_large, lacks, size=1).result()
    assert ["no snapshots are taken" in line and words in line for line in said] == [True] * bool(
        lacks
    )
    assert len(hosts[0].slots()) == (lacks is None)


class CopyEngine:
    """Stands in for a GPU whose copy holds the step up, although nothing waits for it."""

    is_busy = is_copying = is_done = False
    has_stripes, team = True, SimpleNamespace(token=0)
    copies = (SimpleNamespace(host_seconds=0, gpu_bytes=1),)

    def cut_of(self, *_):
        pass

    def prepare(self, *_, **__):
        return True

    def begin(self, _):
        self.is_copying = True

    def finish(self):
        self.is_copying = False
        return True


def test_snapshots_are_spaced_by_how_long_they_delay_a_step(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now, thread_time=float)
    monkeypatch.setattr(pacing, "time", clock)
    snapshots = taker.Snapshots(ec.Config(), None, None, None, None)
    snapshots.follow(State({"w": np.zeros(1)}), Seeds(), {})
    snapshots._writer, delays = CopyEngine(), 0.0
    for index in range(2000):
        clock.now += 0.01  # The update.
        if snapshots.wanted:
            snapshots.take(Position(0, index))
        delay = 0.28 * snapshots._writer.is_copying
        clock.now, delays = clock.now + 0.6 + delay, delays + delay
        snapshots.finish()
        snapshots.wanted = not snapshots.defers()
    assert 0.008 < (delays - 2 * 0.28) / (clock.now - 100) < 0.01  # The first two only measure.


def test_steps_that_a_newcomer_slows_down_hold_up_no_snapshot(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now, thread_time=float)
    monkeypatch.setattr(pacing, "time", clock)
    snapshots = taker.Snapshots(ec.Config(), None, None, None, None)
    snapshots.follow(State({"w": np.zeros(1)}), Seeds(), {})
    writer, taken = CopyEngine(), []
    for index in range(40):
        if index == 10:
            snapshots._writer = None
            snapshots.assign(0, [])
        is_slowed = snapshots.is_overdue = 10 <= index < 15
        snapshots._writer = writer
        if snapshots.wanted:
            snapshots.take(Position(0, index))
            taken.append(index)
        clock.now += 0.8 + 0.4 * is_slowed
        snapshots.finish()
        snapshots.wanted = not snapshots.defers()
    assert max(np.diff([*taken, 40])) <= 3


def test_neither_a_first_snapshot_nor_one_that_is_awaited_holds_up_the_next(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now, thread_time=lambda: clock.now)
    monkeypatch.setattr(pacing, "time", clock)
    snapshots = taker.Snapshots(ec.Config(), None, None, None, None)
    snapshots.follow(State({"w": np.zeros(1)}), Seeds(), {})
    snapshots._writer, costs, taken = CopyEngine(), [0.3, 0.3, 0.3], []

    def begin(request):
        clock.now += costs.pop() if costs else 0.015
        snapshots._writer.is_copying, snapshots._writer.newest = True, request.position
        taken.append(request.position.steps)

    snapshots._writer.begin = begin
    for index in range(20):
        if index < 2:
            assert snapshots.take_now(Position(0, index))
        elif snapshots.wanted:
            snapshots.take(Position(0, index))
        clock.now += 0.8
        snapshots.finish()
        snapshots.wanted = not snapshots.defers()
    assert max(np.diff([*taken, 20])) <= 3


def _unsafe(comm, kind):
    pacing.TIME_SHARE = 1e9
    for loop in range(2):
        w = np.zeros(3)
        for step in comm.steps(4, {} if kind == "no state" else {"w": w}):
            with step:
                if kind == "stop" and step.index == 3:
                    tell()
            if step.committed and kind == "stop" and (step.index, comm.rank) == (2, 1):
                hear()
                step.stop()
        if kind == "stop":
            return loop


def test_no_snapshot_lets_a_restart_skip_training_that_it_does_not_hold(hosts):
    hosts[0].start(_unsafe, "no state", size=1).result()
    assert hosts[0].pool.newest() is None


def _stages(comm, dies_at=None):
    """Returns each stage's first step and result. A stage needs the result of the one before."""
    pacing.TIME_SHARE = 1e9
    before, found = 1.0, []
    for stage in range(3):
        w, first = np.zeros(1), None
        for step in comm.steps(4, {"w": w}):
            first = step.index if first is None else first
            with step:
                comm.barrier()
            if step.committed:
                if (stage, step.index) == dies_at:
                    meet(comm.size)
                    die()
                w += before
        found.append((first, before := w[0]))
    return found


def test_a_restart_resumes_each_stage_in_turn(hosts):
    _killed([hosts[0].start(_stages, (2, 2), size=2) for _ in range(2)])
    workers = [host.start(_stages, restarted=True, size=2) for host in hosts]
    assert results(workers) == [[(3, 4), (3, 16), (2, 64)]] * 2


def test_all_stages_together_take_at_most_half_of_the_free_memory(hosts, monkeypatch):
    _killed([hosts[0].start(_stages, (0, 3), size=1)])
    pool = hosts[0].pool.slots
    earlier, later = pool.allocated_bytes(), claims.Claims(pool, slots.PARTS_OF_A_STAGE, 0, 1)
    monkeypatch.setattr(claims, "free_bytes", lambda: 3 * earlier)
    later.require_room(None, earlier * 3 // 4)
    with pytest.raises(claims.NoRoom):
        later.require_room(None, earlier * 5 // 4)


def test_no_snapshot_lets_a_restart_miss_a_stop(hosts):
    writer, stopper = (hosts[0].start(_unsafe, "stop", size=2) for _ in range(2))
    until(lambda: 3 in hosts[0].slots(), "the snapshot beside the next step")
    stopper.tell()
    results([writer, stopper])
    assert sorted(hosts[0].slots()) == [2]


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/pod/worker", {"pod/memory.max": "9000", "pod/memory.current": "8000",
         "pod/memory.stat": "inactive_file 500\nshmem 99", "pod/worker/memory.max": "max"}),
        ("4:memory:/hidden", {"memory/memory.limit_in_bytes": "9000",
         "memory/memory.usage_in_bytes": "8000", "memory/memory.stat": "total_active_file 500"}),
    ],
)  # fmt: skip
def test_free_memory_is_within_the_control_groups_limit(tmp_path, line, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": f"3:cpu:/x\n{line}\n", "proc/meminfo": "MemAvailable: 100 kB\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_bytes(tmp_path) == 1500
