"""Whether a run that is over has finished: by its departures, and then by its members' exits.

Scripts do part of their work after the last loop, such as saving the model on rank 0, and no other
member takes that over. So a run has finished only if each member of its last group ended well.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterable

from elastic_comm.controller.machine import records
from elastic_comm.controller.machine.actions import Moment
from elastic_comm.proto import control_pb2 as pb

# Launchers go by how a run's detail begins.
STATE_LOST, TOO_LATE = "all state lost", "training finished, but then"
LAUNCHER_TIMEOUT_SECONDS = 45.0  # Three times the longest pause between a launcher's questions.


def natural_end(record: pb.Record) -> tuple["pb.Outcome", str]:
    """The outcome of a run that has no holder left, as far as its departures tell."""
    departures = records.current_departures(record)
    if finishers := [each for each in departures if each.reason == pb.Departure.FINISHED]:
        failure = _failure_after_training(record, finishers)
        return (pb.ENDED, _too_late(failure.detail)) if failure else (pb.FINISHED, "")
    if departures and all(each.reason == pb.Departure.LEFT for each in departures):
        cut_short = [each.detail for each in departures if each.progress.cut_short]
        return pb.ENDED, ": ".join(["all left", *cut_short[:1]])
    losses = [each.detail for each in departures if each.reason not in records.POLITE]
    return pb.ENDED, ": ".join([STATE_LOST, *losses[-1:]])


def _last_group(record: pb.Record) -> int:
    """The generation whose ranks the scripts ended with.

    Inside a loop the next one forms by itself, even if no step is left to do in it.
    """
    departures = records.current_departures(record)
    ends = (each.progress.ended_in for each in departures if each.reason == pb.Departure.FINISHED)
    return min(filter(None, ends), default=record.generation)


def _failure_after_training(
    record: pb.Record, finishers: list[pb.Departure]
) -> pb.Departure | None:
    last_group = _last_group(record)
    end = next((each.progress.position for each in finishers if each.HasField("progress")), None)
    harmless = {pb.Departure.FINISHED, pb.Departure.EXCLUDED}
    if end is None:
        harmless.add(pb.Departure.LEFT)  # Without a loop, nothing says that it left work undone.
    for each in record.departures:
        at_the_end = each.HasField("progress") and each.progress.position == end
        if (each.generation >= last_group and each.reason not in harmless) or (
            each.reason == pb.Departure.ABORTED and at_the_end
        ):
            return each
    return None


def _too_late(clause: str) -> str:
    return f"{TOO_LATE} {clause}"


class Exits:
    """How the processes of one run's members ended.

    Only the outcome is stored. Launchers stay until there is one, and repeat what is awaited.
    """

    def __init__(self) -> None:
        self._run_id, self._generation = "", 0
        self._processes: set[str] = set()  # Of the members that the record lists.
        self._failures: dict[str, str] = {}  # By process, and in the words of its report.
        self._exited: set[str] = set()
        self._finishers: dict[str, pb.Member] | None = None  # Once the run is over.
        self._deadlines: OrderedDict[str, float] = OrderedDict()  # The earliest first.

    @property
    def awaited(self) -> Collection[str]:
        return list(self._deadlines)

    def note_running(self, processes: Iterable[str], now: float) -> None:
        for process in processes:
            if process in self._deadlines:
                self._deadlines[process] = now + LAUNCHER_TIMEOUT_SECONDS
                self._deadlines.move_to_end(process)

    def note_exit(self, record: pb.Record, process: str, failure: str | None) -> None:
        self._follow(record)
        if process in self._processes:
            self._exited.add(process)
            self._deadlines.pop(process, None)
            if failure is not None:
                self._failures.setdefault(process, failure)

    def revise(self, record: pb.Record, moment: Moment) -> pb.Record | None:
        """The record with another outcome, if one is due."""
        if record.outcome not in (pb.FINISHED, pb.FINISHING):
            return None
        self._follow(record)
        if self._finishers is None:
            self._await_finishers(record, moment.now)
        outcome, detail = self._outcome(moment)
        if outcome == record.outcome:
            return None
        if outcome == pb.ENDED:
            self._deadlines.clear()
        revised = records.copy(record)
        revised.outcome, revised.outcome_detail, revised.ended_at = outcome, detail, moment.now
        return revised

    def resume(self, record: pb.Record) -> None:
        """For a record from before this controller's time: if it has finished, all had exited."""
        if record.outcome == pb.FINISHED:
            self._follow(record)
            self._exited = self._processes.copy()

    def _follow(self, record: pb.Record) -> None:
        if (record.run_id, record.generation) == (self._run_id, self._generation):
            return
        members = [*record.members, *(each.member for each in record.departures)]
        self._run_id, self._generation = record.run_id, record.generation
        self._processes = set(map(_process_of, members))
        self._exited &= self._processes
        self._failures = {k: v for k, v in self._failures.items() if k in self._processes}
        self._finishers, self._deadlines = None, OrderedDict()

    def _await_finishers(self, record: pb.Record, now: float) -> None:
        last_group = _last_group(record)
        self._finishers = {
            _process_of(each.member): each.member
            for each in record.departures
            if each.reason == pb.Departure.FINISHED and each.generation >= last_group
        }
        self._failures = {k: v for k, v in self._failures.items() if k in self._finishers}
        self._processes = set(self._finishers)
        for process, member in self._finishers.items():
            if member.supervised and process not in self._exited:
                self._deadlines[process] = now + LAUNCHER_TIMEOUT_SECONDS

    def _outcome(self, moment: Moment) -> tuple["pb.Outcome", str]:
        for process, failure in self._failures.items():
            return pb.ENDED, _too_late(f"{self._name(process)} {failure}")
        for process, deadline in self._deadlines.items():
            if not moment.reached(deadline):
                return pb.FINISHING, ""
            return pb.ENDED, _too_late(f"the launcher of {self._name(process)} fell silent")
        return pb.FINISHED, ""

    def _name(self, process: str) -> str:
        assert self._finishers is not None
        member = self._finishers[process]
        return f"process {member.pid} on {member.host}"


def _process_of(member: pb.Member) -> str:
    return member.launch_id if member.supervised else member.id
