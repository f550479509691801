"""Training through faults, with real processes and etcd. Each run must equal a serial one."""

import ctypes
import functools
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
from support.integer_training import dies, finish, freezes, reach, train
from support.services import ControllerProcess, Etcd
from support.workers import LONG_TIMEOUTS, Job, die, meet, until

import elastic_comm as ec
from elastic_comm.backend.group import Group
from elastic_comm.proto import control_pb2 as pb

SLOW_TO_SUSPECT = "--heartbeat-timeout", LONG_TIMEOUTS["heartbeat_timeout"]


def reasons(controller, job):
    return [departure.reason for departure in controller.status(job.name).record.departures]


def states(controller, job):
    return [member.state for member in controller.status(job.name).members]


@pytest.mark.parametrize("phase", ["before", "after", "applied"])
def test_rank_0_is_killed(job, transport, phase):
    first = job.start(train, 12, {(1, 5, phase): dies}, size=3, transports=transport)
    others = [job.start(train, 12, transports=transport, size=3) for _ in range(2)]
    outcomes = finish(others, stop=False)
    assert first.exit_code() == -signal.SIGKILL
    assert [(o.rank, o.size, o.generation) for o in outcomes] == [(0, 2, 2), (1, 2, 2)]
    for outcome in outcomes:
        assert outcome.applied == list(range(12))
        assert outcome.discarded <= 1
        assert [(len(c.lost), c.joined) for c in outcome.changes] == [(1, ())]


def dies_with_another(comm):
    meet(2)  # Or the slower one may recover first, and never get here.
    die()


def test_two_are_killed_at_once(job, transport):
    faults = [None, {(1, 4, "before"): dies_with_another}] * 2
    workers = [job.start(train, 12, fault, size=4, transports=transport) for fault in faults]
    outcomes = finish(workers[::2], stop=False)
    assert [(o.rank, o.size, o.steps) for o in outcomes] == [(0, 2, 12), (1, 2, 12)]


def test_a_frozen_rank_is_removed_and_returns_as_a_new_member(wary_job, wary_controller, transport):
    faults = [{(1, 4, "after"): freezes}, None, None]
    sleeper, *others = (
        wary_job.start(train, 10**6, f, size=3, transports=transport) for f in faults
    )
    reach(others[0], 2)
    assert reasons(wary_controller, wary_job) == [pb.Departure.SILENT]
    sleeper.thaw()
    reach(others[0], 3)
    outcomes = finish([*others, sleeper])
    assert [o.rank for o in outcomes] == [0, 1, 2]
    lost, joined = outcomes[0].changes
    assert lost.lost == joined.joined != ()


def test_a_worker_is_added(job, transport):
    initial_members = job.start_all(2, train, transports=transport)
    reach(initial_members[0], 2)
    joiner = job.start(train, transports=transport)
    joined_at = reach(joiner, 3)
    outcomes = finish([*initial_members, joiner])
    assert outcomes[2].rank == 2
    assert 0 < outcomes[2].applied[0] <= joined_at
    assert [o.discarded for o in outcomes] == [0, 0, 0]


@pytest.mark.parametrize("store", ["etcd", "sqlite"])
def test_the_controller_restarts(store, tmp_path):
    with Etcd(tmp_path) as etcd:
        arguments = ("--etcd", etcd.url) if store == "etcd" else ("--data-dir", tmp_path / "data")
        with (
            ControllerProcess(*arguments, *SLOW_TO_SUSPECT) as controller,
            Job(controller.address, **LONG_TIMEOUTS) as job,
        ):
            workers = job.start_all(3, train)
            reach(workers[0], 3)
            controller.kill()
            before = reach(workers[0], 3)
            until(lambda: reach(workers[0], 3) > before + 30, "steps without a controller")
            workers[1].kill()  # The others now wait for a controller.
            controller.start()
            reach(workers[0], 2)
            joiner = job.start(train)
            reach(joiner, 3)
            finish([workers[0], workers[2], joiner])
            assert controller.status(job.name).record.outcome == pb.FINISHED


def test_training_goes_on_while_etcd_is_down(tmp_path):
    with (
        Etcd(tmp_path) as etcd,
        ControllerProcess("--etcd", etcd.url, *SLOW_TO_SUSPECT) as controller,
        Job(controller.address, **LONG_TIMEOUTS) as job,
    ):
        workers = job.start_all(2, train)
        reach(workers[0], 2)
        etcd.kill()
        joiner = job.start(train)
        time.sleep(1)
        assert reach(workers[0], 2) < reach(workers[0], 2)
        etcd.start()
        reach(joiner, 3)
        assert [o.discarded for o in finish([*workers, joiner])] == [0, 0, 0]


def dies_while_voting(comm):
    real_vote = Group.vote

    def vote_then_die(group, purpose, flags):
        threading.Timer(random.uniform(0, 0.0003), die).start()
        real_vote(group, purpose, flags)
        die()

    Group.vote = vote_then_die


@pytest.mark.parametrize("algo", ["ring", "tree", "halving_doubling"])
def test_a_death_in_the_vote_commits_everywhere_or_nowhere(job, algo):
    faults = [None, None, None, {(1, 3, "after"): dies_while_voting}]
    workers = [job.start(train, 8, fault, size=4, algo=algo) for fault in faults]
    outcomes = finish(workers[:3], stop=False)
    assert all(outcome.applied == list(range(8)) for outcome in outcomes)


def misses_the_end_of_the_vote(comm):
    real_vote = Group.vote

    def vote_unseen(group, purpose, flags):
        Group.vote = real_vote
        real_vote(group, purpose, flags)
        until(lambda: group.generation.native.stopped)
        raise group.error()

    Group.vote = vote_unseen


@pytest.mark.parametrize("steps", [4, 8], ids=["last step", "inner step"])
def test_a_step_that_one_rank_saw_commit_commits_for_all(job, steps):
    faults = [None, {(1, 3, "after"): misses_the_end_of_the_vote}, {(1, 3, "applied"): dies}]
    workers = [job.start(train, steps, fault, size=3) for fault in faults]
    outcomes = finish(workers[:2], stop=False)
    assert outcomes[1].applied == list(range(steps))


def test_a_second_rank_dies_in_the_recovery_while_a_joiner_arrives(job):
    rng = random.Random(1)
    workers = job.start_all(3, train)
    reach(workers[0], 3)  # A joiner that came first would find no job.
    for _ in range(5):
        workers += [job.start(train) for _ in range(4 - len(workers))]
        reach(workers[-1], 4)
        workers.append(job.start(train))
        time.sleep(rng.uniform(0, 0.2))
        workers.pop(0).signal(signal.SIGKILL)
        time.sleep(rng.uniform(0, 0.01))
        workers.pop(rng.randrange(3)).signal(signal.SIGKILL)
    reach(workers[-1], 3)
    assert len({outcome.generation for outcome in finish(workers)}) == 1


def test_a_spare_waits_and_steps_in(job, controller):
    workers = job.start_all(2, train, max_size=2)
    reach(workers[0], 2)
    for _ in range(2):
        spare = job.start(train)
        until(lambda: pb.MemberStatus.WAITING in states(controller, job))
        time.sleep(0.3)
        assert len(controller.status(job.name).record.members) == 2
        workers.pop(0).kill()
        workers.append(spare)
        reach(spare, 2)
    finish(workers)


def test_below_min_size_the_job_waits_for_a_joiner(job):
    faults = [None, {(1, 3, "before"): dies}]
    survivor, victim = (job.start(train, 8, fault, size=2, min_size=2) for fault in faults)
    victim.exit_code()
    time.sleep(0.3)
    joiner = job.start(train, 8)
    outcomes = finish([survivor, joiner], stop=False)
    assert outcomes[1].applied == list(range(3, 8))


def test_many_replacements_take_few_generations(plain_job, plain_controller):
    workers = plain_job.start_all(8, train)
    reach(workers[0], 8)
    # Frozen, they admit no early joiner, and none takes part in another's recovery.
    for worker in workers[2:]:
        worker.freeze()
    joiners = [plain_job.start(train) for _ in range(6)]
    until(lambda: states(plain_controller, plain_job).count(pb.MemberStatus.WAITING) == 6)
    for worker in workers[2:]:
        worker.signal(signal.SIGKILL)
    reach(joiners[-1], 8)
    assert finish(workers[:2] + joiners)[0].generation == 3


def test_a_leaver_costs_no_step(job, controller):
    workers = job.start_all(3, train, leave_on_sigterm=1)
    reach(workers[1], 3)
    workers[1].signal(signal.SIGTERM)
    with pytest.raises(ec.Released):
        workers[1].result()
    reach(workers[0], 2)
    assert reasons(controller, job) == [pb.Departure.LEFT]
    assert [(o.discarded, o.generation) for o in finish(workers[::2])] == [(0, 2), (0, 2)]


def test_everybody_leaves(job, controller):
    workers = job.start_all(3, train, leave_on_sigterm=1, min_size=3)
    reach(workers[0], 3)
    for worker in workers:
        worker.signal(signal.SIGTERM)
        time.sleep(0.02)
    for worker in workers:
        with pytest.raises(ec.Released):
            worker.result()
    assert controller.status(job.name).record.outcome == pb.ENDED


def holds_the_gil(seconds, comm):
    ctypes.PyDLL(None).sleep(seconds)


@pytest.mark.parametrize(
    ("transport", "seconds"),
    [("shm", 5), ("tcp", 5), pytest.param(None, 30, marks=pytest.mark.slow)],
)
def test_a_rank_that_holds_the_gil_stays(wary_job, transport, seconds):
    faults = [None, {(1, 0, "before"): functools.partial(holds_the_gil, seconds)}]
    workers = [wary_job.start(train, 4, fault, size=2, transports=transport) for fault in faults]
    assert [(o.generation, o.discarded) for o in finish(workers, stop=False)] == [(1, 0)] * 2


def hangs(comm):
    time.sleep(3600)


def train_impatiently(faults):
    meet(3)  # The timeout bounds init too.
    with ec.init(timeout=3) as comm:
        return train(comm, 5, faults)


def test_a_rank_that_hangs_is_removed_after_the_progress_timeout(job, controller):
    faults = [None, None, {(1, 2, "before"): hangs}]
    settings = {"init": False, "size": 3, "progress_timeout": 1}
    workers = [job.start(train_impatiently, fault, **settings) for fault in faults]
    assert [outcome.size for outcome in finish(workers[:2], stop=False)] == [2, 2]
    assert pb.Departure.STALLED in reasons(controller, job)


def train_in_one_process_group(comm):
    os.setpgid(0, 0)
    os.setpgid(0, comm.broadcast(np.array([os.getpid()]))[0])
    return train(comm)


def test_when_all_freeze_at_once_nobody_is_removed(wary_job):
    workers = wary_job.start_all(3, train_in_one_process_group)
    reach(workers[0], 3)
    os.killpg(workers[0].pid, signal.SIGSTOP)  # One that froze before the others would be removed.
    time.sleep(3.5)
    os.killpg(workers[0].pid, signal.SIGCONT)
    time.sleep(1)
    assert [o.generation for o in finish(workers)] == [1, 1, 1]


def forks(comm):
    for _ in range(20):
        if (child := os.fork()) == 0:
            try:
                comm.barrier()
            except ec.Revoked as error:
                comm.close()
                os._exit(0 if "forked child" in str(error) else 1)
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0


def test_forked_children_leave_membership_alone(job, transport):
    workers = job.start_all(2, train, 6, {(1, 2, "before"): forks}, transports=transport)
    assert [o.generation for o in finish(workers, stop=False)] == [1, 1]


def test_a_replacement_of_a_finished_run_is_released(job, controller):
    finish(job.start_all(2, train, 3), stop=False)
    run_id = controller.status(job.name).record.run_id
    with pytest.raises(ec.Released, match="finished"):
        job.start(train, 3, run_id=run_id, size=2).result()
    assert finish(job.start_all(2, train, 4), stop=False)[0].applied == [0, 1, 2, 3]
    assert controller.status(job.name).record.run_id != run_id


def test_a_joiner_that_is_never_admitted_is_released(job, controller):
    (initial_member,) = job.start_all(1, train, max_size=1)
    reach(initial_member, 1)
    spare = job.start(train)
    until(lambda: len(controller.status(job.name).members) == 2)
    finish([initial_member])
    with pytest.raises(ec.Released):
        spare.result()


def test_after_everybody_was_killed_the_name_starts_a_new_run(wary_job, wary_controller):
    workers = wary_job.start_all(2, train)
    reach(workers[0], 2)
    for worker in workers:
        worker.freeze()
    for worker in workers:
        worker.kill()
    # A worker that comes while a member still seems connected is a joiner of the old run.
    until(lambda: set(states(wary_controller, wary_job)) == {pb.MemberStatus.SILENT})
    assert finish(wary_job.start_all(2, train, 3), stop=False)[0].applied == [0, 1, 2]
