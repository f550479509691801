"""A directory of checkpoints, which are written in the background and renamed into place.

It belongs to one job. Nothing in it is deleted or replaced unless it has been read and found sound,
and was there when this worker started or is of this run.
"""

import contextlib
import enum
import functools
import itertools
import logging
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch
import xxhash

from elastic_comm.core.arrays import describe
from elastic_comm.snapshots.free_memory import free_bytes
from elastic_comm.snapshots.taker import Loan
from elastic_comm.state.entries import Flat
from elastic_comm.torch.checkpoint.directory import (
    Listed,
    is_partial_of,
    listed,
    name_of,
    newest_sound,
    partial_name,
    partials,
)
from elastic_comm.torch.checkpoint.file import (
    Damaged,
    Description,
    File,
    Origin,
    Place,
    as_tensor,
    write,
)
from elastic_comm.torch.checkpoint.lock import RunLock
from elastic_comm.torch.checkpoint.reader import Checkpoint
from elastic_comm.torch.checkpoint.tensor_file import flush
from elastic_comm.torch.data.schedule import whole_number

log = logging.getLogger("elastic_comm")

# PyTorch raises the last where it cannot map a file.
_UNREADABLE = (Damaged, OSError, ValueError, MemoryError, RuntimeError)

Stamp = tuple[str, int, int]  # A file's name, size and time, which change if anybody writes it.


class Readiness(enum.IntFlag):
    DUE = 1
    WRITING = 2  # The last save is still running.


class SecondWriter(RuntimeError):
    pass


class Checkpoints:
    """One is due every `steps` steps if that is given, or else by time."""

    def __init__(
        self,
        directory: str | os.PathLike[str],
        seconds: float = 300,
        steps: int | None = None,
        keep: int = 3,
    ) -> None:
        if not isinstance(seconds, int | float) or math.isnan(seconds) or seconds <= 0:
            raise ValueError(f"checkpoint_seconds must be a number above 0, not {seconds!r}")
        self._seconds, self.keep = seconds, whole_number("keep_checkpoints", keep, 1)
        self._steps = None if steps is None else whole_number("checkpoint_steps", steps, 1)
        self.as_given = os.path.normpath(directory)
        self.directory = Path(directory).expanduser().absolute()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.directory).close()
        except OSError as problem:
            raise ValueError(f"cannot write to checkpoint_dir {directory}: {problem}") from None
        self._origin = Origin()
        self._inherited: set[str] | None = None  # The names that were there at the start.
        self._sound: set[Stamp] = set()
        self._writer: threading.Thread | None = None
        self._saved: tuple[Place, bool] | None = None  # And whether as the end of a stopped loop.
        self._failure: tuple[Place, str] | None = None  # Of the last save.
        self._is_first = True  # It has neither resumed from a checkpoint nor had one due.
        self._reads_live_state = self._is_abandoned = False  # Of the last save.
        self.begin_interval(None)

    @classmethod
    def if_wanted(
        cls, directory: str | os.PathLike[str] | None, seconds: float, steps: int | None, keep: int
    ) -> "Checkpoints | None":
        if directory is None and steps is not None:
            raise ValueError("checkpoint_steps needs checkpoint_dir")
        return None if directory is None else cls(directory, seconds, steps, keep)

    def layout(self) -> dict[str, str]:
        """What all members must have alike, since any of them may come to be the writer."""
        return {
            "checkpoint_seconds": f"{self._seconds:g}",
            "checkpoint_steps": str(self._steps),
            "keep_checkpoints": str(self.keep),
        }

    @contextlib.contextmanager
    def claimed(self, job: str, run_id: str) -> Iterator[None]:
        """Raises where the directory is another job's, or another run is using it."""
        path_hash = xxhash.xxh3_64_hexdigest(os.fsencode(self.directory.resolve()))
        self._origin = Origin(job, run_id, path_hash)
        try:
            lock = RunLock(self.directory, run_id)
        except BlockingIOError:
            raise ValueError(
                f"checkpoint_dir {self.directory} is in use by another run that is still training; "
                "give each job a directory of its own"
            ) from None
        try:
            if self._inherited is None:
                self._require_ownership()
                self._inherited = set(os.listdir(self.directory))
            yield
        finally:
            lock.release()

    def _readable(self) -> Iterator[File]:
        """One file of each checkpoint."""
        for each in listed(self.directory):
            try:
                file = File(each.paths[0])
            except _UNREADABLE:
                continue
            yield file

    def _require_ownership(self) -> None:
        for file in self._readable():
            job, _, directory = file.origin
            if directory == self._origin.directory and job != self._origin.job:
                raise ValueError(
                    f"checkpoint_dir {self.directory} belongs to job {job!r}, and this is job "
                    f"{self._origin.job!r}. Give each job a directory of its own. To go on from "
                    f"these checkpoints, run as job {job!r}, or copy them to another directory"
                )

    def newest(self, check: Callable[[Checkpoint], None]) -> Checkpoint | None:
        """The newest one that is sound, and for which `check` raises no `Damaged`."""
        for _, path in partials(self.directory):
            log.warning("passing over checkpoint %s: it was never finished", path)
        checkpoint, damage = newest_sound(listed(self.directory), check)
        if checkpoint is not None:
            log.warning("resuming from checkpoint %s", checkpoint.path)
            self._saved, self._is_first = (checkpoint.place, checkpoint.stopped), False
            self._sound.update(map(_stamp, checkpoint.paths))
            self.begin_interval(checkpoint.place)
        elif damage:
            raise ValueError(
                f"no checkpoint in {self.directory} can be resumed ({damage}). "
                "Restore one, or to start afresh move them away or give another checkpoint_dir"
            )
        return checkpoint

    def begin_interval(self, place: Place | None) -> None:
        """For when a checkpoint of that place has been begun, by this worker or by another."""
        self._since, self._since_place, self._owed = time.monotonic(), place, False

    def readiness(self, place: Place) -> Readiness:
        """Call it for each step. One stays due until it is saved, so a slow disk only delays it."""
        is_new = place.steps > 0 and place != self._since_place
        if self._steps is None:
            self._owed = time.monotonic() - self._since >= self._seconds
        elif is_new:
            self._owed |= place.steps % self._steps == 0
        return _READINESS[(is_new and self._owed) + 2 * self._is_writing()]

    def _is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def has_reached(self, place: Place) -> bool:
        """Whether it has resumed from that place or a later one, or this run has saved one."""
        if self._saved is not None and self._saved[0] >= place:
            return True
        with contextlib.suppress(*_UNREADABLE):
            later = (e for e in listed(self.directory) if e.place >= place and e.is_complete)
            return any(File(each.paths[0]).origin == self._origin for each in later)
        return False

    def save(
        self,
        description: Description,
        group: str,
        flatten: Callable[[], Flat],
        borrow: Callable[[], Loan | None] | None = None,
    ) -> None:
        """Of callers with one `group` and file, one writes.

        With `borrow`, it returns once the state may change. Without, that takes `problem_after`.
        It raises only where another run writes here too. Any other failure is logged.
        """
        place = Place(description["loop"], description["steps"])
        self.begin_interval(place)
        self._failure, self._reads_live_state, self._is_abandoned = None, borrow is None, False
        is_first, self._is_first = self._is_first, self._is_first and borrow is None
        if (place, description["stopped"]) == self._saved:
            return
        run = self._origin.run
        partial = self.directory / partial_name(place, run, f"{group} {name_of(description, run)}")
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._require_one_writer()
            try:
                partial.mkdir()
            except FileExistsError:
                return
            self._start(
                functools.partial(self._write, partial, description, is_first), flatten, borrow
            )
        except SecondWriter:
            raise
        except Exception as problem:
            _remove(partial)
            self._fail(place, problem)

    def _start(
        self,
        write: Callable[[AbstractContextManager[Flat]], None],
        flatten: Callable[[], Flat],
        borrow: Callable[[], Loan | None] | None,
    ) -> None:
        """It writes a snapshot if it can, or else a copy, or else the state itself."""
        loan = borrow() if borrow else None
        source = _lent(loan) if loan else contextlib.nullcontext(flat := flatten())
        try:
            copy = contextlib.nullcontext(_copied(flat)) if borrow and not loan else source
            # No daemon, so that a process that ends normally finishes its checkpoint.
            writer = threading.Thread(target=write, args=(copy,), name="checkpoint")
            writer.start()
        except Exception as lack:  # Of memory or of threads.
            if borrow:
                log.warning("training waits while a checkpoint is written: %s", _in_words(lack))
        else:
            self._writer = writer
            return
        write(source)

    def _is_foreign(self, file: File) -> bool:
        inherited = file.path.name in (self._inherited or ())
        return not inherited and file.origin.run != self._origin.run

    def _require_one_writer(self) -> None:
        """One foreign file may be the last of the run before, which ended as this one began."""
        foreign = [each for each in self._readable() if self._is_foreign(each)]
        others = [each for each in foreign if each.origin.job not in ("", self._origin.job)]
        if others or len(foreign) > 1:
            found = (others or foreign)[0]
            raise SecondWriter(
                f"another run, of job {found.origin.job!r}, has written {found.path}; give each "
                "job a checkpoint_dir of its own"
            )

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

    def _fail(self, place: Place, problem: Exception) -> None:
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
        place, draft = Place(description["loop"], description["steps"]), partial / "draft"
        path = self.directory / name_of(description, self._origin.run)
        try:
            with source as flat:
                # What an earlier run left may be what fills the disk.
                for _, each in partials(self.directory):
                    if each.name in (self._inherited or ()) and not is_partial_of(
                        each, self._origin.run
                    ):
                        _remove(each)
                write(draft, flat, description, origin=self._origin._asdict(), is_first=is_first)
            if self._is_abandoned:
                raise TimeoutError("it took too long, and the state may have changed meanwhile")
            flush(draft)
            self._make_way(path)
            draft.replace(path)
            flush(self.directory)
            self._sound.add(_stamp(path))
        except Exception as problem:
            self._fail(place, problem)
            return
        finally:
            _remove(partial)
        self._saved = place, description["stopped"]
        log.info("saved checkpoint %s", path)
        try:
            self._prune(path)
        except Exception as problem:
            log.error("old checkpoints in %s were not deleted: %s", self.directory, problem)

    def _may_delete(self, path: Path) -> bool:
        try:
            if (stamp := _stamp(path)) not in self._sound:
                file = File(path)
                file.verify()
                if self._is_foreign(file):
                    return False
                self._sound.add(stamp)
        except _UNREADABLE:
            return False
        return True

    def _make_way(self, path: Path) -> None:
        if os.path.lexists(path) and not self._may_delete(path):
            names = (path.with_name(f"{path.name}.kept-{number}") for number in itertools.count(1))
            kept = path.rename(next(name for name in names if not os.path.lexists(name)))
            log.warning("%s was damaged or another run's, and is kept as %s", path, kept.name)

    def _prune(self, saved: Path) -> None:
        """Only older ones, so that a damaged newer file never pushes a sound one out."""
        everything = listed(self.directory)
        if (own := next((each for each in everything if saved in each.paths), None)) is None:
            return
        older = [each for each in everything if each.place < own.place]
        incomplete = [each for each in older if not each.is_complete]
        if not own.is_complete:
            # The last two before it may yet be completed. Any other would only fill the disk.
            inherited = self._inherited or ()
            self._delete([e for e in incomplete[2:] if e.paths[0].name not in inherited])
            return
        for place, partial in partials(self.directory):
            if place < own.place:
                _remove(partial)
        sound = [e for e in older if e.is_complete and all(map(self._may_delete, e.paths))]
        self._delete(incomplete + sound[self.keep - 1 :])

    def _delete(self, checkpoints: list[Listed]) -> None:
        for path in (path for each in checkpoints for path in each.paths):
            if self._may_delete(path):
                with contextlib.suppress(FileNotFoundError):  # Another writer has been faster.
                    self._sound.discard(_stamp(path))
                    path.unlink()


_READINESS = [Readiness(number) for number in range(4)]  # Each step asks, and enums are slow.


@contextlib.contextmanager
def _lent(loan: Loan) -> Iterator[Flat]:
    with loan as snapshot:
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


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


def _remove(partial: Path) -> None:
    with contextlib.suppress(OSError):
        (partial / "draft").unlink(missing_ok=True)  # Unlike `rmtree`, these need no descriptor.
        partial.rmdir()
    shutil.rmtree(partial, ignore_errors=True)
