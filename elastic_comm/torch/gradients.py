"""Turns the gradients of each rank's micro-batches into the mean over the step's samples."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from elastic_comm.work import Work

Tensor = Any
Group = Any  # A communicator or a child of one.

BUCKET_BYTES = 25 << 20
# Kernels may add in another order where an array is aligned differently.
ALIGNMENT = 64  # In elements.


class Bucket:
    """Gradients of one type on one device, side by side."""

    def __init__(self, device: Any, dtype: Any) -> None:
        self.device, self.dtype = device, dtype
        self.offsets: dict[int, int] = {}  # By the parameter's number.
        self.length = 0
        self.flat: Tensor = None


class Gradients(ABC):
    """Takes each gradient from autograd as it appears, weights it, and adds it to its bucket.

    A step is `begin`, then `open` and `close` around each micro-batch, `finish`, and `end`. Every
    rank makes the same collectives, whatever its micro-batches were and whichever parameters they
    reached. `share` allocates host memory that peers can read in place.
    """

    def __init__(self, parameters: Sequence[Tensor], share: Callable[[int, Any], Tensor]) -> None:
        self.parameters, self._share = list(parameters), share
        self._forms, self._buckets = _forms(parameters), _fill_buckets(parameters)
        self._views: list[Tensor] = []
        self._group: Group = None
        self._weight: float | None = None  # Of the open micro-batch.
        self._written = [False] * len(self.parameters)
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._on_grad, number))
            for number, parameter in enumerate(self.parameters)
        ]

    def serves(self, parameters: Sequence[Tensor]) -> bool:
        """False once some are frozen or added, or the model has been cast or moved."""
        return self._forms == _forms(parameters)

    def begin(self, group: Group, micro_batches: int) -> None:
        """`micro_batches` counts those of all ranks."""
        self._group, self._weight = group, None
        self._written = [False] * len(self.parameters)

    def open(self, weight: float, last: bool) -> None:
        self._weight = weight

    def close(self) -> None:
        for number, parameter in enumerate(self.parameters):
            if parameter.grad is not None:  # Assigned by hand, which calls no hook.
                self._take(number, parameter)
        self._weight = None

    @abstractmethod
    def finish(self) -> None:
        """Sets each `.grad`, or leaves it None where no rank had one."""

    def end(self) -> None:
        self._group = None

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _on_grad(self, number: int, parameter: Tensor) -> None:
        if self._group is None:
            return
        if self._weight is None:
            raise RuntimeError(
                "backward() ran outside a micro-batch, so its gradients would not be shared; call "
                "it inside `for ... in step.batches()`, before the next micro-batch is asked for"
            )
        self._arrived(number, parameter)

    def _arrived(self, number: int, parameter: Tensor) -> None:
        self._take(number, parameter)

    def _take(self, number: int, parameter: Tensor) -> None:
        gradient, view = parameter.grad.detach(), self._views[number]
        if gradient.is_sparse:
            raise TypeError("Elastic needs dense gradients; build embeddings with sparse=False")
        if self._written[number]:
            view.add_(gradient, alpha=self._weight)
        else:
            torch.mul(gradient, self._weight, out=view)
            self._written[number] = True
        parameter.grad = None

    def _allocate(self, spare: int = 0) -> None:
        """Gives each bucket its memory, with `spare` elements after its last gradient."""
        self._views = [None] * len(self.parameters)
        for device, dtype in dict.fromkeys((each.device, each.dtype) for each in self._buckets):
            buckets = [b for b in self._buckets if (b.device, b.dtype) == (device, dtype)]
            lengths = [bucket.length + spare for bucket in buckets]
            if device.type == "cpu":
                memory = self._share(sum(lengths) * dtype.itemsize, torch.uint8).view(dtype).zero_()
            else:
                memory = torch.zeros(sum(lengths), dtype=dtype, device=device)
            for bucket, flat in zip(buckets, memory.split(lengths), strict=True):
                bucket.flat = flat
                for number, offset in bucket.offsets.items():
                    self._views[number] = _view_like(self.parameters[number], flat[offset:])

    def _zero_unwritten(self, bucket: Bucket) -> None:
        for number in bucket.offsets:
            if not self._written[number]:
                self._views[number].zero_()

    def _publish(self, used: Sequence[bool]) -> None:
        for parameter, view, is_used in zip(self.parameters, self._views, used, strict=True):
            parameter.grad = view if is_used else None


class Overlapped(Gradients):
    """Adds up locally, and all-reduces each bucket as the rank's last backward pass fills it."""

    def __init__(self, parameters: Sequence[Tensor], share: Callable[[int, Any], Tensor]) -> None:
        super().__init__(parameters, share)
        self._bucket_of = {n: i for i, bucket in enumerate(self._buckets) for n in bucket.offsets}
        gpu = next((bucket.device for bucket in self._buckets if bucket.device.type != "cpu"), None)
        self._side_stream = None if gpu is None else torch.cuda.Stream(gpu, priority=-1)
        self._streams: set[Any] = set()  # Those that have written to the buckets.
        self._works: list[Work] = []
        self._expected = set(range(len(self.parameters)))  # Those that the last step reached.
        self._awaited: list[set[int]] | None = None  # For each bucket, while buckets go early.
        self._seen: set[int] = set()
        self._late: set[int] = set()  # Their buckets had gone, so they are still in `.grad`.
        self._late_weight = 0.0
        self._repeats = False  # A micro-batch has given one parameter several gradients.
        self._untouched = False  # Autograd's own gradients are the result already.

    def begin(self, group: Group, micro_batches: int) -> None:
        super().begin(group, micro_batches)
        self._works, self._awaited, self._late, self._streams = [], None, set(), set()
        self._untouched = group.size == micro_batches == 1
        if not self._views and not self._untouched:
            self._allocate()

    def open(self, weight: float, last: bool) -> None:
        super().open(weight, last)
        if last and self._group.size > 1 and not self._repeats:
            self._awaited = [self._expected.intersection(b.offsets) for b in self._buckets]
            self._seen = set()

    def _arrived(self, number: int, parameter: Tensor) -> None:
        self._take(number, parameter)
        if self._awaited is None:
            return
        self._repeats |= number in self._seen
        self._seen.add(number)
        if parameter.is_cuda:
            # A hook runs on the stream of its parameter's forward pass, which need not be ours.
            self._streams.add(torch.cuda.current_stream(parameter.device))
        self._awaited[self._bucket_of[number]].discard(number)
        while len(self._works) < len(self._buckets) and not self._awaited[len(self._works)]:
            self._send_next()

    def _take(self, number: int, parameter: Tensor) -> None:
        if self._bucket_of[number] < len(self._works):
            assert self._weight is not None
            self._late.add(number)
            self._late_weight = self._weight
        elif not self._untouched:
            super()._take(number, parameter)

    def _send_next(self) -> None:
        bucket, side = self._buckets[len(self._works)], self._side_stream
        self._zero_unwritten(bucket)
        if side is None or not bucket.flat.is_cuda:
            self._works.append(self._group.all_reduce(real(bucket.flat), blocking=False))
            return
        for stream in self._streams | {torch.cuda.current_stream(bucket.device)}:
            side.wait_stream(stream)
        with torch.cuda.stream(side):
            self._works.append(self._group.all_reduce(real(bucket.flat), blocking=False))

    def finish(self) -> None:
        if self._group.size == 1:
            if not self._untouched:
                self._publish(self._written)
            return
        while len(self._works) < len(self._buckets):
            self._send_next()
        marks = np.zeros((2, len(self.parameters)), np.bool_)
        marks[0], marks[1, list(self._late)] = self._written, True
        self._group.all_reduce(marks, op="max")
        for work in self._works:
            work.wait()
        if self._side_stream is not None:
            torch.cuda.current_stream(self._side_stream.device).wait_stream(self._side_stream)
        for number in np.flatnonzero(marks[1]).tolist():
            self._add_late(number)
        used = marks[0] | marks[1]
        self._expected = set(np.flatnonzero(used).tolist())
        self._publish(used.tolist())

    def _add_late(self, number: int) -> None:
        view = self._views[number]
        late = torch.zeros(view.shape, dtype=view.dtype, device=view.device)
        if number in self._late:
            torch.mul(self.parameters[number].grad.detach(), self._late_weight, out=late)
        self._group.all_reduce(real(late))
        view.add_(late)


class Ordered(Gradients):
    """Adds the micro-batches up in the order of their numbers, as one process alone would.

    In each round every rank computes one micro-batch, and sends each peer a shard of the result.
    The owner of a shard adds what it gets in rank order. At the end the shards are gathered.
    """

    def __init__(self, parameters: Sequence[Tensor], share: Callable[[int, Any], Tensor]) -> None:
        super().__init__(parameters, share)
        self._size = 0  # Of the group that the memory is laid out for.
        self._sums: list[Tensor] = []
        self._received: dict[Any, Tensor] = {}
        self._added = self._micro_batches = 0
        self._used = np.zeros(len(self.parameters), np.bool_)

    def begin(self, group: Group, micro_batches: int) -> None:
        super().begin(group, micro_batches)
        self._added, self._micro_batches = 0, micro_batches
        self._used[:] = False
        if group.size != self._size:
            self._lay_out(group.size)

    def _lay_out(self, size: int) -> None:
        self._sums, self._received = [], {}
        # Shards are rounded up, and a little room saves allocating the buckets at each resize.
        if not self._views or len(self._buckets[0].flat) < self._buckets[0].length + size:
            self._allocate(spare=_round_up(size))
        self._sums = [b.flat.new_empty(-(-b.length // size)) for b in self._buckets]
        if size > 1:
            nbytes = size * max(shard.nbytes for shard in self._sums)
            for device in {bucket.device for bucket in self._buckets}:
                self._received[device] = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self._size = size

    def close(self) -> None:
        super().close()
        self._add_round()

    def _add_round(self) -> None:
        senders = min(self._size, self._micro_batches - self._added)
        for bucket, total in zip(self._buckets, self._sums, strict=True):
            if self._group.rank < senders:
                self._zero_unwritten(bucket)
            shards = bucket.flat[: self._size * len(total)]
            if self._size > 1:
                received = self._received[bucket.device][: shards.nbytes].view(bucket.dtype)
                self._group.all_to_all(real(shards), real(received))
                shards = received
            for number, shard in enumerate(shards.view(self._size, len(total))[:senders]):
                (total.add_ if self._added + number else total.copy_)(shard)
        self._added += senders
        self._used |= self._written
        self._written = [False] * len(self.parameters)

    def finish(self) -> None:
        while self._added < self._micro_batches:
            self._add_round()
        for bucket, total in zip(self._buckets, self._sums, strict=True):
            whole = bucket.flat[: self._size * len(total)]
            if self._size > 1:
                self._group.all_gather(real(total), real(whole))
            else:
                whole.copy_(total)
        self._publish(self._group.all_reduce(self._used, op="max").tolist())


def real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _forms(parameters: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(id(each), each.dtype, each.is_cuda, each.shape) for each in parameters]


def _round_up(length: int) -> int:
    return -(-length // ALIGNMENT) * ALIGNMENT


def _fill_buckets(parameters: Sequence[Tensor]) -> list[Bucket]:
    """Last parameters first, which is about the order in which backward reaches them."""
    buckets: list[Bucket] = []
    filling: dict[tuple[Any, Any], Bucket] = {}
    for number, parameter in reversed(list(enumerate(parameters))):
        kind = parameter.device, parameter.grad_dtype or parameter.dtype
        bucket = filling.get(kind)
        if bucket is None or (bucket.length + parameter.numel()) * kind[1].itemsize > BUCKET_BYTES:
            buckets.append(bucket := Bucket(*kind))
            filling[kind] = bucket
        bucket.offsets[number] = bucket.length
        bucket.length += _round_up(parameter.numel() or 1)
    # A bucket can go once its first parameter has a gradient.
    return sorted(buckets, key=lambda bucket: -min(bucket.offsets))


def _view_like(parameter: Tensor, flat: Tensor) -> Tensor:
    """Optimizers are fastest where a gradient has its parameter's strides."""
    strides = torch.empty_like(parameter, device="meta").stride()
    # Detached, since zero_grad(set_to_none=False) may detach it in place, which a view refuses.
    return flat.as_strided(parameter.shape, strides).detach()
