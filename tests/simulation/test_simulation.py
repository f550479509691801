"""The quick set of seeds, and proof that the simulation can fail and can be replayed."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("greenlet", reason="pip install '.[test]'")
pytest.importorskip("aetcd")

from elastic_comm.proto import control_pb2 as pb
from simulation import stand_ins
from simulation.faults import CONTROL_FAULTS, WORKER_FAULTS, WRITE_OUTCOMES
from simulation.programs import ODDITIES, WHIMS
from simulation.removed_rules import REMOVALS, TWO_LINES, removed
from simulation.world import Violation, simulate

ROUNDS = 8
_STEPS = {"uses_steps": True, "runs_twice": False, "loses_control_plane": False}
_HOSTS = _STEPS | {"has_hosts": True}
_HAND_OVER = {"kinds": ("all_holders_exit_while_a_spare_waits",), "size": 1, "max_size": 1}
_PLAIN = _STEPS | {"has_hosts": False, "loops": (12,), "step_seconds": 0.15}
_WHOLE_HOSTS = {"host_size": 2, "size": 4, "max_size": 4, "min_size": 1}
_HALTS = ("a_worker_freezes", "a_worker_holds_the_GIL")
_EVICTIONS = ("a_worker_is_killed", "an_operator_replaces", "an_operator_evicts_a_host")
_FAILING_HOST = _PLAIN | {
    "kinds": _EVICTIONS,
    "size": 5,
    "min_size": 1,
    "max_size": 5,
    "max_host_failures": 1,
}
_GIVING_UP = TWO_LINES | {"bad_writes": 0, "controllers": 1, "loops": (24,)}
# The seeds of one round: most from the whole mix, and a few that aim at what it seldom reaches.
ROUND = [
    *[{}] * 16,
    _PLAIN | {"kinds": ("a_link_is_cut",), "size": 3, "heartbeat_timeout": 0.5, "faults": 6},
    _PLAIN | {"kinds": ("a_worker_freezes",), "has_proxy": True, "size": 4, "faults": 4},
    _HOSTS | _HAND_OVER | {"loops": (12,), "step_seconds": 0.15, "copy_seconds": 1e-5, "faults": 4},
    _HOSTS | {"kinds": ("all_workers_are_killed_and_then_a_host",), "size": 3, "loops": (1, 2, 6)},
    _HOSTS | {"kinds": ("all_are_killed_and_a_host_is_gone",), "size": 3, "min_size": 1},
    _HOSTS | {"bad_step": (0, 2), "loops": (4,), "faults": 0},
    _STEPS | {"kinds": ("a_user_has_a_whim",), "faults": 8, "size": 4},
    {"kinds": ("a_link_is_reset",), "uses_steps": False, "size": 5, "faults": 8},
    *[_GIVING_UP] * 3,
    {"kinds": ("a_worker_holds_the_GIL",), "size": 3},
    _PLAIN | {"kinds": _HALTS, "has_proxy": True, "size": 3, "heartbeat_timeout": 1.0, "faults": 3},
    _PLAIN | _WHOLE_HOSTS | {"kinds": ("a_worker_is_killed", "a_worker_leaves"), "joiners": 4},
    _FAILING_HOST,
]
SEARCH_SEEDS = 1000  # The rarest removals show in one seed of about 80.
RARE_BRANCHES = [
    "a verdict passes a vote that nobody saw pass",
    "a verdict fails a vote that some had cast",
    "a vote is seen to pass by some ranks only",
    "a generation is below min_size",
    "a joiner is admitted",
    "a joiner is released",
    "a joiner skips a loop",
    "a removed worker rejoins",
    "a state is damaged in transit",
    "all state is lost",
    "a run finishes",
    "a run waits for exits",
    "a user fails before closing",
    "a user fails after closing",
    "a failure after training ends a run",
    "a job's name is used again",
    "a swap is refused",
    "a fence holds",
    "the control plane is lost for good",
    "a record is restored",
    "a generation with live members is given up",
    "holders are given up as vanished",
    "a user stops after the commit",
    "a retry is done again",
    "a retry after the loop is done again",
    "a bare call's error is caught",
    "a bare call ends its worker",
    "a newcomer takes the blame",
    "a job stops after two failed workers",
    "the last holder stays to hand over",
    "a snapshot is taken",
    "a stripe is taken",
    "a snapshot is handed over",
    "a run is a restart",
    "initial members offer different snapshots",
    "a restart resumes the first loop",
    "a restart resumes a later loop",
    "a restart goes ahead without a host",
    "a launcher refuses to repeat a failure",
    "a host that keeps failing is put out",
    "a freeze is found behind a proxy",
]
POINTS = [
    *("vote", "commit", "update", "retry", "snapshot", "restart"),
    *("transfer", "donation", "report", "adoption", "write", "view"),
]
EVERYTHING = {
    *RARE_BRANCHES,
    *WRITE_OUTCOMES,
    *(fault.__name__.replace("_", " ") for fault in WORKER_FAULTS | CONTROL_FAULTS),
    *(f"a user {whim}" for whim in WHIMS),
    *(f"a newcomer {oddity}" for oddity in ODDITIES),
    *(f"a fault strikes in mid-{point}" for point in POINTS),
    *(f"departure: {reason.lower()}" for reason in pb.Departure.Reason.keys()[1:]),
}
_CALM = _PLAIN | {"faults": 0, "min_size": 1, "max_size": None}
_WHIMS = _PLAIN | {"kinds": ("a_user_has_a_whim",), "faults": 8, "size": 5, "min_size": 1}
_RESETS = _PLAIN | {"kinds": ("a_link_is_reset",), "faults": 8, "size": 3, "slow_updates": True}
_ODD_JOINERS = _CALM | {"joiners": 3, "odd_joiners": 1}
_BREAKING = {"kinds": ("a_link_keeps_breaking",), "size": 3, "faults": 8, "heartbeat_timeout": 0.5}
# For what the rounds may miss: a plan in which it takes a few seeds.
AIMS = {
    **{
        fault.__name__.replace("_", " "): _PLAIN | {"kinds": (fault.__name__,), "faults": 2}
        for fault in WORKER_FAULTS | CONTROL_FAULTS
    },
    **{f"a user {whim}": _WHIMS for whim in WHIMS},
    **{f"a newcomer {oddity}": _ODD_JOINERS for oddity in ODDITIES},
    "a user raises in a retry": _WHIMS | {"retries_after_commits": True, "bare_call": ""},
    "a newcomer takes the blame": _ODD_JOINERS,
    "departure: unreachable": _PLAIN | _BREAKING,
    "the control plane is lost for good": _CALM
    | {"loses_control_plane": True, "joiners": 0, "damage": 0, "stops_after_commits": 0},
    "a bare call ends its worker": _RESETS | {"bare_call": "uncaught", "points": ("update",)},
    "a retry after the loop is done again": _RESETS
    | {"retries_after_loops": True, "loops": (1,) * 6, "points": ("retry",)},
    "a host that keeps failing is put out": _FAILING_HOST,
    "a generation with live members is given up": _GIVING_UP,
}
FURTHER_SEEDS = 40 * len(ROUND)


def test_the_quick_set_keeps_every_rule_and_reaches_every_fault_and_rare_branch():
    reached, first = Counter(), ROUNDS * len(ROUND)
    with stand_ins.installed():
        for seed in range(first + FURTHER_SEEDS):
            # Any change to the product reshuffles the seeds, and may put a rare branch further off.
            missing = EVERYTHING - reached.keys()
            if seed >= first and not missing:
                break
            aimed = sorted(missing & AIMS.keys()) if seed >= first else ()
            focus = AIMS[aimed[seed % len(aimed)]] if aimed else ROUND[seed % len(ROUND)]
            reached += simulate(seed, **focus)
    assert reached.keys() == EVERYTHING


@pytest.mark.parametrize("rule", REMOVALS)
def test_the_removal_of_a_rule_is_caught(rule):
    focus = REMOVALS[rule].focus
    with removed(rule), stand_ins.installed(), pytest.raises(Violation) as caught:
        for seed in range(SEARCH_SEEDS):
            simulate(seed, **focus)
    assert caught.value.rule in REMOVALS[rule].breaks
    assert f"--replay {seed}" in str(caught.value)
    with stand_ins.installed():
        simulate(seed, **focus)  # The removal was to blame.


def test_a_seed_gives_the_same_trace_in_any_process():
    seeds, traces = range(12), {}
    with stand_ins.installed():
        for seed in reversed(seeds):
            simulate(seed, traces.setdefault(seed, []).append)
    command = [sys.executable, "-m", "simulation", "--replay", *map(str, seeds)]
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    printed = subprocess.check_output(
        command, cwd=Path(__file__).parents[1], env=environment, text=True, timeout=100
    )
    assert printed.splitlines() == [line for seed in seeds for line in traces[seed]]
    assert sum(map(len, traces.values())) > 1000
