"""Scripted scenarios: initial members, and workers that failed before they could join them."""

import pytest
from scenario import JOB, Scenario

from elastic_comm.controller.machine.actions import Code
from elastic_comm.controller.machine.failed_starts import GRACE_SECONDS, MEMORY_SECONDS
from elastic_comm.proto import control_pb2 as pb

LONG = 10 * MEMORY_SECONDS
OLD = 1e5  # The age of a process that ran before any failure.


@pytest.fixture
def job():
    return Scenario()


def refused(job):
    assert {each.code for each in job.endings.values()} <= {Code.FAILED_PRECONDITION}
    return "".join(job.endings)


def test_initial_members_are_refused_once_only_failed_starts_are_missing(job):
    job.arrive("a", size=4)
    job.withdraw(4, pid=1, host="host-b", detail="out of\nmemory")
    job.withdraw(4, pid=2, age=OLD)
    job.wait(LONG)
    assert refused(job) == ""
    job.arrive("b", size=4, age=OLD)
    job.wait(GRACE_SECONDS - 0.1)
    assert refused(job) == ""
    job.wait(0.2)
    assert refused(job) == "ab"
    assert str(job.endings["a"]) == (
        "it cannot start: process 1 on host-b failed in init: out of memory (1 more failed too)"
    )
    assert job.stored is None and job.job.status(job.now) is None


@pytest.mark.parametrize(("delay", "names"), [(MEMORY_SECONDS - 1, "a"), (MEMORY_SECONDS + 1, "")])
def test_each_failed_start_is_kept_a_while_for_initial_members_that_come_later(job, delay, names):
    job.withdraw(3, pid=1)
    job.wait(delay / 2)
    job.withdraw(3, pid=2, age=OLD)
    job.wait(delay / 2)
    job.arrive("a", size=3, age=OLD)
    job.wait(LONG)
    assert refused(job) == names


def test_a_name_with_only_failed_starts_expires(job):
    job.withdraw(2)
    assert not job.job.expired
    job.wait(MEMORY_SECONDS)
    assert job.job.expired


def test_an_initial_member_that_reconnects_is_still_told(job):
    job.arrive("a", size=2, age=OLD)
    job.withdraw(2)
    job.disconnect("a")
    job.connect("a")
    job.wait(GRACE_SECONDS)
    assert refused(job) == "a"


def test_a_replacement_that_reconnects_replaces_one_failed_start(job):
    job.withdraw(3, pid=1, age=OLD)
    job.withdraw(3, pid=2, age=OLD)
    job.wait(2)
    job.arrive("a", size=3, age=1)
    job.disconnect("a")
    job.connect("a")
    job.arrive("b", size=3, age=OLD)
    job.wait(GRACE_SECONDS)
    assert refused(job) == "ab"


@pytest.mark.parametrize("words", ["failed in init", "evicted"])
def test_an_initial_member_that_missed_its_refusal_gets_it_again(job, words):
    job.reports["a"] = pb.Report(job=JOB, member=pb.Member(id="a"), spec=pb.JobSpec(size=2))
    job.connect("a")
    if words == "evicted":
        job.job.evict("a", job.now)
        job.advance()
    else:
        job.withdraw(2)
    job.wait(2 * GRACE_SECONDS)
    assert words in str(job.endings.pop("a")) and not job.job.expired
    job.connect("a")
    assert words in str(job.endings["a"])


@pytest.mark.parametrize(("pids", "age"), [([1, 2, 3], 1), ([1, 1, 1], OLD)])
def test_a_worker_that_fails_again_and_again_counts_once(job, pids, age):
    job.arrive("a", size=3)
    for pid in pids:
        job.withdraw(3, pid, age)
        job.wait(2)
    job.wait(LONG)
    assert refused(job) == ""
    job.arrive("b", size=3, age=OLD)
    job.wait(GRACE_SECONDS)
    assert refused(job) == "ab"


@pytest.mark.parametrize(("pid", "age"), [(0, OLD), (7, 1)], ids=["second try", "replacement"])
def test_a_failed_start_that_is_replaced_is_not_missed(job, pid, age):
    job.arrive("a", size=3)
    job.withdraw(3, pid)
    job.wait(2)
    job.arrive("b", size=3, age=age)
    job.wait(LONG)
    assert refused(job) == ""


def test_a_spare_replaces_a_failed_start_even_while_the_store_is_slow(job):
    job.store_is_quick = False
    job.arrive("a", size=2)
    job.withdraw(2)
    job.wait(GRACE_SECONDS - 0.1)
    job.arrive("b", size=2, age=OLD)
    job.disconnect("b")
    job.wait(2 * GRACE_SECONDS)
    job.land()
    assert (refused(job), job.group) == ("", (1, "ab"))


@pytest.mark.parametrize("failures", [1, 2, 3, 4])
def test_new_processes_do_not_suffer_for_the_last_start(job, failures):
    for pid in range(failures):
        job.withdraw(4, pid + 1, age=OLD)
    job.wait(2)
    for name in "abcd":
        job.arrive(name, size=4, age=1)
        job.wait(LONG)
    assert (refused(job), job.group) == ("", (1, "abcd"))


def another_size_fails(job):
    job.withdraw(8)


def the_initial_member_is_refused(job):
    job.withdraw(2)
    job.arrive("x", size=2, age=OLD)
    job.wait(GRACE_SECONDS)
    assert job.endings.pop("x")


def a_joiner_fails(job):
    job.start_job("xy")
    job.withdraw(2)
    job.wait(2 * GRACE_SECONDS)
    assert (job.endings, job.group) == ({}, (1, "xy"))
    job.job.abort("enough")
    job.advance()


@pytest.mark.parametrize(
    "before", [another_size_fails, the_initial_member_is_refused, a_joiner_fails]
)
def test_old_processes_can_start_anew(job, before):
    before(job)
    job.arrive("a", size=2, age=OLD)
    job.wait(LONG)
    job.arrive("b", size=2, age=OLD)
    assert (refused(job), job.group) == ("", (1, "ab"))


def test_the_grace_begins_anew_after_an_abort(job):
    job.arrive("x", size=2)
    job.withdraw(2)
    job.job.abort("enough")
    job.advance()
    job.wait(2 * GRACE_SECONDS)
    job.arrive("a", size=2, age=OLD)
    job.wait(GRACE_SECONDS - 0.1)
    job.arrive("b", size=2, age=OLD)
    assert (refused(job), job.group) == ("", (1, "ab"))
