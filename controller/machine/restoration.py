"""Takes a run's record back from its workers, once the store has lost it or gone back in time.

Workers see only what was stored, so each one's copy was once the truth. Copies are ordered by term
and generation, and the latest replaces the controller's own. A controller that forms a generation
takes a new term first, so no copy that comes later can undo that.
"""

import math
import zlib

from google.protobuf.message import DecodeError

from elastic_comm.controller.machine import records
from elastic_comm.controller.machine.actions import Code, Moment, NotLeading, Refusal
from elastic_comm.controller.machine.checks import check_record
from elastic_comm.controller.machine.outcomes import STATE_LOST
from elastic_comm.controller.machine.presence import RETRY_SECONDS, missing_member_timeout
from elastic_comm.controller.machine.run import Run
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.proto.holdings import checksum, holding_of

RETURN_SECONDS = 4 * RETRY_SECONDS  # Workers that can reach a new controller have tried by then.
UPLOAD_SECONDS = 1.0  # How long one worker has to bring its record before the next is asked.
RECORD_BYTES_MAX = 64 << 20

_NOTHING = (0, 0, 0)


class Restoration:
    """`started_at` is when this controller may have taken the place of one that knew more."""

    def __init__(self, job: str, heartbeat_timeout: float, started_at: float) -> None:
        self._job = job
        self._started_at = self._listening_since = started_at
        self._gives_up_at = started_at + missing_member_timeout(heartbeat_timeout)
        self._upload: pb.Record | None = None  # It has yet to be stored.
        self._asked_for, self._asked_at = _NOTHING, -math.inf
        self._outdated_at = -math.inf
        self._named_run = ""  # A replacement waits for it.

    def is_idle(self, moment: Moment) -> bool:
        return not self._named_run and moment.reached(self._outdated_at + 2 * UPLOAD_SECONDS)

    def hear(self, report: pb.Report, stored: pb.Record | None, now: float) -> None:
        """A stream's first report. Raises Refusal while its worker knows more than the store."""
        if not is_ahead(report, stored):
            return
        if report.packed_record:
            self._asked_for, upload = _NOTHING, self._unpack(report)
            if _merged(upload, stored) is None:
                return
            if self._upload is None or _order(holding_of(upload)) > _order(
                holding_of(self._upload)
            ):
                self._upload = upload
        self._outdated_at, order = now, _order(report.holds)
        # One worker at a time, since a large job's record is large and all have the same.
        is_coming = order <= self._asked_for and now < self._asked_at + UPLOAD_SECONDS
        if is_coming or (self._upload is not None and order <= _order(holding_of(self._upload))):
            raise self.please_wait()
        self._asked_for, self._asked_at = order, now
        sentence = f"the controller lacks the latest record of job {self._job!r}"
        raise Refusal(Code.NOT_FOUND, sentence)

    def please_wait(self) -> Refusal:
        """As from a standby, so that workers stay patient, and those of a large job take turns."""
        return NotLeading(f"the controller is taking job {self._job!r} up again from its workers")

    def await_run(self, run_id: str, now: float) -> None:
        """For a replacement whose run is unknown. Raises Refusal while members may bring it."""
        if now < max(self._gives_up_at, self._outdated_at + 2 * UPLOAD_SECONDS):
            self._named_run = run_id
            raise self.please_wait()

    def lets_decide(self, run: Run, moment: Moment) -> bool:
        """Whether the run may store anything, or a worker may be about to bring a later record."""
        if not moment.reached(self._outdated_at + 2 * UPLOAD_SECONDS):
            return False
        return run.most_are_back or moment.reached(self._listening_since + RETURN_SECONDS)

    def controller_was_away(self, now: float) -> None:
        self._listening_since = now

    def take(self, stored: pb.Record | None, now: float) -> pb.Record | None:
        """What should replace `stored`. Call `restored` once it has."""
        record = None if self._upload is None else _merged(self._upload, stored)
        if record is None:
            self._upload = None  # Not before, or others would bring it while it is being stored.
        else:
            record.restored_at = now
        return record

    def restored(self, now: float) -> None:
        self._outdated_at, self._named_run, self._listening_since = -math.inf, "", now

    def give_up(self, stored: pb.Record | None, moment: Moment) -> pb.Record | None:
        """The end of a run that only replacements have named, so that launchers start the next."""
        if not self._named_run or not moment.reached(self._gives_up_at):
            return None
        run_id, self._named_run = self._named_run, ""
        is_outdated = stored and stored.outcome == pb.ENDED and stored.ended_at < self._started_at
        if (stored and not is_outdated) or records.past_record(stored, run_id):
            return None
        detail = f"{STATE_LOST}: the controller has forgotten the run, and no member has come back"
        record = records.outcome_only(
            self._job, pb.PastRun(run_id=run_id, outcome=pb.ENDED, detail=detail)
        )
        record.past_runs.extend(records.past_runs_after(stored))
        record.ended_at, record.term = moment.now, stored.term if stored else 0
        return record

    def _unpack(self, report: pb.Report) -> pb.Record:
        """A bad record is refused as none would be, which ends no worker that is training."""
        try:
            inflater = zlib.decompressobj()
            value = inflater.decompress(report.packed_record, RECORD_BYTES_MAX)
            if not inflater.eof:
                raise DecodeError(f"it is cut short, or above {RECORD_BYTES_MAX} bytes")
            record = records.decode(self._job, value)
            check_record(record)
            if holding_of(record) != report.holds:
                raise DecodeError("it is not the one that the worker says it holds")
        except (zlib.error, DecodeError, records.UnreadableRecord, Refusal) as problem:
            sentence = f"the controller cannot use this worker's record: {problem}"
            raise Refusal(Code.NOT_FOUND, sentence) from None
        return record


def is_ahead(report: pb.Report, stored: pb.Record | None) -> bool:
    """Whether the worker can bring a record of its run that may say more than `stored` does."""
    held = report.holds
    if not (held.generation and held.HasField("checksum") and held.run_id == report.run_id):
        return False
    if stored is None or not _is_same_generation(held, stored):
        return _replaces(held, stored)
    departures = records.current_departures(stored)
    if any(each.member.id == report.member.id for each in departures):
        return False
    return held.checksum != checksum(departures[: held.departures])


def is_given_up(report: pb.Report, stored: pb.Record) -> bool:
    """Whether the worker is in a generation that the store had lost, and has formed anew."""
    held = report.holds
    is_older = held.HasField("checksum") and held.term < stored.term
    return is_older and held.generation >= report.generation >= stored.generation > 0


def _is_same_generation(held: pb.Holding, stored: pb.Record) -> bool:
    same = (held.run_id, held.term, held.generation) == (
        stored.run_id,
        stored.term,
        stored.generation,
    )
    return same and stored.outcome == pb.RUNNING


def _replaces(held: pb.Holding, stored: pb.Record | None) -> bool:
    if stored is None:
        return True
    if records.past_record(stored, held.run_id) is not None:
        return False
    if held.run_id != stored.run_id:
        return held.term > stored.term
    return (held.term, held.generation) > (stored.term, stored.generation)


def _merged(upload: pb.Record, stored: pb.Record | None) -> pb.Record | None:
    """None if the upload adds nothing."""
    held = holding_of(upload)
    if stored is None or not _is_same_generation(held, stored):
        return records.copy(upload) if _replaces(held, stored) else None
    if not records.departures_since(stored, upload):
        return None
    record = records.copy(upload)
    record.departures.extend(records.departures_since(upload, stored))
    if stored.decided.number > record.decided.number:
        record.decided.CopyFrom(stored.decided)
        record.decided_in = stored.decided_in
    return record


def _order(held: pb.Holding) -> tuple[int, int, int]:
    return held.term, held.generation, held.departures
