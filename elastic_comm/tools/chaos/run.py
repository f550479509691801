"""A whole run from a seed, and its report."""

import math
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from elastic_comm.tools.chaos.body import lines_of
from elastic_comm.tools.chaos.director import Director
from elastic_comm.tools.chaos.resources import SAMPLES_MIN, Trend
from elastic_comm.tools.chaos.schedule import FaultSchedule, Played

Report = dict[str, Any]

# For this share of the faults one worker is kept alive, to see if it grows. Then all may be lost.
GROWTH_SHARE = 0.6


async def run(
    director: Director, seed: int, faults: int, on_episode: Callable[[Played], None]
) -> Report:
    """Ends after at least `faults`, or at the first finding."""
    options, audit = director.options, director.audit
    plan = partial(FaultSchedule, workers=options.workers, device=options.device)
    schedule = plan(seed, snapshots=director.config.snapshots)
    seconds, steps, told = 0.0, 0, 0

    def tell() -> int:
        nonlocal told
        for played in director.played[told:]:
            on_episode(played)
        told = len(director.played)
        return sum(played.faults for played in director.played)

    async with director:
        await director.start_job()
        began, first_step = time.monotonic(), audit.steps
        while (count := tell()) < faults:
            if count >= GROWTH_SHARE * faults:
                director.long_lived = None
            with_losses = director.long_lived is None and options.hosts == 1
            await director.play(schedule.next(len(director.pool.working), with_losses=with_losses))
            seconds, steps = time.monotonic() - began, audit.steps - first_step
        if options.hosts > 1:  # The name is all that hosts have in common.
            name = director.config.job.encode()
            common = plan(zlib.crc32(name), snapshots=director.config.snapshots)
            for episode in common.losses_of_all_hosts():
                await director.play(episode)
                tell()
        await director.finish(schedule.last(with_losses=options.hosts == 1))
        tell()
    return _report(director, seed, seconds, steps)


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is always a value that was measured."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def _report(director: Director, seed: int, seconds: float, steps: int) -> Report:
    audit, by_kind = director.audit, defaultdict(list)
    for played in director.played:
        if played.fired or played.episode.fault is None:
            by_kind[played.episode.kind].append(played.recovery)
    usual, losses = audit.usual_step, [each for each in director.played if each.episode.is_loss]
    redone = [each.steps_redone for each in losses] or [0]
    struck = {each.episode.line for each in director.played if each.fired} - {None}
    return {
        "passed": not audit.findings,
        "job": director.config.job,
        "seed": seed,
        "device": director.options.device,
        "transports": sorted(audit.transports),
        "heartbeat_timeout": director.config.heartbeat_timeout,
        "progress_timeout": director.config.progress_timeout,
        "faults": sum(played.faults for played in director.played),
        "joins": sum(played.episode.joiner for played in director.played),
        "seconds": seconds,
        "steps": audit.steps,
        "discarded_steps": audit.discarded,
        "generations": audit.generations,
        "losses": len(losses),
        "restarts": sum(each.restarts for each in losses),
        "steps_redone_after_losses": {
            "sum": sum(redone),
            "p50": percentile(redone, 50),
            "max": max(redone),
        },
        "lines": len(lines_of()),
        "lines_struck": len(struck),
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
    redone = report["steps_redone_after_losses"]
    yield (
        f"{report['losses']} losses of every member, {report['restarts']} restarts; "
        f"{redone['sum']} committed steps redone (median {redone['p50']}, at most {redone['max']})"
    )
    yield f"{report['lines_struck']} of the {report['lines']} lines of the loop's body struck"
    yield f"\n{'Longest step around a fault, ms':<44}{'count':>6}" + "".join(
        f"{heading:>8}" for heading in ("median", "90%", "99%", "max")
    )
    for kind, row in report["recovery_seconds"].items():
        count, *times = row.values()
        yield f"{kind:<44}{count:>6}" + "".join(f"{each * 1e3:>8.0f}" for each in times)
    if report["resources"]:
        yield f"\n{'Resources':<40}{'early':>16}{'late':>16}"
    else:
        yield f"\nGrowth is not judged: that takes {SAMPLES_MIN} samples, or about 80 faults."
    for trend in (Trend(**fields) for fields in report["resources"]):
        name = f"{trend.process}: {trend.gauge}"
        yield f"{name:<40}{trend.show(trend.early):>16}{trend.show(trend.late):>16}"
    yield ""
    for finding in report["findings"]:
        yield f"FAILED, {finding['check']}: {finding['detail']}"
    if report["passed"]:
        yield "Passed: no divergence, no lost step or state, no hang, no healthy rank removed."
