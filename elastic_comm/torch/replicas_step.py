"""One attempt at a step of `Replicas`."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from elastic_comm.errors import CommError
from elastic_comm.seeds import Use
from elastic_comm.torch.batch_step import BatchStep
from elastic_comm.torch.loader import Loader
from elastic_comm.torch.replicas_roster import Seat
from elastic_comm.torch.replicas_shards import Shards
from elastic_comm.torch.replicas_world import ReplicaWorld
from elastic_comm.torch.schedule import Schedule
from elastic_comm.torch.weighting import Weighting
from elastic_comm.training.step import Step


class Context(NamedTuple):
    """What all steps have in common."""

    world: ReplicaWorld
    shards: Shards
    schedule: Schedule
    loader: Loader
    device: Any
    position: int
    fsdp: int
    tp: int


class ReplicaStep(BatchStep):
    """Run `batches` and `backward` inside `with step`, and the optimizer if `step.committed`."""

    def __init__(self, step: Step, seat: Seat, context: Context) -> None:
        super().__init__(step, context.schedule)
        self._seat, self._context = seat, context
        self._weight = 0.0  # Of the present micro-batch.
        self._backward_calls = 0

    def _backward(self, loss: Any, count: Any) -> None:
        # FSDP2 takes the mean over its ranks, before anything else could weight a gradient.
        self._weighting.backward(loss, count, self._weight * self._context.fsdp)
        self._backward_calls += 1

    def _batches(self) -> Iterator[Any]:
        context, schedule = self._context, self._context.schedule
        first, size = self._seat.replica * context.fsdp, len(self._seat.replicas) * context.fsdp
        rank, data = first + context.position // context.tp, None
        share = schedule.share(self.index, rank, size)
        seated = context.world.child("seated", [r for each in self._seat.replicas for r in each])
        speaks = context.position % context.tp == 0
        self._weighting = Weighting(seated, schedule, self.index, size, speaks=speaks)
        # A replica's workers go in lockstep, so one with fewer runs one again, with no weight.
        longest = schedule.share(self.index, first, size)
        self._step.load = sum(len(batch.indices) for batch in longest)
        for turn in range(len(longest)):
            if error := context.world.comm.async_error():
                raise error.with_traceback(None)
            if turn < len(share):
                data = context.loader.load(share[turn], rank, size)
            elif not share:
                data = context.loader.load(schedule.share(self.index, 0, size)[0], 0, size)
            self._seed(Use.MICRO_BATCH, rank + turn * size)
            self._weight = share[turn].weight if turn < len(share) else 0.0
            self._weighting.open(share[turn] if turn < len(share) else None)
            self._backward_calls, self._in_micro_batch = 0, True
            yield data
            self._in_micro_batch = False
            self._weighting.note_mode(context.shards.model.training)
            if not self._inside:
                return
            if not self._backward_calls:
                raise RuntimeError(
                    "call step.backward(loss) for each micro-batch, in place of loss.backward()"
                )
        self._add_up()
        self._seed(Use.AFTER)
        self._finished = True

    def _seed(self, use: Use, number: int = 0) -> None:
        """Tensor-parallel workers must drop out alike, also where one of them has just joined."""
        self._context.schedule.seed_generators(self._context.device, use, self.index, number)

    def _add_up(self) -> None:
        context, correction = self._context, self._weighting.finish()
        column = [members[context.position] for members in self._seat.replicas]
        context.shards.end_step(
            lambda on_gpu: context.world.among("column", column, on_gpu=on_gpu), correction
        )

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        context = self._context
        context.shards.begin_step()
        try:
            with self._step, self._faults_first():
                if self.index == context.schedule.count - 1:
                    self._step.stop()
                self._inside = True
                yield
                if not self._finished and not self._discarded:
                    raise RuntimeError(
                        f"step {self.index} ended early; go through all of step.batches(), "
                        "or call step.discard()"
                    )
        finally:
            self._inside = self._in_micro_batch = False
        if self._step._committed:
            context.world.updating = True
        else:
            context.shards.undo_step()

    @contextlib.contextmanager
    def _faults_first(self) -> Iterator[None]:
        """PyTorch wraps some errors in its own. One that is the user's comes again in the redo."""
        try:
            yield
        except Exception as error:
            fault = self._context.world.comm.async_error()
            if isinstance(fault, CommError) and not isinstance(error, CommError):
                raise fault.with_traceback(None) from error
            raise
