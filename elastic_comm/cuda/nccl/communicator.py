"""An NCCL communicator that any thread can abort at any moment.

NCCL forbids an abort concurrently with another call on the same communicator. So all calls take its
lock, and a call that waits for a peer while holding the lock keeps calling an `AbortCheck`.

It also forbids threads to issue operations on one GPU in parallel, even to different communicators.
So they take turns. A launch that waits for a peer to connect gives its turn up, as a single thread
may go on from a non-blocking call to another communicator.

NCCL starts a thread for each launch on a non-blocking communicator. A blocking one would save that,
but could not be aborted safely while it waits for a peer that has died.
"""

import atexit
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from ctypes import byref, c_int, c_void_p

from elastic_comm.cuda.nccl.library import NON_BLOCKING, Library, NcclError, Result, UniqueId
from elastic_comm.cuda.nccl.plans import Operation

logger = logging.getLogger(__name__)

ABORT_SECONDS = 10.0
_SPIN_SECONDS = 500e-6
_SLEEP_SECONDS_MAX = 1e-3
# A launch that needs no peer ends within this time, which is far sooner than an abort would end it.
_LAUNCH_SECONDS = 0.02
_SHRINK_ABORT = 1

AbortCheck = Callable[[], None]  # Raises once a wait should end.
Context = Callable[[], AbstractContextManager[object]]  # Makes the GPU current on a thread.

_aborting: set[threading.Thread] = set()
_issuing = threading.Lock()


class Aborted(Exception):
    """The communicator has been aborted."""


def wait_until(condition: Callable[[], object], check_abort: AbortCheck) -> None:
    start = time.monotonic()
    while not condition():
        check_abort()
        if (waited := time.monotonic() - start) > _SPIN_SECONDS:
            time.sleep(min(waited / 16, _SLEEP_SECONDS_MAX))


def _nothing() -> None:
    pass


@atexit.register
def await_aborts() -> None:
    """NCCL must not be freeing memory while CUDA shuts down."""
    deadline = time.monotonic() + ABORT_SECONDS
    for thread in _aborting.copy():
        thread.join(max(deadline - time.monotonic(), 0))


class NcclCommunicator:
    """All methods but `abort` need the GPU to be current. After an error, only `abort` works."""

    def __init__(self, library: Library, context: Context) -> None:
        self._library, self._context = library, context
        self._handle = c_void_p()  # NCCL may write it in the background.
        self._lock, self._once = threading.Lock(), threading.Lock()
        self.parent: NcclCommunicator | None = None  # Set while this one is being made from it.
        self._child_handle: c_void_p | None = None  # Kept for as long as NCCL may write it.
        self._may_yet_launch = False
        self._registered: list[c_void_p] = []
        self._is_gone = threading.Event()
        # Called with the GPU current, once NCCL has let go of everything.
        self.on_freed: Callable[[], None] = lambda: None

    @property
    def is_aborted(self) -> bool:
        return self._once.locked()

    @property
    def has_registered(self) -> bool:
        return bool(self._registered)

    def _require_not_aborted(self) -> None:
        if self.is_aborted:
            raise Aborted

    def _is_ready(self, what: str) -> bool:
        state = c_int()
        self._library.call("CommGetAsyncError", self._handle, byref(state))
        self._library.check(what, state.value)
        return state.value == Result.SUCCESS

    def _finish(self, what: str, check_abort: AbortCheck) -> None:
        def is_ready() -> bool:
            if self._is_ready(what):
                return True
            self._require_not_aborted()
            return False

        wait_until(is_ready, check_abort)

    def error(self) -> NcclError | None:
        """Never blocks. A thread that is inside NCCL sees an error by itself."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self._handle and not self.is_aborted:
                self._is_ready("NCCL")
        except NcclError as error:
            return error
        finally:
            self._lock.release()
        return None

    def launch(self, operations: Sequence[Operation], stream: int, check_abort: AbortCheck) -> None:
        """Returns once the operations are on the stream. NCCL may first have to connect."""
        what = f"nccl{operations[0][0]}"
        with self._lock:
            with _issuing:
                self._require_not_aborted()
                self._issue(operations, stream)
                turn_ends = time.monotonic() + _LAUNCH_SECONDS
                wait_until(lambda: self._is_ready(what) or time.monotonic() > turn_ends, _nothing)
            self._finish(what, check_abort)
            self._may_yet_launch = False

    def _issue(self, operations: Sequence[Operation], stream: int) -> None:
        library = self._library
        library.call("GroupStart")
        try:
            for name, arguments in operations:
                library.call(name, *arguments, self._handle, stream)
        except BaseException:
            with contextlib.suppress(NcclError):
                library.call("GroupEnd")
            raise
        self._may_yet_launch = True
        library.call("GroupEnd")

    def register(self, address: int, nbytes: int, handle: c_void_p) -> None:
        """Fills in the handle. It needs no peer."""
        with self._lock:
            self._require_not_aborted()
            self._library.call("CommRegister", self._handle, address, nbytes, byref(handle))
            self._registered.append(handle)

    def deregister(self, handle: c_void_p, check_abort: AbortCheck) -> None:
        """No call may be in flight, since this holds up an abort while it waits for peers."""

        def forget() -> None:
            self._registered = [each for each in self._registered if each is not handle]

        self._call_in_thread(check_abort, "CommDeregister", self._handle, handle, before=forget)

    def new_id(self, parent: "NcclCommunicator | None", check_abort: AbortCheck) -> bytes:
        """Returns a unique id for `init`, or with a parent for `grow`."""
        unique = UniqueId()
        if parent is None:
            self._library.call("GetUniqueId", unique)
        else:
            parent._call_in_thread(check_abort, "CommGetUniqueId", parent._handle, unique)
        return bytes(unique)

    def init(self, unique: bytes, rank: int, size: int, check_abort: AbortCheck) -> None:
        arguments = self._handle, size, UniqueId.from_buffer_copy(unique), rank, NON_BLOCKING
        with self._lock:
            self._require_not_aborted()
            self._library.call("CommInitRankConfig", *arguments)
            self._finish("ncclCommInitRankConfig", check_abort)

    def shrink(
        self, parent: "NcclCommunicator", lost: Sequence[int], check_abort: AbortCheck
    ) -> None:
        ranks = (c_int * len(lost))(*lost)
        # This flag keeps the two from sharing resources, whatever NCCL's settings say.
        arguments = parent._handle, ranks, len(lost), self._handle, NON_BLOCKING, _SHRINK_ABORT
        with self._lock, parent._lock:
            self._require_not_aborted()
            parent._require_not_aborted()
            self.parent, parent._child_handle = parent, self._handle
            self._library.call("CommShrink", *arguments)
            # NCCL reports the progress on the parent, and writes the handle at the very end.
            parent._finish("ncclCommShrink", check_abort)
            wait_until(lambda: self._handle, check_abort)
            self._finish("ncclCommShrink", check_abort)
            self.parent = None

    def grow(
        self,
        parent: "NcclCommunicator | None",
        unique: bytes,
        rank: int,
        size: int,
        check_abort: AbortCheck,
    ) -> None:
        """A joiner has no parent."""
        self.parent = parent
        place: tuple[object, ...]
        if parent is None:
            place = None, size, UniqueId.from_buffer_copy(unique), rank
        else:
            # NCCL passes the id on to the ranks that need it, unless its maker was the only rank.
            own = UniqueId.from_buffer_copy(unique) if rank == 0 else None
            place = parent._handle, size, own, -1
        self._call_in_thread(check_abort, "CommGrow", *place, self._handle, NON_BLOCKING)
        with self._lock:
            self._require_not_aborted()
            self._finish("ncclCommGrow", check_abort)
            self.parent = None

    def _call_in_thread(
        self,
        check_abort: AbortCheck,
        name: str,
        *arguments: object,
        before: Callable[[], None] = _nothing,
    ) -> None:
        """Runs a call that waits for a peer even on a non-blocking communicator."""
        outcome: list[Exception | None] = []

        def call() -> None:
            try:
                with self._lock, self._context():
                    self._require_not_aborted()
                    before()
                    self._library.call(name, *arguments)
                outcome.append(None)
            except Exception as problem:
                outcome.append(problem)

        threading.Thread(target=call, name="ec-nccl-call", daemon=True).start()
        wait_until(lambda: outcome, check_abort)
        if outcome[0] is not None:
            raise outcome[0]

    def abort(self) -> None:
        """Never blocks. The kernels end at once, and a thread waits for local peers to free it."""
        if not self._once.acquire(blocking=False):
            return
        thread = threading.Thread(target=self._free, name="ec-nccl-abort", daemon=True)
        _aborting.add(thread)
        try:
            thread.start()
        except RuntimeError:  # The interpreter is ending, and starts no more threads.
            _aborting.discard(thread)
            self._free()

    def await_pending_launch(self) -> None:
        """After an abort, waits until an interrupted launch can no longer reach the stream."""
        if self._may_yet_launch:
            self._is_gone.wait(ABORT_SECONDS)

    def _free(self) -> None:
        try:
            with self._lock, self._context():
                parent = self.parent
                if parent is not None:
                    parent._release_child()
                if self._registered:
                    self._revoke_and_deregister()
                if self._handle:
                    self._library.call("CommAbort", self._handle)
                self.on_freed()
            if parent is not None:
                parent.abort()
        except RuntimeError as problem:
            logger.warning("an NCCL communicator could not be freed: %s", problem)
        finally:
            self._is_gone.set()
            _aborting.discard(threading.current_thread())

    def _revoke_and_deregister(self) -> None:
        """NCCL's abort frees its connections before the registrations that use them, and crashes.

        Deregistering first would wait for frozen peers, and unmap what others' kernels still write
        to. A revocation ends the kernels and closes the connections, so it prevents both.
        """
        self._library.call("CommRevoke", self._handle, 0)
        if self._may_yet_launch:  # NCCL has freed that launch, but any call would still use it.
            raise RuntimeError("it has registered arrays, and was interrupted in a launch")
        with contextlib.suppress(NcclError):
            wait_until(lambda: self._is_ready(""), _nothing)
        while self._registered:
            self._library.call("CommDeregister", self._handle, self._registered.pop())

    def _release_child(self) -> None:
        """A child that is being made waits on its parent's sockets, so the parent must end that."""
        if self._child_handle is not None:
            self.abort()
            self._is_gone.wait(ABORT_SECONDS)
            return
        # The parent is only revoked, since a growing child would go on using it if freed.
        deadline = time.monotonic() + ABORT_SECONDS
        with self._lock, contextlib.suppress(NcclError):
            self._library.call("CommRevoke", self._handle, 0)
            wait_until(lambda: self._is_ready("") or time.monotonic() > deadline, _nothing)
