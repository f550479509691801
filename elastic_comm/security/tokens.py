"""Tokens. A job's is derived from the controller's, so a controller keeps no list of them."""

import base64
import hmac
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from elastic_comm.config import Config, parsers, read_text
from elastic_comm.errors import ConfigError

JOB_PREFIX = "ecjob1."


class Bearer(NamedTuple):
    job: str | None  # None for the holder of the controller's own token.


def new_token() -> str:
    return secrets.token_hex(32)


def job_token(controller_token: str, job: str) -> str:
    """It names its job, so that a caller can be judged before anything that it sent is parsed."""
    name = JOB_PREFIX + base64.urlsafe_b64encode(job.encode()).decode().rstrip("=")
    return f"{name}.{hmac.digest(controller_token.encode(), name.encode(), 'sha256').hex()}"


def identify(presented: str, controller_tokens: Sequence[str]) -> Bearer | None:
    job = _claimed_job(presented)
    for token in controller_tokens:
        if _equal(presented, token):
            return Bearer(None)
        if job and _equal(presented, job_token(token, job)):
            return Bearer(job)
    return None


def configured_tokens(config: Config) -> tuple[str, ...]:
    """The first is the one to present. A file has more while a controller's token is replaced."""
    if config.token_file is None:
        return (config.token,) if config.token else ()
    lines = read_text(config.token_file, "token file", secret=True).split("\n")
    try:
        return tuple(map(parsers.token, [line for line in lines if line.strip()] or [""]))
    except ValueError as problem:
        raise ConfigError(f"the token file {config.token_file} is not valid: {problem}") from None


def _claimed_job(token: str) -> str | None:
    if not token.startswith(JOB_PREFIX):
        return None
    try:
        return base64.urlsafe_b64decode(token.split(".")[1] + "==").decode()
    except ValueError:
        return None


def _equal(first: str, second: str) -> bool:
    return hmac.compare_digest(first.encode(errors="replace"), second.encode())
