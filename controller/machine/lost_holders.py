"""Holders that have neither a stream nor a port that answers, and when to stop waiting for them."""

import math

from elastic_comm.controller.machine.actions import Moment
from elastic_comm.controller.machine.members import Members
from elastic_comm.controller.machine.presence import missing_member_timeout
from elastic_comm.proto import control_pb2 as pb


class LostHolders:
    """It takes another worker's word, so a group that is only cut from the controller trains on."""

    def __init__(self, group: Members, heartbeat_timeout: float) -> None:
        self._group = group
        self._missing_timeout = missing_member_timeout(heartbeat_timeout)
        self._silent: set[str] = set()
        self._answered_at = -math.inf

    def hear(self, report: pb.Report, now: float) -> None:
        if self._group.presence.has_holder:
            return
        for sighting in report.sightings:
            if sighting.member not in self._group.holders:
                continue
            if sighting.kind == pb.Sighting.LISTENS:
                self._silent.discard(sighting.member)
                self._answered_at = now
            else:
                self._silent.add(sighting.member)

    def watch(self, anybody_waits: bool, moment: Moment) -> None:
        """Removes all holders at once, which ends the run."""
        group, since = self._group, self._group.presence.without_holder_since
        if group.presence.has_holder or not anybody_waits:
            self._silent.clear()
        elif (
            self._silent
            and self._silent >= group.holders
            and moment.reached(max(since, self._answered_at) + self._missing_timeout)
        ):
            cause = f"no sign of it for {self._missing_timeout:g} s"
            for worker in [each for each in group.members.values() if each.id in group.holders]:
                group.remove(worker, pb.Departure.SILENT, cause, moment.now)
            self._silent.clear()
