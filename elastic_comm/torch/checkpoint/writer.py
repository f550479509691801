"""Writes checkpoints in the background, and renames them into place."""

import contextlib
import logging
import os
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from elastic_comm.api.integration import ReservedStripes, SaveStatus
from elastic_comm.core.arrays import describe
from elastic_comm.snapshots import slots
from elastic_comm.state.entries import Flat
from elastic_comm.torch.checkpoint.directory import listed, newest_sound, partials
from elastic_comm.torch.checkpoint.drafts import Draft
from elastic_comm.torch.checkpoint.file import (
    CheckpointStep,
    Damaged,
    Description,
    File,
    Stripe,
    as_tensor,
)
from elastic_comm.torch.checkpoint.ownership import Files, SecondWriter
from elastic_comm.torch.checkpoint.reader import Checkpoint
from elastic_comm.torch.checkpoint.timer import Timer
from elastic_comm.torch.data.schedule import whole_number
from elastic_comm.util.free_memory import free_bytes
from elastic_comm.util.save_log import SaveLog, save_log

log = logging.getLogger("elastic_comm")

_SAVE_STATUS = [SaveStatus(number) for number in range(8)]  # Each step asks, and enums are slow.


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
        # And whether as the end of a stopped loop. A stripe does not count.
        self._saved: tuple[CheckpointStep, bool] | None = None
        self._begun: tuple[CheckpointStep, int] | None = None  # By any member, in that generation.
        self._must_repeat = False  # At once, where all members hear of what is wrong.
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

    def is_superseded(self, place: CheckpointStep) -> bool:
        """Whether a snapshot of that place spares a restart the reading of a checkpoint."""
        newest = self._files.newest_complete()
        try:
            if newest and (newest.place, File(newest.paths[0]).header["stopped"]) > (place, False):
                return False
        except (Damaged, FileNotFoundError, KeyError):
            return False
        self._is_first = newest is None
        self.timer.begin_interval(place)
        return True

    def newest(self, state: Flat, exempt: Collection[str]) -> Checkpoint | None:
        """The newest sound one whose weights are numbers, but for those at `exempt` paths."""
        for _, path in partials(self.directory):
            log.warning("passing over checkpoint %s: it was never finished", path)
        own = dict(zip(state.paths, map(as_tensor, state.arrays), strict=True))
        checkpoint, damage = newest_sound(
            listed(self.directory), lambda each: each.require_finite(exempt), own
        )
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

    def save_status(self, place: CheckpointStep, generation: int, *, leads: bool) -> SaveStatus:
        """Call it for each step. Only the timer of a member that `leads` counts."""
        is_writing = self._is_writing()
        if leads and self._begun is not None and self._begun[1] != generation and not is_writing:
            self._make_up_for(self._begun[0])
        is_due = self.timer.is_due(place) and leads
        return _SAVE_STATUS[is_due | 2 * is_writing | 5 * self._must_repeat]

    def _make_up_for(self, place: CheckpointStep) -> None:
        """The member that has gone may have been writing it."""
        self._begun = None
        with contextlib.suppress(OSError):
            if (newest := self._files.newest_complete()) is None or newest.place < place:
                self.timer.make_due()

    def begin_interval(self, place: CheckpointStep, generation: int | None = None) -> None:
        """For all members. With `generation`, some have begun to write that place."""
        self.timer.begin_interval(place)
        self._begun, self._must_repeat = None if generation is None else (place, generation), False

    def go_back(self, place: CheckpointStep) -> None:
        """Training goes on from there, so every later checkpoint is saved again."""
        self._saved = self._saved if self._saved and self._saved[0] <= place else None
        self._begun = self._begun if self._begun and self._begun[0] <= place else None
        self.timer.begin_interval(place)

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
        frozen: Collection[str],
        *,
        copies: bool = False,
    ) -> None:
        """Of callers with one `group` and file, one writes. `frozen` has paths of arrays.

        If it `copies`, it returns once the state may change. If not, that takes `problem_after`.
        It raises only where another run writes here too. Any other failure is logged.
        """
        place = _place_of(description)
        self.timer.begin_interval(place)
        self._failure, self._reads_live_state, self._is_abandoned = None, not copies, False
        is_first, self._is_first = self._is_first, self._is_first and not copies
        if (place, description["stopped"]) == self._saved:
            return
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._files.require_one_writer()
            flat = flatten()
            try:
                draft = Draft(self._files, description, group)
            except FileExistsError:
                return
        except SecondWriter:
            raise
        except Exception as problem:
            return self._fail(place, problem)

        def write() -> None:
            nonlocal flat
            with self._noting_failure(place), contextlib.closing(draft):
                draft.write(flat, flat.paths, frozen, is_first=is_first)
                flat = Flat(b"", [], [])
                if self._is_abandoned:
                    raise TimeoutError("it took too long, and the state may have changed meanwhile")
                draft.publish()
                self._saved = place, description["stopped"]
            self._after_saving(place, [draft])

        self._log.began(place)
        try:
            flat = _copied(flat) if copies else flat
        except Exception as lack:
            log.warning("training waits while a checkpoint is written: %s", _in_words(lack))
            write()
        else:
            self._start(write)

    def save_stripes(
        self,
        description: Description,
        generation: int,
        stripes: ReservedStripes,
        frozen: Collection[str],
        check: Callable[[Flat], None],
    ) -> None:
        """A thread does all of it, and releases them. `check` may raise `FloatingPointError`."""
        place, drafts = _place_of(description), list[Draft]()
        self._failure, self._reads_live_state, self._is_abandoned = None, False, False
        was_first, self._is_first = self._is_first, False

        def draft_all(stack: contextlib.ExitStack) -> None:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._files.require_one_writer()
            # Shards that never make a complete one may be on hosts that share no directory.
            is_first = was_first if "shard" in description else not self._files.newest_complete()
            for header, snapshot, order in stripes:
                check(snapshot.flat)
                own = description.copy()
                if header.stripes > 1:
                    own["stripe"] = Stripe(
                        number=header.stripe, count=header.stripes, generation=generation
                    )
                drafts.append(draft := Draft(self._files, own, str(generation)))
                stack.callback(draft.close)
                draft.write(snapshot.flat, order, frozen, is_first=is_first)

        def write() -> None:
            with self._noting_failure(place), contextlib.ExitStack() as stack:
                try:
                    draft_all(stack)
                except (SecondWriter, FloatingPointError, slots.Damaged) as problem:
                    log.warning("checkpoint %s is begun again: %s", place, problem)
                    self._must_repeat = True
                    drafts.clear()
                finally:
                    stripes.release()
                for draft in drafts:
                    draft.publish()
            self._after_saving(place, drafts)

        self._log.began(place)
        self._start(write)

    def _start(self, write: Callable[[], None]) -> None:
        # No daemon, so that a process that ends normally finishes its checkpoint.
        writer = threading.Thread(target=write, name="checkpoint")
        try:
            writer.start()
        except RuntimeError as lack:
            if not self._reads_live_state:
                log.warning("training waits while a checkpoint is written: %s", lack)
            write()
        else:
            self._writer = writer

    @property
    def _log(self) -> SaveLog:
        return save_log(self._files.origin.job, "checkpoint")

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
        self._log.failed(place, words)

    @contextlib.contextmanager
    def _noting_failure(self, place: CheckpointStep) -> Iterator[None]:
        try:
            yield
        except Exception as problem:
            self._fail(place, problem)

    def _after_saving(self, place: CheckpointStep, drafts: list[Draft]) -> None:
        if self._failure is not None:
            return
        if not drafts:
            return self._log.dropped()
        self._log.saved(place)
        for draft in drafts:
            log.info("saved checkpoint %s", draft.path)
        try:
            self._files.prune(drafts[-1].path, self.keep)
        except Exception as problem:
            log.error("old checkpoints in %s were not deleted: %s", self.directory, problem)


def _place_of(description: Description) -> CheckpointStep:
    return CheckpointStep(description["loop"], description["steps"])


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
