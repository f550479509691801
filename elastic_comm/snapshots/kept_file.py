"""A file in a launcher's memory, which reaches the disk only if the launch fails.

It has the weights of a finished training, since the script may yet fail to save them.
"""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from elastic_comm.util.free_memory import FREE_SHARE, free_bytes

VARIABLE = "_ELASTIC_COMM_KEPT"


def has_keeper() -> bool:
    return VARIABLE in os.environ


def keep(write: Callable[[Path], None], nbytes: int, target: Path) -> None:
    """In a worker. `write` fills a file, in place of the one that was kept before."""
    content, label = map(Path, os.environ[VARIABLE].split())
    if nbytes > FREE_SHARE * (free_bytes() + content.stat().st_size):
        raise MemoryError("they would take more than half of the free memory")
    label.write_bytes(b"")  # It is written last, and so marks a whole file.
    write(content)
    label.write_bytes(os.fsencode(target.absolute()))


class Keeper:
    """The launcher's end. Only this user can open its files."""

    def __init__(self) -> None:
        self._files = [open(os.memfd_create("elastic-comm-kept"), "rb") for _ in range(2)]  # noqa: SIM115
        self._paths = [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in self._files]
        self.environment = {VARIABLE: " ".join(self._paths)}

    @property
    def target(self) -> str:
        """Empty while no file is kept."""
        return os.fsdecode(Path(self._paths[1]).read_bytes())

    def save(self) -> str:
        """Returns a clause that says where the weights are."""
        content, name = Path(self._paths[0]), self.target
        for folder in (Path(name).parent, Path(tempfile.gettempdir())):
            try:
                _copy(content, target := folder / Path(name).name)
            except OSError as error:
                problem = error
            else:
                return f"the weights of the last finished training are in {target}"
        return f"the weights of the last finished training could not be saved: {problem}"

    def close(self) -> None:
        for file in self._files:
            file.close()


def _copy(source: Path, target: Path) -> None:
    """Launchers on other hosts may write the same."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{target.name}.", target.parent) as folder:
        draft = Path(folder, target.name)
        draft.touch(0o600)
        with source.open("rb") as reading, draft.open("wb") as writing:
            shutil.copyfileobj(reading, writing)
            writing.flush()
            os.fsync(writing.fileno())
        os.replace(draft, target)
