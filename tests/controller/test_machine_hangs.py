"""Scripted scenarios, at the default timeouts: hangs, probation, backing off and shortages."""

import pytest
from scenario import GROW, SHRINK, Scenario, ids, saw

from elastic_comm.proto import control_pb2 as pb

A = pb.Activity
WAITING = A(place=A.WAITING)
NO_FILES = "Too many open files"
# What a process shows, by what it does.
SIGNS = {
    "works": (),
    "spins": ("spinning",),
    "waits for a disk": ("blocked",),
    "sleeps": ("spinning", "blocked", "idle"),
    "is locked": ("spinning", "blocked", "idle", "locked"),
}


@pytest.fixture
def job():
    return Scenario()


def doing(what, place, **fields):
    def activity(seconds):
        signs = {f"{sign}_seconds": seconds for sign in SIGNS[what]}
        return A(place=place, **{"pause": 1, **signs, **fields})

    return activity


def seconds_until_a_removal(job, waiters, others, limit=2000, waiting=WAITING, each_second=None):
    """All report once a second, as workers do. `others` gives activities by the pause's length."""
    before = len(job.reasons)
    for second in range(1, limit):
        job.wait(1)
        job.report(waiters, activity=waiting)
        for name, activity in others.items():
            job.report([name], activity=activity(second))
        if each_second:
            each_second(second)
        if len(job.reasons) > before:
            return second
    return None


def about(seconds):
    return seconds and pytest.approx(seconds + 1, abs=1)


def admit(job, members, joiner, holder=False):
    job.arrive(joiner, intent=GROW)
    job.wait(0.2)
    job.report(members, intent=GROW, in_steps=True)
    job.adopt(members)
    job.adopt([joiner], holder=holder)
    job.report([joiner], activity=A(joining=True))


@pytest.mark.parametrize(
    ("what", "place", "seconds"),
    [
        ("sleeps", A.IN_STEP, 30),
        ("is locked", A.IN_STEP, 30),
        ("spins", A.IN_STEP, 90),
        ("works", A.IN_STEP, 630),
        ("waits for a disk", A.IN_STEP, 630),
        ("sleeps", A.IN_FIRST_STEP, 630),
        ("spins", A.IN_FIRST_STEP, 630),
        ("is locked", A.OUTSIDE_STEP, 60),
        ("sleeps", A.OUTSIDE_STEP, 630),
        ("spins", A.OUTSIDE_STEP, 630),
    ],
)
def test_how_long_the_others_wait_for_a_member(job, what, place, seconds):
    job.start_job("abc")
    assert seconds_until_a_removal(job, "ac", {"b": doing(what, place)}) == about(seconds)
    assert job.reasons == {"b": "STALLED"}
    assert job.views["a"].fault.detail.startswith("rank 1 on host-a stalled (kept the others wait")


@pytest.mark.parametrize(
    ("what", "place", "seconds"),
    [
        ("sleeps", A.OUTSIDE_STEP, 5),
        ("waits for a disk", A.OUTSIDE_STEP, 5),
        ("spins", A.OUTSIDE_STEP, 15),
        ("sleeps", A.IN_FIRST_STEP, 5),
        ("spins", A.IN_FIRST_STEP, 90),
        ("works", A.IN_FIRST_STEP, 630),
    ],
)
def test_how_long_a_member_waits_for_its_joiners(job, what, place, seconds):
    job.start_job("a")
    admit(job, "a", "b")
    admit(job, "ab", "c")
    job.report("b", holder=False)
    stuck = dict.fromkeys("bc", doing(what, place, joining=True))
    assert seconds_until_a_removal(job, "a", stuck) == about(seconds)
    assert job.reasons == {"b": "STALLED", "c": "STALLED"}
    assert "a joiner that kept the others waiting" in job.views["a"].fault.detail


def test_a_pause_that_anybody_has_seen_end_is_waited_out(job):
    job.start_job("ab")
    waiting, others = A(place=A.WAITING, longest_pause=40), {"b": doing("sleeps", A.IN_STEP)}
    assert seconds_until_a_removal(job, "a", others, waiting=waiting) == about(120)


def test_a_joiners_first_step_may_be_as_slow_as_the_initial_members(job):
    job.start_job("a")
    admit(job, "a", "b", holder=True)
    waiting = A(place=A.WAITING, first_pause=8)
    others = {"b": doing("sleeps", A.IN_FIRST_STEP, joining=True)}
    assert seconds_until_a_removal(job, "a", others, waiting=waiting) == about(24)


@pytest.mark.parametrize(
    ("waiters", "others"),
    [
        ("", dict.fromkeys("abcd", doing("sleeps", A.IN_STEP))),
        ("a", dict.fromkeys("bcd", doing("sleeps", A.IN_STEP))),
        ("ab", {"c": doing("sleeps", A.IN_STEP), "d": doing("works", A.IN_STEP)}),
        ("abc", {"d": lambda second: doing("sleeps", A.IN_STEP, pause=1 + second // 20)(second)}),
        ("abc", {"d": lambda second: A()}),
    ],
    ids=["all are slow", "most are slow", "another works", "it goes on", "it makes calls"],
)
def test_nobody_is_removed_unless_all_wait_for_the_hung(job, waiters, others):
    job.start_job("abcd")
    assert seconds_until_a_removal(job, waiters, others, limit=200) is None


def test_the_last_holder_stays_however_long_it_hangs(job):
    job.start_job("a")
    admit(job, "a", "b")
    job.report("b", intent=SHRINK, in_steps=True)
    assert seconds_until_a_removal(job, "b", {"a": doing("is locked", A.OUTSIDE_STEP)}) is None


def test_the_only_copy_of_a_shard_has_the_whole_progress_timeout(job):
    job.start_job("ab")
    others = {"b": doing("sleeps", A.IN_STEP, only_copy=True)}
    assert seconds_until_a_removal(job, "a", others) == about(630)


def test_the_wait_is_counted_across_generations(job):
    def regroup(second):
        if second == 600:  # The waiters' calls time out, and a control thread answers for b.
            job.report("abc", intent=SHRINK)
            job.adopt("abc")
            job.report("ac", activity=A())
            job.wait(0.5)

    job.start_job("abc")
    others = {"b": doing("works", A.OUTSIDE_STEP)}
    assert seconds_until_a_removal(job, "ac", others, each_second=regroup) == about(630)
    assert job.stored.generation == 2


def test_time_in_which_the_controller_was_away_does_not_count(job):
    def freeze(second):
        if second == 20:
            job.job.controller_was_away(job.now)

    job.start_job("ab")
    others = {"b": doing("sleeps", A.IN_STEP)}
    assert seconds_until_a_removal(job, "a", others, each_second=freeze) == about(49)


@pytest.mark.parametrize(
    ("joining", "launcher_sees", "seconds"),
    [
        (False, "idle", 33),
        (False, "work", 633),
        (False, None, 633),
        (True, "idle", 8),
        (True, "work", 633),
        (True, None, 33),
    ],
)
def test_a_member_that_holds_the_gil(job, joining, launcher_sees, seconds):
    def tell(second):
        if launcher_sees:
            job.job.processes_idle({"launch-b": second * (launcher_sees == "idle")})

    job.start_job("ab")
    job.report("b", activity=A(place=A.WAITING, joining=joining))  # Its last word, soon untrue.
    assert seconds_until_a_removal(job, "a", {}, each_second=tell) == about(seconds)
    assert job.reasons == {"b": "STALLED"}


def test_a_member_that_has_begun_no_loop_is_left_alone(job):
    job.start_job("ab")
    assert seconds_until_a_removal(job, "a", {}, limit=700) is None


def seconds_to_rejoin(job, number):
    """The member before `c.NUMBER` falls silent."""
    job.disconnect([job.stored.members[-1].id])
    job.wait(2)
    job.report("ab", intent=SHRINK)
    job.adopt("ab")
    job.arrive(name := f"c.{number}", intent=GROW)
    seconds = 0
    job.wait(0.2)
    while not job.stored.joiners:
        job.wait(1)
        seconds += 1
    job.report("ab", intent=GROW)
    job.adopt(["a", "b", name])
    return seconds


def test_a_worker_that_keeps_being_removed_backs_off_until_it_is_forgiven(job):
    job.start_job("abc")
    pauses = [seconds_to_rejoin(job, number) for number in range(1, 10)]
    assert pauses == [0, 0, 10, 20, 40, 80, 160, 300, 300]
    job.wait(600)
    assert [seconds_to_rejoin(job, number) for number in (10, 11, 12)] == [0, 0, 10]


def test_a_worker_that_is_needed_for_min_size_does_not_back_off(job):
    job.start_job("abc", min_size=3)
    assert [seconds_to_rejoin(job, number) for number in range(1, 6)] == [0] * 5


def back_off(job, name):
    for number in (1, 2, 3):
        job.arrive(f"{name}.{number}", intent=GROW)
        if number < 3:
            job.disconnect([f"{name}.{number}"])


def test_a_worker_that_backs_off_delays_no_other_and_takes_the_last_state(job):
    job.start_job("a")
    back_off(job, "c")
    job.arrive("d", intent=GROW)
    job.wait(0.2)
    assert job.stored.joiners == 1
    job.disconnect("d")
    job.report("a", intent=GROW, parting=pb.Departure.LEFT)
    assert [each.id for each in job.stored.members] == ["a", "c.3"]


def test_a_member_without_descriptors_is_named_and_goes(job):
    job.start_job("abc")
    job.report("a", shortage=NO_FILES)
    assert job.reasons == {"a": "ABORTED"}
    assert NO_FILES in job.views["b"].fault.detail and job.views["b"].fault.culprit == "a"


def test_the_last_holder_without_descriptors_goes_once_a_joiner_has_trained(job):
    job.start_job("a")
    job.report("a", shortage=NO_FILES)
    admit(job, "a", "b")
    job.report("b", holder=True)
    assert job.reasons == {}
    job.report("b", activity=A())
    assert job.reasons == {"a": "ABORTED"}


def test_a_joiner_that_the_last_holder_cannot_link_to_may_come_again(job):
    job.start_job("a")
    job.report("a", shortage=NO_FILES)
    admit(job, "a", "b")
    while ids(job.stored.members) == "ab":
        job.adopt("a")
        job.adopt("b", holder=False)
        job.report("b", sightings=saw(pb.Sighting.SILENT, "a"))
        job.wait(1)
        job.report("ab", intent=SHRINK)
    assert job.reasons == {"b": "SILENT"} and NO_FILES in job.stored.departures[0].detail
