"""A communicator's way to the GPU: it queues kernels on the caller's stream, and follows them."""

import contextlib
import ctypes
import logging
import math
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from elastic_comm.config import Config
from elastic_comm.core.arrays import allocate
from elastic_comm.core.calls import Collective, Purpose, Signature, code_of
from elastic_comm.core.gpu_probe import require_gpu
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device import abi, arrays, deferred_free, variants
from elastic_comm.cuda.device.driver import DriverError, check, cu, device_at
from elastic_comm.cuda.device.fabric import GRACE_SECONDS, Fabric, give_up
from elastic_comm.cuda.device.memory import HostPage
from elastic_comm.cuda.device.staging import Staging, require_on
from elastic_comm.cuda.intranode import launches, plans, window
from elastic_comm.cuda.intranode.completions import CudaOperation, Ledger
from elastic_comm.cuda.intranode.device_group import Group, Scratches
from elastic_comm.cuda.intranode.device_groups import Groups
from elastic_comm.cuda.intranode.kernel_launcher import Launcher
from elastic_comm.cuda.intranode.launches import Job
from elastic_comm.cuda.intranode.symmetric_memory import Lease, Regions
from elastic_comm.cuda.p2p.backend import Post
from elastic_comm.cuda.p2p.error_propagation import Taint
from elastic_comm.errors import ConfigError

__all__ = ["CudaOperation", "CudaPath"]

logger = logging.getLogger(__name__)

# How long a capture waits for peers to map an array, which it would otherwise stage for good.
_MAPPING_SECONDS = 1.0
_JOBS_KEPT = 4096
# Reading less than this in place gains nothing, and a region takes 2 MiB at least.
_SYMMETRIC_BYTES_MIN = 64 << 10
# Closed paths whose kernels may yet run, from a graph or behind the user's own.
_never_freed: set["CudaPath"] = set()


class CudaPath:
    """`submit`, `drain` and the copies belong to callers. `poll` and `revoke` never block."""

    def __init__(self, device: int, config: Config) -> None:
        count = require_gpu()
        if not 0 <= device < count:
            raise ConfigError(f"there is no GPU {device}: this process sees {count}")
        self.device = device
        self._config = config
        self._gpu = device_at(device)
        deferred_free.sweep()
        self._regions = Regions(self._gpu)
        with self._gpu.setting_up():
            self._kernels = {variant: _compiled(device, variant) for variant in variants.COMMON}
            self._scratches = Scratches(self._gpu, config, self._regions)
            self._status_page = HostPage()
        self._status = status = abi.Status.from_buffer(self._status_page.buffer)
        self._ledger = Ledger(status, self._gpu.check_health)
        self._launcher = Launcher(device, self._ledger, status, self._status_page.address)
        self._groups = Groups(self._gpu, self._scratches, self._ledger, self._status_page.address)
        self.staging = Staging(device, self._scratches.own.address + abi.SCRATCH_BYTES)
        self.stage, self.unstage = self.staging.stage, self.staging.unstage
        taint = Taint(self._ledger, status, self._scratches.own.address)
        self.post = Post(self._gpu, self._scratches, self.staging, taint, self.tell_once)
        # In the host's memory. The word there is not 0 once a kernel of this generation has failed.
        self.fault_address = ctypes.addressof(status) + abi.Status.fault.offset
        self.order = self._lock = threading.RLock()
        self.known_jobs: dict[Hashable, Job] = {}
        self._warnings_told: set[str] = set()
        # The host sees neither replays nor the kernels that use a window.
        self._has_unseen_work = False
        self._closed = False

    def submit(
        self, fabric: Fabric, call: Call, timeout: float, blocking: bool
    ) -> CudaOperation | None:
        """Queues a call. None, on all ranks alike, means that it has to go through the host."""
        view = call.input or call.output
        assert view is not None
        require_on(self.device, view)
        with self._lock, self._gpu:
            self._require_open(fabric)
            stream = arrays.current_stream(view)
            if check(cu.cuStreamIsCapturing(stream)):
                return self._capture(fabric, call, stream, timeout)
            views = (each and each[1:] for each in (call.input, call.output))
            lane = fabric.numbering[1], fabric.is_whole
            key = lane, call.signature, call.lengths, call.input is call.output, *views
            known = self.known_jobs.get(key) if fabric.whole is self._ledger.fabric else None
            if job := known or self._build(fabric, call, key):
                operation = self._launcher.queue(job, call, stream, timeout)
                operation.overlapped = not blocking and stream != 0
                return operation
            self._launcher.flush()
        return None

    def catch_up(self, fabric: Fabric) -> None:
        """Messages share the kernels' word of failure, which must be of their generation."""
        if fabric is not self._ledger.fabric:
            with self._lock:
                self._require_open(fabric)
                if fabric is not self._ledger.fabric:
                    self._begin(fabric)

    def has_graphs(self) -> bool:
        return self._groups.switch.returns_home

    def is_captured(self, call: Call) -> bool:
        """It also raises for arrays that `submit` would refuse."""
        view = call.input or call.output
        assert view is not None
        require_on(self.device, view)
        _require_layouts(call)
        with self._gpu:
            return bool(check(cu.cuStreamIsCapturing(arrays.current_stream(view))))

    def learn(self, fabric: Fabric, key: Hashable, call: Call) -> Job | None:
        """Prepares the fast path for a call, if its group is set up."""
        with self._lock, self._gpu:
            is_current = fabric.whole is self._ledger.fabric and not self._closed
            is_ready = is_current and isinstance(self._groups.find(fabric), Group)
            if not (is_ready and call.input and call.input.device == self.device):
                return None
            job = None if fabric.is_stopped() else self._build(fabric, call, key)
            return job if job and job.is_final else None

    def repeat(
        self, fabric: Fabric, job: Job, held: object, stream: int, timeout: float, overlapped: bool
    ) -> CudaOperation | None:
        """Queues a call that `learn` has prepared. None if it has to take the slow path."""
        with self._lock:
            if self._closed or not (fabric.whole is job.group.fabric.whole is self._ledger.fabric):
                return None
            return self._launcher.repeat(job, held, stream, timeout, overlapped)

    @contextlib.contextmanager
    def sharing_launches(self) -> Iterator[None]:
        with self._lock, self._gpu, self._launcher.sharing_launches():
            yield

    def _require_open(self, fabric: Fabric) -> None:
        if self._closed:
            raise fabric.error() or RuntimeError("the communicator is closed")

    def _capture(self, fabric: Fabric, call: Call, stream: int, timeout: float) -> CudaOperation:
        job = self._build(fabric, call, None)
        if job is None:
            raise ValueError(f"{call.signature} goes through the host, so no graph can capture it")

        def is_final() -> bool:
            nonlocal job
            job = job if job and job.is_final else self._build(fabric, call, None)
            return job is not None and job.is_final

        self._ledger.wait_until(is_final, _MAPPING_SECONDS)
        self._has_unseen_work = True
        with self._gpu.setting_up():
            ticket = self._launcher.prepare_for_graphs(timeout)
        if not self._ledger.wait_until(lambda: self._status.finished >= ticket, timeout):
            raise give_up(fabric)
        return self._launcher.capture(job, stream, timeout)

    def _build(self, fabric: Fabric, call: Call, key: Hashable) -> Job | None:
        """With no key, the job is for a graph."""
        signature = call.signature
        _require_layouts(call)  # First, so that no peer is left waiting.
        kernels = self.load(variants.variant_for(signature))
        group = self._group_for(fabric, signature)
        if isinstance(group, str):
            self.tell_once(f"the group cannot share device memory: {group}")
            return None
        if group.geometry.is_ring and plans.is_pairwise(signature):
            self.tell_once("all_to_all with counts has no kernel for a ring")
            return None
        self._regions.poll()
        launch, capturing = self._launcher.launch, key is None
        job = launches.build(self.device, group, launch, kernels, self._regions, call, capturing)
        if key is not None and job.is_final:
            if len(self.known_jobs) >= _JOBS_KEPT:
                self.known_jobs.clear()
            self.known_jobs[key] = job
        return job

    def load(self, variant: variants.Variant) -> dict[str, Any]:
        with self._lock:
            if variant not in self._kernels:
                if self._groups.share_context():
                    # Loading waits for running kernels, and keeps out the ranks that those await.
                    self._launcher.flush()
                    self._ledger.settle(GRACE_SECONDS)
                with self._gpu.setting_up():
                    self._kernels[variant] = _compiled(self.device, variant)
            return self._kernels[variant]

    def connect(self, fabric: Fabric, signature: Signature) -> Group | str:
        """Or why there is none. Collective the first time, on behalf of that call."""
        with self._lock, self._gpu:
            self._require_open(fabric)
            return self._group_for(fabric, signature)

    def adopt(self, child: Fabric) -> None:
        """One thread may go on to make the calls of several ranks, and could not meet itself."""
        with self._lock:
            whole = self._groups.find(child.whole) if child.whole is self._ledger.fabric else None
        if isinstance(whole, Group) and whole.has_threads:
            self.connect(child, Signature(Collective.BARRIER, purpose=Purpose.SPLIT))

    def _group_for(self, fabric: Fabric, signature: Signature) -> Group | str:
        """Or why there is none."""
        if fabric.whole is not self._ledger.fabric:
            self._begin(fabric.whole)
        while (group := self._groups.find(fabric)) is None:
            self._launcher.flush()  # A peer may be waiting for those calls before it comes here.
            if not fabric.is_whole:
                self._groups.switch.function = self.load(variants.SWITCH)["seat"]
            self._groups.connect(fabric, signature)
            if (
                isinstance(new := self._groups.find(fabric), Group)
                and new.geometry.uses_copy_engine
            ):
                self.post.vacate(fabric, self._config.timeout)
        return group

    def tell_once(self, reason: str) -> None:
        self.warn_once(f"GPU arrays travel through the host, because {reason}")

    def warn_once(self, warning: str) -> None:
        if warning not in self._warnings_told:
            self._warnings_told.add(warning)
            logger.warning("%s", warning)

    def empty(self, library: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        lease = self._lease(nbytes, library) if nbytes >= _SYMMETRIC_BYTES_MIN else None
        if lease is None:
            return allocate(library, shape, dtype, self.device)
        return arrays.over(lease, lease.address, self.device, library, shape, dtype)

    def _lease(self, nbytes: int, library: str) -> Lease | None:
        stream, regions = arrays.stream_of(library, self.device), self._regions
        with self._lock, self._gpu.setting_up():
            # A graph's memory must be its own, which only the library's allocator can see to.
            if self._closed or check(cu.cuStreamIsCapturing(stream)):
                return None
            self._ledger.poll()
            if lease := regions.reuse(nbytes, stream):
                return lease
            self.known_jobs.clear()
            # After a failure, or from a graph, peers may still read what nobody here holds.
            idle = [] if self._has_unseen_work or self._ledger.failed else regions.idle()
            if idle and self._await_device(GRACE_SECONDS):
                regions.release(idle)
            try:
                return regions.allocate(nbytes, stream)
            except DriverError as problem:
                wish = f"{nbytes} bytes of symmetric memory on GPU {self.device}"
                raise MemoryError(f"cannot allocate {wish}: {problem}") from None

    def window(
        self, fabric: Fabric, library: str, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> window.Window:
        elements = math.prod(shape)
        signature = Signature(Collective.BARRIER, code_of(dtype), 0, Purpose.WINDOW, 0, elements)
        with self._lock, self._gpu.setting_up():
            self._require_open(fabric)
            kernels = self.load(variants.WINDOW)
            group = self._group_for(fabric, signature)
            if isinstance(group, str) or not group.is_connected:
                reason = group if isinstance(group, str) else "some of its GPUs have no peer access"
                raise ConfigError(f"this group can have no window: {reason}")
            shared = window.share(self._gpu, fabric, signature, group, self._config.timeout)
            self._has_unseen_work = True
        return window.Window(shared, kernels, library, shape, dtype)

    def enter(self, fabric: Fabric) -> None:
        """For when a generation begins. From here on, an older graph or window fails this one."""
        self.post.end_generation()
        self._scratches.member_id = fabric.member_ids[fabric.rank]
        if self._has_unseen_work:
            with self._lock:
                if not self._closed:
                    self._ledger.stop()
                    if not self._await_unseen_work():
                        raise give_up(fabric)
                    self._begin(fabric)

    def _begin(self, fabric: Fabric) -> None:
        """Ends the last generation's kernels, and only then lets go of what they use."""
        self._ledger.stop()
        if not self._ledger.settle(GRACE_SECONDS):
            raise give_up(fabric)
        self.known_jobs.clear()
        with self._gpu.setting_up():
            self._groups.begin()
            self._launcher.switch = self._groups.switch
            self._scratches.keep_only(fabric.member_ids)
            self._regions.leave(fabric.member_ids)
        self._ledger.begin(fabric)

    def _await_device(self, seconds: float) -> bool:
        with self._gpu.all_work() as is_done:
            return self._ledger.wait_until(is_done, seconds)

    def _await_unseen_work(self) -> bool:
        """Nothing tells on which streams that runs, so this waits for all of them."""
        is_needed = self._has_unseen_work and not self._closed
        return not is_needed or self._await_device(self._config.timeout + GRACE_SECONDS)

    def drain(self, fabric: Fabric) -> None:
        """Waits for every queued call, and raises if one of this generation has failed."""
        ledger = self._ledger
        if not ledger.settle(GRACE_SECONDS) or not self._await_unseen_work():
            raise give_up(fabric)
        if ledger.failed and ledger.fabric is fabric:
            ledger.poll()
            raise fabric.error() or DriverError("a call failed on the GPU")

    def poll(self) -> None:
        self.post.release_if_stopped()
        self._ledger.poll()
        self._regions.poll()

    def revoke(self, generation: int) -> None:
        self.post.release_if_stopped()  # First, since freed kernels let the sends behind them go.
        self._ledger.revoke(generation)

    def close(self) -> None:
        """Fails what is still queued. Memory that a kernel may yet touch is left allocated."""
        self._ledger.stop()
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._launcher.close()
            self.staging.close()
            self.known_jobs.clear()
            self._ledger.stop()
            _never_freed.add(self)
            # Of a broken context nothing can be freed, and whoever used it has been told.
            with contextlib.suppress(DriverError):
                idle = self._ledger.wait_until(self._ledger.is_idle, GRACE_SECONDS)
                if self.post.close() and idle and not self._has_unseen_work:
                    self._free()

    def _free(self) -> None:
        with self._gpu.setting_up():
            self._groups.close()
            self._regions.close(lambda: self._await_device(GRACE_SECONDS))
            self._scratches.close()
            self._status_page.close()
        _never_freed.remove(self)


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
