"""One attempt at a step of `Replicas`."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.distributed.tensor import DTensor

from elastic_comm.errors import CommError
from elastic_comm.torch.batch_step import BatchStep
from elastic_comm.torch.loader import Loader, seed_generators
from elastic_comm.torch.replicas_roster import Seat
from elastic_comm.torch.replicas_shards import Shards
from elastic_comm.torch.replicas_world import ReplicaWorld
from elastic_comm.torch.schedule import Schedule, Use
from elastic_comm.training.steps import Step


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
        self._weight: float | None = None  # Of the present micro-batch.
        self._backward_calls = 0
        self._losses: list[Any] = []
        self._loss: float | None = None

    @property
    def loss(self) -> float:
        """The mean over all samples of the step."""
        if self._loss is None:
            raise RuntimeError("step.loss is known only after the loop over step.batches()")
        return self._loss

    def backward(self, loss: Any) -> None:
        """In place of `loss.backward()`, for the mean loss of the present micro-batch."""
        if self._weight is None:
            raise RuntimeError("step.backward() belongs inside `for ... in step.batches()`")
        # FSDP2 takes the mean over its ranks, before anything else could weight a gradient.
        (loss * (self._weight * self._context.fsdp)).backward()
        self._backward_calls += 1
        if self._weight:
            whole = loss.detach().full_tensor() if isinstance(loss, DTensor) else loss.detach()
            self._losses.append(whole.double() * self._weight)

    def _batches(self) -> Iterator[Any]:
        context, schedule = self._context, self._context.schedule
        first, size = self._seat.replica * context.fsdp, len(self._seat.replicas) * context.fsdp
        rank, data = first + context.position // context.tp, None
        share = schedule.share(self.index, rank, size)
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
            self._backward_calls = 0
            yield data
            self._weight = None
            if not self._inside:
                return
            if not self._backward_calls:
                raise RuntimeError(
                    "call step.backward(loss) for each micro-batch, in place of loss.backward()"
                )
        self._add_up()
        # An update that draws random numbers must do so alike in all replicas.
        self._seed(Use.AFTER, context.position // context.tp)

    def _seed(self, use: Use, number: int) -> None:
        """Tensor-parallel workers must drop out alike, also where one of them has just joined."""
        context = self._context
        seed_generators(context.schedule.seed_for(use, self.index, number), context.device)

    def _add_up(self) -> None:
        context, world, replicas = self._context, self._context.world, self._seat.replicas
        column = [members[context.position] for members in replicas]
        context.shards.end_step(lambda on_gpu: world.among("column", column, on_gpu=on_gpu))
        seated = world.child("seated", [rank for members in replicas for rank in members])
        own = np.array([float(sum(self._losses))])
        self._loss = float(seated.all_reduce(own)[0]) / context.tp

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
                if self._loss is None and not self._discarded:
                    raise RuntimeError(
                        f"step {self.index} ended early; go through all of step.batches(), "
                        "or call step.discard()"
                    )
        finally:
            self._inside, self._weight = False, None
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
