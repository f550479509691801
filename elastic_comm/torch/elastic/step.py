"""One attempt at a step of `Elastic`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from elastic_comm.api.collectives import Collectives
from elastic_comm.api.communicator import Communicator
from elastic_comm.api.integration import (
    Integration,
    Step,
    has_committed,
    have_same_members,
    idle_ranks,
)
from elastic_comm.torch.data.schedule import MicroBatch
from elastic_comm.torch.elastic.gradients import Gradients
from elastic_comm.torch.elastic.ordered import Ordered
from elastic_comm.torch.guard.inspection import Team
from elastic_comm.torch.loop.batch_step import BatchStep
from elastic_comm.torch.loop.progress import Progress
from elastic_comm.torch.loss.weighting import Weighting, intercepting


def team_of(comm: Communicator, step: Step) -> Team:
    return Team(comm, range(comm.size), comm.rank, idle=idle_ranks(step))


class ElasticStep(BatchStep):
    """Run `batches` inside `with step`, and the optimizer after it if `step.committed`."""

    def __init__(
        self, step: Step, progress: Progress, gradients: Gradients, last: "ElasticStep | None"
    ) -> None:
        comm = self._comm = progress.comm
        self._gradients, self._exact = gradients, isinstance(gradients, Ordered)
        team = team_of(comm, step)
        self._sharing: Sequence[int] = team.ranks  # The ranks that have a share.
        if team.idle:
            self._sharing = [rank for rank in team.ranks if rank not in team.idle]
        if isinstance(gradients, Ordered):
            gradients.sharing = self._sharing
        super().__init__(step, progress, team, exact=self._exact)
        if last is not None and not has_committed(last._step) and not self._exact:
            self._discards = last._discards + last._discarded  # The same numbers would fail again.
        # Only after a commit or a trial in this very group is it sure that all ranks know the same.
        estimate = None
        if last is None or not have_same_members(last._step, step):
            gradients.clear_gaps()
        elif last._was_trial:
            estimate = last._weighting.given  # So that both attempts have the same factors.
        elif has_committed(last._step) and comm.size > 1:
            estimate = last._weighting.items_to_a_sample()
        batch, early = (progress.schedule, step.index, team.shares), self._early_ranks()
        self._weighting = Weighting(
            comm, *batch, ordered=self._exact, estimate=estimate, early=early
        )

    def _early_ranks(self) -> Collectives | None:
        """Their group, in which they can begin without the joiners."""
        comm, idle = self._comm, self._team.idle
        if not idle or (self._inspection and self._inspection.shift):  # A joiner computes there.
            return comm
        return None if comm.rank in idle else Integration(comm).subgroup("early", self._sharing)

    def share(self, count: int) -> slice:
        """This rank's slice of `range(count)`, for work of the user's own."""
        return self._step.share(count)

    def _load(self, batch: MicroBatch) -> Any:
        return self._progress.loader.load(batch, *self._place)

    def _begin_micro_batch(self, batch: MicroBatch) -> None:
        self._gradients.open(batch.weight, last=not self._to_do)

    def _backward(self, loss: Any, count: Any) -> None:
        self._progress.unlisted.note_loss(loss)
        self._weighting.backward(loss, count)

    def _end_micro_batch(self, batch: MicroBatch) -> None:
        self._gradients.close()
        if self._exact:
            if batch.number == 0:
                self._progress.state.buffers.keep()
            self._progress.state.buffers.restore()

    def _reduce(self) -> None:
        comm, buffers = self._comm, self._progress.state.buffers
        self._gradients.finish()
        if self._exact:
            buffers.spread(comm, self._sharing[0])
        elif comm.size > 1:
            buffers.keep()
            buffers.spread(comm, self._sharing[0])
        else:
            buffers.tensors()  # What would fail in a group fails alone too.

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        comm, weighting = self._comm, self._weighting
        count = self._progress.schedule.micro_batches(self.index, self._team.shares)
        summariser = self._inspection.own if self._inspection else None
        self._gradients.begin(comm, count, weighting, summariser)
        with intercepting(weighting if weighting.is_whole and comm.size > 1 else None):
            yield

    def _settle(self) -> None:
        self._gradients.end()
