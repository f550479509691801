"""A loop's state on one worker: where it stands, and whether it is the same as the others'."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from elastic_comm.backend.group import Group
from elastic_comm.core.arrays import as_numpy, describe, is_array
from elastic_comm.errors import CommError
from elastic_comm.membership.lifecycle import Position
from elastic_comm.runtime.worker import Worker
from elastic_comm.state.checksum import Checksum, Slices, leaves_of
from elastic_comm.state.entries import State, shortened
from elastic_comm.state.seeds import Seeds
from elastic_comm.training.attempt import Discards, refuse_to_fail_in_turn
from elastic_comm.training.comparison import Difference, NewcomerDiffers, compare
from elastic_comm.training.rebinding import Bindings
from elastic_comm.training.synchroniser import Outcome, Synchroniser
from elastic_comm.training.transfer import protocol
from elastic_comm.training.unfinished import Unfinished


class LoopState:
    """If `sharded`, most of the training state lies outside `entries`."""

    def __init__(
        self,
        worker: Worker,
        count: int,
        entries: Mapping[str, Any],
        start: int,
        seeds: Seeds,
        *,
        sharded: bool,
    ) -> None:
        self._worker, self._count, self.sharded = worker, count, sharded
        self.entries, self.seeds, self.bindings = State(entries), seeds, Bindings({})
        self.synchroniser = Synchroniser(worker, self.entries, count, seeds)
        self.synchroniser.resumes = not sharded
        self.synchronised: Group | None = None  # The last group that has had one state.
        # The last that has committed a step, unless one of its members has been refilled since.
        self.stepped_in: Group | None = None
        self.layout = self.synchroniser.layout()
        self.unfinished = Unfinished(worker, self.entries, seeds, self.layout)
        self.checksum = Checksum()
        self.slices = Slices(self.entries, self.checksum)
        self.position = Position(0, start)
        self.flags = 0  # Of the last vote that passed.
        self.may_differ = False  # States may differ, and have not been compared since.
        self.stopped = False  # All members know, or hear it in the next generation.
        self._finite: set[str] = set()  # The paths of the arrays that began so.
        self.discards = Discards(worker)
        self.last_error: BaseException | None = None

    @property
    def is_over(self) -> bool:
        return self.synchroniser.settled and (self.stopped or self.position.steps >= self._count)

    @property
    def has_steps_left(self) -> bool:
        return self.position.steps < self._count

    @property
    def is_unproven(self) -> bool:
        """Whether this worker's state must be compared after the next step."""
        is_new = self._worker.lifecycle.on_probation and not self.sharded
        return is_new or self.may_differ or self.synchroniser.received

    def prepare(self) -> None:
        """Does now what peers would otherwise wait for in a comparison or a transfer."""
        self.checksum.prepare(self.entries)
        protocol.prepare(self._worker)
        if self._worker.is_joining and not self.sharded:
            self._worker.snapshots.prepare_to_join()

    def synchronise(self, group: Group) -> bool:
        """False if the job is past this loop."""
        self._worker.voting.recover_by_itself(group.generation)
        self.check_bindings()
        self.slices.restart()
        try:
            outcome, position = self.synchroniser.run(group, self.position)
            if outcome is Outcome.BEHIND:
                # Not reported: joiners would skip there, though the others may never follow.
                self._worker.loop_ahead = position.loop
                return False
            self._stand_at(position)
            if self.synchroniser.halting:
                self.stop_before_step()  # Some members may have seen the vote, and others not.
            self._worker.catch_up(group)
            refuse_to_fail_in_turn(self._worker)
            if not self.sharded:
                self._worker.snapshots.assign(group.rank, range(group.size))
            if not group.generation.change_is_due:
                self._worker.announce()
        except CommError as error:
            if (filled_at := self.synchroniser.filled_at) is not None:
                self._stand_at(filled_at)
            self.note_fault(group, error)
            self.count_failure(group)
        else:
            self.synchronised = group
        return True

    def _stand_at(self, position: Position) -> None:
        self._worker.set_position(position)
        self.position = position
        self.unfinished.whole_at = None if self.may_differ else position

    def compare(self, group: Group, *, is_last: bool = False) -> bool:
        """Whether all members have the same state now. After a fault that is not known."""
        self.check_bindings()
        difference = None
        try:
            if group.size > 1:
                difference = compare(self._worker, group, self.entries, self.checksum)
            self.may_differ = self.synchroniser.received = False
            if difference is not None:
                self.may_differ, self.stepped_in = group.rank in difference.odd, None
                self.synchroniser.settled = not self.may_differ
                self.synchroniser.run(group, self.position)
                self.may_differ = False
            # A copy that has made no step is equal whatever its worker's script would do.
            if group is self.stepped_in and not self.sharded:
                self.end_probation(group)
        except CommError as error:
            self.note_fault(group, error)
            self.may_differ &= not isinstance(error, NewcomerDiffers)
            if is_last and (difference is not None or self.may_differ):
                self._worker.invalidate_state("the members' states differed")
                raise (difference or Difference.unnamed(error)).error() from error
            return False
        if difference is not None or group.checksums_differ:
            self.slices.restart()
        return True

    def end_probation(self, group: Group, of_ranks: Iterable[int] | None = None) -> None:
        """For all members at once, when the states of these ranks or of all have proved equal."""
        proven = set(range(group.size) if of_ranks is None else of_ranks)
        if group.rank in proven:
            self._worker.end_probation()
        if newcomers := group.generation.newcomers:
            others = self.synchroniser.other_scripts if group is self.synchronised else newcomers
            self._worker.note_newcomers(group.generation, [*(newcomers - proven), *others])

    def check_bindings(self) -> None:
        try:
            self.bindings.check()
        except RuntimeError:
            self._worker.invalidate_state("its state was out of date")
            raise

    def check_discarded(self) -> None:
        """All members may have made the same change, which no comparison would show."""
        if self.slices.was_written():
            self._worker.invalidate_state("a step that was discarded had changed its state")
            raise RuntimeError(
                f"step {self.position.steps} was discarded but has changed the state, and would "
                "change it again; do that only after `with step`, under `if step.committed`"
            )

    def note_finite(self) -> None:
        self._finite = {path for path, array in _floats(self.entries) if np.isfinite(array.flat[0])}

    def require_finite(self) -> None:
        """Nothing says which arrays are weights, so a single NaN may be one of the metrics."""
        paths = [
            path
            for path, array in _floats(self.entries)
            if path in self._finite and np.isnan(array.flat[0]) and np.isnan(array).all()
        ]
        if paths:
            self._worker.invalidate_state("training has diverged")
            raise FloatingPointError(
                f"training has diverged; after {self.position.steps} steps these are NaN "
                f"throughout: {shortened(paths, ', ')}"
            )

    def stop_before_step(self) -> None:
        self.stopped = self.synchroniser.halting = True
        self._worker.snapshots.withdraw(self.position)  # A restart from there would miss the stop.

    def count_failure(self, group: Group) -> None:
        paused = self.discards.add(group, f"step {self.position.steps}", self.last_error)
        self._worker.agent.metrics.meter.lost["regroup"] += paused * (self.synchronised is not None)

    def note_fault(self, group: Group, error: CommError) -> None:
        """For an error between two steps, which need not have stopped the generation yet."""
        group.generation.revoke_because(f"raised {type(error).__name__} between steps")
        self.last_error = error


def _floats(state: State) -> Iterator[tuple[str, NDArray[Any]]]:
    """Those on the host that have several elements."""
    for path, value in leaves_of(state):
        if is_array(value) and "float" in str(getattr(value, "dtype", "")):
            try:
                view = describe(value, path)
            except (TypeError, ValueError):  # A sparse one, say, which a job of one may have.
                continue
            if view.device is None and view.elements > 1:
                yield path, as_numpy(view)
