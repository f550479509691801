"""Data-parallel training of a PyTorch model that goes on through faults and resizes."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any, Self

import torch

from elastic_comm.bootstrap import init
from elastic_comm.communicator import Communicator, Status
from elastic_comm.torch.buffers import Buffers
from elastic_comm.torch.checkpoints import Checkpoint, Checkpoints, Place
from elastic_comm.torch.gradients import Gradients, Ordered, Overlapped
from elastic_comm.torch.loader import Loader, length_of
from elastic_comm.torch.schedule import Schedule, Use
from elastic_comm.torch.state import (
    ModelState,
    OptimizerState,
    ParameterState,
    check_model,
    gpu_of,
    kind_of,
    plain_name,
)
from elastic_comm.torch.step import ENDINGS, Context, ElasticStep
from elastic_comm.training.state import State

_OWN_ENTRIES = ("model", "optimizer", "parameters")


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
        self._users_state = dict(state)
        optimizers = [optimizer, *(v for v in state.values() if _is_optimizer(v))]
        self._parameters = ParameterState(model, optimizers)
        self._entries = self._make_entries()
        self._frozen = {
            f"{plain_name(name)}.requires_grad": str(parameter.requires_grad)
            for name, parameter in model.named_parameters()
        }
        self._checkpoints = None
        if checkpoint_dir is not None:
            self._checkpoints = Checkpoints(
                checkpoint_dir, checkpoint_seconds, checkpoint_steps, keep_checkpoints
            )
        elif checkpoint_steps is not None:
            raise ValueError("checkpoint_steps needs checkpoint_dir")
        self._resumed: Checkpoint | None = None
        self._gradients: Gradients | None = None
        self._loops = 0
        self._earlier: list[dict[str, str]] = []  # Each loop's fingerprint.
        self._stopped_early = False
        self._behind_checkpoint = False
        self._owns_comm = comm is None
        self.comm = init(device=gpu_of(model)) if comm is None else comm

    def _make_entries(self) -> dict[str, Any]:
        names = {id(p): plain_name(name) for name, p in self.model.named_parameters()}
        entries: dict[str, Any] = {
            "model": ModelState(self.model),
            "optimizer": OptimizerState(self.optimizer, names),
            "parameters": self._parameters,
        }
        for name, value in self._users_state.items():
            if isinstance(value, torch.nn.Module):
                value = ModelState(value, f"state[{name!r}]")
            elif _is_optimizer(value):
                value = OptimizerState(value, names, f"state[{name!r}]")
            entries[name] = value
        State(entries).snapshot()  # Raises now what would otherwise wait for the first joiner.
        return entries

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
        )
        if loader_options.get("num_workers"):
            loader_options.setdefault("timeout", self.comm._worker.agent.config.timeout)
        return self._loop(dataset, schedule, loader_options)

    def _loop(
        self, dataset: Any, schedule: Schedule, loader_options: dict[str, Any]
    ) -> Iterator[ElasticStep]:
        schedule, gpu = dataclasses.replace(schedule, loop=self._loops), gpu_of(self.model)
        self._parameters.refresh()
        self._start_scalers(gpu)
        progress = _Progress(self, schedule)
        # The loader first, so that the others do not wait for a joiner's processes to start.
        with contextlib.closing(Loader(dataset, schedule, self.exact, **loader_options)) as loader:
            start = self._resume(schedule, progress.fingerprint)
            self._loops += 1
            same = self._earlier and self._earlier[-1] == progress.fingerprint
            self._earlier.append(self._earlier[-1] if same else progress.fingerprint)
            if self.comm.status is Status.JOINING:
                self._get_ready_to_join()
            buffers = Buffers(self.model)
            context = Context(self.comm, schedule, loader, buffers, self.exact, gpu, progress.end)
            entries = {**self._entries, "": _Layout(self._layout(schedule, gpu))}
            steps: Any = self.comm.steps(schedule.count, entries, start=start)
            try:
                for inner in steps:
                    step = ElasticStep(inner, context, self._cleared_gradients())
                    progress.begin()
                    context.seed(Use.BEFORE, step.index)
                    yield step
                    if step.applied:
                        progress.advance()
                progress.end()
                self._stopped_early = progress.steps < schedule.count
                context.seed(Use.END)
            except ENDINGS:
                progress.end()
                raise
            except GeneratorExit:
                steps.close()
                if self._checkpoints:
                    self.comm._worker.fall_short("it left its loop before the last checkpoint")
                raise
            finally:
                steps.close()

    def _get_ready_to_join(self) -> None:
        """Does now what the others would otherwise wait for."""
        for entry in self._entries.values():
            if isinstance(entry, OptimizerState):
                entry.make_room()
        self._cleared_gradients().make_room()

    def _start_scalers(self, gpu: Any) -> None:
        """A GradScaler sets itself up at its first loss, which an idle rank never has."""
        for value in self._users_state.values():
            if isinstance(value, torch.amp.GradScaler):
                value.scale(torch.zeros((), device=gpu))

    def _described(self) -> list[ModelState | OptimizerState]:
        return [e for e in self._entries.values() if isinstance(e, ModelState | OptimizerState)]

    def _fingerprint(self, schedule: Schedule) -> dict[str, str]:
        """What a checkpoint must have alike."""
        found = schedule.fingerprint()
        for name, value in self._users_state.items():
            found[f"the type of state[{name!r}]"] = kind_of(value)
        for entry in self._described():
            found |= entry.fingerprint()
        return found

    def _layout(self, schedule: Schedule, gpu: Any) -> dict[str, str]:
        """What a joiner must have alike."""
        found = {"exact": str(self.exact), "the device": "cpu" if gpu is None else "cuda"}
        found |= schedule.layout() | self._fingerprint(schedule)
        for entry in self._described():
            found |= entry.layout()
        return found | self._frozen

    def _resume(self, schedule: Schedule, fingerprint: dict[str, str]) -> int:
        """The step to start at. Every founder loads, since any of them may be the one to live."""
        if self._checkpoints and not self._loops and not self.comm.joined_late:
            self._resumed = self._checkpoints.newest()
        checkpoint, was_behind = self._resumed, self._behind_checkpoint
        self._behind_checkpoint = checkpoint is not None and checkpoint.place.loop > schedule.loop
        if checkpoint is None:
            return 0
        if self._behind_checkpoint:
            checkpoint.require(fingerprint, schedule.loop)
            # In case the script ends before that loop, and saves what it takes for the result.
            model = self._entries["model"]
            if not was_behind and model.fingerprint().items() <= checkpoint.fingerprint.items():
                checkpoint.load(State({"model": model}))
            return schedule.count
        checkpoint.require(fingerprint)
        checkpoint.load(State(self._entries))
        self._resumed = None
        return checkpoint.place.steps

    def _cleared_gradients(self) -> Gradients:
        trainable = []
        for parameter in self._parameters.all():
            parameter.grad = None
            if parameter.requires_grad:
                trainable.append(parameter)
        if not trainable:
            raise ValueError("no parameter requires a gradient")
        old = self._gradients
        if old is not None and old.serves(trainable):
            return old
        if old is not None:
            old.remove_hooks()
        self._gradients = (Ordered if self.exact else Overlapped)(trainable, self._host_memory)
        return self._gradients

    def _host_memory(self, length: int, dtype: Any) -> Any:
        has_gpu = self.comm._worker.dispatcher.device is not None
        return torch.empty(length, dtype=dtype) if has_gpu else self.comm.empty(length, dtype)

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
            self._gradients.remove_hooks()
            self._gradients = None
        if self._owns_comm:
            self.comm.__exit__(kind, error, tb)


class _Progress:
    """Follows a loop, and saves checkpoints of it."""

    def __init__(self, elastic: Elastic, schedule: Schedule) -> None:
        self.fingerprint = elastic._fingerprint(schedule)
        self._comm, self._checkpoints = elastic.comm, elastic._checkpoints
        self._state, self._loop = State(elastic._entries), schedule.loop
        self._lifecycle = elastic.comm._worker.lifecycle
        self._earlier, self._follows_a_stop = list(elastic._earlier), elastic._stopped_early
        self._began = False
        self._in_doubt = False  # The last step was lost, and rank 0 may be the reason.

    @property
    def steps(self) -> int:
        return self._lifecycle.position.steps

    def begin(self) -> None:
        # Or a new run would go on with the loop that was stopped.
        first = self._follows_a_stop and not self._began and not self.steps
        if first and self._checkpoints and self._comm.rank == 0:
            self._save(self._checkpoints)
        self._began = self._in_doubt = True

    def advance(self) -> None:
        self._in_doubt = False
        if self._checkpoints and self._checkpoints.is_due(self.steps) and self._comm.rank == 0:
            self._save(self._checkpoints)

    def end(self) -> None:
        """A leaver cannot know that it is the last, but each group that ends has a rank 0."""
        worker, checkpoints = self._comm._worker, self._checkpoints
        if checkpoints is None:
            return
        patience = worker.agent.config.timeout
        has_state = self._began and self.steps > 0 and self._lifecycle.holder
        faulted = worker.group is not None and worker.group.generation.fault() is not None
        responsible = self._comm.rank == 0 or self._in_doubt or faulted
        if checkpoints.wait(patience) and has_state and responsible:
            self._save(checkpoints)
            checkpoints.wait(patience)

    def _save(self, checkpoints: Checkpoints) -> None:
        # Rank 0 may have died in this very save, so the others choose a writer among themselves.
        group = f"{self._comm.run_id} {self._comm.generation} {self._comm.rank == 0}"
        place = Place(self._loop, self.steps)
        checkpoints.save(self._state, place, self.fingerprint, group, self._earlier)


class _Layout:
    """An entry of the state that holds nothing, but has members that differ refused."""

    def __init__(self, layout: dict[str, str]) -> None:
        self._layout = layout

    def state_layout(self) -> dict[str, str]:
        return self._layout

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, _: None) -> None:
        pass


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, torch.optim.Optimizer)


def _check_arguments(model: Any, optimizer: Any, state: Any, comm: Any) -> None:
    check_model(model)
    if not _is_optimizer(optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}; "
            "further ones go in state"
        )
    State(state)
    if taken := [name for name in state if name in ("", *_OWN_ENTRIES)]:
        raise ValueError(f"Elastic uses the name {taken[0]!r} itself; choose another in state")
    if comm is not None and not isinstance(comm, Communicator):
        raise TypeError(f"comm must be what elastic_comm.init returns, not {type(comm).__name__}")
