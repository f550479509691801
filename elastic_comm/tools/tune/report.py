"""Shows the candidates side by side."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from elastic_comm.config.tuning import CHOICES, Shape
from elastic_comm.tools.bench.report import size_text
from elastic_comm.tools.bench.sweep import Row
from elastic_comm.tools.topo.matrix import counted

_WIDTH = 16
_NOISY = 0.2


def wrong_elements(rows: Iterable[Row]) -> int:
    return sum(sum(row["wrong"].values()) for row in rows)


def print_table(job: Row, arriving: Iterable[Row]) -> list[Row]:
    """Prints each row as soon as it is measured."""
    print("\n".join(f"# {line}" for line in _heading(job)), flush=True)
    rows: list[Row] = []
    for row in arriving:
        names = CHOICES[job["shape"]["device"]][row["collective"]]
        if not rows or rows[-1]["collective"] != row["collective"]:
            print("\n" + _line(row["collective"], names, "choice"))
        cells = [_cell(row, name) for name in names]
        print(_line(size_text(row["bytes"]), cells, _choice(row)), flush=True)
        rows.append(row)
    return rows


def summary(rows: Sequence[Row]) -> str:
    beaten = sum(row["choice"] is not None for row in rows)
    text = f"# The default was beaten in {beaten} of {counted(len(rows), 'case')}."
    if gains := [_gain(row, "withheld", "choice") for row in rows if row["withheld"]]:
        text += (
            f"\n# In {counted(len(gains), 'case')} nccl_half was the fastest, by up to "
            f"{max(gains):.2f}x. It rounds fp16 and bf16 at each hop,\n# as under PyTorch's own"
            " backend, so it is chosen only with --allow-rounding."
        )
    spreads = [_spread(row["time_us"][row["default"]]) for row in rows]
    if spreads and (usual := statistics.median(spreads)) > _NOISY:
        text += (
            f"\n# Its times usually spread by {usual:.0%}, which hides smaller gains."
            " Use idle hosts, or raise --seconds."
        )
    return text


def _heading(job: Row) -> Iterator[str]:
    options = job["options"]
    yield f"{'symmetric' if options['symmetric'] else 'ordinary'} {Shape(**job['shape'])}"
    for host in job["hosts"]:
        gpus, nics = (host["topology"][kind].values() for kind in ("gpu", "nic"))
        devices = Counter(gpu.get("model", "GPU") for gpu in gpus)
        devices.update(f"{nic['kind']} at {nic.get('gbits', '?')} Gbit/s" for nic in nics)
        parts = [host["cpu"], counted(host["cores"], "core")]
        parts += [f"{count} x {name}" for name, count in devices.items()]
        yield f"{counted(host['count'], 'host')}: {', '.join(parts)}"
        yield "  " + ", ".join(map(" ".join, host["versions"].items()))
    if job["without_nccl"]:
        yield f"NCCL is not timed: {job['without_nccl']}"
    yield "Sizes are of the message, or of one block. The default has a *. Times are in us:"
    yield f"the median of {options['rounds']} rounds, and the distance between their quartiles."


def _line(first: str, cells: Sequence[str], last: str) -> str:
    return f"{first:<19}{''.join(f' {cell:>{_WIDTH}}' for cell in cells)}  {last}".rstrip()


def _cell(row: Row, name: str) -> str:
    if name not in row["time_us"]:
        return "-"
    if row["wrong"][name]:
        return f"{row['wrong'][name]} WRONG"
    median = statistics.median(times := row["time_us"][name])
    figure = f"{median:.2f}" if median < 100 else f"{median:.0f}"
    return f"{'*' * (name == row['default'])}{figure} {f'({_spread(times):.0%})':>6}"


def _spread(times: Sequence[float]) -> float:
    low, median, high = statistics.quantiles(times)
    return (high - low) / median


def _choice(row: Row) -> str:
    if row["choice"] is None:
        return ""
    return f"{row['choice']}, {_gain(row, 'choice', 'default'):.2f}x"


def _gain(row: Row, faster: str, slower: str) -> float:
    """Of the candidates that the row names under these keys."""
    first, second = (row["time_us"][row[key] or row["default"]] for key in (faster, slower))
    return float(statistics.median(second) / statistics.median(first))
