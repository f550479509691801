"""The options that `bench` and `tune` have in common."""

from typing import Annotated, Any

import typer

from elastic_comm.cli.demo import DeviceKind
from elastic_comm.launcher.torchrun import WORKERS_MAX


def option(names: str, metavar: str | None, text: str, **limits: Any) -> Any:
    return typer.Option(*names.split(), metavar=metavar, help=text, **limits)


Workers = Annotated[
    int | None,
    option(
        "-n", "N", "Start N workers here. Default: be one, under `run`.", min=1, max=WORKERS_MAX
    ),
]
Smallest = Annotated[str, option("-b --minbytes", "SIZE", "The first size.")]
Largest = Annotated[str, option("-e --maxbytes", "SIZE", "The largest size.")]
Device = Annotated[DeviceKind, typer.Option(help="NumPy arrays, or CuPy arrays.")]
Symmetric = Annotated[bool, option("--symmetric", None, "Arrays from comm.empty.")]
Seconds = Annotated[float, option("--seconds", "S", "Spent on each figure.")]
