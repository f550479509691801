"""The setting `tuning`: tables of the data path that each collective takes at each size."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic_comm.config import parsers
from elastic_comm.config.limits import MEMBERS_MAX

DEVICES = ("cpu", "cuda")
TRANSPORTS = ("shm", "tcp", "rdma", "shm,tcp", "shm,rdma")
NCCL, CUDA = "nccl", "cuda"  # The second is the library's own path, with its usual protocol.
# For reductions of fp16 and bf16, NCCL stands for its sums in fp32, and this for its own
# arithmetic, which rounds at each hop. They have sections of their own, with the suffix.
NCCL_HALF, HALF = "nccl_half", "_half"
# `ring` and `copy_engine` are set up for a whole group, so no single call can take them.
PROTOCOLS = ("packets", "one_shot", "two_shot")

_ALL = ("one_shot", "two_shot", "ring", "tree", "halving_doubling", "hierarchical")
_OF_BLOCKS = ("one_shot", "ring", "halving_doubling", "hierarchical")
_ALGORITHMS = {
    "all_reduce": _ALL,
    "reduce": _ALL,
    "broadcast": _ALL,
    "all_gather": _OF_BLOCKS,
    "reduce_scatter": _OF_BLOCKS,
    "all_to_all": ("one_shot", "ring"),
    "gather": ("one_shot", "ring", "hierarchical"),
    "scatter": ("one_shot", "ring", "hierarchical"),
    "barrier": tuple(name for name in _ALL if name != "ring"),
}
_ON_GPU = {
    name: (CUDA, *(PROTOCOLS if name == "all_reduce" else PROTOCOLS[:2]), NCCL)
    for name in _ALGORITHMS
    if name != "barrier"
}
_OF_HALVES = {
    name: (*_ON_GPU[name.removesuffix(HALF)], NCCL_HALF)
    for name in ("all_reduce_half", "reduce_half", "reduce_scatter_half")
}
# By device and section, all that a table may name.
CHOICES = {"cpu": _ALGORITHMS, "cuda": _ON_GPU | _OF_HALVES}
_SHARED_LENGTH_MAX = 280  # The controller takes no longer value for a shared setting.
_MISPLACED = "other settings go above the first [[tuning]]"


class Shape(NamedTuple):
    """The groups that a table is for, and where their arrays are."""

    device: str
    ranks: int
    hosts: int
    transports: str

    def __str__(self) -> str:
        hosts = f"{self.hosts} host{'s' * (self.hosts != 1)}"
        return f"{self.device} arrays of {self.ranks} ranks on {hosts} over {self.transports}"


class Entry(NamedTuple):
    """For messages or blocks whose bytes have that bit length, since those share a plan."""

    collective: str
    bit_length: int
    choice: str


@dataclass(frozen=True)
class Table:
    shape: Shape
    entries: tuple[Entry, ...] = ()

    def choice(self, collective: str, nbytes: int) -> str | None:
        return self._choices.get((collective, nbytes.bit_length()))

    @functools.cached_property
    def _choices(self) -> dict[tuple[str, int], str]:
        return {(entry.collective, entry.bit_length): entry.choice for entry in self.entries}

    def ranges(self, collective: str) -> dict[str, str]:
        """As a file has them. A barrier's one range is empty."""
        own = sorted(entry[1:] for entry in self.entries if entry.collective == collective)
        found = {}
        for _, run in itertools.groupby(enumerate(own), lambda at: (at[1][0] - at[0], at[1][1])):
            lengths, (choice, *_) = zip(*(entry for _, entry in run), strict=True)
            found[range_text(lengths[0], lengths[-1])] = choice
        return found


def power_text(exponent: int) -> str:
    unit = min(exponent // 10, 3)
    return f"{1 << exponent - 10 * unit}{' KMG'[unit]}".strip()


def range_text(first: int, last: int) -> str:
    """Of the sizes with these bit lengths."""
    return f"{power_text(first - 1)}-{power_text(last)}" if first else ""


def find(tables: Iterable[Table], shape: Shape) -> Table | None:
    return next((table for table in tables if table.shape == shape), None)


def is_nccl(choice: str | None) -> bool:
    return choice in (NCCL, NCCL_HALF)


def names_nccl(tables: Iterable[Table]) -> bool:
    return any(is_nccl(entry.choice) for table in tables for entry in table.entries)


def shared_settings(tables: Iterable[Table]) -> dict[str, str]:
    """What workers must agree on, by collective, so that a refusal shows the difference."""
    found: dict[str, str] = {}
    for table in sorted(tables, key=lambda table: table.shape):
        for collective in CHOICES[table.shape.device]:
            if ranges := table.ranges(collective):
                name = f"tuning of {collective} on {table.shape.device}"
                choices = ", ".join(" ".join(pair).strip() for pair in ranges.items())
                found[name] = f"{found.get(name, '')}[{table.shape}: {choices}]"
    return {name: _shortened(text) for name, text in found.items()}


def _shortened(text: str) -> str:
    if len(text) <= _SHARED_LENGTH_MAX:
        return text
    tail = f"... #{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"
    return text[: _SHARED_LENGTH_MAX - len(tail)] + tail


def plain_key(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def parse(value: Any) -> tuple[Table, ...]:
    """Its errors show no value under an unknown key, which may be a misplaced secret."""
    if not isinstance(value, list | tuple) or not all(
        isinstance(each, Table | Mapping) for each in value
    ):
        raise ValueError("expected tables under [[tuning]], as `elastic-comm tune` writes them")
    tables: list[Table] = []
    for number, each in enumerate(value, 1):
        try:
            table = each if isinstance(each, Table) else _table(each)
            if find(tables, table.shape):
                raise ValueError(f"an earlier one is for {table.shape} too")
        except ValueError as problem:
            raise ValueError(f"in table {number}, {problem}") from None
        tables.append(table)
    return tuple(tables)


def _transports(value: Any) -> str:
    names = sorted((name.lower() for name in parsers.items(value)), key=lambda name: name != "shm")
    if (text := ",".join(names)) not in TRANSPORTS:
        raise ValueError(f"expected one of {', '.join(map(repr, TRANSPORTS))}")
    return text


_SHAPE = {
    "device": parsers.one_of(DEVICES),
    "ranks": parsers.integer(2, MEMBERS_MAX),
    "hosts": parsers.integer(1, MEMBERS_MAX),
    "transports": _transports,
}


def _table(given: Mapping[Any, Any]) -> Table:
    values: dict[str, Any] = {}
    for key, value in given.items():
        if (name := plain_key(key)) not in (known := (*_SHAPE, *_ALGORITHMS, *_OF_HALVES)):
            raise ValueError(f"{key!r} is not one of {', '.join(known)}; {_MISPLACED}")
        if name in values:
            raise ValueError(f"{name} is set twice")
        values[name] = value
    shape = Shape(*(_part_of_shape(name, values.pop(name, None)) for name in Shape._fields))
    if shape.hosts > shape.ranks:
        raise ValueError(f"hosts ({shape.hosts}) is above ranks ({shape.ranks})")
    entries: list[Entry] = []
    for collective, ranges in values.items():
        try:
            entries += _entries(shape.device, collective, ranges)
        except ValueError as problem:
            raise ValueError(f"under {collective}, {problem}") from None
    return Table(shape, tuple(sorted(entries)))


def _part_of_shape(name: str, value: Any) -> Any:
    if value is None:
        raise ValueError(f"{name} is missing")
    try:
        return _SHAPE[name](value)
    except (TypeError, ValueError) as problem:
        raise ValueError(f"{name}={value!r}: {problem}") from None


def _entries(device: str, collective: str, ranges: Any) -> Iterator[Entry]:
    if collective not in CHOICES[device]:
        raise ValueError(f'there is nothing to choose for device = "{device}"')
    choose = parsers.one_of(CHOICES[device][collective])
    if collective == "barrier":
        yield Entry(collective, 0, choose(ranges))
        return
    if not isinstance(ranges, Mapping):
        raise ValueError('expected ranges of sizes with a choice each, such as 4K-1M = "one_shot"')
    taken: dict[int, str] = {}
    for text, choice in ranges.items():
        for bit_length in _bit_lengths(str(text)):
            if taken.setdefault(bit_length, text) != text:
                raise ValueError(f"the ranges {taken[bit_length]} and {text} overlap")
            yield Entry(collective, bit_length, choose(choice))


def _bit_lengths(text: str) -> range:
    if not (ends := re.fullmatch(r"\s*(\d[^-]*)-([^-]+)", text)):
        raise ValueError(f"{text!r} is not a range of sizes such as 4K-1M; {_MISPLACED}")
    start, stop = map(parsers.parse_bytes, ends.groups())
    if start.bit_count() != 1 or stop.bit_count() != 1 or start >= stop:
        raise ValueError(f"the range {text} does not go from a power of two to a larger one")
    return range(start.bit_length(), stop.bit_length())
