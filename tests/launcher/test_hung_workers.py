"""A worker that hangs, or has no descriptors left, is named, ended and replaced. No other is."""

import os
import re
import signal
from pathlib import Path

import pytest
from support.commands import Command, is_running, wait_until

WORKER = Path(__file__).with_name("hanging_worker.py")
SHORT = {"ELASTIC_COMM_PROGRESS_TIMEOUT": "2", "ELASTIC_COMM_HEARTBEAT_TIMEOUT": "20"}


def soak(*values):
    """It waits out a default of a minute or so."""
    return pytest.param(*values, marks=pytest.mark.soak)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def finish(tmp_path):
    return tmp_path / "finish"


def await_new_member(run, size, known):
    pattern = rf"pid (\d+) is one of {size}$"
    return wait_until(lambda: set(run.find(pattern)) - {*known}, "a new member")


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    ("where", "how", "settings", "finding"),
    [
        ("step", "holds_the_gil", SHORT, r"\)"),
        slow("update", "spins", SHORT | {"ELASTIC_COMM_TIMEOUT": "10"}, r"\)"),
        slow("step", "locks", {}, "idle in its step"),
        soak("step", "holds_the_gil", {}, "idle in a call that holds the GIL"),
        soak("step", "spins", {}, "spinning in its step"),
        soak("update", "locks", {}, "blocked on a lock"),
        slow("joiner's load", "sleeps", {}, "idle before its first step"),
        soak("joiner's load", "holds_the_gil", {}, "idle in a call that holds the GIL"),
        soak("joiner's callback", "spins", {}, "spinning before its first step"),
        slow("joiner's step", "locks", {}, "idle in its first step"),
    ],
)
def test_a_hung_worker_is_dumped_ended_and_replaced(finish, where, how, settings, finding):
    with Command("run", "-n", 2, WORKER, finish, where, how, env=settings) as run:
        initial_members = run.expect(r"pid (\d+) is one of 2$", 2)[:2]
        [hung] = run.expect(rf"pid (\d+) {how}$")
        await_new_member(run, 2, [*initial_members, hung])
        assert not is_running(hung)
        finish.touch()
        assert run.wait() == 0
    [detail] = run.find(rf"\(pid {hung}\) hangs: rank 1 on \S+ stalled (.*)")
    assert re.search(rf"kept the others waiting for \d+ s(, )?{finding}", detail)
    assert ("a joiner" in detail) == where.startswith("joiner")
    assert run.find(rf'^\[1\] +File ".*hanging_worker.py", line \d+ in {how}$')
    assert run.find(rf"\(pid {hung}\) hung and was ended; restart")
    assert not run.find(r"^\[0\] (Traceback|Thread)")


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("layer", "size"), [("Elastic", 2), soak("Replicas", 4)])
def test_a_worker_whose_data_set_hangs_is_replaced(finish, layer, size):
    pytest.importorskip("torch")
    script, settings = WORKER.with_name("hanging_torch_worker.py"), {"CUDA_VISIBLE_DEVICES": ""}
    with Command("run", "-n", size, script, finish, layer, env=settings) as run:
        initial_members = run.expect(rf"pid (\d+) is one of {size}$", size)[:size]
        [hung] = run.expect(r"pid (\d+) hangs$")
        await_new_member(run, size, initial_members)
        finish.touch()
        assert run.wait() == 0
    assert run.find(r"\(pid (\d+)\) hangs: .*idle in its step") == [hung]


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_long_work_on_one_rank_is_waited_for_at_the_default_settings(tmp_path):
    cases = [("update", "evaluates"), ("step", "compiles"), ("joiner's step", "compiles")]
    finishes = [tmp_path / str(number) / "finish" for number in range(len(cases))]
    for finish in finishes:
        finish.parent.mkdir()
    with (
        Command("run", "-n", 2, WORKER, finishes[0], *cases[0]) as first,
        Command("run", "-n", 2, WORKER, finishes[1], *cases[1]) as second,
        Command("run", "-n", 2, WORKER, finishes[2], *cases[2]) as third,
    ):
        for run, finish in zip((first, second, third), finishes, strict=True):
            run.expect("it has ended by itself")
            finish.touch()
            assert run.wait() == 0
            assert not run.find("stalled")


@pytest.mark.slow
def test_no_worker_is_started_for_a_hung_one_beyond_max_restarts(finish):
    arguments = "--max-restarts", 0, WORKER, finish, "step", "locks"
    with Command("run", "-n", 2, *arguments, env=SHORT) as run:
        run.expect("hung and was ended and is not replaced: no restarts are left")
        finish.touch()
        assert run.wait() == 0


@pytest.mark.slow
def test_a_worker_that_is_stopped_again_and_again_is_never_ended(finish):
    with Command("run", "-n", 2, WORKER, finish, "nowhere", "locks") as run:
        pid = int(run.expect(r"^\[1\] pid (\d+) is one of 2$")[0])
        for removals in (1, 2, 3):
            run.expect(r"^\[0\] pid \d+ is one of 2$", removals)
            os.kill(pid, signal.SIGSTOP)
            run.expect(r"^\[0\] pid \d+ is one of 1$", removals)
            os.kill(pid, signal.SIGCONT)
        run.expect(r"^\[0\] pid \d+ is one of 2$", 4)
        finish.touch()
        assert run.wait() == 0
    assert not run.find("restart")


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize(
    ("size", "transports"), [(2, "shm"), slow(2, "tcp"), slow(3, "shm"), slow(3, "tcp")]
)
def test_a_member_without_descriptors_goes_and_the_state_stays(finish, size, transports):
    """Of two, it is the last holder once the other has been killed."""
    arguments, settings = ("step of rank 0", "leaks"), {"ELASTIC_COMM_TRANSPORTS": transports}
    with Command("run", "-n", size, WORKER, finish, *arguments, env=settings) as run:
        initial_members = run.expect(rf"pid (\d+) is one of {size}$", size)[:size]
        run.expect(r"^\[0\] .*rank 0 on \S+ aborted \(it cannot make links: Too many open files\)")
        wait_until(
            lambda: set(run.find(rf"^\[0\] pid (\d+) is one of {size}$")) - {*initial_members},
            "another",
        )
        finish.touch()
        assert run.wait() == 0
    assert len(run.find("; restart 1 of")) == 2 and not run.find("unreachable|restart 2|again from")
