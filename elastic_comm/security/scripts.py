"""Keeps the workers of different scripts apart in a job that nobody has named."""

import hashlib
import json
import os
import sys
import uuid
from collections.abc import Sequence
from pathlib import Path

from elastic_comm.config import Config
from elastic_comm.errors import ConfigError
from elastic_comm.proto import SCRIPT_KEY

# The second is the job of the PyTorch backend under a launcher.
UNNAMED_JOBS = (Config.job, f"{Config.job}.torch")
_NAME_LENGTH_MAX = 64
_UNKNOWN = uuid.uuid4().hex[:6]


def shared_settings(config: Config) -> dict[str, str]:
    """What this worker must have in common with its job's members."""
    if config.job not in UNNAMED_JOBS:
        return {}
    unlike_any_other = f"unknown@{_UNKNOWN}-{os.getpid()}"
    return {SCRIPT_KEY: config.script_id or _own_script_id() or unlike_any_other}


def require_name_or_script(config: Config) -> None:
    """For a worker that is to meet others, which have to be told from those of other scripts."""
    meets_others = config.controller and config.size != 1
    if meets_others and config.job in UNNAMED_JOBS and not (config.script_id or _own_script_id()):
        raise ConfigError(
            "this program was not read from a file, so its workers cannot be told from another "
            f"script's in the job {config.job!r}. Give the job a name with job= or ELASTIC_COMM_JOB"
        )


def script_id(file: str, arguments: Sequence[str]) -> str:
    """The file's name, and a hash of its text and the arguments, which may hold secrets.

    The file's folder does not count, since it may differ from host to host.
    """
    path = Path(file)
    source = _source(path) or b""
    digest = hashlib.sha256(json.dumps(list(arguments)).encode() + source).hexdigest()
    name = "".join(each if each.isprintable() else "?" for each in path.name)
    return f"{name[-_NAME_LENGTH_MAX:].strip()}@{digest[:12]}"


def _source(path: Path) -> bytes | None:
    """None for a pipe, which could not be read twice. A zip archive stands for its files."""
    file = next((each for each in (path, *path.parents) if os.path.isfile(each)), None)
    return file.read_bytes() if file and os.access(file, os.R_OK) else None


def _own_script_id() -> str | None:
    """None for a program from stdin, a prompt or a notebook."""
    if file := getattr(sys.modules["__main__"], "__file__", None):
        return None if _source(Path(file)) is None else script_id(file, sys.argv[1:])
    # After `python -c`, only the interpreter's own arguments have the program.
    return script_id("python", sys.orig_argv[-len(sys.argv) :]) if sys.argv[:1] == ["-c"] else None
