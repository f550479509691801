"""`Elastic` through kills, leaves and joins. The reference is plain PyTorch on the same batches."""

import itertools
import os
import random
import signal
import time
from collections import defaultdict

import elastic_cases as cases
import psutil
import pytest
import torch
from elastic_models import (
    SAMPLES,
    adam_with_schedule,
    assert_same,
    example,
    loss_of,
    mlp,
    numbered,
    outcome,
    prepare_worker,
    replay,
)
from support.commands import is_running
from support.services import ControllerProcess
from support.workers import (
    WAIT_SECONDS,
    die,
    freeze,
    hear,
    heard,
    once_blocked,
    results,
    tell,
    until,
)
from torch.optim.optimizer import register_optimizer_step_post_hook

import elastic_comm as ec
from elastic_comm.backend.group import Group
from elastic_comm.runtime import voting
from elastic_comm.torch import Elastic
from elastic_comm.torch.checkpoint import writer
from elastic_comm.torch.data.schedule import BatchSchedule
from elastic_comm.torch.elastic import buckets
from elastic_comm.torch.model.buffers import Buffers
from elastic_comm.training.transfer.pieces import Checksums

BATCH = 10
ROUNDING = 1e-9


def train(comm, events=None, epochs=1, directory=None, **options):
    """`events` maps (moment, step) to a function. It returns what each committed step was like."""
    prepare_worker()
    buckets.BUCKET_BYTES = 512
    events = dict(events or {})

    def happen(*key):
        events.pop(key, lambda _: None)(comm)

    happen("start", 0)
    model = mlp(seed=comm.local_rank)
    model.register_buffer("count", torch.zeros(()))
    optimizer, scheduler = adam_with_schedule(model)
    elastic = Elastic(
        model, optimizer, {"scheduler": scheduler}, comm=comm, checkpoint_dir=directory
    )
    history, discards = {}, 0
    for step in elastic.steps(numbered(), BATCH, 2, epochs, **options):
        with step:
            happen("before", step.index)
            counts = torch.zeros(SAMPLES)
            for numbers, x, y in step.batches():
                loss_of(model, x, y).backward()
                counts[numbers] += 1
                happen("in", step.index)
            comm.all_reduce(counts)
        if step.committed:
            optimizer.step()
            scheduler.step()
            numbers = torch.arange(SAMPLES).repeat_interleave(counts.long()).tolist()
            history[step.index] = comm.size, numbers
            happen("after", step.index)
        discards += not step.committed
    del model.count
    return history, discards, outcome(model, optimizer)


def check(workers, epochs=1, first_step=0):
    """Returns the sizes that the first worker saw, and how many steps it discarded."""
    (history, discards, state), *others = results(workers)
    schedule = BatchSchedule(SAMPLES, BATCH, epochs=epochs)
    assert list(history) == list(range(first_step, schedule.count))
    batches = [schedule.share(step, 0, 1)[0].indices for step in range(first_step)]
    batches += [numbers for _, numbers in history.values()]
    for first in range(0, schedule.count, schedule.steps_per_epoch):
        epoch = batches[first : first + schedule.steps_per_epoch]
        assert sorted(itertools.chain(*epoch)) == list(range(SAMPLES))
    assert_same(state, replay(batches), ROUNDING)
    for other in others:
        assert_same(other[2], state)
    return [size for size, _ in itertools.groupby(size for size, _ in history.values())], discards


def kill(_):
    die()


def leave(comm):
    comm.leave()


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


def await_joiner(comm):
    tell()
    until(comm._worker.voting.joiners_wait, "a joiner")


def await_two_joiners(comm):
    tell()
    until(lambda: comm._worker.lifecycle.view.record.joiners == 2, "two joiners")


@pytest.mark.parametrize("how", [kill, leave])
def test_sizes_3_2_and_4_within_one_epoch(warm_job, how):
    first = warm_job.start(train, {("after", 5): await_two_joiners}, size=3)
    warm_job.start(train, {("in", 2): how}, size=3)
    last = warm_job.start(train, size=3)
    first.hear()
    sizes, discards = check([first, last, warm_job.start(train), warm_job.start(train)])
    assert sizes == [3, 2, 4]
    assert discards <= (how is kill)


def test_a_join_at_step_20_gets_weights_moments_and_the_rate(warm_job):
    initial_members = warm_job.start_all(2, train, {("after", 18): await_joiner}, 3)
    initial_members[0].hear()
    joiner = warm_job.start(_from_step_20)
    assert check([*initial_members, joiner], epochs=3) == ([2, 3], 0)


def _from_step_20(comm):
    history, *rest = train(comm, epochs=3)
    assert min(history) == 20
    return history, *rest


def _pause_at_the_last_chunk(comm):
    """The buffers are the last data of a step, and come from rank 0."""
    spread = Buffers.spread

    def paced(*arguments):
        Buffers.spread = spread
        if comm.rank:
            once_blocked(tell)
        else:
            hear()
        spread(*arguments)
        tell()

    Buffers.spread = paced


def test_a_death_when_the_last_chunk_has_reached_one_survivor_only(warm_job):
    events = {("before", 3): _pause_at_the_last_chunk}
    victim, served, unserved = warm_job.start_all(3, train, events)
    for worker in (served, unserved):
        worker.hear()
    unserved.freeze()
    victim.tell()
    served.hear()
    victim.kill()
    unserved.thaw()
    assert check([served, unserved]) == ([3, 2], 1)


def _die_in_the_vote(_):
    vote = Group.vote
    Group.vote = lambda *arguments: (vote(*arguments), die())


def test_a_death_in_the_vote_loses_no_step_and_applies_none_twice(warm_job):
    warm_job.start(train, {("before", 3): _die_in_the_vote}, size=3)
    assert check([warm_job.start(train, size=3) for _ in range(2)])[0] == [3, 2]


def _die_while_donating(_):
    Checksums.add = lambda *_: die()


def test_when_the_donor_dies_another_holder_donates(warm_job):
    events = {("after", 3): await_joiner, ("after", 4): _die_while_donating}
    donor, other = warm_job.start(train, events, size=2), warm_job.start(train, size=2)
    donor.hear()
    joiner = warm_job.start(train)
    check([other, joiner])
    assert donor.exit_code() == -signal.SIGKILL


def _await_checkpoint(_):
    tell()
    hear()


def _save_every_four_steps(_):
    Elastic.__init__.__kwdefaults__["checkpoint_steps"] = 4


def test_when_every_holder_dies_the_end_is_loud_and_a_new_run_resumes(warm_job, tmp_path):
    events = {
        ("start", 0): _save_every_four_steps,
        ("after", 4): _await_checkpoint,
        ("after", 5): await_joiner,
        ("after", 6): _die_while_donating,
    }
    holders = warm_job.start_all(2, train, events, 1, tmp_path)
    # The writer removes its draft last.
    until(lambda: [path.suffix for path in tmp_path.iterdir()] == [".safetensors"], "the save")
    for holder in holders:
        holder.hear()
        holder.tell()
    holders[0].hear()
    with pytest.raises(ec.JobEnded, match=r"all state (is )?lost"):
        warm_job.start(train, {("start", 0): _save_every_four_steps}, 1, tmp_path).result()
    assert [path.name for path in tmp_path.iterdir()] == ["loop-0000-step-000000004.safetensors"]
    assert check(warm_job.start_all(3, train, {}, 1, tmp_path), first_step=4) == ([3], 0)


def _terminate_in_recovery(comm):
    voting.LEAVE_DELAY_SECONDS = WAIT_SECONDS  # It would not sit a slow recovery out.
    tell()
    until(comm.async_error, "the death")
    terminate(comm)


def _say_here(_):
    tell()


def _die_when_told(_):
    hear()
    die()


@pytest.mark.parametrize("moment", ["start", "in"])
def test_sigterm_costs_no_step(warm_job, moment):
    events = {(moment, 4 * (moment == "in")): terminate}
    stayers = [warm_job.start(train, size=3) for _ in range(2)]
    leaver = warm_job.start(train, events, size=3, leave_on_sigterm=1)
    sizes, discards = check(stayers)
    assert (sizes, discards) == ([3, 2] if moment == "in" else [2], 0)
    with pytest.raises(ec.Released):
        leaver.result()


def test_sigterm_in_a_recovery(warm_job):
    stayer = warm_job.start(train, {("in", 4): _say_here}, size=3)
    victim = warm_job.start(train, {("in", 4): _die_when_told}, size=3)
    leaver = warm_job.start(train, {("in", 4): _terminate_in_recovery}, size=3, leave_on_sigterm=1)
    for worker in (stayer, leaver):  # One that is still between steps would discard none.
        worker.hear()
    victim.tell()
    assert check([stayer]) == ([3, 2, 1], 1)
    with pytest.raises(ec.Released):
        leaver.result()


def _name_children_and_wait(_):
    tell([child.pid for child in psutil.Process().children()])
    hear()


def _with_loaders(comm, *arguments):
    return train(comm, *arguments, num_workers=2)


def test_sigterm_to_all_processes_saves_the_step_in_progress(warm_job, tmp_path):
    events = {("in", 4): _name_children_and_wait}
    workers = warm_job.start_all(3, _with_loaders, events, 1, tmp_path, leave_on_sigterm=1)
    for worker in workers:
        for pid in (*worker.hear(), worker.pid):
            os.kill(pid, signal.SIGTERM)
    for worker in workers:
        worker.tell()
    for worker in workers:
        with pytest.raises(ec.Released):
            worker.result()
    assert [path.name for path in tmp_path.iterdir()] == ["loop-0000-step-000000005.safetensors"]
    check(warm_job.start_all(2, train, {}, 1, tmp_path), first_step=5)


def _freeze(_):
    freeze()


def test_a_leaver_saves_where_rank_0_is_frozen(warm_job, tmp_path):
    warm_job.start(train, {("in", 4): _freeze}, 1, tmp_path, size=2)
    leaver = warm_job.start(train, {("in", 4): _revoke}, 1, tmp_path, size=2)
    with pytest.raises(ec.Released):
        leaver.result()
    assert [path.name for path in tmp_path.iterdir()] == ["loop-0000-step-000000004.safetensors"]


def _revoke(comm):
    frozen = psutil.Process(comm._worker.group.generation.members[0].pid)
    until(lambda: frozen.status() == psutil.STATUS_STOPPED)
    comm.leave()
    comm.revoke()


def _die_in_a_save(_):
    pytest.MonkeyPatch().setattr(writer, "_copied", lambda *_: (hear(), die()))


def _leave_after_the_death(comm):
    tell()
    until(comm.async_error, "the death")
    comm.leave()


def test_a_leaver_saves_where_rank_0_died_in_its_save_and_took_the_controller(warm_job, tmp_path):
    with ControllerProcess("--heartbeat-timeout", 20) as controller:
        settings = {"size": 2, "controller": controller.address}
        events = {("start", 0): _save_every_four_steps, ("after", 3): _die_in_a_save}
        victim = warm_job.start(train, events, 1, tmp_path, **settings)
        events = {("start", 0): _save_every_four_steps, ("before", 4): _leave_after_the_death}
        leaver = warm_job.start(train, events, 1, tmp_path, **settings)
        leaver.hear()
    victim.tell()
    with pytest.raises(ec.Released):
        leaver.result()
    assert (tmp_path / "loop-0000-step-000000004.safetensors").exists()


def _many_short_loops(comm):
    prepare_worker()
    model = mlp()
    elastic, orders = Elastic(model, torch.optim.SGD(model.parameters()), comm=comm), set()
    for _ in range(15):
        for step in elastic.steps(numbered(20), 10, 5, epochs=3, num_workers=2):
            with step:
                for numbers, x, y in step.batches():
                    loss_of(model, x, y).backward()
                    orders.add(tuple(numbers.tolist()))
            assert step.committed
        assert not psutil.Process().children()
    return comm.generation, len(orders)


def test_forked_loaders_over_many_short_epochs_leave_membership_alone(warm_job):
    assert warm_job.run(2, _many_short_loops) == [(1, 90)] * 2


def test_loaders_die_with_their_worker(warm_job):
    worker = warm_job.start(_with_loaders, {("in", 1): _name_children_and_wait}, size=1)
    children = worker.hear()
    worker.signal(signal.SIGKILL)
    assert len(children) == 2
    until(lambda: not any(map(is_running, children)), "the loaders' end")


ROUNDS, STEPS_A_ROUND = 10, 6


def _gpt(comm, gate):
    """Runs as many steps as the file `gate` has bytes. Told to, it awaits a joiner at the gate."""
    prepare_worker()

    def may_go_on(done):
        if heard():
            hear()
            until(comm._worker.voting.joiners_wait, "a joiner")
            tell()
        return gate is None or gate.stat().st_size >= done

    def pace(optimizer, *_):
        done = int(next(iter(optimizer.state.values()))["step"])
        tell((done, comm.size))
        until(lambda: may_go_on(done), "the gate")

    register_optimizer_step_post_hook(pace)
    gpt = example("gpt")
    arguments = f"--exact --steps {(ROUNDS + 1) * STEPS_A_ROUND} --batch-size 9 --context 32"
    arguments += " --micro-batch-size 2 --width 16 --layers 1 --log-every 1000"
    model = gpt.train(comm, torch.device("cpu"), gpt.parse([str(cases.TEXT), *arguments.split()]))
    return {name: value.numpy() for name, value in model.state_dict().items()}


def test_the_gpt_is_bit_equal_after_ten_random_kills_and_joins(warm_job, tmp_path):
    print("seed", seed := random.randrange(1 << 32))
    chance, gate, done = random.Random(seed), tmp_path / "gate", defaultdict(int)
    gate.touch()
    alone = warm_job.start(_gpt, None, controller=None, local_rank=9)
    members = warm_job.start_all(3, _gpt, gate)

    def await_step(step):
        for member in members:
            while done[member] < step:
                done[member], _ = member.hear()

    await_step(1)
    for number in range(ROUNDS):
        victim = members.pop(chance.randrange(3))
        if early := number % 3 == 0:  # Some steps then run on two workers.
            os.truncate(gate, number * STEPS_A_ROUND + 2)
            time.sleep(chance.uniform(0, 0.03))
            victim.kill()
            await_step(number * STEPS_A_ROUND + 3)
        members.append(warm_job.start(_gpt, gate))
        # Unless a member that stays knows of the joiner, the round could end without it.
        members[0].tell()
        members[0].hear()
        os.truncate(gate, (number + 1) * STEPS_A_ROUND)
        if not early:
            time.sleep(chance.uniform(0, 0.1))
            victim.kill()
        await_step((number + 1) * STEPS_A_ROUND + 1)
    os.truncate(gate, 1000)
    expected = alone.result()
    for weights in results(members):
        assert_same(weights, expected)
