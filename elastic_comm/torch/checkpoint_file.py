"""One checkpoint: a safetensors file with the rest of the state in its metadata.

Every format keeps two entries in the file's metadata: `elastic_comm`, a JSON object with a `format`
number, and `elastic_comm_xxh3`, the hash of that text. So damage is never taken for a newer format.
"""

import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import safetensors
import safetensors.torch
import torch
import xxhash

from elastic_comm.arrays import View, as_numpy, library_of
from elastic_comm.training.state import State, differences

log = logging.getLogger("elastic_comm")

FORMAT = 1
_HEADER, _HEADER_HASH = "elastic_comm", "elastic_comm_xxh3"

Tensor = Any


class Place(NamedTuple):
    loop: int  # Counts the calls to `steps`.
    steps: int

    def __str__(self) -> str:
        return f"loop-{self.loop:04}-step-{self.steps:09}"


class Origin(NamedTuple):
    """Who wrote a checkpoint. A file need not say."""

    job: str = ""
    run: str = ""
    directory: str = ""  # A hash of its path, by which a copy is told from the original.


class Damaged(Exception):
    pass


class Checkpoint:
    """A file whose header is sound. It stays open, so that a newer one may replace it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.open("rb").close()  # safetensors calls a forbidden file a missing one.
            self._file = cast(Any, safetensors).safe_open(path, "pt")
        except (safetensors.SafetensorError, IsADirectoryError) as problem:
            raise Damaged(str(problem)) from None
        metadata = self._file.metadata() or {}
        text = metadata.get(_HEADER, "")
        if xxhash.xxh3_128_hexdigest(text.encode()) != metadata.get(_HEADER_HASH):
            raise Damaged("its header does not match its hash")
        self._header = header = json.loads(text)
        if header["format"] > FORMAT:
            raise ValueError(
                f"checkpoint {path} has format {header['format']}, and this release of "
                f"elastic-comm reads up to {FORMAT}; upgrade it"
            )
        self.place = Place(header["loop"], header["steps"])
        self.fingerprint: dict[str, str] = header["fingerprint"]
        self.origin = Origin(**header.get("origin", {}))
        self.stopped: bool = header.get("stopped", False)
        self.seeds: Any = tuple(header.get("seeds", ()))

    def verify(self) -> None:
        """Reads all of it."""
        if sorted(self._file.keys()) != sorted(self._header["tensors"]):
            raise Damaged("its tensors are not those that its header lists")
        if _digest(tensor for _, tensor in self.tensors()) != self._header["xxh3"]:
            raise Damaged("its tensors do not match their hash")

    def tensors(self) -> Iterable[tuple[str, Tensor]]:
        return ((path, self._file.get_tensor(path)) for path in self._header["tensors"])

    def require(self, fingerprints: list[dict[str, str]], loop: int) -> None:
        """Raises unless that loop, its own or an earlier one, had one of these fingerprints."""
        changes = {} if loop == self.place.loop else self._header["earlier"][loop]
        then = {name: value for name, value in (self.fingerprint | changes).items() if value}
        if not any(each == then or self._has_groups_added(each, then) for each in fingerprints):
            found = differences(fingerprints[0], then)
            raise ValueError(
                f"this job differs from checkpoint {self.path}: {found}. To start afresh, give "
                "another checkpoint_dir"
            )

    def compare_details(self, details: dict[str, str], vital: str) -> None:
        then = self._header.get("details", details)
        if vital in then and details.get(vital) != then[vital]:
            raise ValueError(
                f"this job differs from checkpoint {self.path} in {vital}, so it would train on "
                "samples that were held out. Seed the split, or give another checkpoint_dir"
            )
        if found := differences(details, then):
            log.warning("this script differs from checkpoint %s: %s", self.path, found)

    def _has_groups_added(self, fingerprint: dict[str, str], then: dict[str, str]) -> bool:
        """Whether the script gives its optimizers at once what the loop gave them later."""
        in_groups = {name for name in fingerprint if name.startswith("parameter ")}
        saved = sum(_parameters_in_groups(tree) for tree in self._header["state"].values())
        only_more = then.items() <= fingerprint.items() and fingerprint.keys() - then <= in_groups
        return only_more and len(in_groups) == saved

    def load(self, state: State) -> None:
        saved = self._header["state"]
        manifest = json.dumps({name: saved[name] for name in state.names if name in saved})
        arrays, paths, load = state.receiver(manifest.encode(), None)
        for view, path in zip(arrays, paths, strict=True):
            _as_tensor(view).copy_(self._file.get_tensor(path))
        load()


def _parameters_in_groups(tree: Any) -> int:
    """Of an entry as the manifest has it, if that is an optimizer."""
    pairs = tree.get("dict", ()) if isinstance(tree, dict) else ()
    entry = dict(pair for pair in pairs if isinstance(pair[0], str))
    groups = entry.get("param_groups", {}).get("list", ())
    return sum(len(dict(group["dict"])["params"]["list"]) for group in groups)


class Description(NamedTuple):
    """What a checkpoint says beside the state."""

    place: Place
    fingerprint: dict[str, str]
    details: dict[str, str]  # What a script may change, though perhaps not on purpose.
    earlier: Sequence[dict[str, str]]  # The fingerprints of the loops before.
    seeds: Sequence[int]
    stopped: bool


class Draft:
    """A copy of a state in host memory, which another thread may write."""

    def __init__(self, state: State, description: Description, origin: Origin) -> None:
        flat, fingerprint = state.flatten(), description.fingerprint
        self._tensors = {
            path: _as_tensor(view).to("cpu", copy=True, memory_format=torch.contiguous_format)
            for path, view in zip(flat.paths, flat.arrays, strict=True)
        }
        self._header = {
            "format": FORMAT,
            **description.place._asdict(),
            "fingerprint": fingerprint,
            "earlier": [_changes(fingerprint, each) for each in description.earlier],
            "details": description.details,
            "seeds": description.seeds,
            "stopped": description.stopped,
            "origin": origin._asdict(),
            "state": json.loads(flat.manifest),
            "tensors": flat.paths,
        }

    def write(self, path: Path) -> None:
        text = json.dumps({**self._header, "xxh3": _digest(self._tensors.values())})
        metadata = {_HEADER: text, _HEADER_HASH: xxhash.xxh3_128_hexdigest(text.encode())}
        try:
            safetensors.torch.save_file(self._tensors, path, metadata)
        except safetensors.SafetensorError as problem:
            raise OSError(str(problem)) from None
        finally:
            self._tensors = {}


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
