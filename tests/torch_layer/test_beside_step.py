"""A large state travels while the members compute a step, in which the joiners have no share."""

import signal

import pytest
from beside_step_cases import JOINED_AT, MICRO_BATCHES, STEPS, join, undisturbed
from elastic_models import assert_same
from support.workers import results

from elastic_comm.torch.guard.inspection import Team

DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


def counts_at(index, outcomes):
    """Of the micro-batches that each worker has computed in the attempt that committed."""
    return [n for attempts, _ in outcomes for at, is_ok, n in attempts if is_ok and at == index]


@pytest.mark.parametrize("device", ["cpu", DEVICES[1]])
def test_donors_compute_while_the_state_travels(warm_job, device):
    outcomes = results(join(warm_job, device, [("a", "slow")] * 2, [("b", None)]))
    assert all(is_committed for attempts, _ in outcomes for _, is_committed, _ in attempts)
    assert counts_at(JOINED_AT, outcomes) == [3, 3, 0]
    assert counts_at(JOINED_AT + 1, outcomes) == [2, 2, 2]
    expected = undisturbed(warm_job, device)
    for _, state in outcomes:
        assert_same(state, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("victim", [0, 2], ids=["a donor", "a joiner"])
def test_a_kill_in_mid_transfer_leaves_the_undisturbed_bits(warm_job, device, victim):
    """With two joiners on a host, both donors send from their GPUs."""
    parties = [(host, "die" if n == victim else None) for n, host in enumerate("aabb")]
    workers = join(warm_job, device, parties[:2], parties[2:])
    assert workers.pop(victim).exit_code() == -signal.SIGKILL
    outcomes, expected = results(workers), undisturbed(warm_job, device)
    assert counts_at(STEPS - 1, outcomes) == [2, 2, 2]
    for _, state in outcomes:
        assert_same(state, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_that_writes_the_weights_gives_no_joiner_other_bits(warm_job, device):
    """It puts them back before its end. The members pause for the second transfer."""
    outcomes = results(join(warm_job, device, [("a", "slow")], [("b", None)], perturbs=True))
    assert (JOINED_AT, False) in [each[:2] for each in outcomes[0][0]]
    assert counts_at(JOINED_AT, outcomes) == [3, 3]
    expected = undisturbed(warm_job, device, perturbs=True)
    for _, state in outcomes:
        assert_same(state, expected)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["sampled", "whole"])
def test_the_others_wait_for_a_joiner_neither_to_draw_samples_nor_to_count_labels(warm_job, source):
    options = {"exact": False, source: True}
    outcomes = results(join(warm_job, "cpu", [("a", "slow")] * 2, [("b", None)], **options))
    share = 1 if source == "whole" else MICRO_BATCHES // 2
    assert counts_at(JOINED_AT, outcomes) == [share, share, 0]
    expected = undisturbed(warm_job, "cpu", **options)
    for _, state in outcomes:
        assert_same(state, outcomes[0][1])
        assert_same(state, expected, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_a_joiner_without_a_share_takes_part_in_the_guards_trials(warm_job, exact):
    options = {"exact": exact, "settings": {"recompute_share": 1}}
    outcomes = results(join(warm_job, "cpu", [("a", None), ("b", None)], [("a", None)], **options))
    index = JOINED_AT - 1  # The vote of that step's first trial admits it.
    assert counts_at(index, outcomes) == [3, 3, 0]
    assert (index, False, 3) in outcomes[2][0]
    expected = undisturbed(warm_job, "cpu", exact=exact)
    for _, state in outcomes:
        assert_same(state, expected, 0 if exact else 1e-9)


def test_shares_pass_over_idle_ranks():
    team = Team(None, range(5), 0, idle=(0, 3))
    assert team.shares == 3 and list(map(team.share_of, range(5))) == [None, 0, 1, None, 2]
