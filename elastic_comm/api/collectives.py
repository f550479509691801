"""The calls that move data. A communicator and its children have them alike."""

import contextlib
import operator
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from elastic_comm.backend.base import FastCall, FastStart, decline
from elastic_comm.backend.group import Group
from elastic_comm.backend.in_flight import IN_FLIGHT_MAX
from elastic_comm.backend.work import CallWork
from elastic_comm.config import check_timeout
from elastic_comm.core import validate
from elastic_comm.core.calls import Collective, Purpose
from elastic_comm.core.validate import Call, Counts
from elastic_comm.dispatch import memory
from elastic_comm.dispatch.dispatcher import Dispatcher, Held

if TYPE_CHECKING:
    from elastic_comm.cuda.intranode.window import Window

# As plain integers: looking up an enum member would be a tenth of a small call's time.
_BARRIER = int(Collective.BARRIER)
_ALL_REDUCE = int(Collective.ALL_REDUCE)
_BROADCAST = int(Collective.BROADCAST)
_REDUCE = int(Collective.REDUCE)
_ALL_GATHER = int(Collective.ALL_GATHER)
_REDUCE_SCATTER = int(Collective.REDUCE_SCATTER)
_ALL_TO_ALL = int(Collective.ALL_TO_ALL)
_GATHER = int(Collective.GATHER)
_SCATTER = int(Collective.SCATTER)
_SEND = int(Collective.SEND)
_RECV = int(Collective.RECV)
_SPLIT_ROW = struct.Struct("<?qqI?")


class Collectives(ABC):
    """Every call takes NumPy, CuPy, PyTorch and other DLPack arrays, and returns its result.

    With `blocking=False` it returns a `Work` instead. If it has not finished after `timeout`
    seconds, the generation is revoked. After an error its output is undefined. Arrays split and
    join along axis 0, and counts are in rows.

    Each call first tries the fast path, which takes plain NumPy, CuPy and PyTorch arrays in a
    call of a kind that it has seen before.
    """

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._fast_call: FastCall = decline
        self._fast_start: FastStart = decline
        self._rank = 0
        self._batches: dict[int, list[Held]] = {}

    @abstractmethod
    def _usable_group(self) -> Group:
        """Raises, with the reason, if this is no time for a call."""

    def _take_slow_path(self) -> None:
        self._fast_call = self._fast_start = decline

    def _allow_fast_path(self, group: Group) -> None:
        if not self._batches:
            self._rank = group.rank
            self._fast_call, self._fast_start = self._dispatcher.fast_path(group)

    def all_reduce(
        self,
        x: Any,
        out: Any = None,
        op: str = "sum",
        *,
        blocking: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Combines every rank's `x` by sum, prod, min, max or avg. All get the same bits."""
        if blocking and timeout is None and self._fast_call(_ALL_REDUCE, x, out, op, 0):
            return x if out is None else out
        if not blocking and (work := self._fast_start(_ALL_REDUCE, x, out, op, 0, timeout)):
            return work
        group = self._usable_group()
        call = validate.whole(Collective.ALL_REDUCE, group.place, x, out, op, 0)
        return self._run(group, call, blocking, timeout)

    def reduce(
        self,
        x: Any,
        out: Any = None,
        op: str = "sum",
        root: int = 0,
        *,
        blocking: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """As `all_reduce`, for the root alone. Elsewhere nothing is written; the result is None."""
        if blocking and timeout is None and self._fast_call(_REDUCE, x, out, op, root):
            return None if root != self._rank else x if out is None else out
        group = self._usable_group()
        call = validate.whole(Collective.REDUCE, group.place, x, out, op, root)
        return self._run(group, call, blocking, timeout)

    def broadcast(
        self,
        x: Any,
        root: int = 0,
        out: Any = None,
        *,
        blocking: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Gives every rank the root's `x`."""
        if blocking and timeout is None and self._fast_call(_BROADCAST, x, out, "sum", root):
            return x if out is None else out
        if not blocking and (work := self._fast_start(_BROADCAST, x, out, "sum", root, timeout)):
            return work
        group = self._usable_group()
        call = validate.whole(Collective.BROADCAST, group.place, x, out, "sum", root)
        return self._run(group, call, blocking, timeout)

    def all_gather(
        self,
        x: Any,
        out: Any = None,
        counts: Counts = None,
        *,
        blocking: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Joins every rank's `x` in rank order. `counts` gives their rows, if those differ."""
        if (
            blocking
            and timeout is None
            and counts is None
            and self._fast_call(_ALL_GATHER, x, out, "sum", 0)
        ):
            return out
        if (
            not blocking
            and counts is None
            and (work := self._fast_start(_ALL_GATHER, x, out, "sum", 0, timeout))
        ):
            return work
        group = self._usable_group()
        call = validate.join(Collective.ALL_GATHER, group.place, x, out, 0, counts)
        return self._run(group, call, blocking, timeout)

    def gather(
        self,
        x: Any,
        out: Any = None,
        root: int = 0,
        counts: Counts = None,
        *,
        blocking: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """As `all_gather`, for the root alone. Elsewhere `out` is ignored; the result is None."""
        if (
            blocking
            and timeout is None
            and counts is None
            and self._fast_call(_GATHER, x, out, "sum", root)
        ):
            return out if root == self._rank else None
        group = self._usable_group()
        call = validate.join(Collective.GATHER, group.place, x, out, root, counts)
        return self._run(group, call, blocking, timeout)

    def reduce_scatter(
        self,
        x: Any,
        out: Any = None,
        op: str = "sum",
        counts: Counts = None,
        *,
        blocking: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Combines every rank's `x`, and gives each rank its block of the rows."""
        if (
            blocking
            and timeout is None
            and counts is None
            and self._fast_call(_REDUCE_SCATTER, x, out, op, 0)
        ):
            return out
        if (
            not blocking
            and counts is None
            and (work := self._fast_start(_REDUCE_SCATTER, x, out, op, 0, timeout))
        ):
            return work
        group = self._usable_group()
        call = validate.cut(Collective.REDUCE_SCATTER, group.place, x, out, op, 0, counts)
        return self._run(group, call, blocking, timeout)

    def scatter(
        self,
        x: Any,
        out: Any = None,
        root: int = 0,
        counts: Counts = None,
        *,
        blocking: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Gives each rank its block of the root's `x`.

        Elsewhere `x` only tells the shape and type, and may be None if `out` is given.
        """
        if (
            blocking
            and timeout is None
            and counts is None
            and self._fast_call(_SCATTER, x, out, "sum", root)
        ):
            return out
        group = self._usable_group()
        call = validate.cut(Collective.SCATTER, group.place, x, out, "sum", root, counts)
        return self._run(group, call, blocking, timeout)

    def all_to_all(
        self,
        x: Any,
        out: Any = None,
        send_counts: Counts = None,
        recv_counts: Counts = None,
        *,
        blocking: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Sends block `r` of `x` to rank `r`, and joins the blocks that arrive in rank order."""
        if send_counts is None and recv_counts is None:
            if blocking and timeout is None and self._fast_call(_ALL_TO_ALL, x, out, "sum", 0):
                return out
            if not blocking and (work := self._fast_start(_ALL_TO_ALL, x, out, "sum", 0, timeout)):
                return work
        group = self._usable_group()
        call = validate.all_to_all(group.place, x, out, send_counts, recv_counts)
        return self._run(group, call, blocking, timeout)

    def send(self, x: Any, dst: int, *, blocking: bool = True, timeout: float | None = None) -> Any:
        """Messages between two ranks keep their order. A large one waits for its `recv`."""
        if blocking and timeout is None and self._fast_call(_SEND, x, None, "sum", dst):
            return None
        group = self._usable_group()
        return self._run(group, validate.send(group.place, x, dst), blocking, timeout)

    def recv(self, x: Any, src: int, *, blocking: bool = True, timeout: float | None = None) -> Any:
        """Fills `x`, which must have the type and the number of elements of what was sent."""
        if blocking and timeout is None and self._fast_call(_RECV, None, x, "sum", src):
            return x
        group = self._usable_group()
        return self._run(group, validate.recv(group.place, x, src), blocking, timeout)

    def barrier(self, *, blocking: bool = True, timeout: float | None = None) -> Any:
        """Returns once every rank has called it. It does not wait for the GPU."""
        if blocking and timeout is None and self._fast_call(_BARRIER, None, None, "sum", 0):
            return None
        return self._run(self._usable_group(), validate.barrier(), blocking, timeout)

    def _run(self, group: Group, call: Call, blocking: bool, timeout: float | None) -> Any:
        timeout = None if timeout is None else check_timeout(timeout)
        batch = self._batches.get(threading.get_ident()) if self._batches else None
        if batch is None and blocking:
            return self._dispatcher.run(group, call, timeout)
        work = CallWork(group, call.signature, call.result)
        if batch is None:
            self._dispatcher.start(work, call, timeout, False)
            group.executor.start()
        elif len(batch) < IN_FLIGHT_MAX:
            batch.append((work, call, timeout, blocking))
        else:
            raise ValueError(f"a batch takes at most {IN_FLIGHT_MAX} calls")
        return call.result if blocking else work

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Holds this thread's calls back, and submits them together at the end of the block.

        Sends and receives then progress side by side, whatever their order. The blocking calls have
        finished when the block has. If the block raises, nothing is sent.
        """
        thread = threading.get_ident()
        if thread in self._batches:
            yield
            return
        group = self._usable_group()
        self._take_slow_path()
        calls = self._batches[thread] = []
        try:
            yield
        finally:
            del self._batches[thread]
        try:
            self._dispatcher.run_batch(calls)
        finally:
            group.executor.start()

    def split(self, color: int | None, key: int = 0, *, ordered: bool = False) -> "Child | None":
        """Collective. Ranks of one colour form a child, ordered by `key` and then by rank.

        A child belongs to this generation: a fault anywhere in it fails the child too, and after a
        change one splits again. With `ordered`, its ranks all promise to make its calls on the GPU
        in one order with those of their other groups, and these then wait for no peer's host.
        """
        group = self._usable_group()
        ids = group.generation.group_ids
        try:
            own = color is not None, operator.index(color or 0), operator.index(key)
            row = _SPLIT_ROW.pack(*own, ids.proposal, bool(ordered))
        except (TypeError, struct.error):
            raise TypeError(
                "color must be None or a 64-bit integer, and key such an integer"
            ) from None
        rows = [_SPLIT_ROW.unpack(row) for row in group.exchange(Purpose.SPLIT, row)]
        colors = sorted({row[1] for row in rows if row[0]})
        new_ids = ids.take((row[3] for row in rows), len(colors))
        if color is None:
            return None
        order = sorted((row[2], rank) for rank, row in enumerate(rows) if row[:2] == own[:2])
        members = [group.members[rank] for _, rank in order]
        ordered = all(rows[rank][4] for _, rank in order)
        child = group.child(new_ids[colors.index(color)], members, ordered=ordered)
        self._dispatcher.adopt(child)
        return Child(self._dispatcher, child)

    def empty(self, shape: int | Sequence[int], dtype: Any = np.float32) -> Any:
        """An uninitialised array that peers on this host read in place, with no staging copy.

        It is a PyTorch tensor if `dtype` is PyTorch's. It serves in every generation, and is freed
        like any other array. With `init(device=)` it is on that GPU.
        """
        return memory.empty(self._dispatcher.backends, self._dispatcher.device, shape, dtype)

    def window(self, shape: int | Sequence[int], dtype: Any = np.float32) -> "Window":
        """Collective. A zeroed array on each rank's GPU, which all ranks may write.

        It belongs to this generation.
        """
        return memory.window(self._dispatcher.backends, self._usable_group(), shape, dtype)


class Child(Collectives):
    """What `split` returns."""

    def __init__(self, dispatcher: Dispatcher, group: Group) -> None:
        super().__init__(dispatcher)
        self._group = group

    @property
    def rank(self) -> int:
        return self._group.rank

    @property
    def size(self) -> int:
        return self._group.size

    @property
    def generation(self) -> int:
        return self._group.generation.number

    def revoke(self) -> None:
        """Revokes the generation, for the parent and all its children."""
        if self._group.services.exit_error() is None:
            self._group.generation.revoke()

    def async_error(self) -> BaseException | None:
        return self._group.error(may_block=False) if self._group.generation.native.stopped else None

    def _usable_group(self) -> Group:
        if error := self._group.services.exit_error():
            raise error
        self._allow_fast_path(self._group)
        return self._group
