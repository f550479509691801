"""A whole run from a seed, and its report."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from elastic_comm.chaos.director import Director, Played
from elastic_comm.chaos.resources import SAMPLES_MIN, Trend
from elastic_comm.chaos.schedule import Schedule

Report = dict[str, Any]


async def run(
    director: Director, seed: int, faults: int, on_episode: Callable[[Played], None]
) -> Report:
    """Ends after at least `faults`, or at the first finding."""
    options, audit = director.options, director.audit
    schedule = Schedule(seed, options.workers, options.device)
    seconds, steps = 0.0, 0
    async with director:
        await director.found()
        began, first_step, told, count = time.monotonic(), audit.steps, 0, 0
        while count < faults:
            await director.play(schedule.next(len(director.crew.working)))
            seconds, steps = time.monotonic() - began, audit.steps - first_step
            for played in director.played[told:]:
                on_episode(played)
                told, count = told + 1, count + played.faults
        await director.finish()
    return _report(director, seed, seconds, steps)


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is always a value that was measured."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def _report(director: Director, seed: int, seconds: float, steps: int) -> Report:
    audit, by_kind = director.audit, defaultdict(list)
    for played in director.played:
        if played.fired or played.episode.fault is None:
            by_kind[played.episode.kind].append(played.recovery)
    usual = statistics.median(audit.gaps) if audit.gaps else 0.0
    return {
        "passed": not audit.findings,
        "job": director.config.job,
        "seed": seed,
        "device": director.options.device,
        "transports": sorted(audit.transports),
        "heartbeat_timeout": director.config.heartbeat_timeout,
        "faults": sum(played.faults for played in director.played),
        "joins": sum(played.episode.joiner for played in director.played),
        "seconds": seconds,
        "steps": audit.steps,
        "discarded_steps": audit.discarded,
        "generations": audit.generation,
        "usual_step_seconds": usual,
        "goodput": min(steps * usual / seconds, 1.0) if seconds else 0.0,
        "recovery_seconds": {
            kind: {
                "count": len(times),
                **{f"p{percent}": percentile(times, percent) for percent in (50, 90, 99)},
                "max": max(times),
            }
            for kind, times in sorted(by_kind.items())
        },
        "resources": [trend._asdict() for trend in director.resources.trends()],
        "findings": [finding._asdict() for finding in audit.findings],
        "log": list(director.processes.log) if audit.findings else [],
    }


def describe(report: Report) -> Iterator[str]:
    yield (
        f"{report['faults']} faults ({report['joins']} of them joins) in "
        f"{report['seconds']:.0f} s, seed {report['seed']}, on {report['device']} over "
        f"{' and '.join(report['transports']) or 'no link'}"
    )
    yield (
        f"{report['steps']} steps checked, {report['discarded_steps']} redone, "
        f"{report['generations']} generations; usual step "
        f"{report['usual_step_seconds'] * 1e3:.1f} ms, goodput {report['goodput']:.0%}"
    )
    yield f"\n{'Longest step around a fault, ms':<34}{'count':>6}" + "".join(
        f"{heading:>8}" for heading in ("median", "90%", "99%", "max")
    )
    for kind, row in report["recovery_seconds"].items():
        count, *times = row.values()
        yield f"{kind:<34}{count:>6}" + "".join(f"{each * 1e3:>8.0f}" for each in times)
    if report["resources"]:
        yield f"\n{'Resources':<40}{'early':>16}{'late':>16}"
    else:
        yield f"\nGrowth is not judged: that takes {SAMPLES_MIN} samples, or about 50 faults."
    for trend in (Trend(**fields) for fields in report["resources"]):
        name = f"{trend.process}: {trend.gauge}"
        yield f"{name:<40}{trend.show(trend.early):>16}{trend.show(trend.late):>16}"
    yield ""
    for finding in report["findings"]:
        yield f"FAILED, {finding['check']}: {finding['detail']}"
    if report["passed"]:
        yield "Passed: no divergence, no lost or repeated step, no hang, no healthy rank removed."
