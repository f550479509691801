"""Says how to install what an optional part of the package needs."""

import contextlib
from collections.abc import Iterator


def how_to_install(extra: str) -> str:
    """The project is on no package index, where its name might be a stranger's."""
    return f"run `pip install '.[{extra}]'` in your clone of elastic-comm"


@contextlib.contextmanager
def needing(extra: str, package: str) -> Iterator[None]:
    """For imports of a package that comes with that extra."""
    try:
        yield
    except ModuleNotFoundError as problem:
        if (problem.name or "").partition(".")[0] != package:
            raise
        raise ModuleNotFoundError(
            f"this part of elastic-comm needs {package}, which is not installed: "
            + how_to_install(extra),
            name=package,
        ) from None
