"""Sets a generation up: the ranks map each other's windows and agree on how to work."""

import contextlib
import mmap
import os
import struct
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from elastic_comm.calls import Signature
from elastic_comm.config import ALGORITHMS, CUDA_WAITS, Config
from elastic_comm.cuda import abi
from elastic_comm.cuda.driver import Device, DriverError, check, cu, visible_devices
from elastic_comm.cuda.fabric import Fabric
from elastic_comm.cuda.gates import Gates
from elastic_comm.cuda.memory import DeviceMemory
from elastic_comm.cuda.plans import Geometry

_WINDOW = "cuda-window"
_PROCESS = uuid.uuid4().bytes
_REASON_BYTES = 160
# Enough loads in flight to fill a link, and most of the GPU is left to the model.
_LANES_ACROSS_GPUS = 32
# Kernels that wait for each other use short rounds, so that a slot is still in L2 when it is read.
_FUSED_SLOT_PACKS = 4096
# One-shot saves a barrier, and pays while it reads no more than this from the peers together.
_FUSED_ONE_SHOT_BYTES = 2 << 20
_GATED_ONE_SHOT_BYTES = 96 << 20


class Unavailable(Exception):
    """This generation cannot use device memory. All ranks find that alike."""


class _Greeting(NamedTuple):
    gpu: bytes
    process: bytes
    pid: int  # Tells forks of one process apart.
    window_bytes: int
    epoch: int
    multiprocessors: int
    blocks_max: int
    wait: int
    algorithm: int
    enabled: bool


_GREETING = struct.Struct("<16s16sQQIIIBB?")


@dataclass(frozen=True)
class Group:
    geometry: Geometry
    parameters: abi.Group
    gates: Gates | None  # None where one kernel runs a whole call.
    shares_context: bool  # With another rank.


class Windows:
    """This rank's window and those of its peers, which stay mapped while they are members."""

    def __init__(self, device: Device, nbytes: int) -> None:
        self._device = device
        try:
            self.own = DeviceMemory.allocate(device, nbytes)
        except DriverError as problem:
            wish = f"{nbytes >> 20} MiB of scratch on GPU {device.ordinal}"
            raise DriverError(f"cannot allocate {wish}: {problem}") from None
        self._descriptor = self.own.export()
        self._offered_in: Fabric | None = None
        self._by_member: dict[str, DeviceMemory] = {}

    def connect(
        self, fabric: Fabric, signature: Signature, config: Config, epoch: int, status: int
    ) -> Group:
        """Collective, on behalf of the call with that signature. No kernel may be running."""
        if not fabric.shares_memory():
            raise Unavailable("its ranks do not all share memory")
        if len(fabric.member_ids) > abi.RANKS_MAX:
            raise Unavailable(f"it has more than {abi.RANKS_MAX} ranks")
        self._offered_in = fabric
        fabric.offer(_WINDOW, self._descriptor)
        with _gates_on_offer(fabric) as fetch_gates, contextlib.ExitStack() as undo:
            rows = fabric.exchange(signature, self._greet(config, epoch))
            ranks = [_Greeting(*_GREETING.unpack(row)) for row in rows]
            gates, problem = None, ""
            try:
                self._map(fabric, ranks)
                if _takes_turns(ranks):
                    with fetch_gates as descriptor:
                        gates = Gates(descriptor, fabric.rank, len(ranks))
                    undo.callback(gates.close)
            except (Unavailable, DriverError) as reason:
                problem = str(reason)
            _agree(fabric, signature, problem)
            undo.pop_all()
        own = ranks[fabric.rank]
        parameters = abi.Group(
            windows=tuple(self._by_member.get(m, self.own).address for m in fabric.member_ids),
            epochs=tuple(greeting.epoch for greeting in ranks),
            status=status,
            gates=gates.address if gates else 0,
            rank=fabric.rank,
            size=len(ranks),
        )
        shares_context = sum(_context(greeting) == _context(own) for greeting in ranks) > 1
        return Group(_geometry(fabric.rank, ranks), parameters, gates, shares_context)

    def _greet(self, config: Config, epoch: int) -> bytes:
        greeting = _Greeting(
            gpu=self._device.uuid,
            process=_PROCESS,
            pid=os.getpid(),
            window_bytes=self.own.nbytes,
            epoch=epoch,
            multiprocessors=self._device.multiprocessors,
            blocks_max=config.cuda_blocks or 0,
            wait=CUDA_WAITS.index(config.cuda_wait),
            algorithm=ALGORITHMS.index(config.algo),
            enabled="cuda" in config.transports,
        )
        return _GREETING.pack(*greeting)

    def _map(self, fabric: Fabric, ranks: Sequence[_Greeting]) -> None:
        if not ranks[fabric.rank].enabled:
            raise Unavailable("cuda is not among its transports")
        for rank, (member, greeting) in enumerate(zip(fabric.member_ids, ranks, strict=True)):
            if rank == fabric.rank or member in self._by_member:
                continue
            # A GPU that this process cannot see has no handle, so there the mapping is the check.
            peer = (
                visible_devices().get(greeting.gpu) if greeting.gpu != self._device.uuid else None
            )
            if peer is not None and not check(cu.cuDeviceCanAccessPeer(self._device.handle, peer)):
                raise Unavailable(f"its GPU has no peer access to that of rank {rank}")
            with _closing(fabric.fetch(rank, _WINDOW)) as descriptor:
                window = DeviceMemory.of_peer(self._device, descriptor, greeting.window_bytes)
            self._by_member[member] = window

    def keep_only(self, members: Sequence[str]) -> None:
        for member in self._by_member.keys() - set(members):
            self._by_member.pop(member).close()

    def close(self) -> None:
        if self._offered_in is not None:
            self._offered_in.withdraw(_WINDOW)
        os.close(self._descriptor)
        self.keep_only(())
        self.own.close()


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _gates_on_offer(fabric: Fabric) -> Iterator[contextlib.AbstractContextManager[int]]:
    """Rank 0 makes the page before anybody knows whether it is needed, which saves an exchange."""
    name = f"cuda-gates-{fabric.number}"

    @contextlib.contextmanager
    def fetched() -> Iterator[int]:
        with _closing(fabric.fetch(0, name)) as descriptor:
            yield descriptor

    if fabric.rank != 0:
        yield fetched()
        return
    with _closing(os.memfd_create(name)) as descriptor:
        os.ftruncate(descriptor, mmap.PAGESIZE)
        fabric.offer(name, descriptor)
        try:
            yield contextlib.nullcontext(descriptor)
        finally:
            fabric.withdraw(name)


def _agree(fabric: Fabric, signature: Signature, problem: str) -> None:
    row = problem.encode()[:_REASON_BYTES].ljust(_REASON_BYTES)
    for rank, theirs in enumerate(fabric.exchange(signature, row)):
        if reason := theirs.decode(errors="replace").strip():
            raise Unavailable(f"on rank {rank}, {reason}")


def _context(greeting: _Greeting) -> tuple[bytes, bytes, int]:
    return greeting.gpu, greeting.process, greeting.pid


def _takes_turns(ranks: Sequence[_Greeting]) -> bool:
    """Whether streams wait rather than kernels. Where settings differ, rank 0's count."""
    if CUDA_WAITS[ranks[0].wait] != "auto":
        return CUDA_WAITS[ranks[0].wait] == "stream"
    return len({_context(greeting) for greeting in ranks}) > len({g.gpu for g in ranks})


def _geometry(rank: int, ranks: Sequence[_Greeting]) -> Geometry:
    size = len(ranks)
    # A block fills a multiprocessor. Ranks in one context need all theirs running at once.
    crowds = Counter(_context(greeting) for greeting in ranks)
    room = min(greeting.multiprocessors // crowds[_context(greeting)] for greeting in ranks)
    usual = abi.LANES_MAX if len({greeting.gpu for greeting in ranks}) == 1 else _LANES_ACROSS_GPUS
    wanted = min((greeting.blocks_max for greeting in ranks if greeting.blocks_max), default=usual)
    if _takes_turns(ranks):
        slot_packs, one_shot_bytes = abi.SLOT_PACKS, _GATED_ONE_SHOT_BYTES
    else:
        slot_packs, one_shot_bytes = _FUSED_SLOT_PACKS, _FUSED_ONE_SHOT_BYTES
    forced = {"one_shot": 1 << 63, "two_shot": 0}
    one_shot_bytes_max = forced.get(
        ALGORITHMS[ranks[0].algorithm], one_shot_bytes // max(size - 1, 1)
    )
    lanes_max = max(min(wanted, room, abi.LANES_MAX), 1)
    return Geometry(rank, size, lanes_max, slot_packs, one_shot_bytes_max)
