"""Hands each call to the backend that routing names, and speaks to all backends as to one.

A communicator and its children share one dispatcher, so that a vote covers the work of them all.
A child may have a branch of it instead, whose GPU backends share neither memory nor an order.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from elastic_comm.backend.base import Backend, FastCall, FastStart, Request, decline
from elastic_comm.backend.group import Group
from elastic_comm.backend.work import CallWork
from elastic_comm.config.tuning import Table
from elastic_comm.core import arrays
from elastic_comm.core.arrays import View
from elastic_comm.core.calls import P2P, Collective, Signature
from elastic_comm.core.validate import Call
from elastic_comm.dispatch import negative_views
from elastic_comm.dispatch.backends import Backends, BackendServices, host, intranode
from elastic_comm.dispatch.halting import Halting
from elastic_comm.dispatch.named_services import NamedServices
from elastic_comm.dispatch.routing import (
    FALLBACK,
    HOST_ARRAYS,
    Router,
    Rule,
    engine_takes_host_arrays,
)
from elastic_comm.errors import CommError, MismatchError

Held = tuple[CallWork, Call, float | None, bool]  # With its timeout, and whether it blocks.


class Dispatcher:
    def __init__(self, services: BackendServices, device: int | None) -> None:
        self.backends, self.device = Backends(services), device
        self._in_flight, self._config = self.backends.in_flight, services.config
        self.router = Router(self._config.transports, self.backends.suits_nccl)
        self._whole: Group | None = None  # Of the generation that the user's threads are in.
        # Whether later work in the stream may overwrite what a send that does not block reads.
        self.sends_may_change = True
        # Set while a thread of the library queues calls on the GPU that must come first.
        self.wait_for_gpu: Callable[[], None] | None = None
        self._host = self.backends.get(host)
        self.halting = Halting()
        self._branches: dict[Dispatcher, Group] = {}  # Each has a whole group of its own.
        if device is not None:
            self.backends.use_gpu(device)

    @property
    def has_gpu(self) -> bool:
        return self.backends.has_gpu

    def _route(self, group: Group, call: Call, declined: Sequence[Rule] = ()) -> Rule:
        view = call.input or call.output
        device = None if view is None else view.device
        if device is None and engine_takes_host_arrays():
            return HOST_ARRAYS  # As the router would say, a microsecond later.
        if device is not None:
            self._take_turn()
        if group.generation.native.stopped or group.whole is not self._whole:
            return FALLBACK  # The engine fails the call.
        gpu = None if device is None else self.backends.use_gpu(device)
        rule = self.router.rule_for(group, call, declined)
        if gpu is not None and rule.why_through_host:
            gpu.warn_through_host(rule.why_through_host)
        return rule

    def _take_turn(self) -> None:
        if wait := self.wait_for_gpu:
            wait()

    def fast_path(self, group: Group) -> tuple[FastCall, FastStart]:
        """That of the backend which takes the group's collectives, on the GPU if there is one."""
        if not engine_takes_host_arrays():
            return decline, decline
        if not self.backends.has_gpu or group.whole is not self._whole or self.wait_for_gpu:
            return group.executor.fast_call, decline
        router = self.router
        make = router.usual_gpu_rule(group).backend
        backend = self.backends.find(make) or self._host
        return backend.fast_path(group, lambda s: router.gpu_rule_for(group, s).backend is make)

    def use_tuning(self, whole: Group, tables: Sequence[Table]) -> None:
        """Replaces the setting for this group. All its ranks must do so between the same calls."""
        self.drain(whole)
        whole.use_tuning(tables)
        for backend in self.backends.newest_first:
            backend.forget_plans()

    def run(self, group: Group, call: Call, timeout: float | None) -> Any:
        """A blocking call. On the GPU, it returns once it is queued."""
        rule = self._route(group, call)
        if self.backends.get(rule.backend).run(group, call, timeout or self._config.timeout):
            return call.result
        work = CallWork(group, call.signature, call.result)
        return self.start(work, call, timeout, rule=rule).finish(work)

    def run_batch(self, batch: Sequence[Held]) -> None:
        """Starts all calls, and then finishes those that block."""
        sends = (call for _, call, _, _ in batch if _is_sent_from_gpu(call))
        order = batch
        if any(_is_overwritten(call, batch) for call in sends):
            # Such a send takes its copy first.
            order = sorted(batch, key=lambda held: held[1].signature.collective == Collective.RECV)
        takers: dict[CallWork, Backend] = {}
        for backend, neighbours in itertools.groupby(order, self._batched_by):
            with backend.batching() if backend else contextlib.nullcontext():
                for work, call, timeout, blocking in neighbours:
                    takers[work] = self.start(work, call, timeout, blocking, batch)
        for work, _, _, blocking in batch:
            if blocking:
                takers[work].finish(work)

    def _batched_by(self, held: Held) -> Backend | None:
        group, call = held[0].group, held[1]
        may_wait = group.is_ordered and not negative_views.are_in(call)
        return self.backends.get(self._route(group, call).backend) if may_wait else None

    def start(
        self,
        work: CallWork,
        call: Call,
        timeout: float | None,
        blocking: bool = True,
        batch: Sequence[Held] = (),
        rule: Rule | None = None,
    ) -> Backend:
        """Returns the backend that took the call. `rule` saves routing it again."""
        copies = None
        if negative_views.are_in(call):
            copies = negative_views.Copies(call, work.group.rank)
            call, work.put_back = copies.call, copies.put_back_and_wait
        may_change = _is_sent_from_gpu(call) and (
            _is_overwritten(call, batch) if blocking else self.sends_may_change
        )
        request = Request(call, timeout or self._config.timeout, blocking, bool(batch), may_change)
        backend = self._submit(work, request, rule or self._route(work.group, call))
        if not backend.is_stream_ordered:
            work.is_off_stream = True
            self._in_flight.add(work)
        elif copies is not None:
            work.put_back = None  # The call is on the stream, so the copy can follow it there.
            copies.put_back()
        return backend

    def _submit(self, work: CallWork, request: Request, rule: Rule) -> Backend:
        declined: list[Rule] = []
        while True:
            backend = self.backends.get(rule.backend)
            if not backend.is_stream_ordered:
                self._in_flight.make_room()
            work.operation = backend.submit(work, request)
            if work.operation is not None:
                return backend
            declined.append(rule)
            rule = self._route(work.group, request.call, declined)

    def prepare_gpu(self, device: int, signatures: Iterable[Signature]) -> None:
        """Loads the kernels of such calls now, so that no peer waits for the compiler in one."""
        from elastic_comm.cuda.device.variants import variant_for

        self.backends.use_gpu(device)
        for signature in signatures if "cuda" in self._config.transports else ():
            self.backends.get(intranode).load(variant_for(signature))

    def start_halting(self, device: int, advice: str) -> None:
        """From now on a kernel that fails ends the CUDA context, also in later branches."""
        self.halting.start(self.backends.use_gpu(device).device, advice)
        self.halting.add(self.backends.get(intranode))

    def stop_halting(self) -> None:
        """Waits for the calls that nobody else will wait for."""
        if self.halting.is_on and self._whole is not None:
            self.halting.is_on = False
            with _deferring_errors(self._whole):
                self.drain(self._whole)
            if not self._is_busy():
                self.halting.end()

    def branch(self, child: Group, device: int) -> tuple["Dispatcher", Group]:
        """Returns a dispatcher for that child alone, and the child as it must be passed to it.

        All the child's ranks must use one. It serves only the present generation.
        """
        services = NamedServices(self.backends.services, f"{child.id}/")
        branch, whole = Dispatcher(services, device), Group(services, child.generation)
        branch.enter(whole)
        if self.halting.is_on:
            self.halting.add(branch.backends.get(intranode))
        self._branches[branch] = whole
        return branch, whole.child(child.id, child.members, ordered=True)

    def close_branch(self, branch: "Dispatcher") -> None:
        """Waits for the GPU's calls. If one fails, the branch stays until this dispatcher ends."""
        if (whole := self._branches.get(branch)) is None or whole.is_stopped():
            return
        assert self._whole is not None
        with _deferring_errors(whole):
            # Freeing would wait for the other groups' calls too, and notice no failure of theirs.
            self._drain_backends(self._whole)
            self.halting.remove(branch.backends.get(intranode))
            del self._branches[branch]
            branch.close()

    def _is_busy(self) -> bool:
        dispatchers = (self, *self._branches.copy())
        return any(b.is_busy() for each in dispatchers for b in each.backends.newest_first)

    def has_halted(self) -> bool:
        """If so, CUDA fails every call, and the generation's error says why."""
        if halted := self.halting.has_halted:
            self.poll()
        return halted

    @contextlib.contextmanager
    def _until_halted(self) -> Iterator[None]:
        """Ends the waits in the block quietly if a failed call halts the GPU."""
        try:
            yield
        except RuntimeError:
            if not self.has_halted():
                raise

    def copy_from_host(self, view: View, array: Any) -> None:
        self._host.copy_from_host(view, array)

    def adopt(self, child: Group) -> None:
        """Collective, for the ranks of a child that `split` has just made."""
        if child.whole is self._whole:
            for backend in self.backends.newest_first:
                backend.adopt(child)

    def enter(self, whole: Group) -> None:
        """For when the user's threads move to a new generation."""
        self._whole = whole
        for backend in self.backends.newest_first:
            backend.enter(whole)

    def let_go(self) -> None:
        with self._until_halted():
            self._in_flight.let_go()
            for branch in self._branches.copy():
                branch.let_go()

    def drain(self, whole: Group) -> None:
        """Waits for all work, on every stream too, and raises unless all of it succeeded."""
        self._take_turn()
        try:
            if not self.has_halted():
                self._in_flight.settle()
                self._drain_backends(whole)
        except RuntimeError:
            if not self.has_halted():
                raise
        if whole.generation.native.stopped:
            raise whole.error()

    def _drain_backends(self, whole: Group) -> None:
        for backend in self.backends.newest_first:
            backend.drain(whole)
        for branch, its_whole in self._branches.copy().items():
            branch.drain(its_whole)

    def leave(self) -> None:
        """Before an orderly close, while the links still work."""
        for backend in self.backends.newest_first:
            backend.leave()

    def poll(self) -> None:
        """Any thread; never blocks."""
        self._in_flight.wake_awaiters()
        for backend in self.backends.newest_first:
            backend.poll()
        for branch in self._branches.copy():
            branch.poll()
        self.halting.explain(self._whole, self._is_busy)

    def stop(self, generation: int) -> None:
        """Any thread. The engine stops by itself, but kernels have to be told."""
        self.halting.explain(self._whole, self._is_busy)
        for backend in self.backends.newest_first:
            backend.revoke(generation)
        for branch in self._branches.copy():
            branch.stop(generation)

    def close(self) -> None:
        self._take_turn()
        self.halting.is_on = False
        if not self.has_halted():
            with self._until_halted():
                self._in_flight.settle()
        if self._whole is not None:
            self.stop(self._whole.generation.number)  # One's work may be queued behind another's.
        if self.has_gpu:
            from elastic_comm.cuda.device.context import GRACE_SECONDS, never_freed

            # Freeing waits in the driver for the whole GPU, whose work never ends after a trap.
            if not self.halting.comes_to_rest(self._is_busy, GRACE_SECONDS):
                never_freed.add(self)
                return
        for branch in self._branches.copy():
            branch.close()
        for backend in self.backends.newest_first:
            backend.close()


@contextlib.contextmanager
def _deferring_errors(whole: Group) -> Iterator[None]:
    """Leaves a failure in the block for a later call to raise, or else for `close`."""
    has_raised = whole.generation.has_raised
    try:
        yield
    except (CommError, MismatchError, RuntimeError):
        whole.generation.has_raised = has_raised


def _is_sent_from_gpu(call: Call) -> bool:
    return (
        call.signature.collective in P2P
        and call.input is not None
        and call.input.device is not None
    )


def _is_overwritten(call: Call, batch: Sequence[Held]) -> bool:
    outputs = (other.output for _, other, _, _ in batch)
    return any(call.input and out and arrays.overlap(call.input, out) for out in outputs)
