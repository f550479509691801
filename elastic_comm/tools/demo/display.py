"""The demo's output: a live bar on a terminal, plain lines anywhere else."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

PLAIN_LINE_STEPS = 100


class Display:
    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            MofNCompleteColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_interactive,
        )

    def say(self, text: str = "", style: str | None = None) -> None:
        encoding = self._console.encoding
        self._console.print(text.encode(encoding, "replace").decode(encoding), style=style)

    def event(self, step: int, text: str, style: str | None = None) -> None:
        self.say(f"step {step:>4}  {text}", style)

    @contextmanager
    def bar(self, title: str, steps: int) -> Iterator[None]:
        task = self._progress.add_task(title, total=steps, detail="starting")
        try:
            with self._progress:
                yield
        finally:
            self._progress.remove_task(task)

    def advance(self, steps: int, detail: str) -> None:
        task = self._progress.tasks[0]
        total = max(steps, task.total or 0)
        self._progress.update(task.id, completed=steps, total=total, detail=detail)
        if self._progress.disable and (steps == 1 or steps % PLAIN_LINE_STEPS == 0):
            self.event(steps, detail)


def printable(data: bytes) -> str:
    """One line of text, with nothing in it that a terminal would act on."""
    text = " ".join(data.decode(errors="replace").split())
    return "".join(character if character.isprintable() else "?" for character in text)
