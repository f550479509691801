"""Writes choices into a settings file, and leaves all else in it as it is."""

import contextlib
import os
import shutil
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomlkit

from elastic_comm.config import parse_file, read_text, setting_named, tuning
from elastic_comm.config.tuning import Entry, Shape, Table
from elastic_comm.errors import ConfigError
from elastic_comm.tools.bench.sweep import Row

_BIT_LENGTH_MAX = 40  # No GPU holds a larger array.


def read(path: Path) -> str:
    """Empty for a new file. It raises for one that workers would refuse."""
    text = read_text(str(path), "settings file") if path.exists() else ""
    parse_file(text, str(path))
    return text


def updated(text: str, shape: Shape, rows: Sequence[Row]) -> str:
    """Sizes that have no row keep their choices, and so do the tables of other shapes."""
    document = tomlkit.parse(text)
    key = next((key for key in document if setting_named(key) == "tuning"), "tuning")
    before = tomllib.loads(text)
    tables = list(tuning.parse(before.pop(key, None) or ()))
    if not tables:
        document.pop(key, None)
        document[key] = tomlkit.aot()
    sections: Any = document[key]
    if (old := tuning.find(tables, shape)) is None:
        tables.append(old := Table(shape))
        sections.append(shape._asdict())
    index = tables.index(old)
    tables[index] = _with_rows(old, rows)
    for collective in dict.fromkeys(row["collective"] for row in rows):
        if (ranges := tables[index].ranges(collective)) != old.ranges(collective):
            _set_ranges(sections[index], collective, ranges)
    result = tomlkit.dumps(document)
    with contextlib.suppress(ValueError):
        after = tomllib.loads(result)
        if tuning.parse(after.pop(key, ())) == tuple(tables) and after == before:
            return result
    raise ConfigError("the file's layout cannot take the table; copy it from the output above")


def _with_rows(table: Table, rows: Sequence[Row]) -> Table:
    choices: dict[tuple[str, int], str | None] = {each[:2]: each.choice for each in table.entries}
    for row in rows:
        first = row["bytes"].bit_length()
        for bit_length in range(first, (_BIT_LENGTH_MAX if row.get("holds_above") else first) + 1):
            choices[row["collective"], bit_length] = row["choice"]
    entries = (Entry(*place, choice) for place, choice in choices.items() if choice)
    return Table(table.shape, tuple(sorted(entries)))


def _set_ranges(section: Any, collective: str, ranges: Mapping[str, str]) -> None:
    key = next((key for key in section if tuning.plain_key(key) == collective), collective)
    if collective == "barrier" and ranges:
        section[key] = ranges[""]
    elif collective == "barrier":
        del section[key]
    elif key in section:
        # Entry by entry, since a table holds the comments up to the next one.
        stale = [text for text in section[key] if text not in ranges]
        section[key].update(ranges)
        for text in stale:
            del section[key][text]
    else:
        section[key] = ranges


def write(path: Path, shape: Shape, rows: Sequence[Row]) -> None:
    """In one step, so that no worker reads half of it. The file may hold a token."""
    text, path = updated(read(path), shape, rows), path.resolve()
    draft, is_new = path.with_name(f".{path.name}.{os.getpid()}"), not path.exists()
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if is_new else 0o600)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        if not is_new:
            for owner in ((-1, path.stat().st_gid), (path.stat().st_uid, -1)):
                with contextlib.suppress(PermissionError):
                    os.chown(draft, *owner)
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
