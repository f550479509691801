"""Scripted scenarios: a store that has lost writes, and holders that have vanished."""

import zlib

import pytest
from scenario import GROW, HEARTBEAT_TIMEOUT, JOB, SHRINK, Scenario, ids, saw, vote

from elastic_comm.controller.machine import restoration
from elastic_comm.controller.machine.actions import Code
from elastic_comm.controller.machine.outcomes import STATE_LOST
from elastic_comm.controller.machine.presence import missing_member_timeout
from elastic_comm.controller.machine.restoration import RETURN_SECONDS, UPLOAD_SECONDS
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto.holdings import holding_of

MISSING_SECONDS = missing_member_timeout(HEARTBEAT_TIMEOUT)
CLOSED, SILENT, LISTENS = pb.Sighting.CLOSED, pb.Sighting.SILENT, pb.Sighting.LISTENS


@pytest.fixture
def job():
    return Scenario()


def go_on_without(job, lost, others):
    """The lost hear nothing of it, and see their links close."""
    job.disconnect(lost)
    job.wait(HEARTBEAT_TIMEOUT)
    job.report(others, intent=SHRINK)
    job.adopt(others)
    for name in lost:
        job.prepare(name, intent=SHRINK, sightings=saw(CLOSED, others))


def test_one_of_many_members_brings_the_whole_record_back(job):
    names = "abcdefgh"
    before = job.start_job(names).stored
    job.go_back()
    job.reconnect(names)
    assert job.uploads <= 2 and set(job.states.values()) == {"ACTIVE"}
    job.stored.ClearField("restored_at")
    assert job.stored == before


def test_another_member_is_asked_if_the_first_brings_nothing(job):
    job.start_job("ab").go_back()
    job.connect("ab")
    assert [job.endings[name].code for name in "ab"] == [Code.NOT_FOUND, Code.UNAVAILABLE]
    job.wait(UPLOAD_SECONDS)
    job.reconnect("b")
    assert job.group == (1, "ab")


def test_a_fault_and_a_vote_during_the_outage_are_settled_afterwards(job):
    job.start_job("abc").go_back()
    job.exit("c")
    job.prepare("a", intent=SHRINK, cast=vote(5, 1), decided=vote(5, 3))
    job.prepare("b", intent=SHRINK, cast=vote(5, 2), decided=vote(4))
    job.reconnect("ab")
    assert (job.group, job.reasons, job.stored.decided) == ((2, "ab"), {"c": "DIED"}, vote(5, 3))


@pytest.mark.parametrize("has_backup", [False, True])
def test_a_removed_member_that_comes_first_gives_way(job, has_backup):
    backup = job.start_job("abc").stored
    go_on_without(job, "a", "bc")
    job.go_back(backup if has_backup else None)
    job.reconnect("a")
    job.wait(0.9 * (RETURN_SECONDS if has_backup else MISSING_SECONDS))
    job.reconnect("bc")
    job.reconnect("a")
    job.wait(2 * MISSING_SECONDS)
    assert (job.group, job.reasons) == ((2, "bc"), {"a": "SILENT"})
    assert job.views["a"].record == job.stored


def test_of_two_halves_only_one_goes_on(job):
    job.start_job("abcd")
    go_on_without(job, "ab", "cd")
    job.go_back()
    job.reconnect("ab")
    job.wait(MISSING_SECONDS + 1)
    job.adopt("ab")
    assert job.group == (2, "ab")
    job.reconnect("cd")
    assert job.group == (2, "ab") and ids(job.views["c"].record.members) == "ab"


def test_a_generation_that_was_given_up_loses_again_after_a_second_loss(job):
    job.start_job("ab")
    go_on_without(job, "a", "b")
    for _ in range(3):
        job.report("b", intent=SHRINK)
        job.adopt("b")
    job.go_back()
    job.reconnect("a")
    job.wait(MISSING_SECONDS + 1)
    job.adopt("a")
    job.go_back()
    job.reconnect("b")
    assert job.group == (5, "b")
    job.reconnect("a")
    assert job.group == (2, "a")


def test_a_joiner_that_was_admitted_twice_does_not_count_in_the_wrong_generation(job):
    backup = job.start_job("a").stored
    job.arrive("j", intent=GROW)
    job.wait(1)
    lost = pb.Record(run_id=backup.run_id, generation=2, term=backup.term, members=[pb.Member()])
    job.go_back(backup)
    job.reconnect("aj")
    job.report("a", intent=GROW)
    job.wait(3)
    assert job.group == (2, "aj")
    job._mirrors["j"].complete(pb.View(record=lost))
    job.reports["j"].MergeFrom(pb.Report(generation=2, run_id=backup.run_id, holder=True))
    job.connect("j")
    assert job.reasons == {"j": "SILENT"}


def test_a_goodbye_that_the_store_has_lost_still_counts(job):
    backup = job.start_job("abc").stored
    job.report("a", goodbye=pb.Departure.FINISHED)
    job.go_back(backup)
    job.reconnect("bc")
    job.report("bc", goodbye=pb.Departure.FINISHED)
    assert job.stored.outcome == pb.FINISHED


def test_departures_of_both_copies_are_kept(job):
    backup = job.start_job("abcd").stored
    job.disconnect("b")
    job.report("a", goodbye=pb.Departure.LEFT)
    job.go_back(backup)
    job.wait(RETURN_SECONDS)
    job.reconnect("b")
    job.exit("d")
    job.reconnect("c")
    job.reconnect("b")
    assert job.reasons == {"a": "LEFT", "d": "DIED"}
    assert job.views["b"].record == job.views["c"].record == job.stored


def test_initial_members_that_come_first_become_joiners(job):
    run_id = job.start_job("ab").stored.run_id
    job.go_back()
    for name in "xy":
        job.arrive(name, size=2)
    job.wait(0.9 * RETURN_SECONDS)
    assert job.stored is None
    job.reconnect("abxy")
    assert (job.stored.run_id, job.states["x"]) == (run_id, "STARTING")


def test_a_run_that_was_started_in_its_place_stays(job):
    job.start_job("a").go_back()
    job.wait(RETURN_SECONDS)
    run_id = job.start_job("x").stored.run_id
    job.connect("a")
    assert (job.stored.run_id, job.views["a"].record.outcome) == (run_id, pb.ENDED)


@pytest.mark.parametrize("order", ["axa", "xa"])
def test_an_aborted_run_loses_against_the_next_whoever_comes_first(job, order):
    job.start_job("a").disconnect("a")
    job.job.abort("enough")
    job.advance()
    run_id = job.start_job("x").stored.run_id
    job.go_back()
    for name in order:
        job.reconnect(name)
    assert (job.stored.run_id, job.views["a"].record.outcome_detail) == (run_id, "enough")


def test_a_stored_outcome_stands_against_a_later_generation(job):
    backup = job.start_job("ab").stored
    go_on_without(job, "a", "b")
    job.go_back(backup)
    job.job.abort("enough")
    job.advance()
    job.reconnect("b")
    assert job.views["b"].record.outcome_detail == job.stored.outcome_detail == "enough"


def test_a_replacement_waits_for_the_members(job):
    run_id = job.start_job("a").stored.run_id
    job.go_back()
    job.arrive("r", run_id=run_id, intent=GROW)
    assert job.endings["r"].code == Code.UNAVAILABLE
    job.wait(0.9 * MISSING_SECONDS)
    job.reconnect("ar")
    job.wait(MISSING_SECONDS)
    assert (job.stored.outcome, job.stored.joiners) == (pb.RUNNING, 1)


def test_a_run_that_only_a_replacement_names_is_lost(job):
    run_id = job.start_job("a").stored.run_id
    job.go_back()
    job.arrive("r", run_id=run_id)
    job.wait(MISSING_SECONDS)
    job.reconnect("ra")
    assert all(job.views[each].record.outcome_detail.startswith(STATE_LOST) for each in "ra")


def spoil(**fields):
    def spoilt(record):
        for field in fields:
            record.ClearField(field)
        record.MergeFrom(pb.Record(**fields))
        return zlib.compress(record.SerializeToString())

    return spoilt


GONE = {"member": pb.Member(id="a"), "generation": 1, "reason": pb.Departure.DIED}


@pytest.mark.parametrize(
    ("pack", "why"),
    [
        (lambda _: b"no zlib", "header"),
        (lambda record: zlib.compress(record.SerializeToString())[:-9], "cut short"),
        (lambda _: zlib.compress(bytes(5000)), "above 4096 bytes"),
        (spoil(job="another"), "damaged"),
        (spoil(format_version=9), "format 9"),
        (spoil(outcome=pb.FINISHED), "running job"),
        (spoil(term=(1 << 64) - 1), "out of range"),
        (spoil(members=[pb.Member(id="a")] * 2), "do not fit"),
        (spoil(members=[pb.Member(id="a", host="x\nERROR")]), "printable"),
        (spoil(departures=[pb.Departure(**GONE | {"member": pb.Member(id="z")})]), "do not fit"),
        (spoil(departures=[pb.Departure(**GONE, detail="\x1b[2J")]), "printable"),
        (spoil(spec=pb.JobSpec(heartbeat_timeout=float("nan"))), "heartbeat_timeout"),
    ],
)
def test_a_bad_record_is_refused_and_a_good_one_is_still_taken(job, monkeypatch, pack, why):
    monkeypatch.setattr(restoration, "RECORD_BYTES_MAX", 4096)
    record = pb.Record.FromString(job.start_job("ab").stored.SerializeToString())
    job.go_back()
    report = pb.Report(job=JOB, run_id=record.run_id, member=pb.Member(id="a"), generation=1)
    report.packed_record = pack(record)
    report.holds.CopyFrom(holding_of(record))
    job.job.attach(-1, report, job.now)
    [close] = job.job.advance(job.now)
    assert close.refusal.code == Code.NOT_FOUND and why in str(close.refusal)
    job.reconnect("ab")
    assert job.group == (1, "ab")


def test_holders_that_vanish_end_the_run_and_those_who_wait_found_the_next(job):
    run_id = job.start_job("ab").stored.run_id
    job.disconnect("ab")
    job.arrive("x", size=1)
    job.report("x", sightings=saw(SILENT, "ab"))
    job.wait(MISSING_SECONDS - 0.1)
    assert job.stored.run_id == run_id
    job.wait(0.2)
    assert job.group == (1, "x") and job.stored.past_runs[0].detail.startswith(STATE_LOST)
    job.reconnect("a")
    assert job.views["a"].record.outcome == pb.ENDED


@pytest.mark.parametrize("seen", [[], saw(SILENT, "a"), [*saw(SILENT, "a"), *saw(LISTENS, "b")]])
def test_holders_that_may_only_be_cut_from_the_controller_stay(job, seen):
    job.start_job("ab").disconnect("ab")
    job.wait(2 * MISSING_SECONDS)
    job.arrive("x", size=1)
    job.report("x", sightings=seen)
    job.wait(2 * MISSING_SECONDS)
    assert (job.group, job.reasons) == ((1, "ab"), {})


def test_a_member_that_closed_during_an_outage_has_finished_by_its_launchers_word(job):
    job.supervised = True
    job.start_job("ab").restart()
    for name in "ab":
        job.exit(name, "exited with status 0", failed=False, finished=True)
    assert job.stored.outcome == pb.FINISHED
