"""The worker's state machine alone: what it may still decide, and what it reports."""

import pytest

from elastic_comm.membership.lifecycle import Adopt, End, Lifecycle, Position, Revoke
from elastic_comm.proto import control_pb2 as pb

FAULT = pb.Fault(kind=pb.Fault.PEER_LOST, culprit="b")
STEP = Position(0, 1)


def view(generation, members="ab", fault=None, **fields):
    people = [pb.Member(id=name) for name in members]
    record = pb.Record(run_id="run", generation=generation, members=people, **fields)
    return pb.View(record=record, local_rank=0, fault=fault)


@pytest.fixture
def member():
    lifecycle = Lifecycle("job", "", pb.Member(id="a"), pb.JobSpec(size=2))
    assert lifecycle.on_view(view(1)) == [Adopt(view(1).record)]
    return lifecycle


def test_a_vote_is_not_reported_while_it_can_still_change(member):
    member.seen_by_all(member.cast_on_links(1, STEP), 3)
    assert not member.report().HasField("cast")
    member.on_fault(FAULT)
    assert (member.report().cast.flags, member.report().decided.flags) == (1, 3)


def test_no_vote_is_cast_after_a_fault_or_an_intent(member):
    member.ask(pb.Report.GROW)
    assert member.cast_on_links(0, STEP) is None
    member.withdraw()
    member.on_fault(FAULT)
    assert member.cast_on_links(0, STEP) is None


@pytest.mark.parametrize("passed", [False, True])
def test_once_reported_only_the_verdict_counts(member, passed):
    vote = member.cast_on_links(0, STEP)
    assert member.on_view(view(1, fault=FAULT)) == [Revoke(FAULT)]
    member.seen_by_all(vote, 4)
    assert member.decided.number == 0
    member.on_view(view(2, "a", decided=pb.Vote(number=int(passed))))
    assert (member.decided.number, member.decided.flags) == (passed, 0)
    assert member.cast_on_links(0, STEP).number == 1 + passed


def test_a_late_view_changes_nothing(member):
    member.on_view(view(3, "a"))
    assert member.on_view(view(2, "b", fault=FAULT)) == []
    assert (member.generation, member.fault, member.exit_reason) == (3, None, None)


@pytest.mark.parametrize(
    ("reason", "end"),
    [(pb.Departure.SILENT, End.REMOVED), (None, End.REMOVED), (pb.Departure.EVICTED, End.EXPELLED)],
)
def test_only_a_removal_on_purpose_is_final(member, reason, end):
    departures = [pb.Departure(member=pb.Member(id="a"), reason=reason)] if reason else []
    member.on_view(view(2, "b", departures=departures))
    assert member.exit_reason.end is end


def test_a_member_that_rejoins_holds_nothing(member):
    member.on_view(view(2, "b"))
    member.rejoin("a.1")
    member.on_view(view(3, ["b", "a.1"], decided=pb.Vote(number=7)))
    assert (member.holder, member.decided.number) == (False, 7)
    member.end(End.CLOSED, "closed")
    assert member.report().goodbye == pb.Departure.LEFT
