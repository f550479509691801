"""Holders that have neither a stream nor a port that answers, and when to stop waiting for them."""

import math

from elastic_comm.controller.machine.actions import Moment
from elastic_comm.controller.machine.members import Group
from elastic_comm.controller.machine.presence import patience_with_the_missing
from elastic_comm.proto import control_pb2 as pb


class Vanishing:
    """It takes another worker's word, so a group that is only cut from the controller trains on."""

    def __init__(self, group: Group, heartbeat_timeout: float) -> None:
        self._group = group
        self._patience = patience_with_the_missing(heartbeat_timeout)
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
            and moment.reached(max(since, self._answered_at) + self._patience)
        ):
            cause = f"no sign of it for {self._patience:g} s"
            for worker in [each for each in group.members.values() if each.id in group.holders]:
                group.remove(worker, pb.Departure.SILENT, cause, moment.now)
            self._silent.clear()
