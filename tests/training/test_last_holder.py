"""The last member with the state passes it on, however it goes."""

import os
import signal
import sys

import numpy as np
import pytest
from support.workers import hear, results, tell, until

import elastic_comm as ec
from elastic_comm.proto import control_pb2 as pb

STEPS = 9
RESULT = sum(3 ** (STEPS - 1 - index) * index for index in range(STEPS))


def _raise(error):
    raise error


WAYS = {
    "exception": lambda comm: _raise(OSError("no such sample")),
    "exit": lambda comm: sys.exit(3),
    "interrupt": lambda comm: signal.raise_signal(signal.SIGINT),
    "sigterm": lambda comm: os.kill(os.getpid(), signal.SIGTERM),
    "leave": lambda comm: comm.leave(),
}


def _train(comm, way=None, where="step", loops=1):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    w, first = np.zeros(1, np.int64), None
    for loop in range(loops):
        for step in comm.steps(STEPS // loops, {"w": w}):
            index = loop + step.index
            first = index if first is None else first
            if goes := way and index == 4:
                tell()
                hear()
                if way == "break":
                    break
            with step:
                if goes and where == "step":
                    WAYS[way](comm)
                comm.barrier()
            if step.committed:
                w *= 3
                if goes and where == "update":
                    WAYS[way](comm)
                w += index
    if where == "spoils":
        w[:] = -1
    return first, int(w[0])


def _with_spare(job, controller, size, *arguments, loops=1, **settings):
    members = job.start_all(size, _train, *arguments, loops, **settings)
    for member in members:
        member.hear()
    spare = job.start(_train, None, None, loops)
    waiting = lambda: controller.status(job.name).members[-1].state == pb.MemberStatus.WAITING  # noqa: E731
    until(waiting, "the spare")
    for member in members:
        member.tell()
    return members, spare


@pytest.mark.parametrize("way", ["exception", "exit", "interrupt", "break"])
def test_a_spare_takes_over_from_members_that_all_go_in_a_step(job, controller, way):
    size = 1 if way == "exception" else 2
    _, spare = _with_spare(job, controller, size, way, "step", max_size=size)
    assert spare.result() == (4, RESULT)
    assert controller.status(job.name).record.outcome == pb.FINISHED


@pytest.mark.parametrize(("way", "loops"), [("sigterm", 1), ("sigterm", STEPS), ("leave", 1)])
def test_members_that_are_all_preempted_lose_no_step(job, controller, way, loops):
    members, spare = _with_spare(job, controller, 2, way, "step", loops=loops, max_size=2)
    assert spare.result() == (5, RESULT)
    if way == "sigterm":
        assert [member.exit_code() for member in members] == [-signal.SIGTERM] * 2


@pytest.mark.parametrize(("way", "where"), [("exception", "update"), ("break", "spoils")])
def test_a_state_that_may_not_be_whole_goes_to_nobody(job, controller, way, where):
    _, spare = _with_spare(job, controller, 1, way, where, max_size=1)
    with pytest.raises(ec.JobEnded):
        spare.result()


def _bad_sample(comm, in_retry):
    def load(attempt):
        if 7 in range(12)[attempt.share(12)]:
            raise ValueError("a damaged image")
        comm.barrier()

    for step in comm.steps(9, {"w": np.zeros(1)}):
        with step:
            if step.index == 5 and not in_retry:
                load(step)
        if step.committed and step.index == 5:
            comm.retry(load)


@pytest.mark.parametrize(("in_retry", "what"), [(False, "step 5"), (True, "retry() after 6 steps")])
def test_work_that_fails_on_one_worker_after_another_stops_the_job(job, controller, in_retry, what):
    errors = []
    for worker in job.start_all(5, _bad_sample, in_retry):
        with pytest.raises((ValueError, ec.JobEnded)) as caught:
            worker.result()
        errors.append(caught.value)
    sentence = f"{what} failed on one worker after another, by ValueError: a damaged image"
    sentence += ", with share 6:9 of 12"
    assert [sentence in str(error) for error in errors if isinstance(error, ec.JobEnded)] == [
        True
    ] * 3
    assert sentence in controller.status(job.name).record.outcome_detail


def _wait_below_min_size(comm):
    return _train(comm, "exit" if comm.rank == 1 and not comm.joined_late else None)


def test_a_survivor_below_min_size_outwaits_its_timeouts(job):
    settings = {"min_size": 2, "timeout": 2, "progress_timeout": 0.5}
    survivor, other = job.start_all(2, _wait_below_min_size, **settings)
    other.hear()
    other.tell()
    with pytest.raises(AssertionError, match="gave no result"):
        survivor.result(3.5)
    assert results([survivor, job.start(_wait_below_min_size)]) == [(0, RESULT), (4, RESULT)]
