"""Shows rows as the table that users of nccl-tests know, as JSON, or as a plot."""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from elastic_comm.tools.bench.sweep import Row, Sweep

PLACEMENTS = {"out_of_place": "out of place", "in_place": "in place"}
PLOT_FORMATS = ("png", "svg", "pdf")
_CASE = "{:>12} {:>11} {:>13} {:>5} {:>4}"
_RESULT = " {:>10} {:>7} {:>7} {:>6}"


def size_text(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"


def wrong_elements(rows: list[Row]) -> int:
    return sum(result["wrong"] for result in _results(rows))


def _results(rows: list[Row]) -> Iterator[Row]:
    return (row[placement] for row in rows for placement in PLACEMENTS if row[placement])


def _mean_busbw(rows: list[Row]) -> float:
    return statistics.fmean(float(result["busbw_gb_per_s"]) for result in _results(rows))


def _title(sweep: Sweep, ranks: int) -> str:
    memory = "symmetric" if sweep.symmetric else "ordinary"
    return (
        f"{sweep.collective}, {ranks} ranks, {memory} {sweep.device} arrays, algorithm {sweep.algo}"
    )


def _heading(sweep: Sweep, ranks: int) -> str:
    case_width, result_width = len(_CASE.format(*[""] * 5)), len(_RESULT.format(*[""] * 4))
    lines = (
        f"  {_title(sweep, ranks)}",
        " " * case_width + "".join(name.center(result_width) for name in PLACEMENTS.values()),
        _CASE.format("size", "count", "type", "redop", "root")
        + _RESULT.format("time", "algbw", "busbw", "#wrong") * 2,
        _CASE.format("(B)", "(elements)", "", "", "")
        + _RESULT.format("(us)", "(GB/s)", "(GB/s)", "") * 2,
    )
    return "\n".join(f"#{line[1:].rstrip()}" for line in lines)


def _line(row: Row) -> str:
    root = -1 if row["root"] is None else row["root"]
    line = _CASE.format(row["bytes"], row["count"], row["type"], row["op"] or "none", root)
    for result in (row[placement] for placement in PLACEMENTS):
        if result is None:
            line += _RESULT.format(*["N/A"] * 4)
        else:
            figures = (result[name] for name in ("time_us", "algbw_gb_per_s", "busbw_gb_per_s"))
            line += _RESULT.format(*(f"{figure:.2f}" for figure in figures), result["wrong"])
    return line


def print_table(sweep: Sweep, arriving: Iterable[Row]) -> list[Row]:
    """Prints each row as soon as it is measured."""
    rows: list[Row] = []
    for row in arriving:
        if not rows:
            print(_heading(sweep, row["ranks"]))
        print(_line(row), flush=True)
        rows.append(row)
    print(f"# Wrong elements: {wrong_elements(rows)}")
    print(f"# Mean bus bandwidth: {_mean_busbw(rows):.3f} GB/s")
    return rows


def print_json(sweep: Sweep, arriving: Iterable[Row]) -> list[Row]:
    """Prints a single line, from which a launcher's prefix is easily cut."""
    rows = list(arriving)
    setting = {name: getattr(sweep, name) for name in ("collective", "device", "symmetric", "algo")}
    summary = {"wrong": wrong_elements(rows), "mean_busbw_gb_per_s": _mean_busbw(rows)}
    print(json.dumps({**setting, "ranks": rows[0]["ranks"], **summary, "rows": rows}))
    return rows


def plot(sweep: Sweep, rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    curves: defaultdict[str, list[tuple[int, Row]]] = defaultdict(list)
    for row in rows:
        for placement, words in PLACEMENTS.items():
            if row[placement]:
                label = " ".join(filter(None, (row["type"], row["op"], words)))
                curves[label].append((row["bytes"], row[placement]))
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(_title(sweep, rows[0]["ranks"]))
    times, bandwidths = figure.subplots(1, 2)
    for axes, name in ((times, "time_us"), (bandwidths, "busbw_gb_per_s")):
        for label, points in curves.items():
            axes.plot([x for x, _ in points], [y[name] for _, y in points], marker=".", label=label)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(lambda nbytes, _: size_text(nbytes))
        axes.grid(alpha=0.3)
    times.set(yscale="log", ylabel="Time (µs)")
    bandwidths.set(ylabel="Bus bandwidth (GB/s)", ylim=(0, None))
    times.legend(fontsize="small")
    figure.savefig(path)
