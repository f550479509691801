"""What becomes of the state when a worker goes before its loop has ended.

The controller says whether another member still has it. If none does, it goes to a worker that
waits, or else into a checkpoint.
"""

import logging
from collections.abc import Callable

from elastic_comm.errors import CommError
from elastic_comm.membership.lifecycle import End, Position
from elastic_comm.runtime.worker import Worker
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.state.checksum import Checksum, leaves_of
from elastic_comm.state.entries import State
from elastic_comm.state.seeds import Seeds
from elastic_comm.training.synchroniser import hand_over

log = logging.getLogger("elastic_comm")

HAND_OVERS_MAX = 3  # Each may meet a fault.
# The run has gone on with another holder, or the script has asked for an end at once.
_NOT_LAST = (End.REMOVED, End.EXPELLED, End.FINISHED, End.ABORTED)


class Unfinished:
    """`layout` is None where no spare could take the state, as for one shard of many."""

    def __init__(
        self,
        worker: Worker,
        state: State,
        seeds: Seeds,
        layout: dict[str, str] | None,
        part: int = 0,
    ) -> None:
        self._worker, self._seeds, self._layout, self.part = worker, seeds, layout, part
        self._state: State | None = state
        # Where the live state is whole. None from a commit until its update is known to be over.
        self.whole_at: Position | None = None
        self.save: Callable[[Snapshot], None] | None = None
        self._checksum: int | None = None

    def leave_loop(self) -> None:
        """The script may go on for long, and may change the state in any way."""
        self._worker.snapshots.release()
        is_wanted = self.save or self._worker.agent.config.controller
        if self._state is not None and self.whole_at is not None and is_wanted:
            self._checksum = _checksum_of(self._state)
        if self._checksum is None:
            self._state = self.whole_at = None

    def _whole_state(self) -> State | None:
        if self._state is None or self.whole_at is None:
            return None
        is_unchanged = self._checksum is None or self._checksum == _checksum_of(self._state)
        return self._state if is_unchanged else None

    def pass_on(self, end: End, detail: str) -> None:
        """It ends the worker, or leaves that to the caller."""
        worker, lifecycle = self._worker, self._worker.lifecycle
        if not lifecycle.holder or (
            lifecycle.exit_reason and lifecycle.exit_reason.end in _NOT_LAST
        ):
            return
        worker.snapshots.release()
        try:
            handed_over = self._layout is not None and self._hand_over(end, detail)
            worker.agent.end(end, detail)  # Nobody should wait for the disk.
            # Without a launcher, the last holder cannot see the writer's snapshots.
            is_safe = lifecycle.left_a_holder and not (
                worker.snapshots.are_private and not self.whole_at
            )
            if self.save and not (handed_over or is_safe) and (snapshot := self.newest()):
                self.save(snapshot)
        except Exception as problem:
            log.error("job %r: the state was not passed on: %s", lifecycle.job, problem)
        finally:
            worker.snapshots.let_go()

    def save_now(self) -> None:
        """For a long wait between two steps."""
        if self.save and self.whole_at is not None and (snapshot := self.newest()):
            self.save(snapshot)

    def _hand_over(self, end: End, detail: str) -> bool:
        worker = self._worker
        for _ in range(HAND_OVERS_MAX):
            if (generation := worker.voting.part(end, detail)) is None:
                break
            if generation.size == 1 or not worker.hands_over or not (snapshot := self.newest()):
                break
            try:
                hand_over(worker, worker.enter(generation), snapshot, self._seeds)
            except CommError as error:
                generation.revoke_because(f"raised {type(error).__name__} between steps")
            else:
                steps = snapshot.position.steps
                log.warning("%s: passed the state of %d steps on", generation.context(), steps)
                return True
        return False

    def newest(self) -> Snapshot | None:
        if (state := self._whole_state()) and self.whole_at:
            layout = self._layout or {}
            return Snapshot(self.whole_at, state.flatten(), self._seeds.shared, layout, self.part)
        newest = next(self._worker.snapshots.sound(self.part), None)
        return newest if newest and newest.position.loop == self._worker.loops_begun - 1 else None


def _checksum_of(state: State) -> int | None:
    try:
        return Checksum().of(leaves_of(state))
    except Exception:  # A fault has broken the GPU's context, say.
        return None
