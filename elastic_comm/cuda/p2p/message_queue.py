"""send and recv between GPUs, as asynchronous copies with no kernel that waits.

A stream only waits for a copy that the peer has already queued. So a call's host waits for the
peer's host where it would with host arrays, and never for a GPU. Messages thus block each other no
more than host messages do. Non-blocking calls run on their own streams.
"""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Iterator

from elastic_comm.backend.group import Group
from elastic_comm.core import _engine
from elastic_comm.cuda.device import abi
from elastic_comm.cuda.device.context import GRACE_SECONDS
from elastic_comm.cuda.device.driver import Device, check, cu
from elastic_comm.cuda.p2p.ends import Ends
from elastic_comm.cuda.p2p.error_propagation import ErrorPropagator
from elastic_comm.cuda.p2p.fifo import FifoReceiver, FifoSender
from elastic_comm.cuda.p2p.transfers import Transfer, event_on

_SLEEP_SECONDS_MIN, _SLEEP_SECONDS_MAX = 5e-5, 1e-3
_CHECK_SECONDS = 0.02


class MessageQueue:
    """The messages of all groups in one generation. A thread advances them while nobody waits."""

    def __init__(self, device: Device, ends: Ends, errors: ErrorPropagator, group: Group) -> None:
        self._device, self._ends, self._errors = device, ends, errors
        self._group, self._generation = group, group.generation
        self._streams: dict[tuple[int, str], int] = {}  # By peer and purpose.
        self._numbers = itertools.count(1)
        # Both are ordered sets. `_open` has all unfinished transfers, and `_moving` has those that
        # still have something to queue.
        self._open: dict[Transfer, None] = {}
        self._moving: dict[Transfer, None] = {}
        self._stuck: list[Transfer] = []  # Their arrays are never released.
        self._lock = threading.RLock()
        self._wakeup = threading.Event()
        self._is_sleeping = self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="elastic-comm-messages", daemon=True)
        self._thread.start()

    def stage_small(self, transfer: Transfer) -> None:
        """Copies a small send into a cell, on the caller's stream, if there is room for it."""
        with self._lock, self._device.setting_up():
            sender = self._ends.sender(transfer.peer)
            transfer.lane = sender.lane
            if transfer.is_small and transfer.nbytes and (cell := sender.small_cell()) is not None:

                def fill(array: abi.Array, part: abi.Part, stream: int) -> None:
                    transfer.piece = sender.fill(0, cell, array, part, stream)
                    transfer.uses[cell] = transfer.piece.use

                transfer.end = sender
                transfer.move(cell, fill)
                sender.flush()

    def start(self, transfer: Transfer, *, on_own_stream: bool) -> None:
        with self._lock:
            if transfer.is_send and not transfer.is_small:
                transfer.piece = transfer.piece._replace(message=next(self._numbers))
            if not on_own_stream:
                transfer.thread = threading.get_ident()
            elif not (transfer.is_send and transfer.is_small):
                with self._device.setting_up():
                    transfer.begins_after = event_on(transfer.stream)
                    purpose = "send" if transfer.is_send else "recv"
                    transfer.stream = self._stream_for(transfer.peer, purpose)
            transfer.submit_header()
            self._open[transfer] = self._moving[transfer] = None
        if on_own_stream or self._is_sleeping:
            self._wakeup.set()

    def _stream_for(self, peer: int, purpose: str) -> int:
        key = peer, purpose
        if key not in self._streams:
            stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._streams[key] = int(stream)
        return self._streams[key]

    def is_queued(self, transfer: Transfer) -> bool:
        """Advances all transfers, and returns whether this one is completely queued."""
        with self._using_gpu():
            self._advance()
        return transfer not in self._moving

    def is_done(self, transfer: Transfer) -> bool:
        """Never blocks."""
        if not transfer.is_done and self._lock.acquire(blocking=False):
            try:
                with self._using_gpu():
                    if transfer not in self._moving:
                        self._check_completion(transfer)
            finally:
                self._lock.release()
        return transfer.is_done

    def join(self, transfer: Transfer, stream: int) -> None:
        with self._using_gpu():
            transfer.hold(stream)

    @contextlib.contextmanager
    def _using_gpu(self) -> Iterator[None]:
        with self._lock:
            try:
                with self._device.setting_up():
                    yield
            except Exception as problem:
                self._group.report_failure(f"a message could not be copied: {problem}")
                self._give_up(list(self._open))

    def _advance(self) -> bool:
        before = self._progress()
        self.release_if_stopped()
        ours = [t for t in self._moving if t.thread in (None, threading.get_ident())]
        for transfer in ours:
            if not transfer.header.done():
                continue
            if transfer.header.failed or self._is_cut_short(transfer):
                transfer.failed = True
                if not transfer.is_queued:
                    transfer.seal()
            elif not transfer.is_queued:
                self._send(transfer) if transfer.is_send else self._expect(transfer)
        for end in {transfer.end for transfer in ours if transfer.end}:
            if isinstance(end, FifoReceiver):
                self._receive(end, ours)
            end.flush()
        for transfer in ours:
            if transfer.is_queued and transfer.header.done():
                self._moving.pop(transfer, None)
            elif transfer.header.done():
                self._check_deadline(transfer)
        return self._progress() != before

    def _progress(self) -> tuple[int, ...]:
        ends = (transfer.end for transfer in self._moving if transfer.end)
        return len(self._moving), *(end.counters.posted + end.counters.claimed for end in ends)

    def _is_cut_short(self, transfer: Transfer) -> bool:
        return self._group.is_stopped() and not transfer.is_small

    def _send(self, transfer: Transfer) -> None:
        if transfer.is_small:
            return transfer.seal()
        transfer.end = sender = self._ends.senders[transfer.peer]

        def fill(cell: int, array: abi.Array, part: abi.Part, stream: int) -> None:
            piece = sender.fill(transfer.piece.message, cell, array, part, stream)
            transfer.uses[cell] = piece.use
            sender.post(piece)

        while not transfer.is_queued and (cell := sender.large_cell()) is not None:
            transfer.move(cell, functools.partial(fill, cell))

    def _expect(self, transfer: Transfer) -> None:
        """Acts on the header of a receive."""
        if transfer.end is not None:
            return
        is_held_up = transfer.read_header()
        receiver = self._ends.receiver(transfer.peer, transfer.lane, is_large=not transfer.is_small)
        if transfer.is_inline:
            transfer.seal_inline_recv()
        elif receiver is None:
            self._generation.revoke(_engine.FaultKind.CLOSED, transfer.peer)
        else:
            transfer.end = receiver
            if transfer.is_small:
                transfer.move(transfer.piece.cell, functools.partial(receiver.read, transfer.piece))
            elif is_held_up:
                transfer.receive_early(self._stream_for(transfer.peer, "early"))

    def _receive(self, receiver: FifoReceiver, transfers: list[Transfer]) -> None:
        while piece := receiver.next_piece():
            waiting = (t for t in transfers if t.end is receiver and not t.is_queued)
            transfer = next((t for t in waiting if t.piece.message == piece.message), None)
            if transfer is None:
                return
            transfer.move(piece.cell, functools.partial(receiver.read, piece))
            receiver.counters.claimed += 1

    def _check_completion(self, transfer: Transfer) -> None:
        if transfer.is_done:
            return
        self.release_if_stopped()
        if not transfer.has_left_stream():
            return self._check_deadline(transfer)
        # These conditions are read only now, since each is set before a wait is released.
        is_doubtful = isinstance(transfer.end, FifoReceiver) and (
            transfer.end.is_invalid() or self._generation.native.neighbour_gave_up()
        )
        is_void = transfer.end is not None and self._group.is_stopped()
        if is_doubtful and not is_void:
            return self._check_deadline(transfer)  # The sender is about to say why.
        if not (is_void or transfer.is_delivered()):
            return self._check_deadline(transfer)
        transfer.finish(failed=transfer.failed or is_void)
        del self._open[transfer]

    def _check_deadline(self, transfer: Transfer) -> None:
        overdue = time.monotonic() - transfer.deadline
        if overdue > GRACE_SECONDS and self._group.is_stopped():
            self._give_up([transfer])
        elif overdue > 0:
            # Until it has left its stream, a buffered send waits for nothing else.
            is_own = transfer.is_send and transfer.is_small and not transfer.has_left_stream()
            culprit = None if is_own else transfer.peer
            self._generation.revoke(_engine.FaultKind.TIMEOUT, culprit, transfer.header.call_id)

    def _give_up(self, transfers: list[Transfer]) -> None:
        self.release_if_stopped()
        for transfer in transfers:
            self._stuck.append(transfer)
            self._moving.pop(transfer, None)
            del self._open[transfer]
            transfer.finish(failed=True)

    def release_if_stopped(self) -> None:
        """Releases the streams' waits.

        Any thread may call it; it never blocks. A late count undoes a release, so this is called
        repeatedly.
        """
        if self._open and self._group.is_stopped():
            ends = {end for transfer in list(self._open) if (end := transfer.end)}
            # All marks come before any release, since a released stream goes on to its other calls.
            for end in ends:
                if isinstance(end, FifoSender):
                    end.counters.invalid = 1
            if any(isinstance(end, FifoReceiver) for end in ends):
                self._errors.fail()
            for end in ends:
                end.release()

    def _run(self) -> None:
        moved_at = checked_at = time.monotonic()
        while True:
            self._wakeup.clear()
            if self._is_closed:
                return
            self._is_sleeping, now = True, time.monotonic()
            if not self._open:
                self._wakeup.wait()
                moved_at = time.monotonic()
                continue
            self._is_sleeping = False
            with self._using_gpu():
                if self._advance():
                    moved_at = now
                if now - checked_at >= _CHECK_SECONDS or self._group.is_stopped():
                    checked_at = now
                    for transfer in [t for t in self._open if t not in self._moving]:
                        self._check_completion(transfer)
                is_needed = any(transfer.thread is None for transfer in self._moving)
            sleep_seconds = min(_SLEEP_SECONDS_MIN + (now - moved_at) / 16, _SLEEP_SECONDS_MAX)
            if self._wakeup.wait(
                sleep_seconds if is_needed or self._group.is_stopped() else _CHECK_SECONDS
            ):
                moved_at = time.monotonic()

    def is_idle(self) -> bool:
        return not self._open

    def close(self, *, reuses_cells: bool) -> bool:
        """Returns False, and frees nothing, if a stream may still use the FIFOs or the scratch."""
        self._is_closed = True
        self._wakeup.set()
        self._thread.join(GRACE_SECONDS)
        with self._lock:
            self._give_up(list(self._open))
            for sender in self._ends.senders.values() if reuses_cells else ():
                sender.counters.invalid = 1  # A frozen receiver may read the cells later.
            if self._stuck:
                return False
            with self._device.setting_up():
                self._ends.close()
                for stream in self._streams.values():
                    cu.cuStreamDestroy(stream)
        return True
