"""Chooses network interfaces and RDMA ports by name, in the notation that NCCL's users know."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class NameFilter:
    """`eth,ib` takes names that start so, `=eth0` exact ones, and `^` before either all others.

    An entry such as `mlx5_0:1` also names a port.
    """

    text: str
    entries: tuple[tuple[str, int | None], ...]
    exact: bool
    excludes: bool

    @classmethod
    def parse(cls, text: str, *, ports: bool = False) -> Self:
        listed = text.strip().removeprefix("^")
        entries = []
        for entry in filter(None, map(str.strip, listed.removeprefix("=").split(","))):
            # NCCL allows further fields after the port.
            name, port, *_ = [*entry.split(":"), ""] if ports else [entry, ""]
            if not name or name[0] in "^=" or not entry.isprintable():
                raise ValueError(f"{entry!r} is not a name; ^ and = go before the whole list")
            if port and not port.isdecimal():
                raise ValueError(f"the port in {entry!r} is not a number")
            entries.append((name, int(port) if port else None))
        if not entries:
            raise ValueError("expected names with commas, such as eth, =eth0,eth1 or ^docker")
        return cls(text, tuple(entries), listed.startswith("="), text.strip().startswith("^"))

    def allows(self, name: str, port: int | None = None) -> bool:
        return self.excludes != any(
            (name == wanted if self.exact else name.startswith(wanted)) and number in (None, port)
            for wanted, number in self.entries
        )

    def unknown(self, present: list[str]) -> list[str]:
        """The exact names that are asked for, and not among `present`."""
        wanted = self.entries if self.exact and not self.excludes else ()
        return [name for name, _ in wanted if name not in present]
