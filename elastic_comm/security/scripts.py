"""Keeps the workers of different scripts apart in a job that nobody has named."""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from elastic_comm.config import Config
from elastic_comm.proto import SCRIPT_KEY

# The second is the job of the PyTorch backend under a launcher.
UNNAMED_JOBS = (Config.job, f"{Config.job}.torch")
_NAME_LENGTH_MAX = 64


def shared_settings(config: Config) -> dict[str, str]:
    """What this worker must have in common with its job's members."""
    if config.job not in UNNAMED_JOBS:
        return {}
    return {SCRIPT_KEY: config.script_id or _own_script_id()}


def script_id(file: str, arguments: Sequence[str]) -> str:
    """The file's name, and a hash of its text and the arguments, which may hold secrets.

    The file's folder does not count, since it may differ from host to host.
    """
    path = Path(file)
    # A pipe could not be read twice, and a file in a zip archive not at all.
    source = path.read_bytes() if os.path.isfile(path) and os.access(path, os.R_OK) else b""
    digest = hashlib.sha256(json.dumps(list(arguments)).encode() + source).hexdigest()
    name = "".join(each if each.isprintable() else "?" for each in path.name)
    return f"{name[-_NAME_LENGTH_MAX:].strip()}@{digest[:12]}"


def _own_script_id() -> str:
    if file := getattr(sys.modules["__main__"], "__file__", None):
        return script_id(file, sys.argv[1:])
    # After `python -c`, only the interpreter's own arguments have the program.
    return script_id("python", sys.orig_argv[-len(sys.argv) :] if sys.argv[:1] == ["-c"] else [])
