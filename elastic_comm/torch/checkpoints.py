"""A directory of checkpoints, which are written in the background and renamed into place.

It belongs to one job. Nothing in it is deleted or replaced unless it has been read and found sound,
and was there when this worker started or is of this run.
"""

import contextlib
import itertools
import logging
import math
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import xxhash

from elastic_comm.torch.checkpoint_file import (
    Checkpoint,
    Damaged,
    Description,
    Draft,
    Origin,
    Place,
)
from elastic_comm.torch.checkpoint_lock import RunLock
from elastic_comm.torch.schedule import whole_number
from elastic_comm.training.state import State, shortened

log = logging.getLogger("elastic_comm")

_NAME = re.compile(r"loop-(\d+)-step-(\d+)\.(safetensors|[0-9a-f]+\.partial)")
_UNREADABLE = (Damaged, OSError, ValueError)

Stamp = tuple[str, int, int]  # A file's name, size and time, which change if anybody writes it.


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
        self._seconds, self._keep = seconds, whole_number("keep_checkpoints", keep, 1)
        self._steps = None if steps is None else whole_number("checkpoint_steps", steps, 1)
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
        self._failure: tuple[Place, Exception] | None = None  # Of the last save.
        self._saved_at, self._owed = time.monotonic(), False

    def layout(self) -> dict[str, str]:
        """What all members must have alike, since any of them may come to be the writer."""
        return {
            "checkpoint_seconds": f"{self._seconds:g}",
            "checkpoint_steps": str(self._steps),
            "keep_checkpoints": str(self._keep),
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
                self._inherited = {path.name for _, path in self._listed()}
            yield
        finally:
            lock.release()

    def _listed(self) -> list[tuple[Place, Path]]:
        """Whole files and partial ones, newest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self.directory.iterdir())
        return sorted(((Place(int(m[1]), int(m[2])), p) for m, p in matches if m), reverse=True)

    def _readable(self) -> Iterator[Checkpoint]:
        for _, path in self._listed():
            if path.suffix != ".partial":
                try:
                    checkpoint = Checkpoint(path)
                except _UNREADABLE:
                    continue
                yield checkpoint

    def _require_ownership(self) -> None:
        for checkpoint in self._readable():
            job, _, directory = checkpoint.origin
            if directory == self._origin.directory and job != self._origin.job:
                raise ValueError(
                    f"checkpoint_dir {self.directory} belongs to job {job!r}, and this is job "
                    f"{self._origin.job!r}. Give each job a directory of its own. To go on from "
                    f"these checkpoints, run as job {job!r}, or copy them to another directory"
                )

    def newest(self, check: Callable[[Checkpoint], None]) -> Checkpoint | None:
        """The newest one that is sound, and for which `check` raises no `Damaged`.

        A file that cannot be read at all raises: it may be sound.
        """
        damaged = []
        for _, path in self._listed():
            if path.suffix == ".partial":
                log.warning("passing over checkpoint %s: it was never finished", path)
                continue
            try:
                checkpoint = Checkpoint(path)
                checkpoint.verify()
                check(checkpoint)
            except Damaged as problem:
                log.warning("passing over checkpoint %s: %s", path, problem)
                damaged.append(f"{path.name}: {problem}")
            except FileNotFoundError:
                if path.is_symlink():
                    damaged.append(f"{path.name}: it is a link to nothing")
                log.warning("passing over checkpoint %s: it is gone", path)
            else:
                log.warning("resuming from checkpoint %s", path)
                self._saved = checkpoint.place, checkpoint.stopped
                self._sound.add(_stamp(path))
                return checkpoint
        if damaged:
            raise ValueError(
                f"no checkpoint in {self.directory} can be resumed ({shortened(damaged, '; ')}). "
                "Restore one, or to start afresh move them away or give another checkpoint_dir"
            )
        return None

    def is_due(self, steps: int) -> bool:
        """Call it for each step. One stays due until it is saved, so a slow disk only delays it."""
        if self._steps is None:
            self._owed = time.monotonic() - self._saved_at >= self._seconds
        else:
            self._owed |= steps % self._steps == 0
        return self._owed

    def is_writing(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def save(self, state: State, description: Description, group: str) -> None:
        """Returns once the state is copied. Of callers with one `group` and place, one writes."""
        self._saved_at, self._owed, self._failure = time.monotonic(), False, None
        if (description.place, description.stopped) == self._saved:
            return
        writer = xxhash.xxh3_64_hexdigest(f"{self._origin.run} {group}".encode())
        partial = self.directory / f"{description.place}.{writer}.partial"
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._require_one_writer()
            try:
                partial.mkdir()
            except FileExistsError:
                return
        except OSError as problem:
            self._fail(description.place, problem)
            return
        draft = Draft(state, description, self._origin)
        # No daemon, so that a process that ends normally finishes its checkpoint.
        self._writer = threading.Thread(
            target=self._write, args=(partial, draft, description), name="checkpoint"
        )
        self._writer.start()

    def _is_foreign(self, checkpoint: Checkpoint) -> bool:
        inherited = checkpoint.path.name in (self._inherited or ())
        return not inherited and checkpoint.origin.run != self._origin.run

    def _require_one_writer(self) -> None:
        """One foreign file may be the last of the run before, which ended as this one began."""
        foreign = [each for each in self._readable() if self._is_foreign(each)]
        others = [each for each in foreign if each.origin.job not in ("", self._origin.job)]
        if others or len(foreign) > 1:
            found = (others or foreign)[0]
            raise RuntimeError(
                f"another run, of job {found.origin.job!r}, has written {found.path}; give each "
                "job a checkpoint_dir of its own"
            )

    def wait(self, seconds: float) -> bool:
        """Whether the last save has ended by then, well or badly."""
        if self._writer is not None:
            self._writer.join(seconds)
        return not self.is_writing()

    def problem_after(self, seconds: float) -> Exception | None:
        """Why the last save has not put its state on the disk by then, if it has not."""
        if not self.wait(seconds):
            return TimeoutError(
                f"a checkpoint in {self.directory} is unfinished after {seconds:g} s"
            )
        if self._failure is None:
            return None
        place, problem = self._failure
        # Those who trained on may have overtaken this save, and cleared it away.
        with contextlib.suppress(OSError):
            if any(c.place > place and c.origin == self._origin for c in self._readable()):
                return None
        return OSError(f"the last checkpoint was not saved in {self.directory}: {problem}")

    def _fail(self, place: Place, problem: Exception) -> None:
        log.error("checkpoint %s was not saved: %s", self.directory / str(place), problem)
        self._failure = place, problem

    def _write(self, partial: Path, draft: Draft, description: Description) -> None:
        path, written = self.directory / f"{description.place}.safetensors", partial / "draft"
        try:
            # What an earlier run left may be what fills the disk.
            for _, each in self._listed():
                if each.suffix == ".partial" and each.name in (self._inherited or ()):
                    _remove(each)
            draft.write(written)
            # Its own choice is private, whatever the umask.
            written.chmod(partial.stat().st_mode & 0o666)
            _flush(written)
            self._make_way(path)
            written.replace(path)
            _flush(self.directory)
            self._sound.add(_stamp(path))
        except Exception as problem:
            self._fail(description.place, problem)
            return
        finally:
            _remove(partial)
        self._saved = description.place, description.stopped
        log.info("saved checkpoint %s", path)
        try:
            self._prune(description.place)
        except OSError as problem:
            log.error("old checkpoints in %s were not deleted: %s", self.directory, problem)

    def _may_delete(self, path: Path) -> bool:
        try:
            if (stamp := _stamp(path)) not in self._sound:
                checkpoint = Checkpoint(path)
                checkpoint.verify()
                if self._is_foreign(checkpoint):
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

    def _prune(self, saved: Place) -> None:
        """Only older ones, so that a damaged newer file never pushes a sound one out."""
        kept = 1
        for place, path in self._listed():
            if place >= saved:
                continue
            if path.suffix == ".partial":
                _remove(path)
            elif self._may_delete(path):
                if kept == self._keep:
                    self._sound.discard(_stamp(path))
                    path.unlink(missing_ok=True)
                else:
                    kept += 1


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns


def _remove(partial: Path) -> None:
    shutil.rmtree(partial, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
