"""What a framework's integration may use beyond the public API. `elastic_comm.torch` stands on it.

An integration imports this module, the public handles, and the libraries that know of no job
(`state`, `snapshots`, `core`). It goes through these stages:

1. It joins with `init_once`, or takes the script's communicator, and makes an `Integration` of it.
2. It describes its model and optimizer as entries of a state, as `Communicator.steps` takes them.
3. It iterates over `Integration.loop`, or over `sharded_loop` where members hold different shards,
   and wraps each `Step`. It computes inside `with step`, and updates if `step.committed`.
4. It writes checkpoints from the loop's hooks: `saving` between steps, and `save` when the
   worker goes early.
5. It reports whatever keeps the run from counting as finished: `mark_incomplete`,
   `invalidate_state` and `set_checkpoint_error`.

A backend for a framework's own collectives needs only `join`, `subgroup` and `MessageProbe`.
To behave as NCCL does on a GPU, it also takes `made_independent` and `halt_gpu_on_failure`.
This interface is internal, and may change with any release.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from elastic_comm.api.bootstrap import init_once, join
from elastic_comm.api.collectives import Child, Collectives
from elastic_comm.api.communicator import Communicator
from elastic_comm.api.embedded_controller import start_controller
from elastic_comm.api.process import close_at_exit, is_only_open
from elastic_comm.api.stand_in import StandIn
from elastic_comm.backend import group_ids
from elastic_comm.backend.work import CallWork, Work
from elastic_comm.config import Config
from elastic_comm.core.arrays import supported_dtype
from elastic_comm.core.calls import Collective, Signature, code_of
from elastic_comm.core.validate import Place
from elastic_comm.dispatch.backends import intranode
from elastic_comm.dispatch.halting import Halting
from elastic_comm.membership import launcher_note
from elastic_comm.membership.foreign_launchers import started_together
from elastic_comm.membership.lifecycle import Position
from elastic_comm.snapshots.part_writer import ReservedStripes
from elastic_comm.snapshots.snapshot import Snapshot
from elastic_comm.snapshots.stripes import Roles
from elastic_comm.state.entries import State
from elastic_comm.state.seeds import Seeds
from elastic_comm.training.attempt import Attempt
from elastic_comm.training.loop import Loop
from elastic_comm.training.rebinding import Bindings, CallerFrame
from elastic_comm.training.rehearsal import Rehearsal, warming_up
from elastic_comm.training.saving import SaveHooks, SaveStatus
from elastic_comm.training.sharded_loop import ShardedLoop
from elastic_comm.training.step import Step
from elastic_comm.training.transfer.on_host import PACKED_BYTES_MAX
from elastic_comm.training.transfer.protocol import donate, receive

if TYPE_CHECKING:
    from elastic_comm.cuda.device.peak import PeakKernel

__all__ = [
    "PACKED_BYTES_MAX",
    "Attempt",
    "Bindings",
    "CallWork",
    "CallerFrame",
    "Collective",
    "Halting",
    "Integration",
    "Loop",
    "MessageProbe",
    "Place",
    "Position",
    "Rehearsal",
    "ReservedStripes",
    "Roles",
    "SaveHooks",
    "SaveStatus",
    "Seeds",
    "ShardedLoop",
    "Step",
    "Work",
    "close_at_exit",
    "discard_trial",
    "has_committed",
    "have_same_members",
    "idle_ranks",
    "init_once",
    "is_started_alone",
    "join",
    "name_samples",
    "peak_kernel",
    "place_of",
    "ranks_of",
    "start_again",
    "start_controller",
    "subgroup_id",
    "warming_up",
    "was_applied",
]


class Integration:
    """One communicator, as a framework sees it. It has no state, so any number may be made."""

    def __init__(self, comm: Communicator) -> None:
        self._comm, self._worker = comm, comm._worker

    # Settings, the device and this worker's standing.

    @property
    def config(self) -> Config:
        return self._worker.agent.config

    @property
    def device(self) -> int | None:
        """The ordinal of the communicator's GPU, once it has one."""
        return self._worker.dispatcher.device

    @property
    def hosts(self) -> list[str]:
        """The host of each rank."""
        return [member.host for member in self._worker.usable_group().generation.members]

    @property
    def starting_size(self) -> int:
        """Of the run's first generation. A joiner knows it too."""
        return self._worker.lifecycle.view.record.spec.size

    @property
    def is_joining(self) -> bool:
        """Whether this worker has yet to get the job's state."""
        return self._worker.is_joining

    @property
    def is_leaving(self) -> bool:
        """Whether this worker has been asked to leave, as by SIGTERM."""
        return self._worker.voting.leaving

    def promise_unchanged_sends(self) -> None:
        """No array will change until its send has finished, so none needs to be copied."""
        self._worker.dispatcher.sends_may_change = False

    def expect_controller_to_end(self) -> None:
        """The controller is in a member's process, so no goodbye waits for it to come back."""
        self._worker.agent.session.ends_with_a_peer = True

    def halt_gpu_on_failure(self, device: int, advice: str) -> None:
        """Turns `halting` on, unless the process has another communicator, which needs the GPU.

        A kernel that fails then ends the CUDA context. The log gives the cause and `advice`, and
        `comm.close` raises the cause unless a call has.
        """
        if is_only_open(self._comm):
            self._worker.dispatcher.start_halting(device, advice)

    @property
    def halting(self) -> Halting:
        """If `is_on` is true after a call is queued, one that can `run_ahead` needs no wait."""
        return self._worker.dispatcher.halting

    def why_gpu_halted(self) -> BaseException | None:
        """The fault behind CUDA's errors, for the caller to raise in their place."""
        group = self._worker.group
        return group.error() if group and self._worker.dispatcher.has_halted() else None

    # Subgroups.

    def subgroup(self, name: str, ranks: Sequence[int]) -> Child:
        """An ordered child of this generation that, unlike `split`, needs no call from other ranks.

        Its members must pass the same arguments, and no two children in use may have one
        `subgroup_id`.
        """
        group = self._comm._usable_group().child(subgroup_id(name, ranks), ranks, ordered=True)
        return Child(self._worker.dispatcher, group)

    def made_independent(self, child: Child, device: int) -> Child:
        """The same child for collectives on that GPU, which run beside those of all other groups.

        That takes a scratch of its own, until `release`. All its ranks must do the same. It stays
        as it is if it has no peers, or if the kernels of one host do not run its calls.
        """
        group, dispatcher = child._group, self._worker.dispatcher
        if group.size == 1 or dispatcher.router.usual_gpu_rule(group).backend is not intranode:
            return child
        return Child(*dispatcher.branch(group, device))

    def release(self, child: Child) -> None:
        """Waits for an independent child's calls, and frees its memory."""
        self._worker.dispatcher.close_branch(child._dispatcher)

    # Loops.

    def loop(
        self, count: int, state: Mapping[str, Any], start: int = 0, seeds: Seeds | None = None
    ) -> Loop:
        """As `Communicator.steps`, but with hooks. Given `seeds`, the caller seeds generators."""
        return Loop(self._worker, count, state, start, seeds=seeds)

    def sharded_loop(self, state: Mapping[str, Any], start: int, seeds: Seeds) -> ShardedLoop:
        """`state` is only what all members have alike."""
        return ShardedLoop(self._worker, state, start, seeds)

    def stand_in(self, rank: int, size: int) -> Communicator:
        """For an integration's own calls in a rehearsal. It has no peers, and makes results up."""
        return StandIn(self._worker, Place(rank, size))

    def prepare_sums(self, device: int, dtypes: Iterable[Any]) -> None:
        """Loads the kernels that add such arrays up on that GPU, so that no peer waits for it."""
        codes = (code_of(supported_dtype(dtype, "a gradient")) for dtype in dtypes)
        signatures = (Signature(Collective.ALL_REDUCE, code) for code in codes)
        self._worker.dispatcher.prepare_gpu(device, signatures)

    def send_state(
        self, child: Child, state: State | Snapshot, position: Position, holders: int = 1
    ) -> None:
        """For the child's first `holders` ranks, while its other ranks call `receive_state`."""
        parties = range(holders), range(holders, child.size)
        donate(self._worker, child._group, *parties, state, position)

    def receive_state(
        self, child: Child, state: State, position: Position, holders: int = 1
    ) -> None:
        """Fills `state` in place. After an error it may be half filled."""
        parties = range(holders), range(holders, child.size)
        receive(self._worker, child._group, *parties, state, position)

    def note_only_copy(self, is_only: bool) -> None:
        """The controller waits longer for a worker that hangs if no other has its shard."""
        self._worker.agent.activity.holds_only_copy = is_only

    def require_no_open_step(self, call: str) -> None:
        """Raises between the start of a step and its commit. `call` names the caller."""
        self._worker.require_no_open_step(call)

    def forbid_retry(self, message: str) -> None:
        """Has `comm.retry` raise, for as long as some members do not run the script's code."""
        self._worker.why_no_retry = message

    def allow_retry(self) -> None:
        self._worker.why_no_retry = ""

    # Snapshots.

    def snapshot_to_resume(self) -> Snapshot | None:
        """After a restart, the one that this worker will offer in a loop that is not sharded."""
        self._worker.snapshots.claim()
        return None if self._worker.joined_late else self._worker.snapshots.offer()

    def pass_over_loop(self) -> None:
        """For a stage with no steps left, which joiners and snapshots must count all the same."""
        self._worker.snapshots.pass_over_stage()
        self._worker.loops_begun += 1

    def forbid_restart(self, reason: str) -> None:
        """For a state that lacks something. Its snapshots are dropped, and no more are taken."""
        self._worker.snapshots.withdraw()
        self._worker.snapshots.turn_off(reason)
        launcher_note.forbid_restart(reason)

    # Failing and finishing.

    @property
    def loops_begun(self) -> int:
        return self._worker.loops_begun

    @property
    def has_lost_nobody_since_loop(self) -> bool:
        """Whether a run that closed now would count as finished."""
        return self._worker.lifecycle.loop_ended_in == self._worker.generation

    def note_loop_end(self) -> None:
        """The present members have done all that any lost one had to do after the last loop."""
        self._worker.note_loop_end()

    def invalidate_state(self, reason: str) -> None:
        """A check has failed. No spare, checkpoint or restart may go on from this state."""
        self._worker.invalidate_state(reason)

    def mark_incomplete(self, reason: str) -> None:
        """From now on, closing the communicator does not say that the run has finished."""
        self._worker.mark_incomplete(reason)

    def set_checkpoint_error(self, error: Exception | None) -> None:
        """Why the last checkpoint is missing. `comm.close` raises it, unless it is cleared."""
        self._worker.unsaved = error

    def leave_if_asked(self) -> None:
        """If `is_leaving`, it leaves now and raises `Released`."""
        if self.is_leaving:
            raise self._worker.depart()

    def abort(self, detail: str) -> None:
        """Leaves at once, and tells the controller why."""
        self._worker.abort(detail)

    def leave_as_faulty(self, defect: str) -> BaseException:
        """As `abort`, and marks this worker's GPU as failed. Returns the error to raise.

        `defect` is a clause such as "its gradient was not finite, unlike rank 2's".
        """
        return self._worker.leave_as_faulty(defect)


class MessageProbe:
    """Finds the ranks of a group whose next message is arriving, for a receive from any rank."""

    def __init__(self, comm: Collectives) -> None:
        group = self._group = comm._usable_group()
        if not group.generation.is_full_mesh:
            group.services.connect(group.generation, set(group.members) - {group.generation.rank})

    def senders(self) -> list[int]:
        return self._group.executor.senders()

    def raise_if_revoked(self, call: str) -> None:
        if self._group.generation.native.stopped:
            raise self._group.error(call)

    def context(self, call: str) -> str:
        """How an error's message begins: with the job, the generation and the call."""
        return self._group.generation.context(call)


def is_started_alone() -> bool:
    """Whether neither the settings nor a launcher speak of other workers."""
    config = Config.load()
    return config.controller is None and (config.size or 1) == 1 and not started_together()


@functools.cache
def peak_kernel(gpu: int) -> "PeakKernel":
    """The first call for a GPU compiles and loads it."""
    from elastic_comm.cuda.device.peak import PeakKernel

    return PeakKernel(gpu)


def start_again(
    group: Collectives,
    collective: int,
    x: Any,
    out: Any,
    op: str,
    timeout: float,
    stream: int | None,
) -> CallWork | None:
    """Only the fast path of a non-blocking collective. None leaves the call to the usual way.

    Without a `stream`, it takes the current one.
    """
    try:
        return group._fast_start(collective, x, out, op, 0, timeout, stream)
    except (TypeError, ValueError, RuntimeError):
        return None


def subgroup_id(name: str, ranks: Sequence[int]) -> int:
    """It is a hash, so two names may collide."""
    return group_ids.named(name, tuple(ranks))


def ranks_of(child: Child) -> Sequence[int]:
    """The communicator's rank for each of the child's."""
    return child._group.members


def place_of(step: Step) -> Place:
    """This worker's rank in the step, and the size. In a rehearsal they are a guess."""
    return step._group.place


def idle_ranks(step: Step) -> tuple[int, ...]:
    """The joiners that are to have no share in the step, in a loop that `spares_joiners`."""
    return step._idle


def discard_trial(step: Step) -> None:
    """As `step.discard()` on all members at once, but it does not count as a failure."""
    step._discard_with_all()


def has_committed(step: Step) -> bool:
    """Unlike `step.committed`, it never raises, and does not count as the script's reading."""
    return step._committed


def was_applied(step: Step) -> bool:
    """Whether the step has committed, and the script has asked about that."""
    return step._committed and step._read


def have_same_members(step: Step, other: Step) -> bool:
    """Whether both steps are of one generation."""
    return step._group is other._group


def name_samples(attempt: Attempt, describe: Callable[[], str] | None) -> None:
    """`describe` says what is being computed, for the message if that fails."""
    attempt._name_samples = describe
