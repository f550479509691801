"""`--config FILE`, which every command takes."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from elastic_comm.config import FILE_VARIABLE

_OPTION = inspect.Parameter(
    "settings_file",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[
        str | None,
        typer.Option(
            "--config", metavar="FILE", help=f"Settings in TOML. Default: {FILE_VARIABLE}."
        ),
    ],
)


def with_config_option(command: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(command)
    def configured(settings_file: str | None = None, **arguments: Any) -> Any:
        if settings_file:
            # In the environment, so that the workers which a command starts read the file too.
            os.environ[FILE_VARIABLE] = os.path.abspath(settings_file)
        return command(**arguments)

    signature = inspect.signature(command, eval_str=True)
    parameters = [*signature.parameters.values(), _OPTION]
    configured.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    configured.__annotations__ = {each.name: each.annotation for each in parameters}
    return configured
