"""The GPU backends. Importing this package alone needs no GPU library."""

import re
from importlib import resources

_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def header() -> str:
    """The text that gives your own kernel `elastic::Window`. Put it before the kernel's source."""
    return source_of("window.cuh")


def source_of(file: str) -> str:
    """A file of kernels/ with its headers inlined, since CuPy's cache would miss their changes."""
    return _flatten(file, set())


def _flatten(file: str, included: set[str]) -> str:
    if file in included:
        return ""
    included.add(file)
    text = (resources.files("elastic_comm") / "kernels" / file).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda line: _flatten(line[1], included), text.replace("#pragma once", ""))
