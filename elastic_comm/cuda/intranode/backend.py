"""Queues the project's kernels on the caller's stream, and tracks them until they end."""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from elastic_comm.backend.base import Backend, FastCall, FastStart, Request, Takes
from elastic_comm.backend.group import Group
from elastic_comm.backend.work import CallWork
from elastic_comm.config import Config
from elastic_comm.core.arrays import allocate
from elastic_comm.core.calls import Collective, Purpose, Signature, code_of
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device import abi, arrays, deferred_free, variants
from elastic_comm.cuda.device.context import (
    GRACE_SECONDS,
    GpuContext,
    closed_error,
    give_up,
    is_capturing,
    never_freed,
)
from elastic_comm.cuda.device.driver import DriverError
from elastic_comm.cuda.device.memory import HostPage
from elastic_comm.cuda.intranode import launches, plans, window
from elastic_comm.cuda.intranode.completions import CompletionTracker, CudaOperation
from elastic_comm.cuda.intranode.device_group import DeviceGroup, Refusal, Scratches
from elastic_comm.cuda.intranode.device_groups import DeviceGroups
from elastic_comm.cuda.intranode.fast_path import FastPath
from elastic_comm.cuda.intranode.kernel_launcher import KernelLauncher
from elastic_comm.cuda.intranode.launch_order import LaunchOrder
from elastic_comm.cuda.intranode.launches import PreparedLaunch
from elastic_comm.cuda.intranode.symmetric_memory import RegionHandle, Regions
from elastic_comm.cuda.intranode.window_memory import Windows
from elastic_comm.host.rdma.gpudirect import GpuDirect

# How long a capture waits for peers to map an array. Otherwise the graph would always stage it.
_MAPPING_SECONDS = 1.0
# If no generation follows a stopped one for so long, all peers' regions are unmapped.
_STOPPED_SECONDS = 0.5
_LAUNCHES_KEPT = 4096
# Zero-copy gains nothing below this size, and a region takes at least 2 MiB.
_SYMMETRIC_BYTES_MIN = 64 << 10
_FAST_PATHS_KEPT = 256


class IntranodeBackend(Backend):
    """It also owns the scratch and the symmetric memory, on which other GPU backends build."""

    is_stream_ordered = True

    def __init__(self, gpu: GpuContext, config: Config) -> None:
        self.ordinal, self._gpu, self._device = gpu.ordinal, gpu, gpu.device
        self._config, self._lock = config, gpu.launch_lock
        deferred_free.sweep()
        self._regions, self._windows = Regions(gpu.device), Windows(gpu.device, config.timeout)
        with gpu.device.setting_up():
            self._kernels = {each: _compiled(gpu.ordinal, each) for each in variants.COMMON}
            self.scratches = Scratches(gpu.device, config, self._regions)
            self._status_page = page = HostPage()
        self.status = status = abi.Status.from_buffer(page.buffer)
        self.tracker = CompletionTracker(status, gpu.device.check_health)
        self._launcher = KernelLauncher(gpu.ordinal, self.tracker, status, page.address)
        self._device_groups = DeviceGroups(gpu.device, self.scratches, self.tracker, page.address)
        gpu.staging.bounce = self.scratches.own.address + abi.SCRATCH_BYTES
        self.launch_cache: dict[Hashable, PreparedLaunch] = {}
        self._fast_paths: dict[Group, FastPath] = {}
        self._orders: weakref.WeakKeyDictionary[Group, LaunchOrder] = weakref.WeakKeyDictionary()
        # Called with a group and a timeout when its collectives take over the cells that messages
        # use.
        self.on_copy_engine: Callable[[Group, float], None] = lambda group, timeout: None
        self.is_scratch_in_use = False  # Set if another backend's work on the scratch did not end.
        # The host sees neither replays nor the kernels that use a window.
        self._has_unseen_work = False
        self._running_at = time.monotonic()  # When `poll` last had no reason to unmap.
        self._unmapped_in: Group | None = None
        self._entered: Group | None = None
        self._closed = False

    def submit(self, work: CallWork, request: Request) -> CudaOperation | None:
        if work.group.is_ordered:
            return self.queue(work.group, request)
        with self.agree_on_order(work, request) as is_next:
            return self.queue(work.group, request) if is_next else None

    @contextlib.contextmanager
    def agree_on_order(self, work: CallWork, request: Request) -> Iterator[bool]:
        """Yields whether the call is next on all its ranks' GPUs. If so, queue it in the block."""
        group, call = work.group, request.call
        if group.is_ordered or self._is_captured(call):
            yield True
            return
        order = self._orders.get(group) or self._orders.setdefault(group, LaunchOrder(group))
        agreeing: contextlib.AbstractContextManager[bool] = contextlib.nullcontext(False)
        # The host cannot know where a graph's replay comes in the order.
        if request.blocking and not (
            request.in_batch or self._device_groups.switcher.returns_to_whole
        ):
            agreeing = order.take(call, self._lock, request.timeout)
        else:
            work.arrays = order.decline(call, request.timeout)
        with agreeing as is_next:
            if not is_next:
                self._gpu.warn_through_host(
                    "a child's call may come in another order on other ranks; "
                    "if none does, pass ordered=True to split()"
                )
            yield is_next

    def queue(self, group: Group, request: Request) -> CudaOperation | None:
        """Returns None, on all ranks alike, if the group has no kernel for that call."""
        call, timeout = request.call, request.timeout
        stream = self._gpu.stream_of(call)
        with self._lock, self._device:
            self._require_open(group)
            if is_capturing(stream):
                return self._capture(group, call, stream, timeout)
            views = (each and each[1:] for each in (call.input, call.output))
            lane = group.numbering[1], group.is_whole
            key = lane, call.signature, call.lengths, call.input is call.output, *views
            known = self.launch_cache.get(key) if group.whole is self.tracker.group else None
            if prepared := known or self._build(group, call, key):
                operation = self._launcher.queue(prepared, call, stream, timeout)
                operation.overlapped = request.overlaps(stream)
                return operation
            self._launcher.flush()
        return None

    def fast_path(self, group: Group, takes: Takes) -> tuple[FastCall, FastStart]:
        if not group.is_ordered:
            return super().fast_path(group, takes)
        if (path := self._fast_paths.get(group)) is None:
            if len(self._fast_paths) >= _FAST_PATHS_KEPT:
                self._fast_paths.clear()
            path = self._fast_paths[group] = FastPath(self, group, self._config.timeout, takes)
        return path.run, path.start

    def forget_plans(self) -> None:
        self._fast_paths.clear()
        self.launch_cache.clear()

    def catch_up(self, group: Group) -> None:
        """Starts the generation for messages, which share the kernels' failure flag."""
        if group is not self.tracker.group:
            with self._lock:
                self._require_open(group)
                if group is not self.tracker.group:
                    self._begin(group)

    def _is_captured(self, call: Call) -> bool:
        """It also raises for arrays that `queue` would refuse, so that no peer waits for them."""
        stream = self._gpu.stream_of(call)
        _require_layouts(call)
        with self._device:
            return is_capturing(stream)

    def prepare_fast_call(self, group: Group, key: Hashable, call: Call) -> PreparedLaunch | None:
        """Prepares the fast path for a call, if its group is set up."""
        with self._lock, self._device:
            is_current = group.whole is self.tracker.group and not self._closed
            is_ready = is_current and isinstance(self._device_groups.find(group), DeviceGroup)
            if not (is_ready and call.input and call.input.device == self.ordinal):
                return None
            prepared = None if group.is_stopped() else self._build(group, call, key)
            return prepared if prepared and prepared.is_final else None

    def repeat(
        self,
        group: Group,
        prepared: PreparedLaunch,
        held: object,
        stream: int,
        timeout: float,
        overlapped: bool,
    ) -> CudaOperation | None:
        """Queues a call from `prepare_fast_call`. Returns None if it has to take the slow path."""
        with self._lock:
            is_current = group.whole is prepared.device_group.group.whole is self.tracker.group
            if self._closed or not is_current or group.whole is self._unmapped_in:
                return None
            return self._launcher.repeat(prepared, held, stream, timeout, overlapped)

    @contextlib.contextmanager
    def batching(self) -> Iterator[None]:
        """Lets consecutive small calls in the block share launches."""
        with self._lock, self._device, self._launcher.sharing_launches():
            yield

    def _require_open(self, group: Group) -> None:
        if self._closed:
            raise closed_error(group)

    def _capture(self, group: Group, call: Call, stream: int, timeout: float) -> CudaOperation:
        prepared = self._build(group, call, None)
        if prepared is None:
            raise ValueError(f"{call.signature} goes through the host, so no graph can capture it")

        def is_final() -> bool:
            nonlocal prepared
            prepared = (
                prepared if prepared and prepared.is_final else self._build(group, call, None)
            )
            return prepared is not None and prepared.is_final

        self.tracker.wait_until(is_final, _MAPPING_SECONDS)
        self._has_unseen_work = True
        with self._device.setting_up():
            ticket = self._launcher.prepare_for_graphs(timeout)
        if not self.tracker.wait_until(lambda: self.status.finished >= ticket, timeout):
            raise give_up(group)
        return self._launcher.capture(prepared, stream, timeout)

    def _build(self, group: Group, call: Call, key: Hashable) -> PreparedLaunch | None:
        """Without a key, the launch is for a graph and is not cached."""
        signature = call.signature
        _require_layouts(call)  # This comes first, so that no peer is left waiting.
        kernels = self.load(variants.variant_for(signature))
        device_group = self._device_group_for(group, signature)
        if isinstance(device_group, Refusal):
            self._gpu.warn_through_host(
                f"the group cannot share device memory: {device_group.reason}"
            )
            return None
        if device_group.why_pinned and self._config.cuda_peer_access:
            self._gpu.warn_once(
                f"GPU arrays pass through pinned memory within this host: {device_group.why_pinned}"
            )
        if device_group.geometry.is_ring and plans.is_pairwise(signature):
            self._gpu.warn_through_host("all_to_all with counts has no kernel for a ring")
            return None
        self._regions.poll()
        launch, capturing = self._launcher.launch, key is None
        prepared = launches.build(
            self.ordinal, device_group, launch, kernels, self._regions, call, capturing
        )
        if key is not None and prepared.is_final:
            if len(self.launch_cache) >= _LAUNCHES_KEPT:
                self.launch_cache.clear()
            self.launch_cache[key] = prepared
        return prepared

    def load(self, variant: variants.Variant) -> dict[str, Any]:
        with self._lock:
            if variant not in self._kernels:
                if self._device_groups.share_context():
                    # Loading waits for running kernels, and meanwhile blocks the ranks of this
                    # process that those kernels are waiting for.
                    self._launcher.flush()
                    self.tracker.settle(GRACE_SECONDS)
                with self._device.setting_up():
                    self._kernels[variant] = _compiled(self.ordinal, variant)
            return self._kernels[variant]

    def connect(self, group: Group, signature: Signature) -> DeviceGroup | Refusal:
        """Returns the device group. The first time this is collective, on behalf of that call."""
        with self._lock, self._device:
            self._require_open(group)
            return self._device_group_for(group, signature)

    def adopt(self, child: Group) -> None:
        """Connects a child now, since one thread may later make the calls of several ranks.

        That thread would otherwise wait for itself in the child's first call.
        """
        with self._lock:
            whole = (
                self._device_groups.find(child.whole) if child.whole is self.tracker.group else None
            )
        if child.is_ordered and isinstance(whole, DeviceGroup) and whole.has_threads:
            self.connect(child, Signature(Collective.BARRIER, purpose=Purpose.SPLIT))

    def _device_group_for(self, group: Group, signature: Signature) -> DeviceGroup | Refusal:
        """Finds the device group, and sets it up if this is its first call."""
        if group.whole is not self.tracker.group:
            self._begin(group.whole)
        while (device_group := self._device_groups.find(group)) is None:
            self._launcher.flush()  # A peer may be waiting for those calls before it comes here.
            if not group.is_whole:
                self._device_groups.switcher.function = self.load(variants.CONTEXT_SWITCH)["switch"]
            self._device_groups.connect(group, signature)
            if (
                isinstance(new := self._device_groups.find(group), DeviceGroup)
                and new.geometry.uses_copy_engine
            ):
                self.on_copy_engine(group, self._config.timeout)
        return device_group

    @property
    def regions(self) -> Regions:
        return self._regions

    def empty(self, library: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        handle = self._new_handle(nbytes, library) if nbytes >= _SYMMETRIC_BYTES_MIN else None
        if handle is None:
            return allocate(library, shape, dtype, self.ordinal)
        return arrays.over(handle, handle.address, self.ordinal, library, shape, dtype)

    def _new_handle(self, nbytes: int, library: str) -> RegionHandle | None:
        stream, regions = arrays.stream_of(library, self.ordinal), self._regions
        with self._lock, self._device.setting_up():
            # A graph must own its memory, which only CuPy's or PyTorch's allocator can ensure.
            if self._closed or is_capturing(stream):
                return None
            self.tracker.poll()
            if handle := regions.reuse(nbytes, stream):
                return handle
            self.launch_cache.clear()
            # After a failure, or in a graph, peers may still read regions that no array here uses.
            idle = [] if self._has_unseen_work or self.tracker.failed else regions.idle()
            if idle and self._await_device(GRACE_SECONDS):
                regions.release(idle)
            try:
                return regions.allocate(nbytes, stream)
            except DriverError as problem:
                wanted = f"{nbytes} bytes of symmetric memory on GPU {self.ordinal}"
                raise MemoryError(f"cannot allocate {wanted}: {problem}") from None

    def window(
        self,
        group: Group,
        direct: GpuDirect,
        library: str,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> window.Window:
        elements = math.prod(shape)
        signature = Signature(Collective.BARRIER, code_of(dtype), 0, Purpose.WINDOW, 0, elements)
        with self._lock, self._device.setting_up():
            self._require_open(group)
            kernels = self.load(variants.WINDOW)
            self.catch_up(group)
            is_mapped = group.shares_memory and group.size <= abi.RANKS_MAX
            if is_mapped:
                found = self._device_group_for(group, signature)
                is_mapped = isinstance(found, DeviceGroup) and found.is_connected
            if group.shares_memory and not is_mapped:
                self._gpu.warn_once(
                    "windows are in pinned memory, because not all GPUs can map each other's"
                )
            parameters = self._device_groups.switcher.whole_slot.parameters
            shared = self._windows.share(
                group, signature, parameters, None if is_mapped else direct
            )
            self._has_unseen_work = True
        return window.Window(shared, kernels, library, shape, dtype)

    def enter(self, group: Group) -> None:
        """From here on, using an older graph or window fails this generation."""
        self._fast_paths.clear()
        self._entered = group
        self.scratches.member_id = group.member_ids[group.rank]
        if self._has_unseen_work:
            with self._lock:
                if not self._closed:
                    self.tracker.stop()
                    if not self._await_unseen_work():
                        raise give_up(group)
                    self._begin(group)

    def _begin(self, group: Group) -> None:
        """Ends the last generation's kernels, and only then releases what they use."""
        self.tracker.stop()
        if not self.tracker.settle(GRACE_SECONDS):
            raise give_up(group)
        self.launch_cache.clear()
        with self._device.setting_up():
            self._device_groups.begin()
            self._launcher.switcher = self._device_groups.switcher
            self.scratches.keep_only(group.member_ids)
            self._regions.leave(group.member_ids)
        self.tracker.begin(group)

    def _await_device(self, seconds: float) -> bool:
        with self._device.all_work() as is_done:
            return self.tracker.wait_until(is_done, seconds)

    def _await_unseen_work(self) -> bool:
        """Waits for all streams, since the host cannot know which ones run that work."""
        is_needed = self._has_unseen_work and not self._closed
        return not is_needed or self._await_device(self._config.timeout + GRACE_SECONDS)

    def drain(self, group: Group) -> None:
        """Waits for every queued call, and raises if one of this generation has failed."""
        tracker = self.tracker
        if not tracker.settle(GRACE_SECONDS) or not self._await_unseen_work():
            raise give_up(group)
        if tracker.failed and tracker.group is group:
            tracker.poll()
            raise group.poll_error() or DriverError("a call failed on the GPU")
        self._windows.drain(group)

    def is_busy(self) -> bool:
        return bool(self.status.finished < self.tracker.calls.ticket)

    def poll(self) -> None:
        self.tracker.poll()
        self.tracker.tell_of_wait()
        self.tracker.check_signal_wait()
        self._regions.poll()
        group, entered, now = self.tracker.group, self._entered, time.monotonic()
        staying = entered.member_ids if entered and not entered.is_stopped() else ()
        if group is None or not group.is_stopped() or not self._regions.maps_others(staying):
            self._running_at = now
        elif now - self._running_at > _STOPPED_SECONDS and not self._has_unseen_work:
            self._running_at = now
            unmap = functools.partial(self._unmap_peers, group, staying)
            threading.Thread(target=unmap, name="elastic-comm-mapper", daemon=True).start()

    def _unmap_peers(self, group: Group, staying: Sequence[str]) -> None:
        """A mapping keeps a dead peer's memory, which its replacement may need.

        The next generation's first call would unmap it too, but a rank that is alone or that waits
        for `min_size` makes none.
        """
        with self._lock, contextlib.suppress(DriverError), self._device.setting_up():
            if group is self.tracker.group and not self._closed and self.tracker.is_idle():
                self._unmapped_in = group
                self.launch_cache.clear()
                self._regions.leave(staying)

    def revoke(self, generation: int) -> None:
        self.tracker.revoke(generation)

    def close(self) -> None:
        """Fails the calls that are still queued.

        Memory that a kernel may still use is not freed.
        """
        self.tracker.stop()
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._launcher.close()
            self._gpu.staging.close()
            self.launch_cache.clear()
            self.tracker.stop()
            never_freed.add(self)
            # Nothing can be freed in a broken context, and its user has already had an error.
            with contextlib.suppress(DriverError):
                idle = self.tracker.wait_until(self.tracker.is_idle, GRACE_SECONDS)
                self._windows.free_ended()
                if idle and not (self._has_unseen_work or self.is_scratch_in_use):
                    self._free()

    def _free(self) -> None:
        with self._device.setting_up():
            self._device_groups.close()
            self._regions.close(lambda: self._await_device(GRACE_SECONDS))
            self.scratches.close()
            self._status_page.close()
        never_freed.remove(self)


def _require_layouts(call: Call) -> None:
    for view in (call.input, call.output):
        if view and not view.contiguous:
            arrays.describe(view, abi.Array())


def _compiled(device: int, variant: variants.Variant) -> dict[str, Any]:
    try:
        return variants.load(device, variant)
    except Exception as problem:
        raise DriverError(
            f"cannot compile and load {variant.name} for GPU {device}, which takes CuPy with "
            f"NVRTC 12.4 or newer: {problem}"
        ) from problem
