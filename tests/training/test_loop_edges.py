"""Faults and joiners at the edges of a loop, and where `steps` meets the layer below it."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from support.integer_training import finish, reach, train
from support.workers import die, freeze, hear, meet, results, tell, until

import elastic_comm as ec
from elastic_comm.proto import control_pb2 as pb


def grow_then_train(comm):
    comm.grow()
    assert comm.status == "joining"
    with pytest.raises(RuntimeError, match=r"call steps\(\) first"):
        comm.barrier()
    return train(comm)


def test_grow_alone_gives_a_joiner_no_state(job):
    (initial_member,) = job.start_all(1, train)
    reach(initial_member, 1)
    joiner = job.start(grow_then_train)
    reach(joiner, 2)
    finish([initial_member, joiner])


def two_loops(comm):
    ranks = []
    for loop in range(2):
        for step in comm.steps(10**6 if loop else 3):
            with step:
                if (comm.rank, comm.size, loop, step.index) == (0, 2, 0, 1):
                    freeze()
                time.sleep(0.005)
                if loop and comm.size == 2:
                    step.stop()
            if step.committed and (loop, step.index) == (1, 0):
                tell()
        ranks.append((comm.rank, comm.status))
    return ranks


def test_a_removed_rank_0_is_rank_0_no_more_while_it_skips_loops(wary_job):
    sleeper, other = wary_job.start_all(2, two_loops)
    other.hear()
    sleeper.thaw()
    assert results([sleeper, other]) == [[(1, "joining"), (1, "ready")], [(0, "ready")] * 2]


def warm_up_and_train(comm):
    if not comm.joined_late:
        assert not list(comm.steps(0))
    return train(comm)


def test_a_joiner_that_makes_fewer_loops_does_not_pass_for_trained(job):
    (initial_member,) = job.start_all(1, warm_up_and_train)
    reach(initial_member, 1)
    with pytest.raises(RuntimeError, match="never filled"):
        job.start(warm_up_and_train).result()
    finish([initial_member])


def death_between_steps(comm):
    """Rank 0 has been handed the next step by then, and rank 1 has not."""
    if comm.size == 3:
        meet(3)
    if comm.rank == 2:
        time.sleep(0.3)
        die()
    if comm.rank == 1 and comm.size == 3:
        until(comm.async_error)


def break_at_the_top(comm):
    total = np.zeros(1, int)
    for _ in range(2):
        for step in comm.steps(100, {"total": total}):
            if step.index == 2:
                break
            with step:
                ones = comm.all_reduce(np.ones(1, int), op="max")
            if step.committed:
                total += ones
                if step.index == 1:
                    death_between_steps(comm)
    return total[0]


def agree_in_every_attempt(comm):
    for step in comm.steps(4):
        with step:
            comm.barrier()
        try:
            assert comm.agree(True)
        except ec.PeerLost:
            assert not step.committed
        if step.committed and step.index == 1:
            death_between_steps(comm)
    return step.index + 1


def break_and_agree(comm):
    for step in comm.steps(100):
        with step:
            comm.barrier()
        if step.committed:
            death_between_steps(comm)
            break
    return 4 * comm.agree(True)


@pytest.mark.parametrize("function", [break_at_the_top, agree_in_every_attempt, break_and_agree])
def test_a_death_that_finds_the_ranks_at_different_places(job, function):
    assert results(job.start_all(3, function, timeout=20)[:2]) == [4, 4]


def discard_and_skip_child(comm):
    children, attempts = [comm.split(0)], 0
    comm.on_change(lambda change: children.append(comm.split(0)))
    for step in comm.steps(1):
        attempts += 1
        with step:
            if (comm.rank, attempts) == (0, 1):
                step.discard()
            else:
                children[-1].all_reduce(np.ones(1))
        assert step.committed == (attempts == 2)
        assert step.committed or "has discarded its step" in str(comm.async_error())
    return attempts


def test_a_discard_may_skip_a_call_on_a_child(job):
    assert job.run(2, discard_and_skip_child) == [2, 2]


def vote_late_against_a_step(comm):
    """Rank 0 comes to each such vote after the other has said in a heartbeat that it waits."""
    dispatcher, attempts = comm._worker.dispatcher, 0

    def drain_slowly(group, drain=dispatcher.drain):
        time.sleep(0.3 * (comm.rank == 0 and attempts != 2))
        drain(group)

    dispatcher.drain = drain_slowly
    for step in comm.steps(5):
        attempts += 1
        with step:
            if attempts == 1:
                step.discard()
        if step.committed:
            attempts += 1
            step.stop()
    return comm.generation


def test_a_late_vote_against_a_step_costs_no_generation(job):
    assert job.run(2, vote_late_against_a_step) == [1, 1]


def agree_against_shrink(comm):
    meet(3)
    if comm.rank:
        with pytest.raises(ec.Revoked, match=r"rank \d .* has gone on to shrink"):
            comm.agree(True)
    comm.shrink()
    return comm.size, comm.agree(comm.rank == 0), comm.agree(True)


def test_agree_does_not_wait_for_a_rank_that_shrinks(job):
    assert job.run(3, agree_against_shrink) == [(3, False, True)] * 3


def exit_early(comm):
    for step in comm.steps(100):
        with step:
            pass
        if step.committed:
            sys.exit(0)


def test_an_exit_in_mid_loop_does_not_finish_the_job(job, controller):
    with pytest.raises(SystemExit):
        job.run(1, exit_early)
    assert controller.status(job.name).record.outcome == pb.ENDED


def lose_the_first_donor(comm):
    """Rank 0 dies once it has described its state, and before rank 1 has overwritten its own."""
    worker, w = comm._worker, np.array([10.0 * comm.rank])
    donor, give_state_up = worker.group.generation.members[0].pid, worker.give_state_up

    def after_the_death(group):
        os.kill(donor, signal.SIGKILL)
        until(lambda: worker.agent.generation.number > 1, "the next generation")
        give_state_up(group)

    worker.give_state_up = after_the_death
    for step in comm.steps(2, {"w": w}):
        with step:
            comm.barrier()
        if step.committed:
            w += 1
    return w[0]


def test_a_member_keeps_its_state_if_its_donor_has_died_already(job):
    assert job.start_all(2, lose_the_first_donor)[1].result() == 12


def lose_the_state_behind_the_controller(comm):
    for step in comm.steps(2):
        with step:
            pass
        if step.committed:
            comm.revoke()
            until(lambda: comm._worker.agent.generation.number > 1, "the next generation")
            comm._worker.set_holder(False)


def test_a_generation_without_a_holder_is_ended_by_the_controller(job, controller):
    with pytest.raises(ec.JobEnded, match="all state lost"):
        job.run(1, lose_the_state_behind_the_controller)
    record = controller.status(job.name).record
    assert record.outcome == pb.ENDED and not record.departures


def test_a_worker_that_runs_alone_ends_without_its_state_too(job):
    with pytest.raises(ec.JobEnded, match="all state lost"):
        job.run(1, lose_the_state_behind_the_controller, controller=None)


def miss_the_next_generation(comm):
    agent, held = comm._worker.agent, []
    on_view = agent.on_view

    def release():
        hear()
        agent.on_view = on_view
        agent._loop.call_soon_threadsafe(lambda: on_view(held[-1]))

    agent.on_view = lambda view: held.append(view) if view.record.generation > 1 else on_view(view)
    threading.Thread(target=release, daemon=True).start()
    tell()
    return step_until_joined(comm)


def watch_the_holders_port(comm):
    def watch():
        report = comm._worker.agent.report
        until(lambda: [each.kind for each in report().sightings] == [pb.Sighting.LISTENS])
        tell()

    threading.Thread(target=watch, daemon=True).start()
    return step_until_joined(comm)


def step_until_joined(comm):
    for step in comm.steps(10**6):
        with step:
            time.sleep(0.02)
            if comm.size == 2:
                step.stop()
        _ = step.committed
    return comm.size


@pytest.mark.slow
def test_a_joiner_does_not_take_a_holder_that_lags_for_vanished(wary_job):
    (holder,) = wary_job.start_all(1, miss_the_next_generation)
    holder.hear()
    joiner = wary_job.start(watch_the_holders_port)
    joiner.hear()
    holder.tell()
    assert results([holder, joiner]) == [2, 2]


def close_and_linger():
    ec.init().close()
    tell()
    # Python runs no handler in a blocking read that began just after the signal.
    for _ in range(6000):
        time.sleep(0.05)


def test_sigterm_ends_a_process_that_has_closed(job):
    worker = job.start(close_and_linger, init=False, size=1, leave_on_sigterm=1)
    worker.hear()
    worker.signal(signal.SIGTERM)
    assert worker.exit_code() == -signal.SIGTERM


def die_in_callback(comm):
    changes = []
    comm.on_change(lambda change: die() if comm.rank == 1 else comm.barrier())
    comm.on_change(changes.append)
    for step in comm.steps(2):
        with step:
            if comm.size == 3:
                meet(3)
            if comm.rank == 2:
                die()
            comm.barrier()
        assert step.committed == (comm.size == 1)
    return [len(change.lost) for change in changes]


def test_a_callback_that_fails_costs_the_next_one_no_news(job):
    assert job.start_all(3, die_in_callback)[0].result() == [2]
