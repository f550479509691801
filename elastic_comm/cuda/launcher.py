"""Puts jobs on streams. The caller holds the path's lock, and the device's context is current."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import cupy

from elastic_comm.cuda import abi, copy_engine
from elastic_comm.cuda.driver import Arguments, check, cu
from elastic_comm.cuda.fabric import Fabric
from elastic_comm.cuda.group import Group
from elastic_comm.cuda.jobs import Job
from elastic_comm.cuda.ledger import CudaOperation, Ledger
from elastic_comm.cuda.plans import Protocol

_AT_LEAST = int(cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ)
# Nsight's tools set this. Without one, a range would cost a call's time and show nowhere.
_PROFILER = "NVTX_INJECTION64_PATH"
_open: set["Launcher"] = set()

_Entry = tuple[Job, CudaOperation, int, int, float]  # With the stream, its id and the timeout.


class Launcher:
    def __init__(
        self, device: int, ledger: Ledger, status: abi.Status, status_address: int
    ) -> None:
        self.launch = abi.Launch()
        self._device, self._ledger, self._status = device, ledger, status
        self._finished_address = status_address + abi.Status.finished.offset
        self._serial = self._ticket = 0
        self._stream_id: int | None = None
        self._held: list[_Entry] = []
        self._is_sharing = False
        self._is_profiled = _PROFILER in os.environ
        self.fabric: Fabric
        self.group: Group
        _open.add(self)

    def queue(self, job: Job, arrays: object, stream: int, timeout: float) -> CudaOperation:
        stream_id = int(check(cu.cuStreamGetId(stream)))
        # A rank that is busy on a stream has kept the others off it.
        is_own = stream_id == self._stream_id and self._status.finished < self._ticket
        if not is_own and self.group.shares_context:
            self._claim(stream_id)
        operation = self._ledger.open(arrays)
        entry = job, operation, stream, stream_id, timeout
        if self._held and not _can_share(self._held, entry):
            self.flush()
        if self._is_sharing and job.protocol is Protocol.PACKETS:
            self._held.append(entry)
        else:
            self._queue([entry])
        return operation

    @contextlib.contextmanager
    def sharing_launches(self) -> Iterator[None]:
        """Small calls wait for each other until the end of the block, and then take one launch."""
        self._is_sharing = True
        try:
            yield
        finally:
            self._is_sharing = False
            self.flush()

    def flush(self) -> None:
        held, self._held = self._held, []
        if held:
            self._queue(held)

    def _queue(self, entries: list[_Entry]) -> None:
        job, first, stream, stream_id, timeout = entries[0]
        fabric, ledger, launch = self.fabric, self._ledger, self.launch
        deadline = time.monotonic() + timeout
        if self._is_profiled:
            cupy.cuda.nvtx.RangePush(" ".join(str(entry[0].signature) for entry in entries))
        try:
            launch.serial = self._serial + 1
            for each, operation, _, _, _ in entries:
                self._serial = operation.serial = self._serial + 1
                operation.call_number = fabric.note_queued(each.signature)
                operation.deadline = deadline
                ledger.add(operation, each.digest, each.function is None)
            launch.call_number = first.call_number
            launch.timeout_nanoseconds = int(timeout * 1e9)
            if stream_id != self._stream_id:
                self._follow_last_call(stream)
                self._stream_id = stream_id
            if len(entries) > 1:
                self._launch_batch([entry[0] for entry in entries], stream)
            elif job.gated_steps:
                self._launch_steps(job, stream)
            elif job.function is None:
                self._queue_copies(job, stream)
            else:
                self._launch_whole(job.arguments, job.function, job.lanes, job.threads, stream)
        except BaseException as problem:
            fabric.report_failure(f"{job.signature} was only partly queued: {problem!r}")
            ledger.stop()
            raise
        finally:
            for entry in entries:
                entry[1].ticket = self._ticket
            if self._is_profiled:
                cupy.cuda.nvtx.RangePop()

    def _claim(self, stream_id: int) -> None:
        for other in _open.copy():
            if other._stream_id != stream_id or other is self:
                continue
            is_busy = other._status.finished < other._ticket
            if is_busy and other.fabric.member_ids == self.fabric.member_ids:
                raise ValueError(
                    "another rank of this group has a call on this stream, and would wait for ever "
                    "for this one; ranks that share a GPU in one process need a stream each"
                )

    def _follow_last_call(self, stream: int) -> None:
        """Calls share the scratch, so one on another stream waits for the one before."""
        if self._status.finished < self._ticket:
            # Unlike an event, this needs nothing of the other stream, which may be gone.
            check(cu.cuStreamWaitValue64(stream, self._finished_address, self._ticket, _AT_LEAST))

    def _launch_whole(
        self, arguments: Arguments, function: Any, lanes: int, threads: int, stream: int
    ) -> None:
        launch = self.launch
        launch.first_step, launch.end_step, launch.gate_bits = 0, abi.ALL_STEPS, 0
        launch.ticket = self._ticket + 1
        arguments.launch(function, lanes, stream, threads)
        self._ticket += 1

    def _launch_batch(self, jobs: list[Job], stream: int) -> None:
        batch = abi.Batch(len(jobs), tuple(job.call for job in jobs))
        arguments = Arguments(self.group.parameters, self.launch, batch)
        lanes, threads = max(job.lanes for job in jobs), max(job.threads for job in jobs)
        self._launch_whole(arguments, jobs[0].kernels["batch"], lanes, threads, stream)

    def _launch_steps(self, job: Job, stream: int) -> None:
        """Where ranks take turns on the GPU, each step has a launch, and then a gate."""
        gates, launch = self.group.gates, self.launch
        assert gates is not None
        for step in range(job.gated_steps):
            is_last = step + 1 == job.gated_steps
            if step:
                gates.hold(stream)
            launch.first_step, launch.end_step = step, abi.ALL_STEPS if is_last else step + 1
            launch.gate_bits = 0 if is_last else gates.next_bits()
            launch.ticket = self._ticket + 1
            job.arguments.launch(job.function, job.lanes, stream)
            self._ticket += 1

    def _queue_copies(self, job: Job, stream: int) -> None:
        group = self.group
        assert group.gates is not None
        copy_engine.queue_copies(self._device, group.parameters, group.gates, job.call, stream)
        check(cu.cuStreamWriteValue64(stream, self._finished_address, self._ticket + 1, 0))
        self._ticket += 1

    def capture(self, job: Job, stream: int, timeout: float) -> CudaOperation:
        """The host follows no replay, so the operation counts as done."""
        self.flush()
        launch = self.launch
        self._serial = launch.serial = self._serial + 1
        launch.call_number = self.fabric.note_call(job.signature)
        launch.timeout_nanoseconds = int(timeout * 1e9)
        launch.first_step, launch.end_step = 0, abi.ALL_STEPS
        launch.ticket = launch.gate_bits = 0
        job.arguments.launch(job.function, job.lanes, stream, job.threads)
        return CudaOperation(self._ledger, None)

    def close(self) -> None:
        _open.discard(self)


def _can_share(held: list[_Entry], entry: _Entry) -> bool:
    """Lanes go through a batch at their own pace, so its calls must not touch each other's data."""
    job, first = entry[0], held[0]
    return (
        len(held) < abi.BATCH_MAX
        and job.protocol is Protocol.PACKETS
        and job.kernels is first[0].kernels
        and entry[2:] == first[2:]
        and not any(job.depends_on(other[0]) for other in held)
    )
