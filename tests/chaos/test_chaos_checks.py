"""Each check of `elastic-comm chaos` fails when the library has the bug that it looks for."""

import asyncio
import contextlib
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
import uvloop
from support.workers import WAIT_SECONDS

from elastic_comm.config import Config
from elastic_comm.launcher.worker import WorkerProcess
from elastic_comm.tools.chaos.audit import Account, Auditor
from elastic_comm.tools.chaos.body import lines_of
from elastic_comm.tools.chaos.director import Director
from elastic_comm.tools.chaos.harness import FINAL_OUTPUT_SECONDS, Stopped
from elastic_comm.tools.chaos.options import Options
from elastic_comm.tools.chaos.phases import phases_on
from elastic_comm.tools.chaos.resources import ALLOWANCES, Resources
from elastic_comm.tools.chaos.run import describe, percentile, run
from elastic_comm.tools.chaos.schedule import Episode, Fault, FaultSchedule, Target


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def sabotaged(bug, **options):
    fork_server = [sys.executable, str(Path(__file__).with_name("saboteur.py")), bug]
    options = Options(workers=2, step_seconds=0.005, state_bytes=4096, **options)
    return Director(Config(job="sabotaged"), options, fork_server=fork_server)


@pytest.mark.parametrize(
    ("bug", "check", "words"),
    [
        ("wrong_sum", "divergence", "1 of 65536 elements are wrong; [4321] is"),
        ("wrong_transfer", "divergence", "constants: 1 of 1024 elements are wrong; [1023] is 0"),
        ("wrong_validation", "divergence", "validation after 3 steps:"),
        ("lost_step", "lost step", "ran step 41 where step 40 was due"),
        ("repeated_step", "repeated step", "ran step 39 where step 40 was due"),
        ("crash", "crash", "worker 1 was killed by SIGSEGV"),
        ("needless_removal", "healthy rank removed", "worker 1 had to join again"),
        ("wrong_blame", "healthy rank blamed", "blames worker 1"),
    ],
)
def test_a_bug_is_found(bug, check, words):
    async def play(director):
        async with director:
            # The bug may strike before the director has seen the job start, with another finding.
            with contextlib.suppress(Stopped):
                await director.start_job()
                if bug == "wrong_transfer":
                    await director.play(Episode(joiner=True))
            await director.processes.until(lambda: details(), 30)

    def details():
        return [each.detail for each in director.audit.findings if each.check == check]

    director = sabotaged(bug)
    uvloop.run(play(director))
    assert any(words in detail for detail in details()), director.audit.findings


KILL_ALL = Episode(Fault.KILL, target=Target.ALL)
LAST_HOLDER = Episode(Fault.RAISE, line=lines_of("the update")[-1], target=Target.LAST_HOLDER)


@pytest.mark.parametrize(
    ("bug", "episode", "check", "words"),
    [
        ("snapshot_in_mid_update", KILL_ALL, "divergence", "has the score"),
        slow("snapshot_not_resumed", KILL_ALL, "lost state", "went on after 0 steps"),
        slow("half_an_update_handed_over", LAST_HOLDER, "divergence", "32768 of 65536 elements"),
        slow("restart_forbidden", KILL_ALL, "no restart", "all state lost"),
        slow("nothing_handed_over", LAST_HOLDER, "crash", "after JobEnded"),
    ],
    ids=lambda value: value if "_" in str(value) else "",
)
def test_a_bug_in_the_recovery_from_a_loss_is_found(bug, episode, check, words):
    async def play(director):
        async with director:
            await director.start_job()
            await director.play(episode)

    uvloop.run(play(director := sabotaged(bug)))
    findings = director.audit.findings
    assert any(each.check == check and words in each.detail for each in findings), findings


@pytest.mark.parametrize(
    ("error", "status", "is_crash"),
    [
        ("InjectedError", 1, False),
        ("KeyError", 1, True),
        ("InjectedError", -11, True),
        ("", 1, True),
    ],
)
def test_only_the_injected_exception_excuses_an_exit(error, status, is_crash):
    audit = Auditor()
    audit.exited(Account("a", last_errors=("InjectedError",), error=error), status)
    assert [finding.check for finding in audit.findings] == ["crash"] * is_crash


@pytest.mark.slow
def test_a_hung_worker_that_outlives_its_removal_is_found(monkeypatch):
    async def play(director):
        async with director:
            await director.start_job()
            await director.play(Episode(Fault.HANG, line=lines_of("the update")[0]))
            director.wait_timeout = 1
            await director.finish()

    monkeypatch.setattr(WorkerProcess, "end_as_hung", lambda *_: None)
    director = Director(Config(job="unended", progress_timeout=4), Options(workers=2))
    uvloop.run(play(director))
    assert [each.check for each in director.audit.findings] == ["hang"]
    assert "to be ended as hung" in director.audit.findings[0].detail


def test_a_hang_is_reported_with_each_workers_stack(monkeypatch):
    director = sabotaged("hang")
    start_job, sleep = director.start_job, asyncio.sleep

    def has_stack(log):
        return any("saboteur.py" in line and "worker 1" in line for line in log)

    async def sleep_through_last_words(seconds):
        """On a busy host the stacks take longer than the director would wait for them."""
        if seconds != FINAL_OUTPUT_SECONDS:
            return await sleep(seconds)
        deadline = time.monotonic() + WAIT_SECONDS
        while not has_stack(director.processes.log) and time.monotonic() < deadline:
            await sleep(0.01)

    async def start_and_shorten_timeout():
        await start_job()
        assert await director.processes.until(lambda: director.audit.steps == 39, 60)
        director.wait_timeout = 1

    director.start_job = start_and_shorten_timeout
    monkeypatch.setattr(asyncio, "sleep", sleep_through_last_words)
    report = uvloop.run(run(director, seed=5, faults=1000, on_episode=lambda _: None))
    assert not report["passed"]
    assert [finding["check"] for finding in report["findings"]] == ["hang"]
    assert has_stack(report["log"])
    assert "FAILED, hang: waited 1 s for" in "\n".join(describe(report))


def test_growth_is_found_in_a_worker_and_in_the_controller():
    async def play(director):
        async with director:
            await director.start_job()
            for _ in range(10):
                await director.play(Episode(joiner=True))
                await director.play(Episode(Fault.KILL))
            await director.finish()

    uvloop.run(play(director := sabotaged("leaks")))
    assert {each.detail.partition(" went")[0] for each in director.audit.findings} == {
        f"{gauge} of the {process}"
        for gauge in ("memory", "descriptors", "threads")
        for process in ("worker", "controller")
    }


@pytest.mark.parametrize("gauge", ALLOWANCES)
def test_growth_is_told_from_warming_up_and_from_peaks(gauge):
    def grew(values):
        resources = Resources()
        for value in values:
            resources.add("worker", 4, {gauge: value * (ALLOWANCES[gauge] + 1)})
        resources.add("worker", 5, {gauge: 1 << 40})
        (trend,) = resources.trends()
        return trend.grew

    assert not grew([0, 5, 9, 9, 9, 9, 50, 9])
    assert grew([9, 9, 9, 9, 9, 10, 10, 10])


def test_one_step_committed_by_two_groups_is_a_divergence():
    audit = Auditor()
    for name in "ab":
        account, group = Account(name), {"number": 2, "members": [name], "links": []}
        audit.hear(account, {"kind": "generation", "member": name, **group})
        audit.hear(account, {"kind": "committed", "index": 7, "time": 0})
    assert [finding.check for finding in audit.findings] == ["divergence"]


def draw(seed, workers, count):
    schedule, size, episodes = FaultSchedule(seed, workers, "cuda"), workers, []
    for _ in range(count):
        episodes.append(episode := schedule.next(size, with_losses=True))
        if episode.is_loss:
            size = workers
            continue
        struck = bool(episode.first) + bool(episode.fault)
        assert struck < size, "somebody must be left alone"
        size += (
            episode.joiner - bool(episode.first) - bool(episode.fault and episode.fault.is_final)
        )
        assert max(workers - 2, 1) <= size <= workers + 1
    return [*episodes, *(schedule.last(with_losses=True) for _ in range(count // 100))]


@pytest.mark.parametrize("workers", [2, 3, 4, 9])
def test_a_seed_decides_the_faults_and_spares_somebody(workers):
    assert draw(1, workers, 500) == draw(1, workers, 500) != draw(2, workers, 500)


def test_the_schedule_has_every_fault_and_phase_and_each_line():
    episodes = draw(1, 4, 30_000)
    assert Counter(each.fault for each in episodes).keys() == {None, *Fault}
    assert {each.target for each in episodes} == set(Target)
    phases = {name for each in episodes for name in (each.phase, each.then)}
    assert phases == {None, *(each.name for each in phases_on("cuda"))}
    for fault in (Fault.KILL, Fault.RAISE, Fault.HANG):
        assert {each.line for each in episodes if each.fault is fault} >= set(lines_of())


def test_without_snapshots_no_fault_needs_one():
    schedule = FaultSchedule(1, 4, "cpu", snapshots=False)
    episodes = [schedule.next(4, with_losses=True) for _ in range(1000)]
    assert not any(each.is_loss or "snapshot" in str(each) for each in episodes)
    assert not schedule.losses_of_all_hosts()


def test_percentiles_are_by_nearest_rank():
    values = list(range(200, 0, -1))
    assert [percentile(values, percent) for percent in (50, 99, 100)] == [100, 198, 200]
    assert percentile([7], 50) == 7
