"""Turns the gradients of each rank's micro-batches into the mean over the step's samples."""

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from elastic_comm.backend.work import Work
from elastic_comm.torch.elastic.buckets import ALIGNMENT, Bucket, plan_buckets, round_up, view_like
from elastic_comm.torch.loss.weighting import Weighting

Tensor = Any
Group = Any  # A communicator or a child of one.

# Up to here a second pass over a bucket costs less than a call for each gradient.
CACHED_BYTES = 4 << 20
_CLEARED = (
    "gradients were cleared inside `for ... in step.batches()`, which loses micro-batches; "
    "remove zero_grad(), since Elastic clears them before each step"
)


class Gradients(ABC):
    """Moves what autograd leaves in `.grad` to buckets, weighted, and puts the mean in its place.

    A step is `begin`, then `open` and `close` around each micro-batch, `finish`, and `end`. Every
    rank makes the same collectives, whatever its micro-batches were and whichever parameters they
    reached. `share` allocates host memory that peers can read in place.
    """

    def __init__(self, parameters: Sequence[Tensor], share: Callable[[int, Any], Tensor]) -> None:
        self.parameters, self._share = list(parameters), share
        self._forms, self._buckets = _forms(parameters), plan_buckets(parameters)
        self._views: list[Tensor] = []
        self._group: Group = None
        self._weighting: Weighting
        self._weight = 1.0  # What `.grad` has yet to be multiplied by.
        self._used = np.zeros(len(self.parameters), np.bool_)
        self._on_grad: Callable[[int, Tensor], None] | None = None
        self._latest: int | None = None  # The parameter that backward has reached last.
        self._written: tuple[int, Tensor, int] | None = None  # Its gradient, at which version.
        self._is_open = False
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._hook, number))
            for number, parameter in enumerate(self.parameters)
        ]

    def serves(self, parameters: Sequence[Tensor]) -> bool:
        """False once some are frozen or added, or the model has been cast or moved."""
        return self._forms == _forms(parameters)

    def make_room(self) -> None:
        """Allocates now what the first step would."""
        if not self._views:
            self._allocate(ALIGNMENT)

    def begin(self, group: Group, micro_batches: int, weighting: Weighting) -> None:
        """`micro_batches` counts those of all ranks."""
        self._group, self._on_grad, self._latest = group, _refuse, None
        self._weighting, self._written = weighting, None
        self._used[:] = False

    def open(self, weight: float, last: bool) -> None:
        self._weight, self._on_grad, self._is_open = weight, None, True

    def close(self) -> None:
        self._on_grad, self._is_open = _refuse, False
        self._refuse_zeroing()
        number, self._latest = self._latest, None
        if number is not None and self.parameters[number].grad is None and not self._used[number]:
            raise RuntimeError(_CLEARED)

    @abstractmethod
    def finish(self) -> None:
        """Sets each `.grad`, or leaves it None where no rank had one."""

    def end(self) -> None:
        self._on_grad, self._written, self._is_open = None, None, False

    def _refuse_zeroing(self, reached: int | None = None) -> None:
        """As by `zero_grad(set_to_none=False)`. Backward has just `reached` that parameter."""
        if (written := self._written) is None:
            return
        number, gradient, version = written
        if self.parameters[number].grad is gradient:
            changes = gradient._version - version
            if changes > 1 if number == reached else changes and not gradient.any():
                raise RuntimeError(_CLEARED)
            self._written = number, gradient, gradient._version

    def release(self) -> None:
        """Lets go of the parameters, and of the buckets' memory."""
        for hook in self._hooks:
            hook.remove()
        for parameter, view in zip(self.parameters, self._views, strict=False):
            grad = parameter.grad
            if grad is not None and view.is_cpu and grad.is_set_to(view):
                parameter.grad = grad.clone()  # Or it would keep shared memory mapped.
        self._views, self._buckets = [], []

    def _hook(self, number: int, parameter: Tensor) -> None:
        self._latest = number
        if (grad := parameter.grad) is not None and (grad.is_conj() or grad.is_neg()):
            parameter.grad = (
                grad.resolve_conj().resolve_neg()
            )  # Fused operations refuse such views.
        if self._is_open and (grad := parameter.grad) is not None:
            self._refuse_zeroing(number)
            self._written = number, grad, grad._version
        if self._on_grad is not None:
            self._on_grad(number, parameter)

    def _present(self) -> list[Tensor]:
        found = [grad for parameter in self.parameters if (grad := parameter.grad) is not None]
        _require_dense(found)
        return found

    def _scale(self, factor: float) -> None:
        if (gradients := self._present()) and factor != 1:
            with torch.no_grad():
                torch._foreach_mul_(gradients, factor)
            if self._written is not None:
                self._written = *self._written[:2], self._written[1]._version

    def _fill(self, bucket: Bucket) -> list[Tensor]:
        """Returns the gradients that it has taken from their parameters."""
        views, gradients = [], []
        for number in bucket.offsets:
            parameter = self.parameters[number]
            if (gradient := parameter.grad) is None:
                self._views[number].zero_()
            else:
                views.append(self._views[number])
                gradients.append(gradient)
                parameter.grad, self._used[number] = None, True
        _require_dense(gradients)
        with torch.no_grad():
            if bucket.flat.is_cpu and bucket.flat.nbytes > CACHED_BYTES:
                for view, gradient in zip(views, gradients, strict=True):
                    torch.mul(gradient, self._weight, out=view)
            elif views:
                torch._foreach_copy_(views, gradients)
                bucket.flat.mul_(self._weight)
        return gradients

    def _allocate(self, spare: int) -> None:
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
                    self._views[number] = view_like(self.parameters[number], flat[offset:])

    def _publish(self, used: Sequence[bool]) -> None:
        for parameter, view, is_used in zip(self.parameters, self._views, used, strict=True):
            # An alias, since `grad.data = ...` and `model.to()` would take the view off its bucket.
            parameter.grad = view.detach() if is_used else None
        if (correction := self._weighting.finish()) != 1:
            self._scale(correction)


class Overlapped(Gradients):
    """Adds up locally, and all-reduces each bucket as the rank's last backward pass fills it."""

    def __init__(self, parameters: Sequence[Tensor], share: Callable[[int, Any], Tensor]) -> None:
        super().__init__(parameters, share)
        self._bucket_of = {n: i for i, bucket in enumerate(self._buckets) for n in bucket.offsets}
        gpu = next((bucket.device for bucket in self._buckets if bucket.device.type != "cpu"), None)
        self._side_stream = None if gpu is None else torch.cuda.Stream(gpu, priority=-1)
        self._streams: set[Any] = set()  # Those on which this backward pass has left gradients.
        self._works: list[Work] = []
        self._expected = set(range(len(self.parameters)))  # Those that the last step reached.
        self._awaited: list[set[int]] = []  # For each bucket.
        self._repeats = False  # A micro-batch has given one parameter several gradients.
        self._opened = False
        self._witness: tuple[int, Tensor] | None = None  # A gradient that must go on adding up.
        self._lock = threading.Lock()  # Autograd has a thread for the CPU, and one for the GPU.

    def begin(self, group: Group, micro_batches: int, weighting: Weighting) -> None:
        super().begin(group, micro_batches, weighting)
        self._works, self._streams, self._opened, self._witness = [], set(), False, None
        if group.size > 1:
            self.make_room()

    def release(self) -> None:
        super().release()
        self._works, self._witness = [], None

    def open(self, weight: float, last: bool) -> None:
        if self._opened and weight != self._weight:
            self._scale(self._weight / weight)
        super().open(weight, last)
        self._opened = True
        if last and self._group.size > 1 and len(self._buckets) > 1 and not self._repeats:
            self._awaited = [self._expected.intersection(b.offsets) for b in self._buckets]
            self._on_grad = self._send_what_is_ready

    def close(self) -> None:
        latest = self._latest
        super().close()
        if self._witness is not None and not self._used[self._witness[0]]:
            now = self.parameters[self._witness[0]].grad
            # With create_graph, autograd adds out of place.
            if now is not self._witness[1] and (now is None or not now.requires_grad):
                raise RuntimeError(_CLEARED)
        self._witness = None if latest is None else (latest, self.parameters[latest].grad)

    def _send_what_is_ready(self, number: int, parameter: Tensor) -> None:
        with self._lock:
            if parameter.is_cuda:
                # A hook runs on the stream of its parameter's forward pass, which need not be ours.
                self._streams.add(torch.cuda.current_stream(parameter.device))
            self._awaited[self._bucket_of[number]].discard(number)
            # The last one has nothing left to hide behind.
            while len(self._works) < len(self._buckets) - 1 and not self._awaited[len(self._works)]:
                self._send_next()

    def _send_next(self) -> None:
        self._weighting.announce()
        bucket, side = self._buckets[len(self._works)], self._side_stream
        if side is None or bucket.flat.is_cpu:
            self._fill(bucket)
            self._works.append(self._group.all_reduce(real(bucket.flat), blocking=False))
            return
        stream = torch.cuda.current_stream(bucket.device)
        for other in (others := self._streams - {stream}):
            stream.wait_stream(other)
        gradients = self._fill(bucket)
        for gradient in gradients if others else ():
            gradient.record_stream(stream)
        side.wait_stream(stream)
        with torch.cuda.stream(side):
            self._works.append(self._group.all_reduce(real(bucket.flat), blocking=False))

    def finish(self) -> None:
        self._witness = None
        if self._group.size == 1:
            self._scale(self._weight * self._weighting.finish())
            return
        self._weighting.announce()
        while len(self._works) < len(self._buckets) - 1:
            self._send_next()
        self._fill(last := self._buckets[-1])
        if self._side_stream is not None:
            torch.cuda.current_stream(self._side_stream.device).wait_stream(self._side_stream)
        self._group.all_reduce(real(last.flat))  # On this thread, which saves waking another.
        # What is in `.grad` now came after its bucket had gone.
        marks = np.array([self._used, [each.grad is not None for each in self.parameters]])
        used, late = self._group.all_reduce(marks, op="max")
        for work in self._works:
            work.wait()
        for number in np.flatnonzero(late).tolist():
            self._repeats |= number in self._expected
            self._add_late(number)
        self._expected = set(np.flatnonzero(used | late).tolist())
        self._publish((used | late).tolist())

    def _add_late(self, number: int) -> None:
        view, gradient = self._views[number], self.parameters[number].grad
        late = torch.zeros(view.shape, dtype=view.dtype, device=view.device)
        if gradient is not None:
            late.add_(gradient.detach(), alpha=self._weight)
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

    def begin(self, group: Group, micro_batches: int, weighting: Weighting) -> None:
        super().begin(group, micro_batches, weighting)
        self._added, self._micro_batches = 0, micro_batches
        if group.size != self._size:
            self._lay_out(group.size)

    def _lay_out(self, size: int) -> None:
        self._sums, self._received = [], {}
        # Shards are rounded up, and a little room saves allocating the buckets at each resize.
        if not self._views or len(self._buckets[0].flat) < self._buckets[0].length + size:
            self._allocate(spare=round_up(size))
        self._sums = [b.flat.new_empty(-(-b.length // size)) for b in self._buckets]
        if size > 1:
            nbytes = size * max(shard.nbytes for shard in self._sums)
            for device in {bucket.device for bucket in self._buckets}:
                self._received[device] = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self._size = size

    def close(self) -> None:
        super().close()
        self._weight *= self._weighting.density
        self._add_round()

    def release(self) -> None:
        super().release()
        self._sums, self._received = [], {}

    def _add_round(self) -> None:
        senders = min(self._size, self._micro_batches - self._added)
        for bucket, total in zip(self._buckets, self._sums, strict=True):
            if self._group.rank < senders:
                self._fill(bucket)
            shards = bucket.flat[: self._size * len(total)]
            if self._size > 1:
                received = self._received[bucket.device][: shards.nbytes].view(bucket.dtype)
                self._group.all_to_all(real(shards), real(received))
                shards = received
            for number, shard in enumerate(shards.view(self._size, len(total))[:senders]):
                (total.add_ if self._added + number else total.copy_)(shard)
        self._added += senders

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


def _refuse(*_: object) -> None:
    raise RuntimeError(
        "backward() ran outside a micro-batch, so its gradients would not be shared; call it "
        "inside `for ... in step.batches()`, before the next micro-batch is asked for"
    )


def _require_dense(gradients: list[Tensor]) -> None:
    if any(gradient.is_sparse for gradient in gradients):
        raise TypeError("Elastic needs dense gradients; build embeddings with sparse=False")


def _forms(parameters: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(id(each), each.dtype, each.is_cuda, each.shape) for each in parameters]
