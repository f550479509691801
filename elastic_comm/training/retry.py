"""`comm.retry`: work outside a step that ends on all members or on none."""

from collections.abc import Callable
from typing import TypeVar

from elastic_comm.backend.group import Group
from elastic_comm.core.calls import Purpose
from elastic_comm.errors import CommError, Evicted
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.runtime.voting import Flag
from elastic_comm.runtime.worker import Worker
from elastic_comm.state.seeds import Use, draw_seeds, key_for, seed_generators, torch_gpu
from elastic_comm.training.attempt import Attempt, Discards, refuse_to_fail_in_turn

Result = TypeVar("Result")


def retry(worker: Worker, work: Callable[[Attempt], Result]) -> Result:
    if worker.why_no_retry:
        raise RuntimeError(worker.why_no_retry)
    worker.require_no_open_step("retry()")
    if worker.in_retry:
        raise RuntimeError("retry() cannot be called inside another retry()")
    lifecycle, voting = worker.lifecycle, worker.voting
    # So that no later number depends on how many the attempts have drawn.
    seeds, worker.in_retry, passed = draw_seeds(), True, False
    try:
        worker.note_caught_errors()
        result = _attempts(worker, work, seeds)
        passed = True
        return result
    finally:
        worker.in_retry = False
        seed_generators(seeds, key_for(0, 0, Use.END, 0), torch_gpu())
        if not lifecycle.in_steps:
            voting.stop_recovering(withdraw=passed)


def _attempts(
    worker: Worker, work: Callable[[Attempt], Result], seeds: tuple[int, int, int]
) -> Result:
    lifecycle, voting = worker.lifecycle, worker.voting
    discards, entered = Discards(worker), False
    # The group with which the script has run since its last loop.
    first = None if lifecycle.in_steps else lifecycle.loop_ended_in
    while True:
        group = _sound_group(worker)
        attempt, error = Attempt(group), None
        try:
            if group.generation.number == first:
                group.exchange(Purpose.AGREE, b"")
                entered = True
            worker.announce()
            seed_generators(seeds, key_for(0, 0, Use.BEFORE, 0, group.rank), torch_gpu())
            result = work(attempt)
            worker.dispatcher.drain(group)
        except BaseException as problem:
            attempt._fail(worker, _name(worker), problem)
            if isinstance(problem, Evicted) or not isinstance(problem, CommError):
                raise
            error = problem
        else:
            flags = voting.commit(group, Flag.ENTERED * entered, lifecycle.position)
            if flags is not None:
                # A member that was lost in here had done all that the script has before this call.
                if flags & Flag.ENTERED:
                    worker.note_loop_end()
                return result
        discards.add(group, _name(worker), error or group.error(may_block=False))


def _name(worker: Worker) -> str:
    return f"retry() after {worker.lifecycle.position.steps} steps"


def _sound_group(worker: Worker) -> Group:
    group = worker.usable_group()
    while worker.must_shrink(group.generation):
        worker.advance(pb.Report.SHRINK)
        group = worker.usable_group()
        refuse_to_fail_in_turn(worker)
    worker.voting.recover_by_itself(group.generation)
    return group
