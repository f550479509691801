"""`elastic-comm demo`."""

import enum
import signal
from pathlib import Path
from typing import Annotated

import typer


class DeviceKind(enum.StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def treat_sigterm_as_interrupt() -> None:
    # A shell's background job ignores SIGINT, and must still end on SIGTERM.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))


def demo(
    device: Annotated[
        DeviceKind, typer.Option(help="Train with NumPy, or with CuPy.")
    ] = DeviceKind.cpu,
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="What to learn from. Default: Python's own help."),
    ] = None,
) -> None:
    """Train a small language model through a kill and a join, and check the result."""
    import logging

    import uvloop

    from elastic_comm.tools.demo.director import read_text, run_demo

    data = read_text(text)
    if device is DeviceKind.cuda:
        from elastic_comm.core.gpu_probe import require_gpu

        require_gpu()
    # The demo tells of deaths and joins itself.
    logging.getLogger("elastic_comm").addHandler(logging.NullHandler())
    # Like Ctrl-C, so that the cursor comes back and the temporary folder goes.
    treat_sigterm_as_interrupt()
    uvloop.run(run_demo(device.value, data))
