"""What the steps of `Elastic` and of `Replicas` have in common."""

import abc
import contextlib
import functools
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self

from elastic_comm.api.integration import Step, discard_trial, has_committed, name_samples
from elastic_comm.errors import CommError, MismatchError, Revoked
from elastic_comm.state.seeds import Use
from elastic_comm.torch.data.loader import named
from elastic_comm.torch.data.schedule import MicroBatch
from elastic_comm.torch.guard.inspection import Inspection, Team
from elastic_comm.torch.loop.progress import Progress
from elastic_comm.torch.loss.weighting import Weighting

# The second adds to gradients that exist, and is where PyTorch records a CUDA graph.
REHEARSED_MICRO_BATCHES = 2


class _Trial(CommError):
    """Ends the block as a fault would, so that the script never sees a gradient in doubt."""


class BatchStep(abc.ABC):
    """One attempt at a batch of a schedule, by the workers of `team`."""

    def __init__(self, step: Step, progress: Progress, team: Team, *, exact: bool = False) -> None:
        schedule, even = progress.schedule, progress.even
        self.index = step.index
        self.epoch, self.index_in_epoch, self.ends_epoch = schedule.place(step.index)
        self.batch_size = len(schedule.samples(step.index))
        self._step, self._progress, self._team = step, progress, team
        self.rehearsal = step.rehearsal
        if not (exact or step.rehearsal):
            even.begin(team, step.index)
        self._is_probe, self._inspection = even.is_probing, None
        if self._is_probe:
            self._inspection = Inspection(team, 0, (), progress.device, detailed=True)
        elif not step.rehearsal:
            self._inspection = progress.guard.plan(team, step.index)
        source = self._inspection.source if self._inspection else team.rank
        # The rank whose share this worker computes, among those that take samples.
        self._place = (own := team.share_of(source)) or 0, team.shares
        share = [] if own is None else even.share(team, step.index, own)
        self._share = share[:REHEARSED_MICRO_BATCHES] if step.rehearsal else share
        self._to_do = deque(batch for batch, _ in self._share)
        self._slices = {id(batch): part for batch, part in self._share if part}
        self._loaded: dict[int, Any] = {}  # By `load_ahead`, under the micro-batches' numbers.
        step.load = sum(len(batch.indices) for batch in self._to_do)
        self._weighting: Weighting
        self._open: MicroBatch | None = None
        self._discards = 0  # How often this rank has rejected this step, if that changes its seeds.
        self._inside = self._iterated = self._discarded = self._finished = self._was_trial = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.index} in epoch {self.epoch}>"

    @property
    def committed(self) -> bool:
        """The same answer on every member that goes on."""
        return self._step.committed

    @property
    def loss(self) -> float:
        """The mean of what all ranks gave to `backward`, over all items of the step."""
        if not self._finished:
            raise RuntimeError("step.loss is known only after the loop over step.batches()")
        if (loss := self._weighting.loss) is None:
            raise RuntimeError("step.loss needs step.backward(loss) in place of loss.backward()")
        return loss

    @property
    def weight(self) -> float:
        """The present micro-batch's part of the step's samples."""
        return self._micro_batch("weight").weight

    @property
    def indices(self) -> list[int]:
        """The present micro-batch's indices in the data set, or for a stream in the step."""
        return list(self._micro_batch("indices").indices)

    def _micro_batch(self, name: str) -> MicroBatch:
        if self._open is None:
            raise RuntimeError(f"step.{name} is known only inside `for ... in step.batches()`")
        return self._open

    def backward(self, loss: Any, count: Any = None) -> None:
        """In place of `loss.backward()`, for the present micro-batch's mean over `count` items.

        Without `count`, a cross-entropy counts by its labels, and any other loss by its samples.
        """
        if self._open is None:
            raise RuntimeError("step.backward() belongs inside `for ... in step.batches()`")
        with self._progress.even.backward(loss, count):
            self._backward(loss, count)

    def discard(self) -> None:
        """Has every member do this step again. This rank may skip the rest of the block."""
        self._step.discard()
        self._discarded = True

    def stop(self) -> None:
        """Ends the loop on every member. After the block, no further step commits."""
        self._step.stop()

    def load_ahead(self) -> list[Any]:
        """This rank's micro-batches at once, say to count labels. `batches` then yields them."""
        if not self._inside or self._iterated:
            raise RuntimeError("step.load_ahead() belongs in `with step`, before step.batches()")
        for batch in self._to_do:
            if batch.weight and batch.number not in self._loaded:
                name_samples(self._step, functools.partial(named, batch.indices))
                self._loaded[batch.number] = self._fetch(batch)
        return list(self._loaded.values())

    def batches(self) -> Iterator[Any]:
        """This rank's micro-batches, perhaps none. After the last, each `.grad` is complete."""
        if not self._inside or self._iterated:
            raise RuntimeError("step.batches() must be called once, inside `with step`")
        self._iterated = True
        return self._batches()

    def _batches(self) -> Iterator[Any]:
        while self._inside and self._to_do:
            self._close_micro_batch()
            self._raise_fault()
            name_samples(self._step, functools.partial(named, self._to_do[0].indices))
            batch, loaded = self._to_do[0], self._loaded
            data = loaded.pop(batch.number) if batch.number in loaded else self._fetch(batch)
            self._open = batch = self._to_do.popleft()
            self._progress.seed(Use.MICRO_BATCH, self.index, self._redraws << 32 | batch.number)
            self._begin_micro_batch(batch)
            self._weighting.open(batch if batch.weight else None)
            buffers, is_slice = self._progress.state.buffers.tensors, id(batch) in self._slices
            self._progress.even.begin_micro_batch(batch, data, buffers, is_slice=is_slice)
            yield data
        if self._inside:
            self._finish()

    def _fetch(self, batch: MicroBatch) -> Any:
        part = self._slices.get(id(batch))
        return self._progress.even.load(part, *self._place) if part else self._load(batch)

    @property
    def _redraws(self) -> int:
        """Another rank's work is done with that rank's random numbers."""
        inspection = self._inspection
        return inspection.discards if inspection and inspection.shift else self._discards

    def _raise_fault(self) -> None:
        """Spares the micro-batches of a step that is lost already."""
        if error := self._progress.comm.async_error():
            raise error.with_traceback(None)

    def _close_micro_batch(self) -> None:
        batch, self._open = self._open, None
        if batch is not None:
            self._progress.even.end_micro_batch()
            self._weighting.note_mode(self._progress.state.model.training)
            self._end_micro_batch(batch)
            self._weighting.open(None)

    def _finish(self) -> None:
        if self._to_do:
            self._raise_fault()
            raise RuntimeError(
                f"step {self.index} ended with {len(self._to_do)} of this rank's micro-batches "
                "unused; go through all of step.batches(), or call step.discard()"
            )
        self._close_micro_batch()
        name_samples(self._step, None)
        self._reduce()
        if not self._stands():
            discard_trial(self._step)
            self._was_trial = True
            raise _Trial(f"step {self.index} is computed again, to compare the workers' results")
        self._progress.seed(Use.AFTER, self.index)
        self._finished = True

    def _stands(self) -> bool:
        """Collective. Whether the script may have this attempt's gradients."""
        progress, inspection = self._progress, self._inspection
        if self._is_probe and inspection:
            progress.even.end_probe(self._team, inspection.own.result())
            return False
        if inspection:
            samples = [index for x, _ in self._share if x.weight for index in x.indices]
            has_scaler = any(each.is_enabled() for each in progress.state.scalers)
            if not progress.guard.stands(inspection, samples, self._redraws, has_scaler=has_scaler):
                return False
        if progress.even.is_watching:
            progress.even.end_watched_step(self._team)
        return True

    @contextlib.contextmanager
    def _probing(self) -> Iterator[None]:
        """A script need not work with slices, so what it raises then only has the step redone."""
        progress = self._progress
        try:
            with progress.even.noting_precision(progress.state.parameters.all()):
                yield
        except (CommError, MismatchError):
            raise
        except Exception as error:
            progress.even.refuse(f"a slice of one raised {type(error).__name__}")
            raise Revoked(f"a slice of a micro-batch raised {type(error).__name__}") from error

    @abc.abstractmethod
    def _load(self, batch: MicroBatch) -> Any: ...

    @abc.abstractmethod
    def _begin_micro_batch(self, batch: MicroBatch) -> None: ...

    @abc.abstractmethod
    def _backward(self, loss: Any, count: Any) -> None: ...

    @abc.abstractmethod
    def _end_micro_batch(self, batch: MicroBatch) -> None: ...

    @abc.abstractmethod
    def _reduce(self) -> None:
        """Completes the gradients, and makes the buffers alike."""

    @abc.abstractmethod
    def _computing(self) -> AbstractContextManager[None]:
        """What happens around the user's block, before the vote."""

    @abc.abstractmethod
    def _settle(self) -> None:
        """After the vote, or in its place."""

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        state, schedule, began = self._progress.state, self._progress.schedule, False
        try:
            with self._step:
                state.buffers.remember()
                began = True
                if schedule.runs_out(self.index):
                    self._step.stop()
                probing = self._probing() if self._is_probe else contextlib.nullcontext()
                with (
                    contextlib.suppress(_Trial),
                    probing,
                    self._computing(),
                    state.refusing_updates(),
                ):
                    self._inside = True
                    try:
                        yield
                        if not (self._finished or self._discarded or self._was_trial):
                            self._finish()
                    finally:
                        self._progress.even.stop_tracing()
        finally:
            self._inside, self._open = False, None
            if has_committed(self._step):
                schedule.commit(self.index)
            self._settle()
            if began and not has_committed(self._step):
                state.undo_step()

    def __enter__(self) -> Self:
        self._block = self._attempt()
        self._block.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        return bool(self._block.__exit__(kind, error, tb))
