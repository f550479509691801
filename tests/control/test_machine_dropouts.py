"""Scripted scenarios: founders, and workers that failed before they could join them."""

import pytest
from scenario import Scenario

from elastic_comm.controller.actions import Code
from elastic_comm.controller.dropouts import GRACE_S, MEMORY_S

LONG = 10 * MEMORY_S


@pytest.fixture
def job():
    return Scenario()


def refused(job):
    assert {each.code for each in job.endings.values()} <= {Code.FAILED_PRECONDITION}
    return "".join(job.endings)


def test_founders_are_refused_once_only_dropouts_are_missing(job):
    job.arrive("a", size=4)
    job.withdraw(pid=1, host="host-b", detail="out of\nmemory")
    job.withdraw(pid=2)
    job.wait(LONG)
    assert refused(job) == ""
    job.arrive("b", size=4)
    job.wait(GRACE_S - 0.1)
    assert refused(job) == ""
    job.wait(0.2)
    assert refused(job) == "ab"
    assert str(job.endings["a"]) == (
        "the job cannot start, because process 1 on host-b failed in init: out of memory "
        "(1 more failed too)"
    )
    assert job.stored is None and job.job.status(job.now) is None


@pytest.mark.parametrize(("delay", "names"), [(MEMORY_S - 1, "a"), (MEMORY_S + 1, "")])
def test_a_dropout_is_kept_a_while_for_founders_that_come_later(job, delay, names):
    job.withdraw(size=2)
    job.wait(delay)
    assert job.job.expired == (not names)
    job.arrive("a", size=2)
    job.wait(LONG)
    assert refused(job) == names


def test_a_worker_that_fails_again_and_again_counts_once(job):
    job.arrive("a", size=3)
    for pid in range(3):
        job.withdraw(local_rank=1, pid=pid, size=3)
    job.wait(LONG)
    assert refused(job) == ""


@pytest.mark.parametrize("local_rank", [1, None], ids=["by local rank", "by process"])
def test_a_second_try_takes_back_the_first(job, local_rank):
    job.withdraw(local_rank, pid=0)
    job.arrive("a", local_rank=local_rank, size=2)
    job.wait(LONG)
    assert refused(job) == ""


def test_a_spare_takes_the_seat_even_while_the_store_is_slow(job):
    job.store_is_quick = False
    job.arrive("a", size=2)
    job.withdraw()
    job.wait(GRACE_S - 0.1)
    job.arrive("b", size=2)
    job.disconnect("b")
    job.wait(2 * GRACE_S)
    job.land()
    assert (refused(job), job.group) == ("", (1, "ab"))


def everybody_fails(job):
    job.withdraw(pid=1, size=2)
    job.withdraw(pid=2, size=2)


def the_founder_is_refused(job):
    job.withdraw(size=2)
    job.arrive("x", size=2)
    job.wait(GRACE_S)
    assert job.endings.pop("x")


def the_founder_gives_up(job):
    job.withdraw(size=2)
    job.arrive("x", size=2)
    job.disconnect("x")


def a_joiner_fails(job):
    job.found("xy")
    job.withdraw(size=2)
    job.wait(2 * GRACE_S)
    assert (job.endings, job.group) == ({}, (1, "xy"))
    job.job.abort("enough")
    job.advance()


@pytest.mark.parametrize(
    "before", [everybody_fails, the_founder_is_refused, the_founder_gives_up, a_joiner_fails]
)
def test_a_new_start_does_not_suffer_for_the_last(job, before):
    before(job)
    job.arrive("a", size=2)
    job.wait(LONG)
    job.arrive("b", size=2)
    assert (refused(job), job.group) == ("", (1, "ab"))
