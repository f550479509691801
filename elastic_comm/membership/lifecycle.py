"""What a worker knows of its membership, as a pure state machine.

Views from the controller and local events go in; actions and the next report come out. It owns no
socket, thread or clock.

The commit rule lives here. A vote is *cast* before it is sent and *decided* once everybody's has
been seen. A fault or an intent freezes both, because from then on the controller gives the verdict
from this worker's report: the vote passes if every survivor cast it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from elastic_comm.proto import control_pb2 as pb

_ON_PURPOSE = (
    pb.Departure.EXCLUDED,
    pb.Departure.EVICTED,
    pb.Departure.UNREACHABLE,
    pb.Departure.REPLACED,
)


class Position(NamedTuple):
    loop: int = 0
    steps: int = 0


class Vote(NamedTuple):
    number: int = 0
    flags: int = 0
    position: Position = Position()


class End(Enum):
    """Why a worker can go no further."""

    REMOVED = auto()  # It may come back as a new member.
    EXPELLED = auto()
    FINISHED = auto()
    JOB_ENDED = auto()
    REFUSED = auto()
    TIMED_OUT = auto()  # Before it was part of a running job.
    CLOSED = auto()
    LEFT = auto()
    ABORTED = auto()


class ExitReason(NamedTuple):
    end: End
    detail: str


class Failure(NamedTuple):
    """An error of this worker's own code, in work that the survivors would do again."""

    position: Position
    detail: str
    is_a_newcomers: bool = False  # Older members have yet to try, so it says nothing of the work.


@dataclass(frozen=True)
class Adopt:
    """Switch the data path to the record's generation."""

    record: pb.Record


@dataclass(frozen=True)
class Revoke:
    fault: pb.Fault


@dataclass(frozen=True)
class Probe:
    """Find out whether these members' processes still exist."""

    members: tuple[pb.Member, ...]


Action = Adopt | Revoke | Probe


class Lifecycle:
    """Anybody may read its fields. Only its methods change them, under the owner's lock."""

    def __init__(
        self, job: str, run_id: str, member: pb.Member, spec: pb.JobSpec, *, restarted: bool = False
    ) -> None:
        self.job, self.run_id, self.member, self.spec = job, run_id, member, spec
        self.view = pb.View()
        self.welcomed = False  # It is a member or a joiner of a running job.
        self.exit_reason: ExitReason | None = None
        self.generation = 0
        self.holder = self.in_steps = False
        self.on_probation = False  # It has joined, and its state has yet to prove right.
        self.restarted = restarted  # Its launcher has started all workers again.
        self.failure: Failure | None = None
        self.defect = ""  # What is wrong with its hardware.
        # What it ends with, once the controller lets it go.
        self.pending_exit: ExitReason | None = None
        self.left_a_holder = False  # The run has gone on without it, after it asked to exit.
        self.position = Position()
        self.loop_ended_in = 0  # The generation whose ranks the user had when the last loop ended.
        self.why_incomplete = ""  # Why this worker cannot vouch that training is complete.
        self.decided = self.cast = Vote()
        # The generation in which a fault asks for the next one at once, with no call to wait for.
        self.recovers_by_itself = 0
        self._goodbye = pb.Departure.REASON_UNSPECIFIED
        self._forget_generation()

    def _forget_generation(self) -> None:
        self.fault: pb.Fault | None = None
        self.intent = pb.Report.NONE
        self._exclude: tuple[str, ...] = ()
        self._sightings: dict[str, pb.Sighting.Kind] = {}
        self._votes_through_controller = False
        self.outlasts_mismatch = False  # A mismatch would be a newcomer's fault, and that goes.

    @property
    def frozen(self) -> bool:
        return (
            self.fault is not None or self.intent != pb.Report.NONE or self.exit_reason is not None
        )

    def on_view(self, view: pb.View) -> list[Action]:
        record = view.record
        if self.exit_reason is not None or (
            self.generation and record.generation < self.generation and record.outcome == pb.RUNNING
        ):
            return []
        self.view = view
        if record.outcome != pb.RUNNING:
            return self._on_outcome(record)
        actions: list[Action] = []
        if view.HasField("local_rank"):
            self.member.local_rank = view.local_rank
            if record.generation:
                self.run_id, self.welcomed = record.run_id, True
        departure = next((d for d in record.departures if d.member.id == self.member.id), None)
        if departure is None and any(m.id == self.member.id for m in record.members):
            actions += self._on_own_record(record)
            if view.HasField("fault") and self.fault is None:
                self.on_fault(view.fault)
                actions.append(Revoke(view.fault))
        elif self.pending_exit is not None:
            self.left_a_holder = True
            self.end(*self.pending_exit)
        elif departure is not None or self.generation:
            on_purpose = departure is not None and departure.reason in _ON_PURPOSE
            detail = departure.detail if departure else "the job went on without it"
            self.end(End.EXPELLED if on_purpose else End.REMOVED, detail)
        elif record.generation and view.others:
            actions.append(Probe(tuple(view.others)))
        return actions

    def _on_outcome(self, record: pb.Record) -> list[Action]:
        if self.pending_exit is not None:
            self.left_a_holder = record.outcome != pb.ENDED
            self.end(*self.pending_exit)
        elif record.outcome in (pb.FINISHED, pb.FINISHING):
            self.end(End.FINISHED, "the job has finished without this worker")
        else:
            self.end(End.JOB_ENDED, record.outcome_detail)
        return []

    def _on_own_record(self, record: pb.Record) -> list[Action]:
        self.run_id, self.welcomed = record.run_id, True
        if record.decided.number > self.decided.number:
            vote, place = record.decided, record.decided.position
            self.decided = Vote(vote.number, vote.flags, Position(place.loop, place.steps))
            if self.decided.number >= self.cast.number:
                self.cast, self._votes_through_controller = self.decided, False
        if record.generation == self.generation:
            return []
        self.holder = self.holder or record.generation == 1
        self.on_probation |= not (self.generation or self.holder)
        self.generation = record.generation
        self.cast = self.decided  # A vote that had not passed by now never will.
        self._forget_generation()
        if record.hand_over:
            self.pending_exit = None
        elif self.pending_exit is not None:
            self.ask(pb.Report.GROW)
        return [Adopt(record)]

    def on_fault(self, fault: pb.Fault) -> None:
        if self.fault is None:
            self.fault = fault
            # A mismatch would only happen again; its ranks stay put and compare their calls.
            # One that is being filled may yet get the last state, and asks once it knows.
            by_itself = self.recovers_by_itself == self.generation and self.holder
            if by_itself and (fault.kind != pb.Fault.MISMATCH or self.outlasts_mismatch):
                self.ask(pb.Report.SHRINK)

    def recover_by_itself(self, generation: int) -> bool:
        """Returns whether a fault has come already, so that it has now asked for the next one."""
        self.recovers_by_itself = generation
        if has_fault := self.fault is not None and self.generation == generation:
            self.ask(pb.Report.SHRINK)
        return has_fault

    def stop_recovering(self) -> None:
        self.recovers_by_itself = 0

    def set_outlasts_mismatch(self, generation: int, outlasts: bool) -> None:
        if self.generation == generation:
            self.outlasts_mismatch = outlasts

    def on_sighting(self, member_id: str, kind: pb.Sighting.Kind) -> None:
        known = self._sightings.get(member_id)
        says_less = (known, kind) == (pb.Sighting.STOPPED, pb.Sighting.SILENT)
        if known != pb.Sighting.DEAD and not says_less:
            self._sightings[member_id] = kind

    @property
    def unanswered(self) -> set[str]:
        """The members of its generation to which no link could be made."""
        kinds = (pb.Sighting.SILENT, pb.Sighting.LISTENS)
        return {member for member, kind in self._sightings.items() if kind in kinds}

    def ask(self, intent: pb.Report.Intent, exclude: Iterable[str] = ()) -> None:
        """Asks for the next generation. A wish to grow outlasts a fault."""
        self.intent = max(self.intent, intent)
        self._exclude = (*self._exclude, *exclude)

    def withdraw(self) -> None:
        """Takes an intent back. Safe only while no vote of anybody's is open."""
        self.intent, self._exclude = pb.Report.NONE, ()

    def cast_on_links(self, flags: int, position: Position) -> Vote | None:
        """None if it is too late to vote in this generation."""
        if self.frozen:
            return None
        self.cast = Vote(self.decided.number + 1, flags, position)
        return self.cast

    def seen_by_all(self, vote: Vote, flags: int) -> None:
        # Once reported, the controller's verdict counts: it may lack a dead member's flags.
        if not self.frozen and self.cast is vote:
            self.decided = Vote(vote.number, flags, vote.position)  # Faster than `_replace`.

    def cast_through_controller(self, flags: int) -> Vote:
        self.cast = Vote(self.decided.number + 1, flags, self.position)
        self._votes_through_controller = True
        return self.cast

    def retract(self) -> None:
        """For a vote through the controller that another survivor will never cast."""
        self.cast, self._votes_through_controller = self.decided, False

    def set_member(self, member: pb.Member) -> None:
        """Before the first report, once it is known how this worker can be reached."""
        self.member.CopyFrom(member)

    def set_holder(self, holder: bool) -> None:
        self.holder = holder

    def end_probation(self) -> None:
        self.on_probation = False

    def end_restart(self) -> None:
        self.restarted = False

    def enter_loop(self) -> None:
        self.in_steps = True

    def leave_loop(self) -> None:
        self.in_steps = False

    def set_position(self, position: Position) -> None:
        self.position = position

    def note_loop_end(self, generation: int) -> None:
        self.loop_ended_in = generation

    def note_failure(self, detail: str, *, is_a_newcomers: bool = False) -> None:
        self.failure = Failure(self.position, detail, is_a_newcomers)

    def note_defect(self, defect: str) -> None:
        self.defect = self.defect or defect

    def mark_incomplete(self, reason: str) -> bool:
        """The first reason counts. Returns whether this is the first."""
        if is_first := not self.why_incomplete:
            self.why_incomplete = reason
        return is_first

    def request_exit(self, end: End, detail: str) -> None:
        self.pending_exit = ExitReason(end, detail)
        self.ask(pb.Report.GROW)

    def end(self, end: End, detail: str) -> None:
        if self.exit_reason is None:
            self.exit_reason, self.pending_exit = ExitReason(end, detail), None
            self._goodbye = self._goodbye_for(end)
        elif self.exit_reason.end is End.REMOVED and end in (End.CLOSED, End.LEFT, End.ABORTED):
            self.exit_reason = ExitReason(end, detail)

    def forbid_rejoining(self) -> None:
        """Makes a removal final."""
        if self.exit_reason is not None and self.exit_reason.end is End.REMOVED:
            self.exit_reason = self.exit_reason._replace(end=End.EXPELLED)

    def end_in_forked_child(self) -> None:
        """Unlike `end`, it owes the controller no goodbye."""
        detail = "a forked child cannot use its parent's communicator"
        self.exit_reason = ExitReason(End.CLOSED, detail)

    def _goodbye_for(self, end: End) -> "pb.Departure.Reason":
        if end in (End.ABORTED, End.REFUSED):
            return pb.Departure.ABORTED
        # Whoever has no state has finished nothing.
        if end is End.CLOSED and self.holder and not self.why_incomplete:
            return pb.Departure.FINISHED
        polite = end in (End.CLOSED, End.LEFT)
        return pb.Departure.LEFT if polite else pb.Departure.REASON_UNSPECIFIED

    @property
    def has_failed(self) -> bool:
        """Whether the last thing that it did was to fail in a step."""
        return self.failure is not None and self.failure.position == self.position

    @property
    def owes_goodbye(self) -> bool:
        return self._goodbye != pb.Departure.REASON_UNSPECIFIED

    @property
    def has_finished(self) -> bool:
        return self._goodbye == pb.Departure.FINISHED

    def rejoin(self, member_id: str) -> None:
        self.member.id = member_id
        self.exit_reason, self.holder = None, False
        self.generation = self.recovers_by_itself = 0
        self.decided = self.cast = Vote()
        self._forget_generation()

    def report(self) -> pb.Report:
        report = pb.Report(
            job=self.job,
            run_id=self.run_id,
            member=self.member,
            spec=self.spec,
            generation=self.generation,
            fault=self.fault,
            intent=self.intent,
            exclude=self._exclude,
            sightings=[pb.Sighting(member=m, kind=kind) for m, kind in self._sightings.items()],
            holder=self.holder,
            in_steps=self.in_steps,
            position=_position(self.position),
            goodbye=self._goodbye,
            parting=self._goodbye_for(self.pending_exit.end) if self.pending_exit else None,
            restarted=self.restarted and not self.generation,
            defect=self.defect,
        )
        if (
            exit_reason := self.exit_reason if self.owes_goodbye else self.pending_exit
        ) is not None:
            cut_short = exit_reason.end is End.CLOSED and bool(self.why_incomplete)
            report.goodbye_detail = self.why_incomplete if cut_short else exit_reason.detail
            if self.holder and (self.loop_ended_in or self.in_steps):
                report.progress.position.CopyFrom(report.position)
                report.progress.ended_in, report.progress.cut_short = self.loop_ended_in, cut_short
                is_a_newcomers = self.failure is not None and self.failure.is_a_newcomers
                report.progress.step_failed = self.has_failed and not is_a_newcomers
        if self.generation and (self.frozen or self._votes_through_controller):
            for field, vote in ((report.cast, self.cast), (report.decided, self.decided)):
                field.CopyFrom(
                    pb.Vote(number=vote.number, flags=vote.flags, position=_position(vote.position))
                )
        return report


def _position(position: Position) -> pb.Position:
    return pb.Position(loop=position.loop, steps=position.steps)
