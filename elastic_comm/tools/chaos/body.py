"""The lines of the training loop's body, at any of which a fault can strike."""

import functools
import pkgutil
from types import CodeType
from typing import NamedTuple

# Each line of these runs on every rank within a few steps, so a fault that waits there will come.
_PARTS = {
    "training_worker:TrainingWorker.body": "the loop's body",
    "workload:Workload.run": "a step",
    "workload:Workload.update": "the update",
    "workload:Workload.validate": "a validation",
    "workload:Workload.score": "a validation",
}
PARTS = tuple(dict.fromkeys(_PARTS.values()))


class Line(NamedTuple):
    function: str  # As `module:name`, within this package.
    number: int

    @property
    def code(self) -> CodeType:
        return _code_of(self.function)

    @property
    def part(self) -> str:
        return _PARTS[self.function]

    def __str__(self) -> str:
        return f"{self.function.partition(':')[0]}.py:{self.number}, in {self.part}"


def _code_of(function: str) -> CodeType:
    code: CodeType = pkgutil.resolve_name(f"elastic_comm.tools.chaos.{function}").__code__
    return code


@functools.cache
def lines_of(part: str | None = None) -> list[Line]:
    """By default, those of all parts."""
    lines = []
    for function in (each for each, name in _PARTS.items() if part in (None, name)):
        code = _code_of(function)
        numbers = {number or 0 for _, _, number in code.co_lines()}
        lines += [Line(function, each) for each in sorted(numbers) if each > code.co_firstlineno]
    return lines
