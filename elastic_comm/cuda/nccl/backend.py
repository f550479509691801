"""Runs collectives in NCCL, with a communicator for each group."""

import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from elastic_comm.backend.base import Backend, Request
from elastic_comm.backend.generation import Generation
from elastic_comm.backend.group import Group
from elastic_comm.backend.tuned import choice_for
from elastic_comm.backend.work import CallWork
from elastic_comm.config import Config, tuning
from elastic_comm.core.calls import Purpose, Signature
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device.context import GRACE_SECONDS, STUCK, GpuContext, give_up, is_capturing
from elastic_comm.cuda.device.driver import DriverError
from elastic_comm.cuda.intranode.symmetric_memory import Region, Regions
from elastic_comm.cuda.nccl import library, registration, staging
from elastic_comm.cuda.nccl.call_queue import CallQueue, NcclOperation
from elastic_comm.cuda.nccl.communicator import (
    AbortCheck,
    Aborted,
    NcclCommunicator,
    await_aborts,
    wait_until,
)
from elastic_comm.cuda.nccl.failures import fail_generation
from elastic_comm.cuda.nccl.library import ID_BYTES, NcclError, Result
from elastic_comm.cuda.nccl.plans import Halves, Operation
from elastic_comm.cuda.nccl.registration import Registrations
from elastic_comm.cuda.nccl.reuse import PeerInfo, SetUpMethod, choose_method, own_peer_info
from elastic_comm.errors import ConfigError

logger = logging.getLogger(__name__)

_PER_THREAD_STREAM = 2
_HALVES = {tuning.NCCL: Halves.ALL_IN_FP32, tuning.NCCL_HALF: Halves.NONE_IN_FP32}


class _LastCommunicator(NamedTuple):
    """The whole group's last communicator."""

    communicator: NcclCommunicator
    generation: Generation


class NcclBackend(Backend):
    is_stream_ordered = True

    def __init__(
        self,
        gpu: GpuContext,
        regions: Regions,
        config: Config,
        note_set_up: Callable[[str, float], None],
    ) -> None:
        self.library = nccl = library.require(config.nccl_library)
        if config.nccl_register and not nccl.has("CommRevoke"):
            raise ConfigError(f"nccl_register needs ncclCommRevoke, which {nccl} lacks")
        self._context, self._gpu, self._config = gpu, gpu.device, config
        self._note_set_up = note_set_up
        self._info = own_peer_info(
            self._gpu.uuid,
            nccl.version,
            can_shrink=nccl.has("CommShrink"),
            can_grow=nccl.has("CommGrow") and nccl.has("CommRevoke"),
        )
        with self._gpu.setting_up():
            staging.load_kernels(gpu.ordinal)
        self._lock = threading.RLock()
        self._call_queues: dict[weakref.ref[Group], CallQueue] = {}
        self._last: _LastCommunicator | None = None
        self._closed = False
        self._regions, regions.before_release = regions, self._deregister
        self._registrations: dict[NcclCommunicator, Registrations] = {}

    def submit(self, work: CallWork, request: Request) -> NcclOperation:
        group, call, timeout = work.group, request.call, request.timeout
        with self._lock, self._gpu:
            if self._closed:
                raise group.error()
            stream = stream_for(self._context, call)
            staged = staging.StagedCall(call, group.place, self._halves(group, call.signature))
            call_queue = self._call_queue_for(group)
            operation = NcclOperation(call_queue, call.signature, (group, call))
            operation.timeout, operation.overlapped = timeout, request.overlaps(stream)
            operation.comparison = call_queue.checks.compare(group, call, timeout)
            communicator = call_queue.communicator or self._connect(group, call_queue)
            with _failing(group):
                aliases = self._register(group, call, staged, communicator, operation)
                launch = functools.partial(_launch, call_queue, communicator, aliases, stream)
                native = group.generation.native
                operation.call_number = native.enter(call.signature, True, group.lane)
                with call_queue.queueing(operation, stream), _reporting(call_queue, communicator):
                    if call_queue.is_stopped():
                        raise Aborted
                    staged.queue(launch, self._gpu.ordinal, stream)
        return operation

    def _halves(self, group: Group, signature: Signature) -> Halves:
        table = group.gpu_table if "cuda" in self._config.transports else None
        return _HALVES.get(choice_for(table, signature) or "", Halves.AVERAGES_IN_FP32)

    def _register(
        self,
        group: Group,
        call: Call,
        staged: staging.StagedCall,
        communicator: NcclCommunicator,
        operation: NcclOperation,
    ) -> Sequence[int]:
        """The registered addresses of the input and the output, if all ranks have such."""
        if not self._config.nccl_register or staged.plan.converts:
            return ()
        if not registration.may_gain(call.signature, group.size):
            return ()
        if (own := self._registrations.get(communicator)) is None:
            self._registrations = {
                key: kept for key, kept in self._registrations.items() if not key.is_aborted
            }
            own = Registrations(communicator, self._gpu, self._regions)
            self._registrations[communicator] = own
        placement = None if staged.is_copied else own.find(call, group.place)
        assert operation.comparison is not None
        if not (operation.comparison.agree_on(placement and placement.digest) and placement):
            return ()
        operation.registered = placement.regions
        return own.addresses(placement)

    def _deregister(self, regions: Sequence[Region]) -> None:
        """Only a communicator of a running generation can ask its peers to. Others are aborted."""
        with self._lock:
            for communicator, own in self._registrations.items():
                if communicator.is_aborted or not any(region in own for region in regions):
                    continue
                queues = self._call_queues.values()
                queue = next((each for each in queues if each.communicator is communicator), None)
                try:
                    if queue is None or not _settle(queue, queue.generation) or queue.is_stopped():
                        raise Aborted
                    own.remove(regions, _abort_check(queue.generation, self._config.timeout))
                except BaseException as problem:
                    if queue is not None:
                        fail_generation(queue.generation, problem)
                    communicator.abort()
                    if not isinstance(problem, Aborted | NcclError):
                        raise

    def enter(self, whole: Group) -> None:
        """A peer that was frozen in a call may yet write to the arrays that were registered."""
        if self._registrations:
            with self._lock:
                self._retire(whole)
                if not self._replace_exposed_pages(self._config.timeout):
                    raise give_up(whole)

    def _replace_exposed_pages(self, seconds: float) -> bool:
        """False if the GPU did not come to rest in time."""
        if not (exposed := self._regions.exposed()):
            return True
        deadline = time.monotonic() + seconds
        with self._gpu.setting_up(), self._gpu.all_work() as is_done:
            wait_until(lambda: is_done() or time.monotonic() > deadline, lambda: None)
            if is_idle := is_done():
                for region in exposed:
                    self._regions.replace_pages(region)
        return is_idle

    def can_use_stream_of(self, call: Call) -> bool:
        """Whether `stream_for` would accept it."""
        with self._gpu:
            stream = self._context.stream_of(call)
            return stream != _PER_THREAD_STREAM and not is_capturing(stream)

    def _call_queue_for(self, group: Group) -> CallQueue:
        call_queue = self._call_queues.get(weakref.ref(group))
        if call_queue is None:
            self._retire(group)
            call_queue = self._call_queues[weakref.ref(group)] = CallQueue(self._gpu, group)
        return call_queue

    def _retire(self, new_group: Group) -> None:
        """Ends the call queues of earlier generations, and those of children that were dropped."""
        for reference, call_queue in list(self._call_queues.items()):
            if call_queue.generation is not new_group.generation or reference() is None:
                call_queue.stop()
                # Otherwise an aborted kernel might still write to an array of this generation.
                if not _settle(call_queue, new_group.generation):
                    raise new_group.error()
                self._end(reference)

    def _end(self, reference: weakref.ref[Group]) -> None:
        call_queue = self._call_queues[reference]
        call_queue.close()
        del self._call_queues[reference]
        communicator = call_queue.communicator
        if communicator and not (self._last and self._last.communicator is communicator):
            communicator.abort()

    def _connect(self, group: Group, call_queue: CallQueue) -> NcclCommunicator:
        """Creates or reuses the group's communicator. It is collective."""
        if group.size == 1:
            # A single rank's calls are just copies. NCCL would set up, and later free, its maximum
            # number of channels for them.
            call_queue.communicator = NcclCommunicator(self.library, self._gpu.setting_up)
            return call_queue.communicator
        generation = group.generation
        info, parent = self._info_and_parent(group)
        rows = group.exchange(Purpose.CUDA_SETUP, info.pack())
        ranks, started = [PeerInfo.unpack(row) for row in rows], time.monotonic()
        method = choose_method(ranks, lambda rank: generation.name(group.members[rank]))
        if method is SetUpMethod.INIT or info.parent != ranks[0].parent:
            parent = None
        if group.is_whole and self._last is not None:
            if parent is None:
                self._last.communicator.abort()
            self._last = None
        if method is SetUpMethod.KEEP and parent is not None:
            communicator = parent
        else:
            communicator = NcclCommunicator(self.library, self._gpu.setting_up)
            with contextlib.ExitStack() as undo:
                undo.callback(communicator.abort)
                try:
                    with _failing(group):
                        self._make(communicator, method, parent, group, ranks)
                finally:
                    if parent is not None and communicator.parent is None:
                        parent.abort()
                undo.pop_all()
        if group.is_whole:
            self._last = _LastCommunicator(communicator, generation)
        call_queue.communicator, seconds = communicator, time.monotonic() - started
        self._note_set_up(method, seconds)
        logger.info("%s: %s, %s in %.3f s", generation.context(), self.library, method, seconds)
        return communicator

    def _info_and_parent(self, group: Group) -> tuple[PeerInfo, NcclCommunicator | None]:
        if self._last is None or not group.is_whole:
            return self._info, None
        (communicator, old), new = self._last, group.generation
        is_same_member = old.member_ids[old.rank] == new.member_ids[new.rank]
        if not is_same_member or communicator.is_aborted or communicator.error():
            return self._info, None
        with_parent = self._info._replace(
            parent=old.number, parent_rank=old.rank, parent_size=old.size
        )
        if communicator.has_registered:  # It could not be freed if that were interrupted.
            with_parent = with_parent._replace(can_shrink=False, can_grow=False)
        return with_parent, communicator

    def _make(
        self,
        communicator: NcclCommunicator,
        method: SetUpMethod,
        parent: NcclCommunicator | None,
        group: Group,
        ranks: list[PeerInfo],
    ) -> None:
        check_abort = _abort_check(group.generation, self._config.timeout)
        if method is SetUpMethod.SHRINK:
            assert parent is not None
            lost = set(range(ranks[0].parent_size)) - {each.parent_rank for each in ranks}
            return communicator.shrink(parent, sorted(lost), check_abort)
        unique = np.zeros(ID_BYTES, np.uint8)
        if group.rank == 0:
            unique.data[:] = communicator.new_id(parent, check_abort)
        group.spread(Purpose.CUDA_SETUP, unique, 0)
        if method is SetUpMethod.GROW:
            return communicator.grow(parent, unique.tobytes(), group.rank, group.size, check_abort)
        try:
            communicator.init(unique.tobytes(), group.rank, group.size, check_abort)
        except NcclError as problem:
            if problem.result in (Result.INVALID_ARGUMENT, Result.INVALID_USAGE):
                raise ConfigError(f"{self.library} refuses this group: {problem}") from None
            raise

    def drain(self, whole: Group) -> None:
        for call_queue in list(self._call_queues.values()):
            _settle(call_queue, whole.generation)
            if call_queue.broken is not None:
                raise call_queue.broken

    def poll(self) -> None:
        for call_queue in list(self._call_queues.values()):
            call_queue.poll()

    def revoke(self, generation: int) -> None:
        for call_queue in list(self._call_queues.values()):
            if call_queue.generation.number == generation:
                call_queue.stop()

    def close(self) -> None:
        """Fails the calls that are still queued."""
        for call_queue in list(self._call_queues.values()):
            call_queue.stop()
        with self._lock:
            self._closed = True
            # Nothing can be moved in a broken context, and its user has already had an error.
            with contextlib.suppress(DriverError):
                for call_queue in self._call_queues.values() if self._registrations else ():
                    call_queue.settle(GRACE_SECONDS)
                self._replace_exposed_pages(GRACE_SECONDS)
            for reference in list(self._call_queues):
                self._end(reference)
            if self._last is not None:
                self._last.communicator.abort()
        await_aborts()


def stream_for(gpu: GpuContext, call: Call) -> int:
    stream = gpu.require_uncaptured(call, "goes through NCCL, where nothing checks a replay")
    if stream == _PER_THREAD_STREAM:
        raise ValueError("NCCL launches on a thread of its own, so not on a per-thread stream")
    return stream


def _settle(call_queue: CallQueue, current: Generation) -> bool:
    if not (has_ended := call_queue.settle(GRACE_SECONDS)):
        current.revoke_because(f"failed: {STUCK}")
    return has_ended


def _abort_check(generation: Generation, seconds: float) -> AbortCheck:
    deadline = time.monotonic() + seconds

    def check_abort() -> None:
        generation.native.check_for_departed_peers()
        if time.monotonic() > deadline:
            generation.revoke_because(f"failed: NCCL has not answered within {seconds:g} s")
        if generation.native.stopped:
            raise Aborted

    return check_abort


@contextlib.contextmanager
def _failing(group: Group) -> Iterator[None]:
    """Fails the generation if the block fails, since peers are waiting for its work."""
    try:
        yield
    except BaseException as problem:
        fail_generation(group.generation, problem)
        if isinstance(problem, Aborted | NcclError):
            raise group.error("the set-up of NCCL") from None
        raise


def _launch(
    call_queue: CallQueue,
    communicator: NcclCommunicator,
    aliases: Sequence[int],
    stream: int,
    operations: Sequence[Operation],
) -> None:
    if aliases:
        [(name, arguments)] = operations
        operations = [(name, (*aliases, *arguments[len(aliases) :]))]
    communicator.launch(operations, stream, call_queue.poll)


@contextlib.contextmanager
def _reporting(call_queue: CallQueue, communicator: NcclCommunicator) -> Iterator[None]:
    """A failure of NCCL in the block is not raised. The operation reports it."""
    try:
        yield
    except BaseException as problem:
        fail_generation(call_queue.generation, problem)
        communicator.abort()
        communicator.await_pending_launch()
        if not isinstance(problem, Aborted | NcclError):
            raise
