"""Scripted scenarios: when a run that is over counts as finished."""

import pytest
from scenario import SHRINK, Scenario

from elastic_comm.controller.machine.outcomes import LAUNCHER_TIMEOUT_SECONDS
from elastic_comm.proto import control_pb2 as pb

FINISHED, LEFT, ABORTED = pb.Departure.FINISHED, pb.Departure.LEFT, pb.Departure.ABORTED


def progress(steps=10, ended_in=1, **fields):
    return pb.Progress(position=pb.Position(steps=steps), ended_in=ended_in, **fields)


def exit_well(job, name):
    return job.exit(name, "exited with status 0", failed=False)


@pytest.fixture
def job():
    return Scenario()


@pytest.fixture
def closed(job):
    """Two members that a launcher started have finished, and their processes still run."""
    job.supervised = True
    job.start_job("ab").report("ab", goodbye=FINISHED, progress=progress())
    assert job.stored.outcome == pb.FINISHING
    return job


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("goodbye", [LEFT, ABORTED, None])
def test_every_member_of_the_last_group_must_finish(job, goodbye, order):
    job.start_job("ab")
    for name in order:
        if name == "b":
            job.report("b", goodbye=FINISHED, progress=progress())
        elif goodbye:
            job.report("a", goodbye=goodbye, progress=progress(9))
        else:
            job.exit("a")
    assert job.stored.outcome == pb.ENDED
    assert job.stored.outcome_detail.startswith("training finished, but then rank 0 on host-a")


def test_a_member_may_leave_a_job_that_has_no_loop(job):
    job.start_job("ab").report("a", goodbye=LEFT)
    job.report("b", goodbye=FINISHED)
    assert job.stored.outcome == pb.FINISHED


@pytest.mark.parametrize(("ended_in", "outcome"), [(1, pb.ENDED), (2, pb.FINISHED)])
def test_a_death_is_made_up_for_only_if_the_loop_ended_without_it(job, ended_in, outcome):
    job.start_job("ab").exit("a")
    job.report("b", intent=SHRINK)
    job.adopt("b")
    job.report("b", goodbye=FINISHED, progress=progress(ended_in=ended_in))
    assert (job.stored.generation, job.stored.outcome) == (2, outcome)


@pytest.mark.parametrize(("steps", "outcome"), [(10, pb.ENDED), (9, pb.FINISHED)])
def test_an_exception_after_the_last_step_is_never_made_up_for(job, steps, outcome):
    job.start_job("ab").report("a", goodbye=ABORTED, progress=progress(steps))
    job.report("b", intent=SHRINK)
    job.adopt("b")
    job.report("b", goodbye=FINISHED, progress=progress(ended_in=2))
    assert job.stored.outcome == outcome


def test_the_finish_waits_for_every_exit(closed):
    assert exit_well(closed, "a").outcome == pb.FINISHING
    assert closed.job.status(closed.now).awaited == ["launch-b"]
    assert exit_well(closed, "b").outcome == pb.FINISHED


@pytest.mark.parametrize(("failed", "outcome"), [(False, pb.FINISHED), (True, pb.ENDED)])
def test_an_exit_counts_before_the_others_have_closed(job, failed, outcome):
    job.supervised = True
    job.start_job("ab").report("a", goodbye=FINISHED)
    job.exit("a", failed=failed)
    job.report("b", goodbye=FINISHED)
    assert exit_well(job, "b").outcome == outcome


def test_a_save_may_take_any_time_but_its_launcher_must_be_heard(closed):
    exit_well(closed, "b")
    for _ in range(10):
        closed.wait(0.9 * LAUNCHER_TIMEOUT_SECONDS)
        closed.job.processes_run(["launch-a", "unknown"], closed.now)
        closed.advance()
    assert closed.stored.outcome == pb.FINISHING
    closed.wait(1.1 * LAUNCHER_TIMEOUT_SECONDS)
    assert closed.stored.outcome == pb.ENDED
    assert closed.stored.outcome_detail.endswith("on host-a fell silent")
    assert exit_well(closed, "a").outcome == pb.ENDED


def test_a_restarted_controller_asks_for_exits_again_but_keeps_a_finish(closed):
    exit_well(closed, "a")
    closed.restart()
    assert closed.job.status(closed.now).awaited == ["launch-a", "launch-b"]
    for name in "ab":
        exit_well(closed, name)
    closed.restart()
    closed.wait(2 * LAUNCHER_TIMEOUT_SECONDS)
    assert closed.stored.outcome == pb.FINISHED


def test_a_member_without_a_launcher_can_take_a_finish_back(job):
    job.start_job("ab").report("ab", goodbye=FINISHED)
    job.restart()
    for process, outcome in (("a stranger", pb.FINISHED), ("a", pb.ENDED)):
        job.job.process_exited(process, "raised OSError", True, job.now)
        job.advance()
        assert job.stored.outcome == outcome


def test_a_run_may_begin_while_the_last_ones_outcome_is_being_stored(closed):
    closed.store_is_quick = False
    closed.job.process_exited("launch-a", "exited with status 1", True, closed.now)
    closed.advance()
    closed.arrive("c", size=1)
    closed.store_is_quick = True
    closed.land()
    assert (closed.group, closed.stored.outcome) == ((1, "c"), pb.RUNNING)
    assert [each.outcome for each in closed.stored.past_runs] == [pb.ENDED]
