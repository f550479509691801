"""Queues prepared launches. The caller holds the launch lock, and the GPU's context is current."""

import contextlib
import os
from collections.abc import Iterator

import cupy

from elastic_comm.core import _engine
from elastic_comm.cuda.device import abi
from elastic_comm.cuda.device.driver import Arguments, DriverError, check, cu, device_at
from elastic_comm.cuda.intranode import copy_engine
from elastic_comm.cuda.intranode.completions import CompletionTracker, CudaOperation
from elastic_comm.cuda.intranode.context_slots import ContextSwitcher
from elastic_comm.cuda.intranode.launches import PreparedLaunch
from elastic_comm.cuda.intranode.plans import KernelProtocol

# Nsight's tools set this. Without a profiler, an NVTX range would only cost time.
_PROFILER = "NVTX_INJECTION64_PATH"

# The launch and its operation, then the stream, its id and the timeout.
_Entry = tuple[PreparedLaunch, CudaOperation, int, int, float]


class KernelLauncher:
    def __init__(
        self, device: int, tracker: CompletionTracker, status: abi.Status, status_address: int
    ) -> None:
        self.launch = abi.Launch(end_phase=abi.ALL_PHASES)
        self._device, self._tracker, self._calls = device, tracker, tracker.calls
        self._finished_address = status_address + abi.Status.finished.offset
        self._held: list[_Entry] = []
        self._is_sharing = False
        self._is_profiled = _PROFILER in os.environ
        self.switcher: ContextSwitcher
        gpu = device_at(device)
        self._calls.open(
            self.launch, int(gpu.context), self._finished_address, gpu.is_hopper_or_later
        )

    def repeat(
        self,
        prepared: PreparedLaunch,
        arrays: object,
        stream: int,
        timeout: float,
        overlapped: bool,
    ) -> CudaOperation | None:
        """Like `queue`, but returns None if the context is not current or the stream captures."""
        device_group = prepared.device_group
        is_active = device_group.context_slot is self.switcher.active
        if is_active and not (device_group.semaphores or self._is_sharing or self._is_profiled):
            try:
                operation = self._calls.repeat(
                    prepared.native, self._tracker, arrays, stream, timeout, overlapped
                )
            except DriverError as problem:
                self._give_up(prepared, problem)
                raise
            if operation is not None:
                return operation
        is_usable = device_at(self._device).is_current() and not device_group.group.is_stopped()
        if not is_usable or cu.cuStreamIsCapturing(stream)[1]:
            return None
        operation = self.queue(prepared, arrays, stream, timeout)
        operation.overlapped = overlapped
        return operation

    def queue(
        self, prepared: PreparedLaunch, arrays: object, stream: int, timeout: float
    ) -> CudaOperation:
        stream_id = self._calls.id_of(stream)
        if self._calls.is_taken(prepared.native, stream_id):
            raise ValueError(
                "another rank of this group has a call on this stream, and would wait for ever "
                "for this one; ranks that share a GPU in one process need a stream each"
            )
        operation = self._tracker.open(arrays)
        entry = prepared, operation, stream, stream_id, timeout
        if self._held and not _can_share(self._held, entry):
            self.flush()
        if self._is_sharing and prepared.protocol is KernelProtocol.LL:
            self._held.append(entry)
        else:
            self._queue([entry])
        self._tracker.release_arrays()  # This comes last, so that it overlaps with the GPU's work.
        return operation

    @contextlib.contextmanager
    def sharing_launches(self) -> Iterator[None]:
        """Holds small calls back until the end of the block, so that they share one launch."""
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
        prepared, _, stream, stream_id, timeout = entries[0]
        if self._is_profiled:
            cupy.cuda.nvtx.RangePush(" ".join(str(entry[0].signature) for entry in entries))
        try:
            for each, operation, _, _, _ in entries:
                self._tracker.add(operation, each, timeout)
            self._calls.follow_last_call(stream, stream_id)
            switcher = self.switcher
            if prepared.device_group.context_slot is not switcher.active:
                switcher.switch_to(prepared.device_group.context_slot, stream, timeout)
            if len(entries) > 1:
                self._launch_batch([entry[0] for entry in entries], stream)
            elif (kernel := prepared.native.kernel) is None:
                self._queue_copies(prepared, stream)
            elif prepared.phase_launches:
                self._launch_phases(prepared, kernel, stream)
            else:
                self._calls.launch(kernel, stream, True)
            if switcher.returns_to_whole:
                self._switch_to_whole(stream, timeout)
        except BaseException as problem:
            self._give_up(prepared, problem)
            raise
        finally:
            self._calls.seal()
            if self._is_profiled:
                cupy.cuda.nvtx.RangePop()

    def _switch_to_whole(self, stream: int, timeout: float) -> None:
        if self.switcher.active is not self.switcher.whole_slot:
            self.switcher.switch_to(
                self.switcher.whole_slot, stream, timeout, self._calls.ticket + 1
            )
            self._calls.ticket += 1

    def prepare_for_graphs(self, timeout: float) -> int:
        """Switches to the whole group, as replays expect. Returns the ticket of that switch."""
        self.flush()
        self.switcher.returns_to_whole = True
        if self.switcher.active is self.switcher.whole_slot:
            return 0
        stream = int(device_at(self._device).side_stream)
        self._calls.follow_last_call(stream, self._calls.id_of(stream))
        self._switch_to_whole(stream, timeout)
        return self._calls.ticket

    def _give_up(self, prepared: PreparedLaunch, problem: BaseException) -> None:
        prepared.device_group.group.report_failure(
            f"{prepared.signature} was only partly queued: {problem!r}"
        )
        self._tracker.stop()

    def _launch_batch(self, launches: list[PreparedLaunch], stream: int) -> None:
        batch = abi.Batch(len(launches), tuple(prepared.call for prepared in launches))
        arguments = Arguments(launches[0].device_group.parameters, self.launch, batch)
        channels = max(prepared.channels for prepared in launches)
        threads = max(prepared.threads for prepared in launches)
        self._calls.launch(
            arguments.kernel(launches[0].kernels["batch"], channels, threads), stream, True
        )

    def _launch_phases(self, prepared: PreparedLaunch, kernel: _engine.Kernel, stream: int) -> None:
        """Launches each phase separately, with a wait on the stream semaphores between them."""
        semaphores = prepared.device_group.semaphores
        launch = self.launch
        phases = prepared.phase_launches
        assert semaphores is not None
        try:
            for phase in range(phases):
                is_last = phase + 1 == phases
                if phase:
                    semaphores.wait(stream)
                launch.first_phase = phase
                launch.end_phase = abi.ALL_PHASES if is_last else phase + 1
                launch.semaphore_bits = (
                    semaphores.closing_bits() if is_last else semaphores.next_bits()
                )
                self._calls.launch(kernel, stream, False)
        finally:
            launch.first_phase, launch.end_phase, launch.semaphore_bits = 0, abi.ALL_PHASES, 0

    def _queue_copies(self, prepared: PreparedLaunch, stream: int) -> None:
        device_group = prepared.device_group
        if prepared.enqueue is not None:
            prepared.enqueue(stream)
        else:
            assert device_group.semaphores is not None
            copy_engine.queue_copies(
                self._device,
                device_group.parameters,
                device_group.semaphores,
                prepared.call,
                stream,
            )
        check(cu.cuStreamWriteValue64(stream, self._finished_address, self._calls.ticket + 1, 0))
        self._calls.ticket += 1

    def capture(self, prepared: PreparedLaunch, stream: int, timeout: float) -> CudaOperation:
        """The host does not track replays, so the returned operation counts as done."""
        self.flush()
        context_slot, whole_slot = prepared.device_group.context_slot, self.switcher.whole_slot
        if context_slot is not whole_slot:
            self.switcher.launch(whole_slot, context_slot, stream, timeout)
        self._calls.capture(prepared.native, stream, timeout)
        if context_slot is not whole_slot:
            self.switcher.launch(context_slot, whole_slot, stream, timeout)
        return CudaOperation(self._tracker, None)

    def close(self) -> None:
        self._calls.close()


def _can_share(held: list[_Entry], entry: _Entry) -> bool:
    """Channels go through a batch at their own pace, so its calls must not depend on each other."""
    prepared, first = entry[0], held[0]
    return (
        len(held) < abi.BATCH_MAX
        and prepared.protocol is KernelProtocol.LL
        and prepared.device_group.context_slot is first[0].device_group.context_slot
        and prepared.device_group.group.numbering == first[0].device_group.group.numbering
        and prepared.kernels is first[0].kernels
        and entry[2:] == first[2:]
        and not any(prepared.depends_on(other[0]) for other in held)
    )
