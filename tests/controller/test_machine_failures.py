"""Scripted scenarios: who is removed, when, and who must not be."""

import pytest
from scenario import GROW, HEARTBEAT_TIMEOUT, SHRINK, Scenario, ids, saw, vote

from elastic_comm.controller.machine.job import RETENTION_SECONDS
from elastic_comm.controller.machine.presence import OVERSTAY_SECONDS, Heartbeat
from elastic_comm.proto import control_pb2 as pb

CLOSED, SILENT = pb.Sighting.CLOSED, pb.Sighting.SILENT
BROKEN = pb.Fault(kind=pb.Fault.LINK_BROKEN)


@pytest.fixture
def job():
    return Scenario()


@pytest.mark.parametrize("timeout", [2, 10])
def test_pings_and_grace_add_up_to_the_jobs_timeout(job, timeout):
    job.start_job("ab", heartbeat_timeout=timeout)
    heartbeat = Heartbeat(HEARTBEAT_TIMEOUT)
    job.wait(heartbeat.ping_interval + heartbeat.ping_timeout)
    job.disconnect("b")
    job.wait(timeout - heartbeat.ping_interval - heartbeat.ping_timeout - 0.01)
    assert job.reasons == {}
    job.wait(0.02)
    assert (job.reasons, job.views["a"].fault.culprit) == ({"b": "SILENT"}, "b")


def test_a_reset_connection_can_come_back(job):
    job.start_job("ab")
    job.disconnect("b")
    job.wait(0.5)
    job.connect("b")
    job.wait(100)
    assert job.reasons == {}


def test_a_removed_member_that_returns_changes_nothing(job):
    job.start_job("abc")
    job.disconnect("c")
    job.wait(1)
    job.connect("c")
    job.report("c", intent=SHRINK, exclude=["a"], sightings=saw(pb.Sighting.DEAD, "b"))
    job.report("ab", intent=SHRINK)
    assert (job.group, job.views["c"].record) == ((2, "ab"), job.stored)
    assert job.exit("c").reason == pb.Departure.SILENT


@pytest.mark.parametrize("link_first", [True, False])
def test_a_closed_link_and_a_lost_stream_mean_death(job, link_first):
    job.start_job("ab")
    events = [lambda: job.disconnect("b"), lambda: job.report("a", sightings=saw(CLOSED, "b"))]
    events.pop(link_first)()
    assert not job.views["a"].HasField("fault")
    events.pop()()
    assert job.views["a"].fault.detail == "rank 1 on host-a died"


def test_a_link_that_closed_in_an_earlier_generation_is_forgotten(job):
    job.start_job("ab")
    job.report("a", sightings=saw(CLOSED, "b"))
    job.report("ab", intent=SHRINK)
    job.disconnect("b")
    job.report("a")
    job.wait(0.5)
    assert job.reasons == {}


def test_a_stalled_member_stays_until_it_keeps_the_others_waiting(job):
    job.start_job("abc", progress_timeout=60)
    job.wait(1000)
    job.report("ab")
    assert job.states == {"a": "ACTIVE", "b": "ACTIVE", "c": "STALLED"}
    job.report("a", intent=SHRINK)
    job.wait(59)
    job.report("b", intent=SHRINK)
    assert job.reasons == {}
    job.wait(2)
    assert (job.group, job.reasons) == ((2, "ab"), {"c": "STALLED"})


def test_each_vote_through_the_controller_gets_a_whole_progress_timeout(job):
    job.start_job("ab", progress_timeout=60)
    job.report("a", cast=vote(1), decided=vote(0))
    job.wait(59)
    job.report("b", cast=vote(1), decided=vote(0))
    job.report("a", cast=vote(2), decided=vote(1))
    job.wait(59)
    assert job.reasons == {}
    job.wait(2)
    assert (job.reasons, job.stored.decided) == ({"b": "STALLED"}, vote(2))


def restart(job):
    job.restart()
    job.wait(30)
    job.connect("ab")


def freeze(job):
    job.disconnect("c")
    job.now += 30
    job.job.controller_was_away(job.now)
    job.advance()


def thaw_and_lose_a_stream(job):
    job.job.controller_was_away(job.now)
    job.disconnect("c")


def lose_the_store(job):
    job.store_is_quick = False
    job.arrive("j", intent=GROW)
    job.wait(1)
    job.job.write_failed(job.now)
    job.disconnect("c")
    job.wait(30)
    job.store_is_quick = True
    job.land()


def lose_everybody(job):
    for name in "cba":
        job.disconnect(name)
        job.wait(0.12)
    job.wait(30)
    job.connect("ab")


SUSPENSIONS = [restart, freeze, thaw_and_lose_a_stream, lose_the_store, lose_everybody]


@pytest.mark.parametrize("suspend", SUSPENSIONS)
def test_after_a_suspension_silence_alone_removes_nobody(job, suspend):
    suspend(job.start_job("abc"))
    job.wait(10_000)
    assert (job.reasons, job.states["c"]) == ({}, "SILENT")
    job.report("a", fault=BROKEN)
    assert job.reasons == {"c": "SILENT"}


@pytest.mark.parametrize("suspend", SUSPENSIONS)
def test_after_a_suspension_the_missing_get_a_fresh_timeout(job, suspend):
    suspend(job.start_job("abc"))
    job.report("ab", intent=SHRINK)
    job.wait(HEARTBEAT_TIMEOUT + 0.2)
    assert job.reasons == {}
    job.wait(0.1)
    assert (job.group, job.reasons) == ((2, "ab"), {"c": "SILENT"})


def test_after_a_suspension_a_member_that_never_linked_is_missed_unless_it_is_connected(job):
    job.start_job("abc").restart()
    job.connect("ab")
    job.report("a", sightings=saw(SILENT, "b"))
    job.wait(100)
    assert (job.reasons, job.job.fault) == ({}, None)
    job.report("a", sightings=saw(SILENT, "bc"))
    assert job.reasons == {"c": "SILENT"}


def test_a_new_leader_outwaits_the_last_however_short_the_timeout(job):
    job.start_job("ab", heartbeat_timeout=0.1).restart()
    job.job.took_over()
    job.connect("a")
    job.report("a", intent=SHRINK)
    job.wait(OVERSTAY_SECONDS + 0.4)
    assert job.reasons == {}
    job.wait(0.2)
    assert job.reasons == {"b": "SILENT"}


def test_those_who_wait_for_a_deserted_run_take_turns_to_probe_it(job):
    job.start_job("ab").disconnect("ab")
    job.arrive("c", size=2)
    job.arrive("d", size=2)
    job.views.clear()
    sent = job.sent
    job.wait(4.5)
    assert job.sent == sent + 4
    assert [ids(job.views[name].others) for name in "cd"] == ["ab", "ab"]


def test_after_a_restart_a_closed_link_leaves_time_to_reconnect(job):
    job.start_job("abc").restart()
    job.connect("a")
    job.report("a", sightings=saw(CLOSED, "bc"), fault=BROKEN)
    job.wait(0.3)
    job.connect("b")
    job.wait(0.3)
    assert job.reasons == {"c": "DIED"}


def test_a_restart_keeps_a_stored_loss_revoked(job):
    job.start_job("ab").exit("b")
    job.restart()
    job.connect("a")
    assert job.views["a"].fault.detail == "rank 1 on host-a died (was killed by SIGKILL)"
    assert job.exit("b").reason == pb.Departure.DIED


def test_the_only_holder_is_not_given_up_for_silence(job):
    job.start_job("a", progress_timeout=10)
    job.arrive("b", intent=GROW)
    job.report("a", intent=GROW)
    job.adopt("b", holder=False)
    job.disconnect("a")
    job.report("b", intent=SHRINK)
    job.wait(1000)
    assert (job.stored.outcome, job.reasons) == (pb.RUNNING, {})


def test_a_deserted_run_is_kept_until_the_retention_ends(job):
    job.start_job("ab").disconnect("ab")
    job.wait(RETENTION_SECONDS - 1)
    assert (job.stored.outcome, job.reasons) == (pb.RUNNING, {})
    job.wait(2)
    assert job.stored is None


def test_a_newcomer_that_finds_everybody_dead_starts_a_new_run(job):
    job.start_job("ab").arrive("j")
    job.disconnect("ab")
    job.arrive("c", size=1)
    assert not job.views["c"].HasField("local_rank")
    assert ids(job.views["c"].others) == ids(job.views["j"].others) == "ab"
    job.report("c", sightings=saw(CLOSED, "ab"))
    assert job.group == (1, "c")
    assert job.views["c"].HasField("local_rank")
    assert job.views["j"].record.outcome == pb.ENDED
    assert job.stored.past_runs[0].detail.startswith("all state lost")


def test_a_newcomer_becomes_a_joiner_when_a_member_returns(job):
    job.start_job("ab").disconnect("ab")
    job.arrive("c", size=2, intent=GROW)
    job.arrive("d", size=3)
    assert job.endings == {}
    job.connect("a")
    assert (job.views["c"].local_rank, ids(job.views["c"].others)) == (2, "")
    assert "size=3" in str(job.endings["d"])
    job.report("c", sightings=saw(CLOSED, "b"))
    job.wait(1)
    assert (job.reasons, job.stored.joiners) == ({}, 1)


def fail_generation(job, links, seconds, cast=0, holders=None):
    members = ids(job.stored.members)
    for name in members:
        job.adopt(name, holder=name in (holders or members))
    for name, peers in links.items():
        job.report(name, fault=BROKEN, sightings=saw(SILENT, peers))
    job.wait(seconds)
    job.report(members, intent=SHRINK, cast=vote(cast))


@pytest.mark.parametrize(
    ("links", "holders", "removed"),
    [
        ({"a": "b"}, "abcd", "b"),
        ({"b": "a", "c": "a"}, "abcd", "a"),
        ({"a": "b"}, "bcd", "a"),
        ({"a": "bcd"}, "a", "bcd"),
    ],
    ids=["the higher rank", "the most broken links", "a non-holder", "never the last holder"],
)
def test_one_end_of_a_lasting_broken_link_goes(job, links, holders, removed):
    job.start_job("abcd")
    for _ in range(3):
        assert job.reasons == {}
        fail_generation(job, links, 1.5, holders=holders)
    assert job.reasons == dict.fromkeys(removed, "UNREACHABLE")
    assert job.stored.generation == 4


@pytest.mark.parametrize(
    ("seconds", "progress", "every"),
    [(1.5, 1, 1), (0.1, 0, 1), (25, 0, 1), (1.5, 0, 2)],
    ids=["votes pass", "too brief", "too far apart", "not in a row"],
)
def test_a_link_that_only_flickers_costs_no_member(job, seconds, progress, every):
    job.start_job("ab")
    for index in range(8):
        fail_generation(job, {} if index % every else {"a": "b"}, seconds, cast=progress * index)
    assert job.group == (9, "ab")
