"""The names in a directory of checkpoints, and which of them is the newest sound one."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from elastic_comm.state.entries import shortened
from elastic_comm.torch.checkpoint.file import Damaged, Description, File, Place
from elastic_comm.torch.checkpoint.reader import Checkpoint

log = logging.getLogger("elastic_comm")

_PLACE = r"loop-(\d+)-step-(\d+)"
_WHOLE = re.compile(_PLACE + r"(?:\.run-([0-9a-f]+)\.shard-(\d+)-of-(\d+))?\.safetensors")
_PARTIAL = re.compile(_PLACE + r"\.[0-9a-f]+\.partial")


class Listed(NamedTuple):
    """One checkpoint, as far as the names tell."""

    place: Place
    shards: int
    paths: list[Path]  # Those that are there, by position.

    @property
    def is_complete(self) -> bool:
        return len(self.paths) == self.shards


def name_of(description: Description, run: str) -> str:
    """A shard's has its run, so that the shards of two runs never mix or replace each other."""
    name = str(Place(description["loop"], description["steps"]))
    if shard := description.get("shard"):
        name += f".run-{_tag(run)}.shard-{shard['position']}-of-{shard['count']}"
    return f"{name}.safetensors"


def partial_name(place: Place, run: str, writer: str) -> str:
    return f"{place}.{_tag(run)}{xxhash.xxh3_64_hexdigest(writer.encode())}.partial"


def is_partial_of(path: Path, run: str) -> bool:
    return path.name.partition(".")[2].startswith(_tag(run))


def _tag(run: str) -> str:
    return xxhash.xxh32_hexdigest(run.encode())


def is_checkpoint_name(name: str) -> bool:
    return bool(_WHOLE.fullmatch(name))


def listed(directory: Path) -> list[Listed]:
    """Newest first."""
    found: dict[tuple[Place, int, str], dict[int, Path]] = defaultdict(dict)
    for path in directory.iterdir():
        if match := _WHOLE.fullmatch(path.name):
            loop, steps, run, position, count = match.groups()
            key = Place(int(loop), int(steps)), int(count or 1), run or ""
            found[key][int(position or 0)] = path
    return [
        Listed(place, count, [path for _, path in sorted(paths.items())])
        for (place, count, _), paths in sorted(found.items(), reverse=True)
    ]


def partials(directory: Path) -> list[tuple[Place, Path]]:
    """The folders in which files are written, until they get their names."""
    matches = ((_PARTIAL.fullmatch(path.name), path) for path in directory.iterdir())
    return [(Place(int(match[1]), int(match[2])), path) for match, path in matches if match]


def newest_sound(
    candidates: Iterable[Listed], check: Callable[[Checkpoint], None]
) -> tuple[Checkpoint | None, str]:
    """The first for which `check` raises no `Damaged` either, and the damage of those before it.

    A file that cannot be read at all raises: it may be sound.
    """
    damaged: list[str] = []
    for each in candidates:
        path = each.paths[0]
        try:
            if each.is_complete:
                checkpoint = Checkpoint(each.paths)
                checkpoint.verify()
                check(checkpoint)
                return checkpoint, shortened(damaged, "; ")
            problem = f"only {len(each.paths)} of its {each.shards} shards are there"
            if not File(path).header["is_first"]:  # A run may die before its first is complete.
                raise Damaged(problem)
            log.warning("passing over checkpoint %s: %s", path, problem)
        except Damaged as damage:
            log.warning("passing over checkpoint %s: %s", path, damage)
            damaged.append(f"{path.name}: {damage}")
        except FileNotFoundError:
            links = [link for link in each.paths if link.is_symlink()]
            damaged += [f"{link.name}: it is a link to nothing" for link in links[:1]]
            log.warning("passing over checkpoint %s: it is gone", path)
    return None, shortened(damaged, "; ")
