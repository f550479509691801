"""Reduces the gradients of an exact run, with the same bits at any size of group."""

from collections.abc import Sequence
from typing import Any

import torch

from elastic_comm.torch.elastic.buckets import round_up
from elastic_comm.torch.elastic.gradients import Allocate, Gradients, Group, Tensor, real
from elastic_comm.torch.guard.summary import Summariser
from elastic_comm.torch.loss.weighting import Weighting


class Ordered(Gradients):
    """Adds the micro-batches up in the order of their numbers, as one process alone would.

    In each round every rank computes one micro-batch, and sends each peer a shard of the result.
    The owner of a shard adds what it gets in rank order. At the end the shards are gathered.
    """

    def __init__(self, parameters: Sequence[Tensor], allocate: Allocate) -> None:
        super().__init__(parameters, allocate)
        self._size = 0  # Of the group that the memory is laid out for.
        self._sums: list[Tensor] = []
        self._received: dict[Any, Tensor] = {}
        self._added = self._micro_batches = 0
        self.sharing: Sequence[int] = ()  # The ranks to which the step's micro-batches are dealt.

    def begin(
        self, group: Group, micro_batches: int, weighting: Weighting, summariser: Summariser | None
    ) -> None:
        super().begin(group, micro_batches, weighting, summariser)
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

    def _reach(self, number: int, parameter: Tensor) -> None:
        if self._bucket_of[number]:  # The first is filled at once, as in a small model all is.
            self._move(number, parameter)

    def close(self) -> None:
        super().close()
        self._weight *= self._weighting.density
        self._add_round(has_computed=True)

    def release(self) -> None:
        super().release()
        self._sums, self._received = [], {}

    def _add_round(self, *, has_computed: bool) -> None:
        senders = self.sharing[: self._micro_batches - self._added]
        for bucket, total in zip(self._buckets, self._sums, strict=True):
            if has_computed:
                self._fill(bucket)
            shards = bucket.flat[: self._size * len(total)]
            if self._size > 1:
                received = self._received[bucket.device][: shards.nbytes].view(bucket.dtype)
                self._group.all_to_all(real(shards), real(received))
                shards = received
            rows = shards.view(self._size, len(total))
            for number, rank in enumerate(senders):
                (total.add_ if self._added + number else total.copy_)(rows[rank])
        self._added += len(senders)

    def finish(self) -> None:
        if self._summariser is not None:
            self._summariser.send_to_host()
        while self._added < self._micro_batches:
            self._add_round(has_computed=False)
        for bucket, total in zip(self._buckets, self._sums, strict=True):
            whole = bucket.flat[: self._size * len(total)]
            if self._size > 1:
                self._group.all_gather(real(total), real(whole))
            else:
                whole.copy_(total)
        self._publish(self._group.all_reduce(self._used, op="max").tolist())
