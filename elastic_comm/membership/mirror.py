"""A worker's copy of its job's record, which lets both ends of a stream send only what is new."""

import zlib

from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto.holdings import holding_of

REPORT_SECONDS = 1.0
_LISTS = ("members", "departures")


class OutOfStep(Exception):
    """A change did not fit. The mirror is empty again, so the next stream brings all of it."""


class Mirror:
    def __init__(self) -> None:
        self._view = pb.View()
        self._may_be_brief = False
        self._is_wanted = False  # The controller lacks this record.

    @property
    def report_seconds(self) -> float:
        return self._view.report_seconds or REPORT_SECONDS

    def opening(self, report: pb.Report) -> pb.Report:
        """Makes `report` the first of a stream."""
        record, self._may_be_brief = self._view.record, False
        report.holds.CopyFrom(holding_of(record))
        if self._is_wanted:
            report.packed_record = zlib.compress(record.SerializeToString(), 1)
        return report

    def offer(self, run_id: str) -> bool:
        """Has new streams bring the record. False if they did already, or it is not that run's."""
        record, was_wanted = self._view.record, self._is_wanted
        is_running = record.generation > 0 and record.outcome == pb.RUNNING
        self._is_wanted = is_running and record.run_id == run_id
        return self._is_wanted and not was_wanted

    @property
    def record(self) -> pb.Record:
        return self._view.record

    def shorten(self, report: pb.Report) -> pb.Report:
        """Takes out what the controller knows, which leaves most members' reports alike."""
        if self._may_be_brief and report.generation:
            for field in ("job", "run_id", "member", "spec"):
                report.ClearField(field)
            if self._view.HasField("fault") and self._view.record.generation == report.generation:
                report.ClearField("fault")
        return report

    def complete(self, view: pb.View) -> pb.View:
        """Gives `view` its whole record."""
        self._is_wanted = False
        if view.packed_record:
            view.record.ParseFromString(zlib.decompress(view.packed_record))
            view.ClearField("packed_record")
        elif view.HasField("change"):
            held, self._view = self._view.record, pb.View()
            view = _apply(held, view)
        self._view, self._may_be_brief = view, view.report_seconds > 0
        return view


def _apply(held: pb.Record, news: pb.View) -> pb.View:
    view = pb.View()
    record = view.record
    record.CopyFrom(held)
    for field, _ in held.ListFields():
        if field.name not in _LISTS:
            record.ClearField(field.name)
    view.MergeFrom(news)  # Appends to both lists.
    if record.generation != held.generation:
        gone = {each.member.id for each in record.departures if each.generation == held.generation}
        ranks = [rank for rank, member in enumerate(held.members) if member.id in gone]
        for rank in reversed(ranks):
            del record.members[rank]
    surplus = len(record.departures) - news.change.departures
    if surplus < 0 or len(record.members) != news.change.members or record.run_id != held.run_id:
        raise OutOfStep
    del record.departures[:surplus]
    view.ClearField("change")
    return view
