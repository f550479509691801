"""Tables, verdicts and the plot for host_peers.py.

`samples` maps (transport, ranks, collective) to size to contender to the seconds of each round.
"""

import os
import statistics

import numpy as np
from host_groups import GLOO, MPI, OURS

from elastic_comm.algorithms.selection import Topology, choose
from elastic_comm.core.calls import Collective
from elastic_comm.tools.bench.report import size_text
from elastic_comm.tools.bench.workload import Case

MEMCPY = "memcpy"
PEERS = (MPI, GLOO)
PATHS = {"shm": "shared memory", "tcp": "TCP"}
# The least geometric mean and the least single value of the faster peer's time over ours.
ALL_REDUCE_TARGETS = {"shm": (1.5, 1.0), "tcp": (1.1, 0.85)}
OTHER_TARGETS = {"shm": (1.0, None), "tcp": (None, None)}
# These replace them in shared memory, with a core for each rank.
OWN_CORE_TARGETS = {"all_reduce": (2.0, 1.0), "barrier": (0.9, None)}
AUTO_OVER_BEST_MAX = 1.1


def time_text(rounds):
    """The median, and half the range as a share of it."""
    median = statistics.median(rounds)
    value, unit = (median * 1e6, "µs") if median < 1e-3 else (median * 1e3, "ms")
    spread = (max(rounds) - min(rounds)) / 2 / median
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit} ±{spread:.0%}"


def fastest(cell, contenders):
    return min((statistics.median(cell[name]) for name in contenders if name in cell), default=None)


def ratio(cell, above, below):
    """The median of each round's ratio, which a change of speed between rounds does not move."""
    return statistics.median(a / b for a, b in zip(cell[above], cell[below], strict=True))


def speedup(cell):
    return min((ratio(cell, peer, OURS) for peer in PEERS if peer in cell), default=None)


def auto_over_best(cell, chosen):
    """Forcing the chosen algorithm runs the same code, so that is a second sample, not a rival."""
    if chosen not in cell:
        return None
    pooled = {
        **cell,
        OURS: list(map(statistics.geometric_mean, zip(cell[OURS], cell[chosen], strict=True))),
    }
    rivals = cell.keys() - {OURS, MEMCPY, *PEERS, chosen}
    return max(1, *(ratio(pooled, OURS, name) for name in rivals))


def choice_ratios(key, cells):
    return [auto_over_best(cell, automatic_choice(*key, size)) for size, cell in cells.items()]


def over_memcpy(cell):
    return ratio(cell, OURS, MEMCPY) if MEMCPY in cell else None


def markdown(rows):
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    lines = []
    for first, *rest in (rows[0], rule, *rows[1:]):
        cells = [first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def title(transport, ranks, collective):
    return f"{collective}, {ranks} ranks, {PATHS[transport]}"


def table(key, cells):
    rows = [[title(*key), *map(size_text, cells)]]
    for name in dict.fromkeys(name for cell in cells.values() for name in cell):
        rows.append([name, *(time_text(c[name]) if name in c else "" for c in cells.values())])
    ratios = {
        "Faster peer / ours": list(map(speedup, cells.values())),
        "Ours / best forced": choice_ratios(key, cells),
        "Ours / memcpy": list(map(over_memcpy, cells.values())),
    }
    for name, values in ratios.items():
        if any(values):
            rows.append([name, *(f"{value:.2f}" if value else "" for value in values)])
    if any(ratios["Ours / best forced"]):
        rows.append(["Our choice", *(automatic_choice(*key, size) for size in cells)])
    return markdown(rows)


def automatic_choice(transport, ranks, collective, size):
    domains = (0,) * ranks if transport == "shm" else tuple(range(ranks))
    block = Case.of_size(collective, ranks, size, np.dtype(np.float32), "sum", 0).count * 4
    oversubscribed = transport == "shm" and ranks > os.cpu_count()
    topology = Topology(domains, (0,) * ranks, oversubscribed, is_whole=True)
    call = Collective[collective.upper()], topology
    return choose(*call, 0, nbytes=block, narrow=False).algorithm


def judged(value, least=None, most=None):
    if least is None and most is None:
        return f"{value:.2f}"
    met, target = (value >= least, f"≥ {least}") if most is None else (value <= most, f"≤ {most}")
    return f"{value:.2f} ({target}: {'met' if met else 'MISSED'})"


def targets(transport, ranks, collective):
    has_own_cores = transport == "shm" and ranks <= len(os.sched_getaffinity(0))
    if has_own_cores and collective in OWN_CORE_TARGETS:
        return OWN_CORE_TARGETS[collective]
    return (ALL_REDUCE_TARGETS if collective == "all_reduce" else OTHER_TARGETS)[transport]


def verdicts(samples):
    rows = [["", "Faster peer / ours, geometric mean", "Worst size", "Ours / best forced, worst"]]
    for key, cells in samples.items():
        mean_target, worst_target = targets(*key)
        row = [title(*key), "", "", ""]
        if speedups := list(filter(None, map(speedup, cells.values()))):
            row[1] = judged(statistics.geometric_mean(speedups), mean_target)
            row[2] = judged(min(speedups), worst_target)
        if ratios := list(filter(None, choice_ratios(key, cells))):
            row[3] = judged(max(ratios), most=AUTO_OVER_BEST_MAX)
        rows.append(row)
    return markdown(rows)


def plot(samples, path):
    """The first collective that has sizes: a row for each transport, a column for each group."""
    from matplotlib.figure import Figure

    collective = next((name for _, _, name in samples if name != "barrier"), "barrier")
    transports, groups = (list(dict.fromkeys(key[i] for key in samples)) for i in (0, 1))
    figure = Figure(figsize=(5.5 * len(groups), 3.8 * len(transports)), layout="constrained")
    grid = figure.subplots(len(transports), len(groups), squeeze=False, sharey=True)
    styles = {OURS: "C0o-", MPI: "C1s-", GLOO: "C2^-", MEMCPY: "k:"}
    for transport, row in zip(transports, grid, strict=True):
        for ranks, axes in zip(groups, row, strict=True):
            cells = samples[transport, ranks, collective]
            for name, style in styles.items():
                if sizes := [size for size, cell in cells.items() if name in cell]:
                    times = [fastest(cells[size], [name]) * 1e6 for size in sizes]
                    axes.plot(sizes, times, style, label=name, markersize=4)
            axes.set(xscale="log", yscale="log", title=title(transport, ranks, collective))
            axes.set_xticks(list(cells), map(size_text, cells))
            axes.minorticks_off()
            axes.grid(alpha=0.3)
            axes.legend()
        row[0].set_ylabel("Time (µs)")
    figure.savefig(path)
