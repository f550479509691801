"""Follows one loop of `Elastic` between its steps, and saves checkpoints of it."""

import logging
from collections.abc import Callable

from elastic_comm.communicator import Communicator
from elastic_comm.torch.checkpoint_file import Description, Place
from elastic_comm.torch.checkpoints import Checkpoints
from elastic_comm.torch.finite import Finite
from elastic_comm.training.state import State
from elastic_comm.training.steps import Loop

log = logging.getLogger("elastic_comm")


class Progress:
    """A checkpoint is saved only once the members' states have proved equal, and finite.

    After a fault that ends the loop there is nobody to compare with, and a survivor's state counts.
    """

    def __init__(
        self,
        comm: Communicator,
        loop: Loop,
        state: State,
        finite: Finite,
        checkpoints: Checkpoints | None,
        describe: Callable[[Place, bool], Description],
        number: int,
    ) -> None:
        self._comm, self._worker, self._loop, self._number = comm, comm._worker, loop, number
        self._state, self._finite = state, finite
        self._checkpoints, self._describe = checkpoints, describe
        self._began = False
        self._step_is_open = False  # If the loop ends so, rank 0 may be the reason.

    @property
    def _steps(self) -> int:
        return self._worker.lifecycle.position.steps

    def begin(self) -> None:
        self._began = self._step_is_open = True

    def advance(self) -> None:
        self._step_is_open = False

    def wants_comparison(self) -> bool:
        if self._checkpoints is None or self._comm.rank != 0:
            return False
        is_due = self._checkpoints.is_due(self._steps + 1)
        # Alone it costs nothing, and the last save may yet end in time.
        is_free = self._comm.size == 1 or not self._checkpoints.is_writing()
        return (is_due and is_free) or self._worker.protocol.leaving

    def on_equal(self) -> None:
        checkpoints = self._checkpoints
        if checkpoints is None or (self._comm.size == 1 and checkpoints.is_writing()):
            return
        self._finite.require(self._steps)
        if (
            self._comm.rank == 0
            and checkpoints.is_due(self._steps)
            and not checkpoints.is_writing()
        ):
            self._save(checkpoints)

    def end(self) -> None:
        """A leaver cannot know that it is the last, but each group that ends has a rank 0."""
        worker, checkpoints = self._worker, self._checkpoints
        if not (self._began and self._steps > 0 and worker.lifecycle.holder):
            return
        self._finite.require(self._steps)
        if checkpoints is None:
            return
        patience = worker.agent.config.timeout
        faulted = worker.group is not None and worker.group.generation.fault() is not None
        if not (self._comm.rank == 0 or self._step_is_open or faulted):
            checkpoints.wait(patience)
            worker.unsaved = None
        elif self._loop.in_doubt:
            worker.unsaved = RuntimeError("no checkpoint was saved, since members' states differed")
        else:
            if checkpoints.wait(patience):
                self._save(checkpoints)
            worker.unsaved = checkpoints.problem_after(patience)
        if worker.unsaved is not None:
            log.error("%s", worker.unsaved)

    def _save(self, checkpoints: Checkpoints) -> None:
        # Rank 0 may have died in this very save, so the others choose a writer among themselves.
        group = f"{self._comm.generation} {self._comm.rank == 0}"
        description = self._describe(Place(self._number, self._steps), self._loop.stopped)
        checkpoints.save(self._state, description, group)
