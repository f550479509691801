"""When members that keep all the others waiting count as hung.

Workers only report what their processes do. The times are all here, and
docs/operations/diagnosis.md has the rules.
"""

import math
from collections.abc import Mapping, Set

from elastic_comm.controller.machine.actions import Moment
from elastic_comm.controller.machine.workers import WorkerInfo, report_seconds
from elastic_comm.proto import control_pb2 as pb

IDLE_SECONDS = 30.0
SHARE_OF_PROGRESS_TIMEOUT = 1 / 20  # With a longer timeout, IDLE_SECONDS grows in proportion.
PROBATION_HEARTBEAT_TIMEOUTS = 2.5
LOCKED_FACTOR, SPINNING_FACTOR = 2, 3
KNOWN_PAUSE_FACTOR = 3
REPORTS_MISSED_MAX = 3
REVIEWS_PER_REPORT = 4
WAIT_REPORTED_AFTER_SECONDS = 1.0

_Activity = pb.Activity
_IN_A_STEP = (_Activity.IN_STEP, _Activity.IN_FIRST_STEP)


class Hangs:
    """It costs nothing while nobody waits. It outlasts generations, as a hung member does."""

    def __init__(self, spec: pb.JobSpec) -> None:
        timeout = spec.progress_timeout
        self._idle = max(IDLE_SECONDS, SHARE_OF_PROGRESS_TIMEOUT * timeout)
        self._probation = PROBATION_HEARTBEAT_TIMEOUTS * spec.heartbeat_timeout
        # A pause of just the progress timeout still fits.
        self._limit = (1 + SHARE_OF_PROGRESS_TIMEOUT) * timeout
        self._review_at = math.inf
        self._awaited_since: dict[str, float] = {}
        self._pauses: dict[str, int] = {}  # The numbers of those in which they are awaited.
        self._seen_idle: dict[str, float] = {}  # By launchers, and for how long.

    def hear(self, member: str, activity: pb.Activity, now: float) -> None:
        if activity.place == _Activity.WAITING and self._review_at == math.inf:
            self._review_at = now
        if member in self._awaited_since:
            self._seen_idle.pop(member, None)  # Its Python runs.
            if not activity.pause or activity.pause != self._pauses[member]:
                self.drop(member)

    def hear_duplicates(self, workers: list[WorkerInfo], activity: pb.Activity, now: float) -> None:
        for worker in workers if self._awaited_since else ():
            self.hear(worker.id, activity, now)

    def hear_launcher(self, member: str, idle_seconds: float) -> None:
        if member in self._awaited_since:
            self._seen_idle[member] = idle_seconds

    def drop(self, member: str) -> None:
        self._awaited_since.pop(member, None)

    def forget(self) -> None:
        self._awaited_since, self._pauses, self._seen_idle = {}, {}, {}

    def overdue(
        self,
        members: Mapping[str, WorkerInfo],
        connected: Set[str],
        holders: Set[str],
        moment: Moment,
    ) -> dict[str, str]:
        """The members to remove now, each with the cause."""
        if not moment.reached(self._review_at):
            return {}
        now, interval = moment.now, report_seconds(len(members))
        silent_since = now - REPORTS_MISSED_MAX * interval
        waiting: list[WorkerInfo] = []
        awaited: list[WorkerInfo] = []
        for worker in members.values():
            waits = _activity(worker).place == _Activity.WAITING
            (waiting if waits and worker.reported_at >= silent_since else awaited).append(worker)
        self._review_at = now + interval / REVIEWS_PER_REPORT if waiting else math.inf
        moment.reached(self._review_at)
        # The absent are left to the rules for silence, which may be suspended.
        if any(each.id not in connected for each in awaited):
            self.forget()
            return {}
        if not waiting:  # Perhaps only for a moment, in which their calls time out.
            return {}
        self._note_awaited(awaited, silent_since, now)
        if not any(each.id in holders for each in waiting):
            return {}
        # Where most are late, the step is slow. Joiners are no measure of that.
        if sum(not _activity(each).joining for each in awaited) > len(waiting):
            return {}
        pace = _longest_pauses(members)
        causes = {each.id: self._cause(each, pace, silent_since, now) for each in awaited}
        # An idle one may be waiting for one that works, as for the lock on a compiler's cache.
        return causes if all(causes.values()) else {}

    def _note_awaited(self, awaited: list[WorkerInfo], silent_since: float, now: float) -> None:
        paused = [
            each
            for each in awaited
            if _activity(each).pause or (_has_a_loop(each) and each.reported_at < silent_since)
        ]
        began = now - WAIT_REPORTED_AFTER_SECONDS
        self._awaited_since = {each.id: self._awaited_since.get(each.id, began) for each in paused}
        self._pauses = {each.id: _activity(each).pause for each in paused}
        self._seen_idle = {k: v for k, v in self._seen_idle.items() if k in self._pauses}

    def _cause(self, worker: WorkerInfo, pace: pb.Activity, silent_since: float, now: float) -> str:
        """Empty while it may still be at work."""
        if worker.id not in self._awaited_since:
            return ""
        waited, activity = now - self._awaited_since[worker.id], _activity(worker)
        if worker.reported_at < silent_since:
            findings = self._findings_without_gil(worker, now - worker.reported_at)
        else:
            findings = self._findings(activity)
        known = pace.longest_pause
        if activity.joining and activity.place != _Activity.OUTSIDE_STEP:
            known = max(known, pace.first_pause)
        who = "a joiner that " * activity.joining
        sentence = f"{who}kept the others waiting for {waited:.0f} s"
        # A mistake about the only copy of a shard would cost all workers, so no sign is enough.
        for seconds, timeout, finding in () if activity.only_copy else findings:
            if min(seconds, waited) >= max(timeout, KNOWN_PAUSE_FACTOR * known):
                return f"{sentence}, {finding}"
        return sentence if waited >= self._limit else ""

    def _findings(self, activity: pb.Activity) -> list[tuple[float, float, str]]:
        """For how long each sign of a hang has been seen, and for how long it may be."""
        in_step = activity.place in _IN_A_STEP
        where = "in its step" if in_step else "outside its steps"
        idle, spinning = activity.idle_seconds, activity.spinning_seconds
        if activity.joining:
            timeout = SPINNING_FACTOR * (self._idle if in_step else self._probation)
            where = "in its first step" if in_step else "before its first step"
            return [
                (max(idle, activity.blocked_seconds), self._probation, f"idle {where}"),
                (spinning, timeout, f"spinning {where}"),
            ]
        if activity.place == _Activity.IN_STEP:
            return [
                (idle, self._idle, f"idle {where}"),
                (spinning, SPINNING_FACTOR * self._idle, f"spinning {where}"),
            ]
        return [(activity.locked_seconds, LOCKED_FACTOR * self._idle, "blocked on a lock")]

    def _findings_without_gil(
        self, worker: WorkerInfo, silence: float
    ) -> list[tuple[float, float, str]]:
        idle, finding = self._seen_idle.get(worker.id, 0.0), "in a call that holds the GIL"
        if not _activity(worker).joining:
            return [(idle, self._idle, f"idle {finding}")]
        unobserved = 0.0 if worker.id in self._seen_idle else silence
        return [(idle, self._probation, f"idle {finding}"), (unobserved, self._idle, finding)]


def _activity(worker: WorkerInfo) -> pb.Activity:
    return worker.report.activity if worker.report else _Activity()


def _has_a_loop(worker: WorkerInfo) -> bool:
    return worker.report is not None and worker.report.HasField("activity")


def _longest_pauses(members: Mapping[str, WorkerInfo]) -> pb.Activity:
    activities = list(map(_activity, members.values()))
    return _Activity(
        longest_pause=max(each.longest_pause for each in activities),
        first_pause=max(each.first_pause for each in activities),
    )
