"""Runs many seeds and counts what they reached, or replays one with its trace."""

import argparse
import ast
import functools
import multiprocessing
import sys
import time
from collections import Counter

from simulation import stand_ins
from simulation.world import Violation, simulate

BATCH = 25
VIOLATIONS_SHOWN = 20


def run_batch(focus, seeds):
    reached, violations = Counter(), []
    with stand_ins.installed():
        for seed in seeds:
            try:
                reached += simulate(seed, **focus)
            except Violation as violation:
                violations.append(violation)
    return reached, violations


def replay(seeds, focus):
    with stand_ins.installed():
        try:
            for seed in seeds:
                simulate(seed, print, **focus)
        except Violation as violation:
            sys.exit(str(violation))


def sweep(seeds, jobs, focus):
    began, reached, violations = time.monotonic(), Counter(), []
    batches = [seeds[first : first + BATCH] for first in range(0, len(seeds), BATCH)]
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        for counts, found in pool.imap(functools.partial(run_batch, focus), batches):
            reached += counts
            for violation in found:
                violations.append(violation)
                if len(violations) <= VIOLATIONS_SHOWN:
                    print(violation, flush=True)
    for what, times in sorted(reached.items()):
        print(f"{times:9,}  {what}")
    passed = len(seeds) - len(violations)
    print(f"{passed:,} of {len(seeds):,} seeds passed in {time.monotonic() - began:.0f} s")
    sys.exit(bool(violations))


def main():
    parser = argparse.ArgumentParser(prog="python -m simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=100, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--replay", type=int, nargs="+", metavar="SEED", help="print their traces")
    parser.add_argument(
        "--focus", type=ast.literal_eval, default={}, help="a dict that overrides the seeds' plans"
    )
    options = parser.parse_args()
    if options.seeds < 1 or options.jobs < 1:
        parser.error("--seeds and --jobs must be at least 1")
    if options.replay is not None:
        replay(options.replay, options.focus)
    else:
        sweep(range(options.first, options.first + options.seeds), options.jobs, options.focus)


if __name__ == "__main__":
    main()
