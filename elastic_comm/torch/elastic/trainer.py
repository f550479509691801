"""Data-parallel training of a PyTorch model that goes on through faults and resizes."""

import contextlib
import copy
import functools
import os
from collections.abc import Generator, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, cast

import torch

from elastic_comm.api.communicator import Communicator, Status
from elastic_comm.api.integration import (
    PACKED_BYTES_MAX,
    Attempt,
    Bindings,
    CallerFrame,
    Integration,
    Loop,
    Step,
    idle_ranks,
    init_once,
    place_of,
)
from elastic_comm.errors import MismatchError
from elastic_comm.state.seeds import Seeds, Use, seed_generators
from elastic_comm.torch.checkpoint.writer import Checkpoints
from elastic_comm.torch.data.sources import SHUFFLE, Feed, for_training
from elastic_comm.torch.elastic.buckets import symmetric_bytes
from elastic_comm.torch.elastic.gradients import Gradients
from elastic_comm.torch.elastic.ordered import Ordered
from elastic_comm.torch.elastic.overlapped import Overlapped
from elastic_comm.torch.elastic.step import ElasticStep, team_of
from elastic_comm.torch.loop.evaluation import Metric, combined
from elastic_comm.torch.loop.progress import Ending, Progress
from elastic_comm.torch.loop.trainer import Trainer
from elastic_comm.torch.loop.training_state import TrainingState
from elastic_comm.torch.model.state import check_model, gpu_of

# Of the large parameters. Less has arrived sooner than a joiner would compute its share.
BESIDE_STEP_BYTES_MIN = 32 << 20


class Elastic:
    """Joins the job, unless `comm` is given, and trains `model` with its other members.

    `state` names what else a joiner and a checkpoint need, such as a scheduler or a scaler. With
    `exact`, the weights do not depend on the size of the group or on its faults. With
    `checkpoint_dir`, a new run resumes from the newest sound checkpoint there; one is saved every
    `checkpoint_steps` steps if that is given, or else every `checkpoint_seconds`.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        state: Mapping[str, Any] | None = None,
        *,
        comm: Communicator | None = None,
        exact: bool = False,
        checkpoint_dir: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 300,
        checkpoint_steps: int | None = None,
        keep_checkpoints: int = 3,
    ) -> None:
        state = {} if state is None else state
        _check_arguments(model, optimizer, comm)
        self.model, self.optimizer, self.exact = model, optimizer, bool(exact)
        self._state = TrainingState(model, optimizer, state)
        bindings = Bindings({"model": model, "optimizer": optimizer, **state}, state)
        bindings.watch(CallerFrame.of_this_function())
        self._checkpoints = Checkpoints.if_wanted(
            checkpoint_dir, checkpoint_seconds, checkpoint_steps, keep_checkpoints
        )
        self._trainer = Trainer(self._state, self._checkpoints, Seeds(), bindings, exact=self.exact)
        self._options = _CommonOptions(self._checkpoints.as_given if self._checkpoints else None)
        self._gradients: Gradients | None = None
        self._steps_begin_together = False  # With a collective, as those of the trainers do.
        self._owns_comm = comm is None
        self.comm = init_once(gpu_of(model)) if comm is None else comm

    @property
    def up_to_date(self) -> bool:
        """False after a loop that this worker skipped, as a joiner or because of a checkpoint."""
        return not self._trainer.is_behind and self.comm.status is not Status.JOINING

    def steps(
        self,
        dataset: Any,
        batch_size: int | None = None,
        micro_batch_size: int | None = None,
        epochs: int | None = None,
        *,
        start: int = 0,
        shuffle: bool = SHUFFLE,
        seed: int = 0,
        drop_last: bool = False,
        max_steps: int | None = None,
        **loader_options: Any,
    ) -> Iterator[ElasticStep]:
        """Yields steps of `batch_size` samples over all ranks, for `epochs` or `max_steps`.

        With neither it is one epoch, and with both whichever ends first.
        Without `micro_batch_size`, each rank takes its share of a batch at once. `dataset` may be
        a stream, or a DataLoader, whose batches are the micro-batches. `start` is the first step
        where there is no checkpoint. `loader_options` are `batches_per_step`, `streams`,
        `set_epoch`, and DataLoader's, such as `sampler`, `num_workers` and `collate_fn`.
        """
        feed = for_training(
            dataset,
            batch_size,
            micro_batch_size,
            epochs,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            max_steps=max_steps,
            seeds=self._trainer.seeds,
            **loader_options,
        )
        if self.exact and feed.schedule.micro_batch_size is None:
            raise ValueError(
                "exact=True needs micro_batch_size, or each size of group would cut a batch "
                "differently"
            )
        if start:
            feed.schedule.check_start(start)
        self._trainer.bindings.watch(CallerFrame.of_this_function())
        return self._loop(feed, start)

    def _loop(self, feed: Feed, start: int) -> Iterator[ElasticStep]:
        schedule = feed.schedule
        trainer, comm, gpu = self._trainer, self.comm, gpu_of(self.model)
        with trainer.loop(
            comm, feed, gpu, is_initial_member=not comm.joined_late, start=start
        ) as progress:
            layout = {"exact": str(self.exact), "the device": "cpu" if gpu is None else "cuda"}
            self._options.layout = layout | trainer.layout(progress)
            self._options.is_joiner = comm.joined_late
            entries = {"": self._options, **self._state.entries}
            loop = Integration(comm).loop(schedule.count, entries, progress.start, trainer.seeds)
            progress.attach(loop, lambda: comm.rank == 0)
            loop.rehearses, loop.spares_joiners = True, self._spares_joiners(progress)
            self._warm_up(gpu)
            writer = _RankZero(comm, loop)
            try:
                if self._checkpoints:
                    loop.wants_comparison = writer.wants_comparison
                yield from progress.follow(self._attempts(loop, progress), writer.ending)
            finally:
                loop.forget_callbacks()
            # The script's own, so that ranks which it seeded differently differ again.
            key = progress.schedule.seed_for(Use.END, 0)
            seed_generators(trainer.seeds.own, key, None if gpu is None else gpu.index)

    def _spares_joiners(self, progress: Progress) -> bool:
        """With a stream, no step can begin before each rank has said what it has read."""
        sizes = (each.nbytes for each in self._state.parameters.all())
        is_large = sum(size for size in sizes if size > PACKED_BYTES_MAX) >= BESIDE_STEP_BYTES_MIN
        return is_large and progress.loader.is_random_access and not self._steps_begin_together

    def _warm_up(self, gpu: Any) -> None:
        """Does now what the others would wait for at a join. A member may be alone until then."""
        integration = Integration(self.comm)
        if gpu is not None and integration.config.controller:
            trained = (p for p in self._state.parameters.all() if p.requires_grad and p.is_cuda)
            dtypes = {(each.grad_dtype or each.dtype).to_real() for each in trained}
            integration.prepare_sums(gpu.index, dtypes)
        if self.comm.status is Status.JOINING:
            self._state.make_room()
            self._cleared_gradients().make_room()

    def _attempts(self, loop: Loop, progress: Progress) -> Generator[ElasticStep, None, None]:
        step = None
        with contextlib.closing(cast(Generator[Step, None, None], iter(loop))) as steps:
            for inner in steps:
                if inner.rehearsal:
                    alone = self._without_peers(inner, progress)
                    yield ElasticStep(inner, alone, self._cleared_gradients(), None)
                elif self._prepare(inner, progress):
                    yield (step := ElasticStep(inner, progress, self._cleared_gradients(), step))

    def _prepare(self, step: Step, progress: Progress) -> bool:
        comm = self.comm
        if not idle_ranks(step) or progress.schedule.needs_peers:
            return progress.prepare(step, lambda: comm, comm.rank, comm.size)
        team = team_of(comm, step)
        return progress.prepare(step, lambda: None, team.share_of(comm.rank) or 0, team.shares)

    def _without_peers(self, step: Step, progress: Progress) -> Progress:
        rank, size = place_of(step)
        progress.schedule.prepare(step.index, None, rank, size)
        # Where the last rank would be idle, it has yet to warm up for the day that it is not.
        has_share = progress.schedule.micro_batches(step.index, size) > rank
        alone = copy.copy(progress)
        alone.comm = Integration(self.comm).stand_in(rank if has_share else 0, size)
        return alone

    def evaluate(
        self, metric: Metric, data: Any, batch_size: int | None = None, **loader_options: Any
    ) -> Any:
        """The mean of `metric(batch)` over all of `data`, the same on every member.

        Every member calls it, after a commit or outside the loop, and a fault has the survivors
        begin again. The metric returns the mean over its `batch_size` samples: a tensor, a number,
        a pair of that and its count, or a dict of those. It counts as a loss does in `backward`,
        and runs without gradients and in evaluation mode. Unless `up_to_date`, the result is NaN.
        """
        comm, arguments = self.comm, (metric, data, batch_size, loader_options, gpu_of(self.model))
        with self._trainer.evaluating(comm, *arguments) as evaluation:

            def work(attempt: Attempt) -> Any:
                sums = evaluation.compute(attempt, comm.async_error, comm, comm.rank, comm.size)
                return combined(sums, comm)

            return comm.retry(work) if self.up_to_date else evaluation.unknown()

    def _cleared_gradients(self) -> Gradients:
        trainable = []
        for parameter in self._state.parameters.all():
            parameter.grad = None
            if parameter.requires_grad:
                trainable.append(parameter)
        if not trainable:
            raise ValueError("no parameter requires a gradient")
        old = self._gradients
        if old is not None and old.serves(trainable):
            return old
        if old is not None:
            old.release()
        allocate = functools.partial(symmetric_bytes, self.comm)
        self._gradients = (Ordered if self.exact else Overlapped)(trainable, allocate)
        if Integration(self.comm).config.controller:
            self._gradients.make_room()  # Also alone, or a join would have to wait for it.
        return self._gradients

    def close(self) -> None:
        """Lets go of the model, and closes the communicator unless it was passed in."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        if self._gradients is not None:
            self._gradients.release()
            self._gradients = None
        if self._owns_comm:
            self.comm.__exit__(kind, error, tb)


class _RankZero:
    """It writes the last checkpoint, and asks in its vote for a comparison before it leaves."""

    def __init__(self, comm: Communicator, loop: Loop) -> None:
        self._comm, self._loop = comm, loop
        self._integration = Integration(comm)

    def ending(self) -> Ending | None:
        ending = Ending(self._loop.position.steps, self._comm.rank == 0, self._loop.stopped)
        return None if self._integration.is_joining else ending

    def wants_comparison(self) -> bool:
        return self._comm.rank == 0 and self._integration.is_leaving


class _CommonOptions:
    """An entry of the state that has members refused which differ in an option.

    Initial members may have different directories, since a new run looks into each of them again.
    It would not look into a joiner's.
    """

    def __init__(self, directory: str | None) -> None:
        self.layout: dict[str, str] = {}
        self.is_joiner = False
        self._directory = directory

    def state_layout(self) -> dict[str, str]:
        return self.layout

    def compared_state(self) -> None:
        pass

    def state_dict(self) -> Any:
        return self._directory

    def load_state_dict(self, directory: Any) -> None:
        if self.is_joiner and directory != self._directory:
            raise MismatchError(
                f"this worker differs from the others: checkpoint_dir is {self._directory}, "
                f"not {directory}"
            )


def _check_arguments(model: Any, optimizer: Any, comm: Any) -> None:
    check_model(model)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}; "
            "further ones go in state"
        )
    if comm is not None and not isinstance(comm, Communicator):
        raise TypeError(f"comm must be what elastic_comm.init returns, not {type(comm).__name__}")
