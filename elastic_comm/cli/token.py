"""`elastic-comm token`."""

from typing import Annotated

import typer

from elastic_comm.config import Config
from elastic_comm.errors import ConfigError


def token(
    job: Annotated[
        str | None, typer.Option(metavar="NAME", help="Print the token of this job.")
    ] = None,
    new: Annotated[bool, typer.Option("--new", help="Print a new token for a controller.")] = False,
    token_file: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="The controller's token. Default: ELASTIC_COMM_TOKEN or ELASTIC_COMM_TOKEN_FILE.",
        ),
    ] = None,
) -> None:
    """Make a token for a controller, or derive from that one the token of a job."""
    from elastic_comm.security import tokens

    if new == (job is not None):
        raise ConfigError("give either --new or --job NAME")
    if new:
        return print(tokens.new_token())
    config = Config.load(job=job, token_file=token_file)
    own = tokens.configured_tokens(config)
    if not own:
        raise ConfigError(
            "a job's token derives from the controller's: set ELASTIC_COMM_TOKEN or --token-file"
        )
    if own[0].startswith(tokens.JOB_PREFIX):
        raise ConfigError("that is a job's token, and only the controller's can make another")
    print(tokens.job_token(own[0], config.job))
