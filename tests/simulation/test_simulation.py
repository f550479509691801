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
from simulation.faults import CONTROL_FAULTS, WHIMS, WORKER_FAULTS, WRITE_FATES
from simulation.removed_rules import REMOVALS, removed
from simulation.world import Violation, simulate

QUICK_SEEDS = 250
SEARCH_SEEDS = 300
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
]
POINTS = ("vote", "commit", "transfer", "donation", "report", "adoption", "write", "view")
EVERYTHING = {
    *RARE_BRANCHES,
    *WRITE_FATES,
    *(fault.__name__.replace("_", " ") for fault in WORKER_FAULTS | CONTROL_FAULTS),
    *(f"a user {whim}" for whim in WHIMS),
    *(f"a fault strikes in mid-{point}" for point in POINTS),
    *(f"departure: {reason.lower()}" for reason in pb.Departure.Reason.keys()[1:]),
}


def test_the_quick_set_keeps_every_rule_and_reaches_every_fault_and_rare_branch():
    reached = Counter()
    with stand_ins.installed():
        for seed in range(2 * QUICK_SEEDS):
            reached += simulate(seed)
            # Any change to the product reshuffles the seeds, and may put a rare branch further off.
            if seed + 1 >= QUICK_SEEDS and reached.keys() >= EVERYTHING:
                break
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
