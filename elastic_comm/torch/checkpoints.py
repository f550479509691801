"""Checkpoints: one safetensors file each, written in the background and renamed into place.

Every format keeps two entries in the file's metadata: `elastic_comm`, a JSON object with a `format`
number, and `elastic_comm_xxh3`, the hash of that text. So damage is never taken for a newer format.
"""

import json
import logging
import math
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import safetensors
import safetensors.torch
import torch
import xxhash

from elastic_comm.arrays import View, as_numpy, library_of
from elastic_comm.torch.schedule import whole_number
from elastic_comm.training.state import State, differences

log = logging.getLogger("elastic_comm")

FORMAT = 1
_HEADER, _HEADER_HASH = "elastic_comm", "elastic_comm_xxh3"
_NAME = re.compile(r"loop-(\d+)-step-(\d+)\.(safetensors|[0-9a-f]+\.partial)")

Tensor = Any


class Place(NamedTuple):
    loop: int  # Counts the calls to `steps`.
    steps: int

    def __str__(self) -> str:
        return f"loop-{self.loop:04}-step-{self.steps:09}"


class _Damaged(Exception):
    pass


class Checkpoint:
    """A file that has been checked. It stays open, so that a newer one may replace it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.open("rb").close()  # safetensors calls a forbidden file a missing one.
        try:
            self._file = cast(Any, safetensors).safe_open(path, "pt")
        except safetensors.SafetensorError as problem:
            raise _Damaged(str(problem)) from None
        metadata = self._file.metadata() or {}
        text = metadata.get(_HEADER, "")
        if xxhash.xxh3_128_hexdigest(text.encode()) != metadata.get(_HEADER_HASH):
            raise _Damaged("its header does not match its hash")
        self._header = header = json.loads(text)
        if header["format"] > FORMAT:
            raise ValueError(
                f"checkpoint {path} has format {header['format']}, and this release of "
                f"elastic-comm reads up to {FORMAT}; upgrade it"
            )
        if sorted(self._file.keys()) != sorted(header["tensors"]):
            raise _Damaged("its tensors are not those that its header lists")
        if _digest(map(self._file.get_tensor, header["tensors"])) != header["xxh3"]:
            raise _Damaged("its tensors do not match their hash")
        self.place = Place(header["loop"], header["steps"])
        self.fingerprint: dict[str, str] = header["fingerprint"]

    def require(self, fingerprint: dict[str, str], loop: int | None = None) -> None:
        """Raises unless the checkpoint's own loop, or that earlier one, was like this."""
        changes = {} if loop is None else self._header["earlier"][loop]
        then = {name: value for name, value in (self.fingerprint | changes).items() if value}
        if found := differences(fingerprint, then):
            raise ValueError(
                f"this job differs from checkpoint {self.path}: {found}. To start afresh, give "
                "another checkpoint_dir"
            )

    def load(self, state: State) -> None:
        manifest = json.dumps({name: self._header["state"][name] for name in state.names})
        arrays, paths, load = state.receiver(manifest.encode(), None)
        for view, path in zip(arrays, paths, strict=True):
            _as_tensor(view).copy_(self._file.get_tensor(path))
        load()


class Checkpoints:
    """A directory of them. One is due every `steps` steps if that is given, or else by time."""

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
        self._writer: threading.Thread | None = None
        self._saved: Place | None = None
        self._damaged: set[Path] = set()
        self._saved_at, self._owed = time.monotonic(), False

    def _listed(self) -> list[tuple[Place, Path]]:
        """Whole files and partial ones, newest first."""
        matches = ((_NAME.fullmatch(path.name), path) for path in self.directory.iterdir())
        return sorted(((Place(int(m[1]), int(m[2])), p) for m, p in matches if m), reverse=True)

    def newest(self) -> Checkpoint | None:
        """The newest sound one. A file that cannot be read at all raises: it may be sound."""
        for _, path in self._listed():
            try:
                if path.suffix == ".partial":
                    raise _Damaged("it was never finished")
                checkpoint = Checkpoint(path)
            except _Damaged as problem:
                log.warning("passing over checkpoint %s: %s", path, problem)
                self._damaged.add(path)
            except FileNotFoundError:
                log.warning("passing over checkpoint %s: it is gone", path)
            else:
                log.warning("resuming from checkpoint %s", path)
                self._saved = checkpoint.place
                return checkpoint
        return None

    def is_due(self, steps: int) -> bool:
        """Call it after each step. Training never waits for the last save: the next comes later."""
        if self._steps is None:
            self._owed = time.monotonic() - self._saved_at >= self._seconds
        else:
            self._owed |= steps % self._steps == 0
        return self._owed and not (self._writer and self._writer.is_alive())

    def save(
        self,
        state: State,
        place: Place,
        fingerprint: dict[str, str],
        group: str,
        earlier: Sequence[dict[str, str]] = (),
    ) -> None:
        """Returns once the state is copied. Of callers with one `group` and `place`, one writes.

        `earlier` has the fingerprints of the loops before.
        """
        self._saved_at, self._owed = time.monotonic(), False
        if place == self._saved:
            return
        partial = self.directory / f"{place}.{xxhash.xxh3_64_hexdigest(group.encode())}.partial"
        try:
            partial.mkdir()
        except FileExistsError:
            return
        except OSError as problem:
            log.error("checkpoint %s was not saved: %s", partial, problem)
            return
        snapshot = state.snapshot()
        tensors = {
            path: _as_tensor(view).to("cpu", copy=True, memory_format=torch.contiguous_format)
            for path, view in zip(snapshot.paths, snapshot.arrays, strict=True)
        }
        header = {
            "format": FORMAT,
            **place._asdict(),
            "fingerprint": fingerprint,
            "earlier": [_changes(fingerprint, each) for each in earlier],
            "state": json.loads(snapshot.manifest),
            "tensors": snapshot.paths,
        }
        # No daemon, so that a process that ends normally finishes its checkpoint.
        self._writer = threading.Thread(
            target=self._write, args=(partial, place, header, tensors), name="checkpoint"
        )
        self._writer.start()

    def wait(self, seconds: float) -> bool:
        """Whether the last save has ended by then, well or badly."""
        if self._writer is not None:
            self._writer.join(seconds)
            if self._writer.is_alive():
                log.error("a checkpoint in %s is unfinished after %g s", self.directory, seconds)
                return False
        return True

    def _write(
        self, partial: Path, place: Place, header: dict[str, Any], tensors: dict[str, Tensor]
    ) -> None:
        path, draft = self.directory / f"{place}.safetensors", partial / "draft"
        text = json.dumps({**header, "xxh3": _digest(tensors.values())})
        metadata = {_HEADER: text, _HEADER_HASH: xxhash.xxh3_128_hexdigest(text.encode())}
        try:
            safetensors.torch.save_file(tensors, draft, metadata)
            # Its own choice is private, whatever the umask.
            draft.chmod(partial.stat().st_mode & 0o666)
            _flush(draft)
            draft.replace(path)
            _flush(self.directory)
            self._saved = place
            self._damaged.discard(path)
            log.info("saved checkpoint %s", path)
            self._prune(place)
        except (OSError, safetensors.SafetensorError) as problem:
            log.error("checkpoint %s was not saved: %s", path, problem)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _prune(self, saved: Place) -> None:
        """Only older ones, so that a damaged newer file never pushes a sound one out."""
        kept = 1
        for place, path in self._listed():
            if place >= saved:
                continue
            if path.suffix == ".partial":
                shutil.rmtree(path, ignore_errors=True)
            elif kept == self._keep:
                path.unlink(missing_ok=True)
            elif path not in self._damaged:
                kept += 1


def _changes(base: dict[str, str], other: dict[str, str]) -> dict[str, str | None]:
    return {name: other.get(name) for name in base | other if base.get(name) != other.get(name)}


def _as_tensor(view: View) -> Tensor:
    """The same memory."""
    if library_of(view.source) == "torch":
        return view.source.detach()
    if view.device is not None:
        return torch.from_dlpack(view.source)
    array = as_numpy(view)
    as_integers = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return as_integers.view(getattr(torch, array.dtype.name))


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
