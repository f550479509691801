"""PyTorch's world as one replica, whose members change while its process groups stay."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from elastic_comm.api.collectives import Child, Collectives
from elastic_comm.api.communicator import Communicator
from elastic_comm.api.integration import Integration
from elastic_comm.errors import CommError, Revoked
from elastic_comm.torch.backend.world import World


class ReplicaWorld(World):
    def __init__(self, comm: Communicator, size: int, members: tuple[int, ...] | None) -> None:
        super().__init__(comm, blocking_wait=True)  # A worker keeps its GPU through a fault.
        self._size = size
        self.members = members  # The communicator's rank for each of PyTorch's.
        self.updating = False  # From a commit until the optimizer has applied it.
        self._is_broken_up = False
        self._alone_at: int | None = None  # Its position, while it computes without peers.

    def move(self, members: tuple[int, ...] | None) -> None:
        self.forget()
        self.members, self._is_broken_up = members, False

    def break_up(self) -> None:
        """Until the next `move`, the script's collectives fail as they do after any fault."""
        self.move(None)
        self._is_broken_up = True

    @contextlib.contextmanager
    def without_peers(self, position: int) -> Iterator[None]:
        """For a pass whose values do not matter. All collectives make their results up."""
        self._alone_at = position
        try:
            yield
        finally:
            self._alone_at = None

    def child(self, name: str, members: Sequence[int]) -> Child:
        if self._alone_at is not None:
            return cast(Child, Integration(self.comm).stand_in(0, 1))
        return super().child(name, members)

    def among(self, name: str, members: Sequence[int], *, on_gpu: bool = False) -> Collectives:
        """On the GPU the communicator serves any group of all, which saves switching groups."""
        if on_gpu and self._alone_at is None and list(members) == list(range(self.comm.size)):
            return self.comm
        return self.child(name, members)

    def group(self, name: str, ranks: tuple[int, ...] | None, *, on_gpu: bool) -> Collectives:
        if self._alone_at is not None:
            group = range(self._size) if ranks is None else ranks
            return Integration(self.comm).stand_in(group.index(self._alone_at), len(group))
        if self._is_broken_up:
            raise Revoked(f"job {self.comm.job!r}: this worker's replica has lost a member")
        if self.updating:
            raise RuntimeError(
                "a collective between a step's commit and the end of optimizer.step() could fail "
                "and leave the update half done: clip or unscale gradients inside `with step`, "
                "after the loop over step.batches(), and make other collectives after the update"
            )
        if self.members is None:
            return cast(Collectives, _NoPeers())
        members = self.members if ranks is None else [self.members[rank] for rank in ranks]
        return self.among(name, members, on_gpu=on_gpu)

    @contextlib.contextmanager
    def faults_first(self) -> Iterator[None]:
        """PyTorch wraps some errors in its own. One that is the user's comes again in the redo."""
        try:
            yield
        except Exception as error:
            fault = self.comm.async_error()
            if isinstance(fault, CommError) and not isinstance(error, CommError):
                raise fault.with_traceback(None) from error
            raise

    def close(self) -> None:
        """The communicator outlives PyTorch's groups."""


class _NoPeers:
    """Lets a worker build its model alone. The values do not matter, since it will be refilled."""

    def barrier(self, **_: Any) -> None:
        pass

    def broadcast(self, x: Any, root: int, **_: Any) -> None:
        pass

    def scatter(self, x: Any, out: Any, root: int, **_: Any) -> None:
        out.zero_()

    def __getattr__(self, name: str) -> Callable[..., None]:
        raise RuntimeError(
            f"this worker is not in a replica yet, so it has no peers for {name}: "
            "before steps(), skip such calls where replicas.joined_late is true"
        )
