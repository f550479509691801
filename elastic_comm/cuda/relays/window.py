"""The memory and the relay of a window whose ranks cannot all map each other's device memory.

Puts land in the array itself. So with GPUDirect on all ranks it is on the GPU, and else it is in
pinned memory: a copy from there could queue behind the very kernel that waits for it.
"""

import contextlib
import mmap
import os
import time
from collections.abc import Callable

from elastic_comm.backend.group import Group
from elastic_comm.backend.streams import streams_wanted
from elastic_comm.core import _engine
from elastic_comm.cuda.device.window_abi import WINDOW_REQUESTS, WindowQueue, counts_bytes
from elastic_comm.cuda.relays import links
from elastic_comm.cuda.relays.memory import Buffer, Buffers
from elastic_comm.util.free_memory import FREE_SHARE, free_bytes
from elastic_comm.util.integers import ceil_div

SLOT_BYTES_MAX = 256 << 10
_QUEUE_BYTES = 64 << 10  # A whole number of pages of any size.
_SLEEP_SECONDS = 1e-3

# Collective. It takes this rank's problem, and returns the first rank's that has one, or "".
FirstProblem = Callable[[str], str]


class RelayedWindow:
    def __init__(
        self, group: Group, nbytes: int, buffers: Buffers, first_problem: FirstProblem
    ) -> None:
        """It is collective. If any rank lacks memory, all raise `MemoryError`."""
        self._group, self._nbytes = group, nbytes
        self.buffers, self._first_problem = buffers, first_problem
        self._lane = links.window_lane(group.generation)
        self._near = [rank for rank in range(group.size) if group.is_near(rank)]
        self._far = [rank for rank in range(group.size) if not group.is_near(rank)]
        self._counts_bytes = _whole_pages(counts_bytes(group.size))
        self.slot_bytes = min(_whole_pages(nbytes), SLOT_BYTES_MAX)
        self._queue_bytes = _QUEUE_BYTES + WINDOW_REQUESTS * self.slot_bytes
        self.arrays = [0] * group.size  # As the GPU sees them. Those of other hosts stay 0.
        if not group.generation.is_full_mesh:
            group.services.connect(group.generation, self._far)
        try:
            self._start(self._share_on_gpu())
        except BaseException:
            buffers.close()
            raise

    def _share_on_gpu(self) -> _engine.RegisteredMemory | None:
        """Returns None on all ranks, unless all can have their arrays there."""
        if self._first_problem("" if self._has_rails() else "no GPUDirect"):
            return None
        direct = None

        def make() -> int:
            nonlocal direct
            self._make_queue()
            if self.buffers.is_refused(self._slots):
                raise OSError("the cards cannot read its queue")
            if (direct := self.buffers.direct(self._nbytes)) is None:
                raise OSError("no GPUDirect")
            assert direct[0].on_gpu is not None
            direct[0].on_gpu.clear()
            return direct[0].on_gpu.share()

        try:
            mapped = self._share("gpu", make, self._nbytes, on_gpu=True)
        except MemoryError:
            self.buffers.close()
            return None
        assert direct is not None
        for rank, buffer in {**mapped, self._group.rank: direct[0]}.items():
            self.arrays[rank] = buffer.address
        return direct[1]

    def _make_queue(self) -> None:
        self.queue_buffer = self.buffers.pinned(self._queue_bytes)
        self._slots = self.buffers.register(self.queue_buffer, _QUEUE_BYTES)

    def _has_rails(self) -> bool:
        group, generation = self._group, self._group.generation
        if not (self._far and self.buffers.probe()):
            return False
        deadline = time.monotonic() + group.services.config.timeout
        while missing := set(self._far).difference(generation.native.linked()):
            if time.monotonic() >= deadline:
                generation.revoke(_engine.FaultKind.SILENT, min(missing))
            if error := group.poll_error():
                raise error
            time.sleep(_SLEEP_SECONDS)
        return all(links.has_rails(generation, rank) for rank in self._far)

    def _start(self, on_gpu: _engine.RegisteredMemory | None) -> None:
        """Each rank has a file with its counts, and then its array unless that is on the GPU."""
        group, buffers = self._group, self.buffers
        nbytes = self._counts_bytes + (0 if on_gpu else self._nbytes)

        def make() -> int:
            wanted, free = (nbytes + self._queue_bytes) * len(self._near), free_bytes()
            if wanted > FREE_SHARE * free:
                raise OSError(f"its host would pin {wanted >> 20} of {free >> 20} free MiB")
            if not on_gpu:
                self._make_queue()
            self.own, descriptor = buffers.shared(nbytes)
            return descriptor

        files = self._share("pinned", make, nbytes, on_gpu=False) | {group.rank: self.own}
        for rank, file in () if on_gpu else files.items():
            self.arrays[rank] = file.address + self._counts_bytes
        self.slots = self.queue_buffer.address + _QUEUE_BYTES
        self._queue = WindowQueue.from_address(self.queue_buffer.host_address)
        services, generation = group.services, group.generation
        if self.slot_bytes == SLOT_BYTES_MAX:
            links.add_stripes(services, generation, self._far)
        assert self.queue_buffer.mapping is not None
        self.relay = _engine.relay_window(
            services.engine,
            generation.native,
            self._lane,
            streams_wanted(generation, services.config),
            self.queue_buffer.mapping,
            self._slots,
            on_gpu or buffers.register(self.own, self._counts_bytes),
            [files[rank].mapping if rank in files else None for rank in range(group.size)],
        )

    def _share(
        self, kind: str, make: Callable[[], int], nbytes: int, *, on_gpu: bool
    ) -> dict[int, Buffer]:
        """Offers the descriptor that `make` returns, and maps the neighbours'."""
        group, problem, mapped = self._group, "", {}
        name = f"cuda-window-{group.generation.number}-{self._lane}-{kind}"
        with contextlib.ExitStack() as cleanup:
            try:
                descriptor = make()
                cleanup.callback(os.close, descriptor)
                group.services.offer(name, descriptor)
                cleanup.callback(group.services.withdraw, name)
            except (OSError, RuntimeError) as reason:
                problem = str(reason)
            if problem := self._first_problem(problem):
                raise MemoryError(problem)
            for rank in set(self._near) - {group.rank}:
                descriptor = group.fetch(rank, name)
                try:
                    mapped[rank] = self.buffers.map(descriptor, nbytes, on_gpu=on_gpu)
                except (OSError, RuntimeError) as reason:
                    problem = str(reason)
            if problem := self._first_problem(problem):
                raise MemoryError(problem)
        return mapped

    def awaited(self) -> int | None:
        """The rank that the oldest unfinished put or signal is for. None if there is none."""
        ticket = self._queue.finished + 1
        request = self._queue.requests[ticket % WINDOW_REQUESTS]
        return request.rank if request.ticket >= ticket and not self.relay.done() else None


def _whole_pages(nbytes: int) -> int:
    return ceil_div(nbytes, mmap.PAGESIZE) * mmap.PAGESIZE
