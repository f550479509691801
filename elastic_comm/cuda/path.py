"""A communicator's way to the GPU: it queues kernels on the caller's stream, and follows them."""

import contextlib
import ctypes
import itertools
import logging
import threading
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from elastic_comm.arrays import View
from elastic_comm.calls import Collective, Signature
from elastic_comm.config import Config
from elastic_comm.cuda import abi, arrays, plans, variants
from elastic_comm.cuda.driver import Arguments, DriverError, check, cu, device_at
from elastic_comm.cuda.fabric import Fabric
from elastic_comm.cuda.group import Group, Unavailable, Windows
from elastic_comm.cuda.ledger import CudaOperation, Ledger
from elastic_comm.cuda.memory import HostPage
from elastic_comm.cuda.probe import require_gpu
from elastic_comm.errors import ConfigError, Timeout
from elastic_comm.prepare import Call

__all__ = ["CudaOperation", "CudaPath"]

logger = logging.getLogger(__name__)

# How long revoked kernels get to end. They may be queued behind the user's own.
_GRACE_SECONDS = 2.0
# The count of barriers wraps within the first calls, rather than after days where no test looks.
_FIRST_BARRIER = (1 << 32) - 8
_AT_LEAST = int(cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ)
_GROUP, _PLAN = 0, 2  # Among a kernel's arguments.
_open_paths: set["CudaPath"] = set()
# Closed paths whose kernels may yet run, from a graph or behind the user's own.
_never_freed: set["CudaPath"] = set()


class _Job(NamedTuple):
    call: Call
    group: Group
    function: Any
    lanes: int
    steps: int
    stream: int


class CudaPath:
    """`submit`, `drain` and the copies belong to callers. `poll` and `revoke` never block."""

    def __init__(self, device: int, config: Config) -> None:
        count = require_gpu()
        if not 0 <= device < count:
            raise ConfigError(f"there is no GPU {device}: this process sees {count}")
        self.device = device
        self._config = config
        self._gpu = device_at(device)
        with self._gpu.setting_up():
            self._functions = {
                variant: variants.load(device, variant) for variant in variants.COMMON
            }
            self._windows = Windows(self._gpu, abi.WINDOW_BYTES + arrays.BOUNCE_BYTES)
            self._status_page = HostPage()
        self._status = abi.Status.from_buffer(self._status_page.buffer)
        self._ledger = Ledger(self._status, self._gpu.check_health)
        self._lock = threading.RLock()
        self._launch, self._input, self._output = abi.Launch(), abi.Array(), abi.Array()
        self._arguments = Arguments(
            abi.Group(), self._launch, abi.Plan(), self._input, self._output
        )
        self._group: Group | None = None
        self._unavailable = False
        self._reasons_told: set[str] = set()
        self._epoch = 0
        self._serials = itertools.count(1)
        self._ticket = 0
        self._stream_id: int | None = None
        self._has_graphs = False
        self._closed = False
        _open_paths.add(self)

    def submit(self, fabric: Fabric, call: Call, timeout: float) -> CudaOperation | None:
        """Queues a call. None, on all ranks alike, means that it has to go through the host."""
        view = call.input or call.output
        assert view is not None
        self._require_own(view)
        with self._lock, self._gpu:
            if self._closed:
                raise fabric.error() or RuntimeError("the communicator is closed")
            stream = arrays.current_stream(view)
            capturing = check(cu.cuStreamIsCapturing(stream))
            if job := self._prepare(fabric, call, stream):
                return (self._capture if capturing else self._queue)(fabric, job, timeout)
        if capturing:
            raise ValueError(f"{call.signature} goes through the host, so no graph can capture it")
        return None

    def _require_own(self, view: View) -> None:
        if view.device != self.device:
            raise ValueError(
                f"the array is on GPU {view.device}, but this communicator uses GPU {self.device}"
            )

    def _prepare(self, fabric: Fabric, call: Call, stream: int) -> _Job | None:
        """Fills in the kernel's arguments, but for those that differ from launch to launch."""
        signature = call.signature
        if not plans.has_kernel(signature):
            name = Collective(signature.collective).name.lower()
            self._tell_once(f"{name}{' with counts' * bool(call.lengths)} has no kernel")
            return None
        if call.input:
            arrays.describe(call.input, self._input)
        if call.output:
            arrays.describe(call.output, self._output)
        function = self._function_for(signature)
        group = self._group_for(fabric, signature)
        if group is None:
            return None
        in_place = call.input is call.output
        plan, lanes, steps = plans.plan_for(group.geometry, signature, call.lengths, in_place)
        self._arguments[_PLAN] = plan
        return _Job(call, group, function, lanes, steps, stream)

    def _function_for(self, signature: Signature) -> Any:
        variant = variants.variant_for(signature)
        if variant not in self._functions:
            if self._group and self._group.shares_context:
                # Loading waits for running kernels, and keeps out the ranks that those wait for.
                self._ledger.settle(_GRACE_SECONDS)
            with self._gpu.setting_up():
                self._functions[variant] = variants.load(self.device, variant)
        return self._functions[variant]

    def _group_for(self, fabric: Fabric, signature: Signature) -> Group | None:
        if fabric is not self._ledger.fabric:
            self._begin(fabric)
        if self._group is None and not self._unavailable:
            try:
                with self._gpu.setting_up():
                    self._group = self._windows.connect(
                        fabric, signature, self._config, self._epoch, self._status_page.address
                    )
            except Unavailable as reason:
                self._unavailable = True
                self._tell_once(f"the group cannot share device memory: {reason}")
                return None
            self._arguments[_GROUP] = self._group.parameters
            if self._group.gates:
                self._ledger.use_gates(self._group.gates)
        return self._group

    def _tell_once(self, reason: str) -> None:
        if reason not in self._reasons_told:
            self._reasons_told.add(reason)
            logger.warning("GPU arrays travel through the host, because %s", reason)

    def _fill_launch(self, fabric: Fabric, call: Call, timeout: float) -> CudaOperation:
        launch = self._launch
        launch.serial = serial = next(self._serials)
        launch.timeout_nanoseconds = int(timeout * 1e9)
        launch.call_number = number = fabric.note_call(call.signature)
        return CudaOperation(self._ledger, number, serial, time.monotonic() + timeout, call)

    def _queue(self, fabric: Fabric, job: _Job, timeout: float) -> CudaOperation:
        stream_id = check(cu.cuStreamGetId(job.stream))
        if job.group.shares_context:
            self._claim(stream_id)
        operation = self._fill_launch(fabric, job.call, timeout)
        try:
            self._ledger.add(operation)
            if stream_id != self._stream_id:
                self._follow_last_call(job.stream)
                self._stream_id = stream_id
            self._launch_steps(job)
        except BaseException as problem:
            fabric.report_failure(f"{job.call.signature} was only partly queued: {problem!r}")
            self._ledger.stop()
            raise
        finally:
            operation.ticket = self._ticket
        self._ledger.poll()
        return operation

    def _claim(self, stream_id: int) -> None:
        for other in _open_paths.copy():
            on_it = other._stream_id == stream_id and other._status.finished < other._ticket
            if on_it and other is not self and other._members() == self._members():
                raise ValueError(
                    "another rank of this group has a call on this stream, and would wait for ever "
                    "for this one; ranks that share a GPU in one process need a stream each"
                )

    def _members(self) -> object:
        fabric = self._ledger.fabric
        return fabric and fabric.member_ids

    def _follow_last_call(self, stream: int) -> None:
        """Calls share the slots, so one on another stream waits for the one before."""
        if self._status.finished < self._ticket:
            # Unlike an event, this needs nothing of the other stream, which may be gone.
            finished = self._status_page.address + abi.Status.finished.offset
            check(cu.cuStreamWaitValue64(stream, finished, self._ticket, _AT_LEAST))

    def _launch_steps(self, job: _Job) -> None:
        """One launch, or where ranks take turns on the GPU, one for each step."""
        gates, launch = job.group.gates, self._launch
        steps_each = 1 if gates else job.steps
        for step in range(0, job.steps, steps_each):
            if gates and step:
                gates.hold(job.stream)
            launch.first_step, launch.end_step = step, step + steps_each
            launch.gate_bits = gates.next_bits() if gates and step + 1 < job.steps else 0
            launch.ticket = self._ticket + 1
            self._arguments.launch(job.function, job.lanes, job.stream)
            self._ticket += 1

    def _capture(self, fabric: Fabric, job: _Job, timeout: float) -> CudaOperation:
        """Always one launch, since a graph would replay a gate's turn unchanged."""
        self._has_graphs = True
        operation, launch = self._fill_launch(fabric, job.call, timeout), self._launch
        launch.first_step, launch.end_step = 0, job.steps
        launch.ticket = launch.gate_bits = 0
        self._arguments.launch(job.function, job.lanes, job.stream)
        operation.arrays = None
        return operation

    def enter(self, fabric: Fabric) -> None:
        """For when a generation begins. From here on, replaying an older graph fails this one."""
        if self._has_graphs:
            with self._lock:
                if not self._closed:
                    self._ledger.stop()
                    if not self._await_replays(self._config.timeout):
                        raise self._stuck(fabric)
                    self._begin(fabric)

    def _begin(self, fabric: Fabric) -> None:
        """Ends the last generation's kernels, and takes a new epoch before a slot is used again."""
        self._ledger.stop()
        if not self._ledger.settle(_GRACE_SECONDS):
            raise self._stuck(fabric)
        self._epoch += 1
        control = abi.Control()
        for flag in control.flags:
            flag.value = self._epoch << 32 | _FIRST_BARRIER
        with self._gpu.setting_up():
            stream, window = self._gpu.side_stream, self._windows.own.address
            source, nbytes = ctypes.addressof(control), ctypes.sizeof(control)
            check(cu.cuMemcpyHtoDAsync(window, source, nbytes, stream))
            check(cu.cuStreamSynchronize(stream))
            self._drop_group()
            self._windows.keep_only(fabric.member_ids)
        self._ledger.begin(fabric)

    def _drop_group(self) -> None:
        if self._group and self._group.gates:
            self._group.gates.close()
        self._group, self._unavailable = None, False

    def _stuck(self, fabric: Fabric) -> BaseException:
        detail = "work that was queued on its GPU did not end in time"
        fabric.report_failure(detail)
        return fabric.error() or Timeout(detail)

    def _await_replays(self, seconds: float) -> bool:
        """Nothing tells on which streams graphs were replayed, so this waits for all of them."""
        if not self._has_graphs or self._closed:
            return True
        with self._gpu.all_work() as is_done:
            return self._ledger.wait_until(is_done, seconds)

    def drain(self, fabric: Fabric) -> None:
        """Waits for every queued call, and raises if one of this generation has failed."""
        ledger = self._ledger
        if not ledger.settle(_GRACE_SECONDS) or not self._await_replays(self._config.timeout):
            raise self._stuck(fabric)
        if ledger.failed and ledger.fabric is fabric:
            ledger.poll()
            raise fabric.error() or DriverError("a call failed on the GPU")

    def poll(self) -> None:
        self._ledger.poll()

    def revoke(self, generation: int) -> None:
        self._ledger.revoke(generation)

    def stage(self, view: View) -> NDArray[Any]:
        """A contiguous copy on the host."""
        array = np.empty(view.shape, view.dtype)
        self._copy(view, array, to_host=True)
        return array

    def unstage(self, array: NDArray[Any], view: View) -> None:
        self._copy(view, np.ascontiguousarray(array), to_host=False)

    def _copy(self, view: View, array: NDArray[Any], *, to_host: bool) -> None:
        self._require_own(view)
        host = array.reshape(-1).view(np.uint8)
        if not view.contiguous:
            with self._lock:
                if self._closed:
                    raise RuntimeError("the communicator is closed")
                bounce = self._windows.own.address + abi.WINDOW_BYTES
                arrays.copy_scattered(view, host, bounce, to_host=to_host)
        elif to_host:
            arrays.read_bytes(view, 0, host)
        else:
            arrays.write_bytes(host, view, 0)

    def close(self) -> None:
        """Fails what is still queued. Memory that a kernel may yet touch is left allocated."""
        self._ledger.stop()
        with self._lock:
            if self._closed:
                return
            self._closed = True
            _open_paths.discard(self)
            self._ledger.stop()
            _never_freed.add(self)
            # Of a broken context nothing can be freed, and whoever used it has been told.
            with contextlib.suppress(DriverError):
                idle = self._ledger.wait_until(self._ledger.is_idle, _GRACE_SECONDS)
                if idle and not self._has_graphs:
                    self._free()

    def _free(self) -> None:
        with self._gpu.setting_up():
            self._drop_group()
            self._windows.close()
            self._status_page.close()
        _never_freed.remove(self)
