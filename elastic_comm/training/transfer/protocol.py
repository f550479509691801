"""The course of a transfer: the state's description, its arrays, and the check of their hash."""

import contextlib
import itertools
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from elastic_comm.backend.group import Group
from elastic_comm.backend.members import same_domain
from elastic_comm.core.arrays import View
from elastic_comm.core.calls import Purpose
from elastic_comm.errors import CommError, JobEnded
from elastic_comm.membership.lifecycle import Position
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.snapshots.stripes import Roles
from elastic_comm.state.checksum import Bytes, Checksum
from elastic_comm.state.entries import Flat, State
from elastic_comm.training.transfer import on_host
from elastic_comm.training.transfer.parties import Parties, plan
from elastic_comm.training.transfer.pieces import Checksums, first_index_of, share_out

STRIPED_BYTES_MIN = on_host.PIECE_BYTES
# What the first donor says of each array.
_COMMON, _ON_GPU, _LATER = 1, 2, 4
_LATER_ON_GPU = _LATER | _ON_GPU
_WORD = struct.Struct("<Q")


def digest_of(flat: Flat, position: Position) -> bytes:
    """Of all that a transfer would carry. The arrays are hashed where they lie."""
    checksum = _checksum_of(enumerate(flat.arrays))
    return xxhash.xxh3_128_digest(struct.pack("<3Q", *position, checksum) + flat.manifest)


def _checksum_of(arrays: Iterable[tuple[int, View]]) -> int:
    return Checksum().of_arrays([Bytes.of(view, first_index_of(number)) for number, view in arrays])


def prepare(worker: Worker) -> None:
    """Sets up this worker's GPU, if it has one, for the ways that a transfer may take."""
    if worker.dispatcher.has_gpu:
        from elastic_comm.training.transfer import on_gpu

        own, members = worker.lifecycle.member, worker.lifecycle.view.record.members
        spans_hosts = not all(same_domain(own, each) for each in members)
        on_gpu.prepare(worker.dispatcher.backends, spans_hosts)


def donate(
    worker: Worker,
    group: Group,
    holders: Sequence[int],
    receivers: Sequence[int],
    state: State | Snapshot,
    position: Position,
    roles: Roles | None = None,
) -> list["Donation"]:
    """For each of `holders`, whose states must be equal, while the `receivers` call `receive`.

    With `roles`, it leaves the large arrays that no step writes to the donations that it returns.
    """
    unfinished = []
    for parties in plan(group, holders, receivers):
        if group.generation.rank in parties.donors:
            with _dismissing_newcomers_on_error(worker, group, parties.receivers):
                donation = Donation(worker, parties.meet(group), parties, state, position, roles)
                if donation.has_rest:
                    unfinished.append(donation)
                else:
                    donation.conclude()
    return unfinished


@contextlib.contextmanager
def _dismissing_newcomers_on_error(
    worker: Worker, group: Group, receivers: Sequence[int]
) -> Iterator[None]:
    """A state that cannot be sent ends no job where only newcomers need it."""
    try:
        yield
    except (CommError, JobEnded):
        raise
    except Exception as problem:
        if not group.generation.newcomers.issuperset(receivers):
            raise
        worker.dismiss_newcomers(f"cannot send its state: {problem!r}")
        raise group.error("steps()") from problem


class Donation:
    """One donor's part in one transfer. Making it sends all that cannot wait."""

    def __init__(
        self,
        worker: Worker,
        group: Group,
        parties: Parties,
        state: State | Snapshot,
        position: Position,
        roles: Roles | None,
    ) -> None:
        flat, self._group = state.flatten(), group
        sizes = [view.nbytes for view in flat.arrays]
        forms = xxhash.xxh3_64_digest(repr([flat.paths, sizes]).encode())
        traits = b"" if group.rank else _traits_of(group, parties, state, flat, roles)
        manifest, expected, traits = _describe(group, flat.manifest, forms, traits)
        arrays = flat.arrays if forms == expected else None
        self._mover, self._checksums = _Mover(worker, group, parties, arrays, traits), Checksums()
        self.has_rest, self.uses_gpu_later = self._mover.has_rest, self._mover.uses_gpu_later
        self._mover.move(0, self._checksums)
        if self.has_rest:
            self._checksums.add(self._mover.checksum_of_the_rest())
        if group.rank == 0:
            self._checksums.add(_hash_of(manifest, position))

    def send_the_rest(self) -> None:
        """For any thread. A GPU's calls are only queued."""
        self._mover.move(_LATER, None)

    def conclude(self) -> None:
        """For any thread. Returns once the receivers have all."""
        self._group.exchange(Purpose.STATE, _WORD.pack(self._checksums.total))


def _traits_of(
    group: Group, parties: Parties, state: State | Snapshot, flat: Flat, roles: Roles | None
) -> bytes:
    nbytes = sum(view.nbytes for view in flat.arrays)
    is_striped = nbytes >= STRIPED_BYTES_MIN and len(parties.donors) > 1
    # Members may differ in what they do not compare, and that must not be mixed.
    is_asked = is_striped or roles is not None
    compared = state.compared_addresses() if is_asked and isinstance(state, State) else set()
    steady = set() if roles is None else compared - roles.changing_in(flat)

    def may_wait(view: View) -> bool:
        is_mapped = view.device is not None and group.shares_memory
        return view.nbytes > on_host.PACKED_BYTES_MAX and view.address in steady and not is_mapped

    return bytes(
        _COMMON * (is_striped and view.address in compared)
        | _ON_GPU * (view.device is not None)
        | _LATER * may_wait(view)
        for view in flat.arrays
    )


def receive(
    worker: Worker,
    group: Group,
    holders: Sequence[int],
    receivers: Sequence[int],
    state: State,
    position: Position,
    before_writing: Callable[[], None] = lambda: None,
) -> None:
    """Fills `state` in place. After an error it may be half filled."""
    rank = group.generation.rank
    parties = next(each for each in plan(group, holders, receivers) if rank in each.receivers)
    group, own = parties.meet(group), state.flatten()
    manifest, _, traits = _describe(group, b"", b"", b"")
    arrays, _, load = state.receiver(manifest, worker.dispatcher.device, own)
    before_writing()
    mover, checksums = _Mover(worker, group, parties, arrays, traits), Checksums()
    mover.move(0, checksums)
    mover.move(_LATER, checksums)
    checksums.add(_hash_of(manifest, position))
    sent = group.exchange(Purpose.STATE, bytes(_WORD.size))
    if sum(_WORD.unpack(each)[0] for each in sent) % (1 << 64) != checksums.total:
        other_cause = ", or one that a step has written" * mover.has_rest
        group.generation.revoke_because(f"received a damaged state{other_cause}")
        raise group.error("steps()")
    load()


def _describe(
    group: Group, manifest: bytes, forms: bytes, traits: bytes
) -> tuple[bytes, bytes, bytes]:
    """Gives all parties the first donor's."""
    manifest, _, rest = spread_bytes(group, manifest + b"\n" + forms + traits, 0).partition(b"\n")
    return manifest, rest[: _WORD.size], rest[_WORD.size :]


def _hash_of(manifest: bytes, position: Position) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack("<QQ", *position) + manifest)


class _Mover:
    """Agrees with the other parties on each array's way, and moves this rank's arrays.

    A donor passes no arrays if they are not the first donor's, and then sends nothing.
    """

    def __init__(
        self,
        worker: Worker,
        group: Group,
        parties: Parties,
        arrays: list[View] | None,
        traits: bytes,
    ) -> None:
        self._dispatcher, self._group = worker.dispatcher, group
        given: NDArray[Any] = np.frombuffer(traits, np.uint8)
        on_all, donors = np.zeros_like(given), parties.donors[:1]
        ready = on_all if arrays is None else _ready_on_gpu(worker, group, arrays)
        if given.any():
            row = bytes([arrays is not None]) + np.packbits(given & _ON_GPU * ready).tobytes()
            rows = np.frombuffer(b"".join(group.exchange(Purpose.STATE, row)), np.uint8)
            rows = rows.reshape(group.size, -1)
            on_all = np.unpackbits(np.bitwise_and.reduce(rows[:, 1:]), count=len(given))
            if (given & _COMMON).any():
                donors = list(itertools.compress(parties.donors, rows[:, 0]))
        self._parties = parties._replace(donors=donors)
        self._kinds: defaultdict[int, list[tuple[int, View]]] = defaultdict(list)
        self._rails: dict[int, Group] = {}
        # Copies of a GPU's arrays to the host would wait for the step's kernels.
        table = np.where(given & _ON_GPU == _ON_GPU * on_all, given, given & _COMMON)
        self.has_rest = bool((table & _LATER).any())
        self.uses_gpu_later = bool((table & _LATER_ON_GPU == _LATER_ON_GPU).any())
        if arrays is None or group.generation.rank not in (*donors, *parties.receivers):
            return
        for number, (kind, view) in enumerate(zip(table.tolist(), arrays, strict=True)):
            if view.nbytes:
                self._kinds[kind].append((number, view))

    def move(self, when: int, checksums: Checksums | None) -> None:
        """`when` is 0 or `_LATER`."""
        group, parties, kinds = self._group, self._parties, self._kinds
        on_host.move(group, parties, kinds[when | _COMMON], kinds[when], checksums)
        common, own = kinds[when | _ON_GPU | _COMMON], kinds[when | _ON_GPU]
        if common or own:
            from elastic_comm.training.transfer import on_gpu

            arguments = self._dispatcher, parties.meet(group), parties, common, own
            if checksums is None:
                on_gpu.queue_beside_step(*arguments, self._rails)
            else:
                on_gpu.move(*arguments, checksums, self._rails)

    def checksum_of_the_rest(self) -> int:
        """This donor's term. Only the sum counts, so it need not be of the pieces that it sends."""
        kinds, donors = self._kinds, self._parties.donors
        common = kinds[_LATER | _COMMON] + kinds[_LATER_ON_GPU | _COMMON]
        shares = share_out(common, kinds[_LATER] + kinds[_LATER_ON_GPU], len(donors))
        rank = self._group.generation.rank
        return _checksum_of(shares[donors.index(rank)]) if rank in donors else 0


def _ready_on_gpu(worker: Worker, group: Group, arrays: list[View]) -> NDArray[np.uint8]:
    """1 for each array that could travel between GPUs. It waits for the work on them all."""
    ordinals = dict.fromkeys(view.device for view in arrays if view.device is not None)
    if not ordinals:
        return np.zeros(len(arrays), np.uint8)
    from elastic_comm.training.transfer import on_gpu

    for ordinal in ordinals:
        on_gpu.wait_for_all_streams(ordinal)
    backends = worker.dispatcher.backends
    own = backends.gpu.ordinal if backends.has_gpu else next(iter(ordinals))
    can_move = on_gpu.can_move(group, own, sum(v.nbytes for v in arrays if v.device == own))
    return np.array([can_move and view.device == own for view in arrays], np.uint8)


def spread_bytes(group: Group, data: bytes, root: int) -> bytes:
    length = np.array([len(data)], np.uint64)
    group.spread(Purpose.STATE, length.view(np.uint8), root)
    buffer = np.frombuffer(data, np.uint8) if group.rank == root else np.empty(length[0], np.uint8)
    group.spread(Purpose.STATE, buffer, root)
    return buffer.tobytes()
