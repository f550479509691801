"""The C++ engine. engine/python/module.cpp defines it."""

from collections.abc import Callable, Sequence
from ctypes import Structure
from enum import Enum
from typing import Any, ClassVar

from elastic_comm.algorithms.plan import Plan

_Signature = tuple[int, int, int, int, int, int, int]
_Span = tuple[int, int]  # Address and bytes.

PROTOCOL_VERSION: int

class FaultKind(Enum):
    NONE = 0
    DIED = 1
    CLOSED = 2
    SILENT = 3
    LEFT = 4
    MOVED_ON = 5
    TIMEOUT = 6
    REVOKED = 7
    ABORTED = 8
    MISMATCH = 9
    OUT_OF_MEMORY = 10
    TOLD = 11
    SKIPPED = 12
    INTERRUPTED = 13
    NO_RAIL = 14
    STRAY_REQUEST = 15

class Fault:
    kind: FaultKind
    culprit: int
    witness: int
    signature: _Signature
    in_whole_group: bool
    call_number: int

class Generation:
    stopped: bool
    fault: Fault
    def set_discarding(self, on: bool, /) -> None: ...
    def pause(self, votes: int, /) -> None: ...
    def paused_before(self, vote: int, /) -> int: ...
    def revoke(self, kind: FaultKind, culprit: int, call_number: int = 0) -> None: ...
    def mark_absent(self, rank: int, /) -> None: ...
    def check_for_departed_peers(self) -> None: ...
    def neighbour_gave_up(self) -> bool:
        """Whether a neighbour's GPU may be passing on the output of a call that has failed."""

    def linked(self) -> dict[int, bool]:
        """For each rank that has a link, whether that link is shared memory."""

    def enter(self, signature: _Signature, on_device: bool = False, lane: int = 0) -> int:
        """Numbers a collective that runs elsewhere. `on_device` records it, until `leave`.

        The number has the lane in its upper half, and so has that for `leave` and `revoke`.
        """

    def leave(self, number: int, nanoseconds: int, failed: bool, overlapped: bool, /) -> None: ...
    @property
    def entered(self) -> int: ...
    def entered_by_lane(self) -> dict[int, int]: ...
    def note_kernel_wait(self, call_number: int, members: Sequence[int], /) -> None:
        """Has the next heartbeat tell those ranks that this one waits in that call."""

    def has_voted_against(self, rank: int, /) -> bool:
        """Whether that rank has discarded its step, and waits for this one's vote."""

    def yet_to_enter(self, call_number: int, /) -> list[int]: ...
    def receive_stats(self) -> list[tuple[int, int, int]]:
        """For each network link: its rank, the bytes asked of it, and their nanoseconds."""

    def share_mismatch(self) -> dict[int, _Signature]: ...

class Recorder:
    enabled: bool
    def begin_step(self) -> None: ...
    def end_step(self, generation: int, index: int, committed: bool, /) -> float: ...
    def times(self) -> tuple[float, float, float]:
        """The monotonic clock, and the seconds so far of blocking and of hidden calls."""

    def settle(self) -> None: ...
    def collectives(self) -> dict[tuple[str, str], tuple[int, float, int, float]]:
        """Calls, seconds, bytes and bus bytes, by collective and device."""

    def traffic(self) -> dict[str, list[int]]:
        """Bytes sent, bytes received and links lost, by transport."""

    def oldest_pending(self, generation: int, /) -> bytes | None: ...
    def entries(self) -> bytes: ...

class DumpServer:
    def __init__(
        self, recorder: Recorder, listener: int, key: tuple[int, ...], stacks: int, signal: int, /
    ) -> None: ...
    def note_python_runs(self) -> None: ...
    def close(self) -> None: ...

class SharedMemory:
    address: int

class Engine:
    segment_fd: int
    doorbell_fd: int
    events_fd: int
    recorder: Recorder
    def take_link_failures(self) -> list[tuple[int, FaultKind]]: ...
    def begin(
        self,
        number: int,
        rank: int,
        peer_ids: Sequence[int],
        oversubscribed: bool,
        link_timeout: float,
        /,
    ) -> Generation: ...
    def attach_shm(
        self, peer_id: int, side: int, own_ring: int, ring: int, segment: int, doorbell: int, /
    ) -> bool: ...
    def attach_tcp(self, peer_id: int, side: int, data: int, /) -> bool: ...
    def start(self) -> None:
        """Lets submitted operations run in the background."""

    def share(self, nbytes: int, /) -> SharedMemory: ...
    def forget(self) -> None: ...
    def close(self) -> None: ...
    def release(self) -> None:
        """Closes, and frees descriptors and memory. Nobody may poll `events_fd` any more."""

def fail_at_exit() -> None: ...
def run_after_failure(command: Sequence[str], input_fd: int, /) -> None:
    """Runs `command STATUS` at the very end, if this process exits with a status other than 0."""

class Operation:
    call_id: int
    failed: bool
    def done(self) -> bool: ...
    def wait(self, seconds: float, /) -> bool: ...
    def announce(self) -> None:
        """Makes `events_fd` readable when the operation ends."""

class Caller:
    def __init__(
        self,
        engine: Engine,
        generation: Generation,
        group_id: int,
        rank: int,
        members: Sequence[int],
        timeout: float,
        /,
    ) -> None: ...
    def knows(self, signature: _Signature, peer: int, /) -> bool: ...
    def learn(
        self, signature: _Signature, peer: int, plan: Plan, slice_bytes: int, by_mailbox: bool, /
    ) -> list[int]:
        """Returns the ranks that the plan needs links to."""

    def submit(
        self,
        signature: _Signature,
        peer: int,
        input: _Span,
        output: _Span,
        lengths: Sequence[int],
        timeout: float,
        /,
    ) -> Operation: ...
    def run(
        self,
        signature: _Signature,
        peer: int,
        input: _Span,
        output: _Span,
        lengths: Sequence[int],
        timeout: float,
        /,
    ) -> bool: ...
    def probe(self) -> list[int]:
        """The ranks from which a message has begun to arrive that no recv has asked for."""

    @property
    def fast_call(self) -> Callable[[int, Any, Any, Any, Any], bool]: ...

class Kernel:
    def __init__(
        self, function: int, blocks: int, threads: int, shared_bytes: int, parameters: int, /
    ) -> None: ...
    def launch(self, stream: int, /) -> None: ...

class DeviceJob:
    def __init__(
        self,
        signature: _Signature,
        kernel: Kernel | None,
        generation: Generation,
        lane: int,
        peer: int,
        group_size: int,
        /,
    ) -> None: ...
    @property
    def kernel(self) -> Kernel | None: ...

class DeviceCall:
    """A call that is queued on the GPU. `failed` means something once it is done."""

    overlapped: bool
    failed: bool
    entry: int
    is_copy: bool
    call_number: int
    serial: int
    ticket: int
    deadline: float
    def __init__(self, tracker: object, arrays: object, /) -> None: ...
    def run_ahead(self) -> bool: ...
    def done(self) -> bool: ...
    def wait(self, seconds: float, /) -> bool: ...

class DeviceQueue:
    """engine/cuda/device_queue.h explains it."""

    PENDING_MAX: ClassVar[int]
    ticket: int
    follows_internode_calls: bool
    def __init__(self, status: Structure, durations_offset: int, durations: int, /) -> None: ...
    def __len__(self) -> int: ...
    def open(
        self, launch: Structure, context: int, finished_address: int, is_hopper_or_later: bool, /
    ) -> None: ...
    def close(self) -> None: ...
    def repeat(
        self,
        job: DeviceJob,
        tracker: object,
        arrays: object,
        stream: int,
        timeout: float,
        overlapped: bool,
        /,
    ) -> DeviceCall | None: ...
    @staticmethod
    def id_of(stream: int, /) -> int: ...
    def is_taken(self, job: DeviceJob, stream_id: int, /) -> bool: ...
    def enter(self, call: DeviceCall, job: DeviceJob, timeout: float, /) -> None: ...
    def follow_last_call(self, stream: int, stream_id: int, /) -> None: ...
    def launch(self, kernel: Kernel, stream: int, is_whole_call: bool, /) -> None: ...
    def set_terms(self, call_number: int, timeout: float, /) -> None: ...
    def seal(self) -> None: ...
    def capture(self, job: DeviceJob, stream: int, timeout: float, /) -> None: ...
    def retire(
        self, finished: int, first_failed: int, void_from: int, ends_void: bool, /
    ) -> None: ...
    def retire_successes(self) -> bool: ...
    def oldest(self) -> DeviceCall | None: ...
    def pending(self) -> list[DeviceCall]: ...

class HostMemory:
    def __init__(self, descriptor: int, /) -> None: ...

class HostReduction:
    """As `reduce`, with offsets into the memory."""

    def __init__(
        self,
        memory: HostMemory,
        target: int,
        sources: Sequence[int],
        elements: int,
        dtype: int,
        reduction: int,
        divisor: int,
        /,
    ) -> None: ...
    def queue(self, stream: int, /) -> None: ...

def use_cuda_driver(find: Callable[[str], int], fail: Callable[[int], object], /) -> None: ...
def create_ring() -> int: ...
def learn_numpy(array_type: type, reductions: Sequence[str], /) -> None: ...
def learn_dtype(type_number: int, code: int, /) -> None: ...
def instruction_set() -> str: ...
def use_instruction_set(name: str, /) -> bool: ...
def reduce(
    target: int, sources: Sequence[int], elements: int, dtype: int, reduction: int, divisor: int, /
) -> None: ...
def copy_in_bursts(
    rows: int, count: int, chunk_bytes: int, burst_bytes: int, stream: int, event: int, /
) -> None: ...
def checksum(address: int, nbytes: int, first_index: int, /) -> int: ...
def average(
    target: int,
    sources: Sequence[int],
    weights: Sequence[int],
    elements: int,
    dtype: int,
    is_final: bool,
    /,
) -> None: ...
def bind_driver(engine: Engine, cores: Sequence[int], /) -> None: ...

class RdmaDevice:
    @staticmethod
    def open(name: str, relaxed_ordering: bool, /) -> RdmaDevice: ...
    @property
    def failures_fd(self) -> int:
        """Becomes readable when one of its rails fails."""

    def clear_failures(self) -> None: ...

FENCED: str  # The failure of a rail that was closed only so that no late write arrives.

class RegisteredMemory:
    """See engine/transport/rdma/registered_memory.h."""

    bytes_sent: int
    bytes_received: int
    device_count: int
    def __init__(self, address: int, nbytes: int, is_on_device: bool, /) -> None: ...
    def note_file(self, descriptor: int, /) -> None:
        """It maps that file from its start, so TCP can send from it with no copy."""

    def register(self, device: RdmaDevice, dma_buf: int, /) -> None:
        """By its address, with -1 for the descriptor."""

    def deregister(self) -> None: ...
    def deregister_from(self, device: RdmaDevice, /) -> None: ...

class Rail:
    @property
    def endpoint(self) -> tuple[int, ...]: ...
    @property
    def failure(self) -> str: ...
    @property
    def bytes_sent(self) -> int: ...
    def connect(self, peer: Sequence[int], gid: Sequence[int], same_subnet: bool, /) -> None: ...
    def allow_sending(self) -> None: ...
    def give_up(self) -> None: ...
    def begin_proof(self) -> None: ...
    def begin_trial(self, memory: RegisteredMemory, offset: int, /) -> None: ...
    def proof_has_ended(self) -> bool: ...

class RdmaLinkState:
    def __init__(self, ring_bytes: int, /) -> None: ...
    @property
    def closed(self) -> bool: ...
    @property
    def tcp_bytes_sent(self) -> int: ...
    @property
    def last_proof(self) -> bytes: ...
    def set_next_proof(self, data: bytes, /) -> None: ...
    def create_rail(
        self,
        device: RdmaDevice,
        id: int,
        port: int,
        gid_index: int,
        service_level: int,
        traffic_class: int,
        timeout: int,
        partition: int,
        is_standby: bool,
        /,
    ) -> Rail: ...
    def hand_over(self, rail: Rail, /) -> None: ...
    def attach(
        self,
        engine: Engine,
        peer_id: int,
        side_fd: int,
        data_fd: int,
        may_use_tcp: bool,
        outage_seconds: float,
        /,
    ) -> bool: ...

class Schedule:
    """One rank's part in a call between hosts. Its peers are ranks of the generation."""

    peers: list[int]
    fits_one_kernel: bool
    def __init__(
        self,
        generation: Generation,
        group_id: int,
        rank: int,
        members: Sequence[int],
        steps: Sequence[tuple[object, ...]],
        transfers: Sequence[tuple[object, ...]],
        is_resident: bool,
        barrier: Plan | None,
        streams: int,
        /,
    ) -> None: ...
    def peers_without_rails(self) -> list[int]: ...
    def queue(
        self,
        bases: Sequence[int],
        counters: int,
        function: int,
        layouts: int,
        streams: Sequence[int],
        events: Sequence[int],
        token: int,
        ticket: int,
        timeout: float,
        /,
    ) -> None:
        """Queues the GPU's half. See engine/cuda/pipeline_launch.h."""

def has_stripe(generation: Generation, rank: int, number: int, /) -> bool: ...
def attach_stripe(generation: Generation, rank: int, number: int, data: int, /) -> bool:
    """False unless that rank has a network link. See engine/transport/stripes.h."""

class ProxyCall:
    token: int
    call_id: int
    failed: bool
    def done(self) -> bool: ...
    def wait(self, seconds: float, /) -> bool: ...

class Counters:
    """See engine/proxy/counters.h."""

    BYTES: int
    LEFT_OFFSET: int
    VERIFIED_OFFSET: int
    address: int
    turn: int
    left: int
    calls_overlapped: bool
    replays_pending: int
    def __init__(self, engine: Engine, kernel_fault: int, /) -> None:
        """That is the address of the word in which kernels report a fault, or 0."""

    def report_to(self, rank_state: int, status: int, /) -> None: ...
    def retire(self) -> None:
        """A later replay passes its gates, does nothing, and leaves its token in `turn`."""

    def submit(
        self,
        schedule: Schedule,
        network: RegisteredMemory,
        signature: _Signature,
        overlapped: bool,
        timeout: float,
        /,
    ) -> ProxyCall: ...
    def submit_at_replays(
        self,
        schedule: Schedule,
        network: RegisteredMemory,
        signature: _Signature,
        stream: int,
        timeout: float,
        /,
    ) -> int:
        """Captures a host function that submits the engine's half, and returns its token."""

# Messages and windows between hosts. See engine/relay/relay.h.

FIFO_COUNTERS_BYTES: int

class Mapping:
    """A whole file, for writing. A relay keeps it mapped."""

    def __init__(self, descriptor: int, bytes_min: int, /) -> None: ...
    @property
    def address(self) -> int: ...

class Relay:
    """It runs until its generation stops, or until all ranks have closed its window."""

    def done(self) -> bool: ...
    def wake(self) -> None: ...
    def close(self) -> None: ...

def relay_fifo(
    engine: Engine,
    generation: Generation,
    lane: int,
    streams: int,
    peer: int,
    is_sender: bool,
    counters: Mapping,
    first_cell: int,
    cells: int,
    memory: RegisteredMemory,
    owner: Mapping | None,
    mirrors_hosts: bool,
    /,
) -> Relay: ...
def relay_window(
    engine: Engine,
    generation: Generation,
    lane: int,
    streams: int,
    queue: Mapping,
    slots: RegisteredMemory,
    array: RegisteredMemory,
    counts: Sequence[Mapping | None],
    /,
) -> Relay: ...
def has_rails(generation: Generation, rank: int, /) -> bool: ...
def fence() -> None:
    """Keeps earlier stores before later loads."""
