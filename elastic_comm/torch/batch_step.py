"""What the steps of `Elastic` and of `Replicas` have in common."""

import abc
from collections.abc import Iterator
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self

from elastic_comm.torch.schedule import Schedule
from elastic_comm.torch.weighting import Weighting
from elastic_comm.training.step import Step


class BatchStep(abc.ABC):
    """One attempt at a batch of a schedule."""

    def __init__(self, step: Step, schedule: Schedule) -> None:
        self.index = step.index
        self.epoch, self.index_in_epoch = divmod(step.index, schedule.steps_per_epoch)
        self.ends_epoch = self.index_in_epoch == schedule.steps_per_epoch - 1
        self.batch_size = len(schedule.samples(step.index))
        self._step = step
        self._weighting: Weighting
        self._inside = self._iterated = self._discarded = False
        self._in_micro_batch = self._finished = False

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

    def backward(self, loss: Any, count: Any = None) -> None:
        """In place of `loss.backward()`, for the present micro-batch's mean over `count` items.

        Without `count`, a cross-entropy counts by its labels, and any other loss by its samples.
        """
        if not self._in_micro_batch:
            raise RuntimeError("step.backward() belongs inside `for ... in step.batches()`")
        self._backward(loss, count)

    @abc.abstractmethod
    def _backward(self, loss: Any, count: Any) -> None: ...

    def discard(self) -> None:
        """Has every member do this step again. This rank may skip the rest of the block."""
        self._step.discard()
        self._discarded = True

    def stop(self) -> None:
        """Ends the loop on every member once this step has committed."""
        self._step.stop()

    def batches(self) -> Iterator[Any]:
        """This rank's micro-batches, perhaps none. After the last, each `.grad` is complete."""
        if not self._inside or self._iterated:
            raise RuntimeError("step.batches() must be called once, inside `with step`")
        self._iterated = True
        return self._batches()

    @abc.abstractmethod
    def _batches(self) -> Iterator[Any]: ...

    @abc.abstractmethod
    def _attempt(self) -> AbstractContextManager[None]:
        """What happens around the user's block."""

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
