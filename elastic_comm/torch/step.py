"""One attempt at a step of `Elastic`."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NamedTuple

from elastic_comm.communicator import Communicator
from elastic_comm.errors import JobEnded, Released, Timeout
from elastic_comm.seeds import Use
from elastic_comm.torch.batch_step import BatchStep
from elastic_comm.torch.buffers import Buffers
from elastic_comm.torch.gradients import Gradients
from elastic_comm.torch.loader import Loader
from elastic_comm.torch.schedule import MicroBatch, Schedule
from elastic_comm.torch.weighting import Weighting, intercepting
from elastic_comm.training.step import Step

# They end a loop, but leave its state whole.
ENDINGS = (Released, JobEnded, Timeout)


class Context(NamedTuple):
    """What all steps of a loop have in common."""

    comm: Communicator
    model: Any
    schedule: Schedule
    loader: Loader
    buffers: Buffers
    exact: bool
    gpu: Any
    on_ending: Callable[[], None]

    def seed(self, use: Use, step: int = 0, number: int = 0) -> None:
        self.schedule.seed_generators(self.gpu, use, step, number)


class ElasticStep(BatchStep):
    """Run `batches` inside `with step`, and the optimizer after it if `step.committed`."""

    def __init__(
        self, step: Step, context: Context, gradients: Gradients, last: "ElasticStep | None"
    ) -> None:
        super().__init__(step, context.schedule)
        # How often this rank has rejected this step. The same random numbers would fail again.
        self._discards: int = 0
        if last is not None and not last._step._committed and not context.exact:
            self._discards = last._discards + last._discarded
        self._context, self._gradients = context, gradients
        self._place = context.comm.rank, context.comm.size
        self._to_do = deque(context.schedule.share(step.index, *self._place))
        step.load = sum(len(batch.indices) for batch in self._to_do)
        self._open: MicroBatch | None = None
        # Only after a commit in this very group is it sure that all ranks know the same.
        follows = last is not None and last._step._committed and last._step._group is step._group
        self._weighting = Weighting(
            context.comm,
            context.schedule,
            step.index,
            self._place[1],
            ordered=context.exact,
            estimate=last._weighting.items_to_a_sample()
            if last and follows and self._place[1] > 1
            else None,
        )

    @property
    def weight(self) -> float:
        """The present micro-batch's part of the step's samples."""
        return self._micro_batch("weight").weight

    @property
    def indices(self) -> list[int]:
        """Where in the data set the present micro-batch comes from."""
        return list(self._micro_batch("indices").indices)

    def _micro_batch(self, name: str) -> MicroBatch:
        if self._open is None:
            raise RuntimeError(f"step.{name} is known only inside `for ... in step.batches()`")
        return self._open

    def share(self, count: int) -> slice:
        """This rank's slice of `range(count)`, for work of the user's own."""
        return self._step.share(count)

    def _batches(self) -> Iterator[Any]:
        while self._inside and self._to_do:
            self._close_micro_batch()
            self._raise_fault()
            batch = self._to_do[0]
            data = self._context.loader.load(batch, *self._place)
            self._open = self._to_do.popleft()
            self._context.seed(Use.MICRO_BATCH, self.index, self._discards << 32 | batch.number)
            self._gradients.open(batch.weight, last=not self._to_do)
            self._weighting.open(batch)
            self._in_micro_batch = True
            yield data
        if self._inside:
            self._finish()

    def _backward(self, loss: Any, count: Any) -> None:
        self._weighting.backward(loss, count)

    def _raise_fault(self) -> None:
        """Spares the micro-batches of a step that is lost already."""
        if error := self._context.comm.async_error():
            raise error.with_traceback(None)

    def _close_micro_batch(self) -> None:
        batch, self._open = self._open, None
        if batch is None:
            return
        self._in_micro_batch = False
        self._weighting.note_mode(self._context.model.training)
        self._gradients.close()
        self._weighting.open(None)
        if self._context.exact:
            if batch.number == 0:
                self._context.buffers.keep()
            self._context.buffers.restore()

    def _finish(self) -> None:
        comm, buffers = self._context.comm, self._context.buffers
        if self._to_do:
            self._raise_fault()
            raise RuntimeError(
                f"step {self.index} ended with {len(self._to_do)} of this rank's micro-batches "
                "unused; go through all of step.batches(), or call step.discard()"
            )
        self._close_micro_batch()
        self._gradients.finish()
        if self._context.exact:
            buffers.spread(comm)
        elif comm.size > 1:
            buffers.keep()
            buffers.spread(comm)
        else:
            buffers.tensors()  # What would fail in a group fails alone too.
        self._context.seed(Use.AFTER, self.index)
        self._finished = True

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        context, began = self._context, False
        try:
            with self._step:
                context.buffers.remember()
                count = context.schedule.micro_batches(self.index, context.comm.size)
                self._gradients.begin(context.comm, count, self._weighting)
                self._inside = began = True
                is_cut = self._weighting.is_whole and context.comm.size > 1
                with intercepting(self._weighting if is_cut else None):
                    yield
                if not self._finished and not self._discarded:
                    self._finish()
        finally:
            self._inside, self._in_micro_batch, self._open = False, False, None
            self._gradients.end()
            if began and not self._step._committed:
                context.buffers.restore()
                for parameter in self._gradients.parameters:
                    parameter.grad = None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> bool:
        try:
            swallowed = super().__exit__(kind, error, tb)
        except ENDINGS:
            self._context.on_ending()
            raise
        if not swallowed and isinstance(error, ENDINGS):
            self._context.on_ending()
        return swallowed
