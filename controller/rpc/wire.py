"""Views as bytes: for each stream, only what its worker lacks of the record."""

import functools
import zlib
from typing import NamedTuple

from elastic_comm.controller.machine import records
from elastic_comm.controller.machine.actions import PendingView
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto.holdings import checksum

PACKED_BYTES_MIN = 16 << 10
CHANGES_KEPT_MAX = 64
SHARED_REPORT_BYTES_MAX = 1024
SHARED_REPORTS_MAX = 1024


class Holding(NamedTuple):
    """A pb.Holding."""

    run_id: str = ""
    generation: int = 0
    members: int = 0
    departures: int = 0
    # Only from a worker's own word, since what this controller has sent needs no check.
    term: int | None = None
    checksum: int | None = None


def holding_in(report: pb.Report) -> Holding | None:
    """None for a worker that takes only whole records."""
    if not report.HasField("holds"):
        return None
    holds = report.holds
    checks = (holds.term, holds.checksum) if holds.HasField("checksum") else (None, None)
    return Holding(holds.run_id, holds.generation, holds.members, holds.departures, *checks)


def parse_shared(data: bytes) -> pb.Report:
    """Equal reports come out as one object, which `Job.reports` reads once. Never change it."""
    return _shared(data) if len(data) <= SHARED_REPORT_BYTES_MAX else pb.Report.FromString(data)


_shared = functools.lru_cache(SHARED_REPORTS_MAX)(pb.Report.FromString)


class _EncodedRecord:
    """The forms of one record, each encoded once as a View and shared by all streams."""

    def __init__(self, record: pb.Record) -> None:
        self.record = record
        departures = len(records.current_departures(record))
        self.holding = Holding(record.run_id, record.generation, len(record.members), departures)
        self._changes: dict[Holding, bytes] = {}

    @functools.cached_property
    def whole(self) -> bytes:
        return pb.View(record=self.record).SerializeToString()

    @functools.cached_property
    def _packed(self) -> bytes:
        plain = self.record.SerializeToString()
        if len(plain) < PACKED_BYTES_MIN:
            return self.whole
        return pb.View(packed_record=zlib.compress(plain, 1)).SerializeToString()

    def after(self, held: Holding) -> bytes:
        if held not in self._changes:
            if len(self._changes) == CHANGES_KEPT_MAX:
                self._changes.clear()
            change = self._change(held)
            self._changes[held] = self._packed if change is None else change.SerializeToString()
        return self._changes[held]

    def _change(self, held: Holding) -> pb.View | None:
        """A record lists all departures of the generation before, so it needs no history."""
        record = self.record
        behind = record.generation - held.generation
        if held.run_id != record.run_id or not held.generation or behind not in (0, 1):
            return None
        departures = records.departures_from(record, held.generation)
        kept = held.members - behind * len(departures)
        if held.departures > len(departures) or not 0 <= kept <= len(record.members):
            return None
        same = (record.term, checksum(departures[: held.departures]))
        if held.checksum is not None and (held.term, held.checksum) != same:
            return None
        fields = {field.name: value for field, value in record.ListFields()}
        fields["members"] = record.members[kept:]
        fields["departures"] = departures[held.departures :]
        if behind:
            fields["departures"] += records.current_departures(record)
        change = pb.Change(members=len(record.members), departures=len(record.departures))
        return pb.View(record=pb.Record(**fields), change=change)


class ViewEncoder:
    """Serves all streams of one job."""

    def __init__(self) -> None:
        self._encoded = _EncodedRecord(pb.Record())
        self._others: tuple[pb.Member, ...] = ()
        self._others_encoded = b""

    def encode(
        self, view: PendingView, local_rank: int | None, held: Holding | None
    ) -> tuple[list[bytes], Holding | None]:
        """The parts that, joined, are a pb.View, and what the worker holds once it has read it."""
        encoded = self._encoded
        if encoded.record is not view.record:
            encoded = _EncodedRecord(view.record)
            if view.record.members:  # The others are small, and must not push a large one out.
                self._encoded = encoded
        if view.others and view.others is not self._others:
            self._others = view.others
            self._others_encoded = pb.View(others=view.others).SerializeToString()
        rest = pb.View(
            fault=view.fault,
            local_rank=local_rank,
            loop=view.loop,
            arrived=view.arrived,
            report_seconds=view.report_seconds,
        )
        parts = [rest.SerializeToString(), self._others_encoded if view.others else b""]
        if held is None:
            return [encoded.whole, *parts], None
        return [encoded.after(held), *parts], encoded.holding
