"""What a check returns, and how it is shown."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, Self

NAMES_SHOWN_MAX = 8
_WIDTH = 100


class Level(StrEnum):
    PROBLEM = "problem"  # Jobs fail, or are far slower than they need be.
    WARNING = "warning"  # It may cost speed, or may be meant.
    OK = "ok"


class Finding(NamedTuple):
    level: Level
    check: str
    text: str
    fix: str = ""
    hosts: tuple[str, ...] = ()  # In a job, those of which it is said.

    @classmethod
    def from_json(cls, row: Sequence[Any]) -> Self:
        level, check, text, fix, hosts = row
        return cls(Level(level), check, text, fix, tuple(hosts))


def problem(check: str, text: str, fix: str) -> Finding:
    return Finding(Level.PROBLEM, check, text, fix)


def warning(check: str, text: str, fix: str) -> Finding:
    return Finding(Level.WARNING, check, text, fix)


def or_ok(findings: Iterable[Finding], check: str, text: str) -> list[Finding]:
    return list(findings) or [Finding(Level.OK, check, text)]


def listed(names: Iterable[object]) -> str:
    words = list(map(str, names))
    more = len(words) - NAMES_SHOWN_MAX
    return ", ".join(words[:NAMES_SHOWN_MAX]) + (f" and {more} more" if more > 0 else "")


def merged(by_host: Iterable[tuple[str, Iterable[Finding]]]) -> list[Finding]:
    """Says once what several ranks or hosts found alike, and once that a check passed on all."""
    hosts: defaultdict[Finding, dict[str, None]] = defaultdict(dict)
    for host, findings in by_host:
        for finding in findings:
            hosts[finding][host] = None
    kept = [each._replace(hosts=tuple(hosts[each])) for each in hosts if each.level is not Level.OK]
    failed = {finding.check for finding in kept}
    passes = defaultdict(list)
    for finding in (each for each in hosts if each.check not in failed):
        passes[finding.check].append(finding)
    for first, *others in passes.values():
        more = {host for other in others for host in hosts[other]} - {*hosts[first]}
        text = first.text + (f"; it also passed on {listed(sorted(more))}" if more else "")
        kept.append(first._replace(text=text, hosts=tuple(hosts[first])))
    return kept


def as_json(findings: Iterable[Finding]) -> str:
    return json.dumps({"findings": [finding._asdict() for finding in findings]})


def as_text(findings: Sequence[Finding]) -> str:
    """The worst comes last, where it stays on the screen."""
    lines = []
    for level in reversed(Level):
        for finding in (each for each in findings if each.level is level):
            where = f"on {listed(finding.hosts)}: " if finding.hosts else ""
            label = level.value if level is Level.OK else level.upper()
            lines += _wrapped(f"{label:<8} {finding.check:<11}", where + finding.text)
            if finding.fix:
                lines += _wrapped(f"{'':<8} {'fix:':>10} ", finding.fix)
    counts = [sum(each.level is level for each in findings) for level in Level]
    lines.append(f"\nproblems: {counts[0]}, warnings: {counts[1]}")
    return "\n".join(lines)


def _wrapped(heading: str, text: str) -> list[str]:
    # Other hosts and the environment supply parts of the text.
    printable = "".join(character if character.isprintable() else "?" for character in text)
    return textwrap.wrap(
        printable,
        _WIDTH,
        initial_indent=f"{heading} ",
        subsequent_indent=" " * (len(heading) + 1),
        break_long_words=False,
        break_on_hyphens=False,
    )
