"""Runs collectives in NCCL, with a communicator for each group."""

import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from elastic_comm.backend.base import Backend, Request
from elastic_comm.backend.generation import Generation
from elastic_comm.backend.group import Group
from elastic_comm.backend.work import CallWork
from elastic_comm.config import Config
from elastic_comm.core.calls import Purpose
from elastic_comm.core.validate import Call
from elastic_comm.cuda.device.context import GRACE_SECONDS, STUCK, GpuContext
from elastic_comm.cuda.nccl import library, staging
from elastic_comm.cuda.nccl.call_queue import Channel, NcclOperation
from elastic_comm.cuda.nccl.communicator import Aborted, Communicator, Patience, await_aborts
from elastic_comm.cuda.nccl.failures import blame
from elastic_comm.cuda.nccl.library import ID_BYTES, NcclError, Result
from elastic_comm.cuda.nccl.reuse import Greeting, Way, choose_way, introduce
from elastic_comm.errors import ConfigError

logger = logging.getLogger(__name__)

_PER_THREAD_STREAM = 2


class _Heirloom(NamedTuple):
    """The whole group's last communicator."""

    communicator: Communicator
    generation: Generation


class NcclBackend(Backend):
    is_stream_ordered = True

    def __init__(
        self, gpu: GpuContext, config: Config, note_set_up: Callable[[str, float], None]
    ) -> None:
        self.library = nccl = library.require(config.nccl_library)
        self._context, self._gpu, self._config = gpu, gpu.device, config
        self._note_set_up = note_set_up
        self._greeting = introduce(
            self._gpu.uuid,
            nccl.version,
            can_shrink=nccl.has("CommShrink"),
            can_grow=nccl.has("CommGrow") and nccl.has("CommRevoke"),
        )
        with self._gpu.setting_up():
            staging.load_kernels(gpu.ordinal)
        self._lock = threading.RLock()
        self._channels: dict[weakref.ref[Group], Channel] = {}
        self._heirloom: _Heirloom | None = None
        self._closed = False

    def submit(self, work: CallWork, request: Request) -> NcclOperation:
        group, call, timeout = work.group, request.call, request.timeout
        with self._lock, self._gpu:
            if self._closed:
                raise group.error()
            stream = stream_for(self._context, call)
            with staging.staged(call, group.place, self._gpu.ordinal, stream) as queue:
                channel = self._channel_for(group)
                operation = NcclOperation(channel, call.signature, (group, call))
                operation.timeout, operation.overlapped = timeout, request.overlaps(stream)
                operation.comparisons = channel.checks.compare(group, call, timeout)
                communicator = channel.communicator or self._connect(group, channel)
                with _failing(group):
                    native = group.generation.native
                    operation.call_number = native.enter(call.signature, True, group.lane)
                    with channel.queueing(operation, stream):
                        _queue(channel, communicator, queue, stream)
        return operation

    def _channel_for(self, group: Group) -> Channel:
        channel = self._channels.get(weakref.ref(group))
        if channel is None:
            self._retire(group)
            channel = self._channels[weakref.ref(group)] = Channel(self._gpu, group)
        return channel

    def _retire(self, newcomer: Group) -> None:
        """Ends the channels of earlier generations, and those of children that were dropped."""
        for reference, channel in list(self._channels.items()):
            if channel.generation is not newcomer.generation or reference() is None:
                channel.stop()
                # Or an aborted kernel might yet write to an array that this generation uses.
                if not _settle(channel, newcomer.generation):
                    raise newcomer.error()
                self._end(reference)

    def _end(self, reference: weakref.ref[Group]) -> None:
        channel = self._channels[reference]
        channel.close()
        del self._channels[reference]
        communicator = channel.communicator
        if communicator and not (self._heirloom and self._heirloom.communicator is communicator):
            communicator.abort()

    def _connect(self, group: Group, channel: Channel) -> Communicator:
        """Collective."""
        if group.size == 1:
            # Its calls are copies. NCCL would set up, and later free, the most channels for them.
            channel.communicator = Communicator(self.library, self._gpu.setting_up)
            return channel.communicator
        generation = group.generation
        greeting, parent = self._greet(group)
        rows = group.exchange(Purpose.CUDA_SETUP, greeting.pack())
        ranks, started = [Greeting.unpack(row) for row in rows], time.monotonic()
        way = choose_way(ranks, lambda rank: generation.name(group.members[rank]))
        if way is Way.INIT or greeting.parent != ranks[0].parent:
            parent = None
        if group.is_whole and self._heirloom is not None:
            if parent is None:
                self._heirloom.communicator.abort()
            self._heirloom = None
        if way is Way.KEEP and parent is not None:
            communicator = parent
        else:
            communicator = Communicator(self.library, self._gpu.setting_up)
            with contextlib.ExitStack() as undo:
                undo.callback(communicator.abort)
                try:
                    with _failing(group):
                        self._make(communicator, way, parent, group, ranks)
                finally:
                    if parent is not None and communicator.parent is None:
                        parent.abort()
                undo.pop_all()
        if group.is_whole:
            self._heirloom = _Heirloom(communicator, generation)
        channel.communicator, seconds = communicator, time.monotonic() - started
        self._note_set_up(way, seconds)
        logger.info("%s: %s, %s in %.3f s", generation.context(), self.library, way, seconds)
        return communicator

    def _greet(self, group: Group) -> tuple[Greeting, Communicator | None]:
        if self._heirloom is None or not group.is_whole:
            return self._greeting, None
        (communicator, old), new = self._heirloom, group.generation
        is_same_member = old.member_ids[old.rank] == new.member_ids[new.rank]
        if not is_same_member or communicator.is_aborted or communicator.error():
            return self._greeting, None
        heir = self._greeting._replace(
            parent=old.number, parent_rank=old.rank, parent_size=old.size
        )
        return heir, communicator

    def _make(
        self,
        communicator: Communicator,
        way: Way,
        parent: Communicator | None,
        group: Group,
        ranks: list[Greeting],
    ) -> None:
        patience = _patience(group, self._config.timeout)
        if way is Way.SHRINK:
            assert parent is not None
            lost = set(range(ranks[0].parent_size)) - {each.parent_rank for each in ranks}
            return communicator.shrink(parent, sorted(lost), patience)
        unique = np.zeros(ID_BYTES, np.uint8)
        if group.rank == 0:
            unique.data[:] = communicator.new_id(parent, patience)
        group.spread(Purpose.CUDA_SETUP, unique, 0)
        if way is Way.GROW:
            return communicator.grow(parent, unique.tobytes(), group.rank, group.size, patience)
        try:
            communicator.init(unique.tobytes(), group.rank, group.size, patience)
        except NcclError as problem:
            if problem.result in (Result.INVALID_ARGUMENT, Result.INVALID_USAGE):
                raise ConfigError(f"{self.library} refuses this group: {problem}") from None
            raise

    def drain(self, whole: Group) -> None:
        for channel in list(self._channels.values()):
            _settle(channel, whole.generation)
            if channel.broken is not None:
                raise channel.broken

    def poll(self) -> None:
        for channel in list(self._channels.values()):
            channel.poll()

    def revoke(self, generation: int) -> None:
        for channel in list(self._channels.values()):
            if channel.generation.number == generation:
                channel.stop()

    def close(self) -> None:
        """Fails what is still queued."""
        for channel in list(self._channels.values()):
            channel.stop()
        with self._lock:
            self._closed = True
            for reference in list(self._channels):
                self._end(reference)
            if self._heirloom is not None:
                self._heirloom.communicator.abort()
        await_aborts()


def stream_for(gpu: GpuContext, call: Call) -> int:
    stream = gpu.require_uncaptured(call, "goes through NCCL, where nothing checks a replay")
    if stream == _PER_THREAD_STREAM:
        raise ValueError("NCCL launches on a thread of its own, so not on a per-thread stream")
    return stream


def _settle(channel: Channel, current: Generation) -> bool:
    if not (has_ended := channel.settle(GRACE_SECONDS)):
        current.revoke_because(f"failed: {STUCK}")
    return has_ended


def _patience(group: Group, seconds: float) -> Patience:
    deadline, generation = time.monotonic() + seconds, group.generation

    def patience() -> None:
        generation.native.check_for_departed_peers()
        if time.monotonic() > deadline:
            generation.revoke_because(f"failed: NCCL has not started within {seconds:g} s")
        if generation.native.stopped:
            raise Aborted

    return patience


@contextlib.contextmanager
def _failing(group: Group) -> Iterator[None]:
    """Peers wait for what the block does, so its failure is the generation's."""
    try:
        yield
    except BaseException as problem:
        blame(group.generation, problem)
        if isinstance(problem, Aborted | NcclError):
            raise group.error("the set-up of NCCL") from None
        raise


def _queue(channel: Channel, communicator: Communicator, queue: staging.Queue, stream: int) -> None:
    """If NCCL fails, it is the operation that tells."""
    try:
        if channel.is_stopped():
            raise Aborted
        queue(functools.partial(communicator.launch, stream=stream, patience=channel.poll))
    except BaseException as problem:
        blame(channel.generation, problem)
        communicator.abort()
        communicator.await_silence()
        if not isinstance(problem, Aborted | NcclError):
            raise
