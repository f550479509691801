"""Drives one job's state machine by hand, with a clock and a store that the test controls."""

import itertools
import math
from collections import defaultdict

from elastic_comm.controller.machine.actions import (
    Announce,
    Close,
    Code,
    Recovered,
    SendView,
    Write,
)
from elastic_comm.controller.machine.job import Job
from elastic_comm.controller.machine.presence import Heartbeat
from elastic_comm.controller.rpc.wire import ViewEncoder, holding_in, parse_shared
from elastic_comm.membership.mirror import Mirror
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
    """Workers have one-letter names. Writes land at once unless `store_is_quick` is off.

    Reports and views take the forms that they have on the wire.
    """

    def __init__(self):
        self.now = 1e9
        self.stored = None
        self.store_is_quick = True
        self.supervised = False
        self.writes = 0
        self.sent = 0
        self.recoveries = []
        self.reports, self.views, self.endings, self.streams = {}, {}, {}, {}
        self.bytes_sent = self.uploads = 0
        self._names, self._held, self._local_ranks = {}, {}, {}
        self._mirrors = defaultdict(Mirror)
        self._numbers = itertools.count()
        self.restart()

    def go_back(self, backup=None):
        """Restarts with a store that has lost writes."""
        self.stored = backup
        self.restart(started_at=self.now)

    def restart(self, started_at=-math.inf):
        self.in_flight = None
        self.streams.clear()
        self._encoder = ViewEncoder()
        heartbeat = Heartbeat(HEARTBEAT_TIMEOUT)
        self.job = Job(JOB, self.stored, heartbeat, self._run_id, self.now, started_at=started_at)
        self.advance()

    def _run_id(self):
        return f"run-{next(self._numbers)}"

    def advance(self):
        for action in self.job.advance(self.now):
            match action:
                case SendView(stream, view):
                    self._local_ranks[stream] = view.local_rank
                    self.deliver(stream, view)
                case Announce(streams, view):
                    for stream in streams:
                        self.deliver(stream, view)
                case Close(stream, refusal):
                    self.endings[self._names[stream]] = refusal or "OK"
                    if refusal and refusal.code == Code.NOT_FOUND:
                        name = self._names[stream]
                        self._mirrors[name].offer(self.reports[name].run_id)
                case Write():
                    assert self.in_flight is None
                    self.in_flight = action
                case Recovered(seconds):
                    self.recoveries.append(seconds)
        assert self.job.deadline > self.now
        if self.in_flight and self.store_is_quick:
            self.land()

    def deliver(self, stream, view):
        assert view.record == self.stored or view.record.generation == 0
        name, local_rank = self._names[stream], self._local_ranks[stream]
        parts, self._held[stream] = self._encoder.encode(view, local_rank, self._held[stream])
        self.views[name] = self._mirrors[name].complete(pb.View.FromString(b"".join(parts)))
        assert self.views[name].record == view.record
        self.sent += 1
        self.bytes_sent += sum(map(len, parts))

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

    def arrive(self, name, host="host-a", local_rank=None, run_id="", intent=None, age=0, **spec):
        member = pb.Member(id=name, host=host, local_rank=local_rank, launch_id=f"launch-{name}")
        member.supervised = self.supervised
        self.reports[name] = pb.Report(
            job=JOB,
            run_id=run_id,
            member=member,
            spec=pb.JobSpec(**spec),
            intent=intent,
            process_age=age,
        )
        self.connect([name])

    def withdraw(self, size, pid=7, age=0, host="host-a", detail="no GPU"):
        member = pb.Member(host=host, pid=pid)
        request = pb.WithdrawRequest(
            job=JOB, member=member, size=size, detail=detail, process_age=age
        )
        self.job.withdraw(request, self.now)
        self.advance()

    def connect(self, names):
        for name in names:
            self.streams[name] = stream = next(self._numbers)
            self._names[stream] = name
            first = self._mirrors[name].opening(self._snapshot(name))
            self._held[stream] = holding_in(first)
            self.uploads += bool(first.packed_record)
            self.job.attach(stream, first, self.now)
            self.advance()

    def reconnect(self, names):
        """As sessions do: each tries again until its stream stays open."""
        for name in names:
            self.endings[name] = None
        for _ in range(6):
            for name in [each for each in names if each in self.endings]:
                del self.endings[name]
                self.connect([name])
        assert not self.endings.keys() & set(names)

    def disconnect(self, names):
        for name in names:
            self.job.disconnect(self.streams.pop(name), self.now)
            self.advance()

    def report(self, names, **fields):
        for name in names:
            self.job.report(self.streams[name], self.prepare(name, **fields), self.now)
            self.advance()

    def prepare(self, name, **fields):
        for field in fields:
            self.reports[name].ClearField(field)
        self.reports[name].MergeFrom(pb.Report(**fields))
        return parse_shared(self._mirrors[name].shorten(self._snapshot(name)).SerializeToString())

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

    def start_job(self, names, **spec):
        for name in names:
            self.arrive(name, size=len(names), **spec)
        self.adopt(names)
        return self

    def exit(self, name, detail="was killed by SIGKILL", failed=True, finished=False):
        self.job.process_exited(f"launch-{name}", detail, failed, self.now, finished)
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
