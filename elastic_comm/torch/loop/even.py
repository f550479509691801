"""After a shrink, cuts the micro-batches of a step's last turn, so that all ranks share them.

That gives the same gradient only if no sample's loss depends on its neighbours or on random
numbers. So the ranks first watch a few steps. Then, in an attempt that is discarded, one traces
a micro-batch whole and another in slices, and they compare. Every later slice is traced too, since
a script may change its loss at any step.
"""

import contextlib
import copy
import logging
import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch._dynamo.utils import counters

from elastic_comm.api.communicator import Communicator
from elastic_comm.api.integration import Integration
from elastic_comm.errors import Revoked
from elastic_comm.torch.data.loader import BaseLoader
from elastic_comm.torch.data.schedule import MicroBatch, Schedule
from elastic_comm.torch.guard.inspection import Team
from elastic_comm.torch.guard.summary import Summary
from elastic_comm.torch.loop.row_trace import RowTrace

log = logging.getLogger("elastic_comm")

WATCHED_STEPS = 3  # Mostly a replacement has come by then.
SECONDS_MIN = 0.02  # A slice of a shorter micro-batch would take as long as the whole.
# How far rounding takes gradients apart, by the bytes of the narrowest type. TF32 counts as 3.
# The comparison finds only what no trace could: data that were cut in the wrong way.
_TOLERANCES = {2: 2e-2, 3: 2e-3, 4: 1e-4, 8: 1e-9}


class Slice(NamedTuple):
    whole: MicroBatch
    rows: slice


Share = list[tuple[MicroBatch, Slice | None]]


class _Phase(Enum):
    WATCHING = auto()
    PROBING = auto()
    CUTTING = auto()
    WHOLE = auto()


class EvenShares:
    """It lasts through one loop. All workers of a team are in the same phase.

    Ranks are those that take samples, of which the workers along "tp" are one.
    """

    def __init__(self, comm: Communicator, schedule: Schedule, loader: BaseLoader) -> None:
        self._comm, self._schedule, self._loader = comm, schedule, loader
        self._team_id: object = None
        self._phase, self._watched, self._seconds = _Phase.WHOLE, 0, math.inf
        self._lengths: list[int] | None = None  # Of the micro-batches that the probe stands for.
        self._cuts = 1  # The slices that each micro-batch of this step's last turn would give.
        self._obstacle = ""  # One that this rank has seen.
        self._began, self._draws, self._itemsize, self._loading = 0.0, b"", 8, 0.0
        self._trace: RowTrace | None = None  # Of the present micro-batch.
        self._tracing = contextlib.ExitStack()
        self._constants: set[str] = set()  # Of all that this rank has traced in the probe.
        self._latest = 0.0  # The seconds of the last micro-batch that was watched or probed.

    def begin(self, team: Team, index: int) -> None:
        schedule, size = self._schedule, team.size // team.tp
        if (team_id := (self._comm.generation, team.ranks)) != self._team_id:
            integration = Integration(self._comm)
            has_shrunk = (
                team.replica_size < team.size <= integration.starting_size - team.replica_size
            )
            may_cut = integration.config.even_shares and schedule.may_cut
            self._team_id, self._watched, self._seconds = team_id, 0, math.inf
            is_wanted = has_shrunk and may_cut and self._loader.is_random_access
            self._phase = _Phase.WATCHING if is_wanted else _Phase.WHOLE
        if self._phase is _Phase.PROBING:
            self._lengths = schedule.lengths(index)
        self._cuts = 1
        if (
            self._phase is not _Phase.WHOLE
            and not team.idle
            and (lengths := schedule.lengths(index))
        ):
            left = len(lengths) % size
            if left and (self._phase is not _Phase.CUTTING or lengths == self._lengths):
                self._cuts = min(size // left, *lengths[-left:])

    @property
    def is_probing(self) -> bool:
        return self._phase is _Phase.PROBING and self._cuts > 1

    @property
    def is_watching(self) -> bool:
        return self._phase is _Phase.WATCHING and self._cuts > 1

    def share(self, team: Team, index: int, rank: int) -> Share:
        """Its micro-batches, and what each is a slice of. They are as many as its leader's."""
        size, leader = team.shares, rank - rank % team.fsdp
        if self._cuts < 2 or self._phase is _Phase.WATCHING:
            return [(batch, None) for batch in self._schedule.turns(index, rank, size, leader)]
        own, longest = (self._cut_share(team, index, each) for each in (rank, leader))
        return own + [(batch._replace(weight=0.0), part) for batch, part in longest[len(own) :]]

    def _cut_share(self, team: Team, index: int, rank: int) -> Share:
        schedule, size = self._schedule, team.size // team.tp
        if self.is_probing:
            whole = schedule.share(index, 0, size)[-1]
            slices = [self._slice(whole, number) for number in range(self._cuts)]
            return [(whole, None)] if rank == 0 else slices if rank == team.fsdp else []
        turns, left = divmod(schedule.micro_batches(index, size), size)
        own: Share = [(batch, None) for batch in schedule.share(index, rank, size)[:turns]]
        number, owner = divmod(rank, left)
        if number < self._cuts:
            own.append(self._slice(schedule.share(index, owner, size)[-1], number))
        return own

    def _slice(self, whole: MicroBatch, number: int) -> tuple[MicroBatch, Slice | None]:
        length = len(whole.indices)
        rows = slice(length * number // self._cuts, length * (number + 1) // self._cuts)
        weight = whole.weight * (rows.stop - rows.start) / length
        return whole._replace(indices=whole.indices[rows], weight=weight), Slice(whole, rows)

    def load(self, part: Slice, rank: int, size: int) -> Any:
        """It is loaded whole, so that it has the same padding and the same random changes."""
        loader, began = self._loader, time.monotonic()
        is_own = part.whole.number % size == rank
        data = loader.load(part.whole, rank, size) if is_own else loader.load_any(part.whole)
        self._loading = time.monotonic() - began
        return _cut(data, part.rows, len(part.whole.indices))

    def begin_micro_batch(
        self, batch: MicroBatch, data: Any, buffers: Callable[[], Iterable[Any]], *, is_slice: bool
    ) -> None:
        if self.is_watching or self.is_probing or is_slice:
            self._draws, self._began = _draws(), time.monotonic()
        if self.is_probing or is_slice:
            constants = self._constants if self.is_probing else None
            self._trace = RowTrace(data, len(batch.indices), buffers, constants)
            self._tracing.enter_context(self._trace.following())

    def backward(self, loss: Any, count: Any) -> contextlib.AbstractContextManager[None]:
        return self._trace.backward(loss, count) if self._trace else contextlib.nullcontext()

    def end_micro_batch(self) -> None:
        """Has the step redone if it was a slice that may not add up with the others."""
        obstacle, is_traced = self._trace and self._trace.obstacle, self._trace is not None
        self.stop_tracing()
        if self.is_watching or self.is_probing:
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()
            self._latest = time.monotonic() - self._began
        if self.is_watching:
            self._seconds = min(self._seconds, self._latest)
        if (self.is_watching or is_traced) and self._draws != _draws():
            obstacle = "a micro-batch draws random numbers"
        if obstacle:
            self.refuse(obstacle)
            if self._phase is _Phase.CUTTING:
                raise Revoked(f"micro-batches can no longer be cut, since {obstacle}")

    def stop_tracing(self) -> None:
        self._tracing.close()
        self._trace = None

    def refuse(self, obstacle: str) -> None:
        if not self._obstacle:
            log.info("job %r: micro-batches stay whole, since %s", self._comm.job, obstacle)
        self._obstacle = obstacle

    def end_watched_step(self, team: Team) -> None:
        """Collective."""
        self._watched += 1
        if self._watched < WATCHED_STEPS:
            return
        if counters["stats"]["unique_graphs"]:
            self.refuse("torch.compile would compile again")
        own = np.array([not self._obstacle, self._seconds], np.float64)
        is_clear, self._seconds = team.group.all_reduce(own, op="min").tolist()
        self._phase = _Phase.PROBING if is_clear and self._seconds >= SECONDS_MIN else _Phase.WHOLE

    @contextlib.contextmanager
    def noting_precision(self, parameters: Sequence[Any]) -> Iterator[None]:
        """Only a module's forward pass shows whether the script uses autocast."""

        def note(*_: object) -> None:
            if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
                self._itemsize = 2

        sizes = [each.dtype.to_real().itemsize for each in parameters if each.requires_grad]
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        has_tf32 = "tf32" in (matmul.fp32_precision, cudnn.conv.fp32_precision)
        self._itemsize, self._loading = max(min(sizes), 2), 0.0
        self._constants.clear()
        if self._itemsize == 4 and has_tf32 and any(each.is_cuda for each in parameters):
            self._itemsize = 3
        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            yield

    def end_probe(self, team: Team, own: Summary) -> None:
        """Collective."""
        assert own.sums is not None
        constants = xxhash.xxh32_intdigest(repr(sorted(self._constants)).encode())
        findings = bool(self._obstacle), constants, self._itemsize, self._loading + self._latest
        row = np.array([[*findings, own.peak, own.norm, *own.sums]])
        rows = team.group.all_gather(row)[[0, team.replica_size]]
        has_obstacle, digests, itemsizes, seconds = rows.T[: len(findings)]
        whole, sliced = (Summary(x[0], x[1], x[2:]) for x in rows[:, len(findings) :])
        self._phase = _Phase.WHOLE
        if has_obstacle.any():
            return
        if digests[0] != digests[1]:
            self.refuse("the script computes with other numbers for slices of one")
        elif not (whole.is_finite and whole.peak):
            self._phase = _Phase.WATCHING  # This micro-batch shows nothing.
            self._watched = 0
        elif whole.distance(sliced) > _TOLERANCES[int(itemsizes.min())]:
            self.refuse("slices of one give another gradient")
        elif seconds[1] < self._seconds or not SECONDS_MIN:
            self._phase = _Phase.CUTTING


def _draws() -> bytes:
    """It changes whenever a global generator is used."""
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    _, keys, position, *_ = np.random.get_state()
    others = [each.get_offset() for each in gpus], hash(random.getstate()), position
    return bytes(torch.get_rng_state().numpy()) + np.asarray(keys).tobytes() + repr(others).encode()


def _cut(data: Any, rows: slice, length: int) -> Any:
    """Along the first axis. What it gets wrong, the probe's comparison finds."""
    if isinstance(data, torch.Tensor | np.ndarray):
        return data[rows] if data.shape[:1] == (length,) else data
    if isinstance(data, Mapping):
        mapped: Any = copy.copy(data)
        for key, value in data.items():
            mapped[key] = _cut(value, rows, length)
        return mapped
    if not isinstance(data, list | tuple):
        return data
    is_batch = (isinstance(x, Mapping) or getattr(x, "shape", ())[:1] == (length,) for x in data)
    if len(data) == length and not any(is_batch):
        return data[rows]
    parts = [_cut(each, rows, length) for each in data]
    return type(data)(*parts) if hasattr(data, "_fields") else type(data)(parts)
