"""`elastic-comm bench`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from elastic_comm.cli.demo import DeviceKind
from elastic_comm.cli.timing_options import (
    Device,
    Largest,
    Seconds,
    Smallest,
    Symmetric,
    Workers,
    option,
)
from elastic_comm.config import Config
from elastic_comm.errors import ConfigError, JobEnded

if TYPE_CHECKING:
    from elastic_comm.tools.bench.sweep import Sweep


def bench(
    collective: Annotated[
        str, typer.Argument(metavar="COLLECTIVE", help="all_reduce, all_gather, sendrecv, ...")
    ] = "all_reduce",
    workers: Workers = None,
    smallest: Smallest = "8",
    largest: Largest = "128M",
    factor: Annotated[int, option("-f --stepfactor", "F", "From a size to the next.", min=2)] = 2,
    step: Annotated[str | None, option("-i --stepbytes", "SIZE", "Add this instead.")] = None,
    dtypes: Annotated[str, option("-d --datatype", "TYPES", "With commas, or all.")] = "float32",
    ops: Annotated[str, option("-o --op", "OPS", "sum, prod, min, max, avg, or all.")] = "sum",
    root: Annotated[int, option("-r --root", "RANK", "Of a rooted collective.", min=0)] = 0,
    algo: Annotated[str | None, option("--algo", "NAME", "Default: ELASTIC_COMM_ALGO.")] = None,
    device: Device = DeviceKind.cpu,
    symmetric: Symmetric = False,
    seconds: Seconds = 0.1,
    iters: Annotated[
        int | None, option("--iters", "K", "Calls in a batch, instead.", min=1)
    ] = None,
    warmup: Annotated[int, option("-w --warmup_iters", "K", "Untimed calls first.", min=0)] = 1,
    as_json: Annotated[bool, option("--json", None, "Print JSON instead of a table.")] = False,
    plot: Annotated[Path | None, option("--plot", "FILE", "Also draw a PNG, SVG or PDF.")] = None,
) -> None:
    """Time a collective over a range of sizes, and check its results."""
    from elastic_comm.tools.bench import options
    from elastic_comm.tools.bench.sweep import Sweep

    name = options.collective(collective)
    sizes = options.sizes(smallest, largest, factor, step)
    types, reductions = options.dtypes_and_ops(name, dtypes, ops)
    options.check_seconds(seconds)
    if plot:
        options.check_plot(plot, name)
    algo = Config.load(algo=algo).algo
    if device is DeviceKind.cuda:
        from elastic_comm.core.gpu_probe import require_gpu

        require_gpu()
    sweep = Sweep(
        name, sizes, types, reductions, root, algo, device.value, symmetric, seconds, iters, warmup
    )
    if workers:
        options.check_memory(sweep.cases(workers), sweep.device)
    _run(sweep, workers, as_json, plot)


def _run(sweep: "Sweep", workers: int | None, as_json: bool, plot: Path | None) -> None:
    from elastic_comm.tools.bench import report
    from elastic_comm.tools.bench.local import rows_from_workers
    from elastic_comm.tools.bench.sweep import Bench, join

    show = report.print_json if as_json else report.print_table
    if workers:
        with contextlib.closing(rows_from_workers("bench", sweep, workers)) as arriving:
            rows, reports = show(sweep, arriving), True
    else:
        with join(sweep.device, algo=sweep.algo) as comm:
            measured, reports = Bench(comm, sweep).rows(), comm.rank == 0
            try:
                rows = show(sweep, measured) if reports else list(measured)
            except MemoryError as error:
                raise ConfigError(f"{error}; lower -e") from None
    if plot and reports:
        report.plot(sweep, rows, plot)
    if wrong := report.wrong_elements(rows):
        raise JobEnded(f"{wrong} elements were wrong")
