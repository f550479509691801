"""`elastic-comm tune`."""

import contextlib
import json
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
from elastic_comm.config.parsers import parse_bytes
from elastic_comm.config.tuning import CHOICES, HALF, Shape
from elastic_comm.errors import ConfigError, JobEnded

if TYPE_CHECKING:
    from elastic_comm.tools.tune.trials import Trials

ROUNDS_MIN, ROUNDS_MAX = 7, 1000  # In fewer, even winning them all could be chance.


def tune(
    collectives: Annotated[
        str, typer.Argument(metavar="COLLECTIVES", help="With commas, or all.")
    ] = "all",
    workers: Workers = None,
    output: Annotated[
        Path | None, option("--output", "FILE", "The settings file to make or update.")
    ] = None,
    report: Annotated[
        Path | None, option("--report", "FILE", "Write the hardware and all times as JSON.")
    ] = None,
    smallest: Smallest = "4",
    largest: Largest = "128M",
    device: Device = DeviceKind.cpu,
    symmetric: Symmetric = False,
    seconds: Seconds = 0.1,
    rounds: Annotated[
        int, option("--rounds", "K", "Turns of each candidate.", min=ROUNDS_MIN, max=ROUNDS_MAX)
    ] = 11,
    allow_rounding: Annotated[
        bool, option("--allow-rounding", None, "NCCL may round fp16 and bf16 at each hop.")
    ] = False,
) -> None:
    """Time the data paths against each other, and write the fastest into a settings file."""
    from elastic_comm.tools.bench import options
    from elastic_comm.tools.tune import settings_file
    from elastic_comm.tools.tune.trials import Trials

    known = [name for name in CHOICES[device.value] if not name.endswith(HALF)]
    names = options.collectives(collectives, known)
    bounds = parse_bytes(smallest), parse_bytes(largest)
    if bounds[0] > bounds[1]:
        raise ConfigError(f"-b {smallest} is above -e {largest}")
    options.check_seconds(seconds)
    # All that can be refused is refused now, so that no measurement is lost.
    settings = Config.load()
    if output:
        options.check_writable(output.resolve(), "--output")
        settings_file.read(output)
    if report:
        options.check_writable(report, "--report")
        if output and report.resolve() == output.resolve():
            raise ConfigError("--report and --output name the same file")
    if device is DeviceKind.cuda:
        from elastic_comm.core.gpu_probe import require_gpu

        if "cuda" not in settings.transports:
            raise ConfigError(
                "--device cuda has nothing to choose without cuda among the transports"
            )
        require_gpu()
    trials = Trials(names, *bounds, device.value, symmetric, seconds, rounds, allow_rounding)
    if workers:
        options.check_memory(trials.cases(workers), trials.device)
    try:
        _run(trials, workers, output, report)
    except MemoryError as error:
        raise ConfigError(f"{error}; lower -e") from None


def _run(trials: "Trials", workers: int | None, output: Path | None, report: Path | None) -> None:
    from elastic_comm.tools.bench.local import rows_from_workers
    from elastic_comm.tools.tune import settings_file
    from elastic_comm.tools.tune.report import print_table, summary, wrong_elements
    from elastic_comm.tools.tune.trials import rows_of_job

    arriving = rows_from_workers("tune", trials, workers) if workers else rows_of_job(trials)
    with contextlib.closing(arriving):
        if (job := next(arriving, None)) is None:
            return  # Rank 0 reports.
        rows = print_table(job, arriving)
    if report:
        report.write_text(json.dumps(job | {"rows": rows}, indent=1) + "\n", encoding="utf-8")
    if wrong := wrong_elements(rows):
        raise JobEnded(f"{wrong} elements were wrong, so no table is made")
    shape = Shape(**job["shape"])
    print("", summary(rows), settings_file.updated("", shape, rows), sep="\n", flush=True)
    if output:
        settings_file.write(output, shape, rows)
        print(f"# Written to {output}")
