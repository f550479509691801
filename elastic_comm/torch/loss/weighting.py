"""Weights each micro-batch's loss by its items, so that a step's gradient is that of its batch.

Gradients are added up by samples. What is done here is the rest: a micro-batch with more items to
a sample than the step has counts for more. How many the step has is known only at its end. So the
ranks first tell each other the counts of their first micro-batches, which is all there is to know
where each has one. Otherwise it is an estimate, which keeps the gradients near their true size in
narrow floats, and the sum is corrected at the end. The last step's counts serve as well for that,
and spare the ranks a wait.
"""

import contextlib
import functools
import math
import numbers
import threading
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from elastic_comm.errors import MismatchError
from elastic_comm.torch.data.schedule import MicroBatch, Schedule
from elastic_comm.torch.loss.terms import Term, silence, terms_of

TERMS_MAX = 63
_ALL = object()


class _Statistic(IntEnum):
    """What the ranks tell each other of each micro-batch at the end of a step."""

    ITEMS = 0
    SAMPLES = 1  # If it counts by those.
    LOSS = 2  # The sum over its items.
    LEFT_OUT = 3  # Items whose loss is 0 / 0, because one of its terms has none.
    MODE = 4  # 1 for training, and -1 for evaluation.


class Weighting:
    """For one attempt at a step. Every rank calls `announce` and then `finish`.

    `group` has the ranks of the step, of which those that `speak` each have micro-batches of their
    own. If `ordered`, no rank may wait for another's loss, and the caller applies `density`.
    An `estimate` of the items to a sample must be the same on all ranks. Where some ranks
    come late and have no share, `early` is the group of the others, and None on themselves.
    """

    def __init__(
        self,
        group: Any,
        schedule: Schedule,
        step: int,
        shares: int,
        *,
        contributes: bool = True,
        ordered: bool = False,
        estimate: float | None = None,
        early: Any = _ALL,
    ) -> None:
        self._early = group if early is _ALL else early
        self._group, self._contributes, self._ordered = group, contributes, ordered
        self._samples = len(schedule.samples(step))
        self.is_whole = schedule.micro_batch_size is None  # No rank has more than one.
        self.given = 1.0 if ordered else None if self.is_whole else estimate
        self._table = np.zeros((len(_Statistic), schedule.micro_batches(step, shares)))
        # Over all ranks' first micro-batches: the samples, and the items of each term.
        self._first: NDArray[np.float64] | None = None
        self._arrival: Any = None
        self._counts: list[float] = []  # This rank's part of those items.
        self._batch: MicroBatch | None = None
        self._losses: list[tuple[int, Any, float]] = []  # With no tensor where it is left out.
        self._factor: float | None = None  # Of the present micro-batch's first loss.
        self.density = 1.0  # Items to a sample in the present micro-batch, if `ordered`.
        self._has_loss = self._has_empty_term = False

    def open(self, batch: MicroBatch | None) -> None:
        """None stands for a turn that must count for nothing."""
        self._batch, self._factor, self.density = batch, None, 1.0

    def note_mode(self, training: bool) -> None:
        """The model's, at the end of the present micro-batch."""
        if self._batch is not None and self._group.size > 1:
            self._table[_Statistic.MODE, self._batch.number] = 1 if training else -1

    def announce(self, counts: list[float] | None = None) -> None:
        """Only the first call does anything. It must precede the step's other collectives."""
        if self._first is not None or self.given is not None:
            return
        self._first, self._counts = np.zeros(1 + TERMS_MAX), counts or []
        if counts and self._batch is not None and self._contributes:
            self._first[: 1 + len(counts)] = len(self._batch.indices), *counts
        if self._early is not None and self._early.size > 1:
            self._arrival = self._early.all_reduce(self._first, blocking=bool(counts))
            self._arrival = None if counts else self._arrival

    def _announced(self) -> NDArray[np.float64]:
        assert self._first is not None
        if self._arrival is not None:
            self._arrival.wait()
            self._arrival = None
        return self._first

    def _estimate(self) -> float:
        """Of the items to a sample in this step."""
        if self.given is not None:
            return self.given
        first = self._announced()
        items = first[1:].max()
        return float(items / (self._samples if self.is_whole else first[0])) if items else 1.0

    def backward(self, loss: Any, count: Any, scale: float = 1.0) -> None:
        """`scale` multiplies the gradient."""
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = list(loss.shape) if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise TypeError(f"step.backward() takes a tensor with one element, not {found}")
        count = None if count is None else checked_count(count)
        with self._weighted(loss, count) as (factor, items), intercepting(None):
            (loss if factor * scale == 1 else loss * (factor * scale)).backward()
        self._has_loss = True
        if self._batch is not None and self._contributes and items:
            value = None if self._has_empty_term else loss.detach()
            self._losses.append((self._batch.number, value, items))

    def plain_backward(self, loss: Any, run: Callable[[], None]) -> None:
        """For `loss.backward()` on a rank's whole share."""
        with self._weighted(loss, None) if self._batch else contextlib.nullcontext():
            run()

    @contextlib.contextmanager
    def _weighted(self, loss: Any, count: float | None) -> Iterator[tuple[float, float]]:
        """Gives the factor for the whole loss, and the items that its value stands for."""
        hooks: list[Any] = []
        self._has_empty_term = False
        try:
            if self._batch is None:
                self.announce()
                factor = items = 0.0
            elif count is None and self.is_whole:
                factor, items = 1.0, self._weigh_terms(loss, self._batch, hooks)
            else:
                factor, items = self._weigh_whole(loss, self._batch, count)
            if not factor:
                hooks += silence(loss)
            yield factor, items
        finally:
            for hook in hooks:
                hook.remove()

    def _weigh_terms(self, loss: Any, batch: MicroBatch, hooks: list[Any]) -> float:
        """With all counts known, each cross-entropy has its own, and the rest goes by samples."""
        terms: list[Term] = terms_of(loss, len(batch.indices), masked=True)[:TERMS_MAX]
        counts, is_first = [term.items for term in terms], self._first is None
        self._has_empty_term = not all(counts)
        self.announce(counts)
        totals = self._announced()[1:] if counts else np.zeros(1)
        for place, (term, count) in enumerate(zip(terms, counts, strict=True)):
            if not is_first:  # A later loss can count only by labels that an earlier one had.
                if count not in self._counts:
                    continue
                place = self._counts.index(count)
            part = count * self._samples / (totals[place] * len(batch.indices)) if count else 0.0
            if part != 1:
                hooks.append(term.scale(float(part)))
        if self._factor is None:
            self._factor, largest = 1.0, int(totals.argmax())
            self._note(batch, counts[largest] if largest < len(counts) else None)
        return self._items(batch)

    def _weigh_whole(
        self, loss: Any, batch: MicroBatch, count: float | None
    ) -> tuple[float, float]:
        if count is None and self._factor is not None:
            return self._factor, self._items(batch)  # A further term for the same items.
        if count is None and (terms := terms_of(loss, len(batch.indices))):
            counts = [term.items for term in terms]
            count, self._has_empty_term = max(counts), not all(counts)
        self.announce(None if count is None else [count])
        if self._ordered and count and not self._table[: _Statistic.LOSS, batch.number].any():
            self.density = count / len(batch.indices)
        factor = 1.0
        if count is not None:
            factor = count / len(batch.indices) / self.density / self._estimate()
        self._note(batch, count)
        self._factor = factor if self._factor is None else self._factor
        return factor, -len(batch.indices) if count is None else count

    def _note(self, batch: MicroBatch, count: float | None) -> None:
        if count is None:
            self._table[_Statistic.SAMPLES, batch.number] = len(batch.indices)
        else:
            self._table[_Statistic.ITEMS, batch.number] += count

    def _items(self, batch: MicroBatch) -> float:
        """Samples are negative, since how many items they stand for is not known yet."""
        items, samples = self._table[: _Statistic.LOSS, batch.number]
        return float(items or -samples)

    def finish(self) -> float:
        """Returns the factor that the summed gradients still need."""
        self.announce()
        if self._early is not self._group and self.given is None:
            self._group.all_reduce(self._announced(), op="max")  # The late ranks have zeros.
        estimate = self._estimate()
        if self._group.size > 1:
            self._enter_losses()
            # Each number comes from one rank, so the sums below have the same bits at any size.
            sums = self._group.all_reduce(
                np.append(self._table * self._contributes, self._has_loss)
            )
            self._table, self._has_loss = sums[:-1].reshape(self._table.shape), bool(sums[-1])
            _require_one_mode(self._table[_Statistic.MODE])
        counted = self._table[_Statistic.ITEMS].sum()
        if not counted or (self.is_whole and math.isclose(counted, self._announced()[1:].max())):
            return 1.0
        return estimate * self._samples / self._all_items()

    def items_to_a_sample(self) -> float:
        """After `finish`: an estimate for the next step."""
        return self._all_items() / self._samples or self._estimate()

    def _all_items(self) -> float:
        counted, by_samples = self._table[: _Statistic.LOSS].sum(axis=1)
        return float(counted + by_samples * self._estimate())

    def _enter_losses(self) -> None:
        """As late as can be, since it waits for a GPU."""
        for number, loss, items in self._losses:
            items = items if items > 0 else -items * self._estimate()
            if loss is None:
                self._table[_Statistic.LEFT_OUT, number] += items
            else:
                whole = loss.full_tensor() if hasattr(loss, "full_tensor") else loss
                self._table[_Statistic.LOSS, number] += float(whole) * items
        self._losses = []

    @property
    def loss(self) -> float | None:
        """After `finish`. None where no rank has called `backward`."""
        if not self._has_loss:
            return None
        self._enter_losses()
        items = self._all_items() - self._table[_Statistic.LEFT_OUT].sum()
        return float(self._table[_Statistic.LOSS].sum() / items) if items > 0 else math.nan


def _require_one_mode(modes: NDArray[np.float64]) -> None:
    if modes.min() < 0 < modes.max():
        raise MismatchError(
            f"the members differ in model.training: micro-batch {modes.argmin()} ran in evaluation "
            f"mode and micro-batch {modes.argmax()} in training mode; call model.train() after "
            "an evaluation"
        )


def checked_count(count: Any) -> float:
    if isinstance(count, torch.Tensor | np.ndarray) and math.prod(count.shape) == 1:
        count = count.item()
    if not isinstance(count, numbers.Real):
        raise TypeError(f"count must be one number, not {type(count).__name__}")
    if not 0 <= float(count) < math.inf:
        raise ValueError(f"count must be 0 or more, not {count}")
    return float(count)


_local = threading.local()


@contextlib.contextmanager
def intercepting(weighting: Weighting | None) -> Iterator[None]:
    """Sends this thread's plain `loss.backward()` through `weighting`."""
    if weighting is not None:
        _wrap_backward()
    outer, _local.weighting = getattr(_local, "weighting", None), weighting
    try:
        yield
    finally:
        _local.weighting = outer


@functools.cache
def _wrap_backward() -> None:
    """No hook of autograd's is shown the loss before its backward pass has begun."""
    backward = torch.autograd.backward

    @functools.wraps(backward)
    def wrapper(tensors: Any, grad_tensors: Any = None, *more: Any, **options: Any) -> None:
        run = functools.partial(backward, tensors, grad_tensors, *more, **options)
        weighting = getattr(_local, "weighting", None)
        loss = tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
        if weighting is None or not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            run()
            return
        with intercepting(None):  # Reentrant checkpointing comes back here.
            weighting.plain_backward(loss, run)

    torch.autograd.backward = torch.compiler.disable(wrapper)
