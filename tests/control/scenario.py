"""Drives one job's state machine by hand, with a clock and a store that the test controls."""

import itertools

from elastic_comm.controller.actions import Close, Recovered, Send, Write
from elastic_comm.controller.job import Job
from elastic_comm.controller.presence import Heartbeat
from elastic_comm.proto import control_pb2 as pb

JOB = "job"
HEARTBEAT_TIMEOUT = 2.0
SHRINK, GROW = pb.Report.SHRINK, pb.Report.GROW


def vote(number, flags=0):
    return pb.Vote(number=number, flags=flags, position=pb.Position(steps=number))


def saw(kind, members):
    return [pb.Sighting(member=member, kind=kind) for member in members]


def ids(members):
    return "".join(member.id for member in members)


def reasons(record):
    return {each.member.id: pb.Departure.Reason.Name(each.reason) for each in record.departures}


class Scenario:
    """Workers have one-letter names. Writes land at once unless `store_is_quick` is off."""

    def __init__(self):
        self.now = 1e9
        self.stored = None
        self.store_is_quick = True
        self.writes = 0
        self.sent = 0
        self.recoveries = []
        self.reports, self.views, self.endings, self.streams = {}, {}, {}, {}
        self._names = {}
        self._numbers = itertools.count()
        self.restart()

    def restart(self):
        self.in_flight = None
        self.streams.clear()
        heartbeat = Heartbeat(HEARTBEAT_TIMEOUT)
        self.job = Job(JOB, self.stored, heartbeat, lambda: f"run-{next(self._numbers)}", self.now)
        self.advance()

    def advance(self):
        for action in self.job.advance(self.now):
            match action:
                case Send(stream, view):
                    self.deliver(self._names[stream], view.message())
                case Close(stream, refusal):
                    self.endings[self._names[stream]] = refusal or "OK"
                case Write():
                    assert self.in_flight is None
                    self.in_flight = action
                case Recovered(seconds):
                    self.recoveries.append(seconds)
        assert self.job.deadline > self.now
        if self.in_flight and self.store_is_quick:
            self.land()

    def deliver(self, name, view):
        record = view.record
        assert record == self.stored or record.generation == 0
        self.views[name] = view
        self.sent += 1

    def land(self):
        self.stored, self.in_flight = self.in_flight.record, None
        self.writes += 1
        self.job.written(self.now)
        self.advance()

    def wait(self, seconds):
        """Only the deadlines that the machine asks for wake it."""
        end = self.now + seconds
        while self.job.deadline <= end:
            self.now = self.job.deadline
            self.advance()
        self.now = end

    def arrive(self, name, host="host-a", local_rank=None, run_id="", intent=None, **spec):
        member = pb.Member(id=name, host=host, local_rank=local_rank, launch_id=f"launch-{name}")
        self.reports[name] = pb.Report(
            job=JOB, run_id=run_id, member=member, spec=pb.JobSpec(**spec), intent=intent
        )
        self.connect([name])

    def connect(self, names):
        for name in names:
            self.streams[name] = stream = next(self._numbers)
            self._names[stream] = name
            self.job.attach(stream, self._snapshot(name), self.now)
            self.advance()

    def disconnect(self, names):
        for name in names:
            self.job.disconnect(self.streams.pop(name), self.now)
            self.advance()

    def report(self, names, **fields):
        for name in names:
            for field in fields:
                self.reports[name].ClearField(field)
            self.reports[name].MergeFrom(pb.Report(**fields))
            self.job.report(self.streams[name], self._snapshot(name), self.now)
            self.advance()

    def _snapshot(self, name):
        return pb.Report.FromString(self.reports[name].SerializeToString())

    def adopt(self, names, holder=True):
        blank = dict.fromkeys(["fault", "intent", "exclude", "cast", "decided", "sightings"])
        for name in names:
            record = self.views[name].record
            assert name in [member.id for member in record.members]
            self.report(
                [name], generation=record.generation, run_id=record.run_id, holder=holder, **blank
            )

    def found(self, names, **spec):
        for name in names:
            self.arrive(name, size=len(names), **spec)
        self.adopt(names)
        return self

    def exit(self, name, detail="was killed by SIGKILL"):
        self.job.process_exited(f"launch-{name}", detail, self.now)
        self.advance()
        self.wait(0.06)
        assert self.job.settled
        return self.job.exit_reply(f"launch-{name}")

    @property
    def group(self):
        """The stored generation and its members."""
        return self.stored.generation, ids(self.stored.members)

    @property
    def reasons(self):
        return reasons(self.stored)

    @property
    def states(self):
        members = self.job.status(self.now).members
        return {each.member.id: pb.MemberStatus.State.Name(each.state) for each in members}
