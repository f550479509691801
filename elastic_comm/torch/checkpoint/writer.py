"""Writes checkpoints in the background, and renames them into place."""

import contextlib
import enum
import functools
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from elastic_comm.api.integration import ReservedSnapshot
from elastic_comm.core.arrays import describe
from elastic_comm.snapshots.free_memory import free_bytes
from elastic_comm.state.entries import Flat
from elastic_comm.torch.checkpoint.directory import (
    listed,
    name_of,
    newest_sound,
    partial_name,
    partials,
)
from elastic_comm.torch.checkpoint.file import (
    CheckpointStep,
    Description,
    as_tensor,
    write,
)
from elastic_comm.torch.checkpoint.ownership import Files, SecondWriter, remove_partial
from elastic_comm.torch.checkpoint.reader import Checkpoint
from elastic_comm.torch.checkpoint.tensor_file import flush
from elastic_comm.torch.checkpoint.timer import Timer
from elastic_comm.torch.data.schedule import whole_number

log = logging.getLogger("elastic_comm")


class SaveStatus(enum.IntFlag):
    DUE = 1
    WRITING = 2  # The last save is still running.


_SAVE_STATUS = [SaveStatus(number) for number in range(4)]  # Each step asks, and enums are slow.


class Checkpoints:
    """One worker's saves into a directory, of which one runs at a time."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        seconds: float = 300,
        steps: int | None = None,
        keep: int = 3,
    ) -> None:
        self.timer, self.keep = Timer(seconds, steps), whole_number("keep_checkpoints", keep, 1)
        self.as_given = os.path.normpath(directory)
        self.directory = Path(directory).expanduser().absolute()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.directory).close()
        except OSError as problem:
            raise ValueError(f"cannot write to checkpoint_dir {directory}: {problem}") from None
        self._files = Files(self.directory)
        self._writer: threading.Thread | None = None
        self._saved: tuple[CheckpointStep, bool] | None = (
            None  # And whether as the end of a stopped loop.
        )
        self._failure: tuple[CheckpointStep, str] | None = None  # Of the last save.
        self._is_first = True  # It has neither resumed from a checkpoint nor had one due.
        self._reads_live_state = self._is_abandoned = False  # Of the last save.

    @classmethod
    def if_wanted(
        cls, directory: str | os.PathLike[str] | None, seconds: float, steps: int | None, keep: int
    ) -> "Checkpoints | None":
        if directory is None and steps is not None:
            raise ValueError("checkpoint_steps needs checkpoint_dir")
        return None if directory is None else cls(directory, seconds, steps, keep)

    def layout(self) -> dict[str, str]:
        """What all members must have alike, since any of them may come to be the writer."""
        return self.timer.layout() | {"keep_checkpoints": str(self.keep)}

    def claimed(self, job: str, run_id: str) -> AbstractContextManager[None]:
        """Raises where the directory is another job's, or another run is using it."""
        return self._files.claimed(job, run_id)

    def newest(self, check: Callable[[Checkpoint], None]) -> Checkpoint | None:
        """The newest one that is sound, and for which `check` raises no `Damaged`."""
        for _, path in partials(self.directory):
            log.warning("passing over checkpoint %s: it was never finished", path)
        checkpoint, damage = newest_sound(listed(self.directory), check)
        if checkpoint is not None:
            log.warning("resuming from checkpoint %s", checkpoint.path)
            self._saved, self._is_first = (checkpoint.place, checkpoint.stopped), False
            self._files.note_sound(checkpoint.paths)
            self.timer.begin_interval(checkpoint.place)
        elif damage:
            raise ValueError(
                f"no checkpoint in {self.directory} can be resumed ({damage}). "
                "Restore one, or to start afresh move them away or give another checkpoint_dir"
            )
        return checkpoint

    def save_status(self, place: CheckpointStep) -> SaveStatus:
        """Call it for each step."""
        return _SAVE_STATUS[self.timer.is_due(place) + 2 * self._is_writing()]

    def _is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def has_reached(self, place: CheckpointStep) -> bool:
        """Whether it has resumed from that place or a later one, or this run has saved one."""
        is_own = self._saved is not None and self._saved[0] >= place
        return is_own or self._files.has_run_reached(place)

    def save(
        self,
        description: Description,
        group: str,
        flatten: Callable[[], Flat],
        reserve: Callable[[], ReservedSnapshot | None] | None = None,
    ) -> None:
        """Of callers with one `group` and file, one writes.

        With `reserve`, it returns once the state may change. Without, that takes `problem_after`.
        It raises only where another run writes here too. Any other failure is logged.
        """
        place = CheckpointStep(description["loop"], description["steps"])
        self.timer.begin_interval(place)
        self._failure, self._reads_live_state, self._is_abandoned = None, reserve is None, False
        is_first, self._is_first = self._is_first, self._is_first and reserve is None
        if (place, description["stopped"]) == self._saved:
            return
        run = self._files.origin.run
        partial = self.directory / partial_name(place, run, f"{group} {name_of(description, run)}")
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._files.require_one_writer()
            try:
                partial.mkdir()
            except FileExistsError:
                return
            self._start(
                functools.partial(self._write, partial, description, is_first), flatten, reserve
            )
        except SecondWriter:
            raise
        except Exception as problem:
            remove_partial(partial)
            self._fail(place, problem)

    def _start(
        self,
        write: Callable[[AbstractContextManager[Flat]], None],
        flatten: Callable[[], Flat],
        reserve: Callable[[], ReservedSnapshot | None] | None,
    ) -> None:
        """It writes a snapshot if it can, or else a copy, or else the state itself."""
        reserved = reserve() if reserve else None
        source = _flat_of(reserved) if reserved else contextlib.nullcontext(flat := flatten())
        try:
            copy = contextlib.nullcontext(_copied(flat)) if reserve and not reserved else source
            # No daemon, so that a process that ends normally finishes its checkpoint.
            writer = threading.Thread(target=write, args=(copy,), name="checkpoint")
            writer.start()
        except Exception as lack:  # Of memory or of threads.
            if reserve:
                log.warning("training waits while a checkpoint is written: %s", _in_words(lack))
        else:
            self._writer = writer
            return
        write(source)

    def wait(self, seconds: float) -> bool:
        """Whether the last save has ended by then, well or badly."""
        if self._writer is not None:
            self._writer.join(seconds)
        return not self._is_writing()

    def problem_after(self, seconds: float) -> Exception | None:
        """Why the last save has not put its state on the disk by then, if it has not."""
        if not self.wait(seconds):
            self._is_abandoned = self._reads_live_state  # The script may change that from now on.
            return TimeoutError(
                f"a checkpoint in {self.directory} is unfinished after {seconds:g} s"
            )
        if self._failure is None:
            return None
        place, problem = self._failure
        # Those who trained on may have overtaken this save, and cleared it away.
        if self.has_reached(place._replace(steps=place.steps + 1)):
            return None
        return OSError(f"the last checkpoint was not saved in {self.directory}: {problem}")

    def _fail(self, place: CheckpointStep, problem: Exception) -> None:
        words = _in_words(problem)  # The error itself would keep the state's memory.
        log.error("checkpoint %s was not saved: %s", self.directory / str(place), words)
        self._failure = place, words

    def _write(
        self,
        partial: Path,
        description: Description,
        is_first: bool,
        source: AbstractContextManager[Flat],
    ) -> None:
        place, draft = CheckpointStep(description["loop"], description["steps"]), partial / "draft"
        path = self.directory / name_of(description, self._files.origin.run)
        try:
            with source as flat:
                self._files.remove_inherited_partials()
                write(
                    draft, flat, description, origin=self._files.origin._asdict(), is_first=is_first
                )
            if self._is_abandoned:
                raise TimeoutError("it took too long, and the state may have changed meanwhile")
            flush(draft)
            self._files.make_way(path)
            draft.replace(path)
            flush(self.directory)
            self._files.note_sound([path])
        except Exception as problem:
            self._fail(place, problem)
            return
        finally:
            remove_partial(partial)
        self._saved = place, description["stopped"]
        log.info("saved checkpoint %s", path)
        try:
            self._files.prune(path, self.keep)
        except Exception as problem:
            log.error("old checkpoints in %s were not deleted: %s", self.directory, problem)


@contextlib.contextmanager
def _flat_of(reserved: ReservedSnapshot) -> Iterator[Flat]:
    with reserved as snapshot:
        yield snapshot.flat


def _copied(flat: Flat) -> Flat:
    """In host memory."""
    nbytes = sum(view.nbytes for view in flat.arrays)
    if nbytes > free_bytes() // 2:
        raise MemoryError(f"there is no room for a copy of {nbytes} bytes")
    copies = (
        as_tensor(view).to("cpu", copy=True, memory_format=torch.contiguous_format)
        for view in flat.arrays
    )
    return flat._replace(arrays=[describe(copy, "a copy") for copy in copies])


def _in_words(problem: Exception) -> str:
    return str(problem) or type(problem).__name__
