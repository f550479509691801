"""Where PyTorch's ranks and process groups lie in a communicator."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from elastic_comm.api.collectives import Child, Collectives
from elastic_comm.api.communicator import Communicator
from elastic_comm.api.integration import Integration, ranks_of, subgroup_id

TAGS_KEPT_MAX = 256
_ADVICE = "To catch the error and keep the GPU, pass pg_options={'blocking_wait': True}."


class World:
    """The default process group and its subgroups, on all ranks of `comm` in their order."""

    def __init__(self, comm: Communicator, *, blocking_wait: bool) -> None:
        self.comm, self._integration = comm, Integration(comm)
        # Unless it is on, a wait for a call on the GPU lasts until its success is known.
        self.halting, self.blocking_wait = self._integration.halting, blocking_wait
        self.gpu: int | None = None  # Its ordinal, from `use_gpu` on.
        # Is shown each collective's ranks, name and input, on the stream of the call.
        self.watcher: Callable[[tuple[int, ...] | None, str, Any], None] | None = None
        self._children: dict[tuple[str, tuple[int, ...]], Child] = {}
        self._on_gpu: dict[str, Child] = {}
        self._names: dict[int, str] = {}
        self._tagged = functools.lru_cache(TAGS_KEPT_MAX)(self._integration.subgroup)
        self._lock = threading.RLock()

    def use_gpu(self, ordinal: int) -> None:
        with self._lock:
            if self.gpu not in (None, ordinal):
                raise ValueError(
                    f"the tensor is on GPU {ordinal}, but this process's groups use GPU {self.gpu}"
                )
            if not self.blocking_wait:
                self._integration.halt_gpu_on_failure(ordinal, _ADVICE)
            self.gpu = ordinal

    def why_gpu_halted(self) -> BaseException | None:
        return self._integration.why_gpu_halted()

    def group(self, name: str, ranks: tuple[int, ...] | None, *, on_gpu: bool) -> Collectives:
        """For PyTorch's `ranks`, or with None for all."""
        if ranks is None:
            return self.comm
        if not on_gpu:
            return self.child(name, ranks)
        if name not in self._on_gpu:
            with self._lock:
                assert self.gpu is not None
                if name not in self._on_gpu:
                    child = self.child(name, ranks)
                    self._on_gpu[name] = self._integration.made_independent(child, self.gpu)
        return self._on_gpu[name]

    def for_messages(self, name: str, ranks: tuple[int, ...] | None, tag: int) -> Collectives:
        """Each tag has lanes of its own, so that a message may overtake those of other tags."""
        group = self.group(name, ranks, on_gpu=False)
        if not tag:
            return group
        members = ranks_of(group) if isinstance(group, Child) else range(self.comm.size)
        return self._tagged(f"{name}#{tag}", tuple(members))

    def child(self, name: str, members: Sequence[int]) -> Child:
        """Unlike `split`, it needs no call from the other ranks, which PyTorch never makes."""
        key = name, tuple(members)
        if key not in self._children:
            other = self._names.setdefault(subgroup_id(*key), name)
            if other != name:
                raise RuntimeError(f"groups {other!r} and {name!r} have one id; make another")
            self._children[key] = self._integration.subgroup(*key)
        return self._children[key]

    def forget(self, name: str | None = None) -> None:
        """Drops the children of one name, or all."""
        self._children = {k: v for k, v in self._children.items() if name not in (None, k[0])}
        self._names = {k: v for k, v in self._names.items() if name not in (None, v)}
        self._tagged.cache_clear()
        for each in [each for each in self._on_gpu if name in (None, each)]:
            self._integration.release(self._on_gpu.pop(each))

    def close(self) -> None:
        self.comm.close()
