"""Between two steps of a loop: recovers from faults, admits joiners, or leaves."""

import contextlib
import itertools
import logging
import time
from collections.abc import Iterator
from typing import NoReturn

from elastic_comm.backend.group import Group
from elastic_comm.errors import Evicted, Timeout
from elastic_comm.membership.lifecycle import End
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.runtime.voting import Flag
from elastic_comm.runtime.worker import Worker
from elastic_comm.training.loop_state import LoopState

log = logging.getLogger("elastic_comm")

SWAPPED = "this worker is a straggler, and makes room for a spare"
_CLOSING_TRIES = 4  # To end a loop below `min_size`.


class Regrouper:
    def __init__(self, worker: Worker, state: LoopState) -> None:
        self._worker, self._agent, self._voting = worker, worker.agent, worker.voting
        self._state = state
        self.said_leave = False  # In the last vote that passed.
        self.swapped = False  # It leaves because the controller has told it to.

    def regroup(self) -> Group | None:
        """Returns a sound group that has one state, or None if the job is past this loop."""
        worker, state = self._worker, self._state
        while True:
            settled = state.synchroniser.settled
            has_state = settled or (state.position.loop and not worker.is_joining)
            is_sound = has_state and not (state.may_differ or worker.missed_work)
            state.unfinished.whole_at = state.position if is_sound else None
            group = worker.group
            sound = group is not None and not group.generation.native.stopped
            if sound and group is state.synchronised:
                assert group is not None
                if not group.generation.change_is_due or state.is_over:
                    return group
            state.synchroniser.beside_step.end_generation()
            # One that has stopped the loop stays to tell the others.
            may_leave = (self.said_leave and not state.synchroniser.halting) or not settled
            if self._voting.leaving and may_leave and not state.is_over:
                self._depart(after_vote=sound and group is state.synchronised)
            if worker.is_joining and state.position.loop < self._furthest_loop():
                return None
            try:
                if intent := self._change_needed(group):
                    with self._losing_time("regroup"):
                        self._advance(intent)
                    continue
            except Evicted:
                if not worker.rejoin_if_removed():
                    raise
                state.synchroniser.settled = state.synchroniser.halting = state.stopped = False
                worker.snapshots.release()
                continue
            assert group is not None
            with self._losing_time("state"):
                if not state.synchronise(group):
                    return None

    def _depart(self, *, after_vote: bool) -> NoReturn:
        if after_vote and self._state.flags & Flag.STAY and not self._state.sharded:
            # There is no need to ask who else has the state. During that wait the others would
            # drop their links to this worker, which would take that for their deaths and say so.
            self._worker.unfinished = None
        if self.swapped:
            self._worker.close(End.LEFT, SWAPPED)
        raise self._worker.depart()

    def _advance(self, intent: pb.Report.Intent) -> None:
        """Below `min_size` it waits as a spare does: while the controller has the job running."""
        for turn in itertools.count():
            try:
                self._worker.advance(intent)
                return
            except Timeout as waited:
                if not self._voting.awaits_replacements():
                    raise
                log.warning("%s; keeping the state, and waiting on", waited)
            if not turn and self._worker.unfinished is not None:
                self._worker.unfinished.save_now()

    @contextlib.contextmanager
    def _losing_time(self, phase: str) -> Iterator[None]:
        """A spare's wait for its first step is no loss to the job."""
        began, has_trained = time.monotonic(), self._state.synchronised is not None
        try:
            yield
        finally:
            self._agent.metrics.meter.lost[phase] += has_trained * (time.monotonic() - began)

    def _furthest_loop(self) -> int:
        lifecycle = self._agent.lifecycle
        return max(lifecycle.view.loop, lifecycle.position.loop, self._worker.loop_ahead)

    def _change_needed(self, group: Group | None) -> pb.Report.Intent:
        if error := self._agent.exit_error():
            raise error
        if group is None:
            return pb.Report.GROW
        if self._voting.open_vote is not None and group.generation.native.stopped:
            self._resolve_open_vote(group)
        generation = group.generation
        if self._worker.must_shrink(generation):
            return pb.Report.SHRINK
        is_short = generation.size < generation.min_size
        if self._state.is_over:
            # Members in the next loop wait for joiners, and answer no call until those have come.
            grows = is_short and self._state.discards.count >= _CLOSING_TRIES
        else:
            grows = is_short or generation.change_is_due
        return pb.Report.GROW if grows else pb.Report.NONE

    def _resolve_open_vote(self, group: Group) -> None:
        """An exception cut a vote short. If that step committed, this rank has missed it."""
        self._voting.advance(group.generation, pb.Report.SHRINK)
        assert self._voting.open_vote is not None
        was_step = self._voting.open_vote.vote.position > self._state.position
        combined = self._voting.verdict()
        if was_step and combined is not None and not combined & Flag.NO:
            self._state.synchroniser.settled = False
            self._worker.set_holder(False)
