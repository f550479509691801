"""A whole state at one place in training, and how it lies in a slot."""

import functools
import json
import logging
import mmap
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from elastic_comm.core import _engine
from elastic_comm.core.arrays import View, describe, name_of, supported_dtype
from elastic_comm.dispatch.dispatcher import Dispatcher
from elastic_comm.membership.lifecycle import Position
from elastic_comm.snapshots.slots import PAYLOAD_OFFSET, Damaged, Header, Slot, Slots, read_header
from elastic_comm.state.entries import Flat, State

log = logging.getLogger("elastic_comm")

_ALIGNMENT = 64
WORDS = 1 << 64  # Checksums add up modulo this.

Bytes = NDArray[np.uint8]


class Snapshot(NamedTuple):
    position: Position
    flat: Flat  # Over a slot, or over a state that nothing changes meanwhile.
    seeds: tuple[int, int, int]
    layout: dict[str, str]
    part: int = 0
    checkpoint: Any = None  # What a process with no script needs to write it to disk, as JSON.
    script: int = 0  # The `script_digest` of its writer.

    def flatten(self) -> Flat:
        return self.flat

    def fill(self, state: State, dispatcher: Dispatcher) -> None:
        """After an error, `state` may be half filled."""
        if self.script != script_digest():
            log.warning("the script has been edited since its snapshot was taken")
        arrays, _, load = state.receiver(self.flat.manifest, dispatcher.device)
        for target, source in zip(arrays, self.flat.arrays, strict=True):
            if target.nbytes:
                dispatcher.copy_from_host(target, source.source)
        load()


@functools.cache
def script_digest() -> int:
    """Of the main script's file, as it was when this process first asked."""
    try:
        return xxhash.xxh3_64_intdigest(Path(sys.modules["__main__"].__file__ or "").read_bytes())
    except (AttributeError, OSError):
        return 0


def offsets_of(sizes: Iterable[int]) -> list[int]:
    """Where in a slot each array begins, and then where the description does."""
    offsets = [PAYLOAD_OFFSET]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // _ALIGNMENT) * _ALIGNMENT)
    return offsets


def describe_loop(seeds: tuple[int, int, int], layout: dict[str, str], checkpoint: Any) -> bytes:
    """The part of a description that all snapshots of a loop share."""
    return json.dumps([seeds, layout, checkpoint, script_digest()]).encode()


def describe_arrays(flat: Flat) -> bytes:
    forms = [(name_of(view.dtype), view.shape) for view in flat.arrays]
    return json.dumps([flat.paths, forms]).encode()


def description_of(loop: bytes, arrays: bytes, manifest: bytes) -> bytes:
    return b"\n".join([loop, arrays, manifest])  # JSON has no line breaks of its own.


def checksum_at(address: int, offset: int, nbytes: int) -> int:
    """Of bytes in the slot that is mapped at `address`."""
    return _engine.checksum(address + offset, nbytes, offset >> 3) if nbytes else 0


def bytes_of(memory: mmap.mmap) -> Bytes:
    return np.frombuffer(memory, np.uint8)


def read(slot: Slot, header: Header) -> Snapshot:
    """Reads all of it, and raises `Damaged` unless it is what its writer had."""
    start = PAYLOAD_OFFSET + header.array_bytes
    if slot.size < start + header.description_bytes:
        raise Damaged("it is cut short")
    data = bytes_of(slot.memory or slot.map())
    try:
        loop, table, manifest = data[start:][: header.description_bytes].tobytes().split(b"\n")
        (seeds, layout, checkpoint, script), (paths, forms) = json.loads(loop), json.loads(table)
        types = [(supported_dtype(name, ""), shape) for name, shape in forms]
        sizes = [dtype.itemsize * int(np.prod(shape)) for dtype, shape in types]
        offsets = offsets_of(sizes)
        if offsets[-1] != start:
            raise ValueError
    except (ValueError, TypeError):
        raise Damaged("its description cannot be read") from None
    spans = list(zip(offsets, [*sizes, header.description_bytes], strict=True))
    if sum(checksum_at(data.ctypes.data, *span) for span in spans) % WORDS != header.checksum:
        raise Damaged("it does not match its checksum")
    arrays: list[View] = [
        describe(data[offset : offset + size].view(dtype).reshape(shape), "a snapshot")
        for (offset, size), (dtype, shape) in zip(spans, types, strict=False)
    ]
    flat = Flat(manifest, arrays, paths)
    return Snapshot(header.position, flat, tuple(seeds), layout, header.part, checkpoint, script)


def sound_snapshots(slots: Slots, held: list[Slot], part: int | None = None) -> Iterator[Snapshot]:
    """The newest first. Each is safe from writers until the caller closes what is put in `held`."""
    for slot in slots.opened():
        held.append(slot)
    readable = [slot for slot in held if slot.size and slot.lock(to_write=False)]
    for slot in sorted(readable, key=lambda slot: slot.header or (np.inf,), reverse=True):
        try:
            if (header := read_header(slot.descriptor)) and part in (None, header.part):
                yield read(slot, header)
        except Damaged as problem:
            of = f" of step {slot.header.steps}" if slot.header else ""
            log.warning("passing over a damaged snapshot%s: %s", of, problem)
