"""Replicas of several workers, through faults, against one plain process."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from backend_checks import network, shard
from backend_workers import warm_job
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from replica_training import (
    assert_as_undisturbed,
    compare_with_undisturbed,
    lose_one_worker_and_recover,
    samples,
    train_with,
)
from support.workers import meet, tell

import elastic_comm as ec
from elastic_comm.backend.generation import Generation
from elastic_comm.torch import Replicas
from elastic_comm.torch.replicas.assigner import Assigner
from elastic_comm.torch.replicas.plan import NOWHERE, ShardStatus, arrange


@pytest.fixture
def job(warm_controller):
    with warm_job(warm_controller.address) as workers:
        yield workers


def start(job, axes, size=None, **options):
    return job.start(train_with, axes, "cpu", options, init=False, size=size)


def test_two_replicas_of_two_fsdp2_workers_lose_one_worker_and_recover(job):
    lose_one_worker_and_recover(job, {"fsdp": 2}, "cpu")


def test_a_spare_takes_any_position_in_a_tensor_parallel_replica(job):
    workers = [start(job, {"tp": 2}, 5, die_at=3 if rank == 3 else None) for rank in range(5)]
    assert workers[4].hear() == 2
    workers[4].tell("stop")
    assert_as_undisturbed([*workers[:3], workers[4]])


def test_survivors_of_two_replicas_form_one_and_an_idle_worker_is_released(job):
    deaths = {0: 3, 3: 3, 4: 3}
    workers = [start(job, {"fsdp": 2}, 6, steps=5, die_at=deaths.get(r)) for r in range(6)]
    # Which of the two at position 1 goes on depends on the order of the deaths.
    outcomes, released = [workers[2].result()], []
    for worker in (workers[1], workers[5]):
        try:
            outcomes.append(worker.result())
        except ec.Released as reason:
            released.append(str(reason))
    assert compare_with_undisturbed(outcomes) == [list(range(5))] * 2
    assert len(released) == 1 and "in no replica" in released[0]


def test_the_job_ends_loudly_once_nobody_holds_a_shard(job):
    workers = [start(job, {"fsdp": 2}, 4, die_at=3 if rank % 2 else None) for rank in range(4)]
    for worker in workers[::2]:
        with pytest.raises(ec.JobEnded, match="no worker holds position 1"):
            worker.result()


def _compare_before_every_attempt():
    """For a joiner: whether it is new in each attempt, of which it discards the first."""
    Assigner.must_compare = lambda *_: True
    with Replicas(fsdp=1, device="cpu") as replicas:
        model, is_new = shard(network("cpu"), replicas.mesh), []
        optimizer = torch.optim.SGD(model.parameters())
        for step in replicas.steps(model, optimizer, samples(), 4, max_steps=10**5):
            if replicas.joined_late and not step.rehearsal:
                is_new.append(replicas.comm._worker.lifecycle.on_probation)
            with step:
                for x, y in step.batches():
                    step.backward((model(x) - y).square().mean())
                if len(is_new) == 1:
                    step.discard()
                if len(is_new) == 3:
                    step.stop()
            if step.committed:
                optimizer.step()
                if step.index == 0:
                    tell()
        return is_new


def test_a_shard_that_is_equal_before_its_first_step_proves_nothing(job):
    member = job.start(_compare_before_every_attempt, init=False, size=1)
    member.hear()
    assert job.start(_compare_before_every_attempt, init=False).result() == [True, True, False]
    assert member.result() == []


def test_a_joiner_that_differs_is_refused_and_the_job_goes_on(job):
    initial_members = [start(job, {"fsdp": 2}, 3) for _ in range(3)]
    assert initial_members[0].hear() == 1
    with pytest.raises(ec.MismatchError, match="fsdp is 1, not 2; tp is 2, not 1"):
        start(job, {"tp": 2}).result()
    with pytest.raises(ec.MismatchError, match=r"batch_size is 12, not 11.*is ReLU"):
        start(job, {"fsdp": 2}, batch=12, relu=True).result()
    initial_members[0].tell("stop")
    assert_as_undisturbed(initial_members[:2])


def revoke_at_each_call(log, replicas):
    """Fails the first attempt at step n in its n-th collective within the replica."""
    world, comm = dist.group.WORLD.world, replicas.comm
    group, lifecycle, calls, failed = world.group, comm._worker.lifecycle, [], set()

    def meddling_group(*arguments, **options):
        step = lifecycle.position.steps
        calls.append(step)
        if lifecycle.in_steps and step not in failed and calls.count(step) == step + 1:
            failed.add(step)
            log.write_text(str(len(failed)))
            comm.revoke()
        return group(*arguments, **options)

    world.group = meddling_group


def test_a_fault_in_any_collective_of_fsdp2_with_tensor_parallelism_leaves_no_trace(job, tmp_path):
    axes, steps = {"fsdp": 2, "tp": 2}, 24
    meddlers = [functools.partial(revoke_at_each_call, tmp_path / "faults"), None, None, None]
    workers = [start(job, axes, 4, batch=4, steps=steps, meddle=meddle) for meddle in meddlers]
    assert assert_as_undisturbed(workers, batch=4) == [list(range(steps))] * 4
    # Fewer faults than steps, so the last steps had no collective left to fail in.
    assert 10 < int((tmp_path / "faults").read_text()) < steps


def misuse():
    with pytest.raises(ec.ConfigError, match="takes 3 workers, but the job has 2"):
        Replicas(fsdp=3, device="cpu", comm=(comm := ec.init()))
    replicas, model = Replicas(fsdp=2, device="cpu", comm=comm), network("cpu")
    with pytest.raises(RuntimeError, match="remove the call to init_process_group"):
        Replicas(fsdp=2)
    early = torch.optim.SGD(model.parameters())
    with pytest.raises(ValueError, match="call fully_shard"):
        replicas.steps(model, early, samples(), 4)
    shard(model, replicas.mesh)
    with pytest.raises(ValueError, match="make it after fully_shard"):
        replicas.steps(model, early, samples(), 4)
    optimizer = torch.optim.SGD(model.parameters())
    # An error that leaves a step revokes, and a peer would see that in place of its own mistake.
    revoke = Generation.revoke_because
    Generation.revoke_because = lambda *arguments: (meet(2), revoke(*arguments))
    with pytest.raises(RuntimeError, match=r"in place of loss.backward\(\)"):
        for step in replicas.steps(model, optimizer, samples(), 4, start=2):
            with step:
                for x, _ in step.batches():
                    (step.backward if step.index == 2 else torch.Tensor.backward)(model(x).sum())
            if step.committed:
                with pytest.raises(RuntimeError, match="clip or unscale gradients inside"):
                    torch.nn.utils.clip_grad_norm_(model.parameters(), 1).full_tensor()
                optimizer.step()
                dist.barrier()
    return step.index


def test_mistakes_get_an_error_that_says_what_to_do(job):
    assert job.run(2, misuse, init=False) == [3, 3]


_STANDINGS = st.builds(
    lambda host, position, ready, current: ShardStatus(
        host, position, ready and position != NOWHERE, current and ready and position != NOWHERE
    ),
    st.sampled_from("abc"),
    st.integers(NOWHERE, 2),
    st.booleans() | st.just(True),
    st.booleans(),
)


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(_STANDINGS, max_size=16))
def test_any_statuses_give_as_many_whole_and_current_replicas_as_it_can(statuses):
    plan = arrange(statuses, 3, first_step=False)
    held = {member.position for member in statuses if member.current}
    assert set(plan.lost) == {0, 1, 2} - held
    assert all(m.position in (NOWHERE, p) for m, p in zip(statuses, plan.positions, strict=True))
    if plan.lost:
        return
    seated = list(itertools.chain(*plan.replicas))
    assert len(set(seated)) == len(seated)
    assert all([statuses[rank].position for rank in each] == [0, 1, 2] for each in plan.replicas)
    assert {m.position for r, m in enumerate(statuses) if m.ready and r not in seated} != {0, 1, 2}
    refilled = [rank for _, receivers in plan.refills for rank in receivers]
    assert sorted(refilled) == sorted(rank for rank in seated if not statuses[rank].current)
    for donors, receivers in plan.refills:
        assert donors and all(statuses[rank].current for rank in donors)
        assert len({statuses[rank].position for rank in (*donors, *receivers)}) == 1


def test_replicas_and_spares_keep_to_their_hosts():
    places = [("a", 0), ("b", 1), ("b", 0), ("a", 1), ("c", 0), ("d", NOWHERE), ("c", NOWHERE)]
    statuses = [ShardStatus(host, p, p != NOWHERE, p != NOWHERE) for host, p in places]
    plan = arrange(statuses, 2, first_step=False)
    assert plan.replicas == ((0, 3), (2, 1))
    assert plan.positions[5:] == (NOWHERE, 1)
