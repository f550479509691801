"""The steps of a sampler or a stream: its batches in order, so many to a step.

A step does not follow from its number here. Of streams that can seek, each rank reads only
those that its own share comes from, and before each attempt the ranks tell each other what they
have found. So all know the step's sizes, whether it ends its epoch, and the cursor that a commit
will put in the state.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from elastic_comm.state.seeds import Seeds, Use, key_for
from elastic_comm.torch.data.agreement import Findings, Report, Slot, gathered
from elastic_comm.torch.data.cursor import Cursor, StreamCursor
from elastic_comm.torch.data.reader import REPLAY_ADVICE, ReplayError, Source, Where
from elastic_comm.torch.data.readers import Readers, Request
from elastic_comm.torch.data.samples import digest_of
from elastic_comm.torch.data.schedule import DataState, MicroBatch, Place, Schedule
from elastic_comm.torch.data.sharing import deal
from elastic_comm.torch.data.variables import GlobalGenerators

FIRST_BATCH = "the first batch's checksum (seed each shuffle, and shard nothing by rank)"
_UNKNOWN = 1 << 62


class _Plan(NamedTuple):
    cursor: Cursor  # Before the step.
    reports: list[Report]
    after: Cursor


class SourceSchedule(Schedule):
    """A step is `per_step` micro-batches, or without that one batch, cut as a data set's is."""

    def __init__(
        self,
        source: Source,
        per_step: int | None,
        micro_batch_size: int | None,
        epochs: int | None,
        max_steps: int | None,
        drop_last: bool,
        seed: int,
        seeds: Seeds,
    ) -> None:
        self.source, self.per_step, self._drop_last = source, per_step, bool(drop_last)
        self.micro_batch_size = micro_batch_size if per_step is None else source.batch_size or 1
        self.epochs, self.max_steps, self.seed, self.seeds = epochs, max_steps, seed, seeds
        self._check_numbers(seed=0)
        if epochs is None and max_steps is None:
            self.epochs = 1
        self._own_first = json.dumps(source.variables().values())
        self.readers = Readers(source)
        self.steps_ahead = 0  # For which the readers are asked in advance.
        self._is_evaluation = False
        self._plan: _Plan
        self.begin(0, DataState())

    def begin(self, loop: int, state: DataState) -> None:
        super().begin(loop, state)
        self._start = self._cursor = Cursor("", (StreamCursor(),) * self.source.streams)
        self._text: str | None = None

    def begin_evaluation(self, size: int) -> None:
        """Anew, in steps in which all ranks have a share."""
        streams, self._is_evaluation = self.source.streams, True
        self.per_step = -(-size // streams) * streams if self.source.is_stream else 8 * size
        self.begin(self.loop, DataState())

    @property
    def cursor(self) -> Cursor:
        """The committed one. A donor, a snapshot or a checkpoint may have replaced it."""
        if (text := self.state.text) is not self._text:
            self._text, self._cursor = text, Cursor.from_text(text) if text else self._start
        return self._cursor

    @property
    def count(self) -> int:
        return 0 if self.epochs == 0 else _UNKNOWN if self.max_steps is None else self.max_steps

    def fingerprint(self) -> dict[str, str]:
        source = self.source
        data = "a stream" if source.is_stream else f"{len(source.sampled)} samples with a sampler"
        return {
            "the data": data,
            "the size of its batches": str(source.batch_size),
            "its batches to a step": str(self.per_step or 1),
            "the number of its streams": str(source.streams),
            "seed": str(self.seed),
            "drop_last": str(self._drop_last or source.drop_last),
        }

    def layout(self) -> dict[str, str]:
        return super().layout() | {"epochs": str(self.epochs)}

    def seed_for(self, use: Use, step: int, number: int = 0) -> int:
        if self._is_evaluation:  # Its steps depend on the size, and its seeds must not.
            step, number = 0, step * (self.per_step or 1) + number
        return super().seed_for(use, step, number)

    def probe(self) -> dict[str, str]:
        """Refuses what cannot be replayed. Returns what all members must have alike."""
        source, where = self.source, Where(self.source.fixed_values(), 0, StreamCursor())
        streams = [0, 0, 1][: 1 + min(source.streams, 2)]
        first, again, *other = (
            self.readers.get(Request(where, stream, 0, anew=True)) for stream in streams
        )
        if first.batch.after != again.batch.after:
            raise ValueError(
                f"{source.name} has given other samples when it was read a second time, so it "
                f"could not go on after a fault. {REPLAY_ADVICE}"
            )
        if other and first.size and other[0].batch.after == first.batch.after:
            raise ValueError(
                f"{source.name} gives each of {source.workers} workers the same samples; split it "
                "by torch.utils.data.get_worker_info(), or use one worker at the most"
            )
        return {FIRST_BATCH: f"{first.batch.after:016x}"}

    # The present step.

    def prepare(self, step: int, group: Any, rank: int, size: int) -> None:
        cursor = self.cursor
        if not cursor.first:  # The first rank's, as with the seeds.
            is_first = group is None or group.rank == 0
            cursor = cursor._replace(first=gathered(self._own_first * is_first, group)[0])
        plan = self._agree(cursor, group, rank, size)
        while plan.cursor.steps < step:  # A loop that starts later reads what lies before.
            if self._has_ended(plan.after):
                raise ValueError(f"start={step} leaves none of the {plan.after.steps} steps to do")
            plan = self._agree(plan.after, group, rank, size)
        self._plan = plan
        for request in self._requests(plan.cursor, plan.cursor.streams, rank, size):
            self.readers.ask(request)

    @property
    def needs_peers(self) -> bool:
        return self.source.is_stream or not self.cursor.first

    def commit(self, step: int) -> None:
        self._cursor = self._plan.after
        self._text = self.state.text = self._cursor.as_text()

    def _has_ended(self, cursor: Cursor) -> bool:
        return self.epochs is not None and cursor.epoch >= self.epochs

    def runs_out(self, step: int) -> bool:
        return self._has_ended(self._plan.after)

    @property
    def has_run_out(self) -> bool:
        return self._has_ended(self.cursor)

    def place(self, step: int) -> Place:
        cursor, _, after = self._plan
        return Place(cursor.epoch, cursor.index_in_epoch, after.epoch > cursor.epoch)

    def samples(self, step: int) -> range:
        return range(sum(report.size for report in self._plan.reports))

    def lengths(self, step: int) -> list[int] | None:
        return self._lengths([report.size for report in self._plan.reports])

    def _lengths(self, sizes: list[int]) -> list[int] | None:
        return self._cut(sizes[0]) if self.per_step is None else sizes

    def _indices(self, step: int, positions: range) -> list[int]:
        if self.source.is_stream:
            return list(positions)
        request, _ = self.request_for(positions)
        batch = self.readers.readers[0].batch(request.where, request.number)
        return batch.samples[request.positions.start : request.positions.stop]

    def request_for(self, positions: range) -> tuple[Request, int]:
        """For those samples of the present step, and the digest that their batch must have."""
        cursor, reports, _ = self._plan
        index, part = _locate([report.size for report in reports], positions)
        return self._request(cursor, reports[index][:2], part), reports[index].after

    def _request(self, cursor: Cursor, slot: Slot, part: range = range(0)) -> Request:
        number, stream = slot
        where = Where(cursor.first, cursor.epoch, cursor.streams[stream])
        if not part:
            return Request(where, stream, number)
        place = digest_of([stream, number, part.start])
        key = key_for(self.seed, self.loop, Use.LOADING, cursor.epoch, place)
        return Request(where, stream, number, part, (self.seeds.shared, key))

    # Agreeing on a step.

    def _agree(self, cursor: Cursor, group: Any, rank: int, size: int) -> _Plan:
        count, findings = self.per_step or 1, Findings(cursor.streams)
        needed = count if self._drop_last else 1  # For a further step in this epoch.
        self.readers.keep_only(lambda request: _is_ahead(request, cursor))
        for stream, each in enumerate(cursor.streams):
            # Taking it over would mean reading it from its start, while the job waits.
            if each.batches != each.length and not self.source.can_seek(each):
                self.readers.get(self._request(cursor, (each.batches, stream)))
        while True:
            slots = list(itertools.islice(_slots(findings.streams), count + needed))
            if all(slot in findings.batches for slot in slots):
                break
            own = [each for each, _ in self._parts(slots[:count], rank, size)]
            own += [each for each, _ in self._parts(slots[count:], rank, size)]
            if group is None:
                own = slots
            for request in self._requests(cursor, findings.streams, rank, size):
                self.readers.ask(request)
            unknown = [slot for slot in dict.fromkeys(own) if slot not in findings.batches]
            reports = [self._report(cursor, slot) for slot in unknown]
            self._exchange(reports, findings, group, cursor)
        if len(slots) < needed:
            cause = "too few samples for one step, with drop_last" if slots else "no samples"
            raise ValueError(f"{self.source.name} has {cause} in epoch {cursor.epoch}")
        after = cursor._replace(steps=cursor.steps + 1, streams=findings.after(slots[:count]))
        if len(slots) == count + needed:
            after = after._replace(index_in_epoch=cursor.index_in_epoch + 1)
        else:
            streams = tuple(StreamCursor(carried=s.carries or s.carried) for s in after.streams)
            after = after._replace(streams=streams, epoch=cursor.epoch + 1, index_in_epoch=0)
        return _Plan(cursor, [findings.batches[slot] for slot in slots[:count]], after)

    def _report(self, cursor: Cursor, slot: Slot) -> Report:
        (number, _, before, after, mark, carries), size, _ = self.readers.get(
            self._request(cursor, slot)
        )
        known = cursor.streams[slot[1]].mark
        is_new = mark is not None and (known is None or mark.batches > known.batches)
        return Report(number, slot[1], size, before, after, mark if is_new else None, carries)

    def _exchange(self, own: list[Report], findings: Findings, group: Any, cursor: Cursor) -> None:
        """A rank that has read something else raises. Before the first commit, all do."""
        for rank, reports in enumerate(gathered(own, group)):
            if not all(findings.add(report) for report in reports) and (
                group is None or rank == group.rank or not cursor.steps
            ):
                raise ReplayError(
                    f"{self.source.name} has given other samples for step {cursor.steps} on rank "
                    f"{rank} than on another, so some would be repeated or lost. {REPLAY_ADVICE}"
                )

    def _parts(self, slots: Sequence[Slot], rank: int, size: int) -> list[tuple[Slot, range]]:
        """A rank's share of a step with these batches, if they are full."""
        if not slots:
            return []
        length = self.source.batch_size or 1
        dealt = deal(length * len(slots), self._lengths([length] * len(slots)), rank, size)
        places = ((divmod(each.start, length), len(each)) for _, each in dealt)
        return [(slots[index], range(start, start + n)) for (index, start), n in places]

    # Loading ahead.

    def _requests(
        self, cursor: Cursor, streams: Sequence[StreamCursor], rank: int, size: int
    ) -> Iterator[Request]:
        slots = _slots(streams)
        for _ in range(self.steps_ahead):
            step = list(itertools.islice(slots, self.per_step or 1))
            for slot in step:
                if not self.source.can_seek(streams[slot[1]]):
                    yield self._request(cursor, slot)
            for slot, part in self._parts(step, rank, size):
                yield self._request(cursor, slot)
                yield self._request(cursor, slot, part)

    def upcoming(self, step: int, rank: int, size: int) -> Iterator[MicroBatch]:
        """For a sampler, up to the end of its epoch."""
        cursor, count, reader = self._plan.cursor, self.per_step or 1, self.readers.readers[0]
        for later in range(step, self.count):
            first, now = (
                cursor.streams[0].batches + (later - cursor.steps) * count,
                self._plan.cursor,
            )
            if (now.first, now.epoch) != (cursor.first, cursor.epoch) or later < now.steps:
                return
            where = Where(now.first, now.epoch, now.streams[0])
            batches = [reader.batch(where, n).samples for n in range(first, first + count)]
            indices = list(itertools.chain.from_iterable(batches))
            if not indices:
                return
            lengths = self._lengths([len(each) for each in batches if each])
            if not (parts := deal(len(indices), lengths, rank, size)):
                return
            for number, at in parts:
                yield MicroBatch(later, number, indices[at.start : at.stop], len(at) / len(indices))

    def end(self) -> None:
        """Leaves the script's sampler or stream so that a further loop has another order."""
        cursor, variables = self.cursor, self.source.variables()
        if not cursor.first:
            return
        first, carried = json.loads(cursor.first), cursor.streams[0].carried
        with GlobalGenerators():
            variables.assign(first | carried.values)
            if cursor.index_in_epoch or not carried.values:  # Nobody has said how they ended.
                variables.seed(digest_of([cursor.first, cursor.steps]))
        if self.source.sets_epochs:
            variables.set_epochs(first, cursor.epoch + bool(cursor.index_in_epoch))


def _slots(streams: Sequence[StreamCursor]) -> Iterator[Slot]:
    """Each stream gives a batch in turn, until it has ended."""
    live = [(n, each) for n, each in enumerate(streams) if each.batches != each.length]
    for number in itertools.count(min((each.batches for _, each in live), default=0)):
        live = [(n, each) for n, each in live if each.length is None or number < each.length]
        if not live:
            return
        yield from ((number, n) for n, each in live if number >= each.batches)


def _locate(sizes: Iterable[int], positions: range) -> tuple[int, range]:
    """The batch that has these positions of a step, and where in it they are."""
    start = positions.start
    for index, size in enumerate(sizes):
        if start < size:
            return index, range(start, start + len(positions))
        start -= size
    raise IndexError(positions)


def _is_ahead(request: Request, cursor: Cursor) -> bool:
    is_this_pass = request.where[:2] == (cursor.first, cursor.epoch)
    return is_this_pass and request.number >= cursor.streams[request.stream].batches
