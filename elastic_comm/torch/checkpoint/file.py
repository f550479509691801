"""One file of a checkpoint: safetensors, with the rest of a worker's state in its metadata.

Every format keeps two entries in the file's metadata: `elastic_comm`, a JSON object with a `format`
number, and `elastic_comm_xxh3`, the hash of that text. So damage is never taken for a newer format.
A whole state has format 1, and a shard format 2, which adds only the entry `shard`.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import safetensors
import torch
import xxhash

from elastic_comm.core.arrays import View, as_numpy, library_of
from elastic_comm.state.entries import Flat
from elastic_comm.torch.checkpoint.tensor_file import hash_of, write_tensors

WHOLE_FORMAT, SHARD_FORMAT = 1, 2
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


class Shard(TypedDict):
    position: int
    count: int
    mesh: list[int]


class Description(TypedDict):
    """What a checkpoint says beside the state. It is plain JSON."""

    loop: int
    steps: int
    fingerprint: dict[str, str]
    earlier: list[dict[str, str | None]]  # How each loop before differed from that.
    details: dict[str, str]  # What a script may change, though perhaps not on purpose.
    seeds: list[int]
    stopped: bool
    began_not_finite: list[str]  # The paths of arrays that are meant to be so.
    shard: NotRequired[Shard]


class Damaged(Exception):
    pass


class File:
    """One whose header is sound. It stays open, so that a newer one may replace it."""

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
        self.header = header = json.loads(text)
        if header["format"] > SHARD_FORMAT:
            raise ValueError(
                f"checkpoint {path} has format {header['format']}, and this release of "
                f"elastic-comm reads up to {SHARD_FORMAT}; upgrade it"
            )
        self.place = Place(header["loop"], header["steps"])
        self.origin = Origin(**header.get("origin", {}))
        self.paths = dict.fromkeys(header["tensors"])

    def verify(self) -> None:
        """Reads all of it."""
        if sorted(self._file.keys()) != sorted(self.paths):
            raise Damaged("its tensors are not those that its header lists")
        if hash_of(tensor for _, tensor in self.tensors()) != self.header["xxh3"]:
            raise Damaged("its tensors do not match their hash")

    def tensor(self, path: str) -> Tensor:
        """It is mapped, so only the parts that are used are read."""
        return self._file.get_tensor(path)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return ((path, self.tensor(path)) for path in self.paths)


def write(path: Path, flat: Flat, description: Description, **more: Any) -> None:
    """It needs little memory, wherever the arrays lie. `more` goes into the header too."""
    header = {
        "format": SHARD_FORMAT if "shard" in description else WHOLE_FORMAT,
        **description,
        **more,
        "state": json.loads(flat.manifest),
        "tensors": flat.paths,
    }

    def metadata(digest: str) -> dict[str, str]:
        text = json.dumps({**header, "xxh3": digest})
        return {_HEADER: text, _HEADER_HASH: xxhash.xxh3_128_hexdigest(text.encode())}

    tensors = list(map(as_tensor, flat.arrays))
    forms = {name: (x.dtype, tuple(x.shape)) for name, x in zip(flat.paths, tensors, strict=True)}
    write_tensors(path, forms, tensors, metadata)


def as_tensor(view: View) -> Tensor:
    """The same memory."""
    if library_of(view.source) == "torch":
        return view.source.detach()
    if view.device is not None:
        return torch.from_dlpack(view.source)
    array = as_numpy(view)
    as_integers = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return as_integers.view(getattr(torch, array.dtype.name))
