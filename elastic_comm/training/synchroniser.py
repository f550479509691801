"""Brings every member to one state, at the start of a loop and of each generation in it."""

import contextlib
import json
import logging
import struct
from enum import Enum, auto
from typing import NamedTuple

import xxhash

from elastic_comm.backend.group import Group
from elastic_comm.core.calls import Purpose
from elastic_comm.errors import CommError, JobEnded, MismatchError
from elastic_comm.membership import launcher_note
from elastic_comm.membership.lifecycle import Position
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.snapshot import Snapshot, script_digest
from elastic_comm.state.checksum import Checksum, leaves_of
from elastic_comm.state.entries import State, differences
from elastic_comm.state.seeds import Seeds
from elastic_comm.training.transfer.beside_step import BesideStep
from elastic_comm.training.transfer.parties import crosses_hosts
from elastic_comm.training.transfer.protocol import digest_of, donate, receive, spread_bytes

log = logging.getLogger("elastic_comm")

_ROW = struct.Struct("<9?6Qq16s16s3Q")


class StateRow(NamedTuple):
    """What each member tells the others."""

    holder: bool
    settled: bool  # It is known to have this loop's common state.
    joined_late: bool
    on_probation: bool
    halting: bool  # It has stopped after the last commit.
    hands_over: bool  # It is here only to pass the state on.
    missed_work: bool
    overlaps: bool  # It could send the state beside the next step.
    has_gpu: bool
    loop: int
    steps: int
    offered_loop: int  # Of its newest snapshot, after a restart.
    offered_steps: int
    pool: int
    script: int
    stage: int  # Of its script. It is negative where that is not known.
    layout: bytes
    content: bytes  # Only from a holder that has not settled, which may be right already.
    torch_seed: int
    numpy_seed: int
    python_seed: int

    @property
    def claim(self) -> tuple[int, ...]:
        """The lowest donates."""
        return -self.loop, not self.settled, self.missed_work, -self.steps

    @property
    def offer(self) -> Position:
        return Position(self.offered_loop, self.offered_steps)


class Outcome(Enum):
    SETTLED = auto()
    BEHIND = auto()  # The job is in a later loop.


class Synchroniser:
    """Of the holders in the furthest loop, one that has settled donates, or else the furthest."""

    def __init__(self, worker: Worker, state: State, count: int, seeds: Seeds) -> None:
        self._worker = worker
        self._state, self._count, self._seeds = state, count, seeds
        self.settled = False
        self.received = False  # It has been filled since the states were last found equal.
        self.filled_at: Position | None = None  # Of the state that the latest `run` has loaded.
        self.halting = False  # Some member is.
        self.resumes = True  # Whether the state is all that a snapshot has.
        self.other_scripts: list[int] = []  # Late joiners whose script's file has changed.
        self.beside_step = BesideStep(worker)
        self._offer: Snapshot | None = None
        self._handed_over: Snapshot | None = None

    def run(self, group: Group, position: Position) -> tuple[Outcome, Position]:
        """Returns where the job stands. A `CommError` means: again in the next generation."""
        self.filled_at, has_resumed = None, False
        while True:
            own = self._own_row(group, position, offers=not has_resumed)
            rows = [
                StateRow(*_ROW.unpack(row))
                for row in group.exchange(Purpose.STATE, _ROW.pack(*own))
            ]
            donor = _choose_donor(group, rows)
            target, offer = (
                Position(rows[donor].loop, rows[donor].steps),
                max(r.offer for r in rows),
            )
            # Also where they are equal: a worker gets to a later loop's start without its state.
            if any(offer) and offer >= target and not rows[donor].settled:
                if own.loop < offer.loop:
                    self._worker.set_holder(own.offer == offer)
                    self._worker.stand_behind(group)
                    return Outcome.BEHIND, offer
                if own.offer == offer:
                    position, has_resumed = self._resume(), True
            elif own.loop < target.loop:
                return Outcome.BEHIND, target
            elif all(row.loop == target.loop for row in rows):
                break  # Otherwise somebody skips loops, and the next exchange waits for it.
        self._note(group, rows)
        self._check_stages(group, rows, donor)
        if any(row.layout != rows[donor].layout for row in rows):
            self._refuse_layouts(group, rows, donor)
        self._seeds.shared = rows[donor][-3:]
        needy = [rank for rank, row in enumerate(rows) if not _has_state_of(row, rows[donor])]
        if any(row.missed_work for row in rows):
            needy = sorted({*needy, *self._left_behind(group, rows, donor)})
        self.settled, self._worker.missed_work = group.rank not in needy, False
        if needy:
            donors = _donors(rows, donor, needy)
            self.beside_step.idle = tuple(needy) * _may_overlap(group, rows, donors, needy)
            self._transfer(group, donors, needy, target)
        if any(row.hands_over for row in rows):
            group.exchange(Purpose.STATE, b"")  # It may go once the others hold the state.
            group.generation.change_is_due = True
        return Outcome.SETTLED, target

    def layout(self) -> dict[str, str]:
        if self._handed_over is not None:
            return self._handed_over.layout
        return {"the number of steps": str(self._count), **self._state.layout()}

    def _own_row(self, group: Group, position: Position, *, offers: bool) -> StateRow:
        worker, content = self._worker, b""
        lifecycle = worker.lifecycle
        if self._offer is None and self.resumes and not worker.joined_late:
            self._offer = worker.snapshots.offer()
        offer = self._offer.position if self._offer and offers else Position()
        if lifecycle.holder and not self.settled and offer <= position:
            flat = self._state.flatten()  # Also alone, so that a bad state shows at once.
            content = digest_of(flat, position) if group.size > 1 else b""
        return StateRow(
            lifecycle.holder,
            lifecycle.holder and self.settled,
            worker.joined_late,
            lifecycle.on_probation,
            self.halting,
            self._handed_over is not None,
            worker.missed_work and self.settled,
            self.beside_step.is_possible and position.steps < self._count,
            worker.dispatcher.has_gpu,
            *position,
            *offer,
            worker.snapshots.pool,
            script_digest(),
            -1 if worker.snapshots.stage is None else worker.snapshots.stage,
            xxhash.xxh3_128_digest(json.dumps(self.layout(), sort_keys=True).encode()),
            content,
            *self._seeds.shared,
        )

    def _resume(self) -> Position:
        worker, snapshot = self._worker, self._offer
        assert snapshot is not None
        if detail := differences(self.layout(), snapshot.layout):
            worker.invalidate_state("the script no longer fits its snapshot")
            raise MismatchError(f"this script differs from the one before the restart: {detail}")
        # It holds the snapshot meanwhile. All may be filling, and with no holder the run would end.
        worker.set_holder(True)
        try:
            snapshot.fill(self._state, worker.dispatcher)
        except BaseException:
            worker.set_holder(False)
            raise
        self.filled_at = snapshot.position
        self._seeds.shared = snapshot.seeds
        log.warning("resuming from the snapshot of loop %d after %d steps", *snapshot.position)
        return snapshot.position

    def _note(self, group: Group, rows: list[StateRow]) -> None:
        worker = self._worker
        if self.resumes:
            self._offer = None
            worker.snapshots.end_restart()
        worker.snapshots.pools = [row.pool for row in rows]
        self.halting = any(row.halting for row in rows)
        new = [rank for rank, row in enumerate(rows) if row.on_probation or not row.holder]
        oldest = next((row for rank, row in enumerate(rows) if rank not in new), None)
        others = enumerate(rows if oldest else ())
        self.other_scripts = [
            rank
            for rank, row in others
            if oldest and row.joined_late and row.script != oldest.script
        ]
        if group.rank in self.other_scripts and not worker.lifecycle.holder:
            log.warning("this worker's script has been edited since the job's others began")
        worker.note_newcomers(group.generation, [*new, *self.other_scripts] if oldest else ())

    def _check_stages(self, group: Group, rows: list[StateRow], donor: int) -> None:
        """Each run counts its loops from 0, so a joiner could take a later run for its first."""
        own, job = rows[group.rank], rows[donor]
        if own.joined_late and 0 <= own.stage < job.stage:
            message = (
                f"this worker is at its script's stage {own.stage + 1}, but the job is in a later "
                f"run, at stage {job.stage + 1}. Pass one communicator to all stages"
            )
            self._worker.abort(message)
            raise MismatchError(f"{group.generation.context('steps()')}: {message}")
        if len({row.stage for row in rows if row.stage >= 0 and not row.joined_late}) > 1:
            launcher_note.forbid_restart("its workers were at different stages of their scripts")

    def _refuse_layouts(self, group: Group, rows: list[StateRow], donor: int) -> None:
        """Among initial members everybody gets the error; a newcomer only takes itself out."""
        generation = group.generation
        odd = [rank for rank, row in enumerate(rows) if row.layout != rows[donor].layout]
        old = [rank for rank in odd if rows[rank].holder and rank not in generation.newcomers]
        initial = [] if rows[donor].settled else old
        culprit, own = (initial or odd)[0], json.dumps(self.layout()).encode()
        expected, found = (json.loads(spread_bytes(group, own, rank)) for rank in (donor, culprit))
        detail = differences(found, expected)
        message = f"{generation.name(culprit)} differs from {generation.name(donor)}: {detail}"
        # Whoever has heard may leave and so fail this barrier, but only once all have heard.
        with contextlib.suppress(CommError):
            group.exchange(Purpose.STATE, b"")
        if not initial and group.rank != culprit:
            group.exchange(Purpose.STATE, b"")  # Fails as the joiner goes.
        if not initial:
            self._worker.abort(message)
        raise MismatchError(f"{generation.context('steps()')}: {message}")

    def _left_behind(self, group: Group, rows: list[StateRow], donor: int) -> list[int]:
        """The members whose update has come out differently because a call in it failed."""
        own = Checksum().of(leaves_of(self._state)) if self.settled else 0
        sums = group.exchange(Purpose.COMPARE, own.to_bytes(8, "little"))
        odd = [
            rank for rank, row in enumerate(rows) if row.missed_work and sums[rank] != sums[donor]
        ]
        if odd and rows[donor].missed_work:
            raise JobEnded(
                f"{group.generation.context()}: a fault has cut every member's update short, in "
                "different places; put collectives after a commit into comm.retry"
            )
        return odd

    def _transfer(
        self, group: Group, donors: list[int], needy: list[int], position: Position
    ) -> None:
        worker, state = self._worker, self._state
        if self.settled:
            source, beside = self._handed_over or state, self.beside_step
            roles = beside.roles if beside.idle else None
            if rest := donate(worker, group, donors, needy, source, position, roles):
                beside.start(group, rest)
            return
        worker.snapshots.withdraw()  # They are of the state that it had.
        receive(worker, group, donors, needy, state, position, lambda: worker.give_state_up(group))
        self.settled = self.received = True
        self.filled_at = position
        worker.set_holder(True)


def hand_over(worker: Worker, group: Group, snapshot: Snapshot, seeds: Seeds) -> None:
    """For the last holder, whose loop is over, while the others run their synchronisers."""
    synchroniser = Synchroniser(worker, State({}), 0, seeds)
    synchroniser._handed_over, synchroniser.settled, synchroniser.resumes = snapshot, True, False
    synchroniser.run(group, snapshot.position)


def _choose_donor(group: Group, rows: list[StateRow]) -> int:
    holders = [rank for rank, row in enumerate(rows) if row.holder]
    if not holders:
        # The controller ends the run. Until then a launcher would only replace this worker.
        group.generation.revoke_because("has found that no member holds the state")
        raise group.error("steps()")
    donor = min(holders, key=lambda rank: rows[rank].claim)
    # A fault may have kept the holders from setting out for a snapshot's loop, but not another.
    furthest = max(rows[donor].loop, *(row.offered_loop for row in rows))
    for rank, row in enumerate(rows):
        out_of_step = (
            row.settled and row.loop == rows[donor].loop and row.steps != rows[donor].steps
        )
        if row.loop > furthest or out_of_step:
            names = group.generation.name(rank), group.generation.name(donor)
            raise MismatchError(
                f"{group.generation.context()}: {names[0]} is at step {row.steps} of loop "
                f"{row.loop}, but {names[1]} at step {rows[donor].steps} of loop {rows[donor].loop}"
            )
    return donor


def _donors(rows: list[StateRow], first: int, needy: list[int]) -> list[int]:
    """That one, and all whose state is as trustworthy."""
    passed_over = {first, *needy}
    others = (
        rank
        for rank, row in enumerate(rows)
        if not (rank in passed_over or row.on_probation or row.missed_work or row.hands_over)
    )
    return [first, *others]


def _may_overlap(group: Group, rows: list[StateRow], donors: list[int], needy: list[int]) -> bool:
    """Within a host, GPUs have moved a state sooner than a joiner would compute its share."""
    first = rows[donors[0]]
    if not (first.overlaps and first.settled) or any(rows[rank].holder for rank in needy):
        return False
    if any(row.halting or row.hands_over for row in rows):
        return False
    return not first.has_gpu or crosses_hosts(group, donors, needy)


def _has_state_of(row: StateRow, donor: StateRow) -> bool:
    return row.settled or (row.holder and not donor.settled and row.content == donor.content)
