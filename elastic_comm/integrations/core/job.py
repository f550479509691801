"""A trainer's side of an elastic job: who leads it, and work that survives a fault."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from elastic_comm.api.communicator import Communicator, Status
from elastic_comm.api.integration import Integration, init_once, is_started_alone
from elastic_comm.integrations.core.values import gather
from elastic_comm.integrations.core.weights import keep_weights
from elastic_comm.snapshots.kept_file import has_keeper
from elastic_comm.torch.data.variables import GlobalGenerators
from elastic_comm.torch.elastic.trainer import Elastic

Result = TypeVar("Result")


class Team(NamedTuple):
    """The workers of one attempt, of which `size` compute. Without a group this one is alone."""

    group: Any = None  # A communicator, or a child of one.
    rank: int | None = 0  # None for one that only waits for the result.
    size: int = 1
    in_lockstep: bool = False  # Each must run the model as often as the others.

    def gather(self, value: Any) -> list[Any]:
        """The values of those that compute, by their rank."""
        if self.group is None or self.group.size == 1:
            return [value]
        found = dict(gather((self.rank, value), self.group))
        return [found[rank] for rank in sorted(found.keys() - {None})]

    def gather_dealt(self, items: list[Any]) -> list[Any]:
        """What belongs to micro-batches that were dealt out in turn, in the order of those."""
        turns = itertools.zip_longest(*self.gather(items))
        return [item for turn in turns for item in turn if item is not None]

    def add_up(self, *numbers: float) -> list[float]:
        own = np.array(numbers, np.float64)
        return list((own if self.group is None else self.group.all_reduce(own)).tolist())


def wants_job(comm: Communicator | None) -> bool:
    """False for a script that runs by itself, whose trainer can stay as it is."""
    if comm is not None and not isinstance(comm, Communicator):
        raise TypeError(f"comm must be what elastic_comm.init returns, not {type(comm).__name__}")
    return comm is not None or not is_started_alone()


@functools.cache
def process_communicator(device: Any) -> Communicator:
    """All trainers of a script share it, and it closes when the process exits."""
    return init_once(device)


class Job:
    """For a model that each worker holds whole.

    The leader logs and saves. `on_role` is called whenever that role may have moved, and
    `on_contact` when the leader is known to have done all that came before.
    """

    def __init__(self, comm: Communicator, workers: int | None) -> None:
        self.comm, self._integration = comm, Integration(comm)
        self.workers = workers or self._integration.starting_size  # That the batch is made for.
        self.on_role: Callable[[], None] = lambda: None
        self.on_contact: Callable[[], None] = lambda: None
        self._in_attempt = self.in_call = False
        self.skip_finished = False  # Whether a joiner may pass over a training that is over.
        self.saves_optimizer = False  # Whether the work of `once` needs its state too.

    @property
    def is_sharded(self) -> bool:
        return False

    @property
    def has_state(self) -> bool:
        """False until a joiner has been admitted."""
        return self.comm.status is not Status.JOINING

    @property
    def joined_late(self) -> bool:
        return self.comm.joined_late

    def ranks(self) -> tuple[int, int]:
        """In the job and on this host. The leader has 0, and a joiner never has."""
        if not self.has_state:
            return max(self.comm.size - 1, 1), max(self.comm.local_rank, 1)
        rank, hosts = self.comm.rank, self._integration.hosts
        return rank, hosts[:rank].count(hosts[rank])

    def steps(
        self, model: Any, optimizer: Any, state: Mapping[str, Any], loader: Any, **options: Any
    ) -> Iterator[Any]:
        with Elastic(model, optimizer, state, comm=self.comm) as elastic:
            elastic._steps_begin_together = True
            yield from elastic.steps(loader, **options)
            if not (elastic.up_to_date or self.skip_finished):
                self._integration.abort("it came after a training that it would have needed")
                raise RuntimeError(
                    f"job {self.comm.job!r} has finished this training and is in a later one, so "
                    "this worker would go on with an untrained model; the others train without "
                    "it. Give each stage a job of its own, or pass skip_finished=True if nothing "
                    "later depends on this model but the next trainer's own weights"
                )

    @contextlib.contextmanager
    def training(self, model: Callable[[], Any], folder: str) -> Iterator[None]:
        """Around a whole `train` or `fit`, inside `call`."""
        loops = self._integration.loops_begun
        yield
        if self._integration.loops_begun == loops:
            self._integration.pass_over_loop()
        elif any(self.gather(keeps := has_keeper() and self._integration.config.snapshots)):
            target = Path(folder, f"trained-{self.comm.run_id}.safetensors")
            self.once(lambda: keep_weights(model(), target), lambda: keeps and not self.ranks()[1])

    def team_of(self, step: Any) -> Team:
        """A joiner rehearses alone."""
        return Team(self.comm, self.comm.rank, self.comm.size) if self.has_state else Team()

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """What a trainer's hooks do in here is this worker's own business."""
        self._in_attempt = True
        try:
            self.on_role()
            yield
        finally:
            self._in_attempt = False

    def withdraw(self) -> None:
        """For a worker on its way out, whose last hooks must wait for nobody."""
        self._in_attempt = True

    def retry(self, work: Callable[[Team], Result]) -> Result:
        """As `comm.retry`. A joiner does the work alone, and so does a hook inside an attempt."""
        if self._in_attempt or not self.has_state:
            return work(Team())

        def attempt(team: Team) -> Result:
            with self.attempt():
                return work(team)

        # A trainer's shuffle follows from the script's seed, which a retry would replace.
        with GlobalGenerators():
            result = self._retry(attempt)
        self.on_contact()
        return result

    def _retry(self, work: Callable[[Team], Result]) -> Result:
        comm = self.comm
        results = comm.retry(lambda _: [work(Team(comm, comm.rank, comm.size))])
        assert results is not None
        return results[0]

    def gather(self, value: Any) -> list[Any]:
        return self.retry(lambda team: team.gather(value))

    def once(self, work: Callable[[], Result], wanted: Callable[[], bool]) -> Result | None:
        """Runs `work` where it is `wanted`, as on the leader, or after a fault on its successor.

        Everybody gets the first result, once the work is complete.
        """
        done: list[Result] = []

        def attempt(team: Team) -> Result | None:
            with self._whole(team):
                if wanted() and not done:
                    done.append(work())
            return next((each[0] for each in team.gather(done) if each), None)

        return self.retry(attempt)

    def _whole(self, team: Team) -> contextlib.AbstractContextManager[None]:
        """In here the leader's model and optimizer have their whole state."""
        return contextlib.nullcontext()

    def save(self, work: Callable[[], None], wanted: Callable[[], bool]) -> None:
        """As `once`, for a call that the script may make on all workers or on rank 0 alone."""
        with self.call(optional=True) as is_together:
            if is_together:
                self.once(work, wanted)
            elif wanted():
                work()

    @contextlib.contextmanager
    def call(self, *, optional: bool = False) -> Iterator[bool]:
        """Around a trainer's method that the script calls. Gives whether all workers are in it.

        They wait for each other, unless it is `optional`, as a save that only rank 0 may ask for.
        """
        if self.in_call or self._in_attempt:
            yield not optional
            return
        while (calls := set(self.gather(optional))) != {optional} and not optional:
            pass
        if len(calls) > 1:
            yield False
            return
        integration, self.in_call = self._integration, True
        is_whole, loops = integration.has_lost_nobody_since_loop, integration.loops_begun
        try:
            yield True
            self.retry(lambda _: None)
            # Whatever a worker that was lost in here had left undone, the others have done.
            if self.has_state and (is_whole or integration.loops_begun > loops):
                integration.note_loop_end()
        finally:
            self.in_call = False
