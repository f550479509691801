"""Data-parallel training of a PyTorch model that goes on through faults and resizes."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Generator, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, cast

import torch

from elastic_comm.bootstrap import init_once
from elastic_comm.communicator import Communicator, Status
from elastic_comm.errors import MismatchError
from elastic_comm.seeds import Seeds, Use, seed_generators
from elastic_comm.torch.buffers import Buffers
from elastic_comm.torch.checkpoint_file import Checkpoint, Description, Place
from elastic_comm.torch.checkpoints import Checkpoints
from elastic_comm.torch.finite import Finite
from elastic_comm.torch.gradients import Gradients, Ordered, Overlapped
from elastic_comm.torch.hyperparameters import hyperparameters, report_overridden
from elastic_comm.torch.loader import SUBSET, Loader, length_of
from elastic_comm.torch.progress import Progress
from elastic_comm.torch.schedule import Schedule
from elastic_comm.torch.state import check_model, gpu_of
from elastic_comm.torch.step import ENDINGS, Context, ElasticStep
from elastic_comm.torch.structure import Structure
from elastic_comm.torch.training_state import OWN_NAMES, TrainingState
from elastic_comm.training.rebinding import Bindings, Caller
from elastic_comm.training.state import State
from elastic_comm.training.step import Step
from elastic_comm.training.steps import Loop

log = logging.getLogger("elastic_comm")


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
        _check_arguments(model, optimizer, state, comm)
        self.model, self.optimizer, self.exact = model, optimizer, bool(exact)
        self._state = TrainingState(model, optimizer, state)
        self._seeds = Seeds()
        self._bindings = Bindings({"model": model, "optimizer": optimizer, **state}, state)
        self._bindings.watch(Caller.of_this_function())
        self._checkpoints = None
        if checkpoint_dir is not None:
            self._checkpoints = Checkpoints(
                checkpoint_dir, checkpoint_seconds, checkpoint_steps, keep_checkpoints
            )
        elif checkpoint_steps is not None:
            raise ValueError("checkpoint_steps needs checkpoint_dir")
        self._terms = _Terms(checkpoint_dir)
        self._resumed: Checkpoint | None = None
        self._gradients: Gradients | None = None
        self._loops = 0
        self._earlier: list[dict[str, str]] = []  # Each loop's fingerprint.
        self._behind_checkpoint = False
        self._owns_comm = comm is None
        self.comm = init_once(gpu_of(model)) if comm is None else comm

    @property
    def up_to_date(self) -> bool:
        """False after a loop that this worker skipped, as a joiner or because of a checkpoint."""
        return not self._behind_checkpoint and self.comm.status is not Status.JOINING

    def steps(
        self,
        dataset: Any,
        batch_size: int,
        micro_batch_size: int | None = None,
        epochs: int | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        max_steps: int | None = None,
        **loader_options: Any,
    ) -> Iterator[ElasticStep]:
        """Yields steps of `batch_size` samples over all ranks, for `epochs` or `max_steps`.

        With neither it is one epoch, and with both whichever ends first.
        Without `micro_batch_size`, each rank takes its share of a batch at once. `loader_options`
        are DataLoader's, such as `num_workers`, `collate_fn` and `pin_memory`.
        """
        if self.exact and micro_batch_size is None:
            raise ValueError(
                "exact=True needs micro_batch_size, or each size of group would cut a batch "
                "differently"
            )
        schedule = Schedule(
            length_of(dataset),
            batch_size,
            micro_batch_size,
            epochs,
            shuffle,
            seed,
            drop_last,
            max_steps=max_steps,
            seeds=self._seeds,
        )
        if loader_options.get("num_workers"):
            loader_options.setdefault("timeout", self.comm._worker.agent.config.timeout)
        self._bindings.watch(Caller.of_this_function())
        return self._loop(dataset, schedule, loader_options)

    def _loop(
        self, dataset: Any, schedule: Schedule, loader_options: dict[str, Any]
    ) -> Iterator[ElasticStep]:
        schedule, gpu = dataclasses.replace(schedule, loop=self._loops), gpu_of(self.model)
        state, comm = self._state, self.comm
        state.refresh()
        self._start_scalers(gpu)
        if not self.exact:
            self._seeds.read_torch()
        finite = Finite(state.models, state.optimizers)
        with contextlib.ExitStack() as stack:
            # The loader first, so that the others do not wait for a joiner's processes to start.
            loader = Loader(dataset, schedule, **loader_options)
            stack.callback(loader.close)
            if self._checkpoints:
                stack.enter_context(self._checkpoints.claimed(comm.job, comm.run_id))
            loop, progress = self._make_loop(schedule, gpu, loader, finite)
            loop.bindings = self._bindings
            stack.callback(loop.forget_callbacks)
            if comm.status is Status.JOINING:  # Does now what the others would otherwise wait for.
                state.make_room()
                self._cleared_gradients().make_room()
            buffers = Buffers(state.models)
            context = Context(
                comm, self.model, schedule, loader, buffers, self.exact, gpu, progress.end
            )
            steps = cast(Generator[Step, None, None], iter(loop))
            stack.callback(steps.close)
            try:
                yield from self._attempts(steps, context, progress)
                progress.end()
            except ENDINGS:
                progress.end()
                raise
            except GeneratorExit:
                steps.close()
                if self._checkpoints:
                    comm._worker.fall_short("it left its loop before the last checkpoint")
                raise
            except Exception as error:  # Also after the last step, and also if it is caught.
                comm._worker.fall_short(f"its loop raised {type(error).__name__}")
                raise
            # The script's own, so that ranks which it seeded differently differ again.
            key = schedule.seed_for(Use.END, 0)
            seed_generators(self._seeds.own, key, None if gpu is None else gpu.index)

    def _make_loop(
        self, schedule: Schedule, gpu: Any, loader: Loader, finite: Finite
    ) -> tuple[Loop, Progress]:
        state, seeds = self._state, self._seeds
        fingerprint, earlier = schedule.fingerprint() | state.fingerprint(), list(self._earlier)
        details = loader.layout | state.modules()
        start = self._resume(schedule, fingerprint, details)
        self._loops += 1
        same = earlier and earlier[-1] == fingerprint
        self._earlier.append(earlier[-1] if same else fingerprint)
        layout = {"exact": str(self.exact), "the device": "cpu" if gpu is None else "cuda"}
        layout |= schedule.layout() | loader.layout | state.layout()
        layout["checkpoint_dir"] = "given" if self._checkpoints else "None"
        self._terms.layout = layout | (self._checkpoints.layout() if self._checkpoints else {})
        self._terms.is_joiner = self.comm.joined_late
        entries = {"": self._terms, **state.entries}
        loop = Loop(self.comm._worker, schedule.count, entries, start, seeds=seeds)

        def describe(place: Place, stopped: bool) -> Description:
            return Description(place, fingerprint, details, earlier, seeds.shared, stopped)

        progress = Progress(
            self.comm, loop, state.state, finite, self._checkpoints, describe, schedule.loop
        )
        loop.wants_comparison, loop.on_equal = progress.wants_comparison, progress.on_equal
        return loop, progress

    def _attempts(
        self, steps: Iterator[Step], context: Context, progress: Progress
    ) -> Iterator[ElasticStep]:
        state, step = self._state, None
        structure, own = Structure(state.models, state.optimizers), hyperparameters(state.objects)
        for inner in steps:
            if step is None:
                report_overridden(own, state.objects, "the job")
                if self._checkpoints:
                    state.refuse_unlisted_scheduler()
            step = ElasticStep(inner, context, self._cleared_gradients(), step)
            progress.begin()
            context.seed(Use.BEFORE, step.index)
            yield step
            if inner._committed and inner._read:
                structure.check()
                state.parameters.all()
                if self._checkpoints:
                    state.refuse_unlisted_scheduler()
                progress.advance()

    def _start_scalers(self, gpu: Any) -> None:
        """A GradScaler sets itself up at its first loss, which an idle rank never has."""
        for value in self._state.others.values():
            if isinstance(value, torch.amp.GradScaler):
                value.scale(torch.zeros((), device=gpu))

    def _resume(
        self, schedule: Schedule, fingerprint: dict[str, str], details: dict[str, str]
    ) -> int:
        """The step to start at. Every founder loads, since any of them may be the one to live."""
        state = self._state
        if self._checkpoints and not self._loops and not self.comm.joined_late:
            self._resumed = self._checkpoints.newest(state.require_finite)
        checkpoint, was_behind = self._resumed, self._behind_checkpoint
        self._behind_checkpoint = checkpoint is not None and checkpoint.place.loop > schedule.loop
        if checkpoint is None:
            return 0
        as_it_is_now = schedule.fingerprint() | state.fingerprint(present_groups=True)
        checkpoint.require([fingerprint, as_it_is_now], schedule.loop)
        if self._behind_checkpoint:
            # In case the script ends before that loop, and saves what it takes for the result.
            model = state.entries["model"]
            if not was_behind and model.fingerprint().items() <= checkpoint.fingerprint.items():
                checkpoint.load(State({"model": model}))
            return schedule.count
        is_done = checkpoint.stopped or checkpoint.place.steps >= schedule.count
        if is_done and checkpoint.origin.run == self.comm.run_id:
            raise ValueError(
                f"another Elastic of this run has written {checkpoint.path}, so this one would "
                "train nothing and end with the other's model; give each its own checkpoint_dir"
            )
        checkpoint.compare_details(details, vital=SUBSET)
        own = hyperparameters(state.objects)
        checkpoint.load(state.state)
        report_overridden(own, state.objects, f"checkpoint {checkpoint.path}")
        if any(checkpoint.seeds) and not self.exact:
            self._seeds.shared = checkpoint.seeds
        self._resumed = None
        if is_done:
            how = "was stopped, and stays so" if checkpoint.stopped else "has no steps left"
            log.warning("the loop of %s %s", checkpoint.path.name, how)
            return max(schedule.count, checkpoint.place.steps)
        return checkpoint.place.steps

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
        share = functools.partial(_host_memory, self.comm)
        self._gradients = (Ordered if self.exact else Overlapped)(trainable, share)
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


class _Terms:
    """An entry of the state that has members refused which differ in an option.

    Founders may have different directories, since a new run looks into each of them again. It
    would not look into a joiner's.
    """

    def __init__(self, checkpoint_dir: str | os.PathLike[str] | None) -> None:
        self.layout: dict[str, str] = {}
        self.is_joiner = False
        self._directory = checkpoint_dir and os.path.normpath(checkpoint_dir)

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


def _host_memory(comm: Communicator, length: int, dtype: Any) -> Any:
    has_gpu = comm._worker.dispatcher.device is not None
    return torch.empty(length, dtype=dtype) if has_gpu else comm.empty(length, dtype)


def _check_arguments(model: Any, optimizer: Any, state: Any, comm: Any) -> None:
    check_model(model)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}; "
            "further ones go in state"
        )
    State(state)
    if taken := [name for name in state if name in OWN_NAMES]:
        raise ValueError(f"Elastic uses the name {taken[0]!r} itself; choose another in state")
    if comm is not None and not isinstance(comm, Communicator):
        raise TypeError(f"comm must be what elastic_comm.init returns, not {type(comm).__name__}")
