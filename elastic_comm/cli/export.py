"""`elastic-comm export`."""

from pathlib import Path
from typing import Annotated

import typer

from elastic_comm.errors import ConfigError
from elastic_comm.util.extras import needing


def export(
    checkpoints: Annotated[
        Path,
        typer.Argument(
            metavar="CHECKPOINTS", help="A job's checkpoint_dir, or a file of one checkpoint in it."
        ),
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT.safetensors", help="The file to write.")],
) -> None:
    """Write the weights of the newest checkpoint's model under their own names."""
    try:
        with needing("torch", "safetensors"):
            from elastic_comm.torch.checkpoint.export import export_weights
    except ModuleNotFoundError as missing:
        raise ConfigError(str(missing)) from None
    checkpoint, count = export_weights(checkpoints, out)
    print(f"wrote {count} tensors of {checkpoint.place} to {out}")
