"""Finds the script that a launcher is asked to run, without running any of it."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

from elastic_comm.errors import ConfigError


def python_command(script: str, arguments: list[str], module: bool) -> list[str]:
    return [sys.executable, "-m" if module else "--", script, *arguments]


def main_file(script: str, module: bool) -> str:
    """What will be `__main__.__file__`. Raises if there is no such script or package."""
    if not module:
        os.stat(script)
        return os.path.join(script, "__main__.py") if os.path.isdir(script) else script
    package, *parts = script.split(".")
    spec = (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package)) if package else None
    if spec is None:
        raise ConfigError(f"there is no module named {script!r}")
    # `find_spec` of a submodule would import its package.
    for part in (*parts, "__main__"):
        if spec and spec.submodule_search_locations:
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return spec.origin if spec and spec.origin else script
