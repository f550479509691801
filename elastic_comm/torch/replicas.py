"""Models larger than one GPU: FSDP2 and tensor parallelism within replicas, elastic across them."""

import contextlib
from collections.abc import Iterator, Mapping
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import _random

from elastic_comm.bootstrap import init_once
from elastic_comm.communicator import Communicator
from elastic_comm.seeds import Use
from elastic_comm.torch import BACKEND
from elastic_comm.torch.hyperparameters import hyperparameters, report_overridden
from elastic_comm.torch.loader import Loader, length_of
from elastic_comm.torch.replicas_roster import Roster
from elastic_comm.torch.replicas_shards import Shards
from elastic_comm.torch.replicas_step import Context, ReplicaStep
from elastic_comm.torch.schedule import Schedule, whole_number
from elastic_comm.training.rebinding import Bindings, Caller


class Replicas:
    """Joins a job whose workers form replicas of `fsdp` times `tp`. A spare waits in here.

    PyTorch's default process group becomes this worker's replica. Shard the model over `mesh`,
    whose axes are those of `"fsdp"` and `"tp"` that are longer than 1.
    """

    def __init__(
        self, fsdp: int = 1, tp: int = 1, *, device: Any = None, comm: Communicator | None = None
    ) -> None:
        self._fsdp, self._tp = whole_number("fsdp", fsdp, 1), whole_number("tp", tp, 1)
        if dist.is_initialized():
            raise RuntimeError(
                "Replicas makes PyTorch's default process group itself: "
                "remove the call to init_process_group"
            )
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._owns_comm, self._began = comm is None, False
        self.comm = init_once(device) if comm is None else comm
        self.size = self._fsdp * self._tp
        self.index: int | None = None  # Of this worker's replica, in its latest step.
        self.count = 0  # Of the replicas in that step.
        with contextlib.ExitStack() as undo:
            undo.push(self._leave_comm)
            self.device = self._use(device)
            layout = {"fsdp": str(fsdp), "tp": str(tp), "the device": device.type}
            self._roster = Roster(self.comm, self.size, layout)
            self._roster.await_position()
            self.mesh = self._make_mesh()
            undo.pop_all()

    @property
    def position(self) -> int:
        """This worker's rank within any replica that it is in, as `dist.get_rank()` gives it."""
        return self._roster.position

    @property
    def joined_late(self) -> bool:
        """Whether it builds its model alone, and takes the values from another replica."""
        return not self._roster.is_founder

    def _use(self, device: Any) -> Any:
        if device.type == "cuda":
            index = device.index if device.index is not None else self.comm._dispatcher.device
            if index is None:
                index = self.comm.local_rank % torch.cuda.device_count()
            device = torch.device("cuda", index)
            torch.cuda.init()  # Or the mesh would choose a GPU by itself.
            torch.cuda.set_device(device)
        return device

    def _make_mesh(self) -> Any:
        dist.init_process_group(
            BACKEND,
            store=dist.HashStore(),
            rank=self.position,
            world_size=self.size,
            timeout=timedelta(seconds=self.comm._worker.agent.config.timeout),
            pg_options=self._roster.world,
        )
        axes = {name: n for name, n in (("fsdp", self._fsdp), ("tp", self._tp)) if n > 1}
        axes = axes or {"fsdp": 1}
        mesh = init_device_mesh(self.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
        if self.device.type == "cuda":
            # Made on demand, it would broadcast: in a joiner, but no longer in the joiner's peers.
            _random._rng_tracker = _random.OffsetBasedRNGTracker(mesh, run_state_sync=False)
        return mesh

    def steps(
        self,
        model: Any,
        optimizer: Any,
        dataset: Any,
        batch_size: int,
        micro_batch_size: int | None = None,
        epochs: int | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        start: int = 0,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        max_steps: int | None = None,
        **loader_options: Any,
    ) -> Iterator[ReplicaStep]:
        """Yields the steps that this worker takes part in, as `Elastic.steps` does. Call it once.

        `state` has what else a refill must carry, such as a scheduler. `start` is the step that
        the founders have loaded from a checkpoint.
        """
        if self._began:
            raise RuntimeError("steps() can be called once; give it epochs= for more than one")
        if not isinstance(model, torch.nn.Module) or not isinstance(
            optimizer, torch.optim.Optimizer
        ):
            raise TypeError("steps() takes the model, its optimizer, and then the data set")
        options = shuffle, seed, drop_last
        self._roster.seeds.read_torch()
        schedule = Schedule(
            length_of(dataset),
            batch_size,
            micro_batch_size,
            epochs,
            *options,
            max_steps=max_steps,
            seeds=self._roster.seeds,
        )
        if whole_number("start", start, 0) >= schedule.count:
            raise ValueError(f"start={start} leaves none of the {schedule.count} steps to do")
        shards = Shards(model, optimizer, state or {}, self.mesh)
        if loader_options.get("num_workers"):
            loader_options.setdefault("timeout", self.comm._worker.agent.config.timeout)
        loader = Loader(dataset, schedule, **loader_options)
        self._began = True
        place = self.device, self.position, self._fsdp, self._tp
        context = Context(self._roster.world, shards, schedule, loader, *place)
        held = {"model": model, "optimizer": optimizer, **(state or {})}
        bindings = Bindings(held, state).watch(Caller.of_this_function())
        return self._loop(context, optimizer, start, bindings)

    def _loop(
        self, context: Context, optimizer: Any, start: int, bindings: Bindings
    ) -> Iterator[ReplicaStep]:
        roster, world, schedule = self._roster, context.world, context.schedule

        def end_update(*_: object) -> None:
            world.updating = False

        with contextlib.ExitStack() as stack:
            stack.push(self._note_failure)
            for undo in (end_update, context.loader.close, roster.close):
                stack.callback(undo)
            stack.callback(optimizer.register_step_post_hook(end_update).remove)
            layout = {"the number of steps": str(schedule.count), **schedule.layout()}
            shards, steps = context.shards, None
            own = hyperparameters(shards.objects)
            roster.enlist(shards, layout | context.loader.layout | shards.layout(), start)
            for step, seat in roster.seated_steps():
                if steps is None:
                    report_overridden(own, shards.objects, "the job")
                self.index, self.count, steps = seat.replica, len(seat.replicas), step.index + 1
                self.comm._worker.agent.activity.holds_only_copy = self.count == 1
                schedule.seed_generators(self.device, Use.BEFORE, step.index)
                yield ReplicaStep(step, seat, context)
                end_update()
                if step._committed:
                    shards.check_update()
                    if bindings.is_due():
                        bindings.check()
            bindings.check()
            shards.finite.require(schedule.count if steps is None else steps)

    def _note_failure(self, _: object, error: BaseException | None, __: object) -> None:
        """Also after the last step, and also if the script catches it."""
        if isinstance(error, Exception):
            self.comm._worker.fall_short(f"its loop raised {type(error).__name__}")

    def close(self) -> None:
        """Destroys the process groups, and closes the communicator unless it was passed in."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        if getattr(dist.group.WORLD, "world", None) is self._roster.world:
            dist.destroy_process_group()
        self._leave_comm(kind, error, tb)
        self._roster.close()

    def _leave_comm(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        if self._owns_comm:
            self.comm.__exit__(kind, error, tb)
