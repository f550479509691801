"""Adds up the gradients of each shard over the replicas, while the last backward pass runs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from elastic_comm.api.integration import Work
from elastic_comm.torch.guard.summary import Summariser
from elastic_comm.torch.replicas.sharding import local

Tensor = Any
Column = Callable[[bool], Any]  # The workers with the same shards, for the GPU or the host.

# Shards below this size travel together, and larger ones where they lie.
BUCKET_BYTES = 8 << 20


class _Sent(NamedTuple):
    work: Work
    flat: Tensor
    gradients: dict[int, Tensor]  # By their parameter's number.


class Exchange:
    """A step is `begin`, `overlap` before the last micro-batch, `finish`, and `end`.

    All workers of a column make the same calls, whichever parameters their losses have reached.
    All workers of a replica make them at the same points among FSDP2's own, as a GPU requires.
    """

    def __init__(self, replica_size: int, device_type: str) -> None:
        self._replica_size, self._device_type = replica_size, device_type
        self._parameters: list[Tensor] = []
        self._buckets: list[list[int]] = []
        self._bucket_of: dict[int, int] = {}
        self._hooks: list[Any] = []
        self._assignment: object = None
        self._summariser: Summariser | None = None
        self._expected: set[int] = set()  # Those that the last step reached.
        self._repeats = False  # A micro-batch has given one parameter several gradients.
        self._used = np.zeros(0, np.bool_)
        self._column: Column = _no_column
        self._before_sending: Callable[[], None] = lambda: None
        self._awaited: list[set[int]] | None = None  # For each bucket, while it overlaps.
        self._sent: list[_Sent] = []
        self._side_stream = torch.cuda.Stream(priority=-1) if device_type == "cuda" else None
        self._streams: set[Any] = set()  # Those on which gradients have been made.
        self._lock = threading.Lock()

    def begin(
        self,
        parameters: Sequence[Tensor],
        column: Column,
        assignment: object,
        summariser: Summariser | None,
    ) -> None:
        """`summariser` gets this worker's shards as they were before the exchange."""
        self._summariser = summariser
        trained = [each for each in parameters if each.requires_grad]
        if list(map(id, trained)) != list(map(id, self._parameters)):
            self._plan(trained)
        if assignment is not self._assignment:  # A newcomer knows nothing of earlier steps.
            self._assignment, self._expected = assignment, set(self._bucket_of)
            self._repeats = False
        self._column, self._used = column, np.zeros(len(trained), np.bool_)

    def _plan(self, trained: list[Tensor]) -> None:
        self.release()
        self._parameters, self._buckets = trained, _plan_buckets(trained, self._replica_size)
        self._bucket_of = {n: index for index, bucket in enumerate(self._buckets) for n in bucket}
        self._expected = set(self._bucket_of)
        # FSDP2 calls these after its reduce-scatter. A gradient that it offloads is not there yet.
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._reach, number))
            for number, parameter in enumerate(trained)
            if parameter.device.type == self._device_type
        ]

    def overlap(self, before_sending: Callable[[], None]) -> None:
        # A gradient that is to be compared must not be added up in two parts.
        is_compared = self._summariser is not None and self._summariser.is_detailed
        if self._column(False).size > 1 and not self._repeats and not is_compared:
            self._awaited = [self._expected.intersection(bucket) for bucket in self._buckets]
            self._before_sending = before_sending

    def _reach(self, number: int, parameter: Tensor) -> None:
        if (awaited := self._awaited) is None:
            return
        with self._lock:
            if self._side_stream is not None:
                self._streams.add(torch.cuda.current_stream())
            awaited[self._bucket_of[number]].discard(number)
            # The last one has nothing left to hide behind.
            while len(self._sent) < len(self._buckets) - 1 and not awaited[len(self._sent)]:
                self._before_sending()
                self._send_next()

    def _send_next(self) -> None:
        """It takes the gradients away, so that nothing adds to them while they travel."""
        gradients = {}
        for number in self._buckets[len(self._sent)]:
            parameter = self._parameters[number]
            self._used[number] = parameter.grad is not None
            gradients[number] = _take(parameter)
        shards = [_shard(each) for each in gradients.values()]
        with self._aside(), torch.no_grad():
            flat = shards[0] if len(shards) == 1 else torch.cat([x.reshape(-1) for x in shards])
            self._summarise([flat])
            work = self._column(flat.is_cuda).all_reduce(_real(flat), blocking=False)
        self._sent.append(_Sent(work, flat, gradients))

    def _summarise(self, shards: Sequence[Tensor]) -> None:
        if self._summariser is not None:
            self._summariser.add_all(shards)

    def _aside(self) -> contextlib.AbstractContextManager[Any]:
        if (side := self._side_stream) is None:
            return contextlib.nullcontext()
        for stream in self._streams | {torch.cuda.current_stream()}:
            side.wait_stream(stream)
        aside: contextlib.AbstractContextManager[Any] = torch.cuda.stream(side)
        return aside

    def finish(self) -> None:
        """Sets each `.grad` to the column's sum, or leaves it None where no worker had one."""
        self._awaited, parameters = None, self._parameters
        if self._column(False).size == 1:
            for parameter in parameters:
                parameter.grad = None if parameter.grad is None else _take(parameter)
            self._summarise(self.shards())
            return
        while len(self._sent) < len(self._buckets):
            self._send_next()
        # What is in `.grad` now came after its bucket had gone.
        marks = np.array([self._used, [each.grad is not None for each in parameters]])
        used, late = self._column(False).all_reduce(marks, op="max")
        totals = self._collect()
        for number in np.flatnonzero(late).tolist():
            self._repeats |= number in self._expected
            shard = _shard(_take(parameters[number]))
            self._summarise([shard])
            self._column(shard.is_cuda).all_reduce(_real(shard))
            _shard(totals[number]).add_(shard)
        self._expected = set(np.flatnonzero(used | late).tolist())
        for number in self._expected:
            parameters[number].grad = totals[number]

    def _collect(self) -> dict[int, Tensor]:
        if self._side_stream is not None:
            torch.cuda.current_stream().wait_stream(self._side_stream)
        totals: dict[int, Tensor] = {}
        for work, flat, gradients in self._sent:
            work.wait()
            totals |= gradients
            if len(gradients) > 1:
                shards = [_shard(each) for each in gradients.values()]
                sums = zip(flat.split([x.numel() for x in shards]), shards, strict=True)
                torch._foreach_copy_(shards, [total.view(x.shape) for total, x in sums])
        self._sent = []
        return totals

    def shards(self) -> list[Tensor]:
        """Of the gradients that are in their parameters."""
        return [_shard(each.grad) for each in self._parameters if each.grad is not None]

    def end(self) -> None:
        self._awaited, self._sent, self._streams, self._summariser = None, [], set(), None
        self._column, self._before_sending = _no_column, lambda: None

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._parameters, self._hooks = [], []


def _no_column(on_gpu: bool) -> Any:
    raise RuntimeError("gradients cross between replicas only within a step")


def _plan_buckets(parameters: Sequence[Tensor], replica_size: int) -> list[list[int]]:
    """Last parameters first. It goes by whole shapes, which are the same at every position."""
    buckets: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}
    for number, parameter in reversed(list(enumerate(parameters))):
        kind = parameter.dtype, parameter.device.type
        nbytes = parameter.numel() * parameter.element_size() // replica_size
        if nbytes >= BUCKET_BYTES:
            buckets.append([number])
            continue
        bucket, filled = filling.pop(kind, ([], 0))
        if not bucket:
            buckets.append(bucket)
        bucket.append(number)
        if filled + nbytes < BUCKET_BYTES:
            filling[kind] = bucket, filled + nbytes
    # A bucket can go once its first parameter has a gradient.
    return sorted(buckets, key=lambda bucket: -bucket[-1])


def _take(parameter: Tensor) -> Tensor:
    """Its gradient, placed as it is itself, or zeros."""
    gradient, parameter.grad = parameter.grad, None
    if gradient is None:
        return torch.zeros_like(parameter)
    if gradient.is_sparse:
        raise TypeError("replicas need dense gradients: make embeddings with sparse=False")
    if isinstance(parameter, DTensor) and gradient.placements != parameter.placements:
        gradient = gradient.redistribute(placements=parameter.placements)
    if gradient.is_conj() or gradient.is_neg():
        gradient = gradient.resolve_conj().resolve_neg()
    return gradient


def _shard(gradient: Tensor) -> Tensor:
    shard = local(gradient)
    return shard.wait() if hasattr(shard, "trigger_wait") else shard.detach()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
