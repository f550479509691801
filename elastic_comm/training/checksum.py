"""Checksums of a state, whole or a slice at a time. They depend on no layout and on no device."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from elastic_comm import _engine
from elastic_comm.arrays import View, as_numpy, describe, is_array, library_of
from elastic_comm.training.state import State

if TYPE_CHECKING:
    from elastic_comm.cuda.checksum import DeviceChecksum

Leaf = tuple[str, Any]  # A path, and the array or the scalar there.

# A slice is sized by this model and not by a clock, since all members must cut the same one.
STEP_SHARE = 0.001
SLICE_SECONDS_MIN = 10e-6
SCALAR_SECONDS = 2e-6
ARRAY_SECONDS = {False: 10e-6, True: 30e-6}  # By whether it is on a GPU.
BYTES_PER_SECOND = {False: 4e9, True: 2e12}
PIECE_BYTES_MIN = 16 << 10
COPY_BYTES_MAX = 4 << 20  # Of a host array that is not contiguous.

_WORDS = 1 << 64
_SCALARS = (type(None), bool, int, float, str, bytes)


def leaves(value: Any, path: str) -> Iterator[Leaf]:
    """Lazily, so that a walk which takes many steps keeps no array alive that has been replaced."""
    if isinstance(value, _SCALARS) or is_array(value):
        yield path, value
    elif isinstance(value, Mapping):
        for text, key in sorted(((_text_of(key), key) for key in value), key=lambda pair: pair[0]):
            yield from leaves(value.get(key), f"{path}[{text}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    else:
        yield path, value


def leaves_of(state: State) -> Iterator[Leaf]:
    for path, value in state.compared():
        yield from leaves(value, path)


def _text_of(value: Any) -> str:
    """The same before and after a transfer, which keeps no subclass and no set's order."""
    if isinstance(value, str):
        return str.__repr__(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return repr(int(value) if value.is_integer() else float(value))
    if isinstance(value, int):
        return repr(int(value))
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(map(_text_of, value)))}}}"
    if isinstance(value, tuple):
        return f"({', '.join(map(_text_of, value))})"
    # What else cannot be sent either, and a transfer says so.
    return repr(value) if isinstance(value, bytes | None) else type(value).__name__


class Checksum:
    """Adds up scalars and parts of arrays, on the host and on GPUs."""

    def __init__(self) -> None:
        self._sum = 0
        self._devices: dict[int, DeviceChecksum] = {}

    def prepare(self, state: State) -> None:
        """Compiles the kernel now, so that no peer waits for that."""
        for view in state.snapshot().arrays:
            if view.device is not None:
                self._on(view.device)

    def _on(self, ordinal: int) -> "DeviceChecksum":
        if ordinal not in self._devices:
            from elastic_comm.cuda.checksum import DeviceChecksum

            self._devices[ordinal] = DeviceChecksum(ordinal)
        return self._devices[ordinal]

    def of(self, found: Iterable[Leaf]) -> int:
        self.take()
        for device in self._devices.values():
            device.wait_for_all_streams()
        for path, value in found:
            if is_array(value):
                view = view_of(value, path)
                self.add_bytes(path, view, 0, view.nbytes)
            else:
                self.add_scalar(path, value)
        return self.take()

    def add_scalar(self, path: str, value: Any) -> None:
        self._sum += _hash(f"{path}={_text_of(value)}")

    def add_bytes(self, path: str, view: View, offset: int, nbytes: int) -> None:
        """`offset` counts bytes in C order, and is a multiple of 8."""
        index = _hash(f"{path}{view.shape}{view.dtype.char}") // 2 + offset // 8
        if not nbytes:
            self._sum += index
        elif view.device is not None:
            self._on(view.device).add(view, offset, nbytes, index)
        elif view.contiguous:
            self._sum += _engine.checksum(view.address + offset, nbytes, index)
        else:
            flat, size = as_numpy(view).flat, view.dtype.itemsize
            for done in range(0, nbytes, COPY_BYTES_MAX):
                first, length = offset + done, min(COPY_BYTES_MAX, nbytes - done)
                copy = flat[first // size : (first + length) // size]
                self._sum += _engine.checksum(copy.ctypes.data, length, index + done // 8)

    def flush(self) -> None:
        for device in self._devices.values():
            device.flush()

    def take(self) -> int:
        total, self._sum = self._sum, 0
        for device in self._devices.values():
            total += device.take()
        return total % _WORDS


def view_of(array: Any, path: str) -> View:
    if library_of(array) == "torch" and array.is_complex():
        import torch

        array = torch.view_as_real(array.detach().resolve_conj())
    return describe(array, path)


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


class Slices:
    """Goes round and round a state, and gives the checksum of the next slice for each step."""

    def __init__(self, state: State, checksum: Checksum) -> None:
        self._state, self._checksum = state, checksum
        self.restart()

    def restart(self) -> None:
        self._leaves: Iterator[Leaf] | None = None
        self._array: Leaf | None = None  # One that is partly done.
        self._offset = 0
        self._checksum.take()

    def begin(self, step_seconds: float) -> None:
        """The state must be whole now. All members must pass the same number."""
        seconds = max(STEP_SHARE * step_seconds, SLICE_SECONDS_MIN)
        if self._leaves is None:
            self._leaves = leaves_of(self._state)
        while seconds > 0:
            if (leaf := self._array or next(self._leaves, None)) is None:
                self._leaves = None
                break
            if isinstance(leaf[1], _SCALARS) or not is_array(leaf[1]):
                self._checksum.add_scalar(*leaf)
                seconds -= SCALAR_SECONDS
            else:
                seconds -= self._add_piece(leaf, seconds)
        self._checksum.flush()

    def _add_piece(self, leaf: Leaf, seconds: float) -> float:
        path, array = leaf
        view = view_of(array, path)
        on_gpu = view.device is not None
        rate, rest = BYTES_PER_SECOND[on_gpu], max(view.nbytes - self._offset, 0)
        nbytes = min(rest, math.ceil(seconds * rate / PIECE_BYTES_MIN) * PIECE_BYTES_MIN)
        self._checksum.add_bytes(path, view, self._offset, nbytes)
        self._array, self._offset = (leaf, self._offset + nbytes) if nbytes < rest else (None, 0)
        return ARRAY_SECONDS[on_gpu] + nbytes / rate

    def take(self) -> int:
        return self._checksum.take()
