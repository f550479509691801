"""Scripted scenarios: gathering, votes, generations, joiners and the end of a run."""

import pytest
from scenario import GROW, SHRINK, Scenario, ids, saw, vote

from elastic_comm.controller.machine import records
from elastic_comm.controller.machine.actions import Code, Refusal
from elastic_comm.controller.machine.job import RETENTION_SECONDS
from elastic_comm.proto import control_pb2 as pb

FINISHED, LEFT = pb.Departure.FINISHED, pb.Departure.LEFT
REVOKED = pb.Fault(kind=pb.Fault.REVOKED, detail="on purpose")


@pytest.fixture
def job():
    return Scenario()


def test_initial_members_are_ranked_by_host_then_local_rank(job):
    job.arrive("a", host="y", size=4)
    job.arrive("b", host="x", local_rank=1)
    job.arrive("c", host="y")
    job.wait(0.1)
    assert job.stored is None
    assert [ids(job.views[name].others) for name in "abc"] == ["abc"] * 3
    job.arrive("d", host="x")
    assert job.group == (1, "dbac")
    assert [job.views[name].local_rank for name in "dbac"] == [0, 1, 0, 1]
    assert (job.stored.spec.min_size, job.stored.spec.heartbeat_timeout) == (1, 2)


def test_a_gatherer_that_goes_is_forgotten(job):
    for name in "abc":
        job.arrive(name, size=4)
    job.disconnect("a")
    job.report("b", goodbye=LEFT)
    assert job.endings == {"b": "OK"}
    assert [job.exit(name).reason for name in "ab"] == [pb.Departure.DIED, LEFT]
    assert ids(job.views["c"].others) == "c"
    assert job.exit("c") == pb.ExitReply(reason=pb.Departure.DIED)
    job.arrive("d", size=1)
    assert job.group == (1, "d")


def test_a_name_that_never_started_expires(job):
    job.arrive("a", size=2)
    job.disconnect("a")
    assert job.job.status(job.now) is None
    assert not job.job.expired
    job.wait(61)
    assert job.job.expired


@pytest.mark.parametrize(
    ("spec", "sentence"),
    [
        ({"size": 3}, "this worker has size=3, but job 'job' has size=2"),
        ({"min_size": 2}, "this worker has min_size=2, but job 'job' has min_size=1"),
        ({"max_size": 4}, "this worker has max_size=4, but job 'job' has max_size=unlimited"),
        ({"shared_settings": {"v": "2"}}, "this worker has v=2, but job 'job' has v=1"),
        ({"shared_settings": {}}, "this worker has v=unset, but job 'job' has v=1"),
    ],
)
def test_a_conflicting_worker_is_refused(job, spec, sentence):
    job.start_job("ab", shared_settings={"v": "1"})
    job.arrive("c", **{"shared_settings": {"v": "1"}} | spec)
    assert (job.endings["c"].code, str(job.endings["c"])) == (Code.FAILED_PRECONDITION, sentence)
    assert (job.writes, list(job.states)) == (1, ["a", "b"])


def test_limits_do_not_depend_on_who_arrives_first(job):
    job.arrive("a", size=2)
    job.arrive("b", min_size=3)
    assert str(job.endings["b"]) == "min_size (3) is above size (2)"
    job.arrive("c", min_size=2, max_size=5)
    assert (job.stored.spec.min_size, job.stored.spec.max_size) == (2, 5)


def test_steady_reports_cost_no_write_and_no_view(job):
    job.start_job("abc")
    before = job.writes, job.sent
    for steps in range(100):
        job.report("abc", position=pb.Position(steps=steps))
        job.wait(1)
    assert (job.writes, job.sent) == before


def test_the_first_fault_spreads_without_the_store(job):
    job.start_job("abc")
    job.store_is_quick = False
    job.report("a", fault=REVOKED)
    job.report("b", sightings=saw(pb.Sighting.DEAD, "c"))
    assert [job.views[name].fault for name in "abc"] == [REVOKED] * 3


def test_a_quick_recovery_is_one_write(job):
    job.start_job("abc")
    job.report("a", sightings=saw(pb.Sighting.DEAD, "b"), intent=SHRINK, cast=vote(5))
    assert job.views["c"].fault == pb.Fault(
        kind=pb.Fault.PEER_LOST, culprit="b", detail="rank 1 on host-a died"
    )
    job.wait(0.02)
    job.report("c", intent=SHRINK, cast=vote(5))
    assert (job.group, job.reasons, job.writes) == ((2, "ac"), {"b": "DIED"}, 2)
    assert job.recoveries == [pytest.approx(0.02, abs=1e-4)]
    assert not job.views["a"].HasField("fault")


@pytest.mark.parametrize(
    ("a", "b", "verdict"),
    [
        ((vote(5, 1), vote(4)), (vote(5, 2), vote(4)), vote(5, 3)),
        ((vote(5, 1), vote(4, 8)), (vote(4, 2), vote(3)), vote(4, 8)),
        ((vote(5, 1), vote(5, 7)), (vote(5, 2), vote(4)), vote(5, 7)),
    ],
    ids=["all cast it", "one did not cast it", "one saw the flags of the dead"],
)
def test_the_verdict(job, a, b, verdict):
    job.start_job("abc")
    job.exit("c")
    for name, (cast, decided) in zip("ab", (a, b), strict=True):
        job.report(name, intent=SHRINK, cast=cast, decided=decided)
    assert job.stored.decided == verdict


def test_what_a_leaver_saw_pass_counts(job):
    job.start_job("abc")
    job.report("c", goodbye=LEFT, cast=vote(5, 4), decided=vote(5, 6))
    assert (job.endings, job.stored.decided) == ({"c": "OK"}, vote(5, 6))
    assert not job.views["a"].HasField("fault")
    job.report("ab", intent=SHRINK, cast=vote(5, 2), decided=vote(4))
    assert (job.group, job.stored.decided, job.recoveries) == ((2, "ab"), vote(5, 6), [])


def test_a_revoked_generation_can_vote_again_and_again(job):
    job.start_job("abc")
    job.exit("c")
    for number in (1, 2, 3):
        job.report("a", cast=vote(number, 1), decided=job.stored.decided)
        assert job.stored.decided.number == number - 1
        job.report("b", cast=vote(number, 2 * number), decided=job.stored.decided)
        assert job.views["a"].record.decided == vote(number, 1 | 2 * number)
    assert job.group == (1, "abc")


def test_a_report_of_an_older_generation_decides_nothing(job):
    job.start_job("ab")
    job.report("ab", intent=SHRINK, cast=vote(1))
    job.adopt("a")
    job.report("a", intent=SHRINK, cast=vote(2))
    job.report("b", cast=vote(2), fault=REVOKED)
    assert (job.group, job.stored.decided.number) == ((2, "ab"), 1)
    assert not job.views["a"].HasField("fault")


def test_exclusions_add_up_and_the_excluded_are_not_awaited(job):
    job.start_job("abcd")
    job.report("a", intent=SHRINK, exclude=["c"])
    assert not job.views["b"].HasField("fault")
    job.report("b", intent=SHRINK, exclude=["d"])
    assert (job.group, job.reasons) == ((2, "ab"), {"c": "EXCLUDED", "d": "EXCLUDED"})
    assert job.views["d"].record == job.stored


def test_what_happens_during_a_write_carries_into_its_generation(job):
    job.start_job("ab")
    for name in "cd":
        job.arrive(name, intent=GROW)
    job.store_is_quick = False
    job.report("ab", intent=GROW)
    job.report("a", sightings=saw(pb.Sighting.DEAD, "b"))
    job.report("c", goodbye=FINISHED)
    job.disconnect("d")
    job.store_is_quick = True
    job.land()
    assert (job.group, job.reasons) == ((2, "abcd"), {"b": "DIED", "c": "LEFT"})
    assert job.views["a"].fault.culprit == "b"
    job.adopt("a")
    job.report("a", intent=SHRINK)
    job.wait(2)
    assert job.group == (3, "a")


def test_a_goodbye_is_answered_once_stored(job):
    job.start_job("ab")
    job.store_is_quick = False
    job.report("ab", goodbye=FINISHED, decided=vote(9))
    assert job.endings == {}
    job.land()
    assert job.endings == {"a": "OK"}
    job.land()
    assert job.endings == {"a": "OK", "b": "OK"}
    assert (job.views["b"].record.outcome, job.stored.decided) == (pb.FINISHED, vote(9))


def test_joiners_are_announced_in_a_batch_and_come_last(job):
    job.start_job("ab")
    job.arrive("c", host="a-host", intent=GROW)
    job.arrive("d")
    job.wait(1.5)
    assert (job.stored.joiners, job.states["c"], job.states["d"]) == (0, "WAITING", "STARTING")
    job.report("d", intent=GROW)
    job.wait(0.11)
    assert (job.views["a"].record.joiners, job.writes) == (2, 2)
    job.report("ab", intent=GROW)
    assert (job.group, job.stored.joiners) == ((2, "abcd"), 0)


def test_a_slow_starter_delays_the_others_two_seconds_at_most(job):
    job.start_job("a")
    job.arrive("b")
    job.arrive("c", intent=GROW)
    job.wait(2.01)
    assert job.stored.joiners == 1
    job.disconnect("c")
    assert job.stored.joiners == 0


def test_joiners_follow_the_loop(job):
    job.start_job("ab")
    job.arrive("c")
    job.report("b", position=pb.Position(loop=3))
    assert job.views["c"].loop == 3


def test_a_spare_waits_and_steps_in(job):
    job.start_job("ab", max_size=2)
    job.arrive("c", intent=GROW)
    job.wait(5)
    assert job.stored.joiners == 0
    job.exit("a")
    job.report("b", intent=SHRINK)
    assert (job.group, job.stored.joiners) == ((2, "b"), 1)
    job.adopt("b")
    job.report("b", intent=GROW)
    assert job.group == (3, "bc")


def test_below_min_size_the_verdict_is_given_and_the_job_waits(job):
    job.start_job("abc", min_size=3, progress_timeout=10)
    job.report("a", sightings=saw(pb.Sighting.DEAD, "bc"), intent=GROW, cast=vote(4))
    job.wait(100)
    assert (job.stored.generation, job.stored.decided) == (1, vote(4))
    for name in "def":
        job.arrive(name, intent=GROW)
        job.wait(0.05)
    job.wait(0.1)
    assert job.group == (2, "adef")


@pytest.mark.parametrize(
    ("goodbyes", "outcome", "detail"),
    [
        ((FINISHED, FINISHED), pb.FINISHED, ""),
        ((LEFT, LEFT), pb.ENDED, "all left"),
        ((LEFT, pb.Departure.ABORTED), pb.ENDED, "all state lost: rank 1 on host-a aborted (x y)"),
    ],
)
def test_the_end_of_a_run_reaches_its_joiners(job, goodbyes, outcome, detail):
    job.start_job("ab")
    job.arrive("c")
    for name, goodbye in zip("ab", goodbyes, strict=True):
        job.report(name, goodbye=goodbye, goodbye_detail="x\ny")
    record = job.views["c"].record
    assert (record.outcome, record.outcome_detail) == (outcome, detail)
    assert job.exit("c").outcome == outcome


@pytest.mark.parametrize("whole", [False, True])
def test_a_joiner_carries_on_only_if_it_got_the_state(job, whole):
    job.start_job("a")
    job.arrive("b", intent=GROW)
    job.report("a", intent=GROW)
    job.adopt("b", holder=False)
    job.exit("a")
    job.report("b", holder=whole, intent=SHRINK)
    assert (job.stored.outcome, job.stored.generation) == ((pb.RUNNING, 3) if whole else (2, 2))


def test_a_name_is_used_again_and_latecomers_get_their_own_answer(job):
    first = job.start_job("a").stored.run_id
    job.report("a", goodbye=FINISHED)
    job.arrive("b", run_id=first)
    assert job.views["b"].record == job.stored
    job.arrive("c", size=2)
    assert job.stored.run_id == first
    assert job.exit("x") == pb.ExitReply()
    job.arrive("d")
    assert job.group == (1, "cd")
    job.restart()
    job.arrive("e", run_id=first)
    job.arrive("f", run_id="never")
    assert (job.views["e"].record.run_id, job.views["e"].record.outcome) == (first, pb.FINISHED)
    assert job.views["f"].record.outcome == pb.ENDED
    assert job.exit("e").outcome == pb.FINISHED
    assert list(job.states) == ["c", "d"]


def test_an_initial_member_that_missed_the_whole_run_does_not_start_another(job):
    job.arrive("a", size=1)
    job.disconnect("a")
    job.job.abort("")
    job.advance()
    job.connect("a")
    assert job.views["a"].record.outcome == pb.ENDED


def test_a_run_unknown_to_the_store_is_not_found_rather_than_ended(job):
    job.arrive("a", size=2)
    job.arrive("b", run_id="lost")
    assert job.endings["b"].code == Code.NOT_FOUND


def test_abort_reaches_gatherers(job):
    job.arrive("a", size=2)
    job.job.abort("enough")
    job.advance()
    assert (job.views["a"].record.outcome, job.exit("a").outcome_detail) == (pb.ENDED, "enough")
    with pytest.raises(Refusal, match="has already ended"):
        job.job.abort("")


def test_evict(job):
    job.start_job("ab")
    job.arrive("c")
    for name in "bc":
        job.job.evict(name, job.now)
    job.advance()
    assert (job.reasons, job.views["a"].fault.culprit) == ({"b": "EVICTED"}, "b")
    assert job.endings["c"].code == Code.FAILED_PRECONDITION
    assert [job.exit(name).reason for name in "bc"] == [pb.Departure.EVICTED] * 2
    with pytest.raises(Refusal, match="holds the last state"):
        job.job.evict("a", job.now)


def test_history_is_bounded_and_the_long_departed_stay_out(job):
    job.start_job("a")
    for index in range(200):
        job.arrive(name := f"w{index}", intent=GROW)
        job.report("a", intent=GROW)
        job.adopt(["a", name])
        job.report("a", intent=SHRINK, exclude=[name])
        job.adopt("a")
        job.disconnect([name])
    assert len(job.stored.departures) == records.OLD_DEPARTURES_MAX + 1
    job.connect(["w0"])
    job.report(["w0"], intent=GROW, fault=REVOKED)
    assert (job.views["w0"].record, list(job.states)) == (job.stored, ["a"])


def test_retention_counts_from_the_end_across_restarts(job):
    job.start_job("a").report("a", goodbye=FINISHED)
    job.wait(RETENTION_SECONDS - 10)
    job.restart()
    assert job.stored is not None
    job.wait(11)
    assert job.stored is None
    job.wait(60)
    assert job.job.expired


def test_each_membership_change_has_one_log_line(job):
    first = job.start_job("ab").stored
    job.arrive("c", host="host-c", intent=GROW)
    job.wait(1)
    assert records.describe_change(first, job.stored) is None
    job.report("a", intent=GROW, sightings=saw(pb.Sighting.DEAD, "b"))
    assert records.describe_change(first, job.stored) == (
        f"job 'job' run {first.run_id}: generation 2, size 2; "
        "rank 1 on host-a died; rank 1 on host-c joined"
    )


def test_the_last_holder_hands_over_to_a_member_that_asks_only_to_shrink(job):
    job.start_job("a").arrive("j", intent=GROW)
    job.wait(1)
    job.report("a", intent=GROW)
    job.adopt("a")
    job.adopt("j", holder=False)
    job.report("a", intent=GROW, parting=pb.Departure.LEFT)
    job.report("j", intent=SHRINK)
    assert job.group == (3, "aj") and job.stored.hand_over
