"""Writes a safetensors file piece by piece.

The library's own writer needs every tensor in host memory at once, contiguous and unshared.
"""

import json
import math
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import safetensors
import torch
import xxhash

PIECE_BYTES = 8 << 20

Tensor = Any
Form = tuple[Any, tuple[int, ...]]  # PyTorch's type, and a shape.


def write_tensors(
    path: Path,
    forms: Mapping[str, Form],
    tensors: Iterable[Tensor],
    metadata: Callable[[str], dict[str, str]],
) -> None:
    """`metadata` is given the tensors' hash, and must have one length whatever that is."""
    table, digest = _table(forms), xxhash.xxh3_128()
    start = len(_header(table, metadata(digest.hexdigest())))
    with path.open("wb") as file:
        for name, tensor in zip(forms, tensors, strict=True):
            file.seek(start + table[name]["data_offsets"][0])
            for piece in _hashed(tensor, digest):
                file.write(piece)
        file.seek(0)
        file.write(_header(table, metadata(digest.hexdigest())))


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def hash_of(tensors: Iterable[Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        for _ in _hashed(tensor, digest):
            pass
    return digest.hexdigest()


def _table(forms: Mapping[str, Form]) -> dict[str, Any]:
    """The widest types come first, so that every tensor is aligned."""
    table, offset = {}, 0
    for name, (dtype, shape) in sorted(forms.items(), key=lambda item: -item[1][0].itemsize):
        spec = cast(Any, safetensors).TensorSpec(
            dtype=str(dtype).removeprefix("torch."), shape=shape, data_ptr=0, data_len=0
        )
        end = offset + math.prod(shape) * dtype.itemsize
        table[name] = {"dtype": spec.dtype, "shape": shape, "data_offsets": (offset, end)}
        offset = end
    return table


def _header(table: dict[str, Any], metadata: dict[str, str]) -> bytes:
    text = json.dumps({"__metadata__": metadata, **table}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def _hashed(tensor: Tensor, digest: xxhash.xxh3_128) -> Iterator[memoryview]:
    digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
    staging = None
    for part in pieces(tensor):
        if not (part.is_cpu and part.is_contiguous()):
            if staging is None:
                staging = torch.empty(
                    min(tensor.nbytes, PIECE_BYTES), dtype=torch.uint8, device="cpu"
                )
            part = staging[: part.nbytes].view(part.dtype).view(part.shape).copy_(part)
        piece = part.as_strided((part.numel(),), (1,)).view(torch.uint8).numpy().data
        digest.update(piece)
        yield piece


def pieces(tensor: Tensor) -> Iterator[Tensor]:
    """In C order, and none larger than `PIECE_BYTES`."""
    if tensor.nbytes <= PIECE_BYTES:
        yield from [tensor] * bool(tensor.numel())
    elif rows := PIECE_BYTES // (tensor.nbytes // len(tensor)):
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from pieces(row)
